"""infer.py."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from omegaconf import OmegaConf

import transmorph as tm
from tests.helpers.hydra_commands import assert_rejected
from tests.helpers.phantoms import sample_foreground_points
from tests.helpers.training import SLICE_SHAPE, create_subject
from transmorph.cli.commands.register import register

ROOT = Path(__file__).parents[3]


def test_infer_options_match_register():
    config = OmegaConf.load(ROOT / "configs" / "infer.yaml")
    actual = {name: value or None for name, value in config.items_ex(False) if name not in ("defaults", "hydra", "out")}
    expected = {name: parameter.default or None for name, parameter in inspect.signature(register).parameters.items()}
    # Channels are lists under fixed and moving here, and a custom network is added as +network._target_.
    cli_only_names = ("out", "list_choices", "fixed_channel", "moving_channel", "network")
    assert actual == {name: value for name, value in expected.items() if name not in cli_only_names}


def test_infer_imports_no_training_library(data_directory, tmp_path):
    script = "import sys, runpy; runpy.run_path('infer.py', run_name='__main__'); print(*sys.modules)"
    options = [
        f"model={data_directory / 'run'}",
        f"fixed={data_directory / '0_image.nii'}",
        f"moving={data_directory / '1_image.nii'}",
    ]
    output = subprocess.check_output([sys.executable, "-c", script, *options, f"out={tmp_path}"], cwd=ROOT, text=True)
    training_modules = {"lightning", "monai", "tensorboard", "submitit", "torch._dynamo", "transmorph.training"}
    assert set(output.split()) & {"torch", *training_modules} == {"torch"}


def test_infer_instantiates_stage_targets(run_command, data_directory):
    images = [
        f"fixed={data_directory / '0_image.nii'}",
        f"moving={data_directory / '1_image.nii'}",
        f"model={data_directory / 'run'}",
    ]
    assert (
        run_command("infer", *images, "out=a", "stages=[{_target_:transmorph.solvers.linear.stage.Linear},model]")[0]
        == 0
    )
    assert [stage["name"] for stage in json.loads(Path("a/metrics.json").read_text())["stages"]] == ["affine", "model"]
    assert_rejected(run_command("infer", *images, "out=b", "stages=[{_target_:absent.Stage}]"), "absent.Stage")


def test_infer_register_and_api_give_same_transform(run_command, data_directory, tmp_path):
    model, cases = data_directory / "run" / "model.safetensors", data_directory / "cases.csv"
    fixed, moving = data_directory / "0_image.nii", data_directory / "2_image.nii"
    pair = ("infer", f"model={model}", f"fixed={fixed}", f"moving={moving}", "out=a", "device=cpu")
    for arguments in (
        pair,
        ("infer", f"model={model.parent}", f"pairs={cases}", "out=b", "device=cpu", "workers=0"),
        ("register", fixed, moving, "--model", model, "-o", "c", "--device", "cpu"),
        ("register", "--pairs", cases, "--model", model, "-o", "d", "--device", "cpu", "--workers", 0),
    ):
        assert run_command(*arguments)[::2] == (0, "")
    tm.register(pairs=cases, model=model, out="e", device="cpu")  # Only this cohort starts worker processes.
    result, points = (
        tm.register(fixed, moving, model=model, device="cpu"),
        sample_foreground_points(create_subject(0, SLICE_SHAPE)[1]),
    )
    assert result.metrics["settings"]["stages"] == ["affine", "model"]
    for out in ("a", "b/2", "c", "d/2", "e/2"):
        np.testing.assert_array_equal(tm.read_transform(out).map_points(points), result.transform.map_points(points))
        assert json.loads(Path(out, "metrics.json").read_text())["model_sha256"] == result.metrics["model_sha256"]
    assert_rejected(run_command(*pair, "overwrite=no"), "earlier result")
