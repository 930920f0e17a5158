"""The pyramid network's cost volume: the local correlation of two feature maps, to first order in their offset."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import (
    Block,
    Pointer,
    get_neighbor_strides,
    get_voxel_block,
    store_vector,
    unravel_index,
)
from transmorph.ops.cuda.launch import define_kernel, launch_voxelwise, register_gradient, register_op


@triton.jit
def _is_interior(position: Block, size: Block) -> Block:
    margin = tl.minimum(size - 1, 1)
    return (position >= margin) & (position < size - margin)


@triton.jit
def _load_difference(fixed: Pointer, moving: Pointer, index: Block, mask: Block) -> Block:
    return tl.load(fixed + index, mask, 0.0) - tl.load(moving + index, mask, 0.0)


@triton.jit
def _load_derivative(fixed: Pointer, moving: Pointer, index: Block, mask: Block, stride: Block) -> Block:
    """Return the central difference of the mean of the two feature maps."""
    after = tl.load(fixed + (index + stride), mask, 0.0) + tl.load(moving + (index + stride), mask, 0.0)
    return 0.25 * (
        after - (tl.load(fixed + (index - stride), mask, 0.0) + tl.load(moving + (index - stride), mask, 0.0))
    )


@define_kernel
def _matching_kernel(
    maps: Pointer,
    fixed: Pointer,
    moving: Pointer,
    channel_count: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count, strides = ni * nj * nk, get_neighbor_strides(ni, nj, nk)
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    i, j, k = unravel_index(index, nj, nk)
    is_interior = _is_interior(i, ni) & _is_interior(j, nj) & _is_interior(k, nk)
    zero = tl.zeros([BLOCK_SIZE], tl.float32)
    x, y, z, gradient_norm, residual = zero, zero, zero, zero, zero
    for channel in range(channel_count):
        offset = (batch * channel_count + channel) * voxel_count
        difference = _load_difference(fixed + offset, moving + offset, index, is_interior)
        gx = _load_derivative(fixed + offset, moving + offset, index, is_interior, strides[0])
        gy = _load_derivative(fixed + offset, moving + offset, index, is_interior, strides[1])
        gz = _load_derivative(fixed + offset, moving + offset, index, is_interior, strides[2])
        x, y, z = x + difference * gx, y + difference * gy, z + difference * gz
        gradient_norm += gx * gx + gy * gy + gz * gz
        residual += difference * difference
    store_vector(maps + batch * 5 * voxel_count + index, (x, y, z), voxel_count, mask)
    tl.store(maps + (batch * 5 + 3) * voxel_count + index, gradient_norm, mask)
    tl.store(maps + (batch * 5 + 4) * voxel_count + index, residual, mask)


@define_kernel
def _matching_backward_kernel(
    grad_fixed: Pointer,
    grad_moving: Pointer,
    grad_maps: Pointer,
    fixed: Pointer,
    moving: Pointer,
    channel_count: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count, sizes, strides = ni * nj * nk, (ni, nj, nk), get_neighbor_strides(ni, nj, nk)
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    positions, first_map = unravel_index(index, nj, nk), image // channel_count * 5
    interior = _is_interior(positions[0], ni), _is_interior(positions[1], nj), _is_interior(positions[2], nk)
    is_interior = interior[0] & interior[1] & interior[2]
    fixed += image * voxel_count
    moving += image * voxel_count
    grad_norm = grad_maps + (first_map + 3) * voxel_count
    grad_residual = tl.load(grad_maps + (first_map + 4) * voxel_count + index, is_interior, 0.0)
    # The gradients with respect to fixed - moving and to fixed + moving.
    grad_difference = 2 * grad_residual * _load_difference(fixed, moving, index, is_interior)
    grad_sum = tl.zeros([BLOCK_SIZE], tl.float32)
    for axis in tl.static_range(3):
        grad_product = grad_maps + (first_map + axis) * voxel_count
        derivative = _load_derivative(fixed, moving, index, is_interior, strides[axis])
        grad_difference += tl.load(grad_product + index, is_interior, 0.0) * derivative
        for side in tl.static_range(-1, 2, 2):
            neighbor = index + side * strides[axis]
            is_valid = mask & interior[(axis + 1) % 3] & interior[(axis + 2) % 3]
            is_valid &= _is_interior(positions[axis] + side, sizes[axis])
            product = tl.load(grad_product + neighbor, is_valid, 0.0) * _load_difference(
                fixed, moving, neighbor, is_valid
            )
            derivative = _load_derivative(fixed, moving, neighbor, is_valid, strides[axis])
            grad_sum -= side * (0.25 * product + 0.5 * tl.load(grad_norm + neighbor, is_valid, 0.0) * derivative)
    tl.store(grad_fixed + image * voxel_count + index, grad_sum + grad_difference, mask)
    tl.store(grad_moving + image * voxel_count + index, grad_sum - grad_difference, mask)


@register_op()
def compute_matching_maps(fixed: Tensor, moving: Tensor) -> Tensor:
    """Compute the maps that `transmorph.ops.matching.compute_matching_maps` defines.

    Args:
        fixed: features (B, C, I, J, K), float32.
        moving: features of the same shape.

    Returns:
        The maps (B, 5, I, J, K).
    """
    batch_size, channel_count, *shape = fixed.shape
    maps = fixed.new_empty(batch_size, 5, *shape)
    launch_voxelwise(_matching_kernel, batch_size, shape, maps, fixed.contiguous(), moving.contiguous(), channel_count)
    return maps


@register_op()
def compute_matching_maps_backward(grad_output: Tensor, fixed: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the gradients of `compute_matching_maps`.

    Args:
        grad_output: (B, 5, I, J, K).
        fixed: features (B, C, I, J, K), float32.
        moving: features of the same shape.

    Returns:
        The gradients (B, C, I, J, K) with respect to `fixed` and to `moving`.
    """
    batch_size, channel_count, *shape = fixed.shape
    gradients = fixed.new_empty(fixed.shape), fixed.new_empty(fixed.shape)
    inputs = grad_output.contiguous(), fixed.contiguous(), moving.contiguous(), channel_count
    launch_voxelwise(_matching_backward_kernel, batch_size * channel_count, shape, *gradients, *inputs)
    return gradients


@register_gradient(compute_matching_maps, lambda inputs, output: inputs)
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    return compute_matching_maps_backward(grad_output, *ctx.saved_tensors)
