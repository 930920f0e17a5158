"""CPU kernels of the global similarity terms: the sum of squared differences and the Parzen joint histogram."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from transmorph.ops.kernels import allocate_buffer, compile_helper, compile_kernel
from transmorph.ops.vjp import ValueAndVjp

Array = np.ndarray
_BLOCK_SIZE = 1 << 15  # Voxels per partial histogram. It is fixed, so that the thread count does not change the result.


def compute_difference_vjp(fixed: Tensor, warped: Tensor, weight: Tensor) -> ValueAndVjp:
    """Compute the weighted sum of squared differences and its vector-Jacobian product.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K). A batch size of 1 broadcasts.

    Returns:
        The sums (B, C), and the function from their gradient to that of `warped`.
    """
    totals, residual = _compute_difference(fixed, warped, weight)
    return totals, partial(_compute_difference_gradient, residual)


class SquaredDifference(torch.autograd.Function):
    """Maps the arguments of `compute_difference_vjp` to the sums (B, C). Only `warped` receives a gradient."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        totals, residual = _compute_difference(fixed, warped, weight)
        ctx.save_for_backward(residual)
        return totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, _compute_difference_gradient(ctx.saved_tensors[0], grad_output), None


def _compute_difference(fixed: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums (B, C) and the residual, weight * (warped - fixed)."""
    totals, residual = np.empty(warped.shape[:3]), allocate_buffer(*warped.shape)
    _sum_plane_squares(totals.size, fixed.contiguous(), warped.contiguous(), weight.contiguous(), totals, residual)
    return torch.from_numpy(totals.sum(-1).astype(np.float32)), residual


def _compute_difference_gradient(residual: Tensor, grad_output: Tensor) -> Tensor:
    return torch.mul(residual, 2 * grad_output[..., None, None, None], out=allocate_buffer(*residual.shape))


@compile_kernel
def _sum_plane_squares(task: int, fixed: Array, warped: Array, weight: Array, totals: Array, residual: Array) -> None:
    """Sum w (m - f)² over one plane."""
    channel, i = divmod(task, warped.shape[2])
    b, c = divmod(channel, warped.shape[1])
    f, m, w = fixed[b % len(fixed), c, i].ravel(), warped[b, c, i].ravel(), weight[b % len(weight), 0, i].ravel()
    out, total = residual[b, c, i].ravel(), float32(0)
    for x in range(len(m)):
        difference = m[x] - f[x]
        out[x] = w[x] * difference
        total += w[x] * difference * difference
    totals[b, c, i] = total


def compute_histogram_vjp(fixed: Tensor, warped: Tensor, weight: Tensor, bins: int) -> ValueAndVjp:
    """Compute the joint histogram with cubic B-spline windows and its vector-Jacobian product.

    Args:
        fixed: intensities (B, N), which are clamped to [0, 1].
        warped: intensities (B, N), likewise.
        weight: (B, N).
        bins: the number of bins per image.

    Returns:
        The counts (B, bins, bins), and the function from their gradient to that of `warped`.
    """
    inputs = fixed.contiguous(), warped.contiguous(), weight.contiguous()
    return _compute_histogram(*inputs, bins), partial(_compute_histogram_gradient, *inputs)


class JointHistogram(torch.autograd.Function):
    """Maps the contiguous arguments of `compute_histogram_vjp` to the counts. Both images receive a gradient."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, warped: Tensor, weight: Tensor, bins: int) -> Tensor:
        ctx.save_for_backward(fixed, warped, weight)
        return _compute_histogram(fixed, warped, weight, bins)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fixed, warped, weight = ctx.saved_tensors
        grad_fixed = _compute_histogram_gradient(warped, fixed, weight, grad.mT) if ctx.needs_input_grad[0] else None
        grad_warped = _compute_histogram_gradient(fixed, warped, weight, grad) if ctx.needs_input_grad[1] else None
        return grad_fixed, grad_warped, None, None


def _compute_histogram(fixed: Tensor, warped: Tensor, weight: Tensor, bins: int) -> Tensor:
    blocks = np.zeros((len(fixed), -(-fixed.shape[1] // _BLOCK_SIZE), bins, bins), np.float32)
    _accumulate_block(len(blocks) * blocks.shape[1], fixed, warped, weight, blocks)
    return torch.from_numpy(blocks[:, 0] if blocks.shape[1] == 1 else blocks.sum(1))


def _compute_histogram_gradient(fixed: Tensor, warped: Tensor, weight: Tensor, grad_output: Tensor) -> Tensor:
    grad_warped = allocate_buffer(*warped.shape)
    task_count = len(fixed) * -(-fixed.shape[1] // _BLOCK_SIZE)
    _backpropagate_block(task_count, fixed, warped, weight, grad_output.contiguous(), grad_warped)
    return grad_warped


@compile_helper
def _evaluate_window(value: Any, bins: int) -> tuple[int, tuple[Any, ...], tuple[Any, ...]]:
    """Return the first of a value's four bins, their B-spline weights, and the derivatives of the weights."""
    span = float32(bins - 3)
    value = float32(0) if value < 0 else float32(1) if value > 1 else value  # A NaN propagates.
    first_bin = min(int(value * span), bins - 4) if value > 0 else 0
    t = value * span - float32(first_bin)
    s, half, sixth = float32(1) - t, float32(0.5), float32(1 / 6)
    peak, two = float32(2 / 3), float32(2)
    weights = (sixth * s**3, peak - t * t + half * t**3, peak - s * s + half * s**3, sixth * t**3)
    derivatives = (
        -half * s * s * span,
        (t - two + half * t) * t * span,
        (two - s - half * s) * s * span,
        half * t * t * span,
    )
    return first_bin, weights, derivatives


@compile_helper
def _locate_block(task: int, voxel_count: int) -> tuple[int, int, slice]:
    """Return the batch index, the block index and the voxels of a task."""
    b, index = divmod(task, -(-voxel_count // _BLOCK_SIZE))
    return b, index, slice(index * _BLOCK_SIZE, (index + 1) * _BLOCK_SIZE)


@compile_kernel
def _accumulate_block(task: int, fixed: Array, warped: Array, weight: Array, blocks: Array) -> None:
    b, index, voxels = _locate_block(task, fixed.shape[1])
    f, m, w, out = fixed[b, voxels], warped[b, voxels], weight[b, voxels], blocks[b, index]
    for n in range(len(f)):
        if w[n] != 0:
            i, fixed_weights, _ = _evaluate_window(f[n], len(out))
            j, warped_weights, _ = _evaluate_window(m[n], len(out))
            for p in range(4):
                row_weight = w[n] * fixed_weights[p]
                for q in range(4):
                    out[np.uint64(i + p), np.uint64(j + q)] += row_weight * warped_weights[q]


@compile_kernel
def _backpropagate_block(
    task: int, fixed: Array, warped: Array, weight: Array, grad_output: Array, grad_warped: Array
) -> None:
    b, _, voxels = _locate_block(task, fixed.shape[1])
    f, m, w, out = fixed[b, voxels], warped[b, voxels], weight[b, voxels], grad_warped[b, voxels]
    grad_counts = grad_output[b]
    for n in range(len(f)):
        if w[n] == 0 or m[n] < 0 or m[n] > 1:
            out[n] = 0
            continue
        i, fixed_weights, _ = _evaluate_window(f[n], len(grad_counts))
        j, _, warped_derivatives = _evaluate_window(m[n], len(grad_counts))
        total = float32(0)
        for p in range(4):
            for q in range(4):
                total += fixed_weights[p] * warped_derivatives[q] * grad_counts[np.uint64(i + p), np.uint64(j + q)]
        out[n] = w[n] * total
