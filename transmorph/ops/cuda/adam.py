"""Adam for a vector field, with one second moment per voxel."""

import triton
import triton.language as tl
from torch import Tensor

from transmorph.ops.cuda.indexing import Blocks, Pointer, compute_dot, get_voxel_block, load_vector, store_vector
from transmorph.ops.cuda.launch import define_kernel, launch_voxelwise, register_op


@triton.jit
def _apply_matrix(matrix: Pointer, vector: Blocks) -> Blocks:
    return compute_dot(matrix, 1, vector), compute_dot(matrix + 3, 1, vector), compute_dot(matrix + 6, 1, vector)


@define_kernel
def _adam_kernel(
    gradient: Pointer,
    first_moment: Pointer,
    second_moment: Pointer,
    matrices: Pointer,
    step_count: Pointer,
    eps: Pointer,
    lr: tl.float32,
    beta1: tl.float32,
    beta2: tl.float32,
    ni: tl.int32,
    nj: tl.int32,
    nk: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    voxel_count = ni * nj * nk
    _, index, mask = get_voxel_block(voxel_count, BLOCK_SIZE)
    x, y, z = _apply_matrix(matrices, load_vector(gradient + index, voxel_count, mask))
    second = beta2 * tl.load(second_moment + index, mask, 0.0) + (1 - beta2) * (x * x + y * y + z * z)
    tl.store(second_moment + index, second, mask)
    first = load_vector(first_moment + index, voxel_count, mask)
    x, y, z = x + beta1 * (first[0] - x), y + beta1 * (first[1] - y), z + beta1 * (first[2] - z)
    store_vector(first_moment + index, (x, y, z), voxel_count, mask)
    step = tl.load(step_count)
    correction1, correction2 = 1 - tl.exp(step * tl.log(beta1)), 1 - tl.exp(step * tl.log(beta2))
    scale = -lr / correction1 / (tl.sqrt_rn(second / correction2) + tl.load(eps))
    store_vector(gradient + index, _apply_matrix(matrices + 9, (scale * x, scale * y, scale * z)), voxel_count, mask)


@register_op("gradient", "first_moment", "second_moment", "step_count")
def apply_adam_step(
    gradient: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    step_count: Tensor,
    matrices: Tensor,
    eps: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
) -> None:
    """Update the optimizer's state, and overwrite the gradient with the step. All tensors are contiguous float32.

    Args:
        gradient: (1, 3, I, J, K).
        first_moment: (1, 3, I, J, K).
        second_moment: (1, 1, I, J, K).
        step_count: a scalar, which is incremented first. As a tensor, it advances when a CUDA graph is replayed.
        matrices: (2, 3, 3). The first is applied to the gradient, the second to the normalized step.
        eps: a scalar that is added to the root of the second moment.
        lr: the learning rate.
        beta1: the decay rate of the first moment.
        beta2: the decay rate of the second moment.
    """
    tensors = gradient, first_moment, second_moment, matrices, step_count.add_(1), eps
    launch_voxelwise(_adam_kernel, 1, gradient.shape[2:], *tensors, lr, beta1, beta2)
