"""Fused 2x upsampling and convolution on the CPU, without materializing the upsampled volume.

Channel mixing commutes with upsampling and with translation. So each of the 27 taps mixes its channels on the coarse
grid, at an eighth of the cost; then, axis by axis, three taps are upsampled, offset and summed in one pass.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from transmorph.ops.cpu.conv_slabs import compute_slab_ranges
from transmorph.ops.kernels import allocate_buffer, compile_kernel

Array = np.ndarray
_TERM_COUNT = 6  # 3 taps, each interpolated from 2 coarse voxels


class UpsampledConvolution(torch.autograd.Function):
    """Adds the convolution of the upsampled `coarse` in place to a channels-last `out`, which defines the shape."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, out: Tensor, coarse: Tensor, weight: Tensor, zero_padded: bool) -> Tensor:
        # Rows are ordered (tap K, tap J, tap I, output channel), so that each pass reduces the outermost tap.
        matrix = weight.permute(4, 3, 2, 0, 1).flatten(0, 3)
        passes = _UpsamplingPasses(coarse, out, zero_padded)
        for source, target in zip(coarse.movedim(1, -1), out.movedim(1, -1), strict=True):
            for start, stop in passes.slab_ranges:
                torch.mm(source[start:stop].flatten(0, 2), matrix.T, out=passes.get_tap_buffer(start, stop))
                passes.process_slab(start, stop, target, adjoint=False)
        ctx.mark_dirty(out)
        ctx.save_for_backward(coarse, matrix)
        ctx.zero_padded = zero_padded
        return out

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        coarse, matrix = ctx.saved_tensors
        passes = _UpsamplingPasses(coarse, grad_output, ctx.zero_padded)
        coarse, grad_output = coarse.movedim(1, -1), grad_output.movedim(1, -1).contiguous()
        grad_coarse, grad_matrix = allocate_buffer(*coarse.shape), allocate_buffer(*matrix.shape).zero_()
        for source, grad_source, grad_target in zip(coarse, grad_coarse, grad_output, strict=True):
            for start, stop in passes.slab_ranges:
                passes.process_slab(start, stop, grad_target, adjoint=True)
                grad_taps = passes.get_tap_buffer(start, stop)
                torch.mm(grad_taps, matrix, out=grad_source[start:stop].flatten(0, 2))
                grad_matrix.addmm_(grad_taps.T, source[start:stop].flatten(0, 2))
        grad_weight = grad_matrix.unflatten(0, (3, 3, 3, -1)).permute(3, 4, 2, 1, 0)
        return grad_output.movedim(-1, 1), grad_coarse.movedim(-1, 1), grad_weight, None


class _UpsamplingPasses:
    """The three per-axis passes between a slab of coarse tap responses and the fine volume, with their buffers."""

    def __init__(self, coarse: Tensor, fine: Tensor, zero_padded: bool) -> None:
        self.coarse_shape, self.fine_shape, self.zero_padded = coarse.shape[2:], fine.shape[2:], zero_padded
        (planes, j, k), (_, fine_j, fine_k), channels = self.coarse_shape, self.fine_shape, fine.shape[1]
        self.slab_ranges = compute_slab_ranges(planes, j * k * 7 * channels)
        shapes = (j, k, 27 * channels), (j, fine_k, 9 * channels), (fine_j, fine_k, 3 * channels)
        self.buffers = [allocate_buffer(self.slab_ranges[0][1], *shape) for shape in shapes]

    def get_tap_buffer(self, start: int, stop: int) -> Tensor:
        """Return the tap responses (voxels, 27 * C) of the coarse planes `start:stop`."""
        return self.buffers[0][: stop - start].flatten(0, 2)

    def process_slab(self, start: int, stop: int, fine: Tensor, adjoint: bool) -> None:
        """Upsample the tap buffer and add it to `fine` (I, J, K, C); the adjoint fills the tap buffer from `fine`."""
        arrays = [buffer.numpy()[: stop - start] for buffer in self.buffers] + [fine.detach().numpy()]
        for axis in (0, 1, 2) if adjoint else (2, 1, 0):
            lengths = self.coarse_shape[axis], self.fine_shape[axis]
            span = (start, stop) if axis == 0 else (0, lengths[0])
            support, *terms = _compute_terms(*lengths, self.zero_padded, *span, adjoint)
            source, target = arrays[2 - axis], arrays[3 - axis][support if axis == 0 else slice(None)]
            outer_size, width = int(np.prod(source.shape[:axis])), target.shape[-1]
            source = source.reshape(outer_size, source.shape[axis], -1, 3, width)
            target = target.reshape(outer_size, target.shape[axis], -1, 1, width)
            if adjoint:
                source, target = target, source
            _sum_terms(outer_size * target.shape[1], source, target, *terms, axis == 0 and not adjoint)


@lru_cache(maxsize=1024)
def _compute_terms(
    coarse_length: int, fine_length: int, zero_padded: bool, start: int, stop: int, adjoint: bool
) -> tuple[slice, Array, Array, Array]:
    """Return the fine voxels that depend on coarse voxels `start:stop` of an axis, and the terms of `_sum_terms`."""
    position = np.clip(np.arange(fine_length) / 2 - 0.25, 0, coarse_length - 1)
    upsampling = np.maximum(1 - np.abs(position[:, None] - np.arange(start, stop)), 0)
    padded = np.pad(upsampling, ((1, 1), (0, 0)), "constant" if zero_padded else "edge")
    support = slice(max(2 * start - 2, 0), 2 * stop + 2)
    matrix = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=0)[support, None]  # (fine, 1, coarse, tap)
    matrix = matrix.transpose(2, 3, 0, 1) if adjoint else matrix
    rows = matrix.reshape(*matrix.shape[:2], -1)
    # On very short axes the unused terms repeat the last voxel with zero weight.
    order = np.argsort(-np.pad(rows, ((0, 0), (0, 0), (0, _TERM_COUNT))), kind="stable")[..., :_TERM_COUNT].copy()
    index = np.minimum(order, rows.shape[-1] - 1)
    weights = np.take_along_axis(rows, index, -1) * (index == order)
    voxels, taps = np.divmod(index, matrix.shape[-1])
    return support, voxels.astype(np.uint32), taps.astype(np.uint32), np.ascontiguousarray(weights, np.float32)


@compile_kernel
def _sum_terms(
    task: int, source: Array, target: Array, voxels: Array, taps: Array, weights: Array, accumulate: bool
) -> None:
    """target[a, i, b, t] = the sum over n of weights[i, t, n] * source[a, voxels[i, t, n], b, taps[i, t, n]]."""
    _, length, inner_size, tap_count, width = target.shape
    a, i = divmod(task, length)
    for t in range(tap_count):
        v0, v1, v2, v3, v4, v5 = voxels[i, t]
        t0, t1, t2, t3, t4, t5 = taps[i, t]
        w0, w1, w2, w3, w4, w5 = weights[i, t]
        for b in range(inner_size):
            for c in range(width):
                value = w0 * source[a, v0, b, t0, c] + w1 * source[a, v1, b, t1, c]
                value += w2 * source[a, v2, b, t2, c] + w3 * source[a, v3, b, t3, c]
                value += w4 * source[a, v4, b, t4, c] + w5 * source[a, v5, b, t5, c]
                target[a, i, b, t, c] = target[a, i, b, t, c] + value if accumulate else value
