import json
from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.helpers.learn2reg import create_pair_entry, get_scan_path, write_dataset
from transmorph.errors import InputError
from transmorph.io.datasets.learn2reg import format_pair_name
from transmorph.io.datasets.manifests import read_cases, read_subjects
from transmorph.io.images import read_grid
from transmorph.io.points import open_points, read_points


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path)


def get_splits(rows):
    return {row.id: row.split for row in rows}


def test_dataset_lists_released_pairs_once_and_excludes_held_out_scans_from_training(dataset):
    expected = {"0003_0004": "val", "0004_0005": "val", "0001_0002": "train", "0002_0005": "val"}
    assert get_splits(read_cases(dataset)) == expected
    assert list(get_splits(read_cases(dataset, for_evaluation=True))) == ["0003_0004", "0004_0005"]
    assert list(get_splits(read_subjects(dataset)).values()) == ["train", "train", "val", "val", "val"]


@pytest.mark.parametrize(
    ("section", "expected_ids"),
    [
        ("registration_val", ["0003_0004", "0004_0005"]),
        ("Registration-Test", ["0008_0009"]),
        ("training_paired_images", ["0001_0002", "0003_0004", "0002_0005"]),
    ],
)
def test_read_cases_selects_section_after_colon(dataset, section, expected_ids):
    assert [case.id for case in read_cases(f"{dataset}:{section}", for_evaluation=True)] == expected_ids


def test_read_cases_finds_labels_masks_and_landmarks(dataset):
    case, root = read_cases(dataset)[0], dataset.parent
    assert (case.fixed, case.moving) == (root / get_scan_path(3), root / get_scan_path(4))
    assert case.moving_labels == root / "labelsTr/Task_0004_0000.nii.gz"
    assert case.fixed_mask == root / "masksTr/Task_0003_0000.nii.gz"
    assert case.fixed_points == root / "landmarksTr/Task_0003_0000.csv"
    assert read_subjects(dataset)[1].labels == root / "labelsTr/Task_0002_0000.nii.gz"


def test_read_cases_supports_modality_lists_and_per_pair_keypoints(tmp_path):
    for directory, modalities in (("keypoints01Tr", (0, 1)), ("keypoints02Tr", (0, 2))):
        (tmp_path / directory).mkdir()
        for modality in modalities:
            (tmp_path / directory / f"Task_0007_{modality:04}.csv").write_text("1,2,3\n")
    # The point files are listed with an image suffix, as in ThoraxCBCT.
    paths = {modality: get_scan_path(7, modality) for modality in (0, 2)}
    training = {
        str(modality): [{"image": path, "keypoints02": path.replace("images", "keypoints02")}]
        for modality, path in paths.items()
    }
    pairs = [{"fixed": get_scan_path(7, modality), "moving": get_scan_path(7)} for modality in (1, 2)]
    (tmp_path / "x.json").write_text(json.dumps({"training": training, "registration_val": pairs}))
    cases = read_cases(tmp_path / "x.json")
    assert [case.moving_points.parent.name for case in cases] == ["keypoints01Tr", "keypoints02Tr"]
    assert cases[1].fixed_points == tmp_path / "keypoints02Tr/Task_0007_0002.csv"
    assert len(read_subjects(tmp_path / "x.json")) == 2


@pytest.mark.parametrize(
    ("fixed", "moving", "expected"),
    [
        ("OASIS_0395_0000", "OASIS_0396_0000", "0395_0396"),
        ("NLST_0101_0000", "NLST_0101_0001", "0101_0101"),
        ("ThoraxCBCT_0011_0001", "ThoraxCBCT_0011_0000", "0011_0001_0011_0000"),
        ("CuRIOUS_0003_0000", "CuRIOUS_0003_0002", "0003_0000_0003_0002"),
        ("a", "b", "a_b"),
    ],
)
def test_format_pair_name_matches_challenge_convention(fixed, moving, expected):
    assert format_pair_name(Path(f"{fixed}.nii.gz"), Path(f"{moving}.nii.gz")) == expected


def test_headerless_points_are_voxel_indices_only_inside_dataset(dataset, tmp_path_factory):
    case, outside_path = read_cases(dataset)[0], tmp_path_factory.mktemp("other") / "points" / "bare.csv"
    grid, indices = read_grid(case.fixed), np.loadtxt(case.fixed_points, delimiter=",")
    file = open_points(case.fixed_points, grid)
    np.testing.assert_allclose(file.points, nibabel.affines.apply_affine(nibabel.load(case.fixed).affine, indices))
    file.write(file.points, outside_path, grid)
    np.testing.assert_allclose(np.loadtxt(outside_path, delimiter=","), indices, atol=1e-6)
    with pytest.raises(InputError, match="header"):
        read_points(outside_path, grid)


@pytest.mark.parametrize(
    ("document", "section", "message"),
    [
        (
            {"registration_val": [create_pair_entry(1, 2)]},
            ":registration_test",
            "nothing under 'registration_test'.*registration_val",
        ),
        ({"training": [{"image": get_scan_path(1)}]}, "", "scans, but no pairs"),
        (
            {"registration_val": [{"fixed": get_scan_path(1)}]},
            "",
            "entry 1 of 'registration_val' names no file under 'moving'",
        ),
        ({"registration_val": 3}, "", "cannot be read as a Learn2Reg dataset"),
        ([1, 2], "", "lists no images"),
    ],
)
def test_read_cases_reports_invalid_dataset(tmp_path, document, section, message):
    (tmp_path / "x.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"x.json: .*{message}"):
        read_cases(f"{tmp_path / 'x.json'}{section}")
