"""Numerical inversion of a displacement field."""

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.sample import SamplingGrid, sample_linear

_TOLERANCE_VOXELS = 0.005
_BATCH_POINT_COUNT = 1 << 20
_FIXED_POINT_STEP_SIZES = (0.5, 0.7, 0.7, 1.0, 0.7, 1.0, 0.7, 1.0, 0.0)  # The last only measures the residual.
_MAX_NEWTON_ITERATIONS = 40
_FINITE_DIFFERENCE_VOXELS = 0.05
_MIN_DETERMINANT = 1e-4  # Below it, a fixed-point step replaces the Newton step.
_MIN_STEP_SIZE = 1e-3  # fraction of the Newton step


def invert_displacement(displacement: Tensor) -> tuple[Tensor, list[int]]:
    """Solve v(y) + u(y + v(y)) = 0 for the inverse v of a displacement field u.

    Where u folds, v is one of the solutions.

    Args:
        displacement: u, (1, 3, I, J, K), in voxels.

    Returns:
        v in voxels, on the grid of u extended to contain every x + u(x); and the index of its first voxel in the grid
        of u.
    """
    origin, shape = [], []
    for axis, length in enumerate(displacement.shape[2:]):
        component = displacement[0, axis].movedim(axis, 0).flatten(1)
        index = torch.arange(length, device=displacement.device)
        low, high = (component.amin(1) + index).min().item(), (component.amax(1) + index).max().item()
        first = min(int(np.floor(low + 1e-3)), 0) if length > 1 else 0
        last = max(int(np.ceil(high - 1e-3)), length - 1) if length > 1 else 0
        origin.append(first)
        shape.append(last - first + 1)
    translation = np.eye(4)
    translation[:3, 3] = origin

    # Damped fixed-point iterations converge cheaply at most voxels; Newton's method solves the rest.
    inverse = sample_linear(displacement, SamplingGrid(tuple(shape), translation)).neg_()
    slabs = list(SamplingGrid(tuple(shape), translation, inverse).iter_slabs(_BATCH_POINT_COUNT))
    unconverged = torch.cat([_iterate_fixed_point(displacement, slab) for slab in slabs]).nonzero()[:, 0]
    flat_inverse = inverse.view(3, -1)
    for voxels in unconverged.split(_BATCH_POINT_COUNT):
        # torch.unravel_index would import SymPy.
        indices = voxels // (shape[1] * shape[2]), voxels // shape[2] % shape[1], voxels % shape[2]
        targets = torch.stack([index + offset for index, offset in zip(indices, origin, strict=True)])
        solution = _solve_newton(displacement, targets.float(), targets + flat_inverse[:, voxels])
        flat_inverse[:, voxels] = solution - targets
    # v is now exact at its voxels, but is interpolated between them. Subtracting the residual there halves the error.
    mapped_grid = SamplingGrid(tuple(displacement.shape[2:]), np.linalg.inv(translation), displacement)
    for _ in range(3):
        _subtract_residual(sample_linear(inverse, mapped_grid).add_(displacement), slabs)
    return inverse, origin


def _iterate_fixed_point(displacement: Tensor, slab: SamplingGrid) -> Tensor:
    """Refine a slab of the inverse in place, and return the flat mask of its unconverged voxels."""
    assert slab.displacement is not None
    inverse = slab.displacement.contiguous()
    for step_size in _FIXED_POINT_STEP_SIZES:
        residual = sample_linear(displacement, slab._replace(displacement=inverse)).add_(inverse)
        inverse.sub_(residual, alpha=step_size)
    slab.displacement.copy_(inverse)
    return residual.abs_().amax(1).flatten() > _TOLERANCE_VOXELS


def _subtract_residual(residual: Tensor, slabs: list[SamplingGrid]) -> None:
    for slab in slabs:
        assert slab.displacement is not None
        slab.displacement.sub_(sample_linear(residual, slab, fill_value=0.0))


def _solve_newton(displacement: Tensor, targets: Tensor, points: Tensor) -> Tensor:
    """Solve x + u(x) = target from the initial `points` (3, N), with a backtracking step size per point."""

    def map_points(x: Tensor) -> Tensor:
        return x + sample_linear(displacement, SamplingGrid.from_points(x)).view(3, -1)

    solution, active = points.clone(), torch.arange(points.shape[1], device=points.device)
    mapped, step_size = map_points(points), torch.ones_like(points[0])
    deltas = _FINITE_DIFFERENCE_VOXELS * torch.eye(3, device=points.device)[:, :, None]
    for _ in range(_MAX_NEWTON_ITERATIONS):
        if not len(active):
            break
        residual = mapped - targets
        # The columns of the Jacobian matrix.
        a, b, c = ((map_points(points + delta) - mapped) / _FINITE_DIFFERENCE_VOXELS for delta in deltas)
        adjugate = [torch.linalg.cross(*columns, dim=0) for columns in ((b, c), (c, a), (a, b))]
        determinant = (a * adjugate[0]).sum(0)
        step = torch.stack([(row * residual).sum(0) for row in adjugate]) / determinant
        trial = points - step_size * torch.where(determinant > _MIN_DETERMINANT, step, residual)
        mapped_trial = map_points(trial)
        is_improved = (mapped_trial - targets).square().sum(0) < residual.square().sum(0)
        points, mapped = torch.where(is_improved, trial, points), torch.where(is_improved, mapped_trial, mapped)
        step_size = torch.where(is_improved, (2 * step_size).clamp(max=1), step_size / 3)
        solution[:, active] = points
        remaining = (((mapped - targets).abs().amax(0) > _TOLERANCE_VOXELS) & (step_size > _MIN_STEP_SIZE)).nonzero()[
            :, 0
        ]
        active, step_size = active[remaining], step_size[remaining]
        points, mapped, targets = points[:, remaining], mapped[:, remaining], targets[:, remaining]
    return solution
