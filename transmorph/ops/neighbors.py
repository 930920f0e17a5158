"""Nearest-neighbour search among scattered points."""

import torch
from torch import Tensor

from transmorph.ops.kernels import can_use_kernels

_QUERY_BATCH_SIZE = 2048  # Rows of the distance matrix that the reference implementation holds at a time.


def find_nearest_neighbors(points: Tensor, neighbor_count: int) -> Tensor:
    """Find the nearest neighbours of each point, excluding the point itself.

    Args:
        points: (N, D). Among coincident points, a point's index may appear in place of its duplicate's.
        neighbor_count: the number of neighbours per point.

    Returns:
        Indices (N, neighbor_count), by increasing distance.
    """
    points = points.detach().nan_to_num()
    if can_use_kernels(points):
        from scipy.spatial import KDTree

        array = points.numpy()
        _, indices = KDTree(array, balanced_tree=False).query(
            array, neighbor_count + 1, workers=torch.get_num_threads()
        )
        return torch.from_numpy(indices[:, 1:])
    # With a matrix product, small distances would be lost to rounding.
    batches = points.split(_QUERY_BATCH_SIZE)
    distances = (torch.cdist(batch, points, compute_mode="donot_use_mm_for_euclid_dist") for batch in batches)
    return torch.cat([rows.topk(neighbor_count + 1, largest=False).indices[:, 1:] for rows in distances])
