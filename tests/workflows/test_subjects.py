import re

import pytest

from transmorph.errors import InputError
from transmorph.workflows.subjects import collect_subjects, reject_mixed_contrasts
from transmorph.workflows.template import template


def create_files(directory, names):
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    return paths


def test_template_rejects_mixed_bids_contrasts_and_names_a_working_pattern(tmp_path):
    anatomical = create_files(tmp_path / "bids", [f"sub-{n}/anat/sub-{n}_T1w.nii.gz" for n in (1, 2)])
    functional = create_files(tmp_path / "bids", [f"sub-{n}/func/sub-{n}_task-rest_bold.nii.gz" for n in (1, 2)])
    create_files(tmp_path / "bids", ["derivatives/sub-1/anat/sub-1_desc-preproc_T1w.nii.gz"])
    for source in (anatomical + functional, tmp_path / "bids"):
        with pytest.raises(InputError, match="T1w, 2 bold") as caught:
            template(source, tmp_path / "out")
        pattern = re.search("such as '(.*)'", str(caught.value))[1]
        assert [subject.image for subject in collect_subjects(pattern)[0]] == anatomical
    assert not (tmp_path / "out").exists()

    (manifest := tmp_path / "list.csv").write_text(f"image\n{anatomical[0]}\n{functional[0]}\n")
    reject_mixed_contrasts(manifest, collect_subjects(manifest)[0])


@pytest.mark.parametrize(
    "names", [("a_t1", "a_t2"), ("sub-1_pre", "sub-1_post"), ("sub-1_T1w", "sub-2_t1w_brain", "x")]
)
def test_reject_mixed_contrasts_accepts_time_points_and_one_contrast(tmp_path, names):
    create_files(tmp_path, [f"{name}.nii" for name in names])
    reject_mixed_contrasts(tmp_path, collect_subjects(tmp_path)[0])
