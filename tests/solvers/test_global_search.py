"""The search over all rotations and scales, and the ambiguities that it reports."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    remap_intensities,
    sample_foreground_points,
    transform_header,
)
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.rotation import sample_rotations
from transmorph.solvers.linear import global_search

IMAGE, LABELS = create_head_phantom()
POINTS = sample_foreground_points(LABELS)
HALF_TURN = np.diag([-1.0, -1.0, 1.0])


def test_sample_rotations_covers_all_rotations():
    samples = Rotation.from_matrix(sample_rotations(np.eye(3), 96))
    assert max((samples * target.inv()).magnitude().min() for target in Rotation.random(200, 0)) < np.radians(50)


@pytest.mark.parametrize("rotation", [HALF_TURN, Rotation.from_rotvec([70, -100, 40], degrees=True).as_matrix()])
def test_rigid_recovers_large_rotation(rotation):
    expected = tm.Affine(create_affine_matrix(rotation, (20, -10, 5)))
    result = tm.register(IMAGE, transform_header(remap_intensities(IMAGE), expected.matrix), stages="rigid")
    assert compute_mean_error(result.transform, expected, POINTS) < 0.6
    assert "rival_score" not in result.metrics["stages"][0]


@pytest.mark.parametrize(("scale", "rotation"), [(0.5, np.eye(3)), (2.0, HALF_TURN)])
def test_affine_recovers_scale_of_stripped_brain(scale, rotation):
    brain = create_head_phantom(with_skull=False)[0]
    expected = tm.Affine(create_affine_matrix(scale * rotation, (8, 0, -5)))
    actual = tm.register(brain, transform_header(remap_intensities(brain), expected.matrix), stages="affine").transform
    assert compute_mean_error(actual, expected, POINTS) < 2 * scale  # Half a voxel.


def test_affine_recovers_rotation_and_scale_of_slice():
    image, labels = create_head_phantom(create_axis_aligned_grid((90, 110, 1), 2.0))
    linear = Rotation.from_euler("z", 130, degrees=True).as_matrix() * (0.6, 0.6, 1)
    expected = tm.Affine(create_affine_matrix(linear, (8, -5, 0)))
    actual = tm.register(image, transform_header(image, expected.matrix), stages="affine").transform
    assert compute_mean_error(actual, expected, sample_foreground_points(labels)) < 0.3


def test_symmetric_image_keeps_header_orientation_and_reports_rival():
    # The faint asymmetric part favors a half turn, as noise or a change over time could.
    symmetric, asymmetric = IMAGE.numpy() + IMAGE.numpy()[::-1, ::-1], 0.15 * create_head_phantom(seed=1)[0].numpy()
    fixed, moving = (
        tm.Image.from_array(symmetric + part, IMAGE.grid.affine) for part in (asymmetric, asymmetric[::-1, ::-1])
    )
    result = tm.register(fixed, moving, stages="rigid")
    assert compute_mean_error(result.transform, tm.Affine(), POINTS) < 1
    assert result.metrics["stages"][0]["rival_rotation_degrees"] == pytest.approx(180, abs=3)
    assert result.verdict == "check"
    assert "Another orientation" in result.metrics["reasons"][0]


def test_distinct_local_result_skips_full_search(monkeypatch):
    monkeypatch.delattr(global_search, "sample_rotations")
    assert tm.register(IMAGE, IMAGE, stages="affine").verdict == "ok"


def register_with_masks(fixed, moving, fixed_mask, moving_mask):
    matrix = create_affine_matrix(offset=(3, 90, 0))  # Under the headers, the masks are disjoint in every case.
    masks = {
        "fixed_mask": tm.Image.from_array(fixed_mask, fixed.grid.affine),
        "moving_mask": tm.Image.from_array(moving_mask, matrix @ moving.grid.affine),
    }
    return tm.register(fixed, transform_header(moving, matrix), stages="rigid", **masks)


def test_masks_of_different_anatomy_are_rejected():
    mask = ndimage.binary_dilation(LABELS.numpy()) & (np.indices(IMAGE.grid.shape)[1] < 20)
    assert not any("mask" in reason for reason in register_with_masks(IMAGE, IMAGE, mask, mask).metrics["reasons"])
    with pytest.raises(tm.InputError, match="select different anatomy: they overlap by 0%"):
        register_with_masks(IMAGE, IMAGE, mask, mask[:, ::-1])


def test_disjoint_masks_of_part_that_moved_only_warn():
    scene, _ = create_head_phantom(create_axis_aligned_grid((120, 240, 1), 1.5))
    part = create_head_phantom(create_axis_aligned_grid((40, 40, 1), 1.5), seed=1)[0].numpy().squeeze()
    images, masks = [], []
    for columns in (slice(0, 40), slice(200, 240)):
        values, mask = scene.numpy().squeeze().copy(), np.zeros((120, 240), bool)
        values[:40, columns], mask[:40, columns] = part, True
        images.append(tm.Image.from_array(values, scene.grid.affine))
        masks.append(mask)
    result = register_with_masks(*images, *masks)
    points = sample_foreground_points(tm.Image.from_array(masks[0], scene.grid.affine))
    assert compute_mean_error(result.transform, tm.Affine(create_affine_matrix(offset=(3, 390, 0))), points) < 1
    assert any("masks select the same anatomy" in reason for reason in result.metrics["reasons"])
