"""Normalized images with per-voxel weights and a cached multiresolution pyramid: the input of registration stages."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.intensity import IntensityStatistics
from transmorph.geometry.transform import Transform
from transmorph.ops.filter import compute_box_mean, smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.preprocessing.noise_background import detect_noise_background
from transmorph.preprocessing.scanner_padding import detect_cylinder_padding
from transmorph.runtime.device import is_gpu

_MIN_WEIGHT = 1e-3  # Bounds the denominator of a normalized convolution.
_PADDING_TOLERANCE = 1e-6  # normalized intensity
_MIN_FOREGROUND_FRACTION = 0.1  # of a 3 x 3 x 3 neighbourhood
_MIN_OUTLIER_FRACTION = 0.1  # of a 3 x 3 x 3 neighbourhood, so that isolated outliers are not dilated
_MAX_SOURCE_SPACING_RATIO = 0.7  # A cached level this much finer is as accurate a source as the image, and cheaper.
_MAX_VOXEL_COUNT_RATIO = 0.7  # Resampling between nearly equal grids would cause beat patterns.


@dataclass(frozen=True, eq=False)
class ImagePyramid:
    """One level of a normalized image, from which coarser levels are derived on demand.

    Attributes:
        values: (1, C, *grid.shape), in [0, 1].
        weight: (1, 1, *grid.shape), in [0, 1]; None is all ones.
        grid: the grid of this level.
        padding_value: the normalized background value of a masked or padded image, and otherwise None.
    """

    values: Tensor
    weight: Tensor | None
    grid: Grid
    padding_value: float | None = None
    _levels: dict[tuple[int, ...], "ImagePyramid"] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_image(
        cls,
        image: Image,
        mask: Image | None = None,
        device: torch.device | None = None,
        intensity_range: tuple[float, float] | None = None,
        max_value: float = 1.0,
    ) -> "ImagePyramid":
        """Normalize an image. Non-finite voxels, outliers, scanner padding and voxels outside `mask` get zero weight.

        A background of mid-range noise, as in MP2RAGE, is replaced by the lowest intensity.

        Args:
            image: a 2-D or 3-D image.
            mask: on any grid, non-zero where voxels are used; or None.
            device: the device of the result; by default the image's.
            intensity_range: the range that is mapped to [0, 1]; by default each channel's robust range.
            max_value: the normalized value at which brighter voxels are clipped.

        Returns:
            The full-resolution level, with its axes in memory order.
        """
        if image.grid.ndim < 2:
            raise InputError(f"{image.name}: an image of shape {image.grid.shape} is neither 2-D nor 3-D.")
        volume, grid = image.to_packed()
        device = device or volume.device
        values = volume.detach().to(device, non_blocking=is_gpu(device)).to(torch.float32, copy=True)
        missing_mask, padding_value = None, None
        for channel, source, statistics in zip(values[0], volume[0].detach(), image.intensity_statistics, strict=True):
            if statistics.low == statistics.high:
                raise InputError(f"{image.name}: the image is blank (constant or not finite). Check the file.")
            if (is_missing := _find_missing_voxels(channel, source, statistics, grid)) is not None:
                channel.masked_fill_(is_missing, statistics.background)
                missing_mask = is_missing if missing_mask is None else missing_mask | is_missing
            if (is_outlier := _find_outliers(channel, statistics)) is not None:
                missing_mask = is_outlier if missing_mask is None else missing_mask | is_outlier
            fill_value = statistics.padding_value
            if (is_noise := detect_noise_background(channel, statistics)) is not None:
                channel.masked_fill_(is_noise, fill_value := statistics.low)
            low, high = intensity_range or (statistics.low, statistics.high)
            channel.sub_(low).div_(high - low).clamp_(0, max_value)
            if fill_value is not None and statistics is image.intensity_statistics[0]:
                padding_value = min(max((fill_value - low) / (high - low), 0.0), 1.0)
        weight = None if missing_mask is None else (~missing_mask).float()[None, None]
        if mask is not None:
            mask_weight = resample_mask(mask, grid).to(values.device)
            weight = mask_weight if weight is None else weight * mask_weight
            if not weight.any():
                raise InputError(f"{mask.name}: the mask excludes every voxel of {image.name}. Non-zero means 'use'.")
        return cls(values, weight, grid, padding_value)

    @cached_property
    def without_padding(self) -> "ImagePyramid":
        """This level with zero weight on its padding, except within one voxel of the foreground."""
        if self.padding_value is None:
            return self
        foreground_mask = ((self.values[:, :1] - self.padding_value).abs() > _PADDING_TOLERANCE).float()
        weight = (compute_box_mean(foreground_mask, (1, 1, 1)) > _MIN_FOREGROUND_FRACTION).float()
        return ImagePyramid(self.values, weight if self.weight is None else weight * self.weight, self.grid)

    def multiply_weight(self, factor: Tensor) -> "ImagePyramid":
        """Return a copy whose weight is multiplied by `factor` (1, 1, *grid.shape), in [0, 1]."""
        factor = factor.to(self.values.device)
        return replace(self, weight=factor if self.weight is None else self.weight * factor)

    def apply_blur(self, sigma_mm: float | np.ndarray) -> "ImagePyramid":
        """Apply a Gaussian filter as a normalized convolution, so that masked voxels do not contribute.

        Args:
            sigma_mm: the standard deviation, or one per axis.

        Returns:
            The smoothed level, with the same grid and weights.
        """
        if not np.any(sigma_mm):
            return self
        sigmas = sigma_mm / self.grid.spacing
        if self.weight is None:
            return replace(self, values=smooth_gaussian(self.values, sigmas))
        weight = smooth_gaussian(self.weight, sigmas).clamp(min=_MIN_WEIGHT)
        return replace(self, values=smooth_gaussian(self.values * self.weight, sigmas) / weight)

    def to_image(self, name: str) -> Image:
        """Return the normalized values as an image called `name`."""
        return Image(self.values[0], self.grid, name)

    def get_level(self, spacing_mm: float) -> "ImagePyramid":
        """Return a coarser level, computing it at the first request.

        Args:
            spacing_mm: the approximate spacing of the level.

        Returns:
            The level on `grid.coarsened(spacing_mm)`.
        """
        grid = self.grid.coarsened(spacing_mm)
        if grid.shape == self.grid.shape:
            return self
        if grid.shape not in self._levels:
            max_spacing = np.maximum(_MAX_SOURCE_SPACING_RATIO * grid.spacing, self.grid.spacing) * 1.001
            finer_levels = [level for level in self._levels.values() if (level.grid.spacing <= max_spacing).all()]
            source = min(finer_levels, key=lambda level: level.grid.voxel_count, default=self)
            self._levels[grid.shape] = source._downsample_to(grid)
        return self._levels[grid.shape]

    def limit_voxel_count(self, max_voxel_count: int | None) -> "ImagePyramid":
        """Downsample this level if it has too many voxels.

        Args:
            max_voxel_count: the upper bound, or None for no limit.

        Returns:
            This level, or a coarser one with at most `max_voxel_count` voxels.
        """
        if max_voxel_count is None or self.grid.voxel_count <= max_voxel_count:
            return self
        grid = self.grid.limit_voxel_count(min(max_voxel_count, int(_MAX_VOXEL_COUNT_RATIO * self.grid.voxel_count)))
        return replace(self._downsample_to(grid), padding_value=self.padding_value)

    def _downsample_to(self, grid: Grid) -> "ImagePyramid":
        if self.weight is None:
            return ImagePyramid(resize_antialiased(self.values, grid.shape), None, grid)
        # A weighted average, so that masked voxels do not contribute to the coarse voxels.
        weight = resize_antialiased(self.weight, grid.shape)
        values = resize_antialiased(self.values * self.weight, grid.shape) / weight.clamp(min=_MIN_WEIGHT)
        return ImagePyramid(values, weight, grid)

    @cached_property
    def _padded_volume(self) -> tuple[Tensor, np.ndarray]:
        """Values and weights as one volume with a one-voxel border of zero weight, and its world-to-voxel matrix."""
        margins = [int(length > 1) for length in self.grid.shape]
        padding = [margin for margin in reversed(margins) for _ in range(2)]
        weight = torch.ones_like(self.values[:, :1]) if self.weight is None else self.weight
        volume = torch.cat((functional.pad(self.values, padding, mode="replicate"), functional.pad(weight, padding)), 1)
        return volume, create_affine_matrix(offset=margins) @ self.grid.world_to_voxel

    def crop_region(self, start: np.ndarray, shape: np.ndarray) -> "ImagePyramid":
        """Crop this level.

        Args:
            start: the index (3,) of the first voxel.
            shape: the size (3,) of the region, in voxels.

        Returns:
            The region, whose tensors are views of this level's.
        """
        i, j, k = map(slice, start, start + shape)
        weight = None if self.weight is None else self.weight[..., i, j, k]
        return ImagePyramid(self.values[..., i, j, k], weight, self.grid.get_subgrid(start, shape), self.padding_value)

    def sample_at(self, positions: SamplingGrid) -> tuple[Tensor, Tensor]:
        """Interpolate linearly. Outside the image the values are replicated and the weight falls to 0 over one voxel.

        Args:
            positions: in world coordinates.

        Returns:
            The values (B, C, *positions.shape) and the weights (B, 1, *positions.shape).
        """
        volume, world_to_voxel = self._padded_volume
        if positions.displacement is not None:
            positions = positions._replace(displacement=positions.displacement.to(volume.device))
        samples = sample_linear(volume, positions.apply_affine(world_to_voxel))
        return samples[:, :-1], samples[:, -1:]

    def sample_pair(self, moving: "ImagePyramid", positions: SamplingGrid) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the arguments of a similarity, with this level as the fixed image.

        Args:
            moving: the moving image.
            positions: for each voxel of this level, its position in the moving world.

        Returns:
            The fixed values, the warped moving values and the product of their weights, on this level's grid.
        """
        warped, weight = moving.sample_at(positions)
        return self.values, warped.contiguous(), weight.contiguous() if self.weight is None else weight * self.weight

    def warp_moving(self, moving: "ImagePyramid", transform: Transform) -> tuple[Tensor, Tensor, Tensor]:
        """Call `sample_pair` at the transformed voxel positions of this level.

        Args:
            moving: the moving image.
            transform: from the fixed world to the moving world.

        Returns:
            The fixed values, the warped moving values and the product of their weights, on this level's grid.
        """
        return self.sample_pair(moving, transform.map_positions(self.grid.positions))


def _find_missing_voxels(channel: Tensor, source: Tensor, statistics: IntensityStatistics, grid: Grid) -> Tensor | None:
    """Return the mask of padding and non-finite voxels, or None if there are none.

    `source` is `channel` in its original dtype and on its original device, from which the host reads without waiting.
    """
    mask = None if statistics.padding_threshold is None else channel < statistics.padding_threshold
    if source.is_floating_point() and not source.sum(dtype=torch.float32).isfinite():
        mask = ~channel.isfinite() if mask is None else mask | ~channel.isfinite()
    if (padding_value := detect_cylinder_padding(source, grid.spacing)) is not None:
        mask = channel == padding_value if mask is None else mask | (channel == padding_value)
    return mask


def _find_outliers(channel: Tensor, statistics: IntensityStatistics) -> Tensor | None:
    """Return the mask of the outliers and their partial-volume neighbours, or None if there are no outliers."""
    if statistics.inlier_range is None:
        return None
    is_outlier = (channel < statistics.inlier_range[0]) | (channel > statistics.inlier_range[1])
    return is_outlier | (compute_box_mean(is_outlier.float()[None, None], (1, 1, 1))[0, 0] > _MIN_OUTLIER_FRACTION)


def resample_mask(mask: Image, grid: Grid, min_fraction: float = 0.5) -> Tensor:
    """Resample a mask as binary weights.

    Args:
        mask: on any grid; a voxel is set if any channel is non-zero.
        grid: the output grid.
        min_fraction: the threshold on the linearly interpolated mask.

    Returns:
        (1, 1, *grid.shape), in float32.
    """
    binary_mask = Image((mask.data.float().nan_to_num() != 0).any(0, keepdim=True), mask.grid)
    return (binary_mask.sample_at(grid.positions, fill_value=0.0) >= min_fraction).float()
