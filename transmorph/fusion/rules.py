"""The registry of fusion rules, and their slice-wise application to a volume."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.fusion.gradient_domain import fuse_gradients
from transmorph.fusion.shearlet_mixture import fuse_shearlets
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image

FusionRule = Callable[[Tensor, Tensor], Tensor]
"""Maps an anatomical slice (H, W) and a functional slice (1 or 3, H, W), both in [0, 1], to the fused slice."""

_OPACITY = 0.7
_ANATOMICAL_GAIN = 0.6  # At zero uptake. A higher gain would make the anatomy brighter than the hot spots.


def fuse_overlay(anatomical: Tensor, functional: Tensor) -> Tensor:
    """Alpha-blend two slices. The blend is pixel-wise, so equal uptake has equal colour everywhere.

    Args:
        anatomical: (H, W) in [0, 1].
        functional: (C, H, W) in [0, 1].

    Returns:
        (C, H, W) in [0, 1].
    """
    gain = _ANATOMICAL_GAIN + (1 - _OPACITY - _ANATOMICAL_GAIN) * functional.amax(0)
    return _OPACITY * functional + anatomical * gain


FUSION_RULES: dict[str, FusionRule] = {"edges": fuse_gradients, "paper": fuse_shearlets, "overlay": fuse_overlay}


def get_fusion_rule(name: str) -> FusionRule:
    """Return the rule registered under the case-insensitive `name`, or raise `InputError`."""
    if str(name).lower() not in FUSION_RULES:
        raise InputError(f"Unknown rule {name!r}. Choose from {', '.join(FUSION_RULES)}.")
    return FUSION_RULES[name.lower()]


def get_slice_view(image: Image) -> Tensor:
    """Return the data of `image` as a view (slices, channels, rows, columns)."""
    slice_axis = _select_slice_axis(image.grid)
    column_axis, row_axis = (axis for axis in range(3) if axis != slice_axis)
    return image.data.permute(1 + slice_axis, 0, 1 + row_axis, 1 + column_axis)


def _select_slice_axis(grid: Grid) -> int:
    """Return the acquisition axis: that of the largest spacing, with ties resolved towards axial slices."""
    if grid.ndim < 3:
        return grid.memory_order[0]
    axial_cosines = np.abs(grid.affine[2, :3]) / grid.spacing
    return int(np.argmax(axial_cosines + 2 * (grid.spacing > 0.9 * grid.spacing.max())))


def fuse_slices(anatomical: Image, functional: Image, rule: FusionRule) -> Image:
    """Fuse two images slice by slice.

    Args:
        anatomical: a single-channel uint8 image.
        functional: a grey or RGB uint8 image on the same grid.
        rule: the function that fuses one pair of slices.

    Returns:
        A uint8 image with the channels of `functional`.
    """
    data = torch.empty_like(functional.data)
    fused = Image(data, anatomical.grid, "the fused image", colour=len(data) == 3)
    for grey, colours, output in zip(*map(get_slice_view, (anatomical, functional, fused)), strict=True):
        output.copy_(rule(grey[0].contiguous() / 255, colours.contiguous() / 255).clamp(0, 1).mul_(255).round_())
    return fused
