"""Background value and body mask of an image."""

import numpy as np

from transmorph.geometry.image import Image

_MIN_BODY_INTENSITY = 0.2  # Fraction of the median of the above-average intensities.


def get_background_value(image: Image) -> float:
    """Return the background intensity of `image` on the [0, 1] scale of its pyramid, averaged over the channels."""
    values = [(stats.background - stats.low) / (stats.high - stats.low) for stats in image.intensity_statistics]
    return float(np.mean(np.clip(values, 0, 1)))


def compute_body_mask(values: np.ndarray) -> np.ndarray:
    """Segment the body by thresholding and hole filling, nearly independently of the contrast.

    Args:
        values: a 2-D or 3-D image whose background is 0.

    Returns:
        A boolean mask of the same shape.
    """
    from scipy import ndimage

    magnitude = ndimage.gaussian_filter(np.abs(values), 1)
    foreground_median = np.median(magnitude[magnitude >= magnitude.mean()])
    return ndimage.binary_fill_holes(magnitude >= _MIN_BODY_INTENSITY * foreground_median)
