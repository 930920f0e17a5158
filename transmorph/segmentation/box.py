"""GrabCut segmentation of the object in a bounding box."""

import math

import numpy as np

from transmorph.segmentation.graph import VoxelGraph
from transmorph.segmentation.graph_cut import COARSE_VOXELS, fit_color_model, iterate_graph_cut, refine_boundary
from transmorph.segmentation.input import RegionSlices, SegmentationInput
from transmorph.segmentation.morphology import compute_bounding_box, keep_large_components
from transmorph.segmentation.sampling import resize_volume

Array = np.ndarray
_MARGIN_FRACTION = 0.15  # The width of the background sample around the box, relative to the box's mean edge length.
_INITIAL_FRACTION = 0.35  # This fraction of the box, with the lowest background likelihood, is the initial foreground.
_COARSE_SMOOTHNESS, _SMOOTHNESS = 12.0, 25.0
_MAX_ITERATIONS = 6
_MIN_EXTENT_FRACTION = 0.5  # Of the box's extent, along at least two of the three array axes.


def segment_box(image: SegmentationInput, box: RegionSlices) -> Array:
    """Segment the object in a box by iterated graph cuts on a coarse grid, then refine its boundary.

    Args:
        image: the normalized image.
        box: everything outside it is background. If it covers the whole image, the image border is.

    Returns:
        The boolean mask (I, J, K).
    """
    extents = [(box[axis].stop - box[axis].start) * image.relative_spacing[axis] for axis in image.grid.axes]
    region = image.expand_region(box, max(_MARGIN_FRACTION * math.prod(extents) ** (1 / len(extents)), 3))
    mask = np.zeros(image.shape, bool)
    mask[box] = True
    cropped, box_mask = image.crop_region(region).enhance_chroma(), mask[region].copy()
    coarse = cropped.downsample_to(int(COARSE_VOXELS[image.grid.ndim] / box_mask.mean()))
    if coarse is cropped:
        coarse = cropped.reduce_noise()
    free_mask = resize_volume(box_mask, coarse.shape) > 0.5
    if free_mask.all():
        free_mask &= ~coarse.create_border_mask()
    coarse_mask = _run_grabcut(coarse, free_mask) if free_mask.any() else free_mask
    refined_mask = refine_boundary(cropped, coarse_mask, _SMOOTHNESS, background_seeds=~box_mask)
    mask[region] = keep_large_components(refined_mask, min_fraction=0.05)
    return mask


def _run_grabcut(image: SegmentationInput, free_mask: Array) -> Array:
    graph = VoxelGraph(image, _COARSE_SMOOTHNESS, free_mask)
    background_log_density = fit_color_model(image, ~free_mask).compute_log_density(graph.colors)
    initial_mask = np.zeros_like(free_mask)
    initial_mask.put(graph.nodes, background_log_density <= np.quantile(background_log_density, _INITIAL_FRACTION))
    box_extents = _compute_extents(free_mask)

    def compute_cut(log_odds: Array) -> Array:
        # A box implies an object, so the data term is scaled up until a low-contrast one outweighs its boundary cost.
        for gain in (1, 2, 4, 8, 16):
            mask = keep_large_components(graph.compute_min_cut(gain * log_odds), min_fraction=0.2)
            if mask.any() and np.sort(_compute_extents(mask) / box_extents)[1] >= _MIN_EXTENT_FRACTION:
                return mask
        unscaled_mask = graph.compute_min_cut(log_odds)
        return keep_large_components(unscaled_mask, min_fraction=0.2) if unscaled_mask.any() else mask

    return iterate_graph_cut(image, graph, initial_mask, ~free_mask, compute_cut, _MAX_ITERATIONS)


def _compute_extents(mask: Array) -> Array:
    return np.array([span.stop - span.start for span in compute_bounding_box(mask)])
