import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import transmorph as tm
from tests.helpers.phantoms import (
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    create_random_tensor,
    remap_intensities,
    replace_data,
    transform_header,
)
from transmorph.errors import FailedVerdict, InputWarning
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.registration.quality.domain_shift import (
    compute_image_profile,
    compute_profile_ranges,
    describe_domain_shift,
)
from transmorph.registration.quality.joint_intensity import JointIntensityModel
from transmorph.registration.quality.metrics import compute_quality_metrics, fit_nearest_affine
from transmorph.registration.quality.verdict import assess_quality
from transmorph.stage import ImagePair

GRIDS = {
    "volume": create_oblique_grid((44, 50, 36), (3.0, 2.8, 4.0)),
    "slice": create_axis_aligned_grid((120, 1, 100), 1.5),
}


@pytest.fixture(scope="module", params=GRIDS)
def case(request):
    grid, rng = GRIDS[request.param], np.random.default_rng(0)
    true_transform = create_random_field(grid, rng, 2.0, 40).then(create_random_affine(grid, rng, 6, 4))
    moving = create_head_phantom(grid)[0]
    return tm.resample(moving, grid, true_transform), moving, true_transform


def test_verdict_accepts_true_transform_in_any_modality(case):
    fixed, moving, true_transform = case
    for image in (moving, remap_intensities(moving)):
        actual = assess_quality(ImagePair(fixed, image), true_transform)
        assert (actual["verdict"], actual["reasons"]) == ("ok", [])
        json.dumps(actual)


@pytest.mark.parametrize("transform_type", ["matrix", "field"])
def test_verdict_flags_wrong_transform(case, transform_type):
    fixed, moving, true_transform = case
    rng = np.random.default_rng(1)
    wrong_transform = (
        create_random_affine(fixed.grid, rng, 5, 8)
        if transform_type == "matrix"
        else create_random_field(fixed.grid, rng, 8, 50)
    )
    actual = assess_quality(ImagePair(fixed, moving), wrong_transform.then(true_transform.components[-1]))
    assert actual["verdict"] != "ok"
    assert any("misaligned. Around voxel" in reason for reason in actual["reasons"])


def test_verdict_locates_local_misalignment(case):
    fixed, moving, true_transform = case
    grid, centre = fixed.grid, np.array(fixed.grid.shape) * [0.35, 0, 0.6] + [0, fixed.grid.shape[1] // 2, 0]
    offsets_mm = (np.indices(grid.shape).T - centre) * grid.spacing
    displacement = torch.zeros(1, 3, *grid.shape)
    amplitude_mm, radius_mm = 6 * grid.spacing[0], 0.28 * grid.edge_length_mm
    displacement[0, 0] = 6 * torch.from_numpy(np.exp(-((np.linalg.norm(offsets_mm, axis=-1).T / radius_mm) ** 4)))
    wrong_transform = DisplacementFieldTransform.from_displacement(displacement, grid).then(true_transform)
    for image in (moving, remap_intensities(moving)):
        actual = assess_quality(ImagePair(fixed, image, initial_transform=wrong_transform), wrong_transform)
        poorest_match = actual["poorest_match"]
        assert actual["verdict"] == "check"
        assert np.linalg.norm(poorest_match["position_mm"] - apply_affine(grid.affine, centre)) < radius_mm
        assert np.linalg.norm((poorest_match["voxel"] - centre) * grid.spacing) < radius_mm
        assert poorest_match["residual_mm"] == pytest.approx(amplitude_mm, rel=0.4)
        voxel = tuple(poorest_match["voxel"][axis] for axis in grid.axes)
        assert f"Part of the anatomy may be misaligned. Around voxel {voxel}" in actual["reasons"][0]


def test_verdict_detects_static_region_that_the_transform_displaces_beyond_the_search_radius(case):
    image, grid = case[1], case[1].grid
    displacement = torch.zeros(1, 3, *grid.shape)
    displacement[0, 0, :, :, : grid.shape[2] // 3] = 0.35 * grid.shape[0]
    actual = assess_quality(ImagePair(image, image), DisplacementFieldTransform.from_displacement(displacement, grid))
    assert actual["verdict"] != "ok"
    assert actual["poorest_match"]["voxel"][2] < grid.shape[2] // 3
    assert actual["poorest_match"]["residual_mm"] == pytest.approx(0.35 * grid.extent[0], rel=0.2)


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize(("amplitude_voxels", "expected_verdict"), [(0.5, "ok"), (3, "check")])
def test_verdict_locates_focal_misalignment_of_texture(is_inverted, amplitude_voxels, expected_verdict):
    """The displaced region is 1% of the volume, and its texture is too fine for the level of the block matching."""
    grid, centre = create_axis_aligned_grid((60, 64, 56), 2.0), np.array([22, 36, 30])
    anatomy = create_head_phantom(grid)[0].numpy()
    values = anatomy * (1 + 0.3 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=grid.shape), 0.6))
    indices = np.indices(grid.shape).astype(float)
    indices[0] += amplitude_voxels * np.exp(-((np.linalg.norm(indices.T - centre, axis=-1).T / 9) ** 4))
    fixed = tm.Image.from_array(ndimage.map_coordinates(values, indices, order=1), grid.affine)
    moving = tm.Image.from_array((2 * values.max() - values) * (anatomy > 100) if is_inverted else values, grid.affine)
    actual = assess_quality(ImagePair(fixed, moving), tm.Affine())
    assert actual["verdict"] == expected_verdict
    if expected_verdict == "check":
        assert actual["evidence"]["local_error"] < 1
        assert np.linalg.norm(actual["poorest_match"]["voxel"] - centre) < 9
        assert actual["poorest_match"]["residual_mm"] == pytest.approx(2.0 * amplitude_voxels, rel=0.3)


@pytest.mark.parametrize(
    ("fixed_stop", "moving_start", "expected_verdict"), [(120, 46, "ok"), (120, 70, "check"), (70, 32, "check")]
)
def test_partial_coverage_is_ok_only_for_large_crop(fixed_stop, moving_start, expected_verdict):
    image = create_head_phantom(grid := GRIDS["slice"])[0]
    fixed, moving = (
        tm.Image(image.data[:, start:stop], grid.get_subgrid((start, 0, 0), (stop - start, 1, 100)))
        for start, stop in ((0, fixed_stop), (moving_start, 120))
    )
    actual = assess_quality(ImagePair(fixed, moving), tm.Affine())
    assert actual["evidence"]["moving_coverage"] == pytest.approx(
        (fixed_stop - moving_start) / (120 - moving_start), abs=0.03
    )
    assert actual["verdict"] == expected_verdict
    assert ["The moving image covers" in reason for reason in actual["reasons"]] == [True]


@pytest.mark.parametrize(("score", "blames_orientation"), [(0.4, False), (0.8, True)])
def test_rival_blames_orientation_only_if_it_matches_well(score, blames_orientation):
    image = create_head_phantom(GRIDS["slice"])[0]
    search = {"search_score": score, "rival_score": score, "rival_rotation_degrees": 180}
    actual = assess_quality(ImagePair(image, image), tm.Affine(), records=[{"name": "rigid", "kept": "rigid"} | search])
    assert actual["verdict"] == "check"
    assert ["orientation" in reason for reason in actual["reasons"]] == [blames_orientation]


def test_disagreement_measures_translation_error(case):
    moving = case[1]
    translation_mm = 4 * moving.grid.affine[:3, 0]
    transform = tm.Affine(create_affine_matrix(1, translation_mm))
    metrics = compute_quality_metrics(ImagePair(moving, moving, initial_transform=transform), transform)[0]
    assert metrics.disagreement * moving.grid.edge_length_mm == pytest.approx(np.linalg.norm(translation_mm), rel=0.2)


def test_local_error_measures_translation_error_in_voxels(case):
    image = case[1]
    translation_mm = 4 * image.grid.affine[:3, 0]
    transform = tm.Affine(create_affine_matrix(1, translation_mm))
    metrics = compute_quality_metrics(ImagePair(image, image, initial_transform=transform), transform)[0]
    voxel_mm = image.grid.spacing[image.grid.axes].prod() ** (1 / image.grid.ndim)
    assert metrics.local_error == pytest.approx(np.linalg.norm(translation_mm) / voxel_mm, rel=0.3)


@pytest.mark.parametrize(("volume_ratio", "is_reported"), [(0.3, False), (0.03, True)])
def test_verdict_reports_collapsed_region_although_edges_agree(volume_ratio, is_reported):
    """A heart chamber contracts to about 0.3 of its volume. Tissue that fills a cavity's wall shrinks far more."""
    moving = create_head_phantom(grid := GRIDS["volume"])[0]
    offsets = np.indices(grid.shape) - np.reshape([16, 25, 20], (3, 1, 1, 1))
    envelope = np.exp(-((np.linalg.norm(offsets, axis=0) / 7) ** 2))
    displacement = torch.from_numpy((volume_ratio ** (1 / 3) - 1) * envelope * offsets).float()[None]
    transform = DisplacementFieldTransform.from_displacement(displacement, grid)
    actual = assess_quality(pair := ImagePair(tm.resample(moving, grid, transform), moving), transform)
    assert actual["verdict"] == ("check" if is_reported else "ok")
    assert ["resection cavity" in reason for reason in actual["reasons"]] == [True] * is_reported
    sliding = assess_quality(pair, transform, records=[{"name": "dense", "kept": "dense", "model": "same-subject"}])
    assert (sliding["verdict"], sliding["reasons"]) == ("ok", actual["reasons"])


@pytest.mark.parametrize(
    ("has_moved", "subject", "is_reported"), [(True, "auto", False), (False, "auto", True), (False, "different", False)]
)
def test_verdict_reports_deformation_between_modalities_only_if_nothing_supports_it(has_moved, subject, is_reported):
    image = create_head_phantom(grid := GRIDS["volume"])[0]
    transform = create_random_field(grid, np.random.default_rng(0), 8, 25).then(tm.Affine())
    fixed = tm.resample(image, grid, transform) if has_moved else image
    actual = assess_quality(ImagePair(fixed, remap_intensities(image)), transform, [tm.Dense(subject=subject)])
    assert any("difference between the modalities" in reason for reason in actual["reasons"]) == is_reported


def test_dropped_stage_is_reported_and_ok_only_if_confirmed(case):
    fixed, moving, true_transform = case
    records = [{"name": "dense", "kept": "nothing"}]
    confirmed = assess_quality(ImagePair(fixed, moving), true_transform, records=records)
    assert confirmed["verdict"] == "ok"
    assert (
        "dense stage's result was rejected. The stiffer transform that is kept is confirmed" in confirmed["reasons"][0]
    )
    refuted = assess_quality(ImagePair(fixed, moving), tm.Affine(create_affine_matrix(1, [12, 0, 12])), records=records)
    assert refuted["verdict"] != "ok"
    assert "could not be confirmed" in refuted["reasons"][-1]


def test_verdict_fails_on_noise(case):
    fixed, moving, true_transform = case
    noise = replace_data(moving, create_random_tensor(*moving.data.shape))
    assert assess_quality(ImagePair(fixed, noise), true_transform)["verdict"] == "failed"


def test_fit_nearest_affine_recovers_affine_field(case):
    grid = case[0].grid
    matrix = create_random_affine(grid, np.random.default_rng(2), 10, 5, 0.1)
    field = DisplacementFieldTransform.from_displacement(matrix.shift_on(grid), grid)
    np.testing.assert_allclose(fit_nearest_affine(field, grid.coarsened(10)).matrix, matrix.matrix, atol=0.01)


def test_quality_metrics_recover_scale_rotation_and_coverage():
    fixed = create_head_phantom()[0]
    matrix = create_affine_matrix(create_rotation_matrix(np.radians([0, 0, 100.0])) * [1.8, 1, 0.9])
    cropped = replace(fixed, data=fixed.data[:, :, :23], grid=fixed.grid.get_subgrid(0, (40, 23, 36)))
    pair = ImagePair(fixed, transform_header(cropped, matrix))
    actual = compute_quality_metrics(pair, tm.Affine(matrix))[0]
    assert (*actual.scales, actual.rotation_degrees) == pytest.approx((0.9, 1.8, 100))
    assert actual.coverage == pytest.approx(0.5, abs=0.06)
    assessment = assess_quality(pair, tm.Affine(matrix))
    assert assessment["evidence"]["turn"] == pytest.approx(100)
    reasons = " ".join(assessment["reasons"])
    assert all(fragment in reasons for fragment in ("voxel sizes", "100 degrees", "covers"))


@pytest.mark.parametrize(
    ("linear", "fragment", "expected_verdict"),
    [
        # A flipped axis of nearly symmetric anatomy is aligned by a half turn too, so edges cannot confirm one.
        (create_rotation_matrix(np.array([0, 0, np.pi])), "left and right may be swapped", "check"),
        (0.5, "Check the voxel sizes", "ok"),
        ([1, 1, 2], "Check the voxel sizes", "ok"),
    ],
)
def test_unusual_header_is_reported_and_ok_only_if_edges_confirm_result(linear, fragment, expected_verdict):
    fixed, matrix = create_head_phantom()[0], create_affine_matrix(linear)
    confirmed = assess_quality(ImagePair(fixed, transform_header(fixed, matrix)), tm.Affine(matrix))
    assert confirmed["verdict"] == expected_verdict
    assert [fragment in reason for reason in confirmed["reasons"]] == [True]
    displaced = transform_header(fixed, matrix @ create_affine_matrix(1, [15, 0, 15]))
    refuted = assess_quality(ImagePair(fixed, displaced), tm.Affine(matrix))
    assert refuted["verdict"] != "ok"
    assert any(fragment in reason for reason in refuted["reasons"])


def test_confirmed_wrong_voxel_size_is_shown_in_report_and_by_measure():
    fixed, labels = create_head_phantom(GRIDS["slice"])
    matrix = create_affine_matrix(2.0)
    result = tm.register(fixed, transform_header(fixed, matrix), stages=[], initial=tm.Affine(matrix))
    assert result.verdict == "ok"
    assert all(text in result.report() for text in ("with notes", "Check the voxel sizes"))
    with pytest.warns(InputWarning, match="Check the voxel sizes"):
        tm.measure(result, labels=labels)


def test_joint_intensities_refute_match_of_different_boundaries(monkeypatch):
    """As in a PET, the moving image lacks the scalp, so the outline of its brain also matches that of the head."""
    image, labels = create_head_phantom(create_axis_aligned_grid((64, 64, 64), 2.5))
    activity = ndimage.gaussian_filter(np.array([0, 2.0, 3.0, 4.0], np.float32)[labels.numpy()], 0.8)
    moving = tm.Image.from_array(activity, image.grid.affine)
    assert assess_quality(ImagePair(image, moving), tm.Affine())["verdict"] == "ok"
    translation = tm.Affine(create_affine_matrix(1, [12, 0, 0]))
    assert assess_quality(ImagePair(image, moving, initial_transform=translation), translation)["verdict"] != "ok"
    monkeypatch.setattr(JointIntensityModel, "compute_pmi_gains", lambda self, centres, *_: np.ones(len(centres)))
    assert assess_quality(ImagePair(image, moving), tm.Affine())["verdict"] == "check"


def test_pmi_gain_is_positive_only_for_true_match():
    fixed = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(60, 50, 1)), 1.5)
    aligned = np.abs(fixed)  # A non-monotonic contrast.
    warped = np.concatenate((aligned[:40], np.roll(aligned, 4, 1)[40:]))
    model = JointIntensityModel(fixed, np.stack((warped, aligned)), np.ones((2, *fixed.shape)))
    centres = np.array([[50, 25, 0], [50, 25, 0], [15, 25, 0]])
    matches = np.array([[0, 0, 4, 0], [1, 0, 0, 0], [0, 0, 4, 0]])
    gains = model.compute_pmi_gains(centres, np.full(3, 5.0), matches)
    assert gains[0] == pytest.approx(gains[1])
    assert gains[0] > 0.5 and gains[2] < -0.5


def test_verdict_flags_reflection():
    fixed, reflection = create_head_phantom()[0], create_affine_matrix([-1, 1, 1])
    actual = assess_quality(ImagePair(fixed, transform_header(fixed, reflection)), tm.Affine(reflection))
    assert actual["verdict"] != "ok"
    assert "folds or reflects" in actual["reasons"][0]


def test_domain_shift_detects_size_and_contrast_only():
    ranges = compute_profile_ranges(
        compute_image_profile(ImagePyramid.from_image(create_head_phantom(seed=seed)[0])) for seed in range(4)
    )
    image = create_head_phantom(seed=9)[0]
    rotated = transform_header(
        replace_data(image, 3 * image.data), create_affine_matrix(create_rotation_matrix(np.array([0.3, 1, 0])))
    )
    assert describe_domain_shift(ImagePyramid.from_image(rotated), ranges) == []
    shrunk = transform_header(image, create_affine_matrix(0.5))
    assert describe_domain_shift(ImagePyramid.from_image(shrunk), ranges) == ["its foreground differs in size"]
    inverted = replace_data(image, (1100 - image.data) * (image.data > 100))
    assert "its contrast differs" in describe_domain_shift(ImagePyramid.from_image(inverted), ranges)


def test_strict_raises_after_saving_result(tmp_path):
    fixed = create_head_phantom(GRIDS["slice"])[0]
    noise = replace_data(fixed, create_random_tensor(*fixed.data.shape))
    assert tm.register(fixed, fixed, stages="rigid", strict=True).verdict == "ok"
    with pytest.raises(FailedVerdict):
        tm.register(fixed, noise, stages="rigid", out=tmp_path / "out", strict=True)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["verdict"] == "failed"
    assert "One of the images is mostly noise." in metrics["reasons"]
    assert "mostly noise" in (tmp_path / "out" / "report.html").read_text()


def test_verdict_accepts_correct_homography():
    grid, rng = GRIDS["slice"], np.random.default_rng(3)
    moving = create_head_phantom(grid)[0]
    fixed = tm.resample(moving, grid, create_random_field(grid, rng, 2.0, 20))
    assert tm.register(fixed, moving, stages="projective").metrics["reasons"] == []


def test_verdict_detects_noise_at_full_resolution(case):
    fixed, moving, true_transform = case
    noisy = replace_data(moving, moving.data + 4000 * create_random_tensor(*moving.data.shape))
    assert "One of the images is mostly noise." in assess_quality(ImagePair(fixed, noisy), true_transform)["reasons"]
