"""Shared steps of the graph-cut methods: colour models, alternating EM and cuts, and narrow-band refinement."""

from collections.abc import Callable

import numpy as np

from transmorph.segmentation.graph import VoxelGraph
from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.mixture import GaussianMixture
from transmorph.segmentation.morphology import dilate_mask
from transmorph.segmentation.sampling import resize_volume, sample_indices

Array = np.ndarray
COARSE_VOXELS = {2: 20_000, 3: 60_000}
"""The node count of the coarse graph on which the models are fitted, by number of dimensions."""
_MAX_LOG_ODDS = 5.0  # The limit of one voxel's colour term, in nats.
_MAX_SAMPLES = 3000
_CONVERGENCE_FRACTION = 0.002  # Of the foreground voxels, changed by one iteration.


def fit_color_model(image: SegmentationInput, mask: Array, max_components: int = 5) -> GaussianMixture:
    """Fit a Gaussian mixture to a sample of a region's values.

    Args:
        image: the normalized image.
        mask: (I, J, K) the region.
        max_components: the maximum number of mixture components.

    Returns:
        The fitted mixture.
    """
    indices = np.flatnonzero(mask)
    colors = image.values.reshape(len(image.values), -1).take(indices[sample_indices(len(indices), _MAX_SAMPLES)], 1)
    return GaussianMixture.fit(colors, max_components)


def compute_color_log_odds(
    image: SegmentationInput, foreground: Array, background: Array, colors: Array, max_components: int = 5
) -> Array:
    """Compute the log-likelihood ratio of a foreground and a background colour model.

    Args:
        image: the normalized image.
        foreground: (I, J, K) the voxels to which the foreground model is fitted.
        background: (I, J, K) likewise for the background model.
        colors: (C, N) the values to evaluate.
        max_components: the maximum number of components per mixture.

    Returns:
        (N,) clipped foreground log odds, in nats.
    """
    foreground_log_density = fit_color_model(image, foreground, max_components).compute_log_density(colors)
    background_log_density = fit_color_model(image, background, max_components).compute_log_density(colors)
    return (foreground_log_density - background_log_density).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def iterate_graph_cut(
    image: SegmentationInput,
    graph: VoxelGraph,
    foreground: Array,
    background: Array,
    compute_cut: Callable[[Array], Array],
    max_iterations: int,
    max_components: int = 5,
) -> Array:
    """Alternate between fitting the colour models and cutting the graph, as GrabCut does.

    Args:
        image: the normalized image.
        graph: its voxel graph. Each cut reuses the flow of the previous one.
        foreground: (I, J, K) the initial foreground sample.
        background: (I, J, K) the initial background sample.
        compute_cut: maps the log odds (N,) of the graph's nodes to a mask (I, J, K).
        max_iterations: the maximum number of cuts.
        max_components: the maximum number of components per mixture.

    Returns:
        The final mask (I, J, K).
    """
    for _ in range(max_iterations):
        mask = compute_cut(compute_color_log_odds(image, foreground, background, graph.colors, max_components))
        changed_count = np.count_nonzero(mask ^ foreground)
        foreground, background = mask, ~mask
        if mask.all() or not mask.any() or changed_count <= _CONVERGENCE_FRACTION * mask.sum():
            break
    return foreground


def refine_boundary(
    image: SegmentationInput,
    coarse_mask: Array,
    smoothness: float,
    background_seeds: Array,
    foreground_seeds: Array | None = None,
) -> Array:
    """Upsample a coarse mask, and recompute the cut in a narrow band around its boundary.

    Args:
        image: the normalized image at full resolution.
        coarse_mask: a mask with the same field of view.
        smoothness: the weight of the boundary term, in nats.
        background_seeds: (I, J, K) voxels constrained to the background.
        foreground_seeds: (I, J, K) voxels constrained to the foreground.

    Returns:
        The mask (I, J, K) on the grid of `image`.
    """
    if coarse_mask.shape == image.shape:
        return coarse_mask
    probability = resize_volume(coarse_mask, image.shape)
    mask = probability > 0.5
    is_downsampled = np.greater(image.shape, coarse_mask.shape)
    band_radius = 2 * max(image.relative_spacing * image.shape / coarse_mask.shape * is_downsampled)
    band = dilate_mask(image, mask, band_radius) & dilate_mask(image, ~mask, band_radius)
    mask, band = mask & ~background_seeds, band & ~background_seeds
    if foreground_seeds is not None:
        mask, band = mask | foreground_seeds, band & ~foreground_seeds
    if mask.all() or not mask.any() or not band.any():
        return mask
    graph = VoxelGraph(image, smoothness, free_mask=band, fixed_labels=mask)
    log_odds = compute_color_log_odds(image, mask, ~mask, graph.colors)
    # The coarse mask is a prior: its voxels average out noise that dominates the colour term.
    return graph.compute_min_cut(log_odds + 2 * probability.take(graph.nodes) - 1)
