"""Object candidates: connected components that are stable across thresholds and salient against their surroundings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from transmorph.segmentation.input import RegionSlices, SegmentationInput
from transmorph.segmentation.morphology import dilate_mask, label_components
from transmorph.segmentation.sampling import resize_volume, sample_indices

Array = np.ndarray
_THRESHOLD_COUNT = 16
_MIN_STABLE_RATIO = 0.45  # A stable component keeps this fraction of its voxels from one threshold to the next.
_MAX_DISTINCT_RATIO = 0.85  # A nested component is a new candidate once it has shrunk to this fraction of the last one.
_MIN_SALIENCE = 1.8


class ObjectCandidate(NamedTuple):
    """A connected component and its contrast statistics.

    Attributes:
        region: its bounding box, with a margin.
        mask: its voxels within `region`.
        contrast: the median distance of its values from the local background, as a fraction of the intensity range.
        salience: `contrast` divided by the spread of the local background.
        sharpness: the fraction of `contrast` that occurs across the boundary.
        mean_color: (C,) its mean value.
    """

    region: RegionSlices
    mask: Array
    contrast: float
    salience: float
    sharpness: float
    mean_color: Array

    @property
    def voxel_count(self) -> int:
        """The number of voxels in `mask`."""
        return int(np.count_nonzero(self.mask))


def detect_candidates(image: SegmentationInput, min_voxels: float, max_voxels: float) -> list[ObjectCandidate]:
    """Detect salient components at multiple thresholds of several contrast maps.

    Args:
        image: the normalized image.
        min_voxels: the minimum size of a component.
        max_voxels: the maximum size of a component.

    Returns:
        The candidates, which may overlap.
    """
    smoothed = image.smooth_volume(image.values, sigma=0.8)
    return [
        candidate
        for contrast in _iter_contrast_maps(image, smoothed)
        for bounding_box, mask in _iter_stable_components(contrast, min_voxels, max_voxels)
        if (candidate := _measure_candidate(image, smoothed, bounding_box, mask))
    ]


def _iter_contrast_maps(image: SegmentationInput, smoothed: Array) -> Iterator[Array]:
    """Yield the brightness, its negative and, for multicoloured objects, the distance from the local background."""
    brightness = smoothed.mean(0) if image.is_color else smoothed[0]
    yield brightness
    yield -brightness
    if len(smoothed) > 1:
        coarse = image.downsample_to(max_voxels=4000)
        kernel_size = (1, *np.where(np.array(coarse.shape) > 1, 11 if image.grid.ndim == 2 else 5, 1))
        background = resize_volume(ndimage.median_filter(coarse.values, kernel_size, mode="reflect"), image.shape)
        distances = np.sqrt(np.square(smoothed - background).sum(0, keepdims=True))
        yield np.sqrt(image.smooth_volume(distances, sigma=1.0)[0])


def _iter_stable_components(
    contrast: Array, min_voxels: float, max_voxels: float
) -> Iterator[tuple[RegionSlices, Array]]:
    """Yield the bounding box and mask of each component whose size changes little with the threshold, as in MSER."""
    low = np.quantile(contrast.ravel()[sample_indices(contrast.size, max_samples=100_000)], 0.2)
    rank = max(contrast.size - int(min_voxels), 0)
    high = np.partition(contrast.ravel(), min(rank, contrast.size - 1))[rank]
    # The components at the previous threshold: their labels, their sizes, and their sizes when last yielded.
    parent_labels = np.zeros(contrast.shape, np.int32)
    parent_sizes = parent_yielded_sizes = np.array([np.inf])
    # The thresholds are denser near the background level, to detect low-contrast objects.
    for threshold in low + (high - low) * np.linspace(0, 1, _THRESHOLD_COUNT + 2)[1:-1] ** 1.6:
        labels, sizes = label_components(contrast > threshold)
        bounding_boxes, yielded_sizes = ndimage.find_objects(labels), np.full(len(sizes), np.inf)
        for label in np.flatnonzero((sizes >= min_voxels) & (sizes <= max_voxels)):
            bounding_box = bounding_boxes[label - 1]
            mask = labels[bounding_box] == label
            parent = parent_labels[bounding_box].flat[mask.argmax()]
            yielded_sizes[label] = parent_yielded_sizes[parent]
            if _MIN_STABLE_RATIO * parent_sizes[parent] <= sizes[label] < _MAX_DISTINCT_RATIO * yielded_sizes[label]:
                yielded_sizes[label] = sizes[label]
                yield bounding_box, mask
        parent_labels, parent_sizes, parent_yielded_sizes = labels, sizes, yielded_sizes


def _measure_candidate(
    image: SegmentationInput, smoothed: Array, bounding_box: RegionSlices, component: Array
) -> ObjectCandidate | None:
    """Compare a component with a ring around it, and return None unless it is salient."""
    if sum(component.shape[axis] == image.shape[axis] for axis in image.grid.axes) >= 2:
        return None  # A component that spans the image along two axes is background.
    ring_width = max(0.25 * np.count_nonzero(component) ** (1 / image.grid.ndim), 3)
    region = image.expand_region(bounding_box, 2 + ring_width)
    values = smoothed[:, *region]
    mask = np.zeros(values.shape[1:], bool)
    spans = zip(bounding_box, region, strict=True)
    mask[tuple(slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in spans)] = component
    dilated_mask = dilate_mask(image, mask, radius=2)
    ring_mask = dilate_mask(image, dilated_mask, ring_width) & ~dilated_mask
    if not ring_mask.any() or np.array_equal(dilated_mask, mask):
        return None
    ring_values = values[:, ring_mask]
    median_rank = ring_values.shape[1] // 2
    background = np.partition(ring_values, median_rank, axis=1)[:, median_rank]
    distances = np.sqrt(np.square(values - background[:, None, None, None]).sum(0))
    contrast = _compute_quantile(distances[mask], 0.5)
    salience = contrast / (_compute_quantile(distances[ring_mask], 0.7) + 0.01)
    if salience < _MIN_SALIENCE:
        return None
    inner_distances = distances[mask & dilate_mask(image, ~mask, radius=2)]
    outer_distances = distances[dilated_mask & ~mask]
    # High contrast outside the boundary means that the threshold has split the object.
    leak_fraction = np.mean(outer_distances > 0.7 * contrast)
    sharpness = (inner_distances.mean() - outer_distances.mean()) / contrast * (1 - leak_fraction)
    return ObjectCandidate(region, mask, contrast, salience, float(sharpness), values[:, mask].mean(1))


def _compute_quantile(values: Array, fraction: float) -> float:
    # np.quantile takes ten times as long on arrays this small.
    rank = int(fraction * len(values))
    return float(np.partition(values, rank)[rank])
