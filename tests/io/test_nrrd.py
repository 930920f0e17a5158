import numpy as np
import pytest
import SimpleITK as sitk

import transmorph as tm
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import apply_affine
from transmorph.io.images import read_image

DIRECTIONS = "space directions: (0,2,0) (3,0,0) (0,0,4)\nspace origin: (1,2,3)\n"


def write_nrrd(directory, fields):
    header = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 3 4\n{fields}\nencoding: raw\n\n"
    (directory / "a.nrrd").write_bytes(header.encode() + bytes(range(24)))
    return directory / "a.nrrd"


def assert_grid_matches_itk(grid, path):
    oracle = sitk.ReadImage(path)
    for index in ((0, 0, 0), (1, 2, 3)):
        expected = oracle.TransformIndexToPhysicalPoint(index)
        np.testing.assert_allclose(apply_affine(grid.affine, index) * (-1, -1, 1), expected, atol=1e-9)


@pytest.mark.parametrize(
    "fields",
    [
        "spacings: 2 3 4\naxis mins: 10 20 30",
        "spacings: 2 3 4\naxismins: 10 20 30\ncenters: node cell ???",
        "spacings: -2 3 4\naxis mins: 10 20 30\naxis maxs: 6 29 46",
        "axis mins: 10 20 30\naxis maxs: 11 22 33\ncenterings: node node node",
        "axis mins: 10 20 30",
        f"Space: right anterior superior\n{DIRECTIONS.replace('space origin', 'SpaceOrigin')}#",
        f"space: scanner-xyz\n{DIRECTIONS}space origin:=(7,8,9)\nspace:note:=b",
    ],
)
def test_read_nrrd_geometry_matches_itk(tmp_path, fields):
    assert_grid_matches_itk(read_image(path := write_nrrd(tmp_path, fields)).grid, path)


@pytest.mark.parametrize(
    ("units", "mm_per_unit"), [('"cm" "cm" "cm"', 10), ('"µm" "µm" "µm"', 1e-3), ('"microns" "mm" "m"', (1e-3, 1, 1e3))]
)
def test_read_nrrd_converts_units_and_warns_that_itk_does_not(tmp_path, units, mm_per_unit):
    path = write_nrrd(tmp_path, f"space: RAS\n{DIRECTIONS}space units: {units}")
    with pytest.warns(InputWarning, match=r"a\.nrrd: .*in ITK the transforms do not fit"):
        grid, copy_path = read_image(path).grid, tm.convert(path, tmp_path / "b.nrrd")
    np.testing.assert_allclose(apply_affine(grid.affine, (1, 2, 3)), np.multiply((7, 4, 15), mm_per_unit))
    assert_grid_matches_itk(grid, copy_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("spacing: 2 3 4", "line 5: 'spacing' is not an NRRD field"),
        ("spacings: 2 3", "'spacings' has 2 values, not 3"),
        (f"{DIRECTIONS}space: RPI", "space 'rpi' is unknown"),
        (f'space: RAS\n{DIRECTIONS}space units: "in" "in" "in"', "unit 'in'"),
        ("axis mins: 0 0 0\naxis maxs: 4 9 16", "imply 2.0 3.0 4.0, but ITK uses 1"),
        ("spacings: 2 3 4\naxis mins: 10 nan 30", "only some spatial axes"),
        ("kinds: complex domain domain", "complex numbers"),
    ],
)
def test_read_nrrd_rejects_unrecognized_header_by_name(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read_image(write_nrrd(tmp_path, fields))
