import csv
import json
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image as Pillow
from scipy.ndimage import gaussian_filter
from scipy.stats import entropy
from typer.testing import CliRunner

import transmorph as tm
from transmorph.cli.main import app
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.datasets.manifests import read_cases

SPACING = (1.2, 0.8, 2.5)
GRID = Grid((26, 30, 22), create_affine_matrix(np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]) * SPACING, (5, 9, -20)))


def create_smooth_noise(seed, shape=GRID.shape):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return (values / values.std()).astype(np.float32)


def quantize_labels(values):
    return np.digitize(values, (-0.5, 0.3, 1.2)).astype(np.uint8)


def create_image(values):
    return tm.Image.from_array(values, GRID.affine)


@pytest.fixture
def cases(tmp_path):
    """Two cases whose fields fold, with their results."""
    for seed, role in enumerate(("fixed", "moving")):
        values = create_smooth_noise(0) + 0.4 * seed * create_smooth_noise(1)
        tm.write_image(create_image(values), tmp_path / f"{role}.nii.gz")
        tm.write_image(create_image(quantize_labels(values)), tmp_path / f"{role}_labels.nii.gz")
        points = GRID.centre * (-1, -1, 1) + np.random.default_rng(seed).normal(0, 3, (7, 3))
        np.savetxt(tmp_path / f"{role}.txt", points, header="point\n7", comments="")
    files = "fixed.nii.gz,moving.nii.gz,fixed_labels.nii.gz,moving_labels.nii.gz,fixed.txt,moving.txt"
    for name, ids in (("cases.csv", ("a", "b")), ("special_ids.csv", ("=1+1", "../é"))):
        header = "id,fixed,moving,fixed_labels,moving_labels,fixed_points,moving_points"
        (tmp_path / name).write_text("\n".join([header, *(f"{key},{files}" for key in ids)]), encoding="utf-8")
        for seed, case in enumerate(read_cases(tmp_path / name), 1):
            displacement = torch.from_numpy(np.stack([seed * create_smooth_noise(5 + axis) for axis in range(3)]))
            transform = DisplacementFieldTransform.from_displacement(displacement[None], GRID).then(
                tm.Affine(create_affine_matrix(1.02, (0.3, 0.1, -0.4)))
            )
            tm.write_transform(transform, tmp_path / "results" / case.directory_name / "transform.h5", GRID, GRID)
    return tmp_path


def test_evaluate_means_match_independent_scorer(shared, cases):
    expected = runpy.run_path(str(shared / "tools" / "score.py"))["score_all"](cases / "cases.csv", cases / "results")
    actual = tm.evaluate(cases / "results", pairs=cases / "cases.csv")["mean"]
    assert expected["folded_pct"] > 1
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("depth", [7, 50, 51, 97])
def test_slabwise_ssim_matches_skimage(depth):
    from skimage.metrics import structural_similarity

    from transmorph.evaluation.image_similarity import compute_ssim

    rng, shape = np.random.default_rng(depth), (depth, 13, 14)
    fixed = rng.random(shape, np.float32)
    warped = fixed + rng.random(shape, np.float32) * np.linspace(0, 1, depth, dtype=np.float32)[:, None, None]
    mask, margin = rng.random(shape) > 0.5, 5 * (depth > 10)
    padded = (np.pad(volume, ((5, 5), (0, 0), (0, 0)), "edge") for volume in (fixed, warped))
    ssim = structural_similarity(*padded, data_range=1, gaussian_weights=True, use_sample_covariance=False, full=True)
    inner = np.s_[margin : depth - margin, 5:-5, 5:-5]
    actual = compute_ssim(
        torch.from_numpy(fixed)[None, None], torch.from_numpy(warped)[None, None], torch.from_numpy(mask), 1
    )
    assert actual == pytest.approx(ssim[1][5:-5][inner][mask[inner]].mean(), abs=1e-5)


def test_mutual_information_of_relabelled_image_equals_entropy():
    levels = quantize_labels(create_smooth_noise(0))
    scores = tm.evaluate(fixed=create_image(levels), moving=create_image(np.array([50, 0, 90, 20])[levels]))
    assert scores["mutual_information"] == pytest.approx(entropy(np.bincount(levels.ravel())))


def test_sdlogj_and_inverse_consistency_match_closed_forms():
    i = np.indices(GRID.shape, np.float32)[0]
    field = DisplacementFieldTransform.from_displacement(
        torch.from_numpy(np.stack((0.01 * i**2, 0 * i, 0 * i)))[None], GRID
    )
    inner = (i > 0) & (i < 25)
    scores = tm.evaluate(field, fixed_mask=create_image(inner), backward=tm.Affine())
    assert scores["sdlogj"] == pytest.approx(np.log(1 + 0.02 * i[inner]).std(), rel=1e-4)
    assert scores["inverse_consistency_mm"] == pytest.approx(1.2 * np.mean(0.01 * i[inner] ** 2), rel=1e-4)
    assert 0 < tm.evaluate(field)["inverse_consistency_mm"] < 0.01
    assert scores["folded_pct"] == 0


def test_identical_images_have_no_psnr_and_unit_ssim():
    scores = tm.evaluate(fixed=create_image(create_smooth_noise(0)), moving=create_image(create_smooth_noise(0)))
    assert scores["psnr_db"] is None
    assert 1 - 1e-6 < scores["ssim"] <= 1


def test_evaluate_ignores_nan_and_masked_out_voxels():
    fixed, inside = create_smooth_noise(0), np.indices(GRID.shape)[0] < 12
    moving = fixed + np.where(inside, 0.1, 5).astype(np.float32)
    fixed[3, 4, 5] = np.nan
    scores = tm.evaluate(fixed=create_image(fixed), moving=create_image(moving), fixed_mask=create_image(inside))
    assert scores["psnr_db"] == pytest.approx(20 * np.log10((np.nanmax(fixed) - np.nanmin(fixed)) / 0.1), abs=1e-2)
    assert np.isfinite(list(scores.values())).all()


def test_label_lost_by_warp_has_zero_dice_and_no_distance():
    labels = np.zeros(GRID.shape, np.int64)
    labels[..., :2], labels[..., 8:16] = 2**40, 3
    with pytest.warns(InputWarning, match="no voxels after warping"):
        scores = tm.evaluate(
            tm.Affine(create_affine_matrix(offset=(0, 0, 5))),
            fixed_labels=create_image(labels),
            moving_labels=create_image(labels),
        )
    assert scores["labels"][2**40] == {"dice": 0, "hd95_mm": None, "mean_surface_mm": None}
    assert (scores["dice"], scores["hd95_mm"]) == pytest.approx((0.75 / 2, 5))


def test_command_prints_scores_and_escapes_csv_ids(cases):
    for name in ("scores.csv", "scores.json"):
        arguments = ["evaluate", cases / "results", "--pairs", cases / "special_ids.csv", "-o", cases / name]
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0
    written = json.loads((cases / "scores.json").read_text())
    rows = list(csv.DictReader((cases / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert [row["id"] for row in rows] == ["'=1+1", "../é"]
    assert float(rows[0]["dice_2"]) == written["cases"]["=1+1"]["labels"]["2"]["dice"]
    assert f"{written['mean']['dice']:.4f}" in result.output


def test_evaluate_resolves_id_pattern(cases):
    for name in "ab":
        tm.convert(cases / "results" / name, cases / f"{name}_warp.nii.gz")
    actual, expected = (
        tm.evaluate(cases / path, pairs=cases / "cases.csv") for path in ("{id}_warp.nii.gz", "results")
    )
    for name in ("dice", "folded_pct", "tre_mm", "ssim"):
        assert actual["mean"][name] == pytest.approx(expected["mean"][name], abs=1e-3)


def test_evaluate_rejects_invalid_inputs(cases):
    labels, empty = create_image(quantize_labels(create_smooth_noise(0))), create_image(np.zeros(GRID.shape))
    (cases / "results" / "b" / "transform.h5").unlink()
    for options, message in (
        ({}, "nothing to score"),
        ({"moving_labels": labels}, "in pairs"),
        ({"fixed_labels": labels, "moving_labels": empty}, "no non-zero label in common"),
        ({"fixed": labels, "moving": empty}, "blank"),
        ({"fixed": labels, "moving": labels, "fixed_mask": empty}, "mask is 0 throughout"),
        ({"fixed_points": np.ones((2, 3)), "moving_points": np.ones((3, 3))}, "rows must correspond"),
        ({"pairs": cases / "cases.csv", "out": cases / "scores.xlsx"}, "json or .csv"),
        ({"pairs": cases / "cases.csv", "out": cases / "cases.csv", "overwrite": True}, "replace this input"),
        ({"transform": cases / "results", "pairs": cases / "cases.csv"}, "case b: .*transform.h5"),
    ):
        with pytest.raises(InputError, match=message):
            tm.evaluate(**options)


def test_evaluate_warns_about_unmatched_label():
    labels = quantize_labels(create_smooth_noise(0))
    with pytest.warns(InputWarning, match="label 3 is not in"):
        assert (
            tm.evaluate(fixed_labels=create_image(labels), moving_labels=create_image(labels * (labels != 3)))["dice"]
            == 1
        )


@pytest.mark.parametrize("arguments", ["--fixed-labels a.png --moving-labels b.png", "--pairs cases.csv"])
def test_command_prints_distances_of_raster_images_in_pixels(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    for name, offset in (("a.png", 0), ("b.png", 3)):
        Pillow.fromarray(np.pad(np.ones((8, 8), np.uint8), ((4, 4), (2 + offset, 8 - offset)))).save(name)
    (tmp_path / "cases.csv").write_text("fixed,moving,fixed_labels,moving_labels\na.png,b.png,a.png,b.png")
    with mock.patch("gc.freeze"):
        output = CliRunner().invoke(app, ["evaluate", *arguments.split()], catch_exceptions=False).output
    assert "HD95, pixels 3.0000" in " ".join(output.split())
    assert "mm" not in output
