"""Update rules of the dense solver. Each converts the loss gradient to an update, and regularizes the field.

A step factory takes the `LevelContext` and a `GradientFunction`, and returns a `StepFunction`. A regularizer factory
takes the context, and returns a `FieldFilter`. All fields are (1, 3, I, J, K), in voxels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.adam import FieldAdam
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.navier import NavierFilter
from transmorph.ops.sample import apply_matrix
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_device
from transmorph.solvers.auto.schedule import LevelConfig

_ADAM_BETAS = (0.5, 0.9)
_EDGE_ENERGY_EPS = 0.02  # Fraction of the mean squared image gradient that is added to denominators.

FieldFilter = Callable[[Tensor], Tensor]
GradientFunction = Callable[[Tensor], Tensor]
"""Maps an offset of the level's initial displacement to the loss gradient there."""
StepFunction = Callable[[Tensor, float], Tensor]
"""Maps the loss gradient and a factor on the step size to an update."""


@dataclass(frozen=True)
class LevelContext:
    """The data of one level that an update rule depends on.

    Attributes:
        fixed: the fixed image on this level.
        level: the solver's parameters.
        spacing_mm: the level's unit of length.
        voxels_per_unit: (3,), that unit in voxels along each axis.
        projection: (3, 3), onto the world directions in which points may move.
    """

    fixed: ImagePyramid
    level: LevelConfig
    spacing_mm: float
    voxels_per_unit: np.ndarray
    projection: np.ndarray

    @property
    def half_voxel_offset(self) -> Tensor:
        """A translation (3, 1, 1, 1) by half a unit along each axis, in voxels."""
        offset = 0.5 * self.voxels_per_unit * (np.array(self.fixed.grid.shape) > 1)
        return copy_to_device(offset, self.fixed.values.device, self.fixed.values.dtype).view(3, 1, 1, 1)

    @property
    def gradient_to_world(self) -> np.ndarray:
        """The matrix (3, 3) from a gradient per voxel to a projected gradient per unit along the world axes."""
        return self.spacing_mm * self.projection @ self.fixed.grid.world_to_voxel[:3, :3].T

    def create_gaussian_filter(self, sigma: float) -> FieldFilter:
        """Return a Gaussian filter of `sigma` units."""
        return partial(smooth_gaussian, sigmas=sigma * self.voxels_per_unit)

    def create_navier_filter(self, sigma: float, order: int) -> FieldFilter:
        """Return a `NavierFilter` of `sigma` units and the specified `order`, followed by the projection."""
        grid, device = self.fixed.grid, self.fixed.values.device
        spacings_mm = self.spacing_mm / self.voxels_per_unit
        navier_filter = NavierFilter(grid.shape, spacings_mm, sigma * self.spacing_mm, device, order=order)
        # The Navier operator couples the components, so its output must be projected again.
        voxel_projection = grid.world_to_voxel[:3, :3] @ self.projection @ grid.affine[:3, :3]
        return lambda field: apply_matrix(voxel_projection, navier_filter(field))


def create_adam_step(context: LevelContext, compute_gradient: GradientFunction) -> StepFunction:
    """Create the update that smooths the gradient and normalizes it with Adam."""
    level, to_voxels = context.level, context.fixed.grid.world_to_voxel[:3, :3]
    smooth = context.create_gaussian_filter(level.gradient_sigma)
    # Adam's epsilon is relative to the gradient at an offset of half a voxel. At the initial displacement, the gradient
    # of aligned images is nearly zero, and their noise would be fitted at the full step size.
    eps = smooth(compute_gradient(context.half_voxel_offset)).mul_(level.gradient_eps)
    step_matrix = to_voxels * context.spacing_mm * level.step_size
    adam = FieldAdam(context.projection @ to_voxels.T, step_matrix, _ADAM_BETAS, eps)
    return lambda gradient, step_scale: adam.compute_step(smooth(gradient), step_scale)


def create_fluid_step(context: LevelContext, compute_gradient: GradientFunction) -> StepFunction:
    """Create the viscous fluid update (Christensen et al., 1996), normalized by the maximum speed."""
    navier_filter = context.create_navier_filter(max(1.5 * context.level.gradient_sigma, 2.5), order=2)
    to_voxels = context.gradient_to_world.T
    to_world = np.linalg.inv(context.spacing_mm * context.fixed.grid.world_to_voxel[:3, :3])

    def compute_velocity(force: Tensor) -> tuple[Tensor, Tensor]:
        velocity = navier_filter(apply_matrix(to_voxels @ context.gradient_to_world, force))
        return velocity, apply_matrix(to_world, velocity).square().sum(1).max().sqrt()

    eps = context.level.gradient_eps * compute_velocity(compute_gradient(context.half_voxel_offset))[1] + 1e-30

    def compute_step(gradient: Tensor, step_scale: float) -> Tensor:
        velocity, max_speed = compute_velocity(gradient)
        return velocity * (-step_scale * context.level.step_size / (max_speed + eps))

    return compute_step


def _calibrate_force(context: LevelContext, compute_gradient: GradientFunction) -> tuple[Tensor, FieldFilter]:
    """Return the fixed image's structure tensor (3, 3, I, J, K), and a map from the loss gradient to the SSD force.

    That force is the intensity difference times the image gradient. The map is exact for squared differences, and
    scales any other loss to the same response to a small translation.
    """
    fixed, to_world, offset = context.fixed, context.gradient_to_world, context.half_voxel_offset
    image_gradients = apply_matrix(to_world, torch.cat(compute_spatial_gradient(fixed.values.transpose(0, 1)), 1))
    image_gradients = image_gradients if fixed.weight is None else image_gradients * fixed.weight
    structure = sum(gradient[:, None] * gradient for gradient in image_gradients)
    assert isinstance(structure, Tensor)
    world_offset = apply_matrix(fixed.grid.affine[:3, :3] / context.spacing_mm, offset[None])
    response = apply_matrix(to_world, compute_gradient(offset) - compute_gradient(-offset)) / 2
    smooth = context.create_gaussian_filter(1.0)
    gain = smooth((structure * world_offset).sum(1)[None]).norm() / (smooth(response).norm() + 1e-30)
    return structure, lambda gradient: gain * apply_matrix(to_world, gradient)


def create_demons_step(context: LevelContext, compute_gradient: GradientFunction) -> StepFunction:
    """Create Thirion's update d g / (g² + d² / k), for a difference d and an image gradient g; k bounds its length."""
    structure, compute_force = _calibrate_force(context, compute_gradient)
    edge_energy = structure[0, 0] + structure[1, 1] + structure[2, 2]
    edge_energy = edge_energy + _EDGE_ENERGY_EPS * edge_energy.mean() + 1e-12
    smooth, k = context.create_gaussian_filter(0.6 * context.level.gradient_sigma), (2 * context.level.step_size) ** 2

    def compute_step(gradient: Tensor, step_scale: float) -> Tensor:
        force = compute_force(gradient)
        force = force / (edge_energy + force.square().sum(1, keepdim=True) / (k * edge_energy))
        return smooth(apply_matrix(-step_scale * context.gradient_to_world.T, force))

    return compute_step


def create_optical_flow_step(context: LevelContext, compute_gradient: GradientFunction) -> StepFunction:
    """Create the Lucas-Kanade update: the least-squares translation in a Gaussian window around each voxel."""
    structure, compute_force = _calibrate_force(context, compute_gradient)
    smooth = context.create_gaussian_filter(max(context.level.gradient_sigma, 1.0))
    structure = smooth(structure).permute(2, 3, 4, 0, 1)
    trace = structure.diagonal(dim1=3, dim2=4).sum(3)[..., None, None]
    damping = (0.1 * trace + _EDGE_ENERGY_EPS * trace.mean() + 1e-12) * torch.eye(3, device=structure.device)
    inverse = torch.linalg.inv(structure + damping).permute(3, 4, 0, 1, 2).contiguous()

    def compute_step(gradient: Tensor, step_scale: float) -> Tensor:
        flow = (inverse * smooth(compute_force(gradient))).sum(1)[None]
        flow = flow / (1 + flow.square().sum(1, keepdim=True) / context.level.step_size**2).sqrt()
        return apply_matrix(-step_scale * context.gradient_to_world.T, flow)

    return compute_step


def create_diffusion_regularizer(context: LevelContext) -> FieldFilter:
    """Create the Gaussian smoothing of the displacement field."""
    return context.create_gaussian_filter(context.level.field_sigma)


def create_elastic_regularizer(context: LevelContext) -> FieldFilter:
    """Create the linear elastic relaxation of the field, which penalizes volume change more than shear."""
    return context.create_navier_filter(0.75 * context.level.field_sigma, order=1)


def create_identity_regularizer(context: LevelContext) -> FieldFilter:
    """Create the identity filter: the fluid model regularizes only the velocity."""
    return lambda displacement: displacement


class UpdateRule(NamedTuple):
    """One value of `Dense.kind`.

    Attributes:
        step_factory: creates the function that converts a gradient to an update.
        regularizer_factory: creates the filter that is applied to the field after each update.
    """

    step_factory: Callable[[LevelContext, GradientFunction], StepFunction]
    regularizer_factory: Callable[[LevelContext], FieldFilter]


UPDATE_RULES = {
    "dense": UpdateRule(create_adam_step, create_diffusion_regularizer),
    "demons": UpdateRule(create_demons_step, create_diffusion_regularizer),
    "elastic": UpdateRule(create_adam_step, create_elastic_regularizer),
    "fluid": UpdateRule(create_fluid_step, create_identity_regularizer),
    "flow": UpdateRule(create_optical_flow_step, create_diffusion_regularizer),
}
