"""The point file that every reader returns, and conversion between coordinate systems."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.io.atomic import write_file_atomically
from transmorph.io.coordinates import RAS_TO_LPS, get_planar_axis_order
from transmorph.io.errors import PathName, prefix_errors

WORLD_TO_RAS = {"RAS": np.eye(4), "LPS": RAS_TO_LPS}


@dataclass(frozen=True)
class PointFile:
    """The points of a file, with an encoder that writes the same file with other coordinates.

    Attributes:
        points: (N, 3), in RAS mm.
        suffixes: the valid suffixes of an output file, the preferred one first.
        encoder: maps new points and their grid to the file content.
        unplaced_indices: the indices, among all of the file's entries, of those that have no position. `points` omits
            them, and they are written unchanged.
    """

    points: np.ndarray
    suffixes: tuple[str, ...]
    encoder: Callable[[np.ndarray, Grid | None], bytes]
    unplaced_indices: tuple[int, ...] = ()

    def write(self, points: ArrayLike, path: PathName, grid: Grid | None = None) -> None:
        """Write the file atomically with new points, preserving its format, coordinate system and other content.

        Args:
            points: (N, 3) in RAS mm, in the order of `self.points`.
            path: the output file.
            grid: the grid of the new points' image. Required for files in voxel coordinates.
        """
        points = np.asarray(points, dtype=np.float64)
        if points.shape != self.points.shape:
            raise InputError(f"{path}: expected points of shape {self.points.shape}, got {points.shape}.")
        if not str(path).lower().endswith(self.suffixes):
            raise InputError(f"{path}: points are written in their input's format. End the name in {self.suffixes[0]}.")
        with prefix_errors(path):
            content = self.encoder(points, grid)
        with write_file_atomically(path) as staging_path:
            staging_path.write_bytes(content)


def _get_ras_matrix(coordinate_system: str, ndim: int, grid: Grid | None) -> np.ndarray:
    """Return the (4, 4) matrix from a file's coordinates, zero-padded to 3-D, to RAS mm."""
    if ndim == 2 and grid is not None and grid.ndim == 3:
        raise InputError("the points have two coordinates, but their image is 3-D. Give three.")
    if coordinate_system in WORLD_TO_RAS:
        return WORLD_TO_RAS[coordinate_system]
    if grid is not None:
        return grid.affine if ndim == 3 else grid.permute_axes(get_planar_axis_order(grid)).affine
    if ndim == 2:
        return RAS_TO_LPS  # The pixel coordinates of a raster image.
    raise InputError("the points are voxel indices, which require their image's grid. Name that image too.")


def convert_to_ras(coordinates: np.ndarray, coordinate_system: str, grid: Grid | None) -> np.ndarray:
    """Convert a file's coordinates to RAS.

    Args:
        coordinates: (N, 2) or (N, 3).
        coordinate_system: RAS, LPS or index.
        grid: the image's grid. Required for 3-D indices.

    Returns:
        The points (N, 3), in RAS mm.
    """
    if not len(coordinates):
        raise InputError("it has no points with a position. Check the file.")
    ndim = coordinates.shape[1]
    return apply_affine(_get_ras_matrix(coordinate_system, ndim, grid), np.pad(coordinates, ((0, 0), (0, 3 - ndim))))


def convert_from_ras(points: np.ndarray, coordinate_system: str, ndim: int, grid: Grid | None) -> np.ndarray:
    """Convert RAS points to a file's coordinates.

    Args:
        points: (N, 3), in RAS mm.
        coordinate_system: RAS, LPS or index.
        ndim: the number of coordinates in the file, 2 or 3.
        grid: the image's grid. Required for 3-D indices.

    Returns:
        The coordinates (N, ndim), rounded to 6 decimals.
    """
    return apply_affine(np.linalg.inv(_get_ras_matrix(coordinate_system, ndim, grid)), points)[:, :ndim].round(6) + 0.0
