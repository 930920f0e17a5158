import gzip
import tracemalloc
from dataclasses import replace

import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.io.coordinates import PlanarGrid, RasterGrid, is_sheared
from transmorph.io.images import (
    get_default_suffix,
    read_frames,
    read_grid,
    read_image,
    read_labels,
    write_frames,
    write_image,
)

pytestmark = pytest.mark.filterwarnings("error::transmorph.errors.InputWarning")
VOLUME_SUFFIXES = [".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".mgz"]


def create_noise(*shape, dtype=np.uint8, upper_bound=255):
    return np.random.default_rng(0).integers(0, upper_bound, shape).astype(dtype)


def assert_matches_itk(path, image):
    oracle = sitk.ReadImage(path)
    ndim, corner = oracle.GetDimension(), np.array(image.grid.shape) - 1
    for index in (0 * corner, corner, corner * (1, 0, 0), corner * (0, 1, 0)):
        lps = oracle.TransformIndexToPhysicalPoint(index[:ndim].tolist())
        np.testing.assert_allclose(lps, (apply_affine(image.grid.affine, index) * (-1, -1, 1))[:ndim], atol=1e-4)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(oracle).T.squeeze(), image.numpy().squeeze())


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_write_image_matches_itk_and_nibabel(grid, create_smooth_image, tmp_path, suffix):
    image, path = create_smooth_image(grid), tmp_path / f"a é=1{suffix}"
    write_image(image, path)
    if suffix == ".mgz" or (".nii" in suffix and is_sheared(grid)):
        np.testing.assert_allclose(nib.load(path).affine, grid.affine, atol=1e-4)
        np.testing.assert_array_equal(nib.load(path).get_fdata(), image.numpy())
    else:
        assert_matches_itk(path, image)
    actual = read_image(str(path))
    assert actual.name == str(path) and actual.grid.matches(grid) and actual.data.equal(image.data)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_2d_image_round_trip_stays_2d(tmp_path, suffix):
    original = sitk.GetImageFromArray(create_noise(5, 7))
    original.SetOrigin((3, -4)), original.SetSpacing((0.5, 2)), original.SetDirection((0.6, -0.8, 0.8, 0.6))
    sitk.WriteImage(original, tmp_path / f"in{suffix}")
    image = read_image(tmp_path / f"in{suffix}")
    assert isinstance(image.grid, PlanarGrid) and image.grid.shape == (7, 5, 1)
    write_image(image, tmp_path / f"out{suffix}")
    assert sitk.ReadImage(tmp_path / f"out{suffix}").GetDimension() == 2
    for name in ("in", "out"):
        assert_matches_itk(tmp_path / f"{name}{suffix}", image)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_series_round_trip_preserves_frames_and_time_step(oblique_grid, create_smooth_image, tmp_path, suffix):
    series = replace(create_smooth_image(oblique_grid, channel_count=4), time_step=1.5)
    write_image(series, tmp_path / f"in{suffix}")
    doubled = read_frames(tmp_path / f"in{suffix}").map(lambda frame: Image(2 * frame.data, oblique_grid), oblique_grid)
    write_frames(doubled, tmp_path / f"out{suffix}")
    actual = read_image(tmp_path / f"out{suffix}")
    assert actual.data.equal(2 * series.data) and actual.time_step == 1.5 and actual.grid.matches(oblique_grid)
    read_reference = {".nrrd": lambda path: nrrd.read(path)[0], ".mgz": lambda path: nib.load(path).get_fdata()}.get(
        suffix, lambda path: sitk.GetArrayFromImage(sitk.ReadImage(path)).T
    )
    np.testing.assert_array_equal(read_reference(str(tmp_path / f"in{suffix}")), series.numpy())


def test_nifti_series_is_streamed_with_bounded_memory(tmp_path):
    values = np.zeros((32, 32, 32, 200), np.float32)
    write_image(Image.from_array(values, np.eye(4)), tmp_path / "in.nii.gz")
    tracemalloc.start()
    write_frames(read_frames(tmp_path / "in.nii.gz"), tmp_path / "out.nii.gz")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < values.nbytes / 8 and nib.load(tmp_path / "out.nii.gz").shape == values.shape


@pytest.mark.parametrize("suffix", [*VOLUME_SUFFIXES, ".tif"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.float64])
def test_label_round_trip_preserves_large_ids(tmp_path, suffix, dtype):
    labels = Image.from_array(np.array([[0, 614454277], [3, 614454276]], dtype), np.eye(4))
    write_image(labels, tmp_path / f"labels{suffix}")
    actual = read_labels(tmp_path / f"labels{suffix}")
    assert actual.numpy().tolist() == labels.numpy().tolist()
    assert actual.data.dtype == labels.data.dtype or suffix in (".mgz", ".tif")


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf])
def test_read_labels_rejects_non_integer_values(value):
    with pytest.raises(InputError, match="integers, but 1 voxels"):
        read_labels(Image.from_array(np.array([[0, value], [1, 2]]), np.eye(4)))


def test_read_image_rescales_integers_to_float32_for_files_and_nibabel_images(oblique_grid, tmp_path):
    nib.Nifti2Image(create_noise(*oblique_grid.shape) / 7 - 3, oblique_grid.affine, dtype=np.int16).to_filename(
        tmp_path / "a.nii.gz"
    )
    loaded = nib.load(tmp_path / "a.nii.gz")
    for source in (tmp_path / "a.nii.gz", loaded, nib.Nifti1Image(loaded.get_fdata(dtype="f4"), loaded.affine)):
        image = read_image(source)
        assert image.data.dtype == torch.float32 and image.grid.matches(oblique_grid)
        np.testing.assert_allclose(image.numpy(), loaded.get_fdata(), atol=1e-5)


def test_read_nifti_prefers_sform_and_warns_on_qform_mismatch(oblique_grid, tmp_path):
    image = nib.Nifti1Image(create_noise(*oblique_grid.shape), oblique_grid.affine)
    image.set_qform(create_affine_matrix(offset=(0, 9, 0)) @ oblique_grid.affine, code=1)
    image.to_filename(tmp_path / "a.nii")
    with pytest.warns(InputWarning, match=r"a\.nii: .*disagree by up to 9 mm"):
        actual = read_image(tmp_path / "a.nii")
    assert actual.grid.matches(oblique_grid)
    write_image(actual, tmp_path / "b.nii")
    qform, code = nib.load(tmp_path / "b.nii").get_qform(coded=True)
    assert code == 1 and np.allclose(qform, oblique_grid.affine, atol=1e-4)


@pytest.mark.parametrize("unit", ["meter", "micron", "unknown"])
def test_read_nifti_applies_spatial_units_like_itk(oblique_grid, tmp_path, unit):
    image = nib.Nifti1Image(
        create_noise(*oblique_grid.shape), create_affine_matrix(1e-3 if unit == "meter" else 1) @ oblique_grid.affine
    )
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "a.nii")
    assert_matches_itk(tmp_path / "a.nii", read_image(tmp_path / "a.nii"))


def test_read_nifti_without_orientation_matches_itk(tmp_path):
    image = nib.Nifti1Image(create_noise(4, 5, 6), None)
    image.header.set_zooms((1, 2, 3))
    image.to_filename(tmp_path / "a.nii")
    with pytest.warns(InputWarning, match="neither an sform nor a qform"):
        assert_matches_itk(tmp_path / "a.nii", read_image(tmp_path / "a.nii"))


def test_read_nrrd_in_ras_with_leading_frame_axis(oblique_grid, tmp_path):
    values = create_noise(2, *oblique_grid.shape)
    header = {
        "space": "right-anterior-superior",
        "space directions": np.vstack(([np.nan] * 3, oblique_grid.affine[:3, :3].T)),
        "space origin": oblique_grid.affine[:3, 3],
        "kinds": ["list", "domain", "domain", "domain"],
    }
    nrrd.write(str(tmp_path / "a.nrrd"), values, header)
    image = read_image(tmp_path / "a.nrrd")
    assert image.grid.matches(oblique_grid) and np.array_equal(image.data, values)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mgz", ".mha"])
def test_write_image_is_byte_reproducible(oblique_grid, create_smooth_image, tmp_path, suffix):
    for name in "ab":
        write_image(create_smooth_image(oblique_grid), tmp_path / f"{name}{suffix}")
    content = (tmp_path / f"a{suffix}").read_bytes()
    assert content == (tmp_path / f"b{suffix}").read_bytes()
    assert suffix == ".mha" or content[content.index(b"\x1f\x8b") :][4:8] == bytes(4)  # gzip's time stamp.


def test_write_image_drops_header_text(tmp_path):
    image = nib.Nifti1Image(create_noise(4, 5, 6), np.eye(4))
    image.header["descrip"] = "Doe^Jane"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Doe^Jane"))
    image.to_filename(tmp_path / "Doe.nii")
    write_image(read_image(tmp_path / "Doe.nii"), tmp_path / "out.nii.gz")
    assert b"Doe" not in gzip.decompress((tmp_path / "out.nii.gz").read_bytes())


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("colour_shape", [(), (3,)])
def test_raster_round_trip_preserves_colours_and_bit_depth(tmp_path, suffix, dtype, colour_shape):
    pixels = create_noise(9, 14, *colour_shape, dtype=dtype, upper_bound=np.iinfo(dtype).max)
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=bool(colour_shape)), tmp_path / f"in{suffix}")
    raster_image = read_image(tmp_path / f"in{suffix}")
    assert isinstance(raster_image.grid, RasterGrid) and raster_image.colour == bool(colour_shape)
    assert apply_affine(raster_image.grid.affine, (13, 8, 0)).tolist() == [-13, -8, 0]
    assert get_default_suffix(raster_image.grid, raster_image) == ".png"
    write_image(resample(raster_image, raster_image.grid), tmp_path / f"out{suffix}", like=raster_image)
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"out{suffix}")), pixels, strict=True
    )


def test_palette_png_reads_as_rgb_image_and_as_label_indices(tmp_path):
    raster_image = PIL.Image.fromarray(ids := create_noise(6, 8, upper_bound=3))
    raster_image.putpalette([0, 0, 0, 255, 0, 0, 0, 90, 200])
    raster_image.save(tmp_path / "a.png")
    assert np.array_equal(read_labels(tmp_path / "a.png").numpy()[..., 0].T, ids)
    assert np.array_equal(read_image(tmp_path / "a.png").numpy()[:, :, 0].swapaxes(0, 1), raster_image.convert("RGB"))


def test_read_raster_stacks_tiff_pages_and_drops_alpha(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(create_noise(4, 6, 8, dtype=np.uint16)), tmp_path / "stack.tif", True)
    assert_matches_itk(tmp_path / "stack.tif", read_image(tmp_path / "stack.tif"))
    PIL.Image.fromarray(rgba := create_noise(6, 8, 4)).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png").data[..., 0], rgba[..., :3].T)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.png", np.full((4, 5), 0.5), "cannot store these values exactly"),
        ("a.png", np.ones((4, 5, 6)), "cannot store an image of shape"),
        ("a.mgz", np.full((4, 5), 2**40), "MGZ cannot store"),
        ("a.xyz", np.ones((4, 5)), r"End the name in \.nii\.gz"),
    ],
)
def test_write_image_rejects_values_that_format_cannot_hold(tmp_path, name, values, message):
    with pytest.raises(InputError, match=f"^{tmp_path / name}: .*{message}"):
        write_image(Image.from_array(values, np.eye(4)), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".mha", ".nrrd", ".mgz", ".png", ".jpg", ".tif"])
@pytest.mark.parametrize("corruption", ["truncated", "empty", "text", "missing"])
def test_read_corrupt_image_raises_one_line_error_without_other_output(tmp_path, capfd, suffix, corruption):
    path = tmp_path / f"a{suffix}"
    if suffix == ".jpg":
        PIL.Image.fromarray(create_noise(60, 70)).save(path)
    else:
        write_image(Image.from_array(create_noise(60, 70), np.eye(4)), path)
    content = path.read_bytes()
    path.write_bytes({"truncated": content[: len(content) * 2 // 3], "text": b"id,age\n" * 99}.get(corruption, b""))
    if corruption == "missing":
        path.unlink()
    with pytest.raises(InputError) as caught:
        read_image(path)
    assert str(caught.value).startswith(f"{path}: ") and "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_read_image_rejects_unsupported_sources(tmp_path):
    (tmp_path / "notes.pdf").write_bytes(b"%PDF" * 99)
    for source, message in (
        (tmp_path / "notes.pdf", "supported format"),
        (tmp_path, "no DICOM"),
        (create_noise(3, 3), "from_array"),
    ):
        with pytest.raises(InputError, match=message):
            read_image(source)


def test_read_grid_rejects_oversized_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 30, 30))
    contents = {
        "a.nii": header.binaryblock + bytes(99),
        "a.mha": b"NDims = 3\nDimSize = 2000 2000 900\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n",
        "a.nrrd": b"NRRD0004\ntype: float\ndimension: 3\nsizes: 2000 2000 900\nendian: little\nencoding: raw\n\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=r"claims 2000 x 2000 x .* limit of 2\^31"):
            read_grid(tmp_path / name)


def test_read_nifti_time_step_defaults_to_seconds(tmp_path):
    series = nib.Nifti1Image(np.ones((4, 5, 6, 3), np.float32), np.eye(4))
    series.header.set_zooms((1, 1, 1, 2.5))
    series.to_filename(tmp_path / "series.nii")
    assert read_image(tmp_path / "series.nii").time_step == 2.5
