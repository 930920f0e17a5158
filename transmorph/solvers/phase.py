"""The `phase` stage: phase correlation, in 2-D with Fourier-Mellin rotation and scale (Reddy and Chatterji)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from transmorph.geometry.transform import Transform
from transmorph.solvers.initialization.point_fit import create_homogeneous_matrix
from transmorph.solvers.initialization.resampling import IsotropicImage, resample_isotropic_pair
from transmorph.stage import ImagePair, StageResult

_VOXEL_COUNT = {2: 70_000, 3: 150_000}
_ANGLE_COUNT, _RADIUS_COUNT = 360, 192  # Of the log-polar grid, which spans 180 degrees.
_FREQUENCY_RANGE = (0.02, 0.35)  # Of the log-polar grid, in cycles per voxel.
_MAX_SCALE = 2.0
_PEAK_COUNT = 3


@dataclass(frozen=True)
class Phase:
    """Finds a translation of any size by phase correlation of gradient magnitudes, so the images may be multimodal.

    Attributes:
        turn: whether to estimate, for 2-D images, also a rotation of any angle and a scale from 0.5 to 2.
        name: the stage's name in the results.
    """

    VARIANTS: ClassVar[tuple[str, ...]] = ()

    turn: bool = True
    name: str = "phase"

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        frame, fixed, moving = resample_isotropic_pair(pair, initial_transform, _VOXEL_COUNT[pair.fixed.grid.ndim])
        edge_maps = _compute_edge_map(fixed), _compute_edge_map(moving)
        candidates = [np.eye(frame.ndim), *(_estimate_rotations(*edge_maps) if self.turn and frame.ndim == 2 else ())]
        fits = ((*_estimate_translation(*edge_maps, linear), linear) for linear in candidates)
        peak, fixed_voxel, moving_voxel, linear = max(fits, key=lambda fit: fit[0])
        source, target = fixed.to_frame_coordinates(fixed_voxel), moving.to_frame_coordinates(moving_voxel)
        transform = frame.to_world_affine(create_homogeneous_matrix(linear, source, target)).then(initial_transform)
        return StageResult(transform, {"peak": round(peak, 3)}, {"nothing": initial_transform})


def _compute_edge_map(image: IsotropicImage) -> np.ndarray:
    """Return the zero-mean root of the gradient magnitude, tapered so that the image's border is not an edge."""
    from scipy import ndimage

    magnitude = np.sqrt(ndimage.gaussian_gradient_magnitude(image.values, 1))
    depth = ndimage.distance_transform_edt(np.pad(image.valid_mask, 1))[(slice(1, -1),) * magnitude.ndim]
    window = np.clip((depth - min(2, depth.max() / 4)) / (0.1 * depth.max()), 0, 1)
    return ((magnitude - np.average(magnitude, weights=window)) * window).astype(np.float32)


def _compute_whitened_spectrum(image: np.ndarray, shape: list[int]) -> np.ndarray:
    """Normalize the spectrum's magnitude, without amplifying weak frequencies that contain only noise."""
    from scipy.fft import fftn

    spectrum = fftn(image, shape)
    return spectrum / (np.abs(spectrum) + 3 * np.abs(spectrum).mean() + 1e-20)


def _estimate_translation(
    fixed: np.ndarray, moving: np.ndarray, linear: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the correlation peak under the linear part `linear`, and a corresponding fixed and moving voxel."""
    from scipy import ndimage
    from scipy.fft import next_fast_len
    from skimage.registration import phase_cross_correlation

    shape = np.ceil(np.abs(np.linalg.inv(linear)) @ moving.shape).astype(int)
    offset = (np.array(moving.shape) - 1) / 2 - linear @ (shape - 1) / 2
    warped = ndimage.affine_transform(moving, linear, offset, tuple(shape), order=1)
    # Zero padding to the sum of both shapes prevents circular wraparound.
    padded_shape = [next_fast_len(int(length)) for length in shape + fixed.shape]
    spectra = _compute_whitened_spectrum(fixed, padded_shape), _compute_whitened_spectrum(warped, padded_shape)
    translation, error, _ = phase_cross_correlation(*spectra, space="fourier", upsample_factor=20, normalization=None)
    return float(np.sqrt(max(1 - error**2, 0))), (translation + shape) % padded_shape - shape, offset


def _estimate_rotations(fixed: np.ndarray, moving: np.ndarray) -> list[np.ndarray]:
    """Return candidate scaled rotations (2, 2) from the magnitude spectra, which are ambiguous by 180 degrees."""
    from scipy import ndimage
    from scipy.fft import fft2, fftshift, ifft2, next_fast_len
    from skimage.feature import peak_local_max

    fft_length = 2 * next_fast_len(max(*fixed.shape, *moving.shape))
    angles = np.arange(_ANGLE_COUNT)[:, None] * np.pi / _ANGLE_COUNT
    radii = fft_length * np.geomspace(*_FREQUENCY_RANGE, _RADIUS_COUNT)
    spectra = []
    for image in (fixed, moving):
        magnitude = np.sqrt(np.abs(fftshift(fft2(image, (fft_length, fft_length)))))
        polar = ndimage.map_coordinates(magnitude, fft_length // 2 + radii * [np.cos(angles), np.sin(angles)], order=1)
        polar = (polar / (polar.mean(0) + 1e-20) - 1) * np.hanning(_RADIUS_COUNT) ** 0.5
        spectra.append(_compute_whitened_spectrum(polar, [_ANGLE_COUNT, 2 * _RADIUS_COUNT]))
    log_step = np.log(radii[1] / radii[0])
    max_lag = int(np.log(_MAX_SCALE) / log_step) + 2
    correlation = np.roll(ifft2(spectra[1] * spectra[0].conj()).real, max_lag, axis=1)[:, : 2 * max_lag + 1]
    correlation = np.pad(correlation, ((1, 1), (0, 0)), mode="wrap")
    candidates = []
    for row, column in peak_local_max(correlation, exclude_border=1, num_peaks=_PEAK_COUNT):
        angle = (row - 1 + _interpolate_peak(*correlation[row - 1 : row + 2, column])) * np.pi / _ANGLE_COUNT
        scale = np.exp((max_lag - column - _interpolate_peak(*correlation[row, column - 1 : column + 2])) * log_step)
        linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        candidates += [linear, -linear]
    return candidates


def _interpolate_peak(left: float, center: float, right: float) -> float:
    """Return the offset from the center sample of the vertex of the parabola through three samples."""
    return float((right - left) / (2 * (2 * center - left - right) + 1e-20))
