"""One Gauss-Newton step of a batch of linear transforms, in float64 and without a copy to the host.

`transmorph.ops.linear_step` defines the step. One program handles one transform, with 12 parameters padded to 16.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Block, Pointer
from transmorph.ops.cuda.launch import count_voxels, define_kernel, launch_kernel, register_op

_CHUNK_SIZE = 1024  # Voxels per iteration of the reduction.
_MAX_PARTS = tl.constexpr(64)  # Programs per transform and component in the reduction.
_POLAR_ITERATIONS = tl.constexpr(14)  # They converge to float64 precision up to a condition number of about 15.


@triton.jit
def _load_matrix(matrix: Pointer, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr) -> Block:
    row, column = tl.arange(0, PADDED_SIZE)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    return tl.load(matrix + row * SIZE + column, (row < SIZE) & (column < SIZE), 0.0)


@triton.jit
def _multiply(a: Block, b: Block) -> Block:
    return tl.sum(a[:, :, None] * b[None, :, :], 1)


@define_kernel
def _moments_kernel(
    partial_moments: Pointer, gradient: Pointer, points: Pointer, voxel_count: tl.int32, CHUNK_SIZE: tl.constexpr
) -> None:
    image, part, part_count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    columns = tl.arange(0, 4)
    total = tl.zeros([CHUNK_SIZE, 4], tl.float32)
    for start in range(part * CHUNK_SIZE, voxel_count, part_count * CHUNK_SIZE):
        index = start + tl.arange(0, CHUNK_SIZE)[:, None]
        values = tl.load(gradient + image * voxel_count + index, index < voxel_count, 0.0)
        total += values * tl.load(points + 4 * index.to(tl.int64) + columns[None, :], index < voxel_count, 0.0)
    tl.store(partial_moments + (image // 3 * part_count + part) * 12 + image % 3 * 4 + columns, tl.sum(total, 0))


@define_kernel
def _direction_kernel(
    directions: Pointer,
    step_sizes: Pointer,
    is_converged: Pointer,
    partial_moments: Pointer,
    part_count: tl.int32,
    preconditioner: Pointer,
    metric: Pointer,
    settings: Pointer,
) -> None:
    batch, parameter, part = tl.program_id(0), tl.arange(0, 16), tl.arange(0, _MAX_PARTS)[:, None]
    is_parameter = parameter < 12
    source = partial_moments + (batch * part_count + part) * 12 + parameter[None, :]
    moments = tl.sum(tl.load(source, (part < part_count) & is_parameter[None, :], 0.0).to(tl.float64), 0)
    direction = -tl.sum(moments[:, None] * _load_matrix(preconditioner, 12, 16), 0)
    covector = tl.sum(direction[:, None] * _load_matrix(metric, 12, 16), 0)
    scale = 1 / (tl.sqrt(tl.sum(covector * direction)) + 1e-30)
    directions += batch * 12 + parameter
    cosine = scale * tl.sum(covector * tl.load(directions, is_parameter, 0.0))
    factor = 1 + cosine * tl.where(cosine < 0, tl.load(settings + 2), tl.load(settings + 3))
    step_size = tl.minimum(tl.load(step_sizes + batch) * factor, tl.load(settings + 1))
    is_running = tl.load(is_converged) == 0
    tl.debug_barrier()  # All threads read the previous direction and step size before any thread overwrites them.
    tl.store(step_sizes + batch, step_size, is_running)
    tl.store(directions, scale * direction, is_parameter)


@triton.jit
def _compute_polar_factor(matrix: Block, identity: Block) -> Block:
    """Return the nearest orthogonal matrix, by the Newton-Schulz iteration."""
    factor = matrix / tl.sqrt(tl.sum(matrix * matrix))
    for _ in range(_POLAR_ITERATIONS):
        factor = _multiply(factor, 1.5 * identity - 0.5 * _multiply(tl.trans(factor), factor))
    return factor


@triton.jit
def _compute_determinant(matrix: Block, identity: Block) -> Block:
    """Return the determinant of a zero-padded (3, 3) matrix, from the traces of its powers."""
    square = _multiply(matrix, matrix)
    t1, t2, t3 = tl.sum(matrix * identity), tl.sum(square * identity), tl.sum(square * tl.trans(matrix))
    return (t1 * t1 * t1 - 3 * t1 * t2 + 2 * t3) / 6


@define_kernel
def _update_kernel(
    matrices: Pointer,
    coefficients: Pointer,
    is_converged: Pointer,
    directions: Pointer,
    step_sizes: Pointer,
    frames: Pointer,
    settings: Pointer,
    ORTHOGONAL: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    batch, row, column = tl.program_id(0), tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    max_step_size = tl.load(step_sizes)
    for other in range(1, tl.num_programs(0)):
        max_step_size = tl.maximum(max_step_size, tl.load(step_sizes + other))
    has_converged = max_step_size < tl.load(settings)
    direction = tl.load(directions + batch * 12 + row * 4 + column, row < 3, 0.0)
    update = (row == column).to(tl.float64) + tl.load(step_sizes + batch) * direction
    if ORTHOGONAL:
        is_linear = (row < 3) & (column < 3)
        identity, linear = ((row == column) & is_linear).to(tl.float64), tl.where(is_linear, update, 0.0)
        rotation = _compute_polar_factor(linear, identity)
        if SCALED:
            projection = _load_matrix(frames + 32, 4, 4)
            ndim = tl.sum(projection * identity)
            growth = tl.exp(tl.log(tl.abs(_compute_determinant(linear, identity))) / ndim) - 1
            rotation = _multiply(rotation, identity + growth * projection)
        update = tl.where(is_linear, rotation, update)
    matrix = _load_matrix(matrices + batch * 16, 4, 4)
    updated = _multiply(
        _multiply(_multiply(matrix, _load_matrix(frames, 4, 4)), update), _load_matrix(frames + 16, 4, 4)
    )
    updated = tl.where(has_converged, matrix, updated)
    coefficients += batch * 21 + row * 7 + column
    total_change = tl.load(coefficients, row < 3, 0.0) + _multiply(updated - matrix, _load_matrix(frames + 48, 4, 4))
    tl.debug_barrier()
    tl.store(matrices + batch * 16 + row * 4 + column, updated)
    tl.store(coefficients, total_change.to(tl.float32), row < 3)
    tl.store(is_converged, has_converged.to(tl.int32), batch == 0)


@register_op("matrices", "directions", "step_sizes", "coefficients", "is_converged")
def apply_linear_step(
    matrices: Tensor,
    directions: Tensor,
    step_sizes: Tensor,
    coefficients: Tensor,
    is_converged: Tensor,
    gradient: Tensor,
    points: Tensor,
    constants: Sequence[Tensor],
    orthogonal: bool,
    scaled: bool,
) -> None:
    """Update the state of a batch of linear transforms in place. The state and the constants are contiguous.

    Args:
        matrices: (B, 4, 4), float64, from the fixed to the moving world.
        directions: (B, 12), float64: the previous directions, of unit length under the metric.
        step_sizes: (B,), float64, in mm.
        coefficients: (B, 3, 7), float32: the change of the sampling grid since the first step; see `cuda.sample`.
        is_converged: an int32 scalar. It is set once all step sizes are below the minimum, and then nothing changes.
        gradient: (B, 3, I, J, K), float32: the loss's gradient with respect to a displacement in voxels.
        points: (I J K, 4), float32: homogeneous voxel positions in mm from the grid's center.
        constants: four float64 tensors. The preconditioner (12, 12) maps `gradient @ points` to an ascent direction.
            The metric (12, 12) gives a direction's mean squared displacement. The frames (4, 4, 4) are the matrix
            from the grid's center to the world, its inverse, the projection onto the grid, and the grid's affine.
            The settings (4,) are the minimum and maximum step size in mm, and the rates at which it shrinks and grows.
        orthogonal: whether the linear part of an update is projected onto the rotations.
        scaled: whether it then keeps an isotropic scale.
    """
    preconditioner, metric, frames, settings = constants
    batch_size, voxel_count = matrices.shape[0], count_voxels(gradient.shape[2:])
    part_count = min(voxel_count // (2 * _CHUNK_SIZE) + 1, _MAX_PARTS.value)
    moments = gradient.new_empty(batch_size, part_count, 12, dtype=torch.float32)
    inputs = gradient.contiguous(), points, voxel_count
    launch_kernel(_moments_kernel, (3 * batch_size, part_count), moments, *inputs, CHUNK_SIZE=_CHUNK_SIZE)
    state = directions, step_sizes, is_converged
    launch_kernel(_direction_kernel, (batch_size,), *state, moments, part_count, preconditioner, metric, settings)
    arguments = matrices, coefficients, is_converged, directions, step_sizes, frames, settings
    launch_kernel(_update_kernel, (batch_size,), *arguments, ORTHOGONAL=orthogonal, SCALED=scaled, num_warps=1)
