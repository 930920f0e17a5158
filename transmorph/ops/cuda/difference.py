"""The weighted sum of squared differences."""

from typing import Any

import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Pointer, get_voxel_block
from transmorph.ops.cuda.launch import (
    count_blocks,
    define_kernel,
    get_batch_stride,
    launch_voxelwise,
    register_gradient,
    register_op,
)


@define_kernel
def _difference_kernel(
    block_sums: Pointer,
    residuals: Pointer,
    fixed: Pointer,
    warped: Pointer,
    weight: Pointer,
    fixed_stride: tl.int64,
    weight_stride: tl.int64,
    channel_count: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count = ni * nj * nk
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    fixed += image // channel_count * fixed_stride + image % channel_count * voxel_count
    difference = tl.load(warped + image * voxel_count + index, mask, 0.0) - tl.load(fixed + index, mask, 0.0)
    residual = difference * tl.load(weight + image // channel_count * weight_stride + index, mask, 0.0)
    tl.store(residuals + image * voxel_count + index, residual, mask)
    tl.store(block_sums + tl.program_id(0), tl.sum(residual * difference))


@register_op()
def compute_squared_difference(fixed: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Sum weight * (warped - fixed)² over space. It is differentiable with respect to `warped` only.

    Args:
        fixed: (B or 1, C, I, J, K), float32.
        warped: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K).

    Returns:
        The sums (B, C), and weight * (warped - fixed), which is half of their gradient with respect to `warped`.
    """
    batch_size, channel_count, *shape = warped.shape
    fixed, warped, weight = fixed.contiguous(), warped.contiguous(), weight.contiguous()
    block_sums = warped.new_empty(batch_size, channel_count, count_blocks(shape))
    residuals = warped.new_empty(warped.shape)
    inputs = fixed, warped, weight, get_batch_stride(fixed), get_batch_stride(weight), channel_count
    launch_voxelwise(_difference_kernel, batch_size * channel_count, shape, block_sums, residuals, *inputs)
    return block_sums.sum(2), residuals


def compute_difference_gradient(residuals: Tensor, grad_output: Tensor) -> Tensor:
    """Compute the gradient of `compute_squared_difference` with respect to `warped`.

    Args:
        residuals: its second result.
        grad_output: (B, C), the gradient with respect to its first result.

    Returns:
        The gradient (B, C, I, J, K).
    """
    return residuals * (2 * grad_output[..., None, None, None])


@register_gradient(compute_squared_difference, lambda inputs, output: output[1:])
def _backpropagate(ctx: Any, grad_output: Tensor, grad_residuals: None) -> tuple[Tensor | None, ...]:
    return None, compute_difference_gradient(ctx.saved_tensors[0], grad_output), None
