"""Voxel grids in world coordinates, and affine matrices."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from transmorph.errors import InputError
from transmorph.ops.sample import SamplingGrid

_MIN_VOLUME = 1e-6  # The volume of a voxel, as a fraction of the product of its spacings.
_MIN_COARSE_LENGTH = 4  # voxels
_MATCH_TOLERANCE_VOXELS = 1e-3


def apply_affine(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Map points by an affine matrix.

    Args:
        matrix: (4, 4).
        points: (..., 3).

    Returns:
        (..., 3), in float64.
    """
    return np.asarray(points, dtype=np.float64) @ matrix[:3, :3].T + matrix[:3, 3]


def create_affine_matrix(linear: ArrayLike = 1.0, offset: ArrayLike = 0.0) -> np.ndarray:
    """Create the homogeneous matrix of `x -> linear @ x + offset`.

    Args:
        linear: (3, 3), or its diagonal as a scalar or (3,).
        offset: the translation, a scalar or (3,).

    Returns:
        (4, 4).
    """
    matrix = np.eye(4)
    matrix[:3, :3] = linear if np.ndim(linear) == 2 else np.eye(3) * np.asarray(linear)
    matrix[:3, 3] = offset
    return matrix


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid in world coordinates. A 2-D grid has one axis of length 1.

    Attributes:
        shape: the three axis lengths, in voxels.
        affine: the (4, 4) float64 voxel-to-world matrix (RAS, mm).
        has_orientation: False if the image's header stores no orientation, so that `affine` is an assumption.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    has_orientation: bool = True
    # Derived grids are cached, because constructing one costs as much as a solver iteration on a small image.
    _cache: dict[object, "Grid"] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        shape, affine = tuple(map(int, self.shape)), np.array(self.affine, dtype=np.float64)
        if len(shape) != 3 or min(shape) < 1 or affine.shape != (4, 4):
            raise InputError(f"A grid needs three positive lengths and a 4x4 matrix, not {shape} and {affine.shape}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "affine", affine)
        if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) <= _MIN_VOLUME * self.spacing.prod():
            raise InputError(f"The voxel-to-world matrix is singular or not finite: {affine.tolist()}. Fix the header.")

    @cached_property
    def spacing(self) -> np.ndarray:
        """The distance between voxel centres along each axis, in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @cached_property
    def world_to_voxel(self) -> np.ndarray:
        """The inverse of `affine`."""
        return np.linalg.inv(self.affine)

    @property
    def axes(self) -> list[int]:
        """The axes that are longer than one voxel."""
        return [axis for axis, length in enumerate(self.shape) if length > 1]

    @cached_property
    def ndim(self) -> int:
        """The number of axes that are longer than one voxel."""
        return len(self.axes)

    @cached_property
    def voxel_count(self) -> int:
        """The total number of voxels."""
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def extent(self) -> np.ndarray:
        """The field of view along each axis, in mm."""
        return self.spacing * self.shape

    @cached_property
    def edge_length_mm(self) -> float:
        """The edge length of a cube with the same volume, or of a square with the same area."""
        return float(self.extent[self.axes].prod() ** (1 / self.ndim))

    @cached_property
    def min_spacing(self) -> float:
        """The smallest spacing in mm, excluding the thickness of a single slice."""
        return float(self.spacing[self.axes].min())

    @property
    def centre(self) -> np.ndarray:
        """The centre of the field of view in world coordinates, (3,)."""
        return apply_affine(self.affine, (np.array(self.shape) - 1) / 2)

    @cached_property
    def directions(self) -> np.ndarray:
        """An orthonormal basis (ndim, 3) of the subspace that the grid spans, in world coordinates."""
        return np.linalg.qr(self.affine[:3, self.axes])[0].T

    @property
    def normal(self) -> np.ndarray:
        """The unit normal of a 2-D grid's plane, (3,)."""
        normal = np.cross(*self.affine[:3, self.axes].T)
        return normal / np.linalg.norm(normal)

    @cached_property
    def positions(self) -> SamplingGrid:
        """The voxel centres in world coordinates."""
        return SamplingGrid(self.shape, self.affine)

    @cached_property
    def memory_order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest varying, as in files and kernels, with any axis of length 1 first."""
        return tuple(sorted((2, 1, 0), key=lambda axis: self.shape[axis] > 1))

    def permute_axes(self, order: Sequence[int]) -> "Grid":
        """Reorder the axes.

        Args:
            order: a permutation of (0, 1, 2).

        Returns:
            A grid with the same voxel centres.
        """
        if (order := tuple(order)) not in self._cache:
            self._cache[order] = Grid(tuple(self.shape[axis] for axis in order), self.affine[:, [*order, 3]])
        return self._cache[order]

    def resized(self, shape: Sequence[int]) -> "Grid":
        """Change the number of voxels.

        Args:
            shape: the three new axis lengths.

        Returns:
            A grid with the same field of view.
        """
        ratio = np.array(self.shape) / shape
        return Grid(tuple(shape), self.affine @ create_affine_matrix(ratio, (ratio - 1) / 2))

    def coarsened(self, millimetres: float) -> "Grid":
        """Downsample the grid. No axis is upsampled, or reduced to fewer than four voxels.

        Args:
            millimetres: the approximate new spacing.

        Returns:
            A grid with the same field of view.
        """
        if millimetres not in self._cache:
            # Without the first rounding, float error would break a tie such as 37.5 differently for a coarsened grid.
            shape = np.maximum((self.extent / millimetres).round(9).round(), _MIN_COARSE_LENGTH)
            self._cache[millimetres] = self.resized(np.minimum(shape, self.shape).astype(int).tolist())
        return self._cache[millimetres]

    def limit_voxel_count(self, max_voxel_count: int) -> "Grid":
        """Downsample the grid if it has too many voxels, starting with the finest axes.

        Args:
            max_voxel_count: the upper bound.

        Returns:
            This grid, or one with the same field of view and slightly fewer than `max_voxel_count` voxels.
        """
        if self.voxel_count <= max_voxel_count:
            return self
        spacings = self.min_spacing * 1.03 ** np.arange(1, 1024)
        index = bisect.bisect(spacings, False, key=lambda mm: self.coarsened(mm).voxel_count <= max_voxel_count)
        return self.coarsened(spacings[index])

    def get_subgrid(self, start: ArrayLike, shape: ArrayLike) -> "Grid":
        """Crop or pad the grid.

        Args:
            start: the index (3,) of the first voxel; it may be negative.
            shape: the three new axis lengths.

        Returns:
            A grid with the same spacing and orientation.
        """
        return Grid(tuple(np.asarray(shape)), self.affine @ create_affine_matrix(offset=start))

    def matches(self, other: "Grid") -> bool:
        """Compare two grids.

        Args:
            other: the second grid.

        Returns:
            Whether the shapes are equal and the voxel centres agree to within 0.001 voxels.
        """
        error_voxels = np.abs(self.world_to_voxel @ other.affine - np.eye(4))[:3] @ (*self.shape, 1)
        return self.shape == other.shape and bool(error_voxels.max() < _MATCH_TOLERANCE_VOXELS)

    def __repr__(self) -> str:
        return f"Grid({'x'.join(map(str, self.shape))} voxels of {'x'.join(f'{mm:.3g}' for mm in self.spacing)} mm)"
