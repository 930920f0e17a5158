"""Estimation of an image's robust intensity range, background and padding."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from transmorph.geometry.outliers import estimate_outlier_threshold

_MAX_SAMPLE_COUNT = 100_000
_FACE_SAMPLE_COUNT = 2000
_SAMPLING_STRIDES = 1, 3, 7, 13, 29, 61, 127, 251, 509, 1021, 2039, 65521  # Primes do not alias with the row length.
# No tissue is below air, -1000 HU. Scanners write lower values outside the reconstruction circle.
_MIN_AIR_HU, _MAX_AIR_HU = -1100, -900
_MAX_PADDING_HU = -1400
_MIN_UNIFORM_BORDER_FRACTION = 0.5
_MIN_BACKGROUND_FRACTION = 0.01  # A background value in more of the voxels is included in the range.
_MIN_BRIGHT_FIELD_LEVEL = 0.8  # The lower quartile of the border, as a fraction of the range.


class IntensityStatistics(NamedTuple):
    """The intensity statistics of one channel.

    Attributes:
        low: the lower end of the robust range, which excludes outliers.
        high: the upper end of that range.
        background: the value assumed outside the image.
        padding_threshold: lower values are a CT scanner's padding, not measurements; None without such padding.
        padding_value: the value of most border voxels in a masked or padded image, and otherwise None.
        inlier_range: values outside it are outliers, such as a hot spot or metal; None without outliers.
    """

    low: float
    high: float
    background: float
    padding_threshold: float | None
    padding_value: float | None = None
    inlier_range: tuple[float, float] | None = None

    @property
    def has_ct_air(self) -> bool:
        """Whether `low` is the value of air in Hounsfield units."""
        return _MIN_AIR_HU <= self.low < _MAX_AIR_HU


def compute_intensity_statistics(volume: Tensor) -> IntensityStatistics:
    """Estimate the intensity statistics from a deterministic sample of the finite values.

    Args:
        volume: one channel, (I, J, K).

    Returns:
        The statistics, in the units of `volume`; zeros if no value is finite.
    """
    flat = volume.reshape(-1)
    stride = next(stride for stride in _SAMPLING_STRIDES if len(flat) <= _MAX_SAMPLE_COUNT * stride)
    values = _sort_finite(flat[::stride])
    if not len(values) or values[0] == values[-1]:  # The sample can miss a small object.
        values = _sort_finite(flat)
    if not len(values):
        return IntensityStatistics(0.0, 0.0, 0.0, None)

    air_start, air_stop = np.searchsorted(values, (_MIN_AIR_HU, _MAX_AIR_HU))
    # Unlike the tail of a signed map, padding is a single value, and the histogram has a peak of air above it.
    has_air_peak = air_stop - air_start > max(air_start / 50, 10)
    is_padded = air_start > 0 and values[0] == values[air_start // 2] < _MAX_PADDING_HU and has_air_peak
    values = values[air_start:] if is_padded else values

    faces = [volume.select(axis, end).reshape(-1) for axis in range(3) for end in (0, -1) if volume.shape[axis] > 1]
    border = np.concatenate([_sort_finite(face[:: 1 + len(face) // _FACE_SAMPLE_COUNT]) for face in faces] or [values])
    border = np.sort(border[border >= values[0]] if is_padded else border)
    is_uniform = len(border) > 0 and np.mean(border == border[len(border) // 2]) > _MIN_UNIFORM_BORDER_FRACTION
    background = border[len(border) // 2] if is_uniform else values[0]

    if inlier_range := _estimate_inlier_range(volume, values):
        values = values[(values >= inlier_range[0]) & (values <= inlier_range[1])]
        background = background if is_uniform else values[0]

    # The 0.1 and 99.8 percentiles are those of the foreground, however small a fraction of the image it is.
    foreground = values[values != background] if values[0] != values[-1] else values
    low, high = foreground[len(foreground) // 1000], foreground[-1 - len(foreground) // 500]
    if is_uniform or low == high or np.mean(values == background) > _MIN_BACKGROUND_FRACTION:
        low, high = min(low, background), max(high, background)
    padding_threshold = _MIN_AIR_HU if is_padded else None
    statistics = IntensityStatistics(float(low), float(high), float(low), padding_threshold, None, inlier_range)
    if not is_uniform:
        # In a bright-field image the foreground is darker than the background.
        bright_level = low + _MIN_BRIGHT_FIELD_LEVEL * (high - low)
        is_bright_field = min(volume.shape) == 1 and len(border) and border[len(border) // 4] > bright_level
        return statistics._replace(background=float(border[len(border) // 2])) if is_bright_field else statistics
    # The background of a cropped CT is air, even if its border is tissue.
    is_cropped_ct = statistics.has_ct_air and background > _MAX_AIR_HU
    return statistics._replace(background=float(low if is_cropped_ct else background), padding_value=float(background))


def _estimate_inlier_range(volume: Tensor, values: np.ndarray) -> tuple[float, float] | None:
    """Return the thresholds of the dark and the bright outliers, or None if there are none."""
    has_air = _MIN_AIR_HU <= values[len(values) // 1000] < _MAX_AIR_HU  # Gas in a cropped CT is a measurement.
    lower = -np.inf if has_air else estimate_outlier_threshold(volume, values, sign=-1)
    upper = estimate_outlier_threshold(volume, values, sign=1)
    return (lower, upper) if np.isfinite((lower, upper)).any() else None


def _sort_finite(values: Tensor) -> np.ndarray:
    array = values.float().cpu().numpy()
    return np.sort(array[np.isfinite(array)])
