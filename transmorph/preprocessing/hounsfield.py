"""Detection of CT images from their histogram in Hounsfield units (HU)."""

import math

import numpy as np

from transmorph.geometry.image import Image

SKIN_THRESHOLD_HU = -500
"""The midpoint between air and water."""
_BIN_EDGES_HU = -450, -150, 150, 450  # The middle bin contains fat, water and soft tissue.
# Minimum ratios of the middle bin's count to its neighbours'. The lower bin has only lung and partial volumes, but the
# upper bin has cancellous bone and contrast agent.
_MIN_LOWER_BIN_RATIO, _MIN_UPPER_BIN_RATIO = 4, 1.5
_SAMPLE_COUNT = 100_000


def is_ct(image: Image) -> bool:
    """Test for air near -1000 HU and a soft-tissue peak near 0 HU.

    Air alone is insufficient, because an offset can make any image start at -1000.

    Args:
        image: only its first channel is analyzed.

    Returns:
        Whether the intensities are Hounsfield units.
    """
    if image.colour or not image.intensity_statistics[0].has_ct_air:
        return False
    step = math.ceil((image.grid.voxel_count / _SAMPLE_COUNT) ** (1 / image.grid.ndim))
    values = image.data[0, ::step, ::step, ::step].detach().float().cpu().numpy()
    lower_count, peak_count, upper_count = np.histogram(values[np.isfinite(values)], _BIN_EDGES_HU)[0]
    return bool(peak_count > _MIN_LOWER_BIN_RATIO * lower_count and peak_count > _MIN_UPPER_BIN_RATIO * upper_count)
