"""Files written by other programs, compared with the values that those programs' readers return."""

import csv
import warnings

import numpy as np
import pytest

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import apply_affine
from transmorph.io.images import read_frames, read_grid, read_image
from transmorph.io.transforms import read_grids, read_transform, write_transform

EXPECTED_ERRORS = {
    "dicom/MR_truncated.dcm": "shorter than the header says",
    "dicom/rtplan.dcm": "no pixel data",
    "dicom/series_mixed_orientation": "differ in orientation",
    "dicom/series_tilt_uneven": "uneven slice spacing",
    "nifti/header_without_img.hdr": r"\.img is missing",
}


@pytest.fixture
def formats_directory(shared):
    return shared / "data/formats"


def read_rows(path):
    with path.open() as lines:
        return list(csv.DictReader(lines))


def parse_point(row, prefix):
    return [float(row[f"{prefix}_{axis}"]) for axis in "xyz"]


def test_read_image_matches_reference_values(formats_directory, subtests):
    warnings.simplefilter("ignore", InputWarning)
    for row in read_rows(formats_directory / "expected.csv"):
        with subtests.test(row["file"]):
            if row["expect"] != "read":
                with pytest.raises(InputError, match=EXPECTED_ERRORS[row["file"]]):
                    read_image(formats_directory / row["file"])
                continue
            image = read_image(formats_directory / row["file"])
            assert (*image.grid.shape, len(image.data)) == (*map(int, row["shape"].split("x")), 1, 1)[:4]
            assert np.nanmean(image.numpy(), dtype=float) == pytest.approx(float(row["mean"]), rel=1e-5)
            if row["first_x"]:
                corners = apply_affine(image.grid.affine, [(0, 0, 0), np.array(image.grid.shape) - 1])
                np.testing.assert_allclose(corners, [parse_point(row, "first"), parse_point(row, "last")], atol=0.01)
            frames = [frame.data[0].numpy() for frame in read_frames(formats_directory / row["file"])]
            np.testing.assert_array_equal(frames, image.data.numpy())


def test_read_transform_matches_reference_points(formats_directory, subtests):
    directory = formats_directory / "transforms"
    grids = [read_grid(directory / f"bold_{role}_grid.nii.gz") for role in ("fixed", "moving")]
    for row in read_rows(directory / "expected.csv"):
        with subtests.test(row["file"]):
            transform = read_transform(directory / row["file"], *(grids if row["file"] == "bold.fsl" else ()))
            np.testing.assert_allclose(
                transform.map_points(parse_point(row, "fixed")), parse_point(row, "moving"), atol=0.001
            )


def test_write_transform_matches_fsl_freesurfer_and_afni_files(formats_directory, tmp_path):
    directory = formats_directory / "transforms"
    bold, (fixed, moving) = read_transform(directory / "bold.tfm"), read_grids(directory / "bold.lta")
    assert fixed.matches(read_grid(directory / "bold_fixed_grid.nii.gz"))

    write_transform(bold, tmp_path / "flirt.mat", fixed, moving, format="fsl")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "flirt.mat"), np.loadtxt(directory / "bold.fsl"), atol=1e-3)
    write_transform(read_transform(directory / "rigid.tfm"), tmp_path / "rigid.aff12.1D")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "rigid.aff12.1D"), np.loadtxt(directory / "rigid.afni"), atol=1e-4)

    def read_lta_values(path):
        lines = path.read_text().split("1 4 4\n")[1].splitlines()
        volumes = [line.split("=")[1] for line in lines if line.startswith(("vo", "xras", "yras", "zras", "cras"))]
        return np.array(" ".join(lines[:4] + volumes).split(), float)

    write_transform(bold, tmp_path / "bold.lta", fixed, moving)
    np.testing.assert_allclose(
        read_lta_values(tmp_path / "bold.lta"), read_lta_values(directory / "bold_ras2ras.lta"), atol=1e-3
    )


def test_compressed_dicom_matches_uncompressed_pixels(formats_directory, subtests):
    expected = read_image(formats_directory / "dicom/MR_small_implicit.dcm").numpy()
    for encoding in ("RLE", "bigendian", "jp2klossless", "jpeg_ls_lossless"):
        with subtests.test(encoding):
            np.testing.assert_array_equal(
                read_image(formats_directory / f"dicom/MR_small_{encoding}.dcm").numpy(), expected
            )
