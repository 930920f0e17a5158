"""Symmetric filters along one axis. Only the zero-padded filter is differentiable."""

import math
from typing import Any

import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Pointer, get_voxel_block, unravel_index
from transmorph.ops.cuda.launch import define_kernel, launch_voxelwise, register_gradient, register_op


@define_kernel
def _filter_kernel(
    output: Pointer,
    volume: Pointer,
    taps: Pointer,
    radius: tl.int32,
    outer_size: tl.int32,
    size: tl.int32,
    stride: tl.int32,
    REPLICATE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count = outer_size * size * stride
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    # Masked lanes repeat the last voxel, so that the loads in the loop need no mask of their own.
    index = tl.minimum(index, voxel_count - 1)
    before = unravel_index(index, size, stride)[1]
    after = size - 1 - before
    volume += image * voxel_count
    total = tl.load(taps) * tl.load(volume + index)
    for offset in range(1, radius + 1):
        if REPLICATE:
            pair = tl.load(volume + (index - tl.minimum(before, offset) * stride))
            pair += tl.load(volume + (index + tl.minimum(after, offset) * stride))
        else:
            pair = tl.load(volume + (index - offset * stride), before >= offset, 0.0)
            pair += tl.load(volume + (index + offset * stride), after >= offset, 0.0)
        total += tl.load(taps + offset) * pair
    tl.store(output + image * voxel_count + index, total, mask)


@register_op()
def filter_axis(volume: Tensor, taps: Tensor, axis: int, replicate: bool) -> Tensor:
    """Convolve one spatial axis with a symmetric filter.

    Args:
        volume: (B, C, I, J, K), float32.
        taps: (radius + 1,), from the center outwards.
        axis: 0, 1 or 2.
        replicate: whether the border is replicated; otherwise it is padded with zeros.

    Returns:
        The filtered volume (B, C, I, J, K).
    """
    batch_size, channel_count, *shape = volume.shape
    output = volume.new_empty(volume.shape)
    folded_shape = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    arguments = output, volume.contiguous(), taps, taps.shape[0] - 1
    launch_voxelwise(_filter_kernel, batch_size * channel_count, folded_shape, *arguments, REPLICATE=replicate)
    return output


@register_gradient(filter_axis, lambda inputs, output: inputs[1:2])
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    axis, replicate = ctx.inputs[2:]
    if replicate:
        raise NotImplementedError("filter_axis has no gradient with replicate=True.")
    # With zero padding a symmetric filter is self-adjoint.
    return filter_axis(grad_output, ctx.saved_tensors[0], axis, False), None, None, None
