"""The search over all rotations and scales, which follows the multi-start search around the headers' orientation.

A few rotated probes test whether the local result is distinct. Only if it is not does the full search run, and its
result replaces the local one only by a clear margin, so that symmetric anatomy keeps the orientation of its headers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.rotation import compute_rotation_degrees, create_rotation_matrix, sample_rotations
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_host
from transmorph.solvers.auto.parametric import plan_linear_spacings, select_linear_metric
from transmorph.solvers.generators import get_rotation_axes
from transmorph.solvers.linear.gauss_newton import LinearLevelSolver
from transmorph.solvers.linear.multistart import compute_moments, deduplicate_matrices

_ROTATION_COUNT = {2: 16, 3: 96}  # By number of dimensions.
_SCALES = 0.5, 0.7, 1.4, 2.0
_TRANSLATION_FRACTIONS = 0.15, 0.3, 0.45  # Of the fixed image's edge length, in both directions along each axis.
_MAX_LOCAL_SCALE, _MAX_SCALE = 1.25, 2.5  # Up to the first factor, the affine refinement recovers a scale by itself.
_MAX_LOCAL_DEGREES = 35  # Two matrices within this angle have the same orientation.
_MAX_HEADER_ERROR = 0.25  # Fraction of the fixed image's edge length, within which the headers confirm a result.

# On the scale of `compute_alignment_scores`.
_MAX_CHANCE_SCORE = {2: 0.25, 3: 0.15}  # By number of dimensions. The best of many wrong optima can reach it.
MAX_OUTLINE_SCORE = 0.5  # The outline of a head alone can reach it.
_MIN_OVERRIDE_GAIN = 0.06  # To override the orientation or the scale of the headers.
# Ratios of two scores.
_MIN_REFINED_RATIO = 0.35  # A coarse probe below it is not worth refining.
_MAX_PROBE_RATIO = 0.75  # A probe above it triggers the full search.
_MIN_RIVAL_RATIO = 0.9
_MIN_REPLACEMENT_RATIO = 1.05  # To replace the local result.
_MIN_OVERRIDE_RATIO = 1.15  # In addition, to override the orientation or the scale of the headers.

_GRADIENT_EPS = 0.01  # Fraction of the intensity range per voxel, below which an edge is weighted down.
_MIN_FOREGROUND_FRACTION = 0.4  # Of the intensity-weighted mean intensity. Brighter voxels are fully foreground.
_CROP_MARGIN = 0.1  # Around the fixed foreground's bounding box, as a fraction of its size.
_MAX_CROP_FRACTION, _MIN_CROP_VOXELS = 0.5, 4  # Of the volume, above which a crop gains nothing; per axis.


class Candidate(NamedTuple):
    """A local optimum.

    Attributes:
        matrix: (4, 4), from the fixed to the moving world.
        score: its result of `compute_alignment_scores`.
    """

    matrix: np.ndarray
    score: float


class SearchResult(NamedTuple):
    """The outcome of `search_globally`.

    Attributes:
        replacement: a (4, 4) matrix that is clearly better than the local result, or None.
        is_translation: whether `replacement` has about the orientation of the local result and the initial scale.
        diagnostics: `search_score`; and `rival_rotation_degrees` and `rival_score` if another orientation scores
            nearly as well as the selected one, or better.
    """

    replacement: np.ndarray | None
    is_translation: bool
    diagnostics: dict[str, float]


def search_globally(
    pyramids: Sequence[ImagePyramid],
    background_values: Sequence[float],
    initial_matrix: np.ndarray,
    local_matrix: np.ndarray,
    has_scale: bool,
) -> SearchResult:
    """Compare a local result with other rotations, translations and scales.

    Args:
        pyramids: the fixed and the moving pyramid, with weight on their padding, since outlines guide the search.
        background_values: their background intensities, in [0, 1].
        initial_matrix: (4, 4), the fixed-to-moving matrix of the headers or of the previous stage.
        local_matrix: (4, 4), the result of the search around it.
        has_scale: whether to search scales from 0.5 to 2 too.

    Returns:
        A better matrix if there is one, and the stage's diagnostics.
    """
    search = _CandidateSearch(pyramids[0], pyramids[1], background_values, initial_matrix)
    local = search.score_matrices(local_matrix[None], 1)[0]
    candidates = search.probe_rotations(local)
    header_error_mm = np.linalg.norm(apply_affine(local.matrix - initial_matrix, search.fixed_centroid))
    is_confirmed = header_error_mm < _MAX_HEADER_ERROR * search.fixed.grid.edge_length_mm
    is_confirmed &= not has_scale or _is_local_scale(search.size_ratio)
    chance_score = _MAX_CHANCE_SCORE[search.fixed.grid.ndim]
    has_low_score = local.score < (chance_score if is_confirmed else MAX_OUTLINE_SCORE)
    if has_low_score or any(probe.score > _MAX_PROBE_RATIO * local.score for probe in candidates):
        candidates += search.search_translations() + search.search_rotations()
        candidates += search.search_scales() if has_scale else []

    def apply_prior(candidate: Candidate) -> float:
        score = candidate.score if candidate is local else candidate.score / _MIN_REPLACEMENT_RATIO
        if _is_same_orientation(candidate.matrix, initial_matrix) and _is_local_scale(search.get_scale(candidate)):
            return score
        return min(score / _MIN_OVERRIDE_RATIO, score - _MIN_OVERRIDE_GAIN)

    selected = max([local, *(other for other in candidates if other.score > chance_score)], key=apply_prior)
    diagnostics = {"search_score": round(selected.score, 4)}
    rivals = [other for other in (local, *candidates) if not _is_same_orientation(other.matrix, selected.matrix)]
    rival = max(rivals, key=lambda candidate: candidate.score, default=None)
    if rival and rival.score >= max(_MIN_RIVAL_RATIO * selected.score, chance_score):
        degrees = compute_rotation_degrees(rival.matrix @ np.linalg.inv(selected.matrix))
        diagnostics |= {"rival_rotation_degrees": round(degrees), "rival_score": round(rival.score, 4)}
    is_translation = _is_same_orientation(selected.matrix, local_matrix) and _is_local_scale(search.get_scale(selected))
    return SearchResult(None if selected is local else selected.matrix, is_translation, diagnostics)


def compute_alignment_scores(fixed: ImagePyramid, moving: ImagePyramid, matrices: np.ndarray) -> np.ndarray:
    """Score matrices by how parallel they make the images' edges, which the solver does not optimize.

    The alignment above chance is multiplied by the square root of the overlap, as in a z-score. The overlap itself
    would favor centering two fields of view over matching the anatomy that they share.

    Args:
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
        matrices: (B, 4, 4), from the fixed to the moving world.

    Returns:
        (B,): 0 at chance level, and near 1 if every fixed edge is matched.
    """
    *images, weight = fixed.sample_pair(moving, SamplingGrid(fixed.grid.shape, matrices @ fixed.grid.affine))
    gradients = (torch.cat(compute_spatial_gradient(image.mean(1, keepdim=True)), 1).flatten(2) for image in images)
    fixed_edges, moving_edges = (g / (g.square().sum(1, keepdim=True) + _GRADIENT_EPS**2).sqrt() for g in gradients)
    fixed_energy, moving_energy = (edges.square().sum(1, keepdim=True) for edges in (fixed_edges, moving_edges))
    weight = weight.flatten(2).square()
    total = (weight * fixed_energy * moving_energy).sum((1, 2)) + 1e-6
    # Thick slices and tubular anatomy favor some directions, so the chance level is that of all pairs of voxels.
    fixed_moments = (fixed_edges * (weight * moving_energy)) @ fixed_edges.mT
    moving_moments = (moving_edges * (weight * fixed_energy)) @ moving_edges.mT
    chance = (fixed_moments * moving_moments).sum((1, 2)) / total.square()
    squared_cosine = (weight * (fixed_edges * moving_edges).sum(1, keepdim=True).square()).sum((1, 2)) / total
    fixed_total = (fixed_energy if fixed.weight is None else fixed_energy * fixed.weight.flatten(2).square()).sum()
    scores = (squared_cosine - chance) / (1 - chance).clamp(min=1e-3) * (total / (fixed_total + 1e-6)).sqrt()
    return copy_to_host(scores)[0].double().numpy()


class _CandidateSearch:
    """Optimizes groups of initial matrices on a coarse level, and the best of each group on the next level."""

    def __init__(
        self, fixed: ImagePyramid, moving: ImagePyramid, background_values: Sequence[float], initial_matrix: np.ndarray
    ) -> None:
        spacing_mm = plan_linear_spacings(fixed.grid, 0)[1]
        levels = fixed.get_level(spacing_mm), moving.get_level(spacing_mm)
        masks = copy_to_host(*map(_compute_foreground, levels, background_values))
        fixed_mask, moving_mask = (
            ImagePyramid(mask, None, level.grid) for mask, level in zip(masks, levels, strict=True)
        )
        (self.fixed_centroid, fixed_radius), (self.moving_centroid, moving_radius) = compute_moments(
            fixed_mask, moving_mask
        )
        self.fixed, self.moving = _crop_to_foreground(fixed, fixed_mask), moving
        self.initial_matrix, self.initial_scale = initial_matrix, compute_scale(initial_matrix, fixed.grid.ndim)
        self.size_ratio = moving_radius / (fixed_radius * self.initial_scale + 1e-12)
        self._solvers: dict[tuple[int, float], LinearLevelSolver] = {}
        # Every search needs both. The finer level is the source of the coarser one, whose solver then shares the
        # synchronization of the first score.
        self._get_levels(1, 1)
        self._get_solver(0, 1)

    def get_scale(self, candidate: Candidate) -> float:
        return compute_scale(candidate.matrix, self.fixed.grid.ndim) / self.initial_scale

    def probe_rotations(self, local: Candidate) -> list[Candidate]:
        """Return the best optimum in another orientation among the quarter and half turns of `local`, if any."""
        vectors = np.pi / 2 * np.multiply.outer((1, 2, 3), get_rotation_axes(self.fixed.grid)).reshape(-1, 3)
        target = apply_affine(local.matrix, self.fixed_centroid)
        matrices = self._create_matrices(local.matrix[:3, :3] @ create_rotation_matrix(vectors), target)
        for matrix in self._optimize(matrices, 1, "rigid", iterations=5):
            if not _is_same_orientation(matrix, local.matrix):
                is_distinct = self.score_matrices(matrix[None], 1)[0].score < _MIN_REFINED_RATIO * local.score
                return [] if is_distinct else self.refine(matrix[None], 1, "rigid")
        return []

    def search_translations(self) -> list[Candidate]:
        """Return optima in the initial orientation, for fields of view that cover different parts of the anatomy."""
        grid = self.fixed.grid
        distances_mm = grid.edge_length_mm * np.r_[0, _TRANSLATION_FRACTIONS, np.negative(_TRANSLATION_FRACTIONS)]
        linear = self.initial_matrix[:3, :3]
        targets = self.moving_centroid + np.multiply.outer(distances_mm, grid.directions @ linear.T).reshape(-1, 3)
        matrices = self._optimize(self._create_matrices(linear, targets), 1, "translation", iterations=10)
        return self.refine(np.array([best.matrix for best in self.score_matrices(matrices, 1)[:3]]), 1, "rigid")

    def search_rotations(self, scale: float = 1, transform_type: str = "rigid") -> list[Candidate]:
        """Return the best optima from all rotations about the centroids."""
        grid = self.fixed.grid
        rotations = sample_rotations(get_rotation_axes(grid), _ROTATION_COUNT[grid.ndim])
        matrices = self._create_matrices(self._scale_initial_matrix(scale) @ rotations, self.moving_centroid)
        matrices = self._optimize(matrices, scale, "rigid", iterations=7)
        matrices = self._optimize(matrices[: max(4, len(matrices) // 6)], scale, transform_type, iterations=10)
        return self.refine(matrices[:4], scale, transform_type)

    def search_scales(self) -> list[Candidate]:
        """Return optima at fixed scales, and at the foregrounds' size ratio. In 3-D, only the latter are rotated."""
        candidates = []
        for scale in _SCALES:
            if self.fixed.grid.ndim == 2:
                candidates += self.search_rotations(scale, "similarity")
            else:
                matrices = self._create_matrices(self._scale_initial_matrix(scale), self.moving_centroid)
                candidates += self.refine(self._optimize(matrices, scale, "similarity", 14), scale, "similarity")
        if not _is_local_scale(self.size_ratio) and 1 / _MAX_SCALE < self.size_ratio < _MAX_SCALE:
            candidates += self.search_rotations(self.size_ratio, "similarity")
        # An additional parameter always raises the score, so a scaled copy of a rigid optimum must not compete.
        return [
            candidate
            for candidate in candidates
            if not _is_local_scale(scale := self.get_scale(candidate)) and 1 / _MAX_SCALE < scale < _MAX_SCALE
        ]

    def refine(self, matrices: np.ndarray, scale: float, transform_type: str) -> list[Candidate]:
        """Optimize and score matrices (B, 4, 4) of about this scale on the finer level."""
        matrices, _ = self._get_solver(1, scale)(matrices, transform_type, iterations=5, initial_step_size=0.4)
        return self.score_matrices(matrices, scale)

    def score_matrices(self, matrices: np.ndarray, scale: float) -> list[Candidate]:
        """Score matrices (B, 4, 4) of about this scale on the finer level, and return the best first."""
        scores = compute_alignment_scores(*self._get_levels(1, scale), matrices)
        return sorted(map(Candidate, matrices, scores.tolist()), key=lambda candidate: -candidate.score)

    def _optimize(self, matrices: np.ndarray, scale: float, transform_type: str, iterations: int) -> np.ndarray:
        """Return the distinct optima on the coarser level, the best first."""
        solver = self._get_solver(0, scale)
        matrices, losses = solver(matrices, transform_type, iterations, initial_step_size=0.7)
        return deduplicate_matrices(matrices[np.argsort(losses)], solver.fixed.grid)

    def _get_levels(self, index: int, scale: float) -> tuple[ImagePyramid, ImagePyramid]:
        spacing_mm = plan_linear_spacings(self.fixed.grid, 0)[index]
        return self.fixed.get_level(spacing_mm), self.moving.get_level(spacing_mm * scale * self.initial_scale)

    def _get_solver(self, index: int, scale: float) -> LinearLevelSolver:
        if (key := (index, scale)) not in self._solvers:
            self._solvers[key] = LinearLevelSolver(select_linear_metric("auto"), *self._get_levels(index, scale))
        return self._solvers[key]

    def _scale_initial_matrix(self, scale: float) -> np.ndarray:
        directions = self.fixed.grid.directions
        return self.initial_matrix[:3, :3] @ (np.eye(3) + (scale - 1) * directions.T @ directions)

    def _create_matrices(self, linear: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return matrices (B, 4, 4) with linear parts (..., 3, 3) that map the fixed centroid to `targets` (..., 3)."""
        offsets = (targets - linear @ self.fixed_centroid).reshape(-1, 3)
        return np.array(list(map(create_affine_matrix, np.broadcast_to(linear, (len(offsets), 3, 3)), offsets)))


def compute_scale(matrix: np.ndarray, ndim: int) -> float:
    """Return the mean scale factor of a (4, 4) matrix, which in 2-D preserves lengths along the plane's normal."""
    return round(float(abs(np.linalg.det(matrix)) ** (1 / ndim)), 2)  # Rounded, so that a rigid matrix gives exactly 1.


def _is_local_scale(scale: float) -> bool:
    return 1 / _MAX_LOCAL_SCALE < scale < _MAX_LOCAL_SCALE


def _is_same_orientation(matrix: np.ndarray, other: np.ndarray) -> bool:
    return compute_rotation_degrees(matrix @ np.linalg.inv(other)) < _MAX_LOCAL_DEGREES


def _compute_foreground(level: ImagePyramid, background_value: float) -> torch.Tensor:
    """Return a soft foreground mask, whose moments depend far less on the contrast than those of the intensities."""
    signal = (level.values.mean(1, keepdim=True) - background_value).abs()
    signal = signal if level.weight is None else signal * level.weight
    threshold = _MIN_FOREGROUND_FRACTION * signal.square().sum() / (signal.sum() + 1e-12) + 1e-12
    return (2 * signal / threshold - 1).clamp(0, 1)


def _crop_to_foreground(pyramid: ImagePyramid, mask: ImagePyramid) -> ImagePyramid:
    """Crop a pyramid, so that the resolution of the search follows the subject's size and not the field of view."""
    indices = np.argwhere(mask.values[0, 0].cpu().numpy() > 0.5)
    if not len(indices):
        return pyramid
    lower, upper = indices.min(0) / mask.grid.shape, (indices.max(0) + 1) / mask.grid.shape
    margin = _CROP_MARGIN * (upper - lower)
    lower, upper = np.maximum(lower - margin, 0), np.minimum(upper + margin, 1)
    if (upper - lower).prod() > _MAX_CROP_FRACTION:
        return pyramid
    start, stop = np.floor(lower * pyramid.grid.shape).astype(int), np.ceil(upper * pyramid.grid.shape).astype(int)
    is_too_thin = stop - start < _MIN_CROP_VOXELS
    return pyramid.crop_region(np.where(is_too_thin, 0, start), np.where(is_too_thin, pyramid.grid.shape, stop - start))
