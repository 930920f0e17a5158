"""Label-free quality metrics of a registration, which `verdict` compares with thresholds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.derivatives import compute_jacobian_determinant, compute_spatial_gradient
from transmorph.ops.filter import compute_box_mean
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.registration.quality.block_matching import (
    EdgeField,
    Rival,
    match_blocks,
    stack_intensities,
    summarize_blocks,
)
from transmorph.registration.quality.texture_matching import MIN_TEXTURE_GAIN, match_texture, select_texture_match
from transmorph.runtime.device import copy_to_host, start_copy_to_host
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.stage import PROBE_VOXEL_COUNT, ImagePair

_LEVEL_EDGE_VOXELS = {2: 64, 3: 32}  # By dimension: the edge of the assessed level, as a square or cube of equal size.
_MATCHING_EDGE_VOXELS = {2: 128, 3: 48}  # The same for block matching.
_TEXTURE_EDGE_VOXELS = 112  # The same for texture matching.
_SAMPLE_COUNT = 2000  # The maximum number of points for the nearest affine transform.
_MIN_SHRINK_FACTOR = 2.0  # On a finer level, a deformation can fit noise.
MIN_COLLAPSE_FACTOR = 7.5
"""A voxel is collapsed if its volume shrinks by this factor more than the mean, and is an outlier in doing so."""
_MIN_COLLAPSE_DEVIATIONS = 10  # Of the log Jacobian determinant, in mean absolute deviations.


@dataclass(frozen=True)
class QualityMetrics:
    """Label-free measurements of a registration. Means are weighted by the fixed image's local gradient energy.

    Attributes:
        structure: the alignment of the two images' gradient directions: 0 at chance level, 1 if all are parallel.
        structure_standard_error: the standard deviation of `structure` between unrelated images of this size.
        linear_structure: `structure` under the nearest affine transform, which cannot overfit.
        matched_structure: `structure` plus the mean gain in agreement that block matching finds.
        local_error: the error that block matching estimates in the worst 5% of the anatomy, in voxels of the coarser
            image.
        texture_gain: by how much the texture of one region correlates better at another position; 0 for a slice or a
            small volume, in which 5% of the anatomy is no larger than such a region.
        coverage: the fraction of the fixed image that maps into the moving image.
        moving_coverage: the fraction of the moving image's volume that the fixed image maps onto.
        disagreement: the mean distance from a block to its best match, over the fixed image's edge length.
        distortion: the standard deviation of the log Jacobian determinant.
        folded: the fraction with a non-positive Jacobian determinant; 1 for a reflection.
        collapsed: the fraction that shrinks by over `MIN_COLLAPSE_FACTOR`, and far more than the rest varies.
        scales: the minimum and maximum singular values of the nearest affine transform.
        rotation_degrees: the rotation angle of the nearest affine transform.
        signal: the correlation of neighbouring voxels in the noisier image.
    """

    structure: float
    structure_standard_error: float
    linear_structure: float
    matched_structure: float
    local_error: float
    texture_gain: float
    coverage: float
    moving_coverage: float
    disagreement: float
    distortion: float
    folded: float
    collapsed: float
    scales: tuple[float, float]
    rotation_degrees: float
    signal: float

    @property
    def mean_structure(self) -> float:
        """The mean of `structure` and `linear_structure`."""
        return (self.structure + self.linear_structure) / 2


@dataclass(frozen=True)
class PoorestMatch:
    """The block of the fixed image that is most likely to be misaligned.

    Attributes:
        position_mm: its centre in the fixed world, RAS.
        voxel: the index of the fixed image's voxel at that position.
        residual_mm: the distance to its best match; 0 if no translation improves it.
    """

    position_mm: list[float]
    voxel: list[int]
    residual_mm: float


def compute_quality_metrics(pair: ImagePair, transform: Transform) -> tuple[QualityMetrics, PoorestMatch]:
    """Measure a registration on a coarse pyramid level.

    Args:
        pair: the registered images.
        transform: maps the fixed world to the moving world.

    Returns:
        The metrics, and the location of the poorest match.
    """
    edge_length_mm, ndim = pair.fixed.grid.edge_length_mm, pair.fixed.grid.ndim
    pyramids = PairAnalysis(pair, transform).restrict_to_shared_anatomy()

    def get_levels(edge_voxels: int, min_shrink_factor: float = _MIN_SHRINK_FACTOR) -> list[ImagePyramid]:
        spacing_mm = max(edge_length_mm / edge_voxels, min_shrink_factor * pair.resolution_mm)
        return [pyramid.get_level(spacing_mm) for pyramid in pyramids]

    fine_fixed, fine_moving = get_levels(_MATCHING_EDGE_VOXELS[ndim])
    fixed, moving = get_levels(_LEVEL_EDGE_VOXELS[ndim])
    grid, edges = fixed.grid, _compute_normalized_gradient(fixed.values, fixed.weight)
    edge_energy = compute_box_mean(edges.square().sum(1, keepdim=True), (1, 1, 1))
    edge_weight = edge_energy * (1 if fixed.weight is None else fixed.weight) + 1e-9
    positions = transform.map_positions(grid.positions)
    coverage = Image(torch.ones_like(moving.values[0, :1]), moving.grid).sample_at(positions, fill_value=0.0)
    sample_grid = grid.limit_voxel_count(_SAMPLE_COUNT)
    sample_weight = resize_antialiased(edge_weight * (coverage + 1e-3), sample_grid.shape)
    affine = fit_nearest_affine(transform, sample_grid, sample_weight)
    warped = _compute_warped_edges(fixed, moving, positions)
    weight = edge_weight * (warped.weight + 1e-3)

    nonlinear = positions.apply_affine(grid.world_to_voxel @ affine.inverse().matrix)
    assert nonlinear.matrix is not None
    displacement = nonlinear._replace(matrix=nonlinear.matrix - np.eye(4)).to_coordinates(pair.device)
    determinant = compute_jacobian_determinant(displacement)
    log_determinant = determinant.clamp(min=0.01).log()
    log_deviation = log_determinant - _compute_mean(log_determinant, weight)
    collapse_limit = _MIN_COLLAPSE_DEVIATIONS * _compute_mean(log_deviation.abs(), weight)
    image_axes = grid.directions.T
    left_vectors, scales, right_vectors = np.linalg.svd(affine.matrix[:3, :3] @ image_axes, full_matrices=False)
    cosine = (np.trace(image_axes.T @ left_vectors @ right_vectors) - (grid.ndim - 2)) / 2
    is_reflection = grid.ndim == 3 and np.linalg.det(affine.matrix) < 0
    structure, standard_error = _compute_edge_alignment(edges, warped, ndim)
    linear_structure = structure
    if affine is not transform:
        linear_edges = _compute_warped_edges(fixed, moving, affine.map_positions(grid.positions))
        linear_structure = _compute_edge_alignment(edges, linear_edges, ndim)[0]
    if fine_fixed is not fixed:
        edges = _compute_normalized_gradient(fine_fixed.values, fine_fixed.weight)
        positions = transform.map_positions(fine_fixed.grid.positions)
        warped = _compute_warped_edges(fine_fixed, fine_moving, positions)
    rival = None
    if transform is not pair.initial_transform:
        initial_positions = pair.initial_transform.map_positions(fine_fixed.grid.positions)
        offsets_mm = initial_positions.to_coordinates(pair.device) - positions.to_coordinates(pair.device)
        distance_mm = offsets_mm.square().sum(1, keepdim=True).sqrt()
        rival = Rival(_compute_warped_edges(fine_fixed, fine_moving, initial_positions), distance_mm)
    tensors = {
        "structure": structure,
        "standard_error": standard_error,
        "linear_structure": linear_structure,
        "coverage": _compute_mean(coverage, edge_weight),
        "covered_volume": (coverage * determinant).mean(),
        "log_variance": _compute_mean(log_deviation.square(), weight),
        "folded": _compute_mean(determinant <= 0, weight),
        "collapsed": _compute_mean(log_deviation < -collapse_limit.clamp(min=np.log(MIN_COLLAPSE_FACTOR)), weight),
        "noise": torch.maximum(*map(_compute_noise_fraction, (pair.fixed, pair.moving))),
    }
    get_texture_blocks = None
    if ndim == 3 and pair.select_spacing(PROBE_VOXEL_COUNT) > pair.resolution_mm:
        # Requested last, since the values of a level depend on the levels that were requested before it.
        texture_fixed, texture_moving = get_levels(_TEXTURE_EDGE_VOXELS, min_shrink_factor=1)
        texture_pair = texture_fixed.warp_moving(texture_moving, transform)
        get_texture_blocks = start_copy_to_host(*match_texture(*texture_pair, texture_fixed.grid))
    blocks, intensities, *scalars = copy_to_host(
        match_blocks(edges, warped, fine_fixed.grid, rival),
        stack_intensities(fine_fixed.values, warped, rival),
        *tensors.values(),
    )
    values = dict(zip(tensors, map(float, scalars), strict=True))
    voxel_mm = max(image.grid.edge_length_mm / image.grid.voxel_count ** (1 / ndim) for image in pair.images)
    residual = summarize_blocks(blocks.numpy(), intensities.numpy(), fine_fixed.grid)
    texture_gain, position, residual_mm = 0.0, residual.poorest_position, residual.poorest_mm
    if get_texture_blocks:
        centres, correlations = get_texture_blocks()
        match = select_texture_match(centres.numpy(), correlations.numpy(), texture_fixed.grid)
        texture_gain = match.gain
        if match.gain > MIN_TEXTURE_GAIN and match.distance_mm > residual.local_error_mm:
            position, residual_mm = match.position, match.distance_mm
    volume_ratio = scales.prod() * (edge_length_mm / moving.grid.edge_length_mm) ** ndim
    metrics = QualityMetrics(
        structure=values["structure"],
        structure_standard_error=values["standard_error"],
        linear_structure=values["linear_structure"],
        matched_structure=values["structure"] + residual.mean_gain,
        local_error=residual.local_error_mm / voxel_mm,
        texture_gain=texture_gain,
        coverage=values["coverage"],
        moving_coverage=min(values["covered_volume"] * float(volume_ratio), 1.0),
        disagreement=residual.mean_mm / edge_length_mm,
        distortion=values["log_variance"] ** 0.5,
        folded=1.0 if is_reflection else values["folded"],
        collapsed=values["collapsed"],
        scales=(float(scales[-1]), float(scales[0])),
        rotation_degrees=float(np.degrees(np.arccos(np.clip(cosine, -1, 1)))),
        signal=1 - values["noise"],
    )
    voxel = apply_affine(pair.images[0].grid.world_to_voxel, position).round().astype(int)
    return metrics, PoorestMatch(position.round(3).tolist(), voxel.tolist(), round(float(residual_mm), 3))


def fit_nearest_affine(transform: Transform, grid: Grid, weight: Tensor | None = None) -> Affine:
    """Approximate a transform by an affine one, by weighted least squares.

    Args:
        transform: any transform.
        grid: a coarse grid, whose voxel centres are the sample points.
        weight: (1, 1, *grid.shape); uniform by default.

    Returns:
        The fit, or `transform` itself if it is affine.
    """
    if isinstance(transform, Affine):
        return transform
    sources = apply_affine(grid.affine, np.indices(grid.shape).reshape(3, -1).T)
    get_weight = start_copy_to_host(torch.ones(grid.shape) if weight is None else weight)
    targets = transform.map_points(sources)
    weights = get_weight()[0].flatten().double().numpy()
    weights = weights / weights.sum()
    source_centroid, target_centroid = weights @ sources, weights @ targets
    sources, targets = sources - source_centroid, targets - target_centroid
    # Directions that the points do not span, such as a slice's normal, are regularized toward the linear part.
    ridge = 1e-6 * grid.edge_length_mm**2
    covariance, cross_covariance = (sources.T * weights) @ sources, (targets.T * weights) @ sources
    linear = (cross_covariance + ridge * transform.linear_part()) @ np.linalg.inv(covariance + ridge * np.eye(3))
    return Affine(create_affine_matrix(linear, target_centroid - linear @ source_centroid))


def _compute_noise_fraction(pyramid: ImagePyramid) -> Tensor:
    """Return 1 minus the lag-1 autocorrelation along the axis of finest spacing, from a subsample of rows."""
    rows = pyramid.values[0, 0].movedim(min(pyramid.grid.axes, key=lambda i: pyramid.grid.spacing[i].round(3)), -1)
    rows = rows[:: 1 + len(rows) // 12, :: 1 + rows.shape[1] // 24]
    return rows.diff().square().mean() / (2 * rows.var() + 1e-12)


def _compute_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum()


def _compute_normalized_gradient(values: Tensor, weight: Tensor | None) -> Tensor:
    """Return gradients (1, 3, ...) whose norm is near 1 on edges and near 0 in homogeneous regions."""
    gradient = torch.cat(compute_spatial_gradient(values.mean(1, keepdim=True)), 1)
    squared_norm = gradient.square().sum(1, keepdim=True)
    mean_norm = squared_norm.sqrt().mean() if weight is None else _compute_mean(squared_norm.sqrt(), weight + 1e-9)
    return gradient / (squared_norm + (0.5 * mean_norm) ** 2 + 1e-12).sqrt()


def _compute_warped_edges(fixed: ImagePyramid, moving: ImagePyramid, positions: SamplingGrid) -> EdgeField:
    """Return the normalized gradient of `moving` sampled at `positions`, and the joint weight of both images."""
    _, warped, overlap = fixed.sample_pair(moving, positions)
    return EdgeField(_compute_normalized_gradient(warped, overlap), overlap, warped)


def _compute_edge_alignment(edges: Tensor, warped: EdgeField, ndim: int) -> tuple[Tensor, Tensor]:
    """Return the mean squared cosine between the images' gradients above its chance level, and its standard error.

    No stage optimizes it by default. The standard error is that of independent, uniformly distributed directions.
    """
    gradients = [field.flatten(2)[0] for field in (edges, warped.gradient)]
    weight = warped.weight.flatten() * gradients[0].square().sum(0) * gradients[1].square().sum(0)
    total_weight = weight.sum().clamp(min=1e-6)
    directions = [gradient / gradient.square().sum(0).sqrt().clamp(min=1e-6) for gradient in gradients]
    # Thick slices and stripes favour some directions, so the chance level is measured, over all pairs of voxels.
    moments = [((direction * weight)[:, None] * direction).sum(-1) / total_weight for direction in directions]
    chance_level = (moments[0] * moments[1]).sum()
    mean_squared_cosine = ((directions[0] * directions[1]).sum(0).square() * weight).sum() / total_weight
    alignment = (mean_squared_cosine - chance_level) / (1 - chance_level).clamp(min=1e-3)
    # In n dimensions the squared cosine has mean 1 / n and variance 2 (n - 1) / (n² (n + 2)).
    return alignment, (2 / ((ndim - 1) * (ndim + 2))) ** 0.5 * weight.norm() / total_weight
