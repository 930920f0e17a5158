import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk
import typer
from scipy import ndimage
from typer.testing import CliRunner

from tests.helpers.phantoms import (
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    replace_data,
    transform_header,
)
from transmorph import Affine, Image, InputError, read_image, register, resample, write_image, write_transform
from transmorph.cli.commands import measure as command
from transmorph.errors import InputWarning
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.solvers.dense.subvoxel import SubvoxelRefinement
from transmorph.stage import ImagePair
from transmorph.workflows.measure import measure


def create_scaling_field(grid, factor):
    """Create a displacement field that scales by `factor` about the grid centre."""
    index = np.indices(grid.shape).transpose(1, 2, 3, 0)
    return DisplacementFieldTransform(
        Image.from_array((factor - 1) * (apply_affine(grid.affine, index) - grid.centre), grid.affine)
    )


@pytest.mark.parametrize("shape", [(19, 23, 17), (30, 1, 26)])
@pytest.mark.parametrize("reflection", [1, -1])
def test_measure_recovers_known_scaling_with_and_without_linear_part(shape, reflection):
    grid = create_oblique_grid(shape)
    pose = create_random_affine(create_oblique_grid(), np.random.default_rng(0), 25, 10)
    transform = create_scaling_field(grid, 1.05).then(Affine(create_affine_matrix(0.9 * reflection))).then(pose)
    labels, ndim = create_head_phantom(grid)[1], grid.ndim
    actual = measure(transform, labels=labels)
    assert [row["label"] for row in actual.volumes] == [1, 2, 3, "all"]
    for row in actual.volumes:
        assert row["change_pct"] == pytest.approx(100 * ((1.05 * 0.9) ** ndim - 1), abs=0.01)
        assert row["nonlinear_log_ratio"] == pytest.approx(ndim * np.log(1.05), abs=1e-4)
    assert row["fixed_volume"] == pytest.approx(np.count_nonzero(labels.numpy()) * grid.spacing[grid.axes].prod())
    np.testing.assert_allclose(actual.log_jacobian.numpy(), ndim * np.log(1.05 * 0.9), atol=1e-4)
    np.testing.assert_allclose(actual.nonlinear_log_jacobian.numpy(), ndim * np.log(1.05), atol=1e-4)


def test_command_matches_itk_jacobian_and_voxel_counts(tmp_path):
    grid = create_axis_aligned_grid()
    labels, field = create_head_phantom(grid)[1], create_random_field(grid, np.random.default_rng(0), 4, 50)
    transform = DisplacementFieldTransform.from_displacement(field.shift_on(grid), grid).then(
        Affine(create_affine_matrix(1.04))
    )
    fine = grid.resized((100, 115, 90))
    write_transform(transform, tmp_path / "result" / "transform.h5", grid, fine)
    write_image(labels, tmp_path / "labels.nii")
    app = typer.Typer()
    app.command()(command.measure)
    arguments = [tmp_path / "result", "--labels", tmp_path / "labels.nii", "-o", tmp_path / "out"]
    assert "all" in CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).output
    with (tmp_path / "out" / "volumes.csv").open() as file:
        rows = list(csv.DictReader(file))
    moving_labels = resample(labels, fine, transform.inverse(), labels=True)
    expected_volumes = np.bincount(moving_labels.numpy().ravel())[1:] * fine.spacing.prod()
    np.testing.assert_allclose([float(row["moving_volume"]) for row in rows[:3]], expected_volumes, rtol=0.01)

    # ITK's filter ignores the image's direction, so it gets the displacement along the array's axes.
    displacement = transform.shift_on(grid)[0].permute(3, 2, 1, 0).double().numpy()
    expected = sitk.GetArrayFromImage(
        sitk.DisplacementFieldJacobianDeterminant(sitk.GetImageFromArray(displacement, True))
    ).T
    inner = (slice(1, -1),) * 3
    actual = read_image(tmp_path / "out" / "log_jacobian.nii.gz").numpy()
    np.testing.assert_allclose(actual[inner], np.log(expected[inner]), atol=1e-4)

    with pytest.warns(InputWarning, match="has the moving image's grid"):
        inverse_rows = measure(tmp_path / "result", labels=moving_labels).volumes
    np.testing.assert_allclose(
        [row["change_pct"] for row in inverse_rows], [float(row["change_pct"]) for row in rows], atol=0.7
    )


def test_two_percent_shrinkage_is_recovered_symmetrically(tmp_path):
    first, labels = create_head_phantom(create_axis_aligned_grid((36, 40, 34)))
    pose = create_random_affine(first.grid, np.random.default_rng(0), 4, 3).matrix @ create_affine_matrix(
        0.98 ** (1 / 3)
    )
    second = resample(transform_header(first, pose), first.grid)
    forward = measure(first, second, labels=labels, out=tmp_path).volumes[-1]
    backward = measure(second, first, moving_labels=labels).volumes[-1]
    assert forward["change_pct"] == pytest.approx(-2, abs=0.2)
    assert backward["log_ratio"] == pytest.approx(-forward["log_ratio"], abs=1e-3)
    assert measure(tmp_path, labels=labels).volumes[-1] == pytest.approx(forward, abs=1e-3)


@pytest.mark.parametrize(("bias_type", "volume_ratio"), [("ramp", 1.0), ("coil", 1.0), ("coil", 0.98)])
def test_bias_field_does_not_change_measured_volumes(tmp_path, bias_type, volume_ratio):
    first, labels = create_head_phantom(create_axis_aligned_grid((36, 40, 34)))
    second = resample(transform_header(first, create_affine_matrix(volume_ratio ** (1 / 3))), first.grid)
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, length) for length in first.grid.shape), indexing="ij")
    bias = 1 + 0.2 * z if bias_type == "ramp" else 0.85 + 0.4 * np.exp(-((x - 0.5) ** 2 + (y + 0.4) ** 2 + z**2) / 0.5)
    second = Image.from_array(second.numpy() * bias, first.grid.affine)
    # The errors of opposite sides would cancel in a whole tissue class.
    octants = (labels.numpy() > 0) * (1 + (x > 0) + 2 * (y > 0) + 4 * (z > 0))
    actual = measure(first, second, labels=Image.from_array(octants, first.grid.affine), out=tmp_path)
    np.testing.assert_allclose([row["change_pct"] for row in actual.volumes], 100 * (volume_ratio - 1), atol=0.6)
    assert (
        json.loads((tmp_path / "metrics.json").read_text())["verdict"] == actual.quality_assessment["verdict"] == "ok"
    )
    assert f"{actual.volumes[-1]['change_pct']:+.2f}%" in (tmp_path / "report.html").read_text()


def test_central_bias_field_above_robust_range_is_not_fitted_as_motion():
    radii = np.hypot(*np.indices((120, 120)) - 60)[..., None]
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=radii.shape), 2)
    values = ndimage.gaussian_filter((1 + 0.1 * np.tanh(texture / texture.std())) * (radii < 50), 0.7)
    bias = 1 + 0.2 * np.exp(-np.square(radii / 25))
    pair = ImagePair(*(Image.from_array(values * gain, np.eye(4)) for gain in (1, bias)))
    displacement = SubvoxelRefinement()(pair, Affine()).transform.shift_on(pair.images[0].grid)
    assert displacement.norm(dim=1)[0].numpy()[radii < 30].max() < 0.02


@pytest.mark.parametrize("gamma", [0.8, 1.25])
def test_change_of_contrast_hardly_displaces_edge(gamma):
    radii = np.hypot(*np.indices((120, 120)) - 60)[..., None]
    values = ndimage.gaussian_filter(np.select([radii < 12, radii < 32, radii < 50], [0.2, 1.0, 0.6]), (1.2, 1.2, 0))
    pair = ImagePair(*(Image.from_array(values**exponent, np.eye(4)) for exponent in (1, gamma)))
    displacement = SubvoxelRefinement()(pair, Affine()).transform.shift_on(pair.images[0].grid)
    assert displacement.norm(dim=1)[0].numpy()[radii < 20].max() < 0.35  # Pixels. With only a gain, it is about 2.


def test_folding_warns_and_gives_finite_maps():
    grid = create_oblique_grid()
    with pytest.warns(InputWarning, match=f"folds in {grid.voxel_count} voxels"):
        actual = measure(create_scaling_field(grid, -1.0))
    assert np.isfinite(actual.log_jacobian.numpy()).all() and np.isnan(actual.volumes[0]["log_ratio"])


def test_measure_rejects_invalid_input_without_output(tmp_path):
    image, labels = create_head_phantom(create_oblique_grid())
    field = create_scaling_field(image.grid, 1.1)
    for source, options, message in (
        (Affine(), {}, "Pass that image as reference"),
        (field, {"labels": transform_header(labels, create_affine_matrix(offset=500))}, "are outside the image"),
        (field, {"labels": replace_data(labels, 0 * labels.data)}, "label map is empty"),
        (field, {"labels": image}, "must contain integers"),
        (field, {"labels": labels, "moving_labels": labels}, "not both"),
        (field, {"stages": "rigid"}, "two images"),
        (tmp_path, {}, "no transform.h5"),
    ):
        with pytest.raises(InputError, match=message):
            measure(source, out=tmp_path / "out", **options)
        assert not list(tmp_path.iterdir())


def test_measure_rejects_small_change_from_one_directional_result(tmp_path):
    first, labels = create_head_phantom(create_axis_aligned_grid((64, 72, 1), 2.0))

    def register_scaled(area_ratio, name):
        second = resample(
            transform_header(first, create_affine_matrix((area_ratio**0.5, area_ratio**0.5, 1) * np.eye(3))), first.grid
        )
        return register(first, second, out=tmp_path / name)

    small = register_scaled(0.98, "small")
    for source in (small, tmp_path / "small"):
        with pytest.raises(InputError, match="Pass the two images instead"):
            measure(source, labels=labels, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    for source in (small.transform, tmp_path / "small" / "transform.h5"):
        assert measure(source, labels=labels).volumes[-1]["change_pct"] == pytest.approx(-2, abs=2)
    large = measure(register_scaled(0.8, "large"), labels=labels)
    assert large.volumes[-1]["change_pct"] == pytest.approx(-20, abs=2) and large.quality_assessment["verdict"] == "ok"


@pytest.mark.parametrize("seed", range(8))  # On noise, the optimum depends on rounding.
def test_measure_rejects_failed_registration(tmp_path, seed):
    image = create_head_phantom(create_axis_aligned_grid((64, 72, 1), 2.0))[0]
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).random(image.grid.shape), 1.0)
    images = image, Image.from_array(noise, image.grid.affine)
    register(*images, stages="rigid", out=tmp_path / "result")
    for sources, options in (([tmp_path / "result"], {}), (images, {"stages": "rigid"})):
        with pytest.raises(InputError, match="verdict on the registration is 'failed'"):
            measure(*sources, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
