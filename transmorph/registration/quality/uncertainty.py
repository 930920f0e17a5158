"""Voxelwise registration uncertainty, estimated from perturbed and reverse registrations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.random import create_random_field
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.filter import smooth_gaussian
from transmorph.registration.config import is_deformable_stage
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.quality.metrics import fit_nearest_affine
from transmorph.registration.runner import ProgressCallback
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.dense.stage import Dense
from transmorph.stage import ImagePair, Stage

# Fitted by `python -m benchmarks.experiments.uncertainty --fit`; see `combine_uncertainty_terms`.
FITTED_FACTORS = (0.49, 0.82, 2.83, 0.52, 2.4, 1.34)
_FORWARD_SMOOTHNESS_VOXELS, _REVERSE_SMOOTHNESS_VOXELS = 12, 16  # Of the random perturbations.


def estimate_uncertainty(
    pair: ImagePair, stages: Sequence[Stage], transform: Transform, progress: ProgressCallback | None = None
) -> Image:
    """Estimate the 90% confidence radius of each voxel's correspondence.

    Args:
        pair: the registered images.
        stages: the stages that produced `transform`; the deformable ones are rerun.
        transform: the result to assess.
        progress: receives progress updates.

    Returns:
        The radius in mm, on the fixed grid.
    """
    grid, terms = pair.images[0].grid, compute_uncertainty_terms(pair, stages, transform, progress)
    radius = combine_uncertainty_terms(terms.data, grid.ndim == 2, ends_with_network(stages))[None]
    volume = Image(radius, terms.grid).sample_at(grid.permute_axes(grid.memory_order).positions)
    return Image.from_packed(volume.cpu(), grid, "uncertainty")


def ends_with_network(stages: Sequence[Stage]) -> bool:
    """Return whether the last deformable one of `stages` is a network."""
    return isinstance(next(filter(is_deformable_stage, reversed(stages)), None), NetworkStage)


def combine_uncertainty_terms(
    terms: Tensor, is_slice: bool, is_network: bool, factors: Sequence[float] = FITTED_FACTORS
) -> Tensor:
    """Combine the predictors of the error into the 90% confidence radius.

    Args:
        terms: (5, ...), the channels of `compute_uncertainty_terms`.
        is_slice: whether the images are 2-D.
        is_network: whether a network predicted the deformation.
        factors: the weights of the first four terms, then the factors on the first three for slices and for networks.

    Returns:
        (...), in mm.
    """
    *weights, voxel_weight, slice_factor, network_factor = factors
    variance = torch.stack([weight * term for weight, term in zip(weights, terms[:3], strict=True)]).square().sum(0)
    variance *= (slice_factor**is_slice * network_factor**is_network) ** 2
    return (variance + (voxel_weight * terms[3]).square()).sqrt() + terms[4]


def compute_uncertainty_terms(
    pair: ImagePair, stages: Sequence[Stage], transform: Transform, progress: ProgressCallback | None = None
) -> Image:
    """Compute five local predictors of the registration error.

    A perturbation of the initialization persists where the images carry little information. Where they are
    ambiguous, the reverse registration makes a different error. Noise affects every run equally, but makes the
    field rough. No anatomical point can be located to much better than a voxel.

    Args:
        pair: the registered images.
        stages: the stages that produced `transform`; the deformable ones are rerun.
        transform: the result to assess.
        progress: receives progress updates.

    Returns:
        Five channels in mm, at half resolution: the distance to a registration from a perturbed initialization,
        the inverse consistency error, the high-pass amplitude of the displacement, the diagonal of a voxel, and the
        deformation that a global transform leaves unmodelled.
    """
    # A stage with `restrict` could not undo a perturbation along the other axes.
    stages = [replace(stage, restrict=None) if isinstance(stage, Dense) else stage for stage in stages]
    stages, result = list(filter(is_deformable_stage, stages)), transform
    if not stages or isinstance(transform, Affine):
        # The error of a global transform is the residual deformation, which only a dense registration measures.
        # An explicit metric disables the acceptance test, which might reject that deformation.
        metric = "lncc" if PairAnalysis(pair, transform).is_monomodal() else "mind"
        stages = [Dense(metric, quality="fast")]
        transform = stages[0](pair, transform).transform
    fixed_grid, resolution_mm, device = pair.fixed.grid, pair.resolution_mm, pair.device
    grid, coarse_grid = fixed_grid.coarsened(2 * resolution_mm), fixed_grid.coarsened(fixed_grid.edge_length_mm / 16)
    affine, rng = fit_nearest_affine(transform, coarse_grid), np.random.default_rng(0)
    # The perturbation has the amplitude of the deformation, which the registration had to recover.
    deformation_rms_mm = _compute_squared_distance(transform, affine, coarse_grid, device).mean().sqrt().item()
    rms_mm = float(np.clip(deformation_rms_mm, 0.5 * resolution_mm, 3 * resolution_mm))
    reverse_pair = ImagePair(
        *pair.images[::-1], *pair.masks[::-1], device, affine.inverse(), None, pair.max_voxel_count
    )

    def register_perturbed(run_index: int, images: ImagePair, initial: Transform, smoothness: float) -> Transform:
        if progress:
            images.report_progress = lambda fraction: progress("uncertainty", (run_index + fraction) / 2)
        estimate = create_random_field(images.fixed.grid, rng, rms_mm, smoothness * resolution_mm).then(initial)
        for stage in stages:
            estimate = stage(images, estimate).transform
        return estimate

    forward = register_perturbed(0, pair, affine, _FORWARD_SMOOTHNESS_VOXELS)
    forward_error = _compute_squared_distance(forward, transform, grid, device)
    del forward  # Frees the field before the second run.
    round_trip = transform.then(register_perturbed(1, reverse_pair, affine.inverse(), _REVERSE_SMOOTHNESS_VOXELS))
    round_trip_error = _compute_squared_distance(round_trip, Affine(), grid, device)
    sigmas = np.minimum(grid.min_spacing / grid.spacing, 1)
    displacement = transform.then(affine.inverse()).shift_on(grid, device)
    displacement = displacement * displacement.new_tensor(grid.spacing).view(3, 1, 1, 1)
    roughness = (displacement - smooth_gaussian(displacement, 0.8 * sigmas)).square().sum(1, keepdim=True)
    squared_terms = torch.cat((forward_error, round_trip_error, roughness), 1)
    squared_diagonals = [np.square(image.grid.spacing[image.grid.axes]).sum() for image in pair.images]
    voxel_term = torch.full_like(roughness, float(np.mean(squared_diagonals)))
    unmodelled = torch.zeros_like(roughness)
    if transform is not result:
        unmodelled = _compute_squared_distance(transform, result, grid, device)
    return Image(torch.cat((smooth_gaussian(squared_terms, 0.7 * sigmas), voxel_term, unmodelled), 1).sqrt()[0], grid)


def _compute_squared_distance(first: Transform, second: Transform, grid: Grid, device: torch.device) -> Tensor:
    """Return the squared distance (1, 1, *grid.shape), in mm², between the two images of each voxel centre."""
    points = [transform.map_positions(grid.positions).to_coordinates(device) for transform in (first, second)]
    return (points[0] - points[1]).square().sum(1, keepdim=True)
