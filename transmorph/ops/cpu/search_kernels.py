"""Numba kernels of the discrete search: the cost volume and its semi-global aggregation."""

import numpy as np
from numba import float32

from transmorph.ops.kernels import compile_helper, compile_kernel

type Array = np.ndarray


@compile_helper
def _add_plane_costs(fixed: Array, moving: Array, start: int, offset: int, distance: Array, out: Array) -> None:
    """Add the costs of `len(out)` voxels, from `start` in `fixed` and from `start + offset` in `moving`."""
    for x in range(len(out)):
        distance[x] = -1
    for channel in range(len(fixed) - 1):
        f, m = fixed[channel][start:], moving[channel][start + offset :]
        for x in range(len(out)):
            distance[x] += (f[x] - m[x]) * (f[x] - m[x])
    f, m = fixed[len(fixed) - 1][start:], moving[len(fixed) - 1][start + offset :]
    for x in range(len(out)):
        out[x] += distance[x] * f[x] * m[x]


@compile_helper
def _has_nonzero(values: Array, length: int) -> bool:
    x = 0
    while x < length and values[x] == 0:
        x += 1
    return x < length


@compile_kernel
def compute_block_costs(i: int, fixed: Array, moving: Array, offsets: Array, row_length: int, out: Array) -> None:
    """Sum the costs of each block of 2 x 2 x 2 voxels into plane `i` of `out` (I, J, K, labels).

    `fixed` (C + 1, voxels) has 2 I planes, and `moving` has the same strides. The last channel is the weight.
    `offsets` holds the flat offset of each label.
    """
    plane_count, row_count, column_count, label_count = out.shape
    plane_size = fixed.shape[1] // (2 * plane_count)
    length = (2 * row_count - 1) * row_length + 2 * column_count
    distance, costs = np.empty(length, np.float32), np.empty(length, np.float32)
    # Planes without weight cost 0, and in a slice three of the four are padding.
    first, stop, weights = 2 * i, 2 * i + 2, fixed[len(fixed) - 1]
    while first < stop and not _has_nonzero(weights[first * plane_size :], length):
        first += 1
    while first < stop and not _has_nonzero(weights[(stop - 1) * plane_size :], length):
        stop -= 1
    for label in range(label_count):
        for x in range(length):
            costs[x] = 0
        for plane in range(first, stop):
            _add_plane_costs(fixed, moving, plane * plane_size, offsets[label], distance, costs)
        for j in range(row_count):
            upper, lower = costs[2 * j * row_length :], costs[(2 * j + 1) * row_length :]
            for k in range(column_count):
                out[i, j, k, label] = upper[2 * k] + upper[2 * k + 1] + lower[2 * k] + lower[2 * k + 1]


@compile_helper
def _propagate_minimum(message: Array, penalty: float) -> None:
    """Apply the L1 distance transform along the middle axis of `message` (outer, labels, inner), in place."""
    outer_count, label_count, inner_count = message.shape
    for step in range(2 * label_count - 2):
        source = step if step < label_count - 1 else 2 * label_count - 2 - step
        target = source + 1 if step < label_count - 1 else source - 1
        if inner_count == 1:
            for a in range(outer_count):
                message[a, target, 0] = min(message[a, target, 0], message[a, source, 0] + penalty)
            continue
        for a in range(outer_count):
            for b in range(inner_count):
                message[a, target, b] = min(message[a, target, b], message[a, source, b] + penalty)


@compile_helper
def _scan_line(costs: Array, nodes: Array, label_shape: Array, penalty: float, decay: float, out: Array) -> None:
    """Pass a message along `nodes`, which index `costs` (nodes, labels), and add it to `out`."""
    message = np.zeros(costs.shape[1], np.float32)
    for node in nodes:
        cost, total, minimum = costs[node], out[node], float32(np.inf)
        for label in range(len(message)):
            total[label] += message[label]
            message[label] = decay * message[label] + cost[label]
        _propagate_minimum(message.reshape(1, label_shape[0], label_shape[1] * label_shape[2]), penalty)
        _propagate_minimum(message.reshape(label_shape[0], label_shape[1], label_shape[2]), penalty)
        _propagate_minimum(message.reshape(label_shape[0] * label_shape[1], label_shape[2], 1), penalty)
        for label in range(len(message)):
            minimum = min(minimum, message[label])
        for label in range(len(message)):
            message[label] -= minimum


@compile_kernel
def add_path_costs(
    line: int, costs: Array, lines: Array, label_shape: Array, penalty: float, decay: float, out: Array
) -> None:
    """Add the messages from both directions of one of `lines` (lines, nodes) to `out` (nodes, labels)."""
    for step in (1, -1):
        _scan_line(costs, lines[line, ::step], label_shape, float32(penalty), float32(decay), out)
