"""Resampling of an image pair to NumPy arrays with common axes and isotropic voxels, for the initialization stages."""

import itertools
from dataclasses import dataclass

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.transform import Affine, Transform
from transmorph.solvers.foreground import get_background_value
from transmorph.stage import ImagePair


class CoordinateFrame:
    """Coordinates in mm from a grid's center along its orthonormalized axes: two for a slice, three for a volume.

    Args:
        grid: the grid that defines the frame.
    """

    def __init__(self, grid: Grid) -> None:
        self.axes, self.center, self.ndim = grid.directions, grid.centre, grid.ndim

    def from_world(self, points: np.ndarray) -> np.ndarray:
        """Convert world `points` (N, 3) to frame coordinates (N, ndim)."""
        return (points - self.center) @ self.axes.T

    def to_world_affine(self, matrix: np.ndarray) -> Affine:
        """Convert a homogeneous `matrix` on frame coordinates to a world transform, which preserves a slice's plane."""
        linear = np.eye(3) + self.axes.T @ (matrix[:-1, :-1] - np.eye(self.ndim)) @ self.axes
        return Affine(create_affine_matrix(linear, self.center - linear @ self.center + matrix[:-1, -1] @ self.axes))

    def create_grid(self, origin: np.ndarray, spacing_mm: float, shape: np.ndarray) -> Grid:
        """Create an isotropic grid along the frame's axes.

        Args:
            origin: (ndim,), the frame coordinates of the first voxel.
            spacing_mm: the voxel spacing.
            shape: (ndim,), the number of voxels along each axis.

        Returns:
            The grid, in world coordinates.
        """
        axes = self.axes if self.ndim == 3 else np.vstack((self.axes, np.cross(*self.axes)))
        return Grid((*shape, 1)[:3], create_affine_matrix(spacing_mm * axes.T, self.center + origin @ self.axes))


@dataclass(frozen=True)
class IsotropicImage:
    """A 2-D or 3-D array in a `CoordinateFrame`.

    Attributes:
        values: the intensities, with a background of 0.
        valid_mask: True within the field of view and the image's mask.
        origin: (ndim,), the frame coordinates of the first voxel.
        spacing_mm: the voxel spacing.
    """

    values: np.ndarray
    valid_mask: np.ndarray
    origin: np.ndarray
    spacing_mm: float

    def to_frame_coordinates(self, voxel_coordinates: np.ndarray) -> np.ndarray:
        """Convert `voxel_coordinates` (N, ndim) to frame coordinates in mm."""
        return self.origin + self.spacing_mm * voxel_coordinates

    def is_interior(self, voxel_coordinates: np.ndarray) -> np.ndarray:
        """Return which of `voxel_coordinates` (N, ndim) are more than two voxels from every invalid voxel."""
        from scipy import ndimage

        interior_mask = ndimage.binary_erosion(self.valid_mask, iterations=2, border_value=1)
        return ndimage.map_coordinates(interior_mask, voxel_coordinates.T, order=0)


def resample_isotropic_pair(
    pair: ImagePair, initial_transform: Transform, voxel_count: int
) -> tuple[CoordinateFrame, IsotropicImage, IsotropicImage]:
    """Resample the full field of view of both images into the fixed image's frame.

    Args:
        pair: the images.
        initial_transform: the transform through which the moving image is resampled.
        voxel_count: the approximate maximum size of each array.

    Returns:
        The frame, and the fixed and the moving array at a common spacing.
    """
    frame, pyramids, transforms = (
        CoordinateFrame(pair.fixed.grid),
        (pair.fixed, pair.moving),
        (Affine(), initial_transform),
    )
    boxes, arrays = [], []
    for pyramid, transform in zip(pyramids, transforms, strict=True):
        corner_indices = list(itertools.product(*((0, length - 1) for length in pyramid.grid.shape)))
        corners = frame.from_world(transform.inverse().map_points(apply_affine(pyramid.grid.affine, corner_indices)))
        boxes.append((corners.min(0), np.ptp(corners, axis=0)))
    spacing_mm = max(pair.resolution_mm, *((extent.prod() / voxel_count) ** (1 / frame.ndim) for _, extent in boxes))
    for image, pyramid, transform, (origin, extent) in zip(pair.images, pyramids, transforms, boxes, strict=True):
        shape = np.maximum(np.floor(extent / spacing_mm + 1e-6).astype(int) + 1, 4)
        positions = transform.map_positions(frame.create_grid(origin, spacing_mm, shape).positions)
        channels, weight = pyramid.get_level(spacing_mm).sample_at(positions)
        valid_mask = weight.cpu().numpy().reshape(shape) > 0.5
        values = (channels.mean(1).cpu().numpy().reshape(shape) - get_background_value(image)) * valid_mask
        if not values.any():
            raise InputError(f"{image.name}: the initialization stage finds only background. Check the image's mask.")
        arrays.append(IsotropicImage(values, valid_mask, origin, spacing_mm))
    return frame, arrays[0], arrays[1]
