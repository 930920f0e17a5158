import itertools

import numpy as np
import pytest
import torch

from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_oblique_grid, replace_data
from tests.helpers.training import reorient_image
from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.intensity import IntensityStatistics
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.preprocessing.network_input import NetworkPreprocessor

MRI, CT = IntensityStatistics(0, 900, 0, None), IntensityStatistics(-1000, 1200, -1000, None)


def test_fit_selects_most_frequent_orientation_and_median_spacing():
    lps = [Grid((8, 9, 10), create_affine_matrix((-1, -2, depth))) for depth in (3, 9)]
    permuted = Grid((8, 9, 10), create_affine_matrix((1, 2, 4))).permute_axes((2, 0, 1))
    assert NetworkPreprocessor.fit([permuted, *lps], [MRI] * 3) == NetworkPreprocessor((1, 2, 4), "LPS")
    assert NetworkPreprocessor.fit(lps, [MRI] * 2, "SAR") == NetworkPreprocessor((6, 2, 1), "SAR")


def test_fit_sets_intensity_range_only_for_ct():
    assert NetworkPreprocessor.fit([create_axis_aligned_grid()] * 2, [CT, CT]).intensity_range == (-1000, 1200)
    assert NetworkPreprocessor.fit([create_axis_aligned_grid()] * 2, [CT, MRI]).intensity_range is None


@pytest.mark.parametrize(
    "grid",
    [
        create_oblique_grid(),
        Grid((8, 9, 10), create_affine_matrix(create_rotation_matrix(np.array([0, 0, np.pi / 4])))),
        *map(create_axis_aligned_grid, [(8, 9, 1), (8, 1, 9), (1, 8, 9)]),
    ],
)
def test_network_grid_is_independent_of_storage_order(grid):
    preprocessor = NetworkPreprocessor((1.5,) * grid.ndim, "LAS"[: grid.ndim])
    image = Image(torch.zeros(1, *grid.shape), grid)
    expected = preprocessor.compute_network_grid(grid)
    np.testing.assert_allclose(expected.centre, grid.centre, atol=1e-9)
    np.testing.assert_allclose(sorted(expected.extent), sorted(grid.extent))
    for order, flips in itertools.product(itertools.permutations(range(3)), [(0,), (1, 2), (0, 1, 2)]):
        actual = preprocessor.compute_network_grid(reorient_image(image, order, flips).grid)
        np.testing.assert_allclose(actual.affine[:, -1 - grid.ndim :], expected.affine[:, -1 - grid.ndim :], atol=1e-9)


def test_normalization_depends_on_gain_only_with_intensity_range():
    image = create_head_phantom(create_axis_aligned_grid((12, 14, 10)))[0]
    scaled = replace_data(image, image.data / 2)
    adaptive, calibrated = NetworkPreprocessor((4, 4, 4), "RAS"), NetworkPreprocessor((4, 4, 4), "RAS", (0, 2000))
    torch.testing.assert_close(adaptive.build_pyramid(scaled).values, adaptive.build_pyramid(image).values)
    torch.testing.assert_close(calibrated.build_pyramid(scaled).values, calibrated.build_pyramid(image).values / 2)


def test_build_pyramid_downsamples_fine_image():
    image = create_head_phantom(create_axis_aligned_grid((16, 16, 16)))[0]
    assert NetworkPreprocessor((8, 8, 8), "RAS").build_pyramid(image).grid.shape == (8, 8, 8)


@pytest.mark.parametrize(
    "arguments",
    [((1, 1), "RAS"), ((1, 1), "RL"), ((1, 1), "XY"), ((1, np.nan), "RA"), ((1,), "R"), ((1, 1), "RA", (2, 2))],
)
def test_preprocessor_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError, match="must"):
        NetworkPreprocessor(*arguments)
