"""Keypoint detectors and descriptors.

Each takes a 2-D or 3-D array `image` and the maximum number of keypoints, `max_points`. Lengths are in voxels.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_SCALES_VOXELS = 1.3 * 2 ** (np.arange(5) / 2)
_HARRIS_K = {2: 0.04, 3: 0.004}  # At a corner, det > k * trace ** ndim for the structure tensor.
_PATCH_RADIUS_SCALES = {2: 6, 3: 4.5}  # In units of the keypoint's scale.
_MIN_IMAGE_PIXELS = 16  # The edge length of one SIFT or ORB descriptor.


class Keypoints(NamedTuple):
    """Detected keypoints.

    Attributes:
        positions: (N, ndim).
        descriptors: (N, D).
    """

    positions: np.ndarray
    descriptors: np.ndarray


KeypointDetector = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""Maps an image and a maximum number of keypoints to their positions (N, ndim) and scales (N,)."""


def detect_harris_corners(image: np.ndarray, max_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (N, ndim) and scales (N,) of up to `max_points` Harris corners in `image`."""
    from scipy import ndimage
    from skimage.feature import structure_tensor

    def compute_response(sigma: float) -> np.ndarray:
        smoothed = ndimage.gaussian_filter(image, 0.6 * sigma, mode="nearest")
        determinant, trace = _compute_invariants(structure_tensor(smoothed, sigma, mode="nearest"))
        return determinant - _HARRIS_K[image.ndim] * trace**image.ndim

    return _find_peaks(compute_response, image.ndim, max_points)


def detect_hessian_blobs(image: np.ndarray, max_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and scales of up to `max_points` maxima of the Hessian determinant, as in SURF."""
    from skimage.feature import hessian_matrix

    def compute_response(sigma: float) -> np.ndarray:
        hessian = hessian_matrix(image, sigma, mode="nearest", use_gaussian_derivatives=False)
        determinant, _ = _compute_invariants(hessian)
        return determinant if image.ndim == 2 else np.abs(determinant)

    return _find_peaks(compute_response, image.ndim, max_points)


def _compute_invariants(upper_triangle: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the determinant and the trace of symmetric matrices, from their upper triangle in row-major order."""
    if len(upper_triangle) == 3:
        xx, xy, yy = upper_triangle
        return xx * yy - xy**2, xx + yy
    xx, xy, xz, yy, yz, zz = upper_triangle
    return xx * (yy * zz - yz * yz) - xy * (xy * zz - xz * yz) + xz * (xy * yz - xz * yy), xx + yy + zz


def _find_peaks(
    compute_response: Callable[[float], np.ndarray], ndim: int, max_points: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the strongest maxima at each of several scales, so that differently scaled images share some."""
    from skimage.feature import peak_local_max

    scales = _SCALES_VOXELS if ndim == 2 else _SCALES_VOXELS[:2] / 1.3
    find_maxima = partial(peak_local_max, threshold_abs=0, exclude_border=1, num_peaks=max_points // len(scales))
    peaks = [find_maxima(compute_response(sigma), round(sigma)) for sigma in scales]
    return np.concatenate(peaks).astype(float), np.repeat(scales, list(map(len, peaks)))


def extract_patches(
    image: np.ndarray, detector: KeypointDetector, max_points: int, patch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample two patches per keypoint: an upright one, which is more distinctive, and a rotation-invariant one.

    Args:
        image: a 2-D or 3-D array.
        detector: finds the keypoints and their scales.
        max_points: the maximum number N of keypoints.
        patch_size: the number of samples along each axis of a patch.

    Returns:
        The positions (2 N, ndim) and the patches (2 N, patch_size, ...), the upright ones first.
    """
    from scipy import ndimage

    positions, scales = detector(image, max_points)
    unit_offsets = np.array(list(itertools.product(np.linspace(-1, 1, patch_size), repeat=image.ndim)))
    radius = _PATCH_RADIUS_SCALES[image.ndim]
    patches = np.empty((2, len(positions), len(unit_offsets)), np.float32)
    for scale in np.unique(scales):
        smoothed = ndimage.gaussian_filter(image, 0.7 * scale * radius * 2 / patch_size, mode="nearest")
        sample_image, has_scale = partial(ndimage.map_coordinates, smoothed, order=1, mode="nearest"), scales == scale
        centers, offsets = positions[has_scale].T[..., None], radius * scale * unit_offsets
        patches[0, has_scale] = sample_image(centers + offsets.T[:, None])
        orientations = _estimate_orientations(patches[0, has_scale], unit_offsets)
        patches[1, has_scale] = sample_image(centers + np.einsum("pa,nab->bnp", offsets, orientations))
    return np.tile(positions, (2, 1)), patches.reshape(-1, *(patch_size,) * image.ndim)


def _estimate_orientations(patches: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each patch's axes as rows: toward its intensity centroid, then in 3-D the orthogonal principal axis."""
    window = np.clip(1 - (offsets**2).sum(1), 0, None)
    masses = (patches - np.average(patches, 1, window)[:, None]) * window
    first_axis = masses @ offsets + 1e-9
    first_axis /= np.linalg.norm(first_axis, axis=1, keepdims=True)
    if offsets.shape[1] == 2:
        return np.stack((first_axis, first_axis[:, ::-1] * (-1, 1)), 1)
    projection = np.eye(3) - first_axis[:, :, None] * first_axis[:, None]
    moments = np.einsum("np,pa,pb->nab", masses, offsets, offsets, optimize=True)
    second_axis = np.linalg.eigh(projection @ (moments + len(offsets) * np.eye(3)) @ projection)[1][..., -1]
    second_axis *= np.where(np.einsum("na,nab,nb->n", first_axis, moments, second_axis) < 0, -1, 1)[:, None]
    return np.stack((first_axis, second_axis, np.cross(first_axis, second_axis)), 1)


def extract_patch_features(image: np.ndarray, max_points: int, detector: KeypointDetector) -> Keypoints:
    """Describe the keypoints of `detector` by zero-mean, unit-norm patches, whose distance measures correlation."""
    positions, patches = extract_patches(image, detector, max_points, patch_size=11 if image.ndim == 2 else 7)
    descriptors = patches.reshape(len(patches), int(np.prod(patches.shape[1:])))
    descriptors = descriptors - descriptors.mean(1, keepdims=True)
    return Keypoints(positions, descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-9))


def extract_hog_features(image: np.ndarray, max_points: int, detector: KeypointDetector) -> Keypoints:
    """Describe the keypoints of `detector` in a 2-D `image` by histograms of oriented gradients in 4 x 4 cells."""
    from skimage.feature import hog

    positions, patches = extract_patches(image, detector, max_points, patch_size=20)
    descriptors = [hog(patch, pixels_per_cell=(5, 5), cells_per_block=(4, 4)) for patch in patches]
    return Keypoints(positions, np.array(descriptors))


def extract_sift_features(image: np.ndarray, max_points: int) -> Keypoints:
    """Return the `max_points` largest SIFT keypoints of a 2-D `image`, with square-rooted descriptors."""
    from skimage.feature import SIFT

    sift = SIFT(upsampling=2 if image.size < 100_000 else 1, c_dog=0.005)
    if not _run_extractor(sift, image):
        return Keypoints(np.empty((0, 2)), np.empty((0, 0)))
    indices = np.argsort(-sift.sigmas)[:max_points]
    positions = sift.positions[indices] - (1 - 1 / sift.upsampling) / 2  # Upsampling moves the first pixel's center.
    return Keypoints(positions, np.sqrt(sift.descriptors[indices], dtype=np.float32))


def extract_orb_features(image: np.ndarray, max_points: int) -> Keypoints:
    """Return up to `max_points` ORB keypoints of a 2-D `image`."""
    from skimage.feature import ORB

    orb = ORB(n_keypoints=max_points, fast_threshold=0.04)
    if not _run_extractor(orb, image):
        return Keypoints(np.empty((0, 2)), np.empty((0, 0)))
    positions = orb.keypoints + (orb.scales[:, None] - 1) / 2  # Downsampling moves the first pixel's center.
    return Keypoints(positions, orb.descriptors.astype(np.float32))


def _run_extractor(extractor: Any, image: np.ndarray) -> bool:
    """Run a scikit-image extractor in place, and return whether it detected any keypoints."""
    if min(image.shape) < _MIN_IMAGE_PIXELS:
        return False
    try:
        extractor.detect_and_extract(image)
    except RuntimeError:  # scikit-image raises this if there are no keypoints.
        return False
    return True
