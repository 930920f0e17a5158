"""The total variation solver on one pyramid level: a displacement on a control grid that can be discontinuous."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.geometry.transform import Transform
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.kernels import reuse_buffers
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.dense.tissue import TissueMap, TissuePrior
from transmorph.solvers.metrics import create_similarity

_CONTROL_SPACING_VOXELS = 3
_WINDOW_RADIUS_VOXELS = 2  # Of local correlation.
_MIN_VARIANCE = 1e-4  # Of local correlation, for intensities in [0, 1].
_REGULARIZATION_WEIGHT = 0.22  # Relative to local correlation, at a smoothness of 1.
_QUADRATIC_STRAIN = 0.08  # Below this strain the penalty is quadratic, which avoids staircasing inside an organ.
_STEP_VOXELS = 0.4  # Adam's initial step size. It decreases linearly to 0.
_GRADIENT_SIGMAS = (0.6, 0.6, 0.6)  # In control cells. This preconditioner does not change the minima.
_ADAM_BETAS = (0.5, 0.95)
_ADAM_EPS = 1e-4  # Per mm, relative to one control point's fraction of the loss.


def _compute_forward_differences(displacement_mm: Tensor, extent_mm: np.ndarray) -> Tensor:
    """Differentiate a displacement along the axes of its grid. The last plane of each axis gets 0.

    Args:
        displacement_mm: (1, 3, I, J, K).
        extent_mm: (3,), the size of its field of view along each axis.

    Returns:
        (1, 9, I, J, K), dimensionless: the three components for each axis in turn.
    """
    derivatives = (
        functional.pad(displacement_mm.diff(dim=2 + axis) * (length / extent_mm[axis]), [0, 0] * (2 - axis) + [0, 1])
        for axis, length in enumerate(displacement_mm.shape[2:])
    )
    return torch.cat(tuple(derivatives), 1)


def minimize_total_variation(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    spacing_mm: float,
    iterations: int,
    smoothness: float,
    displacement_mm: Tensor,
    transform: Transform,
    tissue: TissueMap,
    local_weight: Tensor | None,
    on_progress: Callable[[float], None],
) -> Tensor:
    """Minimize negative local correlation plus a displacement's isotropic total variation and `TissuePrior`.

    Args:
        fixed: the fixed pyramid.
        moving: the moving pyramid, of the same contrast.
        spacing_mm: the spacing of the pyramid level.
        iterations: the number of update steps.
        smoothness: the factor on the weight of the total variation.
        displacement_mm: the initial field (1, 3, I, J, K) along the world axes, at any resolution of the fixed grid.
        transform: the transform that is applied after the displacement.
        tissue: the classes of the fixed image, at any resolution.
        local_weight: (1, 1, I, J, K) at any resolution, the factor on the total variation and on the penalty on volume
            change; None is 1.
        on_progress: called with the completed fraction of the iterations.

    Returns:
        The optimized field, on the level's control grid.
    """
    fixed, moving = fixed.get_level(spacing_mm), moving.get_level(spacing_mm)
    grid, control_grid = fixed.grid, fixed.grid.coarsened(_CONTROL_SPACING_VOXELS * spacing_mm)
    radii = [max(round(_WINDOW_RADIUS_VOXELS * spacing_mm / spacing), 1) for spacing in grid.spacing]
    metric = create_similarity("lncc", radii, _MIN_VARIANCE, unbiased=False)
    penalty_weight = 1.0 if local_weight is None else resize_antialiased(local_weight, control_grid.shape)
    prior = TissuePrior(tissue, control_grid, transform.linear_part(), penalty_weight)
    with torch.enable_grad(), reuse_buffers():
        parameters = resize_antialiased(displacement_mm, control_grid.shape).clone().requires_grad_()
        first_moment, second_moment = torch.zeros_like(parameters), torch.zeros_like(parameters)
        for iteration in range(iterations):
            positions = SamplingGrid(grid.shape, grid.affine, resize_antialiased(parameters, grid.shape), np.eye(3))
            positions = transform.map_positions(positions)
            if iteration == 0:  # The weight exerts no force, and sampling it costs as much as sampling the values.
                with torch.no_grad():
                    _, _, weight = fixed.sample_pair(moving, positions)
            # The warped image's finite differences would mix both sides of a discontinuity, so the sampler is
            # differentiated instead.
            warped = sample_linear(moving.values, positions.apply_affine(moving.grid.world_to_voxel))
            _, grad_warped = metric.compute_value_and_gradient(fixed.values, warped.detach(), weight)
            derivatives = _compute_forward_differences(parameters, grid.extent)
            variation = (penalty_weight * (derivatives.square().sum(1) + _QUADRATIC_STRAIN**2).sqrt()).mean()
            penalty = smoothness * _REGULARIZATION_WEIGHT * variation + prior.compute_penalty(derivatives)
            linearized_loss = warped.flatten() @ grad_warped.flatten() + penalty
            gradient = smooth_gaussian(torch.autograd.grad(linearized_loss, parameters)[0], _GRADIENT_SIGMAS)
            # `torch.optim` imports the compiler, which takes longer than this level.
            first_moment.lerp_(gradient, 1 - _ADAM_BETAS[0])
            second_moment.lerp_(gradient.square(), 1 - _ADAM_BETAS[1])
            first_correction, second_correction = (1 - beta ** (iteration + 1) for beta in _ADAM_BETAS)
            denominator = (second_moment / second_correction).sqrt_().add_(_ADAM_EPS / control_grid.voxel_count)
            step_mm = _STEP_VOXELS * spacing_mm * (1 - iteration / iterations)
            parameters.detach().addcdiv_(first_moment, denominator, value=-step_mm / first_correction)
            on_progress((iteration + 1) / iterations)
    return parameters.detach()
