"""Regularizers of displacement fields. A finite difference has the smaller mask weight of its two voxels."""

import itertools
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.losses.base import MIN_TOTAL_WEIGHT, Regulariser, to_3d_displacement, validate_displacement
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.warp import compose_displacements, view_as_volume

SMOOTHNESS_RANGE = (0.25, 20.0)
"""The factors on the regularization that the dense solver accepts, and that a conditioned network is trained for."""


def validate_smoothness(smoothness: object) -> float:
    """Reject a factor on the regularization that is outside `SMOOTHNESS_RANGE`.

    Args:
        smoothness: the option's value.

    Returns:
        The value as a float.
    """
    low, high = SMOOTHNESS_RANGE
    if not isinstance(smoothness, Real) or not low <= float(smoothness) <= high:
        raise InputError(f"smoothness must be a number from {low:g} to {high:g}, not {smoothness!r}. The default is 1.")
    return float(smoothness)


class Diffusion(Regulariser):
    """The mean squared forward difference, averaged over the axes."""

    def penalty(self, displacement: Tensor, weight: Tensor | None) -> Tensor:
        return _penalize_gradient(torch.square, displacement, weight)


class TotalVariation(Regulariser):
    """The mean absolute forward difference, averaged over the axes. It permits sliding motion between organs."""

    def penalty(self, displacement: Tensor, weight: Tensor | None) -> Tensor:
        return _penalize_gradient(torch.abs, displacement, weight)


class Bending(Regulariser):
    """The bending energy: the mean of u_xx² + 2 u_xy² + ... over voxels and components. It is 0 for affine fields.

    Args:
        central: apply central differences twice, at least two voxels from the border, as the paper does. They do
            not penalize a checkerboard pattern.
    """

    def __init__(self, central: bool = False) -> None:
        super().__init__()
        self.central = central

    @classmethod
    def paper(cls) -> "Bending":
        """Create the TransMorph paper's variant, with central differences."""
        return cls(central=True)

    def penalty(self, displacement: Tensor, weight: Tensor | None) -> Tensor:
        step, energy = 1 + self.central, 0 * displacement.sum()
        axes = [axis for axis in range(2, displacement.ndim) if displacement.shape[axis] > 2 * step]
        gradients = {axis: _compute_difference(displacement, weight, axis, step) for axis in axes}
        for i, j in itertools.combinations_with_replacement(axes, 2):
            curvature, mask = _compute_difference(*gradients[i], j, step)
            for axis in axes if self.central else ():
                length = displacement.shape[axis] - 4
                interior = axis, (curvature.shape[axis] - length) // 2, length
                curvature, mask = curvature.narrow(*interior), None if mask is None else mask.narrow(*interior)
            energy = energy + _compute_masked_mean(curvature.square(), mask) * ((1 if i == j else 2) / step**4)
        return energy


class JacobianPenalty(Regulariser):
    """The mean of max(least - det J, 0), where J is the Jacobian matrix of the deformation.

    Args:
        least: the smallest Jacobian determinant that is not penalized. A positive margin acts before the field folds.
    """

    def __init__(self, least: float = 0.1) -> None:
        super().__init__()
        if not 0 <= least < 1:
            raise InputError(f"least must be a Jacobian determinant in [0, 1), not {least}.")
        self.least = least

    def penalty(self, displacement: Tensor, weight: Tensor | None) -> Tensor:
        violation = (self.least - compute_jacobian_determinant(to_3d_displacement(displacement))).relu()
        return _compute_masked_mean(violation, None if weight is None else view_as_volume(weight))


class InverseConsistency(nn.Module):
    """The mean squared inverse consistency error of two displacement fields."""

    def forward(self, shift: Tensor, inverse: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the mean squared distance between x and its image under `shift` followed by `inverse`.

        Args:
            shift: the forward displacement field (B, len(S), *S), in voxels.
            inverse: the backward displacement field. Swap the two for the error in the opposite direction.
            mask: (B or 1, 1, *S), on the grid of `shift`.

        Returns:
            A scalar, in voxels squared.
        """
        displacement, weight = validate_displacement(self, shift, mask)
        if inverse.shape != displacement.shape:
            shapes = f"{tuple(displacement.shape)} and {tuple(inverse.shape)}"
            raise InputError(f"InverseConsistency takes two displacements of one shape, but got {shapes}.")
        return _compute_masked_mean(compose_displacements(inverse, displacement).square().sum(1, keepdim=True), weight)


def _compute_masked_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """Compute the scalar mean of (B, C, *S), weighting all samples equally regardless of their mask's size."""
    if weight is None:
        return values.mean()
    return torch.mean((values * weight).flatten(2).sum(2) / weight.flatten(2).sum(2).clamp(min=MIN_TOTAL_WEIGHT))


def _compute_difference(field: Tensor, weight: Tensor | None, axis: int, step: int = 1) -> tuple[Tensor, Tensor | None]:
    """Compute the differences of voxels that are `step` apart along `axis`, and their weights."""
    length = field.shape[axis] - step
    if weight is not None:
        weight = torch.minimum(weight.narrow(axis, step, length), weight.narrow(axis, 0, length))
    return field.narrow(axis, step, length) - field.narrow(axis, 0, length), weight


def _penalize_gradient(norm: Callable[[Tensor], Tensor], field: Tensor, weight: Tensor | None) -> Tensor:
    """Average the elementwise `norm` of the forward differences over all axes longer than 1."""
    gradients = [_compute_difference(field, weight, axis) for axis in range(2, field.ndim) if field.shape[axis] > 1]
    terms = [_compute_masked_mean(norm(gradient), mask) for gradient, mask in gradients]
    return torch.stack(terms).mean() if terms else 0 * field.sum()
