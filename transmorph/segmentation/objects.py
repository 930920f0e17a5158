"""Instance segmentation: candidate detection, a local graph cut per candidate, watershed splitting, a shape filter."""

import math

import numpy as np
from scipy import ndimage

from transmorph.segmentation.candidate_selection import select_candidates
from transmorph.segmentation.candidates import ObjectCandidate, detect_candidates
from transmorph.segmentation.graph import VoxelGraph
from transmorph.segmentation.graph_cut import iterate_graph_cut
from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.morphology import (
    compute_bounding_box,
    compute_distance_transform,
    dilate_mask,
    find_holes,
    iter_components,
    keep_large_components,
    label_components,
    squeeze_mask,
)
from transmorph.segmentation.region_properties import ShapeDescriptor, compute_shape_descriptor

Array = np.ndarray
_DEFAULT_MIN_VOXELS, _DEFAULT_MAX_FRACTION = 16, 0.4  # The fraction is of the image's voxels.
_MIN_Z_SCORE = 7  # Of a candidate's contrast, in standard errors. Pure noise reaches about 5.
_SMOOTHNESS, _PRIOR_LOG_ODDS = 4.0, 3.0  # In nats.
_MIN_SOLIDITY, _MAX_ELONGATION = 0.25, 15
_MAX_SADDLE_RATIO = 0.95  # Of the distance transform at a saddle to that at the peak which it separates.
_LARGE_OBJECT_VOXELS = 500_000  # A graph or a watershed takes about 150 bytes per voxel.
_MIN_SPLIT_SOLIDITY, _MAX_SPLIT_ELONGATION = 0.85, 3  # Of the parts into which a cluster may be split.


def segment_objects(
    image: SegmentationInput, min_voxels: float | None = None, max_voxels: float | None = None
) -> Array:
    """Detect and segment every object in an image.

    Args:
        image: the normalized image.
        min_voxels: the minimum size of an object.
        max_voxels: the maximum size of an object.

    Returns:
        An integer label map (I, J, K), with the objects numbered from 1 in raster order.
    """
    noise_level, image, voxel_count = image.noise_level, image.reduce_noise(), image.grid.voxel_count
    # The bounds are relaxed, because a candidate may be smaller than its object or be a cluster of objects.
    min_size = max(0.6 * min_voxels, 3) if min_voxels else _DEFAULT_MIN_VOXELS
    max_size = _DEFAULT_MAX_FRACTION * voxel_count if max_voxels is None else min(3 * max_voxels, 0.9 * voxel_count)
    candidates = [
        candidate
        for candidate in detect_candidates(image, min_size, max_size)
        if candidate.contrast * math.sqrt(candidate.voxel_count) > _MIN_Z_SCORE * noise_level
    ]
    candidates = select_candidates(image, candidates)
    typical_size = float(np.median([candidate.voxel_count for candidate in candidates] or [0]))
    occupied, labels = np.zeros(image.shape, bool), np.zeros(image.shape, np.int32)
    for candidate in candidates:
        occupied[candidate.region] |= candidate.mask
    object_count = 0
    for candidate in candidates:
        region = candidate.region
        mask = _refine_candidate(image, candidate, occupied[region] & ~candidate.mask | (labels[region] > 0))
        for subregion, part in iter_components(_split_touching_objects(image, mask, typical_size)):
            if (min_voxels or 1) <= np.count_nonzero(part) <= (max_voxels or math.inf) and _is_compact(image, part):
                labels[region][subregion][part] = object_count = object_count + 1
    dtype = np.uint8 if object_count < 256 else np.uint16 if object_count < 65536 else np.int32
    new_labels, first_indices = np.zeros(object_count + 1, dtype), np.unique(labels[labels > 0], return_index=True)[1]
    new_labels[1 + np.argsort(first_indices)] = np.arange(1, object_count + 1)
    return new_labels[labels]


def _refine_candidate(image: SegmentationInput, candidate: ObjectCandidate, excluded_mask: Array) -> Array:
    """Refine a candidate's mask by graph cuts with local colour models. `excluded_mask` marks other objects."""
    cropped, initial_mask = image.crop_region(candidate.region), candidate.mask & ~excluded_mask
    if candidate.voxel_count > _LARGE_OBJECT_VOXELS:  # Only a narrow band is relabelled.
        free_mask = dilate_mask(image, initial_mask, radius=3) & dilate_mask(image, ~initial_mask, radius=3)
    else:
        free_mask = dilate_mask(image, initial_mask, max(0.15 * candidate.voxel_count ** (1 / image.grid.ndim), 2))
    free_mask &= ~excluded_mask
    background = ~(free_mask | initial_mask | excluded_mask)
    if cropped.grid.ndim < image.grid.ndim or not background.any() or not initial_mask.any():
        return initial_mask
    graph = VoxelGraph(cropped, _SMOOTHNESS, free_mask, initial_mask)
    prior = _PRIOR_LOG_ODDS * np.where(initial_mask.take(graph.nodes), 1, -1)

    def compute_cut(log_odds: Array) -> Array:
        return graph.compute_min_cut(log_odds + prior)

    # Thresholding smoothed values can displace the boundary either way, so the first colour models exclude it.
    eroded_mask = initial_mask & ~dilate_mask(image, ~initial_mask, radius=1)
    foreground = eroded_mask if eroded_mask.sum() > 0.4 * initial_mask.sum() else initial_mask
    mask = iterate_graph_cut(cropped, graph, foreground, background, compute_cut, max_iterations=2, max_components=3)
    mask = keep_large_components(mask, min_fraction=1)
    return mask | (find_holes(mask) & ~excluded_mask)


def _split_touching_objects(image: SegmentationInput, mask: Array, typical_size: float) -> Array:
    """Label the mask from 1, split by a watershed if the parts are convex. `typical_size` is in voxels."""
    from skimage.morphology import local_maxima, reconstruction
    from skimage.segmentation import expand_labels, watershed

    if (size := np.count_nonzero(mask)) < 2 * _DEFAULT_MIN_VOXELS:
        return mask.view(np.uint8)
    if size > _LARGE_OBJECT_VOXELS and (step := _compute_subsampling_step(mask)) > 1:
        coarse_mask = mask[::step, ::step, ::step].copy()
        coarse_labels = _split_touching_objects(image, coarse_mask, typical_size / step**image.grid.ndim)
        if coarse_labels.max() <= 1:
            return mask.view(np.uint8)
        return expand_labels(coarse_labels, 2)[np.ix_(*(np.arange(length) // step for length in mask.shape))] * mask
    distances = ndimage.gaussian_filter(compute_distance_transform(image, mask), image.to_axis_voxels(0.7))
    # Morphological reconstruction merges the peaks that no clearly lower saddle separates.
    markers, sizes = label_components(
        local_maxima(reconstruction(_MAX_SADDLE_RATIO * distances - 0.1, distances)) & mask
    )
    if len(sizes) > 2:
        labels = watershed(-distances, markers, mask=mask)
        parts = [_describe_shape(image, part_mask) for _, part_mask in iter_components(labels)]
        sizes = np.bincount(labels[mask])[1:]
        is_convex = [
            part.solidity >= _MIN_SPLIT_SOLIDITY and part.length < _MAX_SPLIT_ELONGATION * part.width for part in parts
        ]
        is_valid_split = np.average(is_convex, weights=sizes) > 0.6 and np.median(sizes) > 0.28 * typical_size
        unsplit_solidity = _describe_shape(image, mask[compute_bounding_box(mask)]).solidity
        solidity_gain = np.mean([part.solidity for part in parts]) - unsplit_solidity
        if is_valid_split and solidity_gain > (0.01 if size > 1.3 * typical_size else 0.05):
            return labels
    return mask.view(np.uint8)


def _compute_subsampling_step(mask: Array) -> int:
    """Return a step that preserves the mask's constrictions: it reduces a ball to a radius of about 15 voxels."""
    boundary = mask & ~ndimage.binary_erosion(mask, border_value=1)
    return int(mask.sum()) // (6 * max(int(boundary.sum()), 1))


def _describe_shape(image: SegmentationInput, mask: Array) -> ShapeDescriptor:
    return compute_shape_descriptor(squeeze_mask(image, mask), image.relative_spacing[image.grid.axes])


def _is_compact(image: SegmentationInput, mask: Array) -> bool:
    """Return False for elongated or irregular shapes, such as roads, shores and cracks."""
    shape = _describe_shape(image, mask)
    return shape.solidity >= _MIN_SOLIDITY and shape.length <= _MAX_ELONGATION * shape.width
