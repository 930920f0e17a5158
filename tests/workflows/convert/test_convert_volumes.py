import pickle
from pathlib import Path

import nibabel
import numpy as np
import pytest

import transmorph as tm
from tests.helpers.learn2reg import create_smooth_noise
from transmorph.errors import InputError, InputWarning
from transmorph.io.datasets.manifests import read_cases, read_subjects


def create_subject(seed):
    values = create_smooth_noise(seed, (10, 12, 14))
    labels = np.array([0, 2, 41, 255], np.uint8)[np.digitize(values, (-1, 0, 1))]
    return (values - values.min()) / np.ptp(values), labels


def write_pickle(path, content, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def read_array(path):
    return np.asarray(nibabel.load(path).dataobj)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_convert_pickle_preserves_values_with_freesurfer_geometry(tmp_path, protocol):
    image, labels = create_subject(0)
    source = write_pickle(tmp_path / "s.pkl", (np.asfortranarray(image), labels.astype(">i2")), protocol)
    tm.convert(source, tmp_path / "s.nii.gz")
    np.testing.assert_array_equal(read_array(tmp_path / "s.nii.gz"), image)
    np.testing.assert_array_equal(read_array(tmp_path / "s_labels.nii.gz"), labels)
    affine = nibabel.load(tmp_path / "s.nii.gz").affine
    assert nibabel.aff2axcodes(affine) == ("L", "I", "A")
    np.testing.assert_allclose(nibabel.affines.apply_affine(affine, [(5, 6, 7), (4, 5, 8)]), [(0, 0, 0), (1, 1, 1)])


def test_convert_ixi_directory_writes_lists_with_atlas_as_moving(tmp_path):
    names = ["atlas", "Train/subject_0", "Train/subject_4", "Val/subject_2", "Test/subject_1"]
    for seed, name in enumerate(names):
        write_pickle(tmp_path / "IXI" / f"{name}.pkl", create_subject(seed))
    output_path = tm.convert(tmp_path / "IXI", tmp_path / "ixi")
    assert sorted(subject.split for subject in read_subjects(output_path / "subjects.csv")) == [
        "test",
        "train",
        "train",
        "val",
    ]
    assert len(read_cases(output_path / "cases.csv")) == 4
    (case,) = read_cases(output_path / "cases_test.csv")
    np.testing.assert_array_equal(read_array(case.fixed), create_subject(4)[0])
    np.testing.assert_array_equal(read_array(case.moving_labels), create_subject(0)[1])


@pytest.mark.parametrize("array_count", [2, 4])
def test_convert_pair_pickle_reads_moving_image_first(tmp_path, array_count):
    (moving, moving_labels), (fixed, fixed_labels) = create_subject(0), create_subject(1)
    source = write_pickle(tmp_path / "=p.pkl", [moving, fixed, moving_labels, fixed_labels][:array_count])
    (case,) = read_cases(tm.convert(source, tmp_path / "out") / "cases.csv")
    np.testing.assert_array_equal(read_array(case.moving), moving)
    np.testing.assert_array_equal(read_array(case.fixed), fixed)
    assert (
        np.array_equal(read_array(case.fixed_labels), fixed_labels) if array_count == 4 else case.fixed_labels is None
    )
    with pytest.raises(InputError, match="Name a directory"):
        tm.convert(source, tmp_path / "p.nii.gz")


class CreatesFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda path: (create_subject(0)[0], CreatesFileOnUnpickle(path)), "would run"),
        (lambda path: (np.array([[[None]]]),), "Only arrays of real numbers"),
        (lambda path: {"image": create_subject(0)[0]}, "other than arrays"),
        (lambda path: (np.float32(1),), "other than arrays"),
        (lambda path: (np.zeros((4, 4)), np.zeros((4, 4))), "one 3-D shape"),
        (lambda path: (create_subject(0)[0],) * 4, "must contain integers"),
    ],
)
def test_convert_rejects_invalid_pickle_without_executing_or_writing(tmp_path, create_content, message):
    write_pickle(tmp_path / "in/a.pkl", create_subject(0))
    write_pickle(tmp_path / "in/b.pkl", create_content(tmp_path / "ran"))
    with pytest.raises(InputError, match=f"b.pkl: .*{message}"):
        tm.convert(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_convert_pickle_preserves_existing_labels_and_warns_on_intensity_range(tmp_path):
    source = write_pickle(tmp_path / "s.pkl", (255 * create_subject(0)[0], create_subject(0)[1]))
    (tmp_path / "s_labels.nii.gz").write_text("user")
    with (
        pytest.warns(InputWarning, match=r"outside .* \[0, 1\]"),
        pytest.raises(InputError, match=r"s_labels.*--overwrite"),
    ):
        tm.convert(source, tmp_path / "s.nii.gz")
    assert not (tmp_path / "s.nii.gz").exists()
