"""Extraction and replacement of the brightness of RGB images. A single channel is treated as brightness."""

import torch
from torch import Tensor

_MIN_CHROMA_FRACTION = 0.4  # Of a colour's chroma, preserved at any target luma.


def compute_luma(colours: Tensor) -> Tensor:
    """Return the BT.601 luma (...) of `colours` (1 or 3, ...)."""
    return colours[0] if len(colours) == 1 else 0.299 * colours[0] + 0.587 * colours[1] + 0.114 * colours[2]


def replace_luma(colours: Tensor, target_luma: Tensor) -> Tensor:
    """Replace the luma and preserve the hue. Out-of-gamut colours are desaturated, since clipping would change the hue.

    Args:
        colours: (1 or 3, ...) in [0, 1].
        target_luma: (...) in [0, 1].

    Returns:
        Colours in [0, 1], with the shape of `colours`.
    """
    if len(colours) == 1:
        return target_luma[None]
    chroma = colours - compute_luma(colours)
    max_excess, max_deficit = chroma.amax(0).clamp_(min=1e-6), chroma.amin(0).neg_().clamp_(min=1e-6)
    luma = target_luma.clamp(_MIN_CHROMA_FRACTION * max_deficit, 1 - _MIN_CHROMA_FRACTION * max_excess)
    return chroma.mul_(torch.minimum((1 - luma).div_(max_excess), luma / max_deficit).clamp_(max=1)).add_(luma)


def replace_intensity(colours: Tensor, intensity: Tensor) -> Tensor:
    """Replace the I of HSI. H and S are ratios of the channels, so this is a scaling; black has S = 0.

    Args:
        colours: (1 or 3, ...) in [0, 1].
        intensity: (...) the new mean of the channels.

    Returns:
        Unclipped colours with the shape of `colours`.
    """
    original_intensity = colours.mean(0)
    return torch.where(original_intensity > 0, colours / original_intensity, 1) * intensity
