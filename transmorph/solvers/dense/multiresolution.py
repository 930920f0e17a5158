"""The dense solver's loop over the pyramid levels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import (
    Affine,
    DisplacementFieldTransform,
    Transform,
    compose_transforms,
    extract_affine,
)
from transmorph.ops.warp import compose_displacements, resize_displacement
from transmorph.preprocessing.contrast_transfer import transfer_contrast
from transmorph.preprocessing.descriptors import compute_descriptor_pair, equalize_histogram, select_source_spacing
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto.dense import DensePolicy
from transmorph.solvers.auto.schedule import MAX_FINE_SHRINK_FACTOR, LevelConfig
from transmorph.solvers.dense.exclusion import Exclusion
from transmorph.solvers.dense.level import solve_level
from transmorph.solvers.foreground import get_background_value
from transmorph.solvers.objective import displace_grid
from transmorph.stage import ImagePair

# Of `equalize_histogram`, by `LevelConfig.features`. Correlation is more sensitive to amplified noise.
_EQUALIZATION_STRENGTHS = {"descriptors": 1.0, "transferred": 0.5}


class MultiresolutionSolver:
    """One coarse-to-fine run of the dense solver, which the caller can inspect between levels.

    Args:
        pair: the images.
        initial_transform: the fixed-to-moving transform before the deformation.
        policy: the levels and the pyramids.
        projection: (3, 3), onto the fixed-world directions in which points may move; None allows all.
        outliers: for each image, a mask on any grid of the voxels without a counterpart, or None.

    Attributes:
        pyramids: the fixed and the moving pyramid, with zero weight in all excluded regions.
        grid: the fixed grid of the last solved level.
        displacement: (1, 3, *grid.shape), in voxels.
        outer_transform: the transform that is applied after the displacement.
        records: the parameters of each solved level.
    """

    def __init__(
        self,
        pair: ImagePair,
        initial_transform: Transform,
        policy: DensePolicy,
        projection: np.ndarray | None,
        outliers: Sequence[Image | None],
    ) -> None:
        self._pair, self._policy, self._projection = pair, policy, projection
        self._exclusion = Exclusion(pair, policy.pyramids, outliers)
        self._costs = [
            level.iterations * grid.voxel_count for level, grid in zip(policy.levels, policy.grids, strict=True)
        ]
        self.pyramids, self.grid, self.outer_transform = self._exclusion.pyramids, policy.grids[0], initial_transform
        self.displacement = torch.zeros(1, 3, *self.grid.shape, device=pair.device)
        self._pyramids_by_features = {"intensities": self.pyramids}
        self.records: list[dict[str, float]] = []

    @property
    def field(self) -> DisplacementFieldTransform:
        """The current displacement as a transform, which can fold."""
        return DisplacementFieldTransform.from_displacement(self.displacement, self.grid)

    @property
    def progress(self) -> float:
        """The fraction of the work that the solved levels account for."""
        return sum(self._costs[: len(self.records)]) / sum(self._costs)

    def solve_levels(self, level_count: int) -> None:
        """Continue until `level_count` levels are solved, or until the policy ends the run."""
        for index in range(len(self.records), level_count):
            if not (level := self._policy.configure_level(index)):
                return
            grid, spacing_mm = self._policy.grids[index], level.shrink_factor * self._pair.resolution_mm
            start = resize_displacement(self.displacement, grid.shape)
            # Fine levels absorb earlier fields, such as a network's, so that those are regularized and unfolded too.
            absorbs_fields = level.shrink_factor <= MAX_FINE_SHRINK_FACTOR and self._projection is None
            while absorbs_fields and (split := _split_first_field(self.outer_transform)):
                field, self.outer_transform = split
                start = compose_displacements(field.shift_on(grid, self._pair.device), start)
            outer, projection = self.outer_transform, np.eye(3) if self._projection is None else self._projection
            pyramids = self._get_pyramids(level.features)
            fixed, moving, transform = self._prepare_level(pyramids, level, grid, start)
            on_progress = partial(self._report_progress, index)
            updated = solve_level(fixed, moving, level, spacing_mm, start, transform, projection, on_progress)
            updated = self._exclusion.interpolate_field(updated, grid, spacing_mm, outer)
            self.displacement, kept_fraction = self._policy.validate_update(pyramids, level, start, updated, outer)
            self.grid = grid
            record = {"voxel_mm": round(spacing_mm, 3), "kept": kept_fraction, "shrink_factor": level.shrink_factor}
            sigmas = {"gradient_sigma": float(level.gradient_sigma), "field_sigma": float(level.field_sigma)}
            self.records.append(record | {"iterations": level.iterations} | sigmas)

    def _get_pyramids(self, features: str) -> Sequence[ImagePyramid]:
        """Return the pyramids from which `features` are computed."""
        if features not in self._pyramids_by_features:
            fixed, moving = (
                equalize_histogram(pyramid, get_background_value(image), _EQUALIZATION_STRENGTHS[features])
                for pyramid, image in zip(self.pyramids, self._pair.images, strict=True)
            )
            self._pyramids_by_features[features] = fixed, moving
        return self._pyramids_by_features[features]

    def _prepare_level(
        self, pyramids: Sequence[ImagePyramid], level: LevelConfig, grid: Grid, displacement: Tensor
    ) -> tuple[ImagePyramid, ImagePyramid, Transform]:
        """Return the two images that `level` compares, and the transform between them after the displacement."""
        pair, transform = self._pair, self.outer_transform
        spacing_mm = level.shrink_factor * pair.resolution_mm
        if level.features == "intensities":
            return *self._exclusion.prepare_level(pyramids, spacing_mm, displacement, transform), transform
        if level.features == "transferred":
            fixed, moving = self._exclusion.prepare_level(pyramids, spacing_mm, displacement, transform)
            positions = transform.map_positions(displace_grid(grid, displacement))
            return *transfer_contrast(fixed, moving, positions, extract_affine(transform)), transform
        source_mm = select_source_spacing(pair.fixed.grid, spacing_mm, pair.resolution_mm)
        displacement = resize_displacement(displacement, pair.fixed.grid.coarsened(source_mm).shape)
        sources = self._exclusion.prepare_level(pyramids, source_mm, displacement, transform)
        return *compute_descriptor_pair(*sources, transform, grid), Affine()

    def _report_progress(self, index: int, fraction: float) -> None:
        self._pair.report_progress((sum(self._costs[:index]) + fraction * self._costs[index]) / sum(self._costs))


def _split_first_field(transform: Transform) -> tuple[Transform, Transform] | None:
    """Return the first field, conjugated by the matrices before it, and the remainder; None if there is no field."""
    for index, component in enumerate(transform.components):
        if isinstance(component, DisplacementFieldTransform):
            matrices = transform.components[:index]
            field = compose_transforms((*matrices, component, *(matrix.inverse() for matrix in matrices)))
            return field, compose_transforms((*matrices, *transform.components[index + 1 :]))
    return None
