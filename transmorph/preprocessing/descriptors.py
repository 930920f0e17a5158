"""Contrast-invariant descriptors of multimodal images: normalized structure tensors of the equalized intensities.

The outer product of a gradient with itself has no sign, and dividing by its trace removes the gain. Descriptors are
computed on a finer level and then pooled, because downsampling intensities mixes tissues differently in each contrast.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.filter import compute_box_mean, smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.preprocessing.pyramid import ImagePyramid

_BIN_COUNT = 256
_HISTOGRAM_SAMPLE_COUNT = 200_000
_MIN_FOREGROUND_FRACTION = 0.3  # Of the mean absolute difference from the background.
_MAX_BIN_RATIO = 6  # Over the mean count of a bin. It limits the amplification of noise in a homogeneous tissue.
_LINEAR_FRACTION = 0.2  # Of the output. It preserves the contrast of rare intensities and against the background.

_POOLING_FACTOR = 2  # The spacing of the descriptors over that of the level on which they are computed.
_MAX_SOURCE_VOXEL_COUNT = 4_000_000  # Of that level, at about 100 bytes per voxel.
_TENSOR_SIGMA_VOXELS = 0.7
_NOISE_FLOOR = 0.3  # Fraction of the squared mean gradient norm. Weaker edges get shorter descriptors.
_EROSION_EXPONENT = 4  # On the mean weight of a voxel's neighbours, whose values enter its gradient.


def equalize_histogram(pyramid: ImagePyramid, background_value: float, strength: float = 1.0) -> ImagePyramid:
    """Spread the foreground's intensities, so that soft tissue in CT has as much contrast as in MR.

    Args:
        pyramid: the image.
        background_value: its background intensity, in [0, 1], which does not count in the histogram.
        strength: from 0, which keeps the intensities, to 1.

    Returns:
        The image after a strictly increasing mapping of each channel onto [0, 1], with the same weights.
    """
    values = equalize_values(pyramid.values, pyramid.weight, background_value).lerp_(pyramid.values, 1 - strength)
    return ImagePyramid(values, pyramid.weight, pyramid.grid)


def equalize_values(values: Tensor, weight: Tensor | None = None, background_value: float = 0.0) -> Tensor:
    """Apply `equalize_histogram` to each image and channel of a tensor.

    Args:
        values: (B, C, *S), in [0, 1].
        weight: (1, 1, *S); only voxels above 0.5 count in the histogram.
        background_value: the background intensity.

    Returns:
        (B, C, *S).
    """
    stride = 2 * (values[0, 0].numel() // (2 * _HISTOGRAM_SAMPLE_COUNT)) + 1
    channels = []
    for channel in values.flatten(2).flatten(0, 1):
        coordinates = channel * _BIN_COUNT
        bins = coordinates.int().clamp_(0, _BIN_COUNT - 1)
        signal = (channel[::stride] - background_value).abs()
        is_counted = signal > _MIN_FOREGROUND_FRACTION * signal.mean()
        if weight is not None:
            is_counted &= weight.flatten()[::stride] > 0.5
        counts = channel.new_zeros(_BIN_COUNT).scatter_add_(0, bins[::stride].long(), is_counted.float())
        counts = counts.minimum(_MAX_BIN_RATIO * counts.mean()) + 1e-6
        widths = (1 - _LINEAR_FRACTION) * counts / counts.sum() + _LINEAR_FRACTION / _BIN_COUNT
        starts = widths.cumsum(0) - widths
        channels.append(starts.index_select(0, bins).addcmul_(widths.index_select(0, bins), coordinates.sub_(bins)))
    return torch.stack(channels).view(values.shape)


def select_source_spacing(grid: Grid, spacing_mm: float, resolution_mm: float) -> float:
    """Select the level on which descriptors are computed.

    Args:
        grid: the full-resolution fixed grid.
        spacing_mm: the spacing of the descriptors.
        resolution_mm: the finest spacing that both images support.

    Returns:
        A spacing in mm, of at most `spacing_mm`.
    """
    source_mm = max(spacing_mm / _POOLING_FACTOR, resolution_mm)
    while source_mm < spacing_mm and grid.coarsened(source_mm).voxel_count > _MAX_SOURCE_VOXEL_COUNT:
        source_mm *= 1.1
    return min(source_mm, spacing_mm)


def compute_descriptor_pair(
    fixed: ImagePyramid, moving: ImagePyramid, transform: Transform, grid: Grid
) -> tuple[ImagePyramid, ImagePyramid]:
    """Compute the descriptors of both images in the fixed space, since they depend on the orientation.

    Args:
        fixed: the fixed image's level at the result of `select_source_spacing`.
        moving: the corresponding level of the moving image.
        transform: the fixed-to-moving transform.
        grid: the output grid, with the field of view of `fixed`.

    Returns:
        The descriptors of the fixed and of the warped moving image, to be compared by squared differences. They have
        6 channels per image channel in 3-D, and 3 in 2-D.
    """
    warped, weight = moving.sample_at(transform.map_positions(fixed.grid.positions))
    aligned = ImagePyramid(warped.contiguous(), weight.contiguous(), fixed.grid)
    return _compute_descriptors(fixed, grid), _compute_descriptors(aligned, grid)


def _compute_descriptors(level: ImagePyramid, grid: Grid) -> ImagePyramid:
    weight = level.weight
    if weight is not None:
        weight = weight * compute_box_mean(weight, (1, 1, 1)) ** _EROSION_EXPONENT
    tensors = compute_structure_tensors(level.values, weight, (level.grid.min_spacing / level.grid.spacing).tolist())
    pooled_weight = None if weight is None else resize_antialiased(weight, grid.shape)
    return ImagePyramid(resize_antialiased(tensors, grid.shape), pooled_weight, grid)


def compute_structure_tensors(
    values: Tensor, weight: Tensor | None = None, axis_scales: Sequence[float] = (1.0, 1.0, 1.0)
) -> Tensor:
    """Compute the descriptors of an image before pooling.

    Args:
        values: (B, C, I, J, K), equalized.
        weight: (1, 1, I, J, K), the region whose mean gradient sets the noise floor.
        axis_scales: the smallest spacing over each axis's spacing.

    Returns:
        (B, 6 C, I, J, K), or 3 C channels if an axis has length 1.
    """
    derivatives = compute_spatial_gradient(values.flatten(0, 1)[:, None])
    gradient = [derivatives[axis] * axis_scales[axis] for axis in range(3) if values.shape[2 + axis] > 1]
    # The factor on the off-diagonal entries makes the Euclidean distance of two descriptors the Frobenius distance.
    products = [derivative.square() for derivative in gradient]
    products += [(first * second).mul_(2**0.5) for first, second in itertools.combinations(gradient, 2)]
    tensor = smooth_gaussian(torch.cat(products, 1), [_TENSOR_SIGMA_VOXELS] * 3)
    trace = tensor[:, : len(gradient)].sum(1, keepdim=True)
    tensor /= trace + (_NOISE_FLOOR * _compute_mean(trace.sqrt(), weight).square() + 1e-12)
    return tensor.reshape(len(values), -1, *values.shape[2:])


def _compute_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return values.mean((2, 3, 4), keepdim=True)
    return (values * weight).sum((2, 3, 4), keepdim=True) / (weight.sum() + 1e-6)
