"""The joint histogram with cubic B-spline Parzen windows, and its gradient."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Blocks, Pointer, clamp_value, get_voxel_block
from transmorph.ops.cuda.launch import (
    count_voxels,
    define_kernel,
    launch_kernel,
    launch_voxelwise,
    register_gradient,
    register_op,
)

MAX_BINS = 64
"""A program holds the whole histogram in registers."""

_CHUNK_SIZE = 64  # Values per matrix product.
_MIN_CHUNKS_PER_PROGRAM = 8
_MAX_PROGRAMS_PER_SAMPLE = 2048


@triton.jit
def _get_bin_coordinate(value: Block, bins: Block) -> Block:
    return clamp_value(value, 0.0, 1.0) * (bins - 3) + 1


@triton.jit
def _evaluate_window(offset: Block) -> Blocks:
    """Return the cubic B-spline and its derivative at an offset in bins."""
    outer, inner = clamp_value(2 - tl.abs(offset), 0.0, 2.0), clamp_value(1 - tl.abs(offset), 0.0, 1.0)
    slope = 0.5 * outer * outer - 2 * inner * inner
    return (outer * outer * outer - 4 * inner * inner * inner) * (1 / 6), tl.where(offset > 0, -slope, slope)


@define_kernel
def _histogram_kernel(
    partial_counts: Pointer,
    fixed: Pointer,
    warped: Pointer,
    weight: Pointer,
    bins: tl.int32,
    value_count: tl.int32,
    PADDED_BINS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Accumulate outer products of window weights: unlike atomic additions, they do not contend for frequent bins."""
    batch, part, part_count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    bin_index = tl.arange(0, PADDED_BINS)
    counts = tl.zeros([PADDED_BINS, PADDED_BINS], tl.float32)
    for start in range(part * CHUNK_SIZE, value_count, part_count * CHUNK_SIZE):
        index = start + tl.arange(0, CHUNK_SIZE)
        source, mask = batch * value_count + index, index < value_count
        w = tl.load(weight + source, mask, 0.0)
        row = _get_bin_coordinate(tl.load(fixed + source, mask, 0.0), bins)
        column = _get_bin_coordinate(tl.load(warped + source, mask, 0.0), bins)
        rows = _evaluate_window(row[None, :] - bin_index[:, None])[0] * w[None, :]
        columns = _evaluate_window(column[:, None] - bin_index[None, :])[0]
        counts += tl.dot(rows, columns, input_precision="ieee")
    target = ((batch * part_count + part) * bins + bin_index[:, None]) * bins + bin_index[None, :]
    tl.store(partial_counts + target, counts, (bin_index[:, None] < bins) & (bin_index[None, :] < bins))


@define_kernel
def _histogram_gradient_kernel(
    gradient: Pointer,
    grad_counts: Pointer,
    fixed: Pointer,
    warped: Pointer,
    weight: Pointer,
    bins: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    batch, index, mask = get_voxel_block(ni * nj * nk, BLOCK_SIZE)
    source = batch * ni * nj * nk + index
    value = tl.load(warped + source, mask, 0.0)
    row, column = _get_bin_coordinate(tl.load(fixed + source, mask, 0.0), bins), _get_bin_coordinate(value, bins)
    first_row = tl.minimum(tl.maximum(row.to(tl.int32), 1), bins - 3) - 1
    first_column = tl.minimum(tl.maximum(column.to(tl.int32), 1), bins - 3) - 1
    grad_counts += batch * bins * bins + (first_row * bins + first_column)
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    for p in tl.static_range(4):
        row_weight = _evaluate_window(row - (first_row + p))[0]
        for q in tl.static_range(4):
            total += row_weight * _evaluate_window(column - (first_column + q))[1] * tl.load(grad_counts + p * bins + q)
    total *= tl.load(weight + source, mask, 0.0) * (bins - 3)
    tl.store(gradient + source, tl.where((value < 0) | (value > 1), 0.0, total), mask)


@register_op()
def compute_joint_histogram(fixed: Tensor, warped: Tensor, weight: Tensor, bins: int) -> Tensor:
    """Count pairs of values, each spread over four bins. The order of summation is fixed.

    Args:
        fixed: (B, N), float32, clipped to [0, 1].
        warped: (B, N), likewise.
        weight: (B, N).
        bins: per axis, from 4 to `MAX_BINS`.

    Returns:
        The weighted counts (B, bins, bins).
    """
    batch_size, value_count = warped.shape[0], count_voxels((1, 1, warped.shape[1]))
    part_count = min(value_count // (_CHUNK_SIZE * _MIN_CHUNKS_PER_PROGRAM) + 1, _MAX_PROGRAMS_PER_SAMPLE)
    partial_counts = warped.new_empty(batch_size, part_count, bins, bins)
    inputs = fixed.contiguous(), warped.contiguous(), weight.contiguous(), bins, value_count
    constants = {"PADDED_BINS": 32 if bins <= 32 else MAX_BINS, "CHUNK_SIZE": _CHUNK_SIZE}
    launch_kernel(_histogram_kernel, (batch_size, part_count), partial_counts, *inputs, **constants)
    return partial_counts.sum(1)


@register_op()
def compute_histogram_gradient(fixed: Tensor, warped: Tensor, weight: Tensor, grad_output: Tensor) -> Tensor:
    """Compute the gradient of `compute_joint_histogram` with respect to `warped`.

    Args:
        fixed: (B, N), float32.
        warped: (B, N).
        weight: (B, N).
        grad_output: (B, bins, bins).

    Returns:
        The gradient (B, N).
    """
    batch_size, value_count = warped.shape
    gradient = warped.new_empty(warped.shape)
    inputs = (
        grad_output.contiguous(),
        fixed.contiguous(),
        warped.contiguous(),
        weight.contiguous(),
        grad_output.shape[1],
    )
    launch_voxelwise(_histogram_gradient_kernel, batch_size, (1, 1, value_count), gradient, *inputs)
    return gradient


@register_gradient(compute_joint_histogram, lambda inputs, output: inputs[:3])
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    fixed, warped, weight = ctx.saved_tensors
    grad_fixed = compute_histogram_gradient(warped, fixed, weight, grad_output.mT) if ctx.needs_input_grad[0] else None
    grad_warped = compute_histogram_gradient(fixed, warped, weight, grad_output) if ctx.needs_input_grad[1] else None
    return grad_fixed, grad_warped, None, None
