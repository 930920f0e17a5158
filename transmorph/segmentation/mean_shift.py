"""Mean-shift filtering in the joint space of position and value.

With the Epanechnikov kernel, each step moves a point to the unweighted mean of the voxels within both radii. Points are
sorted by their current row. The neighbouring rows are interleaved into a strip, in which every window is one
contiguous run that is long enough to vectorize at any radius.
"""

from collections.abc import Sequence

import numpy as np
from numba import float32

from transmorph.ops.kernels import compile_kernel, compile_serial_kernel

Array = np.ndarray
_OUT_OF_RANGE = 1e15  # The value of voxels outside the image, and the squared distance of those outside the window.
_VECTOR_WIDTH = 32  # Runs are padded to a multiple of this length, so that the vectorized loop has no remainder.
_TASK_COUNT = 64


def apply_mean_shift(
    values: Array, spatial_radii: Sequence[float], range_radius: float, max_iterations: int = 5, tolerance: float = 0.05
) -> Array:
    """Replace each voxel's value with that of the density mode to which it converges.

    Args:
        values: (C, I, J, K) with 1 to 3 channels.
        spatial_radii: the semi-axes, in voxels, of the ellipsoidal window around the voxel nearest to a point.
        range_radius: the window's radius in value space.
        max_iterations: the maximum number of steps per point.
        tolerance: a point has converged when it keeps its voxel and its value moves by at most this fraction of
            `range_radius`.

    Returns:
        (C, I, J, K) float32.
    """
    channels, shape = len(values), values.shape[1:]
    source = np.zeros((1 if channels == 1 else 3, *shape), np.float32)
    source[:channels] = values
    row_offsets, window = _create_window(np.where(np.array(shape) > 1, np.maximum(spatial_radii, 0.5), 0.5))
    modes = source.reshape(len(source), -1).copy()
    row, column = np.indices((shape[0] * shape[1], shape[2]), np.int32).reshape(2, -1)
    order, row_starts = np.arange(len(row), dtype=np.int32), np.arange(shape[0] * shape[1] + 1) * shape[2]
    radius_sq, tolerance_sq = float32(range_radius**2), float32((tolerance * range_radius) ** 2)
    for iteration in range(max_iterations):
        if iteration:
            order = _sort_active_points(row, order, row_starts)
        _update_modes(
            _TASK_COUNT, source, row_offsets, window, radius_sq, tolerance_sq, order, row_starts, row, column, modes
        )
    return modes[:channels].reshape(values.shape)


def _create_window(radii: Array) -> tuple[Array, Array]:
    """Return a strip's row offsets (R, 2) and a run (4, L): three voxel offsets, and 0 or `_OUT_OF_RANGE`."""
    i_range, j_range, k_range = (np.arange(-int(radius), int(radius) + 1) for radius in radii)
    row_offsets = np.array(
        [(i, j) for i in i_range for j in j_range if (i / radii[0]) ** 2 + (j / radii[1]) ** 2 <= 1 + 1e-9]
    )
    offsets = np.c_[np.tile(row_offsets, (len(k_range), 1)), k_range.repeat(len(row_offsets))]
    window = np.zeros((4, -(-len(offsets) // _VECTOR_WIDTH) * _VECTOR_WIDTH), np.float32)
    window[3] = _OUT_OF_RANGE
    window[:, : len(offsets)] = *offsets.T, _OUT_OF_RANGE * (((offsets / radii) ** 2).sum(1) > 1 + 1e-9)
    return row_offsets, window


@compile_serial_kernel
def _sort_active_points(row: Array, points: Array, row_starts: Array) -> Array:
    """Counting-sort the unconverged points by row. Row r gets positions `row_starts[r]` to `row_starts[r + 1]`."""
    active_points, count, ends = np.empty_like(points), 0, np.zeros(len(row_starts) + 1, np.int64)
    for point in points:
        active_points[np.uint64(count)] = point
        count += row[np.uint64(point)] >= 0
    for point in active_points[:count]:
        ends[np.uint64(row[np.uint64(point)] + 2)] += 1
    ends, order = np.cumsum(ends), points[:count]
    for point in active_points[:count]:
        slot = np.uint64(row[np.uint64(point)] + 1)
        order[np.uint64(ends[slot])] = point
        ends[slot] += 1
    for r in range(len(row_starts)):
        row_starts[r] = ends[r]
    return order


@compile_kernel
def _update_modes(
    task: int,
    source: Array,
    row_offsets: Array,
    window: Array,
    radius_sq: float,
    tolerance_sq: float,
    order: Array,
    row_starts: Array,
    row: Array,
    column: Array,
    modes: Array,
) -> None:
    """Apply one mean-shift step to the points in a range of rows, and set `row` to -1 for those that converge.

    v is a point's value, d a voxel's difference from v, and w its weight, 0 or 1. s0 to s2 accumulate w d for each
    channel, and si to sk accumulate w times the voxel offset, whose rounded mean is (di, dj, dk).
    """
    channels, depth, height, width = source.shape
    strip_rows, run_length, margin = len(row_offsets), window.shape[1], int(-window[2, 0])
    strip = np.full((channels, (width + 2 * margin) * strip_rows + run_length), _OUT_OF_RANGE, np.float32)
    zero, one = float32(0), float32(1)
    half = float32(0.50001)  # Ties round up, regardless of rounding error in the mean.
    # Permuted for load balance: constant regions converge sooner, and each thread gets consecutive tasks.
    block, row_count = task * 27 % _TASK_COUNT, depth * height
    for row_index in range(block * row_count // _TASK_COUNT, (block + 1) * row_count // _TASK_COUNT):
        if row_starts[row_index] == row_starts[row_index + 1]:
            continue
        for n in range(strip_rows):
            i, j = row_index // height + row_offsets[n, 0], row_index % height + row_offsets[n, 1]
            in_bounds = 0 <= i < depth and 0 <= j < height
            for c in range(channels):
                for k in range(width):
                    strip[c, np.uint64((k + margin) * strip_rows + n)] = (
                        source[c, i, j, k] if in_bounds else _OUT_OF_RANGE
                    )
        for position in range(row_starts[row_index], row_starts[row_index + 1]):
            point = np.uint64(order[position])
            start = np.uint64(column[point] * strip_rows)  # Unsigned, to skip the wraparound check.
            count = si = sj = sk = s0 = s1 = s2 = zero
            v0 = modes[0, point]
            if channels == 1:
                for x in range(np.uint64(run_length)):
                    d0 = strip[0, start + x] - v0
                    w = one if window[3, x] + d0 * d0 <= radius_sq else zero
                    count, s0 = count + w, s0 + w * d0
                    si, sj, sk = si + w * window[0, x], sj + w * window[1, x], sk + w * window[2, x]
            else:
                v1, v2 = modes[1, point], modes[2, point]
                for x in range(np.uint64(run_length)):
                    d0, d1, d2 = strip[0, start + x] - v0, strip[1, start + x] - v1, strip[2, start + x] - v2
                    w = one if window[3, x] + d0 * d0 + d1 * d1 + d2 * d2 <= radius_sq else zero
                    count, s0, s1, s2 = count + w, s0 + w * d0, s1 + w * d1, s2 + w * d2
                    si, sj, sk = si + w * window[0, x], sj + w * window[1, x], sk + w * window[2, x]
            scale = one / max(count, one)
            s0, s1, s2 = s0 * scale, s1 * scale, s2 * scale
            modes[0, point] += s0
            if channels > 1:
                modes[1, point] += s1
                modes[2, point] += s2
            di, dj, dk = np.floor(si * scale + half), np.floor(sj * scale + half), np.floor(sk * scale + half)
            # Branchless, since a mispredicted branch would stall the next point.
            is_active = (di * di + dj * dj + dk * dk > zero) | (s0 * s0 + s1 * s1 + s2 * s2 > tolerance_sq)
            row[point] = is_active * (row_index + int(di) * height + int(dj) + 1) - 1
            column[point] += int(dk)
