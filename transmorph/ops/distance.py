"""The Euclidean distance transform of coarse masks on the host."""

import numpy as np

from transmorph.ops.kernels import can_use_kernels, compile_kernel


def compute_mask_depth(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Compute each voxel's distance from the nearest voxel outside a mask.

    The time per voxel is proportional to the axis lengths, so for a full-resolution image SciPy's transform is faster.

    Args:
        mask: boolean, with at least one False.
        spacing: the voxel size along each axis.

    Returns:
        The distances, float64 in the shape of `mask` and the unit of `spacing`.
    """
    if not can_use_kernels():
        from scipy import ndimage  # SciPy is slow to import.

        return ndimage.distance_transform_edt(mask, spacing)
    squares = np.where(mask, np.inf, 0.0)
    for voxel_size in spacing:  # Each pass transforms the first axis, and then makes it the last.
        source, out = np.ascontiguousarray(squares).reshape(len(squares), -1), np.empty(squares.shape)
        _minimize_along_axis(len(source), source, float(voxel_size), out.reshape(source.shape))
        squares = np.moveaxis(out, 0, -1)
    return np.sqrt(squares, order="C")


@compile_kernel
def _minimize_along_axis(i: int, squares: np.ndarray, voxel_size: float, out: np.ndarray) -> None:
    """Set `out[i]` to the minimum over j of `squares[j]` plus the squared distance from i to j."""
    target = out[i]
    for x in range(len(target)):
        target[x] = squares[i, x]
    for offset in range(1, max(i + 1, len(squares) - i)):
        square, unresolved_count = (offset * voxel_size) ** 2, 0
        # An index that is clamped to the axis only repeats a nearer row, at a larger distance.
        before, after = squares[max(i - offset, 0)], squares[min(i + offset, len(squares) - 1)]
        for x in range(len(target)):
            candidate = (before[x] if before[x] < after[x] else after[x]) + square
            target[x] = candidate if candidate < target[x] else target[x]
            unresolved_count += target[x] > square
        if not unresolved_count:  # No farther row can lower any minimum.
            break
