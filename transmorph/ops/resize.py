"""Anti-aliased resizing of a volume over a fixed extent."""

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from transmorph.ops.axes import multiply_axis
from transmorph.ops.kernels import allocate_buffer, can_use_kernels
from transmorph.runtime.precision import upcast_to_float32

# Along a longer axis the matrix is mostly zeros, so it is applied in bands, which keeps the time linear.
_MAX_DENSE_LENGTH = 160  # input voxels
_BAND_LENGTH = 48  # input voxels
_MIN_BAND_LENGTH = 16  # output voxels
_MIN_WEIGHT = 1e-12  # Smaller weights would produce denormal numbers, which are slow.


def resize_antialiased(volume: Tensor, shape: Sequence[int], antialias_sigma: float = 0.4) -> Tensor:
    """Resize by linear interpolation, with a Gaussian prefilter along downsampled axes (`align_corners=False`).

    Args:
        volume: (B, C, *S).
        shape: the output's spatial shape.
        antialias_sigma: the standard deviation of the Gaussian, in output voxels.

    Returns:
        (B, C, *shape), in at least float32.
    """
    volume = upcast_to_float32(volume)
    # Each axis is one matrix product. The most strongly downsampled axis goes first, which shrinks the later products.
    # The second to last axis is upsampled last, because its product is a batch of matrices that fit in the cache.
    ratios = np.divide(shape, volume.shape[2:])
    for axis in sorted(range(len(shape)), key=lambda axis: (axis == len(shape) - 2 and ratios[axis] > 1, ratios[axis])):
        if volume.shape[2 + axis] != shape[axis]:
            volume = _resize_axis(volume, 2 + axis, shape[axis], antialias_sigma)
    return volume


def _resize_axis(volume: Tensor, axis: int, new_length: int, sigma: float) -> Tensor:
    old_length = volume.shape[axis]

    def compute_band(start: int, stop: int) -> Tensor:
        offset, matrix = _compute_band_matrix(old_length, new_length, sigma, start, stop)
        source = volume if matrix.shape[1] == old_length else volume.narrow(axis, offset, matrix.shape[1])
        return multiply_axis(source, axis, matrix)

    if old_length <= _MAX_DENSE_LENGTH or volume.requires_grad or not can_use_kernels(volume):
        return compute_band(0, new_length)
    out = allocate_buffer(*volume.shape[:axis], new_length, *volume.shape[axis + 1 :])
    step = max(_BAND_LENGTH * new_length // old_length, _MIN_BAND_LENGTH)
    for start, band in zip(range(0, new_length, step), out.split(step, axis), strict=True):
        band.copy_(compute_band(start, start + band.shape[axis]))
    return out


@functools.lru_cache(1024)
def _compute_band_matrix(
    old_length: int, new_length: int, sigma: float, start: int, stop: int
) -> tuple[int, np.ndarray]:
    """Return the first input index that contributes to the outputs `start:stop`, and the weights from that index on."""
    ratio = old_length / new_length
    centers = np.clip((np.arange(start, stop) + 0.5) * ratio - 0.5, 0, old_length - 1)
    # The input is taken to be blurred by `sigma` input voxels already, so only the remaining variance is added.
    variance = sigma**2 * (ratio**2 - 1)
    radius = int(3 * variance**0.5 + 1) if variance > 0 else 0
    offsets = np.arange(-radius, radius + 1)
    taps = np.exp(-0.5 * offsets**2 / max(variance, 1e-9))
    cells, fractions = np.divmod(centers, 1)
    columns = np.clip(cells.astype(int)[:, None, None] + np.array([[0], [1]]) + offsets, 0, old_length - 1)
    weights = np.stack((1 - fractions, fractions), 1)[:, :, None] * taps / taps.sum()
    first_column = int(columns.min())
    matrix = np.zeros((stop - start, columns.max() + 1 - first_column))
    np.add.at(matrix, (np.arange(stop - start)[:, None, None], columns - first_column), weights)
    return first_column, np.where(matrix > _MIN_WEIGHT, matrix, 0)
