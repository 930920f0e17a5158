"""The linear stages and their multi-start search."""

import numpy as np
import pytest

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_random_tensor,
    remap_intensities,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine

IMAGE, LABELS = create_head_phantom()
POINTS = sample_foreground_points(LABELS)
SLICE_IMAGE, SLICE_LABELS = create_head_phantom(create_axis_aligned_grid((90, 110, 1), 2.0))
SLICE_POINTS = sample_foreground_points(SLICE_LABELS)


def perturb_header(image, seed, degrees=30, translation_mm=50, scale=0.0):
    """Return the image with a randomly transformed header, and that transform."""
    transform = create_random_affine(image.grid, np.random.default_rng(seed), degrees, translation_mm, scale)
    return transform_header(image, transform.matrix), transform


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("change_contrast", [lambda image: image, remap_intensities])
def test_rigid_recovers_30_degrees_and_50_mm(change_contrast, seed):
    moving, expected = perturb_header(change_contrast(IMAGE), seed)
    actual = tm.register(IMAGE, moving, stages="rigid").transform
    assert compute_mean_error(actual, expected, POINTS) < 0.6
    np.testing.assert_allclose(actual.matrix[:3, :3] @ actual.matrix[:3, :3].T, np.eye(3), atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_affine_recovers_scale(seed):
    moving, expected = perturb_header(IMAGE, seed, scale=0.15)
    assert compute_mean_error(tm.register(IMAGE, moving, stages="affine").transform, expected, POINTS) < 0.6


@pytest.mark.parametrize("metric", ["lncc", "mi", "mse", "mind", tm.losses.LocalNCC(7)])
def test_rigid_converges_with_metric(metric):
    moving, expected = perturb_header(IMAGE, seed=0, degrees=10, translation_mm=20)
    assert compute_mean_error(tm.register(IMAGE, moving, stages="rigid", metric=metric).transform, expected, POINTS) < 1


@pytest.mark.parametrize("stage", ["rigid", "affine"])
def test_linear_preserves_correct_header_alignment(stage):
    slab = tm.resample(remap_intensities(IMAGE), IMAGE.grid.get_subgrid((0, 0, 18), (40, 46, 8)))
    slab_points = POINTS[abs(POINTS[:, 2] - 16) < 16]
    assert compute_mean_error(tm.register(IMAGE, IMAGE, stages=stage).transform, tm.Affine(), POINTS) < 0.02
    assert compute_mean_error(tm.register(IMAGE, slab, stages=stage).transform, tm.Affine(), slab_points) < 0.5


@pytest.mark.parametrize("is_swapped", [False, True])
def test_affine_does_not_scale_stripped_brain_to_skull(is_swapped):
    brain = create_head_phantom(with_skull=False)[0]
    moving, expected = perturb_header(brain, seed=1, degrees=15, translation_mm=30, scale=0.05)
    actual = tm.register(*(IMAGE, moving)[:: -1 if is_swapped else 1], stages="affine").transform
    # The skull is 10 mm outside the brain.
    assert compute_mean_error(actual.inverse() if is_swapped else actual, expected, POINTS) < 4


@pytest.mark.parametrize("shape", [(90, 110, 1), (90, 1, 110)])
def test_affine_registers_slice_in_plane(shape):
    image, labels = create_head_phantom(create_axis_aligned_grid(shape, 2.0))
    moving, expected = perturb_header(image, seed=0, scale=0.1)
    actual = tm.register(image, moving, stages="affine").transform
    assert compute_mean_error(actual, expected, sample_foreground_points(labels)) < 0.3


def test_register_aligns_slices_in_different_planes():
    coronal = transform_header(SLICE_IMAGE, np.array([[1, 0, 0, 5], [0, 0, -1, 30], [0, 1, 0, 0], [0, 0, 0, 1.0]]))
    result = tm.register(SLICE_IMAGE, coronal)
    np.testing.assert_allclose(result.warped.numpy(), SLICE_IMAGE.numpy(), atol=40)
    assert result.metrics["after"]["folded_grid_pct"] == 0


def test_initial_transform_extends_capture_range():
    moving, expected = perturb_header(IMAGE, seed=0, degrees=170, translation_mm=20)
    initial_transform = create_random_affine(IMAGE.grid, np.random.default_rng(1), 4, 4).then(expected)
    actual = tm.register(IMAGE, moving, stages="rigid", initial=initial_transform).transform
    assert compute_mean_error(actual, expected, POINTS) < 0.5


def test_rigid_is_invariant_to_axis_order():
    moving, expected = perturb_header(IMAGE, seed=2)
    grid = IMAGE.grid.permute_axes((2, 0, 1))
    mirrored_grid = Grid(grid.shape, grid.get_subgrid((grid.shape[0] - 1, 0, 0), grid.shape).affine * (-1, 1, 1, 1))
    actual = tm.register(tm.resample(IMAGE, mirrored_grid), moving, stages="rigid").transform
    assert compute_mean_error(actual, expected, POINTS) < 0.5


def test_rigid_locates_distant_partial_view():
    cropped = tm.resample(IMAGE, IMAGE.grid.get_subgrid((7, 10, 8), (15, 15, 15)))
    moving, expected = perturb_header(IMAGE, seed=0, degrees=5, translation_mm=45)
    actual = tm.register(cropped, moving, stages="rigid").transform
    assert compute_mean_error(actual, expected, [cropped.grid.centre]) < 1


def test_affine_recovers_twofold_scale_of_sphere():
    distance = np.linalg.norm(np.indices((48, 48, 48)).T - 23.5, axis=-1)
    fixed, moving = (tm.Image.from_array(distance < radius, np.eye(4)) for radius in (7.2, 14.4))
    assert np.linalg.det(tm.register(fixed, moving, stages="affine").transform.matrix) == pytest.approx(8, rel=0.2)


def test_register_returns_identity_for_equal_two_slice_stacks():
    image, labels = create_head_phantom(create_axis_aligned_grid((90, 110, 2), 2.0))
    assert compute_mean_error(tm.register(image, image).transform, tm.Affine(), sample_foreground_points(labels)) < 0.2


@pytest.mark.parametrize("shape", [(96, 96, 1), (40, 40, 40)])
def test_register_does_not_scale_translated_blob(shape):
    grid = create_axis_aligned_grid(shape, 1.0)
    points = apply_affine(grid.affine, np.moveaxis(np.indices(shape), 0, -1))
    translation = np.array([4.0, -3.0, 0.0])
    fixed, moving = (np.exp(-((points - center) ** 2).sum(-1) / (shape[0] / 6) ** 2) for center in (0, translation))
    actual = tm.register(*(tm.Image.from_array(blob, grid.affine) for blob in (fixed, moving))).transform
    assert compute_mean_error(actual, tm.Affine(create_affine_matrix(offset=translation)), points[fixed > 0.2]) < 0.3


@pytest.mark.parametrize(("degrees", "should_converge"), [(8, True), (45, False)])
def test_linear_without_search_converges_only_locally(degrees, should_converge):
    moving, expected = perturb_header(SLICE_IMAGE, seed=0, degrees=degrees, translation_mm=degrees)
    local_result = tm.register(SLICE_IMAGE, moving, stages=[tm.Linear("rigid", search=False)])
    search_result = tm.register(SLICE_IMAGE, moving, stages=[tm.Linear("rigid", search=True)])
    assert (compute_mean_error(local_result.transform, expected, SLICE_POINTS) < 0.3) == should_converge
    assert compute_mean_error(search_result.transform, expected, SLICE_POINTS) < 0.3


@pytest.mark.parametrize("metric", ["mse", "sad", "mind"])
def test_search_with_positive_loss_does_not_favor_small_overlap(metric):
    noisy = replace_data(SLICE_IMAGE, SLICE_IMAGE.data + 300 * create_random_tensor(*SLICE_IMAGE.data.shape))
    moving, expected = perturb_header(noisy, seed=0, degrees=10, translation_mm=220)
    actual = tm.register(SLICE_IMAGE, moving, stages="rigid", metric=metric).transform
    assert compute_mean_error(actual, expected, SLICE_POINTS) < 1
