"""The discrete search: the cost volume and its semi-global aggregation. Programs are vectorized over the labels."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Pointer, get_voxel_block, unravel_index
from transmorph.ops.cuda.launch import count_voxels, define_kernel, launch_kernel, launch_voxelwise, register_op

_PATH_BLOCK_SIZE = 1024  # Labels per program and iteration.


@define_kernel
def _block_costs_kernel(
    costs: Pointer,
    fixed: Pointer,
    moving: Pointer,
    feature_count: tl.int32,
    bi: tl.int32,
    bj: tl.int32,
    bk: tl.int32,
    li: tl.int32,
    lj: tl.int32,
    lk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`bi`, `bj` and `bk` count the blocks, and `li`, `lj` and `lk` the labels."""
    block, labels, mask = get_voxel_block(li * lj * lk, BLOCK_SIZE)
    i, j, k = unravel_index(block.to(tl.int32), bj, bk)
    shift_i, shift_j, shift_k = unravel_index(labels, lj, lk)
    mi, mj, mk = 2 * bi + li - 1, 2 * bj + lj - 1, 2 * bk + lk - 1
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    for corner in range(8):
        x, y, z = 2 * i + corner // 4, 2 * j + corner // 2 % 2, 2 * k + corner % 2
        fixed_voxel = fixed + (x * 2 * bj + y) * 2 * bk + z
        moving_voxels = moving + ((x + shift_i) * mj + y + shift_j) * mk + z + shift_k
        distance = tl.full([BLOCK_SIZE], -1.0, tl.float32)
        for _ in range(feature_count):
            difference = tl.load(moving_voxels, mask, 0.0) - tl.load(fixed_voxel)
            distance += difference * difference
            fixed_voxel += 8 * bi * bj * bk
            moving_voxels += mi * mj * mk
        total += distance * tl.load(moving_voxels, mask, 0.0) * tl.load(fixed_voxel)
    tl.store(costs + block * li * lj * lk + labels, total, mask)


@triton.jit
def _propagate_minimum(
    target: Pointer,
    source: Pointer,
    label_count: Block,
    size: Block,
    stride: Block,
    penalty: Block,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Apply the L1 distance transform along the label axis of `size` and `stride`."""
    tl.debug_barrier()  # Other threads of this program wrote `source`.
    for start in range(0, label_count, BLOCK_SIZE):
        labels = start + tl.arange(0, BLOCK_SIZE)
        position, minimum = labels // stride % size, tl.full([BLOCK_SIZE], float("inf"), tl.float32)
        for other in range(size):
            value = tl.load(source + labels + (other - position) * stride, labels < label_count, 0.0)
            minimum = tl.minimum(minimum, value + penalty * tl.abs(other - position))
        tl.store(target + labels, minimum, labels < label_count)


@define_kernel
def _path_costs_kernel(
    total: Pointer,
    costs: Pointer,
    scratch: Pointer,
    penalty: tl.float32,
    decay: tl.float32,
    length: tl.int32,
    node_stride: tl.int32,
    li: tl.int32,
    lj: tl.int32,
    lk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program scans one line of `length` nodes in both directions, with two rows of `scratch` for its message."""
    line, label_count = tl.program_id(0).to(tl.int64), li * lj * lk
    first_node = line // node_stride * length * node_stride + line % node_stride
    message = scratch + 2 * line * label_count
    pending = message + label_count
    previous_minimum = tl.zeros([1], tl.float32)
    for step in range(2 * length):
        offset = (first_node + tl.minimum(step, 2 * length - 1 - step) * node_stride) * label_count
        minimum = tl.full([BLOCK_SIZE], float("inf"), tl.float32)
        tl.debug_barrier()
        for start in range(0, label_count, BLOCK_SIZE):
            labels = start + tl.arange(0, BLOCK_SIZE)
            mask = labels < label_count
            incoming = tl.where(step % length == 0, 0.0, tl.load(message + labels, mask, 0.0) - previous_minimum)
            tl.store(total + offset + labels, tl.load(total + offset + labels, mask, 0.0) + incoming, mask)
            outgoing = decay * incoming + tl.load(costs + offset + labels, mask, float("inf"))
            tl.store(pending + labels, outgoing, mask)
            minimum = tl.minimum(minimum, tl.where(mask, outgoing, float("inf")))
        previous_minimum = tl.min(minimum, 0, keep_dims=True)  # The distance transform preserves it.
        _propagate_minimum(message, pending, label_count, li, lj * lk, penalty, BLOCK_SIZE)
        _propagate_minimum(pending, message, label_count, lj, lk, penalty, BLOCK_SIZE)
        _propagate_minimum(message, pending, label_count, lk, 1, penalty, BLOCK_SIZE)


@register_op()
def compute_block_costs(fixed: Tensor, moving: Tensor, label_shape: Sequence[int]) -> Tensor:
    """Sum the matching costs of each block of 2 x 2 x 2 voxels.

    Args:
        fixed: (C + 1, 2 I, 2 J, 2 K), the features and then the weight.
        moving: the same, but `label_shape` - 1 voxels longer along each axis.
        label_shape: the number of displacements along each axis.

    Returns:
        (I, J, K, labels).
    """
    count_voxels(moving.shape[1:])
    block_shape = [length // 2 for length in fixed.shape[1:]]
    costs = fixed.new_empty(*block_shape, math.prod(label_shape))
    arguments = costs, fixed.contiguous(), moving.contiguous(), len(fixed) - 1, *block_shape
    launch_voxelwise(_block_costs_kernel, math.prod(block_shape), label_shape, *arguments)
    return costs


@register_op("total")
def add_path_costs(total: Tensor, costs: Tensor, axis: int, penalty: float, decay: float) -> None:
    """Add the messages of `ops.search.aggregate_path_costs`.

    Args:
        total: (I, J, K, *label shape), contiguous; the messages are added to it.
        costs: of the same shape.
        axis: the axis of the paths, from 0 to 2.
        penalty: the cost per unit of L1 distance between the labels of adjacent nodes.
        decay: the factor on a path's cost at each node.
    """
    length, label_shape = costs.shape[axis], costs.shape[3:]
    line_count = math.prod(costs.shape[:3]) // length
    scratch = torch.empty(line_count, 2, count_voxels(label_shape), device=costs.device, dtype=costs.dtype)
    arguments = total, costs.contiguous(), scratch, penalty, decay, length, math.prod(costs.shape[axis + 1 : 3])
    launch_kernel(
        _path_costs_kernel, (line_count,), *arguments, *label_shape, BLOCK_SIZE=_PATH_BLOCK_SIZE, num_warps=16
    )
