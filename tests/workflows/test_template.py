import csv
import gc
import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import typer
from scipy import ndimage
from typer.testing import CliRunner

from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from tests.helpers.training import create_subject, reorient_image, write_manifest
from transmorph import Grid, Image, InputError, apply, read_image, write_image
from transmorph.cli.commands import template as command
from transmorph.errors import InputWarning
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.random import create_random_affine
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.groupwise.centering import compute_centering_matrix
from transmorph.workflows.measure import measure
from transmorph.workflows.subjects import collect_subjects
from transmorph.workflows.template import template

SLICE_SHAPE = (56, 64, 1)
FAST_OPTIONS = {"rounds": 1, "quality": "fast"}


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def subjects_directory(tmp_path_factory):
    """Four 2-D images of one anatomy, each with a different deformation, pose and gain."""
    directory = tmp_path_factory.mktemp("group")
    for index in range(4):
        image, labels = create_subject(index, SLICE_SHAPE)
        pose = create_random_affine(image.grid, np.random.default_rng(index), 6, 8, 0.06).matrix
        write_image(
            transform_header(replace_data(image, image.data * (1 + index)), pose), directory / f"s{index}_image.nrrd"
        )
        write_image(transform_header(replace_data(labels, labels.data * 50), pose), directory / f"s{index}_labels.nrrd")
    return directory


@pytest.fixture(scope="module")
def template_result(subjects_directory, tmp_path_factory):
    return template(subjects_directory, tmp_path_factory.mktemp("built") / "out")


def test_template_is_centered_among_subjects(template_result, subjects_directory):
    transforms, points = (
        [template_result.transform(f"s{index}") for index in range(4)],
        sample_foreground_points(template_result.labels, 1),
    )
    mean = np.mean([transform.components[0].map_points(points) for transform in transforms], axis=0)
    assert np.linalg.norm(mean - points, axis=1).mean() < 0.02 * template_result.image.grid.min_spacing
    assert np.prod([np.linalg.det(transform.linear_part()) for transform in transforms]) == pytest.approx(1)
    for index in range(4):
        warped = apply(
            template_result.directory / "subjects" / f"s{index}", subjects_directory / f"s{index}_labels.nrrd"
        )
        assert compute_mean_dice(template_result.labels.data, warped.data) > 0.85
    assert all(row["used"] and row["verdict"] != "failed" for row in template_result.subjects)


def test_template_writes_consistent_output_files(template_result, subjects_directory):
    directory = template_result.directory
    maps, labels = (
        np.asarray(nibabel.load(directory / f"{name}.nii.gz").dataobj) for name in ("probabilities", "labels")
    )
    ids = np.array([int(row["label"]) for row in read_csv_rows(directory / "probabilities.csv")])
    assert ids.tolist() == [0, 50, 100, 150]
    np.testing.assert_allclose(maps.sum(-1), 1, atol=1e-5)
    assert (ids[maps.argmax(-1)] == labels).mean() > 0.999
    assert ((maps > 0.2) & (maps < 0.8)).any()
    assert sorted(row["id"] for row in read_csv_rows(directory / "subjects.csv")) == ["s0", "s1", "s2", "s3"]
    assert json.loads((directory / "metrics.json").read_text())["settings"]["stages"] == ["affine", "dense"]
    assert (directory / "template.png").read_bytes().startswith(b"\x89PNG")
    expected_warped = apply(directory / "subjects" / "s1", subjects_directory / "s1_image.nrrd")
    torch.testing.assert_close(read_image(directory / "subjects" / "s1" / "warped.nii.gz").data, expected_warped.data)
    # The mean of gains 1 to 4.
    brightest = template_result.image.numpy()[ndimage.binary_erosion(template_result.labels.numpy()[..., 0] == 150)]
    assert np.median(brightest) == pytest.approx(2.5 * 900, rel=0.1)


def test_measure_of_template_recovers_subject_volumes(template_result, subjects_directory, tmp_path):
    rows = measure(template_result.directory, out=tmp_path / "m").volumes
    for row in (row for row in rows if row["label"] == "all"):
        labels = read_image(subjects_directory / f"{row['subject']}_labels.nrrd")
        area = np.count_nonzero(labels.numpy()) * np.linalg.norm(np.cross(*labels.grid.affine[:3, :2].T))
        assert row["moving_volume"] == pytest.approx(area, rel=0.03)
    assert len(rows) == len(read_csv_rows(tmp_path / "m" / "volumes.csv")) == 4 * 4
    assert (tmp_path / "m" / "s3" / "log_jacobian.nii.gz").exists()


def test_template_is_invariant_to_subject_order_and_names(tmp_path):
    images = [create_subject(index, (40, 44, 1))[0] for index in range(3)]
    result_a, result_b = (
        template(images, tmp_path / "a", **FAST_OPTIONS),
        template(images[::-1], tmp_path / "b", **FAST_OPTIONS),
    )
    assert torch.equal(result_a.image.data, result_b.image.data)
    assert (
        compute_mean_error(result_a.transform("1"), result_b.transform("3"), sample_foreground_points(images[0])) == 0
    )


def test_template_of_two_visits_is_halfway_space(tmp_path):
    first, labels = create_head_phantom(create_axis_aligned_grid((30, 34, 28)))
    motion = create_random_affine(first.grid, np.random.default_rng(0), 14, 12)
    second = reorient_image(transform_header(first, motion.matrix), (2, 0, 1), [1])
    result = template([first, second], tmp_path, stages="rigid", rounds=1)
    transform_a, transform_b, points = result.transform("1"), result.transform("2"), sample_foreground_points(labels)
    np.testing.assert_allclose(transform_a.matrix @ transform_b.matrix, np.eye(4), atol=1e-6)
    np.testing.assert_allclose(transform_b.linear_part().T @ transform_b.linear_part(), np.eye(3), atol=1e-6)
    assert compute_mean_error(transform_b.then(transform_b), motion, points) < 0.3
    assert sorted(result.image.grid.shape) == [28, 30, 34]
    ras_to_lps, oracle = np.array([-1, -1, 1]), sitk.ReadTransform(str(tmp_path / "subjects" / "2" / "transform.h5"))
    np.testing.assert_allclose(
        ras_to_lps * oracle.TransformPoint(ras_to_lps * points[0]), transform_b.map_points(points[0]), atol=1e-4
    )


def test_centering_scale_is_invariant_to_rotations():
    matrices = [
        create_affine_matrix(1.1 * create_rotation_matrix(np.array([angle, 0, 0.0])), 30 * angle)
        for angle in (-0.9, 0.1, 0.7)
    ]
    assert np.linalg.svd(compute_centering_matrix(matrices, create_axis_aligned_grid())[:3, :3])[1] == pytest.approx(
        [1 / 1.1] * 3
    )


def test_template_keeps_ct_units_and_ignores_uncovered_voxels(tmp_path):
    image = create_head_phantom(create_axis_aligned_grid(SLICE_SHAPE))[0]
    full = replace_data(image, image.data * 1.5 - 1000)
    cropped = Image(full.data[:, :36], full.grid.get_subgrid((0, 0, 0), (36, 64, 1)))
    result = template([full, full, cropped], tmp_path, stages="rigid", rounds=1)
    assert result.image.grid.shape == SLICE_SHAPE
    assert (result.image.data - full.data).abs().mean() < 8


def test_outlier_subject_is_reported_and_excluded(tmp_path):
    images = [create_subject(index, SLICE_SHAPE)[0] for index in range(4)]
    noise = ndimage.gaussian_filter(np.random.default_rng(0).random(SLICE_SHAPE), 1.0)
    outlier = Image.from_array(noise, create_affine_matrix(offset=(150, 0, 0)) @ images[0].grid.affine)
    with pytest.warns(InputWarning, match="5 failed to register.*excluded"):
        result = template([*images, outlier], tmp_path, **FAST_OPTIONS)
    assert [(row["id"], row["used"]) for row in result.subjects if row["verdict"] == "failed"] == [("5", False)]
    assert result.subjects[0]["id"] == "5"
    phantom = create_head_phantom(create_axis_aligned_grid(SLICE_SHAPE))[0]
    assert np.corrcoef(result.image.numpy().ravel(), phantom.numpy().ravel())[0, 1] > 0.85


def test_tensor_count_is_independent_of_subject_count(tmp_path):
    def count_live_tensors(count):
        counts = []
        files = [tmp_path / f"{index}.nii" for index in range(count)]
        for index, file in enumerate(files):
            write_image(create_subject(index, (40, 44, 1))[0], file)

        def on_progress(task, fraction):
            if fraction == 0 and task == "writing":
                gc.collect()
                counts.append(
                    sum(type(value) is torch.Tensor and value.numel() >= 40 * 44 for value in gc.get_objects())
                )

        template(files, tmp_path / f"out{count}", progress=on_progress, **FAST_OPTIONS)
        return counts

    assert count_live_tensors(2) == count_live_tensors(4) != []


def test_collect_subjects_accepts_every_source_type(subjects_directory, tmp_path):
    files = sorted(subjects_directory.iterdir())
    rows = [{"ID": f"s{index}", "Image": files[2 * index], "labels": files[2 * index + 1]} for index in range(4)]
    write_manifest(tmp_path / "list.csv", rows)
    expected = [(f"s{index}", files[2 * index], files[2 * index + 1]) for index in range(4)]
    for source in (subjects_directory, str(subjects_directory / "*.nrrd"), files, tmp_path / "list.csv"):
        assert [(subject.id, subject.image, subject.labels) for subject in collect_subjects(source)[0]] == expected
    assert [
        (subject.id, subject.image, subject.labels) for subject in collect_subjects(files[::2], files[1::2])[0]
    ] == expected
    visits = [tmp_path / visit / "t1.nii" for visit in ("a", "b")]
    for file in visits:
        write_image(read_image(files[0]), file)
    assert [subject.id for subject in collect_subjects(visits)[0]] == ["a_t1", "b_t1"]
    assert [subject.directory_name for subject in collect_subjects(str(tmp_path / "?" / "t1.nii"))[0]] == [
        "a_t1",
        "b_t1",
    ]
    write_manifest(tmp_path / "list.csv", [{"id": f"site/{file.parent.name}", "image": file} for file in visits])
    assert [subject.id for subject in collect_subjects(tmp_path / "list.csv")[0]] == ["site/a", "site/b"]


def test_command_escapes_csv_ids(subjects_directory, tmp_path):
    write_manifest(
        tmp_path / "list.csv",
        [{"id": f"=../{index}", "image": subjects_directory / f"s{index}_image.nrrd"} for index in range(2)],
    )
    app = typer.Typer()
    app.command()(command.template)
    arguments = [str(tmp_path / "list.csv"), "-o", str(tmp_path / "out"), "--stages", "rigid", "--rounds", "1"]
    assert "Used 2 of 2 subjects" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    for row in read_csv_rows(tmp_path / "out" / "subjects.csv"):
        assert row["id"].startswith("'=") and (tmp_path / "out" / row["folder"]).resolve().parent.name == "subjects"
    with pytest.raises(InputError, match="earlier result"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_template_rejects_invalid_input_without_output(tmp_path):
    image, labels = create_subject(0, SLICE_SHAPE)
    (tmp_path / "bad.nii").write_bytes(b"no image")
    write_image(image, tmp_path / "good.nii")
    disjoint_labels = Image(labels.data, Grid(SLICE_SHAPE, create_affine_matrix(offset=900)))
    for images, options, message in (
        ([image], {}, "at least two"),
        ([image, create_head_phantom()[0]], {}, "only 2-D or only 3-D"),
        ([image, replace_data(image, 0 * image.data)], {}, "2: the image is blank"),
        ([tmp_path / "good.nii", tmp_path / "bad.nii"], {}, "bad.nii"),
        ([tmp_path / "good.nii", tmp_path / "missing.nii"], {}, "no such file"),
        ([image, image], {"labels": [labels]}, "do not match the images"),
        ([image, image], {"labels": [labels, disjoint_labels]}, "are outside the image"),
        ([image, image], {"rounds": 0}, "rounds must be"),
        ([image, image], {"stage": "rigid"}, "Unknown option"),
    ):
        with pytest.raises(InputError, match=message):
            template(images, tmp_path / "out", **options)
        assert sorted(file.name for file in tmp_path.iterdir()) == ["bad.nii", "good.nii"]
