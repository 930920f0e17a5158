"""Selection of the transform model: the stiffest candidate that is not clearly worse than a more flexible one.

The candidates are the initial transform, a rigid one, an affine one, a smooth deformation and a detailed one. A more
flexible model always improves the similarity that it optimizes, so they are compared by `EdgeAgreement` instead.
A deformation could fit those edges too, so it is represented by a low-pass filtered copy, which cannot.
Where `local_motion` finds that one region has moved, the deformation replaces a stiffer candidate in that region.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import DisplacementFieldTransform, Transform
from transmorph.losses import MutualInformation
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.sample import apply_matrix
from transmorph.runtime.device import copy_to_host
from transmorph.solvers.auto.agreement import GOOD_FIT_AGREEMENT, EdgeAgreement, get_edge_evaluator
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.local_motion import detect_local_motion
from transmorph.solvers.auto.modality import Contrast
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.stage import PROBE_VOXEL_COUNT, ImagePair, StageResult

SUBJECTS = ("auto", "same", "different")


class Margin(NamedTuple):
    """What a flexible candidate must reach for a stiffer one to be clearly worse, on the scale of `EdgeAgreement`.

    Attributes:
        min_gain: the difference in agreement.
        min_z_score: the significance of that difference, in standard deviations.
        min_agreement: the flexible candidate's own agreement.
    """

    min_gain: float = 0.0
    min_z_score: float = -math.inf
    min_agreement: float = -math.inf


# Between images of equal appearance a gain in similarity is evidence, and between different subjects a deformation is
# certain. Then the flexible model only has to do no harm, since a local change has no significant effect on the total.
_NO_HARM_MARGIN = Margin(min_gain=-0.01)
_FALLBACK_MARGIN = Margin(min_gain=1e-6)  # Any gain above the rounding error.
_LINEAR_MARGIN = Margin(min_z_score=2.5)
_LOCAL_MARGINS = {2: Margin(min_z_score=4.0), 3: Margin(min_z_score=1.0)}  # In a slice, a descent can overfit.
_DEFORMATION_MARGINS = {2: Margin(min_z_score=4.5), 3: Margin(min_z_score=3.5)}  # A slice has more false matches.
_SCALED_DEFORMATION_MARGIN = Margin(min_z_score=2.0)  # The linear stage has shown that the anatomy differs.
_CORE_MARGIN = Margin(min_gain=0.02, min_z_score=2.5, min_agreement=GOOD_FIT_AGREEMENT)
_CORE_GAIN_MARGIN = Margin(min_z_score=2.5)
_DETAIL_MARGIN = Margin(min_gain=0.02)
# The headers are evidence themselves, so a candidate must exceed the agreement that it reaches between unrelated edges.
_CHANCE_LINEAR_AGREEMENT, _CHANCE_DEFORMATION_AGREEMENT = 0.17, 0.24
_MAX_WEAK_AGREEMENT = 0.25  # A search's result below it can be a false match, so it competes with a local fit.
_MAX_SESSION_MOTION_MM = 15  # A smaller rigid correction confirms that the headers place one subject in one frame.

_DECISIVE_MISFIT_RATIO = 0.5  # Of 1 - agreement. Overfitting does not reach it, so it needs no z-score.
_MIN_OVERLAP_RATIO = 0.2  # A stiffer candidate with less of the flexible one's overlap is clearly worse.
_MIN_MI_RATIO, _CHANCE_MI = 1.1, 0.15  # A significant gain in mutual information, and its level by chance in nats.
_MIN_DEFORMATION_MI_RATIO = 1.04  # The gain in mutual information that confirms a gain in edge agreement.
_SMOOTH_SIGMA_VOXELS = {2: 4, 3: 2}  # Of that level, by number of dimensions: the low-pass of the smooth deformation.
_MAX_BIAS_VOXELS = 1.0  # In a deformation that is smaller on average, the bias of the metric can exceed the detail.
_PROBE_SIGMA_FACTOR = 2  # A deformation is represented by a copy that is this much smoother.
_RIGID_TOLERANCE = 1e-3  # On the singular values of a matrix.


def select_linear_transform(
    pair: ImagePair,
    initial_transform: Transform,
    linear_result: StageResult,
    fit_with_mi: Callable[[], StageResult],
    fit_locally: Callable[[Transform], Transform],
    fit_rigid: Callable[[], StageResult] | None = None,
    subject: str = "auto",
) -> StageResult:
    """Select among the initial transform, a rigid one and a linear stage's result.

    Args:
        pair: the images.
        initial_transform: the transform before the linear stage.
        linear_result: the stage's result.
        fit_with_mi: repeats the fit without scaling, with mutual information as the metric.
        fit_locally: refines a transform on descriptors, without scaling and without a search.
        fit_rigid: repeats the fit without scaling; None if `linear_result` has no scaling.
        subject: one of `SUBJECTS`.

    Returns:
        The selected transform. Its diagnostics hold the evidence under `selection`, and `kept` names a stiffer model.
    """
    transform = linear_result.transform
    expects_flexible = _expects_flexible_model(subject, Contrast.SIMILAR, pair, transform)
    if expects_flexible and not fit_rigid:
        return linear_result
    evaluator = get_edge_evaluator(pair, transform)
    agreement = evaluator.measure_agreement(transform)
    if expects_flexible and fit_rigid:
        # The stage's intermediate rigid result saves a second fit.
        stiff = evaluator.measure_agreement(linear_result.fallbacks.get("rigid") or fit_rigid().transform)
        # A similar contrast can be another modality, such as a PET of low uptake, whose outline sets the scale.
        is_certain = _expects_flexible_model(subject, Contrast.EQUAL, pair, transform)
        if _is_clearly_worse(stiff, agreement, _NO_HARM_MARGIN if is_certain else _LINEAR_MARGIN):
            evidence = _describe_selection("The scaling does no harm.", {"rigid": stiff, "fitted": agreement})
            return replace(linear_result, diagnostics=linear_result.diagnostics | evidence)

    rigid_transform = fit_rigid().transform if fit_rigid else transform
    initial, rigid = evaluator.measure_agreement(initial_transform), evaluator.measure_agreement(rigid_transform)
    has_mi_gain = False
    if rigid.total < GOOD_FIT_AGREEMENT:  # With few edges in common, correlation can miss the optimum.
        mi_transform = fit_with_mi().transform
        mi_fit = evaluator.measure_agreement(mi_transform)
        initial_mi, rigid_mi, fitted_mi = _measure_mi(pair, initial_transform, rigid_transform, mi_transform)
        if _is_clearly_worse(rigid, mi_fit, _LINEAR_MARGIN) or (
            fitted_mi > rigid_mi and not _is_clearly_worse(mi_fit, rigid, _LINEAR_MARGIN)
        ):
            rigid_transform, rigid, rigid_mi = mi_transform, mi_fit, fitted_mi
        # A rigid transform cannot fit one boundary to another, so the whole image is evidence for it too.
        has_mi_gain = rigid_mi >= max(_MIN_MI_RATIO * initial_mi, _CHANCE_MI)
        has_mi_gain &= not _is_clearly_worse(rigid, initial, _LINEAR_MARGIN)
    else:  # Different outlines bias correlation, which weights the strongest edges most. Descriptors do not.
        refined_transform = fit_locally(rigid_transform)
        if _is_clearly_worse(rigid, refined := evaluator.measure_agreement(refined_transform), _LINEAR_MARGIN):
            rigid_transform, rigid = refined_transform, refined
    agreements, baseline, local_transform = {"nothing": initial}, initial, None
    if rigid.total < _MAX_WEAK_AGREEMENT and initial.overlap > _MIN_OVERLAP_RATIO * rigid.overlap:
        # One descent tries far fewer transforms than a search, so it need not exceed the search's chance agreement.
        candidate = fit_locally(initial_transform)
        agreements["local"] = evaluator.measure_agreement(candidate)
        if _is_clearly_worse(initial, agreements["local"], _LOCAL_MARGINS[evaluator.grid.ndim]):
            baseline, local_transform = agreements["local"], candidate
        has_mi_gain &= rigid.total > baseline.total
    agreements |= {"rigid": rigid} | ({"fitted": agreement} if fit_rigid else {})

    margin = _LINEAR_MARGIN
    if initial_transform is pair.initial_transform:
        margin = margin._replace(min_agreement=_CHANCE_LINEAR_AGREEMENT)
    if not (has_mi_gain or any(_is_clearly_worse(baseline, flexible, margin) for flexible in (rigid, agreement))):
        if local_transform:
            evidence = _describe_selection("No fit is clearly better than the local one.", agreements)
            kept = {"kept": "rigid"} if fit_rigid else {}
            return StageResult(local_transform, linear_result.diagnostics | evidence | kept)
        evidence = _describe_selection("No fit is clearly better than the initial transform.", agreements)
        return StageResult(initial_transform, linear_result.diagnostics | evidence | {"kept": "nothing"})
    has_scale_gain = fit_rigid and _is_clearly_worse(rigid, agreement, _LINEAR_MARGIN)
    if has_scale_gain and not _harms_core(pair, rigid_transform, transform):
        evidence = _describe_selection("The rigid transform aligns the edges clearly worse.", agreements)
        return StageResult(transform, linear_result.diagnostics | evidence)
    reason = "The initial transform is refuted" + (", and scaling is not clearly better." if fit_rigid else ".")
    evidence = _describe_selection(reason, agreements)
    return StageResult(rigid_transform, linear_result.diagnostics | evidence | ({"kept": "rigid"} if fit_rigid else {}))


def select_deformation(
    pair: ImagePair, initial_transform: Transform, transform: Transform, subject: str = "auto", is_global: bool = False
) -> StageResult:
    """Select among the initial transform, a smoothed copy of a deformation and the deformation itself.

    Args:
        pair: the images.
        initial_transform: the transform without the deformation.
        transform: the transform with it.
        subject: one of `SUBJECTS`.
        is_global: whether the deformation has too few parameters to fit single edges, so that it is never smoothed.

    Returns:
        The selected transform. Its diagnostics hold the evidence under `selection`; `kept` is `nothing` if the
        deformation is rejected.
    """
    evaluator = get_edge_evaluator(pair, initial_transform)
    grid = evaluator.grid
    displacement = _compute_residual_displacement(grid, initial_transform, transform, pair.device)
    sigmas = _SMOOTH_SIGMA_VOXELS[grid.ndim] * evaluator.spacing_mm / grid.spacing

    def create_transform(field: Tensor) -> Transform:
        return DisplacementFieldTransform.from_displacement(field, grid).then(initial_transform)

    probe = transform if is_global else create_transform(smooth_gaussian(displacement, _PROBE_SIGMA_FACTOR * sigmas))
    initial, smooth = evaluator.measure_agreement(initial_transform), evaluator.measure_agreement(probe)
    agreements = {"nothing": initial, "smooth": smooth}
    if expects_flexible := _expects_flexible_model(subject, Contrast.EQUAL, pair, initial_transform, transform):
        margin = _NO_HARM_MARGIN
    else:
        scales = np.linalg.svd(initial_transform.linear_part(), compute_uv=False)
        is_fitted = initial_transform is not pair.initial_transform
        has_scale = is_fitted and subject == "auto" and np.abs(scales - 1).max() > _RIGID_TOLERANCE
        margin = _SCALED_DEFORMATION_MARGIN if has_scale else _DEFORMATION_MARGINS[grid.ndim]
        correction_mm = evaluator.spacing_mm * evaluator.measure_distance(initial_transform, pair.initial_transform)
        if not has_scale and correction_mm < _MAX_SESSION_MOTION_MM:
            margin = margin._replace(min_agreement=_CHANCE_DEFORMATION_AGREEMENT)
    has_gain = _is_clearly_worse(initial, smooth, margin)
    if has_gain and not (expects_flexible or _has_appearance(Contrast.EQUAL, pair, initial_transform, transform)):
        # Different outlines, as of the brain in a PET and the scalp in an MR, displace the interior's outer layers.
        # Edges that lie elsewhere in each modality attract a deformation too, but that hardly relates the intensities.
        initial_mi, deformed_mi = _measure_mi(pair, initial_transform, probe)
        has_gain = deformed_mi >= _MIN_DEFORMATION_MI_RATIO * initial_mi
        has_gain &= _is_clearly_worse(*_measure_core(pair, initial_transform, probe), _CORE_GAIN_MARGIN)
    if has_gain:
        keeps_detail = is_global or expects_flexible
        keeps_detail = keeps_detail or evaluator.measure_distance(transform, initial_transform) >= _MAX_BIAS_VOXELS
        if not keeps_detail:
            kept = smooth_gaussian(displacement, sigmas)
            stiff = create_transform(kept)
            agreements["detailed"] = evaluator.measure_agreement(stiff)
            keeps_detail = _is_clearly_worse(smooth, agreements["detailed"], _DETAIL_MARGIN)
        if keeps_detail:
            reason = "does no harm" if expects_flexible else "aligns the edges clearly better"
            return StageResult(transform, _describe_selection(f"The deformation {reason}.", agreements))
        reason = "A smoothed copy of the deformation is kept, since its detail is not clearly better."
    else:
        kept, stiff = torch.zeros_like(displacement), initial_transform
        reason = "The deformation does not align the edges clearly better."

    weight = None if is_global else detect_local_motion(pair, initial_transform, stiff, displacement, grid)
    if weight is not None:
        kept, reason = kept.lerp(displacement, weight), f"{reason} It is kept in full where the texture has moved."
    elif not has_gain:
        return StageResult(initial_transform, _describe_selection(reason, agreements) | {"kept": "nothing"})
    field = create_diffeomorphic_transform(kept, grid)
    return StageResult(field.then(initial_transform), _describe_selection(reason, agreements))


def select_candidate(pair: ImagePair, candidates: Sequence[Transform]) -> int:
    """Select among transforms that need no significant gain, such as a stage's result and its fallbacks.

    Args:
        pair: the images.
        candidates: fixed-to-moving transforms, the stiffest first. A tie selects the stiffer one.

    Returns:
        The index of the selected candidate.
    """
    evaluator = get_edge_evaluator(pair, candidates[-1])
    agreements, selected_index = [evaluator.measure_agreement(candidate) for candidate in candidates], 0
    for index in range(1, len(candidates)):
        if _is_clearly_worse(agreements[selected_index], agreements[index], _FALLBACK_MARGIN):
            selected_index = index
    return selected_index


def _expects_flexible_model(subject: str, min_contrast: Contrast, pair: ImagePair, *transforms: Transform) -> bool:
    return subject == "different" or (subject == "auto" and _has_appearance(min_contrast, pair, *transforms))


def _has_appearance(min_contrast: Contrast, pair: ImagePair, *transforms: Transform) -> bool:
    """Test for equal sharpness, and for `min_contrast` under any of `transforms`, since misalignment can hide it."""
    analyses = [PairAnalysis(pair, transform) for transform in transforms]
    if any(analyses[0].estimate_matching_sigmas()):
        return False
    return any(analysis.classify_contrast() >= min_contrast for analysis in analyses)


def _is_clearly_worse(stiff: EdgeAgreement, flexible: EdgeAgreement, margin: Margin) -> bool:
    is_decisive = 1 - flexible.total < _DECISIVE_MISFIT_RATIO * (1 - stiff.total)
    if is_decisive or stiff.overlap < _MIN_OVERLAP_RATIO * flexible.overlap:
        return True
    return (
        flexible.total - stiff.total >= margin.min_gain
        and flexible.compute_z_score(stiff) >= margin.min_z_score
        and flexible.total >= margin.min_agreement
    )


def _harms_core(pair: ImagePair, stiff: Transform, flexible: Transform) -> bool:
    """Test whether `flexible` gains by matching two layers of the wall, such as skull and scalp, at the core's cost."""
    stiff_agreement, flexible_agreement = _measure_core(pair, stiff, flexible)
    return _is_clearly_worse(flexible_agreement, stiff_agreement, _CORE_MARGIN)


def _measure_core(pair: ImagePair, stiff: Transform, flexible: Transform) -> tuple[EdgeAgreement, EdgeAgreement]:
    evaluator = get_edge_evaluator(pair, stiff, core_only=True)
    return evaluator.measure_agreement(stiff), evaluator.measure_agreement(flexible)


def _measure_mi(pair: ImagePair, *transforms: Transform) -> list[float]:
    fixed, moving = pair.select_levels(PROBE_VOXEL_COUNT)
    mi_loss = MutualInformation(intensity_range=(0, 1))
    losses = copy_to_host(*(mi_loss(*fixed.warp_moving(moving, transform)) for transform in transforms))
    return [-loss.item() for loss in losses]


def _compute_residual_displacement(
    grid: Grid, initial_transform: Transform, transform: Transform, device: torch.device
) -> Tensor:
    """Return the field (1, 3, I, J, K), in voxels, that approximates `transform` when `initial_transform` follows."""
    difference = transform.shift_on(grid, device) - initial_transform.shift_on(grid, device)
    inverse_linear = np.linalg.inv(initial_transform.linear_part())
    return apply_matrix(grid.world_to_voxel[:3, :3] @ inverse_linear @ grid.affine[:3, :3], difference)


def _describe_selection(reason: str, agreements: dict[str, EdgeAgreement]) -> dict[str, Any]:
    """Return the `selection` diagnostic. Each z-score compares a candidate with the next stiffer one."""
    candidates: dict[str, dict[str, float]] = {
        name: {"agreement": round(agreement.total, 3)} for name, agreement in agreements.items()
    }
    for stiff, flexible in pairwise(agreements):
        candidates[flexible]["z_score"] = round(agreements[flexible].compute_z_score(agreements[stiff]), 2)
    return {"selection": {"reason": reason, "candidates": candidates}}
