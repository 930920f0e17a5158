import numpy as np
import pytest
import torch

import transmorph as tm
from tests.helpers.models import create_perturbed_model
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    create_random_tensor,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from tests.helpers.training import (
    SLICE_SHAPE,
    VOLUME_SHAPE,
    compose_train_config,
    create_data_module,
    create_subject,
    reorient_image,
    write_subjects,
)
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.random import create_random_field
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform
from transmorph.io.images import read_image
from transmorph.losses.base import to_3d_displacement
from transmorph.networks.base import Prediction
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.learned.field_fusion import fuse_displacements
from transmorph.registration.learned.refinement import RefinementStage
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.runner import run_stages
from transmorph.stage import ImagePair
from transmorph.training.data.dataset import ValidationDataset


def predict_transform(fixed, moving, initial=None):
    stage = NetworkStage(create_perturbed_model(fixed.grid.ndim))
    return run_stages(ImagePair(fixed, moving, initial_transform=initial), [stage])[0]


@pytest.mark.parametrize("shape", [VOLUME_SHAPE, SLICE_SHAPE, (26, 1, 30), (1, 26, 30)])
def test_network_stage_is_invariant_to_axis_order(shape):
    (fixed, labels), (moving, _) = create_subject(0, shape), create_subject(1, shape)
    expected, points = predict_transform(fixed, moving), sample_foreground_points(labels)
    assert compute_mean_error(expected, Affine(), points) > 0.5
    for order, flips in (((2, 0, 1), (0,)), ((1, 0, 2), (0, 1, 2))):
        actual = predict_transform(reorient_image(fixed, order, flips), reorient_image(moving, (0, 2, 1), (1,)))
        assert compute_mean_error(actual, expected, points) < 1e-3
    assert not (expected.map_points(points) - points)[:, np.array(shape) == 1].any()


def test_network_stage_composes_with_initial_transform():
    (fixed, labels), (moving, _) = create_subject(0), create_subject(1)
    header_transform = Affine(create_affine_matrix(create_rotation_matrix(np.array([0.5, -0.3, 0.9])), (40, -25, 10)))
    actual = predict_transform(fixed, transform_header(moving, header_transform.matrix), header_transform)
    expected = predict_transform(fixed, moving).then(header_transform)
    assert compute_mean_error(actual, expected, sample_foreground_points(labels)) < 1e-3


def test_network_stage_matches_validation_preprocessing(tmp_path):
    sample = ValidationDataset(create_data_module(compose_train_config(f"data.subjects={write_subjects(tmp_path)}")))[0]
    expected = (
        create_perturbed_model().network(*(sample[name][None] for name in ("fixed", "moving", "overlap"))).displacement
    )
    fixed, moving = (read_image(tmp_path / f"{index}_image.nii") for index in (2, 0))
    torch.testing.assert_close(predict_transform(fixed, moving).shift_on(fixed.grid), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ndim", [2, 3])
def test_affine_network_matrix_matches_displacement(ndim, monkeypatch):
    grid = create_oblique_grid((19, 1, 17) if ndim == 2 else (13, 15, 11), (5.0, 3.0, 4.5))
    (fixed, labels), (moving, _) = create_head_phantom(grid, 0), create_head_phantom(grid, 1)
    model = create_perturbed_model(ndim, "affine")
    pair, points = ImagePair(fixed, moving, initial_transform=Affine()), sample_foreground_points(labels, 1)
    actual = NetworkStage(model)(pair, pair.initial_transform).transform
    monkeypatch.setattr(model.network, "linear", False)
    assert isinstance(actual, Affine)
    assert compute_mean_error(actual, Affine(), points) > 0.3
    assert compute_mean_error(actual, NetworkStage(model)(pair, pair.initial_transform).transform, points) < 1e-3


def test_affine_network_falls_back_to_centroid_alignment():
    (fixed, labels), offset_transform = create_subject(0), Affine(create_affine_matrix(offset=(300, -200, 90)))
    stage = NetworkStage(create_perturbed_model(3, "affine", passes=[2, 1, 1, 1]))
    actual, (record,), _ = run_stages(ImagePair(fixed, transform_header(fixed, offset_transform.matrix)), [stage])
    assert record["kept"] == "start"
    assert compute_mean_error(actual, offset_transform, sample_foreground_points(labels)) < 0.01


@pytest.mark.parametrize("shape", [VOLUME_SHAPE, SLICE_SHAPE])
def test_bayesian_stage_returns_mean_and_uncertainty_maps(shape):
    fixed, moving = (reorient_image(create_subject(seed, shape)[0], (2, 0, 1), (1,)) for seed in (0, 1))
    model, pair, displacements = create_perturbed_model(fixed.grid.ndim, "bayes"), ImagePair(fixed, moving), []
    same_seed_maps, other_seed_maps = (NetworkStage(model, seed=seed)(pair, Affine()).maps for seed in (0, 1))
    model.network.register_forward_hook(lambda module, inputs, output: displacements.append(output.displacement))
    result, grid = NetworkStage(model)(pair, Affine()), model.preprocessing.compute_network_grid(fixed.grid)
    voxels = np.indices(fixed.grid.shape).reshape(3, -1).T
    points, maps = Affine(fixed.grid.affine).map_points(voxels), result.maps
    sampled_points = np.array(
        [
            DisplacementFieldTransform.from_displacement(to_3d_displacement(displacement), grid).map_points(points)
            for displacement in displacements
        ]
    )
    np.testing.assert_allclose(result.transform.map_points(points), sampled_points.mean(0), atol=1e-4)
    expected_deviation = np.sqrt(sampled_points.var(0, ddof=1).sum(1))
    np.testing.assert_allclose(maps["transformation_uncertainty"].data.flatten(), expected_deviation, atol=1e-3)
    assert set(maps) == {"transformation_uncertainty", "appearance_uncertainty"}
    for name, image in maps.items():
        assert image.grid.matches(fixed.grid)
        assert torch.equal(image.data, same_seed_maps[name].data)
        assert not torch.equal(image.data, other_seed_maps[name].data)


@pytest.mark.parametrize(("name", "is_folded"), [("transmorph", True), ("diff", False), ("bspline", False)])
def test_network_stage_removes_folding_if_diffeomorphic(name, is_folded, monkeypatch):
    model, fixed = create_perturbed_model(3, name), create_subject(0)[0]
    monkeypatch.setattr(model.network, "forward", lambda *_: Prediction(3 * create_random_tensor(1, 3, *VOLUME_SHAPE)))
    actual = NetworkStage(model)(ImagePair(fixed, fixed), Affine()).transform
    assert (compute_jacobian_determinant(actual.shift_on(fixed.grid)).min() <= 0) == is_folded


def test_network_stage_rejects_dimension_mismatch():
    with pytest.raises(InputError, match=r"is 2-D .* trained on 3-D"):
        NetworkStage(create_perturbed_model()).validate_pair(
            ImagePair(create_subject(0, SLICE_SHAPE)[0], create_subject(1, SLICE_SHAPE)[0])
        )


def test_network_stage_rejects_implausible_spacing():
    oversized = transform_header(create_subject(0)[0], create_affine_matrix(1000.0))
    with pytest.raises(InputError, match="Check the voxel size"):
        NetworkStage(create_perturbed_model()).validate_pair(ImagePair(oversized, oversized))


def test_refinement_outperforms_network_and_solver():
    grid, rng = create_axis_aligned_grid((1, 120, 100), 2.0), np.random.default_rng(0)
    moving, labels = create_head_phantom(grid)
    true_transform = create_random_field(grid, rng, 4.0, 60)
    fixed, points = tm.resample(moving, grid, true_transform), sample_foreground_points(labels)
    fixed = replace_data(fixed, fixed.data + 150 * create_random_tensor(*fixed.data.shape))
    network_field = DisplacementFieldTransform.from_displacement(
        create_random_field(grid, rng, 1.0, 10).then(true_transform).shift_on(grid), grid
    )
    pair = ImagePair(fixed, moving)
    refined, solver_only = (
        RefinementStage(tm.Dense())(pair, network_field).transform,
        tm.Dense()(pair, tm.Affine()).transform,
    )
    baseline_error = min(
        compute_mean_error(baseline, true_transform, points) for baseline in (network_field, solver_only)
    )
    assert compute_mean_error(refined, true_transform, points) < 0.9 * baseline_error


@pytest.mark.parametrize("is_excluded", [False, True])
def test_fusion_takes_correct_field_of_each_region_outside_exclusions(is_excluded):
    grid = create_axis_aligned_grid((1, 96, 64), 1.0)
    texture = smooth_gaussian(create_random_tensor(1, 1, *grid.shape), (0, 1, 1))
    image = ImagePyramid(texture / texture.abs().max(), None, grid)
    (default, alternative), weight = torch.zeros(2, 1, 3, *grid.shape), torch.ones_like(texture)
    default[:, 2, :, :48], alternative[:, 2, :, 48:] = 3.0, -3.0  # The true displacement is 0.
    weight[:, :, :, :48] = not is_excluded
    fused = fuse_displacements(image.multiply_weight(weight), image, default, alternative, tm.Affine())[0, 2, 0]
    assert fused[16:32, 20:44].numpy() == pytest.approx(3.0 * is_excluded, abs=0.05)
    assert fused[64:, 20:44].numpy() == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(
    ("name", "spacings", "quality", "expected_shape"),
    [
        ("pyramid", [(1, 1), (1, 1)], "default", [48, 48]),
        ("pyramid", [(1, 6), (1, 1)], "default", [48, 12]),
        ("pyramid", [(1, 1), (2, 2)], "best", [24, 24]),
        ("pyramid", [(1, 1), (1, 1)], "fast", [12, 12]),
        ("pyramid", [(3.2, 3.2), (1, 1)], "default", [12, 12]),
        ("transmorph", [(1, 1), (1, 1)], "default", [12, 12]),
    ],
)
def test_pyramid_runs_at_finest_spacing_of_both_images(name, spacings, quality, expected_shape):
    images = [
        tm.Image.from_array(create_random_tensor(round(48 / x), round(48 / y), 1).numpy(), np.diag([x, y, 1, 1]))
        for x, y in spacings
    ]
    stage = NetworkStage(create_perturbed_model(2, name), quality=quality)
    assert stage(ImagePair(*images), Affine()).diagnostics["grid"] == [1, *expected_shape]


@pytest.mark.parametrize("name", ["pyramid", "transmorph"])
def test_smoothness_reaches_conditioned_model_and_is_reported_as_unused_otherwise(name, tmp_path):
    (fixed, labels), (moving, _) = create_subject(0, SLICE_SHAPE), create_subject(1, SLICE_SHAPE)
    create_perturbed_model(2, name, conditioned=True).save(path := tmp_path / "model.safetensors")
    default, stiff = (tm.register(fixed, moving, stages=f"model:{path}", smoothness=value) for value in (1, 20))
    assert compute_mean_error(default.transform, stiff.transform, sample_foreground_points(labels)) > 1e-3
    with pytest.warns(InputWarning, match="smoothness=2 has no effect"):
        RegistrationConfig(model=create_perturbed_model(2, name), smoothness=2).build_stages()


def test_second_run_of_multimodal_pyramid_receives_one_contrast_without_bias_field():
    fixed = create_head_phantom(create_axis_aligned_grid((1, 96, 96), 2.0))[0]
    folded = (fixed.data / fixed.data.max() - 0.5).abs() * torch.linspace(0.6, 1.0, 96)
    model, correlations, fractions = create_perturbed_model(2, "pyramid", multimodal=True), [], []
    model.network.register_forward_pre_hook(
        lambda _, inputs: correlations.append(torch.cat(inputs[:2]).flatten(1).corrcoef()[0, 1].item())
    )
    pair = ImagePair(fixed, replace_data(fixed, folded))
    pair.report_progress = fractions.append
    NetworkStage(model)(pair, Affine())
    assert correlations[0] < 0.5 and correlations[1] > 0.9
    assert fractions == [0, 0.5]


@pytest.mark.parametrize("name", ["pyramid", "transmorph"])
def test_network_output_does_not_depend_on_excluded_intensities(name):
    image = create_head_phantom(create_axis_aligned_grid((1, 96, 96), 2.0))[0]
    is_used = torch.ones_like(image.data)
    is_used[..., 40:56, 40:56] = 0
    stage, mask = NetworkStage(create_perturbed_model(2, name)), replace_data(image, is_used)
    intact, lesioned = (
        stage(ImagePair(image, replace_data(image, data), None, mask), Affine()).transform.shift_on(image.grid)
        for data in (image.data, image.data * is_used)
    )
    assert intact.abs().max() > 0.01
    torch.testing.assert_close(lesioned, intact, atol=1e-3, rtol=0)


def test_restricted_refinement_keeps_other_axes_of_network_field():
    image = create_head_phantom(grid := create_axis_aligned_grid((1, 64, 64), 3.0))[0]
    network_field = create_random_field(grid, np.random.default_rng(0), 2.0, 15)
    refined = RefinementStage(tm.Dense(restrict="j", quality="fast"))(ImagePair(image, image), network_field).transform
    assert refined.components[-1] is network_field
    assert refined.components[0].shift_on(grid)[:, 2].abs().max() < 1e-4


@pytest.mark.parametrize("multimodal", [False, True])
def test_multimodal_pyramid_discards_a_deformation_between_aligned_contrasts(multimodal):
    fixed, labels = create_subject(0)
    moving = replace_data(fixed, (fixed.data - fixed.data.max() / 2).abs())
    result = NetworkStage(create_perturbed_model(3, "pyramid", multimodal=multimodal))(
        ImagePair(fixed, moving), Affine()
    )
    assert (compute_mean_error(result.transform, Affine(), sample_foreground_points(labels)) == 0) == multimodal
