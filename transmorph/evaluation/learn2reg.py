"""Metrics of Learn2Reg's evaluation script. Displacements are moving voxel indices minus fixed voxel indices."""

import numpy as np
import torch
from scipy import ndimage

from transmorph.ops.derivatives import compute_jacobian_determinant

_MARGIN = 2  # Voxels.


def warp_labels_nearest(moving: np.ndarray, displacement: np.ndarray) -> np.ndarray:
    """Warp a label map with nearest-neighbour interpolation.

    Unlike in ITK, the image domain ends at the outermost voxel centres.

    Args:
        moving: the label map, on the moving grid.
        displacement: (3, X, Y, Z), in voxels.

    Returns:
        (X, Y, Z) labels.
    """
    warped = np.empty(displacement.shape[1:], moving.dtype, order="F")
    plane = np.indices((*displacement.shape[1:3], 1), np.float64)
    for k in range(displacement.shape[3]):  # Coordinates for a whole volume would take 48 bytes a voxel.
        plane[2] = k
        warped[..., k : k + 1] = ndimage.map_coordinates(moving, plane + displacement[..., k : k + 1], order=0)
    return warped


def compute_landmark_errors(
    fixed_indices: np.ndarray, moving_indices: np.ndarray, displacement: np.ndarray, spacing: np.ndarray
) -> np.ndarray:
    """Compute the target registration errors, sampling the displacement with a cubic spline.

    Args:
        fixed_indices: (N, 3) voxel indices.
        moving_indices: (N, 3) voxel indices of the corresponding points.
        displacement: (3, X, Y, Z), in voxels.
        spacing: (3,) voxel spacing of the moving image, in mm.

    Returns:
        (N,) distances in mm.
    """
    sampled = [ndimage.map_coordinates(component, fixed_indices.T, np.float64) for component in displacement]
    return np.linalg.norm((fixed_indices + np.stack(sampled, 1) - moving_indices) * spacing, axis=1)


def compute_determinants(displacement: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute the Jacobian determinants inside a mask, excluding a border of two voxels.

    Args:
        displacement: (3, X, Y, Z), in voxels.
        mask: boolean (X, Y, Z).

    Returns:
        (N,) determinants.
    """
    inner = tuple(slice(_MARGIN, -_MARGIN) if length > 2 * _MARGIN else slice(None) for length in mask.shape)
    return compute_jacobian_determinant(torch.from_numpy(displacement)[None])[0, 0].numpy()[inner][mask[inner]]


def compute_sd_log_jacobian(determinants: np.ndarray) -> float:
    """Compute Learn2Reg's SDlogJ, the standard deviation of log(determinant + 3).

    Args:
        determinants: (N,) Jacobian determinants.

    Returns:
        A value of about a quarter of the SDlogJ without the offset.
    """
    return float(np.log((determinants.astype(np.float64) + 3).clip(1e-9, 1e9)).std())
