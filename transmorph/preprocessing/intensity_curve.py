"""Piecewise linear intensity curves."""

from torch import Tensor


def apply_intensity_curves(images: Tensor, curves: Tensor) -> Tensor:
    """Map intensities through piecewise linear curves, whose knots are evenly spaced from 0 to 1.

    Args:
        images: (B, C, *S). Values outside [0, 1] are clipped.
        curves: the values at the knots: (B, C, knots), or (knots,) for one curve.

    Returns:
        (B, C, *S).
    """
    segment_count, curves = curves.shape[-1] - 1, curves.expand(*images.shape[:2], -1)
    position = images.flatten(2).clamp(0, 1) * segment_count
    index = position.long().clamp(max=segment_count - 1)
    return curves.gather(2, index).lerp(curves[..., 1:].gather(2, index), position - index).view(images.shape)
