"""Mean-shift binarization: filter until the entropy converges, then threshold into foreground and background."""

import math
from typing import NamedTuple

import numpy as np

from transmorph.segmentation.background import detect_premasked_foreground, estimate_uniform_background, is_rectangular
from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.mean_shift import apply_mean_shift
from transmorph.segmentation.morphology import has_dominant_component, label_components
from transmorph.segmentation.sampling import sample_indices, sample_voxels

Array = np.ndarray
_MAX_PASSES = 12
_ENTROPY_TOLERANCE = 0.02  # The change per pass at convergence, as a fraction of the input's entropy.
_ENTROPY_LEVELS = 256
_MAX_SAMPLES = 500_000
_MIN_RANGE_RADIUS, _MIN_DESPECKLE_NOISE = 0.03, 0.01  # Fractions of the intensity range.
_DIM_QUANTILE = 1 / 3  # The quantile of the foreground that represents its low-intensity tissue.
# Fractions of the voxels. A larger low-intensity region is the air in a circular field of view.
_MIN_BODY_FRACTION, _MAX_BODY_FRACTION = 0.03, 0.6
_MIN_BRIGHT_BORDER_FRACTION = 0.7  # Of the border voxels of a bright-field image.


class BinarizationResult(NamedTuple):
    """The output of `binarize_image`.

    Attributes:
        mask: the boolean foreground (I, J, K).
        entropies: the entropy of the input and after each pass, in bits.
    """

    mask: Array
    entropies: list[float]


def binarize_image(
    image: SegmentationInput,
    spatial_radius: float | None = None,
    range_radius: float | None = None,
    threshold_fraction: float = 0.5,
) -> BinarizationResult:
    """Separate foreground from background by iterated mean-shift filtering and a threshold.

    Args:
        image: the normalized image.
        spatial_radius: in units of the minimum spacing; by default 3 in 2-D and 2 in 3-D.
        range_radius: a fraction of the intensity range; by default proportional to the noise level.
        threshold_fraction: the threshold's position between the background (0) and the low-intensity foreground (1).

    Returns:
        The mask and the entropy after each pass.
    """
    radii = image.to_axis_voxels(spatial_radius or (3.0 if image.grid.ndim == 2 else 2.0))
    range_radius = range_radius or max(2.2 * image.noise_level, _MIN_RANGE_RADIUS)
    values, entropies = image.values, [compute_entropy(image.values)]
    for _ in range(_MAX_PASSES):
        values = apply_mean_shift(values, radii.tolist(), range_radius)
        # Each pass reduces the noise, so the same range_radius would only blur low-contrast edges.
        range_radius = max(range_radius / 2, min(range_radius, _MIN_RANGE_RADIUS))
        entropies.append(compute_entropy(values))
        # Averaging spreads integer values over more levels, which can cancel the first pass's decrease in entropy.
        if len(entropies) > 2 and abs(entropies[-1] - entropies[-2]) <= _ENTROPY_TOLERANCE * entropies[0]:
            break
    mask = _threshold_foreground(image, values, threshold_fraction)
    if image.noise_level > _MIN_DESPECKLE_NOISE:
        # A noise outlier has no neighbour within range_radius, so the filter leaves it as a small component.
        min_size = math.prod(np.maximum(radii, 1))
        for is_foreground in (True, False):
            labels, sizes = label_components(mask == is_foreground, diagonal=is_foreground)
            mask ^= ((sizes > 0) & (sizes < min(min_size, sizes.max())))[labels]
    return BinarizationResult(mask, entropies)


def compute_entropy(values: Array) -> float:
    """Compute the Shannon entropy of the intensity histogram, with 256 levels per unit.

    Args:
        values: (C, I, J, K) normalized values.

    Returns:
        The mean entropy of the channels, in bits.
    """
    levels = np.rint(sample_voxels(values, _MAX_SAMPLES) * (_ENTROPY_LEVELS - 1)).astype(np.int32)
    histograms = [np.bincount(channel - channel.min()) / len(channel) for channel in levels]
    return float(np.mean([-(p[p > 0] * np.log2(p[p > 0])).sum() for p in histograms]))  # -sum(p log2 p)


def _threshold_foreground(image: SegmentationInput, filtered_values: Array, threshold_fraction: float) -> Array:
    if image.skin_threshold is not None:
        return filtered_values[0] > image.skin_threshold
    if (mask := detect_premasked_foreground(image)) is not None:
        return mask
    border_mask = image.create_border_mask()
    if (background := estimate_uniform_background(filtered_values[:, border_mask])) is not None:
        # The foreground may differ from a uniform background in any direction of the channel space.
        contrast = np.linalg.norm(filtered_values - background[:, None, None, None], axis=0)
        if image.grid.ndim == 3 and (mask := _detect_low_intensity_body(image, contrast)) is not None:
            return mask
    else:
        principal_axis = np.linalg.eigh(np.atleast_2d(np.cov(sample_voxels(filtered_values, _MAX_SAMPLES))))[1][:, -1]
        sign = 1 if principal_axis.sum() >= 0 else -1
        contrast = np.tensordot(principal_axis.astype(np.float32) * sign, filtered_values, 1)
        if image.grid.ndim == 2:
            bright_fraction = np.mean(contrast[border_mask] > _compute_otsu_threshold(contrast))
            contrast = -contrast if bright_fraction > _MIN_BRIGHT_BORDER_FRACTION else contrast
    return contrast > _compute_foreground_threshold(contrast, threshold_fraction)


def _detect_low_intensity_body(image: SegmentationInput, contrast: Array) -> Array | None:
    """Return the mask of a body that is much darker than its hot spots (brain and bladder on PET), if there is one."""
    samples, border_values = _sample_values(contrast), contrast[image.create_border_mask()]
    threshold = _compute_foreground_threshold(samples)
    remaining = samples[samples <= threshold]
    min_fraction = max(3 * np.mean(samples > threshold), _MIN_BODY_FRACTION)
    for _ in range(3):  # Organs may have several levels of uptake.
        if min_fraction > _MAX_BODY_FRACTION or np.ptp(remaining) < 1e-4:
            break
        threshold = _compute_foreground_threshold(remaining)
        outer_fraction, fraction, inner_fraction = (np.mean(samples > factor * threshold) for factor in (0.6, 1, 1.3))
        if min_fraction < fraction < _MAX_BODY_FRACTION and np.mean(border_values > threshold) < 0.25:
            # Unlike scatter, a body has a sharp boundary and a plateau. Unlike padded air, it is above the noise level
            # and is not rectangular.
            mask, plateau = contrast > threshold, np.median(samples[samples > threshold])
            is_body = outer_fraction < 1.4 * inner_fraction and 3 * image.noise_level < plateau < 3.5 * threshold
            if is_body and not is_rectangular(mask) and has_dominant_component(mask, diagonal=False):
                return mask
        remaining = remaining[remaining <= threshold]
    return None


def _sample_values(values: Array) -> Array:
    return values.ravel()[sample_indices(values.size, _MAX_SAMPLES)]


def _compute_otsu_threshold(values: Array) -> float:
    from skimage.filters import threshold_otsu

    return float(threshold_otsu(_sample_values(values)))


def _compute_foreground_threshold(contrast: Array, fraction: float = 0.5) -> float:
    """Return a threshold below the low-intensity foreground, which Otsu's method assigns to the background."""
    samples, threshold = np.sort(_sample_values(contrast)), _compute_otsu_threshold(contrast)
    for _ in range(20):
        rank = int(np.searchsorted(samples, threshold, "right"))
        if rank == len(samples):
            break
        threshold = float(samples[rank // 2] + samples[rank + int(_DIM_QUANTILE * (len(samples) - rank))]) / 2
    background = float(samples[int(np.searchsorted(samples, threshold, "right")) // 2])
    return background + 2 * fraction * (threshold - background)
