"""Discrete matching: a cost volume over integer displacements (labels), and its semi-global aggregation."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.ops import cuda
from transmorph.ops.cpu import search_kernels
from transmorph.ops.kernels import allocate_buffer, can_use_kernels, can_use_triton


def compute_cost_volume(fixed: Tensor, moving: Tensor, radii: Sequence[int]) -> Tensor:
    """Compute the matching cost of every label at one node per 2 x 2 x 2 voxels.

    A voxel's cost is its squared feature distance minus 1, times both weights. So a voxel that has no weight or lies
    outside the volume costs as much as a distance of 1. A node sums the 4 x 4 x 4 voxels around its centre.

    Args:
        fixed: (C + 1, I, J, K), the features and then the weight.
        moving: the same for the moving image, on the same grid.
        radii: the largest displacement along each axis, in voxels.

    Returns:
        (ceil(I / 2), ceil(J / 2), ceil(K / 2), *(2 * radii + 1)). The central label is zero displacement.
    """
    shape, margins = np.array(fixed.shape[1:]), np.array(radii)
    block_shape, label_shape = (shape + 1) // 2 + 1, (2 * margins + 1).tolist()
    padded_shape = 2 * (block_shape + margins)

    def pad_volume(volume: Tensor, before: np.ndarray, new_shape: np.ndarray) -> Tensor:
        return functional.pad(volume, np.stack((before, new_shape - shape - before), 1)[::-1].ravel().tolist())

    moving, labels = pad_volume(moving, margins + 1, padded_shape), np.indices(label_shape).reshape(3, -1).T
    if can_use_kernels(fixed, moving):
        fixed = pad_volume(fixed, np.ones(3, int), np.array([2 * block_shape[0], *padded_shape[1:]]))
        offsets = np.ravel_multi_index(tuple(labels.T), tuple(padded_shape))
        costs = allocate_buffer(*block_shape.tolist(), len(labels))
        features = (volume.contiguous().flatten(1) for volume in (fixed, moving))
        search_kernels.compute_block_costs(len(costs), *features, offsets, int(padded_shape[2]), costs)
    elif can_use_triton(fixed, moving):
        fixed = pad_volume(fixed, np.ones(3, int), 2 * block_shape)
        costs = cuda.search.compute_block_costs(fixed, moving, label_shape)
    else:
        fixed = pad_volume(fixed, np.ones(3, int), 2 * block_shape)
        windows = moving.unfold(3, fixed.shape[3], 1).movedim(3, 1)
        rows = []
        for i, j in np.ndindex(*label_shape[:2]):
            shifted = windows[:, :, i : i + fixed.shape[1], j : j + fixed.shape[2]]
            voxel_costs = ((shifted[:-1] - fixed[:-1, None]).square().sum(0) - 1) * shifted[-1] * fixed[-1]
            rows.append(functional.avg_pool3d(voxel_costs, 2, divisor_override=1).movedim(0, 3))
        costs = torch.cat(rows, 3)
    for axis, length in enumerate(costs.shape[:3]):
        costs = costs.narrow(axis, 0, length - 1) + costs.narrow(axis, 1, length - 1)
    return costs.unflatten(3, label_shape)


def aggregate_path_costs(costs: Tensor, axis: int, penalty: float, decay: float) -> Tensor:
    """Add the costs of the cheapest paths that reach each node and label from both ends of an axis.

    This is one axis of semi-global matching (Hirschmüller, 2008). The penalty is linear in the change of label, so a
    discontinuity costs no more than a gradual change of the same size.

    Args:
        costs: (I, J, K, *label shape).
        axis: the axis of the paths, from 0 to 2.
        penalty: the cost per unit of L1 distance between the labels of adjacent nodes.
        decay: the factor on a path's cost at each node, from 0 to 1.

    Returns:
        The aggregated costs, of the same shape.
    """
    total, length = costs.clone(memory_format=torch.contiguous_format), costs.shape[axis]
    if can_use_kernels(costs):
        nodes = np.arange(costs.shape[:3].numel()).reshape(costs.shape[:3])
        lines = np.ascontiguousarray(np.moveaxis(nodes, axis, 2).reshape(-1, length))
        flat_costs, label_shape = costs.contiguous().view(nodes.size, -1), np.array(costs.shape[3:])
        flat_total = total.view(nodes.size, -1)
        search_kernels.add_path_costs(len(lines), flat_costs, lines, label_shape, penalty, decay, flat_total)
        return total
    if can_use_triton(costs):
        cuda.search.add_path_costs(total, costs, axis, penalty, decay)
        return total
    label_axes = (2, 3, 4)
    for indices in (range(length), reversed(range(length))):
        message = torch.zeros_like(costs.select(axis, 0))
        for index in indices:
            total.select(axis, index).add_(message)
            message = decay * message + costs.select(axis, index)
            for planes in map(message.unbind, label_axes):
                for source, target in (*itertools.pairwise(planes), *itertools.pairwise(planes[::-1])):
                    target.clamp_(max=source + penalty)
            message -= message.amin(label_axes, keepdim=True)
    return total
