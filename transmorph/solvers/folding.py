"""Removal of non-positive Jacobian determinants from displacement fields."""

import numpy as np
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.filter import compute_box_mean, smooth_gaussian

_MIN_DETERMINANT = 0.01
_IN_PLANE_ITERATIONS = 6  # Smoothing across thick slices removes real motion, so it only starts after these.
_SMOOTHING_ITERATIONS = 24  # After these, the whole field is also scaled down, which guarantees termination.


def remove_folding(displacement: Tensor, spacing: np.ndarray) -> Tensor:
    """Smooth a displacement field locally until its Jacobian determinant is at least 0.01 everywhere.

    A composition of small updates is diffeomorphic, but smoothing and resizing it can introduce folding.

    Args:
        displacement: (1, 3, I, J, K), in voxels.
        spacing: (3,), the voxel spacing in mm.

    Returns:
        The displacement, of the same shape and unit.
    """
    axis_scales = spacing[np.array(displacement.shape[2:]) > 1].min() / spacing
    iteration = 0
    while (determinant := compute_jacobian_determinant(displacement)).min() < _MIN_DETERMINANT:
        radius = 1 + iteration // 3
        radii = np.round(radius * axis_scales).clip(max=radius).astype(int).tolist()
        neighborhood = (compute_box_mean((determinant < 2 * _MIN_DETERMINANT).float(), radii) > 1e-6).float()
        sigmas = radius * (axis_scales if iteration < _IN_PLANE_ITERATIONS else np.maximum(axis_scales, 0.3))
        displacement = displacement.lerp(smooth_gaussian(displacement, sigmas), compute_box_mean(neighborhood, radii))
        iteration += 1
        if iteration > _SMOOTHING_ITERATIONS:
            displacement = 0.9 * displacement
    return displacement


def create_diffeomorphic_transform(displacement: Tensor, grid: Grid) -> DisplacementFieldTransform:
    """Convert a displacement field to a transform, after `remove_folding`.

    Args:
        displacement: (1, 3, *grid.shape), in voxels.
        grid: the field's grid.

    Returns:
        The transform, with a positive Jacobian determinant at every voxel.
    """
    return DisplacementFieldTransform.from_displacement(remove_folding(displacement, grid.spacing), grid)
