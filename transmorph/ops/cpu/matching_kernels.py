"""CPU kernels of `ops.matching.compute_matching_maps`; f and m are one channel of the fixed and moving features.

The kernels process each plane as one flat row, which vectorizes, and then zero the values that wrapped around its
border. They use scalar loops over flat arrays, because array expressions take Numba several times as long to compile.
"""

from typing import Any

import numpy as np
import torch
from numba import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from transmorph.ops.kernels import allocate_buffer, compile_helper, compile_kernel

Array = np.ndarray
_CHUNK_SIZE = 2048  # voxels that fit in the CPU cache together


class MatchingMaps(torch.autograd.Function):
    """Maps contiguous fixed and moving features (B, C, I, J, K) to the matching maps (B, 5, I, J, K)."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, moving: Tensor) -> Tensor:
        ctx.save_for_backward(fixed, moving)
        out = allocate_buffer(len(fixed), 5, *fixed.shape[2:])
        inputs, plane_count = (fixed.flatten(2), moving.flatten(2), _compute_strides(fixed)), fixed.shape[2]
        _compute_maps(len(fixed) * plane_count, *inputs, plane_count, out.flatten(2))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        fixed, moving = ctx.saved_tensors
        grad_fixed, grad_moving = allocate_buffer(*fixed.shape), allocate_buffer(*fixed.shape)
        grad_output = grad_output.clone(memory_format=torch.contiguous_format)
        for axis in (axis for axis in (2, 3, 4) if grad_output.shape[axis] > 1):
            grad_output.index_fill_(axis, torch.tensor([0, grad_output.shape[axis] - 1]), 0)
        inputs = (tensor.flatten(2) for tensor in (fixed, moving, grad_output))
        outputs = grad_fixed.flatten(2), grad_moving.flatten(2)
        _compute_gradients(fixed.shape[:2].numel(), *inputs, _compute_strides(fixed), *outputs)
        return grad_fixed, grad_moving


def _compute_strides(volume: Tensor) -> Array:
    """Return the flat offset to the next voxel along each axis; 0 for an axis of length 1."""
    planes, rows, columns = volume.shape[2:]
    return np.array([rows * columns * (planes > 1), columns * (rows > 1), columns > 1], np.int64)


@compile_helper
def _differentiate_mean(f: Array, m: Array, start: int, stride: int, out: Array) -> None:
    f0, f1 = f[start - stride :], f[start + stride :]
    m0, m1 = m[start - stride :], m[start + stride :]
    for x in range(len(out)):
        out[x] = float32(0.25) * (f1[x] - f0[x] + m1[x] - m0[x])


@compile_helper
def _zero_range(values: Array, start: int, stop: int, step: int) -> None:
    for x in range(start, stop, step):
        values[x] = 0


@compile_helper
def _zero_border(plane: Array, strides: Array) -> None:
    plane_size, row_length = len(plane), strides[1] if strides[1] else len(plane)
    _zero_range(plane, np.int64(0), strides[1], np.int64(1))
    _zero_range(plane, plane_size - strides[1], plane_size, np.int64(1))
    if strides[2]:
        _zero_range(plane, np.int64(0), plane_size, row_length)
        _zero_range(plane, row_length - 1, plane_size, row_length)


@compile_helper
def _compute_plane_maps(fixed: Array, moving: Array, strides: Array, plane_size: int, offset: int, out: Array) -> None:
    """Fill the `plane_size` voxels from `offset` on. The arrays are (channels, voxels)."""
    for index in range(5):
        _zero_range(out[index], offset, offset + plane_size, np.int64(1))
    margin = strides[1] + strides[2]
    if offset < strides[0] or offset + plane_size + strides[0] > out.shape[1] or plane_size <= 2 * margin:
        return
    start, derivative = offset + margin, np.empty(plane_size - 2 * margin, np.float32)
    squared_norm, residual = out[3][start:], out[4][start:]
    for channel in range(len(fixed)):
        f, m = fixed[channel][start:], moving[channel][start:]
        for axis in range(3):
            _differentiate_mean(fixed[channel], moving[channel], start, strides[axis], derivative)
            product = out[axis][start:]
            for x in range(len(derivative)):
                product[x] += (f[x] - m[x]) * derivative[x]
                squared_norm[x] += derivative[x] * derivative[x]
        for x in range(len(derivative)):
            residual[x] += (f[x] - m[x]) * (f[x] - m[x])
    for index in range(5):
        _zero_border(out[index][offset : offset + plane_size], strides)


@compile_kernel
def _compute_maps(task: int, fixed: Array, moving: Array, strides: Array, plane_count: int, out: Array) -> None:
    plane_size = out.shape[2] // plane_count
    b, i = divmod(task, plane_count)
    _compute_plane_maps(fixed[b], moving[b], strides, plane_size, i * plane_size, out[b])


@compile_helper
def _compute_channel_gradients(
    fixed: Array, moving: Array, grad_output: Array, strides: Array, grad_f: Array, grad_m: Array
) -> None:
    """Backpropagate to one channel. `grad_output` must be zero on the border voxels.

    Until the last loop, `grad_f` holds the gradient with respect to f + m, and `grad_m` that with respect to f - m.
    """
    _zero_range(grad_f, np.int64(0), len(fixed), np.int64(1))
    _zero_range(grad_m, np.int64(0), len(fixed), np.int64(1))
    margin = strides[0] + strides[1] + strides[2]
    scratch = np.empty(_CHUNK_SIZE, np.float32)
    for start in range(margin, len(fixed) - margin, _CHUNK_SIZE):
        buffer, grad_difference = scratch[: min(_CHUNK_SIZE, len(fixed) - margin - start)], grad_m[start:]
        f, m, grad_norm, grad_residual = fixed[start:], moving[start:], grad_output[3][start:], grad_output[4][start:]
        for axis in range(3):
            _differentiate_mean(fixed, moving, start, strides[axis], buffer)
            grad_product = grad_output[axis][start:]
            grad_next, grad_previous = grad_f[start + strides[axis] :], grad_f[start - strides[axis] :]
            for x in range(len(buffer)):
                grad_difference[x] += grad_product[x] * buffer[x]
                buffer[x] = float32(0.25) * grad_product[x] * (f[x] - m[x]) + float32(0.5) * grad_norm[x] * buffer[x]
            for x in range(len(buffer) if strides[axis] else 0):
                grad_next[x] += buffer[x]
            for x in range(len(buffer) if strides[axis] else 0):
                grad_previous[x] -= buffer[x]
        for x in range(len(buffer)):
            grad_difference[x] += float32(2) * grad_residual[x] * (f[x] - m[x])
    for x in range(len(fixed)):
        grad_f[x], grad_m[x] = grad_f[x] + grad_m[x], grad_f[x] - grad_m[x]


@compile_kernel
def _compute_gradients(
    task: int, fixed: Array, moving: Array, grad_output: Array, strides: Array, grad_f: Array, grad_m: Array
) -> None:
    b, c = divmod(task, fixed.shape[1])
    _compute_channel_gradients(fixed[b, c], moving[b, c], grad_output[b], strides, grad_f[b, c], grad_m[b, c])
