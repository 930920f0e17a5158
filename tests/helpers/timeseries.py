"""Synthetic time series with known motion."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from tests.helpers.phantoms import create_head_phantom, create_oblique_grid
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.image import Image

SERIES_GRID = create_oblique_grid((36, 42, 30), (4.0, 3.6, 4.6))


def create_rigid_matrix(grid, rotation_degrees, translation_mm):
    """Create a rigid (4, 4) matrix that rotates about the grid centre."""
    rotation = Rotation.from_rotvec(rotation_degrees, degrees=True).as_matrix()
    return create_affine_matrix(rotation, grid.centre - rotation @ grid.centre + translation_mm)


def create_trajectory(frame_count, grid=SERIES_GRID, seed=0):
    """Create one random rigid matrix per frame, from the resting position. 2-D motion is in-plane."""
    motions = np.random.default_rng(seed).uniform(-2, 2, (frame_count, 2, 3))
    if grid.ndim == 2:
        projection = np.outer(grid.normal, grid.normal)
        motions = np.stack((motions[:, 0] @ projection, motions[:, 1] - motions[:, 1] @ projection), 1)
    return np.array([create_rigid_matrix(grid, *motion) for motion in motions])


def apply_motion(values, matrix, grid=SERIES_GRID):
    """Move `values` by a world matrix, with SciPy's cubic spline interpolation."""
    return ndimage.affine_transform(values, grid.world_to_voxel @ np.linalg.inv(matrix) @ grid.affine, mode="nearest")


def create_series(frames, grid=SERIES_GRID, noise_std=10.0):
    values = np.stack(frames, -1)
    values = values + np.random.default_rng(0).normal(0, noise_std, values.shape)
    return replace(Image.from_array(values.astype(np.float32), grid.affine), time_step=2.5)


def create_head_series(trajectory, grid=SERIES_GRID):
    values = create_head_phantom(grid)[0].numpy()
    return create_series([apply_motion(values, matrix, grid) for matrix in trajectory], grid)


def compute_motion_errors(transforms, trajectory, grid=SERIES_GRID, reference_index=0):
    """Compute each frame's error relative to frame `reference_index`.

    It is the maximum of the translation error at the grid centre, in mm, and the rotation error, in degrees.
    """
    actual = np.array([transform.matrix for transform in transforms])
    actual, trajectory = (matrices @ np.linalg.inv(matrices[reference_index]) for matrices in (actual, trajectory))
    degrees = np.degrees(Rotation.from_matrix((np.linalg.inv(trajectory) @ actual)[:, :3, :3]).magnitude())
    return np.maximum(np.linalg.norm((actual - trajectory) @ (*grid.centre, 1), axis=1), degrees)
