"""The linear stages: a multi-start search on a coarse level, refined on finer levels."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.transform import Affine, Transform
from transmorph.losses import LocalNCC, Similarity
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto.acceptance import select_linear_transform
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.masking import MIN_MASK_OVERLAP, compute_mask_overlap
from transmorph.solvers.auto.parametric import plan_linear_spacings, select_linear_metric, should_swap_images
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.foreground import get_background_value
from transmorph.solvers.linear.gauss_newton import LinearLevelSolver
from transmorph.solvers.linear.global_search import compute_scale, search_globally
from transmorph.solvers.linear.local_fit import fit_descriptors_locally
from transmorph.solvers.linear.multistart import align_centroids, deduplicate_matrices, generate_initial_transforms
from transmorph.solvers.parametric.base import ParametricStage
from transmorph.solvers.parametric.parameterization import (
    TransformParameterization,
    compute_level_spacings,
    fit_parameterization,
)
from transmorph.stage import PROBE_VOXEL_COUNT, ImagePair, StageResult

_PARAMETER_COUNTS = {"translation": (2, 3), "rigid": (3, 6), "similarity": (4, 7), "affine": (6, 12)}  # 2-D, 3-D.
# The search radius of a global optimizer without and after the multi-start search, as fractions of the edge length.
_GLOBAL_SEARCH_RADIUS, _LOCAL_SEARCH_RADIUS = 0.25, 0.05


@dataclass(frozen=True)
class Linear(ParametricStage):
    """A translation, rigid, similarity or affine stage. The `auto` metric also aligns multimodal images.

    Attributes:
        name: the transform type: `translation`, `rigid`, `similarity` or `affine`.
        metric: the similarity or its name.
        optimizer: the optimizer's name; `auto` selects the fastest that supports the other options.
        density: the estimator of the joint histogram.
        samples: the size of a Halton sample; None uses all voxels.
        search: whether to begin with a multi-start search, which a user's initial transform also disables. If False,
            the stage optimizes locally from its initial transform, on every level.
    """

    name: str = "affine"
    _: KW_ONLY
    search: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", resolve_choice("linear stage", self.name, _PARAMETER_COUNTS))
        super().__post_init__()

    def count_parameters(self, ndim: int) -> int:
        return _PARAMETER_COUNTS[self.name][ndim - 2]

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        global_search = _GlobalSearch(pair, initial_transform)
        result = self._select_model(pair, initial_transform, global_search)
        return replace(result, diagnostics=global_search.diagnostics | result.diagnostics)

    def _select_model(
        self, pair: ImagePair, initial_transform: Transform, global_search: "_GlobalSearch"
    ) -> StageResult:
        arguments = pair, initial_transform, global_search
        result = self._fit(*arguments)
        if self.metric != "auto":
            return result
        rigid_stage = replace(self, name="translation" if self.name == "translation" else "rigid")
        fit_rigid = None if rigid_stage.name == self.name else partial(rigid_stage._fit, *arguments)
        fit_with_mi = partial(Linear(rigid_stage.name, "mi", search=self.search)._fit, *arguments)
        fit_locally = partial(fit_descriptors_locally, pair, transform_type=rigid_stage.name)
        return select_linear_transform(
            pair, initial_transform, result, fit_with_mi, fit_locally, fit_rigid, self.subject
        )

    def _fit(self, pair: ImagePair, initial_transform: Transform, global_search: "_GlobalSearch") -> StageResult:
        metric = self.apply_parzen_window(select_linear_metric(self.metric))
        # `LinearLevelSolver` is the fastest optimizer, and the only one that handles a batch of candidates.
        uses_level_solver = self.optimizer == "auto" and metric.differentiable and not self.samples
        uses_level_solver &= self.density in ("parzen", "gaussian")
        prealignment = initial_transform
        if not pair.has_initial_transform and isinstance(initial_transform, Affine):
            prealignment = align_centroids(pair, initial_transform)
        search_metric = metric if metric.differentiable else select_linear_metric("auto")

        def create_problem(transform: Transform, prealignment: Transform) -> _LinearProblem:
            pyramids = PairAnalysis(pair, prealignment).restrict_to_shared_anatomy()
            return _LinearProblem(self.name, search_metric, *pyramids, transform, pair.resolution_mm)

        problem = create_problem(initial_transform, prealignment)
        matrix = problem.initial_matrix
        initial_determinant = np.linalg.det(problem.to_affine(matrix).matrix)
        if self.search and not pair.has_initial_transform:
            matrix = problem.search_rigid()
            if replacement := global_search.find_replacement(problem, matrix):
                # The shared anatomy and the matching levels depend on the position and the scale.
                problem = create_problem(replacement, replacement)
                matrix = problem.refine_rigid(problem.initial_matrix[None])
        elif uses_level_solver:
            matrices = matrix[None]
            if not self.search:
                matrices, _ = problem.solvers[0](matrices, problem.search_type, iterations=40, initial_step_size=0.7)
            matrix = problem.refine_rigid(matrices)
        solvers = problem.solvers
        pair.report_progress(0.4)
        if self.metric in ("auto", "lncc"):
            metric = select_linear_metric(self.metric, solvers[1].fixed, solvers[1].moving, Affine(matrix))
            for solver in solvers:
                solver.metric = metric

        fallbacks, has_scale = {"nothing": initial_transform}, self.name != problem.search_type
        preserves_volume = np.isclose(np.linalg.det(problem.to_affine(matrix).matrix), initial_determinant)
        if has_scale and matrix is not problem.initial_matrix and preserves_volume:
            fallbacks["rigid"] = problem.to_transform(matrix)
        if uses_level_solver:
            matrix = problem.refine_with_scale(matrix) if has_scale else matrix
            pair.report_progress(0.7)
            for solver in solvers[2:]:
                (matrix,), _ = solver(matrix[None], self.name, iterations=10, initial_step_size=0.2)
        else:
            matrix = matrix @ self._fit_update(pair, problem, metric, matrix)
        return StageResult(problem.to_transform(matrix), fallbacks=fallbacks)

    def _fit_update(
        self, pair: ImagePair, problem: "_LinearProblem", metric: Similarity, matrix: np.ndarray
    ) -> np.ndarray:
        """Fit the update (4, 4) that precedes `matrix`, with the stage's optimizer, density and samples."""
        grid = problem.pyramids[0].grid
        model = TransformParameterization(self.name, grid)
        spacings_mm = compute_level_spacings(grid, problem.spacings_mm[int(self.search)], pair.resolution_mm)
        radius = (_LOCAL_SEARCH_RADIUS if self.search else _GLOBAL_SEARCH_RADIUS) * grid.edge_length_mm / spacings_mm[0]

        def on_progress(fraction: float) -> None:
            pair.report_progress(0.4 + 0.6 * fraction)

        return model.to_matrix(
            fit_parameterization(
                self, model, metric, problem.pyramids, Affine(matrix), spacings_mm, radius, on_progress
            )
        )


class _GlobalSearch:
    """The global search of one stage. It runs once, after the first local search, and serves the repeated fits too."""

    def __init__(self, pair: ImagePair, initial_transform: Transform) -> None:
        self.pair, self.initial_transform = pair, initial_transform
        self.diagnostics: dict[str, float] = {}
        self._replacement: Affine | None = None
        self._is_translation = False

    def find_replacement(self, problem: "_LinearProblem", matrix: np.ndarray) -> Affine | None:
        """Return a transform that is clearly better than the local result `matrix` of `problem`, or None."""
        if not isinstance(self.initial_transform, Affine) or problem.transform_type == "translation":
            return None
        has_scale = problem.transform_type != problem.search_type
        if not self.diagnostics:
            step = -1 if problem.is_swapped else 1
            pyramids = [self.pair.fixed, self.pair.moving][::step]
            background_values = [get_background_value(image) for image in self.pair.images][::step]
            result = search_globally(pyramids, background_values, problem.initial_matrix, matrix, has_scale)
            self._replacement = None if result.replacement is None else problem.to_affine(result.replacement)
            self._is_translation, self.diagnostics = result.is_translation, result.diagnostics
            self.diagnostics |= self._check_masks(result.diagnostics["search_score"])
        if self._is_translation and not isinstance(problem.solvers[0].metric, LocalNCC):
            return None  # The search uses local correlation, and a fit with another metric is independent evidence.
        if self._replacement is None or has_scale:
            return self._replacement
        is_rigid = np.isclose(np.linalg.det(self._replacement.matrix), np.linalg.det(self.initial_transform.matrix))
        return self._replacement if is_rigid else None

    def _check_masks(self, masked_score: float) -> dict[str, float]:
        """Return the diagnostic `mask_overlap` if the masks are nearly disjoint when the whole images are aligned.

        That is valid if the masked part has moved by itself. If the whole images match better, raise `InputError`.
        """
        pair = self.pair
        if None in pair.masks or compute_mask_overlap(pair, self.initial_transform) > MIN_MASK_OVERLAP:
            return {}
        unmasked = ImagePair(*pair.images, device=pair.device, max_voxel_count=PROBE_VOXEL_COUNT)
        whole = Linear("rigid")(unmasked, self.initial_transform)
        if (overlap := compute_mask_overlap(pair, whole.transform)) > MIN_MASK_OVERLAP:
            return {}
        if (score := whole.diagnostics["search_score"]) > masked_score:
            raise InputError(
                f"The masks of {pair.images[0].name} and {pair.images[1].name} select different anatomy: they overlap "
                f"by {overlap:.0%} when the whole images are aligned, and those match better (score {score:.2f}, "
                f"against {masked_score:.2f}). Correct fixed_mask or moving_mask, or pass an initial transform."
            )
        return {"mask_overlap": round(overlap, 4)}


class _LinearProblem:
    """The level solvers of one pair, and the conversion of their matrices to the complete transform."""

    def __init__(
        self,
        transform_type: str,
        metric: Similarity,
        fixed: ImagePyramid,
        moving: ImagePyramid,
        initial_transform: Transform,
        resolution_mm: float,
    ) -> None:
        self.transform_type = transform_type
        self.search_type = "translation" if transform_type == "translation" else "rigid"
        self.outer_transform: Transform = Affine()
        if not isinstance(initial_transform, Affine):
            moving = ImagePyramid(*moving.sample_at(initial_transform.map_positions(fixed.grid.positions)), fixed.grid)
            initial_transform, self.outer_transform = Affine(), initial_transform
        self.is_swapped = should_swap_images(fixed, moving)
        if self.is_swapped:
            fixed, moving, initial_transform = moving, fixed, initial_transform.inverse()
        self.initial_matrix, self.top_candidates = initial_transform.matrix, np.empty((0, 4, 4))
        self.pyramids, self.spacings_mm = (fixed, moving), plan_linear_spacings(fixed.grid, resolution_mm)
        scale = compute_scale(self.initial_matrix, fixed.grid.ndim)
        # Finest first, so that each pyramid level is downsampled from the previous one.
        self.solvers = [
            LinearLevelSolver(metric, fixed.get_level(spacing_mm), moving.get_level(scale * spacing_mm))
            for spacing_mm in reversed(self.spacings_mm)
        ][::-1]

    def to_affine(self, matrix: np.ndarray) -> Affine:
        return Affine(np.linalg.inv(matrix) if self.is_swapped else matrix)

    def to_transform(self, matrix: np.ndarray) -> Transform:
        return self.to_affine(matrix).then(self.outer_transform)

    def search_rigid(self) -> np.ndarray:
        """Return the best matrix of a multi-start search. The initial matrix always enters the final round."""
        solver = self.solvers[0]
        matrices = generate_initial_transforms(solver.fixed, solver.moving, self.initial_matrix, self.transform_type)
        rounds = (8, 0.7, max(7, len(matrices) // 5)), (6, 0.4, max(3, len(matrices) // 20))
        for iterations, step_size, retained_count in rounds:
            matrices, losses = solver(matrices, self.search_type, iterations, step_size)
            matrices = deduplicate_matrices(matrices[np.argsort(losses)], solver.fixed.grid)
            self.top_candidates, matrices = matrices[:7], matrices[:retained_count]
        return self.refine_rigid(np.concatenate((self.initial_matrix[None], matrices)))

    def refine_rigid(self, matrices: np.ndarray) -> np.ndarray:
        """Select the best of `matrices` on the second level, and refine it."""
        solver = self.solvers[1]
        matrices, losses = solver(matrices, self.search_type, iterations=4, initial_step_size=0.4)
        return solver(matrices[[np.argmin(losses)]], self.search_type, iterations=6, initial_step_size=0.2)[0][0]

    def refine_with_scale(self, rigid_matrix: np.ndarray) -> np.ndarray:
        """Optimize all parameters. In 2-D, which is cheap and has more local optima, also from the top candidates."""
        matrices, iterations = rigid_matrix[None], 12
        if self.pyramids[0].grid.ndim == 2 and len(self.top_candidates):
            candidates = np.concatenate((matrices, self.top_candidates))
            candidates, _ = self.solvers[0](candidates, self.transform_type, iterations=30, initial_step_size=0.5)
            matrices, iterations = np.concatenate((matrices, candidates)), 30
        matrices, losses = self.solvers[1](matrices, self.transform_type, iterations, initial_step_size=0.3)
        return matrices[np.argmin(losses)]
