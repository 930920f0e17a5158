"""The dense stage: update rules, metrics, masks and explicit schedules."""

import json
import re

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    create_random_tensor,
    remap_intensities,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.losses import MSE
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.scanner_padding import detect_cylinder_padding
from transmorph.runtime.threads import limit_threads
from transmorph.solvers.auto import modality
from transmorph.solvers.folding import remove_folding
from transmorph.stage import ImagePair


def create_deformed_pair(grid=None, magnitude_mm=5):
    """Return the fixed image, the moving image, the true transform, and points in the fixed foreground."""
    moving, labels = create_head_phantom(grid)
    expected = create_random_field(moving.grid, np.random.default_rng(0), magnitude_mm, 45)
    points = sample_foreground_points(tm.resample(labels, labels.grid, expected, labels=True))
    return tm.resample(moving, moving.grid, expected), moving, expected, points


FIXED, MOVING, EXPECTED, POINTS = create_deformed_pair()
INITIAL_ERROR = compute_mean_error(tm.Affine(), EXPECTED, POINTS)
LESION_MASK = torch.from_numpy(np.linalg.norm(np.indices(FIXED.grid.shape).T - (22, 25, 17), axis=-1).T < 5)[None]
SLICE_GRID = create_axis_aligned_grid((90, 110, 1), 2.0)
UPDATE_RULE_NAMES = ["demons", "elastic", "fluid", "flow"]


def compute_relative_error(fixed=FIXED, moving=MOVING, points=POINTS, **options):
    return compute_mean_error(tm.register(fixed, moving, **options).transform, EXPECTED, points) / INITIAL_ERROR


def run_dense(fixed=FIXED, moving=MOVING, **options):
    return tm.Dense(**options)(ImagePair(fixed, moving), tm.Affine())


def get_schedule(result):
    """Return the recorded schedule of a stage result as keyword arguments of `Dense`."""
    levels = result.diagnostics["levels"]
    schedule = {name: [level[name] for level in levels] for name in ("iterations", "gradient_sigma", "field_sigma")}
    return schedule | {"shrink_factors": [level["shrink_factor"] for level in levels]}


@pytest.mark.parametrize("quality", ["fast", "default", "best"])
def test_dense_recovers_invertible_deformation(quality):
    result = tm.register(FIXED, MOVING, quality=quality)
    actual = result.transform
    assert compute_mean_error(actual, EXPECTED, POINTS) < (0.45 if quality == "fast" else 0.3) * INITIAL_ERROR
    assert compute_jacobian_map(actual, FIXED.grid).data.min() > 0
    assert compute_mean_error(actual.then(actual.inverse()), tm.Affine(), POINTS) < 0.1 * FIXED.grid.min_spacing
    assert result.metrics["stages"][1]["metric"] == "lncc"


@pytest.mark.parametrize("metric", ["mind", "mi", "mse"])
def test_dense_converges_with_metric(metric):
    assert compute_relative_error(metric=metric, stages="dense") < 0.55


@pytest.mark.parametrize("update_rule", UPDATE_RULE_NAMES)
@pytest.mark.parametrize("shape", [(90, 80, 1), (30, 36, 26)])
def test_update_rule_recovers_deformation_on_oblique_grid(update_rule, shape):
    grid = create_oblique_grid(shape, np.divide((150, 170, 160), shape))
    fixed, moving, expected, points = create_deformed_pair(grid)
    result = tm.register(fixed, moving, stages=[tm.Dense(kind=update_rule)])
    initial_error = compute_mean_error(tm.Affine(), expected, points)
    assert result.metrics["stages"][0]["name"] == update_rule
    assert compute_mean_error(result.transform, expected, points) < 0.5 * initial_error
    assert compute_jacobian_map(result.transform, fixed.grid).data.min() > 0


@pytest.mark.parametrize("update_rule", UPDATE_RULE_NAMES)
def test_update_rule_displaces_only_along_restricted_axis(update_rule):
    fixed, moving, _, points = create_deformed_pair(create_oblique_grid((50, 60, 1), (3.0, 2.5, 4.0)))
    actual = tm.register(fixed, moving, stages=[tm.Dense("mse", restrict="j", kind=update_rule)]).transform
    max_displacement = np.abs((actual.map_points(points) - points) @ moving.grid.world_to_voxel[:3, :3].T).max(0)
    assert max(max_displacement[0], max_displacement[2]) < 1e-3 < 0.5 < max_displacement[1]


@pytest.mark.parametrize(
    ("attribute", "message"), [("local", "no per-voxel gradient"), ("differentiable", "no gradient")]
)
def test_dense_rejects_unsupported_metric(attribute, message):
    with pytest.raises(InputError, match=message):
        tm.Dense(type("UnsupportedMetric", (MSE,), {attribute: False})())


@pytest.mark.parametrize("metric", ["mi", "nmi", "cr"])
def test_information_metric_does_not_drift_on_smooth_image(metric):
    image, labels = create_head_phantom(SLICE_GRID)
    smoothed = replace_data(image, smooth_gaussian(image.data[None], (3, 3, 0))[0])
    actual = tm.register(smoothed, smoothed, stages="dense", metric=metric).transform
    assert compute_mean_error(actual, tm.Affine(), sample_foreground_points(labels)) < 0.1 * image.grid.min_spacing


@pytest.mark.parametrize(
    "change_contrast", [remap_intensities, lambda image: replace_data(image, (1200 - image.data) * (image.data > 100))]
)
def test_auto_metric_detects_multimodal_pair(change_contrast):
    result = tm.register(FIXED, change_contrast(MOVING))
    assert result.metrics["stages"][1]["metric"] == "mixed"
    assert compute_mean_error(result.transform, EXPECTED, POINTS) < 0.5 * INITIAL_ERROR


def test_auto_metric_is_mixed_for_nearly_proportional_contrasts(monkeypatch):
    monkeypatch.setattr(modality, "_compute_linearity", lambda counts: torch.tensor([0.88]))
    result = tm.register(FIXED, MOVING)
    assert result.metrics["stages"][1]["metric"] == "mixed"
    assert "subject" in result.metrics["stages"][1]
    assert compute_mean_error(result.transform, EXPECTED, POINTS) < 0.3 * INITIAL_ERROR


def test_dense_is_robust_to_bias_field():
    assert compute_relative_error(moving=replace_data(MOVING, MOVING.data * torch.linspace(0.5, 1.5, 36))) < 0.3


@pytest.mark.parametrize("grid", [SLICE_GRID, create_axis_aligned_grid((90, 110, 6), (2.0, 2.0, 10.0))])
def test_dense_registers_slice_and_thin_stack(grid):
    fixed, moving, expected, points = create_deformed_pair(grid, magnitude_mm=3)
    actual = tm.register(fixed, moving).transform
    assert compute_mean_error(actual, expected, points) < 0.6 * compute_mean_error(tm.Affine(), expected, points)


def test_dense_returns_identity_for_equal_images():
    actual = tm.register(MOVING, MOVING).transform
    assert compute_mean_error(actual, tm.Affine(), POINTS) < 0.05 * MOVING.grid.min_spacing


@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_dense_ignores_excluded_lesion(role):
    images, transforms = {"fixed": FIXED, "moving": MOVING}, []
    for seed in (0, 1):
        lesion = 900 * create_random_tensor(*LESION_MASK.shape, seed=seed)
        image = replace_data(images[role], torch.where(LESION_MASK, lesion, images[role].data))
        options = images | {role: image, f"{role}_exclude": replace_data(FIXED, LESION_MASK)}
        transforms.append(tm.register(**options).transform)
    # The transforms differ slightly, because the lesion still affects the intensity range.
    assert compute_mean_error(*transforms, POINTS) < 0.05 * FIXED.grid.min_spacing
    assert compute_mean_error(transforms[0], EXPECTED, POINTS) < 0.35 * INITIAL_ERROR


def test_dense_applies_mask_on_different_grid():
    mask_grid = Grid((5, 12, 10), create_axis_aligned_grid((10, 12, 10), 16.0).affine)
    mask = tm.Image(torch.ones(1, *mask_grid.shape), mask_grid)
    corrupted = FIXED.data.clone()
    corrupted[:, 20:] = FIXED.data[:, 20:].roll(4, 2)
    options = {"fixed": replace_data(FIXED, corrupted), "points": POINTS[POINTS[:, 0] < -4]}
    assert compute_relative_error(**options, fixed_mask=mask) < 0.3 < compute_relative_error(**options)


def test_dense_ignores_voxels_outside_overlap():
    cropped = tm.resample(MOVING, MOVING.grid.get_subgrid((0, 0, 0), (40, 46, 21)))
    assert compute_relative_error(moving=cropped, points=POINTS[POINTS[:, 2] < 0]) < 0.35


def crop_to_cylinder(image, fill_value):
    i, j = np.indices(image.grid.shape)[:2]
    return replace_data(image, torch.where(torch.from_numpy(np.hypot(i - 20, j - 22) < 12), image.data, fill_value))


@pytest.mark.parametrize("fill_value", [0.0, 600.0])
def test_dense_ignores_cylindrical_padding_boundary(fill_value):
    boundary_points = POINTS[np.abs(np.hypot(POINTS[:, 0] - 2, POINTS[:, 1] + 2) - 38) < 5]
    fixed, moving = crop_to_cylinder(FIXED, fill_value), crop_to_cylinder(MOVING, fill_value)
    assert compute_relative_error(fixed, moving, boundary_points) < 0.5


def test_detect_cylinder_padding_rejects_head_and_box():
    box = torch.zeros(40, 40, 40)
    box[8:32, 8:32] = 1
    head = create_head_phantom(create_axis_aligned_grid((40, 40, 40)))[0].data[0]
    assert detect_cylinder_padding(box, np.ones(3)) is None
    assert detect_cylinder_padding(head, np.ones(3)) is None


def test_restrict_refers_to_moving_voxel_axis():
    displacement = torch.zeros(1, 3, *MOVING.grid.shape)
    displacement[0, 1] = 1.5 * torch.sin(torch.arange(40) / 6).view(-1, 1, 1)
    distortion = DisplacementFieldTransform.from_displacement(displacement, MOVING.grid)
    rigid = create_random_affine(MOVING.grid, np.random.default_rng(0), 25, 10)
    fixed, moving = tm.resample(MOVING, MOVING.grid, distortion), transform_header(MOVING, rigid.matrix)
    actual = tm.register(fixed, moving, stages="dense", initial=rigid, restrict="j").transform
    moving_voxels = apply_affine(moving.grid.world_to_voxel, actual.map_points(POINTS))
    fixed_voxels = apply_affine(fixed.grid.world_to_voxel, POINTS)
    assert np.abs((moving_voxels - fixed_voxels)[:, [0, 2]]).max() < 1e-3
    assert compute_mean_error(actual, distortion.then(rigid), POINTS) < 1


def test_dense_uses_second_channel():
    fixed, moving = (replace_data(image, image.data.clamp(max=150)) for image in (FIXED, MOVING))
    assert compute_relative_error([fixed, FIXED], [moving, MOVING]) < 0.6 * compute_relative_error(fixed, moving)


def test_smoothness_reduces_jacobian_variation():
    transforms = [tm.register(FIXED, MOVING, smoothness=smoothness).transform for smoothness in (0.5, 1, 3)]
    deviations = [compute_jacobian_map(transform, FIXED.grid).data.std() for transform in transforms]
    assert deviations == sorted(deviations, reverse=True)


def test_register_is_deterministic():
    with limit_threads(2):
        first, second = (tm.register(FIXED, MOVING).warped.data for _ in range(2))
    assert torch.equal(first, second)


def test_remove_folding_changes_only_folded_region():
    displacement = torch.zeros(1, 3, 30, 30, 30)
    displacement[..., 4:9, 4:9, 4:9] = 8 * create_random_tensor(1, 3, 5, 5, 5) - 4
    displacement[..., 22:, :, :] += 0.3
    actual = remove_folding(displacement, np.ones(3))
    assert compute_jacobian_determinant(displacement).min() < 0 < compute_jacobian_determinant(actual).min()
    assert torch.equal(actual[..., 20:, :, :], displacement[..., 20:, :, :])


def test_register_limits_and_restores_blas_threads():
    def record_thread_counts(*_):
        pools = [pool for pool in threadpool_info() if pool["prefix"] == "libscipy_openblas"]
        thread_counts.append({pool["num_threads"] for pool in pools})

    thread_counts = []
    with threadpool_limits(2, "blas"):
        tm.register(FIXED, MOVING, stages="translation", progress=record_thread_counts)
        record_thread_counts()
    assert thread_counts[0] == {1}
    assert thread_counts[-1] == {2}


def test_dense_removes_folding_at_boundary_of_initial_field():
    field = DisplacementFieldTransform.from_displacement(torch.full((1, 3, *FIXED.grid.shape), 2.0), FIXED.grid)
    initial_transform = tm.Affine(create_affine_matrix(offset=(-3.0, 3.0, -3.0))).then(field)
    assert compute_jacobian_map(initial_transform, FIXED.grid).data.min() < 0.01
    result = tm.register(FIXED, MOVING, stages="dense", initial=initial_transform)
    assert compute_jacobian_map(result.transform, FIXED.grid).data.min() > 0
    assert compute_mean_error(result.transform, EXPECTED, POINTS) < 0.3 * INITIAL_ERROR


@pytest.mark.parametrize(
    ("grid", "change_contrast", "options"),
    [
        (None, lambda image: image, {}),
        (create_axis_aligned_grid((90, 110, 6), (2.0, 2.0, 10.0)), lambda image: image, {"smoothness": 1.5}),
        (SLICE_GRID, remap_intensities, {"quality": "fast"}),
    ],
)
def test_recorded_schedule_reproduces_automatic_schedule(grid, change_contrast, options):
    fixed, moving, _, points = create_deformed_pair(grid)
    expected = run_dense(fixed, change_contrast(moving), **options, subject="different")
    actual = run_dense(fixed, change_contrast(moving), **options, **get_schedule(expected))
    assert actual.diagnostics == {key: value for key, value in expected.diagnostics.items() if key != "selection"}
    np.testing.assert_array_equal(actual.transform.map_points(points), expected.transform.map_points(points))


def test_explicit_schedule_is_not_adapted_to_image():
    # The automatic schedule would omit the two coarsest levels, and scale the sigmas and the iterations.
    expected = {
        "shrink_factors": [500, 16, 3, 1],
        "iterations": [5, 40, 0, 2],
        "gradient_sigma": [3, 2, 1, 0],
        "field_sigma": [1, 0.5, 0.5, 0],
    }
    fixed, moving, *_ = create_deformed_pair(SLICE_GRID)
    result = run_dense(fixed, remap_intensities(moving), smoothness=3, **expected)
    assert get_schedule(result) == expected
    assert [level["voxel_mm"] for level in result.diagnostics["levels"]] == [1000, 32, 6, 2]


def test_explicit_shrink_factors_override_mind_voxel_limit(monkeypatch):
    monkeypatch.setattr("transmorph.solvers.auto.dense._MAX_FEATURE_VOXEL_COUNT", 100)
    assert len(run_dense(metric="mind", iterations=2).diagnostics["levels"]) == 1
    assert len(run_dense(metric="mind", iterations=2, shrink_factors=(4, 2)).diagnostics["levels"]) == 2


def test_unset_schedule_options_stay_automatic():
    expected = get_schedule(run_dense(quality="fast", subject="different"))
    actual = get_schedule(run_dense(quality="fast", iterations=3))
    assert actual == expected | {"iterations": [3] * len(expected["iterations"])}


def test_more_iterations_reduce_error():
    results = [run_dense(shrink_factors=2, iterations=iterations) for iterations in (0, 1, 2, 20)]
    errors = [compute_mean_error(result.transform, EXPECTED, POINTS) for result in results]
    assert errors[0] == pytest.approx(INITIAL_ERROR)
    assert (np.diff(errors) < 0).all()


@pytest.mark.parametrize("name", ["gradient_sigma", "field_sigma"])
def test_larger_sigma_reduces_jacobian_variation(name):
    results = [run_dense(shrink_factors=2, iterations=10, **{name: sigma}) for sigma in (0.5, 4)]
    weak, strong = (compute_jacobian_map(result.transform, FIXED.grid).data.std() for result in results)
    assert strong < 0.85 * weak


@pytest.mark.parametrize("update_rule", UPDATE_RULE_NAMES)
def test_update_rule_accepts_zero_sigmas(update_rule):
    result = run_dense(kind=update_rule, shrink_factors=2, iterations=3, gradient_sigma=0, field_sigma=0)
    assert compute_jacobian_map(result.transform, FIXED.grid).data.min() > 0


def test_schedule_accepts_numpy_values():
    stage = tm.Dense(shrink_factors=np.array([4, 2]), iterations=np.array([3, 2]), field_sigma=np.float32(1))
    assert stage == tm.Dense(shrink_factors=[4, 2], iterations=(3, 2), field_sigma=1)
    record = tm.register(FIXED, MOVING, stages=[stage]).metrics["stages"][0]
    assert [level["iterations"] for level in json.loads(json.dumps(record))["levels"]] == [3, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"shrink_factors": ()},
        {"shrink_factors": (2, 0.5)},
        {"shrink_factors": (1.0, 2.0)},
        {"shrink_factors": "4x2x1"},
        {"iterations": 2.5},
        {"iterations": (10, -1)},
        {"gradient_sigma": float("nan")},
        {"field_sigma": float("inf")},
        {"field_sigma": -1},
        {"iterations": (10, 5, 2), "shrink_factors": (2, 1)},
        {"iterations": (1,) * 9},  # The automatic schedule has fewer levels.
    ],
)
def test_invalid_schedule_error_names_option_and_value(options):
    name, value = next(iter(options.items()))
    with pytest.raises(InputError, match=f"{name}.*{re.escape(repr(value))}"):
        run_dense(**options)


def test_fluid_rejects_field_sigma():
    with pytest.raises(tm.InputError, match="field_sigma=1 has no effect"):
        tm.Dense(kind="fluid", field_sigma=1)
