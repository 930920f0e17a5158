"""Resizing that `torch.compile` captures without a graph break."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transmorph.ops import resize, warp

_MIN_AXIS_LENGTH = 4  # In voxels.


def resize_volume(volume: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize a volume over the same extent, with antialiasing.

    Args:
        volume: (B, C, *S).
        shape: the new spatial shape.

    Returns:
        (B, C, *shape).
    """
    return call_traceable(resize.resize_antialiased, volume, list(shape))


def resize_displacement(displacement: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize a displacement field over the same extent.

    Args:
        displacement: (B, ndim, *S), in voxels.
        shape: the new spatial shape.

    Returns:
        (B, ndim, *shape), in voxels of the new grid.
    """
    return call_traceable(warp.resize_displacement, displacement, list(shape))


def downsample(images: Tensor, factor: int) -> Tensor:
    """Downsample every axis by a factor, but not below `_MIN_AXIS_LENGTH` voxels.

    Args:
        images: (B, C, *S).
        factor: the downsampling factor.

    Returns:
        (B, C, *ceil(S / factor)), except along short axes.
    """
    shape = [max(-(-length // factor), min(length, _MIN_AXIS_LENGTH)) for length in images.shape[2:]]
    return resize_volume(images, shape)


def call_traceable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a function that computes its weights in NumPy, which TorchDynamo cannot trace.

    Under `torch.compile`, the call is one graph node, and the NumPy results become constants.

    Args:
        function: a module-level function of tensors, numbers and lists of numbers.
        arguments: its positional arguments.

    Returns:
        `function(*arguments)`.
    """
    if torch.compiler.is_dynamo_compiling():
        # Imported only while compiling, because registering a graph node imports TorchDynamo, which is slow.
        from transmorph.networks.layers.graph_node import call_in_graph

        return call_in_graph(function.__module__, function.__name__, *arguments)
    return function(*arguments)
