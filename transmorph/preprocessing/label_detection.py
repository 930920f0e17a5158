"""Detection of label maps from their values, since label maps and intensity images can have any dtype.

Two statistics of adjacent foreground voxels are used. Coherence is the fraction of pairs with equal values. The unit
step fraction is the fraction of unequal pairs whose values are consecutive in rank.
"""

import numpy as np

from transmorph.geometry.image import Image

_SAMPLE_VOXEL_COUNT = 100_000
_MAX_AIR_HU = -900
_MIN_ANISOTROPY = 1.1  # ratio of spacings
_MIN_COHERENCE, _MAX_SMOOTH_COHERENCE = 0.55, 0.85
_MIN_MASKED_BAND_COHERENCE, _MIN_AXIS_ALIGNED_BAND_COHERENCE = 0.45, 0.7
_MIN_SMOOTH_UNIT_STEP_FRACTION, _MIN_BAND_UNIT_STEP_FRACTION = 0.6, 0.9
_MAX_COHERENCE_ONLY_LEVELS = 12  # With at most this many distinct values, coherence alone decides.
_MAX_ADJACENT_LABELS = 12  # mean number per label
_MAX_BAND_COUNT = 128


def is_label_map(image: Image) -> bool:
    """Test whether the values are integers that form regions, with no ordering between adjacent regions.

    Args:
        image: the channels of a colour image are combined into one ID.

    Returns:
        True for a label map, and False for an intensity image.
    """
    planes = _sample_planes(image)
    if planes.dtype.kind == "f":
        planes = np.nan_to_num(planes, posinf=0, neginf=0)
        if (planes != np.rint(planes)).any():
            return False
    if planes.min() < _MAX_AIR_HU:
        return False
    ids = planes[0]
    for channel in planes[1:]:
        ids = (ids.astype(np.int64) << 16) + channel.astype(np.int64)
    levels, counts = np.unique(ids, return_counts=True)
    ranks, background = np.searchsorted(levels, ids), counts.argmax()
    first = np.concatenate((ranks[:, 1:].ravel(), ranks[:, :, 1:].ravel()))
    second = np.concatenate((ranks[:, :-1].ravel(), ranks[:, :, :-1].ravel()))
    # Pairs with the background are uninformative: a thin vessel has few others.
    is_foreground = (first != background) & (second != background)
    if not is_foreground.any():
        # Isolated voxels are landmark IDs if the dtype is an integer type, and otherwise intensities.
        return len(levels) == 1 or not image.data.is_floating_point()
    boundary_levels = np.unique(np.r_[first[second == background], second[first == background]])
    is_masked = len(boundary_levels) > len(levels) / 2
    row_edges, column_edges = np.split(is_foreground & (first != second), [ranks[:, 1:].size])
    is_axis_aligned = not (row_edges.any() and column_edges.any())
    first, second = first[is_foreground], second[is_foreground]
    is_equal = first == second
    if is_equal.all():
        return True
    coherence = _compute_median_fraction(first, second, is_equal)
    first, second = first[~is_equal], second[~is_equal]
    rank_steps = np.abs(first - second)
    unit_step_fraction = _compute_median_fraction(first, second, rank_steps == 1)
    # Thin numbered bands have unit steps like a smooth image, but most end at a mask's boundary, or are axis-aligned.
    is_banded = is_masked and coherence > _MIN_MASKED_BAND_COHERENCE
    is_banded |= is_axis_aligned and coherence > _MIN_AXIS_ALIGNED_BAND_COHERENCE
    if is_banded and unit_step_fraction > _MIN_BAND_UNIT_STEP_FRACTION and len(levels) <= _MAX_BAND_COUNT:
        return True
    if coherence < _MIN_COHERENCE or len(levels) <= _MAX_COHERENCE_ONLY_LEVELS:
        return coherence >= _MIN_COHERENCE
    # A smooth image has narrow plateaus with unit steps between them. Vertebra labels have unit steps, but are wide.
    is_smooth = coherence < _MAX_SMOOTH_COHERENCE and unit_step_fraction > _MIN_SMOOTH_UNIT_STEP_FRACTION
    # After nearest-neighbour upsampling, each intensity is adjacent to many others, most of them close in rank.
    adjacent_level_count = len(np.unique(first * len(levels) + second)) / len(levels)
    is_upsampled = adjacent_level_count > _MAX_ADJACENT_LABELS and np.median(rank_steps) < len(levels) / 6
    return not (is_smooth or is_upsampled)


def _compute_median_fraction(first: np.ndarray, second: np.ndarray, is_selected: np.ndarray) -> float:
    """Return the fraction of a value's pairs that are selected, as an unweighted median over the distinct values."""
    values = np.r_[first, second]
    pair_counts, selected_counts = np.bincount(values), np.bincount(values, np.r_[is_selected, is_selected])
    return float(np.median(selected_counts[pair_counts > 0] / pair_counts[pair_counts > 0]))


def _sample_planes(image: Image) -> np.ndarray:
    """Return (channels, planes, rows, columns): evenly spaced non-constant planes along the coarsest axis."""
    volume, grid = image.to_packed()
    axis = 0 if grid.ndim < 3 or grid.spacing.max() < _MIN_ANISOTROPY * grid.spacing[0] else int(grid.spacing.argmax())
    values = np.moveaxis(volume[0].detach().cpu().numpy(), 1 + axis, 1)
    indices = np.flatnonzero(np.fmin.reduce(values, (0, 2, 3)) != np.fmax.reduce(values, (0, 2, 3)))
    if not len(indices):
        return values[:, None, :, :1, 0]
    count = min(len(indices), max(_SAMPLE_VOXEL_COUNT // values[0, 0].size, 4))
    return values[:, indices[((np.arange(count) + 0.5) * len(indices) / count).astype(int)]]
