"""Checkpoints in the format of the TransMorph authors' training scripts."""

import json

import numpy as np
import torch

from tests.helpers.golden import GOLDEN_DIRECTORY, create_buffers, generate_weights


def write_reference_checkpoint(path, name="oasis", zipped=True, **overrides):
    """Write the weights of the golden case `name`, with NumPy scalars as the authors save, and return the case."""
    case = json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())
    weights = generate_weights(case) | create_buffers(case["state_dict"], case["config"]["window_size"])
    optimizer = {"state": {0: {"step": 3}}, "param_groups": [{"lr": np.float64(1e-4), "betas": (0.9, 0.999)}]}
    content = {"epoch": 3, "state_dict": weights, "best_dsc": np.float32(0.7), "optimizer": optimizer} | overrides
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return case
