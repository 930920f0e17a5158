"""CPU kernels of the separable filter and of the local correlation, which shares its passes.

Volumes are processed plane by plane, within the CPU cache. A plane is padded by the filter radius, which turns the
passes along its two axes into long, flat, vectorized loops, however short its rows are. `taps` is the tuple of the
three axes' filters; f, m and w are flat planes of the fixed image, the warped image and the weight.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numba import boolean, float32, int64, types
from numpy import uint64
from torch import Tensor
from torch.autograd.function import once_differentiable

from transmorph.ops.kernels import (
    allocate_buffer,
    compile_helper,
    compile_kernel,
    compile_subroutine,
    to_kernel_argument,
)
from transmorph.ops.vjp import ValueAndVjp

if TYPE_CHECKING:
    from transmorph.ops.correlation import CorrelationWindow

Array = np.ndarray
TapArrays = tuple[Array, Array, Array]
_VECTOR = float32[::1]


def apply_separable_filter(volume: Tensor, taps: Sequence[tuple[float, ...]], replicate: bool) -> Tensor:
    """Convolve a volume with one symmetric filter per spatial axis, without a gradient.

    Args:
        volume: (B, C, I, J, K).
        taps: the filter of each axis, from its centre outwards.
        replicate: whether the border is replicated; otherwise it is zero-padded.

    Returns:
        (B, C, I, J, K).
    """
    out = allocate_buffer(*volume.shape)
    _filter_plane(volume.shape[:3].numel(), volume.contiguous(), _pack_taps(*taps), replicate, out)
    return out


@lru_cache(1024)
def _pack_taps(*taps: tuple[float, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(np.array(axis_taps, np.float32)) for axis_taps in taps)


@compile_subroutine(_VECTOR, _VECTOR, _VECTOR, int64[::1])
def _sum_taps(out: Array, taps: Array, source: Array, starts: Array) -> None:
    """Sum the segments of `source` that begin at `starts`, weighted by symmetric taps, two tap pairs per pass."""
    radius, size = len(taps) - 1, len(out)
    center, tap0 = source[starts[radius] :], taps[0]
    if radius == 0:
        for x in range(size):
            out[x] = tap0 * center[x]
    for inner in range(1, radius + 1, 2):
        outer = min(inner + 1, radius)
        left1, right1 = source[starts[radius - inner] :], source[starts[radius + inner] :]
        left2, right2 = source[starts[radius - outer] :], source[starts[radius + outer] :]
        tap1, tap2 = taps[inner], taps[outer] if outer > inner else float32(0)
        if inner == 1:
            for x in range(size):
                out[x] = tap0 * center[x] + tap1 * (left1[x] + right1[x]) + tap2 * (left2[x] + right2[x])
        else:
            for x in range(size):
                out[x] += tap1 * (left1[x] + right1[x]) + tap2 * (left2[x] + right2[x])


@compile_helper
def _copy_block(out: Array, t: uint64, source: Array, s: uint64) -> None:
    """Copy 8 values from index s to index t. Reads before writes, at unsigned indices, compile to one vector move."""
    values = source[s], source[s + uint64(1)], source[s + uint64(2)], source[s + uint64(3)]
    upper = source[s + uint64(4)], source[s + uint64(5)], source[s + uint64(6)], source[s + uint64(7)]
    for offset in range(4):
        out[t + uint64(offset)], out[t + uint64(offset + 4)] = values[offset], upper[offset]


@compile_subroutine(_VECTOR, int64, _VECTOR, int64, int64, int64)
def _copy_rows(out: Array, out_stride: int, source: Array, source_stride: int, rows: int, columns: int) -> None:
    """Copy rows between flat arrays. LLVM's own vector loop would leave up to 31 columns to a scalar loop."""
    for j in range(rows):
        start, source_start = j * out_stride, j * source_stride
        if columns < 8:
            for k in range(columns):
                out[uint64(start + k)] = source[uint64(source_start + k)]
            continue
        for block in range((columns - 1) // 8):
            _copy_block(out, uint64(start + 8 * block), source, uint64(source_start + 8 * block))
        _copy_block(out, uint64(start + columns - 8), source, uint64(source_start + columns - 8))


@compile_subroutine(_VECTOR, int64, types.UniTuple(_VECTOR, 3), boolean, float32[:, ::1], int64[::1])
def _filter_in_plane(plane: Array, rows: int, taps: TapArrays, replicate: bool, scratch: Array, starts: Array) -> None:
    """Filter a flat plane in place along its two axes. It overwrites `scratch` and `starts`."""
    radius_j, radius_k, columns = len(taps[1]) - 1, len(taps[2]) - 1, len(plane) // rows
    width, padded, filtered = columns + 2 * radius_k, scratch[0], scratch[1]
    top, bottom = radius_j * width, (radius_j + rows - 1) * width
    _copy_rows(padded[top + radius_k :], width, plane, columns, rows, columns)
    for k in range(radius_k):
        for j in range(rows):
            first, last = plane[uint64(j * columns)], plane[uint64((j + 1) * columns - 1)]
            padded[uint64(top + j * width + k)] = first if replicate else float32(0)
            padded[uint64(top + (j + 1) * width - 1 - k)] = last if replicate else float32(0)
    for source_start, start in ((top, 0), (bottom, bottom + width)):
        if replicate:
            _copy_rows(padded[start:], width, padded[source_start:], 0, radius_j, width)
        else:
            for x in range(top):
                padded[uint64(start + x)] = 0
    for axis in range(1, 3):
        out, source = (filtered, padded) if axis == 1 else (padded, filtered)
        stride, size = (width, rows * width) if axis == 1 else (1, rows * width - 2 * radius_k)
        for offset in range(2 * len(taps[axis]) - 1):
            starts[offset] = offset * stride
        _sum_taps(out[:size], taps[axis], source, starts)
    _copy_rows(plane, columns, padded, width, rows, columns)


@compile_helper
def _allocate_scratch(shape: tuple[int, ...], taps: TapArrays) -> tuple[Array, Array]:
    """Return two padded planes, and room for the `starts` of `_sum_taps` along any axis."""
    planes = np.empty((2, (shape[-2] + 2 * len(taps[1])) * (shape[-1] + 2 * len(taps[2]))), np.float32)
    return planes, np.empty(2 * (len(taps[0]) + len(taps[1]) + len(taps[2])), np.int64)


@compile_subroutine(float32[:, :, ::1], int64, _VECTOR, boolean, int64[::1], _VECTOR)
def _filter_across_planes(volume: Array, i: int, taps: Array, replicate: bool, starts: Array, out: Array) -> None:
    """Filter an (I, J, K) volume along its first axis, and write plane `i` to the flat `out`."""
    planes, radius, size, source = len(volume), len(taps) - 1, len(out), volume.reshape(-1)
    if replicate or radius <= i < planes - radius:
        for offset in range(2 * radius + 1):
            starts[offset] = min(max(i + offset - radius, 0), planes - 1) * size
        _sum_taps(out, taps, source, starts)
    else:
        for x in range(size):
            out[x] = 0
        for neighbor in range(max(i - radius, 0), min(i + radius + 1, planes)):
            tap, plane = taps[abs(neighbor - i)], source[neighbor * size :]
            for x in range(size):
                out[x] += tap * plane[x]


@compile_kernel
def _filter_plane(task: int, volume: Array, taps: TapArrays, replicate: bool, out: Array) -> None:
    channel, i = divmod(task, volume.shape[2])
    b, c = divmod(channel, volume.shape[1])
    plane, (scratch, starts) = out[b, c, i].reshape(-1), _allocate_scratch(volume.shape, taps)
    _filter_across_planes(volume[b, c], i, taps[0], replicate, starts, plane)
    _filter_in_plane(plane, volume.shape[3], taps, replicate, scratch, starts)


def compute_correlation_vjp(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: "CorrelationWindow"
) -> ValueAndVjp:
    """Compute the weighted sum of local correlation scores and its vector-Jacobian product.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K), or None. A batch size of 1 broadcasts.
        window: the window and the definition of the score.

    Returns:
        The sums (B, C), and the function from their gradient to that of `warped`.
    """
    inputs = fixed.contiguous(), warped.contiguous(), weight, window
    totals, terms = _compute_correlation(*inputs)
    return totals, partial(_compute_warped_gradient, *inputs, terms)


class LocalCorrelation(torch.autograd.Function):
    """Maps the arguments of `compute_correlation_vjp`, with contiguous images, to the sums (B, C)."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, warped: Tensor, weight: Tensor | None, window: "CorrelationWindow") -> Tensor:
        totals, terms = _compute_correlation(fixed, warped, weight, window)
        ctx.save_for_backward(fixed, warped, weight, terms)
        ctx.window = window
        return totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        fixed, warped, weight, terms = ctx.saved_tensors
        grad_fixed = grad_warped = None
        if ctx.needs_input_grad[0]:  # The score is symmetric, so the images can be swapped.
            _, fixed_vjp = compute_correlation_vjp(warped, fixed.expand_as(warped), weight, ctx.window)
            grad_fixed = fixed_vjp(grad_output).sum_to_size(fixed.shape)
        if ctx.needs_input_grad[1]:
            grad_warped = _compute_warped_gradient(fixed, warped, weight, ctx.window, terms, grad_output)
        return grad_fixed, grad_warped, None, None


def _compute_correlation(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: "CorrelationWindow"
) -> tuple[Tensor, Tensor]:
    """Return the sums (B, C) and the terms (B, 3 * C, I, J, K) of the gradient."""
    batch_size, channel_count, *shape = warped.shape
    totals = np.empty((batch_size, channel_count, shape[0]))
    terms = allocate_buffer(batch_size, 3 * channel_count, *shape)
    taps, settings = _pack_window(window, tuple(shape))
    slab_count = _select_slab_count(batch_size * channel_count, shape[0], window.radii[0], torch.get_num_threads())
    task_count = batch_size * channel_count * slab_count
    _correlate_slab(task_count, fixed, warped, to_kernel_argument(weight), taps, settings, totals, terms, slab_count)
    return torch.from_numpy(totals.sum(-1).astype(np.float32)), terms


def _compute_warped_gradient(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: "CorrelationWindow", terms: Tensor, grad: Tensor
) -> Tensor:
    out, (taps, _) = allocate_buffer(*warped.shape), _pack_window(window, tuple(warped.shape[2:]))
    task_count = out.shape[:3].numel()
    _backpropagate_plane(task_count, fixed, warped, to_kernel_argument(weight), taps, terms, grad.contiguous(), out)
    return out


@lru_cache(256)
def _select_slab_count(volume_count: int, planes: int, radius: int, thread_count: int) -> int:
    """Return the number of slabs per volume with which the busiest thread filters the fewest planes."""

    def count_planes(slab_count: int) -> float:
        overlap = 2 * radius * (slab_count - 1)
        return math.ceil(volume_count * slab_count / thread_count) * (planes + overlap) / slab_count

    return min(range(1, min(thread_count, planes) + 1), key=count_planes)


@lru_cache(256)
def _pack_window(window: "CorrelationWindow", shape: tuple[int, ...]) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the taps, and the settings of `_score_plane`."""
    settings = window.get_min_count(shape), window.variance_offset, window.epsilon, window.signed
    packed_settings = torch.from_numpy(np.array([*settings, window.covariance_offset], np.float32))
    return _pack_taps(*window.get_taps(shape)), packed_settings


@compile_helper
def _compute_product(f: Array, m: Array, w: Array, index: int, out: Array) -> None:
    """Compute entry `index` of (w, w f, w m, w f f, w m m, w f m)."""
    first, second = (m if index in (2, 4) else f), (f if index == 3 else m)
    if index == 0:
        for x in range(len(out)):
            out[x] = w[x]
    elif index < 3:
        for x in range(len(out)):
            out[x] = w[x] * first[x]
    else:
        for x in range(len(out)):
            out[x] = w[x] * first[x] * second[x]


@compile_helper
def _score_plane(sums: Array, w: Array, settings: Array, a: Array, b: Array, c: Array) -> np.float32:
    """Sum a plane's weighted scores, and write a, b and c: a window adds w (a f + b m + c) to the gradient."""
    min_count, variance_offset, epsilon = settings[0], settings[1], settings[2]
    signed, covariance_offset = settings[3] > 0, settings[4]
    sum_w, sum_f, sum_m, sum_ff, sum_mm, sum_fm = sums[0], sums[1], sums[2], sums[3], sums[4], sums[5]
    zero, one, two = float32(0), float32(1), float32(2)
    total = zero
    for x in range(len(w)):
        inverse_count = one / max(sum_w[x], min_count)
        mean_f, mean_m = sum_f[x] * inverse_count, sum_m[x] * inverse_count
        covariance = sum_fm[x] * inverse_count - mean_f * mean_m + covariance_offset
        variance_f = max(sum_ff[x] * inverse_count - mean_f * mean_f, zero) + variance_offset
        raw_variance_m = sum_mm[x] * inverse_count - mean_m * mean_m
        reciprocal = one / (variance_f * (max(raw_variance_m, zero) + variance_offset) + epsilon)
        ratio = (abs(covariance) if signed else covariance) * reciprocal
        score = covariance * ratio
        scale = two * w[x] * inverse_count if abs(score) <= one else zero
        grad_covariance = scale * ratio
        grad_variance = -scale * score * variance_f * reciprocal if raw_variance_m >= zero else zero
        a[x], b[x], c[x] = grad_covariance, grad_variance, -(grad_covariance * mean_f + grad_variance * mean_m)
        total += w[x] * (one if score > one else -one if score < -one else score)
    return total


@compile_helper
def _get_weight_plane(weight: Array, b: int, i: int, size: int) -> Array:
    """Return flat plane `i` of batch entry `b`; `size` ones if there is no weight."""
    if len(weight):
        return weight[b % len(weight), 0, i].reshape(-1)
    ones = np.empty(size, np.float32)
    for x in range(size):
        ones[x] = 1
    return ones


@compile_kernel
def _correlate_slab(
    task: int,
    fixed: Array,
    warped: Array,
    weight: Array,
    taps: TapArrays,
    settings: Array,
    totals: Array,
    terms: Array,
    slab_count: int,
) -> None:
    """Slide the window through one slab of one channel, with the in-plane sums of its planes in a ring buffer.

    `totals` (B, C, I) receives the sum of each plane's scores.
    """
    channel, slab = divmod(task, slab_count)
    b, c = divmod(channel, warped.shape[1])
    planes, rows, columns = warped.shape[2:]
    start, stop = planes * slab // slab_count, planes * (slab + 1) // slab_count
    radius, size = len(taps[0]) - 1, rows * columns
    span = 2 * radius + 1
    ring_buffer, sums = np.empty((6, span * size), np.float32), np.empty((6, size), np.float32)
    scratch, starts = _allocate_scratch(warped.shape, taps)
    for head in range(start - radius, stop + radius):
        slot, i = (head + span) % span * size, head - radius
        if 0 <= head < planes:
            f, m = fixed[b % len(fixed), c, head].reshape(-1), warped[b, c, head].reshape(-1)
            w = _get_weight_plane(weight, b, head, size)
            for index in range(6):
                plane = ring_buffer[index, slot : slot + size]
                _compute_product(f, m, w, index, plane)
                _filter_in_plane(plane, rows, taps, False, scratch, starts)
        else:
            for index in range(6):
                ring_buffer[index, slot : slot + size] = 0
        if i >= start:
            for offset in range(span):
                starts[offset] = (head + 1 + offset + span) % span * size
            for index in range(6):
                _sum_taps(sums[index], taps[0], ring_buffer[index], starts)
            out = terms[b, 3 * c : 3 * c + 3].reshape(3, planes, size)
            w = _get_weight_plane(weight, b, i, size)
            totals[b, c, i] = _score_plane(sums, w, settings, out[0, i], out[1, i], out[2, i])


@compile_kernel
def _backpropagate_plane(
    task: int, fixed: Array, warped: Array, weight: Array, taps: TapArrays, terms: Array, grad_output: Array, out: Array
) -> None:
    channel, i = divmod(task, warped.shape[2])
    b, c = divmod(channel, warped.shape[1])
    f, m, target = fixed[b % len(fixed), c, i].reshape(-1), warped[b, c, i].reshape(-1), out[b, c, i].reshape(-1)
    sums, (scratch, starts) = np.empty((3, len(target)), np.float32), _allocate_scratch(warped.shape, taps)
    for index in range(3):
        _filter_across_planes(terms[b, 3 * c + index], i, taps[0], False, starts, sums[index])
        _filter_in_plane(sums[index], warped.shape[3], taps, False, scratch, starts)
    w, scale = _get_weight_plane(weight, b, i, len(target)), grad_output[b, c]
    coefficient_f, coefficient_m, constant = sums[0], sums[1], sums[2]
    for x in range(len(target)):
        target[x] = scale * w[x] * (coefficient_f[x] * f[x] + coefficient_m[x] * m[x] + constant[x])
