import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

import transmorph as tm
from transmorph.cli.main import app
from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field

ROTATION = Rotation.from_euler("xyz", (10, -15, 20), degrees=True).as_matrix()
FIXED = Grid((26, 30, 22), create_affine_matrix(ROTATION * (1.5, 1.4, 1.6), (-11, -23, -25)))
MOVING = Grid((28, 24, 31), create_affine_matrix([[0, 0, -1.4], [-1.5, 0, 0], [0, -1.6, 0]], (21, 20, 16)))
AFFINE = create_random_affine(
    FIXED, np.random.default_rng(0), rotation_degrees=8, translation_mm=2, max_scale_change=0.1
)
POINTS = apply_affine(FIXED.affine, np.random.default_rng(0).integers(9, 15, (20, 3)))
LPS_SIGNS = np.array([-1.0, -1.0, 1.0])


def map_with_itk(path, points):
    if path.suffix in (".gz", ".nrrd"):
        oracle = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    else:
        oracle = sitk.ReadTransform(path)
    return np.array([LPS_SIGNS * oracle.TransformPoint((LPS_SIGNS * point).tolist()) for point in points])


@pytest.fixture
def affine_result(tmp_path):
    tm.write_transform(AFFINE, tmp_path / "linear" / "transform.h5", FIXED, MOVING)
    return tmp_path / "linear"


@pytest.mark.parametrize("name", ["out.nrrd", "out.mha", "out.nii"])
def test_convert_image_preserves_geometry_in_itk(tmp_path, name):
    values = np.random.default_rng(0).integers(-99, 99, FIXED.shape, np.int16)
    nibabel.MGHImage(values, FIXED.affine).to_filename(tmp_path / "in.mgz")
    assert CliRunner().invoke(app, ["convert", str(tmp_path / "in.mgz"), str(tmp_path / name)]).exit_code == 0
    image = sitk.ReadImage(tmp_path / name)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image).T, values, strict=True)
    actual = LPS_SIGNS * image.TransformIndexToPhysicalPoint((3, 9, 20))
    np.testing.assert_allclose(actual, apply_affine(FIXED.affine, (3, 9, 20)), atol=1e-3)


def test_convert_does_not_read_three_frame_series_as_field(tmp_path):
    values = np.random.default_rng(0).random((5, 6, 7, 3), np.float32)
    nibabel.Nifti1Image(values, FIXED.affine).to_filename(tmp_path / "in.nii")
    output_path = tm.convert(tm.convert(tmp_path / "in.nii", tmp_path / "between.nrrd"), tmp_path / "out.nii.gz")
    np.testing.assert_array_equal(nibabel.load(output_path).get_fdata(), values)


def test_convert_result_to_field_and_inverse_matches_itk(tmp_path):
    transform = create_random_field(FIXED, np.random.default_rng(1), 1.5, 14).then(AFFINE)
    tm.write_transform(transform, tmp_path / "transform.h5", FIXED, MOVING)
    moving_points = transform.map_points(POINTS)
    field = tm.convert(tm.convert(tmp_path, tmp_path / "warp.nii.gz"), tmp_path / "warp.nrrd")
    np.testing.assert_allclose(map_with_itk(field, POINTS), moving_points, atol=1e-3)
    for name in ("inverse.h5", "inverse.nii.gz"):
        messages = []
        actual = map_with_itk(tm.convert(tmp_path, tmp_path / name, inverse=True, tell=messages.append), moving_points)
        assert np.linalg.norm(actual - POINTS, axis=1).mean() < 0.15
        assert "Inverted numerically" in messages[0]
    assert nibabel.load(tmp_path / "inverse.nii.gz").shape[:3] == MOVING.shape


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("name", "format"), [("a.mat", "fsl"), ("a.txt", "ras"), ("a.lta", None), ("a.1D", None)])
def test_convert_applies_format_to_ambiguous_path(affine_result, tmp_path, name, format, inverse):
    fixed, moving = (
        tm.Image.from_array(np.zeros(grid.shape), grid.affine) for grid in (FIXED, MOVING)[:: 1 - 2 * inverse]
    )
    intermediate_path = tm.convert(affine_result, tmp_path / name, format=format, inverse=inverse)
    output_path = tm.convert(
        intermediate_path, tmp_path / "out.tfm", format=format, inverse=inverse, fixed=fixed, moving=moving
    )
    np.testing.assert_allclose(map_with_itk(output_path, POINTS), AFFINE.map_points(POINTS), atol=5e-3)


def test_convert_keeps_2d_transform_2d(tmp_path):
    rigid = sitk.Euler2DTransform((9, 7), 0.05, (0.5, -0.3))
    sitk.WriteTransform(rigid, tmp_path / "rigid.mat")
    sitk.WriteImage(
        sitk.TransformToDisplacementField(
            rigid, size=(20, 16), outputOrigin=(0, 0), outputSpacing=(1, 1), outputDirection=(1, 0, 0, 1)
        ),
        tmp_path / "field.nii.gz",
    )
    for source, name in (("rigid.mat", "a.h5"), ("field.nii.gz", "b.h5")):
        inverse_path = tm.convert(tmp_path / source, tmp_path / name, inverse=True)
        assert sitk.ReadTransform(inverse_path).TransformPoint(rigid.TransformPoint((6, 9))) == pytest.approx(
            (6, 9), abs=1e-3
        )
    assert sitk.ReadTransform(tm.convert(tmp_path / "a.h5", tmp_path / "c.tfm")).GetDimension() == 2
    assert sitk.ReadImage(tm.convert(tmp_path / "b.h5", tmp_path / "d.nii.gz")).GetDimension() == 2


def test_convert_jacobian_of_affine_equals_determinant(affine_result, tmp_path):
    output_path = tm.convert(affine_result, tmp_path / "jacobian.nii.gz", format="jacobian")
    np.testing.assert_allclose(nibabel.load(output_path).get_fdata(), np.linalg.det(AFFINE.matrix), atol=1e-4)


def test_convert_rejects_invalid_arguments_without_writing(affine_result, tmp_path):
    matrix = tm.convert(affine_result, tmp_path / "a.tfm")
    nibabel.Nifti1Image(np.ones((4, 5, 6)), np.eye(4)).to_filename(image := tmp_path / "image.nii")
    expected_files = sorted(tmp_path.rglob("*"))
    for source, name, options, message in (
        (matrix, "b.nii.gz", {}, "--fixed"),
        (matrix, "b.nii.gz", {"inverse": True}, "--moving"),
        (matrix, "b.mat", {"format": "spm"}, "Choose from"),
        (matrix, "b.h5", {"format": "jacobian"}, "images cannot be written"),
        (matrix, "b.lta", {}, "both images"),
        (matrix, "a.tfm", {"overwrite": True}, "replace this input"),
        (affine_result, "a.tfm", {}, "--overwrite"),
        (image, "b.h5", {}, "an image, not a displacement field"),
        (image, "b.jpg", {}, "End the name in"),
    ):
        with pytest.raises(InputError, match=message):
            tm.convert(source, tmp_path / name, **options)
    assert sorted(tmp_path.rglob("*")) == expected_files
