"""Estimation of the difference in sharpness between two images, such as PET and MR."""

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.ops.filter import smooth_gaussian
from transmorph.runtime.device import copy_to_host
from transmorph.stage import ImagePair

_WINDOW_VOXELS = {2: 400, 3: 56}  # Edge length of the central window that is measured, by number of dimensions.
# Sharpness is the log ratio of the edge energies at these two scales.
_FINE_SIGMA_VOXELS, _COARSE_SIGMA_VOXELS = 0.8, 2.0
# A blur below the first candidate is the normal difference between scanners and interpolators, and is ignored.
_CANDIDATE_SIGMAS_VOXELS = 2 ** np.arange(0, 3.6, 0.25)
_MIN_SPACING_RATIO = 0.7  # Finest spacing over an axis's spacing. Axes below it have thick slices, and are ignored.
_MIN_THICKNESS_RATIO = 2.2  # Of the voxel extents along an axis. A smaller one is normal between scanners.
_SIGMA_PER_THICKNESS = 0.45  # A slice's average, followed by linear interpolation.


def estimate_matching_sigmas(pair: ImagePair, transform: Transform) -> tuple[tuple[float, float], bool]:
    """Estimate the Gaussian blur that reduces the sharper image to the sharpness of the other.

    Args:
        pair: the images.
        transform: the fixed-to-moving transform.

    Returns:
        The fixed and the moving sigma, in the mm of each image, at least one 0; and whether the images overlap.
    """
    spacing_mm = pair.resolution_mm
    fixed, moving = pair.fixed.get_level(spacing_mm), pair.moving.get_level(spacing_mm)
    shape = np.minimum(fixed.grid.shape, _WINDOW_VOXELS[fixed.grid.ndim])
    window = fixed.crop_region((fixed.grid.shape - shape) // 2, shape)
    fixed_values, warped, weight = window.warp_moving(moving, transform)
    axis_scales = spacing_mm / window.grid.spacing
    weight = smooth_gaussian(weight, _COARSE_SIGMA_VOXELS * axis_scales) ** 8

    def compute_energies(values: Tensor, blur_sigma: float = 0) -> Tensor:
        sigmas = (np.hypot(blur_sigma, scale) * axis_scales for scale in (_FINE_SIGMA_VOXELS, _COARSE_SIGMA_VOXELS))
        return torch.stack([_compute_edge_energy(values, weight, sigma) for sigma in sigmas])

    has_overlap, *energies = copy_to_host(weight.any(), compute_energies(fixed_values), compute_energies(warped))
    sharpnesses = [_compute_sharpness(image_energies) for image_energies in energies]
    sharper, target_sharpness = (fixed_values, warped)[int(np.argmax(sharpnesses))], min(sharpnesses)
    sigma, previous_sharpness = 0.0, max(sharpnesses)
    for candidate in _CANDIDATE_SIGMAS_VOXELS:
        if (sharpness := _compute_sharpness(compute_energies(sharper, candidate))) <= target_sharpness:
            sigma = sigma and float(np.interp(target_sharpness, (sharpness, previous_sharpness), (candidate, sigma)))
            break
        sigma, previous_sharpness = candidate, sharpness
    # The blur was measured in the fixed world, but the moving image is blurred in its own.
    scale = float(abs(np.linalg.det(transform.linear_part())) ** (1 / fixed.grid.ndim))
    sigma_mm = sigma * spacing_mm
    return (sigma_mm, 0.0) if sharper is fixed_values else (0.0, scale * sigma_mm), bool(has_overlap)


def compute_slice_sigmas(pair: ImagePair, transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """Compute the blur that gives each image the other's slice thickness, as between an axial and a sagittal stack.

    Args:
        pair: the images.
        transform: the fixed-to-moving transform.

    Returns:
        The sigmas (3,) along the axes of the fixed and of the moving image, in mm.
    """
    left_vectors, _, right_vectors = np.linalg.svd(transform.linear_part())
    rotation = left_vectors @ right_vectors

    def compute_sigmas(grid: Grid, other_grid: Grid, to_world: np.ndarray) -> np.ndarray:
        voxel_edges = to_world @ other_grid.affine[:3, other_grid.axes]
        thickness_mm = np.linalg.norm((grid.affine[:3, :3] / grid.spacing).T @ voxel_edges, axis=1)
        is_thicker = thickness_mm > _MIN_THICKNESS_RATIO * np.maximum(grid.spacing, pair.resolution_mm)
        return _SIGMA_PER_THICKNESS * np.sqrt(np.where(is_thicker, thickness_mm**2 - grid.spacing**2, 0))

    fixed_grid, moving_grid = pair.fixed.grid, pair.moving.grid
    return compute_sigmas(fixed_grid, moving_grid, rotation.T), compute_sigmas(moving_grid, fixed_grid, rotation)


def _compute_sharpness(energies: Tensor) -> float:
    fine_energy, coarse_energy = energies.tolist()
    return float(np.log((fine_energy + 1e-20) / (coarse_energy + 1e-20)))


def _compute_edge_energy(values: Tensor, weight: Tensor, sigmas: np.ndarray) -> Tensor:
    """Sum the fourth power of the smoothed gradient's norm, which strong edges dominate and noise does not."""
    smoothed, squared_norm = smooth_gaussian(values, sigmas.tolist()), torch.zeros_like(values)
    active_sigmas = sigmas * (np.array(values.shape[2:]) > 1)
    for axis in np.flatnonzero(active_sigmas > _MIN_SPACING_RATIO * active_sigmas.max()).tolist():
        squared_norm.narrow(2 + axis, 1, values.shape[2 + axis] - 1).add_(smoothed.diff(dim=2 + axis).square_())
    return squared_norm.square_().mul_(weight).sum()
