"""The correlation of two images' fine texture. Two subjects share shapes, but no texture."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.filter import compute_box_mean
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_device, copy_to_host

_PATCH_COUNT = 192
_PATCH_RADIUS_VOXELS, _MATCH_RADIUS_VOXELS = 4, 3
_FLAT_FRACTION = 0.15  # Of a patch's voxels, in which its noise is estimated.
_NOISE_QUANTILE = 0.25  # Of the patches' estimates. Anatomy that differs can only raise an estimate.
_MIN_SIGNAL_FRACTION = 0.5  # Of a patch's power. Unrelated textures look like noise, and correlate by chance.


class TextureCorrelation(NamedTuple):
    """Median correlation coefficients of high-pass filtered patches.

    Attributes:
        observed: that of all patches, which noise lowers.
        denoised: that of the half with more power, corrected for the attenuation by noise; at least `observed`.
    """

    observed: float
    denoised: float


def measure_texture_correlation(
    fixed: ImagePyramid, moving: ImagePyramid, transform: Transform, points: np.ndarray
) -> TextureCorrelation:
    """Correlate high-pass filtered patches at their best local offset.

    Args:
        fixed: the finest level of the fixed image, in 3-D.
        moving: the corresponding level of the moving image.
        transform: an approximate fixed-to-moving transform.
        points: (N, 3), the world coordinates of candidate patch centres, in random order.

    Returns:
        The correlation with and without noise.
    """
    grid, points = fixed.grid, points[:_PATCH_COUNT]
    centres = np.round(apply_affine(grid.world_to_voxel, points)).astype(int)
    patch_radii, match_radii = (
        np.maximum(np.round(radius * grid.min_spacing / grid.spacing).astype(int), 1)
        for radius in (_PATCH_RADIUS_VOXELS, _MATCH_RADIUS_VOXELS)
    )

    def extract_bands(image: ImagePyramid, image_transform: Transform, radii: np.ndarray) -> tuple[Tensor, Tensor]:
        patches = _sample_patches(image, image_transform, grid, centres, radii + 1)
        low_pass = _crop_border(compute_box_mean(patches, (1, 1, 1)), (1, 1, 1))
        return low_pass, _crop_border(patches, (1, 1, 1)) - low_pass

    intensities, templates = extract_bands(fixed, Affine(), patch_radii)
    _, windows = extract_bands(moving, transform, patch_radii + match_radii)
    covariances = functional.conv3d(windows, templates.transpose(0, 1), groups=len(points)) / templates[0, 0].numel()
    window_powers = _crop_border(compute_box_mean(windows.square(), patch_radii.tolist()), patch_radii).clamp(min=0)
    powers = (window_powers * templates.square().mean((2, 3, 4), keepdim=True) + 1e-26).sqrt().flatten(2)
    best_correlations, offset_indices = (covariances.flatten(2) / powers).max(2, keepdim=True)
    noise_powers = _estimate_noise_powers(intensities, templates, _crop_border(windows, match_radii))
    correlation, power, noise_power = (
        tensor.numpy().ravel()
        for tensor in copy_to_host(best_correlations, powers.gather(2, offset_indices), noise_powers)
    )
    signal_fraction = np.maximum(1 - np.quantile(noise_power, _NOISE_QUANTILE) / power, _MIN_SIGNAL_FRACTION)
    observed, corrected = np.median(correlation), np.median((correlation / signal_fraction)[power >= np.median(power)])
    return TextureCorrelation(float(observed), float(max(observed, corrected)))


def _sample_patches(
    image: ImagePyramid, transform: Transform, grid: Grid, centres: np.ndarray, radii: np.ndarray
) -> Tensor:
    """Return the patches (1, N, I, J, K) of the warped image around the voxels `centres` (N, 3) of `grid`."""
    size = 2 * radii + 1
    bounding_size = size + np.ptp(centres, axis=0)
    # Patches of a small image overlap so much that it is faster to warp their bounding box once, and cut them out.
    uses_bounding_box = bounding_size.prod() < len(centres) * size.prod()
    origins, shape = (centres.min(0, keepdims=True), bounding_size) if uses_bounding_box else (centres, size)
    matrices = np.tile(np.eye(4), (len(origins), 1, 1))
    matrices[:, :3, 3] = origins - radii
    positions = transform.map_positions(SamplingGrid(tuple(shape.tolist()), grid.affine @ matrices))
    boxes = image.sample_at(positions)[0].mean(1)
    if not uses_bounding_box:
        return boxes[None]
    for axis, length in enumerate(size.tolist(), 1):
        boxes = boxes.unfold(axis, length, 1)
    return boxes[:, *copy_to_device((centres - origins).T, boxes.device, torch.int64)]


def _crop_border(patches: Tensor, radii: np.ndarray | tuple[int, ...]) -> Tensor:
    i, j, k = (slice(radius, -radius) for radius in radii)
    return patches[..., i, j, k]


def _estimate_noise_powers(intensities: Tensor, fixed: Tensor, warped: Tensor) -> Tensor:
    """Return the noise power (1, N) of high-pass filtered patches (1, N, I, J, K), from their flattest voxels.

    The sum and the difference of two equal noises are independent, also if each is spatially correlated. So selecting
    voxels by the sum does not bias the difference. Dark voxels come last, since a background can be clipped or masked.
    """
    activity = compute_box_mean((fixed + warped).square(), (1, 1, 1))
    activity = activity.masked_fill(intensities < intensities.mean((2, 3, 4), keepdim=True), torch.inf).flatten(2)
    indices = activity.topk(int(_FLAT_FRACTION * activity.shape[2]), largest=False).indices
    return (fixed - warped).flatten(2).gather(2, indices).square().mean(2) / 2
