"""A 3x3x3 convolution on the CPU, in slabs small enough for the allocator to reuse their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from transmorph.ops.kernels import allocate_buffer, can_use_kernels

SLAB_ELEMENT_COUNT = 2**21


def compute_slab_ranges(plane_count: int, elements_per_plane: int) -> list[tuple[int, int]]:
    """Split an axis into slabs of about `SLAB_ELEMENT_COUNT` elements.

    Args:
        plane_count: the length of the axis.
        elements_per_plane: the number of elements per index of the axis.

    Returns:
        The (start, stop) of each slab.
    """
    step = max(SLAB_ELEMENT_COUNT // elements_per_plane, 1)
    return [(start, min(start + step, plane_count)) for start in range(0, plane_count, step)]


def allocate_channels_last(batch_size: int, channels: int, *size: int) -> Tensor:
    """Allocate an uninitialized float32 tensor in channels-last layout.

    Args:
        batch_size: B.
        channels: C.
        size: the spatial shape.

    Returns:
        (B, C, *size).
    """
    # Detached, because autograd copies or rejects a view that is modified in place.
    return allocate_buffer(batch_size, *size, channels).movedim(-1, 1).detach()


def apply_in_slabs(function: Callable[..., Tensor], elements_per_row: int, *tensors: Tensor) -> Tensor:
    """Evaluate `function(*tensors)`, in CPU inference a few rows at a time.

    Large intermediate tensors cost more in page faults than in arithmetic.

    Args:
        function: must process the rows of the first axis independently.
        elements_per_row: the approximate size of its intermediate tensors, per row.
        tensors: its arguments, with equal first axes.

    Returns:
        The result for all rows.
    """
    if torch.is_grad_enabled() or not can_use_kernels(tensors[0].new_empty(0, dtype=torch.float32)):
        return function(*tensors)
    (_, stop), *remaining_ranges = compute_slab_ranges(len(tensors[0]), elements_per_row)
    first_result = function(*(tensor[:stop] for tensor in tensors))
    if not remaining_ranges:
        return first_result
    shape = len(tensors[0]), *first_result.shape[1:]
    out = allocate_buffer(*shape) if can_use_kernels(first_result) else first_result.new_empty(shape)
    out[:stop] = first_result
    for start, stop in remaining_ranges:
        out[start:stop] = function(*(tensor[start:stop] for tensor in tensors))
    return out


class SlabConvolution(torch.autograd.Function):
    """Computes `conv3d(x, weight, bias, padding=padding)` for a channels-last `x`, in its memory if `overwrite`."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, overwrite: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return _convolve_slabs(x, weight, bias, padding, overwrite)

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last_3d)
        return (
            _convolve_slabs(grad, weight.transpose(0, 1).flip(2, 3, 4), None, 2 - ctx.padding)
            if needs_grad[0]
            else None,
            _compute_weight_gradient(x, grad, ctx.padding) if needs_grad[1] else None,
            grad.movedim(1, -1).flatten(0, -2).sum(0) if needs_grad[2] else None,
            None,
            None,
        )


def _slice_planes(x: Tensor, start: int, stop: int, margin: int = 0) -> Tensor:
    """Slice (B, I, J, K, C) along I, with zero padding beyond its ends and by `margin` around J and K."""
    padding = (0, 0, *[margin] * 4, max(-start, 0), max(stop - x.shape[1], 0))
    x = x[:, max(start, 0) : stop]
    return functional.pad(x, padding) if any(padding) else x


def _convolve_slabs(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, overwrite: bool = False) -> Tensor:
    # oneDNN is called directly, because conv3d dispatches a single thin or narrow volume to a 10 times slower backend.
    def convolve_slab(slab: Tensor, padding_i: int) -> Tensor:
        return torch.mkldnn_convolution(slab, weight, bias, (padding_i, padding, padding), (1,) * 3, (1,) * 3, 1)

    weight = weight.contiguous(memory_format=torch.channels_last_3d)
    size = [length + 2 * padding - 2 for length in x.shape[2:]]
    ranges = compute_slab_ranges(size[0], len(x) * size[1] * size[2] * max(weight.shape[:2]))
    if len(ranges) == 1:
        return convolve_slab(x, padding).contiguous(memory_format=torch.channels_last_3d)
    shape = len(x), len(weight), *size
    out = x.detach() if overwrite and x.shape == shape else allocate_channels_last(*shape)
    # Each write is deferred by one iteration, because the next slab reads the last plane that it overwrites.
    target = pending = out[:, :, :0]
    for start, stop in ranges:
        result = convolve_slab(_slice_planes(x.movedim(1, -1), start - padding, stop + 2 - padding).movedim(-1, 1), 0)
        target.copy_(pending)
        target, pending = out[:, :, start:stop], result
    target.copy_(pending)
    return out


def _compute_weight_gradient(x: Tensor, grad_output: Tensor, padding: int) -> Tensor:
    """Compute the weight gradient by matrix products, which are several times faster than oneDNN with few channels.

    The taps along K are unfolded into the channels of `x`, and those along J into the channels of `grad_output`.
    That makes the matrices wide enough to be fast, with 3 copies of the data instead of 27.
    """
    x, grad_output = x.movedim(1, -1), grad_output.movedim(1, -1)
    in_channels, (batch_size, planes, rows, columns, out_channels) = x.shape[-1], grad_output.shape
    # BLAS is slow when a product has few columns, so the wider matrix is the right operand.
    is_transposed = in_channels > out_channels
    total = x.new_zeros(3, *sorted([3 * in_channels, 3 * out_channels]))
    for b in range(batch_size):
        for start, stop in compute_slab_ranges(planes, (rows + 2) * columns * 3 * max(in_channels, out_channels)):
            input_slab = _slice_planes(x[b, None], start - padding, stop + 2 - padding, padding)[0]
            input_slab = input_slab.unfold(2, 3, 1).mT.reshape(stop - start + 2, -1, 3 * in_channels)
            grad_slab = functional.pad(grad_output[b, start:stop], (0, 0, 0, 0, 2, 2))
            grad_slab = grad_slab.unfold(1, 3, 1).mT.reshape(stop - start, -1, 3 * out_channels)
            for tap in range(3):
                left, right = input_slab[tap : tap + stop - start], grad_slab
                left, right = (right, left) if is_transposed else (left, right)
                # A product with a small result parallelizes poorly, so it is batched over planes.
                if left.shape[1] > 4 * right.shape[2]:
                    total[tap] += torch.bmm(left.mT, right).sum(0)
                else:
                    total[tap].addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
    total = (total.mT if is_transposed else total).unflatten(2, (3, out_channels)).unflatten(1, (3, in_channels))
    return total.flip(3).permute(4, 2, 0, 3, 1)
