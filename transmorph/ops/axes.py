"""Matrix products along the axes of a volume."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from transmorph.runtime.device import copy_to_device
from transmorph.runtime.precision import disable_autocast, upcast_to_float32


def multiply_axis(volume: Tensor, axis: int, matrix: np.ndarray | Tensor) -> Tensor:
    """Multiply a tensor by a matrix along one axis.

    Args:
        volume: a tensor of any shape.
        axis: the axis to transform.
        matrix: (new length, old length).

    Returns:
        The product, in at least float32, also under autocast.
    """
    volume, shape = upcast_to_float32(volume), list(volume.shape)
    weights = matrix if isinstance(matrix, Tensor) else copy_to_device(matrix, volume.device, volume.dtype)
    shape[axis], old_length = weights.shape
    with disable_autocast(volume):
        if volume.shape[axis + 1 :].numel() == 1:
            return (volume.reshape(-1, old_length) @ weights.T).view(shape)
        batches = volume.reshape(volume.shape[:axis].numel(), old_length, -1)
        return torch.bmm(weights.expand(len(batches), -1, -1), batches).view(shape)


def multiply_axes(volume: Tensor, matrices: Sequence[np.ndarray | Tensor]) -> Tensor:
    """Multiply a volume by one matrix along each spatial axis.

    Args:
        volume: (B, C, *S).
        matrices: (new length, old length) for each axis of S.

    Returns:
        (B, C, *new lengths).
    """
    # The first axis has the longest rows and so the fastest product, so it is processed when the volume is largest.
    is_upsampling = math.prod(len(matrix) for matrix in matrices) > volume.shape[2:].numel()
    for axis in range(len(matrices))[:: -1 if is_upsampling else 1]:
        volume = multiply_axis(volume, 2 + axis, matrices[axis])
    return volume
