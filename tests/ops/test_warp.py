import numpy as np
import pytest
import torch
from scipy import linalg, ndimage

import transmorph as tm
from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.kernels import plain_forms
from transmorph.ops.warp import resize_displacement

SHAPES = [(9, 12, 7), (13, 10), (8, 9, 1)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("outside", "mode"), [(None, "nearest"), (-1000.0, "grid-constant")])
def test_warp_matches_scipy(shape, outside, mode):
    image, displacement = (
        create_random_tensor(2, 2, *shape),
        6 * create_random_tensor(2, len(shape), *shape, seed=1) - 3,
    )
    expected = ndimage.map_coordinates(
        image[1, 1].numpy(), np.indices(shape) + displacement[1].numpy(), order=1, mode=mode, cval=outside or 0
    )
    np.testing.assert_allclose(tm.warp(image, displacement, outside)[1, 1], expected, atol=2e-3 if outside else 1e-5)


@pytest.mark.parametrize("shape", [(4, 5, 3), (5, 4)])
def test_warp_passes_gradcheck_for_image_and_displacement(shape):
    image = create_random_tensor(1, 2, *shape, dtype=torch.float64).requires_grad_()
    displacement = (2 * create_random_tensor(1, len(shape), *shape, seed=1, dtype=torch.float64) - 1).requires_grad_()
    assert torch.autograd.gradcheck(tm.warp, (image, displacement))


def test_warp_preserves_precision_under_autocast():
    image, displacement = (
        create_random_tensor(1, 1, 4, 300, 5),
        create_random_tensor(1, 3, 4, 300, 5, seed=1).bfloat16(),
    )
    with plain_forms(), torch.autocast("cpu", torch.bfloat16):
        actual = tm.warp(image, displacement)
    torch.testing.assert_close(actual, tm.warp(image, displacement.float()), atol=1e-4, rtol=0)


def test_warp_nearest_preserves_label_ids_and_dtype():
    labels = torch.tensor([0, 614454277, 614454278], dtype=torch.int32).view(1, 1, 1, 3).repeat(2, 1, 2, 1)
    displacement = torch.zeros(2, 2, 2, 3)
    displacement[:, 1] = 0.7
    warped = tm.warp(labels, displacement, outside=0, interpolation="nearest")
    assert warped.dtype == torch.int32
    assert warped[1, 0, 0].tolist() == [614454277, 614454278, 0]


def test_warp_propagates_nan_and_clamps_infinite_displacement():
    displacement = torch.zeros(1, 3, 4, 4, 4)
    displacement[0, 0, 0, 0, :3] = torch.tensor([np.nan, np.inf, -1e30])
    warped = tm.warp(torch.ones(1, 1, 4, 4, 4), displacement).flatten()
    assert warped[0].isnan()
    assert (warped[2:] == 1).all()


def test_warp_reports_mismatched_shapes():
    with pytest.raises(tm.InputError, match=r"\(1, 1, 4, 5, 6\) and \(1, 3, 4, 5, 7\)"):
        tm.warp(torch.zeros(1, 1, 4, 5, 6), torch.zeros(1, 3, 4, 5, 7))


@pytest.mark.parametrize("shape", SHAPES)
def test_integrate_linear_field_matches_matrix_exponential(shape):
    ndim, points = len(shape), np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) // 2
    points = np.concatenate((points, np.ones((*shape, 1))), -1)
    # Two fields that rotate, scale and translate the border far outside the grid.
    generators = np.random.default_rng(0).uniform(-0.3, 0.3, (2, ndim + 1, ndim + 1)) * [*[1] * ndim, 10]
    generators[:, [*(length == 1 for length in shape), True]] = 0
    velocity, expected = (
        torch.tensor(np.einsum("bij,...j->bi...", matrices[:, :ndim], points)).float()
        for matrices in (generators, linalg.expm(generators) - np.eye(ndim + 1))
    )
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(tm.integrate(velocity), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(tm.integrate(velocity, 14), expected, atol=2e-4, rtol=0)


def test_integrate_passes_gradcheck_and_is_stable_under_noise():
    velocity = 4 * create_random_tensor(2, 2, 5, 4, dtype=torch.float64) - 2
    assert torch.autograd.gradcheck(lambda field: tm.integrate(field, 2), velocity.requires_grad_())
    assert tm.integrate(10 * create_random_tensor(1, 3, 12, 14, 13) - 5).abs().max() < 5.5


def test_resize_displacement_preserves_physical_length():
    resized = resize_displacement(torch.ones(1, 3, 4, 6, 8), (8, 6, 4))
    torch.testing.assert_close(resized[0, :, 3, 3, 3], torch.tensor([2.0, 1.0, 0.5]))
