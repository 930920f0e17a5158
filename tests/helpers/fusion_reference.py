"""An independent NumPy and SciPy implementation of the shearlet fusion method, which fits every window."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

MARGIN = 16


@functools.lru_cache(maxsize=1)
def create_filter_bank(height, width):
    """Return the low-pass filter, then 4, 8, 8 and 16 directions from coarse to fine."""
    v, u = np.meshgrid(fft.fftfreq(height), fft.rfftfreq(width), indexing="ij")
    lowpass_filters = [np.ones_like(u)]
    for dilation in (1, 2, 4, 8):
        u_response, v_response = (
            (6 + 8 * np.cos(2 * np.pi * dilation * frequency) + 2 * np.cos(4 * np.pi * dilation * frequency)) / 16
            for frequency in (u, v)
        )
        lowpass_filters.append(lowpass_filters[-1] * u_response * v_response)
    angle = np.arctan2(v, u)
    shear = np.where(np.abs(angle) <= np.pi / 4, np.tan(angle), 2 - np.tan(np.pi / 2 - angle))
    bank = [lowpass_filters[4]]
    for level, direction_count in zip((3, 2, 1, 0), (4, 8, 8, 16), strict=True):
        for index in range(direction_count):
            distance = np.abs((shear + 1) * direction_count / 4 - index - 0.5)
            x = np.minimum(np.minimum(distance, direction_count - distance), 1)
            bank.append(
                (lowpass_filters[level] - lowpass_filters[level + 1])
                * np.cos(np.pi / 2 * np.polyval([-20, 70, -84, 35], x) * x**4) ** 2
            )
    return np.array(bank, np.float32)


def compute_shearlet_bands(plane):
    padded_shape = [fft.next_fast_len(length + 2 * MARGIN, real=True) for length in plane.shape]
    padded = np.pad(
        plane,
        [
            (MARGIN, padded_length - length - MARGIN)
            for padded_length, length in zip(padded_shape, plane.shape, strict=True)
        ],
        "symmetric",
    )
    bands = fft.irfft2(fft.rfft2(padded) * create_filter_bank(*padded_shape), padded_shape, workers=-1)
    return bands[:, MARGIN : MARGIN + plane.shape[0], MARGIN : MARGIN + plane.shape[1]]


def estimate_wide_sigma(band, tolerance=1e-4, max_iterations=200):
    """Return the wide component's standard deviation in each 5x5 window. Converged windows leave the iteration."""
    squares = sliding_window_view(np.pad(band, 2, "edge") ** 2 + 1e-12, (5, 5)).transpose(2, 3, 0, 1).reshape(25, -1)
    total, active_indices, sigmas = squares.sum(0), np.arange(band.size), np.empty(band.size, band.dtype)
    alpha, narrow, wide = np.full_like(total, 0.5), np.sqrt(0.25 * total / 25), np.sqrt(1.75 * total / 25)
    for _ in range(max_iterations):
        odds = (1 - alpha) / alpha * narrow / wide
        responsibility = 1 / (1 + odds * np.exp(np.minimum(squares * (0.5 / narrow**2 - 0.5 / wide**2), 60)))
        alpha, narrow_sum = responsibility.mean(0).clip(1e-7, 1 - 1e-7), np.einsum("ij,ij->j", responsibility, squares)
        new_sigmas = np.sqrt(np.maximum([narrow_sum / (25 * alpha), (total - narrow_sum) / (25 - 25 * alpha)], 1e-12))
        sigmas[active_indices] = new_sigmas[1]
        is_active = np.abs(new_sigmas - (narrow, wide)).max(0) >= tolerance
        state = squares, total, active_indices, alpha, new_sigmas
        squares, total, active_indices, alpha, (narrow, wide) = (array.compress(is_active, -1) for array in state)
        if not len(active_indices):
            break
    return sigmas.reshape(band.shape)


def compute_sum_modified_laplacian(plane):
    laplacian = sum(np.abs(ndimage.correlate1d(plane, [-1, 2, -1], axis, mode="nearest")) for axis in (0, 1))
    return 9 * ndimage.uniform_filter(laplacian, 3, mode="nearest")


def rgb_to_hsi(rgb):
    r, g, b = rgb
    intensity = rgb.mean(0)
    saturation = 1 - np.divide(rgb.min(0), intensity, out=np.ones_like(r), where=intensity > 0)
    return np.arctan2(3**0.5 * (g - b), 2 * r - g - b), saturation, intensity


def hsi_to_rgb(hue, saturation, intensity):
    sector, sector_angle = np.divmod(hue, 2 * np.pi / 3)
    primary, minimum = 1 + saturation * np.cos(sector_angle) / np.cos(np.pi / 3 - sector_angle), 1 - saturation
    channels = np.stack((primary, 3 - primary - minimum, minimum)) * intensity
    return np.take_along_axis(channels, (np.arange(3)[:, None, None] - sector.astype(int)) % 3, 0)


def fuse_images(anatomical, rgb, tolerance=1e-4):
    """Fuse `anatomical` (H, W) and `rgb` (3, H, W), both in [0, 1]."""
    hue, saturation, intensity = rgb_to_hsi(rgb)
    first_bands, second_bands = compute_shearlet_bands(anatomical), compute_shearlet_bands(intensity)
    first_weight, second_weight = (
        compute_sum_modified_laplacian(first_bands[0]) + 1e-4,
        compute_sum_modified_laplacian(second_bands[0]) + 1e-4,
    )
    fused = (first_weight * first_bands[0] + second_weight * second_bands[0]) / (first_weight + second_weight)
    for first, second in zip(first_bands[1:], second_bands[1:], strict=True):
        fused += np.where(
            estimate_wide_sigma(first, tolerance) >= estimate_wide_sigma(second, tolerance), first, second
        )
    return hsi_to_rgb(hue, saturation, fused)
