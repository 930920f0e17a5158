import csv
import json
import tracemalloc
from types import SimpleNamespace

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import typer
from PIL import Image as Pillow
from scipy import ndimage
from typer.testing import CliRunner

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    remap_intensities,
    sample_foreground_points,
    transform_header,
)
from tests.helpers.timeseries import (
    SERIES_GRID,
    apply_motion,
    compute_motion_errors,
    create_head_series,
    create_rigid_matrix,
    create_series,
    create_trajectory,
)
from transmorph.cli.commands import motion as command
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import apply_affine
from transmorph.report.previews.motion import write_motion_plot
from transmorph.workflows.motion.workflow import motion

SLICE_GRID = create_oblique_grid((72, 1, 80), (2.0, 6.0, 1.8))
IMAGE, LABELS = create_head_phantom(SERIES_GRID)
VALUES = IMAGE.numpy()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    directory, trajectory = tmp_path_factory.mktemp("motion"), create_trajectory(6)
    tm.write_image(series := create_head_series(trajectory), file := directory / "bold.nii.gz")
    return SimpleNamespace(
        trajectory=trajectory, series=series, file=file, out=directory / "out", result=motion(file, directory / "out")
    )


def test_motion_recovers_known_trajectory(case):
    assert compute_motion_errors(case.result.transforms, case.trajectory).max() < 0.1


def test_corrected_series_is_stationary_and_keeps_time_step(case):
    written = nibabel.load(case.out / "corrected.nii.gz")
    assert written.header.get_zooms()[3] == 2.5
    np.testing.assert_allclose(written.affine, SERIES_GRID.affine, atol=1e-4)
    np.testing.assert_array_equal(written.get_fdata(), case.result.corrected.numpy())
    inside = LABELS.numpy() > 0
    assert written.get_fdata()[inside].std(1).mean() < 0.4 * case.series.numpy()[inside].std(1).mean()


def test_frame_transforms_match_itk(case):
    ras_to_lps, point = np.array([-1.0, -1.0, 1.0]), SERIES_GRID.centre + 20
    for file, transform in zip(sorted((case.out / "transforms").iterdir()), case.result.transforms, strict=True):
        expected = ras_to_lps * sitk.ReadTransform(str(file)).TransformPoint((ras_to_lps * point).tolist())
        np.testing.assert_allclose(expected, transform.map_points(point), atol=1e-6)


def test_motion_writes_table_and_plot(case):
    with (case.out / "motion.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert rows[0]["framewise_displacement"] == rows[0]["rot_z_derivative1_power2"] == "n/a"
    for name, column in case.result.table.items():
        np.testing.assert_allclose([float(row[name].replace("n/a", "nan")) for row in rows], column, rtol=1e-7)
    assert np.asarray(Pillow.open(case.out / "motion.png").convert("L")).std() > 10
    assert json.loads((case.out / "metrics.json").read_text())["frames"] == len(rows) == 6


@pytest.mark.parametrize("stages", ["rigid", "affine"])
def test_motion_recovers_in_plane_trajectory(stages):
    trajectory = create_trajectory(4, SLICE_GRID)
    result = motion(create_head_series(trajectory, SLICE_GRID), stages=stages)
    assert compute_motion_errors(result.transforms, trajectory, SLICE_GRID).max() < 0.1
    assert result.corrected.data.shape == (4, *SLICE_GRID.shape)


def test_motion_reads_dicom_cine_as_series(tmp_path):
    grid = tm.Grid((72, 80, 1), np.diag([-2.0, -2.0, 1.0, 1.0]))
    frames = (
        create_head_series(trajectory := create_trajectory(3, grid), grid)
        .numpy()[:, :, 0]
        .T.clip(min=0)
        .astype(np.uint16, order="C")
    )
    data = pydicom.Dataset()
    data.SOPClassUID, data.PixelSpacing, data.FrameTime = pydicom.uid.MRImageStorage, [2, 2], 40
    data.set_pixel_data(frames, "MONOCHROME2", 16)
    data.save_as(tmp_path / "cine.dcm", enforce_file_format=True)
    assert (
        compute_motion_errors(motion(tmp_path / "cine.dcm", tmp_path / "out").transforms, trajectory, grid).max() < 0.1
    )
    assert tm.read_image(tmp_path / "out" / "corrected.nii.gz").time_step == pytest.approx(0.04)


def test_empty_frames_copy_neighbour_and_are_excluded_from_reference():
    trajectory, gains = create_trajectory(7), (0, 0, 0.15, 1, 0, 1, 1)
    series = create_series(
        [gain * apply_motion(VALUES, matrix) for gain, matrix in zip(gains, trajectory, strict=True)]
    )
    series.data[0] = np.nan
    with pytest.warns(InputWarning, match=r"3 of 7 frames have too little signal .*\(0, 1, 4\)"):
        result = motion(series)
    assert result.metrics["reference_frames"] == [3, 5, 6]
    assert result.table["measured"].tolist() == [0, 0, 1, 1, 0, 1, 1]
    assert compute_motion_errors(result.transforms, trajectory, reference_index=3)[[2, 5, 6]].max() < 0.3
    np.testing.assert_array_equal(result.transforms[0].matrix, result.transforms[2].matrix)
    assert result.corrected.data.isfinite().all()


def test_low_count_frames_have_bounded_error():
    rng, rates = np.random.default_rng(0), (0.002, 0.005, 0.01, 0.03, 5, 5)
    series = create_series(
        [ndimage.gaussian_filter(rng.poisson(rate * VALUES / 500) / rate, 0.7) for rate in rates], noise_std=0
    )
    with pytest.warns(InputWarning, match="too little"):
        result = motion(series)
    assert result.metrics["reference_frames"] == [4, 5]
    assert compute_motion_errors(result.transforms, np.tile(np.eye(4), (6, 1, 1)), reference_index=5).max() < 3


def test_motion_is_robust_to_contrast_and_local_signal_changes():
    trajectory, blob = create_trajectory(6), ndimage.gaussian_filter(1.0 * (np.indices(SERIES_GRID.shape)[0] < 14), 2)
    appearances = [1000 - VALUES, 600 * remap_intensities(IMAGE).numpy(), VALUES * (1 + blob), VALUES, VALUES, VALUES]
    result = motion(
        create_series(
            [apply_motion(appearance, matrix) for appearance, matrix in zip(appearances, trajectory, strict=True)]
        )
    )
    assert compute_motion_errors(result.transforms, trajectory, reference_index=5).max() < 0.3


def test_motion_recovers_jump_beyond_capture_range():
    trajectory = create_trajectory(4)
    trajectory[2] = create_rigid_matrix(SERIES_GRID, (0, 50, 20), (12, 0, -9))
    assert compute_motion_errors(motion(create_head_series(trajectory)).transforms, trajectory).max() < 0.15


def test_mask_selects_tracked_region():
    trajectory, y_index = create_trajectory(3), np.indices(SERIES_GRID.shape)[1]
    series = create_series([np.where(y_index < 18, apply_motion(VALUES, matrix), VALUES) for matrix in trajectory])
    result = motion(series, mask=tm.Image.from_array(y_index < 15, SERIES_GRID.affine))
    assert compute_motion_errors(result.transforms, trajectory).max() < 0.4
    assert compute_motion_errors(motion(series).transforms, trajectory).max() > 1


def test_reference_frame_is_unchanged(case):
    result = motion(case.series, reference="4")
    np.testing.assert_allclose(result.corrected.data[4], case.series.data[4], atol=0.05)
    assert result.table["trans_x"][4] == 0
    assert compute_motion_errors(result.transforms, case.trajectory).max() < 0.1


def test_reference_image_may_differ_in_position_and_modality(case):
    pose = create_rigid_matrix(SERIES_GRID, (15, 0, -10), (60, -40, 10))
    reference = transform_header(remap_intensities(IMAGE), pose)
    result = motion(case.series, reference=reference, mask=transform_header(LABELS, pose))
    assert result.corrected.grid.matches(reference.grid)
    points = apply_affine(pose, sample_foreground_points(LABELS))
    for transform, matrix in zip(result.transforms, case.trajectory, strict=True):
        assert (
            compute_mean_error(transform, tm.Affine(matrix @ np.linalg.inv(pose)), points)
            < 0.25 * SERIES_GRID.min_spacing
        )


@pytest.mark.parametrize("stages", ["dense", "rigid,dense"])
def test_deformable_motion_is_corrected_and_propagates_labels(tmp_path, stages):
    image, labels = (phantom.numpy() for phantom in create_head_phantom(SLICE_GRID))
    offsets = np.indices(SLICE_GRID.shape) - (np.reshape(SLICE_GRID.shape, (3, 1, 1, 1)) - 1) / 2
    contraction = offsets * np.exp(-(offsets**2).sum(0) / 500)
    coordinates = [np.indices(SLICE_GRID.shape) + amplitude * contraction for amplitude in (0, 0.15, 0.3)]
    if "rigid" in stages:
        coordinates[2][0] += 9
    series = create_series(
        [ndimage.map_coordinates(image, frame_coordinates, mode="nearest") for frame_coordinates in coordinates],
        SLICE_GRID,
        noise_std=3,
    )
    result = motion(series, tmp_path, stages=stages, reference=0)
    before, after = (np.abs(frames.numpy()[..., 2] - image)[labels > 0].mean() for frames in (series, result.corrected))
    assert after < 0.3 * before
    assert result.table["deformation"][2] > 1.5 * result.table["deformation"][1] > 1
    propagated = tm.apply(tmp_path, tm.Image.from_array(labels, SLICE_GRID.affine), inverse=True).numpy()
    expected = ndimage.map_coordinates(labels, coordinates[2], order=0, mode="nearest")
    assert np.mean(propagated[..., 2] != expected) < 0.5 * np.mean(labels != expected)


def test_peak_memory_grows_only_by_frame_size(tmp_path):
    grid = create_axis_aligned_grid((48, 48, 40))
    frame, peaks = create_head_phantom(grid)[0].numpy(), []
    for count in (8, 32):
        tm.write_image(create_series([frame] * count, grid), file := tmp_path / f"{count}.nii")
        tracemalloc.start()
        motion(file, tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1.4 * 24 * frame.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": 6}, "reference=6 is out of range.* from 0 to 5"),
        ({"reference": "-1"}, "reference=-1 is out of range"),
        ({"reference": "absent.nii"}, "no such file"),
        ({"reference": create_head_phantom(SLICE_GRID)[0]}, "2-D"),
        ({"stages": "rigd"}, "Unknown stage"),
        ({"stages": []}, "stages is empty"),
        ({"interpolation": "label"}, "Unknown interpolation"),
        ({"mask": tm.Image.from_array(0 * VALUES, SERIES_GRID.affine)}, "larger mask"),
        ({"source": tm.Image.from_array(VALUES[:, :1, :1, None].repeat(2, 3), np.eye(4))}, "neither 2-D nor 3-D"),
        ({"source": IMAGE}, "one volume, not a series"),
        ({"source": create_series([0 * VALUES] * 2, noise_std=0)}, "every frame is blank"),
        ({"source": create_series([0 * VALUES, VALUES], noise_std=0), "reference": 0}, "frame 0 is blank"),
        ({"source": tm.Image.from_array(np.zeros((2, 2, 1, 50_001)), np.eye(4))}, "limit of 50000"),
    ],
)
def test_motion_rejects_invalid_input_without_output(case, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        motion(**{"source": case.file, "out": tmp_path / "out"} | options)
    assert not list(tmp_path.iterdir())


def test_motion_protects_inputs_and_existing_result(case):
    with pytest.raises(InputError, match="earlier result"):
        motion(case.file, case.out)
    with pytest.raises(InputError, match="would replace this input"):
        motion(case.out / "corrected.nii.gz", case.out, overwrite=True)


def test_command_overwrite_replaces_longer_result(case, tmp_path):
    case.result.save(tmp_path / "out")
    nibabel.load(case.file).slicer[..., :3].to_filename(short := tmp_path / "short.nii")
    (app := typer.Typer()).command()(command.motion)
    outcome = CliRunner().invoke(app, [str(short), "-o", str(tmp_path / "out"), "--reference", "1", "--overwrite"])
    assert "3 frames aligned to frame 1" in outcome.output
    assert len(list((tmp_path / "out" / "transforms").iterdir())) == 3


def test_apply_reproduces_corrected_series(case):
    for transforms in (case.out, case.out / "transforms", case.result):
        actual = tm.apply(transforms, case.file)
        np.testing.assert_allclose(actual.data, case.result.corrected.data, atol=0.01)
        assert actual.time_step == 2.5


def get_fsl_axes(grid):
    axes = grid.affine[:3, :3] / grid.spacing
    return axes * (-1 if np.linalg.det(axes) > 0 else 1, 1, 1)


@pytest.mark.parametrize("handedness", [1, -1])
@pytest.mark.parametrize("permute_reference", [False, True])
def test_rotated_bvecs_preserve_fibre_direction(tmp_path, handedness, permute_reference):
    grid = tm.Grid(SERIES_GRID.shape, SERIES_GRID.affine * (1, handedness, 1, 1))
    trajectory = [create_rigid_matrix(grid, degrees, 0) for degrees in ((0, 0, 0), (0, 0, 0), (7, -4, 3), (-3, 5, 8))]
    tm.write_image(create_head_series(trajectory, grid), tmp_path / "dwi.nii.gz")
    # Frame 0 has no direction. The other frames' gradients follow one fibre, which rotates with the head.
    fibre = np.array([0.48, -0.6, 0.64])
    bvecs = np.array([np.zeros(3), *(get_fsl_axes(grid).T @ matrix[:3, :3] @ fibre for matrix in trajectory[1:])])
    np.savetxt(tmp_path / "dwi.bvec", bvecs.T)
    (tmp_path / "dwi.bval").write_text("0 1000 1000 2000\n")
    reference = tm.resample(create_head_phantom(grid)[0], grid.permute_axes((1, 0, 2))) if permute_reference else 0
    motion(tmp_path / "dwi.nii.gz", tmp_path / "out", reference=reference)
    actual = np.loadtxt(tmp_path / "out" / "corrected.bvec").T
    written = nibabel.load(tmp_path / "out" / "corrected.nii.gz")
    in_world = actual @ get_fsl_axes(tm.Grid(written.shape[:3], written.affine)).T
    np.testing.assert_allclose(in_world, [np.zeros(3), fibre, fibre, fibre], atol=0.005)
    assert (tmp_path / "out" / "corrected.bval").read_text() == "0 1000 1000 2000\n"


def test_motion_rejects_bvecs_of_wrong_length(case, tmp_path):
    tm.write_image(case.series, tmp_path / "dwi.nii")
    np.savetxt(tmp_path / "dwi.bvec", np.eye(3, 5))
    with pytest.raises(InputError, match=r"dwi\.bvec: it has 3 by 5 numbers, but the 6 frames"):
        motion(tmp_path / "dwi.nii", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_plot_has_margin_above_constant_displacement(case, tmp_path, monkeypatch):
    y_limits = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: y_limits.append(self.axes[2].get_ylim())
    )
    write_motion_plot(
        tmp_path / "plot.png", case.result.table | {"framewise_displacement": np.linspace(2.99, 3, 6)}, None
    )
    assert y_limits[0][0] == 0 and y_limits[0][1] > 3.1
