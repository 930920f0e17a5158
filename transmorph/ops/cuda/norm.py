"""Instance normalization fused with a leaky ReLU, on channels-last activations of any floating-point dtype."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Blocks, Pointer
from transmorph.ops.cuda.launch import count_voxels, launch_kernel, register_gradient, register_op

_TILE_SIZE = 4096  # Elements per program and iteration.
_MAX_REDUCTION_PROGRAMS = 1024


@triton.jit
def _get_tile(start: Block, voxel_count: Block, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Blocks:
    """Return the offsets (ROWS, COLUMNS) of a tile that begins at voxel `start`, and its mask."""
    rows, channels = start + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = (tl.program_id(2).to(tl.int64) * voxel_count + rows)[:, None] * C + channels[None, :]
    return offsets, (rows < voxel_count)[:, None] & (channels < C)[None, :]


@triton.jit
def _load_means(sums: Pointer, voxel_count: Block, C: tl.constexpr, COLUMNS: tl.constexpr) -> Blocks:
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums += tl.program_id(2) * 2 * C + channels
    return tl.load(sums, channels < C, 0.0) / voxel_count, tl.load(sums + C, channels < C, 0.0) / voxel_count


@triton.jit
def _load_pivot(x: Pointer, voxel_count: Block, C: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """Return one voxel of each channel. Moments about it keep the variance precise when the mean is large."""
    offsets, mask = _get_tile(voxel_count // 2, voxel_count, C, 1, COLUMNS)
    return tl.load(x + offsets, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["voxel_count"])
def _sums_kernel(
    partial_sums: Pointer,
    x: Pointer,
    grad_output: Pointer,
    negative_slope: tl.float32,
    voxel_count: tl.int32,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum the first two moments of `x`; or, where `x` is the activation, the gradient and its product with `x`."""
    first, second = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    pivot = _load_pivot(x, voxel_count, C, COLUMNS)
    for start in range(tl.program_id(0) * ROWS, voxel_count, tl.num_programs(0) * ROWS):
        offsets, mask = _get_tile(start, voxel_count, C, ROWS, COLUMNS)
        values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        if grad_output is None:
            values = tl.where(mask, values - pivot, 0.0)
            first, second = first + values, second + values * values
        else:
            gradient = tl.load(grad_output + offsets, mask, 0.0).to(tl.float32)
            # The slope cancels in the product of gradient and value.
            first, second = (
                first + tl.where(values > 0, gradient, negative_slope * gradient),
                second + gradient * values,
            )
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    partial_sums += (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * 2 * C + channels
    tl.store(partial_sums, tl.sum(first, 0), channels < C)
    tl.store(partial_sums + C, tl.sum(second, 0), channels < C)


@triton.jit(do_not_specialize=["voxel_count"])
def _normalize_kernel(
    output: Pointer,
    x: Pointer,
    moments: Pointer,
    grad_output: Pointer,
    gradient_sums: Pointer,
    epsilon: tl.float32,
    negative_slope: tl.float32,
    voxel_count: tl.int32,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the activation; or, where `x` is the activation, the gradient with respect to the input."""
    offsets, mask = _get_tile(tl.program_id(0) * ROWS, voxel_count, C, ROWS, COLUMNS)
    mean, mean_square = _load_means(moments, voxel_count, C, COLUMNS)
    scale = tl.rsqrt(tl.maximum(mean_square - mean * mean, 0.0) + epsilon)
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if grad_output is None:
        normalized = (values - _load_pivot(x, voxel_count, C, COLUMNS) - mean) * scale
        result = tl.where(normalized > 0, normalized, negative_slope * normalized)
    else:
        gradient = tl.load(grad_output + offsets, mask, 0.0).to(tl.float32)
        gradient = tl.where(values > 0, gradient, negative_slope * gradient)
        normalized = tl.where(values > 0, values, values * (1 / negative_slope))
        mean_gradient, mean_product = _load_means(gradient_sums, voxel_count, C, COLUMNS)
        result = (gradient - mean_gradient - normalized * mean_product) * scale
    tl.store(output + offsets, result.to(output.dtype.element_ty), mask)


def _launch_norm(
    x: Tensor, grad_output: Tensor | None, moments: Tensor | None, epsilon: float, negative_slope: float
) -> tuple[Tensor, Tensor]:
    x, (batch_size, *shape, channel_count) = x.contiguous(), x.shape
    voxel_count = count_voxels(shape)
    column_count = min(triton.next_power_of_2(int(channel_count)), 64)
    row_count = _TILE_SIZE // column_count
    grid = -(-voxel_count // row_count), -(-channel_count // column_count), batch_size
    constants = {"C": channel_count, "ROWS": row_count, "COLUMNS": column_count, "num_warps": 8}
    part_count = min(grid[0], _MAX_REDUCTION_PROGRAMS)
    partial_sums = x.new_empty(batch_size, part_count, 2, channel_count, dtype=torch.float32)
    arguments = partial_sums, x, grad_output, negative_slope, voxel_count
    launch_kernel(_sums_kernel, (part_count, *grid[1:]), *arguments, **constants)
    sums, output = partial_sums.sum(1), x.new_empty(x.shape)
    tensors = output, x, sums if moments is None else moments, grad_output, sums
    launch_kernel(_normalize_kernel, grid, *tensors, epsilon, negative_slope, voxel_count, **constants)
    return output, sums


@register_op()
def normalize_and_activate(x: Tensor, epsilon: float, negative_slope: float) -> tuple[Tensor, Tensor]:
    """Apply instance normalization and a leaky ReLU. Statistics are accumulated in float32.

    Args:
        x: (B, I, J, K, C).
        epsilon: added to the variance.
        negative_slope: of the leaky ReLU; positive.

    Returns:
        The activation (B, I, J, K, C) in the dtype of `x`, and the moments (B, 2, C) for the backward pass.
    """
    return _launch_norm(x, None, None, epsilon, negative_slope)


@register_op()
def normalize_and_activate_backward(
    grad_output: Tensor, output: Tensor, moments: Tensor, epsilon: float, negative_slope: float
) -> Tensor:
    """Compute the gradient of `normalize_and_activate` from its results, so that its input need not be kept.

    Args:
        grad_output: (B, I, J, K, C).
        output: its first result.
        moments: its second result.
        epsilon: as in the forward pass.
        negative_slope: as in the forward pass.

    Returns:
        The gradient (B, I, J, K, C) with respect to `x`.
    """
    return _launch_norm(output, grad_output.contiguous(), moments, epsilon, negative_slope)[0]


@register_gradient(normalize_and_activate, lambda inputs, output: output)
def _backpropagate(ctx: Any, grad_output: Tensor, grad_moments: None) -> tuple[Tensor, None, None]:
    return normalize_and_activate_backward(grad_output, *ctx.saved_tensors, *ctx.inputs[1:]), None, None
