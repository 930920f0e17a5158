"""The voxel graph of an image, with contrast-sensitive edge capacities."""

import numpy as np

from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.maxflow import FlowNetwork

Array = np.ndarray
_CAPACITY_PER_NAT = 256  # Capacities are integers.
_MIN_AFFINITY = 0.01  # Penalizes boundary length even at the highest contrast.


def _create_neighbor_offsets(image: SegmentationInput) -> Array:
    """Return (E, 3) offsets, each followed by its negative: 8-connectivity in 2-D, 6-connectivity in 3-D."""
    axes = np.eye(3, dtype=int)[image.grid.axes]
    forward_offsets = [*axes, axes[0] + axes[1], axes[0] - axes[1]] if len(axes) == 2 else axes
    return np.array([sign * offset for offset in forward_offsets for sign in (1, -1)])


def compute_neighbor_indices(image: SegmentationInput, nodes: Array) -> Array:
    """Compute the flat indices of each voxel's E neighbours.

    Args:
        image: defines the grid.
        nodes: (N,) flat voxel indices.

    Returns:
        (E, N) int32 indices. A neighbour outside the image is replaced by the voxel itself.
    """
    coordinates, offsets = np.unravel_index(nodes, image.shape), _create_neighbor_offsets(image)
    strides = np.array([image.shape[1] * image.shape[2], image.shape[2], 1])
    neighbors = np.empty((len(offsets), len(nodes)), np.int32)
    for k, offset in enumerate(offsets):
        in_bounds = [coordinates[i] != (image.shape[i] - 1 if offset[i] > 0 else 0) for i in np.flatnonzero(offset)]
        neighbors[k] = nodes + (in_bounds[0] & in_bounds[-1]) * (offset @ strides)
    return neighbors


def compute_edge_lengths(image: SegmentationInput) -> Array:
    """Return the distances (E,) from a voxel of `image` to its neighbours, in units of the minimum spacing."""
    return np.linalg.norm(_create_neighbor_offsets(image) * image.relative_spacing, axis=1)


class VoxelGraph:
    """A binary labelling problem on the voxel grid, solved by a minimum cut.

    The energy is the data term plus `smoothness * exp(-d² / 2 mean(d²)) / length` for each cut edge, where d is the
    difference between the values at its ends.

    Args:
        image: the normalized image.
        smoothness: the weight of the boundary term, in nats.
        free_mask: (I, J, K) voxels to label; by default all.
        fixed_labels: (I, J, K) boolean labels of the other voxels; by default background.

    Attributes:
        nodes: (N,) flat indices of the free voxels.
        colors: (C, N) their values.
        flow: the flow network, which keeps its flow between cuts.
    """

    def __init__(
        self,
        image: SegmentationInput,
        smoothness: float,
        free_mask: Array | None = None,
        fixed_labels: Array | None = None,
    ) -> None:
        voxel_count, values = image.grid.voxel_count, image.values.reshape(len(image.values), -1)
        self.nodes = np.arange(voxel_count) if free_mask is None else np.flatnonzero(free_mask)
        self.colors = values if free_mask is None else values.take(self.nodes, axis=1)
        self._fixed_labels = np.zeros(image.shape, bool) if fixed_labels is None else fixed_labels
        node_count = len(self.nodes)
        voxel_to_node = np.full(voxel_count, node_count, np.int32)
        voxel_to_node[self.nodes] = np.arange(node_count)
        neighbor_voxels = compute_neighbor_indices(image, self.nodes)
        neighbors, capacities = np.empty((2, *neighbor_voxels.shape), np.int32)
        self._terminal_bias = np.zeros(node_count, np.int32)  # An edge to a fixed voxel acts as a terminal edge.
        for k, (voxels, length) in enumerate(zip(neighbor_voxels, compute_edge_lengths(image).tolist(), strict=True)):
            squared_differences = np.square(values.take(voxels, axis=1) - self.colors).sum(0)
            exponents = np.maximum(squared_differences * (-0.5 / image.mean_squared_difference), -30)
            in_bounds = voxels != self.nodes
            capacities[k] = (np.exp(exponents) + _MIN_AFFINITY) * (smoothness * _CAPACITY_PER_NAT / length) * in_bounds
            neighbors[k] = np.where(in_bounds, voxel_to_node.take(voxels), node_count)
            boundary_nodes = np.flatnonzero(neighbors[k] == node_count)
            signs = np.where(self._fixed_labels.take(voxels[boundary_nodes]), 1, -1)
            self._terminal_bias[boundary_nodes] += capacities[k, boundary_nodes] * signs
            capacities[k, boundary_nodes] = 0
        self.flow = FlowNetwork(neighbors.T, np.ascontiguousarray(capacities.T))

    def compute_min_cut(self, log_odds: Array) -> Array:
        """Compute the labelling of minimum energy.

        Args:
            log_odds: (N,) foreground log odds of the nodes, in nats. Infinite values are hard constraints.

        Returns:
            The boolean foreground mask (I, J, K).
        """
        terminal_capacities = np.rint(log_odds * _CAPACITY_PER_NAT).clip(-1e8, 1e8) + self._terminal_bias
        mask = self._fixed_labels.copy()
        mask.put(self.nodes, self.flow.compute_min_cut(terminal_capacities))
        return mask
