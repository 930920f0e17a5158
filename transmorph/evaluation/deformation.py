"""Accuracy and regularity metrics of a transform."""

import numpy as np

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.ops.sample import apply_matrix

_MIN_DETERMINANT = 1e-9


def compute_landmark_errors(transform: Transform, fixed_points: np.ndarray, moving_points: np.ndarray) -> np.ndarray:
    """Compute the target registration error of each landmark pair.

    Args:
        transform: maps the fixed world to the moving world.
        fixed_points: (N, 3), in world mm.
        moving_points: (N, 3), the corresponding points, in world mm.

    Returns:
        (N,) distances in mm.
    """
    return np.linalg.norm(transform.map_points(fixed_points) - moving_points, axis=-1)


def compute_folding_percent(determinants: np.ndarray) -> float:
    """Compute the percentage of non-positive Jacobian determinants.

    Args:
        determinants: Jacobian determinants, of any shape.

    Returns:
        A value in [0, 100].
    """
    return 100 * int(np.count_nonzero(determinants <= 0)) / determinants.size


def compute_sd_log_jacobian(determinants: np.ndarray) -> float:
    """Compute the standard deviation of the log-Jacobian determinant (SDlogJ).

    Args:
        determinants: Jacobian determinants, of any shape. Non-positive values are clamped to `_MIN_DETERMINANT`.

    Returns:
        The standard deviation of the natural logarithms.
    """
    return float(np.log(determinants.clip(min=_MIN_DETERMINANT)).std(dtype=np.float64))


def compute_inverse_consistency_error(forward: Transform, backward: Transform, grid: Grid, mask: np.ndarray) -> float:
    """Compute the mean displacement of the composition of a forward and a backward transform.

    Args:
        forward: maps the fixed world to the moving world.
        backward: maps the moving world to the fixed world.
        grid: the fixed grid.
        mask: boolean (I, J, K), the voxels to average over.

    Returns:
        The error in mm.
    """
    residual = apply_matrix(grid.affine[:3, :3], forward.then(backward).shift_on(grid))
    return float(residual.square_().sum(1).sqrt_()[0].cpu().numpy()[mask].mean(dtype=np.float64))
