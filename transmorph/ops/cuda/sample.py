"""Trilinear and nearest-neighbor sampling.

A sampling grid is given by its `shape` (I, J, K), a `displacement` (B, 3, I, J, K) and `coefficients` (B, 3, 7): for
each coordinate, the factors of i, j, k, 1 and the three components of the displacement. A displacement of None is
zero, and coefficients of None add the displacement to (i, j, k). A batch of 1 broadcasts.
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
    clamp_index,
    clamp_value,
    compute_dot,
    get_corner,
    get_neighbor_strides,
    get_voxel_block,
    load_vector,
    locate_cell,
    store_vector,
    unravel_index,
)
from transmorph.ops.cuda.launch import (
    count_voxels,
    define_kernel,
    get_batch_stride,
    launch_voxelwise,
    make_contiguous,
    register_gradient,
    register_op,
)


@triton.jit
def _get_coordinates(
    displacement: Pointer,
    coefficients: Pointer,
    strides: Blocks,
    shape: Blocks,
    batch: Block,
    index: Block,
    mask: Block,
) -> Blocks:
    i, j, k = unravel_index(index, shape[1], shape[2])
    voxel = i.to(tl.float32), j.to(tl.float32), k.to(tl.float32)
    x, y, z = voxel
    if coefficients is not None:
        rows = coefficients + batch * strides[1]
        x = compute_dot(rows, 1, voxel) + tl.load(rows + 3)
        y = compute_dot(rows + 7, 1, voxel) + tl.load(rows + 10)
        z = compute_dot(rows + 14, 1, voxel) + tl.load(rows + 17)
    if displacement is not None:
        u = load_vector(displacement + batch * strides[0] + index, shape[0] * shape[1] * shape[2], mask)
        if coefficients is not None:
            u = compute_dot(rows + 4, 1, u), compute_dot(rows + 11, 1, u), compute_dot(rows + 18, 1, u)
        x, y, z = x + u[0], y + u[1], z + u[2]
    return x, y, z


@triton.jit
def _is_inside(x: Block, y: Block, z: Block, mi: Block, mj: Block, mk: Block) -> Block:
    return (x >= -0.5) & (x < mi - 0.5) & (y >= -0.5) & (y < mj - 0.5) & (z >= -0.5) & (z < mk - 0.5)


@triton.jit
def _interpolate(cell: Pointer, fractions: Blocks, strides: Blocks) -> Blocks:
    """Return the trilinear interpolant and its three derivatives. The compiler removes what the caller ignores."""
    ti, tj, tk = fractions
    si, sj, sk = strides
    v00, v01, v10, v11 = tl.load(cell), tl.load(cell + sj), tl.load(cell + si), tl.load(cell + si + sj)
    d00, d01 = tl.load(cell + sk) - v00, tl.load(cell + sj + sk) - v01
    d10, d11 = tl.load(cell + si + sk) - v10, tl.load(cell + si + sj + sk) - v11
    v00, v01, v10, v11 = v00 + tk * d00, v01 + tk * d01, v10 + tk * d10, v11 + tk * d11
    v0, v1 = v00 + tj * (v01 - v00), v10 + tj * (v11 - v10)
    derivative_j = (1 - ti) * (v01 - v00) + ti * (v11 - v10)
    derivative_k = (1 - ti) * (d00 + tj * (d01 - d00)) + ti * (d10 + tj * (d11 - d10))
    return v0 + ti * (v1 - v0), v1 - v0, derivative_j, derivative_k


@define_kernel
def _coordinates_kernel(
    output: Pointer,
    displacement: Pointer,
    coefficients: Pointer,
    displacement_stride: tl.int64,
    coefficient_stride: tl.int64,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count, batch_strides = ni * nj * nk, (displacement_stride, coefficient_stride)
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    coordinates = _get_coordinates(displacement, coefficients, batch_strides, (ni, nj, nk), batch, index, mask)
    store_vector(output + batch * 3 * voxel_count + index, coordinates, voxel_count, mask)


@define_kernel
def _linear_kernel(
    output: Pointer,
    fill_value: tl.float32,
    volume: Pointer,
    volume_stride: tl.int64,
    channel_count: tl.int32,
    mi: tl.int32,
    mj: tl.int32,
    mk: tl.int32,
    displacement: Pointer,
    coefficients: Pointer,
    displacement_stride: tl.int64,
    coefficient_stride: tl.int64,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    HAS_FILL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count, batch_strides = ni * nj * nk, (displacement_stride, coefficient_stride)
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    x, y, z = _get_coordinates(displacement, coefficients, batch_strides, (ni, nj, nk), batch, index, mask)
    cell, fractions = locate_cell(x, y, z, mi, mj, mk)
    strides = get_neighbor_strides(mi, mj, mk)
    volume += batch * volume_stride
    output += batch * channel_count * voxel_count
    for _ in range(channel_count):
        value = _interpolate(volume + cell, fractions, strides)[0]
        if HAS_FILL:
            value = tl.where(_is_inside(x, y, z, mi, mj, mk), value, fill_value)
        tl.store(output + index, value, mask)
        volume += mi * mj * mk
        output += voxel_count


@define_kernel
def _linear_backward_kernel(
    grad_output: Pointer,
    grad_volume: Pointer,
    grad_displacement: Pointer,
    volume: Pointer,
    volume_stride: tl.int64,
    channel_count: tl.int32,
    mi: tl.int32,
    mj: tl.int32,
    mk: tl.int32,
    displacement: Pointer,
    coefficients: Pointer,
    displacement_stride: tl.int64,
    coefficient_stride: tl.int64,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    HAS_FILL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count, batch_strides = ni * nj * nk, (displacement_stride, coefficient_stride)
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    x, y, z = _get_coordinates(displacement, coefficients, batch_strides, (ni, nj, nk), batch, index, mask)
    cell, fractions = locate_cell(x, y, z, mi, mj, mk)
    strides = get_neighbor_strides(mi, mj, mk)
    is_active = mask & _is_inside(x, y, z, mi, mj, mk) if HAS_FILL else mask
    grad_x, grad_y, grad_z = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    volume += batch * volume_stride
    for channel in range(channel_count):
        image = batch * channel_count + channel
        grad_value = tl.load(grad_output + image * voxel_count + index, is_active, 0.0)
        if grad_volume is not None:
            target = grad_volume + image * mi * mj * mk + cell
            for corner in tl.static_range(8):
                offset, weight = get_corner(fractions, strides, corner)
                tl.atomic_add(target + offset, grad_value * weight, is_active, sem="relaxed")
        if grad_displacement is not None:
            derivatives = _interpolate(volume + cell, fractions, strides)
            grad_x += grad_value * derivatives[1]
            grad_y += grad_value * derivatives[2]
            grad_z += grad_value * derivatives[3]
            volume += mi * mj * mk
    if grad_displacement is not None:
        # A clamped coordinate has no gradient.
        gradient = (
            tl.where((x > 0) & (x < mi - 1), grad_x, 0.0),
            tl.where((y > 0) & (y < mj - 1), grad_y, 0.0),
            tl.where((z > 0) & (z < mk - 1), grad_z, 0.0),
        )
        if coefficients is not None:
            columns = coefficients + batch * coefficient_stride + 4
            gradient = (
                compute_dot(columns, 7, gradient),
                compute_dot(columns + 1, 7, gradient),
                compute_dot(columns + 2, 7, gradient),
            )
        store_vector(grad_displacement + batch * 3 * voxel_count + index, gradient, voxel_count, mask)


@triton.jit
def _round_to_index(coordinate: Block, size: Block) -> Block:
    return clamp_index(clamp_value(coordinate + 0.5, 0.0, size - 1.0).to(tl.int32), size)


@define_kernel
def _nearest_kernel(
    output: Pointer,
    fill_value: tl.int64,
    volume: Pointer,
    volume_stride: tl.int64,
    channel_count: tl.int32,
    mi: tl.int32,
    mj: tl.int32,
    mk: tl.int32,
    displacement: Pointer,
    coefficients: Pointer,
    displacement_stride: tl.int64,
    coefficient_stride: tl.int64,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    HAS_FILL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count, batch_strides = ni * nj * nk, (displacement_stride, coefficient_stride)
    batch, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    x, y, z = _get_coordinates(displacement, coefficients, batch_strides, (ni, nj, nk), batch, index, mask)
    source = (_round_to_index(x, mi) * mj + _round_to_index(y, mj)) * mk + _round_to_index(z, mk)
    volume += batch * volume_stride
    output += batch * channel_count * voxel_count
    for _ in range(channel_count):
        value = tl.load(volume + source)
        if HAS_FILL:
            value = tl.where(_is_inside(x, y, z, mi, mj, mk), value, fill_value.to(value.dtype))
        tl.store(output + index, value, mask)
        volume += mi * mj * mk
        output += voxel_count


def _get_volume_arguments(volume: Tensor) -> tuple[Any, ...]:
    count_voxels(volume.shape[2:])
    volume = volume.contiguous()
    return volume, get_batch_stride(volume), *volume.shape[1:]


def _get_grid_arguments(displacement: Tensor | None, coefficients: Tensor | None) -> tuple[Any, ...]:
    displacement, coefficients = make_contiguous(displacement), make_contiguous(coefficients)
    return displacement, coefficients, get_batch_stride(displacement), get_batch_stride(coefficients)


def _get_batch_size(*tensors: Tensor | None) -> int:
    return max(tensor.shape[0] for tensor in tensors if tensor is not None)


@register_op()
def compute_coordinates(displacement: Tensor | None, coefficients: Tensor, shape: Sequence[int]) -> Tensor:
    """Evaluate a sampling grid.

    Args:
        displacement: (B, 3, I, J, K), or None.
        coefficients: (B, 3, 7).
        shape: (I, J, K).

    Returns:
        The coordinates (B, 3, I, J, K).
    """
    output = coefficients.new_empty(_get_batch_size(displacement, coefficients), 3, *shape)
    grid_arguments = _get_grid_arguments(displacement, coefficients)
    launch_voxelwise(_coordinates_kernel, output.shape[0], shape, output, *grid_arguments)
    return output


@register_op()
def sample_linear(
    volume: Tensor,
    displacement: Tensor | None,
    coefficients: Tensor | None,
    shape: Sequence[int],
    fill_value: float | None,
) -> Tensor:
    """Interpolate trilinearly.

    Args:
        volume: (B, C, *S), float32.
        displacement: (B, 3, I, J, K), or None.
        coefficients: (B, 3, 7), which give coordinates in the voxels of `volume`; or None.
        shape: (I, J, K).
        fill_value: the value more than half a voxel outside `volume`; None replicates its border.

    Returns:
        The values (B, C, I, J, K).
    """
    output = volume.new_empty(_get_batch_size(volume, displacement, coefficients), volume.shape[1], *shape)
    inputs = *_get_volume_arguments(volume), *_get_grid_arguments(displacement, coefficients)
    has_fill = fill_value is not None
    launch_voxelwise(_linear_kernel, output.shape[0], shape, output, fill_value or 0.0, *inputs, HAS_FILL=has_fill)
    return output


@register_op()
def sample_linear_backward(
    grad_output: Tensor,
    volume: Tensor,
    displacement: Tensor | None,
    coefficients: Tensor | None,
    has_fill: bool,
    needs_gradient: Sequence[bool],
) -> list[Tensor]:
    """Compute the gradients of `sample_linear`, separately for each sample of the batch.

    Args:
        grad_output: (B, C, I, J, K).
        volume: as in `sample_linear`.
        displacement: as in `sample_linear`.
        coefficients: as in `sample_linear`.
        has_fill: whether `fill_value` was a number.
        needs_gradient: for `volume` and for `displacement`.

    Returns:
        Those that are needed of the gradients (B, C, *S), which is summed atomically, and (B, 3, I, J, K).
    """
    batch_size, _, *shape = grad_output.shape
    gradients = (
        volume.new_zeros(batch_size, *volume.shape[1:]) if needs_gradient[0] else None,
        volume.new_empty(batch_size, 3, *shape) if needs_gradient[1] else None,
    )
    inputs = *_get_volume_arguments(volume), *_get_grid_arguments(displacement, coefficients)
    launch_voxelwise(
        _linear_backward_kernel, batch_size, shape, grad_output.contiguous(), *gradients, *inputs, HAS_FILL=has_fill
    )
    return [gradient for gradient in gradients if gradient is not None]


@register_gradient(sample_linear, lambda inputs, output: inputs[:3])
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    volume, displacement, coefficients = ctx.saved_tensors
    needs_gradient, has_fill = ctx.needs_input_grad[:2], ctx.inputs[4] is not None
    gradients = sample_linear_backward(grad_output, volume, displacement, coefficients, has_fill, needs_gradient)
    grad_volume = gradients[0].sum_to_size(volume.shape) if needs_gradient[0] else None
    grad_displacement = gradients[-1].sum_to_size(displacement.shape) if needs_gradient[1] else None
    return grad_volume, grad_displacement, None, None, None


@register_op()
def sample_nearest(
    volume: Tensor,
    displacement: Tensor | None,
    coefficients: Tensor | None,
    shape: Sequence[int],
    fill_value: int | None,
) -> Tensor:
    """Take the value of the nearest voxel.

    Args:
        volume: (B, C, *S), viewed as signed integers.
        displacement: as in `sample_linear`.
        coefficients: as in `sample_linear`.
        shape: (I, J, K).
        fill_value: as in `sample_linear`.

    Returns:
        The values (B, C, I, J, K), in the dtype of `volume`.
    """
    output = volume.new_empty(_get_batch_size(volume, displacement, coefficients), volume.shape[1], *shape)
    inputs = *_get_volume_arguments(volume), *_get_grid_arguments(displacement, coefficients)
    has_fill = fill_value is not None
    launch_voxelwise(_nearest_kernel, output.shape[0], shape, output, fill_value or 0, *inputs, HAS_FILL=has_fill)
    return output
