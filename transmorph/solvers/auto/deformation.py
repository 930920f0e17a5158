"""The dense stage's sequence of decisions: missing correspondence, the model, and whether to keep its result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform, compose_transforms
from transmorph.solvers.auto.acceptance import select_deformation
from transmorph.solvers.auto.dense import DensePolicy
from transmorph.solvers.auto.motion_evidence import MotionEvidence
from transmorph.solvers.auto.outliers import detect_outliers
from transmorph.solvers.auto.subject import select_same_subject_solver
from transmorph.solvers.dense.exclusion import create_outlier_map
from transmorph.solvers.dense.multiresolution import MultiresolutionSolver
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.solvers.metrics import get_metric_name
from transmorph.stage import ImagePair, StageResult

SolverFactory = Callable[[Sequence[Image | None]], MultiresolutionSolver]
"""Creates a solver that excludes the specified regions of the fixed and the moving image."""


def fit_deformation(
    pair: ImagePair, initial_transform: Transform, policy: DensePolicy, create_solver: SolverFactory
) -> StageResult:
    """Run the dense solver, with those tests between its levels and after them that `policy` enables.

    Args:
        pair: the images.
        initial_transform: the fixed-to-moving transform before the deformation.
        policy: the levels and the tests.
        create_solver: creates a solver for these arguments.

    Returns:
        The selected transform, with the evidence of each test in its diagnostics.
    """
    result = _fit_model(pair, initial_transform, policy, create_solver, outliers=(None, None))
    if not policy.selects_model:
        return result
    # `same` demands a significant gain, since a smooth field fits noise, unless the subject test chose the model.
    subject = "auto" if "subject" in result.diagnostics else policy.subject
    selected = select_deformation(pair, initial_transform, result.transform, subject)
    is_rejected = selected.transform is initial_transform
    if not is_rejected and policy.revise_small_motion():
        revised = fit_deformation(pair, initial_transform, policy, create_solver)
        if revised.diagnostics.get("kept") != "nothing":
            return revised
    transform = _unfold_first_field(initial_transform) if is_rejected else selected.transform
    return replace(result, transform=transform, diagnostics=result.diagnostics | selected.diagnostics)


def _fit_model(
    pair: ImagePair,
    initial_transform: Transform,
    policy: DensePolicy,
    create_solver: SolverFactory,
    outliers: Sequence[Image | None],
) -> StageResult:
    """Fit a model without the regions `outliers`. If there are none but some are detected, start again."""
    solver = create_solver(outliers)
    solver.solve_levels(policy.test_level_count)
    if policy.tests_outliers and not any(outliers):
        deformed = solver.field.then(solver.outer_transform)
        is_monomodal = policy.is_monomodal
        outliers = detect_outliers(solver.pyramids, pair.resolution_mm, initial_transform, deformed, is_monomodal)
        if any(outliers):
            result = _fit_model(pair, initial_transform, policy, create_solver, outliers)
            outlier_map = create_outlier_map(outliers, pair.images[0].grid, result.transform)
            return replace(result, maps={outlier_map.name: outlier_map})
    diagnostics: dict[str, Any] = {"metric": get_metric_name(policy.metric), "model": "smooth"}
    same_subject, is_repeat_scan = None, False
    if policy.tests_subject and isinstance(initial_transform, Affine):
        selection = select_same_subject_solver(pair, policy, solver, initial_transform)
        same_subject, is_repeat_scan, diagnostics["subject"] = selection
    evidence = MotionEvidence(solver.pyramids, pair.resolution_mm, initial_transform) if is_repeat_scan else None
    if same_subject:
        compute_local_weight = evidence.compute_regularization_weight if evidence else None
        same_subject.solve_levels(len(same_subject.schedule), solver.progress, compute_local_weight)
        diagnostics |= {"model": "same-subject", "levels": solver.records + same_subject.records}
        displacement, grid = same_subject.compute_displacement()
    else:
        solver.solve_levels(len(policy.levels))
        diagnostics["levels"] = solver.records
        displacement, grid = solver.displacement, solver.grid
    if evidence:
        displacement = evidence.shrink_displacement(displacement, grid)
    return StageResult(create_diffeomorphic_transform(displacement, grid).then(solver.outer_transform), diagnostics)


def _unfold_first_field(transform: Transform) -> Transform:
    """Remove folding from a leading field, such as a network's, for a run that adds no deformation to it."""
    field, *remainder = transform.components
    if not isinstance(field, DisplacementFieldTransform):
        return transform
    return compose_transforms((create_diffeomorphic_transform(field.shift_on(field.grid), field.grid), *remainder))
