"""Smooth interpolation of a volume into the region where it is unknown."""

from torch import Tensor

from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased

_RELAXATION_COUNT = 3  # Per resolution.
_RELAXATION_SIGMA_VOXELS = 0.8
_MIN_KNOWN_FRACTION = 0.5  # A coarse voxel with at least this fraction of known voxels keeps their mean.


def inpaint(volume: Tensor, confidence: Tensor) -> Tensor:
    """Approximate the harmonic interpolant of the known voxels, by diffusion from coarse to fine.

    Args:
        volume: (1, C, I, J, K), finite.
        confidence: (1, 1, I, J, K), from 0 for an unknown voxel to 1 for one that keeps its value.

    Returns:
        (1, C, I, J, K).
    """
    shape = volume.shape[2:]
    coarse_shape = [(length + 1) // 2 for length in shape]
    fraction = resize_antialiased(confidence, coarse_shape)
    coarse = resize_antialiased(volume * confidence, coarse_shape) / fraction.clamp(min=1e-12)
    if max(coarse_shape) > 1 and fraction.min() < _MIN_KNOWN_FRACTION:
        coarse = inpaint(coarse, (fraction / _MIN_KNOWN_FRACTION).clamp_(max=1))
    estimate = resize_antialiased(coarse, shape).lerp(volume, confidence)
    for _ in range(_RELAXATION_COUNT):
        estimate = smooth_gaussian(estimate, (_RELAXATION_SIGMA_VOXELS,) * 3).lerp_(volume, confidence)
    return estimate
