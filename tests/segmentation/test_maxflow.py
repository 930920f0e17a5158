import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from transmorph.segmentation.maxflow import FlowNetwork


def create_grid_graph(shape, rng):
    """Create edges along each axis and one diagonal, with asymmetric capacities, some of them zero."""
    node_count = np.prod(shape)
    node_indices = np.pad(np.arange(node_count).reshape(shape), 1, constant_values=node_count)
    offsets = [sign * np.array(offset) for offset in ((1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)) for sign in (1, -1)]
    neighbors = np.stack([np.roll(node_indices, -offset, (0, 1, 2))[1:-1, 1:-1, 1:-1].ravel() for offset in offsets], 1)
    return neighbors, rng.integers(-5, 30, neighbors.shape).clip(0) * (neighbors < node_count)


def compute_scipy_source_set(neighbors, capacities, terminal_capacities):
    node_count = len(terminal_capacities)
    nodes, source, sink = (
        np.arange(node_count),
        np.full(node_count, node_count + 1),
        np.full(node_count, node_count + 2),
    )
    tails, heads = np.r_[nodes.repeat(neighbors.shape[1]), source, nodes], np.r_[neighbors.ravel(), nodes, sink]
    weights = np.r_[capacities.ravel(), terminal_capacities.clip(0), (-terminal_capacities).clip(0)].astype(np.int32)
    graph = sparse.csr_array((weights, (tails, heads)), shape=(node_count + 3, node_count + 3))
    residual = graph - maximum_flow(graph, node_count + 1, node_count + 2).flow
    residual.eliminate_zeros()
    return np.isin(nodes, breadth_first_order(residual, node_count + 1, return_predecessors=False))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("shape", [(1, 23, 31), (7, 9, 11), (1, 1, 2)])
def test_compute_min_cut_matches_scipy_across_updates(shape, seed):
    rng = np.random.default_rng(seed)
    neighbors, capacities = create_grid_graph(shape, rng)
    flow, node_count = FlowNetwork(neighbors, capacities), len(neighbors)
    # Sparse high terminal capacities give long augmenting paths, and dense low ones give short paths.
    terminal_capacities = (
        rng.integers(-900, 900, node_count) * (rng.random(node_count) < 0.05)
        if seed % 2
        else rng.integers(-40, 41, node_count)
    )
    for _ in range(4):
        expected = compute_scipy_source_set(neighbors, capacities, terminal_capacities)
        np.testing.assert_array_equal(flow.compute_min_cut(terminal_capacities), expected)
        terminal_capacities = np.where(
            rng.random(node_count) < 0.05, rng.integers(-300, 300, node_count), terminal_capacities
        )


def test_compute_min_cut_reuses_flow_after_small_update():
    rng = np.random.default_rng(0)
    flow, terminal_capacities = FlowNetwork(*create_grid_graph((1, 40, 50), rng)), rng.integers(-40, 41, 2000)
    flow.compute_min_cut(terminal_capacities)
    initial_path_count = flow.augmenting_path_count
    terminal_capacities[100:105] = 1000
    assert flow.compute_min_cut(terminal_capacities)[100:105].all()
    assert flow.augmenting_path_count < initial_path_count / 20
