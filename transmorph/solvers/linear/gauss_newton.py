"""Batched Gauss-Newton optimization of linear transforms on one pyramid level."""

from functools import cached_property

import numpy as np
import torch

from transmorph.geometry.grid import create_affine_matrix
from transmorph.losses import LocalNCC, Similarity
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.kernels import can_use_graphs
from transmorph.ops.linear_step import LinearStepConfig, create_linear_stepper
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import start_copy_to_host
from transmorph.runtime.graphs import GraphedFunction
from transmorph.solvers.generators import compute_generators
from transmorph.solvers.objective import evaluate_similarity

_DAMPING = 0.15
_HESSIAN_SAMPLE_COUNT = 8000
_MIN_SPREAD = 0.05  # Fraction of the largest extent. It makes scaling and shear across a thin stack non-negligible.


class LinearLevelSolver:
    """Gauss-Newton directions with an adaptive step size, which decreases when the direction reverses.

    The Hessian is approximated from the fixed image's gradients alone, so any differentiable similarity can be used.

    Args:
        metric: the similarity.
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
    """

    def __init__(self, metric: Similarity, fixed: ImagePyramid, moving: ImagePyramid) -> None:
        self.metric, self.fixed, self.moving = metric, fixed, moving
        grid = fixed.grid
        positions = SamplingGrid(grid.shape, create_affine_matrix(offset=-grid.centre) @ grid.affine)
        points = positions.to_coordinates(fixed.values.device)[0].flatten(1)
        self.points = torch.cat((points, torch.ones_like(points[:1]))).T

        stride = 2 * (grid.voxel_count // (2 * _HESSIAN_SAMPLE_COUNT)) + 1
        gradient_field = torch.cat(compute_spatial_gradient(fixed.values.mean(1, keepdim=True)), 1)
        gradient_field = gradient_field if fixed.weight is None else gradient_field * fixed.weight
        subsampled = gradient_field[0].flatten(1).T[::stride].clone(), self.points[::stride]
        self._get_samples = start_copy_to_host(*subsampled)

    @cached_property
    def _quadratic_forms(self) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian and the displacement metric, each (12, 12)."""
        grid = self.fixed.grid
        gradients, samples = (values.double().numpy() for values in self._get_samples())
        gradients = gradients @ grid.world_to_voxel[:3, :3]
        squared_norms = (gradients**2).sum(1, keepdims=True)
        gradients /= np.sqrt(squared_norms + 0.1 * squared_norms.mean() + 1e-20)
        jacobian = (gradients[:, :, None] * samples[:, None]).reshape(-1, 12)
        weights = (gradients**2).sum(1, keepdims=True) + 1e-3
        min_moments = np.diag([1, 1, 1, 0]) * (_MIN_SPREAD * grid.extent[grid.axes].max()) ** 2
        # The quadratic form from a change of the matrix to the mean squared displacement of the edge points, in mm².
        displacement_metric = np.kron(np.eye(3), (samples * weights).T @ samples / weights.sum() + min_moments)
        return jacobian.T @ jacobian / weights.sum() + _DAMPING / 3 * displacement_metric, displacement_metric

    def __call__(
        self, matrices: np.ndarray, transform_type: str, iterations: int, initial_step_size: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Optimize a batch of matrices.

        Args:
            matrices: (B, 4, 4), from the fixed to the moving world.
            transform_type: the group of the updates: `translation`, `rigid`, `similarity` or `affine`.
            iterations: the maximum number of updates.
            initial_step_size: in voxels.

        Returns:
            The optimized matrices, and their losses (B,) relative to chance, multiplied by the overlap so that a
            match over more of the image ranks first.
        """
        grid, (hessian, displacement_metric) = self.fixed.grid, self._quadratic_forms
        basis = compute_generators(grid, transform_type).reshape(-1, 12)
        inverse_hessian = basis.T @ np.linalg.pinv(basis @ hessian @ basis.T, hermitian=True) @ basis
        geometry = grid.shape, grid.affine, grid.world_to_voxel, grid.centre, grid.directions, self.points
        config = LinearStepConfig(*geometry, inverse_hessian, displacement_metric, transform_type, grid.min_spacing)
        stepper = create_linear_stepper(config, matrices, initial_step_size * grid.min_spacing)

        def iterate() -> tuple[torch.Tensor, torch.Tensor]:
            similarity = evaluate_similarity(self.metric, self.fixed, self.moving, stepper.get_positions())
            stepper.step(similarity.gradient)
            return similarity.loss, similarity.weight

        device = self.points.device
        is_graphed = can_use_graphs(device, self.metric)
        run_iteration = GraphedFunction(iterate, device, is_short_lived=True) if is_graphed else iterate
        for _ in range(iterations):
            losses, weight = run_iteration()
            if stepper.has_converged:
                break
        losses = losses - (self._compute_chance_loss() if len(matrices) > 1 else 0)
        return stepper.fetch_results(losses * weight.mean((1, 2, 3, 4)))

    def _compute_chance_loss(self) -> torch.Tensor | float:
        """Return the loss for randomly paired voxels, which is 0 for a correlation but not for a difference."""
        if isinstance(self.metric, LocalNCC):
            return 0.0
        fixed, moving = self.fixed, self.moving
        indices = torch.randint(moving.grid.voxel_count, fixed.grid.shape, generator=torch.Generator().manual_seed(0))
        return self.metric.measure(fixed.values, moving.values.flatten(2)[:, :, indices], fixed.weight)
