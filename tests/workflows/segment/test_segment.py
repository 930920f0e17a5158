import csv

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import typer
from PIL import Image as Pillow
from PIL import ImageDraw
from typer.testing import CliRunner

from tests.helpers.phantoms import create_oblique_grid
from tests.helpers.segmentation import compute_dice, create_ball
from transmorph.cli.commands.segment import segment as command
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.image import Image
from transmorph.io.images import read_image, write_image
from transmorph.workflows.segment.workflow import segment

DISC = create_ball((1, 80, 110), (0, 36, 60), 22)[0]
GREEN, RED, BLUE = (34, 177, 76), (237, 28, 36), (0, 162, 232)  # From a paint program's palette.


@pytest.fixture
def photo(tmp_path):
    colors = np.where(DISC[..., None], (190, 150, 110), (70, 80, 100)) + np.random.default_rng(0).normal(
        0, 6, (80, 110, 3)
    )
    Pillow.fromarray(colors.astype(np.uint8)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def scan(tmp_path):
    grid = create_oblique_grid((40, 36, 20), (1.0, 1.0, 2.0))
    expected = create_ball(grid.shape, (22, 16, 9), 12, (1, 1, 2))
    values = (500 * expected + np.random.default_rng(0).normal(50, 20, grid.shape)).astype(np.int16)
    write_image(Image.from_array(values, grid.affine), tmp_path / "scan.nii.gz")
    return tmp_path / "scan.nii.gz", expected


def draw_strokes(pil_image, object_color, background_color):
    draw = ImageDraw.Draw(pil_image)
    draw.line((48, 33, 72, 39), object_color, 4)
    draw.line((8, 70, 12, 6, 100, 5), background_color, 4)
    return pil_image


def set_palette(pil_image, colors):
    pil_image.putpalette(np.ravel(colors).tolist())
    return pil_image


SEED_FACTORIES = {
    "labels.png": lambda photo: draw_strokes(Pillow.new("L", photo.size), 1, 2),
    "greys.png": lambda photo: draw_strokes(Pillow.new("L", photo.size, 128), 255, 0),
    "labels_as_rgb.png": lambda photo: draw_strokes(Pillow.new("RGB", photo.size), (1, 1, 1), (2, 2, 2)),
    "palette.png": lambda photo: set_palette(
        draw_strokes(Pillow.new("P", photo.size), 1, 2), [(0, 0, 0), (255, 255, 207), (219, 0, 0)]
    ),
    "editors_palette.png": lambda photo: set_palette(
        draw_strokes(Pillow.new("P", photo.size), 2, 1), [(0, 0, 0), RED, GREEN]
    ),
    "copy.png": lambda photo: draw_strokes(photo, GREEN, RED),
    "copy.jpg": lambda photo: draw_strokes(photo, GREEN, RED),
    "red_and_blue.bmp": lambda photo: draw_strokes(photo, RED, BLUE),
    "on_white.png": lambda photo: draw_strokes(Pillow.new("RGB", photo.size, "white"), GREEN, BLUE),
    "layer.png": lambda photo: draw_strokes(Pillow.new("RGBA", photo.size), (*GREEN, 128), (*RED, 128)),
    "black_on_a_layer.png": lambda photo: draw_strokes(Pillow.new("RGBA", photo.size), "white", "black"),
}


@pytest.mark.parametrize("name", SEED_FACTORIES)
def test_segment_parses_seed_encodings(photo, name):
    SEED_FACTORIES[name](Pillow.open(photo)).save(photo.with_name(name))
    result = segment(photo, seeds=photo.with_name(name))
    assert compute_dice(result.labels.numpy()[..., 0].T, DISC) > 0.98


@pytest.mark.parametrize(
    ("create_seeds", "message"),
    [
        (lambda photo: draw_strokes(Pillow.new("L", photo.size), 1, 1), "no stroke marks the background"),
        (lambda photo: draw_strokes(Pillow.new("L", photo.size), 3, 7), "values 0, 3, 7"),
        (lambda photo: draw_strokes(photo, RED, RED), "strokes in red, but"),
        (lambda photo: photo, "no strokes"),
        (lambda photo: draw_strokes(Pillow.new("L", (120, 80)), 1, 2), "the seeds are 120 x 80, but"),
    ],
)
def test_segment_rejects_invalid_seeds(photo, create_seeds, message):
    create_seeds(Pillow.open(photo)).save(seeds := photo.with_name("seeds.png"))
    with pytest.raises(InputError, match=f"seeds.png: .*{message}"):
        segment(photo, photo.with_name("mask.png"), seeds=seeds)
    assert not photo.with_name("mask.png").exists()


def test_segment_command_writes_8_bit_mask_and_preview(photo):
    app, output_path = typer.Typer(), photo.with_name("mask.png")
    app.command()(command)
    result = CliRunner().invoke(
        app, [str(photo), "-o", str(output_path), "--box", "32, 8, 88, 64"], catch_exceptions=False
    )
    assert "mask_preview.png" in result.output
    assert compute_dice(np.array(Pillow.open(output_path)) == 255, DISC) > 0.98
    assert min(Pillow.open(photo.with_name("mask_preview.png")).size) > 400


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_segment_output_geometry_matches_input_in_itk(scan, suffix):
    path, expected = scan
    segment(path, output_path := path.with_name("mask" + suffix))
    mask, image = sitk.ReadImage(str(output_path)), sitk.ReadImage(str(path))
    assert compute_dice(sitk.GetArrayFromImage(mask).T == 1, expected) > 0.98
    for corner in ((0, 0, 0), (39, 35, 19)):
        np.testing.assert_allclose(
            *(volume.TransformIndexToPhysicalPoint(corner) for volume in (mask, image)), atol=1e-3
        )


def test_segment_maps_reoriented_seeds_and_box_to_image_grid(scan):
    path, expected = scan
    seeds = np.zeros(expected.shape, np.float32)
    seeds[16:28, 16, 9], seeds[2:38, 33, 9] = 1, 2
    reoriented = nibabel.Nifti1Image(seeds, nibabel.load(path).affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    assert compute_dice(segment(path, seeds=reoriented).labels.numpy(), expected) > 0.98
    assert compute_dice(segment(path, box=(8, 2, 1, 37, 31, 18)).labels.numpy(), expected) > 0.98


def test_object_table_uses_world_coordinates(scan):
    path, expected = scan
    segment(path, path.with_name("objects.nii.gz"), method="objects")
    (row,) = csv.DictReader(path.with_name("objects.csv").read_text().splitlines())
    centre = nibabel.affines.apply_affine(nibabel.load(path).affine, (22, 16, 9))
    np.testing.assert_allclose([float(row[name]) for name in ("r_mm", "a_mm", "s_mm")], centre, atol=0.2)
    assert float(row["volume"]) == pytest.approx(2 * expected.sum(), rel=0.05)
    assert float(row["length"]) == pytest.approx(24, rel=0.05)


def test_segment_fills_cavities_unless_disabled(scan):
    path, expected = scan
    hollow = Image.from_array(
        expected & ~create_ball(expected.shape, (22, 16, 9), 6, (1, 1, 2)), read_image(path).grid.affine
    )
    np.testing.assert_array_equal(segment(hollow).labels.numpy(), expected)
    np.testing.assert_array_equal(segment(hollow, fill=False, invert=True).labels.numpy(), ~hollow.numpy())


def test_segment_does_not_overwrite_existing_files(photo):
    photo.with_name("mask_preview.png").write_text("existing content")
    with pytest.raises(InputError, match="--overwrite"):
        segment(photo, photo.with_name("mask.png"))
    with pytest.raises(InputError, match="would replace this input"):
        segment(photo, photo, overwrite=True)
    assert sorted(path.name for path in photo.parent.iterdir()) == ["mask_preview.png", "photo.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "otsu"}, "Unknown method"),
        ({"box": "1,2,3"}, "x0,y0,x1,y1"),
        ({"box": "60,30,20,20"}, "not a width and a height"),
        ({"box": "0.3,0.1,0.7,0.9"}, "in fractions of the image"),
        ({"box": "1,1,9,9", "seeds": "s.png"}, "cannot be combined"),
        ({"box": "1,1,9,9", "invert": True}, "--invert requires --method mean-shift"),
        ({"method": "graph-cut"}, "needs --seeds, --interactive or --box"),
        ({"min_size": 5}, "--min-size requires --method objects. Add that"),
        ({"method": "strokes"}, "needs --seeds"),
        ({"spatial_radius": 500}, "1 to 50 voxels"),
        ({"range_radius": float("nan")}, "positive"),
    ],
)
def test_segment_rejects_invalid_options(photo, options, message):
    with pytest.raises(InputError, match=message):
        segment(photo, **options)


def test_segment_reports_constant_image_and_empty_result():
    with pytest.raises(InputError, match="same value"):
        segment(Image.from_array(np.ones((9, 9)), np.eye(4)))
    with pytest.warns(InputWarning, match="no object was detected"):
        segment(Image.from_array(np.random.default_rng(0).normal(size=(60, 60)), np.eye(4)), method="objects")


@pytest.mark.filterwarnings("ignore::transmorph.errors.InputWarning")
@pytest.mark.parametrize(
    "name",
    ["dicom/CT_small.dcm", "dicom/series_sagittal", "mgz/sheared_4d.mgz", "minc/minc2.mnc", "nifti/with_nan.nii"],
)
def test_segment_reads_third_party_formats(shared, tmp_path, name):
    path = shared / "data" / "formats" / name
    segment(path, tmp_path / "mask.nii.gz")
    assert read_image(tmp_path / "mask.nii.gz").grid.matches(read_image(path).grid)
    assert 0 < read_image(tmp_path / "mask.nii.gz").numpy().mean() < 1


def test_segment_writes_more_than_255_labels_to_png(tmp_path):
    values = 300 + 9000 * np.tile(create_ball((1, 14, 14), (0, 7, 7), 3.5)[0], (16, 17))
    Pillow.fromarray(values.astype(np.uint16)).save(tmp_path / "cells.tif")
    result = segment(tmp_path / "cells.tif", tmp_path / "labels.png", method="objects")
    assert np.array(Pillow.open(tmp_path / "labels.png")).max() == len(result.objects) == 16 * 17
    assert compute_dice(result.mask.numpy()[..., 0].T, values > 300) > 0.95


@pytest.mark.parametrize("box", ["(32,8),(88,64)", "[[32, 8], [88, 64]]", "32 8 88 64", "32,8,0,88,64,1"])
def test_segment_parses_box_syntax_variants(photo, box):
    messages = []
    result = segment(photo, box=box, method="Graph cut", tell=messages.append)
    assert messages[0] == "Box: 56 x 56 voxels, from 32,8 to 88,64"
    assert compute_dice(result.labels.numpy()[..., 0].T, DISC) > 0.98


def test_segment_normalizes_method_name(photo):
    assert segment(photo, method="MeanShift").method == "mean-shift"


def test_segment_reports_non_finite_image_and_size_filter(photo):
    with pytest.raises(InputError, match="no finite value"):
        segment(Image.from_array(np.full((9, 9), np.nan), np.eye(4)))
    with pytest.warns(InputWarning, match="no object between --min-size and --max-size"):
        segment(photo, method="objects", min_size=5000)


def test_preview_of_thin_slab_has_large_in_plane_view(tmp_path):
    slab = Image.from_array(create_ball((100, 100, 4), (50, 50, 2), 45).astype(np.float32), np.eye(4))
    segment(slab, tmp_path / "mask.nii")
    assert Pillow.open(tmp_path / "mask_preview.png").height > 400
