"""Similarity metrics of two images on the same grid."""

import math

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.filter import smooth_gaussian

_WINDOW_SIGMA, _WINDOW_RADIUS = 1.5, 5  # The window of Wang et al. (2004), in voxels.
_BIN_COUNT = 64
_ROUNDING_ERROR = 1e-5  # Relative to data_range: the error that float32 resampling introduces between equal images.
_SLAB_DEPTH = 40  # Voxels.


def compute_psnr(fixed: Tensor, warped: Tensor, mask: Tensor, data_range: float) -> float | None:
    """Compute the peak signal-to-noise ratio.

    Args:
        fixed: (1, C, I, J, K).
        warped: (1, C, I, J, K).
        mask: boolean (I, J, K), the voxels to score.
        data_range: the difference between the maximum and minimum intensity.

    Returns:
        The PSNR in dB, or None if the images are equal up to rounding.
    """
    mse = _compute_masked_mean((fixed - warped).square_(), mask)
    return 10 * math.log10(data_range**2 / mse) if mse > (_ROUNDING_ERROR * data_range) ** 2 else None


def compute_ssim(fixed: Tensor, warped: Tensor, mask: Tensor, data_range: float) -> float | None:
    """Compute the mean structural similarity (SSIM).

    Voxels within the window radius of the border are excluded, along each axis that is longer than the window.

    Args:
        fixed: (1, C, I, J, K).
        warped: (1, C, I, J, K).
        mask: boolean (I, J, K), the voxels to score.
        data_range: the difference between the maximum and minimum intensity.

    Returns:
        The mean SSIM, or None if `mask` contains only excluded voxels.
    """
    # Variances are invariant to an offset, and subtracting it reduces float32 cancellation.
    offset = _compute_masked_mean(fixed, mask) / data_range
    margins = [_WINDOW_RADIUS * (length > 2 * _WINDOW_RADIUS) for length in mask.shape]
    inner = tuple(slice(margin, -margin or None) for margin in margins)
    total, count = 0.0, 0
    # SSIM needs about 12 temporary volumes, so it is computed in slabs that overlap by the window size.
    for start in range(0, len(mask) - 2 * margins[0], _SLAB_DEPTH):
        slab = slice(start, start + _SLAB_DEPTH + 2 * margins[0])
        x, y = (image[:, :, slab] / data_range - offset for image in (fixed, warped))
        ssim_map = _compute_ssim_map(x, y, offset)
        values = ssim_map[0, :, *inner].numpy()[:, mask[slab][inner].numpy()]
        total, count = total + float(values.sum(dtype=np.float64)), count + values.size
    return total / count if count else None


def _compute_ssim_map(x: Tensor, y: Tensor, offset: float) -> Tensor:
    """Evaluate the SSIM formula for images `x` and `y` of unit range, from which `offset` was subtracted."""

    def smooth(values: Tensor) -> Tensor:
        return smooth_gaussian(values, (_WINDOW_SIGMA,) * 3)

    mean_x, mean_y = smooth(x), smooth(y)
    variances, covariance = smooth(x * x + y * y) - mean_x**2 - mean_y**2, smooth(x * y) - mean_x * mean_y
    mean_x, mean_y = mean_x + offset, mean_y + offset
    luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).clamp_(-1, 1)


def compute_mutual_information(
    fixed: Tensor, warped: Tensor, mask: Tensor, intensity_ranges: tuple[tuple[float, float], tuple[float, float]]
) -> float:
    """Compute the mutual information from a joint histogram without Parzen windowing.

    Args:
        fixed: (1, 1, I, J, K).
        warped: (1, 1, I, J, K).
        mask: boolean (I, J, K), the voxels to score.
        intensity_ranges: (low, high) of each image. Values outside are counted in the first or last bin.

    Returns:
        The mutual information in nats.
    """
    fixed_bins, warped_bins = (
        ((image[0, 0] - low) * (_BIN_COUNT / ((high - low) or 1))).clamp_(0, _BIN_COUNT - 1).to(torch.int16)
        for image, (low, high) in zip((fixed, warped), intensity_ranges, strict=True)
    )
    counts = np.bincount((fixed_bins * _BIN_COUNT + warped_bins).numpy()[mask.numpy()], minlength=_BIN_COUNT**2)
    joint = counts.reshape(_BIN_COUNT, _BIN_COUNT) / counts.sum()
    nonzero = joint > 0
    return float(np.sum(joint[nonzero] * np.log(joint[nonzero] / np.outer(joint.sum(1), joint.sum(0))[nonzero])))


def _compute_masked_mean(values: Tensor, mask: Tensor) -> float:
    return float(np.mean(values.numpy(), where=mask.numpy(), dtype=np.float64))
