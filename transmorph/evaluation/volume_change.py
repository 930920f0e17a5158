"""Volume change of the moving anatomy relative to the fixed anatomy. For 2-D images, volumes are areas."""

import math
from typing import Any

import numpy as np

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.transform import Affine, Transform

_MIN_VOLUME_RATIO = 0.01  # A non-positive determinant has no logarithm.


def compute_linear_volume_ratio(transform: Transform, grid: Grid) -> float:
    """Compute the volume ratio of a transform's linear part.

    Args:
        transform: maps the world of `grid` to another.
        grid: determines the plane in which a 2-D area is measured.

    Returns:
        The mapped volume divided by the original volume.
    """
    edges = grid.affine[:3, grid.axes]
    return _compute_cell_volume(transform.linear_part() @ edges) / _compute_cell_volume(edges)


def compute_volume_ratio(transform: Transform, grid: Grid) -> Image:
    """Compute the Jacobian determinant, negated if the linear part is a reflection, which is not a folding.

    Args:
        transform: maps the world of `grid` to another.
        grid: the grid to evaluate it on.

    Returns:
        The local volume ratio on `grid`, on the CPU.
    """
    determinants = compute_jacobian_map(transform, grid).data.cpu()
    linear = Affine(create_affine_matrix(transform.linear_part()))
    is_reflection = compute_jacobian_map(linear, grid.coarsened(grid.edge_length_mm)).data.mean() < 0
    return Image(-determinants if is_reflection else determinants, grid)


def compute_log_volume_ratio(ratio: Image, linear_ratio: float = 1.0) -> Image:
    """Compute a log-Jacobian map.

    Args:
        ratio: the result of `compute_volume_ratio`.
        linear_ratio: a global volume ratio to divide by.

    Returns:
        The natural logarithm, with ratios clamped to at least `_MIN_VOLUME_RATIO`.
    """
    return Image((ratio.data / linear_ratio).clamp(min=_MIN_VOLUME_RATIO).log(), ratio.grid, "log-Jacobian")


def compute_volume_changes(transform: Transform, labels: Image, in_moving_space: bool = False) -> list[dict[str, Any]]:
    """Compute the volume of each label in the fixed and the moving space.

    The volume in the other space is the integral of the Jacobian determinant over the label, which is more precise than
    counting warped voxels.

    Args:
        transform: maps the fixed world to the moving world.
        labels: the label map.
        in_moving_space: whether `labels` is in the moving space instead of the fixed space.

    Returns:
        One row for each non-zero label and, if there are several, one for `all`. Volumes are in mm^3 (mm^2 in 2-D).
    """
    grid, mapping = labels.grid, transform.inverse() if in_moving_space else transform
    values = labels.data.cpu().numpy()
    ids, index, counts = np.unique(values[values != 0], return_inverse=True, return_counts=True)
    sums = np.bincount(index, compute_volume_ratio(mapping, grid).data.numpy()[values != 0])
    rows: list[tuple[int | str, float, float]] = list(zip(map(int, ids), counts.tolist(), sums.tolist(), strict=True))
    if len(rows) > 1:
        rows.append(("all", float(counts.sum()), float(sums.sum())))
    voxel_volume = _compute_cell_volume(grid.affine[:3, grid.axes])
    linear_ratio = compute_linear_volume_ratio(mapping, grid)
    volumes = [(label, count * voxel_volume, ratio_sum * voxel_volume) for label, count, ratio_sum in rows]
    if in_moving_space:
        return [_create_row(label, fixed, moving, 1 / linear_ratio) for label, moving, fixed in volumes]
    return [_create_row(label, fixed, moving, linear_ratio) for label, fixed, moving in volumes]


def _create_row(label: int | str, fixed_volume: float, moving_volume: float, linear_ratio: float) -> dict[str, Any]:
    ratio = moving_volume / fixed_volume if min(fixed_volume, moving_volume) > 0 else math.nan
    return {
        "label": label,
        "fixed_volume": fixed_volume,
        "moving_volume": moving_volume,
        "change_pct": 100 * (ratio - 1),
        "log_ratio": math.log(ratio),
        "nonlinear_change_pct": 100 * (ratio / linear_ratio - 1),
        "nonlinear_log_ratio": math.log(ratio / linear_ratio),
    }


def _compute_cell_volume(edges: np.ndarray) -> float:
    """Compute the volume or area spanned by the columns of `edges`."""
    return math.sqrt(max(np.linalg.det(edges.T @ edges), 0))
