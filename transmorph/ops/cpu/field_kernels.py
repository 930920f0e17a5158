"""CPU kernels for vector fields: the finite differences of `ops.derivatives` and the step of `ops.adam`."""

from typing import Any

import numpy as np
import torch
from numba import float32, int64
from torch import Tensor
from torch.autograd.function import once_differentiable

from transmorph.ops.kernels import allocate_buffer, compile_kernel, compile_subroutine

Array = np.ndarray
_ADAM_CHUNK_SIZE = 4096  # voxels


@compile_subroutine(float32[:, :, ::1], int64, float32[:, ::1])
def _differentiate_plane(volume: Array, i: int, out: Array) -> None:
    """Write the three derivatives on plane `i` of an (I, J, K) volume to `out` (3, J * K)."""
    planes, rows, columns = volume.shape
    values, size = volume.reshape(-1), rows * columns
    below, above, dj, dk = int(i > 0), int(i < planes - 1), columns * (rows > 1), int(columns > 1)
    # (axis, start, stop, offset of the lower neighbour, offset of the upper neighbour, their distance in voxels)
    segments = (
        (0, 0, size, -below * size, above * size, below + above),
        (1, columns, size - columns, -columns, columns, 2),
        (1, 0, columns, 0, dj, 1),
        (1, size - columns, size, -dj, 0, 1),
        (2, 1, size - 1, -1, 1, 2),
    )
    for axis, start, stop, lower_offset, upper_offset, distance in segments:
        lower, upper = values[i * size + start + lower_offset :], values[i * size + start + upper_offset :]
        derivative, scale = out[axis, start:], float32(1 / max(distance, 1))
        for x in range(stop - start):
            derivative[x] = scale * (upper[x] - lower[x])
    plane, derivative_k = values[i * size :], out[2]
    for first in range(0, size, columns):
        last = first + columns - 1
        derivative_k[first], derivative_k[last] = plane[first + dk] - plane[first], plane[last] - plane[last - dk]


def compute_displacement_gradient(grad_warped: Tensor, warped: Tensor) -> Tensor:
    """Multiply the spatial gradient of an image by `grad_warped`, and sum over channels.

    Args:
        grad_warped: broadcastable to `warped`.
        warped: (B, C, I, J, K).

    Returns:
        (B, 3, I, J, K).
    """
    out = allocate_buffer(len(warped), 3, *warped.shape[2:])
    _backpropagate_plane(len(out) * out.shape[2], grad_warped.expand_as(warped).contiguous(), warped.contiguous(), out)
    return out


@compile_kernel
def _backpropagate_plane(task: int, grad_warped: Array, warped: Array, out: Array) -> None:
    b, i = divmod(task, out.shape[2])
    derivatives = np.empty((3, warped.shape[3] * warped.shape[4]), np.float32)
    for channel in range(warped.shape[1]):
        _differentiate_plane(warped[b, channel], i, derivatives)
        grad_plane = grad_warped[b, channel, i].reshape(-1)
        for axis in range(3):
            target, derivative = out[b, axis, i].reshape(-1), derivatives[axis]
            for x in range(len(grad_plane)):
                target[x] = grad_plane[x] * derivative[x] + (target[x] if channel else float32(0))


def compute_jacobian_determinant(displacement: Tensor) -> Tensor:
    """Compute det(I + grad u) of a displacement field u.

    Args:
        displacement: (B, 3, I, J, K), in voxels.

    Returns:
        (B, 1, I, J, K).
    """
    out = allocate_buffer(len(displacement), 1, *displacement.shape[2:])
    _compute_plane_determinants(len(out) * out.shape[2], displacement.contiguous(), out)
    return out


@compile_kernel
def _compute_plane_determinants(task: int, displacement: Array, determinants: Array) -> None:
    sample, plane = divmod(task, displacement.shape[2])
    out = determinants[sample, 0, plane].reshape(-1)
    gradient = np.empty((3, 3, len(out)), np.float32)
    for component in range(3):
        _differentiate_plane(displacement[sample, component], plane, gradient[component])
    for x in range(len(out)):
        a, b, c = gradient[0, 0, x] + float32(1), gradient[0, 1, x], gradient[0, 2, x]
        d, e, f = gradient[1, 0, x], gradient[1, 1, x] + float32(1), gradient[1, 2, x]
        g, h, i = gradient[2, 0, x], gradient[2, 1, x], gradient[2, 2, x] + float32(1)
        out[x] = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def _get_stencils(length: int) -> tuple[tuple[int, int, int, int], ...]:
    """Return (output start, count, lower start, upper start) for an axis's first voxel, interior and last voxel."""
    return (0, 1, 0, 1), (1, length - 2, 0, 2), (length - 1, 1, length - 2, length - 1)


def _differentiate_axis(volume: Tensor, axis: int) -> Tensor:
    out = allocate_buffer(*volume.shape)
    for start, count, lower, upper in _get_stencils(volume.shape[axis]):
        segment = out.narrow(axis, start, count)
        torch.sub(volume.narrow(axis, upper, count), volume.narrow(axis, lower, count), out=segment).div_(upper - lower)
    return out


class GradientProducts(torch.autograd.Function):
    """Maps two (B, C, I, J, K) images with spatial gradients f and m to f·f, m·m and f·m.

    It works in place, because autograd would allocate a volume for every slice of a finite difference.
    """

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, warped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ff, mm, fm = (allocate_buffer(*image.shape).zero_() for image in (fixed, warped, warped))
        ctx.axes = [axis for axis in (2, 3, 4) if warped.shape[axis] > 1]
        derivatives = [_differentiate_axis(image, axis) for axis in ctx.axes for image in (fixed, warped)]
        for f, m in zip(derivatives[::2], derivatives[1::2], strict=True):
            ff.addcmul_(f, f)
            mm.addcmul_(m, m)
            fm.addcmul_(f, m)
        ctx.save_for_backward(*derivatives)
        ctx.mark_non_differentiable(ff)
        return ff, mm, fm

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, grad_mm: Tensor, grad_fm: Tensor) -> tuple[None, Tensor]:
        derivatives = ctx.saved_tensors
        grad_warped, grad_m = allocate_buffer(*grad_mm.shape).zero_(), allocate_buffer(*grad_mm.shape)
        for axis, f, m in zip(ctx.axes, derivatives[::2], derivatives[1::2], strict=True):
            torch.mul(grad_fm, f, out=grad_m).addcmul_(grad_mm, m, value=2)
            for start, count, lower, upper in _get_stencils(grad_warped.shape[axis]):
                segment = grad_m.narrow(axis, start, count)
                grad_warped.narrow(axis, upper, count).add_(segment, alpha=1 / (upper - lower))
                grad_warped.narrow(axis, lower, count).sub_(segment, alpha=1 / (upper - lower))
        return None, grad_warped


def compute_adam_step(gradient: Tensor, first_moment: Tensor, second_moment: Tensor, settings: list[Any]) -> Tensor:
    """Update Adam's moments in place, and overwrite a contiguous gradient with the step.

    Args:
        gradient: (1, 3, I, J, K).
        first_moment: (1, 3, I, J, K).
        second_moment: (1, 1, I, J, K).
        settings: the 9 entries of the gradient matrix, the 9 of the step matrix, beta1, beta2, the bias correction of
            the second moment, and epsilon.

    Returns:
        The step, (1, 3, I, J, K).
    """
    gradient = gradient.contiguous()
    vectors = gradient.view(3, -1), first_moment.view(3, -1), second_moment.view(-1)
    _apply_adam_chunk(-(-second_moment.numel() // _ADAM_CHUNK_SIZE), *vectors, np.array(settings, np.float32))
    return gradient


@compile_kernel
def _apply_adam_chunk(task: int, gradient: Array, first_moment: Array, second_moment: Array, settings: Array) -> None:
    """Update the moments m and v of one chunk; the matrix row (a, b, c) multiplies the vector (x, y, z)."""
    chunk = slice(task * _ADAM_CHUNK_SIZE, (task + 1) * _ADAM_CHUNK_SIZE)
    x, y, z, v = gradient[0][chunk], gradient[1][chunk], gradient[2][chunk], second_moment[chunk]
    beta1, beta2, bias_correction, eps, one = settings[18], settings[19], settings[20], settings[21], float32(1)
    scale = np.empty(len(v), np.float32)
    for i in range(len(v)):
        scale[i] = 0
    for axis in range(3):
        a, b, c, m = settings[3 * axis], settings[3 * axis + 1], settings[3 * axis + 2], first_moment[axis][chunk]
        for i in range(len(v)):
            component = a * x[i] + b * y[i] + c * z[i]
            m[i] = beta1 * m[i] + (one - beta1) * component
            scale[i] += component * component
    for i in range(len(v)):
        v[i] = beta2 * v[i] + (one - beta2) * scale[i]
        scale[i] = one / (np.sqrt(bias_correction * v[i]) + eps)
    x, y, z = first_moment[0][chunk], first_moment[1][chunk], first_moment[2][chunk]
    for axis in range(3):
        a, b, c, out = settings[9 + 3 * axis], settings[10 + 3 * axis], settings[11 + 3 * axis], gradient[axis][chunk]
        for i in range(len(v)):
            out[i] = (a * x[i] + b * y[i] + c * z[i]) * scale[i]
