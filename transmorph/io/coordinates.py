"""Conversion between this package's world coordinates (RAS, 3-D) and those of ITK and DICOM (LPS, 2-D or 3-D)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from transmorph.geometry.grid import Grid, create_affine_matrix

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Maps RAS to LPS, and is its own inverse."""
LPS_SIGNS = RAS_TO_LPS.diagonal()[:3]
_MAX_AXIS_COSINE = 1e-4  # The deviation from orthogonality that ITK's NIfTI reader tolerates.
_ROUNDING_TOLERANCE_VOXELS = 1e-3


class PlanarGrid(Grid):
    """The grid of a file that ITK reads as 2-D, and for which it therefore requires 2-D transforms."""


class RasterGrid(PlanarGrid):
    """The grid of a PNG, JPEG or TIFF: 1 mm per pixel, RAS (-column, -row, 0)."""


def get_length_unit(grid: Grid) -> str:
    """Return the unit of a grid's world coordinates for display: "pixels" for a raster image, and otherwise "mm"."""
    return "pixels" if isinstance(grid, RasterGrid) else "mm"


def swap_ras_lps(matrix: np.ndarray) -> np.ndarray:
    """Convert an affine transform from RAS to LPS coordinates, or the reverse.

    Args:
        matrix: (4, 4), in one convention.

    Returns:
        The (4, 4) matrix of the same transform in the other convention.
    """
    return RAS_TO_LPS @ matrix @ RAS_TO_LPS


def embed_affine(linear: ArrayLike, offset: ArrayLike) -> np.ndarray:
    """Embed a 2-D or 3-D affine transform in a homogeneous 3-D matrix.

    Args:
        linear: ndim * ndim values, in row-major order.
        offset: the (ndim,) translation.

    Returns:
        A (4, 4) matrix. That of a 2-D transform is the identity along z.
    """
    ndim = np.size(offset)
    matrix = np.eye(4)
    matrix[:ndim, :ndim], matrix[:ndim, 3] = np.reshape(linear, (ndim, ndim)), offset
    return matrix


def create_grid_from_itk(size: Sequence[int], origin: ArrayLike, spacing: ArrayLike, direction: ArrayLike) -> Grid:
    """Create a grid from ITK's image geometry.

    Args:
        size: the 2 or 3 axis lengths, in voxels.
        origin: the centre of the first voxel, in LPS mm.
        spacing: the voxel size, in mm.
        direction: the direction matrix, in row-major order.

    Returns:
        The RAS grid, which is a `PlanarGrid` in 2-D.
    """
    affine = RAS_TO_LPS @ embed_affine(np.reshape(direction, (len(size), len(size))) * np.asarray(spacing), origin)
    return PlanarGrid((*size, 1), affine) if len(size) == 2 else Grid(tuple(size), affine)


def get_itk_geometry(grid: Grid, ndim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Express a grid as ITK's image geometry.

    Args:
        grid: the RAS grid.
        ndim: the dimension of the ITK image, 2 or 3.

    Returns:
        The origin (ndim,) in LPS mm, the spacing (ndim,) in mm and the direction matrix (ndim, ndim).
    """
    affine = RAS_TO_LPS @ grid.affine + 0.0  # No negative zeros in text headers.
    return affine[:ndim, 3], grid.spacing[:ndim], affine[:ndim, :ndim] / grid.spacing[:ndim]


def get_itk_ndim(grid: Grid | None) -> int:
    """Return the dimension of the ITK image for a grid.

    Args:
        grid: a file's grid, or None if it is unknown.

    Returns:
        2 for a `PlanarGrid`, otherwise 3.
    """
    return 2 if isinstance(grid, PlanarGrid) else 3


def get_planar_axis_order(grid: Grid) -> list[int]:
    """Order the axes of a 2-D grid so that the singleton axis is last.

    Args:
        grid: a grid with one axis of length 1.

    Returns:
        A permutation of (0, 1, 2).
    """
    return sorted(range(3), key=lambda axis: grid.shape[axis] == 1)


def is_neurological(grid: Grid) -> bool:
    """Test whether FSL reverses an image's first voxel axis in its matrices and b-vectors.

    Args:
        grid: the image's grid.

    Returns:
        True for right-handed voxel axes. FSL takes an image without an orientation as radiological.
    """
    return grid.has_orientation and bool(np.linalg.det(grid.affine[:3, :3]) > 0)


def is_sheared(grid: Grid) -> bool:
    """Test whether a grid is too sheared for ITK's NIfTI reader.

    Args:
        grid: the grid to test.

    Returns:
        True if the cosine between two axes exceeds the reader's tolerance.
    """
    direction = grid.affine[:3, :3] / grid.spacing
    return bool(np.abs(direction.T @ direction - np.eye(3)).max() > _MAX_AXIS_COSINE)


def orthogonalize_grid(grid: Grid) -> Grid:
    """Compute an orthogonal grid that covers a sheared one and has the same slice planes.

    Args:
        grid: the grid to cover.

    Returns:
        The orthogonal grid, or `grid` itself if it is not sheared.
    """
    if not is_sheared(grid):
        return grid
    rotation, shear = np.linalg.qr(grid.affine[:3, :3])
    affine = create_affine_matrix(rotation * shear.diagonal(), grid.affine[:3, 3])
    extents = shear / shear.diagonal()[:, None] * (np.array(grid.shape) - 1)
    start = np.floor(extents.clip(max=0).sum(1) + _ROUNDING_TOLERANCE_VOXELS)
    end = np.ceil(extents.clip(min=0).sum(1) - _ROUNDING_TOLERANCE_VOXELS)
    return Grid(grid.shape, affine).get_subgrid(start, end - start + 1)
