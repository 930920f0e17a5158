"""Tracking of a subject's linear motion through the frames of a time series."""

from typing import NamedTuple

import numpy as np
import torch

from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.linear.stage import Linear
from transmorph.stage import ImagePair
from transmorph.timeseries.patch_alignment import SIGNIFICANT_SCORE, PatchAligner, PatchFitResult

_MAX_LEVEL_VOXELS, _MIN_LEVEL_VOXELS = {2: 256, 3: 100}, {2: 24, 3: 14}  # Edge lengths, by number of dimensions.
_COARSE_TOLERANCE_VOXELS, _FINE_TOLERANCE_VOXELS = 0.05, 0.002
_SIGNIFICANT_RATIO = 0.75  # Two scores or standard errors differ significantly if their ratio is below it.
_MAX_MONOMODAL_ERROR_VOXELS = 0.05  # Frames in the reference's contrast have a smaller error, unless very noisy.
_HIGH_SCORE = 0.5  # Fraction of explained variance at which a pose is accepted regardless of its standard error.
_MAX_ERROR_FRACTION = 0.005  # Of the edge length, so 1 mm for a head. Above it, a neighbor's pose is more accurate.
_BIN_COUNT = 32


class FramePose(NamedTuple):
    """The estimated pose of one frame.

    Attributes:
        matrix: (4, 4), from the reference's world to the frame's.
        score: the mean of `PatchFitResult.score` over the levels.
        is_measured: whether `matrix` was estimated from the frame, and is not only the initialization.
        matches_reference: whether the frame shows the reference's anatomy, even if no matrix fits it precisely.
    """

    matrix: np.ndarray
    score: float = 0.0
    is_measured: bool = False
    matches_reference: bool = False


def is_constant_image(image: Image) -> bool:
    """Return whether the first channel of `image` has an empty intensity range."""
    return image.intensity_statistics[0].low == image.intensity_statistics[0].high


class FrameTracker:
    """Multi-resolution pose estimation against a reference that is preprocessed once for all frames.

    Args:
        reference: the image to align to.
        mask: the region of the reference that drives the alignment, or None.
        transform_type: `translation`, `rigid`, `similarity` or `affine`.
        device: the device to compute on.
    """

    def __init__(self, reference: Image, mask: Image | None, transform_type: str, device: torch.device) -> None:
        self._reference, self._mask, self._transform_type, self._device = reference, mask, transform_type, device
        self._search_stage = Linear("translation" if transform_type == "translation" else "rigid")
        self._pyramid, grid = ImagePyramid.from_image(reference, device=device), reference.grid
        spacings_mm = [max(grid.min_spacing, grid.edge_length_mm / _MAX_LEVEL_VOXELS[grid.ndim])]
        while grid.edge_length_mm / (2 * spacings_mm[-1]) >= _MIN_LEVEL_VOXELS[grid.ndim]:
            spacings_mm.append(2 * spacings_mm[-1])
        self._aligners = [PatchAligner(self._pyramid, mask, spacing_mm, transform_type) for spacing_mm in spacings_mm]

    def estimate_pose(self, frame: Image, neighbor_pose: FramePose | None = None) -> FramePose:
        """Optimize locally from a neighbor's pose, and also search globally if that scores much lower than it.

        Args:
            frame: the frame to align.
            neighbor_pose: the pose of an adjacent frame; None starts from the identity and always searches.

        Returns:
            The frame's pose, or the initialization if the frame cannot be aligned.
        """
        initial_matrix = np.eye(4) if neighbor_pose is None else neighbor_pose.matrix
        if is_constant_image(frame):
            return FramePose(initial_matrix)
        pyramid = ImagePyramid.from_image(frame, device=self._device)
        pose = self._refine_pose(pyramid, initial_matrix)
        if neighbor_pose is None or not pose.is_measured or pose.score < _SIGNIFICANT_RATIO * neighbor_pose.score:
            pair = ImagePair(self._reference, frame, self._mask, device=self._device)
            search_transform = self._search_stage(pair, pair.initial_transform).transform
            assert isinstance(search_transform, Affine)
            candidate = self._refine_pose(pyramid, search_transform.matrix)
            # The best of many initializations also fits noise, so it must score significantly higher.
            if candidate.is_measured and candidate.score > max(SIGNIFICANT_SCORE, pose.score / _SIGNIFICANT_RATIO):
                return candidate
            if neighbor_pose is None and not pose.is_measured and candidate.matches_reference:
                return candidate._replace(is_measured=True)  # Imprecise, but there is no neighbor to fall back on.
        return pose

    def _refine_pose(self, frame: ImagePyramid, initial_matrix: np.ndarray) -> FramePose:
        """Align from coarse to fine, and return the pose of the finest level whose estimate is reliable."""
        for aligner in self._aligners:  # Finest first, so that each pyramid level is downsampled from the previous one.
            frame.get_level(aligner.spacing_mm)
        matrix, reliable_matrix, is_measured, scores = initial_matrix, initial_matrix, False, []
        for aligner in reversed(self._aligners):
            is_finest = aligner is self._aligners[0]
            fit = aligner.align_frame(frame, matrix, _FINE_TOLERANCE_VOXELS if is_finest else _COARSE_TOLERANCE_VOXELS)
            scores.append(fit.score)
            if fit.score > fit.noise_threshold:
                fit = self._refine_multimodal(frame, fit) if is_finest and fit.score > SIGNIFICANT_SCORE else fit
                matrix, is_precise = fit.matrix, fit.standard_error_mm < _MAX_ERROR_FRACTION * frame.grid.edge_length_mm
                # A high score suffices even if the shape, such as a cylinder, leaves a degree of freedom undetermined.
                if is_precise or (is_finest and fit.score > _HIGH_SCORE):
                    reliable_matrix, is_measured = matrix, True
        return FramePose(reliable_matrix, float(np.mean(scores)), is_measured, max(scores) > SIGNIFICANT_SCORE)

    def _refine_multimodal(self, frame: ImagePyramid, fit: PatchFitResult) -> PatchFitResult:
        """Refit with the reference mapped to the frame's contrast. A gain cannot model a patch of three tissues."""
        spacing_mm = self._aligners[0].spacing_mm
        for _ in range(3):
            if fit.standard_error_mm < _MAX_MONOMODAL_ERROR_VOXELS * spacing_mm:
                break
            reference = _match_contrast(self._pyramid.get_level(spacing_mm), frame.get_level(spacing_mm), fit.matrix)
            aligner = PatchAligner(reference, self._mask, spacing_mm, self._transform_type)
            candidate = aligner.align_frame(frame, fit.matrix, _FINE_TOLERANCE_VOXELS)
            if not candidate.standard_error_mm < _SIGNIFICANT_RATIO * fit.standard_error_mm:
                break
            fit = candidate
        return fit


def _match_contrast(reference: ImagePyramid, frame: ImagePyramid, matrix: np.ndarray) -> ImagePyramid:
    """Replace each reference intensity with the conditional mean of the aligned frame at that intensity."""
    samples = reference.sample_pair(frame, reference.grid.positions.apply_affine(matrix))
    values, warped, weight = (tensor.flatten().cpu().numpy() for tensor in samples)
    bins = (values * _BIN_COUNT).astype(np.intp)
    counts, *bin_sums = (np.bincount(bins, weights) for weights in (weight, weight * values, weight * warped))
    reference_means, frame_means = (sums[counts > 0] / counts[counts > 0] for sums in bin_sums)
    mapped = torch.from_numpy(np.interp(values, reference_means, frame_means)).float().to(reference.values.device)
    return ImagePyramid(mapped.view_as(reference.values), reference.weight, reference.grid)
