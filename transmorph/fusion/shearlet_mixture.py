"""Fusion by shearlets and Gaussian mixtures, after Liu, Li, Zhang, Hu and Sun."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from transmorph.fusion.colour import replace_intensity
from transmorph.fusion.gaussian_mixture import has_larger_variance
from transmorph.fusion.shearlet import ShearletTransform

_SHARPNESS_EPS = 1e-4  # Exceeds rounding error, so that two constant low-pass bands get equal weights.


def fuse_shearlets(anatomical: Tensor, functional: Tensor) -> Tensor:
    """Fuse two slices: the low-pass bands weighted by sharpness, the high-pass bands selected by local variance.

    Args:
        anatomical: (H, W) in [0, 1].
        functional: (C, H, W) in [0, 1].

    Returns:
        (C, H, W) with the hue and saturation of `functional`, unclipped.
    """
    transform = ShearletTransform(torch.stack((anatomical, functional.mean(0))))
    lowpass = transform.compute_lowpass()
    sharpness = compute_sum_modified_laplacian(lowpass) + _SHARPNESS_EPS
    fused = (lowpass * sharpness).sum(0) / sharpness.sum(0)
    for first, second in transform.iter_highpass_bands():
        fused += torch.where(has_larger_variance(first, second), first, second).sum(0)
    return replace_intensity(functional, fused)


def compute_sum_modified_laplacian(planes: Tensor) -> Tensor:
    """Sum the absolute second differences along both axes over each 3x3 window.

    Args:
        planes: (N, H, W).

    Returns:
        (N, H, W) sharpness.
    """
    padded = pad(planes, (1, 1, 1, 1), mode="replicate")
    laplacian = padded[:, :, 1:-1].diff(n=2, dim=1).abs() + padded[:, 1:-1].diff(n=2, dim=2).abs()
    padded = pad(laplacian, (1, 1, 1, 1), mode="replicate")
    column_sums = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return column_sums[..., :-2] + column_sums[..., 1:-1] + column_sums[..., 2:]
