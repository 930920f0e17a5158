"""The projective and polynomial stages: nonlinear transforms with a few global parameters."""

import math
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.sample import apply_matrix
from transmorph.solvers.auto.acceptance import select_deformation
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.parametric import select_linear_metric
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.solvers.linear.stage import Linear
from transmorph.solvers.parametric.base import ParametricStage
from transmorph.solvers.parametric.parameterization import (
    TransformParameterization,
    compute_level_spacings,
    fit_parameterization,
)
from transmorph.stage import ImagePair, StageResult

# Edge lengths by number of dimensions, if the image were a square or a cube.
_FIRST_LEVEL_VOXELS = {2: 28, 3: 16}
_OUTPUT_FIELD_VOXELS = {2: 512, 3: 96}  # These transforms are too smooth to need more.
_SEARCH_RADIUS_VOXELS = 2
_POINTS_PER_BATCH = 1 << 17


@dataclass(frozen=True)
class _GlobalNonlinearStage(ParametricStage):
    """Runs the affine stage first, unless an earlier stage or the user supplied a transform."""

    def _create_parameterization(self, grid: Grid) -> TransformParameterization:
        return TransformParameterization(self.name, grid)

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        baseline_name, fallbacks, report_progress = "nothing", {}, pair.report_progress
        if initial_transform is pair.initial_transform and not pair.has_initial_transform:
            pair.report_progress = lambda fraction: report_progress(0.3 * fraction)
            affine_result = Linear("affine", self.metric, subject=self.subject)(pair, initial_transform)
            pair.report_progress, initial_transform = report_progress, affine_result.transform
            baseline_name, fallbacks = affine_result.diagnostics.get("kept", "affine"), affine_result.fallbacks

        def on_progress(fraction: float) -> None:
            report_progress(0.3 + 0.7 * fraction)

        grid = pair.fixed.grid
        model, coarsest_mm = self._create_parameterization(grid), grid.edge_length_mm / _FIRST_LEVEL_VOXELS[grid.ndim]
        spacings_mm = compute_level_spacings(grid, coarsest_mm, pair.resolution_mm)
        pyramids = PairAnalysis(pair, initial_transform).restrict_to_shared_anatomy()
        fixed, moving = (pyramid.get_level(spacings_mm[0]) for pyramid in pyramids)
        metric = self.apply_parzen_window(select_linear_metric(self.metric, fixed, moving, initial_transform))
        parameters = fit_parameterization(
            self, model, metric, pyramids, initial_transform, spacings_mm, _SEARCH_RADIUS_VOXELS, on_progress
        )
        transform = _create_transform(model, parameters, pair.device).then(initial_transform)
        diagnostics = {}
        if self.metric == "auto":
            selected = select_deformation(pair, initial_transform, transform, self.subject, is_global=True)
            if selected.transform is initial_transform:
                return StageResult(initial_transform, selected.diagnostics | {"kept": baseline_name}, fallbacks)
            diagnostics = selected.diagnostics
        return StageResult(transform, diagnostics, fallbacks | {baseline_name: initial_transform})


@dataclass(frozen=True)
class Projective(_GlobalNonlinearStage):
    """A homography, which preserves straight lines, as between two photographs of a plane.

    It takes the `metric`, `optimizer`, `density` and `samples` options of `Linear`.
    """

    name: str = field(default="projective", init=False)

    def count_parameters(self, ndim: int) -> int:
        return ndim * (ndim + 2)


@dataclass(frozen=True)
class Polynomial(_GlobalNonlinearStage):
    """A transform whose output coordinates are polynomials in the input coordinates.

    It takes the `metric`, `optimizer`, `density` and `samples` options of `Linear`.

    Attributes:
        degree: the total degree, from 2 to 5.
    """

    name: str = field(default="polynomial", init=False)
    _: KW_ONLY
    degree: int = 2

    def __post_init__(self) -> None:
        if not isinstance(self.degree, Integral) or not 2 <= self.degree <= 5:
            raise InputError(f"A polynomial's degree must be 2, 3, 4 or 5, not {self.degree!r}.")
        super().__post_init__()

    def count_parameters(self, ndim: int) -> int:
        return ndim * math.comb(ndim + self.degree, ndim)

    def _create_parameterization(self, grid: Grid) -> TransformParameterization:
        return TransformParameterization(self.name, grid, self.degree)


def _create_transform(model: TransformParameterization, parameters: np.ndarray, device: torch.device) -> Transform:
    """Decompose the transform into a residual field and the least-squares affine, which extends beyond the grid."""
    grid = model.grid.coarsened(model.grid.edge_length_mm / _OUTPUT_FIELD_VOXELS[model.grid.ndim])
    margin = (np.array(grid.shape) > 1).astype(int)  # A field is constant over its outermost half voxel.
    grid, centering = grid.get_subgrid(-margin, grid.shape + 2 * margin), create_affine_matrix(offset=-grid.centre)
    points = grid.positions.apply_affine(centering).to_coordinates(device)[0].flatten(1)
    batches = map(model.compute_terms, points.split(_POINTS_PER_BATCH, 1))
    displacement = torch.cat([model.compute_displacement(torch.from_numpy(parameters), terms) for terms in batches], 1)
    # About the center, the least-squares translation is the mean. `pinv` gives a slice's normal a zero derivative.
    cross_moments, moments = ((rows.double() @ points.T.double()).cpu().numpy() for rows in (displacement, points))
    jacobian = cross_moments @ np.linalg.pinv(moments, rcond=1e-9, hermitian=True)
    linear, translation, shape = np.eye(3) + jacobian, displacement.mean(1, keepdim=True), (1, 3, *grid.shape)
    residual = (displacement - translation).view(shape) - apply_matrix(jacobian, points.view(shape))
    residual = apply_matrix(grid.world_to_voxel[:3, :3] @ np.linalg.inv(linear), residual)
    matrix = np.linalg.inv(centering) @ create_affine_matrix(linear, translation[:, 0].cpu().numpy()) @ centering
    return create_diffeomorphic_transform(residual, grid).then(Affine(matrix))
