"""The agreement of two images' interior edges: evidence about a transform that no default stage optimizes.

Every similarity improves when the brain in a PET is scaled onto the scalp in an MR, or the skull in a CT onto the
subcutaneous fat. A correct transform also aligns the edges in the interior of the body, in many disjoint blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.geometry.grid import apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.distance import compute_mask_depth
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_device, copy_to_host, start_copy_to_host
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.foreground import compute_body_mask, get_background_value
from transmorph.stage import COARSE_VOXEL_COUNT, PROBE_VOXEL_COUNT, ImagePair

GOOD_FIT_AGREEMENT = 0.4
"""The `EdgeAgreement.total` from which a transform fits."""

_MIN_SPACING_PER_BLUR = 0.7  # The level's spacing over the sigma that matches the sharpness.
_MIN_INTERIOR_DEPTH, _MIN_CORE_DEPTH = 0.3, 0.5  # Distance from the body's boundary, as a fraction of the largest.
_MAX_TEXTURE_VOXEL_COUNT, _TEXTURE_SIGMA_VOXELS = 2_000_000, 1.5  # The level and the high-pass filter of the texture.
_GRADIENT_SIGMA_VOXELS = 0.8
_GRADIENT_EPS = 0.15  # Fraction of the mean gradient norm, below which an edge is weighted down.
_BLOCKS_PER_AXIS = {2: 12, 3: 9}  # By number of dimensions. A block is one observation of the z-score.
_DISTANCE_SAMPLE_COUNT = 1000


class EdgeAgreement:
    """How parallel the interior edges of two images are under one transform. A GPU is waited for at the first read.

    Args:
        terms: (2, N): for each disjoint block, the alignment above chance, and the weight of the shared edges.
    """

    def __init__(self, terms: Tensor) -> None:
        self._get_terms = start_copy_to_host(terms.double())

    @property
    def overlap(self) -> float:
        """The summed weight of the edges that both images cover."""
        return float(self._get_terms()[0].numpy()[1].sum())

    @property
    def blocks(self) -> np.ndarray:
        """(N,), the contribution of each block to `total`."""
        return self._get_terms()[0].numpy()[0] / (self.overlap + 1e-12)

    @property
    def total(self) -> float:
        """The agreement: 0 by chance, 1 at best."""
        return float(self.blocks.sum())

    def compute_z_score(self, baseline: "EdgeAgreement") -> float:
        """Return the gain over `baseline`, in standard deviations under random signs of the blocks' gains."""
        gains = self.blocks - baseline.blocks
        return float(gains.sum() / (np.linalg.norm(gains) + 1e-12))


class EdgeEvaluator:
    """Measures `EdgeAgreement` on one level, so that the results for several transforms are comparable.

    Args:
        pair: the images.
        sigmas_mm: the blur of the fixed and of the moving image that matches their sharpness.
        min_depth: the distance from the body's boundary from which edges count, as a fraction of the largest.
        max_voxel_count: the limit on the size of the level.
        high_pass_sigma: the Gaussian sigma, in voxels, of a local mean to subtract from the images; 0 keeps it.

    Attributes:
        spacing_mm: the level's nominal spacing.
        grid: the level's fixed grid.
    """

    def __init__(
        self,
        pair: ImagePair,
        sigmas_mm: tuple[float, float],
        min_depth: float,
        max_voxel_count: int = PROBE_VOXEL_COUNT,
        high_pass_sigma: float = 0.0,
    ) -> None:
        self.spacing_mm = max(pair.resolution_mm, _MIN_SPACING_PER_BLUR * max(sigmas_mm))
        while pair.fixed.grid.coarsened(self.spacing_mm).voxel_count > max_voxel_count:
            self.spacing_mm *= 2**0.5
        # A copy keeps these levels out of the solvers' cache, whose levels depend on those requested before them.
        levels = [
            replace(pyramid.apply_blur(sigma_mm)).get_level(self.spacing_mm)
            for pyramid, sigma_mm in zip((pair.fixed, pair.moving), sigmas_mm, strict=True)
        ]
        self._fixed, self._moving = _mask_interiors(pair.images, levels, min_depth)
        self.grid = self._fixed.grid
        self._high_pass_sigmas = high_pass_sigma * self.spacing_mm / self.grid.spacing
        self._fixed_gradient = self._compute_edges(self._fixed.values)
        self._agreements: WeakKeyDictionary[Transform, EdgeAgreement] = WeakKeyDictionary()

    def measure_agreement(self, transform: Transform) -> EdgeAgreement:
        """Compare the normalized gradients of the fixed image and of the moving image warped by `transform`."""
        if transform not in self._agreements:
            i, j, k = (min(axis_length, _BLOCKS_PER_AXIS[self.grid.ndim]) for axis_length in self.grid.shape)
            block_terms = functional.adaptive_avg_pool3d(self.compute_terms(transform), (i, j, k))
            self._agreements[transform] = EdgeAgreement(block_terms.flatten(1))
        return self._agreements[transform]

    def compute_terms(self, transform: Transform) -> Tensor:
        """Return each voxel's alignment above chance and its weight of shared edges, as (2, *grid.shape)."""
        _, warped, weight = self._fixed.warp_moving(self._moving, transform)
        fixed_gradient, warped_gradient = self._fixed_gradient, self._compute_edges(warped)
        norm_product = (fixed_gradient.square().sum(1) * warped_gradient.square().sum(1) * weight[0]).sum(0)
        squared_dot = ((fixed_gradient * warped_gradient).sum(1).square() * weight[0]).sum(0)
        ndim = self.grid.ndim
        return torch.stack(((ndim * squared_dot - norm_product) / (ndim - 1), norm_product))

    def _compute_edges(self, values: Tensor) -> Tensor:
        if self._high_pass_sigmas.any():
            values = values - smooth_gaussian(values, self._high_pass_sigmas)
        return _compute_normalized_gradient(values, self._fixed)

    def measure_distance(self, first: Transform, second: Transform) -> float:
        """Return the mean distance between two transforms over the body's interior, in the level's voxels."""
        assert self._fixed.weight is not None
        weight = self._fixed.weight[0, 0]
        indices = (weight >= 0.5 * weight.max()).nonzero().cpu().numpy()
        points = apply_affine(self.grid.affine, indices[:: 1 + len(indices) // _DISTANCE_SAMPLE_COUNT])
        distances_mm = np.linalg.norm(first.map_points(points) - second.map_points(points), axis=1)
        return float(distances_mm.mean() / self.spacing_mm)


_EVALUATORS: WeakKeyDictionary[ImagePair, dict[tuple[float, ...], EdgeEvaluator]] = WeakKeyDictionary()


def get_edge_evaluator(pair: ImagePair, transform: Transform, core_only: bool = False) -> EdgeEvaluator:
    """Return the evaluator of a pair, which is cached for as long as the pair exists.

    Args:
        pair: the images.
        transform: an approximate fixed-to-moving transform, under which their sharpness is matched.
        core_only: whether to use only the inner half of the body, which no layer of its wall reaches.

    Returns:
        The evaluator.
    """
    return _get_evaluator(pair, transform, _MIN_CORE_DEPTH if core_only else _MIN_INTERIOR_DEPTH)


def get_texture_evaluator(pair: ImagePair, transform: Transform) -> EdgeEvaluator:
    """Return the cached evaluator of a pair's high-pass filtered images, on a fine level.

    Only one subject's images share that texture, and only where they are aligned within about a voxel.

    Args:
        pair: the images.
        transform: an approximate fixed-to-moving transform, under which their sharpness is matched.

    Returns:
        The evaluator.
    """
    return _get_evaluator(pair, transform, _MIN_INTERIOR_DEPTH, _MAX_TEXTURE_VOXEL_COUNT, _TEXTURE_SIGMA_VOXELS)


def _get_evaluator(pair: ImagePair, transform: Transform, *options: Any) -> EdgeEvaluator:
    sigmas_mm = PairAnalysis(pair, transform).estimate_matching_sigmas()
    evaluators = _EVALUATORS.setdefault(pair, {})
    if (key := (*sigmas_mm, *options)) not in evaluators:
        evaluators[key] = EdgeEvaluator(pair, sigmas_mm, *options)
    return evaluators[key]


def _mask_interiors(
    images: Sequence[Image], levels: Sequence[ImagePyramid], min_depth: float
) -> Iterator[ImagePyramid]:
    """Yield the level of each image with zero weight near the body's boundary and outside it."""
    coarse_levels = [
        level.get_level(level.grid.edge_length_mm / COARSE_VOXEL_COUNT ** (1 / level.grid.ndim)) for level in levels
    ]
    intensities = copy_to_host(*(coarse.values.mean(1) for coarse in coarse_levels))
    for image, level, coarse, values in zip(images, levels, coarse_levels, intensities, strict=True):
        body_mask = compute_body_mask(values.numpy().squeeze() - get_background_value(image))
        depth = compute_mask_depth(np.pad(body_mask, 1), coarse.grid.spacing[coarse.grid.axes])
        interior = (depth > min_depth * depth.max())[(slice(1, -1),) * body_mask.ndim]
        weight = torch.from_numpy(interior.reshape(1, 1, *coarse.grid.shape)).to(level.values, non_blocking=True)
        weight = resize_antialiased(weight, level.grid.shape)
        yield ImagePyramid(level.values, weight if level.weight is None else weight * level.weight, level.grid)


def _compute_normalized_gradient(values: Tensor, level: ImagePyramid) -> Tensor:
    """Return each channel's gradient (C, 3, I, J, K) on the grid of `level`, of norm 1 except at weak edges."""
    assert level.weight is not None
    axis_scales = level.grid.min_spacing / level.grid.spacing
    smoothed = smooth_gaussian(values.transpose(0, 1), _GRADIENT_SIGMA_VOXELS * axis_scales)
    gradient = torch.cat(compute_spatial_gradient(smoothed), 1)
    gradient *= copy_to_device(axis_scales, gradient.device, gradient.dtype).view(3, 1, 1, 1)
    squared_norm = gradient.square().sum(1, keepdim=True)
    mean_norm = (squared_norm.sqrt() * level.weight).sum() / (level.weight.sum() + 1e-6)
    return gradient / (squared_norm + (_GRADIENT_EPS * mean_norm) ** 2 + 1e-12).sqrt()
