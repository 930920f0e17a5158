"""Free-form deformation: cubic B-splines on control grids from coarse to fine, regularized by bending energy."""

import math
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.transform import Transform
from transmorph.ops.axes import multiply_axes
from transmorph.ops.sample import apply_matrix, sample_linear
from transmorph.solvers.auto.acceptance import select_deformation
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.parametric import MIN_VARIANCE, configure_bspline
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.solvers.metrics import create_similarity, get_metric_name
from transmorph.solvers.parametric.base import ParametricStage
from transmorph.solvers.parametric.control_grid import ControlGrid
from transmorph.solvers.parametric.evaluator import MetricEvaluator
from transmorph.solvers.parametric.minimization import optimize_parameters
from transmorph.stage import ImagePair, StageResult

# The default finest control grid: its cells per edge, if the image were a square or a cube, and their minimum size.
_DEFAULT_CELLS_PER_EDGE, _MIN_CELL_VOXELS = 24, 4
_MAX_CONTROL_POINTS = 2_000_000
_MIN_LEVEL_VOXELS = 16  # The edge length of the coarsest image level.
_OUTPUT_VOXELS_PER_CELL = 6  # Of the displacement field that stores the spline.
_LEVELS = ((4, 4, 30), (2, 4, 30), (1, 3, 20))  # Control spacing over the finest one, voxels per cell, iterations.
_ITERATION_FACTORS = {"fast": 0.5, "default": 1, "best": 3}


@dataclass(frozen=True)
class BSpline(ParametricStage):
    """A cubic B-spline free-form deformation. It also takes the `metric`, `optimizer`, `density` and `samples` options.

    Attributes:
        spacing: the finest control point spacing in mm; None selects it from the image size.
        smoothness: the regularization strength. Its square multiplies the bending energy.
        quality: `fast`, `default` or `best`, which scales the number of iterations.
    """

    name: str = field(default="bspline", init=False)
    _: KW_ONLY
    spacing: float | None = None
    smoothness: float = 1.0
    quality: str = "default"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("smoothness",) if self.spacing is None else ("spacing", "smoothness"):
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) < math.inf:
                raise InputError(f"The bspline stage's {name} must be a positive number, not {value!r}.")
            object.__setattr__(self, name, float(value))
        object.__setattr__(self, "quality", resolve_choice("quality", self.quality, _ITERATION_FACTORS))
        self._require_metric("The bspline stage needs a per-voxel gradient", lambda metric: metric.local)

    def validate_pair(self, pair: ImagePair) -> None:
        grid = pair.fixed.grid
        min_spacing_mm = max(2 * pair.resolution_mm, grid.edge_length_mm / _MAX_CONTROL_POINTS ** (1 / grid.ndim))
        if self.spacing and self.spacing < 0.999 * min_spacing_mm:
            raise InputError(
                f"{pair.images[0].name}: the control points of spacing={self.spacing:g} mm are too close for this "
                f"image. Use at least {min_spacing_mm:.3g} mm, or the dense stage."
            )

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        grid, analysis = pair.fixed.grid, PairAnalysis(pair, initial_transform)
        pyramids = analysis.restrict_to_shared_anatomy()
        metric, bending_weight = configure_bspline(self.metric, self.smoothness, analysis.is_monomodal(pyramids))
        default_mm = max(grid.edge_length_mm / _DEFAULT_CELLS_PER_EDGE, _MIN_CELL_VOXELS * pair.resolution_mm)
        finest_mm = self.spacing or default_mm
        diagnostics = {"metric": get_metric_name(metric), "spacing_mm": round(finest_mm, 3)}
        # Sampling at voxel centers avoids blur, but partial volume interpolation would then favor grid alignment.
        at_voxel_centers = self.density != "partial-volume"
        control_grid = ControlGrid(grid, grid.edge_length_mm)
        coefficients = torch.zeros(1, grid.ndim, *control_grid.shape)
        for index, (factor, voxels_per_cell, iterations) in enumerate(_LEVELS):
            spacing_mm = min(factor * finest_mm / voxels_per_cell, grid.edge_length_mm / _MIN_LEVEL_VOXELS)
            spacing_mm = max(spacing_mm, pair.resolution_mm)
            fixed, moving = (pyramid.get_level(spacing_mm) for pyramid in pyramids)
            radii = [max(round(2 * min(spacing_mm / axis_mm, 1.5)), 1) for axis_mm in fixed.grid.spacing]
            similarity = self.apply_parzen_window(create_similarity(metric, radii, MIN_VARIANCE))
            evaluator = MetricEvaluator(
                similarity, fixed, moving, initial_transform, self.density, self.samples, at_voxel_centers
            )
            previous_grid, control_grid = control_grid, ControlGrid(grid, factor * finest_mm)
            coefficients = control_grid.refit_coefficients(previous_grid, coefficients)
            model = _FreeFormModel(control_grid, evaluator, coefficients, bending_weight)
            parameters = coefficients.double().numpy().ravel() / model.scale
            iterations = round(iterations * _ITERATION_FACTORS[self.quality])
            parameters = optimize_parameters(evaluator, model, parameters, self.resolved_optimizer, iterations)
            coefficients = model.to_coefficients(torch.from_numpy(parameters)).cpu()
            pair.report_progress(4.0 ** (index + 1 - len(_LEVELS)))
        transform = _create_transform(pair, control_grid, coefficients).then(initial_transform)
        if self.metric != "auto":
            return StageResult(transform, diagnostics, {"nothing": initial_transform})
        selected = select_deformation(pair, initial_transform, transform, self.subject)
        return StageResult(selected.transform, diagnostics | selected.diagnostics)


def _create_transform(pair: ImagePair, control_grid: ControlGrid, coefficients: Tensor) -> Transform:
    """Sample the spline as a displacement field."""
    grid = pair.fixed.grid.coarsened(max(control_grid.spacing / _OUTPUT_VOXELS_PER_CELL, pair.resolution_mm))
    world_coefficients = control_grid.to_world_axes(coefficients.to(pair.device))
    displacement_mm = multiply_axes(world_coefficients, control_grid.compute_bases(grid.shape))
    return create_diffeomorphic_transform(apply_matrix(grid.world_to_voxel[:3, :3], displacement_mm), grid)


class _FreeFormModel:
    """The `DisplacementModel` of one control grid on one image level."""

    def __init__(
        self, control_grid: ControlGrid, evaluator: MetricEvaluator, coefficients: Tensor, bending_weight: float
    ) -> None:
        grid, values = evaluator.fixed.grid, evaluator.fixed_values
        self.control_grid, self.evaluator, self.device = control_grid, evaluator, values.device
        self.scale = math.sqrt(math.prod(control_grid.shape))
        self.bases = [torch.from_numpy(basis).to(values) for basis in control_grid.compute_bases(grid.shape)]
        # Similarities differ in their units, so the penalty is scaled by the total norm of this one's gradient. That is
        # measured at an offset of half a voxel, because it is nearly zero for aligned images.
        offset = torch.from_numpy(grid.affine[:3, grid.axes].sum(1, keepdims=True) / 2).to(values)
        with torch.enable_grad():
            displacement = (self._evaluate_spline(coefficients.to(self.device)) + offset).requires_grad_()
            (gradient,) = torch.autograd.grad(evaluator.compute_loss(displacement)[0], displacement)
        self.penalty_weight = bending_weight * gradient.square().sum(0).sqrt().sum().item() * control_grid.spacing**3

    def to_coefficients(self, parameters: Tensor) -> Tensor:
        return (self.scale * parameters.float()).view(1, -1, *self.control_grid.shape).to(self.device)

    def compute_displacement(self, parameters: Tensor) -> Tensor:
        return self._evaluate_spline(self.to_coefficients(parameters))

    def compute_penalty(self, parameters: Tensor) -> Tensor:
        return self.penalty_weight * self.control_grid.compute_bending_energy(self.to_coefficients(parameters))

    def _evaluate_spline(self, coefficients: Tensor) -> Tensor:
        displacement = multiply_axes(self.control_grid.to_world_axes(coefficients), self.bases)
        evaluator, grid = self.evaluator, self.evaluator.fixed.grid
        if evaluator.shape != grid.shape:
            displacement = sample_linear(displacement, evaluator.displace_points(0.0).apply_affine(grid.world_to_voxel))
        return displacement.view(3, -1)
