"""Selection of objects among candidates, with the highest-scoring candidates as exemplars of size and colour."""

import math

import numpy as np

from transmorph.segmentation.candidates import ObjectCandidate
from transmorph.segmentation.input import SegmentationInput

Array = np.ndarray
# Fractions of the mean of the three highest scores: for an exemplar, and for a candidate that resembles the exemplars.
_MIN_EXEMPLAR_SCORE, _MIN_SIMILAR_SCORE = 0.55, 0.25
_SUFFICIENT_SALIENCE = 2.5  # On a background without clutter.
_SATURATION_LENGTH = 45  # The edge length in voxels above which size no longer increases the score.
_BORDER_WEIGHT = 0.15  # A candidate that the image border truncates is usually background: a shore, a field or a roof.
_MAX_SIZE_RATIO = 2.5  # Between a candidate of typical size and the exemplars' median.
_MAX_OVERLAP_FRACTION = 0.05  # Of a candidate's voxels.


def select_candidates(image: SegmentationInput, candidates: list[ObjectCandidate]) -> list[ObjectCandidate]:
    """Score the candidates, suppress overlaps, and reject clutter.

    Args:
        image: the normalized image.
        candidates: the output of `detect_candidates`.

    Returns:
        Non-overlapping candidates, by descending score.
    """
    if not any(candidate.salience >= _SUFFICIENT_SALIENCE for candidate in candidates):
        return []
    size, contrast, salience, sharpness = np.array(
        [(item.voxel_count, item.contrast, item.salience, item.sharpness) for item in candidates]
    ).T
    touches_border = np.array([_touches_border(image, candidate) for candidate in candidates])
    # Sharpness penalizes clouds and shadows; size penalizes small components that are salient by chance.
    quality = (salience - 1) ** 0.8 * sharpness.clip(0.02, 0.55) ** 1.5 * contrast**0.3
    quality *= np.where(touches_border, _BORDER_WEIGHT, 1)
    exponent = 1.4 / image.grid.ndim
    saturation_size = max(_SATURATION_LENGTH**image.grid.ndim, 0.002 * image.grid.voxel_count)
    scores = quality * size.clip(max=saturation_size) ** exponent
    typical_size = np.median(size[_select_exemplars(_suppress_non_maxima(image, candidates, scores), scores)])
    # Rescore relative to typical_size, so that a cluster of objects no longer outscores its members.
    scores = quality * (size / typical_size).clip(max=1) ** exponent * (2 * typical_size / size).clip(max=1) ** 0.5
    ranking = _suppress_non_maxima(image, candidates, scores)
    exemplars = _select_exemplars(ranking, scores)

    colors = np.array([candidate.mean_color for candidate in candidates])
    color_distances = np.linalg.norm(colors - np.median(colors[exemplars], axis=0), axis=1)
    has_typical_size = np.abs(np.log(size / typical_size)) < math.log(_MAX_SIZE_RATIO)
    is_selected = color_distances < 0.3 * np.median(contrast[exemplars])
    is_selected &= has_typical_size & (scores > _MIN_SIMILAR_SCORE * scores[ranking[:3]].mean())
    is_selected[exemplars] = True
    is_salient = (salience >= _SUFFICIENT_SALIENCE) & ~(touches_border & (size > 3 * typical_size))
    is_distinct = is_salient & (sharpness > 0.5 * np.median(sharpness[exemplars]))
    high_salience = max(2 * _SUFFICIENT_SALIENCE, 0.6 * np.median(salience[exemplars]))
    is_selected |= has_typical_size & is_distinct & (salience > high_salience)
    # Clutter consists of small components, so an image with few of those has none.
    if np.mean((size > typical_size / 4)[ranking]) > 0.6:
        is_selected |= is_salient
    # If few candidates were rejected, accept the distinct ones too: first those above a minimum size, then all.
    selected_count = is_selected[ranking].sum()
    for is_eligible in (size > typical_size / 6, size > 0):
        if (is_eligible & ~is_selected)[ranking].sum() <= 1.5 * selected_count + 4:
            is_selected |= is_eligible & is_distinct
    return [candidates[index] for index in ranking[is_selected[ranking]]]


def _suppress_non_maxima(image: SegmentationInput, candidates: list[ObjectCandidate], scores: Array) -> Array:
    """Return the indices of the candidates that overlap no higher-scoring one, by descending score."""
    occupied, indices = np.zeros(image.shape, bool), []
    for index in np.argsort(-scores, kind="stable"):
        candidate = candidates[index]
        overlap_count = np.count_nonzero(occupied[candidate.region] & candidate.mask)
        if overlap_count < _MAX_OVERLAP_FRACTION * candidate.voxel_count:
            occupied[candidate.region] |= candidate.mask
            indices.append(index)
    return np.array(indices)


def _select_exemplars(ranking: Array, scores: Array) -> Array:
    return ranking[scores[ranking] >= _MIN_EXEMPLAR_SCORE * scores[ranking[:3]].mean()]


def _touches_border(image: SegmentationInput, candidate: ObjectCandidate) -> bool:
    # A candidate's region has a margin around its mask, except at the image border.
    return any(candidate.mask.take((0, -1), axis).any() for axis in image.grid.axes if image.shape[axis] > 8)
