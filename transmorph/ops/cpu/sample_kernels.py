"""CPU kernels for trilinear sampling and its gradients.

Output voxels are processed in chunks: one vectorized pass computes each position's cell and interpolation
fractions, and then each channel is interpolated.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numba import types
from numpy import float32, int32, uint32, uint64
from torch import Tensor
from torch.autograd.function import once_differentiable

from transmorph.ops.kernels import (
    allocate_buffer,
    compile_helper,
    compile_kernel,
    compile_subroutine,
    to_kernel_argument,
)

if TYPE_CHECKING:
    from transmorph.ops.sample import SamplingGrid

Array = np.ndarray
_CHUNK_SIZE = 1024  # voxels
_VECTOR_WIDTH = 32  # Loops over a multiple of this length leave no remainder to scalar code.
_CHUNK_OFFSETS = np.arange(_CHUNK_SIZE, dtype=np.float32)
_SHAPE, _MATRIX = types.UniTuple(types.int64, 3), types.float32[:, ::1]


def sample_linear(
    volume: Tensor, displacement: Tensor | None, grid: "SamplingGrid", fill_value: float | None
) -> Tensor:
    """Sample a volume with trilinear interpolation.

    Args:
        volume: (B, C, I, J, K). A batch size of 1 broadcasts.
        displacement: `grid.displacement` in float32.
        grid: the positions, in voxel coordinates of `volume`.
        fill_value: the value outside the volume; None replicates the border.

    Returns:
        (B, C, *grid.shape).
    """
    coefficients = grid.pack_coefficients(grid.get_batch_size(volume))
    if torch.is_grad_enabled() and (volume.requires_grad or (displacement is not None and displacement.requires_grad)):
        return _LinearSampling.apply(volume, displacement, coefficients, grid.shape, fill_value)
    return _sample(volume, displacement, coefficients, grid.shape, fill_value)


def _sample(
    volume: Tensor, displacement: Tensor | None, coefficients: Array, shape: tuple[int, ...], fill_value: float | None
) -> Tensor:
    out, use_fill = allocate_buffer(len(coefficients), volume.shape[1], *shape), fill_value is not None
    fill = np.float32(fill_value or 0)
    arguments = volume.contiguous(), coefficients, to_kernel_argument(displacement), use_fill, fill, out
    _gather_values(_count_chunks(out), *arguments)
    return out


def _count_chunks(out: Tensor) -> int:
    batch_size, _, planes, rows, columns = out.shape
    return batch_size * -(-planes * rows * columns // _CHUNK_SIZE)


class _LinearSampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, volume: Tensor, displacement: Tensor | None, *settings: Any) -> Tensor:
        ctx.save_for_backward(volume, displacement)
        ctx.coefficients, _, ctx.fill_value = settings
        return _sample(volume, displacement, *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        volume, displacement = ctx.saved_tensors
        use_fill = ctx.fill_value is not None
        arguments = ctx.coefficients, to_kernel_argument(displacement), use_fill, grad_output.contiguous()
        grad_volume = grad_displacement = None
        if ctx.needs_input_grad[0]:
            grad_volume = allocate_buffer(len(grad_output), *volume.shape[1:]).zero_()
            _scatter_volume_gradient(grad_volume.shape[:2].numel(), *arguments, grad_volume)
            grad_volume = grad_volume.sum_to_size(volume.shape)
        if ctx.needs_input_grad[1]:
            grad_displacement = allocate_buffer(len(grad_output), *displacement.shape[1:])
            _gather_displacement_gradient(
                _count_chunks(grad_output), volume.contiguous(), *arguments, grad_displacement
            )
            grad_displacement = grad_displacement.sum_to_size(displacement.shape)
        return grad_volume, grad_displacement, None, None, None


@compile_helper
def _locate_cells(
    volume_shape: Any, grid_shape: Any, matrix: Array, displacement: Array, b: int, start: int, use_fill: bool
) -> tuple[Array, Array, Array]:
    """Return the flat cell indices, interpolation fractions and weights (1 inside, 0 outside) of a chunk's positions.

    Rows 3 to 5 of the fractions are 1 where the coordinate was not clamped. Only the cell indices have the chunk's
    length; the other rows are padded. A NaN position has a NaN weight.
    """
    count = min(_CHUNK_SIZE, grid_shape[0] * grid_shape[1] * grid_shape[2] - start)
    cell, fraction = np.empty(count, np.int32), np.empty((7, count + _VECTOR_WIDTH), np.float32)
    _compute_cells(volume_shape, grid_shape, matrix, displacement, b, start, use_fill, cell, fraction)
    return cell, fraction, fraction[6]


@compile_subroutine(
    _SHAPE,
    _SHAPE,
    _MATRIX,
    types.float32[:, :, :, :, ::1],
    types.int64,
    types.int64,
    types.boolean,
    types.int32[::1],
    _MATRIX,
)
def _compute_cells(
    volume_shape: Any,
    grid_shape: Any,
    matrix: Array,
    displacement: Array,
    b: int,
    start: int,
    use_fill: bool,
    cell: Array,
    fraction: Array,
) -> None:
    """Fill the arrays of `_locate_cells`. Row 6 of `fraction` receives the weights."""
    count, weight = len(cell), fraction[6]
    for n in range(count):
        cell[n], weight[n] = 0, 1
    for axis in range(3):
        x, is_unclamped = fraction[axis], fraction[3 + axis]
        row, k = divmod(start, grid_shape[2])
        i, j = divmod(row, grid_shape[1])
        offset, column_step = 0, matrix[axis, 2]
        while offset < count:
            run_length = min(grid_shape[2] - k, count - offset)
            origin = float32(matrix[axis, 0] * i + matrix[axis, 1] * j + column_step * k + matrix[axis, 3])
            segment = x[offset:]
            for n in range(-(-run_length // _VECTOR_WIDTH) * _VECTOR_WIDTH):  # The next run overwrites the excess.
                segment[n] = origin + column_step * _CHUNK_OFFSETS[n]
            offset, k, j = offset + run_length, 0, j + 1
            if j == grid_shape[1]:
                i, j = i + 1, 0
        for component in range(displacement.shape[1]):
            coefficient = matrix[axis, 4 + component]
            if coefficient != 0:
                values = displacement[b % len(displacement), component].reshape(-1)[start:]
                for n in range(count):
                    x[n] += coefficient * values[n]
        length = volume_shape[axis]
        stride, max_index, max_cell = int32(length), float32(length - 1), float32(max(length - 2, 0))
        low, high = (float32(-0.5), float32(max_index + 0.5)) if use_fill else (float32(-np.inf), float32(np.inf))
        for n in range(count):
            position, new_weight = x[n], weight[n] + float32(0) * x[n]
            new_weight = float32(0) if position < low else new_weight
            weight[n] = float32(0) if position >= high else new_weight
        for n in range(count):
            is_unclamped[n] = float32(1) if min(x[n], max_index - x[n]) > float32(0) else float32(0)
        for n in range(count):
            position = x[n] if x[n] > float32(0) else float32(0)
            position = position if position < max_index else max_index
            index = int32(position if position < max_cell else max_cell)
            x[n] = position - float32(index)
            cell[n] = int32(cell[n] * stride + index)


@compile_helper
def _compute_strides(shape: tuple[int, ...]) -> tuple[uint64, uint64, uint64]:
    """Return the flat offset to the next voxel along each axis; 0 for an axis of length 1."""
    return uint64(shape[1] * shape[2] * (shape[0] > 1)), uint64(shape[2] * (shape[1] > 1)), uint64(shape[2] > 1)


@compile_helper
def _interpolate_cells(v: Array, shape: tuple[int, ...], cell: Array, fraction: Array, out: Array) -> None:
    """Interpolate the flat volume v along k (giving v0 and v1, indexed by j), then j, then i.

    Scattered reads do not vectorize, so a first loop only copies each pair of neighbours along k, as one 64-bit move.
    A cell's pair in row j goes to index q of `pairs`, and that in row j + 1 to index q + `upper`.
    """
    di, dj, dk = _compute_strides(shape)
    fi, fj, fk = fraction[0], fraction[1], fraction[2]
    pairs, upper, one = np.empty(4 * _CHUNK_SIZE, np.float32), uint64(2 * _CHUNK_SIZE), uint64(1)
    for plane in range(min(shape[0], 2)):
        for n in range(len(cell)):
            p, q = uint64(uint32(cell[n])) + uint64(plane) * di, uint64(2 * n)
            if dk:
                corners = v[p], v[p + one], v[p + dj], v[p + dj + one]
                pairs[q], pairs[q + one], pairs[q + upper], pairs[q + upper + one] = corners
            else:
                pairs[q] = pairs[q + one] = v[p]
                pairs[q + upper] = pairs[q + upper + one] = v[p + dj]
        for n in range(len(cell)):
            q = uint64(2 * n)
            v0 = pairs[q] + fk[n] * (pairs[q + one] - pairs[q])
            v1 = pairs[q + upper] + fk[n] * (pairs[q + upper + one] - pairs[q + upper])
            value = v0 + fj[n] * (v1 - v0)
            out[n] = out[n] + fi[n] * (value - out[n]) if plane else value


@compile_helper
def _locate_chunk(task: int, shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the batch index and the first flat voxel index of a task's chunk of a (B, C, I, J, K) output."""
    b, chunk = divmod(task, -(-shape[2] * shape[3] * shape[4] // _CHUNK_SIZE))
    return b, chunk * _CHUNK_SIZE


@compile_kernel
def _gather_values(
    task: int, volume: Array, matrix: Array, displacement: Array, use_fill: bool, fill: float, out: Array
) -> None:
    b, start = _locate_chunk(task, out.shape)
    cell, fraction, weight = _locate_cells(volume.shape[2:], out.shape[2:], matrix[b], displacement, b, start, use_fill)
    for c in range(volume.shape[1]):
        values = out[b, c].reshape(-1)[start : start + len(cell)]
        _interpolate_cells(volume[b % len(volume), c].reshape(-1), volume.shape[2:], cell, fraction, values)
        for n in range(len(cell)):
            values[n] = fill if weight[n] == 0 else values[n] * weight[n]


@compile_kernel
def _gather_displacement_gradient(
    task: int, volume: Array, matrix: Array, displacement: Array, use_fill: bool, grad: Array, out: Array
) -> None:
    """Differentiate `_interpolate_cells`: dk00 to dk11 are the differences along k, and dj0 and dj1 those along j."""
    b, start = _locate_chunk(task, out.shape)
    cell, fraction, weight = _locate_cells(volume.shape[2:], out.shape[2:], matrix[b], displacement, b, start, use_fill)
    di, dj, dk = _compute_strides(volume.shape[2:])
    count = len(cell)
    grad_position = np.zeros((3, count), np.float32)
    for c in range(volume.shape[1]):
        v, grad_values = volume[b % len(volume), c].reshape(-1), grad[b, c].reshape(-1)[start : start + count]
        for n in range(count):
            p, fi, fj, fk = uint64(uint32(cell[n])), fraction[0, n], fraction[1, n], fraction[2, n]
            dk00, dk01 = v[p + dk] - v[p], v[p + dj + dk] - v[p + dj]
            dk10, dk11 = v[p + di + dk] - v[p + di], v[p + di + dj + dk] - v[p + di + dj]
            v00, v10 = v[p] + fk * dk00, v[p + di] + fk * dk10
            dj0, dj1 = v[p + dj] + fk * dk01 - v00, v[p + di + dj] + fk * dk11 - v10
            dk0, dk1 = dk00 + fj * (dk01 - dk00), dk10 + fj * (dk11 - dk10)
            grad_position[0, n] += grad_values[n] * (v10 - v00 + fj * (dj1 - dj0))
            grad_position[1, n] += grad_values[n] * (dj0 + fi * (dj1 - dj0))
            grad_position[2, n] += grad_values[n] * (dk0 + fi * (dk1 - dk0))
    for component in range(3):
        target = out[b, component].reshape(-1)[start : start + count]
        target[:] = 0
        for axis in range(3):
            coefficient, grad_axis, is_unclamped = (
                matrix[b, axis, 4 + component],
                grad_position[axis],
                fraction[3 + axis],
            )
            for n in range(count):
                target[n] += coefficient * grad_axis[n] * is_unclamped[n] * weight[n]


@compile_kernel
def _scatter_volume_gradient(
    task: int, matrix: Array, displacement: Array, use_fill: bool, grad: Array, out: Array
) -> None:
    """Add the volume's gradient to `out`. One task per channel keeps the summation order fixed."""
    b, c = divmod(task, out.shape[1])
    di, dj, dk = _compute_strides(out.shape[2:])
    target, grad_values = out[b, c].reshape(-1), grad[b, c].reshape(-1)
    for start in range(0, len(grad_values), _CHUNK_SIZE):
        cell, fraction, weight = _locate_cells(
            out.shape[2:], grad.shape[2:], matrix[b], displacement, b, start, use_fill
        )
        for n in range(len(cell)):
            p, grad_cell = uint64(uint32(cell[n])), grad_values[start + n] * weight[n]
            grad_next_plane = grad_cell * fraction[0, n]
            for plane, grad_plane in ((p, grad_cell - grad_next_plane), (p + di, grad_next_plane)):
                grad_next_row = grad_plane * fraction[1, n]
                for row, grad_row in ((plane, grad_plane - grad_next_row), (plane + dj, grad_next_row)):
                    target[row] += grad_row - grad_row * fraction[2, n]
                    target[row + dk] += grad_row * fraction[2, n]
