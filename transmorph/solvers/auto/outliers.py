"""Detection of tissue that has no counterpart in the other image, such as a lesion or a resection cavity.

Misaligned anatomy has residuals too, but it moves together with the tissue around it, and a deformation removes them.
A region without a counterpart stays unmatched under the deformation, and also under the deformation as interpolated
across it, which preserves its volume and yet matches the tissue around it. `_compute_score` rates that evidence for
each thick region of similar intensity and high residual, and one threshold decides.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform, extract_affine
from transmorph.ops.distance import compute_mask_depth
from transmorph.ops.inpaint import inpaint
from transmorph.preprocessing.pyramid import ImagePyramid, resample_mask
from transmorph.runtime.device import copy_to_device, start_copy_to_host
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.modality import Contrast

_MIN_SHRINK_FACTOR = 1.4  # Of the level on which regions are detected.
_MAX_VOXEL_COUNT = {2: 10_000, 3: 200_000}  # Of that level, by number of dimensions.
_MIN_OVERLAP_WEIGHT = 0.9
_UNIT_BALL_VOLUME = {2: np.pi, 3: 4 / 3 * np.pi}
_MIN_SCORE = 240  # Healthy anatomy in heads and torsos stays below 200.
_MIN_INITIAL_SCORE = 100  # Under the initial transform alone. This limit only saves time.
_MAX_SEED_COUNT = 4  # Per image and sign of the residual.
# Intensities, as fractions of the range. The baseline is the foreground's median absolute residual before deformation.
_MIN_FOREGROUND_INTENSITY = 0.1
_MIN_BASELINE = 0.02  # The error of interpolation, which images without noise have too.
_MAX_SEED_RESIDUAL, _SEED_BASELINES = 0.12, 3  # The residual of a seed exceeds the lower of these two.
# Fractions of the contrast, which is the median residual of the seed.
_MIN_REGION_RESIDUAL, _MIN_MARGIN_RESIDUAL, _MAX_HOLE_RESIDUAL = 0.1, 0.25, 0.5
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.18, 0.5
_TOLERANCE_DEVIATIONS = 4.5  # The intensity tolerance of a region, in median absolute deviations of its seed.
# Lengths, in voxels of the level. The depth of a region is the radius of the largest ball inside it.
# Sulci and the horns of ventricles are thinner than the minimum, by number of dimensions. A slice has a finer level,
# and the counterpart of a gyrus or a vessel can lie outside its plane.
_MIN_DEPTH = {2: 5.5, 3: 1.95}
_RESIDUAL_SIGMA = {2: 1.5, 3: 0}  # On that finer level, the sulci that match a dark region would divide it.
_MAX_THICKNESS_FACTOR = 1.5  # On the minimum depth, for thick slices.
_SEED_FRACTION, _MAX_DEPTH_RATIO = 0.9, 2.3  # Over the minimum: a seed's depth, and that at which the score saturates.
_OPENING_FRACTION = 0.6  # Of the depth. The opening disconnects thin neighbours of the same intensity.
_MAX_RADIUS_PER_DEPTH = 2  # Of the ball with the same volume. A branching tissue, such as white matter, exceeds it.
_BOUNDARY_RADIUS = 1.5  # The outer half of the boundary.
_SHELL_RADII = (1.0, 2.3)  # The shell starts beyond the partial volume voxels.
_WALL_RADII = (1.5, 4.0)  # The tissue around a region.
_DRAG_RADIUS = 5.0  # Within this distance of a region, the deformation follows the tissue that it drags into it.
_MARGIN, _TISSUE_MARGIN = 3.0, 1.0  # The first covers the thin edge of an open cavity. Matched tissue gets the second.
_CROP_MARGIN = 8
_CORE_QUANTILE = 0.1  # Of the residual. A counterpart that overlaps the region lowers it.
_MAX_HOLE_FRACTION = 0.025  # Of the core: the matched voxels that unmatched ones enclose. More are a counterpart.
_WALL_MISFIT_EPS, _LEAK_EPS = 0.02, 0.03  # Added to 1 - correlation, and to a fraction of the shell.
_MAX_WALL_GAIN = 2  # The factor by which the deformation lowers the misfit of a wall merely by following its detail.
_TABLE_BIN_COUNT = 32
# Relative to the spread of the foreground. Where one contrast does not determine the other, every organ would differ.
_MAX_PREDICTION_ERROR = 0.85
_MAX_OUTLINE_RATIO = 1.8  # The other image's edge strength along a region's boundary, over that inside it.

# Maps an image, the other one warped onto it, and the masks of their overlap and foreground to the expected image.
_Predictor = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Candidate:
    """A region that may have no counterpart. The arrays cover the crop `box` of its image's level.

    Attributes:
        box: the crop.
        distance: the distance from the region, in voxels, which is at most 0 inside it.
        core: the region without its outermost voxels.
        wall: the tissue around it, within the overlap.
        sign: the sign of its residual.
        contrast: the median absolute residual of its seed.
        depth_ratio: its depth over the minimum.
        leak_fraction: the fraction of its shell that has its intensity, so that no edge encloses it there.
    """

    box: tuple[slice, ...]
    distance: np.ndarray
    core: np.ndarray
    wall: np.ndarray
    sign: int
    contrast: float
    depth_ratio: float
    leak_fraction: float


def detect_outliers(
    pyramids: Sequence[ImagePyramid],
    resolution_mm: float,
    initial_transform: Transform,
    transform: Transform,
    is_monomodal: bool = True,
) -> list[Image | None]:
    """Find the regions of a pair that have no counterpart.

    Args:
        pyramids: the fixed and the moving pyramid.
        resolution_mm: the finest spacing that both support.
        initial_transform: the fixed-to-moving transform before the deformation.
        transform: the transform after a deformation that did not exclude the regions.
        is_monomodal: whether the intensities differ by a gain; otherwise one is predicted from the other by a table.

    Returns:
        For the fixed and the moving image, a boolean mask on a coarse grid, or None if it has no such region.
    """
    grid = pyramids[0].grid
    spacing_mm = _MIN_SHRINK_FACTOR * resolution_mm
    while grid.coarsened(spacing_mm).voxel_count > _MAX_VOXEL_COUNT[grid.ndim]:
        spacing_mm *= 1.1
    fixed, moving = (pyramid.get_level(spacing_mm) for pyramid in pyramids)
    get_forward = _start_warp(fixed, moving, initial_transform)
    get_backward = _start_warp(moving, fixed, _invert_on(initial_transform, fixed))
    return [
        _detect_regions(fixed, moving, get_forward(), lambda: transform, is_monomodal),
        _detect_regions(moving, fixed, get_backward(), lambda: _invert_on(transform, fixed), is_monomodal),
    ]


def classify_contrast_without_outliers(analysis: PairAnalysis, pyramids: Sequence[ImagePyramid]) -> Contrast:
    """Classify the contrast of a pair, which can appear multimodal only because of a large lesion.

    Args:
        analysis: the pair under the transform before the deformation.
        pyramids: the result of `analysis.restrict_to_shared_anatomy`.

    Returns:
        The higher of the classes with and without the regions that have no counterpart.
    """
    if (contrast := analysis.classify_contrast(pyramids)) is Contrast.EQUAL:
        return contrast
    outliers = detect_outliers(pyramids, analysis.pair.resolution_mm, analysis.transform, analysis.transform)
    fixed, moving = (
        pyramid.multiply_weight(1 - resample_mask(region, pyramid.grid)) if region else pyramid
        for pyramid, region in zip(pyramids, outliers, strict=True)
    )
    return max(contrast, analysis.classify_contrast((fixed, moving))) if any(outliers) else contrast


def _detect_regions(
    level: ImagePyramid,
    other: ImagePyramid,
    volumes: list[Tensor],
    get_transform: Callable[[], Transform],
    is_monomodal: bool,
) -> Image | None:
    """Detect the regions of `level`, from the `volumes` of `_start_warp` and, only if needed, the deformation."""
    grid, predict = level.grid, _predict_by_gain if is_monomodal else _predict_by_table
    values, initial_residual = _compute_residual(volumes, predict)
    overlap = volumes[2].numpy() > _MIN_OVERLAP_WEIGHT
    tissue_residuals = np.abs(initial_residual[overlap & (values > _MIN_FOREGROUND_INTENSITY)])
    baseline = max(float(np.median(tissue_residuals)) if tissue_residuals.size else 0, _MIN_BASELINE)
    candidates = [
        candidate
        for candidate in _find_candidates(values, initial_residual, overlap, grid, baseline)
        if _compute_score(candidate, values, [initial_residual], initial_residual, baseline) >= _MIN_INITIAL_SCORE
        and _has_own_outline(candidate, values, initial_residual, volumes[1].numpy())
    ]
    if not candidates:
        return None
    transform = get_transform()
    warps = [
        _start_warp(level, other, each)
        for each in (transform, _interpolate_across(transform, level, values, candidates))
    ]
    residual, stiff_residual = (_compute_residual(get_volumes(), predict)[1] for get_volumes in warps)
    mask = np.zeros(grid.shape, bool)
    for candidate in candidates:
        if _compute_score(candidate, values, [initial_residual, stiff_residual], residual, baseline) >= _MIN_SCORE:
            box = candidate.box
            is_matched = candidate.sign * stiff_residual[box] <= _MIN_MARGIN_RESIDUAL * candidate.contrast
            is_matched_tissue = is_matched & (values[box] > _MIN_FOREGROUND_INTENSITY)
            mask[box] |= candidate.distance <= np.where(is_matched_tissue, _TISSUE_MARGIN, _MARGIN)
    return Image(torch.from_numpy(mask)[None], grid) if mask.any() else None


def _compute_score(
    candidate: _Candidate,
    values: np.ndarray,
    stiff_residuals: Sequence[np.ndarray],
    residual: np.ndarray,
    baseline: float,
) -> float:
    """Return the contrast of a region that no field explains, over the evidence that it is displaced anatomy.

    `stiff_residuals` are those under transforms that preserve its volume, the most accurate last, and `residual` is
    that under the deformation. All arrays cover the level.
    """
    box, sign, region = candidate.box, candidate.sign, candidate.distance <= 0
    values, residual, stiff_residuals = values[box], residual[box], [each[box] for each in stiff_residuals]
    stiff_contrast = np.quantile(sign * stiff_residuals[-1][candidate.core], _CORE_QUANTILE)
    significance = np.sqrt(max(stiff_contrast, 0) * max(sign * residual[region].mean(), 0) / baseline)
    misfit, *stiff_misfits = (_compute_misfit(values, each, candidate.wall) for each in (residual, *stiff_residuals))
    # The wall of displaced anatomy matches only under the deformation.
    wall_misfit = min(stiff_misfits) * max(min(stiff_misfits) / (_MAX_WALL_GAIN * misfit), 1) ** 2
    size = min(candidate.depth_ratio, _MAX_DEPTH_RATIO) ** 3
    return float(size * significance / (wall_misfit * (candidate.leak_fraction + _LEAK_EPS)))


def _compute_misfit(values: np.ndarray, residual: np.ndarray, mask: np.ndarray) -> float:
    """Return 1 - the correlation of `values` with their prediction within `mask`, plus `_WALL_MISFIT_EPS`."""
    first, second = (samples - samples.mean() for samples in (values[mask], (values - residual)[mask]))
    return 1 + _WALL_MISFIT_EPS - float(first @ second / (np.sqrt((first @ first) * (second @ second)) + 1e-9))


def _interpolate_across(
    transform: Transform, level: ImagePyramid, values: np.ndarray, candidates: Sequence[_Candidate]
) -> Transform:
    """Replace `transform` around `candidates` and in the background by its interpolant from the other tissue."""
    is_reliable = values > _MIN_FOREGROUND_INTENSITY
    for candidate in candidates:
        is_reliable[candidate.box] &= candidate.distance > _DRAG_RADIUS
    linear_transform, device = extract_affine(transform), level.values.device
    displacement = transform.then(linear_transform.inverse()).shift_on(level.grid, device)
    displacement = inpaint(displacement, copy_to_device(is_reliable[None, None], device, torch.float32))
    return DisplacementFieldTransform.from_displacement(displacement, level.grid).then(linear_transform)


def _has_own_outline(candidate: _Candidate, values: np.ndarray, residual: np.ndarray, warped: np.ndarray) -> bool:
    """Test whether the boundary of `candidate` is an edge of `values`, and not of the other image, `warped`.

    Both images have the residual of a lesion. And an organ whose intensity is mispredicted has an outline in both.
    """
    from scipy import ndimage  # SciPy is slow to import.

    box, core, distance = candidate.box, candidate.core, candidate.distance
    boundary, inside = (distance <= _BOUNDARY_RADIUS) & ~core, distance <= 0
    step, predicted_step = (
        abs(image[boundary & inside].mean() - image[boundary & ~inside].mean())
        for image in (values[box], values[box] - residual[box])
    )
    strength = ndimage.morphological_gradient(warped[box], size=3)
    return bool(step > predicted_step and strength[boundary].mean() <= _MAX_OUTLINE_RATIO * strength[core].mean())


def _invert_on(transform: Transform, fixed: ImagePyramid) -> Transform:
    """Invert a transform at the resolution of `fixed`, which is much faster for a fine field."""
    if isinstance(transform, Affine):
        return transform.inverse()
    linear_inverse = extract_affine(transform).inverse()
    displacement = transform.then(linear_inverse).shift_on(fixed.grid, fixed.values.device)
    return linear_inverse.then(DisplacementFieldTransform.from_displacement(displacement, fixed.grid).inverse())


def _start_warp(level: ImagePyramid, other: ImagePyramid, transform: Transform) -> Callable[[], list[Tensor]]:
    """Start to copy the values of `level`, the warped values of `other` and their weight to the host."""
    return start_copy_to_host(*(tensor[0].mean(0) for tensor in level.warp_moving(other, transform)))


def _compute_residual(volumes: list[Tensor], predict: _Predictor) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, and their difference from the prediction, which is 0 outside the overlap."""
    values, warped, weight = (volume.numpy() for volume in volumes)
    overlap = weight > _MIN_OVERLAP_WEIGHT
    foreground = overlap & (np.minimum(values, warped) > _MIN_FOREGROUND_INTENSITY)
    prediction = predict(values, warped, overlap, foreground) if foreground.any() else values
    return values, (values - prediction) * overlap


def _predict_by_gain(values: np.ndarray, warped: np.ndarray, overlap: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    return np.median(values[foreground] / warped[foreground]) * warped


def _predict_by_table(
    values: np.ndarray, warped: np.ndarray, overlap: np.ndarray, foreground: np.ndarray
) -> np.ndarray:
    """Return the median of `values` at each intensity of `warped`, or `values` itself if that explains little."""
    samples, bins = values[overlap], np.round(warped[overlap] * _TABLE_BIN_COUNT)
    knots = np.unique(bins)
    prediction = np.interp(warped * _TABLE_BIN_COUNT, knots, [np.median(samples[bins == knot]) for knot in knots])
    tissue = values[foreground]
    error, spread = (np.median(np.abs(tissue - estimate)) for estimate in (prediction[foreground], np.median(tissue)))
    return prediction if error < _MAX_PREDICTION_ERROR * spread else values


def _find_candidates(
    values: np.ndarray, residual: np.ndarray, overlap: np.ndarray, grid: Grid, baseline: float
) -> Iterator[_Candidate]:
    """Grow candidates from the thickest regions of high residual, and keep the compact ones without holes."""
    from scipy import ndimage  # SciPy is slow to import.

    spacing = grid.spacing / grid.min_spacing
    margins = np.ceil(_CROP_MARGIN / spacing).astype(int)
    min_depth = _MIN_DEPTH[grid.ndim] * min(spacing[grid.axes].max(), _MAX_THICKNESS_FACTOR)
    residual = ndimage.gaussian_filter(residual, _RESIDUAL_SIGMA[grid.ndim] / spacing)
    for sign in (1, -1):
        seed_depth = compute_mask_depth(sign * residual > min(_SEED_BASELINES * baseline, _MAX_SEED_RESIDUAL), spacing)
        seeds = seed_depth >= _SEED_FRACTION * min_depth
        labels, seed_count = ndimage.label(seeds)
        boxes, peaks = ndimage.find_objects(labels), np.zeros(seed_count)
        np.maximum.at(peaks, labels[seeds] - 1, seed_depth[seeds])
        for index in np.argsort(-peaks, kind="stable")[:_MAX_SEED_COUNT]:
            box = tuple(slice(max(s.start - m, 0), s.stop + m) for s, m in zip(boxes[index], margins, strict=True))
            seed, difference = labels[box] == index + 1, sign * residual[box]
            contrast = float(np.median(difference[seed]))
            deviation = np.abs(values[box] - np.median(values[box][seed]))
            tolerance = _TOLERANCE_DEVIATIONS * np.median(deviation[seed])
            is_similar = deviation < np.clip(tolerance, _MIN_TOLERANCE * contrast, _MAX_TOLERANCE * contrast)
            is_unmatched = is_similar & (difference > _MIN_REGION_RESIDUAL * contrast)
            if is_unmatched.all():
                continue
            depth = compute_mask_depth(is_unmatched, spacing)
            center = np.argmax(depth * seed)
            if depth.flat[center] < min_depth:
                continue
            radius = _OPENING_FRACTION * depth.flat[center]
            cores, _ = ndimage.label(depth > radius)
            distance = compute_mask_depth(cores != cores.flat[center], spacing) - radius
            core = ndimage.binary_erosion(distance <= 0, border_value=1)
            shell, wall = (
                (distance > inner) & (distance <= outer) & overlap[box] for inner, outer in (_SHELL_RADII, _WALL_RADII)
            )
            max_volume = _UNIT_BALL_VOLUME[grid.ndim] * (_MAX_RADIUS_PER_DEPTH * depth.flat[center]) ** grid.ndim
            is_compact = np.sum(distance <= 0) * spacing[grid.axes].prod() <= max_volume
            differs = difference > _MAX_HOLE_RESIDUAL * contrast
            holes = ndimage.binary_fill_holes(differs.squeeze()).reshape(differs.shape) & ~differs
            is_solid = np.sum(holes & (distance <= _BOUNDARY_RADIUS)) < _MAX_HOLE_FRACTION * core.sum()
            if is_compact and is_solid and shell.any() and wall.any():
                yield _Candidate(
                    box, distance, core, wall, sign, contrast, depth.flat[center] / min_depth, is_similar[shell].mean()
                )
