"""Rotation matrices. They are implemented here because importing SciPy's takes as long as a small registration."""

import numpy as np


def create_cross_matrix(vectors: np.ndarray) -> np.ndarray:
    """Create the skew-symmetric matrix K of each vector v, for which K @ x = cross(v, x).

    Args:
        vectors: (..., 3).

    Returns:
        (..., 3, 3).
    """
    return np.cross(np.eye(3), vectors[..., None, :])


def create_rotation_matrix(vectors: np.ndarray) -> np.ndarray:
    """Convert rotation vectors to matrices by Rodrigues' formula.

    Args:
        vectors: (..., 3), the unit axis times the angle in radians.

    Returns:
        (..., 3, 3).
    """
    angle = np.linalg.norm(vectors, axis=-1)[..., None, None]
    skew = create_cross_matrix(vectors)
    return np.eye(3) + np.sinc(angle / np.pi) * skew + 0.5 * np.sinc(angle / (2 * np.pi)) ** 2 * skew @ skew


def compute_minimal_rotation(normal: np.ndarray, target_normal: np.ndarray) -> np.ndarray:
    """Compute the smallest rotation that makes one plane parallel to another.

    Args:
        normal: the unit normal (3,) of the plane to rotate.
        target_normal: the unit normal (3,) of the other plane, with either sign.

    Returns:
        (3, 3).
    """
    target_normal = target_normal if normal @ target_normal > -1e-6 else -target_normal
    axis = np.cross(normal, target_normal)
    return create_rotation_matrix(axis / np.sinc(np.arctan2(np.linalg.norm(axis), normal @ target_normal) / np.pi))


def compute_rotation_degrees(matrix: np.ndarray) -> float:
    """Return the angle of the rotation that is nearest to the linear part of a (4, 4) matrix."""
    left_vectors, _, right_vectors = np.linalg.svd(matrix[:3, :3])
    return float(np.degrees(np.arccos(np.clip((np.trace(left_vectors @ right_vectors) - 1) / 2, -1, 1))))


def sample_rotations(axes: np.ndarray, count: int) -> np.ndarray:
    """Sample rotations evenly.

    Args:
        axes: (1, 3), a plane's normal, for the rotations within that plane; or (3, 3) for all rotations.
        count: the number of rotations.

    Returns:
        Rotation matrices (count, 3, 3), of which the first is the identity.
    """
    fractions = np.arange(count) / count
    if len(axes) == 1:
        return create_rotation_matrix(2 * np.pi * fractions[:, None] * axes)
    # Unit quaternions on a super-Fibonacci spiral (Alexa, CVPR 2022).
    alpha, beta = 2 * np.pi * np.arange(count) / np.array([[np.sqrt(2)], [1.533751168755204]])
    inner, outer = np.sqrt(fractions), np.sqrt(1 - fractions)
    vectors = np.c_[inner * np.sin(alpha), inner * np.cos(alpha), outer * np.sin(beta)]
    cross = create_cross_matrix(vectors)
    return np.eye(3) + 2 * (outer * np.cos(beta))[:, None, None] * cross + 2 * cross @ cross
