"""Interactive graph-cut segmentation from seed strokes, with colour, texture and geodesic-distance terms."""

import numpy as np
from scipy.special import expit

from transmorph.segmentation.geodesic import GeodesicGraph
from transmorph.segmentation.graph import VoxelGraph
from transmorph.segmentation.graph_cut import COARSE_VOXELS, compute_color_log_odds, refine_boundary
from transmorph.segmentation.input import RegionSlices, SegmentationInput
from transmorph.segmentation.morphology import (
    compute_bounding_box,
    compute_distance_transform,
    is_truncated,
    keep_seeded_components,
)
from transmorph.segmentation.sampling import resize_volume
from transmorph.segmentation.textons import compute_texture_features, compute_texture_log_odds

Array = np.ndarray
OBJECT_SEED, BACKGROUND_SEED = 1, 2
_MAX_GRAPH_VOXELS = 1_000_000  # A larger region is downsampled, and its boundary refined afterwards.
_COARSE_SMOOTHNESS, _SMOOTHNESS = 6.0, 25.0
_TEXTURE_WEIGHT, _GEODESIC_WEIGHT, _DISTANCE_WEIGHT = 0.3, 5.0, 1.0  # In nats.
# The models are refitted when a class's seed count, relative to that at the last fit, leaves this range.
_MIN_SEED_RATIO, _MAX_SEED_RATIO = 0.9, 3


class StrokeSegmenter:
    """Segments one image repeatedly as strokes are added, reusing the flow of the previous cut.

    Args:
        image: the normalized image.
    """

    def __init__(self, image: SegmentationInput) -> None:
        self._image = image.enhance_chroma()
        self._solver: _RegionSolver | None = None

    def compute_mask(self, seeds: Array, reset: bool = False) -> Array:
        """Segment the connected components that contain an object seed.

        Args:
            seeds: (I, J, K) of 0, `OBJECT_SEED` and `BACKGROUND_SEED`. Both classes must occur.
            reset: whether to discard the fitted models and the flow.

        Returns:
            The boolean mask (I, J, K).
        """
        solver = self._solver
        if solver is None or reset or np.count_nonzero(seeds[solver.region]) < np.count_nonzero(seeds):
            solver = self._create_solver(compute_bounding_box(seeds > 0))
        while is_truncated(region_mask := solver.compute_mask(seeds[solver.region]), solver.region, seeds.shape):
            solver = self._create_solver(solver.region)
        self._solver = solver
        mask = np.zeros(seeds.shape, bool)
        mask[solver.region] = region_mask
        return mask

    def _create_solver(self, region: RegionSlices) -> "_RegionSolver":
        """Crop a large image to `region` plus a margin, so that a small object is not downsampled."""
        image = self._image
        extent = np.max([span.stop - span.start for span in region] * image.relative_spacing)
        is_large = image.grid.voxel_count > _MAX_GRAPH_VOXELS / 2
        return _RegionSolver(image, image.expand_region(region, margin=max(0.5 * extent, 16) if is_large else 1e9))


class _RegionSolver:
    """The graph and the fitted models of one region. Pairs of seed masks are ordered (object, background)."""

    def __init__(self, image: SegmentationInput, region: RegionSlices) -> None:
        self.region, self._image = region, image.crop_region(region)
        self._fine = self._image.downsample_to(_MAX_GRAPH_VOXELS)
        self._coarse = self._fine.downsample_to(COARSE_VOXELS[image.grid.ndim])
        self._graph, self._geodesic_graph = VoxelGraph(self._fine, _SMOOTHNESS), GeodesicGraph(self._coarse)
        self._features = compute_texture_features(self._fine, self._coarse)
        self._fitted_counts: Array = np.zeros(2)
        self._geodesic_seeds: list[Array] = []

    def compute_mask(self, seeds: Array) -> Array:
        seed_masks = object_seeds, background_seeds = [seeds == OBJECT_SEED, seeds == BACKGROUND_SEED]
        fine_seeds = _downsample_seeds(seed_masks, self._fine.shape)
        counts = np.array([np.count_nonzero(seed_mask) for seed_mask in seed_masks])
        if ((counts > _MAX_SEED_RATIO * self._fitted_counts) | (counts < _MIN_SEED_RATIO * self._fitted_counts)).any():
            self._fit_models(fine_seeds)
            self._fitted_counts = counts
        geodesic_log_odds = self._compute_geodesic_log_odds(_downsample_seeds(fine_seeds, self._coarse.shape))
        log_odds = self._log_odds + resize_volume(geodesic_log_odds, self._fine.shape)
        mask = _compute_constrained_cut(self._graph, log_odds, *fine_seeds)
        if mask.shape == seeds.shape:
            return mask
        mask = refine_boundary(self._image, mask, _SMOOTHNESS, background_seeds, foreground_seeds=object_seeds)
        return keep_seeded_components(mask, object_seeds)

    def _fit_models(self, fine_seeds: list[Array]) -> None:
        """Fit the colour models to a coarse cut, which gives far larger samples of both classes than the seeds do."""
        fine, coarse, geodesic_graph = self._fine, self._coarse, self._geodesic_graph
        coarse_seeds = object_seeds, background_seeds = _downsample_seeds(fine_seeds, coarse.shape)
        graph = VoxelGraph(coarse, _COARSE_SMOOTHNESS)
        log_odds = compute_color_log_odds(coarse, object_seeds, background_seeds, graph.colors).reshape(coarse.shape)
        # The texture weight grows with the colour models' error rate on the seeds.
        error_rate = expit(-log_odds[object_seeds]).mean() + expit(log_odds[background_seeds]).mean()
        texture_log_odds = compute_texture_log_odds(coarse, self._features, object_seeds, background_seeds)
        # The prior favours background far from the object seeds, as in unannotated slices.
        distances = compute_distance_transform(coarse, ~object_seeds)
        penalty = _DISTANCE_WEIGHT * (distances / max(np.median(distances[background_seeds]), 1)).clip(max=2)
        context_log_odds = (_TEXTURE_WEIGHT + 2 * error_rate) * texture_log_odds - penalty.astype(np.float32)
        log_odds += context_log_odds
        color_costs = geodesic_graph.compute_edge_differences(coarse.smooth_volume(coarse.values, sigma=0.7))
        class_costs = geodesic_graph.compute_edge_differences(coarse.smooth_volume(expit(log_odds)[None], sigma=1.0))
        self._edge_costs = class_costs + 0.3 * color_costs + 0.5 * geodesic_graph.edge_lengths
        self._geodesic_seeds = []
        log_odds = log_odds + self._compute_geodesic_log_odds(coarse_seeds)
        mask = resize_volume(_compute_constrained_cut(graph, log_odds, *coarse_seeds), fine.shape) > 0.5
        foreground, background = (mask & ~fine_seeds[1]) | fine_seeds[0], (~mask & ~fine_seeds[0]) | fine_seeds[1]
        color_log_odds = compute_color_log_odds(fine, foreground, background, self._graph.colors)
        self._log_odds = color_log_odds.reshape(fine.shape) + resize_volume(context_log_odds, fine.shape)

    def _compute_geodesic_log_odds(self, seed_masks: list[Array]) -> Array:
        """Compare the geodesic distances to the two classes, recomputing only those whose seeds changed."""
        if not self._geodesic_seeds:
            self._distances = self._geodesic_graph.compute_distances(self._edge_costs, *seed_masks)
        for index, previous_mask in enumerate(self._geodesic_seeds):
            if not np.array_equal(previous_mask, seed_masks[index]):
                self._distances[index] = self._geodesic_graph.compute_distances(self._edge_costs, seed_masks[index])[0]
        self._geodesic_seeds = seed_masks
        to_object, to_background = self._distances
        return _GEODESIC_WEIGHT * (to_background - to_object) / (to_background + to_object + 1e-9)


def _compute_constrained_cut(graph: VoxelGraph, log_odds: Array, object_seeds: Array, background_seeds: Array) -> Array:
    """Cut with the seeds as hard constraints, which are written into `log_odds`."""
    log_odds[background_seeds], log_odds[object_seeds] = -np.inf, np.inf
    return keep_seeded_components(graph.compute_min_cut(log_odds.ravel()), object_seeds)


def _downsample_seeds(seed_masks: list[Array], shape: tuple[int, ...]) -> list[Array]:
    """Downsample by max pooling, so that thin strokes survive. A coarse voxel may receive both classes."""
    if seed_masks[0].shape == shape:
        return seed_masks
    coarse_masks = np.zeros((len(seed_masks), *shape), bool)
    for mask, coarse_mask in zip(seed_masks, coarse_masks, strict=True):
        axes = zip(np.unravel_index(np.flatnonzero(mask), mask.shape), shape, mask.shape, strict=True)
        coarse_mask[tuple((2 * index + 1) * new_length // (2 * length) for index, new_length, length in axes)] = True
    return list(coarse_masks)
