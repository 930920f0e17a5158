import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.histogram import compute_continuous_histogram, compute_partial_volume_histogram

BINS = 6


@pytest.mark.parametrize("shape", [(5, 7, 6), (1, 7, 6)])
def test_partial_volume_histogram_matches_interpolated_bin_masks(shape):
    fixed, moving = create_random_tensor(2, 50), create_random_tensor(2, *shape, seed=1)
    weight = create_random_tensor(50, seed=2)
    points = create_random_tensor(3, 50, seed=3) * (torch.tensor(shape)[:, None] + 1) - 1
    fixed_masks, moving_masks = (np.eye(BINS)[(image[1].numpy() * BINS).astype(int)] for image in (fixed, moving))
    fractions = [
        ndimage.map_coordinates(moving_masks[..., index], points.numpy(), order=1, mode="nearest")
        for index in range(BINS)
    ]
    expected = (fixed_masks.T * weight.numpy()) @ np.transpose(fractions)
    actual = compute_partial_volume_histogram(fixed, moving, points, weight, BINS)[1]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_partial_volume_histogram_passes_gradcheck():
    points = (3 * create_random_tensor(3, 8, dtype=torch.float64)).requires_grad_()
    fixed, moving = create_random_tensor(1, 8), create_random_tensor(1, 4, 4, 4)
    weight = create_random_tensor(8, dtype=torch.float64)
    assert torch.autograd.gradcheck(compute_partial_volume_histogram, (fixed, moving, points, weight, 4))


@pytest.mark.parametrize("vertex_count", [3, 4])
def test_continuous_histogram_matches_monte_carlo_integration(vertex_count):
    fixed, warped = (create_random_tensor(1, vertex_count, 2000, seed=seed) for seed in (0, 1))
    weight = create_random_tensor(2000, seed=2)
    barycentric = np.random.default_rng(0).dirichlet(np.ones(vertex_count), (2000, 300))
    values = [np.einsum("npv,vn->np", barycentric, image[0]).ravel() for image in (fixed, warped)]
    expected = np.histogram2d(*values, BINS, [(0, 1)] * 2, weights=np.repeat(weight.numpy(), 300) / 300)[0]
    actual = compute_continuous_histogram(fixed, warped, weight, BINS)[0].numpy()
    assert np.abs(actual - expected).sum() < 0.04 * expected.sum()
