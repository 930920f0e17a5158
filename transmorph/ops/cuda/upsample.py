"""Linear upsampling by 2 fused with the concatenation of a skip connection, on channels-last activations."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Blocks, Pointer, clamp_index, is_in_range, unravel_index
from transmorph.ops.cuda.launch import count_voxels, launch_kernel, make_contiguous, register_gradient, register_op

_TILE_SIZE = 2048  # Elements per program.
_SIZES = ["mi", "mj", "mk", "ni", "nj", "nk"]


@triton.jit
def _get_source(position: Block, size: Block, IS_FAR: tl.constexpr) -> Block:
    """Return the nearer or the farther of the two coarse indices that a fine index interpolates."""
    return clamp_index((position >> 1) + IS_FAR * (2 * (position & 1) - 1), size)


@triton.jit(do_not_specialize=_SIZES)
def _upsample_kernel(
    output: Pointer,
    coarse: Pointer,
    skip: Pointer,
    mi: tl.int32,
    mj: tl.int32,
    mk: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    COARSE_C: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, rows = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_row, fine_rows = (rows < ni * nj * nk)[:, None], (batch * ni * nj * nk + rows)[:, None]
    i, j, k = unravel_index(rows, nj, nk)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    if skip is not None:
        is_skip = has_row & (channels >= COARSE_C) & (channels < C)
        total = tl.load(skip + fine_rows * (C - COARSE_C) + (channels - COARSE_C), is_skip, 0.0).to(tl.float32)
    coarse += batch * mi * mj * mk * COARSE_C
    for corner in tl.static_range(8):
        source = _get_source(i, mi, corner & 1) * mj + _get_source(j, mj, corner >> 1 & 1)
        source = (source * mk + _get_source(k, mk, corner >> 2)).to(tl.int64)
        values = tl.load(coarse + source[:, None] * COARSE_C + channels, has_row & (channels < COARSE_C), 0.0)
        weight = (0.25 if corner & 1 else 0.75) * (0.25 if corner & 2 else 0.75) * (0.25 if corner & 4 else 0.75)
        total += weight * values.to(tl.float32)
    tl.store(output + fine_rows * C + channels, total.to(output.dtype.element_ty), has_row & (channels < C))


@triton.jit
def _get_target(position: Block, tap: Block, coarse_size: Block, fine_size: Block) -> Blocks:
    """Return the fine index for a `tap` from 0 to 3, and the weight in it of the coarse index `position`."""
    target = 2 * position - 1 + tap
    weight = tl.where(
        (target == 0) | (target == 2 * coarse_size - 1), 1.0, tl.where((tap == 0) | (tap == 3), 0.25, 0.75)
    )
    return target, tl.where(is_in_range(target, fine_size), weight, 0.0)


@triton.jit(do_not_specialize=_SIZES)
def _upsample_backward_kernel(
    grad_coarse: Pointer,
    grad_output: Pointer,
    mi: tl.int32,
    mj: tl.int32,
    mk: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    COARSE_C: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, rows = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < mi * mj * mk)[:, None] & (channels < COARSE_C)
    i, j, k = unravel_index(rows, mj, mk)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_output += batch * ni * nj * nk * C
    for taps in range(16):
        target_i, weight_i = _get_target(i, taps // 4, mi, ni)
        target_j, weight_j = _get_target(j, taps % 4, mj, nj)
        for tap in tl.static_range(4):
            target_k, weight_k = _get_target(k, tap, mk, nk)
            target = ((target_i * nj + target_j) * nk + target_k).to(tl.int64)[:, None]
            weight = (weight_i * weight_j * weight_k)[:, None]
            total += weight * tl.load(grad_output + target * C + channels, mask & (weight > 0), 0.0).to(tl.float32)
    offsets = (batch * mi * mj * mk + rows)[:, None] * COARSE_C + channels
    tl.store(grad_coarse + offsets, total.to(grad_coarse.dtype.element_ty), mask)


def _get_tiling(output: Tensor) -> tuple[tuple[int, ...], dict[str, int]]:
    batch_size, *shape, channel_count = output.shape
    column_count = min(triton.next_power_of_2(int(channel_count)), 64)
    row_count = _TILE_SIZE // column_count
    grid = -(-count_voxels(shape) // row_count), -(-channel_count // column_count), batch_size
    return grid, {"ROWS": row_count, "COLUMNS": column_count}


@register_op()
def upsample_and_concatenate(coarse: Tensor, skip: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Upsample linearly by 2 as `interpolate(align_corners=False)` does, crop, and append the channels of `skip`.

    Args:
        coarse: (B, *ceil(shape / 2), C), of any floating-point dtype.
        skip: (B, *shape, D), or None.
        shape: (I, J, K).
        dtype: of the result.

    Returns:
        (B, I, J, K, C + D).
    """
    batch_size, *coarse_shape, coarse_channels = coarse.shape
    channel_count = coarse_channels + (0 if skip is None else skip.shape[4])
    output = coarse.new_empty(batch_size, *shape, channel_count, dtype=dtype)
    grid, tile = _get_tiling(output)
    arguments = output, coarse.contiguous(), make_contiguous(skip), *coarse_shape, *shape
    launch_kernel(_upsample_kernel, grid, *arguments, COARSE_C=coarse_channels, C=channel_count, **tile)
    return output


@register_op()
def upsample_backward(grad_output: Tensor, coarse_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Compute the gradient of `upsample_and_concatenate` with respect to `coarse`.

    Args:
        grad_output: (B, I, J, K, C + D).
        coarse_shape: (B, *ceil((I, J, K) / 2), C).
        dtype: of the result.

    Returns:
        The gradient, of shape `coarse_shape`.
    """
    *shape, channel_count = grad_output.shape[1:]
    gradient = grad_output.new_empty(coarse_shape, dtype=dtype)
    grid, tile = _get_tiling(gradient)
    arguments = gradient, grad_output.contiguous(), *coarse_shape[1:4], *shape
    launch_kernel(_upsample_backward_kernel, grid, *arguments, COARSE_C=coarse_shape[4], C=channel_count, **tile)
    return gradient


@register_gradient(upsample_and_concatenate, lambda inputs, output: ())
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (coarse_shape, coarse_dtype), skip = ctx.inputs[:2]
    # A copy, because a view would keep all of `grad_output` alive until the backward pass reaches the encoder.
    grad_skip = skip and grad_output[..., coarse_shape[4] :].to(skip[1], copy=True)
    return upsample_backward(grad_output, coarse_shape, coarse_dtype), grad_skip, None, None
