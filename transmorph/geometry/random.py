"""Seeded random transforms, for augmentation, the demo and tests."""

import numpy as np
import torch

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.warp import integrate


def create_random_affine(
    grid: Grid,
    rng: np.random.Generator,
    rotation_degrees: float = 0.0,
    translation_mm: float = 0.0,
    max_scale_change: float = 0.0,
) -> Affine:
    """Draw an affine transform about the centre of a grid.

    Args:
        grid: defines the centre and the scaling axes. A 2-D grid stays in its plane.
        rng: the random number generator.
        rotation_degrees: the exact angle of a rotation about a random axis.
        translation_mm: the exact length of a translation in a random direction.
        max_scale_change: each axis is scaled by a factor within 1 ± this value.

    Returns:
        The transform.
    """
    direction = grid.affine[:3, grid.axes] / grid.spacing[grid.axes] @ rng.normal(size=grid.ndim)
    axis = grid.normal * rng.choice((-1, 1)) if grid.ndim == 2 else rng.normal(size=3)
    scale = np.where(np.array(grid.shape) > 1, 1 + rng.uniform(-max_scale_change, max_scale_change, 3), 1)
    rotation = create_rotation_matrix(np.radians(rotation_degrees) * axis / np.linalg.norm(axis))
    linear = rotation @ grid.affine[:3, :3] * scale @ grid.world_to_voxel[:3, :3]
    translation = translation_mm * direction / np.linalg.norm(direction)
    return Affine(create_affine_matrix(linear, grid.centre - linear @ grid.centre + translation))


def create_random_field(
    grid: Grid, rng: np.random.Generator, rms_mm: float, smoothness_mm: float
) -> DisplacementFieldTransform:
    """Draw a diffeomorphic deformation by integrating a smooth random velocity field.

    Args:
        grid: defines the field of view. A 2-D grid stays in its plane.
        rng: the random number generator.
        rms_mm: the RMS length of the velocity, and approximately of the displacement.
        smoothness_mm: the spacing of the independent random vectors.

    Returns:
        The transform.
    """
    noise_grid, field_grid = grid.coarsened(smoothness_mm), grid.coarsened(smoothness_mm / 4)
    noise = torch.from_numpy(rng.standard_normal((1, 3, *noise_grid.shape), dtype=np.float32))
    axis_mask = torch.tensor([length > 1 for length in grid.shape]).view(1, 3, 1, 1, 1)
    velocity = smooth_gaussian(resize_antialiased(noise * axis_mask, field_grid.shape), sigmas=(1.5, 1.5, 1.5))
    velocity *= rms_mm / velocity.square().sum(1).mean().sqrt()
    displacement = integrate(velocity / torch.tensor(field_grid.spacing).float().view_as(axis_mask), steps=5)
    return DisplacementFieldTransform.from_displacement(displacement, field_grid)
