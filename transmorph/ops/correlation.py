"""Local normalized cross-correlation: the squared correlation coefficient in a box window around every voxel."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from transmorph.ops import cuda
from transmorph.ops.cpu import filter_kernels
from transmorph.ops.filter import FilterTaps, apply_separable_filter
from transmorph.ops.kernels import can_use_kernels, can_use_triton
from transmorph.ops.vjp import ValueAndVjp, compute_vjp

_MIN_WINDOW_WEIGHT = 1e-3  # voxels


class CorrelationWindow(NamedTuple):
    """The parameters of the score cov² / (var_fixed var_warped + epsilon), which is clamped to [-1, 1].

    Attributes:
        radii: the radius of the window along each axis, in voxels.
        signed: whether the score keeps the sign of the covariance.
        variance_offset: added to both variances.
        epsilon: added to the denominator.
        zero_padded: whether voxels outside the image count as zeros; otherwise the window is truncated at the border.
        covariance_offset: added to the covariance.
    """

    radii: tuple[int, ...]
    signed: bool
    variance_offset: float
    epsilon: float
    zero_padded: bool
    covariance_offset: float = 0.0

    def get_taps(self, shape: tuple[int, ...]) -> list[FilterTaps]:
        """Return the box filter that sums over the window.

        Args:
            shape: (I, J, K) of the images.

        Returns:
            The taps of each axis.
        """
        return [(1.0,) * (radius + 1 if length > 1 else 1) for radius, length in zip(self.radii, shape, strict=True)]

    def get_min_count(self, shape: tuple[int, ...]) -> float:
        """Return the lower bound on the weight by which a window's sums are divided.

        Args:
            shape: (I, J, K) of the images.

        Returns:
            The voxel count of the full window if `zero_padded`, and otherwise a small positive value.
        """
        if not self.zero_padded:
            return _MIN_WINDOW_WEIGHT
        return math.prod(2 * len(taps) - 1 for taps in self.get_taps(shape))


def compute_local_moments(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: CorrelationWindow
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the central second moments in the window around every voxel.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K) weights of the voxels in the window statistics, or None.
        window: the window, and the offsets that are added to the moments.

    Returns:
        The covariance, the variance of `fixed` and that of `warped`, which broadcast to (B, C, I, J, K).
    """
    shape = warped.shape[2:]
    weight = torch.ones_like(warped[:1, :1]) if weight is None else weight
    weighted_f, weighted_m = weight * fixed, weight * warped
    products = weight, weighted_f, weighted_m, weighted_f * fixed, weighted_m * warped, weighted_f * warped
    count, *sums = (apply_separable_filter(product, window.get_taps(shape), "zeros") for product in products)
    mean_f, mean_m, mean_ff, mean_mm, mean_fm = (total / count.clamp(min=window.get_min_count(shape)) for total in sums)
    covariance = mean_fm - mean_f * mean_m + window.covariance_offset
    variance_f = (mean_ff - mean_f * mean_f).clamp(min=0) + window.variance_offset
    variance_m = (mean_mm - mean_m * mean_m).clamp(min=0) + window.variance_offset
    return covariance, variance_f, variance_m


def compute_correlation_map(fixed: Tensor, warped: Tensor, weight: Tensor | None, window: CorrelationWindow) -> Tensor:
    """Compute the local correlation score at every voxel.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K) weights of the voxels in the window statistics, or None.
        window: the window and the definition of the score.

    Returns:
        (B, C, I, J, K).
    """
    covariance, variance_f, variance_m = compute_local_moments(fixed, warped, weight, window)
    numerator = covariance * (covariance.abs() if window.signed else covariance)
    return (numerator / (variance_f * variance_m + window.epsilon)).clamp(-1, 1)


def compute_local_correlation(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: CorrelationWindow
) -> Tensor:
    """Compute the weighted sum of `compute_correlation_map` over the voxels.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K), or None. A batch size of 1 broadcasts.
        window: the window and the definition of the score.

    Returns:
        (B, C).
    """
    has_constant_weight = weight is None or not weight.requires_grad
    if has_constant_weight and can_use_kernels(fixed, warped, weight):
        return filter_kernels.LocalCorrelation.apply(fixed.contiguous(), warped.contiguous(), weight, window)
    if has_constant_weight and can_use_triton(fixed, warped, weight):
        return _correlate_with_triton(fixed, warped, weight, window)[0]
    scores = compute_correlation_map(fixed, warped, weight, window)
    return (scores if weight is None else scores * weight).sum((2, 3, 4))


def compute_correlation_vjp(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: CorrelationWindow
) -> ValueAndVjp:
    """Compute `compute_local_correlation` and its vector-Jacobian product with respect to `warped`.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K), or None. A batch size of 1 broadcasts.
        window: the window and the definition of the score.

    Returns:
        The sums (B, C), and the function from their gradient to that of `warped`.
    """
    if can_use_kernels(fixed, warped, weight):
        return filter_kernels.compute_correlation_vjp(fixed, warped, weight, window)
    if can_use_triton(fixed, warped, weight):
        images = fixed.detach(), warped.detach(), None if weight is None else weight.detach()
        sums, terms = _correlate_with_triton(*images, window)
        return sums, partial(cuda.correlation.compute_correlation_gradient, *images, window.radii, terms)
    return compute_vjp(lambda image: compute_local_correlation(fixed, image, weight, window), warped)


def _correlate_with_triton(
    fixed: Tensor, warped: Tensor, weight: Tensor | None, window: CorrelationWindow
) -> tuple[Tensor, Tensor]:
    offsets = window.get_min_count(warped.shape[2:]), window.variance_offset, window.covariance_offset, window.epsilon
    return cuda.correlation.compute_correlation(fixed, warped, weight, window.radii, offsets, window.signed)
