"""The Jacobian determinant of a transform."""

import numpy as np

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.rotation import compute_minimal_rotation
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.derivatives import compute_jacobian_determinant


def compute_jacobian_map(transform: Transform, grid: Grid) -> Image:
    """Compute the Jacobian determinant of a transform, which is the local ratio of moving to fixed volume.

    Args:
        transform: from the fixed world to the moving world.
        grid: a grid in the fixed world. On a 2-D grid the result is the ratio of areas.

    Returns:
        The determinant on `grid`. Non-positive values indicate folding.
    """
    if grid.ndim == 2:
        # Rotate the mapped plane until it is parallel to the grid, so that an out-of-plane tilt does not count.
        normal = np.cross(*(transform.linear_part() @ grid.affine[:3, grid.axes]).T)
        rotation = compute_minimal_rotation(normal / np.linalg.norm(normal), grid.normal)
        transform = transform.then(Affine(create_affine_matrix(rotation)))
    displacement = transform.shift_on(grid.permute_axes(grid.memory_order))
    return Image.from_packed(compute_jacobian_determinant(displacement), grid, "jacobian")
