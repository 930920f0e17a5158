"""Learn2Reg's displacement files, and the benchmarks' scores against their definitions in SciPy and PyTorch."""

import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.ndimage import map_coordinates
from torch.nn import functional
from typer.testing import CliRunner

import transmorph as tm
from tests.helpers.learn2reg import VOLUME_SHAPE, create_smooth_noise, write_dataset
from transmorph.cli.main import app
from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.surface_distance import compute_area_weighted_hd95
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.images import read_grid
from transmorph.io.transforms import write_transform


def create_displacement(seed, amplitude=2.0):
    return np.stack([amplitude * create_smooth_noise(10 * seed + axis) for axis in range(3)])


def load_array(path):
    return nibabel.load(path).get_fdata()


def compute_determinants(displacement):
    gradients = np.stack([np.stack(np.gradient(component), -1) for component in displacement], -2)
    return np.linalg.det(gradients + np.eye(3))


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum() + 1e-12)


@pytest.fixture
def dataset(tmp_path):
    """A Learn2Reg dataset file, with folding transforms in the directory `results`."""
    file = write_dataset(tmp_path)
    for seed, case in enumerate(read_cases(file, for_evaluation=True), 1):
        fixed, moving = read_grid(case.fixed), read_grid(case.moving)
        transform = DisplacementFieldTransform.from_displacement(
            torch.from_numpy(create_displacement(seed))[None], fixed
        ).then(tm.Affine(create_affine_matrix(1, 0.7)))
        write_transform(transform, tmp_path / "results" / case.directory_name / "transform.h5", fixed, moving)
    return file


def test_convert_to_learn2reg_writes_index_displacements_matching_itk(dataset, tmp_path):
    arguments = ["convert", str(tmp_path / "results"), str(tmp_path / "submission"), "--format", "learn2reg"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert sorted(file.name for file in tmp_path.glob("submission/disp*")) == [
        "disp_0003_0004.nii.gz",
        "disp_0004_0005.nii.gz",
    ]
    case, displacement = read_cases(dataset)[1], load_array(tmp_path / "submission/disp_0004_0005.nii.gz")
    assert displacement.shape == (*VOLUME_SHAPE, 3)
    fixed, moving = sitk.ReadImage(case.fixed), sitk.ReadImage(case.moving)
    oracle = sitk.ReadTransform(str(tmp_path / "results/0004_0005/transform.h5"))
    for index in [(0, 0, 0), (3, 17, 8), (17, 21, 14)]:
        mapped = oracle.TransformPoint(fixed.TransformIndexToPhysicalPoint(index))
        expected = np.subtract(moving.TransformPhysicalPointToContinuousIndex(mapped), index)
        np.testing.assert_allclose(displacement[index], expected, atol=1e-3)

    options = {"fixed": case.fixed, "moving": case.moving, "format": "learn2reg"}
    restored = tm.convert(tmp_path / "submission/disp_0004_0005.nii.gz", tmp_path / "back.h5", **options)
    voxels = nibabel.affines.apply_affine(read_grid(case.fixed).affine, [(1, 2, 3), (9, 20, 4)])
    expected = tm.read_transform(tmp_path / "results/0004_0005").map_points(voxels)
    np.testing.assert_allclose(tm.read_transform(restored).map_points(voxels), expected, atol=1e-3)
    single = tm.convert(tmp_path / "results/0004_0005", tmp_path / "one.nii.gz", format="learn2reg")
    np.testing.assert_array_equal(load_array(single), displacement)


def test_submission_is_atomic_and_does_not_overwrite(dataset, tmp_path):
    with pytest.raises(InputError, match=r"case 0001_0002: .*no such file"):
        tm.convert(
            tmp_path / "results", tmp_path / "submission", format="learn2reg", pairs=f"{dataset}:training_paired_images"
        )
    assert not (tmp_path / "submission").exists()
    tm.convert(tmp_path / "results", tmp_path / "submission", format="learn2reg", pairs=dataset)
    with pytest.raises(InputError, match="--overwrite"):
        tm.convert(tmp_path / "results", tmp_path / "submission", format="learn2reg")
    with pytest.raises(InputError, match="would replace this input"):
        tm.evaluate(pairs=f"{dataset}:registration_val", out=dataset, overwrite=True)


def test_results_and_submission_have_equal_scores(dataset, tmp_path):
    tm.convert(tmp_path / "results", tmp_path / "submission", format="learn2reg")
    expected, actual = (
        tm.evaluate(tmp_path / name, pairs=dataset, protocol="learn2reg") for name in ("results", "submission")
    )
    assert expected == actual
    expected, actual = (
        tm.evaluate(tmp_path / name, pairs=dataset)["mean"]["dice"] for name in ("results", "submission")
    )
    assert expected == pytest.approx(actual, abs=1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_learn2reg_scores_match_challenge_definition(dataset, tmp_path, masked):
    # Half-voxel displacements produce nearest-neighbour ties, and positions exactly on the image border.
    displacement = np.round(2 * create_displacement(3)) / 2
    (tmp_path / "submission").mkdir()
    np.savez(tmp_path / "submission/disp_0003_0004.npz", np.moveaxis(displacement, 0, 3).astype(np.float16))
    nibabel.Nifti1Image(np.zeros((*VOLUME_SHAPE, 3)), np.eye(4)).to_filename(
        tmp_path / "submission/disp_0004_0005.nii.gz"
    )
    source, labels = dataset, [1, 2, 3]
    if masked:
        source, labels = tmp_path / "Task_VAL_evaluation_config.json", [1, 3]
        methods = [{"metric": "dice", "labels": labels}, {"metric": "tre", "dest": "landmarks"}]
        pairs = json.loads(dataset.read_text())["registration_val"]
        source.write_text(json.dumps({"evaluation_methods": methods, "eval_pairs": pairs, "masked_evaluation": True}))
    arguments = [
        "evaluate",
        tmp_path / "submission",
        "--pairs",
        source,
        "--protocol",
        "learn2reg",
        "-o",
        tmp_path / "s.json",
    ]
    assert "HD95, voxels" in CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    scores, case = json.loads((tmp_path / "s.json").read_text()), read_cases(dataset)[0]
    actual = scores["cases"]["0003_0004"]

    fixed, warped = (
        load_array(case.fixed_labels),
        map_coordinates(load_array(case.moving_labels), np.indices(VOLUME_SHAPE) + displacement, order=0),
    )
    assert actual["dice"] == pytest.approx(np.mean([compute_dice(fixed == label, warped == label) for label in labels]))
    inner = (slice(2, -2),) * 3
    scored = compute_determinants(displacement)[inner][load_array(case.fixed_mask)[inner] > 0 if masked else ...]
    assert actual["sdlogj"] == pytest.approx(np.log((scored + 3).clip(1e-9)).std(), rel=1e-5)
    fixed_indices, moving_indices = (
        np.loadtxt(file, delimiter=",") for file in (case.fixed_points, case.moving_points)
    )
    mapped = fixed_indices + np.transpose(
        [map_coordinates(component.astype(float), fixed_indices.T) for component in displacement]
    )
    errors = np.linalg.norm((mapped - moving_indices) * nibabel.load(case.moving).header.get_zooms(), axis=1)
    assert actual["tre_mm"] == pytest.approx(errors.mean(), rel=1e-5)
    case_dice = [row["dice"] for row in scores["cases"].values()]
    assert (scores["std"]["dice"], scores["quantile_30"]["dice"]) == pytest.approx(
        (np.std(case_dice), np.quantile(case_dice, 0.3))
    )


def test_identity_preserves_border_of_oblique_image(dataset):
    labels = read_cases(dataset)[0].fixed_labels
    scores = tm.evaluate(fixed_labels=labels, moving_labels=labels, protocol="learn2reg")
    assert (scores["dice"], scores["hd95_voxels"], scores["sdlogj"]) == pytest.approx((1, 0, 0))


@pytest.mark.parametrize(
    ("seed", "expected"), [(0, [51, 74, 25]), (1, [45, 91, 26]), (2, [50, 62, 29]), (3, [50, 72, 22])]
)
def test_hd95_matches_surface_distance_library(seed, expected):
    """`expected` holds the squared results of DeepMind's surface-distance 0.1, which the challenge uses."""
    fixed, warped = (
        np.digitize(create_smooth_noise(noise_seed, (40, 33, 28)), (-1.6, 1.0, 1.8)) ^ 1
        for noise_seed in (seed, seed + 50)
    )
    assert np.square(list(compute_area_weighted_hd95(fixed, warped, [1, 2, 3]).values())) == pytest.approx(expected)


def test_lost_label_has_infinite_hd95_and_null_in_json(dataset, tmp_path):
    labels, translation = read_cases(dataset)[0].fixed_labels, tm.Affine(create_affine_matrix(1, 500))
    with pytest.warns(InputWarning, match="no voxels after warping"):
        scores = tm.evaluate(
            translation, fixed_labels=labels, moving_labels=labels, protocol="learn2reg", out=tmp_path / "s.json"
        )
    assert (scores["dice"], scores["hd95_voxels"]) == (0, np.inf)
    assert json.loads((tmp_path / "s.json").read_text())["hd95_voxels"] is None


def test_evaluate_rejects_half_size_displacement(dataset, tmp_path):
    case = read_cases(dataset)[0]
    np.savez(tmp_path / "disp.npz", np.zeros((3, 9, 11, 7), np.float16))
    with pytest.raises(InputError, match=r"disp.npz: its shape is \(3, 9, 11, 7\).*\(18, 22, 15, 3\)"):
        tm.evaluate(tmp_path / "disp.npz", fixed=case.fixed, moving=case.moving, protocol="learn2reg")


def test_ixi_scores_match_paper_definition():
    structures = [
        (2, 41),
        (3, 42),
        (4, 43),
        (7, 46),
        (8, 47),
        (10, 49),
        (11, 50),
        (12, 51),
        (13, 52),
        (17, 53),
        (18, 54),
    ]
    structures += [(28, 60), (31, 63), (14,), (15,), (16,), (24,)]
    # 77 takes part in the argmax but is not scored; 1001 counts as background; 63 is absent.
    classes = [0, *sorted({label for structure in structures for label in structure} - {63}), 77]
    ids = np.array([*classes, 1001], np.int16)
    fixed, moving = (
        ids[np.digitize(create_smooth_noise(0) + scale * create_smooth_noise(1), np.linspace(-1.5, 1.5, len(ids) - 1))]
        for scale in (0, 0.05)
    )
    displacement, grid = (
        create_displacement(4, 0.3) + 1.5 * create_displacement(5) * (create_smooth_noise(6) > 1.5),
        read_grid(tm.Image.from_array(fixed, np.eye(4))),
    )

    masks = torch.from_numpy(np.stack([np.where(moving == 1001, 0, moving) == label for label in classes])).double()
    coordinates = torch.from_numpy(
        np.moveaxis(np.indices(VOLUME_SHAPE) + displacement, 0, 3) * 2 / np.subtract(VOLUME_SHAPE, 1) - 1
    )
    warped = np.array(classes)[
        functional.grid_sample(masks[None], coordinates.flip(-1)[None], align_corners=True)[0].argmax(0)
    ]
    expected = [
        np.mean([compute_dice(fixed == label, warped == label) for label in structure]) for structure in structures
    ]

    with pytest.warns(InputWarning, match="label 63 is missing"):
        scores = tm.evaluate(
            DisplacementFieldTransform.from_displacement(torch.from_numpy(displacement).float()[None], grid),
            fixed_labels=tm.Image.from_array(fixed, np.eye(4)),
            moving_labels=tm.Image.from_array(moving, np.eye(4)),
            protocol="transmorph-ixi",
        )
    assert sorted(row["dice"] for row in scores["labels"].values()) == pytest.approx(sorted(expected))
    assert scores["dice"] == pytest.approx(np.mean(expected))
    assert scores["folded_grid_pct"] == pytest.approx(100 * np.mean(compute_determinants(displacement) <= 0))
    assert scores["folded_grid_pct"] > 0


def test_ixi_protocol_rejects_other_label_scheme():
    labels = tm.Image.from_array(np.arange(36).reshape(3, 3, 4), np.eye(4))  # The OASIS numbering.
    with pytest.raises(InputError, match="expects FreeSurfer aseg labels"):
        tm.evaluate(fixed_labels=labels, moving_labels=labels, protocol="transmorph-ixi")


def test_learn2reg_dataset_is_accepted_by_register_and_evaluate(tmp_path):
    dataset = write_dataset(tmp_path)
    metrics = tm.register(pairs=f"{dataset}:registration_val", out=tmp_path / "out", stages="rigid", workers=0)
    scores = tm.evaluate(tmp_path / "out", pairs=dataset)["cases"]
    assert list(metrics) == list(scores) == ["0003_0004", "0004_0005"]
    assert scores["0003_0004"]["tre_mm"] == pytest.approx(metrics["0003_0004"]["after"]["tre_mm"])


def test_submission_requires_format_and_rejects_archive(tmp_path):
    (tmp_path / "results" / "0003_0004").mkdir(parents=True)
    (tmp_path / "results" / "0003_0004" / "transform.h5").touch()
    with pytest.raises(InputError, match="--format learn2reg"):
        tm.convert(tmp_path / "results", tmp_path / "submission")
    with pytest.raises(InputError, match="archives are not written"):
        tm.convert(tmp_path / "results", tmp_path / "submission.zip", format="learn2reg")


def test_ixi_protocol_rejects_small_subset_of_freesurfer_ids():
    labels = nibabel.Nifti1Image(np.digitize(create_smooth_noise(0), (0, 1)).astype("u1"), np.eye(4))
    with pytest.raises(InputError, match="expects FreeSurfer aseg labels"):
        tm.evaluate(None, fixed_labels=labels, moving_labels=labels, protocol="transmorph-ixi")
