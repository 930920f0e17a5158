"""The verdict on a registration, with reasons. `benchmarks.experiments.verdict --calibration` set the thresholds."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.io.coordinates import get_length_unit
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.quality.domain_shift import describe_domain_shift
from transmorph.registration.quality.metrics import (
    MIN_COLLAPSE_FACTOR,
    PoorestMatch,
    QualityMetrics,
    compute_quality_metrics,
)
from transmorph.registration.quality.texture_matching import MIN_TEXTURE_GAIN
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.linear.global_search import MAX_OUTLINE_SCORE
from transmorph.stage import ImagePair, Stage

VERDICTS = ("ok", "check", "failed")
_FAILURE_WEIGHT = 3  # The total weight of warnings at which the verdict is "failed".
# Fields that have another name in metrics.json.
_STORED_KEYS = {"rotation_degrees": "turn", "matched_structure": "reverse_structure"}

# Thresholds on the fields of `QualityMetrics`, in their units.
_CHANCE_STRUCTURE, _LOW_STRUCTURE = 0.06, 0.35
_CHANCE_STANDARD_ERRORS = 5  # A search evaluates many poses, and reaches 4.5 on smooth noise.
_OVERFIT_DISTORTION = 0.45
# By dimension. Slices of two subjects are less alike than volumes.
_OVERFIT_LINEAR_STRUCTURE, _OVERFIT_MEAN_STRUCTURE = {2: 0.21, 3: 0.285}, {2: 0.45, 3: 0.55}
_MIN_TESTED_DISTORTION, _MIN_GAIN_PER_DISTORTION = 0.18, 0.42  # The gain is 1 - `linear_structure` / `structure`.
_MAX_COLLAPSED_FRACTION = 0.001
_MAX_LOCAL_ERROR, _FAILURE_MEAN_GAIN = 2.1, 0.15
_CONFIRMING_MEAN_STRUCTURE = 0.48
_MIN_SIGNAL = 0.4
_MIN_COVERAGE, _MIN_CROP_COVERAGE = 0.7, 0.6
_MAX_DISTORTION, _MAX_ROTATION_DEGREES = 0.8, 60
_MAX_FOLDED_FRACTION, _SEVERE_FOLDED_FRACTION = 0.02, 0.1
_MIN_SCALE, _MAX_SCALE, _MAX_SCALE_RATIO = 0.6, 1.67, 1.3


class QualityWarning(NamedTuple):
    """One reason to distrust a registration.

    Attributes:
        reason: the message for the user.
        weight: its contribution toward `_FAILURE_WEIGHT`; 0 if a correct registration can trigger it too.
        is_informational: whether it only describes the input. It is then reported, but affects the verdict only
            together with a warning that is not informational.
    """

    reason: str
    weight: int = 1
    is_informational: bool = False


def assess_quality(
    pair: ImagePair, transform: Transform, stages: Sequence[Stage] = (), records: Sequence[dict[str, Any]] = ()
) -> dict[str, Any]:
    """Classify a registration as ok, check or failed, without labels.

    Args:
        pair: the registered images.
        transform: maps the fixed world to the moving world.
        stages: the stages that produced `transform`, if known.
        records: their records from `run_stages`, if known.

    Returns:
        The entries `verdict`, `reasons`, `evidence` and `poorest_match` of metrics.json. An `ok` result has reasons
        if its last stage was dropped, or if a warning is informational.
    """
    metrics, poorest_match = compute_quality_metrics(pair, transform)
    warnings = [
        *_check_similarity(metrics),
        *_check_deformation(metrics, pair, transform, stages, records),
        *_check_residual(metrics, poorest_match, pair.images[0].grid),
        *_check_geometry(metrics, pair.fixed.grid.ndim),
        *_check_domain_shift(pair, stages),
        *_check_search(records),
    ]
    warnings.sort(key=lambda warning: (warning.is_informational, -warning.weight))
    verdict = "failed" if sum(warning.weight for warning in warnings) >= _FAILURE_WEIGHT else "check"
    if all(warning.is_informational for warning in warnings):
        verdict = "ok"
    reasons = [warning.reason for warning in warnings]
    if records and (name := records[-1]["name"]) != records[-1]["kept"]:  # A later stage supersedes a dropped one.
        outcome = "is confirmed by block matching" if verdict == "ok" else "could not be confirmed"
        reasons.append(f"The {name} stage's result was rejected. The stiffer transform that is kept {outcome}.")
    evidence = {_STORED_KEYS.get(name, name): value for name, value in asdict(metrics).items()}
    return {
        "verdict": verdict,
        "reasons": reasons,
        "evidence": {name: np.round(value, 4).tolist() for name, value in evidence.items()},
        "poorest_match": asdict(poorest_match),
    }


def _check_similarity(metrics: QualityMetrics) -> Iterator[QualityWarning]:
    if metrics.structure < max(_CHANCE_STRUCTURE, _CHANCE_STANDARD_ERRORS * metrics.structure_standard_error):
        reason = "The images' edges agree hardly better than by chance. Do they show the same anatomy?"
        yield QualityWarning(reason, _FAILURE_WEIGHT)
    elif metrics.structure < _LOW_STRUCTURE:
        yield QualityWarning("Few of the images' edges are aligned.")
    if metrics.signal < _MIN_SIGNAL:
        yield QualityWarning("One of the images is mostly noise.", weight=2)


def _check_deformation(
    metrics: QualityMetrics,
    pair: ImagePair,
    transform: Transform,
    stages: Sequence[Stage],
    records: Sequence[dict[str, Any]],
) -> Iterator[QualityWarning]:
    """Report a deformation that is implausible, or that the images do not support."""
    has_weak_support = (
        metrics.linear_structure < _OVERFIT_LINEAR_STRUCTURE[pair.fixed.grid.ndim]
        and metrics.mean_structure < _OVERFIT_MEAN_STRUCTURE[pair.fixed.grid.ndim]
    )
    # Relative, since the attainable agreement depends on the modalities.
    gain = 1 - metrics.linear_structure / max(metrics.structure, _CHANCE_STRUCTURE)
    has_small_gain = metrics.distortion > max(_MIN_TESTED_DISTORTION, gain / _MIN_GAIN_PER_DISTORTION)
    may_be_at_rest = all(getattr(stage, "subject", None) != "different" for stage in stages)
    if has_weak_support and metrics.distortion > _OVERFIT_DISTORTION:
        yield QualityWarning("The images are similar only after a strong deformation, which may be overfitted.")
    elif has_small_gain and may_be_at_rest and not PairAnalysis(pair, transform.components[-1]).is_monomodal():
        reason = (
            f"The deformation changes volumes by typically {np.expm1(metrics.distortion):.0%}, but the edges do not "
            "clearly prefer it to an affine transform. It may follow a difference between the modalities, not motion."
        )
        yield QualityWarning(reason, weight=0)
    if metrics.collapsed > _MAX_COLLAPSED_FRACTION:
        reason = (
            f"The deformation compresses a region by a factor of over {MIN_COLLAPSE_FACTOR}, far more than the rest. "
            "If one image lacks tissue there, as in a resection cavity, exclude that region."
        )
        # That model's field is discontinuous where an organ slides, which a Jacobian shows as a compression.
        can_slide = bool(records) and records[-1].get("model") == "same-subject"
        yield QualityWarning(reason, weight=0, is_informational=can_slide)
    if metrics.distortion > _MAX_DISTORTION:
        factor = np.exp(metrics.distortion)
        yield QualityWarning(f"Volumes change by a typical factor of {factor:.1f}, more than anatomy varies.")
    if metrics.folded > _MAX_FOLDED_FRACTION:
        reason = f"The transform folds or reflects {metrics.folded:.0%} of the anatomy (Jacobian determinant <= 0)."
        yield QualityWarning(reason, weight=1 + (metrics.folded > _SEVERE_FOLDED_FRACTION))


def _check_geometry(metrics: QualityMetrics, ndim: int) -> Iterator[QualityWarning]:
    """Report an unusual scale, rotation or coverage, which an unusual input can cause too. Edges confirm a scale."""
    is_confirmed = metrics.mean_structure >= _CONFIRMING_MEAN_STRUCTURE
    min_scale, max_scale = metrics.scales
    if min_scale < _MIN_SCALE or max_scale > _MAX_SCALE:
        reason = (
            f"The moving anatomy is {min_scale:.2f} to {max_scale:.2f} times the size of the fixed anatomy. "
            "Check the voxel sizes in the headers, on which every length and volume depends."
        )
        is_anisotropic = max_scale > _MAX_SCALE_RATIO * min_scale
        yield QualityWarning(reason, weight=int(is_anisotropic), is_informational=is_confirmed)
    if metrics.rotation_degrees > _MAX_ROTATION_DEGREES and ndim == 3:
        reason = (
            f"The images are rotated by {metrics.rotation_degrees:.0f} degrees. "
            "If a header is wrong, left and right may be swapped too, which the verdict cannot detect."
        )
        yield QualityWarning(reason, weight=0)
    if metrics.coverage < _MIN_COVERAGE:
        reason = (
            f"The moving image covers {int(100 * metrics.coverage)}% of the fixed anatomy. "
            "Elsewhere the transform is extrapolated."
        )
        # A wrong translation leaves part of both images unmatched, whereas a smaller field of view is matched whole.
        is_crop = metrics.coverage >= _MIN_CROP_COVERAGE and metrics.moving_coverage >= _MIN_COVERAGE
        yield QualityWarning(reason, weight=0, is_informational=is_crop)


def _check_residual(metrics: QualityMetrics, poorest_match: PoorestMatch, grid: Grid) -> Iterator[QualityWarning]:
    if metrics.local_error > _MAX_LOCAL_ERROR or metrics.texture_gain > MIN_TEXTURE_GAIN:
        is_global = metrics.matched_structure - metrics.structure > _FAILURE_MEAN_GAIN
        voxel = tuple(poorest_match.voxel[axis] for axis in grid.axes)
        # A local gain is no proof, since two modalities can show different boundaries.
        finding = "Most of the anatomy is misaligned" if is_global else "Part of the anatomy may be misaligned"
        reason = (
            f"{finding}. Around voxel {voxel} of the fixed image, "
            f"block matching finds a clearly better match {poorest_match.residual_mm:.3g} {get_length_unit(grid)} away."
        )
        yield QualityWarning(reason, _FAILURE_WEIGHT if is_global else 1)


def _check_domain_shift(pair: ImagePair, stages: Sequence[Stage]) -> Iterator[QualityWarning]:
    for stage in stages:
        if isinstance(stage, NetworkStage) and (training_ranges := stage.model.training.get("profile")):
            for role, pyramid in (("fixed", pair.fixed), ("moving", pair.moving)):
                if differences := ", and ".join(describe_domain_shift(pyramid, training_ranges)):
                    reason = f"The {role} image is outside the model's training distribution: {differences}."
                    yield QualityWarning(reason, weight=0)


def _check_search(records: Sequence[dict[str, Any]]) -> Iterator[QualityWarning]:
    """Report the ambiguities that the global search of a linear stage has found. A later search supersedes others."""
    record: dict[str, Any] = next((entry for entry in reversed(records) if "search_score" in entry), {})
    if "mask_overlap" in record:
        reason = f"The fixed and the moving mask overlap by {record['mask_overlap']:.0%} when the whole images are"
        yield QualityWarning(f"{reason} aligned. Check that both masks select the same anatomy.")
    if "rival_score" in record:
        score, rival_score, degrees = (record[key] for key in ("search_score", "rival_score", "rival_rotation_degrees"))
        reason = (
            f"Another orientation, {degrees} degrees away, matches about as well (score {rival_score:.2f}, "
            f"against {score:.2f}). Check the result's orientation."
        )
        if max(score, rival_score) < MAX_OUTLINE_SCORE:  # A tie of two poor matches is no evidence about the cause.
            reason = (
                f"No rotation or uniform scaling aligns the images clearly best: the two best score only {score:.2f} "
                f"and {rival_score:.2f} of 1. The images share few edges, or differ in shape."
            )
        yield QualityWarning(reason, weight=0)
