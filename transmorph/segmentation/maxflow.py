"""Exact minimum cuts of grid graphs, by the Boykov-Kolmogorov max-flow algorithm.

Capacities are integers, so a cut is exactly minimal and independent of the initial flow.
"""

import numpy as np

from transmorph.ops.kernels import compile_serial_kernel

Array = np.ndarray
_FREE, _SOURCE, _SINK = 0, 1, -1
_ROOT, _ORPHAN = -1, -2  # Sentinels for the index of the edge to a node's parent.


class FlowNetwork:
    """A graph with N nodes of degree E, and the residual capacities after its last cut.

    Args:
        neighbors: (N, E) int32. Edge k of node p leads to `neighbors[p, k]`, whose edge `k ^ 1` is its reverse.
        capacities: (N, E) int32. A missing edge has the neighbour N and capacity 0.

    Attributes:
        augmenting_path_count: the number of augmenting paths in the last cut.
    """

    def __init__(self, neighbors: Array, capacities: Array) -> None:
        self._neighbors = np.ascontiguousarray(neighbors, np.int32)
        self._residual = np.vstack((capacities, np.zeros((1, capacities.shape[1]))), dtype=np.int32, casting="unsafe")
        self._excess = np.zeros(len(self._residual), np.int32)
        self._terminal_capacities = np.zeros(len(neighbors), np.int32)
        # Exceeds the total capacity of any node's edges, so it acts as infinity.
        self._max_terminal_capacity = int(self._residual.max()) * capacities.shape[1] + 1
        self.augmenting_path_count = 0

    def compute_min_cut(self, terminal_capacities: Array) -> Array:
        """Compute a minimum cut, routing only the change in terminal capacities since the last call (Kohli and Torr).

        Args:
            terminal_capacities: (N,) each node's capacity from the source minus its capacity to the sink.

        Returns:
            (N,) boolean: the smallest source set of any minimum cut.
        """
        limit = self._max_terminal_capacity
        terminal_capacities = terminal_capacities.clip(-limit, limit).astype(np.int32)
        self._excess[:-1] += terminal_capacities - self._terminal_capacities
        self._terminal_capacities = terminal_capacities
        node_count = len(self._excess)
        tree = np.sign(self._excess).astype(np.int8)
        parent, is_active = np.full(node_count, _ROOT, np.int8), np.zeros(node_count, bool)
        timestamp, depth, active_queue, orphans = np.zeros((4, node_count), np.int32)
        self.augmenting_path_count = _compute_max_flow(
            self._neighbors,
            self._residual,
            self._excess,
            tree,
            parent,
            timestamp,
            depth,
            active_queue,
            is_active,
            orphans,
        )
        return tree[:-1] == _SOURCE


@compile_serial_kernel
def _compute_max_flow(
    neighbors: Array,
    residual: Array,
    excess: Array,
    tree: Array,
    parent: Array,
    timestamp: Array,
    depth: Array,
    active_queue: Array,
    is_active: Array,
    orphans: Array,
) -> int:
    """Run the growth, augmentation and adoption stages until no augmenting path remains, and return the path count.

    It is one function because Numba updates every array's reference count at every call, which would double the time.
    `active_queue` and `orphans` are ring buffers. `depth` is a node's distance from its root when the path count was
    `timestamp`. p and q are adjacent nodes, and k is the index of the edge from p to q.
    """
    node_count, degree = len(excess), neighbors.shape[1]
    head = tail = path_count = 0
    for p in range(node_count - 1):
        if tree[p] != _FREE:
            active_queue[tail], is_active[p] = p, True
            tail += 1
    while head != tail:
        # Growth: extend the tree of the first active node until it meets the other tree.
        p, bridge_edge = active_queue[head], -1
        tree_id = tree[p]
        for k in range(degree if tree_id != _FREE else 0):
            q = neighbors[p, k]
            if tree[q] == tree_id or (residual[p, k] if tree_id == _SOURCE else residual[q, k ^ 1]) == 0:
                continue
            if tree[q] != _FREE:
                bridge_edge = k
                break
            tree[q], parent[q], timestamp[q], depth[q] = tree_id, k ^ 1, timestamp[p], depth[p] + 1
            if not is_active[q]:
                active_queue[tail], is_active[q] = q, True
                tail = tail + 1 if tail + 1 < node_count else 0
        if bridge_edge < 0:
            is_active[p] = False
            head = head + 1 if head + 1 < node_count else 0
            continue

        # Augmentation: push the bottleneck capacity along the path. Saturated edges create orphans.
        path_count += 1
        start, end = p, neighbors[p, bridge_edge]
        if tree_id == _SINK:
            start, end, bridge_edge = end, start, bridge_edge ^ 1
        bottleneck = residual[start, bridge_edge]
        for is_sink_half in range(2):
            p = end if is_sink_half else start
            while parent[p] != _ROOT:
                k = parent[p]
                q = neighbors[p, k]
                bottleneck = min(bottleneck, residual[p, k] if is_sink_half else residual[q, k ^ 1])
                p = q
            bottleneck = min(bottleneck, abs(excess[p]))
        residual[start, bridge_edge] -= bottleneck
        residual[end, bridge_edge ^ 1] += bottleneck
        orphan_head = orphan_tail = 0
        for is_sink_half in range(2):
            p, flow_to_parent = (end, bottleneck) if is_sink_half else (start, -bottleneck)
            while parent[p] != _ROOT:
                k = parent[p]
                q = neighbors[p, k]
                residual[p, k] -= flow_to_parent
                residual[q, k ^ 1] += flow_to_parent
                if (residual[p, k] if is_sink_half else residual[q, k ^ 1]) == 0:
                    orphans[orphan_tail], parent[p] = p, _ORPHAN
                    orphan_tail += 1
                p = q
            excess[p] += flow_to_parent
            if excess[p] == 0:
                orphans[orphan_tail], parent[p] = p, _ORPHAN
                orphan_tail += 1
        # Orphans nearest to the roots are processed first, so that they can adopt the others.
        for i in range(orphan_tail // 2):
            orphans[i], orphans[orphan_tail - 1 - i] = orphans[orphan_tail - 1 - i], orphans[i]

        # Adoption: give each orphan the valid parent of minimum depth, or free it.
        while orphan_head != orphan_tail:
            p = orphans[orphan_head]
            orphan_head = orphan_head + 1 if orphan_head + 1 < node_count else 0
            tree_id, best_edge, min_depth = tree[p], -1, node_count
            for k in range(degree):
                q = neighbors[p, k]
                if tree[q] != tree_id or (residual[q, k ^ 1] if tree_id == _SOURCE else residual[p, k]) == 0:
                    continue
                ancestor, distance = q, 0
                while timestamp[ancestor] != path_count and parent[ancestor] >= 0:
                    ancestor, distance = neighbors[ancestor, parent[ancestor]], distance + 1
                if parent[ancestor] == _ORPHAN:
                    continue
                distance += depth[ancestor] if parent[ancestor] != _ROOT else 0
                if distance < min_depth:
                    best_edge, min_depth = k, distance
                while q != ancestor:
                    timestamp[q], depth[q] = path_count, distance
                    q, distance = neighbors[q, parent[q]], distance - 1
            if best_edge >= 0:
                parent[p], timestamp[p], depth[p] = best_edge, path_count, min_depth + 1
                continue
            tree[p] = _FREE
            for k in range(degree):
                q = neighbors[p, k]
                if tree[q] != tree_id:
                    continue
                if not is_active[q] and (residual[q, k ^ 1] if tree_id == _SOURCE else residual[p, k]) > 0:
                    active_queue[tail], is_active[q] = q, True
                    tail = tail + 1 if tail + 1 < node_count else 0
                if parent[q] == k ^ 1:
                    orphans[orphan_tail], parent[q] = q, _ORPHAN
                    orphan_tail = orphan_tail + 1 if orphan_tail + 1 < node_count else 0
    return path_count
