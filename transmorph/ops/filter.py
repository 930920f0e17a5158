"""Separable symmetric filters. Axes of length 1 are skipped."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from transmorph.ops import cuda
from transmorph.ops.cpu import filter_kernels
from transmorph.ops.kernels import can_use_kernels, can_use_triton
from transmorph.runtime.device import copy_to_device
from transmorph.runtime.precision import upcast_to_float32

FilterTaps = tuple[float, ...]
"""The coefficients of a symmetric filter, from its centre outwards."""


def apply_separable_filter(
    volume: Tensor, taps: Sequence[FilterTaps], border: Literal["replicate", "zeros"] = "replicate"
) -> Tensor:
    """Convolve a volume with one symmetric filter per spatial axis.

    Args:
        volume: (B, C, I, J, K).
        taps: the filter of each axis.
        border: the padding mode.

    Returns:
        (B, C, I, J, K), in at least float32.
    """
    volume = upcast_to_float32(volume)
    taps = [axis_taps if length > 1 else (1.0,) for axis_taps, length in zip(taps, volume.shape[2:], strict=True)]
    needs_grad = volume.requires_grad and torch.is_grad_enabled()
    if can_use_kernels(volume) and needs_grad and border == "zeros":
        return _ZeroPaddedFilter.apply(volume, taps)
    if can_use_kernels(volume) and not needs_grad:
        return filter_kernels.apply_separable_filter(volume, taps, border == "replicate")
    if can_use_triton(volume) and not (needs_grad and border == "replicate"):
        # The identity filter still takes one pass, because callers modify the result in place.
        for axis in [axis for axis in range(3) if taps[axis] != (1.0,)] or [0]:
            device_taps = copy_to_device(taps[axis], volume.device, volume.dtype)
            volume = cuda.filter.filter_axis(volume, device_taps, axis, border == "replicate")
        return volume
    # Sums of shifted views: a convolution would be rounded under autocast and TF32, and is slower on one channel.
    for axis, axis_taps in enumerate(taps):
        radius, length = len(axis_taps) - 1, volume.shape[2 + axis]
        padding = [0] * 6
        padding[4 - 2 * axis : 6 - 2 * axis] = radius, radius
        padded = functional.pad(volume, padding, mode="replicate" if border == "replicate" else "constant")
        volume = axis_taps[0] * volume
        for offset in (*range(-radius, 0), *range(1, radius + 1)):
            volume = torch.add(volume, padded.narrow(2 + axis, radius + offset, length), alpha=axis_taps[abs(offset)])
    return volume


class _ZeroPaddedFilter(torch.autograd.Function):
    """With zero padding a symmetric filter is self-adjoint, so both passes can use the forward kernel."""

    @staticmethod
    def forward(ctx: Any, volume: Tensor, taps: Sequence[FilterTaps]) -> Tensor:
        ctx.taps = taps
        return apply_separable_filter(volume, taps, "zeros")

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return apply_separable_filter(grad_output, ctx.taps, "zeros"), None


def smooth_gaussian(volume: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Apply a Gaussian filter with a replicated border.

    Args:
        volume: (B, C, I, J, K).
        sigmas: the standard deviation along each axis, in voxels.

    Returns:
        (B, C, I, J, K).
    """
    return apply_separable_filter(volume, [compute_gaussian_taps(float(sigma)) for sigma in sigmas])


@functools.lru_cache(256)
def compute_gaussian_taps(sigma: float) -> FilterTaps:
    """Compute a Gaussian filter that is truncated at three standard deviations.

    Args:
        sigma: the standard deviation, in voxels.

    Returns:
        Taps whose full symmetric filter sums to 1.
    """
    taps = [1.0] + [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(1, int(3 * sigma + 0.5) + 1)]
    total = 2 * sum(taps) - 1
    return tuple(tap / total for tap in taps)


def compute_box_maximum(volume: Tensor, radii: Sequence[int]) -> Tensor:
    """Dilate a volume by a box, several times faster than `max_pool3d`.

    Args:
        volume: (B, C, I, J, K).
        radii: the radius along each axis, in voxels.

    Returns:
        The local maximum (B, C, I, J, K).
    """
    for axis, radius in enumerate(radii, 2):
        source, volume = volume, volume.clone()
        for offset in range(1, min(radius + 1, source.shape[axis])):
            length = source.shape[axis] - offset
            for start, neighbor_start in ((0, offset), (offset, 0)):
                volume.narrow(axis, start, length).clamp_(min=source.narrow(axis, neighbor_start, length))
    return volume


def compute_box_mean(volume: Tensor, radii: Sequence[int]) -> Tensor:
    """Apply a box filter with a replicated border.

    Args:
        volume: (B, C, I, J, K).
        radii: the radius along each axis, in voxels.

    Returns:
        The local mean (B, C, I, J, K).
    """
    return apply_separable_filter(volume, [(1 / (2 * radius + 1),) * (radius + 1) for radius in radii])
