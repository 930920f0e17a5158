"""Local normalized cross-correlation and its gradient.

A box sum takes two kernels: the first sums over the axes j and k, the second over i. For the usual radii, the repeated
loads within a plane should hit the L1 cache, and they save a third pass over memory.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import (
    Block,
    Blocks,
    Pointer,
    clamp_value,
    get_voxel_block,
    is_in_range,
    load_vector,
    store_vector,
    unravel_index,
)
from transmorph.ops.cuda.launch import (
    count_blocks,
    define_kernel,
    get_batch_stride,
    launch_voxelwise,
    make_contiguous,
    register_gradient,
    register_op,
)


@define_kernel
def _plane_moments_kernel(
    moments: Pointer,
    fixed: Pointer,
    warped: Pointer,
    weight: Pointer,
    fixed_stride: tl.int64,
    weight_stride: tl.int64,
    channel_count: tl.int32,
    radius_j: tl.int32,
    radius_k: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Sum w, wf, wm, wff, wmm and wfm over the window's extent in j and k, into `moments` (B * C, 6, I, J, K)."""
    voxel_count = ni * nj * nk
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    _, j, k = unravel_index(index, nj, nk)
    fixed += image // channel_count * fixed_stride + image % channel_count * voxel_count
    warped += image * voxel_count
    if weight is not None:
        weight += image // channel_count * weight_stride
    zero = tl.zeros([BLOCK_SIZE], tl.float32)
    count, sum_f, sum_m, sum_ff, sum_mm, sum_fm = zero, zero, zero, zero, zero, zero
    for offset_j in range(-radius_j, radius_j + 1):
        has_row = mask & is_in_range(j + offset_j, nj)
        for offset_k in range(-radius_k, radius_k + 1):
            source, is_valid = index + (offset_j * nk + offset_k), has_row & is_in_range(k + offset_k, nk)
            f, m = tl.load(fixed + source, is_valid, 0.0), tl.load(warped + source, is_valid, 0.0)
            w = is_valid.to(tl.float32) if weight is None else tl.load(weight + source, is_valid, 0.0)
            count, sum_f, sum_m = count + w, sum_f + w * f, sum_m + w * m
            sum_ff, sum_mm, sum_fm = sum_ff + w * f * f, sum_mm + w * m * m, sum_fm + w * f * m
    store_vector(moments + image * 6 * voxel_count + index, (count, sum_f, sum_m), voxel_count, mask)
    store_vector(moments + (image * 6 + 3) * voxel_count + index, (sum_ff, sum_mm, sum_fm), voxel_count, mask)


@triton.jit
def _sum_along_i(
    channels: Pointer, index: Block, mask: Block, radius: Block, voxel_count: Block, stride: Block
) -> Blocks:
    """Return the sums over the window's extent in i for three consecutive channels."""
    first, second, third = load_vector(channels + index, voxel_count, mask)
    for distance in range(1, radius + 1):
        offset = distance * stride
        before = load_vector(channels + (index - offset), voxel_count, mask & (index >= offset))
        after = load_vector(channels + (index + offset), voxel_count, index < voxel_count - offset)
        first += before[0] + after[0]
        second += before[1] + after[1]
        third += before[2] + after[2]
    return first, second, third


@define_kernel
def _score_kernel(
    block_sums: Pointer,
    terms: Pointer,
    moments: Pointer,
    weight: Pointer,
    weight_stride: tl.int64,
    channel_count: tl.int32,
    radius_i: tl.int32,
    min_count: tl.float32,
    variance_offset: tl.float32,
    covariance_offset: tl.float32,
    epsilon: tl.float32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    SIGNED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write each block's weighted score, and each window's derivative by a warped voxel as factors of f, m and 1."""
    voxel_count = ni * nj * nk
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    moments += image * 6 * voxel_count
    count, sum_f, sum_m = _sum_along_i(moments, index, mask, radius_i, voxel_count, nj * nk)
    moments += 3 * voxel_count.to(tl.int64)
    sum_ff, sum_mm, sum_fm = _sum_along_i(moments, index, mask, radius_i, voxel_count, nj * nk)
    scale = 1 / tl.maximum(count, min_count)
    mean_f, mean_m = scale * sum_f, scale * sum_m
    variance_f = tl.maximum(scale * sum_ff - mean_f * mean_f, 0.0) + variance_offset
    variance_m = tl.maximum(scale * sum_mm - mean_m * mean_m, 0.0) + variance_offset
    covariance = scale * sum_fm - mean_f * mean_m + covariance_offset
    reciprocal = 1 / (variance_f * variance_m + epsilon)
    ratio = (tl.abs(covariance) if SIGNED else covariance) * reciprocal
    score, w = covariance * ratio, mask.to(tl.float32)
    if weight is not None:
        w = tl.load(weight + image // channel_count * weight_stride + index, mask, 0.0)
    tl.store(block_sums + tl.program_id(0), tl.sum(w * clamp_value(score, -1.0, 1.0)))
    factor = tl.where(tl.abs(score) <= 1, 2 * w * scale, 0.0)
    fixed_term, warped_term = factor * ratio, -factor * score * variance_f * reciprocal
    constant_term = -fixed_term * mean_f - warped_term * mean_m
    store_vector(terms + image * 3 * voxel_count + index, (fixed_term, warped_term, constant_term), voxel_count, mask)


@define_kernel
def _plane_sums_kernel(
    sums: Pointer,
    volume: Pointer,
    radius_j: tl.int32,
    radius_k: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Sum three channels over the window's extent in j and k."""
    voxel_count = ni * nj * nk
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    _, j, k = unravel_index(index, nj, nk)
    volume += image * 3 * voxel_count
    zero = tl.zeros([BLOCK_SIZE], tl.float32)
    first, second, third = zero, zero, zero
    for offset_j in range(-radius_j, radius_j + 1):
        has_row = mask & is_in_range(j + offset_j, nj)
        for offset_k in range(-radius_k, radius_k + 1):
            source = volume + (index + (offset_j * nk + offset_k))
            values = load_vector(source, voxel_count, has_row & is_in_range(k + offset_k, nk))
            first, second, third = first + values[0], second + values[1], third + values[2]
    store_vector(sums + image * 3 * voxel_count + index, (first, second, third), voxel_count, mask)


@define_kernel
def _gradient_kernel(
    gradient: Pointer,
    terms: Pointer,
    grad_output: Pointer,
    fixed: Pointer,
    warped: Pointer,
    weight: Pointer,
    fixed_stride: tl.int64,
    weight_stride: tl.int64,
    channel_count: tl.int32,
    radius_i: tl.int32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count = ni * nj * nk
    image, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    sums = _sum_along_i(terms + image * 3 * voxel_count, index, mask, radius_i, voxel_count, nj * nk)
    fixed += image // channel_count * fixed_stride + image % channel_count * voxel_count
    f, m = tl.load(fixed + index, mask, 0.0), tl.load(warped + image * voxel_count + index, mask, 0.0)
    total = (f * sums[0] + m * sums[1] + sums[2]) * tl.load(grad_output + image)
    if weight is not None:
        total *= tl.load(weight + image // channel_count * weight_stride + index, mask, 0.0)
    tl.store(gradient + image * voxel_count + index, total, mask)


def _get_image_arguments(fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor | int | None, ...]:
    fixed, warped, weight = fixed.contiguous(), warped.contiguous(), make_contiguous(weight)
    return fixed, warped, weight, get_batch_stride(fixed), get_batch_stride(weight), warped.shape[1]


def _clip_radii(radii: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [min(radius, size - 1) for radius, size in zip(radii, shape, strict=True)]


@register_op()
def compute_correlation(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, radii: Sequence[int], offsets: Sequence[float], signed: bool
) -> tuple[Tensor, Tensor]:
    """Sum the squared local correlation coefficient over space.

    Args:
        fixed: (B or 1, C, I, J, K), float32.
        warped: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K), which weights both the window statistics and the sum; or None.
        radii: of the window along each axis, in voxels.
        offsets: the lower bound of the weight by which a window's sums are divided, and what is added to each
            variance, to the covariance, and to the product of the variances.
        signed: whether the score keeps the sign of the covariance.

    Returns:
        The weighted sums (B, C), and the terms (B, 3 C, I, J, K) for `compute_correlation_gradient`.
    """
    batch_size, channel_count, *shape = warped.shape
    image_count, (radius_i, *plane_radii) = batch_size * channel_count, _clip_radii(radii, shape)
    weight = make_contiguous(weight)
    moments = warped.new_empty(image_count, 6, *shape)
    images = _get_image_arguments(fixed, warped, weight)
    launch_voxelwise(_plane_moments_kernel, image_count, shape, moments, *images, *plane_radii)
    block_sums = warped.new_empty(batch_size, channel_count, count_blocks(shape))
    terms = warped.new_empty(batch_size, 3 * channel_count, *shape)
    arguments = block_sums, terms, moments, weight, get_batch_stride(weight), channel_count, radius_i
    launch_voxelwise(_score_kernel, image_count, shape, *arguments, *offsets, SIGNED=signed)
    return block_sums.sum(2), terms


@register_op()
def compute_correlation_gradient(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, radii: Sequence[int], terms: Tensor, grad_output: Tensor
) -> Tensor:
    """Compute the gradient of `compute_correlation` with respect to `warped`.

    Args:
        fixed: as in `compute_correlation`.
        warped: as in `compute_correlation`.
        weight: as in `compute_correlation`.
        radii: as in `compute_correlation`.
        terms: its second result.
        grad_output: (B, C), the gradient with respect to its first result.

    Returns:
        The gradient (B, C, I, J, K).
    """
    batch_size, channel_count, *shape = warped.shape
    image_count, (radius_i, *plane_radii) = batch_size * channel_count, _clip_radii(radii, shape)
    sums, gradient = terms.new_empty(terms.shape), warped.new_empty(warped.shape)
    launch_voxelwise(_plane_sums_kernel, image_count, shape, sums, terms.contiguous(), *plane_radii)
    images = _get_image_arguments(fixed, warped, weight)
    launch_voxelwise(_gradient_kernel, image_count, shape, gradient, sums, grad_output.contiguous(), *images, radius_i)
    return gradient


@register_gradient(compute_correlation, lambda inputs, output: (*inputs[:3], output[1]))
def _backpropagate(ctx: Any, grad_output: Tensor, grad_terms: None) -> tuple[Tensor | None, ...]:
    (fixed, warped, weight, terms), radii = ctx.saved_tensors, ctx.inputs[3]
    grad_fixed = grad_warped = None
    if ctx.needs_input_grad[0]:  # The score is symmetric in the two images.
        swapped = warped, fixed.expand_as(warped), weight, radii
        swapped_terms = compute_correlation(*swapped, *ctx.inputs[4:])[1]
        grad_fixed = compute_correlation_gradient(*swapped, swapped_terms, grad_output).sum_to_size(fixed.shape)
    if ctx.needs_input_grad[1]:
        grad_warped = compute_correlation_gradient(fixed, warped, weight, radii, terms, grad_output)
    return grad_fixed, grad_warped, None, None, None, None
