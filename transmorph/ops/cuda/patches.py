"""The squared differences between perpendicular neighbors, from which MIND-SSC descriptors are computed."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Pointer, clamp_index, get_voxel_block, unravel_index
from transmorph.ops.cuda.launch import define_kernel, launch_voxelwise, register_gradient, register_op


@triton.jit
def _get_neighbor_offset(position: Block, size: Block, stride: Block, distance: Block) -> Block:
    return (clamp_index(position + distance, size) - position) * stride


@define_kernel
def _neighbor_differences_kernel(
    squares: Pointer,
    volume: Pointer,
    grad_volume: Pointer,
    pair_count: tl.int32,
    dilation: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write `squares`; or, given `grad_volume`, read it as their gradient and accumulate that of `volume`."""
    voxel_count, sizes, strides = ni * nj * nk, (ni, nj, nk), (nj * nk, nk, 1)
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    positions = unravel_index(index, nj, nk)
    start = image * voxel_count + index
    squares += image * pair_count * voxel_count
    for a in tl.static_range(2):
        for b in tl.static_range(a + 1, 3):
            if (sizes[a] > 1) & (sizes[b] > 1):
                for sides in range(4):
                    first = start + _get_neighbor_offset(
                        positions[a], sizes[a], strides[a], (sides // 2 * 2 - 1) * dilation
                    )
                    second = start + _get_neighbor_offset(
                        positions[b], sizes[b], strides[b], (sides % 2 * 2 - 1) * dilation
                    )
                    difference = tl.load(volume + first, mask, 0.0) - tl.load(volume + second, mask, 0.0)
                    if grad_volume is None:
                        tl.store(squares + index, difference * difference, mask)
                    else:
                        gradient = 2 * difference * tl.load(squares + index, mask, 0.0)
                        tl.atomic_add(grad_volume + first, gradient, mask, sem="relaxed")
                        tl.atomic_add(grad_volume + second, -gradient, mask, sem="relaxed")
                    squares += voxel_count


@register_op()
def compute_neighbor_differences(volume: Tensor, dilation: int) -> Tensor:
    """Square the difference between each two perpendicular neighbors of a voxel. The border is replicated.

    Args:
        volume: (B, C, I, J, K), float32.
        dilation: the distance to the neighbors, in voxels.

    Returns:
        The squares (B C, P, I, J, K), where P is 12 in 3-D and 4 in 2-D.
    """
    batch_size, channel_count, *shape = volume.shape
    pair_count = 4 * math.comb(sum(1 for size in shape if size > 1), 2)
    squares = volume.new_empty(batch_size * channel_count, pair_count, *shape)
    arguments = squares, volume.contiguous(), None, pair_count, dilation
    launch_voxelwise(_neighbor_differences_kernel, squares.shape[0], shape, *arguments)
    return squares


@register_op()
def compute_neighbor_differences_backward(grad_output: Tensor, volume: Tensor, dilation: int) -> Tensor:
    """Compute the gradient of `compute_neighbor_differences`.

    Args:
        grad_output: (B C, P, I, J, K).
        volume: (B, C, I, J, K), float32.
        dilation: the distance to the neighbors, in voxels.

    Returns:
        The gradient (B, C, I, J, K) with respect to `volume`.
    """
    image_count, pair_count, *shape = grad_output.shape
    grad_volume = volume.new_zeros(volume.shape)
    arguments = grad_output.contiguous(), volume.contiguous(), grad_volume, pair_count, dilation
    launch_voxelwise(_neighbor_differences_kernel, image_count, shape, *arguments)
    return grad_volume


@register_gradient(compute_neighbor_differences, lambda inputs, output: inputs[:1])
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
    return compute_neighbor_differences_backward(grad_output, ctx.saved_tensors[0], ctx.inputs[1]), None
