"""Separable evaluation of cubic B-splines on a control grid."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from transmorph.ops.axes import multiply_axes


def compute_control_shape(shape: Sequence[int], spacing: Sequence[float]) -> tuple[int, ...]:
    """Compute the size of the control grid that covers an image.

    Args:
        shape: the image's spatial shape.
        spacing: the control point spacing along each axis, in voxels.

    Returns:
        The number of control points along each axis.
    """
    return tuple(math.ceil((length - 1) / step - 1e-9) + 3 for length, step in zip(shape, spacing, strict=True))


def evaluate_bspline(coefficients: Tensor, spacing: Sequence[float], shape: Sequence[int]) -> Tensor:
    """Evaluate v(x) = sum_k c_k B(x / spacing + 1 - k) at every voxel. Control point 1 lies on voxel 0.

    Args:
        coefficients: (B, C, *compute_control_shape(shape, spacing)).
        spacing: the control point spacing along each axis, in voxels.
        shape: the output's spatial shape.

    Returns:
        (B, C, *shape), in at least float32, also under autocast.
    """
    counts = compute_control_shape(shape, spacing)
    if coefficients.shape[2:] != counts:
        raise ValueError(f"{tuple(shape)} voxels need {counts} control points, not {tuple(coefficients.shape[2:])}.")
    axes = zip(shape, spacing, counts, strict=True)
    bases = [compute_bspline_basis(np.arange(length) / step, count) for length, step, count in axes]
    return multiply_axes(coefficients, bases)


def compute_bspline_basis(coordinates: np.ndarray, control_count: int, derivative_order: int = 0) -> np.ndarray:
    """Evaluate the basis functions B(x + 1 - k), or their derivatives, along one axis.

    Args:
        coordinates: x, (N,), in control point spacings.
        control_count: the number of control points k.
        derivative_order: 0, 1 or 2.

    Returns:
        (N, control_count).
    """
    offset = coordinates[:, None] + 1 - np.arange(control_count)
    outer, inner, power = np.maximum(2 - np.abs(offset), 0), np.maximum(1 - np.abs(offset), 0), 3 - derivative_order
    sign = -np.sign(offset) if derivative_order == 1 else 1
    return sign * math.perm(3, derivative_order) * (outer**power - 4 * inner**power) / 6
