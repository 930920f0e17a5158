import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_oblique_grid,
    replace_data,
    sample_foreground_points,
)
from transmorph.cli.main import main
from transmorph.geometry.grid import Grid
from transmorph.geometry.random import create_random_field

GRID = create_axis_aligned_grid((22, 26, 20), 7.0)
POINTS = sample_foreground_points(create_head_phantom(GRID)[1])


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """The working directory, with the fixed and moving images and their labels."""
    monkeypatch.chdir(tmp_path)
    image, labels = create_head_phantom(GRID)
    labels = replace_data(labels, labels.data.int() * 614454277)
    deformation = create_random_field(GRID, np.random.default_rng(0), 6, 60)
    files = {"moving": image, "moving_labels": labels, "fixed": tm.resample(image, GRID, deformation)}
    for name, volume in (files | {"fixed_labels": tm.resample(labels, GRID, deformation, labels=True)}).items():
        tm.write_image(volume, f"{name}.nii.gz")
    return tmp_path


def run_register(monkeypatch, line):
    monkeypatch.setattr(sys, "argv", ["transmorph", "register", *line.split()])
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code


def centre_grid(grid):
    affine = grid.affine.copy()
    affine[:3, 3] -= grid.centre
    return Grid(grid.shape, affine)


@pytest.mark.parametrize(
    ("fixed_grid", "moving_grid"),
    [
        (
            centre_grid(create_oblique_grid((30, 36, 20), (5, 4.5, 8))),
            centre_grid(create_oblique_grid((28, 22, 33), (6, 7, 5), seed=1)),
        ),
        (Grid(GRID.shape, np.diag([-1, 1, -1, 1]) @ GRID.affine), GRID),
        (create_axis_aligned_grid((50, 1, 60), 3.0), create_axis_aligned_grid((70, 1, 64), 2.5)),
    ],
)
def test_saved_transform_reproduces_warped_image_in_itk(tmp_path, fixed_grid, moving_grid):
    source = create_head_phantom(create_axis_aligned_grid((60, 1, 60), 3.0) if fixed_grid.ndim == 2 else None)[0]
    deformation = create_random_field(fixed_grid, np.random.default_rng(0), 4, 50)
    fixed, moving, out = tmp_path / "fixed.nii.gz", tmp_path / "moving.nii.gz", tmp_path / "out"
    tm.write_image(tm.resample(source, fixed_grid, deformation), fixed)
    tm.write_image(tm.resample(source, moving_grid), moving)
    result = tm.register(fixed, moving, out=out, outputs="warp")
    assert result.metrics["after"]["local_ncc"] > result.metrics["before"]["local_ncc"]
    actual = sitk.ReadImage(out / "warped.nii.gz")
    field = sitk.DisplacementFieldTransform(sitk.ReadImage(out / "warp.nii.gz", sitk.sitkVectorFloat64))
    for transform in (sitk.ReadTransform(out / "transform.h5"), field):
        expected = sitk.Resample(sitk.ReadImage(moving), sitk.ReadImage(fixed), transform)
        assert np.abs(sitk.GetArrayFromImage(expected - actual)).max() < 0.1


def test_register_command_writes_result_directory(data_directory, monkeypatch, capsys):
    labels = "--fixed-labels fixed_labels.nii.gz --moving-labels moving_labels.nii.gz"
    assert run_register(monkeypatch, f"fixed.nii.gz moving.nii.gz -o out --outputs inverse,jacobian {labels}") == 0
    assert {file.name for file in (data_directory / "out").glob("[!.]*")} == {
        *("transform.h5", "inverse.h5", "metrics.json", "report.html"),
        *("warped.nii.gz", "warped_labels.nii.gz", "jacobian.nii.gz"),
    }
    metrics = json.loads((data_directory / "out/metrics.json").read_text())
    assert metrics["format_version"] == 1
    assert 1 - metrics["after"]["dice"] < 0.7 * (1 - metrics["before"]["dice"])
    assert 0 < metrics["inverse_residual_mm"] < 0.7
    assert f"{metrics['after']['dice']:.3f}" in capsys.readouterr().out
    assert set(np.unique(nibabel.load("out/warped_labels.nii.gz").dataobj)) == {0, 614454277, 1228908554, 1843362831}


def test_transform_is_independent_of_labels_and_input_type(data_directory):
    from_paths = tm.register("fixed.nii.gz", "moving.nii.gz")
    labels = {"fixed_labels": "fixed_labels.nii.gz", "moving_labels": "moving_labels.nii.gz"}
    from_objects = tm.register(nibabel.load("fixed.nii.gz"), tm.read_image("moving.nii.gz"), **labels)
    assert torch.equal(from_paths.warped.data, from_objects.warped.data)


def test_case_list_matches_single_runs(data_directory):
    tm.register("fixed.nii.gz", "moving.nii.gz", stages="rigid", out="start")
    (data_directory / "cases.csv").write_text(
        "id,fixed,moving,fixed_mask,initial\n../a,fixed.nii.gz,moving.nii.gz,,\n"
        "b,fixed.nii.gz,moving.nii.gz,fixed_labels.nii.gz,start\n"
    )
    assert list(tm.register(pairs="cases.csv", out="out", workers=0, threads=torch.get_num_threads())) == ["../a", "b"]
    assert len(list((data_directory / "out").glob("*/transform.h5"))) == 2
    single_result = tm.register("fixed.nii.gz", "moving.nii.gz", fixed_mask="fixed_labels.nii.gz", initial="start")
    assert compute_mean_error(tm.read_transform("out/b"), single_result.transform, POINTS) < 1e-5


def test_register_command_supports_uncertainty_and_strict(data_directory, monkeypatch):
    assert run_register(monkeypatch, "fixed.nii.gz moving.nii.gz -o out --stages rigid --uncertainty --strict") == 0
    assert tm.read_image("out/uncertainty.nii.gz").grid.matches(GRID)
    tm.write_image(tm.Image(torch.rand(1, *GRID.shape, generator=torch.Generator().manual_seed(0)), GRID), "noise.nii")
    assert run_register(monkeypatch, "fixed.nii.gz noise.nii -o lenient --stages rigid") == 0
    assert "'failed'" in run_register(monkeypatch, "fixed.nii.gz noise.nii -o strict --stages rigid --strict")
    assert (data_directory / "strict/transform.h5").exists()


def test_series_is_registered_by_its_mean_with_warning(data_directory):
    moving = tm.read_image("moving.nii.gz")
    with pytest.warns(UserWarning, match="their mean"):
        result = tm.register("fixed.nii.gz", replace_data(moving, torch.cat((0.5 * moving.data, 1.5 * moving.data))))
    assert compute_mean_error(result.transform, tm.register("fixed.nii.gz", moving).transform, POINTS) < 0.05


def test_register_is_robust_to_nans_and_outlier(data_directory):
    moving = tm.read_image("moving.nii.gz")
    corrupted = moving.data.clone()
    corrupted[0, 10, 12, 9], corrupted[0, 8, 8:11, 8] = 1e8, np.nan
    baseline, result = (tm.register("fixed.nii.gz", image) for image in (moving, replace_data(moving, corrupted)))
    assert compute_mean_error(result.transform, baseline.transform, POINTS) < 0.1 * GRID.min_spacing
    assert result.warped.data.isfinite().all()


def test_existing_result_requires_overwrite(data_directory, monkeypatch):
    assert run_register(monkeypatch, "fixed.nii.gz moving.nii.gz -o out --stages rigid") == 0
    assert "--overwrite" in run_register(monkeypatch, "fixed.nii.gz moving.nii.gz -o out --stages affine")
    assert "would replace this input" in run_register(monkeypatch, "fixed.nii.gz out/warped.nii.gz -o out --overwrite")
    assert run_register(monkeypatch, "fixed.nii.gz moving.nii.gz -o out --stages affine --overwrite") == 0
    assert json.loads((data_directory / "out/metrics.json").read_text())["settings"]["stages"] == ["affine"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Specify a fixed and a moving image"),
        ("missing.nii", "missing.nii: there is no such file"),
        ("blank.nii", "blank.nii: the image is blank"),
        ("slice.nii", "fixed.nii.gz is 3-D but slice.nii is 2-D"),
        ("moving.nii.gz --fixed-mask blank.nii", "blank.nii: the mask excludes every voxel"),
        ("moving.nii.gz --fixed-channel fixed.nii.gz", "has 2 channels but"),
        ("moving.nii.gz --moving-labels moving.nii.gz", "must contain integers"),
        ("moving.nii.gz --stages affine,syn", "Unknown stage 'syn'"),
        ("moving.nii.gz --stages affine --model brain", "the stages do not run it"),
        ("moving.nii.gz --model unknown", "unknown: no such model"),
        ("moving.nii.gz --metric cc", "Unknown metric 'cc'"),
        ("moving.nii.gz --quality top", "Unknown quality 'top'"),
        ("moving.nii.gz --smoothness 0", "smoothness must be"),
        ("moving.nii.gz --restrict y", "restrict must be i, j or k"),
        ("moving.nii.gz --outputs field", "Unknown output 'field'"),
        ("moving.nii.gz --device cuda:99", "is not available"),
        ("moving.nii.gz --threads 0", "threads must be"),
        ("moving.nii.gz --moving-channel moving.nii.gz", "has 1 channels but"),
        ("moving.nii.gz --cluster slurm", "cluster and sbatch are for a cohort"),
        ("missing*.nii", "none matches it as a pattern"),
        ("*_labels.nii.gz", "only label maps and masks"),
        ("moving.nii.gz distant.nii --moving-channel distant.nii", "Channels need exactly one"),
        ("moving.nii.gz distant.nii --fixed-mask missing.nii", "missing.nii: there is no such file"),
        ("moving.nii.gz distant.nii --workers -1", "workers must be"),
        ("moving.nii.gz distant.nii --threads 0", "threads must be"),
        ("moving.nii.gz distant.nii --cluster pbs", "Unknown cluster 'pbs'"),
        ("moving.nii.gz distant.nii --sbatch mem=1G", "requires a cluster"),
        ("moving.nii.gz distant.nii --cluster slurm --sbatch array=1-2", "sbatch option array is reserved"),
        ("moving.nii.gz distant.nii --cluster slurm --sbatch a;b=1", "Invalid sbatch option 'a;b'"),
        ("distant.nii --stages dense", "do not overlap"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(data_directory, monkeypatch, arguments, message):
    tm.write_image(tm.Image(torch.zeros(1, *GRID.shape), GRID), "blank.nii")
    tm.write_image(create_head_phantom(create_axis_aligned_grid((20, 20, 1)))[0], "slice.nii")
    tm.write_image(create_head_phantom(GRID.get_subgrid((100, 0, 0), GRID.shape))[0], "distant.nii")
    error = run_register(monkeypatch, f"fixed.nii.gz {arguments} -o out")
    assert message in error
    assert "\n" not in error
    assert not (data_directory / "out").exists()


def test_register_and_its_report_import_no_training_library_simpleitk_or_matplotlib(data_directory):
    code = (
        "import sys, transmorph as tm;"
        "tm.register('fixed.nii.gz', 'moving.nii.gz', model='brain', refine=True, out='o');"
        "print(*{'lightning', 'hydra', 'monai', 'SimpleITK', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_register_command_rejects_image_suffix_as_output(data_directory, monkeypatch):
    assert "this command writes a directory" in run_register(monkeypatch, "fixed.nii.gz moving.nii.gz -o warped.nii.gz")
