"""The initialization stages, on oblique, anisotropic and mirrored grids."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_head_phantom,
    create_oblique_grid,
    create_random_tensor,
    remap_intensities,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.solvers.features import Features
from transmorph.solvers.landmarks import Landmarks
from transmorph.solvers.moments import Moments
from transmorph.solvers.phase import Phase
from transmorph.solvers.surface import Surface

PHANTOMS = {
    2: create_head_phantom(create_oblique_grid((130, 120, 1), (1.0, 1.5, 3.0))),
    3: create_head_phantom(create_oblique_grid((36, 50, 30), (3.0, 3.0, 4.4))),
}
LANDMARKS = sample_foreground_points(PHANTOMS[3][1], 701)
IGNORE_LANDMARK_WARNING = pytest.mark.filterwarnings("ignore:The landmarks")


def create_transformed_pair(ndim, degrees, scale=1.0):
    """Return a phantom, a copy with a transformed header, that transform, and points in the foreground."""
    image, labels = PHANTOMS[ndim]
    scaling = tm.Affine(create_affine_matrix(scale, (1 - scale) * image.grid.centre))
    expected = scaling.then(create_random_affine(image.grid, np.random.default_rng(1), degrees, 45))
    return image, transform_header(image, expected.matrix), expected, sample_foreground_points(labels)


def compute_error_voxels(stage, ndim, degrees, scale=1.0, change_contrast=lambda image: image):
    fixed, moving, expected, points = create_transformed_pair(ndim, degrees, scale)
    actual = tm.register(fixed, change_contrast(moving), stages=[stage]).transform
    return compute_mean_error(actual, expected, points) / fixed.grid.min_spacing


def register_landmarks(stage, image, source, target):
    return tm.register(image, image, stages=[stage], fixed_points=source, moving_points=target)


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("scale", [1.0, 1.3])
def test_moments_recovers_large_rotation(ndim, scale):
    assert compute_error_voxels(Moments(scaled=scale != 1), ndim, 140, scale) < 1


@pytest.mark.parametrize(("ndim", "degrees", "scale"), [(2, 0, 1), (2, 140, 1), (2, 50, 1.4), (2, 50, 0.7), (3, 0, 1)])
def test_phase_recovers_similarity_transform_with_inverted_contrast(ndim, degrees, scale):
    def invert_contrast(image):
        return replace_data(image, 1000 - image.data)

    assert compute_error_voxels(Phase(), ndim, degrees, scale, invert_contrast) < 0.5


def test_phase_locates_cropped_image():
    image, labels = PHANTOMS[2]
    expected = create_random_affine(image.grid, np.random.default_rng(0), 0, 60)
    cropped = transform_header(tm.resample(image, image.grid.get_subgrid((55, 20, 0), (60, 55, 1))), expected.matrix)
    actual = tm.register(image, cropped, stages=[Phase()]).transform
    assert compute_mean_error(actual, expected, sample_foreground_points(labels)) < 0.5


@pytest.mark.parametrize(
    ("variant", "ndim"), [*((name, 2) for name in Features.VARIANTS[1:]), ("auto", 3), ("hessian", 3)]
)
def test_features_recovers_large_rotation(variant, ndim):
    assert compute_error_voxels(Features(variant, points=300), ndim, 110) < 1


def test_features_rejects_volume_for_2d_variant():
    with pytest.raises(InputError, match="features:harris"):
        compute_error_voxels(Features("orb"), 3, 0)


@pytest.mark.parametrize("variant", Features.VARIANTS[1:])
def test_features_returns_identity_for_unrelated_images(variant):
    image, labels = PHANTOMS[2]
    ramp = replace_data(image, torch.linspace(0, 1, 130).view(1, -1, 1, 1).expand_as(image.data))
    with pytest.warns(InputWarning, match="too few features"):
        actual = tm.register(image, ramp, stages=[Features(variant, points=100)]).transform
    assert compute_mean_error(actual, tm.Affine(), sample_foreground_points(labels)) < 1e-6


@pytest.mark.parametrize(
    ("variant", "ndim", "scale"), [("rigid", 2, 1), ("rigid", 3, 1), ("similarity", 2, 1.1), ("affine", 3, 1.1)]
)
def test_surface_is_independent_of_interior_contrast(variant, ndim, scale):
    fixed, moving, expected, points = create_transformed_pair(ndim, 15, scale)
    # An ellipsoid does not determine an affine transform, so two corners are removed from it.
    mask = (PHANTOMS[ndim][1].data > 0).float()
    mask[:, : mask.shape[1] // 3, : mask.shape[2] // 2] = 0
    mask[:, -mask.shape[1] // 3 :, -mask.shape[2] // 3 :, mask.shape[3] // 2 :] = 0
    fixed, moving = replace_data(fixed, mask * (fixed.data + 900)), replace_data(moving, mask * (2000 - fixed.data))
    actual = tm.register(fixed, moving, stages=[Surface(variant)]).transform
    assert compute_mean_error(actual, expected, points) < fixed.grid.min_spacing


def test_initialization_stages_compose():
    fixed, moving, expected, points = create_transformed_pair(2, 140)
    actual = tm.register(fixed, remap_intensities(moving), stages=[Moments(), Phase(), "rigid"]).transform
    assert compute_mean_error(actual, expected, points) < 0.3


@IGNORE_LANDMARK_WARNING
def test_rigid_landmarks_match_scipy():
    image, source = PHANTOMS[3][0], LANDMARKS
    rigid = create_random_affine(image.grid, np.random.default_rng(0), 70, 9)
    target = rigid.map_points(source) + create_random_tensor(*source.shape).numpy()
    rotation = Rotation.align_vectors(target - target.mean(0), source - source.mean(0))[0]
    expected = rotation.apply(source - source.mean(0)) + target.mean(0)
    actual = register_landmarks(Landmarks("rigid"), image, source, target).transform.map_points(source)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@IGNORE_LANDMARK_WARNING
@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize(
    ("variant", "degrees", "scale"), [("translation", 0, 1), ("similarity", 99, 1.2), ("affine", 99, 1.2)]
)
def test_linear_landmarks_are_exact(ndim, variant, degrees, scale):
    fixed, moving, expected, points = create_transformed_pair(ndim, degrees, scale)
    source = points[:: len(points) // 9]
    target = expected.map_points(source)
    result = tm.register(fixed, moving, stages=[Landmarks(variant)], fixed_points=source, moving_points=target)
    assert compute_mean_error(result.transform, expected, points) < 1e-6


@IGNORE_LANDMARK_WARNING
@pytest.mark.parametrize(("variant", "ndim"), [("tps", 3), *((name, 2) for name in Landmarks.VARIANTS[4:])])
def test_rbf_landmarks_interpolate_invert_and_match_itk(variant, ndim, tmp_path):
    image, labels = PHANTOMS[ndim]
    rng, points = np.random.default_rng(0), sample_foreground_points(labels)
    expected = create_random_field(image.grid, rng, 4, 60).then(create_random_affine(image.grid, rng, 30, 9))
    source = rng.choice(points, 40)[[0, *range(40)]]  # The first point is duplicated.
    result = register_landmarks(Landmarks(variant), image, source, expected.map_points(source))
    actual = result.transform
    affine = register_landmarks(Landmarks(), image, source, expected.map_points(source)).transform
    assert compute_mean_error(actual, expected, source) < 0.1 * image.grid.min_spacing
    assert compute_mean_error(actual, expected, points) < 0.6 * compute_mean_error(affine, expected, points)
    assert result.metrics["stages"][0]["held_out_mm"] > 2 * result.metrics["after"]["tre_mm"]
    assert compute_jacobian_map(actual, image.grid).data.min() > 0
    assert compute_mean_error(actual.then(actual.inverse()), tm.Affine(), points) < 0.05 * image.grid.min_spacing
    tm.write_transform(actual, tmp_path / "transform.h5")
    itk_transform, ras_to_lps = sitk.ReadTransform(tmp_path / "transform.h5"), np.array([-1.0, -1, 1])
    itk_point = ras_to_lps * itk_transform.TransformPoint((ras_to_lps * source[3]).tolist())
    np.testing.assert_allclose(itk_point, actual.map_points(source[3]), atol=1e-3)


def test_points_are_passed_only_if_stage_needs_them():
    image, labels = PHANTOMS[2]
    points, received_points = sample_foreground_points(labels, 301), []

    class SpyStage(Moments):
        def __call__(self, pair, initial_transform):
            received_points.append(pair.points)
            return super().__call__(pair, initial_transform)

    assert register_landmarks(SpyStage(), image, points, points).metrics["points_steered"] is False
    assert received_points == [None]
    with pytest.warns(InputWarning, match="not an independent"):
        assert register_landmarks(Landmarks(), image, points, points).metrics["points_steered"] is True


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (None, None, "--fixed-points"),
        (LANDMARKS[:3], LANDMARKS[:3], "too few"),
        (LANDMARKS * (1, 1, 0), LANDMARKS, "collinear or coplanar"),
        (LANDMARKS, LANDMARKS * (-1, 1, 1), "mirror"),
        (LANDMARKS, LANDMARKS * np.nan, "finite"),
    ],
)
def test_landmarks_rejects_invalid_points(source, target, message):
    with pytest.raises(InputError, match=message):
        register_landmarks(Landmarks("tps"), PHANTOMS[3][0], source, target)


@pytest.mark.parametrize("stage_class", [Features, Landmarks, Surface])
def test_unknown_variant_error_lists_choices(stage_class):
    with pytest.raises(InputError, match=stage_class.VARIANTS[-1]):
        stage_class("surf")
