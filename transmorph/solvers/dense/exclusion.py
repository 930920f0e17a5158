"""Excluded regions of a deformable stage: they exert no force, and the field in them is interpolated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Transform
from transmorph.ops.filter import compute_box_mean
from transmorph.ops.inpaint import inpaint
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid, resample_mask
from transmorph.solvers.objective import displace_grid
from transmorph.stage import ImagePair

_FULL_CONFIDENCE_WEIGHT = 0.5  # A voxel of at least this weight is not interpolated.
_MAX_REGION_FRACTION = 0.25  # Of the used volume. A larger unused region is the outside of a mask.
_MAX_MARGIN_SPACING_RATIO = 2  # An axis's spacing over the finest. Thicker slices get no margin.
_MIN_INTERIOR_FRACTION = 0.9  # Of the 3 x 3 x 3 neighborhood of a voxel outside the margin.
_MAX_MARGIN_FRACTION = 0.25  # Of the used volume. A speckled mask exceeds it, and gets no margin.


class Exclusion:
    """The regions inside the anatomy that a run of the dense stage or of a network ignores.

    A zero weight is not enough. The gradient at the border of a region still sees its values and their partial volume,
    and a force that vanishes on one side of a moving border contracts it. So a region gets a margin, its moving values
    are inpainted, and its position in the fixed space is updated only between levels. The outside of a mask only has
    zero weight, because its border helps to align the masked anatomy.

    Args:
        pair: the images. Their weights exclude the user's masks and the voxels without a measurement.
        pyramids: the fixed and the moving pyramid to optimize on, which derive from those of `pair`.
        outliers: for each image, a mask on any grid of further voxels to exclude, or None.

    Attributes:
        pyramids: the pyramids, with zero weight in all excluded regions.
    """

    def __init__(self, pair: ImagePair, pyramids: Sequence[ImagePyramid], outliers: Sequence[Image | None]) -> None:
        self._fixed_mask, self._moving_mask = masks = tuple(map(_create_mask, (pair.fixed, pair.moving), outliers))
        fixed, moving = (
            pyramid.multiply_weight(mask.values) if mask else pyramid
            for pyramid, mask in zip(pyramids, masks, strict=True)
        )
        self.pyramids = fixed, moving

    def prepare_level(
        self, pyramids: Sequence[ImagePyramid], spacing_mm: float, displacement: Tensor, transform: Transform
    ) -> tuple[ImagePyramid, ImagePyramid]:
        """Create a level in which the fixed weight holds the excluded regions of both images.

        Args:
            pyramids: the attribute `pyramids`, or copies of them with other values.
            spacing_mm: the spacing of the level.
            displacement: the level's initial field (1, 3, I, J, K), in its voxels.
            transform: the transform that is applied after the displacement.

        Returns:
            The fixed and the moving level.
        """
        fixed, moving = (pyramid.get_level(spacing_mm) for pyramid in pyramids)
        if self._moving_mask is None or moving.weight is None:
            return fixed, moving
        mask = self._moving_mask.get_level(spacing_mm)
        warped_mask = mask.sample_at(transform.map_positions(displace_grid(fixed.grid, displacement)))[0]
        values = inpaint(moving.values, _compute_confidence(mask.values))
        weight = (moving.weight + 1 - mask.values).clamp_(0, 1)
        return fixed.multiply_weight(warped_mask), replace(moving, values=values, weight=weight)

    def sample_confidences(self, positions: SamplingGrid, transform: Transform) -> tuple[Tensor, Tensor] | None:
        """Locate the excluded regions of both images on any grid.

        Args:
            positions: the grid's voxels in the fixed world.
            transform: the fixed-to-moving transform.

        Returns:
            The fixed and the moving confidence (1, 1, I, J, K) for `inpaint`, or None if nothing is excluded.
        """
        if not (self._fixed_mask or self._moving_mask):
            return None
        ones = self.pyramids[0].values.new_ones(1, 1, *positions.shape)
        fixed = self._fixed_mask.sample_at(positions)[0] if self._fixed_mask else ones
        moving = self._moving_mask.sample_at(transform.map_positions(positions))[0] if self._moving_mask else ones
        return _compute_confidence(fixed), _compute_confidence(moving)

    def interpolate_field(self, displacement: Tensor, grid: Grid, spacing_mm: float, transform: Transform) -> Tensor:
        """Replace a field inside the excluded regions by the harmonic interpolant of the field outside them.

        Args:
            displacement: (1, 3, *grid.shape), in voxels.
            grid: the fixed grid of the level.
            spacing_mm: the spacing of the level.
            transform: the transform that is applied after the displacement.

        Returns:
            The field, of the same shape and unit.
        """
        masks = [self._fixed_mask.get_level(spacing_mm).values] if self._fixed_mask else []
        if self._moving_mask:
            positions = transform.map_positions(displace_grid(grid, displacement))
            masks.append(self._moving_mask.get_level(spacing_mm).sample_at(positions)[0])
        return inpaint(displacement, _compute_confidence(torch.stack(masks).prod(0))) if masks else displacement


def create_outlier_map(outliers: Sequence[Image | None], grid: Grid, transform: Transform) -> Image:
    """Combine the regions without a counterpart in one label map.

    Args:
        outliers: the mask of the fixed and of the moving image's regions, each on any grid, or None.
        grid: the fixed grid.
        transform: the fixed-to-moving transform.

    Returns:
        A uint8 image on `grid`: 1 for tissue that only the fixed image has, and 2 for that of the moving image.
    """
    labels = torch.zeros(1, *grid.shape, dtype=torch.uint8)
    for label, region, region_transform in zip((1, 2), outliers, (None, transform), strict=True):
        if region:
            labels[resample(region, grid, region_transform, labels=True).data.cpu()] = label
    return Image(labels, grid, "unmatched")


def _compute_confidence(mask: Tensor) -> Tensor:
    return (mask / _FULL_CONFIDENCE_WEIGHT).clamp_(0, 1)


def _create_mask(pyramid: ImagePyramid, outliers: Image | None) -> ImagePyramid | None:
    """Return a pyramid whose values are 0 in the excluded regions and their margin, or None if there are none."""
    if pyramid.weight is None and outliers is None:
        return None
    grid, mask = pyramid.grid, torch.ones_like(pyramid.values[:, :1])
    used_volume = mask.sum() if pyramid.weight is None else pyramid.weight.sum()
    if pyramid.weight is not None:
        from scipy import ndimage  # SciPy is slow to import.

        labels, _ = ndimage.label((pyramid.weight[0, 0] < _FULL_CONFIDENCE_WEIGHT).cpu().numpy())
        is_region = np.bincount(labels.ravel()) < _MAX_REGION_FRACTION * used_volume.item()
        is_region[0] = False
        mask.masked_fill_(torch.from_numpy(is_region[labels]).to(mask.device), 0)
    if outliers is not None:
        mask *= 1 - resample_mask(outliers, grid).to(mask.device)
    if mask.all():
        return None
    radii = [int(spacing < _MAX_MARGIN_SPACING_RATIO * grid.min_spacing) for spacing in grid.spacing]
    eroded = mask * (compute_box_mean(mask, radii) > _MIN_INTERIOR_FRACTION)
    return ImagePyramid(eroded if (mask - eroded).sum() < _MAX_MARGIN_FRACTION * used_volume else mask, None, grid)
