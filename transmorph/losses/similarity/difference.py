"""Similarities based on intensity differences."""

from torch import Tensor

from transmorph.losses.base import (
    Similarity,
    compute_mean_and_gradient,
    compute_weighted_mean,
    scale_residuals,
    sum_weights,
)
from transmorph.ops.difference import compute_difference_vjp, compute_squared_difference


class MSE(Similarity):
    """The mean squared difference, in squared intensity units; 0 at best."""

    pointwise = least_squares = True

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        return (compute_squared_difference(fixed, warped, weight) / sum_weights(warped, weight)).mean(1)

    def compute_value_and_gradient(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        return compute_mean_and_gradient(compute_difference_vjp(fixed, warped, weight), warped, weight)

    def residuals(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        return scale_residuals(warped - fixed, weight)


class SAD(Similarity):
    """The mean absolute difference, in intensity units; 0 at best. It is more robust to outliers than `MSE`."""

    pointwise = True

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        return compute_weighted_mean((warped - fixed).abs(), weight).mean(1)
