"""Metrics of how well a fused image preserves the functional image. Both are 8-bit (..., channels)."""

import numpy as np


def convert_to_grey(pixels):
    return np.rint(pixels @ (0.299, 0.587, 0.114)) if pixels.shape[-1] == 3 else pixels[..., 0].astype(float)


def compute_peak_retention(fused, functional):
    """Return the mean ratio of fused to functional luma, clipped at 1, over the brightest 5% of functional pixels."""
    functional_grey = convert_to_grey(functional)
    peak_mask = (functional_grey >= np.quantile(functional_grey, 0.95)) & (functional_grey > 0)
    return np.minimum(convert_to_grey(fused)[peak_mask] / functional_grey[peak_mask], 1).mean()


def compute_hue_errors(fused, functional):
    """Return the HSI hue errors in degrees at the coloured functional pixels. Full desaturation counts as 180."""
    is_coloured = np.ptp(functional, axis=-1) >= 16
    fused_chroma, functional_chroma = (
        pixels[is_coloured] @ np.exp(2j * np.pi / 3 * np.arange(3)) for pixels in (fused, functional)
    )
    return np.where(np.abs(fused_chroma) < 0.5, 180, np.abs(np.angle(fused_chroma / functional_chroma, deg=True)))
