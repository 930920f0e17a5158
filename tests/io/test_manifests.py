import time
from pathlib import Path

import pytest

from transmorph.errors import InputError, InputWarning
from transmorph.io.datasets.manifests import RegistrationCase, SubjectRecord, read_cases, read_subjects


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text("x")


def write_list(directory, text):
    (directory / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / "list.csv"


@pytest.mark.parametrize(
    "text",
    [
        "id,fixed,moving,fixed_labels\n007,scans/é a=1.nii,scans/b.nii,\n",
        "\ufeffID;Fixed;MOVING;Fixed Labels\r\n007;scans\\é a=1.nii;Scans\\B.NII;\r\n;;;\r\n",
        "sep=;\nStudy 4, second wave;;\n\nmoving;notes;id;fixed\nscans/b.nii;old, thin;007;scans/é a=1.nii\n",
        'id\tfixed\tmoving\t\t\n\n 007 \t"scans/é a=1.nii"\tscans/b.nii',
    ],
)
def test_read_cases_accepts_spreadsheet_dialects(tmp_path, text):
    create_files(tmp_path, "scans/é a=1.nii", "scans/b.nii")
    expected = RegistrationCase("007", "007", tmp_path / "scans/é a=1.nii", tmp_path / "scans/b.nii")
    assert read_cases(write_list(tmp_path, text)) == [expected]


def test_read_cases_preserves_ids_and_derives_safe_directory_names(tmp_path):
    ids = ["sub-01_T1.5", "Zoë 2", "../x", "..", "/x", "a/b", "a\\b", "=1+1", "-rf", "CON", "x.", "ab", "AB", "é" * 300]
    cases = read_cases(write_list(tmp_path, "id,fixed,moving\n" + "".join(f"{text},a,b\n" for text in ids)))
    assert [case.id for case in cases] == ids
    assert [case.id for case in cases if case.directory_name == case.id] == ["sub-01_T1.5", "Zoë 2", "ab"]
    assert len({case.directory_name.casefold() for case in cases}) == len(ids)
    for case in cases:
        (tmp_path / case.directory_name).mkdir()
        assert (tmp_path / case.directory_name).resolve().parent == tmp_path


def test_read_cases_derives_missing_ids_from_file_names(tmp_path):
    cases = read_cases(write_list(tmp_path, "fixed,moving\nmni.nii,a.nii.gz\nmni.nii,1/t1.nii\nmni.nii,2/t1.nii\n"))
    assert [case.id for case in cases] == ["a_to_mni", "t1_to_mni_2", "t1_to_mni_3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fixed,source\na,b\n", "no row names the columns fixed and moving"),
        ("fixed,moving\n", "no row below it"),
        ("fixed,moving\na,b\nc,\n", "line 3 has nothing under 'moving'"),
        ("id,fixed,moving\n1,a,b\n1,c,d\n", "lines 2 and 3 have the same ID"),
        ("fixed,moving\na,b,c\n", "line 2 has 3 cells"),
        ("fixed,moving,Moving\na,b,c\n", "2 columns named 'moving'"),
        ("fixed,moving,split\na,b,holdout\n", "line 2 has the split 'holdout'"),
        ("fixed,moving\né,b\n".encode("cp1252"), "CSV UTF-8"),
        ("", "empty"),
        ('fixed,moving,notes\na,b,"thin\nc,d,\ne,f,\n', "line 2 has a quote"),
        ('fixed,moving\na,b\n",c\n",d\n', "line 3 has a quote"),
        ('fixed,moving\na,b\n"""",c\n', "line 3 has a ditto mark under 'fixed'"),
        ('fixed,moving\na,"b\nc"\n', "line 2 has a line break under 'moving'"),
        ("fixed,moving\na,b\nmoving,fixed\nc,d\n", "line 3 is a second header"),
        ("a.nii,b.nii\nfixed,moving\nc.nii,d.nii\n", "line 1 has data above the header"),
    ],
)
def test_read_cases_error_names_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"list\.csv: .*{message}"):
        read_cases(write_list(tmp_path, text))


def test_read_cases_resolves_letter_case_in_linear_time(tmp_path):
    names = [f"scans/s{index}.nii" for index in range(2000)]
    create_files(tmp_path, *names)
    rows = (f"{index},{names[index % 2000].upper()},Scans/Missing{index}.nii\n" for index in range(20_000))
    path = write_list(tmp_path, "id,fixed,moving\n" + "".join(rows))
    start_time = time.process_time()
    cases = read_cases(path)
    assert time.process_time() - start_time < 10
    assert len(cases) == 20_000 and cases[-1].moving == tmp_path / "Scans/Missing19999.nii"
    assert all(case.fixed.samefile(tmp_path / name) for case, name in zip(cases[-2000:], names, strict=True))


def test_read_cases_warns_on_misspelled_column(tmp_path):
    with pytest.warns(InputWarning, match="'fixed_masks' is ignored. Did you mean 'fixed_mask'"):
        read_cases(write_list(tmp_path, "fixed,moving,fixed_masks\na,b,c\n"))


def test_read_subjects_normalizes_splits(tmp_path):
    subjects = read_subjects(
        write_list(tmp_path, "image,Split,mask\n/a.nii,Training,m.nii\nb.nii,VALIDATION\nc.nii,\n")
    )
    assert subjects[0] == SubjectRecord("a", Path("/a.nii"), None, tmp_path / "m.nii", "train")
    assert [subject.split for subject in subjects] == ["train", "val", None]


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("x_image.nii.gz", "x_labels.nii.gz"),
        ("x.mha", "x-Seg.mha"),
        ("volume-3.nii", "segmentation-3.nii"),
        ("imagesTr/hip_001.nii.gz", "labelsTr/hip_001.nii.gz"),
        ("segal_01.hdr", "segal_01_gt.hdr"),
    ],
)
def test_read_subjects_does_not_list_labels_or_masks_as_images(tmp_path, image, labels):
    create_files(
        tmp_path, image, labels, *(Path(image).parent / name for name in ("x_brainmask.nii", "._x.nii", "x.img"))
    )
    for source in (tmp_path, f"{tmp_path}/**/*"):
        actual = [(subject.image, subject.labels, subject.mask) for subject in read_subjects(source)]
        assert actual == [(tmp_path / image, tmp_path / labels, None)]


def test_read_subjects_rejects_pattern_without_images(tmp_path):
    create_files(tmp_path, "x_image.nii", "x_labels.nii")
    for pattern, message in (("*_labels.nii", "only label maps"), ("*.mha", "no images"), ("typo.csv", "no such file")):
        with pytest.raises(InputError, match=message):
            read_subjects(tmp_path / pattern)


def test_read_subjects_treats_dicom_directory_as_one_subject(tmp_path):
    create_files(tmp_path, "a/1.dcm", "a/2.dcm", "b/1.dcm")
    for source in (tmp_path, tmp_path / "*"):
        assert read_subjects(source) == [SubjectRecord("a", tmp_path / "a"), SubjectRecord("b", tmp_path / "b")]


def test_read_subjects_warns_on_ignored_subdirectories(tmp_path):
    create_files(tmp_path, "a.nii.gz", "sub/b.nii.gz")
    with pytest.warns(InputWarning, match="not .*b.nii.gz"):
        assert [subject.id for subject in read_subjects(tmp_path)] == ["a"]
