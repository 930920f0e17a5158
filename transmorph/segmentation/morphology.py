"""Binary morphology and connected components. Masks are boolean (I, J, K) arrays in memory order."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from transmorph.segmentation.input import RegionSlices, SegmentationInput

Array = np.ndarray
_FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)
_MIN_DOMINANT_FRACTION = 0.7  # Of the mask's voxels.


def label_components(mask: Array, diagonal: bool = True) -> tuple[Array, Array]:
    """Label the connected components of a mask.

    Args:
        mask: (I, J, K).
        diagonal: whether diagonal neighbours are connected.

    Returns:
        The labels (I, J, K), from 1, and the voxel counts indexed by label, with 0 for the background.
    """
    if len(mask) == 1:  # SciPy is twice as fast without the singleton axis.
        labels = ndimage.label(mask[0], _FULL_CONNECTIVITY[0] if diagonal else None)[0][None]
    else:
        labels = ndimage.label(mask, _FULL_CONNECTIVITY if diagonal else None)[0]
    return labels, np.bincount(labels[mask], minlength=1)


def iter_components(labels: Array) -> Iterator[tuple[RegionSlices, Array]]:
    """Yield the bounding box of each of the consecutive `labels` from 1, and its mask within that box."""
    for label, region in enumerate(ndimage.find_objects(labels), 1):
        yield region, labels[region] == label


def has_dominant_component(mask: Array, diagonal: bool = True) -> bool:
    """Test whether a mask shows one body, such as a head, rather than many objects.

    Args:
        mask: (I, J, K).
        diagonal: whether diagonal neighbours are connected.

    Returns:
        Whether the largest component has more than 70% of the mask's voxels.
    """
    sizes = label_components(mask, diagonal)[1]
    return bool(sizes.max() > _MIN_DOMINANT_FRACTION * sizes.sum())


def keep_large_components(mask: Array, min_fraction: float) -> Array:
    """Remove small connected components.

    Args:
        mask: (I, J, K).
        min_fraction: the minimum size, relative to the largest component.

    Returns:
        The mask of the remaining components.
    """
    labels, sizes = label_components(mask)
    return (sizes >= max(min_fraction * sizes.max(), 1))[labels]


def keep_seeded_components(mask: Array, seed_mask: Array) -> Array:
    """Remove the connected components that contain no seed.

    Args:
        mask: (I, J, K).
        seed_mask: (I, J, K).

    Returns:
        The mask of the remaining components.
    """
    labels, sizes = label_components(mask)
    is_seeded = np.zeros(len(sizes), bool)
    is_seeded[labels[seed_mask & mask]] = True
    return is_seeded[labels]


def find_holes(mask: Array, slice_axis: int | None = None) -> Array:
    """Find the background components that do not touch the array's border.

    Args:
        mask: (I, J, K).
        slice_axis: if set, each slice along this axis is processed independently.

    Returns:
        The mask of the holes.
    """
    structure = ndimage.generate_binary_structure(3, 1)
    if slice_axis is not None:
        np.moveaxis(structure, slice_axis, 0)[::2] = False
    labels, label_count = ndimage.label(~mask, structure)
    is_hole = np.arange(label_count + 1) > 0
    for axis, length in enumerate(mask.shape):
        if length > 1 and axis != slice_axis:
            is_hole[labels.take([0, -1], axis)] = False
    return is_hole[labels]


def dilate_mask(image: SegmentationInput, mask: Array, radius: float) -> Array:
    """Dilate a mask with a box structuring element.

    Args:
        image: supplies the spacing.
        mask: (I, J, K), of the image or of a region of it.
        radius: the box's half-width, in units of the minimum spacing.

    Returns:
        The dilated copy.
    """
    mask = mask.copy()
    for axis in image.grid.axes:
        view, current_radius, target_radius = mask.swapaxes(0, axis), 0, round(radius / image.relative_spacing[axis])
        # Each iteration doubles current_radius, which is many times faster than a maximum filter.
        while (step := min(current_radius + 1, target_radius - current_radius)) > 0:
            view[step:] |= view[:-step]
            view[:-step] |= view[step:]
            current_radius += step
    return mask


def compute_distance_transform(image: SegmentationInput, mask: Array) -> Array:
    """Compute the Euclidean distance from each voxel to the nearest voxel outside a mask.

    Args:
        image: supplies the spacing.
        mask: (I, J, K), of the image or of a region of it.

    Returns:
        (I, J, K) distances, in units of the minimum spacing.
    """
    spacing = image.relative_spacing[image.grid.axes]
    return ndimage.distance_transform_edt(squeeze_mask(image, mask), spacing).reshape(mask.shape)


def compute_bounding_box(mask: Array) -> RegionSlices:
    """Return the bounding box of a non-empty `mask`, as one slice per axis."""
    axis_indices = [np.flatnonzero(mask.any(other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in axis_indices)


def is_truncated(mask: Array, region: RegionSlices, shape: tuple[int, ...]) -> bool:
    """Test whether a mask may continue outside its region.

    Args:
        mask: the mask within `region`.
        region: one slice per axis.
        shape: the shape of the whole image.

    Returns:
        Whether `mask` touches a face of `region` that is not a face of the image.
    """
    return any(
        (span.start > 0 and mask.take(0, axis).any()) or (span.stop < length and mask.take(-1, axis).any())
        for axis, (span, length) in enumerate(zip(region, shape, strict=True))
    )


def squeeze_mask(image: SegmentationInput, mask: Array) -> Array:
    """Return `mask` without its singleton first axis if `image` is 2-D, and otherwise unchanged."""
    return mask[0] if image.grid.ndim == 2 else mask
