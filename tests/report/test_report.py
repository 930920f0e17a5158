"""The report's contents and size, without a browser."""

import base64
import itertools
import json
import warnings
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image as Pillow

import transmorph as tm
from tests.helpers.models import create_perturbed_model
from transmorph.cli.terminal import print_scores
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform
from transmorph.registration.learned.stage import NetworkStage
from transmorph.report.html import layers
from transmorph.report.html import scene as scene_module
from transmorph.report.html.page import render_report
from transmorph.report.html.scene import ReportScene
from transmorph.report.views import select_views

DIRECTIONS = dict(zip("RASLPI", np.vstack([np.eye(3), -np.eye(3)]), strict=True))


def evaluate_blob(x, y, z):
    return np.exp(-((x / 20) ** 2) - (y / 15) ** 2 - (z / 12) ** 2)


def test_views_are_invariant_to_all_48_orientations(create_phantom):
    image = create_phantom(lambda x, y, z: np.random.default_rng(0).random(x.shape), (9, 7, 5))
    expected = [layers.sample_intensities(image, view.grid).numpy() for view in select_views(image)]
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        grid = image.grid.permute_axes(order)
        flip = create_affine_matrix(signs, (np.array(signs) < 0) * (np.array(grid.shape) - 1))
        views = select_views(resample(image, Grid(grid.shape, grid.affine @ flip)))
        assert ["".join(view.orientation_labels.values()) for view in views] == ["RLAP", "RLSI", "APSI"]
        for view, slices in zip(views, expected, strict=True):
            np.testing.assert_allclose(layers.sample_intensities(image, view.grid).numpy(), slices, atol=1e-4)


@pytest.mark.parametrize("shape", [(9, 7, 5), (9, 1, 5)])
def test_oblique_orientation_label_lists_nearest_direction_first(shape, create_phantom):
    for rotation in create_rotation_matrix(np.random.default_rng(0).normal(size=(20, 3))):
        views = select_views(create_phantom(evaluate_blob, shape, rotation * (2.0, 2.5, 3.0)))
        assert len(views) == (1 if 1 in shape else 3)
        for view in views:
            x_axis, y_axis, _ = view.grid.affine[:3, :3].T
            for edge, direction in {"left": -x_axis, "right": x_axis, "top": -y_axis, "bottom": y_axis}.items():
                nearest = sorted(DIRECTIONS, key=lambda letter: -DIRECTIONS[letter] @ direction)
                assert view.orientation_labels[edge] and "".join(nearest).startswith(view.orientation_labels[edge])


def test_fold_between_display_voxels_is_located(create_phantom, monkeypatch):
    monkeypatch.setattr(scene_module, "_MAX_VOXEL_COUNTS", {3: 500})
    image, vectors = create_phantom(evaluate_blob), create_phantom(lambda x, y, z: np.zeros((*x.shape, 3), np.float32))
    vectors.data[0, 9, 7, 5] = -5
    data = json.loads(ReportScene(image, image, Affine(), DisplacementFieldTransform(vectors)).encode_layers(True))
    assert data["spots"][0] == {"label": "Worst fold", "mode": "jacobian", "voxel": [8, 7, 5]}
    shape = data["masks"]["folded"]["shape"]
    bits = np.frombuffer(zlib.decompress(base64.b64decode(data["masks"]["folded"]["bytes"])), np.uint8)
    expected = (np.array([8.5, 7.5, 5.5]) / image.grid.shape * shape).astype(int)
    assert np.unpackbits(bits, bitorder="little").nonzero()[0] == [np.ravel_multi_index(expected, shape, order="F")]


def test_poorest_match_is_that_of_verdict(create_phantom):
    result = tm.register(
        create_phantom(evaluate_blob), create_phantom(lambda x, y, z: evaluate_blob(x + 5, y, z)), stages=[]
    )
    spot = {"label": "Poorest match", "mode": "edges", "voxel": result.metrics["poorest_match"]["voxel"]}
    assert json.dumps(spot, separators=(",", ":")) in result.report()


def test_label_boundaries_separate_adjacent_64_bit_ids(create_phantom):
    labels = create_phantom(lambda x, y, z: (x < 0).astype(np.uint64) + np.uint64(2**63), (8, 6, 1))
    horizontal, vertical, _ = layers.compute_label_boundaries(labels, labels.grid)
    assert horizontal[0, :, :-1].tolist() == [[0, 0, 0, 1, 0, 0, 0]] * 6 and not vertical.any()


def test_views_start_in_middle_of_foreground(create_phantom):
    image = create_phantom(lambda x, y, z: 1.0 * (abs(z - 60) < 20), (8, 8, 200), (1.0, 1.0, 1.0))
    axial = json.loads(ReportScene(image, image, Affine(), Affine()).encode_layers())["views"][0]
    assert axial["middleIndex"] == pytest.approx(160, abs=3)


@pytest.mark.parametrize(
    ("shape", "channels"), [((140, 130, 120), 1), ((2300, 1100, 1), 3), ((400, 400, 6), 1), ((70_000, 2, 2), 1)]
)
def test_report_of_noise_is_under_eight_megabytes(shape, channels, metrics):
    torch.manual_seed(0)
    grid = Grid(shape, np.eye(4))
    image = Image(torch.randint(2, (channels, *shape), dtype=torch.uint8) * 255, grid, colour=channels == 3)
    labels = Image(torch.randint(2, (1, *shape)) * (torch.randint(500, (1, *shape)) + 2**60), grid)
    coarse = grid.coarsened(2)
    field = DisplacementFieldTransform(
        Image(torch.randn(3, *coarse.shape) * (torch.tensor(shape) > 6).view(3, 1, 1, 1), coarse)
    )
    metrics["settings"]["metric"] = "long" * 1_000_000
    assert len(render_report(ReportScene(image, image, Affine(), field, labels, labels), metrics).encode()) < 8_000_000


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_large_image_is_sampled_equally_without_float_copy(dtype, create_phantom, metrics, monkeypatch):
    image = create_phantom(
        lambda *coordinates: (1000 * evaluate_blob(*coordinates) - 1000).astype(dtype), (300, 280, 60), (0.2, 0.2, 0.5)
    )
    rotation = Affine(create_affine_matrix(create_rotation_matrix(np.array([0.02, 0, 0.1])), (1, 2, 0)))
    grid = image.grid.coarsened(2)
    interpolated = layers.sample_intensities(image, grid, rotation)
    monkeypatch.setattr(layers, "_MAX_INTERPOLATED_VOXEL_COUNT", 10**6)
    assert (layers.sample_intensities(image, grid, rotation).data - interpolated.data).abs().mean() < 1000 / 255


@pytest.mark.parametrize("verdict", ["ok", "failed"])
def test_only_report_that_did_not_fail_states_confidence(verdict, create_phantom, metrics):
    image = create_phantom(evaluate_blob, (34, 26, 1))
    metrics |= {"verdict": verdict, "uncertainty": {"median_mm": 1.0}}
    page = render_report(ReportScene(image, image, Affine(), Affine(), maps={"uncertainty": image}), metrics)
    assert ("90%" in page, "no error bound" in page) == (verdict == "ok", verdict == "failed")


@pytest.mark.parametrize("value", [0, -3, 1e20, np.nan])
def test_constant_map_is_encoded_as_valid_json(value, create_phantom):
    image = create_phantom(evaluate_blob, (34, 26, 1))
    constant = replace(image, data=torch.full_like(image.data, value))
    text = ReportScene(image, constant, Affine(), Affine(), maps={"custom": constant}).encode_layers()
    low, high = json.loads(text, parse_constant=pytest.fail)["maps"][0]["range"]
    assert low <= np.nan_to_num(value) <= high and low < high


def test_terminal_and_report_give_raster_lengths_in_pixels(tmp_path, capsys):
    Pillow.fromarray(np.random.default_rng(0).integers(255, size=(30, 40), dtype=np.uint8)).save(tmp_path / "a.jpg")
    points = np.array([[-5.0, -6, 0], [-20, -10, 0]])
    result = tm.register(*[tmp_path / "a.jpg"] * 2, stages=[], fixed_points=points, moving_points=points)
    print_scores(None, result.metrics | {"uncertainty": {"median_mm": 1.0}})
    output = capsys.readouterr().out
    assert output.count(", pixels") == 2 and ", mm" not in output and "distance in pixels" in result.report()


@pytest.mark.parametrize("is_fitted", [False, True])
def test_report_distinguishes_fitted_from_independent_landmarks(is_fitted, create_phantom):
    image, points = create_phantom(evaluate_blob), np.random.default_rng(0).uniform(-15, 15, (6, 3))
    with warnings.catch_warnings(action="ignore"):
        result = tm.register(
            image, image, stages=["landmarks"] * is_fitted, fixed_points=points, moving_points=points + 2
        )
    page = result.report()
    assert ("these points drove" in page, "Landmark error" in page) == (is_fitted, not is_fitted)


def test_report_names_every_bayesian_uncertainty_map(create_phantom):
    image = create_phantom(evaluate_blob, (34, 26, 1))
    result = tm.register(image, image, stages=[NetworkStage(create_perturbed_model(2, "bayes"))])
    assert len(result.maps) == 2 and all(f"{name}.nii.gz" in result.report() for name in result.maps)


def test_saved_report_contains_no_file_paths(create_phantom, tmp_path):
    image = create_phantom(evaluate_blob)
    series = replace(image, data=image.data.repeat(2, 1, 1, 1))
    series.data[:, 3, 4, 5] = float("nan")
    paths = [tmp_path / "Doe_Jane" / name for name in ("mrn4711.nii", "mrn4712.nii")]
    paths[0].parent.mkdir()
    tm.write_image(image, paths[0])
    tm.write_image(series, paths[1])
    with pytest.warns(UserWarning, match="mean"):
        tm.register(*paths, stages=[], out=tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "Local correlation" in page and "uncertainty" not in page.lower()
    assert not [word for word in ("Doe_Jane", "mrn471", str(tmp_path)) if word in page]


def test_initial_transform_overlays_slices_of_different_planes(create_phantom):
    axial, coronal = create_phantom(evaluate_blob, (34, 26, 1)), create_phantom(evaluate_blob, (34, 1, 22))
    result = tm.register(axial, coronal, stages=[])
    expected = create_phantom(lambda x, y, z: evaluate_blob(x, 0, y), (34, 26, 1))
    actual = layers.sample_intensities(coronal, axial.grid, result.initial_transform)
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=8 / 255)
    assert "Axial" in result.report()
