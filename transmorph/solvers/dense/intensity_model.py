"""The differences between two images of one subject that are not motion: contrast, bias field, gain and blur."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.ops.axes import multiply_axes
from transmorph.ops.derivatives import compute_edge_energy, compute_spatial_gradient
from transmorph.ops.filter import apply_separable_filter, smooth_gaussian
from transmorph.ops.sample import apply_matrix
from transmorph.preprocessing.pyramid import ImagePyramid

_MAX_BIAS_FIELD_ORDER = 8  # The number of half periods along the longest axis.
_MIN_VOXELS_PER_ORDER = 12  # A more flexible bias field would absorb a part of the motion.
_CURVE_EXPONENTS = (0, 2, 3)  # Of the polynomial that relates the two contrasts, besides the gain.
_CURVE_FLATNESS_EXPONENT = 3  # With a lower one, the curve absorbs more of a widespread atrophy.
_CURVE_ITERATIONS, _OUTLIER_MEAN_ERRORS = 3, 4  # Of its reweighting, which ignores tissue that has changed.
_REGRESSION_STRIDE = 7  # The global intensity model is fitted on every seventh voxel.
_RIDGE = 1e-3  # Fraction of the mean diagonal of the normal matrix, which is nearly singular if the anatomy is small.


class IntensityModel:
    """A bias field, an offset, a gain and a blur, which are refitted while the alignment improves.

    Args:
        images: the fixed and the moving image, before normalization.
        fixed: the fixed level that `match_contrast` returned.
        moving: the moving level.
        transform: the initial fixed-to-moving transform.
        sigma_mm: the blur that `match_contrast` applied.
    """

    def __init__(
        self, images: Sequence[Image], fixed: ImagePyramid, moving: ImagePyramid, transform: Transform, sigma_mm: float
    ) -> None:
        grid, device = fixed.grid, fixed.values.device
        self._bases, self._blur_covariance = _create_bias_bases(grid, device), np.diag(sigma_mm / grid.spacing) ** 2
        # A bias field multiplies the original intensities, whose 0 is at this value of the pyramids.
        statistics = [channel for image in images for channel in image.intensity_statistics]
        self._zero_level = float(np.mean([channel.low / (channel.low - channel.high) for channel in statistics]))
        self._variances = _compute_interpolation_variances(grid, moving.grid, transform, device)
        self._flatness = _compute_flatness(compute_mean_and_difference(*fixed.warp_moving(moving, transform))[0])
        self._bias_field = torch.zeros_like(self._flatness)

    def fit_residual(self, mean: Tensor, difference: Tensor, weight: Tensor) -> Tensor:
        """Update the model.

        Args:
            mean: the result of `compute_mean_and_difference` under the current transform, as are the next two.
            difference: (1, 1, I, J, K).
            weight: (1, 1, I, J, K).

        Returns:
            The part of `difference` that the model does not explain.
        """
        signal = mean - self._zero_level
        difference = difference - self._bias_field * signal
        # A blur of variance v after the bias field b displaces the image by v times the gradient of b.
        displacement = apply_matrix(self._blur_covariance, torch.cat(compute_spatial_gradient(self._bias_field), 1))
        difference -= (displacement * torch.cat(compute_spatial_gradient(mean), 1)).sum(1, keepdim=True)
        residual = _compute_residual(difference, mean, weight, self._variances)
        (bias_update,) = _fit_bias_fields([residual], signal, weight * self._flatness, self._bases)
        self._bias_field += bias_update
        return residual - bias_update * signal


def compute_mean_and_difference(values: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Average the sum and the difference of two images over their channels.

    Args:
        values: the fixed values (1, C, I, J, K).
        warped: the warped moving values (1, C, I, J, K).
        weight: (1, 1, I, J, K).

    Returns:
        Their mean, `values` - `warped`, and `weight`, each (1, 1, I, J, K).
    """
    return (values + warped).mean(1, keepdim=True) / 2, (values - warped).mean(1, keepdim=True), weight


def match_contrast(
    fixed: ImagePyramid, moving: ImagePyramid, transform: Transform, sigma_mm: float
) -> tuple[ImagePyramid, ImagePyramid]:
    """Blur two images, after removing the nonlinear part of the relation between their intensities.

    That part displaces every edge between two tissues, as atrophy does, so it is fitted in flat regions only.

    Args:
        fixed: the fixed level.
        moving: the moving level.
        transform: from the fixed world to the moving world.
        sigma_mm: the Gaussian sigma of the blur.

    Returns:
        The fixed and the moving level.
    """
    samples = fixed.apply_blur(sigma_mm).warp_moving(moving.apply_blur(sigma_mm), transform)
    mean, difference, weight = compute_mean_and_difference(*samples)
    bases = _create_bias_bases(fixed.grid, mean.device)
    weight = weight * _compute_flatness(mean) ** _CURVE_FLATNESS_EXPONENT
    # A difference in blur lowers the contrast of thin structures, so it is fitted too.
    powers = [mean.clamp(max=1) ** exponent for exponent in _CURVE_EXPONENTS]
    terms, flat_weight = (difference, *powers, *_compute_second_derivatives(mean)), weight
    residuals = mean.new_empty(len(terms), mean.numel())
    for _ in range(_CURVE_ITERATIONS):
        # Regressing the bias field out of every term equals a joint fit. It includes the linear term.
        for residual, term, bias_field in zip(
            residuals, terms, _fit_bias_fields(terms, mean, weight, bases), strict=True
        ):
            torch.addcmul(term, mean, bias_field, value=-1, out=residual.view_as(term))
        coefficients = _fit_coefficients(residuals[1:], residuals[0], weight)
        error = (residuals[0] - coefficients @ residuals[1:]).view_as(mean)
        scale = _OUTLIER_MEAN_ERRORS * (weight * error.abs()).sum() / weight.sum() + 1e-12
        weight = flat_weight / (1 + (error / scale).square()) ** 2

    def apply_curve(level: ImagePyramid, fraction: float) -> ImagePyramid:
        powers = torch.stack([level.values.clamp(max=1) ** exponent for exponent in _CURVE_EXPONENTS], -1)
        return replace(
            level, values=level.values + fraction * powers @ coefficients[: len(_CURVE_EXPONENTS)]
        ).apply_blur(sigma_mm)

    return apply_curve(fixed, -0.5), apply_curve(moving, 0.5)


def _compute_second_derivatives(values: Tensor) -> list[Tensor]:
    return [
        apply_separable_filter(values, [(-2.0, 1.0) if i == axis else (1.0,) for i in range(3)]) for axis in range(3)
    ]


def _compute_flatness(values: Tensor) -> Tensor:
    """Return weights in (0, 1] that are low at edges, where a change of intensity is confounded with motion or blur."""
    local_energy = smooth_gaussian(compute_edge_energy(values), (1, 1, 1))
    return 1 / (1 + local_energy / (local_energy.mean() + 1e-12)) ** 2


def _compute_interpolation_variances(fixed: Grid, moving: Grid, transform: Transform, device: torch.device) -> Tensor:
    """Return the variance (1, 3, I, J, K) of linear interpolation's kernel along the fixed axes, in squared voxels.

    It is f (1 - f) at the fraction f between two moving voxels. That varies slowly, and would be fitted as a gain.
    """
    positions = transform.map_positions(fixed.positions).apply_affine(moving.world_to_voxel)
    fractions = positions.to_coordinates(device) % 1
    to_fixed = np.linalg.inv(moving.world_to_voxel[:3, :3] @ transform.linear_part() @ fixed.affine[:3, :3])
    return apply_matrix(to_fixed**2, fractions * (1 - fractions))


def _create_bias_bases(grid: Grid, device: torch.device) -> list[Tensor]:
    """Return an orthonormal basis (order + 1, axis length) for each axis. Their products span the bias fields.

    Cosines resolve the centre as well as the border, unlike polynomials. A ramp replaces the first half period.
    """
    orders = np.ceil(_MAX_BIAS_FIELD_ORDER * grid.extent / grid.extent[grid.axes].max()).astype(int)
    bases = []
    for length, order in zip(grid.shape, orders, strict=True):
        phases = np.pi * (np.arange(length) + 0.5) / length
        matrix = np.cos(np.outer(phases, np.arange(min(order, length // _MIN_VOXELS_PER_ORDER) + 1)))
        matrix[:, 1:2] = phases[:, None]
        bases.append(torch.tensor(np.linalg.qr(matrix).Q.T, dtype=torch.float32, device=device))
    return bases


def _fit_bias_fields(
    targets: Sequence[Tensor], signal: Tensor, weight: Tensor, bases: list[Tensor]
) -> Iterator[Tensor]:
    """Fit the bias field b in target = b `signal` to each target by weighted least squares. All are (1, 1, I, J, K)."""
    sizes, count = [len(basis) for basis in bases], math.prod(map(len, bases))
    # The basis is separable, and so are the products of its functions, which form the normal matrix.
    products = [(basis[:, None] * basis).flatten(0, 1) for basis in bases]
    weighted_signal = weight * signal
    matrix = multiply_axes(weighted_signal * signal, products).view(*np.repeat(sizes, 2))
    matrix = matrix.permute(0, 2, 4, 1, 3, 5).reshape(count, count).double()
    matrix.diagonal().add_(_RIDGE * matrix.diagonal().mean() + 1e-12)
    projections = torch.stack([multiply_axes(weighted_signal * target, bases).flatten() for target in targets], 1)
    for coefficients in torch.linalg.solve(matrix, projections.double()).T.float():
        yield multiply_axes(coefficients.reshape(1, 1, *sizes), [basis.T for basis in bases])


def _compute_residual(difference: Tensor, mean: Tensor, weight: Tensor, variances: Tensor) -> Tensor:
    """Regress an offset, a gain, a blur per axis and the blur of interpolation out of `difference`."""
    second_derivatives = _compute_second_derivatives(mean)
    interpolation_blur = (torch.cat(second_derivatives, 1) * variances).sum(1, keepdim=True)
    regressors = torch.cat((torch.ones_like(mean), mean, interpolation_blur, *second_derivatives)).flatten(1)
    coefficients = _fit_coefficients(regressors, difference.flatten(), weight)
    return difference - (coefficients @ regressors).view_as(difference)


def _fit_coefficients(regressors: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    """Solve the weighted least squares of `targets` (N,) on `regressors` (K, N), on a subsample of the N voxels."""
    design, targets = regressors[:, ::_REGRESSION_STRIDE].double(), targets[::_REGRESSION_STRIDE].double()
    weighted_design = design * weight.flatten()[::_REGRESSION_STRIDE]
    return (torch.linalg.pinv(weighted_design @ design.T, hermitian=True) @ (weighted_design @ targets)).float()
