"""The contrast-invariant descriptors, and the multimodal registrations that depend on them."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    sample_foreground_points,
    transform_header,
)
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.preprocessing.descriptors import compute_descriptor_pair, equalize_histogram
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.linear.local_fit import fit_descriptors_locally
from transmorph.stage import ImagePair


def create_pyramid(values, grid):
    return ImagePyramid(torch.from_numpy(values).float().view(1, 1, *grid.shape), None, grid)


@pytest.mark.parametrize("background", [0.0, 1.0])
def test_equalize_histogram_matches_foreground_ranks(background):
    grid, rng = create_axis_aligned_grid((30, 32, 28)), np.random.default_rng(0)
    is_foreground = rng.random(grid.shape) < 0.3
    values = np.where(is_foreground, rng.normal(0.5, 0.1, grid.shape).clip(0.1, 0.9), background)
    actual = equalize_histogram(create_pyramid(values, grid), background).values[0, 0].numpy()[is_foreground]
    expected = 0.8 * stats.rankdata(values[is_foreground]) / is_foreground.sum() + 0.2 * values[is_foreground]
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("shape", [(24, 26, 22), (40, 44, 1)])
def test_descriptors_of_ramp_are_outer_product_for_any_gain(shape):
    grid = create_axis_aligned_grid(shape, np.array([1.0, 2.0, 3.0]))
    x, y, z = direction = np.array([2, -1, 2]) / 3 if shape[2] > 1 else np.array([0.6, -0.8, 0])
    ramp = 0.01 * np.tensordot(direction * grid.spacing, np.indices(shape), 1)
    pyramids = create_pyramid(ramp, grid), create_pyramid(1 - 0.2 * ramp, grid)
    expected = [x * x, y * y, 2**0.5 * x * y]
    if shape[2] > 1:
        expected = [x * x, y * y, z * z, 2**0.5 * x * y, 2**0.5 * x * z, 2**0.5 * y * z]
    for descriptors in compute_descriptor_pair(*pyramids, tm.Affine(), grid.coarsened(4)):
        actual = descriptors.values[0].flatten(1).T
        np.testing.assert_allclose(actual, np.broadcast_to(np.divide(expected, 1.3), actual.shape), atol=1e-3)


def test_default_recovers_large_deformation_of_soft_tissue_in_ct():
    grid, rng = create_axis_aligned_grid((48, 52, 44), 3.5), np.random.default_rng(0)
    image, labels = create_head_phantom(grid)
    hounsfield = np.where(ndimage.binary_dilation(labels.numpy(), iterations=5), 0, -1000.0)
    hounsfield += np.array([0, 60, -90, 20])[labels.numpy()] + 1500 * ((image.numpy() > 500) & (labels.numpy() == 0))
    ct = tm.Image.from_array(ndimage.gaussian_filter(hounsfield, 0.6) + rng.normal(0, 5, grid.shape), grid.affine)
    expected, points = create_random_field(grid, rng, 12, 60), sample_foreground_points(labels)
    actual = tm.register(tm.resample(image, grid, expected), ct, stages="dense").transform
    errors = [compute_mean_error(transform, expected, points) for transform in (actual, tm.Affine())]
    assert errors[0] < 0.5 * errors[1], errors


def test_local_fit_aligns_sector_of_echoes():
    """As in ultrasound, tissue boundaries are bright under speckle, and the field of view is a cone."""
    grid, rng = create_axis_aligned_grid((44, 46, 42), 1.5), np.random.default_rng(0)
    tissue = np.tanh(8 * ndimage.gaussian_filter(rng.normal(size=grid.shape), 3) / 0.1)
    echoes = 0.2 + 0.05 * tissue + ndimage.gaussian_gradient_magnitude(tissue, 1)
    i, j, k = np.indices(grid.shape)
    is_inside = (np.hypot(i - 22, j - 23) < 0.45 * k + 4) & (k > 3) & (k < 38)
    ultrasound = tm.Image.from_array(echoes * rng.rayleigh(size=grid.shape) * is_inside, grid.affine)
    expected = create_random_affine(grid, rng, 3, 4)
    moving = transform_header(tm.Image.from_array(tissue + 3, grid.affine), expected.matrix)
    actual = fit_descriptors_locally(ImagePair(ultrasound, moving), tm.Affine(), "rigid")
    points = sample_foreground_points(tm.Image.from_array(is_inside, grid.affine))
    errors = [compute_mean_error(transform, expected, points) for transform in (actual, tm.Affine())]
    assert errors[0] < 0.5 * errors[1], errors
