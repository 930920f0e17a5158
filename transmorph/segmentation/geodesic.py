"""Geodesic distance transforms on the voxel graph."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from transmorph.segmentation.graph import compute_edge_lengths, compute_neighbor_indices
from transmorph.segmentation.input import SegmentationInput

Array = np.ndarray


class GeodesicGraph:
    """The graph that connects each of an image's N voxels to its E neighbours.

    Args:
        image: defines the grid.

    Attributes:
        edge_lengths: (E, 1), as fractions of the image's edge length.
    """

    def __init__(self, image: SegmentationInput) -> None:
        self._neighbors, self._shape = compute_neighbor_indices(image, np.arange(image.grid.voxel_count)), image.shape
        self.edge_lengths = compute_edge_lengths(image)[:, None] / (image.grid.edge_length_mm / image.grid.min_spacing)

    def compute_edge_differences(self, values: Array) -> Array:
        """Compute the Euclidean distance between the values at the two ends of each edge.

        Args:
            values: (C, I, J, K).

        Returns:
            (E, N) distances.
        """
        channels = values.reshape(len(values), -1)
        return np.sqrt(sum(np.square(channel.take(self._neighbors) - channel) for channel in channels))

    def compute_distances(self, costs: Array, *source_masks: Array) -> list[Array]:
        """Compute shortest-path distances by Dijkstra's algorithm.

        Args:
            costs: the edge costs, broadcastable to (E, N).
            source_masks: boolean (I, J, K) sets of source voxels.

        Returns:
            For each mask, the distance (I, J, K) to its nearest voxel.
        """
        degree, node_count = self._neighbors.shape
        weights = np.broadcast_to(costs, (degree, node_count)).T.ravel().astype(np.float64)
        row_starts = np.arange(node_count + 1, dtype=np.int32) * degree
        graph = sparse.csr_array((weights, self._neighbors.T.ravel(), row_starts), shape=(node_count, node_count))
        return [
            dijkstra(graph, indices=np.flatnonzero(mask), min_only=True).reshape(self._shape) for mask in source_masks
        ]
