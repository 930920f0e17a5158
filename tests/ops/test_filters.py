import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.filter import compute_box_maximum, compute_box_mean, smooth_gaussian
from transmorph.ops.resize import resize_antialiased


@pytest.mark.parametrize("shape", [(11, 14, 9), (3, 1, 20)])
def test_gaussian_and_box_filters_match_scipy(shape):
    volume = create_random_tensor(1, 1, *shape)
    smoothed = ndimage.gaussian_filter(volume[0, 0], (2.5, 0.6, 1.2), mode="nearest", truncate=3)
    np.testing.assert_allclose(smooth_gaussian(volume, (2.5, 0.6, 1.2))[0, 0], smoothed, atol=1e-6)
    mean = ndimage.uniform_filter(volume[0, 0], (3, 1, 7), mode="nearest")
    np.testing.assert_allclose(compute_box_mean(volume, (1, 0, 3))[0, 0], mean, atol=1e-6)


def test_box_maximum_matches_scipy():
    volume = create_random_tensor(1, 1, 9, 7, 3)
    expected = ndimage.maximum_filter(volume[0, 0].numpy(), (5, 1, 9), mode="nearest")
    np.testing.assert_array_equal(compute_box_maximum(volume, (2, 0, 4))[0, 0], expected)


def test_resize_upsampling_matches_trilinear_interpolation():
    volume = create_random_tensor(2, 2, 5, 6, 4)
    torch.testing.assert_close(
        resize_antialiased(volume, (9, 6, 11)), functional.interpolate(volume, (9, 6, 11), mode="trilinear")
    )


def test_resize_downsampling_preserves_linear_signal_without_aliasing():
    ramp = torch.arange(90.0).expand(1, 1, 2, 90)
    torch.testing.assert_close(resize_antialiased(ramp, (2, 30))[0, 0, 0, 2:-2], torch.arange(1.0, 90, 3)[2:-2])
    assert (resize_antialiased(ramp % 2, (2, 30))[..., 2:-2] - 0.5).abs().max() < 0.01


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("new_length", [61, 333, 700])
def test_resize_of_long_axis_matches_scipy(axis, new_length):
    old_length, shape, new_shape = 401, [3, 4, 5], [3, 4, 5]
    shape[axis], new_shape[axis] = old_length, new_length
    volume, sigma = create_random_tensor(2, 1, *shape), 0.4 * max((old_length / new_length) ** 2 - 1, 1e-9) ** 0.5
    smoothed = ndimage.gaussian_filter1d(volume, sigma, 2 + axis, mode="nearest", radius=int(3 * sigma + 1))
    expected = ndimage.zoom(
        smoothed, np.divide((2, 1, *new_shape), volume.shape), order=1, mode="nearest", grid_mode=True
    )
    np.testing.assert_allclose(resize_antialiased(volume, new_shape), expected, atol=1e-5)
    np.testing.assert_allclose(resize_antialiased(volume.requires_grad_(), new_shape).detach(), expected, atol=1e-5)


def test_jacobian_determinant_of_linear_field_matches_matrix_determinant():
    matrix = np.random.default_rng(0).normal(size=(3, 3)) / 3
    displacement = torch.tensor(np.einsum("ab,b...->a...", matrix, np.indices((5, 6, 4)))).float()[None]
    np.testing.assert_allclose(compute_jacobian_determinant(displacement), np.linalg.det(np.eye(3) + matrix), atol=1e-5)


def test_resize_supports_meta_tensors():
    assert resize_antialiased(torch.empty(1, 1, 4, 5, 6, device="meta"), (8, 5, 3)).shape == (1, 1, 8, 5, 3)
