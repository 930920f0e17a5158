"""The per-label sums of a soft Dice loss, without a one-hot encoding."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import (
    Block,
    Blocks,
    Pointer,
    get_corner,
    get_neighbor_strides,
    get_voxel_block,
    load_vector,
    locate_cell,
    store_vector,
    unravel_index,
)
from transmorph.ops.cuda.launch import define_kernel, launch_voxelwise, register_gradient, register_op


@triton.jit
def _locate_displaced_cell(displacement: Pointer, index: Block, mask: Block, ni: Block, nj: Block, nk: Block) -> Blocks:
    """Return the flat index of each cell's first corner, the fractions, and which coordinates are not clamped."""
    i, j, k = unravel_index(index, nj, nk)
    u = load_vector(displacement + index, ni * nj * nk, mask)
    x, y, z = i + u[0], j + u[1], k + u[2]
    cell, fractions = locate_cell(x, y, z, ni, nj, nk)
    is_free = (x >= 0) & (x < ni - 1), (y >= 0) & (y < nj - 1), (z >= 0) & (z < nk - 1)
    return cell, fractions, is_free


@define_kernel
def _overlap_kernel(
    sums: Pointer,
    labels: Pointer,
    displacement: Pointer,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    _, index, mask = get_voxel_block(ni * nj * nk, BLOCK_SIZE)
    cell, fractions, _ = _locate_displaced_cell(displacement, index, mask, ni, nj, nk)
    strides, moving = get_neighbor_strides(ni, nj, nk), labels + ni * nj * nk
    fixed_label, first_label = tl.load(labels + index, mask, -1), tl.load(moving + cell, mask, -1)
    # Most cells hold one label, so the corners that share the first one's are added at once.
    intersection, first_weight = tl.zeros([BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_SIZE], tl.float32)
    for corner in tl.static_range(8):
        offset, weight = get_corner(fractions, strides, corner)
        label = tl.load(moving + (cell + offset), mask, -1)
        intersection += tl.where(label == fixed_label, weight, 0.0)
        first_weight += tl.where(label == first_label, weight, 0.0)
        tl.atomic_add(sums + 2 * label + 1, weight, (label >= 0) & (label != first_label), sem="relaxed")
    is_same = first_label == fixed_label
    tl.atomic_add(sums + 2 * first_label + 1, first_weight + is_same.to(tl.float32), first_label >= 0, sem="relaxed")
    tl.atomic_add(sums + 2 * fixed_label + 1, 1.0, (fixed_label >= 0) & ~is_same, sem="relaxed")
    tl.atomic_add(sums + 2 * fixed_label, intersection, fixed_label >= 0, sem="relaxed")


@define_kernel
def _overlap_backward_kernel(
    grad_displacement: Pointer,
    grad_sums: Pointer,
    labels: Pointer,
    displacement: Pointer,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    _, index, mask = get_voxel_block(ni * nj * nk, BLOCK_SIZE)
    cell, fractions, is_free = _locate_displaced_cell(displacement, index, mask, ni, nj, nk)
    strides, moving = get_neighbor_strides(ni, nj, nk), labels + ni * nj * nk
    fixed_label = tl.load(labels + index, mask, -1)
    grad_intersection = tl.load(grad_sums + 2 * fixed_label, fixed_label >= 0, 0.0)
    zero = tl.zeros([BLOCK_SIZE], tl.float32)
    x, y, z = zero, zero, zero
    for corner in tl.static_range(8):
        label = tl.load(moving + (cell + get_corner(fractions, strides, corner)[0]), mask, -1)
        grad_weight = tl.load(grad_sums + 2 * label + 1, label >= 0, 0.0)
        grad_weight += tl.where(label == fixed_label, grad_intersection, 0.0)
        wi = fractions[0] if corner & 1 else 1 - fractions[0]
        wj = fractions[1] if corner & 2 else 1 - fractions[1]
        wk = fractions[2] if corner & 4 else 1 - fractions[2]
        x += (1 if corner & 1 else -1) * grad_weight * wj * wk
        y += (1 if corner & 2 else -1) * grad_weight * wi * wk
        z += (1 if corner & 4 else -1) * grad_weight * wi * wj
    gradient = tl.where(is_free[0], x, 0.0), tl.where(is_free[1], y, 0.0), tl.where(is_free[2], z, 0.0)
    store_vector(grad_displacement + index, gradient, ni * nj * nk, mask)


@register_op()
def compute_label_sums(labels: Tensor, displacement: Tensor, label_count: int) -> Tensor:
    """Compute the numerator and the denominator of each label's soft Dice coefficient.

    Args:
        labels: (2, I, J, K), int64: the fixed and the moving label map. Negative values are ignored.
        displacement: (3, I, J, K), float32, in voxels.
        label_count: an upper bound of the values in `labels`, exclusive.

    Returns:
        (label_count, 2): the intersection, and the sum of the fixed and the warped volume, in voxels.
    """
    sums = displacement.new_zeros(label_count, 2)
    launch_voxelwise(_overlap_kernel, 1, labels.shape[1:], sums, labels.contiguous(), displacement.contiguous())
    return sums


@register_op()
def compute_label_sums_backward(grad_output: Tensor, labels: Tensor, displacement: Tensor) -> Tensor:
    """Compute the gradient of `compute_label_sums`.

    Args:
        grad_output: (label_count, 2).
        labels: (2, I, J, K), int64.
        displacement: (3, I, J, K), float32, in voxels.

    Returns:
        The gradient (3, I, J, K) with respect to `displacement`.
    """
    gradient = displacement.new_empty(displacement.shape)
    inputs = grad_output.contiguous(), labels.contiguous(), displacement.contiguous()
    launch_voxelwise(_overlap_backward_kernel, 1, labels.shape[1:], gradient, *inputs)
    return gradient


@register_gradient(compute_label_sums, lambda inputs, output: inputs[:2])
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return None, compute_label_sums_backward(grad_output, *ctx.saved_tensors), None
