"""Detection of artificial backgrounds: constant padding around an image, and the fill value of a masked image."""

from dataclasses import replace

import numpy as np

from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.morphology import compute_bounding_box
from transmorph.segmentation.sampling import sample_voxels

Array = np.ndarray
_MAX_SAMPLES = 100_000
# Intensity differences, as fractions of the intensity range.
_EQUAL_TOLERANCE, _NEAR_TOLERANCE, _UNIFORM_TOLERANCE, _MIN_FOREGROUND_CONTRAST = 1e-5, 0.05, 0.1, 0.3
_MIN_UNIFORM_FRACTION, _MIN_CONSTANT_FRACTION = 0.6, 0.9  # Of the border voxels.


def estimate_uniform_background(border_values: Array) -> Array | None:
    """Estimate the background value from the image border.

    Args:
        border_values: (C, N) normalized values of the border voxels.

    Returns:
        Their median (C,), or None if the border is not uniform.
    """
    median = np.median(border_values, axis=1)
    is_near_median = np.linalg.norm(border_values.T - median, axis=1) < _UNIFORM_TOLERANCE
    return median if is_near_median.mean() > _MIN_UNIFORM_FRACTION else None


def is_rectangular(mask: Array) -> bool:
    """Return whether the boolean `mask` (I, J, K) fills more than 95% of its bounding box."""
    return bool(mask.any() and mask[compute_bounding_box(mask)].mean() > 0.95)


def replace_padding(image: SegmentationInput) -> SegmentationInput:
    """Replace constant padding with the background value, since a threshold would separate only image from padding.

    Args:
        image: the normalized image.

    Returns:
        A copy without padding, or `image` itself if it is CT or has no rectangular padding.
    """
    if image.skin_threshold is not None:
        return image
    for corner in (0, -1):
        unpadded_mask = (image.values != image.values[:, corner, corner, corner, None, None, None]).any(0)
        if not is_rectangular(unpadded_mask):
            continue
        region = compute_bounding_box(unpadded_mask)
        if unpadded_mask[region].shape == image.shape:
            continue
        cropped = image.crop_region(region)
        background = estimate_uniform_background(cropped.values[:, cropped.create_border_mask()])
        if background is None:
            continue
        contrast = np.linalg.norm(sample_voxels(cropped.values, _MAX_SAMPLES).T - background, axis=1)
        # A uniform rectangle is itself the foreground.
        if np.mean(contrast > _MIN_FOREGROUND_CONTRAST) > 0.01:
            values = np.empty_like(image.values)
            values[:] = background[:, None, None, None]
            values[:, *region] = cropped.values
            return replace(image, values=values)
    return image


def detect_premasked_foreground(image: SegmentationInput) -> Array | None:
    """Detect a fill value that lies within the foreground's intensity range, as 0 does after masking and z-scoring.

    Args:
        image: the normalized image.

    Returns:
        The mask (I, J, K) of the voxels that differ from the fill value, or None if there is no such value.
    """
    if len(image.values) > 1 or image.skin_threshold is not None:
        return None
    border_values = image.values[0, image.create_border_mask()]
    fill_value = np.median(border_values)
    if np.mean(np.abs(border_values - fill_value) <= _EQUAL_TOLERANCE) < _MIN_CONSTANT_FRACTION:
        return None
    mask = np.abs(image.values[0] - fill_value) > _EQUAL_TOLERANCE
    differences = image.values[0, mask] - fill_value
    bins = (differences < -_NEAR_TOLERANCE, np.abs(differences) <= _NEAR_TOLERANCE, differences > _NEAR_TOLERANCE)
    return mask if min(map(np.count_nonzero, bins)) > 0.1 * len(differences) and not is_rectangular(mask) else None
