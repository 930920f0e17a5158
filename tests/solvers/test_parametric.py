"""Optimizers, density estimators and sampling, and the projective, polynomial and B-spline stages."""

import itertools

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import stats

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    remap_intensities,
    sample_foreground_points,
    transform_header,
)
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.parametric.bspline import BSpline
from transmorph.solvers.parametric.control_grid import ControlGrid
from transmorph.solvers.parametric.evaluator import sample_halton_points
from transmorph.solvers.parametric.optimizers import OPTIMIZERS
from transmorph.solvers.parametric.polynomial import Polynomial, Projective

SLICE = create_head_phantom(create_axis_aligned_grid((64, 72, 1), 2.0))
VOLUME = create_head_phantom(create_oblique_grid((28, 32, 24), (4.0, 3.6, 4.6)))


def compute_error_voxels(phantom, stage, degrees=6, translation_mm=5, is_multimodal=False):
    """Return the error with which `stage` recovers a random rigid transform."""
    image, labels = phantom
    expected = create_random_affine(image.grid, np.random.default_rng(0), degrees, translation_mm)
    moving = transform_header(remap_intensities(image) if is_multimodal else image, expected.matrix)
    actual = tm.register(image, moving, stages=[stage]).transform
    return compute_mean_error(actual, expected, sample_foreground_points(labels)) / image.grid.min_spacing


def warp_with_mapping(image, mapping):
    """Return the image warped by a mapping of points relative to its center, and that mapping as a transform."""
    grid = image.grid
    points = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1)) - grid.centre
    transform = DisplacementFieldTransform(tm.Image.from_array(mapping(points) - points, grid.affine))
    return tm.resample(image, grid, transform), transform


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_recovers_rigid_transform_without_search(optimizer):
    assert compute_error_voxels(SLICE, tm.Linear("rigid", "ncc", optimizer=optimizer, search=False)) < 0.03


@pytest.mark.parametrize(
    ("optimizer", "should_converge"), [("annealing", True), ("evolution", True), ("l-bfgs", False)]
)
def test_global_optimizer_escapes_local_minimum(optimizer, should_converge):
    stage = tm.Linear("translation", "lncc", optimizer=optimizer, search=False)
    assert (compute_error_voxels(SLICE, stage, degrees=0, translation_mm=30) < 0.1) == should_converge


@pytest.mark.parametrize(
    ("phantom", "density", "samples"),
    [
        *itertools.product([SLICE], ("parzen", "gaussian", "partial-volume", "continuous"), (None, 2000)),
        (VOLUME, "partial-volume", None),
        (VOLUME, "continuous", 2000),
    ],
)
def test_density_estimator_aligns_multimodal_pair(phantom, density, samples):
    stage = tm.Linear("rigid", density=density, samples=samples)
    assert compute_error_voxels(phantom, stage, is_multimodal=True) < 0.15


def test_non_differentiable_metric_selects_derivative_free_optimizer():
    class DetachedMSE(tm.losses.MSE):
        differentiable = False

        def measure(self, *images):
            return super().measure(*images).detach()

    assert compute_error_voxels(SLICE, tm.Linear("rigid", DetachedMSE())) < 0.03
    with pytest.raises(tm.InputError, match="adam needs a gradient, and the metric DetachedMSE"):
        tm.Linear("rigid", DetachedMSE(), optimizer="adam")


def test_halton_points_have_low_discrepancy_within_mask():
    grid = create_axis_aligned_grid((1, 41, 61))
    weight = torch.zeros(1, 1, *grid.shape)
    weight[..., 10:31, 20:51] = 1
    points = sample_halton_points(ImagePyramid(weight, weight, grid), 500)
    assert points.shape == (500, 3)
    assert stats.qmc.discrepancy((points[:, 1:] - (10, 20)) / (20, 30)) < 1e-4  # A random sample has about 1e-3.
    weight[..., 10:20, 20:40] = 0
    points = sample_halton_points(ImagePyramid(weight, weight, grid), 500)
    assert weight[0, 0][tuple(points.round().astype(int).T)].all()


@pytest.mark.parametrize("optimizer", ["auto", "l-bfgs"])
@pytest.mark.parametrize("phantom", [SLICE, VOLUME])
@pytest.mark.parametrize(("transform_type", "degrees", "scale"), [("translation", 0, 1), ("similarity", 15, 1.12)])
def test_linear_result_belongs_to_transform_group(transform_type, degrees, scale, phantom, optimizer):
    (image, labels), rng = phantom, np.random.default_rng(1)
    scales = np.where(np.array(image.grid.shape) > 1, scale, 1)
    expected = tm.Affine(create_affine_matrix(scales)).then(create_random_affine(image.grid, rng, degrees, 20))
    moving = transform_header(image, expected.matrix)
    actual = tm.register(image, moving, stages=transform_type, optimizer=optimizer).transform
    assert compute_mean_error(actual, expected, sample_foreground_points(labels)) < 0.1 * image.grid.min_spacing
    singular_values = np.linalg.svd(actual.matrix[:3, :3])[1][: image.grid.ndim]
    np.testing.assert_allclose(singular_values, singular_values[0], atol=1e-9)
    assert transform_type == "similarity" or np.allclose(actual.matrix[:3, :3], np.eye(3), atol=1e-9)


@pytest.mark.parametrize("phantom", [SLICE, VOLUME])
@pytest.mark.parametrize(
    ("stage", "mapping"),
    [
        (Projective(), lambda x: x / (1 + x[..., :1] / 400 - x[..., 1:2] / 600)),
        (Polynomial(), lambda x: x + (x[..., :1] * x[..., 1:2] / 300) * (1, 0, 0) + x[..., :1] ** 2 / 400 * (0, 1, 0)),
        (Polynomial(degree=3), lambda x: x * (1 + (x**2).sum(-1, keepdims=True) / 20_000)),
    ],
)
def test_global_nonlinear_stage_recovers_mapping_and_matches_itk(stage, mapping, phantom, tmp_path):
    (image, labels), spacing_mm = phantom, phantom[0].grid.min_spacing
    (fixed, expected), points = warp_with_mapping(image, mapping), sample_foreground_points(labels)
    actual = tm.register(fixed, image, stages=[stage]).transform
    affine_error = compute_mean_error(tm.register(fixed, image, stages="affine").transform, expected, points)
    assert compute_mean_error(actual, expected, points) < min(0.15 * spacing_mm, affine_error / 2)
    assert compute_mean_error(actual.then(actual.inverse()), tm.Affine(), points) < 0.01 * spacing_mm
    tm.write_transform(actual, tmp_path / "transform.h5")
    itk_transform, ras_to_lps = sitk.ReadTransform(tmp_path / "transform.h5"), np.array([-1, -1, 1])
    itk_points = [ras_to_lps * itk_transform.TransformPoint(ras_to_lps * point) for point in points[::20]]
    np.testing.assert_allclose(itk_points, actual.map_points(points[::20]), atol=1e-3)


@pytest.mark.parametrize(
    ("phantom", "is_multimodal", "options"),
    [
        (VOLUME, False, {}),
        (SLICE, False, {"metric": "mse"}),
        (SLICE, False, {"metric": "mind"}),
        *((SLICE, True, {"optimizer": name}) for name in ("auto", "adam", "gradient-descent", "conjugate-gradient")),
        (SLICE, True, {"samples": 4000}),
        (SLICE, True, {"density": "partial-volume"}),
    ],
)
def test_bspline_recovers_smooth_deformation(phantom, is_multimodal, options):
    (image, labels), rng = phantom, np.random.default_rng(0)
    rigid = create_random_affine(image.grid, rng, 20, 10)
    deformation = create_random_field(image.grid, rng, 3, 40)
    fixed = tm.resample(image, image.grid, deformation)
    moving = transform_header(remap_intensities(image) if is_multimodal else image, rigid.matrix)
    actual = tm.register(fixed, moving, stages=[BSpline(**options)], initial=rigid).transform
    points, expected = sample_foreground_points(labels), deformation.then(rigid)
    assert compute_mean_error(actual, expected, points) < 0.25 * compute_mean_error(rigid, expected, points)
    assert compute_mean_error(actual.then(actual.inverse()), tm.Affine(), points) < 0.02 * image.grid.min_spacing


@pytest.mark.parametrize("stage", ["projective", "polynomial:5", "bspline"])
@pytest.mark.parametrize("shape", [(64, 1, 72), (48, 56, 2)])
def test_parametric_stage_returns_identity_for_equal_images(stage, shape):
    image, labels = create_head_phantom(create_axis_aligned_grid(shape, 2.0))
    actual = tm.register(image, image, stages=stage).transform
    assert compute_mean_error(actual, tm.Affine(), sample_foreground_points(labels)) < 0.1


def test_bspline_smoothness_reduces_jacobian_variation():
    fixed, moving = SLICE[0], create_head_phantom(SLICE[0].grid, seed=1)[0]
    options = {"stages": "bspline", "metric": "mi"}  # The textures are unrelated, so `auto` rejects any deformation.
    results = [tm.register(fixed, moving, smoothness=smoothness, **options) for smoothness in (0.25, 10)]
    weak, strong = (compute_jacobian_map(result.transform, fixed.grid).data for result in results)
    assert weak.min() > 0
    assert strong.std() < weak.std() / 2


def test_bending_energy_matches_closed_form_for_quadratic():
    grid = create_oblique_grid()
    control_grid = ControlGrid(grid, 7.0)
    # Coefficients that are a quadratic of their coordinates reproduce that quadratic, up to a constant.
    x, y, z = np.indices(control_grid.shape) * (grid.extent / control_grid.cell_counts).reshape(3, 1, 1, 1)
    coefficients = torch.tensor(np.array([0.3 * x**2 + y, 0.2 * x * z, 0.1 * y**2 - 5]))[None].requires_grad_()
    assert control_grid.compute_bending_energy(coefficients).item() == pytest.approx(0.6**2 + 2 * 0.2**2 + 0.2**2)
    assert torch.autograd.gradcheck(control_grid.compute_bending_energy, coefficients, fast_mode=True)


def test_refit_coefficients_preserves_spline_on_dyadic_refinement():
    grid = create_axis_aligned_grid((16, 24, 1), 1.0)
    coarse, fine = ControlGrid(grid, 8), ControlGrid(grid, 4)
    coefficients = torch.randn(1, 2, *coarse.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    actual = fine.compute_bending_energy(fine.refit_coefficients(coarse, coefficients)).item()
    assert actual == pytest.approx(coarse.compute_bending_energy(coefficients).item())
