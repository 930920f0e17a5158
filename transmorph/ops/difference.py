"""The weighted sum of squared differences (SSD)."""

from functools import partial

from torch import Tensor

from transmorph.ops import cuda
from transmorph.ops.cpu import similarity_kernels
from transmorph.ops.kernels import can_use_kernels, can_use_triton
from transmorph.ops.vjp import ValueAndVjp, compute_vjp


def compute_squared_difference(fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
    """Sum the weighted squared differences over the voxels.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K), or None. A batch size of 1 broadcasts.

    Returns:
        (B, C).
    """
    if weight is None:
        return (fixed - warped).square().sum((2, 3, 4))
    has_other_gradients = fixed.requires_grad or weight.requires_grad
    if can_use_kernels(fixed, warped, weight) and not has_other_gradients:
        return similarity_kernels.SquaredDifference.apply(fixed, warped, weight)
    if can_use_triton(fixed, warped, weight) and not has_other_gradients:
        return cuda.difference.compute_squared_difference(fixed, warped, weight)[0]
    return ((fixed - warped).square() * weight).sum((2, 3, 4))


def compute_difference_vjp(fixed: Tensor, warped: Tensor, weight: Tensor | None) -> ValueAndVjp:
    """Compute `compute_squared_difference` and its vector-Jacobian product with respect to `warped`.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).
        weight: (B, 1, I, J, K), or None. A batch size of 1 broadcasts.

    Returns:
        The sums (B, C), and the function from their gradient to that of `warped`.
    """
    if weight is not None and can_use_kernels(fixed, warped, weight):
        return similarity_kernels.compute_difference_vjp(fixed, warped, weight)
    if weight is not None and can_use_triton(fixed, warped, weight):
        sums, residuals = cuda.difference.compute_squared_difference(fixed.detach(), warped.detach(), weight.detach())
        return sums, partial(cuda.difference.compute_difference_gradient, residuals)
    return compute_vjp(lambda image: compute_squared_difference(fixed, image, weight), warped)
