"""Spatial derivatives: central differences, one-sided at the border, and zero along an axis of length 1."""

import torch
from torch import Tensor

from transmorph.ops import cuda
from transmorph.ops.cpu import field_kernels
from transmorph.ops.kernels import can_use_kernels, can_use_triton


def compute_spatial_gradient(volume: Tensor) -> list[Tensor]:
    """Differentiate a volume along each spatial axis.

    Args:
        volume: (B, C, *S).

    Returns:
        One (B, C, *S) derivative per axis, per voxel.
    """
    if volume.ndim == 5 and can_use_triton(volume) and not volume.requires_grad:
        return list(cuda.derivatives.compute_spatial_gradient(volume).unbind(2))
    if volume.ndim == 5 and can_use_kernels(volume) and not volume.requires_grad:
        channels = volume.flatten(0, 1)[:, None]
        gradient = field_kernels.compute_displacement_gradient(volume.new_ones(()), channels)
        return list(gradient.unflatten(0, volume.shape[:2]).unbind(2))
    return [
        torch.gradient(volume, dim=axis)[0] if volume.shape[axis] > 1 else torch.zeros_like(volume)
        for axis in range(2, volume.ndim)
    ]


def compute_edge_energy(volume: Tensor) -> Tensor:
    """Compute the squared norm of the spatial gradient.

    Args:
        volume: (B, C, *S).

    Returns:
        (B, 1, *S), summed over the channels, per squared voxel.
    """
    return torch.cat(compute_spatial_gradient(volume), 1).square().sum(1, keepdim=True)


def compute_displacement_gradient(grad_warped: Tensor, warped: Tensor) -> Tensor:
    """Backpropagate a gradient from the warped image to an infinitesimal displacement of it.

    Args:
        grad_warped: the gradient with respect to `warped`.
        warped: (B, C, I, J, K).

    Returns:
        (B, 3, I, J, K): the gradient with respect to a displacement in voxels.
    """
    needs_grad = grad_warped.requires_grad or warped.requires_grad
    if can_use_kernels(grad_warped, warped) and not needs_grad:
        return field_kernels.compute_displacement_gradient(grad_warped, warped)
    if can_use_triton(grad_warped, warped) and not needs_grad:
        return cuda.derivatives.compute_displacement_gradient(grad_warped, warped)
    return torch.stack([(grad_warped * derivative).sum(1) for derivative in compute_spatial_gradient(warped)], dim=1)


def compute_jacobian_determinant(displacement: Tensor) -> Tensor:
    """Compute det(I + grad u) of a displacement field u.

    Args:
        displacement: (B, 3, I, J, K), in voxels of its grid.

    Returns:
        (B, 1, I, J, K).
    """
    if can_use_kernels(displacement) and not displacement.requires_grad:
        return field_kernels.compute_jacobian_determinant(displacement)
    if can_use_triton(displacement) and not displacement.requires_grad:
        return cuda.derivatives.compute_jacobian_determinant(displacement)
    # The Jacobian matrix is [[a, b, c], [d, e, f], [g, h, i]].
    (a, d, g), (b, e, h), (c, f, i) = (column.split(1, dim=1) for column in compute_spatial_gradient(displacement))
    a, e, i = a + 1, e + 1, i + 1
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def compute_gradient_products(fixed: Tensor, warped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the dot products of the spatial gradients f and m of two images.

    Args:
        fixed: (B, C, I, J, K). A batch size of 1 broadcasts.
        warped: (B, C, I, J, K).

    Returns:
        f·f, m·m and f·m at each voxel.
    """
    if can_use_kernels(fixed, warped) and not fixed.requires_grad:
        return field_kernels.GradientProducts.apply(fixed, warped)
    f, m = torch.stack(compute_spatial_gradient(fixed)), torch.stack(compute_spatial_gradient(warped))
    return (f * f).sum(0), (m * m).sum(0), (f * m).sum(0)
