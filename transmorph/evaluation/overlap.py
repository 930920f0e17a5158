"""Overlap metrics of label maps."""

import numpy as np
from torch import Tensor

_BINCOUNT_ID_LIMIT = 1 << 16


def compute_dice_per_label(fixed: Tensor, warped: Tensor, moving: Tensor | None = None) -> dict[int, float]:
    """Compute the Dice score of each non-zero label that occurs in both `fixed` and `moving`.

    Args:
        fixed: the fixed label map.
        warped: the warped moving label map, with the shape of `fixed`.
        moving: the label map before warping, so that a label lost by the warp scores 0. Defaults to `warped`.

    Returns:
        Dice by label ID.
    """
    fixed_ids, warped_ids = fixed.cpu().numpy(), warped.cpu().numpy()
    fixed_counts, warped_counts = _count_label_voxels(fixed_ids), _count_label_voxels(warped_ids)
    overlap_counts = _count_label_voxels(np.where(fixed_ids == warped_ids, fixed_ids, 0))
    moving_counts = warped_counts if moving is None else _count_label_voxels(moving.cpu().numpy())
    return {
        label: 2 * overlap_counts.get(label, 0) / (count + warped_counts.get(label, 0))
        for label, count in fixed_counts.items()
        if label in moving_counts
    }


def compute_mean_dice(fixed: Tensor, warped: Tensor, moving: Tensor | None = None) -> float | None:
    """Compute the mean of `compute_dice_per_label`.

    Args:
        fixed: the fixed label map.
        warped: the warped moving label map, with the shape of `fixed`.
        moving: the label map before warping. Defaults to `warped`.

    Returns:
        The mean Dice, or None if the maps have no label in common.
    """
    scores = compute_dice_per_label(fixed, warped, moving)
    return sum(scores.values()) / len(scores) if scores else None


def get_label_ids(labels: Tensor) -> set[int]:
    """List the labels that occur in a label map.

    Args:
        labels: the label map, of any shape.

    Returns:
        The non-zero IDs.
    """
    return set(_count_label_voxels(labels.cpu().numpy()))


def _count_label_voxels(labels: np.ndarray) -> dict[int, int]:
    """Count the voxels of each non-zero label, with memory use independent of the magnitude of the IDs."""
    ids = labels.ravel("K")
    ids = ids[ids != 0]
    if len(ids) and ids.min() > 0 and ids.max() < _BINCOUNT_ID_LIMIT:
        counts = np.bincount(ids.astype(np.intp))
        return {int(label): int(counts[label]) for label in np.flatnonzero(counts)}
    return {int(label): int(count) for label, count in zip(*np.unique(ids, return_counts=True), strict=True)}
