"""The running mean of a group of warped images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.groupwise.subjects import TemplateSubject
from transmorph.ops.interpolate import sample_cubic
from transmorph.preprocessing.pyramid import ImagePyramid

_CT_RANGE_HU = (-1100.0, 3100.0)
_MIN_WEIGHT = 0.05  # A voxel with less weight than this is outside every image.


class MeanImageAccumulator:
    """Averages each voxel over the images that cover it, so that a small field of view does not bias the mean.

    CT is averaged in Hounsfield units. Other images have arbitrary units, and are scaled to the group's mean range.

    Args:
        subjects: the subjects whose intensity statistics define the output range.
        grid: the template grid.
        device: the device that stores the sums.
        cubic: whether to use cubic instead of linear interpolation.
    """

    def __init__(
        self, subjects: Sequence[TemplateSubject], grid: Grid, device: torch.device, cubic: bool = False
    ) -> None:
        self.grid, self._packed_grid, self._cubic = grid, grid.permute_axes(grid.memory_order), cubic
        self._is_ct = 2 * sum(subject.intensities.has_ct_air for subject in subjects) > len(subjects)
        self._low, self._high = np.mean([self._get_intensity_range(subject) for subject in subjects], axis=0).tolist()
        self._background = float(np.median([subject.intensities.background for subject in subjects]))
        self._sums = torch.zeros(2, 1, *self._packed_grid.shape, device=device)

    def compute_contribution(
        self, subject: TemplateSubject, image: Image, mask: Image | None, transform: Transform
    ) -> Tensor:
        """Warp and normalize one subject's image.

        Args:
            subject: provides the intensity range.
            image: the subject's single-channel image.
            mask: the subject's mask, if any.
            transform: maps the template world to the subject's world.

        Returns:
            (2, 1, I, J, K) in memory order: the weighted intensities and the weights.
        """
        pyramid = ImagePyramid.from_image(image, mask, self._sums.device, self._get_intensity_range(subject))
        positions = transform.map_positions(self._packed_grid.positions)
        values, weight = pyramid.sample_at(positions)
        if self._cubic:
            cubic = sample_cubic(pyramid.values, positions.apply_affine(pyramid.grid.world_to_voxel), 0.0)
            # Cubic interpolation rings at mask boundaries and at sharp edges.
            values = torch.where(weight > 0.999, cubic.clamp_(pyramid.values.min(), pyramid.values.max()), values)
        return torch.cat((values * weight, weight))

    def add_contribution(self, contribution: Tensor) -> None:
        """Add one subject to the running sums.

        Args:
            contribution: the result of `compute_contribution`.
        """
        self._sums += contribution

    def compute_mean(self, exclude: Tensor | None = None) -> tuple[Image, Image | None]:
        """Compute the mean image.

        Args:
            exclude: a contribution to subtract, for a leave-one-out mean.

        Returns:
            The mean, and the mask of the covered voxels (None if all are covered).
        """
        total, weight = (self._sums if exclude is None else self._sums - exclude).split(1)
        covered = weight > _MIN_WEIGHT
        values = torch.where(covered, total / weight * (self._high - self._low) + self._low, self._background)
        mask = None if covered.all() else Image.from_packed(covered, self.grid, "the template's field of view")
        return Image.from_packed(values, self.grid, "the template"), mask

    def _get_intensity_range(self, subject: TemplateSubject) -> tuple[float, float]:
        """Return the clipping range, which preserves the brightest tissue and limits outlier voxels."""
        low, high = subject.intensities[:2]
        return _CT_RANGE_HU if self._is_ct else (low, 2 * high - low)
