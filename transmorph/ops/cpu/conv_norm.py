"""Fused, in-place instance normalization and leaky ReLU on the CPU. The backward pass needs only the output."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from transmorph.ops.cpu.conv_slabs import allocate_channels_last, compute_slab_ranges


class InstanceNormLeakyReLU(torch.autograd.Function):
    """Normalizes and activates a channels-last tensor (B, C, *S) in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float, negative_slope: float) -> Tensor:
        rows = _view_as_rows(x)
        slabs, mean = _split_rows(rows), _compute_channel_mean(rows, x)
        squares = torch.zeros_like(slabs[0])
        for slab in slabs:
            squares[:, : slab.shape[1]].addcmul_(slab.sub_(mean), slab)
        scale = (_compute_channel_mean(squares, x) + epsilon).rsqrt()
        for slab in slabs:
            functional.leaky_relu(slab.mul_(scale), negative_slope, inplace=True)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x, scale)
        ctx.negative_slope = negative_slope
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        output, scale = ctx.saved_tensors
        grad_input = allocate_channels_last(*output.shape)
        rows = map(_view_as_rows, (grad_input, grad_output, output))
        slabs = list(zip(*map(_split_rows, rows), strict=True))
        products = torch.zeros_like(slabs[0][0])
        for target, grad_slab, output_slab in slabs:
            torch.ops.aten.leaky_relu_backward(grad_slab, output_slab, ctx.negative_slope, True, grad_input=target)
            # `negative_slope` cancels, so this is also the product of gradient and value before the activation.
            products[:, : grad_slab.shape[1]].addcmul_(grad_slab, output_slab)
        mean_gradient = _compute_channel_mean(_view_as_rows(grad_input), output)
        mean_product = _compute_channel_mean(products, output)
        for target, _, output_slab in slabs:
            normalized = functional.leaky_relu(output_slab, 1 / ctx.negative_slope)
            target.sub_(mean_gradient).addcmul_(normalized, mean_product, value=-1).mul_(scale)
        return grad_input, None, None


def _view_as_rows(x: Tensor) -> Tensor:
    """Reshape to (B, rows, S[-1] * C), because a few channels alone are too short for vector instructions."""
    return x.movedim(1, -1).reshape(len(x), -1, x.shape[-1] * x.shape[1])


def _split_rows(rows: Tensor) -> list[Tensor]:
    return [rows[:, start:stop] for start, stop in compute_slab_ranges(rows.shape[1], 4 * len(rows) * rows.shape[2])]


def _compute_channel_mean(rows: Tensor, x: Tensor) -> Tensor:
    """Divide each channel's sum over `rows` by the voxel count of `x`, and tile the result along a row."""
    total = rows.sum(1).view(len(x), -1, x.shape[1]).sum(1, keepdim=True)
    return (total / x.shape[2:].numel()).repeat(1, 1, x.shape[-1])
