"""The value that resampling puts outside an image."""

from typing import NamedTuple

from torch import Tensor

from transmorph.geometry.image import Image
from transmorph.geometry.intensity import IntensityStatistics

_AIR_HU = -1000.0
_MIN_NOISY_AIR_HU = -1500  # The lower end of the intensity range of a noisy CT.
# On CT, air is a peak of the histogram, and few voxels lie between lung and fat. A signed map has a tail instead.
_AIR_BAND_HU, _VALLEY_BAND_HU = (-1100, -900), (-500, -300)
_MIN_AIR_PER_VALLEY = 0.6  # Ratio of the voxel counts in these bands.
_SAMPLE_COUNT = 100_000
_MIN_BRIGHT_FIELD_LEVEL = 0.8  # The background's position in the intensity range.


class FillValue(NamedTuple):
    """The default value outside an image.

    Attributes:
        values: one per channel, in the image's units.
        kind: `air` on CT, `background` for a bright-field image, and otherwise `zero`.
    """

    values: tuple[float, ...]
    kind: str

    def describe(self) -> str:
        """Return the values and the reason for them, such as "-1000 (air on CT)"."""
        reason = {"air": " (air on CT)", "background": " (bright-field background)"}.get(self.kind, "")
        return ", ".join(f"{value:g}" for value in self.values) + reason


def select_fill_value(image: Image) -> FillValue:
    """Select the value that means "no signal" in an image. The minimum of a dose map or a z-map would be data.

    Args:
        image: an intensity image.

    Returns:
        Air for each CT channel, the background if it is bright in every channel, and otherwise 0.
    """
    statistics = image.intensity_statistics
    is_ct = [_is_ct(*channel) for channel in zip(image.to_packed()[0][0], statistics, strict=True)]
    if any(is_ct):
        return FillValue(tuple(_AIR_HU if flag else 0.0 for flag in is_ct), "air")
    if all(map(_is_bright_field, statistics)):
        return FillValue(tuple(channel.background for channel in statistics), "background")
    return FillValue((0.0,) * len(statistics), "zero")


def _is_ct(channel: Tensor, statistics: IntensityStatistics) -> bool:
    if statistics.padding_threshold is not None:
        return True
    if not _MIN_NOISY_AIR_HU < statistics.low < _AIR_BAND_HU[1]:
        return False
    values = channel.flatten()[:: channel.numel() // _SAMPLE_COUNT | 1].float()
    air_count, valley_count = (
        ((values >= low) & (values < high)).sum() for low, high in (_AIR_BAND_HU, _VALLEY_BAND_HU)
    )
    return bool(air_count > _MIN_AIR_PER_VALLEY * valley_count)


def _is_bright_field(statistics: IntensityStatistics) -> bool:
    low, high = statistics.low, statistics.high
    return low >= 0 and statistics.background - low > _MIN_BRIGHT_FIELD_LEVEL * (high - low)
