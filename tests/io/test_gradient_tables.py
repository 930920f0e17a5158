import numpy as np
import pytest

from transmorph.errors import InputError
from transmorph.io.gradient_tables import read_gradient_table

BVECS = [[0, 0, 0], [1, 0, 0], [0, 0.6, -0.8], [0, 1, 0]]
FSL_BVEC_TEXT = "0 1 0 0\n0 0 0.6 1\n0 0 -0.8 0\n"


@pytest.mark.parametrize(
    ("series", "name", "text"),
    [
        ("dwi.nii.gz", "dwi.bvec", FSL_BVEC_TEXT),
        ("dwi.nii", "dwi.bvecs", "\ufeff" + FSL_BVEC_TEXT.replace(" ", "\t").replace("\n", " \r\n\r\n")),
        ("data.nii.gz", "bvecs", "0,0,0\n1,0,0\n0,0.6,-0.8\n0,1,0"),
    ],
)
def test_read_gradient_table_accepts_all_layouts(tmp_path, series, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_gradient_table(tmp_path / series, 4).bvals is None
    (tmp_path / name.replace("bvec", "bval")).write_text("0\n700\n700\n1500\n")
    bvecs, bvals = read_gradient_table(tmp_path / series, 4)
    np.testing.assert_array_equal(bvecs, BVECS)
    np.testing.assert_array_equal(bvals, [0, 700, 700, 1500])


@pytest.mark.parametrize("series", ["dwi", "dwi.dcm", "dwi.nrrd", "bold.nii.gz"])
def test_read_gradient_table_ignores_files_of_other_series(tmp_path, series):
    for name in ("dwi.bvec", "bvecs"):
        (tmp_path / name).write_text(FSL_BVEC_TEXT)
    assert read_gradient_table(tmp_path / series, 4) is None


@pytest.mark.parametrize("text", ["", "x y z", FSL_BVEC_TEXT.replace(".", ","), FSL_BVEC_TEXT[:-3]])
def test_read_gradient_table_error_names_corrupt_file(tmp_path, text):
    (tmp_path / "dwi.bvec").write_text(text)
    with pytest.raises(InputError, match=r"dwi\.bvec: "):
        read_gradient_table(tmp_path / "dwi.nii", 4)
