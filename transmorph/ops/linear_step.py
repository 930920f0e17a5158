"""Gauss-Newton steps for a batch of linear transforms."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.ops import cuda
from transmorph.ops.kernels import can_use_triton
from transmorph.ops.sample import SamplingGrid
from transmorph.runtime.device import copy_to_device

_MIN_STEP_FRACTION = 0.01  # Of the maximum step size. The batch has converged once all its steps are shorter.
# Per unit of the cosine between successive directions, where it is negative and where it is positive.
_SHRINK_RATE, _GROWTH_RATE = 0.6, 0.4
_IDENTITY = np.eye(4)[None]


class LinearStepConfig(NamedTuple):
    """What is constant over the steps. The 12 parameters are the rows of a (3, 4) update about the grid's center.

    Attributes:
        shape: (I, J, K) of the fixed grid.
        affine: its (4, 4) voxel-to-world matrix.
        world_to_voxel: the inverse of `affine`.
        center: (3,), its center in mm.
        directions: (ndim, 3), orthonormal world directions that span it.
        points: (I J K, 4), its homogeneous voxel positions in mm from `center`, on the device.
        inverse_hessian: (12, 12), restricted to the parameters that `transform_type` allows.
        displacement_metric: (12, 12), the quadratic form of an update's mean squared displacement in mm.
        transform_type: translation, rigid, similarity or affine.
        max_step_size: the largest RMS displacement of one step, in mm.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    world_to_voxel: np.ndarray
    center: np.ndarray
    directions: np.ndarray
    points: Tensor
    inverse_hessian: np.ndarray
    displacement_metric: np.ndarray
    transform_type: str
    max_step_size: float


class LinearStepper:
    """Takes Gauss-Newton directions with a step size per transform, which shrinks when the direction reverses.

    This reference implementation runs on the host. `create_linear_stepper` selects the implementation.

    Args:
        config: the constants.
        matrices: (B, 4, 4), the initial transforms from the fixed to the moving world.
        step_size: the initial RMS displacement of a step, in mm.

    Attributes:
        has_converged: whether further steps are known to change nothing.
    """

    def __init__(self, config: LinearStepConfig, matrices: np.ndarray, step_size: float) -> None:
        self.has_converged, self._config, self._matrices = False, config, matrices
        self._step_sizes, self._directions = np.full(len(matrices), step_size), np.zeros((len(matrices), 12))
        self._from_center, self._to_center = np.eye(4), np.eye(4)
        self._from_center[:3, 3], self._to_center[:3, 3] = config.center, -config.center

    def get_positions(self) -> SamplingGrid:
        """Return the fixed voxels in the moving world, under each current transform."""
        return SamplingGrid(self._config.shape, self._matrices @ self._config.affine)

    def step(self, gradient: Tensor) -> None:
        """Take one step, given the loss's gradient (B, 3, I, J, K) with respect to a displacement in voxels."""
        config, metric = self._config, self._config.displacement_metric
        # With the long axis last in the memory of both factors, this is twice as fast as `gradient @ points`.
        moments = (config.points.T @ gradient.flatten(2).flatten(0, 1).T).cpu().double().numpy().T.reshape(-1, 3, 4)
        directions = -(config.world_to_voxel[:3, :3].T @ moments).reshape(-1, 12) @ config.inverse_hessian
        directions /= np.sqrt(((directions @ metric) * directions).sum(1, keepdims=True)) + 1e-30
        cosines = ((directions @ metric) * self._directions).sum(1)
        factors = 1 + np.where(cosines < 0, _SHRINK_RATE, _GROWTH_RATE) * cosines
        self._step_sizes, self._directions = np.minimum(self._step_sizes * factors, config.max_step_size), directions
        self.has_converged = self._step_sizes.max() < _MIN_STEP_FRACTION * config.max_step_size
        if self.has_converged:
            return
        update = _IDENTITY.repeat(len(directions), 0)
        update[:, :3] += (self._step_sizes[:, None] * directions).reshape(-1, 3, 4)
        if config.transform_type in ("rigid", "similarity"):
            left, scales, right = np.linalg.svd(update[:, :3, :3])
            update[:, :3, :3] = left @ right
            if config.transform_type == "similarity":
                growth = scales.prod(1)[:, None, None] ** (1 / len(config.directions)) - 1
                update[:, :3, :3] @= np.eye(3) + growth * (config.directions.T @ config.directions)
        self._matrices = self._matrices @ self._from_center @ update @ self._to_center

    def fetch_results(self, losses: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the current matrices (B, 4, 4) and `losses` (B,) on the host, with one synchronization."""
        return self._matrices, losses.cpu().numpy()


class _DeviceLinearStepper(LinearStepper):
    """Keeps its state on the device, so the host never learns of convergence: later steps just change nothing."""

    def __init__(self, config: LinearStepConfig, matrices: np.ndarray, step_size: float) -> None:
        super().__init__(config._replace(points=config.points.contiguous()), matrices, step_size)
        projection = np.pad(config.directions.T @ config.directions, (0, 1))
        step_limits = _MIN_STEP_FRACTION * config.max_step_size, config.max_step_size
        arrays = (
            matrices,
            self._directions,
            self._step_sizes,
            np.kron(config.world_to_voxel[:3, :3], np.eye(4)) @ config.inverse_hessian,
            config.displacement_metric,
            np.stack((self._from_center, self._to_center, projection, config.affine)),
            np.array((*step_limits, _SHRINK_RATE, _GROWTH_RATE)),
        )
        packed = copy_to_device(np.concatenate(arrays, None), config.points.device, torch.float64)
        self._tensors = [
            part.view(a.shape) for part, a in zip(packed.split([a.size for a in arrays]), arrays, strict=True)
        ]
        self._coefficients = config.points.new_zeros(len(matrices), 3, 7)
        self._is_converged = config.points.new_zeros((), dtype=torch.int32)

    def get_positions(self) -> SamplingGrid:
        displacement = cuda.sample.compute_coordinates(None, self._coefficients, self._config.shape)
        return super().get_positions()._replace(displacement=displacement)

    def step(self, gradient: Tensor) -> None:
        transform_type, (matrices, directions, step_sizes, *constants) = self._config.transform_type, self._tensors
        state = matrices, directions, step_sizes, self._coefficients, self._is_converged
        is_orthogonal, is_scaled = transform_type in ("rigid", "similarity"), transform_type == "similarity"
        cuda.linear_step.apply_linear_step(*state, gradient, self._config.points, constants, is_orthogonal, is_scaled)

    def fetch_results(self, losses: Tensor) -> tuple[np.ndarray, np.ndarray]:
        results = torch.cat((self._tensors[0].flatten(1), losses[:, None]), 1).cpu().numpy()
        return results[:, :16].reshape(-1, 4, 4), results[:, 16]


def create_linear_stepper(config: LinearStepConfig, matrices: np.ndarray, step_size: float) -> LinearStepper:
    """Create a `LinearStepper` from its arguments. Where Triton kernels run, its steps never wait for the device."""
    return (_DeviceLinearStepper if can_use_triton(config.points) else LinearStepper)(config, matrices, step_size)
