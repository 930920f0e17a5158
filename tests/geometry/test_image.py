import numpy as np
import pytest
import torch

import transmorph as tm
from tests.helpers.phantoms import create_head_phantom, create_oblique_grid, replace_data
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.preprocessing.pyramid import ImagePyramid


def create_background_cases():
    rng = np.random.default_rng(0)
    body = create_head_phantom()[0].numpy()
    ct = np.where(body > 0, body - 300, rng.normal(-1000, 5, body.shape))
    padded, crop = ct.copy(), np.full(body.shape, 40.0)
    padded[:4], crop[10:20, 10:20, 10:20] = -3024, -1000
    return {
        "mri": (body, 0),
        "ct": (ct, -1000),
        "ct with scanner padding": (padded, -1000),
        "ct phantom of two values": (np.where(body > 0, 0.0, -1000), -1000),
        "cropped ct with tissue on the border": (crop, -1000),
        "signed map": (np.where(body > 0, body - 500, 0), 0),
        "bright field": (255 - body / 4, 255),
    }


@pytest.mark.parametrize("name", create_background_cases())
def test_resample_fills_outside_with_background(name):
    values, background = create_background_cases()[name]
    image = tm.Image.from_array(values, np.eye(4))
    outside = tm.resample(image, image.grid, tm.Affine(create_affine_matrix(offset=(500, 0, 0))))
    np.testing.assert_allclose(outside.numpy(), background, atol=20 if background < 0 else 0)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float64])
def test_resample_labels_preserves_dtype_and_ids(dtype):
    grid = create_oblique_grid()
    ids = np.random.default_rng(0).choice([0, 3, 614454277, 614454278], grid.shape).astype(dtype)
    translation = tm.Affine(create_affine_matrix(offset=0.9 * grid.affine[:3, 0]))
    actual = tm.resample(tm.Image.from_array(ids, grid.affine), grid, translation, labels=True).numpy()
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, np.concatenate((ids[1:], 0 * ids[:1])))


def test_pyramid_normalization_ignores_outlier_and_nans():
    image = create_head_phantom()[0]
    corrupted = image.data.clone()
    corrupted[0, 20, 20, 20], corrupted[0, 21, 20:24, 20] = 1e9, np.nan
    expected, actual = ImagePyramid.from_image(image), ImagePyramid.from_image(replace_data(image, corrupted))
    assert ((actual.values - expected.values).abs() > 0.01).sum() <= 5
    assert (actual.weight == 0).sum() == 4


def test_pyramid_levels_exclude_masked_values():
    image = create_head_phantom()[0]
    mask = torch.ones_like(image.data)
    mask[:, 18:22, 20:25, 15:20] = 0
    pyramids = [
        ImagePyramid.from_image(
            replace_data(image, image.data.masked_fill(mask == 0, fill_value)),
            replace_data(image, mask),
            None,
            (0, 1000),
        )
        for fill_value in (0, 900)
    ]
    torch.testing.assert_close(pyramids[0].get_level(16).values, pyramids[1].get_level(16).values)


@pytest.mark.parametrize("value", [0.0, 7.0, np.nan])
def test_pyramid_rejects_blank_image(value):
    with pytest.raises(tm.InputError, match=r"scan\.nii: the image is blank"):
        ImagePyramid.from_image(tm.Image.from_array(np.full((5, 6, 7), value), np.eye(4), "scan.nii"))


def test_resample_preserves_colour_and_time_step():
    image = tm.Image(torch.rand(3, 5, 6, 1), tm.Grid((5, 6, 1), np.eye(4)), "rgb", time_step=2.0, colour=True)
    actual = tm.resample(image, image.grid.resized((4, 4, 1)))
    assert (actual.name, actual.time_step, actual.colour, actual.data.shape) == ("rgb", 2.0, True, (3, 4, 4, 1))


def test_grid_properties_return_copies():
    grid = Grid((4, 6, 1), np.eye(4))
    for array in (grid.centre, grid.extent, grid.normal):
        array += 10
    grid.axes.clear()
    np.testing.assert_array_equal([grid.centre, grid.extent, grid.normal], [(1.5, 2.5, 0), (4, 6, 1), (0, 0, 1)])
    assert grid.axes == [0, 1]


@pytest.mark.parametrize("spacing_mm", [0.7, 1.0, 3.0])
def test_coarsened_is_idempotent(spacing_mm):
    for axis_length in range(20, 300):
        grid = Grid((1, 40, axis_length), create_affine_matrix(spacing_mm)).coarsened(4 * spacing_mm)
        assert grid.coarsened(4 * spacing_mm).shape == grid.shape
