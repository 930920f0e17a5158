"""Spatial transforms from the fixed world to the moving world."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.ops.invert import invert_displacement
from transmorph.ops.sample import SamplingGrid, apply_matrix, sample_linear
from transmorph.runtime.device import copy_to_device, copy_to_host

_MAX_CONDITION_NUMBER = 1e12


class Transform(ABC):
    """Maps points from the fixed world to the moving world, both in RAS mm."""

    residual: float = 0.0
    """The mean inverse-consistency error in mm, for a transform returned by `inverse()`."""

    def map_points(self, points: ArrayLike) -> np.ndarray:
        """Map points from the fixed world to the moving world.

        Args:
            points: (N, 3) or (3,), in RAS mm.

        Returns:
            The mapped points, with the same shape.
        """
        array = np.asarray(points, dtype=np.float64)
        if array.shape[-1:] != (3,):
            raise InputError(f"Points must have the shape (N, 3), in RAS mm, but have {array.shape}.")
        return self._map_array(array.reshape(-1, 3)).reshape(array.shape)

    @abstractmethod
    def _map_array(self, points: np.ndarray) -> np.ndarray:
        """Map validated float64 points (N, 3)."""

    @abstractmethod
    def map_positions(self, positions: SamplingGrid) -> SamplingGrid:
        """Map a sampling grid from the fixed world to the moving world.

        Args:
            positions: in RAS mm.

        Returns:
            The mapped positions, with the same shape.
        """

    @abstractmethod
    def inverse(self) -> "Transform":
        """Invert the transform.

        Returns:
            The transform from the moving world to the fixed world. Its `residual` is the inversion error.
        """

    @property
    def components(self) -> tuple["Affine | DisplacementFieldTransform", ...]:
        """The affine transforms and displacement fields, in the order in which they are applied to a point."""
        assert isinstance(self, Affine | DisplacementFieldTransform)
        return (self,)

    def linear_part(self) -> np.ndarray:
        """Multiply the matrices of the affine components, ignoring translations and displacement fields.

        Returns:
            (3, 3).
        """
        product = np.eye(3)
        for component in self.components:
            product = component.matrix[:3, :3] @ product if isinstance(component, Affine) else product
        return product

    def then(self, other: "Transform") -> "Transform":
        """Compose two transforms.

        Args:
            other: the transform that is applied to a point after this one.

        Returns:
            The composition.
        """
        return compose_transforms((self, other))

    def shift_on(self, grid: Grid, device: torch.device | None = None) -> Tensor:
        """Evaluate the whole transform as a displacement field.

        Args:
            grid: a grid in the fixed world.
            device: the device of the result; by default that of the transform's fields, or the CPU.

        Returns:
            (1, 3, *grid.shape), in voxels of `grid`.
        """
        positions = self.map_positions(grid.positions).apply_affine(grid.world_to_voxel)
        if positions.displacement is not None and device is not None:
            positions = positions._replace(displacement=positions.displacement.to(device))
        device = device or (torch.device("cpu") if positions.displacement is None else positions.displacement.device)
        assert positions.matrix is not None
        return positions._replace(matrix=positions.matrix - np.eye(4)).to_coordinates(device)


class Affine(Transform):
    """An affine transform.

    Args:
        matrix: (4, 4), from the fixed world to the moving world in RAS mm; None is the identity.
    """

    def __init__(self, matrix: ArrayLike | None = None) -> None:
        self.matrix = np.eye(4) if matrix is None else np.array(matrix, dtype=np.float64)
        if self.matrix.shape != (4, 4) or not np.isfinite(self.matrix).all():
            raise InputError(f"An affine transform needs a finite 4x4 matrix, not {self.matrix.tolist()}.")

    def _map_array(self, points: np.ndarray) -> np.ndarray:
        return apply_affine(self.matrix, points)

    def map_positions(self, positions: SamplingGrid) -> SamplingGrid:
        return positions.apply_affine(self.matrix)

    def inverse(self) -> "Affine":
        if np.linalg.cond(self.matrix[:3, :3]) > _MAX_CONDITION_NUMBER:
            raise InputError(f"{self!r} is singular, so it has no inverse.")
        return Affine(np.linalg.inv(self.matrix))

    def __repr__(self) -> str:
        return f"Affine({self.matrix.round(4).tolist()})"


class DisplacementFieldTransform(Transform):
    """The transform x + u(x). As in ITK, u is interpolated linearly and is zero outside its grid.

    Args:
        vectors: u, an image of three channels in RAS mm. It is stored in float32.
    """

    def __init__(self, vectors: Image) -> None:
        if len(vectors.data) != 3:
            raise InputError(f"{vectors.name}: a displacement field needs 3 channels, not {len(vectors.data)}.")
        self.grid = vectors.grid
        self.vectors = Image.from_packed(vectors.to_packed()[0].float(), self.grid, vectors.name)
        self._inverse: DisplacementFieldTransform | None = None

    @classmethod
    def from_displacement(cls, displacement: Tensor, grid: Grid) -> "DisplacementFieldTransform":
        """Create the transform from a displacement field in voxel units.

        Args:
            displacement: (1, 3, *grid.shape), in voxels of `grid`.
            grid: its grid in the fixed world.

        Returns:
            The transform, detached from autograd.
        """
        return cls(Image(apply_matrix(grid.affine[:3, :3], displacement.detach())[0], grid))

    def _map_array(self, points: np.ndarray) -> np.ndarray:
        if not len(points):
            return points
        volume, grid = self.vectors.to_packed()
        voxel_points = copy_to_device(apply_affine(grid.world_to_voxel, points).T, volume.device, volume.dtype)
        positions = SamplingGrid.from_points(voxel_points)
        return points + copy_to_host(sample_linear(volume, positions, fill_value=0.0))[0][0, :, 0, 0].T.numpy()

    def map_positions(self, positions: SamplingGrid) -> SamplingGrid:
        volume, grid = self.vectors.to_packed()
        is_regular = positions.displacement is None and positions.shape == grid.shape
        if is_regular and np.array_equal(positions.matrix, grid.affine):  # type: ignore[arg-type]
            return SamplingGrid(positions.shape, positions.matrix, volume)
        displacement = self.vectors.sample_at(positions, fill_value=0.0)
        if (offsets := positions.compute_offsets()) is not None:
            displacement.add_(offsets.to(displacement.device))
        return SamplingGrid(positions.shape, positions.matrix, displacement)

    def inverse(self) -> "DisplacementFieldTransform":
        """Invert the field numerically, on a grid that is extended to contain all mapped voxels."""
        if self._inverse is None:
            volume, grid = self.vectors.to_packed()
            displacement = apply_matrix(grid.world_to_voxel[:3, :3], volume)
            inverse, start = invert_displacement(displacement)
            inverse_grid = grid.get_subgrid(start, inverse.shape[2:])
            inverse = apply_matrix(grid.affine[:3, :3], inverse)
            mapped_positions = SamplingGrid(grid.shape, inverse_grid.world_to_voxel @ grid.affine, displacement)
            error_mm = sample_linear(inverse, mapped_positions).add_(volume).square_().sum(1).sqrt_().mean()
            order = np.argsort(self.grid.memory_order).tolist()
            vectors = Image(inverse[0].permute(0, *(1 + axis for axis in order)), inverse_grid.permute_axes(order))
            self._inverse = DisplacementFieldTransform(vectors)
            self._inverse.residual = error_mm.item()
        return self._inverse

    def __repr__(self) -> str:
        return f"DisplacementFieldTransform({self.grid})"


class CompositeTransform(Transform):
    """A sequence of transforms, as created by `compose_transforms`.

    Args:
        components: in the order in which they are applied to a point.
    """

    def __init__(self, components: Iterable[Affine | DisplacementFieldTransform]) -> None:
        self._components = tuple(components)
        self.residual = sum(component.residual for component in self._components)

    @property
    def components(self) -> tuple[Affine | DisplacementFieldTransform, ...]:
        return self._components

    def _map_array(self, points: np.ndarray) -> np.ndarray:
        for component in self.components:
            points = component._map_array(points)
        return points

    def map_positions(self, positions: SamplingGrid) -> SamplingGrid:
        for component in self.components:
            positions = component.map_positions(positions)
        return positions

    def inverse(self) -> Transform:
        return compose_transforms(component.inverse() for component in reversed(self.components))

    def __repr__(self) -> str:
        return f"CompositeTransform({', '.join(map(repr, self.components))})"


def compose_transforms(transforms: Iterable[Transform]) -> Transform:
    """Compose transforms, merging adjacent affine components.

    Args:
        transforms: in the order in which they are applied to a point.

    Returns:
        The composition; the identity if `transforms` is empty.
    """
    merged: list[Affine | DisplacementFieldTransform] = []
    for component in (component for transform in transforms for component in transform.components):
        if merged and isinstance(component, Affine) and isinstance(merged[-1], Affine):
            merged[-1] = Affine(component.matrix @ merged[-1].matrix)
        else:
            merged.append(component)
    return CompositeTransform(merged) if len(merged) > 1 else merged[0] if merged else Affine()


def extract_affine(transform: Transform) -> Affine:
    """Compose the affine components of a transform.

    Args:
        transform: any transform.

    Returns:
        The transform without its displacement fields.
    """
    linear = compose_transforms(component for component in transform.components if isinstance(component, Affine))
    assert isinstance(linear, Affine)
    return linear


def align_field_axes(transform: Transform, grid: Grid) -> Transform:
    """Store each displacement field in the axis order of a grid, on which it is then sampled up to 8 times faster.

    Args:
        transform: any transform. The solvers define their fields on packed grids, whose axes are reversed.
        grid: the fixed image's grid.

    Returns:
        A transform with the same point mapping.
    """
    components = list(transform.components)
    for index, component in enumerate(components):
        if isinstance(component, DisplacementFieldTransform):
            order = np.abs(grid.world_to_voxel[:3, :3] @ component.grid.affine[:3, :3]).argmax(1).tolist()
            if order != sorted(order) and len(set(order)) == len(order):
                data = component.vectors.data.permute(0, *(1 + axis for axis in order))
                components[index] = DisplacementFieldTransform(Image(data, component.grid.permute_axes(order)))
                components[index].residual = component.residual
    return compose_transforms(components)
