"""Masking of anatomy that only one image shows, such as the skull where the other image is skull-stripped."""

from transmorph.geometry.transform import Transform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_host
from transmorph.stage import COARSE_VOXEL_COUNT, ImagePair

MIN_MASK_OVERLAP = 0.25  # Of `compute_mask_overlap`. Below it, two masks select different anatomy.

# Absolute differences from the padding value, as fractions of the intensity range.
_MIN_FOREGROUND_INTENSITY = 0.1
_MAX_PADDING_INTENSITY = 0.02
_MAX_IMBALANCE = 0.2  # Fraction of the shared foreground volume.


def compute_anatomy_imbalance(
    fixed: ImagePyramid, moving: ImagePyramid, padding_values: tuple[float, float], transform: Transform
) -> float:
    """Measure how much more anatomy the fixed image lacks than the moving image does.

    Args:
        fixed: a coarse level of the fixed image.
        moving: the corresponding level of the moving image.
        padding_values: the fixed and the moving padding value, in [0, 1].
        transform: the fixed-to-moving transform.

    Returns:
        The volume of moving foreground on fixed padding minus the converse, over the shared foreground volume.
    """
    fixed_values, warped, weight = fixed.warp_moving(moving, transform)
    fixed_signal = (fixed_values - padding_values[0]).abs().mean(1, keepdim=True)
    moving_signal = (warped - padding_values[1]).abs().mean(1, keepdim=True)
    in_fixed, in_moving = fixed_signal > _MIN_FOREGROUND_INTENSITY, moving_signal > _MIN_FOREGROUND_INTENSITY
    only_in_moving = (fixed_signal < _MAX_PADDING_INTENSITY) & in_moving
    only_in_fixed = (moving_signal < _MAX_PADDING_INTENSITY) & in_fixed
    volumes = [(weight * region).sum() for region in (in_fixed & in_moving, only_in_moving, only_in_fixed)]
    shared_volume, moving_only_volume, fixed_only_volume = map(float, copy_to_host(*volumes))
    return (moving_only_volume - fixed_only_volume) / max(shared_volume, 1)


def mask_padding(fixed: ImagePyramid, moving: ImagePyramid, imbalance: float) -> tuple[ImagePyramid, ImagePyramid]:
    """Set the weight of an image's padding to zero if the other image shows much anatomy there.

    Otherwise the padding keeps its weight, because a boundary that both images have helps to align them.

    Args:
        fixed: the fixed pyramid.
        moving: the moving pyramid.
        imbalance: the result of `compute_anatomy_imbalance`.

    Returns:
        The fixed and the moving pyramid, at most one of them masked.
    """
    return (
        fixed.without_padding if imbalance > _MAX_IMBALANCE else fixed,
        moving.without_padding if -imbalance > _MAX_IMBALANCE else moving,
    )


def compute_mask_overlap(pair: ImagePair, transform: Transform) -> float:
    """Measure the overlap of the two images' masks.

    Args:
        pair: the images and their masks.
        transform: the fixed-to-moving transform.

    Returns:
        The volume of the intersection over that of the smaller mask, from 0 to about 1.
    """
    fixed, moving = pair.select_levels(COARSE_VOXEL_COUNT)
    fixed_volume, moving_volume = (
        level.grid.edge_length_mm**level.grid.ndim * (1 if level.weight is None else level.weight.mean().item())
        for level in (fixed, moving)
    )
    intersection = fixed.grid.edge_length_mm**fixed.grid.ndim * fixed.warp_moving(moving, transform)[2].mean().item()
    return intersection / min(fixed_volume, moving_volume)
