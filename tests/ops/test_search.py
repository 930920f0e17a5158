import itertools

import numpy as np
import pytest
import torch

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.kernels import plain_forms
from transmorph.ops.search import aggregate_path_costs, compute_cost_volume


@pytest.mark.parametrize(("shape", "radii"), [((6, 5, 8), (1, 2, 3)), ((1, 7, 4), (0, 2, 1)), ((4, 6, 1), (2, 1, 0))])
def test_cost_volume_matches_definition(shape, radii):
    fixed, moving = (create_random_tensor(4, *shape, seed=seed) for seed in (0, 1))
    actual = compute_cost_volume(fixed, moving, radii)
    with plain_forms():
        torch.testing.assert_close(compute_cost_volume(fixed, moving, radii), actual)
    padded = np.pad(moving.numpy(), [(0, 0), *((radius, radius) for radius in radii)])
    for label in np.ndindex(*actual.shape[3:]):
        shifted = padded[(slice(None), *map(slice, label, np.add(label, shape)))]
        costs = (((shifted - fixed.numpy())[:-1] ** 2).sum(0) - 1) * shifted[-1] * fixed[-1].numpy()
        for node in np.ndindex(*actual.shape[:3]):
            expected = costs[tuple(slice(max(2 * index - 1, 0), 2 * index + 3) for index in node)].sum()
            assert actual[node + label].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("axis", range(3))
def test_path_cost_kernel_matches_reference(axis):
    costs = create_random_tensor(4, 5, 3, 3, 5, 7)
    with plain_forms():
        expected = aggregate_path_costs(costs, axis, 0.1, 0.9)
    torch.testing.assert_close(aggregate_path_costs(costs, axis, 0.1, 0.9), expected)


@pytest.mark.parametrize("seed", range(3))
def test_path_costs_find_global_optimum_of_chain(seed):
    costs, penalty = create_random_tensor(1, 4, 1, 2, 1, 3, seed=seed), 0.15
    chain = costs[0, :, 0].numpy()

    def compute_energy(labels):
        data_cost = sum(node[label] for node, label in zip(chain, labels, strict=True))
        return data_cost + penalty * np.abs(np.diff(labels, axis=0)).sum()

    expected = min(itertools.product(np.ndindex(2, 1, 3), repeat=4), key=compute_energy)
    actual = aggregate_path_costs(costs, 1, penalty, 1.0)[0, :, 0].flatten(1).argmin(1)
    assert actual.tolist() == [np.ravel_multi_index(label, (2, 1, 3)) for label in expected]
