"""Selection of the same-subject model of the dense stage: total variation with the tissue prior.

Two images show the same anatomy if the smooth model nearly preserves volume, and if they share texture. Different
torsos fail the first test. Different brains have similar volumes, and fail the second.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from transmorph.geometry.grid import apply_affine
from transmorph.geometry.transform import Affine
from transmorph.ops.derivatives import compute_edge_energy, compute_jacobian_determinant
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import apply_matrix
from transmorph.solvers.auto.dense import DensePolicy
from transmorph.solvers.auto.schedule import MAX_FINE_SHRINK_FACTOR, MIN_COARSE_SHRINK_FACTOR
from transmorph.solvers.auto.texture import measure_texture_correlation
from transmorph.solvers.dense.multiresolution import MultiresolutionSolver
from transmorph.solvers.dense.sliding import SlidingSolver
from transmorph.solvers.dense.tissue import classify_tissue
from transmorph.stage import ImagePair

_MIN_LARGE_MOTION_VOXELS = 1.5  # The median motion that the linear transform does not explain, in the finest voxels.
# The limits for the same anatomy are interpolated between two amounts of motion. A smooth field fits large motion
# worse, with false volume change and misaligned texture along the sliding surfaces.
_LIMIT_MOTIONS_VOXELS = _MIN_LARGE_MOTION_VOXELS, 5.0
_MAX_VOLUME_CHANGES = 0.1, 0.3  # The median absolute log Jacobian determinant in incompressible tissue.
_MIN_TEXTURE_CORRELATIONS = 0.76, 0.65  # Corrected for noise.
# Below the first correlation, noise can exceed what the correction restores, so the test is repeated at twice the
# spacing. Two subjects share more of that coarser texture, hence the higher limit.
_MAX_NOISY_CORRELATION, _MIN_COARSE_TEXTURE_CORRELATION = 0.33, 0.95
# The same-subject model is clearly worse if its first level loses this much texture correlation, which neither fitted.
_MAX_TEXTURE_LOSS = 0.05
_MAX_MISFIT_RATIO = 3  # Of 1 - correlation. It detects the model's drift on smooth images, whose correlation is near 1.
# The 99th percentile of the volume change over its median, which is about 5 for noise. Above the limit, one region
# changes volume in a body at rest, as a heart chamber or a tumour does.
_MAX_VOLUME_CHANGE_RATIO, _PEAK_QUANTILE = 7.5, 0.99

_POINT_COUNT = 4096
_MIN_EDGE_STRENGTH = 0.7  # Gradient norm, relative to its mean over the image, from which a voxel has structure.
_MIN_TISSUE_FRACTION = 0.5


class MotionSample(NamedTuple):
    """The smooth model where motion is observable: at a seeded random sample of the voxels with edges in the overlap.

    Attributes:
        points: (N, 3), in the fixed world.
        targets: (N, 3), their positions in the moving world.
        volume_changes: (M,), the absolute log Jacobian determinant at those of them in incompressible tissue.
    """

    points: np.ndarray
    targets: np.ndarray
    volume_changes: np.ndarray


class SubjectSelection(NamedTuple):
    """The outcome of `select_same_subject_solver`.

    Attributes:
        solver: the same-subject model after its first level, or None to continue with the smooth model.
        is_repeat_scan: whether most of the body is at rest, and no test found two subjects.
        diagnostics: the `reason`, and the value of each test that was run.
    """

    solver: SlidingSolver | None
    is_repeat_scan: bool
    diagnostics: dict[str, Any]


def select_same_subject_solver(
    pair: ImagePair, policy: DensePolicy, smooth: MultiresolutionSolver, linear_transform: Affine
) -> SubjectSelection:
    """Select the same-subject model if the images show the same anatomy and it is not clearly worse.

    Args:
        pair: the images, 3-D and of the same contrast.
        policy: the stage's options. Its `subject` is `auto`, or `same` to skip the tests of the anatomy.
        smooth: the smooth model, after the level of `MAX_FINE_SHRINK_FACTOR`.
        linear_transform: the transform that is applied after the displacement.

    Returns:
        The selection. The tests run from the cheapest one until one of them decides.
    """
    sample, is_given = _sample_motion(pair, smooth, linear_transform), policy.subject == "same"
    if not len(sample.volume_changes):
        return SubjectSelection(None, False, {"reason": "The images have no tissue with edges in common."})
    motion_mm = np.median(np.linalg.norm(sample.targets - linear_transform.map_points(sample.points), axis=1))
    volume_change, peak_volume_change = np.quantile(sample.volume_changes, (0.5, _PEAK_QUANTILE))
    motion_voxels = motion_mm / pair.resolution_mm
    evidence = {
        "motion_voxels": motion_voxels,
        "volume_change": volume_change,
        "peak_volume_change": peak_volume_change,
    }

    def describe(reason: str) -> dict[str, Any]:
        return {"reason": reason} | {name: round(float(value), 3) for name, value in evidence.items()}

    has_large_motion = motion_voxels >= _MIN_LARGE_MOTION_VOXELS
    if not has_large_motion and peak_volume_change > _MAX_VOLUME_CHANGE_RATIO * volume_change:
        return SubjectSelection(None, True, describe("One region changes volume in a body at rest."))
    fixed, moving = (pyramid.get_level(pair.resolution_mm) for pyramid in smooth.pyramids)
    if not is_given and volume_change > np.interp(motion_voxels, _LIMIT_MOTIONS_VOXELS, _MAX_VOLUME_CHANGES):
        return SubjectSelection(None, False, describe("The volumes differ as between two subjects."))
    smooth_transform = smooth.field.then(linear_transform)
    smooth_correlation, denoised = measure_texture_correlation(fixed, moving, smooth_transform, sample.points)
    evidence |= {"texture_correlation": smooth_correlation, "denoised_texture_correlation": denoised}
    shares_texture = is_given or denoised >= np.interp(motion_voxels, _LIMIT_MOTIONS_VOXELS, _MIN_TEXTURE_CORRELATIONS)
    if not shares_texture and smooth_correlation < _MAX_NOISY_CORRELATION:
        levels = [pyramid.get_level(MAX_FINE_SHRINK_FACTOR * pair.resolution_mm) for pyramid in smooth.pyramids]
        _, coarse_correlation = measure_texture_correlation(levels[0], levels[1], smooth_transform, sample.points)
        evidence["coarse_texture_correlation"] = coarse_correlation
        shares_texture = coarse_correlation >= _MIN_COARSE_TEXTURE_CORRELATION
    if not shares_texture:
        return SubjectSelection(None, False, describe("The images share as little texture as two subjects."))

    solver = SlidingSolver(pair, smooth.pyramids, linear_transform, policy.quality, policy.smoothness)
    if has_large_motion:
        solver.search(sample.points, sample.targets)
    solver.solve_levels(1)
    correlation = measure_texture_correlation(fixed, moving, solver.transform, sample.points).observed
    evidence["same_subject_texture_correlation"] = correlation
    has_drift = not has_large_motion and 1 - correlation > _MAX_MISFIT_RATIO * (1 - smooth_correlation)
    if has_drift or (not is_given and correlation < smooth_correlation - _MAX_TEXTURE_LOSS):
        reason = "The same-subject model aligns the texture clearly worse."
        return SubjectSelection(None, not has_large_motion, describe(reason))
    reason = "The subject is the same." if is_given else "The images show the same anatomy."
    return SubjectSelection(solver, not has_large_motion, describe(reason))


def _sample_motion(pair: ImagePair, smooth: MultiresolutionSolver, linear_transform: Affine) -> MotionSample:
    fixed, moving = (pyramid.get_level(MIN_COARSE_SHRINK_FACTOR * pair.resolution_mm) for pyramid in smooth.pyramids)
    grid = fixed.grid
    values, _, weight = fixed.warp_moving(moving, smooth.field.then(linear_transform))
    strength = compute_edge_energy(values.mean(1, keepdim=True))[0].sqrt() * weight[0]
    fields = compute_jacobian_determinant(smooth.displacement), smooth.displacement
    determinant, displacement = (resize_antialiased(field, grid.shape, antialias_sigma=0.1)[0] for field in fields)
    tissue = classify_tissue(pair.images[0], fixed).incompressible[0]
    maps = torch.cat((strength, tissue, determinant, apply_matrix(smooth.grid.affine[:3, :3], displacement[None])[0]))
    host_maps = maps.cpu().numpy()
    indices = np.argwhere(host_maps[0] > _MIN_EDGE_STRENGTH * host_maps[0].mean())
    indices = indices[np.random.default_rng(0).permutation(len(indices))[:_POINT_COUNT]]
    _, tissue_fractions, determinants, *displacements_mm = host_maps[:, *indices.T]
    points = apply_affine(grid.affine, indices)
    determinants = determinants[tissue_fractions > _MIN_TISSUE_FRACTION] * np.linalg.det(linear_transform.linear_part())
    targets = linear_transform.map_points(points + np.transpose(displacements_mm))
    return MotionSample(points, targets, np.abs(np.log(np.abs(determinants) + 1e-6)))
