import io
from dataclasses import replace

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import torch
import typer
from matplotlib import colormaps
from scipy import ndimage
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from tests.helpers import fusion_metrics
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    sample_foreground_points,
    transform_header,
)
from transmorph import Affine, Grid, Image, InputError, read_image, resample, write_image
from transmorph.cli.commands import fuse as command
from transmorph.errors import InputWarning
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.workflows.fuse import compute_rigid_motion, fuse


def create_image_pair(grid):
    """Return an MRI, a blurred PET with the highest uptake in tissue 2, and the tissue labels."""
    mri, labels = create_head_phantom(grid)
    values = ndimage.gaussian_filter(np.array([0, 1, 8, 3], np.float32)[labels.numpy()], 0.8)
    return mri, Image.from_array(values, grid.affine), labels


@pytest.fixture(scope="module")
def volumes():
    return create_image_pair(create_oblique_grid())[:2]


@pytest.fixture
def raster_paths(tmp_path):
    mri, pet = (image.numpy()[..., 0] for image in create_image_pair(create_axis_aligned_grid((48, 64, 1)))[:2])
    PIL.Image.fromarray((mri / 4).astype(np.uint8)).save(tmp_path / "mri.png")
    PIL.Image.fromarray(colormaps["inferno"](pet / 8, bytes=True)[..., :3]).save(tmp_path / "pet.png")
    return tmp_path / "mri.png", tmp_path / "pet.png"


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_fuse_output_is_rgb_on_anatomical_grid_in_itk(volumes, tmp_path, suffix):
    for image, name in zip(volumes, ("mri", "pet"), strict=True):
        write_image(image, tmp_path / f"{name}{suffix}")
    result = fuse(tmp_path / f"mri{suffix}", tmp_path / f"pet{suffix}", tmp_path / f"out{suffix}")
    written, mri = (sitk.ReadImage(tmp_path / f"{name}{suffix}") for name in ("out", "mri"))
    assert written.GetPixelID() == sitk.sitkVectorUInt8 and written.IsSameImageGeometryAs(mri, 1e-4, 1e-4)
    assert np.array_equal(sitk.GetArrayFromImage(written).swapaxes(0, 2), result.image.numpy())
    assert (reloaded := read_image(tmp_path / f"out{suffix}")).colour and torch.equal(reloaded.data, result.image.data)
    assert (tmp_path / "out_preview.png").read_bytes() == result.render_preview()


def test_nifti_rgb_round_trips_in_8_and_16_bits(volumes, tmp_path):
    image = fuse(*volumes, tmp_path / "a.nii").image
    assert nibabel.load(tmp_path / "a.nii").header["datatype"] == 128
    write_image(rgb16 := replace(image, data=(257 * image.data.int()).to(torch.uint16)), tmp_path / "b.nii")
    assert (reloaded := read_image(tmp_path / "b.nii")).colour and np.array_equal(reloaded.numpy(), rgb16.numpy())
    assert torch.equal(fuse(volumes[0], reloaded).functional.data, image.data)


def test_fuse_preserves_hot_spot_position_across_grids(volumes):
    mri, coarse = volumes[0], create_oblique_grid((16, 16, 16), (2, 2, 2), seed=3)
    spot = apply_affine(mri.grid.affine, (6, 14, 9))
    coarse = Grid(coarse.shape, create_affine_matrix(offset=spot + 3 - coarse.centre) @ coarse.affine)
    offsets = apply_affine(coarse.affine, np.moveaxis(np.indices(coarse.shape), 0, -1)) - spot
    pet = Image.from_array(np.exp(-(offsets**2).sum(-1) / 8), coarse.affine)
    pixels = fuse(mri, pet, rule="overlay", colour_map="hot", window=(0, 3)).image.numpy().astype(int)
    np.testing.assert_allclose(ndimage.center_of_mass(pixels[..., 0] - pixels[..., 2]), (6, 14, 9), atol=0.2)


@pytest.mark.parametrize("spacing", [(2, 2, 2), (5, 2, 2)])
def test_fuse_is_invariant_to_axis_order(spacing):
    mri, pet, _ = create_image_pair(create_axis_aligned_grid((14, 18, 16), spacing))
    permuted = [Image(image.data.permute(0, 3, 1, 2), image.grid.permute_axes((2, 0, 1))) for image in (mri, pet)]
    first, second = (fuse(*images, anatomical_window=(0, 900)).image.data.int() for images in ((mri, pet), permuted))
    assert (first.permute(0, 3, 1, 2) - second).abs().max() <= 1


def test_overlay_uses_global_window_and_matching_colour_bar():
    values = np.zeros((12, 10, 3), np.float32)
    values[2:5, 2:5], values[7:9, 6:8, 2] = 4, 8
    black = Image.from_array(np.zeros_like(values), np.eye(4))
    result = fuse(black, Image.from_array(values, np.eye(4)), rule="overlay")
    assert result.window == (0, 8)
    expected = 0.7 * 255 * np.array(colormaps["inferno"](0.5)[:3])
    np.testing.assert_allclose(result.image.numpy()[3, 3], np.tile(expected, (3, 1)), atol=1)
    bar = np.asarray(PIL.Image.open(io.BytesIO(result.render_preview())))[:, -130]
    assert np.abs(bar - expected).max(1).min() < 2


def test_fuse_is_invariant_to_gain_and_nan_background(volumes):
    mri, pet = volumes
    scaled = replace(pet, data=torch.where(pet.data == 0, torch.nan, 4096 * pet.data))
    assert torch.equal(fuse(replace(mri, data=mri.data / 1024), scaled).image.data, fuse(mri, pet).image.data)


def test_fuse_uses_grey_soft_tissue_window_for_ct(volumes):
    mri = volumes[0]
    result = fuse(mri, replace(mri, data=torch.where(mri.data > 50, mri.data / 10, -1000)))
    assert result.window == (-160, 240) and not result.image.colour


def test_fuse_averages_time_series(volumes):
    mri, pet = volumes
    with pytest.warns(InputWarning, match="series of 3"):
        result = fuse(mri, replace(pet, data=torch.cat((0 * pet.data, pet.data, 2 * pet.data))), window="0,8")
    assert (result.functional.data.int() - fuse(mri, pet, window="0, 8").functional.data).float().abs().mean() < 0.01


def test_fuse_treats_grey_rgba_as_single_channel(raster_paths, tmp_path):
    grey = PIL.Image.open(raster_paths[1]).convert("L")
    grey.save(tmp_path / "grey.png")
    grey.convert("RGBA").save(tmp_path / "rgba.png")
    from_grey, from_rgba = (fuse(raster_paths[0], tmp_path / name).image for name in ("grey.png", "rgba.png"))
    assert len(from_grey.data) == 1 and torch.equal(from_grey.data, from_rgba.data)
    assert fuse(raster_paths[0], tmp_path / "rgba.png", colour_map="Hot").image.colour


def test_fuse_rescales_raster_only_at_equal_aspect_ratio(raster_paths, tmp_path):
    mri, pet = raster_paths
    PIL.Image.open(pet).reduce(2).save(tmp_path / "half.png")
    with pytest.warns(InputWarning, match="same field"):
        upsampled = fuse(mri, tmp_path / "half.png").functional
    expected = PIL.Image.open(tmp_path / "half.png").resize((64, 48), PIL.Image.Resampling.BILINEAR)
    np.testing.assert_allclose(upsampled.numpy()[:, :, 0].swapaxes(0, 1).astype(int), expected, atol=1)
    PIL.Image.open(pet).crop((0, 0, 40, 48)).save(tmp_path / "cropped.png")
    with pytest.raises(InputError, match=r"cropped\.png.*differ in shape"):
        fuse(mri, tmp_path / "cropped.png")


@pytest.mark.parametrize(("degrees", "translation"), [(0, 0), (9, 12)])
def test_fuse_register_recovers_rigid_transform(degrees, translation):
    mri, pet, labels = create_image_pair(create_axis_aligned_grid())
    expected_matrix = create_affine_matrix(
        Rotation.from_rotvec(degrees * np.array([0.6, 0, 0.8]), degrees=True).as_matrix(), translation
    )
    result = fuse(mri, transform_header(pet, expected_matrix), register=True, rule="overlay")
    assert compute_mean_error(result.transform, Affine(expected_matrix), sample_foreground_points(labels)) < 1
    assert compute_rigid_motion(result.transform, mri) == pytest.approx((translation * 3**0.5, degrees), abs=1)
    assert (result.functional.data.float() - fuse(mri, pet).functional.data).abs().mean() < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "wavelet"}, "Unknown rule"),
        ({"rule": None}, "Unknown rule"),
        ({"colour_map": "tartan"}, "Unknown colour map"),
        *(({"window": window}, "Invalid window") for window in ("8,0", "8", "0,nan", "a,b", "0,5,1,5", 8)),
        ({"out": "a.jpg"}, "cannot be written in this format"),
        ({"out": "a.png"}, "cannot store a volume"),
    ],
)
def test_fuse_rejects_invalid_options_without_writing(volumes, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fuse(*volumes, **options | {"out": tmp_path / options.get("out", "a.nii")})
    assert not list(tmp_path.iterdir())


def test_fuse_reports_incompatible_images(volumes, raster_paths):
    mri, pet = volumes
    with pytest.raises(InputError, match="does not overlap"):
        fuse(mri, transform_header(pet, create_affine_matrix(offset=500)))
    with pytest.raises(InputError, match="no finite value"):
        fuse(mri, replace(pet, data=pet.data * torch.nan))
    with pytest.raises(InputError, match="already RGB"):
        fuse(*raster_paths, window="0,8")
    with pytest.warns(InputWarning, match="as the second image"):
        fuse(*raster_paths[::-1])


def test_fuse_does_not_overwrite_existing_files(raster_paths, tmp_path):
    mri, pet = raster_paths[0], raster_paths[1].rename(tmp_path / "a_preview.png")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for output_path in (mri, tmp_path / "a.png"):
        with pytest.raises(InputError, match="would replace this input"):
            fuse(mri, pet, output_path, overwrite=True)
    with pytest.raises(InputError, match="the file exists"):
        fuse(mri, mri).save(tmp_path / "a.png")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_fuse_command_writes_image_and_prints_scores(raster_paths, tmp_path):
    app = typer.Typer()
    app.command()(command.fuse)
    invocation = CliRunner().invoke(app, [*map(str, raster_paths), "-o", str(tmp_path / "out.png"), "--rule", "paper"])
    expected = fuse(*raster_paths, rule="paper")
    assert list(expected.scores) == ["EN", "STD", "AVG", "MI", "Qabf", "SF"]
    assert all(f"{name:5}{value:8.3f}" in invocation.output for name, value in expected.scores.items())
    assert np.array_equal(PIL.Image.open(tmp_path / "out.png"), expected.image.numpy()[:, :, 0].swapaxes(0, 1))


@pytest.mark.parametrize(("modality", "min_qabf"), [("pet", 0.71), ("spect", 0.75), ("ct", 0.65)])
def test_fuse_preserves_edges_hue_and_luma_on_real_pairs(shared, modality, min_qabf):
    scores = []
    for path in (shared / "data" / "fusion" / f"{modality}_mri").glob("*_mri.png"):
        functional = read_image(path.with_name(path.name.replace("mri", modality)))
        result = fuse(path, functional)
        pixels = [image.data.movedim(0, -1).numpy() for image in (result.image, functional)]
        scores.append((result.scores["Qabf"], fusion_metrics.compute_peak_retention(*pixels)))
        assert modality == "ct" or fusion_metrics.compute_hue_errors(*pixels).mean() < 1
    assert (np.mean(scores, 0) >= (min_qabf, 0.9)).all()


def test_fuse_register_recovers_transform_of_real_pet_slice(shared):
    mri, pet = (
        read_image(shared / "data" / "fusion" / "pet_mri" / f"17_{modality}.png") for modality in ("mri", "pet")
    )
    rotation, centre = Rotation.from_euler("z", 8, degrees=True).as_matrix(), mri.grid.centre
    misalignment = Affine(create_affine_matrix(rotation, centre - rotation @ centre + (9, -6, 0)))
    actual = fuse(mri, replace(pet, data=resample(pet, pet.grid, misalignment).data), register=True).transform
    assert max(compute_rigid_motion(actual.then(misalignment), mri)) < 3


@pytest.mark.parametrize("window", ["-1-8", "[-1, 8]", "-1:8", "-1;8", "-1 8", "-10e-1,8"])
def test_fuse_parses_window_syntax_variants(volumes, window):
    assert fuse(*volumes, window=window, colour_map=None, rule="overlay").window == (-1, 8)


def test_fuse_warns_on_black_or_misaligned_input():
    mri, pet, _ = create_image_pair(create_axis_aligned_grid())
    with pytest.warns(InputWarning, match="functional image: every voxel is black in the window 1000 to 9000"):
        fuse(mri, pet, window="1000,9000", rule="overlay")
    with pytest.warns(InputWarning, match="outside the foreground.*--register"):
        fuse(mri, transform_header(pet, create_affine_matrix(offset=(125, 0, 0))), rule="overlay")


def test_fuse_treats_tiff_stack_as_raster(volumes, raster_paths, tmp_path):
    mri, pet = volumes
    write_image(pet, tmp_path / "pet.tif")
    with pytest.warns(InputWarning, match="same field"):
        assert torch.equal(fuse(mri, tmp_path / "pet.tif").image.data, fuse(mri, pet).image.data)
    with pytest.warns(InputWarning, match="cannot store the image's geometry"):
        fuse(mri, pet).save(tmp_path / "out.tif")
    with pytest.raises(InputError, match=r"pet\.png: .*two slices or two volumes"):
        fuse(mri, raster_paths[1])


def test_fuse_preserves_geometry_of_scan_at_itk_origin():
    mri, pet, _ = create_image_pair(create_axis_aligned_grid((20, 24, 18), 8.0))
    mri, pet = (Image.from_array(values, np.diag([-1.0, -1, 1, 1])) for values in (mri.numpy(), pet.numpy()[:, :, :12]))
    pixels = fuse(mri, pet).functional.data
    assert pixels[..., 11].any() and not pixels[..., 13:].any()


def test_fuse_command_reports_raster_translation_in_pixels(raster_paths, tmp_path):
    app = typer.Typer()
    app.command()(command.fuse)
    invocation = CliRunner().invoke(app, [*map(str, raster_paths), "-o", str(tmp_path / "out.png"), "--register"])
    assert "pixels and a rotation" in invocation.output
