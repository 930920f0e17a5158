"""Intensity outliers and noise backgrounds, which must neither set the range nor attract the transform."""

import numpy as np
import pytest
from scipy import ndimage

import transmorph as tm
from tests.helpers.phantoms import compute_mean_error, create_head_phantom, sample_foreground_points, transform_header
from transmorph.geometry.grid import create_affine_matrix
from transmorph.preprocessing.pyramid import ImagePyramid

IMAGE, LABELS = create_head_phantom()
VALUES, INDICES = IMAGE.numpy(), np.moveaxis(np.indices(IMAGE.grid.shape), 0, -1)
TRANSLATION = tm.Affine(create_affine_matrix(offset=(5, -3, 2)))


def create_image(values):
    return tm.Image.from_array(values.astype(np.float32), IMAGE.grid.affine)


def create_ball(center, radius=4):
    return np.linalg.norm(INDICES - center, axis=-1) < radius


def create_noise(sigma, seed=0):
    return np.random.default_rng(seed).normal(0, sigma, VALUES.shape)


def simulate_mp2rage(average_count):
    """Return the mask of the head, and a ratio image that is noise around 500 outside it."""
    head = ndimage.binary_fill_holes(VALUES > 100)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (average_count, *VALUES.shape))
    return head, create_image(np.where(head, VALUES, 500 + 500 * np.cos(phases).mean(0)))


@pytest.mark.parametrize("value", [1e4, 1e7, -1e5])
@pytest.mark.parametrize(
    "is_outlier", [create_ball((20, 20, 18)), create_noise(1, seed=1) > 2.6], ids=["spot", "spikes"]
)
def test_outliers_do_not_set_range_and_have_no_weight(is_outlier, value):
    clean = VALUES + create_noise(10)
    image = create_image(np.where(is_outlier, value, clean))
    expected = create_image(clean).intensity_statistics[0][:2]
    np.testing.assert_allclose(image.intensity_statistics[0][:2], expected, atol=10)
    weight = ImagePyramid.from_image(image).weight[0, 0].numpy().T
    assert not weight[is_outlier].any()
    assert weight.mean() > 0.98


@pytest.mark.parametrize(
    "values",
    [
        1000 * create_ball((20, 20, 18)) + abs(create_noise(10)),
        1000 * create_ball((20, 20, 18)) + INDICES[..., 1] + create_noise(1),
        np.exp(-np.square((INDICES - 18) / 3).sum(-1)),
        0.01 * VALUES + 1000 * sum(create_ball((i, j, 18), 1.5) for i in (8, 16, 24, 32) for j in (10, 20, 30)),
    ],
    ids=["on noise", "on shading", "gaussian", "many beads"],
)
def test_small_bright_subject_is_not_an_outlier(values):
    assert create_image(values).intensity_statistics[0].inlier_range is None


def test_register_ignores_bright_outliers():
    fixed, moving = (
        create_image(np.where(create_ball(center), 1e5, VALUES)) for center in ((18, 20, 18), (23, 25, 18))
    )
    actual = tm.register(fixed, transform_header(moving, TRANSLATION.matrix)).transform
    assert compute_mean_error(actual, TRANSLATION, sample_foreground_points(LABELS)) < 1


@pytest.mark.parametrize("average_count", [1, 27])
def test_pyramid_removes_noise_background(average_count):
    head, image = simulate_mp2rage(average_count)
    is_removed = ImagePyramid.from_image(image).values[0, 0].numpy().T == 0
    assert is_removed[~head].mean() > 0.9
    assert is_removed[LABELS.numpy() > 0].mean() < 0.01


@pytest.mark.parametrize(
    "values",
    [VALUES + create_noise(300), create_noise(1), VALUES[10:30, 12:34, 9:27] + 0.0],
    ids=["additive noise", "only noise", "cropped tissue"],
)
def test_pyramid_keeps_ordinary_background(values):
    assert ImagePyramid.from_image(create_image(values)).padding_value is None


def test_affine_ignores_noise_background():
    moving = transform_header(simulate_mp2rage(1)[1], TRANSLATION.matrix)
    result = tm.register(IMAGE, moving, stages="affine")
    assert compute_mean_error(result.transform, TRANSLATION, sample_foreground_points(LABELS)) < 1
    assert result.verdict == "ok"
