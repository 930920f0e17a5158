"""Summary statistics of an image, which detect inputs outside a model's training distribution.

A model file stores only their ranges, which cannot identify a subject.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from transmorph.preprocessing.pyramid import ImagePyramid

_LEVEL_EDGE_VOXELS = {2: 96, 3: 40}  # By dimension: the edge of the measured level, as a square or cube of equal size.
_MIN_FOREGROUND_CONTRAST = 0.1  # To the padding value, in normalized intensity.
_MIN_FOREGROUND_VOXELS = 20  # With fewer, the entire image is used.
_CORE_FRACTION = 0.35  # Of the foreground voxels, by Mahalanobis distance from their centroid.


class _ProfileFeature(NamedTuple):
    tolerance: float  # The accepted distance outside the training range.
    message: str


_SIZE_FEATURES = {
    "log_length": _ProfileFeature(0.2, "its foreground differs in size"),
    "log_breadth": _ProfileFeature(0.2, "its foreground differs in size"),
}
_FEATURES = _SIZE_FEATURES | {
    "skew": _ProfileFeature(0.15, "its contrast differs"),
    "log_spread": _ProfileFeature(0.5, "its contrast differs"),
}


def compute_image_profile(pyramid: ImagePyramid) -> dict[str, float]:
    """Measure the extent of the foreground and the shape of the intensity histogram in its core.

    Args:
        pyramid: the image.

    Returns:
        The log standard deviations (mm) along the longest and shortest principal axes, and the histogram's skew and
        log relative spread, by feature name.
    """
    ndim = pyramid.grid.ndim
    level = pyramid.get_level(pyramid.grid.edge_length_mm / _LEVEL_EDGE_VOXELS[ndim])
    values = level.values[0].mean(0).cpu().numpy()
    foreground = np.abs(values - (pyramid.padding_value or 0)) > _MIN_FOREGROUND_CONTRAST
    foreground |= foreground.sum() < _MIN_FOREGROUND_VOXELS
    points = np.argwhere(foreground) @ level.grid.affine[:3, :3].T
    variances, axes = np.linalg.eigh(np.cov(points.T))
    variances, axes = variances[-ndim:] + 1e-6, axes[:, -ndim:]
    squared_distances = ((((points - points.mean(0)) @ axes) ** 2) / variances).sum(1)
    core_values = values[foreground][squared_distances <= np.quantile(squared_distances, _CORE_FRACTION)]
    (low, high), mean = np.quantile(core_values, (0.05, 0.95)), core_values.mean()
    features = {
        "log_length": np.log(variances[-1]) / 2,
        "log_breadth": np.log(variances[0]) / 2,
        "skew": (high + low - 2 * mean) / (high - low + 1e-6),
        "log_spread": np.log((high - low + 1e-3) / (mean + 1e-3)),
    }
    return {name: round(float(value), 3) for name, value in features.items()}


def compute_profile_ranges(
    profiles: Iterable[Mapping[str, float]], include_contrast: bool = True
) -> dict[str, list[float]]:
    """Compute the range of each feature over a data set.

    Args:
        profiles: results of `compute_image_profile`.
        include_contrast: False omits the features of the histogram, for a model that is trained on any contrast.

    Returns:
        `[minimum, maximum]` by feature name.
    """
    profiles = list(profiles)
    names = _FEATURES if include_contrast else _SIZE_FEATURES
    return {name: [reduce(profile[name] for profile in profiles) for reduce in (min, max)] for name in names}


def describe_domain_shift(pyramid: ImagePyramid, training_ranges: Mapping[str, Sequence[float]]) -> list[str]:
    """Describe the features in which an image lies outside the training distribution.

    Args:
        pyramid: the image.
        training_ranges: the result of `compute_profile_ranges` for the training images.

    Returns:
        Distinct messages; none if the image is within the tolerances.
    """
    profile, messages = compute_image_profile(pyramid), []
    for name, (tolerance, message) in _FEATURES.items():
        low, high = training_ranges.get(name, (-np.inf, np.inf))
        if not low - tolerance <= profile[name] <= high + tolerance and message not in messages:
            messages.append(message)
    return messages
