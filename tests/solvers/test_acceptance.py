"""Selection of the transform model, on pairs whose true transform is rigid, deformable or not measurable."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage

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
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.registration.config import RegistrationConfig
from transmorph.solvers.auto.acceptance import select_deformation, select_linear_transform
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.modality import Contrast
from transmorph.solvers.linear.local_fit import fit_descriptors_locally
from transmorph.stage import ImagePair

GRID = create_axis_aligned_grid()
SLICE_GRID = create_axis_aligned_grid((120, 140, 1), 1.5)
OFFSETS = [
    (index - (length - 1) / 2) / (0.5 * length)
    for index, length in zip(np.indices(GRID.shape), GRID.shape, strict=True)
]
RADIUS = np.linalg.norm(OFFSETS, axis=0)  # The phantom's brain ends at 0.7, and its scalp lies at 0.82.


def create_image(values, grid=GRID):
    return tm.Image.from_array(values.astype(np.float32), grid.affine)


def create_textured_body(grid, rng):
    """Return an ellipsoid with a fine random texture, and its mask."""
    body = create_head_phantom(grid)[1].numpy() > 0
    texture = ndimage.gaussian_filter(rng.normal(size=grid.shape), 1.5)
    return create_image(body * (600 + 150 * texture / texture.std()), grid), body


def simulate_pet(image, labels, rng):
    """Return an MR, and a noisy image of its brain alone, which a deformation would stretch onto the scalp."""
    activity = ndimage.gaussian_filter(np.array([0, 2.0, 3.0, 4.0])[labels.numpy()], 0.8)
    return image, create_image(activity + 0.15 * np.sqrt(activity) * rng.normal(size=GRID.shape))


def simulate_ct(image, labels, rng):
    """Return an MR, and a CT whose skull lies in the dark band between the brain and the scalp."""
    values = np.where(RADIUS < 0.87, np.array([40, 0, 25, 50.0])[labels.numpy()], -1000)
    values[np.abs(RADIUS - 0.74) < 0.04] = 1200
    return image, create_image(ndimage.gaussian_filter(values, 0.5) + rng.normal(0, 4, GRID.shape))


def simulate_cone_beam(image, labels, rng):
    """Return a truncated, cupped and noisy cylinder, and the complete image."""
    distance = np.hypot(*OFFSETS[:2]) / 0.55
    values = 0.8 * image.numpy() + 200 * distance**2 + rng.normal(0, 30, GRID.shape)
    return create_image(np.where(distance < 1, values, 0)), image


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("simulate_pair", [simulate_pet, simulate_ct, simulate_cone_beam])
def test_default_does_not_deform_rigid_pair(simulate_pair, seed):
    rng, (image, labels) = np.random.default_rng(seed), create_head_phantom(GRID, seed)
    fixed, moving = simulate_pair(image, labels, rng)
    expected = create_random_affine(GRID, rng, 5, 8)
    result = tm.register(fixed, transform_header(moving, expected.matrix))
    points = sample_foreground_points(create_image((RADIUS < 0.7) & (np.hypot(*OFFSETS[:2]) < 0.55)))
    assert [stage["kept"] for stage in result.metrics["stages"]] == ["rigid", "nothing"]
    assert compute_mean_error(result.transform, expected, points) < 0.5 * GRID.min_spacing


def test_default_deforms_different_subjects_of_different_contrast():
    image, labels = create_head_phantom(GRID)
    rng, points = np.random.default_rng(0), sample_foreground_points(labels)
    expected = create_random_field(GRID, rng, 6, 50).then(create_random_affine(GRID, rng, 5, 5, 0.08))
    fixed, moving = tm.resample(image, GRID, expected), remap_intensities(image)
    result, linear = tm.register(fixed, moving), tm.register(fixed, moving, stages="affine")
    error, linear_error = (compute_mean_error(run.transform, expected, points) for run in (result, linear))
    assert error < 0.6 * linear_error
    selection = json.loads(json.dumps(result.metrics["stages"][-1]["selection"]))
    assert selection["candidates"]["smooth"]["agreement"] > selection["candidates"]["nothing"]["agreement"]


@pytest.mark.parametrize(("min_radius", "is_kept_everywhere"), [(0.0, True), (0.45, False)])
def test_multimodal_deformation_requires_gain_in_core(min_radius, is_kept_everywhere):
    """A displacement of the outer layers alone is also what different outlines cause, as between PET and MR."""
    image, _ = create_head_phantom(GRID)
    displacement = 1.5 * np.clip((RADIUS - min_radius) / 0.1, 0, 1) * np.array([1, 0.5, 0]).reshape(3, 1, 1, 1)
    field = DisplacementFieldTransform.from_displacement(torch.from_numpy(displacement).float()[None], GRID)
    pair = ImagePair(tm.resample(image, GRID, field), remap_intensities(image))
    result = select_deformation(pair, pair.initial_transform, field)
    assert result.diagnostics["selection"]["candidates"]["smooth"]["z_score"] > 3.5
    assert (result.transform is field) == is_kept_everywhere


@pytest.mark.parametrize(("shape", "sigma_voxels"), [((64, 72, 56), 6), ((220, 240, 1), 11)])
def test_default_corrects_motion_of_one_region_between_contrasts(shape, sigma_voxels):
    """As the distortion of an EPI, the motion has no significant effect on the agreement of the whole images."""
    grid, rng = create_axis_aligned_grid(shape, 2.0), np.random.default_rng(0)
    image, body = create_textured_body(grid, rng)
    offsets = np.indices(shape) - np.multiply(shape, (0.5, 0.67, 0.5)).astype(int).reshape(3, 1, 1, 1)
    amplitude = np.exp(-0.5 * np.square(offsets / sigma_voxels).sum(0))
    displacement = torch.from_numpy(3 * amplitude * np.array([0, 1, 0]).reshape(3, 1, 1, 1)).float()[None]
    expected = DisplacementFieldTransform.from_displacement(displacement, grid)
    moving = create_image(body * (1200 - image.numpy()) + rng.normal(0, 20, shape), grid)
    result = tm.register(tm.resample(image, grid, expected), moving, stages="dense")
    moved, static = (
        sample_foreground_points(create_image(region, grid)) for region in (amplitude > 0.6, body & (amplitude < 1e-3))
    )
    assert compute_mean_error(result.transform, expected, moved) < 0.6 * grid.min_spacing
    assert compute_mean_error(result.transform, expected, static) < 0.05 * grid.min_spacing


def test_default_registers_unrelated_textures_as_two_subjects():
    """The coarse levels find little motion between two brains too, but only one subject shares the texture."""
    grid, rng = create_axis_aligned_grid((56, 64, 52), 2.0), np.random.default_rng(0)
    image, labels = create_head_phantom(grid)
    deformed, body = tm.resample(image, grid, create_random_field(grid, rng, 5, 25)), labels.numpy() > 0
    textures = ndimage.gaussian_filter(rng.normal(size=(2, *grid.shape)), (0, 0.8, 0.8, 0.8))
    textures *= 125 * body / textures.std()
    fixed = create_image(deformed.numpy() + textures[0], grid)
    moving = create_image(body * (1200 - image.numpy()) + textures[1], grid)
    actual, expected = (tm.register(fixed, moving, stages="dense", subject=name) for name in ("auto", "different"))
    points = sample_foreground_points(labels)
    assert compute_mean_error(actual.transform, expected.transform, points) < 0.1 * grid.min_spacing


def test_default_deforms_blurred_image_with_uptake_that_has_no_counterpart():
    """A transferred contrast cannot predict the uptake, so a weakly regularized field would shrink it."""
    rng, (image, labels) = np.random.default_rng(0), create_head_phantom(GRID, with_skull=False)
    has_uptake = np.linalg.norm(np.subtract(OFFSETS, np.reshape((0.2, 0.1, 0), (3, 1, 1, 1))), axis=0) < 0.2
    activity = ndimage.gaussian_filter(np.where(has_uptake, 10, np.array([0, 2.0, 4.0, 1.0])[labels.numpy()]), 1.5)
    expected = create_random_field(GRID, rng, 14, 80)
    moving = create_image(activity + 0.1 * np.sqrt(activity) * rng.normal(size=GRID.shape))
    result = tm.register(tm.resample(image, GRID, expected), moving, stages="dense")
    assert compute_mean_error(result.transform, expected, sample_foreground_points(labels)) < 1.2 * GRID.min_spacing


def test_large_images_of_unequal_sharpness_are_deformed_on_every_level(monkeypatch):
    """A template is blurrier than a scan, and at 1 mm its finest levels are too large for MIND."""
    monkeypatch.setattr("transmorph.solvers.auto.dense._MAX_FEATURE_VOXEL_COUNT", GRID.voxel_count // 4)
    image, _ = create_head_phantom(GRID)
    deformed = tm.resample(image, GRID, create_random_field(GRID, np.random.default_rng(0), 14, 80))
    template = create_image(ndimage.gaussian_filter(deformed.numpy(), 1.3))
    (stage,) = tm.register(template, remap_intensities(image), stages="dense").metrics["stages"]
    assert stage["levels"][-1]["shrink_factor"] == 1


def test_default_keeps_headers_and_warns_if_images_share_no_edges():
    """As in ultrasound, the fixed image is a sector of speckle."""
    rng, row, column = np.random.default_rng(0), *np.indices(SLICE_GRID.shape)[:2]
    speckle = np.abs(ndimage.gaussian_filter(rng.normal(size=SLICE_GRID.shape), 1.5))
    fixed = create_image(speckle * (np.abs(column - 70) < 0.5 * (row - 25)) * (row < 95), SLICE_GRID)
    moving, labels = create_head_phantom(SLICE_GRID)
    result = tm.register(fixed, moving)
    assert compute_mean_error(result.transform, tm.Affine(), sample_foreground_points(labels)) < 1e-6
    assert result.verdict != "ok"
    assert any("stiffer transform" in reason for reason in result.metrics["reasons"])


def test_verdict_accepts_dropped_stage_if_rigid_transform_fits():
    rng, (image, _) = np.random.default_rng(0), create_head_phantom(SLICE_GRID)
    moving = transform_header(remap_intensities(image), create_random_affine(SLICE_GRID, rng, 5, 8).matrix)
    result = tm.register(image, moving)
    assert [stage["kept"] for stage in result.metrics["stages"]] == ["rigid", "nothing"]
    assert result.verdict == "ok"


def test_subject_sets_required_evidence():
    image, _ = create_head_phantom(SLICE_GRID)
    noisy = create_image(image.numpy() + np.random.default_rng(0).normal(0, 10, SLICE_GRID.shape), SLICE_GRID)
    same, different = (
        tm.register(image, noisy, stages="dense", subject=name).metrics for name in ("Same", "different")
    )
    assert (same["settings"]["subject"], same["stages"][0]["kept"]) == ("same", "nothing")
    assert different["stages"][0]["kept"] == "dense"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"subject": "twin"}, "subject 'twin'"), ({"subject": "same", "stages": "moments"}, "omit subject=same")],
)
def test_config_rejects_invalid_subject(options, message):
    with pytest.raises(tm.InputError, match=message):
        RegistrationConfig(**options).build_stages()


def test_misalignment_does_not_hide_equal_contrast_from_selection():
    i, j, _ = np.indices(SLICE_GRID.shape)
    moving = create_image(3 + np.sin(np.pi * i / 8) * np.sin(np.pi * j / 8), SLICE_GRID)
    half_period = tm.Affine(create_affine_matrix(1, 8 * SLICE_GRID.affine[:3, 0]))
    pair = ImagePair(tm.resample(moving, SLICE_GRID, half_period), moving)
    assert not PairAnalysis(pair, pair.initial_transform).is_monomodal()
    selected = select_deformation(pair, pair.initial_transform, half_period)
    assert selected.diagnostics["selection"]["reason"] == "The deformation does no harm."


@pytest.mark.parametrize("do_regions_move", [False, True])
def test_deformation_that_aligns_only_edges_of_two_modalities_is_rejected(do_regions_move):
    """Faint edges are displaced in both cases. The regions, which relate the intensities, only under true motion."""
    grid, rng = create_axis_aligned_grid((40, 40, 40), 2.0), np.random.default_rng(0)
    regions, edges = (ndimage.gaussian_filter(rng.standard_normal(grid.shape), sigma) for sigma in (5, 1.2))
    regions, edges = regions / regions.std(), 0.4 * edges / edges.std()
    offset = tm.Affine(create_affine_matrix(1, [4.0, 0, 0]))
    fixed = 10 + np.roll(edges, -2, 0) + np.roll(regions, -2 * do_regions_move, 0)
    moving = 10 - regions + edges * np.where(np.arange(40) // 10 % 2, 1, -1)
    pair = ImagePair(*(tm.Image.from_array(values, grid.affine) for values in (fixed, moving)))
    diagnostics = select_deformation(pair, tm.Affine(), offset, is_global=True).diagnostics
    assert diagnostics["selection"]["candidates"]["smooth"]["z_score"] > 5
    assert ("kept" not in diagnostics) == do_regions_move


def test_biased_rigid_fit_is_refined_on_descriptors():
    fixed, labels = create_head_phantom()
    moving = tm.Image((fixed.data - 0.6 * fixed.data.max()).abs(), fixed.grid)
    start, biased = (tm.Affine(create_affine_matrix(1, [offset_mm, 0, 0])) for offset_mm in (20.0, 3.0))
    pair, result = ImagePair(fixed, moving), tm.StageResult(biased)
    fit_locally = partial(fit_descriptors_locally, pair, transform_type="rigid")
    selected = select_linear_transform(pair, start, result, lambda: result, fit_locally)
    assert compute_mean_error(selected.transform, tm.Affine(), sample_foreground_points(labels)) < 0.5


def test_scaling_between_similar_contrasts_needs_significant_gain(monkeypatch):
    """The stage's intermediate rigid result is as wrong as its scaling, so only the complete rigid fit refutes that."""
    monkeypatch.setattr(PairAnalysis, "classify_contrast", lambda *_: Contrast.SIMILAR)
    image, labels = create_head_phantom()
    pair, start = ImagePair(image, image), tm.Affine(create_affine_matrix(1, [20.0, 0, 0]))
    biased = tm.Affine(create_affine_matrix(1, [3.0, 0, 0]))
    scaled = tm.StageResult(biased.then(tm.Affine(create_affine_matrix(1.001))), fallbacks={"rigid": biased})
    rigid = tm.StageResult(tm.Affine())
    selected = select_linear_transform(pair, start, scaled, lambda: rigid, lambda transform: transform, lambda: rigid)
    assert compute_mean_error(selected.transform, tm.Affine(), sample_foreground_points(labels)) == 0
