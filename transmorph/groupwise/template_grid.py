"""Selection of the template grid from the subjects' grids."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.io.coordinates import PlanarGrid


def compute_template_grid(grids: Sequence[Grid], matrices: Sequence[np.ndarray], reference_grid: Grid) -> Grid:
    """Compute a grid with the subjects' mean orientation, median spacing and median field of view.

    Args:
        grids: the subjects' grids. If all are equal, that grid is the result.
        matrices: (4, 4) maps from the template world to each subject's world.
        reference_grid: determines the axis order.

    Returns:
        The template grid.
    """
    if all(grid.matches(grids[0]) for grid in grids):
        return grids[0]
    directions = reference_grid.affine[:3, :3] / reference_grid.spacing
    grids = [_match_axis_order(grid, reference_grid) for grid in grids]
    if reference_grid.ndim == 3:
        subject_axes = [grid.affine[:3, :3] / grid.spacing for grid in grids]
        left, _, right = np.linalg.svd(sum(axes * np.sign((axes * directions).sum(0)) for axes in subject_axes))
        directions = left @ right
    centres = [apply_affine(np.linalg.inv(matrix), grid.centre) for grid, matrix in zip(grids, matrices, strict=True)]
    centre = np.median(np.linalg.solve(directions, np.transpose(centres)), axis=1)
    spacing, extent = np.median([(grid.spacing, grid.extent) for grid in grids], axis=0)
    shape = np.where(np.array(reference_grid.shape) > 1, np.maximum(np.round(extent / spacing), 2), 1)
    origin = directions @ (centre - spacing * (shape - 1) / 2)
    grid_type = PlanarGrid if isinstance(reference_grid, PlanarGrid) else Grid
    return grid_type(tuple(shape), create_affine_matrix(directions * spacing, origin))


def _match_axis_order(grid: Grid, reference: Grid) -> Grid:
    """Permute the axes of `grid` to be most parallel to those of `reference`, pairing the axes of length 1."""
    cosines = np.abs((reference.affine[:3, :3] / reference.spacing).T @ (grid.affine[:3, :3] / grid.spacing))
    cosines += 3 * np.outer(np.equal(reference.shape, 1), np.equal(grid.shape, 1))
    return grid.permute_axes(max(permutations(range(3)), key=lambda order: cosines[:, order].trace()))
