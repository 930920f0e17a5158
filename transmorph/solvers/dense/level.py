"""The dense solver on one pyramid level."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.transform import Affine, Transform
from transmorph.losses import MSE, LocalNCC
from transmorph.ops.kernels import can_use_graphs, reuse_buffers
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.graphs import GraphedFunction
from transmorph.solvers.auto.schedule import LevelConfig
from transmorph.solvers.dense.update_rules import UPDATE_RULES, LevelContext
from transmorph.solvers.metrics import create_similarity
from transmorph.solvers.objective import displace_grid, evaluate_similarity

_AVERAGED_ITERATIONS = 4  # Updates of constant length oscillate around the optimum, so the last iterates are averaged.
# An estimate of the size above which kernels outlast their launches, so that a CUDA graph would only hold memory.
_MAX_GRAPHED_VOXELS = 4_000_000


def solve_level(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    level: LevelConfig,
    spacing_mm: float,
    displacement: Tensor,
    initial_transform: Transform,
    projection: np.ndarray,
    on_progress: Callable[[float], None],
) -> Tensor:
    """Optimize a displacement field by greedy composition of small, smooth updates.

    Args:
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
        level: the solver's parameters.
        spacing_mm: the spacing of the pyramid level.
        displacement: the initial field (1, 3, I, J, K), in the voxels of that level.
        initial_transform: the transform that is applied after the displacement.
        projection: (3, 3), onto the world directions in which points may move.
        on_progress: called with the completed fraction of the iterations.

    Returns:
        The optimized field, or the initial one if the loss did not decrease.
    """
    if not level.iterations:
        return displacement
    grid = fixed.grid
    axis_scales = np.minimum(spacing_mm / grid.spacing, 1.5)  # Makes lengths isotropic in mm.
    radii = [max(round(level.window_radius * scale), 1) for scale in axis_scales]
    metric = create_similarity(level.metric, radii, level.min_variance)
    if metric.feature_metric:
        # Features depend on orientation, so they are computed after resampling the moving image.
        warped, weight = moving.sample_at(initial_transform.map_positions(grid.positions))
        fixed = ImagePyramid(metric.compute_features(fixed.values), fixed.weight, grid)
        moving = ImagePyramid(metric.compute_features(warped), weight, grid)
        metric, initial_transform = metric.feature_metric, Affine()
    losses = []

    def compute_gradient(field: Tensor) -> Tensor:
        positions = initial_transform.map_positions(displace_grid(grid, field))
        forward = evaluate_similarity(metric, fixed, moving, positions)
        losses.append(forward.loss)
        if isinstance(metric, LocalNCC | MSE):
            return forward.gradient
        # Information-theoretic metrics also improve when an image's edges are compressed, aligned or not. That part of
        # the gradient is equal for both images, whereas the part due to motion changes sign.
        backward = evaluate_similarity(metric, ImagePyramid(*moving.sample_at(positions), grid), fixed, grid.positions)
        return forward.gradient.sub_(backward.gradient)

    context, rule = LevelContext(fixed, level, spacing_mm, axis_scales, projection), UPDATE_RULES[level.update_rule]
    compute_step = rule.step_factory(context, lambda offset: compute_gradient(displacement + offset))
    regularize = rule.regularizer_factory(context)
    initial_displacement, iterate_sum = displacement, torch.zeros_like(displacement)
    losses.clear()

    def iterate(field: Tensor, step_scale: float | Tensor) -> Tensor:
        if isinstance(step_scale, Tensor):  # In a CUDA graph. Every update rule is linear in the scale.
            step = compute_step(compute_gradient(field), 1.0).mul_(step_scale)
        else:
            step = compute_step(compute_gradient(field), step_scale)
        return regularize(sample_linear(field, SamplingGrid(grid.shape, displacement=step)).add_(step))

    run_iteration: Callable[..., Tensor] = iterate
    device = displacement.device
    fields = [component.vectors.data for component in initial_transform.components if not isinstance(component, Affine)]
    is_on_device = all(field.device == device for field in fields)
    if grid.voxel_count <= _MAX_GRAPHED_VOXELS and is_on_device and can_use_graphs(device, metric):
        run_iteration = GraphedFunction(iterate, device, is_short_lived=True)
    with reuse_buffers():
        for iteration in range(level.iterations):
            displacement = run_iteration(displacement, 1 - level.step_decay * iteration / level.iterations)
            if iteration >= level.iterations - _AVERAGED_ITERATIONS:
                iterate_sum.add_(displacement)
            on_progress((iteration + 1) / level.iterations)
    mean_iterate = iterate_sum.div_(min(level.iterations, _AVERAGED_ITERATIONS))
    # One iteration has no second loss to compare.
    return mean_iterate if level.iterations == 1 else mean_iterate.where(losses[-1] < losses[0], initial_displacement)
