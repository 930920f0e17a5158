"""Detection of intensity outliers: a few spots or isolated voxels far outside the range of the anatomy."""

import numpy as np
from torch import Tensor

_CLIPPING_QUANTILE, _BULK_QUANTILE = 0.98, 0.95  # Of all values, for their mean; of the values above that mean.
# Multiples of the bulk's range. Outliers lie above the first, and most of them above the second.
_OUTLIER_FACTOR, _DETACHED_FACTOR = 2.5, 5
_MIN_MEDIAN_FRACTION = 0.25  # Of the bulk's range. With a lower median, the bulk is the tail of a bright object.
_MIN_OUTLIER_COUNT = 10  # In the sample.
_MAX_SPOT_COUNT = 8  # More spots are the subject, such as cells or beads.
_MIN_SPOT_VOXELS = 8
# The second differences of anatomy grow between two lags. Those of noise are constant, and those of shading are 0.
_SHORT_LAG_FRACTION, _MIN_SHORT_LAG_VOXELS, _LAG_RATIO = 0.025, 3, 2.5
_MIN_ENERGY_GAIN = 0.3  # Of the mean squared second difference, as a fraction of the variance.


def estimate_outlier_threshold(volume: Tensor, values: np.ndarray, sign: int) -> float:
    """Estimate the intensity beyond which voxels are outliers.

    Outliers are detached from the histogram of the other voxels, which must show anatomy by themselves. A small
    bright object on a background of noise is therefore no outlier.

    Args:
        volume: one channel, (I, J, K).
        values: a sorted sample of its finite values, without padding.
        sign: 1 for bright outliers, -1 for dark ones.

    Returns:
        The threshold in the units of `volume`, which is infinite if there are no outliers.
    """
    values = sign * values[::sign].astype(np.float64)
    low = values[int((1 - _CLIPPING_QUANTILE) * len(values))]
    clipped = values.clip(low, values[int(_CLIPPING_QUANTILE * len(values))])
    upper = values[min(np.searchsorted(values, clipped.mean()), len(values) - 1) :] - low
    bulk_range = upper[int(_BULK_QUANTILE * len(upper))]
    outlier_count, detached_count = (np.sum(upper > f * bulk_range) for f in (_OUTLIER_FACTOR, _DETACHED_FACTOR))
    is_detached = detached_count > max(outlier_count / 2, _MIN_OUTLIER_COUNT)
    if is_detached and upper[len(upper) // 2] > _MIN_MEDIAN_FRACTION * bulk_range > 0:
        array = np.nan_to_num((sign * volume.float().cpu().numpy().squeeze() - float(low)) / float(bulk_range))
        if _has_anatomy(array) and _count_spots(array > _DETACHED_FACTOR) <= _MAX_SPOT_COUNT:
            return float(sign * (low + _OUTLIER_FACTOR * bulk_range))
    return sign * np.inf


def _has_anatomy(array: np.ndarray) -> bool:
    """Test whether the inliers of an array, whose bulk is in [0, 1], have structure at intermediate scales."""
    rows = np.moveaxis(np.where(array > _OUTLIER_FACTOR, np.nan, array.clip(0, 1)), np.argmax(array.shape), 0)
    lag = max(_SHORT_LAG_FRACTION * len(rows), _MIN_SHORT_LAG_VOXELS)
    if len(rows) <= 3 * _LAG_RATIO * lag:
        return False
    short, long = (
        np.nanmean((rows[2 * step :] - 2 * rows[step:-step] + rows[: -2 * step]) ** 2)
        for step in (round(lag), round(_LAG_RATIO * lag))
    )
    return bool(long - short > _MIN_ENERGY_GAIN * np.nanvar(rows))


def _count_spots(mask: np.ndarray) -> int:
    from scipy import ndimage

    return int(np.sum(np.bincount(ndimage.label(mask)[0][mask]) >= _MIN_SPOT_VOXELS))
