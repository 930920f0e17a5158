import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nitransforms.io.fsl import FSLLinearTransform

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.transform import Affine
from transmorph.io.coordinates import RAS_TO_LPS, RasterGrid
from transmorph.io.images import read_grid, write_image
from transmorph.io.transforms import read_grids, read_transform, write_transform

POINTS = np.random.default_rng(0).uniform(-30, 30, (300, 3))
SHEARED_AFFINE = Affine(create_affine_matrix([[1.1, 0.2, 0], [-0.1, 0.9, 0.3], [0.05, 0, 1.2]], (4, -7, 11)))


def create_bspline(ndim=3, order=3):
    spline = sitk.BSplineTransform(ndim, order)
    spline.SetTransformDomainMeshSize((3, 4, 2)[:ndim])
    spline.SetTransformDomainPhysicalDimensions((45, 50, 40)[:ndim])
    spline.SetTransformDomainOrigin((5, -30, -20)[:ndim])
    spline.SetTransformDomainDirection(np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]])[:ndim, :ndim].ravel())
    spline.SetParameters(np.random.default_rng(1).normal(0, 1, spline.GetNumberOfParameters()))
    return spline


def create_euler_transform():
    return sitk.Euler3DTransform((3, -4, 5), 0.3, -0.2, 0.5, (1, 2, 3))


def create_ants_composite(ndim):
    """Create an affine transform with a centre of rotation, composed with a displacement field."""
    matrix = sitk.AffineTransform(SHEARED_AFFINE.matrix[:ndim, :ndim].ravel(), (4, -7, 11)[:ndim], (9, 20, -5)[:ndim])
    field = sitk.TransformToDisplacementField(
        create_bspline(ndim),
        size=(9, 8, 7)[:ndim],
        outputOrigin=(-20,) * ndim,
        outputSpacing=(4, 5, 6)[:ndim],
        outputDirection=create_bspline(ndim).GetTransformDomainDirection(),
    )
    return sitk.CompositeTransform([matrix, sitk.DisplacementFieldTransform(field)])


ITK_TRANSFORM_FACTORIES = {
    "ants.h5": lambda: create_ants_composite(3),
    "2d_ants.h5": lambda: create_ants_composite(2),
    "euler.mat": create_euler_transform,
    "similarity.tfm": lambda: sitk.Similarity2DTransform(1.2, 0.4, (5, 6), (-3, 8)),
    "versor.txt": lambda: sitk.VersorRigid3DTransform((0, 0.6, 0.8), 0.4, (1, 2, 3), (9, 8, 7)),
    "2d_spline.tfm": lambda: create_bspline(2),
    "quadratic.h5": lambda: create_bspline(order=2),
    "composite.h5": lambda: sitk.CompositeTransform(
        [create_euler_transform(), create_bspline(), sitk.TranslationTransform(3, (1, 2, 3))]
    ),
    "field.h5": lambda: sitk.DisplacementFieldTransform(
        sitk.TransformToDisplacementField(
            create_euler_transform(), size=(9, 8, 7), outputOrigin=(-20,) * 3, outputSpacing=(4, 5, 6)
        )
    ),
}


@pytest.mark.parametrize("name", ITK_TRANSFORM_FACTORIES)
def test_read_transform_matches_itk(map_with_itk, tmp_path, name):
    oracle = ITK_TRANSFORM_FACTORIES[name]()
    sitk.WriteTransform(oracle, tmp_path / name)
    points = POINTS * (1, 1, oracle.GetDimension() == 3)
    np.testing.assert_allclose(
        read_transform(tmp_path / name).map_points(points), map_with_itk(oracle, points), atol=1e-4
    )


def test_bspline_sampled_field_matches_itk(map_with_itk, tmp_path):
    sitk.WriteTransform(create_bspline(), tmp_path / "spline.h5")
    spline, interior_grid = (
        read_transform(tmp_path / "spline.h5"),
        Grid((9, 8, 7), create_affine_matrix(2.1, (-8, -12, -6))),
    )
    voxels = apply_affine(interior_grid.affine, np.indices(interior_grid.shape).reshape(3, -1).T)
    expected = map_with_itk(create_bspline(), voxels) - voxels
    assert np.abs(expected).min() > 0
    np.testing.assert_allclose(2.1 * spline.shift_on(interior_grid).reshape(3, -1).T, expected, atol=0.01)


@pytest.mark.parametrize("name", ["a.tfm", "a.txt", "a.mat"])
def test_written_affine_matches_itk(map_with_itk, tmp_path, name):
    write_transform(SHEARED_AFFINE, tmp_path / name)
    np.testing.assert_allclose(map_with_itk(tmp_path / name, POINTS), SHEARED_AFFINE.map_points(POINTS), atol=1e-9)
    write_transform(Affine(create_affine_matrix(offset=(3, 4, 0))), tmp_path / name, RasterGrid((5, 6, 1), RAS_TO_LPS))
    assert sitk.ReadTransform(tmp_path / name).TransformPoint((0, 0)) == (-3, -4)


@pytest.mark.parametrize(("name", "format"), [("a.fsl", None), ("a.lta", None), ("a.1D", None), ("a.mat", "ras")])
def test_text_matrix_round_trip_on_any_grids(grid, oblique_grid, tmp_path, name, format):
    write_transform(SHEARED_AFFINE, tmp_path / name, grid, oblique_grid, format)
    np.testing.assert_allclose(
        read_transform(tmp_path / name, grid, oblique_grid, format).matrix, SHEARED_AFFINE.matrix, atol=1e-3
    )


def test_flirt_matrix_uses_radiological_scaled_voxels(tmp_path):
    neurological = Grid((11, 8, 8), create_affine_matrix(2, (-10, 0, 0)))
    radiological = Grid((21, 8, 8), create_affine_matrix((-1, 1, 1), (50, 0, 0)))
    np.savetxt(tmp_path / "flirt.mat", np.eye(4))
    with pytest.warns(InputWarning, match="read as a FLIRT matrix"):
        transform = read_transform(tmp_path / "flirt.mat", neurological, radiological)
    np.testing.assert_allclose(transform.map_points([(10, 0, 0), (4, 2, 6)]), [(50, 0, 0), (44, 2, 6)])
    with pytest.raises(InputError, match="Name the fixed and moving images"):
        read_transform(tmp_path / "flirt.mat", format="fsl")


def test_flirt_matrix_takes_image_without_orientation_as_radiological(tmp_path):
    nib.Nifti1Image(np.zeros((11, 8, 8), np.uint8), None).to_filename(tmp_path / "unoriented.nii")
    with pytest.warns(InputWarning, match="neither an sform nor a qform"):
        fixed = read_grid(tmp_path / "unoriented.nii")
    radiological = Grid((11, 8, 8), create_affine_matrix((-1, 1, 1), (50, 0, 0)))
    flirt = create_affine_matrix(offset=(2, 0, 0))  # From moving to fixed. FSL reverses neither voxel axis.
    np.savetxt(tmp_path / "in.fsl", flirt)
    transform = read_transform(tmp_path / "in.fsl", fixed, radiological)
    actual = apply_affine(radiological.world_to_voxel, transform.map_points(apply_affine(fixed.affine, [(3, 4, 5)])))
    np.testing.assert_allclose(actual, [(1, 4, 5)], atol=1e-9)
    write_transform(transform, tmp_path / "transform.h5", fixed, radiological)
    write_transform(transform, tmp_path / "out.fsl", *read_grids(tmp_path / "transform.h5"))
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.fsl"), flirt, atol=1e-7)


def test_flirt_matrix_matches_nitransforms(grid, oblique_grid, tmp_path):
    write_transform(SHEARED_AFFINE, tmp_path / "a.fsl", grid, oblique_grid)
    expected = FSLLinearTransform.from_ras(SHEARED_AFFINE.matrix, moving=oblique_grid, reference=grid)["parameters"]
    np.testing.assert_allclose(np.loadtxt(tmp_path / "a.fsl"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.param.1D", "# 3dAllineate parameters:\n0 0 0 0 0 0 3 3 3 0 0 0\n", "-1Dmatrix_save"),
        ("a.1D", "2.1 -3 4 5 -6 7 1.02 0.97 1 0.01 0 -0.02\n", "-1Dmatrix_save"),
        ("volreg.1D", "0 0 0 0 0 0\n0.1 0.2 0.3 1 2 3\n", "2 rows of 6 numbers.*-1Dmatrix_save"),
        ("a.fsl", "1 0 0 0\n0 1 0 0\n0 0 1 0\n4 5 6 1\n", "transposed"),
    ],
)
def test_read_transform_rejects_numbers_that_are_not_a_matrix(oblique_grid, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_transform(tmp_path / name, oblique_grid, oblique_grid)


def test_read_transform_accepts_headerless_afni_matrix(tmp_path):
    (tmp_path / "a.1D").write_text("1 0 0 4 0 1 0 1 0 0 1 0\n")
    np.testing.assert_allclose(read_transform(tmp_path / "a.1D").map_points([(0, 0, 0)]), [(-4, -1, 0)])


@pytest.mark.parametrize("writer", ["deformations", "segmentation"])
def test_spm_deformation_holds_absolute_ras_coordinates(oblique_grid, tmp_path, writer):
    points = apply_affine(oblique_grid.affine, np.moveaxis(np.indices(oblique_grid.shape), 0, -1))
    expected = apply_affine(SHEARED_AFFINE.matrix, points) + np.sin(points / 9)
    image = nib.Nifti1Image(expected[:, :, :, None].astype(np.float32), oblique_grid.affine)
    if writer == "deformations":
        image.header.set_intent("vector", name="Mapping")
    else:
        image.header["descrip"] = "Deformation"
    image.to_filename(tmp_path / "y_scan.nii")
    actual = read_transform(tmp_path / "y_scan.nii").map_points(points.reshape(-1, 3))
    np.testing.assert_allclose(actual, expected.reshape(-1, 3), atol=1e-3)


def write_elastix_parameters(path, transform_type, parameters, **extra_entries):
    entries = {
        "Transform": f'"{transform_type}"',
        "FixedImageDimension": 3,
        "TransformParameters": parameters,
        **extra_entries,
    }
    path.write_text("".join(f"({key} {' '.join(map(str, np.ravel(value)))})\n" for key, value in entries.items()))


@pytest.mark.parametrize("combination", ["Compose", "Add"])
def test_elastix_bspline_is_combined_with_initial_transform(map_with_itk, tmp_path, combination):
    spline, control_image = create_bspline(), create_bspline().GetCoefficientImages()[0]
    write_elastix_parameters(
        tmp_path / "T.0.txt",
        "EulerTransform",
        create_euler_transform().GetParameters(),
        CenterOfRotationPoint=(3, -4, 5),
    )
    write_elastix_parameters(
        tmp_path / "T.1.txt",
        "BSplineTransform",
        spline.GetParameters(),
        GridSize=control_image.GetSize(),
        GridOrigin=control_image.GetOrigin(),
        GridSpacing=control_image.GetSpacing(),
        HowToCombineTransforms=f'"{combination}"',
        GridDirection=np.reshape(control_image.GetDirection(), (3, 3)).T,
        InitialTransformParameterFileName=r'"C:\My runs (old)\T.0.txt"',
    )
    initial_points = map_with_itk(create_euler_transform(), POINTS)
    expected = (
        map_with_itk(spline, initial_points)
        if combination == "Compose"
        else initial_points + map_with_itk(spline, POINTS) - POINTS
    )
    np.testing.assert_allclose(read_transform(tmp_path / "T.1.txt").map_points(POINTS), expected, atol=1e-6)
    (tmp_path / "T.0.txt").unlink()
    with pytest.raises(InputError, match=r"T\.0\.txt', which is missing"):
        read_transform(tmp_path / "T.1.txt")


def test_read_field_requires_vector_intent_or_explicit_format(oblique_grid, create_smooth_image, tmp_path):
    write_image(vectors := create_smooth_image(oblique_grid, 3), tmp_path / "unmarked.nii")
    with pytest.raises(InputError, match="axes and units are unknown"):
        read_transform(tmp_path / "unmarked.nii")
    actual = read_transform(tmp_path / "unmarked.nii", format="itk")
    np.testing.assert_array_equal(actual.vectors.numpy(), vectors.numpy() * (-1, -1, 1))
    ras = nib.Nifti1Image(vectors.numpy()[:, :, :, None], oblique_grid.affine)
    ras.header.set_intent(1006)
    ras.to_filename(tmp_path / "ras.nii")
    assert read_transform(tmp_path / "ras.nii").vectors.data.equal(vectors.data)
    write_image(create_smooth_image(oblique_grid), tmp_path / "scan.nii")
    with pytest.raises(InputError, match="an image, not a displacement field"):
        read_transform(tmp_path / "scan.nii")


@pytest.mark.parametrize("name", ["a.h5", "a.nii.gz", "a.nrrd", "a.tfm", "a.mat", "a.lta", "a.fsl", "a.1D"])
@pytest.mark.parametrize("corruption", ["truncated", "text"])
def test_read_corrupt_transform_raises_one_line_error_without_other_output(
    oblique_grid, tmp_path, capfd, name, corruption
):
    path = tmp_path / name
    write_transform(SHEARED_AFFINE, path, oblique_grid, oblique_grid)
    path.write_bytes(
        path.read_bytes()[: path.stat().st_size * 2 // 3] if corruption == "truncated" else b"id,age\n" * 99
    )
    with pytest.raises(InputError) as caught:
        read_transform(path, oblique_grid, oblique_grid)
    assert str(caught.value).startswith(f"{path}: ") and "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("a.tfm", None, "stores only a matrix"),
        ("a.nii.gz", None, "Name the fixed image"),
        ("a.png", None, "End the name in"),
        ("a.h5", "fsl", "End the name in"),
        ("a.mat", "spm", "Choose from itk"),
    ],
)
def test_write_transform_rejects_incompatible_format(oblique_grid, create_deformation, tmp_path, name, format, message):
    with pytest.raises(InputError, match=f"^{tmp_path / name}: .*{message}"):
        write_transform(create_deformation(oblique_grid), tmp_path / name, format=format)
    assert not list(tmp_path.iterdir())
