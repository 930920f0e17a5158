"""Least-squares linear transforms between corresponding points, as homogeneous matrices (ndim + 1, ndim + 1)."""

import numpy as np

LINEAR_MODELS = ("affine", "similarity", "rigid", "translation")
_MIN_SINGULAR_VALUE_RATIO = 0.01  # Relative to the largest. A direction with a smaller spread is degenerate.


def create_homogeneous_matrix(linear: np.ndarray, source_point: np.ndarray, target_point: np.ndarray) -> np.ndarray:
    """Create the matrix with a specified linear part that maps one point to another.

    Args:
        linear: (ndim, ndim).
        source_point: (ndim,).
        target_point: (ndim,), the image of `source_point`.

    Returns:
        The homogeneous matrix.
    """
    matrix = np.eye(len(linear) + 1)
    matrix[:-1] = np.c_[linear, target_point - linear @ source_point]
    return matrix


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a homogeneous `matrix` to `points` (N, ndim)."""
    return points @ matrix[:-1, :-1].T + matrix[:-1, -1]


def is_model_determined(model: str, points: np.ndarray) -> bool:
    """Test whether points span enough dimensions to determine a model.

    Args:
        model: one of `LINEAR_MODELS`.
        points: (N, ndim), in mm.

    Returns:
        False if there are too few points, or if they are nearly collinear or coplanar.
    """
    ndim = points.shape[1]
    required_rank = {"affine": ndim, "translation": 0}.get(model, ndim - 1)
    if len(points) <= required_rank:
        return False
    singular_values = np.linalg.svd(points - points.mean(0), compute_uv=False)
    return bool((singular_values > _MIN_SINGULAR_VALUE_RATIO * singular_values[0] + 1e-6).sum() >= required_rank)


def fit_linear_model(model: str, source_points: np.ndarray, target_points: np.ndarray) -> np.ndarray:
    """Fit a linear transform to point correspondences by least squares.

    Args:
        model: one of `LINEAR_MODELS`.
        source_points: (N, ndim).
        target_points: (N, ndim).

    Returns:
        The homogeneous matrix from source to target.
    """
    from skimage.transform import estimate_transform

    if model in ("rigid", "similarity"):
        transform = estimate_transform("euclidean" if model == "rigid" else model, source_points, target_points)
        return np.asarray(transform.params)
    source_centroid, target_centroid = source_points.mean(0), target_points.mean(0)
    linear = np.eye(len(source_centroid))
    if model == "affine":
        linear = np.linalg.lstsq(source_points - source_centroid, target_points - target_centroid)[0].T
    return create_homogeneous_matrix(linear, source_centroid, target_centroid)
