import json
import tracemalloc
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image as Pillow
from scipy.ndimage import center_of_mass, gaussian_filter
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

import transmorph as tm
from transmorph.cli.main import app
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.io.images import read_grid
from transmorph.io.points import read_points
from transmorph.io.surfaces import open_surface

ROTATION = Rotation.from_euler("xyz", (10, -15, 20), degrees=True).as_matrix()
FIXED = Grid((26, 30, 22), create_affine_matrix(ROTATION * (1.5, 1.4, 1.6), (-11, -23, -25)))
MOVING = Grid((28, 24, 31), create_affine_matrix([[0, 0, -1.4], [-1.5, 0, 0], [0, -1.6, 0]], (21, 20, 16)))
RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
ITK_INTERPOLATORS = {
    "linear": sitk.sitkLinear,
    "cubic": sitk.sitkBSpline,
    "nearest": sitk.sitkNearestNeighbor,
    "label": sitk.sitkLabelLinear,
}


def create_noise(shape, seed=0):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return (values / values.std()).astype(np.float32)


def save_nifti(path, values, grid=MOVING):
    image = nibabel.Nifti1Image(values, grid.affine, dtype=values.dtype)
    image.set_qform(grid.affine, 1)
    image.to_filename(path)
    return path


def read_itk_array(image):
    return sitk.GetArrayFromImage(image if isinstance(image, sitk.Image) else sitk.ReadImage(image)).T


def resample_with_itk(source, reference, transform, interpolation="linear"):
    return read_itk_array(
        sitk.Resample(sitk.ReadImage(source), sitk.ReadImage(reference), transform, ITK_INTERPOLATORS[interpolation])
    )


def compute_mismatch_fraction(actual, expected, tolerance=2e-3):
    """Return the fraction of differing voxels. Rounding can change those on a boundary or halfway between two."""
    return np.mean(np.abs(actual.astype(float) - expected) > tolerance)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("case"), np.random.default_rng(0)
    linear = create_random_affine(FIXED, rng, rotation_degrees=12, translation_mm=3, max_scale_change=0.05)
    transform = create_random_field(FIXED, rng, rms_mm=1.5, smoothness_mm=14).then(linear)
    tm.write_transform(transform, directory / "result" / "transform.h5", FIXED, MOVING)
    tm.write_transform(linear, directory / "linear.tfm")
    ids = np.array([0, 7, 2**24 + 1, 300], np.int32)
    return SimpleNamespace(
        result=directory / "result",
        oracle=sitk.ReadTransform(directory / "result" / "transform.h5"),
        transform=transform,
        linear=linear,
        matrix=directory / "linear.tfm",
        fixed=save_nifti(directory / "fixed.nii.gz", create_noise(FIXED.shape, 1), FIXED),
        moving=save_nifti(directory / "moving.nii.gz", create_noise(MOVING.shape)),
        labels=save_nifti(directory / "regions.nii.gz", ids[np.digitize(create_noise(MOVING.shape), (-0.7, 0, 0.7))]),
    )


@pytest.mark.parametrize("interpolation", ["linear", "cubic", "nearest"])
def test_apply_matches_itk_on_saved_transform(case, tmp_path, interpolation):
    out = tm.apply(case.result, case.moving, tmp_path / "é = x.nii.gz", interpolation=interpolation, fill=0)
    expected = resample_with_itk(case.moving, case.fixed, case.oracle, interpolation)
    assert np.mean(expected != 0) > 0.4
    assert compute_mismatch_fraction(nibabel.load(out).get_fdata(), expected) < 3e-4


@pytest.mark.parametrize(("interpolation", "itk_interpolation"), [("auto", "nearest"), ("label", "label")])
def test_apply_preserves_label_ids_and_dtype(case, interpolation, itk_interpolation):
    actual = tm.apply(case.result, case.labels, interpolation=interpolation).numpy()
    assert actual.dtype == np.int32
    assert (
        compute_mismatch_fraction(actual, resample_with_itk(case.labels, case.fixed, case.oracle, itk_interpolation))
        < 3e-4
    )


def test_apply_warns_on_linear_label_interpolation(case):
    with pytest.warns(InputWarning, match="label map"):
        tm.apply(case.result, case.labels, interpolation="linear")


def test_apply_interpolates_integer_intensities(case, tmp_path):
    path = save_nifti(tmp_path / "t1.nii", (100 + 25 * create_noise(MOVING.shape)).astype(np.uint8))
    expected = tm.resample(tm.read_image(path), FIXED, case.transform)
    np.testing.assert_allclose(tm.apply(case.result, path).numpy(), expected.numpy(), atol=1e-2)


def test_apply_matches_itk_on_itk_transforms(case, tmp_path):
    fixed = sitk.ReadImage(case.fixed)
    spline = sitk.BSplineTransformInitializer(fixed, (3, 3, 3))
    spline.SetParameters(np.random.default_rng(0).normal(0, 2, spline.GetNumberOfParameters()).tolist())
    rigid = sitk.Euler3DTransform((1, 2, 3), 0.1, -0.2, 0.15, (2, -1, 3))
    field_filter = sitk.TransformToDisplacementFieldFilter()
    field_filter.SetReferenceImage(fixed)
    sitk.WriteImage(field_filter.Execute(spline), tmp_path / "1Warp.nii.gz")
    sitk.WriteTransform(rigid, tmp_path / "0Affine.mat")
    expected = resample_with_itk(case.moving, case.fixed, sitk.CompositeTransform([rigid, spline]))
    arguments = ["apply", tmp_path / "0Affine.mat", case.moving, "--then", tmp_path / "1Warp.nii.gz", "--fill", 0]
    assert CliRunner().invoke(app, [*map(str, arguments), "-o", str(tmp_path / "out.mha")]).exit_code == 0
    assert compute_mismatch_fraction(read_itk_array(tmp_path / "out.mha"), expected) < 3e-4


def test_round_trip_chain_resamples_once(case):
    warped = tm.apply([case.result, f"inverse:{case.result}"], case.moving)
    assert warped.grid.matches(MOVING)
    resampled_twice = tm.apply(case.result, tm.apply(case.result, case.moving), inverse=True)
    errors = [
        np.abs(image.numpy() - create_noise(MOVING.shape))[9:-9, 8:-8, 9:-9].mean()
        for image in (warped, resampled_twice)
    ]
    assert errors[0] < min(0.01, errors[1] / 5)


@pytest.mark.parametrize("inverse", [False, True])
def test_image_and_points_move_consistently(case, tmp_path, inverse):
    source_grid, target_grid = (FIXED, MOVING) if inverse else (MOVING, FIXED)
    volume = np.zeros(source_grid.shape, np.float32)
    volume[15, 11, 13] = 1000
    (tmp_path / "in.csv").write_text("name;i;j;k\n=tip;15;11;13\n")
    image = tm.apply(case.result, save_nifti(tmp_path / "dot.nii", volume, source_grid), inverse=inverse)
    point = read_points(tm.apply(case.result, tmp_path / "in.csv", tmp_path / "out.csv", inverse=inverse), target_grid)[
        0
    ]
    assert np.linalg.norm(point - apply_affine(source_grid.affine, (15, 11, 13))) > 2
    assert np.linalg.norm(apply_affine(target_grid.affine, center_of_mass(image.numpy())) - point) < 0.4


def test_points_match_itk_inside_and_outside_grid(case):
    fixed = np.vstack((FIXED.centre + np.random.default_rng(0).uniform(-9, 9, (50, 3)), (200, -150, 90)))
    moving = np.array([RAS_TO_LPS * case.oracle.TransformPoint((RAS_TO_LPS * point).tolist()) for point in fixed])
    np.testing.assert_allclose(tm.apply(case.result, fixed, inverse=True), moving, atol=1e-3)
    np.testing.assert_allclose(tm.apply(case.result, moving), fixed, atol=2e-3)


def test_markups_and_surfaces_move_like_points(case, tmp_path):
    ras_points = MOVING.centre + np.array([[0.0, 0, 0], [5, 1, 0], [0, 4, 3]])
    markups = {"markups": [{"controlPoints": [{"position": point} for point in (ras_points * RAS_TO_LPS).tolist()]}]}
    (tmp_path / "a.mrk.json").write_text(json.dumps(markups))
    vertices = nibabel.gifti.GiftiDataArray(ras_points.astype(np.float32), "pointset")
    nibabel.GiftiImage(darrays=[vertices]).to_filename(tmp_path / "a.gii")
    points = read_points(tm.apply(case.result, tmp_path / "a.mrk.json", tmp_path / "b.mrk.json"))
    surface = open_surface(tm.apply(case.result, tmp_path / "a.gii", tmp_path / "b.gii"))
    np.testing.assert_allclose(case.transform.map_points(points), ras_points, atol=2e-3)
    np.testing.assert_allclose(surface.points, points, atol=1e-3)


def test_series_is_streamed_and_keeps_time_step(case, tmp_path):
    values = create_noise(MOVING.shape)[..., None] * np.arange(200, dtype=np.float32)
    series = nibabel.Nifti1Image(values, MOVING.affine)
    series.header.set_xyzt_units("mm", "sec")
    series.header["pixdim"][4] = 2.5
    series.to_filename(tmp_path / "bold.nii")
    single_frame = tm.apply(case.result, case.moving, fill=0).numpy()
    tracemalloc.start()
    tm.apply(case.result, tmp_path / "bold.nii", tmp_path / "out.nii", fill=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 3
    warped = nibabel.load(tmp_path / "out.nii")
    assert warped.header.get_zooms()[3] == 2.5
    np.testing.assert_allclose(warped.get_fdata(), single_frame[..., None] * np.arange(200), atol=1e-2)


@pytest.mark.parametrize("axis", range(3))
def test_antialiasing_smooths_only_downsampled_axis(axis):
    index = np.indices((45, 45, 45))
    stripes, sinusoid = index[axis] % 2 - 0.5, np.sin(index[axis - 1])
    image, spacing = tm.Image.from_array(stripes + sinusoid, np.eye(4)), 1 + 2 * np.eye(3)[axis]
    interior = (slice(2, -2),) * 3
    expected = sinusoid.take(range(1, 45, 3), axis)[interior]
    antialiased, aliased = (
        tm.apply(tm.Affine(), image, reference=image, spacing=spacing, antialias=antialias)
        for antialias in (True, False)
    )
    assert np.abs(antialiased.numpy()[interior] - expected).max() < 0.01
    assert np.abs(aliased.numpy()[interior] - expected).min() > 0.49


def test_spacing_is_exact_and_preserves_centre(case):
    grid = tm.apply(case.result, case.moving, spacing="2,0.7,30").grid
    np.testing.assert_allclose(grid.spacing, (2, 0.7, 30))
    np.testing.assert_allclose(grid.centre, FIXED.centre)
    assert grid.shape == (20, 60, 2)


def test_header_only_preserves_voxels_and_matches_resampling(case, tmp_path):
    out = tm.apply(case.matrix, case.moving, tmp_path / "out.nrrd", header_only=True)
    np.testing.assert_array_equal(read_itk_array(out), create_noise(MOVING.shape))
    resampled = resample_with_itk(case.moving, case.fixed, sitk.ReadTransform(case.matrix))
    assert compute_mismatch_fraction(resample_with_itk(out, case.fixed, sitk.Transform()), resampled) < 3e-4


@pytest.mark.parametrize("inverse", [False, True])
def test_flirt_matrix_uses_input_and_reference_grids(case, tmp_path, inverse):
    tm.write_transform(case.linear, tmp_path / "flirt.fsl", FIXED, MOVING)
    source, reference = (case.fixed, case.moving) if inverse else (case.moving, case.fixed)
    oracle = sitk.ReadTransform(case.matrix)
    expected = resample_with_itk(source, reference, oracle.GetInverse() if inverse else oracle)
    actual = tm.apply(tmp_path / "flirt.fsl", source, reference=reference, inverse=inverse, fill=0)
    assert compute_mismatch_fraction(actual.numpy(), expected) < 3e-4


@pytest.mark.parametrize("interpolation", ["auto", "cubic", "nearest", "label"])
def test_apply_preserves_raster_colours(tmp_path, interpolation):
    colours = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    Pillow.fromarray(colours).save(path := tmp_path / "in.png")
    grid = read_grid(path)
    tm.write_transform(tm.Affine(create_affine_matrix(offset=(-3, -2, 0))), tmp_path / "transform.h5", grid, grid)
    out = tm.apply(tmp_path, path, tmp_path / "out.png", interpolation=interpolation)
    np.testing.assert_array_equal(np.asarray(Pillow.open(out))[:-2, :-3], colours[2:, 3:])


def test_apply_warns_on_wrong_direction_and_disjoint_grids(case):
    with pytest.warns(InputWarning, match="add --inverse"):
        tm.apply(case.result, case.fixed)
    with pytest.warns(InputWarning, match="maps outside"):
        tm.apply(tm.Affine(create_affine_matrix(offset=500)), case.moving, reference=case.fixed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interpolation": "sinc"}, "Choose from"),
        ({"spacing": "1,2"}, "spacing"),
        ({"spacing": 0}, "spacing"),
        ({"spacing": "nan"}, "spacing"),
        ({"spacing": 1e-4}, r"2\^31"),
        ({"header_only": True}, "is deformable"),
        ({"header_only": True, "spacing": 2}, "resamples nothing"),
        ({"fill": 0.5}, "cannot store"),
    ],
)
def test_apply_rejects_invalid_options_without_output(case, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tm.apply(case.result, case.labels, tmp_path / "out.nii.gz", **options)
    assert not list(tmp_path.iterdir())


def test_apply_rejects_invalid_inputs_without_output(case, tmp_path):
    Pillow.fromarray(np.eye(9, dtype=np.uint8)).save(tmp_path / "planar.png")
    save_nifti(tmp_path / "nan.nii", np.full(MOVING.shape, np.nan, np.float32))
    truncated = save_nifti(tmp_path / "truncated.nii", np.stack([create_noise(MOVING.shape)] * 3, -1))
    truncated.write_bytes(truncated.read_bytes()[:-999])
    for name, message in (("planar.png", "2-D"), ("nan.nii", "NaN"), ("truncated.nii", "shorter")):
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            tm.apply(case.result, tmp_path / name, tmp_path / "out.nii.gz")
    with pytest.raises(InputError, match="--reference"):
        tm.apply(case.matrix, case.moving, tmp_path / "out.nii.gz")
    assert len(list(tmp_path.iterdir())) == 3


def test_apply_protects_inputs_and_existing_output(case, tmp_path):
    for input_path in (case.moving, case.fixed, case.result / "transform.h5"):
        with pytest.raises(InputError, match="replace this input"):
            tm.apply(case.result, case.moving, input_path, reference=case.fixed, overwrite=True)
    (out := tmp_path / "out.nii").write_text("existing")
    with pytest.raises(InputError, match="--overwrite"):
        tm.apply(case.result, case.moving, out)
    assert out.read_text() == "existing"
    assert read_grid(tm.apply(case.result, case.moving, out, overwrite=True)).matches(FIXED)
