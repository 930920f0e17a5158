"""The seeded weights and inputs from which the golden outputs were generated."""

import math
import zlib
from pathlib import Path

import numpy as np
import torch

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "data" / "golden"


def create_generator(name):
    """Create a NumPy random generator that is seeded by `name`."""
    return np.random.default_rng(zlib.crc32(name.encode("utf-8")))


def generate_weights(case):
    """Generate a case's state dict with the reference implementation's keys, without the buffers."""
    weights = {}
    for key, shape in case["state_dict"].items():
        tensor_type = key.rsplit(".", 1)[-1]
        if tensor_type in ("relative_position_index", "grid"):
            continue
        values = create_generator(key).standard_normal(shape)
        if tensor_type == "bias":
            values = 0.1 * values
        elif len(shape) == 1:
            values = 1 + 0.1 * values
        elif tensor_type == "weight":
            values = values / math.sqrt(math.prod(shape[1:]))
        gain = math.prod(value for prefix, value in case["gains"].items() if key.startswith(prefix))
        weights[key] = torch.from_numpy(gain * values).float()
    return weights


def create_buffers(shapes, window_size):
    """Create the non-random tensors of a reference state dict. Only the shapes of the sampling grids are used."""
    tokens = np.indices(window_size).reshape(len(window_size), -1)
    offsets = tokens[:, :, None] - tokens[:, None] + np.reshape(window_size, (-1, 1, 1)) - 1
    index = torch.from_numpy(np.ravel_multi_index(tuple(offsets), 2 * np.array(window_size) - 1))
    grids = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items() if key.endswith(".grid")}
    return grids | {key: index for key in shapes if key.endswith("relative_position_index")}


def generate_images(case):
    """Generate a case's fixed and moving image."""
    shape = (case["batch"], 1, *case["config"]["img_size"])
    return [torch.from_numpy(create_generator(name).random(shape)).float() for name in ("fixed", "moving")]
