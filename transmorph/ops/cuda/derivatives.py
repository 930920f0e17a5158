"""Kernels on spatial derivatives: central differences, one-sided at the border, and zero along an axis of size 1."""

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Blocks, Pointer, get_voxel_block, store_vector, unravel_index
from transmorph.ops.cuda.launch import define_kernel, launch_voxelwise, register_op


@triton.jit
def _differentiate(image: Pointer, index: Block, mask: Block, position: Block, size: Block, stride: Block) -> Block:
    before, after = tl.minimum(position, 1), tl.minimum(size - 1 - position, 1)
    difference = tl.load(image + (index + after * stride), mask, 0.0)
    difference -= tl.load(image + (index - before * stride), mask, 0.0)
    return tl.where(before + after == 2, 0.5 * difference, difference)


@triton.jit
def _load_gradient(image: Pointer, index: Block, mask: Block, ni: Block, nj: Block, nk: Block) -> Blocks:
    i, j, k = unravel_index(index, nj, nk)
    return (
        _differentiate(image, index, mask, i, ni, nj * nk),
        _differentiate(image, index, mask, j, nj, nk),
        _differentiate(image, index, mask, k, nk, 1),
    )


@define_kernel
def _spatial_gradient_kernel(
    output: Pointer, volume: Pointer, ni: tl.int32, nj: tl.int32, nk: tl.int32, BLOCK_SIZE: tl.constexpr
) -> None:
    voxel_count = ni * nj * nk
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    gradient = _load_gradient(volume + image * voxel_count, index, mask, ni, nj, nk)
    store_vector(output + image * 3 * voxel_count + index, gradient, voxel_count, mask)


@define_kernel
def _displacement_gradient_kernel(
    output: Pointer,
    grad_warped: Pointer,
    warped: Pointer,
    channel_count: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count = ni * nj * nk
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    zero = tl.zeros([BLOCK_SIZE], tl.float32)
    x, y, z = zero, zero, zero
    for channel in range(channel_count):
        offset = (batch * channel_count + channel) * voxel_count
        factor = tl.load(grad_warped + offset + index, mask, 0.0)
        gradient = _load_gradient(warped + offset, index, mask, ni, nj, nk)
        x, y, z = x + factor * gradient[0], y + factor * gradient[1], z + factor * gradient[2]
    store_vector(output + batch * 3 * voxel_count + index, (x, y, z), voxel_count, mask)


@define_kernel
def _determinant_kernel(
    output: Pointer, displacement: Pointer, ni: tl.int32, nj: tl.int32, nk: tl.int32, BLOCK_SIZE: tl.constexpr
) -> None:
    voxel_count = ni * nj * nk
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    a, b, c = _load_gradient(displacement + batch * 3 * voxel_count, index, mask, ni, nj, nk)
    d, e, f = _load_gradient(displacement + (batch * 3 + 1) * voxel_count, index, mask, ni, nj, nk)
    g, h, i = _load_gradient(displacement + (batch * 3 + 2) * voxel_count, index, mask, ni, nj, nk)
    a, e, i = a + 1, e + 1, i + 1
    determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    tl.store(output + batch * voxel_count + index, determinant, mask)


@register_op()
def compute_spatial_gradient(volume: Tensor) -> Tensor:
    """Differentiate along each spatial axis.

    Args:
        volume: (B, C, I, J, K), float32.

    Returns:
        The derivatives (B, C, 3, I, J, K), per voxel.
    """
    batch_size, channel_count, *shape = volume.shape
    output = volume.new_empty(batch_size, channel_count, 3, *shape)
    launch_voxelwise(_spatial_gradient_kernel, batch_size * channel_count, shape, output, volume.contiguous())
    return output


@register_op()
def compute_displacement_gradient(grad_warped: Tensor, warped: Tensor) -> Tensor:
    """Sum over channels `grad_warped` times the spatial gradient of `warped`.

    Args:
        grad_warped: a loss's gradient with respect to `warped`, or a tensor that broadcasts to its shape.
        warped: (B, C, I, J, K), float32.

    Returns:
        The loss's gradient (B, 3, I, J, K) with respect to a small displacement in voxels.
    """
    batch_size, channel_count, *shape = warped.shape
    output, inputs = (
        warped.new_empty(batch_size, 3, *shape),
        (grad_warped.expand_as(warped).contiguous(), warped.contiguous()),
    )
    launch_voxelwise(_displacement_gradient_kernel, batch_size, shape, output, *inputs, channel_count)
    return output


@register_op()
def compute_jacobian_determinant(displacement: Tensor) -> Tensor:
    """Compute det(I + grad u).

    Args:
        displacement: u (B, 3, I, J, K), float32, in its own voxels.

    Returns:
        The determinant (B, 1, I, J, K).
    """
    batch_size, _, *shape = displacement.shape
    output = displacement.new_empty(batch_size, 1, *shape)
    launch_voxelwise(_determinant_kernel, batch_size, shape, output, displacement.contiguous())
    return output
