"""Stages, presets and their options by name, in Python, the command and Hydra."""

import json
import re
import sys
from dataclasses import fields

import numpy as np
import pytest

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    remap_intensities,
    sample_foreground_points,
    transform_header,
)
from transmorph.cli.main import main
from transmorph.geometry.grid import create_affine_matrix
from transmorph.registration.config import RegistrationConfig, StageOptions
from transmorph.registration.registry import PRESETS, STAGES, describe_choices

IMAGE, LABELS = create_head_phantom(create_axis_aligned_grid((48, 56, 1), 2.0))
TRUE_TRANSFORM = tm.Affine(create_affine_matrix(offset=(5.0, -3.0, 0)))
MOVING = transform_header(remap_intensities(IMAGE), TRUE_TRANSFORM.matrix)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tm.write_image(IMAGE, "fixed.nii")
    tm.write_image(MOVING, "moving.nii")

    def run_line(line):
        monkeypatch.setattr(sys, "argv", ["transmorph", *line.split()])
        try:
            main()
        except SystemExit as exit_error:
            return exit_error.code or 0
        return 0

    return run_line


def test_config_builds_every_registered_stage():
    names = [name for name in STAGES if name != "model"]
    assert [stage.name for stage in RegistrationConfig(",".join(names)).build_stages()] == names


def test_stage_options_match_config_fields():
    expected = {field.name: field.type for field in fields(RegistrationConfig)}
    del expected["uncertainty"], expected["outputs"]
    assert StageOptions.__annotations__ == expected


def test_config_passes_variants_and_options_to_stages():
    config = RegistrationConfig(
        "Features:ORB, polynomial:3,B-Spline:12mm", metric="NMI", optimizer="LBFGS", samples="500"
    )
    features, polynomial, bspline = config.build_stages()
    assert (features.variant, polynomial.degree, bspline.spacing) == ("orb", 3, 12)
    assert (bspline.metric, bspline.optimizer, bspline.samples) == ("nmi", "l-bfgs", 500)


def test_config_normalizes_case_commas_and_numpy_scalars():
    unnormalized = RegistrationConfig(
        "Rigid, dense,", metric="AlphaMI", samples=np.int64(500), quality="Fast", restrict="J"
    )
    normalized = RegistrationConfig("rigid,dense", metric="alpha-mi", samples=500, quality="fast", restrict="j")
    assert unnormalized.build_stages() == normalized.build_stages()
    assert json.dumps(unnormalized.get_settings()) == json.dumps(normalized.get_settings())
    assert json.dumps(RegistrationConfig(smoothness=np.float32(2)).get_settings()) == json.dumps(
        RegistrationConfig(smoothness=2.0).get_settings()
    )
    assert (tm.Linear("Rigid").name, tm.Dense(kind="Demons").name) == ("rigid", "demons")
    assert tm.BSpline(spacing=np.int64(10), quality="Best") == tm.BSpline(spacing=10, quality="best")
    assert tm.Polynomial(degree=np.int64(3)).count_parameters(2) == 20


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_registers_multimodal_pair(preset):
    result = tm.register(IMAGE, MOVING, preset=preset)
    assert compute_mean_error(result.transform, TRUE_TRANSFORM, sample_foreground_points(LABELS)) < 0.4
    assert result.metrics["settings"]["metric"] == "jensen-arimoto"


def test_explicit_options_override_preset():
    (stage,) = RegistrationConfig(preset="arimoto-rigid", stages="affine", samples="all", metric="mi").build_stages()
    assert stage == tm.Linear("affine", "mi", optimizer="nelder-mead", density="continuous")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": "wobbly"}, "Unknown stage 'wobbly'. Choose from translation"),
        ({"stages": "affine,SyN"}, "The nearest is dense"),
        ({"metric": "AdvancedMattesMutualInformation"}, "The nearest is mi"),
        ({"optimizer": "LBFGSB"}, "The nearest is l-bfgs"),
        ({"metric": "mi,lncc"}, "One metric applies to all stages"),
        ({"stages": "rigid affine"}, "Join stages by commas"),
        ({"stages": "bspline=10"}, "variants by colons"),
        ({"stages": [tm.Linear("rigid")], "metric": "mse"}, "a stage object uses only the options of its constructor"),
        ({"stages": "phase", "metric": "mi"}, "metric is for the stages that optimize a metric"),
        ({"preset": "arimoto-rigid", "metric": "lncc"}, "Halton sample .* arimoto-rigid stands for .* --samples"),
        ({"stages": "surface", "fixed_mask": LABELS}, "A mask must include some background"),
        ({"stages": "rigid:3"}, "rigid has no variants"),
        ({"stages": "model"}, "needs a model"),
        ({"stages": [{"name": "rigid"}]}, "is not a stage"),
        ({"stages": "polynomial:6"}, "degree must be 2, 3, 4 or 5"),
        ({"stages": "bspline:wide"}, "spacing must be a positive number"),
        ({"stages": "bspline:0.1"}, "too close"),
        ({"stage": "rigid"}, "Unknown option 'stage'. Choose from stages, .* moving_series"),
        ({"preset": "quick"}, "Unknown preset"),
        ({"optimizer": "newton"}, "Unknown optimizer"),
        ({"density": "thick"}, "Unknown density"),
        ({"samples": "10%"}, "samples must be a whole number"),
        ({"samples": 10**9}, "samples must be a whole number"),
        ({"stages": "dense", "optimizer": "adam"}, "optimizer is for the parametric stages"),
        ({"optimizer": "gauss-newton", "metric": "mi"}, "needs residuals, and the metric mi .* mse, ncc"),
        ({"optimizer": "levenberg-marquardt"}, "needs residuals"),
        ({"optimizer": "l-bfgs", "density": "continuous"}, "needs a gradient, which the continuous density lacks"),
        ({"metric": "mse", "density": "partial-volume"}, "needs a joint histogram"),
        ({"metric": "lncc", "samples": 500}, "needs a pointwise metric"),
        ({"stages": "bspline", "optimizer": "powell"}, "at most 30 parameters"),
        ({"stages": "bspline", "density": "continuous"}, "continuous density has no gradient"),
        ({"stages": "bspline", "metric": "knn-graph"}, "needs a per-voxel gradient"),
        ({"stages": "polynomial:5", "optimizer": "nelder-mead"}, "has 42 in 2-D"),
        ({"stages": "bspline,dense", "restrict": "i"}, "bspline is unconstrained"),
    ],
)
def test_register_rejects_invalid_options(options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.register(IMAGE, MOVING, **options)


def test_list_option_prints_every_choice(run_command, capsys):
    assert run_command("register --list") == 0
    output = capsys.readouterr().out
    for name in (name for choices in describe_choices().values() for name in choices):
        assert re.search(rf"^  {name}\s", output, re.MULTILINE)


def test_cli_hydra_and_python_results_agree(run_command, tmp_path):
    expected = tm.register(IMAGE, MOVING, stages="rigid", metric="nmi", optimizer="powell", samples=900).transform
    infer = "infer fixed=fixed.nii moving=moving.nii"
    stage_options = "metric:nmi,optimizer:powell,samples:900"
    lines = {
        "a": "register fixed.nii moving.nii -o a --stages rigid --metric nmi --optimizer powell --samples 900",
        "b": f"{infer} out=b stages=rigid metric=nmi optimizer=powell samples=900",
        "c": f"{infer} out=c stages=[{{_target_:transmorph.Linear,name:rigid,{stage_options}}}]",
    }
    for out, line in lines.items():
        assert run_command(line) == 0
        assert compute_mean_error(tm.read_transform(out), expected, sample_foreground_points(LABELS)) < 1e-4
    settings = json.loads((tmp_path / "a" / "metrics.json").read_text())["settings"]
    assert (settings["optimizer"], settings["samples"]) == ("powell", 900)


def test_stages_option_accumulates_and_rejects_spaces(run_command, tmp_path):
    assert run_command("register fixed.nii moving.nii -o a --stages translation --stages rigid") == 0
    assert json.loads((tmp_path / "a" / "metrics.json").read_text())["settings"]["stages"] == ["translation", "rigid"]
    assert run_command("register fixed.nii moving.nii -o b --stages rigid affine") != 0
    assert not (tmp_path / "b").exists()
