"""Validation metrics that do not depend on the loss, so that runs with different losses are comparable."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.ndimage import map_coordinates
from torch import Tensor

from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.losses import LocalNCC
from transmorph.losses.base import to_3d_displacement
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.warp import warp
from transmorph.preprocessing.network_input import NetworkPreprocessor

# In order of preference: the title, and the sign of an improvement.
_METRICS = {"dice": ("Dice", 1), "tre_mm": ("landmark error in mm", -1), "correlation": ("local correlation", 1)}
_DECIMAL_COUNT = 3


def compute_pair_scores(
    sample: dict[str, Tensor], displacement: Tensor, preprocessing: NetworkPreprocessor | None = None
) -> dict[str, float]:
    """Score the registration of one validation pair.

    Args:
        sample: A batch of size 1.
        displacement: (1, ndim, *S), in voxels.
        preprocessing: Provides the spacing if the batch has none. Without either, it is 1 mm.

    Returns:
        `correlation` and `folded_pct`; with labels also `dice`, and with landmarks `tre_mm`. The scores without
        the displacement have the prefix `initial_`.
    """
    spacing = sample["spacing"][0].tolist() if "spacing" in sample else preprocessing.spacing if preprocessing else 1.0
    folded_fraction = (compute_jacobian_determinant(to_3d_displacement(displacement)) <= 0).float().mean()
    initial_scores = _score_alignment(sample, torch.zeros_like(displacement), spacing)
    scores = _score_alignment(sample, displacement, spacing) | {"folded_pct": 100 * float(folded_fraction)}
    return scores | {f"initial_{name}": value for name, value in initial_scores.items()}


def _score_alignment(sample: dict[str, Tensor], displacement: Tensor, spacing: ArrayLike) -> dict[str, float]:
    correlation = LocalNCC(signed=False, intensity_range=(0, 1))
    scores = {
        "correlation": -float(correlation(sample["fixed"], warp(sample["moving"], displacement), sample["loss_mask"]))
    }
    if "fixed_labels" in sample:
        warped = warp(sample["moving_labels"], displacement, outside=0, interpolation="nearest")
        scores["dice"] = compute_mean_dice(sample["fixed_labels"], warped, sample["moving_labels"]) or 0.0
    if "fixed_points" in sample:
        fixed_points, moving_points = (sample[name][0].cpu().numpy() for name in ("fixed_points", "moving_points"))
        if (is_valid := np.isfinite(fixed_points).all(1)).any():
            offsets = [
                map_coordinates(component, fixed_points[is_valid].T, order=1, mode="nearest")
                for component in displacement[0].cpu().numpy()
            ]
            errors_mm = (fixed_points[is_valid] + np.transpose(offsets) - moving_points[is_valid]) * spacing
            scores["tre_mm"] = float(np.linalg.norm(errors_mm, axis=1).mean())
    return scores


def average_scores(scores_per_pair: list[dict[str, float]]) -> dict[str, float]:
    """Average every score over the pairs that have it.

    Args:
        scores_per_pair: The scores of each validation pair, by name.

    Returns:
        The means, with `val/` prefixed to the names, and the selection score as `val/score`.
    """
    names = dict.fromkeys(name for scores in scores_per_pair for name in scores)
    means = {
        f"val/{name}": float(np.mean([scores[name] for scores in scores_per_pair if name in scores])) for name in names
    }
    return means | {"val/score": compute_selection_score(means)}


def compute_selection_score(scores: dict[str, float]) -> float:
    """Compute the score by which the best weights are selected.

    Args:
        scores: The result of `average_scores`.

    Returns:
        Dice if there are labels, else the negative landmark error, else the negative loss. Higher is better.
    """
    return scores.get("val/dice", -scores.get("val/tre_mm", scores["val/loss"]))


def select_metric(scores: dict[str, float]) -> tuple[str, int]:
    """Select the most informative score that does not depend on the loss.

    Args:
        scores: The result of `average_scores`.

    Returns:
        `dice`, `tre_mm` or `correlation`, and 1 if higher is better or -1 if lower is.
    """
    return next((name, sign) for name, (_, sign) in _METRICS.items() if f"val/{name}" in scores)


def describe_scores(scores: dict[str, float], start_name: str) -> str:
    """Compare a model's validation score with that of the same pairs without it.

    Args:
        scores: The `step` and the result of `average_scores`; empty without validation.
        start_name: Describes the pairs without the model, such as `the affine start`.

    Returns:
        One or two sentences.
    """
    if not scores:
        return f"There was no validation, so it is unknown whether the model improves on {start_name}."
    name, sign = select_metric(scores)
    score, initial_score = (round(scores[f"val/{prefix}{name}"], _DECIMAL_COUNT) for prefix in ("", "initial_"))
    title, step = _METRICS[name][0], scores["step"]
    text = f"Validation {title}: {score:.3f} at step {step}, and {initial_score:.3f} for {start_name}."
    if sign * score > sign * initial_score:
        return text
    return f"{text} The model is no better than {start_name}: train for longer, or change optimizer.lr or the loss."
