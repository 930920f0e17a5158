"""The discrete search, and the same-subject model of the dense stage."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_oblique_grid
from transmorph.errors import InputError
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto.texture import measure_texture_correlation
from transmorph.solvers.dense.sliding import SlidingSolver
from transmorph.solvers.dense.tissue import TissueMap, TissuePrior, classify_tissue
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.stage import ImagePair

SHAPE = (52, 60, 56)
GRID = create_oblique_grid(SHAPE, (1.5, 1.5, 1.8))
SMALL_GRID = create_oblique_grid((36, 40, 38), (1.5, 1.5, 1.8))
CHEST_GRID = create_axis_aligned_grid((44, 40, 46), 2.5)


def create_texture(shape, seed):
    rng = np.random.default_rng(seed)
    octaves = [ndimage.gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap") for sigma in (1, 2, 4)]
    return sum(octave / octave.std() for octave in octaves)


def create_pair(displacement, grid=GRID, fixed_seed=0):
    """Return the fixed and the moving image of a displacement (3, *grid.shape) in voxels."""
    positions = np.indices(grid.shape) + displacement
    fixed = ndimage.map_coordinates(create_texture(grid.shape, fixed_seed), positions, mode="grid-wrap")
    return [tm.Image.from_array(values, grid.affine) for values in (fixed, create_texture(grid.shape, 0))]


def create_piston_motion(shape, stroke_voxels):
    """Return the displacement of a cylinder that slides along axis 1, and the signed distance from its surface."""
    i, _, k = np.indices(shape) - (np.array(shape)[:, None, None, None] - 1) / 2
    distance = np.hypot(i, k) - 0.36 * shape[0]
    return stroke_voxels * (distance < 0) * np.array([0, 1, 0])[:, None, None, None], distance


def compute_error_voxels(transform, displacement, mask, grid=GRID, margin=12):
    indices = np.argwhere(mask)
    indices = indices[(indices[:, 1] >= margin) & (indices[:, 1] < grid.shape[1] - margin)][::5]
    actual = apply_affine(grid.world_to_voxel, transform.map_points(apply_affine(grid.affine, indices)))
    return np.linalg.norm(actual - indices - displacement[:, *indices.T].T, axis=1).mean()


def test_default_recovers_sliding_without_folding():
    displacement, distance = create_piston_motion(SHAPE, 7)
    fixed, moving = create_pair(displacement)
    pair, fractions = ImagePair(fixed, moving), []
    pair.report_progress = fractions.append
    result = tm.Dense()(pair, tm.Affine())
    assert result.diagnostics["model"] == "same-subject"
    assert compute_jacobian_map(result.transform, GRID).data.min() > 0
    assert compute_error_voxels(result.transform, displacement, np.abs(distance) > 4) < 0.2
    assert compute_error_voxels(result.transform, displacement, (np.abs(distance) > 2) & (np.abs(distance) < 5)) < 0.5
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)


def fit_dense(images, **options):
    return tm.Dense(quality="fast", **options)(ImagePair(*images), tm.Affine())


@pytest.mark.parametrize(("fixed_seed", "subject"), [(1, "auto"), (0, "different")])
def test_different_subjects_keep_smooth_model(fixed_seed, subject):
    result = fit_dense(create_pair(np.zeros((3, 1, 1, 1)), SMALL_GRID, fixed_seed), subject=subject)
    assert result.diagnostics["model"] == "smooth"


def test_local_contraction_in_static_body_keeps_smooth_model():
    offsets = np.indices(SMALL_GRID.shape) - 18
    displacement = 0.6 * offsets * np.exp(-np.square(offsets).sum(0) / 50)
    result = fit_dense(create_pair(displacement, SMALL_GRID), subject="same")
    assert result.diagnostics["model"] == "smooth"
    assert "volume" in result.diagnostics["subject"]["reason"]


@pytest.mark.parametrize(("noise_sigma", "motion_voxels"), [(0.15, 0), (1.2, 0), (1.2, 1)])
def test_noise_is_not_fitted_between_images_of_same_anatomy(noise_sigma, motion_voxels):
    displacement = motion_voxels * np.sin(np.roll(np.indices(SMALL_GRID.shape), 1, 0) / 10)
    rng, images = np.random.default_rng(0), create_pair(displacement, SMALL_GRID)
    result = fit_dense([tm.Image.from_array(rng.normal(x.numpy(), noise_sigma), SMALL_GRID.affine) for x in images])
    assert result.diagnostics["model"] == "same-subject"
    error = compute_error_voxels(result.transform, displacement, np.ones(SMALL_GRID.shape), SMALL_GRID, margin=4)
    assert error < 0.05 + 0.4 * motion_voxels


def test_focal_motion_is_recovered_in_body_at_rest():
    radius = np.linalg.norm(np.indices(SMALL_GRID.shape) - 18, axis=0)
    displacement = np.multiply.outer([0, 2, 0], np.exp(-np.square(radius / 3.5) / 2))
    rng, images = np.random.default_rng(0), create_pair(displacement, SMALL_GRID)
    pair = ImagePair(*(tm.Image.from_array(rng.normal(x.numpy(), 0.3), SMALL_GRID.affine) for x in images))
    result = tm.Dense()(pair, tm.Affine())
    assert result.diagnostics["model"] == "same-subject"
    assert compute_error_voxels(result.transform, displacement, radius < 3.5, SMALL_GRID) < 0.45
    assert compute_error_voxels(result.transform, displacement, radius > 12, SMALL_GRID, margin=4) < 0.05


@pytest.mark.parametrize("noise_sigma_voxels", [0, 0.6], ids=["white", "correlated"])
def test_subject_detection_is_independent_of_noise(noise_sigma_voxels):
    rng, shape = np.random.default_rng(0), SMALL_GRID.shape
    organs = ndimage.gaussian_filter(2 * np.sign(ndimage.gaussian_filter(create_texture(shape, 2), 2)), 1)

    def create_scan(subject_seed):
        texture = create_texture(shape, subject_seed)
        detail = ndimage.gaussian_filter(np.sign(texture) * (np.abs(texture) > 2), 0.5)
        noise = ndimage.gaussian_filter(rng.standard_normal(shape), noise_sigma_voxels)
        return tm.Image.from_array(organs + detail + 0.3 * noise / noise.std(), SMALL_GRID.affine)

    diagnostics = fit_dense((create_scan(0), create_scan(0))).diagnostics
    assert diagnostics["subject"]["texture_correlation"] < 0.6
    assert diagnostics["model"] == "same-subject"
    pair, points = (
        ImagePair(create_scan(0), create_scan(1)),
        apply_affine(SMALL_GRID.affine, rng.uniform(8, 28, (99, 3))),
    )
    assert measure_texture_correlation(pair.fixed, pair.moving, tm.Affine(), points).denoised < 0.65


def test_texture_correlation_is_unchanged_by_repeated_points():
    # Three patches are warped one by one, and their 64 copies are cut from one warped box.
    texture, rng = create_texture(SMALL_GRID.shape, 0), np.random.default_rng(0)
    pair = ImagePair(
        *(tm.Image.from_array(texture + noise, SMALL_GRID.affine) for noise in (0, rng.normal(size=texture.shape)))
    )
    vectors = torch.from_numpy(np.stack([create_texture(SMALL_GRID.shape, seed) for seed in (1, 2, 3)]) / 4)
    transform = DisplacementFieldTransform(tm.Image(vectors, SMALL_GRID))
    points = apply_affine(SMALL_GRID.affine, np.array([[2.0, 30, 9], [20, 5, 33], [31, 18, 20]]))
    expected, actual = (
        measure_texture_correlation(pair.fixed, pair.moving, transform, np.tile(points, (count, 1))).observed
        for count in (1, 64)
    )
    assert expected > 0.15
    assert actual == pytest.approx(expected, abs=1e-4)


def test_tissue_prior_is_zero_for_rotation_and_matches_closed_form_for_scaling():
    grid = create_oblique_grid((5, 6, 7), (2.0, 3.0, 4.0))
    ones, rotation = torch.ones(1, 1, *grid.shape), Rotation.from_rotvec([0.3, -0.5, 0.4]).as_matrix()
    outer = rotation @ np.diag([1.2, 1.0, 0.9])

    def compute_penalty(total, bone):
        # The derivatives, along the grid's axes, of the linear displacement that `outer` turns into `total`.
        derivatives = (np.linalg.solve(outer, total) - np.eye(3)) @ grid.affine[:3, :3] / grid.spacing
        derivatives = torch.tensor(derivatives.T.reshape(1, 9, 1, 1, 1), dtype=torch.float32) * ones
        return TissuePrior(TissueMap(ones, bone), grid, outer).compute_penalty(derivatives).item()

    shear = np.array([[1, 0.4, 0], [0, 1, 0], [0, 0, 1]])
    assert compute_penalty(shear, None) == pytest.approx(0, abs=1e-8)
    assert compute_penalty(1.1 * rotation, None) == pytest.approx(0.01 * np.log1p(((1.1**3 - 1) / 0.1) ** 2), rel=1e-4)
    assert compute_penalty(rotation.T, ones) == pytest.approx(compute_penalty(np.eye(3), ones), rel=1e-4)
    assert compute_penalty(shear, ones) > 3 * compute_penalty(np.eye(3), ones)


def test_ct_keeps_bone_rigid_while_lung_changes_volume():
    grid, rng = create_axis_aligned_grid((40, 44, 42), 3.0), np.random.default_rng(0)
    offsets = np.indices(grid.shape) - (np.array(grid.shape)[:, None, None, None] - 1) / 2
    radius = np.linalg.norm(offsets, axis=0)
    is_lung, is_bone = radius < 11, (radius > 13) & (radius < 16)
    texture = create_texture(grid.shape, 0)
    moving = np.select([is_lung, is_bone, radius > 26], [-750 + 80 * texture, 600, -1000], 15 * texture)
    displacement = 0.15 * offsets * np.clip((11 - radius) / 5, 0, 1)
    fixed = ndimage.map_coordinates(moving, np.indices(grid.shape) + displacement, order=1)
    images = [tm.Image.from_array(rng.normal(values, 10), grid.affine) for values in (fixed, moving)]
    # A false scale, as the linear stage fits it to breathing lungs.
    scaling = tm.Affine(create_affine_matrix(1.04 * np.eye(3), -0.04 * grid.centre))
    result = tm.Dense(subject="same")(ImagePair(*images), scaling)
    determinant = compute_jacobian_map(result.transform, grid).numpy()
    assert result.diagnostics["model"] == "same-subject"
    assert np.mean(np.abs(determinant[is_bone] - 1) > 0.1) < 0.03
    assert np.median(determinant[radius < 5]) > 1.25


def fit_same_subject(moving, displacement, grid):
    """Deform a CT in Hounsfield units, add noise to both images, and fit the same-subject model."""
    rng = np.random.default_rng(0)
    fixed = ndimage.map_coordinates(moving, np.indices(grid.shape) + displacement, mode="nearest")
    pair = ImagePair(*(tm.Image.from_array(rng.normal(values, 5), grid.affine) for values in (fixed, moving)))
    solver = SlidingSolver(pair, (pair.fixed, pair.moving), tm.Affine(), "default", 1.0)
    solver.solve_levels(len(solver.schedule))
    return create_diffeomorphic_transform(*solver.compute_displacement())


def create_chest(grid, chamber_radius, chamber_hu):
    """Return a CT with a central chamber, the mask of its ribs, and each voxel's offset from its centre."""
    offsets = np.indices(grid.shape) - (np.array(grid.shape)[:, None, None, None] - 1) / 2
    radius, axial_radius = np.linalg.norm(offsets, axis=0), np.hypot(offsets[0], offsets[2])
    is_rib, is_lung = (np.abs(axial_radius - 18.5) < 1.5) & (offsets[1] % 8 < 3), (radius > 13.5) & (axial_radius < 16)
    values = np.select(
        [radius < chamber_radius, is_rib, is_lung, axial_radius > 23], [chamber_hu, 700, -700, -1000], 40
    )
    return ndimage.gaussian_filter(values + 8 * create_texture(grid.shape, 0), 0.6), is_rib, offsets


@pytest.mark.parametrize("volume_ratio", [0.7, 1.5])
def test_enhanced_chamber_changes_volume_beside_rigid_ribs(volume_ratio):
    moving, is_rib, offsets = create_chest(CHEST_GRID, 9 * np.cbrt(volume_ratio), 350)
    radius = np.linalg.norm(offsets, axis=0)
    moving_radius = np.cbrt(radius**3 + (volume_ratio - 1) * np.minimum(radius, 9) ** 3)  # The wall keeps its volume.
    displacement = offsets * (moving_radius / radius - 1) * np.clip((17 - radius) / 4, 0, 1)
    transform = fit_same_subject(moving, displacement, CHEST_GRID)
    assert compute_error_voxels(transform, displacement, radius < 9, CHEST_GRID, margin=0) < 0.2
    assert np.abs(compute_jacobian_map(transform, CHEST_GRID).numpy()[is_rib] - 1).max() < 0.1


def test_contrast_agent_is_not_classified_as_bone():
    values, is_rib, offsets = create_chest(CHEST_GRID, 9, 450)
    is_vessel = (np.abs(offsets[0]) < 1) & (np.abs(offsets[2]) < 6) & (offsets[1] > 17)  # In the lung.
    image = tm.Image.from_array(
        np.random.default_rng(0).normal(np.where(is_vessel, 450, values), 15), CHEST_GRID.affine
    )
    pyramid = ImagePyramid.from_image(image)
    is_bone = tm.resample(tm.Image(classify_tissue(image, pyramid).bone[0], pyramid.grid), CHEST_GRID).numpy() > 0.5
    assert is_bone[is_rib].mean() > 0.9
    assert is_bone[np.linalg.norm(offsets, axis=0) < 9].mean() < 0.01
    assert not is_bone[is_vessel].any()


def test_dense_bone_does_not_hide_soft_tissue_motion():
    displacement, distance = create_piston_motion(CHEST_GRID.shape, 1)
    moving = np.select([distance > 8, distance > 5], [-1000, 2000], 40 + 8 * create_texture(CHEST_GRID.shape, 0))
    transform = fit_same_subject(moving, displacement, CHEST_GRID)
    assert compute_error_voxels(transform, displacement, distance < -4, CHEST_GRID) < 0.4


@pytest.mark.parametrize("grid", [GRID, create_axis_aligned_grid((90, 110, 1), 2.0)], ids=["3d", "2d"])
def test_search_recovers_large_local_motion_across_contrasts(grid):
    displacement, distance = create_piston_motion(grid.shape, 8)
    fixed, moving = create_pair(displacement, grid)
    moving = tm.Image.from_array(np.exp(-0.3 * moving.numpy()), grid.affine)
    transform = tm.register(fixed, moving, stages="search").transform
    assert compute_error_voxels(transform, displacement, np.abs(distance) > 5, grid) < 1
    assert compute_jacobian_map(transform, grid).data.min() > 0


def test_search_rejects_restrict():
    with pytest.raises(InputError, match="search is unconstrained"):
        tm.register(*create_pair(0), stages="search,dense", restrict="j")


@pytest.mark.parametrize(("moving_axis", "moving_start"), [(2, 0), (0, 2)], ids=["crossed", "parallel"])
def test_stacks_of_thick_slices_are_not_deformed(moving_axis, moving_start):
    texture, stacks = np.tile(create_texture((40, 40, 40), 0), (2, 1, 1)), []
    for axis, start in ((0, 0), (moving_axis, moving_start)):
        factors, block = np.where(np.arange(3) == axis, 5, 1), texture[start : start + 40, :40, :40]
        slices = block.reshape(np.c_[40 // factors, factors].ravel()).mean((1, 3, 5))
        stacks.append(tm.Image.from_array(slices, create_affine_matrix(2.0 * factors, factors - 1 + (2 * start, 0, 0))))
    transform = tm.Dense()(ImagePair(*stacks), tm.Affine()).transform
    points = np.random.default_rng(0).uniform(15, 65, (500, 3))
    assert np.linalg.norm(transform.map_points(points) - points, axis=1).mean() < 0.35
