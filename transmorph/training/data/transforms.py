"""`augment.transforms`: intensity transforms of other libraries, such as MONAI and TorchIO."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.training.instantiation import instantiate_target

_SEED_COUNT = 2**31


class ExternalTransforms:
    """Applies transforms in order to one input of the network, seeded by the sample.

    Args:
        transforms: Callables, or configs with a `_target_`, that map a CPU tensor (C, I, J, K) to one of that shape.
    """

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms: dict[str, Callable[[Tensor], Any]] = {}
        for index, transform in enumerate(transforms):
            key = f"augment.transforms.{index}"
            self.transforms[key] = (
                instantiate_target(key, dict(transform)) if isinstance(transform, Mapping) else transform
            )
            if not callable(self.transforms[key]):
                raise InputError(
                    f"{key}={transform} is not a transform. Name one, as in {{_target_:torchio.RandomBlur}}."
                )

    def __call__(self, image: Tensor, rng: np.random.Generator) -> Tensor:
        """Transform an image.

        Args:
            image: (1, C, I, J, K), in [0, 1]. I is 1 in 2-D.
            rng: Seeds every transform.

        Returns:
            A new image of the same shape, clipped to [0, 1].
        """
        volume = image[0].clone()
        # TorchIO draws from PyTorch's global generator, and each MONAI transform from its own.
        with torch.random.fork_rng(devices=[]):
            for key, transform in self.transforms.items():
                torch.default_generator.manual_seed(seed := int(rng.integers(_SEED_COUNT)))
                if hasattr(transform, "set_random_state"):
                    transform.set_random_state(seed)
                volume = _apply_transform(key, transform, volume)
        return volume[None].clamp(0, 1)


def _apply_transform(key: str, transform: Callable[[Tensor], Any], volume: Tensor) -> Tensor:
    name = f"{key} ({getattr(transform, '__name__', type(transform).__name__)})"
    try:
        result = torch.as_tensor(transform(volume), dtype=volume.dtype).as_subclass(Tensor)
    except Exception as error:
        raise InputError(
            f"{name} failed on a tensor of shape {tuple(volume.shape)}: {error}. "
            "It must map one such tensor to another; in MONAI, use the array transform, not the dictionary transform."
        ) from error
    if result.shape != volume.shape:
        raise InputError(
            f"{name} changed the shape from {tuple(volume.shape)} to {tuple(result.shape)}. "
            "Only intensity transforms are supported; crop with data.patch."
        )
    return result
