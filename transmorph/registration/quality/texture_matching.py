"""Focal misalignment in a volume, found by matching its fine texture.

`block_matching` runs on a level that has lost the texture of a gyrus, so it misses an error of that size. A search of
every block at full resolution is too slow. This one searches only the bright regions that correlate least.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.geometry.grid import Grid, apply_affine
from transmorph.ops.filter import compute_box_mean
from transmorph.runtime.device import copy_to_device

# In voxels of the finest axis.
_BLOCK_STRIDE_VOXELS = 4  # Half of a block's edge.
_SEARCH_RADIUS_VOXELS = 4
_MIN_DISTANCE_VOXELS = 1.3  # A nearer match is within the tolerance.
_REGION_RADIUS_VOXELS = 10
_MAX_NEIGHBOUR_DIFFERENCE_VOXELS = 1.5  # Between the translations of blocks that confirm each other.

_PEAK_RADIUS_VOXELS = 2.1  # In voxels of each axis. Translations within it belong to one peak of the correlation.
_BLOCKS_PER_SEARCH, _MIN_SEARCH_COUNT = 256, 16  # One block in 256 is searched, but at least 16.
_REGION_BLOCK_COUNT = 6  # Their mean gain is that of a region.
_MIN_WEIGHT = 0.9  # Of a voxel or a block that both images cover.

MIN_TEXTURE_GAIN = 0.1
"""The `TextureMatch.gain` above which a region is misaligned."""


class TextureMatch(NamedTuple):
    """The region whose texture most clearly matches at another position.

    Attributes:
        gain: the mean over its blocks of the correlation at the match, minus the highest of the present correlation
            and those outside the match's peak. It is near 0 for noise and along an edge.
        position: (3,), its centre in the fixed world.
        distance_mm: the distance to the match.
    """

    gain: float
    position: np.ndarray
    distance_mm: float


def match_texture(fixed: Tensor, warped: Tensor, weight: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Correlate the most poorly matched blocks at every translation within the search radius.

    Args:
        fixed: (1, C, *grid.shape), of which the first channel is used.
        warped: the moving image under the assessed transform, of the same shape.
        weight: (1, 1, *grid.shape), the joint weight of both images.
        grid: a 3-D grid.

    Returns:
        The blocks' central voxel indices (N, 3), and their correlation coefficients (N, *(2 * radii + 1)).
    """
    scales, shape = grid.min_spacing / grid.spacing, np.array(grid.shape)
    strides = np.round(_BLOCK_STRIDE_VOXELS * scales).astype(int).clip(1, shape // 2)
    sizes, radii = 2 * strides, np.round(_SEARCH_RADIUS_VOXELS * scales).astype(int).clip(1)
    images = torch.cat((fixed[:, :1], warped[:, :1]), 1)
    # Dark blocks are mostly noise, which would correlate least.
    intensities = [_sum_blocks(image, strides) for image in images[0]]
    is_tissue = torch.minimum(*(blocks - blocks.mean() for blocks in intensities)) > 0
    is_tissue &= _sum_blocks(weight[0, 0], strides) > _MIN_WEIGHT * sizes.prod()
    textures = images.sub_(compute_box_mean(images, np.round(scales).astype(int).tolist()))[0]
    textures *= weight[0] > _MIN_WEIGHT
    magnitudes = textures.abs()
    textures /= magnitudes.add_(magnitudes.mean((1, 2, 3), keepdim=True) + 1e-9)  # Strong edges saturate.
    products, *powers = (_sum_blocks(textures[i] * textures[j], strides) for i, j in ((0, 1), (0, 0), (1, 1)))
    mismatches = (1 - products.abs() / (powers[0] * powers[1] + 1e-12).sqrt()).square() * is_tissue
    # A misaligned region spans several blocks, whereas the mismatch of an edge or of noise is isolated.
    scores = compute_box_mean(mismatches[None, None], (1, 1, 1))[0, 0] * is_tissue
    search_count = min(scores.numel(), max(scores.numel() // _BLOCKS_PER_SEARCH, _MIN_SEARCH_COUNT))
    flat_indices = scores.flatten().topk(search_count).indices
    all_indices = copy_to_device(np.indices(scores.shape).reshape(3, -1), scores.device, torch.int64)
    indices = all_indices[:, flat_indices]

    def extract_blocks(volume: Tensor, margins: np.ndarray) -> Tensor:
        volume = functional.pad(volume, np.repeat(margins[::-1], 2).tolist())
        for axis in range(3):
            volume = volume.unfold(axis, int(sizes[axis] + 2 * margins[axis]), int(strides[axis]))
        return volume[*indices]

    templates, windows = extract_blocks(textures[0], 0 * radii), extract_blocks(textures[1], radii)
    window_shape, axes = windows.shape[1:], (1, 2, 3)
    spectra = torch.fft.rfftn(windows, dim=axes) * torch.fft.rfftn(templates, window_shape, axes).conj()
    covariances = torch.fft.irfftn(spectra, window_shape, axes)[:, *map(slice, 2 * radii + 1)]
    window_powers = windows.square()
    for axis, size in enumerate(sizes.tolist(), 1):
        window_powers = window_powers.unfold(axis, size, 1).sum(-1)
    correlations = covariances / (window_powers * templates.square().sum(axes, keepdim=True) + 1e-6).sqrt()
    return (indices.T + 1) * copy_to_device(strides, indices.device, indices.dtype), correlations


def select_texture_match(centres: np.ndarray, correlations: np.ndarray, grid: Grid) -> TextureMatch:
    """Find the neighbouring blocks that agree most clearly on a match.

    Args:
        centres: the first result of `match_texture`, on the host.
        correlations: its second result, on the host.
        grid: the grid that was passed to it.

    Returns:
        The region of the largest gain.
    """
    label_shape, scales = correlations.shape[1:], grid.spacing / grid.min_spacing
    offsets = np.indices(label_shape).reshape(3, -1).T - np.array(label_shape) // 2
    correlations = correlations.reshape(len(centres), -1)
    magnitudes = np.abs(correlations)  # The contrast can be inverted.
    labels = magnitudes.argmax(1)
    is_positive = correlations[np.arange(len(labels)), labels] > 0
    is_competitor = _compute_distances(offsets[labels], offsets) > _PEAK_RADIUS_VOXELS
    peaks = (magnitudes - magnitudes.max(1, keepdims=True) / 2).clip(0) * ~is_competitor
    is_competitor[:, len(offsets) // 2] = True
    translations = peaks @ offsets / (peaks.sum(1, keepdims=True) + 1e-9) * scales  # Subvoxel centroids.
    distances = np.linalg.norm(translations, axis=1)
    gains = (magnitudes.max(1) - (magnitudes * is_competitor).max(1)) * (distances > _MIN_DISTANCE_VOXELS)
    is_neighbour = _compute_distances(centres * scales, centres * scales) <= _REGION_RADIUS_VOXELS
    is_neighbour &= _compute_distances(translations, translations) <= _MAX_NEIGHBOUR_DIFFERENCE_VOXELS
    is_neighbour &= is_positive[:, None] == is_positive
    region_gains = np.sort(is_neighbour * gains)[:, -_REGION_BLOCK_COUNT:].sum(1) / _REGION_BLOCK_COUNT
    best = np.lexsort((gains, region_gains))[-1]
    position = apply_affine(grid.affine, centres[best] - 0.5)
    return TextureMatch(float(region_gains[best]), position, float(distances[best] * grid.min_spacing))


def _sum_blocks(volume: Tensor, strides: np.ndarray) -> Tensor:
    """Sum a volume (I, J, K) over blocks of `2 * strides` voxels, which overlap by half."""
    for axis, stride in enumerate(strides.tolist()):
        count = volume.shape[axis] // stride
        cells = volume.narrow(axis, 0, count * stride).unflatten(axis, (count, stride)).sum(axis + 1)
        volume = cells.narrow(axis, 0, count - 1) + cells.narrow(axis, 1, count - 1)
    return volume


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Euclidean distances (N, M) between points (N, 3) and (M, 3)."""
    return torch.cdist(torch.from_numpy(first).float(), torch.from_numpy(second).float()).numpy()
