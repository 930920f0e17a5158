"""train.py with several ranks, under torchrun or Slurm."""

import os
import re
import subprocess
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from lightning.pytorch.callbacks import Timer

from tests.helpers.hydra_commands import assert_rejected, read_sweep_table
from tests.helpers.training import SLICE_SHAPE, TINY_OVERRIDES, compose_train_config, read_logged_metric, write_subjects
from transmorph.cli.hydra.train import train_in_process
from transmorph.training import launcher

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ("SLURM_NTASKS=4 SLURM_NTASKS_PER_NODE=4", "devices=2", "Slurm starts 4 task(s) on 1 node(s), but devices=2"),
        ("SLURM_NTASKS=1", "devices=2", "Slurm starts 1 task(s)"),
        ("SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_NTASKS_PER_NODE=1", "devices=2", "on 2 node(s)"),
        ("SLURM_NTASKS=2", "devices=2", "--ntasks-per-node=2"),
        ("SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2 ENVIRONMENT=BATCH", "devices=2", "Prefix the command with srun"),
        ("SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2", "devices=2 -m seed=0,1", "whole sweep"),
        ("WORLD_SIZE=2 LOCAL_RANK=1", "", "torchrun starts 2 task(s)"),
    ],
)
def test_task_count_mismatch_is_rejected(run_command, monkeypatch, variables, options, message):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert_rejected(run_command("train", "data.subjects=unread.csv", "out=run", *options.split()), message)


def test_sbatch_example_requests_one_task_per_device(tmp_path):
    script = ROOT / "examples" / "train.sbatch"
    sbatch_options = dict(re.findall(r"#SBATCH --([\w-]+)=(\S+)", script.read_text()))
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    slurm_variables = {
        "SLURM_NTASKS_PER_NODE": sbatch_options["ntasks-per-node"],
        "SLURM_JOB_NUM_NODES": sbatch_options["nodes"],
    }
    environment = slurm_variables | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    arguments = subprocess.check_output(
        ["bash", script, "data.subjects=my scans"], env=environment, text=True
    ).splitlines()
    config = compose_train_config(*arguments[arguments.index("train") + 1 :])
    assert (f"gpu:{config.devices}", str(config.nodes)) == (sbatch_options["gres"], sbatch_options["nodes"])
    assert config.data.subjects == "my scans"


def test_two_ranks_match_one_rank_with_double_batch_and_use_timer_of_rank_0(run_command, tmp_path, monkeypatch):
    manifest = write_subjects(tmp_path, SLICE_SHAPE, ["train"] * 4 + ["val"] * 3)
    options = [*TINY_OVERRIDES, f"data.subjects={manifest}", "steps=null", "minutes=1", "augment.degrees=5"]
    options += ["loss.dice=1", "loss.inverse=1", "++network.checkpointing=true", "validation.times=2", "save_seconds=0"]
    options += ["+loss.terms.recorder={_target_:tests.training.faults.SkewedTimer,takes:field}"]
    monkeypatch.setattr(Timer, "time_elapsed", Timer.time_elapsed)  # Restores what `SkewedTimer` replaces.
    for directory, overrides in (("one", "out=one data.batch_size=2"), ("two/0", "out=two devices=2 -m")):
        monkeypatch.setenv("GRADIENT_DIRECTORY", str(tmp_path / directory))
        assert run_command("train", *options, *overrides.split())[0] == 0
    assert read_sweep_table("two")[0]["steps_done"] == "4"
    expected, actual = np.load("one/gradients-0.npy"), np.load("two/0/gradients-0.npy")
    assert np.abs(expected).max(1).min() > 1e-3
    np.testing.assert_array_equal(np.load("two/0/gradients-1.npy"), actual)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
    assert np.abs(actual - expected)[0].max() < 1e-5 * np.abs(expected[0]).max()
    assert read_logged_metric(tmp_path / "two/0", "val/loss") == pytest.approx(
        read_logged_metric(tmp_path / "one", "val/loss"), abs=1e-3
    )
    assert sorted(path.name for path in Path("two/0/logs").iterdir()) == ["outcome.json", "version_0"]


@pytest.mark.parametrize(("error", "expected_status"), [(None, 0), ("Error: a rank failed.", 1)])
def test_single_run_starts_one_worker_per_device(run_command, monkeypatch, error, expected_status):
    monkeypatch.setattr(launcher, "run_in_workers", run_in_workers := Mock(return_value=error))
    assert run_command("train", "data.subjects=unread.csv", "out=run", "device=cpu", "devices=2")[0] == expected_status
    train_function, config, _ = run_in_workers.call_args.args
    assert (train_function, config.devices) == (train_in_process, 2)
