"""Lie algebra generators of the linear transform groups."""

import itertools

import numpy as np

from transmorph.geometry.grid import Grid
from transmorph.geometry.rotation import create_cross_matrix


def get_rotation_axes(grid: Grid) -> np.ndarray:
    """Return the world axes of rotation of `grid`: (3, 3) for a volume, or the normal (1, 3) for a slice."""
    return grid.normal[None] if grid.ndim == 2 else grid.directions


def compute_generators(grid: Grid, transform_type: str) -> np.ndarray:
    """Compute the infinitesimal generators of a transform group, restricted to the plane of a 2-D grid.

    Args:
        grid: the grid that defines the axes.
        transform_type: `translation`, `rigid`, `similarity` or `affine`.

    Returns:
        (P, 3, 4), one matrix on homogeneous world coordinates per degree of freedom, the translations first.
    """
    directions = grid.directions
    if transform_type == "affine":
        linear_parts = [np.outer(row, column) for row, column in itertools.product(directions, repeat=2)]
    else:
        linear_parts = [] if transform_type == "translation" else list(create_cross_matrix(get_rotation_axes(grid)))
        linear_parts += [directions.T @ directions] * (transform_type == "similarity")
    generators = np.zeros((len(directions) + len(linear_parts), 3, 4))
    generators[: len(directions), :, 3] = directions
    generators[len(directions) :, :, :3] = np.reshape(linear_parts, (-1, 3, 3))
    return generators
