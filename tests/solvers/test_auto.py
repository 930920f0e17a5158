"""The pair analysis and the acceptance tests: differences in sharpness and in boundaries are not motion."""

import gc
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import ndimage

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    remap_intensities,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.ops.filter import smooth_gaussian
from transmorph.solvers.auto import modality, sharpness
from transmorph.solvers.auto.acceptance import select_linear_transform
from transmorph.solvers.auto.analysis import PairAnalysis, assume_equal_sharpness
from transmorph.stage import ImagePair, StageResult

SLICE_GRID = create_axis_aligned_grid((120, 140, 1), 1.5)
VOLUME_GRID = create_oblique_grid((40, 46, 36), (4.0, 3.6, 4.4))
IMAGE, LABELS = create_head_phantom(SLICE_GRID)
POINTS = sample_foreground_points(LABELS)


def blur_image(image, sigma_mm):
    return replace_data(image, smooth_gaussian(image.data[None], sigma_mm / image.grid.spacing)[0])


def simulate_pet(labels):
    """Return a blurred image of the brain alone, whose intensity depends weakly on the tissue class."""
    noise = ndimage.gaussian_filter(np.random.default_rng(5).normal(size=labels.data.shape), 3)
    values = (labels.data > 0) * (4 + 0.5 * (labels.data == 2) + torch.from_numpy(noise / noise.std()))
    return blur_image(replace_data(labels, values.float()), 5)


def sample_head_points(image):
    return apply_affine(image.grid.affine, np.argwhere(image.data[0].numpy() > 30)[::23])


def test_pair_analysis_measures_once_per_transform(monkeypatch):
    spies = Mock(wraps=modality.classify_contrast), Mock(wraps=sharpness.estimate_matching_sigmas)
    monkeypatch.setattr(modality, "classify_contrast", spies[0])
    monkeypatch.setattr(sharpness, "estimate_matching_sigmas", spies[1])
    pair, identity = ImagePair(IMAGE, blur_image(IMAGE, 5)), tm.Affine()
    translation = tm.Affine(create_affine_matrix(offset=(2, 0, 0)))
    for transform in (identity, translation, identity, translation):
        PairAnalysis(pair, transform).is_monomodal()
        PairAnalysis(pair, transform).restrict_to_shared_anatomy()
    assert [spy.call_count for spy in spies] == [2, 2]


def test_pair_analysis_cache_retains_neither_pair_nor_transform():
    pair, transform = ImagePair(IMAGE, IMAGE), tm.Affine()
    analysis = PairAnalysis(pair, transform)
    assert analysis.is_monomodal() and not any(analysis.estimate_matching_sigmas())
    references = weakref.ref(pair), weakref.ref(transform)
    del pair, transform, analysis
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_assume_equal_sharpness_disables_blur():
    pair = ImagePair(IMAGE, blur_image(IMAGE, 5))
    assume_equal_sharpness(pair)
    assert PairAnalysis(pair, tm.Affine()).estimate_matching_sigmas() == (0, 0)


@pytest.mark.parametrize(("grid", "sigma_mm"), [(SLICE_GRID, 5.0), (VOLUME_GRID, 7.0)])
def test_register_returns_identity_for_blurred_copy(grid, sigma_mm):
    image, labels = create_head_phantom(grid)
    blurred = blur_image(image, sigma_mm)
    sigmas_mm = PairAnalysis(ImagePair(blurred, image), tm.Affine()).estimate_matching_sigmas()
    assert sigmas_mm == pytest.approx((0, sigma_mm), rel=0.15)
    actual = tm.register(image, blurred).transform
    assert compute_mean_error(actual, tm.Affine(), sample_foreground_points(labels)) < 0.15 * grid.min_spacing


def test_matching_sigma_of_moving_image_follows_its_scale():
    scaling = create_affine_matrix(np.diag([0.5, 0.5, 1]))
    pair = ImagePair(blur_image(IMAGE, 5), transform_header(IMAGE, scaling))
    assert PairAnalysis(pair, tm.Affine(scaling)).estimate_matching_sigmas() == pytest.approx((0, 2.5), rel=0.2)


def test_matching_sigmas_are_zero_for_equal_sharpness():
    pair = ImagePair(IMAGE, create_head_phantom(SLICE_GRID, seed=1)[0])
    assert PairAnalysis(pair, tm.Affine()).estimate_matching_sigmas() == (0, 0)


def test_default_recovers_deformation_with_blur_and_inverted_contrast():
    expected = create_random_field(SLICE_GRID, np.random.default_rng(0), 6, 60)
    moving = blur_image(replace_data(IMAGE, 1000 - IMAGE.data), 3)
    actual = tm.register(tm.resample(IMAGE, SLICE_GRID, expected), moving).transform
    assert compute_mean_error(actual, expected, POINTS) < 0.5 * compute_mean_error(tm.Affine(), expected, POINTS)


@pytest.mark.parametrize("stage", ["dense", "bspline", "projective", "polynomial:3"])
def test_acceptance_test_rejects_deformation_of_brain_onto_scalp(stage):
    result = tm.register(IMAGE, simulate_pet(LABELS), stages=stage, initial=tm.Affine())
    assert result.metrics["stages"][0]["kept"] == "nothing"
    assert compute_mean_error(result.transform, tm.Affine(), POINTS) < 1e-6


def test_explicit_schedule_disables_acceptance_test():
    result = tm.Dense(shrink_factors=(8, 4, 1))(ImagePair(IMAGE, simulate_pet(LABELS)), tm.Affine())
    assert [level["shrink_factor"] for level in result.diagnostics["levels"]] == [8, 4, 1]


@pytest.mark.parametrize(
    ("stage", "smoothness", "seed"),
    [("bspline", 60, 0), ("polynomial:4", 150, 0), ("polynomial:4", 150, 3), ("polynomial:4", 80, 0)],
)
def test_acceptance_test_keeps_true_multimodal_deformation(stage, smoothness, seed):
    expected = create_random_field(SLICE_GRID, np.random.default_rng(seed), 6, smoothness)
    result = tm.register(tm.resample(IMAGE, SLICE_GRID, expected), remap_intensities(IMAGE), stages=stage)
    error = compute_mean_error(result.transform, expected, POINTS)
    assert error < 0.5 * compute_mean_error(tm.Affine(), expected, POINTS)
    design, targets = np.c_[POINTS, np.ones(len(POINTS))], expected.map_points(POINTS)
    best_affine_error = np.linalg.norm(design @ np.linalg.lstsq(design, targets)[0] - targets, axis=1).mean()
    if best_affine_error > 0.5 * SLICE_GRID.min_spacing:
        assert result.metrics["stages"][0]["kept"] == stage.partition(":")[0]
        assert error < best_affine_error
    else:  # An affine explains the deformation to half a pixel, so rounding decides which of two equal fits is kept.
        assert error < 0.7 * SLICE_GRID.min_spacing


def test_select_linear_transform_rejects_unsupported_scale():
    scaling = tm.Affine(create_affine_matrix((0.85, 0.85, 1)))

    def fit_identity():
        return StageResult(tm.Affine())

    def select_transform(moving):
        pair = ImagePair(IMAGE, moving)
        fits = fit_identity, lambda _: tm.Affine(), fit_identity
        return select_linear_transform(pair, tm.Affine(), StageResult(scaling), *fits).transform

    assert compute_mean_error(select_transform(simulate_pet(LABELS)), tm.Affine(), POINTS) == 0
    assert select_transform(tm.resample(remap_intensities(IMAGE), SLICE_GRID, scaling.inverse())) is scaling


@pytest.mark.parametrize("moving_modality", ["pet", "spect", "ct"])
def test_default_preserves_alignment_of_multimodal_slices(shared, moving_modality):
    errors = []
    for path in sorted((shared / "data" / "fusion" / f"{moving_modality}_mri").glob("*_mri.png"))[4::7][:3]:
        fixed = tm.read_image(path)
        actual = tm.register(fixed, path.with_name(path.name.replace("mri", moving_modality))).transform
        errors.append(compute_mean_error(actual, tm.Affine(), sample_head_points(fixed)))
    assert np.median(errors) < 1.5  # The dataset itself is aligned to within one or two pixels.
    assert max(errors) < 4.5


@pytest.mark.parametrize("stages", ["affine,bspline", "projective"])
def test_parametric_stages_report_no_change_for_aligned_pet(shared, stages):
    directory = shared / "data" / "fusion" / "pet_mri"
    result = tm.register(directory / "14_mri.png", directory / "14_pet.png", stages=stages)
    assert {stage["kept"] for stage in result.metrics["stages"]} == {"nothing"}
    assert compute_mean_error(result.transform, tm.Affine(), [[-100.0, -120.0, 0.0]]) < 1e-6


def test_rigid_aligns_pet_slice_where_local_correlation_fails(shared):
    directory = shared / "data" / "fusion" / "pet_mri"
    fixed, moving = tm.read_image(directory / "17_mri.png"), tm.read_image(directory / "17_pet.png")
    expected = create_random_affine(fixed.grid, np.random.default_rng(0), 8, 20)
    actual = tm.register(fixed, transform_header(moving, expected.matrix), stages="rigid").transform
    assert compute_mean_error(actual, expected, sample_head_points(fixed)) < 4
