"""`transform.h5` and displacement field export, with SimpleITK as the oracle."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import SimpleITK as sitk

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Affine
from transmorph.io.coordinates import RAS_TO_LPS, RasterGrid, is_sheared
from transmorph.io.images import write_image
from transmorph.io.transforms import read_grids, read_transform, write_transform


def sample_points(grid, margin):
    """Sample random points inside `grid`, and up to `margin` voxels outside it."""
    index = np.random.default_rng(3).uniform(-margin, np.array(grid.shape) - 1 + margin, (200, 3))
    return apply_affine(grid.affine, index * (np.array(grid.shape) > 1))


def test_hdf5_transform_maps_points_identically_in_itk_and_after_reading(
    grid, create_deformation, map_with_itk, tmp_path
):
    transform, points = create_deformation(grid), sample_points(grid, margin=4)
    write_transform(transform, tmp_path / "transform.h5", grid, grid)
    expected = transform.map_points(points)
    np.testing.assert_allclose(map_with_itk(tmp_path / "transform.h5", points), expected, atol=1e-4)
    np.testing.assert_allclose(read_transform(tmp_path).map_points(points), expected, atol=1e-4)


def test_resample_matches_itk_with_written_transform(grid, create_deformation, create_smooth_image, tmp_path):
    transform, moving = (
        create_deformation(grid),
        create_smooth_image(grid.get_subgrid((0, 0, 0), [length + 2 * (length > 1) for length in grid.shape])),
    )
    suffix = ".mha" if is_sheared(grid) else ".nii.gz"
    write_transform(transform, tmp_path / "transform.h5")
    write_image(moving, tmp_path / f"moving{suffix}")
    write_image(resample(moving, grid, transform), tmp_path / f"warped{suffix}")
    actual = sitk.ReadImage(tmp_path / f"warped{suffix}")
    expected = sitk.Resample(
        sitk.ReadImage(tmp_path / f"moving{suffix}"),
        actual,
        sitk.ReadTransform(tmp_path / "transform.h5"),
        sitk.sitkLinear,
        0.0,
    )
    np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), atol=1e-3)


@pytest.mark.parametrize("name", ["warp.nii.gz", "warp.mha", "warp.nrrd"])
def test_exported_field_matches_composite_transform(grid, create_deformation, map_with_itk, tmp_path, name):
    transform = create_deformation(grid)
    write_transform(transform, tmp_path / name, grid)
    oracle = sitk.DisplacementFieldTransform(sitk.ReadImage(tmp_path / name, sitk.sitkVectorFloat64))
    voxels = apply_affine(grid.affine, np.indices(grid.shape).reshape(3, -1).T[::7])
    error = np.abs(map_with_itk(oracle, voxels) - transform.map_points(voxels))
    # A sheared grid's field is written on another grid, and so interpolated twice.
    assert error.mean() < 0.03 if is_sheared(grid) and "nii" in name else error.max() < 1e-4
    points = sample_points(grid, margin=2)
    np.testing.assert_allclose(
        read_transform(tmp_path / name).map_points(points), map_with_itk(oracle, points), atol=1e-4
    )


@pytest.mark.parametrize("name", ["transform.h5", "warp.nii.gz"])
def test_raster_transform_is_written_as_2d(create_deformation, map_with_itk, tmp_path, name):
    raster_grid = RasterGrid((21, 17, 1), RAS_TO_LPS)
    transform, path = create_deformation(raster_grid), tmp_path / name
    write_transform(transform, path, raster_grid, raster_grid)
    if name == "transform.h5":
        oracle = sitk.ReadTransform(path)
    else:
        oracle = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    assert oracle.GetDimension() == 2
    pixels = apply_affine(RAS_TO_LPS, np.indices(raster_grid.shape).reshape(3, -1).T)
    np.testing.assert_allclose(map_with_itk(oracle, pixels), transform.map_points(pixels), atol=1e-4)
    np.testing.assert_allclose(read_transform(path).map_points(pixels), transform.map_points(pixels), atol=1e-4)


def test_single_slice_with_raster_affine_is_written_as_3d(tmp_path):
    one_slice = Grid((21, 17, 1), RAS_TO_LPS)
    write_transform(Affine(), tmp_path / "t.h5", one_slice, one_slice)
    assert sitk.ReadTransform(tmp_path / "t.h5").GetDimension() == 3


def test_hdf5_transform_stores_both_grids_and_float32_fields(oblique_grid, create_deformation, tmp_path):
    raster_grid = RasterGrid((21, 17, 1), RAS_TO_LPS)
    write_transform(create_deformation(oblique_grid), tmp_path / "transform.h5", oblique_grid, raster_grid)
    fixed, moving = read_grids(tmp_path)
    assert fixed.shape == oblique_grid.shape and np.array_equal(fixed.affine, oblique_grid.affine)
    assert isinstance(moving, RasterGrid)
    with h5py.File(tmp_path / "transform.h5") as file:
        assert file["TransformGroup/2/TransformParameters"].dtype == np.float32
    write_transform(Affine(), tmp_path / "no_grids.h5")
    assert read_grids(tmp_path / "no_grids.h5") is None


def test_read_transform_rejects_newer_format_version(tmp_path):
    write_transform(Affine(), tmp_path / "transform.h5")
    with h5py.File(tmp_path / "transform.h5", "r+") as file:
        file["TransMorph"].attrs["format_version"] = 2
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        read_transform(tmp_path)


def test_nifti_and_hdf5_writers_handle_full_disk_without_simpleitk(tmp_path):
    script = """
import resource, signal, sys
sys.modules["SimpleITK"] = None
import numpy as np
from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.images import read_image, write_image
from transmorph.io.transforms import read_transform, write_transform

image = Image.from_array(np.random.default_rng(0).random((30, 31, 32, 3), np.float32), np.eye(4))
field = DisplacementFieldTransform(image)
jobs = (lambda: write_image(image, "image.nii.gz"), lambda: write_transform(field, "transform.h5"))
for job in jobs:
    job()
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for job in jobs:
    try:
        job()
    except InputError as error:
        print(error)
assert read_image("image.nii.gz").data.equal(read_transform(".").vectors.data)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert [line.split(" (")[0] for line in process.stdout.splitlines()] == [
        "image.nii.gz: cannot be written",
        "transform.h5: cannot be written",
    ]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["image.nii.gz", "transform.h5"]
