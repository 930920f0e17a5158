"""Joint intensity histograms of two images with values in [0, 1]: Parzen-window, partial-volume and continuous."""

import functools
from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from transmorph.ops import cuda
from transmorph.ops.cpu import similarity_kernels
from transmorph.ops.kernels import can_use_kernels, can_use_triton
from transmorph.ops.vjp import ValueAndVjp, compute_vjp
from transmorph.runtime.device import copy_to_device
from transmorph.runtime.precision import disable_autocast

ParzenWindow = Literal["bspline", "gaussian"]
_REFERENCE_BLOCK_SIZE = 1 << 20  # Voxels whose per-bin weights the reference implementation holds at a time.
_MIN_GAUSSIAN_EXPONENT = -30  # Keeps the tail of the window above the denormal numbers, which are slow.
_SIMPLEX_SAMPLE_COUNT = 13


def compute_joint_histogram(
    fixed: Tensor, warped: Tensor, weight: Tensor, bins: int, parzen: ParzenWindow = "bspline"
) -> Tensor:
    """Compute a differentiable joint histogram with Parzen windows.

    Args:
        fixed: intensities (B, N), which are clamped to [0, 1].
        warped: intensities (B, N), likewise.
        weight: (B, N).
        bins: the number of bins per image.
        parzen: `bspline` is a cubic B-spline over four bins, with one padding bin at each end; `gaussian` covers all
            bins, with a standard deviation of one bin.

    Returns:
        Weighted counts (B, fixed bins, warped bins).
    """
    if parzen == "bspline" and can_use_kernels(fixed, warped, weight) and not weight.requires_grad:
        return similarity_kernels.JointHistogram.apply(
            fixed.contiguous(), warped.contiguous(), weight.contiguous(), bins
        )
    if _can_use_triton(fixed, warped, weight, bins, parzen) and not weight.requires_grad:
        return cuda.histogram.compute_joint_histogram(fixed, warped, weight, bins)
    if fixed.numel() <= _REFERENCE_BLOCK_SIZE:
        return _compute_block_histogram(fixed, warped, weight, bins, parzen)
    axis = 1 if fixed.shape[1] > len(fixed) else 0
    step = max(_REFERENCE_BLOCK_SIZE // fixed.shape[1 - axis], 1)
    blocks = zip(*(tensor.split(step, axis) for tensor in (fixed, warped, weight)), strict=True)
    recompute = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    histograms = [recompute(_compute_block_histogram, *block, bins, parzen) for block in blocks]
    return torch.stack(histograms).sum(0) if axis else torch.cat(histograms)


def compute_histogram_vjp(
    fixed: Tensor, warped: Tensor, weight: Tensor, bins: int, parzen: ParzenWindow = "bspline"
) -> ValueAndVjp:
    """Compute `compute_joint_histogram` and its vector-Jacobian product with respect to `warped`.

    Args:
        fixed: intensities (B, N), which are clamped to [0, 1].
        warped: intensities (B, N), likewise.
        weight: (B, N).
        bins: the number of bins per image.
        parzen: the Parzen window.

    Returns:
        The counts (B, bins, bins), and the function from their gradient to that of `warped`.
    """
    if parzen == "bspline" and can_use_kernels(fixed, warped, weight):
        return similarity_kernels.compute_histogram_vjp(fixed, warped, weight, bins)
    if _can_use_triton(fixed, warped, weight, bins, parzen):
        inputs = fixed.detach(), warped.detach(), weight.detach()
        counts = cuda.histogram.compute_joint_histogram(*inputs, bins)
        return counts, functools.partial(cuda.histogram.compute_histogram_gradient, *inputs)
    return compute_vjp(lambda values: compute_joint_histogram(fixed, values, weight, bins, parzen), warped)


def _can_use_triton(fixed: Tensor, warped: Tensor, weight: Tensor, bins: int, parzen: ParzenWindow) -> bool:
    return parzen == "bspline" and can_use_triton(fixed, warped, weight) and bins <= cuda.histogram.MAX_BINS


def evaluate_cubic_window(distance: Tensor) -> Tensor:
    """Evaluate the cubic B-spline.

    Args:
        distance: non-negative distances from its centre, in bins.

    Returns:
        Weights of the same shape.
    """
    return ((2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3) / 6


def _compute_block_histogram(fixed: Tensor, warped: Tensor, weight: Tensor, bins: int, parzen: ParzenWindow) -> Tensor:
    centers = torch.arange(bins, device=fixed.device, dtype=fixed.dtype)

    def compute_bin_weights(values: Tensor) -> Tensor:
        values = values.clamp(0, 1)[..., None]
        if parzen == "gaussian":
            return torch.softmax(
                (-0.5 * (values * (bins - 1) - centers) ** 2).clamp(min=_MIN_GAUSSIAN_EXPONENT), dim=-1
            )
        return evaluate_cubic_window((values * (bins - 3) + 1 - centers).abs())

    with disable_autocast(fixed):
        return (compute_bin_weights(fixed) * weight[..., None]).mT @ compute_bin_weights(warped)


def compute_partial_volume_histogram(
    fixed: Tensor, moving: Tensor, points: Tensor, weight: Tensor, bins: int
) -> Tensor:
    """Compute a joint histogram by partial-volume interpolation (Maes et al., 1997).

    Each fixed sample is paired with the moving voxels around its point, by their trilinear weights, so that no new
    intensities arise.

    Args:
        fixed: intensities (C, N).
        moving: intensities (C, I, J, K).
        points: (3, N), in voxel coordinates of `moving`. The result is differentiable with respect to them.
        weight: (N,).
        bins: the number of equal bins per image.

    Returns:
        Weighted counts (C, fixed bins, moving bins), in float64.
    """
    corners = [(torch.zeros_like(weight, dtype=torch.int64), weight)]
    for coordinates, length in zip(points, moving.shape[1:], strict=True):
        if length > 1:
            x = coordinates.clamp(0, length - 1)
            cell = x.detach().floor().clamp(max=length - 2)
            taps = (cell.long(), 1 - (x - cell)), (cell.long() + 1, x - cell)
            corners = [(index * length + offset, mass * tap) for index, mass in corners for offset, tap in taps]
    row_starts, values = _quantize(fixed, bins) * bins, moving.flatten(1)
    return _accumulate_bins(((row_starts + _quantize(values[:, index], bins), mass) for index, mass in corners), bins)


def compute_continuous_histogram(fixed: Tensor, warped: Tensor, weight: Tensor, bins: int) -> Tensor:
    """Compute the joint histogram of two images that are piecewise linear on triangles or tetrahedra.

    The weight of a simplex is distributed over its intensity pairs in proportion to their area or volume.

    Args:
        fixed: intensities (C, V, N) at the V vertices of N simplices.
        warped: intensities (C, V, N).
        weight: (N,).
        bins: the number of equal bins per image.

    Returns:
        Weighted counts (C, fixed bins, warped bins), in float64.
    """
    samples = copy_to_device(_compute_simplex_samples(fixed.shape[1]), fixed.device, fixed.dtype)
    indices = _quantize(samples @ fixed, bins) * bins + _quantize(samples @ warped, bins)
    return _accumulate_bins([(indices, weight / _SIMPLEX_SAMPLE_COUNT)], bins)


@functools.cache
def _compute_simplex_samples(vertex_count: int) -> np.ndarray:
    """Return barycentric coordinates that cover a simplex uniformly: a rank-1 lattice, mapped from the unit cube."""
    generator = (1, 5, 3)[: vertex_count - 1]
    lattice = (np.arange(_SIMPLEX_SAMPLE_COUNT)[:, None] + 0.5) / _SIMPLEX_SAMPLE_COUNT * generator % 1
    # The powers give the order statistics of a uniform point without sorting, which preserves the low discrepancy.
    order_statistics = np.cumprod(lattice ** (1 / np.arange(vertex_count - 1, 0, -1)), axis=1)
    return -np.diff(order_statistics, prepend=1, append=0)


def _quantize(values: Tensor, bins: int) -> Tensor:
    return (values * bins).clamp_(0, bins - 1).long()


def _accumulate_bins(entries: Iterable[tuple[Tensor, Tensor]], bins: int) -> Tensor:
    """Sum pairs of flat bin indices (C, ..., N) and weights (N,) into (C, bins, bins)."""
    histograms = [
        weight.new_zeros(len(indices), bins * bins, dtype=torch.float64).scatter_add(
            1, indices.flatten(1), weight.double().expand_as(indices).flatten(1)
        )
        for indices, weight in entries
    ]
    return torch.stack(histograms).sum(0).view(-1, bins, bins)
