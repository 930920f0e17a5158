"""Runs of train.py."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.hydra_commands import SPECIAL_NAME, assert_rejected
from tests.helpers.training import TINY_OVERRIDES, read_logged_metric

ROOT = Path(__file__).parents[3]


def test_train_writes_only_to_output_directory(run_command, data_directory, tmp_path):
    status, out, _ = run_command(
        "train", *TINY_OVERRIDES, f"data.subjects={data_directory / 'subjects.csv'}", f"out={SPECIAL_NAME}"
    )
    assert (status, out) == (0, f"Written to {SPECIAL_NAME}/model.safetensors\n")
    assert [path.name for path in tmp_path.iterdir()] == [SPECIAL_NAME]
    assert (tmp_path / SPECIAL_NAME / "model.safetensors").read_bytes() == (
        data_directory / "run/model.safetensors"
    ).read_bytes()
    assert len(list((tmp_path / SPECIAL_NAME / "logs/version_0").iterdir())) >= 3


def test_fast_dev_run_leaves_output_directory_unchanged(run_command, data_directory, tmp_path):
    (model_path := tmp_path / "model.safetensors").write_text("previous")
    options = [*TINY_OVERRIDES, f"data.subjects={data_directory / 'subjects.csv'}", "out=.", "overwrite=true"]
    status, out, errors = run_command("train", *options, "steps=9", "+trainer.fast_dev_run=true")
    assert (status, "wrote nothing" in out, "step 1, train/loss" in errors) == (0, True, True)
    assert (list(tmp_path.iterdir()), model_path.read_text()) == ([model_path], "previous")


def test_custom_network_example_trains_fine_tunes_and_infers(run_command, data_directory, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    options = [
        "train",
        "--config-dir",
        ROOT / "examples",
        "experiment=own",
        f"data.subjects={data_directory}",
        "device=cpu",
    ]
    assert run_command(*options, "out=run", "steps=20", "data.align=false", "augment.flip=0")[0] == 0
    terms = {
        name: read_logged_metric(tmp_path / "run", f"train/{name}")[20]
        for name in ("similarity", "diffusion", "huber", "loss")
    }
    assert terms["loss"] == pytest.approx(
        terms["similarity"] + 0.3 * terms["diffusion"] + 10 * terms["huber"], abs=1e-6
    )
    assert terms["huber"] > 0
    assert run_command(*options, "init=run", "out=tuned", "steps=1", "data.align=false", "optimizer.lr=1e-9")[0] == 0
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("run", "tuned")))
    pair = [
        f"fixed={data_directory / '0_image.nii'}",
        f"moving={data_directory / '1_image.nii'}",
        "model=run",
        "stages=model",
    ]
    assert_rejected(run_command("infer", *pair, "out=result"), "+network._target_=")
    assert_rejected(run_command("infer", *pair, "out=result", "+network.samples=3"), "only for a custom _target_")
    assert run_command("infer", *pair, "out=result", "+network={_target_:own.TwoScales}")[0] == 0
    assert Path("result/transform.h5").exists()


def test_train_script_disables_spinning_shows_progress_and_exits_on_sigint_without_traceback(data_directory, tmp_path):
    master_fd, slave_fd = pty.openpty()
    options = [*TINY_OVERRIDES, f"data.subjects={data_directory}", f"out={tmp_path}", "steps=null", "minutes=1"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    process = subprocess.Popen(
        [sys.executable, ROOT / "train.py", *options],
        stdout=slave_fd,
        stderr=slave_fd,
        env=environment | {"TERM": "xterm", "COLUMNS": "120", "OMP_DISPLAY_ENV": "VERBOSE"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(slave_fd)
    output, is_interrupted = b"", False
    with os.fdopen(master_fd, "rb", 0) as terminal, suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := terminal.read(4096):
            output += chunk
            if b"train/loss" in output and not is_interrupted:
                is_interrupted = True
                process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert set(re.findall(rb"GOMP_SPINCOUNT = '(\d+)'", output)) == {b"0"}
    assert b"%" in output
    assert b"Traceback" not in output
    assert b"Warning" not in output
    assert not (tmp_path / "model.safetensors").exists()
