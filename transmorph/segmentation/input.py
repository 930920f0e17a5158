"""The normalized image on which all segmentation methods operate."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.hounsfield import SKIN_THRESHOLD_HU, is_ct
from transmorph.segmentation.sampling import resize_volume, sample_indices, sample_voxels

Array = np.ndarray
RegionSlices = tuple[slice, ...]
_MAX_VOXELS = 2**28
_MAX_CHANNELS = 3
_MAX_SAMPLES = 100_000
_DENOISING_THRESHOLD = 0.07  # A noise level, as a fraction of the intensity range.
_GAMMA, _CHROMA_GAIN = 0.6, 2.0
_CLIP_MARGIN = 8.0  # In intensity ranges beyond [0, 1]: preserves small bright objects, and limits hot pixels.
_MEDIAN_DIFFERENCE_PER_SIGMA = 0.954  # The median of |x - y| for independent standard normal x and y.


@dataclass(frozen=True, eq=False)
class SegmentationInput:
    """An image with normalized intensities and its axes in memory order.

    Attributes:
        values: (C, I, J, K) finite float32 with 1 to 3 channels, in [0, 1] apart from outliers.
        grid: the grid of `values`.
        skin_threshold: for CT, the normalized value halfway between air and water; otherwise None.
        is_color: whether the channels are RGB.
    """

    values: Array
    grid: Grid
    skin_threshold: float | None = None
    is_color: bool = False

    @classmethod
    def from_image(cls, image: Image) -> Self:
        """Normalize an image: RGB channels by one common range, other channels by noise-weighted PCA.

        Args:
            image: a 2-D or 3-D image with any number of channels.

        Returns:
            The normalized copy.
        """
        validate_grid(image.grid, image.name)
        volume, grid = image.to_packed()
        values = volume[0].detach().to("cpu", torch.float32, copy=True).numpy()
        for channel, statistics in zip(values, image.intensity_statistics, strict=True):
            channel[~np.isfinite(channel)] = statistics.background
            if statistics.padding_threshold is not None:
                channel[channel < statistics.padding_threshold] = statistics.background
        low, high = np.array([statistics[:2] for statistics in image.intensity_statistics]).T
        if image.colour:
            low[:], high[:] = low.min(), high.max()
        if not (high > low).any():
            if not image.data.isfinite().any():
                raise InputError(f"{image.name}: the image has no finite value. Check the step that produced it.")
            raise InputError(f"{image.name}: every voxel has the same value, so there is nothing to segment.")
        ranges = np.where(high > low, high - low, 1)
        values -= low[:, None, None, None]
        values /= ranges[:, None, None, None]
        values.clip(-_CLIP_MARGIN, 1 + _CLIP_MARGIN, out=values)
        if len(values) == 1:
            return cls(values, grid, float((SKIN_THRESHOLD_HU - low[0]) / ranges[0]) if is_ct(image) else None)
        if all(np.array_equal(values[0], channel) for channel in values[1:]):
            return cls(values[:1], grid)
        return cls(values, grid, is_color=True) if image.colour else cls(_project_principal_components(values), grid)

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape (I, J, K)."""
        return self.grid.shape

    @cached_property
    def relative_spacing(self) -> Array:
        """The spacing (3,) in units of the minimum spacing."""
        return self.grid.spacing / self.grid.min_spacing

    @cached_property
    def noise_level(self) -> float:
        """The Euclidean norm of the channels' noise standard deviations."""
        return math.hypot(*map(_estimate_noise_sigma, self.values))

    @cached_property
    def mean_squared_difference(self) -> float:
        """The mean squared distance between the values of neighbouring voxels."""
        return max(sum(float(np.mean(_sample_differences(channel) ** 2)) for channel in self.values), 1e-8)

    def to_axis_voxels(self, length: float) -> Array:
        """Convert `length` from units of the minimum spacing to voxels per axis (3,), with 0 for a singleton axis."""
        return np.where(np.array(self.shape) > 1, length / self.relative_spacing, 0)

    def smooth_volume(self, volume: Array, sigma: float) -> Array:
        """Apply an isotropic Gaussian filter.

        Args:
            volume: (C, I, J, K) on this grid.
            sigma: in units of the minimum spacing.

        Returns:
            (C, I, J, K) float32.
        """
        tensor = torch.from_numpy(np.asarray(volume, np.float32))[None]
        return smooth_gaussian(tensor, self.to_axis_voxels(sigma).tolist())[0].numpy()

    def downsample_to(self, max_voxels: int) -> Self:
        """Return a copy with about `max_voxels` voxels, or this image if it has no more than that."""
        grid = self.grid.limit_voxel_count(max_voxels)
        return self if grid is self.grid else replace(self, values=resize_volume(self.values, grid.shape), grid=grid)

    def enhance_chroma(self) -> Self:
        """Return an RGB image with gamma correction and amplified chroma, so that shading produces weaker edges."""
        if not self.is_color:
            return self
        values = self.values.clip(0)
        values += 0.02
        values **= _GAMMA
        brightness = values.mean(0)
        values *= _CHROMA_GAIN
        values -= (_CHROMA_GAIN - 1) * brightness
        return replace(self, values=values, is_color=False)

    def reduce_noise(self) -> Self:
        """Return a smoothed copy if `noise_level` is too high to classify single voxels, and otherwise this image."""
        if self.noise_level < _DENOISING_THRESHOLD:
            return self
        sigma = min(0.7 * self.noise_level / _DENOISING_THRESHOLD, 2.0)
        return replace(self, values=self.smooth_volume(self.values, sigma))

    def crop_region(self, region: RegionSlices) -> Self:
        """Return the part of the image in `region`, which has one slice per axis."""
        values = np.ascontiguousarray(self.values[:, *region])
        grid = self.grid.get_subgrid([span.start for span in region], values.shape[1:])
        return replace(self, values=values, grid=grid)

    def expand_region(self, region: RegionSlices, margin: float) -> RegionSlices:
        """Add a margin to a region.

        Args:
            region: one slice per axis.
            margin: in units of the minimum spacing.

        Returns:
            The expanded region, clipped to the image.
        """
        paddings = np.ceil(self.to_axis_voxels(margin)).astype(int).tolist()
        return tuple(
            slice(max(span.start - padding, 0), min(span.stop + padding, length))
            for span, padding, length in zip(region, paddings, self.shape, strict=True)
        )

    def create_border_mask(self) -> Array:
        """Return the mask (I, J, K) of the outermost voxels."""
        mask = np.ones(self.shape, bool)
        mask[tuple(slice(1, -1) if length > 2 else slice(None) for length in self.shape)] = False
        return mask if mask.any() else ~mask


def validate_grid(grid: Grid, name: str) -> None:
    """Raise `InputError` unless a grid is 2-D or 3-D and small enough to segment.

    Args:
        grid: the image's grid.
        name: the image's name, for the message.
    """
    if grid.ndim < 2:
        raise InputError(f"{name}: an image of shape {grid.shape} is neither 2-D nor 3-D.")
    if grid.voxel_count > _MAX_VOXELS:
        raise InputError(f"{name}: {grid.voxel_count:,} voxels exceed segment's limit of 2^28. Crop or downsample it.")


def convert_to_image(volume: Array, reference: Image, name: str) -> Image:
    """Convert an array in memory order to an `Image`.

    Args:
        volume: (I, J, K). Booleans become uint8.
        reference: the image that supplies the grid.
        name: the result's name in messages.

    Returns:
        A single-channel image on the grid of `reference`.
    """
    values = volume.view(np.uint8) if volume.dtype == bool else volume
    return Image.from_packed(torch.from_numpy(values)[None, None], reference.grid, name)


def _sample_differences(channel: Array) -> Array:
    """Return the differences between adjacent voxels in a sample of rows."""
    row_length = next((length for length in channel.shape[::-1] if length > 1), 1)
    rows = channel.reshape(-1, row_length)
    differences = np.diff(rows[sample_indices(len(rows), 1 + _MAX_SAMPLES // row_length)]).ravel()
    return differences if len(differences) else np.zeros(1, np.float32)


def _estimate_noise_sigma(channel: Array) -> float:
    """Estimate sigma from the median absolute difference, which is robust to edges. Constant regions are excluded."""
    differences = np.abs(_sample_differences(channel))
    is_nonzero = differences > 0
    is_varying = np.r_[is_nonzero[1:], False] & np.r_[False, is_nonzero[:-1]]
    return float(np.median(differences[is_varying]) / _MEDIAN_DIFFERENCE_PER_SIGMA) if is_varying.mean() > 0.02 else 0.0


def _project_principal_components(values: Array) -> Array:
    weights = 1 / np.maximum([_estimate_noise_sigma(channel) for channel in values], 0.02)
    samples = sample_voxels(values, _MAX_SAMPLES) * weights[:, None]
    axes = np.linalg.eigh(np.cov(samples))[1][:, ::-1][:, :_MAX_CHANNELS].T
    axes *= np.where(axes.sum(1, keepdims=True) < 0, -1, 1)  # Preserves the contrast polarity.
    axes *= weights / np.abs(axes[0] * weights).sum()
    return (axes.astype(np.float32) @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
