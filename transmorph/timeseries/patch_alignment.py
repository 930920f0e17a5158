"""Inverse compositional alignment of many frames to one reference, on patches with precomputed Jacobians."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.preprocessing.pyramid import ImagePyramid, resample_mask
from transmorph.solvers.generators import compute_generators

_BLUR_SIGMA_VOXELS = 0.8  # With less blur, interpolation biases the estimate toward integer translations.
_PATCH_WIDTH_VOXELS = 8
_POINTS_PER_PATCH_AXIS, _MIN_PATCHES_PER_AXIS = {2: 8, 3: 4}, {2: 8, 3: 5}  # By number of dimensions.
_MAX_PATCH_COUNT = 800
_MIN_VALID_FRACTION = 0.25  # Of a patch's points.
_MIN_RELATIVE_CONTRAST = 0.02  # Fraction of the highest contrast of any patch.
_NULL_PATCH_COUNT = 24  # Unrelated reference patches, which estimate the variance that is explained by chance.
_NOISE_THRESHOLD_SIGMAS = 6
SIGNIFICANT_SCORE = 0.2
"""A score that a frame of pure noise does not reach, for any number of patches."""


class PatchFitResult(NamedTuple):
    """The alignment of one frame on one level.

    Attributes:
        matrix: (4, 4), from the reference's world to the frame's.
        score: the fraction of the frame's local variance that the reference explains, above chance.
        noise_threshold: the highest score that a frame of pure noise would reach.
        standard_error_mm: the standard error of the sample points' positions.
    """

    matrix: np.ndarray
    score: float
    noise_threshold: float
    standard_error_mm: float


class PatchAligner:
    """Inverse compositional Gauss-Newton alignment to one pyramid level of a reference.

    In each patch, a frame is modeled as the reference times a gain of either sign, plus an offset. A patch is weighted
    inversely to its residual, so that neither another contrast nor a local signal change is estimated as motion.

    Args:
        reference: the reference's pyramid.
        mask: the region from which patches are taken, or None.
        spacing_mm: the level's spacing.
        transform_type: `translation`, `rigid`, `similarity` or `affine`.
    """

    def __init__(self, reference: ImagePyramid, mask: Image | None, spacing_mm: float, transform_type: str) -> None:
        self.spacing_mm = spacing_mm
        level = self._get_blurred_level(reference)
        grid, device = level.grid, level.values.device
        coordinates = _generate_patch_coordinates(grid, spacing_mm)
        weight = torch.ones_like(level.values) if level.weight is None else level.weight
        weight = weight if mask is None else weight * resample_mask(mask, grid).to(device)
        channels = torch.cat((level.values, weight, *compute_spatial_gradient(level.values)), 1)
        samples = sample_linear(channels, _to_sampling_grid(coordinates, device))
        values, valid, *derivatives = samples[0, :, 0].cpu().double().numpy()
        valid = (valid > 0.5).astype(float)

        def subtract_patch_means(array: np.ndarray) -> np.ndarray:
            return valid * (array - (valid * array).sum(-1, keepdims=True) / valid.sum(-1, keepdims=True).clip(min=1))

        contrast = np.linalg.norm(subtract_patch_means(values), axis=1) * (valid.mean(1) > _MIN_VALID_FRACTION)
        indices = np.argsort(-contrast, kind="stable")[:_MAX_PATCH_COUNT]
        indices = np.sort(indices[contrast[indices] > _MIN_RELATIVE_CONTRAST * contrast.max()])
        if not len(indices):
            remedy = ". Check the file" if mask is None else f" inside {mask.name}. Use a larger mask"
            raise InputError(f"the reference has no structure to align{remedy}.")
        valid, points = valid[indices], apply_affine(grid.affine, coordinates[indices])
        templates = subtract_patch_means(values[indices]) / contrast[indices, None]

        generators = compute_generators(grid, transform_type) @ create_affine_matrix(offset=-points.mean((0, 1)))
        velocities = np.einsum("pab,knb->pkna", generators, np.concatenate((points, np.ones_like(points[..., :1])), 2))
        gradients = np.stack(derivatives, 2)[indices] @ grid.world_to_voxel[:3, :3]
        # The gain and the offset are free parameters, so the Jacobian is projected orthogonally to both.
        jacobian = subtract_patch_means((velocities * gradients).sum(3)) / contrast[indices, None]
        jacobian = (jacobian - (jacobian * templates).sum(2, keepdims=True) * templates).transpose(1, 2, 0)
        self._generators = np.pad(generators, ((0, 0), (0, 1), (0, 0)))
        self._patch_hessians = jacobian.transpose(0, 2, 1) @ jacobian
        velocities = velocities.reshape(len(generators), -1)
        # The quadratic form from a step to the mean squared displacement of the points, in mm².
        self._metric_tensor = velocities @ velocities.T / valid.size
        self._positions = _to_sampling_grid(points, device)
        self._valid, self._basis, self._null_templates = (
            torch.from_numpy(np.ascontiguousarray(array)).float().to(device)
            for array in (
                valid,
                np.dstack((templates, jacobian)),
                templates[:: -(-len(indices) // _NULL_PATCH_COUNT)].T,
            )
        )

    def _get_blurred_level(self, pyramid: ImagePyramid) -> ImagePyramid:
        return pyramid.get_level(self.spacing_mm).apply_blur(_BLUR_SIGMA_VOXELS * self.spacing_mm)

    def align_frame(
        self, frame: ImagePyramid, matrix: np.ndarray, tolerance: float, max_iterations: int = 30
    ) -> PatchFitResult:
        """Refine the alignment of one frame.

        Args:
            frame: the frame's pyramid.
            matrix: (4, 4), the initial matrix from the reference's world to the frame's.
            tolerance: the step length at which to stop, in voxels of the level.
            max_iterations: the maximum number of steps.

        Returns:
            The refined matrix, with its score and standard error.
        """
        level, metric_tensor = self._get_blurred_level(frame), self._metric_tensor
        step_scale, previous_step = 1.0, np.zeros(len(self._generators))
        for _ in range(max_iterations):
            values, coverage = self._sample_patches(level, matrix)
            products = torch.cat(((values[:, None] @ self._basis)[:, 0], values.square().sum(1, keepdim=True)), 1)
            sums = products.cpu().double().numpy().T
            gain, gradients, energy = sums[0], sums[1:-1], sums[-1]
            residual = (energy - gain**2).clip(min=0)
            weight = coverage / (residual + np.median(residual) + 1e-4 * energy.mean() + 1e-20)
            hessian = np.tensordot(weight * gain**2, self._patch_hessians, 1)
            # Damping constrains poorly observable motion, such as across a thin stack.
            damping = 1e-3 * np.trace(hessian @ np.linalg.pinv(metric_tensor, hermitian=True)) / len(previous_step)
            hessian += damping * metric_tensor
            step = np.linalg.pinv(hessian, hermitian=True) @ (gradients @ (weight * gain))
            # Noise and misalignment bias the Hessian, so steps repeat or reverse. The step scale compensates for that.
            ratio = step @ metric_tensor @ previous_step / (previous_step @ metric_tensor @ previous_step + 1e-30)
            step_scale = float(np.clip(step_scale / max(1 - ratio, 0.5), 0.1, 4))
            step_voxels = step_scale * np.sqrt(step @ metric_tensor @ step) / self.spacing_mm
            log_update = np.tensordot(-step_scale / max(step_voxels, 1) * step, self._generators, 1)
            matrix, previous_step = matrix @ torch.linalg.matrix_exp(torch.from_numpy(log_update)).numpy(), step
            if step_voxels < tolerance:
                break
        # Noise adds equally to the Hessian and to the outer product of the gradients, so the latter is subtracted.
        error_mm = self._estimate_standard_error(
            hessian - (gradients * weight) @ gradients.T, gradients * weight * gain
        )
        return PatchFitResult(matrix, *self._compute_score(values, gain, energy, coverage), error_mm)

    def _estimate_standard_error(self, hessian: np.ndarray, patch_gradients: np.ndarray) -> float:
        """Return the sandwich estimate in mm, from `hessian` (P, P) and `patch_gradients` (P, patches)."""
        if np.linalg.eigvalsh(hessian)[0] <= 0:
            return np.inf
        steps = np.linalg.solve(hessian, patch_gradients)
        return float(np.sqrt((steps * (self._metric_tensor @ steps)).sum()))

    def _sample_patches(self, level: ImagePyramid, matrix: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return the zero-mean patches, and weights that fall to 0 once 10% of a patch is outside the frame."""
        values, weight = (samples[0, 0, 0] for samples in level.sample_at(self._positions.apply_affine(matrix)))
        point_counts = self._valid.sum(1, keepdim=True)
        values = self._valid * (values - (self._valid * values).sum(1, keepdim=True) / point_counts)
        inside_fraction = (self._valid * weight).sum(1) / point_counts[:, 0]
        return values, (10 * inside_fraction - 9).clamp(0, 1).cpu().double().numpy()

    def _compute_score(
        self, values: Tensor, gain: np.ndarray, energy: np.ndarray, coverage: np.ndarray
    ) -> tuple[float, float]:
        """Return the `score` and the `noise_threshold` of `PatchFitResult`."""
        energy = energy + 1e-4 * energy.mean() + 1e-12
        null_scores = (values @ self._null_templates).cpu().double().numpy() ** 2 / energy[:, None]
        score = coverage @ (gain**2 / energy - null_scores.mean(1)) / len(coverage)
        null_std = np.sqrt(coverage**2 @ null_scores.var(1)) / len(coverage)
        return float(score), float(min(_NOISE_THRESHOLD_SIGMAS * null_std, SIGNIFICANT_SCORE))


def _generate_patch_coordinates(grid: Grid, spacing_mm: float) -> np.ndarray:
    """Return jittered voxel coordinates (patches, points, 3), so that no subvoxel translation is favored."""
    shape = np.array(grid.shape)
    width_mm = min(_PATCH_WIDTH_VOXELS * spacing_mm, grid.edge_length_mm / _MIN_PATCHES_PER_AXIS[grid.ndim])
    # A thin stack also gets several layers of patches, so that some remain in the field of view when it moves.
    patch_counts = np.maximum(np.round(grid.extent / width_mm), np.minimum(shape, 4)).astype(int).clip(max=shape)
    patch_shape = np.where(shape > 1, _POINTS_PER_PATCH_AXIS[grid.ndim], 1)
    corners = np.indices(patch_counts.tolist()).reshape(3, -1).T[:, None] * patch_shape
    cells = corners + np.indices(patch_shape.tolist()).reshape(3, -1).T
    # The margin excludes the image's border, where the blur's padding affects the values.
    margin = np.minimum(spacing_mm / grid.spacing, (shape - 1) / 8)
    fractions = (cells + np.random.default_rng(0).random(cells.shape)) / (patch_counts * patch_shape)
    return margin + fractions * (shape - 1 - 2 * margin)


def _to_sampling_grid(points: np.ndarray, device: torch.device) -> SamplingGrid:
    coordinates = torch.from_numpy(np.ascontiguousarray(points.transpose(2, 0, 1))).float().to(device)
    return SamplingGrid((1, *points.shape[:2]), np.diag([0.0, 0, 0, 1]), coordinates[None, :, None])
