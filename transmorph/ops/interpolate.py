"""Cubic, label and memory-bounded nearest-neighbour interpolation of output images, without gradients."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.filter import apply_separable_filter
from transmorph.ops.sample import SamplingGrid, is_in_bounds, sample_linear, sample_nearest, view_as_integers

_SLAB_POINT_COUNT = 1 << 17  # The interpolation weights of a slab fit in the CPU cache.
_PREFILTER_POLE = math.sqrt(3) - 2
_PREFILTER_RADIUS = 10  # voxels
_PREFILTER_TAPS = tuple(math.sqrt(3) * _PREFILTER_POLE**k for k in range(_PREFILTER_RADIUS + 1))


def replace_non_finite(volume: Tensor, value: float) -> Tensor:
    """Replace NaN and infinities, which interpolation would spread to their neighbours.

    Args:
        volume: a floating-point tensor of any shape.
        value: the replacement.

    Returns:
        A tensor of finite values, which may be `volume` itself.
    """
    # On a CPU, a sum is the fastest test that all values are finite. On a GPU, reading it would synchronize.
    if volume.is_cpu and volume.sum().isfinite():
        return volume
    return volume.nan_to_num(value, value, value)


def sample_cubic(volume: Tensor, positions: SamplingGrid, fill_value: float) -> Tensor:
    """Sample a volume with cubic B-spline interpolation and mirrored borders, as in ITK and SciPy.

    Args:
        volume: (1, C, I, J, K).
        positions: in voxel coordinates of `volume`.
        fill_value: the value outside the volume.

    Returns:
        (1, C, *positions.shape), in float32.
    """
    shape = volume.shape[2:]
    margins = [_PREFILTER_RADIUS + 2 if length > 1 else 0 for length in shape]
    for axis, (length, margin) in enumerate(zip(shape, margins, strict=True)):
        mirrored_indices = torch.from_numpy(np.pad(np.arange(length), margin, mode="reflect"))
        volume = volume.index_select(2 + axis, mirrored_indices.to(volume.device))
    coefficients = apply_separable_filter(volume.float(), [_PREFILTER_TAPS] * 3)

    def interpolate_points(points: Tensor) -> Tensor:
        axes = zip(points, margins, shape, strict=True)
        linear_taps = [_compute_linear_taps(x + margin, length) for x, margin, length in axes]
        values = points.new_zeros(volume.shape[1], points.shape[1])
        for (i, weight_i), (j, weight_j), (k, weight_k) in product(*linear_taps):
            samples = sample_linear(coefficients, SamplingGrid.from_points(torch.stack((i, j, k))))
            values.addcmul_(samples.view_as(values), weight_i * weight_j * weight_k)
        return values.masked_fill_(~is_in_bounds(points[None], shape)[0], fill_value)

    return _map_slabs(interpolate_points, positions, volume.device)


def _compute_linear_taps(x: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Express the four B-spline weights w0 to w3 along an axis as the (coordinate, weight) of two linear samples.

    Adjacent weights are both positive, so one linear sample replaces each pair.
    """
    if length == 1:
        return [(x, torch.ones_like(x))]
    cell = x.floor()
    t = x - cell
    w1, w3 = 2 / 3 - t * t * (1 - t / 2), t**3 / 6
    lower_weight = (1 - t) ** 3 / 6 + w1
    return [(cell - 1 + w1 / lower_weight, lower_weight), (cell + 1 + w3 / (1 - lower_weight), 1 - lower_weight)]


def sample_labels(volume: Tensor, positions: SamplingGrid, fill_value: float) -> Tensor:
    """Sample a label map by the argmax of its linearly interpolated masks, at a cost independent of the label count.

    Args:
        volume: (1, C, I, J, K), of any dtype.
        positions: in voxel coordinates of `volume`.
        fill_value: the label outside the volume.

    Returns:
        (1, C, *positions.shape), in the dtype of `volume`.
    """
    shape = volume.shape[2:]
    labels = view_as_integers(volume[0].flatten(1))

    def select_labels(points: Tensor) -> Tensor:
        indices, weights = torch.zeros_like(points[:1], dtype=torch.int64), torch.ones_like(points[:1])
        for x, length in zip(points, shape, strict=True):
            if length > 1:
                x = x.clamp(0, length - 1)
                cell = x.floor().clamp_(max=length - 2)
                indices, t = indices * length + cell.long(), x - cell
                indices, weights = torch.cat((indices, indices + 1)), torch.cat((weights * (1 - t), weights * t))
        corners = labels[:, indices]
        nearest = sample_nearest(volume, SamplingGrid.from_points(points), fill_value)
        result = view_as_integers(nearest).view(len(labels), -1)
        is_mixed = (corners != corners[:, :1]).any(1).any(0) & is_in_bounds(points[None], shape)[0, 0]
        mixed_indices = is_mixed.nonzero()[:, 0]
        corners, weights = corners[:, :, mixed_indices], weights[:, mixed_indices]
        votes = ((corners[:, :, None] == corners[:, None]).all(0) * weights).sum(1)
        result[:, mixed_indices] = corners.gather(1, votes.max(0).indices.expand(len(labels), 1, -1))[:, 0]
        return result

    return _map_slabs(select_labels, positions, volume.device).view(volume.dtype)


def sample_nearest_in_slabs(volume: Tensor, positions: SamplingGrid, fill_value: float) -> Tensor:
    """Run `sample_nearest` slab by slab, so that the coordinates of the whole grid are never in memory.

    Args:
        volume: (1, C, I, J, K), of any dtype.
        positions: in voxel coordinates of `volume`.
        fill_value: the value outside the volume.

    Returns:
        (1, C, *positions.shape), in the dtype of `volume`.
    """
    if positions.can_use_triton(volume.device):  # The kernel stores no coordinates.
        return sample_nearest(volume, positions, fill_value)
    slabs = positions.iter_slabs(_SLAB_POINT_COUNT)
    values = [view_as_integers(sample_nearest(volume, slab, fill_value)) for slab in slabs]
    return torch.cat(values, dim=2).view(volume.dtype)


def _map_slabs(function: Callable[[Tensor], Tensor], positions: SamplingGrid, device: torch.device) -> Tensor:
    """Evaluate a function from points (3, N) to values (C, N) on a grid, giving (1, C, *positions.shape)."""
    slabs = (slab.to_coordinates(device)[0].flatten(1) for slab in positions.iter_slabs(_SLAB_POINT_COUNT))
    values = [function(points) for slab in slabs for points in slab.split(_SLAB_POINT_COUNT, dim=1)]
    return torch.cat(values, dim=1).view(1, -1, *positions.shape)
