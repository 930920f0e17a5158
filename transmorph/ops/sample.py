"""Linear and nearest-neighbour sampling of a volume at positions in voxel coordinates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.ops import cuda
from transmorph.ops.cpu import sample_kernels
from transmorph.ops.kernels import allocate_buffer, can_use_kernels, can_use_triton, is_triton_enabled
from transmorph.runtime.device import copy_to_device
from transmorph.runtime.precision import disable_autocast, upcast_to_float32

_IDENTITY = np.eye(4)


class SamplingGrid(NamedTuple):
    """One position per voxel: `matrix @ (i, j, k, 1) + displacement_matrix @ displacement[:, i, j, k]`.

    Linear maps stay matrices, so that no coordinate volume is stored.

    Attributes:
        shape: (I, J, K) of the output.
        matrix: (4, 4) or (B, 4, 4); None is the identity.
        displacement: (B, 3, I, J, K); None is zero.
        displacement_matrix: (3, 3) or (B, 3, 3); None is the identity.
    """

    shape: tuple[int, ...]
    matrix: np.ndarray | None = None
    displacement: Tensor | None = None
    displacement_matrix: np.ndarray | None = None

    @classmethod
    def from_points(cls, points: Tensor) -> "SamplingGrid":
        """Wrap scattered points.

        Args:
            points: (3, N) coordinates.

        Returns:
            A grid of shape (1, 1, N).
        """
        return cls((1, 1, points.shape[1]), np.zeros((4, 4)), points[None, :, None, None])

    def iter_slabs(self, point_count: int) -> Iterator["SamplingGrid"]:
        """Split the grid along its first axis.

        Args:
            point_count: the approximate number of positions per slab.

        Yields:
            Slabs of whole planes. Their displacements are views of this grid's.
        """
        plane_count, row_count, column_count = self.shape
        step = max(point_count // (row_count * column_count), 1)
        for start in range(0, plane_count, step):
            matrix = np.eye(4) if self.matrix is None else self.matrix.copy()
            matrix[:3, 3] += start * matrix[:3, 0]
            displacement = None if self.displacement is None else self.displacement[:, :, start : start + step]
            shape = min(step, plane_count - start), row_count, column_count
            yield SamplingGrid(shape, matrix, displacement, self.displacement_matrix)

    def apply_affine(self, matrix: np.ndarray) -> "SamplingGrid":
        """Map the positions by an affine transform.

        Args:
            matrix: (4, 4) or (B, 4, 4).

        Returns:
            The grid of the mapped positions, which shares the displacement tensor.
        """
        linear = matrix[..., :3, :3]
        return self._replace(
            matrix=matrix if self.matrix is None else matrix @ self.matrix,
            displacement_matrix=linear if self.displacement_matrix is None else linear @ self.displacement_matrix,
        )

    def compute_offsets(self) -> Tensor | None:
        """Compute the non-linear term, `displacement_matrix @ displacement`.

        Returns:
            (B, 3, I, J, K), or None without a displacement.
        """
        if self.displacement is None or self.displacement_matrix is None:
            return self.displacement
        return apply_matrix(self.displacement_matrix, self.displacement)

    def get_batch_size(self, volume: Tensor | None = None) -> int:
        """Broadcast the batch sizes, and raise ValueError for shapes on which a kernel would read out of bounds.

        Args:
            volume: (B, C, *S), the volume to be sampled; or None.

        Returns:
            The batch size of the result.
        """
        matrices = [
            matrix for matrix in (self.matrix, self.displacement_matrix) if matrix is not None and matrix.ndim == 3
        ]
        batch_sizes = [len(batch) for batch in (volume, self.displacement, *matrices) if batch is not None]
        batch_size, volume_shape = max([1, *batch_sizes]), () if volume is None else tuple(volume.shape)
        is_mismatched = self.displacement is not None and self.displacement.shape[1:] != (3, *self.shape)
        if is_mismatched or 0 in volume_shape or any(size not in (1, batch_size) for size in batch_sizes):
            raise ValueError(f"Cannot sample a volume {volume_shape} with batch sizes {batch_sizes} on {self.shape}.")
        return batch_size

    def pack_coefficients(self, batch_size: int) -> np.ndarray:
        """Combine the two matrices into a kernel argument.

        Args:
            batch_size: the result of `get_batch_size`.

        Returns:
            (B, 3, 7), float32: per coordinate, the coefficients of i, j, k, 1 and the three displacement components.
        """
        coefficients = np.empty((batch_size, 3, 7), np.float32)
        coefficients[:, :, :4] = _IDENTITY[:3] if self.matrix is None else self.matrix[..., :3, :]
        coefficients[:, :, 4:] = _IDENTITY[:3, :3] if self.displacement_matrix is None else self.displacement_matrix
        return coefficients

    def can_use_triton(self, device: torch.device) -> bool:
        """Return whether the Triton kernels that have no gradient can evaluate this grid on `device`."""
        field = self.displacement
        return is_triton_enabled(device) and (field is None or (can_use_triton(field) and not field.requires_grad))

    def to_coordinates(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        """Materialize the positions.

        Args:
            device: the device of the result.
            dtype: the minimum precision of the result.

        Returns:
            (B, 3, I, J, K) coordinates.
        """
        if dtype == torch.float32 and self.can_use_triton(device):
            coefficients = copy_to_device(self.pack_coefficients(self.get_batch_size()), device, dtype)
            field = None if self.displacement is None else self.displacement.to(device)
            return cuda.sample.compute_coordinates(field, coefficients, self.shape)
        indices = (torch.arange(length, device=device, dtype=dtype) for length in self.shape)
        i, j, k = torch.meshgrid(*indices, indexing="ij")
        if self.matrix is None:
            points = torch.stack((i, j, k))[None]
        else:
            matrix = copy_to_device(self.matrix, device, dtype).reshape(-1, 4, 4, 1, 1, 1)[:, :3]
            row_origins = matrix[:, :, 3] + matrix[:, :, 0] * i[:, :1, :1] + matrix[:, :, 1] * j[:1, :, :1]
            column_offsets = matrix[:, :, 2] * k[:1, :1]
            if self.displacement is not None and self.displacement_matrix is not None and len(matrix) == 1:
                # The product is a new tensor, so adding in place keeps only one volume of coordinates in memory.
                displacement = self.displacement.to(device, torch.promote_types(dtype, self.displacement.dtype))
                return apply_matrix(self.displacement_matrix, displacement).add_(row_origins).add_(column_offsets)
            points = row_origins + column_offsets
        offsets = self.compute_offsets()
        return points if offsets is None else points + offsets.to(device)


def apply_matrix(matrix: np.ndarray, vectors: Tensor) -> Tensor:
    """Multiply each vector of a field by a matrix.

    Args:
        matrix: (3, 3) or (B, 3, 3).
        vectors: (B, 3, I, J, K).

    Returns:
        (B, 3, I, J, K), in a new tensor.
    """
    if can_use_triton(vectors) and not vectors.requires_grad:
        return SamplingGrid(vectors.shape[2:], np.zeros((4, 4)), vectors, matrix).to_coordinates(vectors.device)
    # Elementwise products, because a matrix product would be rounded under autocast and TF32.
    weights = copy_to_device(matrix, vectors.device, vectors.dtype).reshape(-1, 3, 3, 1, 1, 1)
    if can_use_kernels(vectors) and not vectors.requires_grad:
        out = allocate_buffer(max(len(weights), len(vectors)), *vectors.shape[1:])
        product = torch.mul(weights[:, :, 0], vectors[:, :1], out=out)
    else:
        product = weights[:, :, 0] * vectors[:, :1]
    return product.addcmul_(weights[:, :, 1], vectors[:, 1:2]).addcmul_(weights[:, :, 2], vectors[:, 2:])


def sample_linear(volume: Tensor, positions: SamplingGrid, fill_value: float | None = None) -> Tensor:
    """Sample a volume with trilinear interpolation.

    As in ITK, the volume extends half a voxel beyond its outermost voxel centres.

    Args:
        volume: (B, C, I, J, K). A batch size of 1 broadcasts.
        positions: in voxel coordinates of `volume`.
        fill_value: the value outside the volume; None replicates the border.

    Returns:
        (B, C, *positions.shape), in at least float32.
    """
    volume = upcast_to_float32(volume)
    displacement = None if positions.displacement is None else upcast_to_float32(positions.displacement)
    if can_use_kernels(volume, displacement):
        return sample_kernels.sample_linear(volume, displacement, positions, fill_value)
    if can_use_triton(volume, displacement):
        coefficients = _upload_coefficients(volume, positions)
        return cuda.sample.sample_linear(volume, displacement, coefficients, positions.shape, fill_value)
    shape = volume.shape[2:]
    with disable_autocast(volume):
        points = positions._replace(displacement=displacement).to_coordinates(volume.device, volume.dtype)
        batch_size = max(len(points), len(volume))
        grid = torch.stack([points[:, axis] * (2 / max(shape[axis] - 1, 1)) - 1 for axis in (2, 1, 0)], dim=-1)
        values = functional.grid_sample(
            volume.to(grid.dtype).expand(batch_size, -1, -1, -1, -1),
            grid.expand(batch_size, -1, -1, -1, -1),
            padding_mode="border",
            align_corners=True,
        )
    return values if fill_value is None else torch.where(is_in_bounds(points, shape), values, fill_value)


def sample_nearest(volume: Tensor, positions: SamplingGrid, fill_value: float | None = None) -> Tensor:
    """Sample a volume with nearest-neighbour interpolation.

    Args:
        volume: (1, C, I, J, K), of any dtype.
        positions: in voxel coordinates of `volume`.
        fill_value: the value outside the volume; None replicates the border.

    Returns:
        (1, C, *positions.shape), in the dtype of `volume`.
    """
    fill_bits = None if fill_value is None else int(view_as_integers(torch.tensor(fill_value, dtype=volume.dtype)))
    if positions.can_use_triton(volume.device):
        field = None if positions.displacement is None else positions.displacement.to(volume.device)
        grid = field, _upload_coefficients(volume, positions), positions.shape
        return cuda.sample.sample_nearest(view_as_integers(volume), *grid, fill_bits).view(volume.dtype)
    points = positions.to_coordinates(volume.device)[0]
    flat_indices = torch.zeros(positions.shape, dtype=torch.int64, device=volume.device)
    for axis, length in enumerate(volume.shape[2:]):
        flat_indices.mul_(length).add_((points[axis] + 0.5).floor_().long().clamp_(0, length - 1))
    values = view_as_integers(volume.flatten(2))[:, :, flat_indices]
    if fill_bits is not None:
        values.masked_fill_(~is_in_bounds(points[None], volume.shape[2:]), fill_bits)
    return values.view(volume.dtype)


def _upload_coefficients(volume: Tensor, positions: SamplingGrid) -> Tensor | None:
    batch_size = positions.get_batch_size(volume)
    if positions.matrix is None and positions.displacement_matrix is None:
        return None
    return copy_to_device(positions.pack_coefficients(batch_size), volume.device, torch.float32)


def view_as_integers(values: Tensor) -> Tensor:
    """Reinterpret a tensor as signed integers, because PyTorch can neither index nor compare wide unsigned dtypes.

    Args:
        values: a tensor of any dtype.

    Returns:
        A view with the same shape and element size.
    """
    return values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])


def is_in_bounds(points: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Test which points lie inside a volume.

    Args:
        points: (B, 3, ...) voxel coordinates.
        shape: (I, J, K) of the volume.

    Returns:
        A boolean mask (B, 1, ...).
    """
    i, j, k = ((x >= -0.5) & (x < length - 0.5) for x, length in zip(points.split(1, dim=1), shape, strict=True))
    return i & j & k
