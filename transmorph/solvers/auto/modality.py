"""Classification of an image pair as monomodal or multimodal."""

from enum import IntEnum

import torch
from torch import Tensor

from transmorph.geometry.transform import Transform
from transmorph.ops.filter import compute_box_mean
from transmorph.ops.histogram import compute_joint_histogram
from transmorph.preprocessing.contrast_transfer import IntensityRelation
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_host

_BIN_COUNT = 16
_MIN_FOREGROUND_INTENSITY = 0.08  # Difference from the padding value, as a fraction of the intensity range.
_MIN_INTERIOR_FRACTION = 0.75  # Fraction of foreground in the 5 x 5 x 5 neighborhood of an interior voxel.
_EXTERIOR_WEIGHT = 1e-4  # Relative to the interior. It decides for thin structures, which have no interior.
# Dimensionless; see `_compute_linearity`. Binary images have a constant interior, so they can only pass overall.
_MIN_SIMILAR_LINEARITY, _MIN_EQUAL_LINEARITY = 0.85, 0.91  # In the interior.
_MIN_OVERALL_LINEARITY = 0.98


class Contrast(IntEnum):
    """How closely the intensities of two images are related by an increasing linear function.

    `SIMILAR` is ambiguous: misalignment lowers the linearity of one contrast to that of two nearly proportional ones.
    """

    DIFFERENT = 0
    SIMILAR = 1
    EQUAL = 2


def classify_contrast(fixed: ImagePyramid, moving: ImagePyramid, transform: Transform) -> Contrast:
    """Compare how well an increasing linear function and any function predict one image from the other.

    The test uses the interior of the body, because any two contrasts correlate positively against the background.

    Args:
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
        transform: the fixed-to-moving transform.

    Returns:
        The class of the least linear channel.
    """
    values, warped, weight = fixed.warp_moving(moving, transform)
    foreground = (values - (fixed.padding_value or 0)).abs() > _MIN_FOREGROUND_INTENSITY
    foreground &= (warped - (moving.padding_value or 0)).abs() > _MIN_FOREGROUND_INTENSITY
    interior_weight = weight * (compute_box_mean(foreground.float(), (2, 2, 2)) > _MIN_INTERIOR_FRACTION)
    histograms = (
        compute_joint_histogram(values[0].flatten(1), warped[0].flatten(1), region[0].flatten(1), _BIN_COUNT)
        for region in (interior_weight + _EXTERIOR_WEIGHT * weight, weight.expand_as(values))
    )
    interior, overall = map(_compute_linearity, copy_to_host(*histograms))
    linearity = interior.masked_fill(overall > _MIN_OVERALL_LINEARITY, 1).min()
    if linearity > _MIN_EQUAL_LINEARITY:
        return Contrast.EQUAL
    return Contrast.SIMILAR if linearity > _MIN_SIMILAR_LINEARITY else Contrast.DIFFERENT


def _compute_linearity(counts: Tensor) -> Tensor:
    """Return the signed squared correlation of each joint histogram over its larger correlation ratio."""
    relation = IntensityRelation.from_histogram(counts.double(), torch.arange(_BIN_COUNT))
    return relation.linear_fraction / relation.curve_fraction.clamp(min=1e-12)
