"""The local selection between two displacement fields that are different optima of one registration."""

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.ops.correlation import CorrelationWindow, compute_correlation_map
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.objective import displace_grid

_WINDOW_RADIUS_VOXELS = 2
_MIN_VARIANCE = 1e-3  # For intensities in [0, 1].
_DIFFUSION_WEIGHT = 0.3  # Of the squared displacement gradient, relative to the squared local correlation.
_REGION_SIGMA_VOXELS = 4.0  # The neighbourhood over which the energy is averaged.
_COARSE_SIGMA_VOXELS = 1.5  # Of a low-pass filter, on the grid on which it is applied.
_ENERGY_SCALE = 0.01  # The difference in energy that changes the odds of a field by a factor of e.


def fuse_displacements(
    fixed: ImagePyramid, moving: ImagePyramid, default: Tensor, alternative: Tensor, outer_transform: Transform
) -> Tensor:
    """Follow the field with the lower energy in each region: local dissimilarity plus diffusion regularization.

    Args:
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image, in the same contrast.
        default: (1, 3, *fixed.grid.shape), in voxels. It is kept where either image has zero weight.
        alternative: the other field.
        outer_transform: the transform that is applied after the displacement.

    Returns:
        The fused displacement, which can fold.
    """
    grid = fixed.grid
    radii = np.round(_WINDOW_RADIUS_VOXELS * grid.min_spacing / grid.spacing).clip(min=1).astype(int).tolist()
    window = CorrelationWindow(tuple(radii), True, _MIN_VARIANCE, 0.0, False, covariance_offset=_MIN_VARIANCE)

    def compute_energy(displacement: Tensor) -> tuple[Tensor, Tensor]:
        positions = outer_transform.map_positions(displace_grid(grid, displacement))
        values, warped, weight = fixed.sample_pair(moving, positions)
        correlation = compute_correlation_map(values, warped, weight, window).mean(1, keepdim=True)
        return _DIFFUSION_WEIGHT * _compute_squared_gradient(displacement, grid) - correlation, weight

    (default_energy, weight), (alternative_energy, _) = compute_energy(default), compute_energy(alternative)
    maps = Image(torch.cat((default_energy - alternative_energy, weight), 1)[0], grid)
    means = compute_low_pass(maps, _REGION_SIGMA_VOXELS * grid.min_spacing)
    gain, mean_weight = resize_antialiased(means.data[None], grid.shape).split(1, 1)
    # The mean weight is 1/2 on the boundary of an excluded region.
    return default.lerp(alternative, torch.sigmoid(gain / _ENERGY_SCALE) * (2 * mean_weight - 1).clamp(min=0))


def compute_low_pass(image: Image, sigma_mm: float) -> Image:
    """Apply a wide Gaussian filter on the coarsest grid that resolves it.

    Args:
        image: a floating-point image.
        sigma_mm: the standard deviation.

    Returns:
        The filtered image on that grid.
    """
    grid = image.grid.coarsened(sigma_mm / _COARSE_SIGMA_VOXELS)
    return Image(smooth_gaussian(resize_antialiased(image.data[None], grid.shape), sigma_mm / grid.spacing)[0], grid)


def _compute_squared_gradient(displacement: Tensor, grid: Grid) -> Tensor:
    """Return the squared Frobenius norm (1, 1, I, J, K) of the displacement's gradient, in mm per mm."""
    displacement_mm = displacement * displacement.new_tensor(grid.spacing).view(3, 1, 1, 1)
    derivatives = zip(compute_spatial_gradient(displacement_mm), grid.spacing.tolist(), strict=True)
    return torch.stack([derivative.square().sum(1, keepdim=True) / mm**2 for derivative, mm in derivatives]).sum(0)
