"""The same-subject model of the dense stage: a discrete search, then total variation with the tissue prior."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import apply_matrix
from transmorph.preprocessing.hounsfield import is_ct
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto.schedule import SLIDING_SCHEDULES
from transmorph.solvers.dense.search import SearchResult, plan_search_grid, search_displacements
from transmorph.solvers.dense.tissue import amplify_soft_tissue, classify_tissue
from transmorph.solvers.dense.total_variation import minimize_total_variation
from transmorph.stage import ImagePair

_RANGE_QUANTILES = (0.01, 0.99)  # Of the smooth field's displacement. The search covers the range between them.
_RANGE_MARGIN_VOXELS = 1.5  # Of the search grid. A smooth field underestimates the motion on both sides of a surface.
_MAX_RADIUS_VOXELS = 7  # Of the search grid.
# Of the finest level. Thick slices average anatomy, so their finest in-plane detail differs between two scans.
_THICK_SLICE_SHRINK_FACTOR = 1.25


class SlidingSolver:
    """Fits a field that can be discontinuous where organs slide, and that nearly preserves the volume of tissue.

    Args:
        pair: the images, 3-D and of the same contrast.
        pyramids: the fixed and the moving pyramid to optimize on.
        linear_transform: the transform that is applied after the resulting field.
        quality: a key of `SLIDING_SCHEDULES`.
        smoothness: the factor on the weight of the total variation.

    Attributes:
        schedule: the shrink factor and the iteration count of each level.
        displacement_mm: the current field (1, 3, I, J, K) along the world axes, on a control grid.
        records: the parameters of each solved level.
    """

    def __init__(
        self,
        pair: ImagePair,
        pyramids: tuple[ImagePyramid, ImagePyramid],
        linear_transform: Affine,
        quality: str,
        smoothness: float,
    ) -> None:
        self._pair, self._pyramids, self._smoothness = pair, pyramids, smoothness
        self._linear_transform = linear_transform
        min_factor = min(float(pair.fixed.grid.spacing.max()) / pair.resolution_mm, _THICK_SLICE_SHRINK_FACTOR)
        self.schedule = [(max(factor, min_factor), count) for factor, count in SLIDING_SCHEDULES[quality]]
        self._grids = [pair.fixed.grid.coarsened(factor * pair.resolution_mm) for factor, _ in self.schedule]
        self.records: list[dict[str, float]] = []
        self.displacement_mm, self._base = torch.zeros(1, 3, 1, 1, 1, device=pair.device), linear_transform
        self._tissue = classify_tissue(pair.images[0], pyramids[0].get_level(pair.resolution_mm))
        fixed, moving = map(amplify_soft_tissue, pair.images, pyramids) if all(map(is_ct, pair.images)) else pyramids
        self._metric_pyramids = fixed, moving

    def search(self, points: np.ndarray, targets: np.ndarray) -> None:
        """Initialize the field by the discrete search, for motion beyond the capture range of the first level.

        Args:
            points: (N, 3), fixed-world points at which motion is observable.
            targets: (N, 3), their approximate moving-world positions, which determine the range of the search.
        """
        # An affine fit to sliding organs has a shear and a scale that no organ has, and total variation would penalize
        # their removal. So the search is also run in the orientation that preceded the fit.
        grid = plan_search_grid(self._pair)
        searches: list[tuple[SearchResult, Affine]] = []
        for matrix in (self._linear_transform.linear_part(), self._pair.initial_transform.linear_part()):
            base, radii_mm = _plan_search_range(matrix, points, targets, grid)
            max_radii_mm = _MAX_RADIUS_VOXELS * grid.spacing
            if not searches or (radii_mm <= max_radii_mm).all():
                result = search_displacements(*self._pyramids, base, grid, np.minimum(radii_mm, max_radii_mm))
                searches.append((result, base))
        (self.displacement_mm, _), self._base = min(searches, key=lambda search: search[0].cost)

    @property
    def transform(self) -> Transform:
        """The complete transform at the resolution of the last solved level. It can fold."""
        return _create_field(self.displacement_mm, self._grids[len(self.records) - 1]).then(self._base)

    def solve_levels(
        self,
        level_count: int,
        initial_progress: float | None = None,
        compute_local_weight: Callable[[Transform], Tensor] | None = None,
    ) -> None:
        """Continue until `level_count` levels are solved.

        Args:
            level_count: at most the length of `schedule`.
            initial_progress: the fraction of the stage that was completed before the search; None reports nothing.
            compute_local_weight: maps `transform` after one level to the `local_weight` of `minimize_total_variation`
                on the next; None regularizes uniformly.
        """
        costs = [count * grid.voxel_count for (_, count), grid in zip(self.schedule, self._grids, strict=True)]

        def report_progress(fraction: float) -> None:
            if initial_progress is not None:
                completed = (sum(costs[: len(self.records)]) + fraction * costs[len(self.records)]) / sum(costs)
                self._pair.report_progress(initial_progress + (1 - initial_progress) * completed)

        for shrink_factor, iterations in self.schedule[len(self.records) : level_count]:
            spacing_mm = shrink_factor * self._pair.resolution_mm
            self.displacement_mm = minimize_total_variation(
                *self._metric_pyramids,
                spacing_mm,
                iterations,
                self._smoothness,
                self.displacement_mm,
                self._base,
                self._tissue,
                compute_local_weight(self.transform) if compute_local_weight and self.records else None,
                report_progress,
            )
            record = {"voxel_mm": round(spacing_mm, 3), "kept": 1.0, "shrink_factor": shrink_factor}
            self.records.append(record | {"iterations": iterations})

    def compute_displacement(self) -> tuple[Tensor, Grid]:
        """Return the field (1, 3, I, J, K) that precedes the linear transform, in voxels, and its grid. It can fold."""
        # Folding must be removed at full resolution, because a coarser field can fold between its voxels.
        grid = self._pair.fixed.grid.coarsened(self._pair.resolution_mm)
        residual = _create_field(self.displacement_mm, grid).then(self._base).then(self._linear_transform.inverse())
        return residual.shift_on(grid, self._pair.device), grid


def _create_field(displacement_mm: Tensor, grid: Grid) -> DisplacementFieldTransform:
    displacement = resize_antialiased(apply_matrix(grid.world_to_voxel[:3, :3], displacement_mm), grid.shape)
    return DisplacementFieldTransform.from_displacement(displacement, grid)


def _plan_search_range(
    matrix: np.ndarray, points: np.ndarray, targets: np.ndarray, grid: Grid
) -> tuple[Affine, np.ndarray]:
    """Return the transform with the linear part `matrix` that centres the residual motion, and the radii in mm."""
    to_voxels = grid.world_to_voxel[:3, :3]
    low, high = np.quantile((targets @ np.linalg.inv(matrix).T - points) @ to_voxels.T, _RANGE_QUANTILES, axis=0)
    offset = matrix @ grid.affine[:3, :3] @ (low + high) / 2
    return Affine(create_affine_matrix(matrix, offset)), ((high - low) / 2 + _RANGE_MARGIN_VOXELS) * grid.spacing
