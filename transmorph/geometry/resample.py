"""Resampling of images onto another grid."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.fill import select_fill_value
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.interpolate import replace_non_finite, sample_cubic, sample_labels, sample_nearest_in_slabs
from transmorph.ops.sample import sample_linear

_CONTINUOUS_SAMPLERS = {"linear": sample_linear, "cubic": sample_cubic}
_DISCRETE_SAMPLERS = {"nearest": sample_nearest_in_slabs, "label": sample_labels}
INTERPOLATIONS = (*_CONTINUOUS_SAMPLERS, *_DISCRETE_SAMPLERS)
# Subjects differ in size by less than this factor, so images of equal resolution are not smoothed, as in ITK.
_MIN_ANTIALIAS_FACTOR = 1.4


def resample(image: Image, grid: Grid, transform: Transform | None = None, *, labels: bool = False) -> Image:
    """Resample an image onto a grid, through a transform.

    Args:
        image: the image to resample.
        grid: the output grid.
        transform: from the world of `grid` to the world of `image`; None is the identity.
        labels: whether to use nearest-neighbour interpolation, keep the dtype and fill with 0 outside the image.
            Otherwise interpolation is linear, in float32, and the fill value is 0, except -1000 on CT and
            the background of a bright-field image.

    Returns:
        The image on `grid`.
    """
    return Resampler(image.grid, grid, transform, "nearest" if labels else "linear", 0 if labels else None)(image)


class Resampler:
    """Resamples any number of images between two grids, evaluating the transform once.

    Args:
        source: the grid of the input images.
        target: the output grid.
        transform: from the world of `target` to the world of `source`; None is the identity.
        interpolation: `linear` and `cubic` return float32; `nearest` and `label` keep the values and the dtype.
        fill_value: the value outside an image; None uses `select_fill_value`.
        antialias: whether `linear` and `cubic` smooth the image first where `target` is coarser than `source`.

    Attributes:
        sigmas: the standard deviations (3,) of the anti-aliasing filter, in source voxels, in memory order.
    """

    def __init__(
        self,
        source: Grid,
        target: Grid,
        transform: Transform | None = None,
        interpolation: str = "linear",
        fill_value: float | None = None,
        antialias: bool = False,
    ) -> None:
        self._source, self._target = source.permute_axes(source.memory_order), target
        self._transform, self._interpolation, self._fill_value = transform or Affine(), interpolation, fill_value
        world_positions = self._transform.map_positions(target.permute_axes(target.memory_order).positions)
        self._positions = world_positions.apply_affine(self._source.world_to_voxel)
        self.sigmas = self._compute_sigmas() if antialias and interpolation in _CONTINUOUS_SAMPLERS else np.zeros(3)

    def __call__(self, image: Image) -> Image:
        """Resample one image.

        Args:
            image: on the source grid.

        Returns:
            The image on the target grid.
        """
        volume = image.to_packed()[0]
        if (displacement := self._positions.displacement) is not None:
            self._positions = self._positions._replace(displacement=displacement.to(volume.device))
        if self._interpolation in _DISCRETE_SAMPLERS:
            values = _DISCRETE_SAMPLERS[self._interpolation](volume, self._positions, self._cast_fill_value(image))
        else:
            channels = zip(volume.split(1, dim=1), select_fill_value(image).values, strict=True)
            outputs = [self._interpolate_channel(channel, default_fill) for channel, default_fill in channels]
            values = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        return replace(image, data=Image.from_packed(values, self._target).data, grid=self._target)

    def is_disjoint(self) -> bool:
        """Return whether the mapped target grid lies entirely beyond one face of the source grid."""
        corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(self._target.shape) - 1)
        points = self._map_to_source(np.vstack((self._sample_points, corners)))
        return bool(((points.max(0) < -0.5) | (points.min(0) >= np.array(self._source.shape) - 0.5)).any())

    def _interpolate_channel(self, channel: Tensor, default_fill: float) -> Tensor:
        is_floating_point, channel = channel.is_floating_point(), channel.float()  # float64 can overflow here.
        channel = replace_non_finite(channel, default_fill) if is_floating_point else channel
        channel = smooth_gaussian(channel, self.sigmas.tolist()) if self.sigmas.any() else channel
        fill_value = default_fill if self._fill_value is None else self._fill_value
        return _CONTINUOUS_SAMPLERS[self._interpolation](channel, self._positions, fill_value)

    def _cast_fill_value(self, image: Image) -> float:
        """Return the fill value, after checking that the image's dtype can represent it."""
        if (fill_value := self._fill_value) is None:
            fill_value = min(select_fill_value(image).values)
        if image.data.is_floating_point():
            return fill_value
        limits = torch.iinfo(torch.uint8 if image.data.dtype == torch.bool else image.data.dtype)
        if not limits.min <= fill_value <= limits.max or fill_value != math.floor(fill_value):
            raise InputError(
                f"{image.name}: {self._interpolation} interpolation keeps the dtype {limits.dtype}, which cannot store "
                f"the fill value {fill_value:g}. Use an integer from {limits.min} to {limits.max}."
            )
        return int(fill_value)

    @cached_property
    def _sample_points(self) -> np.ndarray:
        """8 x 8 x 8 evenly spaced points (N, 3), in target voxel coordinates."""
        return (np.indices((8, 8, 8)).reshape(3, -1).T + 0.5) / 8 * (np.array(self._target.shape) - 1)

    def _map_to_source(self, target_voxels: np.ndarray) -> np.ndarray:
        world_points = self._transform.map_points(apply_affine(self._target.affine, target_voxels))
        return apply_affine(self._source.world_to_voxel, world_points)

    def _compute_sigmas(self) -> np.ndarray:
        """Derive the sigmas from the downsampling factor of each source axis, less the source's blur of one voxel."""
        points = self._map_to_source(self._sample_points)
        steps = [self._map_to_source(self._sample_points + np.eye(3)[axis]) - points for axis in self._target.axes]
        factors = np.median(np.linalg.norm(np.reshape(steps, (-1, *points.shape)), axis=0), axis=0)
        factors = np.minimum(factors, self._source.shape)
        return 0.5 * np.sqrt(np.where(factors > _MIN_ANTIALIAS_FACTOR, factors**2 - 1, 0))


def require_label_overlap(labels: Image, grid: Grid, image_name: str) -> None:
    """Raise `InputError` if a label map lies entirely outside its image, where every score would be meaningless.

    Args:
        labels: the label map, on any grid.
        grid: the grid of the image that it annotates.
        image_name: that image's name, for the message.
    """
    if not labels.grid.matches(grid) and Resampler(labels.grid, grid).is_disjoint():
        raise InputError(f"{labels.name}: the labels are outside the image {image_name}. Check the pairing.")
