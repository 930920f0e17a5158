"""Foreground masks of a whole head or body, with its cavities filled."""

import numpy as np
import torch

from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.segmentation.background import replace_padding
from transmorph.segmentation.binarization import binarize_image
from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.morphology import (
    compute_distance_transform,
    dilate_mask,
    find_holes,
    keep_large_components,
)
from transmorph.segmentation.sampling import resize_volume

Array = np.ndarray
_COARSE_VOXELS = 250_000
_MAX_INPUT_VOXELS = 2**23  # About 30 per coarse voxel, which is enough to average out the noise.
_CLOSING_RADIUS_FRACTION = 0.03  # Of the image's edge length.


def compute_foreground_mask(image: Image) -> Image:
    """Compute a coarse foreground mask for registration.

    Args:
        image: a 2-D or 3-D image of any modality.

    Returns:
        A uint8 mask on a coarse grid with the same field of view. It includes enclosed cavities, and is dilated by one
        coarse voxel so that a similarity metric covers the boundary.
    """
    if image.grid.voxel_count > _MAX_INPUT_VOXELS:
        image = resample(image, image.grid.limit_voxel_count(_MAX_INPUT_VOXELS), labels=True)
    coarse = replace_padding(SegmentationInput.from_image(image)).downsample_to(_COARSE_VOXELS)
    # The threshold is low because excluding a low-intensity body wall harms a registration more than including air.
    mask = keep_large_components(binarize_image(coarse, threshold_fraction=0.25).mask, min_fraction=0.02)
    mask = dilate_mask(coarse, _fill_slice_holes(_close_mask(coarse, mask)), radius=1)
    return Image(torch.from_numpy(mask if mask.any() else ~mask).byte()[None], coarse.grid, f"the mask of {image.name}")


def fill_cavities(image: SegmentationInput, mask: Array) -> Array:
    """Fill the cavities, such as sinuses, bone and lungs, that a mask encloses in any slice apart from narrow openings.

    Args:
        image: the normalized image.
        mask: (I, J, K) boolean.

    Returns:
        The filled mask (I, J, K).
    """
    coarse = image.downsample_to(_COARSE_VOXELS)
    coarse_mask = _fill_slice_holes(_close_mask(coarse, resize_volume(mask, coarse.shape) >= 0.5))
    if coarse_mask.any():
        # Only the eroded interior is added, so that the boundary keeps its full resolution.
        mask = mask | (resize_volume(~dilate_mask(coarse, ~coarse_mask, radius=1), image.shape) > 0.5)
    return _fill_slice_holes(mask)


def _fill_slice_holes(mask: Array) -> Array:
    if 1 in mask.shape:
        return mask | find_holes(mask)
    return mask | find_holes(mask, slice_axis=0) | find_holes(mask, slice_axis=1) | find_holes(mask, slice_axis=2)


def _close_mask(image: SegmentationInput, mask: Array) -> Array:
    """Apply a morphological closing with a ball."""
    if not mask.any():
        return mask
    radius = _CLOSING_RADIUS_FRACTION * image.grid.edge_length_mm / image.grid.min_spacing
    margins = np.ceil(image.to_axis_voxels(radius + 1)).astype(int)
    # Without padding, the closing would connect the mask to a nearby image border.
    dilated_mask = compute_distance_transform(image, ~np.pad(mask, margins[:, None].repeat(2, 1))) <= radius
    region = tuple(slice(margin, margin + length) for margin, length in zip(margins, mask.shape, strict=True))
    return mask | (compute_distance_transform(image, dilated_mask) > radius)[region]
