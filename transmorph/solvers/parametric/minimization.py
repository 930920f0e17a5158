"""Optimization of a displacement model's parameters on one pyramid level, with any optimizer."""

import importlib
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.kernels import reuse_buffers
from transmorph.runtime.threads import limit_blas_threads
from transmorph.solvers.parametric.evaluator import MetricEvaluator
from transmorph.solvers.parametric.optimizers import OPTIMIZERS

_MIN_OVERLAP = 0.6  # Fraction of the initial overlap. A small overlap can score better than the correct alignment.
_OVERLAP_PENALTY_WEIGHT = 100  # Relative to the initial loss.


class DisplacementModel(Protocol):
    """A family of transforms on one level. A parameter vector of norm 1 displaces points by about 1 mm."""

    def compute_displacement(self, parameters: Tensor) -> Tensor:
        """Return the displacement (3, N) in mm of the evaluator's points, for `parameters` (P,)."""

    def compute_penalty(self, parameters: Tensor) -> Tensor | float:
        """Return the regularization term for `parameters` (P,), in the units of the similarity."""


def optimize_parameters(
    evaluator: MetricEvaluator,
    model: DisplacementModel,
    initial_parameters: np.ndarray,
    optimizer: str,
    iterations: int,
    search_radius: float = 0.0,
) -> np.ndarray:
    """Minimize the similarity loss plus the model's penalty.

    Args:
        evaluator: the similarity on this level.
        model: maps parameters to displacements.
        initial_parameters: (P,).
        optimizer: a key of `OPTIMIZERS`.
        iterations: the iteration budget of a quasi-Newton method.
        search_radius: the range of a global optimizer, in voxels; 0 disables its global search.

    Returns:
        The optimized parameters (P,).
    """
    importlib.import_module("scipy.linalg")  # Loads SciPy's BLAS, so that `limit_blas_threads` finds it.
    with reuse_buffers(), limit_blas_threads():
        cost = _NormalizedCost(evaluator, model, initial_parameters, iterations, search_radius)
        return initial_parameters + cost.spacing_mm * OPTIMIZERS[optimizer].minimize(cost)


class _NormalizedCost:
    """A `CostFunction`, divided by the initial loss so that no tolerance depends on the similarity's units."""

    def __init__(
        self,
        evaluator: MetricEvaluator,
        model: DisplacementModel,
        initial_parameters: np.ndarray,
        iterations: int,
        search_radius: float,
    ) -> None:
        self.evaluator, self.model, self.initial_parameters = evaluator, model, initial_parameters
        self.parameter_count, self.iterations, self.search_radius = len(initial_parameters), iterations, search_radius
        grid = evaluator.fixed.grid
        self.spacing_mm = grid.edge_length_mm / grid.voxel_count ** (1 / grid.ndim)
        self.initial_loss = self.initial_overlap = 0.0  # Set by the first evaluation.

    def _to_parameters(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(self.initial_parameters + self.spacing_mm * x)

    def _compute_cost(self, parameters: Tensor) -> Tensor:
        loss, overlap = self.evaluator.compute_loss(self.model.compute_displacement(parameters))
        if not self.initial_loss:
            self.initial_loss, self.initial_overlap = abs(loss.item()) + 1e-4, overlap.item() + 1e-9
        deficit = (_MIN_OVERLAP - overlap / self.initial_overlap).clamp(min=0)
        return (loss + self.model.compute_penalty(parameters)) / self.initial_loss + _OVERLAP_PENALTY_WEIGHT * deficit

    @torch.no_grad()
    def compute_value(self, x: np.ndarray) -> float:
        if not self.initial_loss:  # A global optimizer's first evaluation may be at any point.
            self._compute_cost(self._to_parameters(0 * x))
        return self._compute_cost(self._to_parameters(x)).item()

    @torch.enable_grad()
    def compute_value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = self._to_parameters(x).requires_grad_()
        cost = self._compute_cost(parameters)
        cost.backward()
        assert parameters.grad is not None
        return cost.item(), self.spacing_mm * parameters.grad.cpu().numpy()

    @torch.no_grad()
    def compute_residuals(self, x: np.ndarray) -> np.ndarray:
        displacement = self.model.compute_displacement(self._to_parameters(x))
        return self.evaluator.compute_residuals(displacement).cpu().double().numpy()
