"""`train.py -m` with Hydra's sweepers and launchers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf
from PIL import Image as Pillow

from tests.helpers.hydra_commands import SPECIAL_NAME, assert_rejected, create_command_runner, read_sweep_table
from tests.helpers.training import SLICE_SHAPE, TINY_OVERRIDES, write_subjects
from transmorph.cli.hydra import sweep
from transmorph.networks.checkpoint.model import TrainedModel

ROOT = Path(__file__).parents[2]
KILL_OVERRIDE = "+loss.terms.kill={_target_:tests.training.faults.KillInjector,takes:field}"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep") / SPECIAL_NAME
    manifest = write_subjects(directory, SLICE_SHAPE, ["train"] * 3 + ["val"])
    return [*TINY_OVERRIDES[:-1], f"data.subjects={manifest}", "logger=csv", "out=run"]


@pytest.fixture
def run_sweep(monkeypatch, capfd, tmp_path, options):
    """Run a sweep, whose local jobs train in this process."""
    run_command = create_command_runner(monkeypatch, capfd, tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sweep, "run_in_workers", lambda train_function, config, *_: train_function(config))
    return lambda *overrides: run_command("train", "-m", *options, *overrides)


def get_model_timestamps(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(out).rglob("model.safetensors")}


def read_dice(directory):
    return TrainedModel.load(directory).training["kept"]["val/dice"]


def test_sweep_isolates_failures_ranks_jobs_and_skips_finished_jobs(run_sweep):
    options = [f"out={SPECIAL_NAME}", "steps=4"]
    status, out, errors = run_sweep(*options, "optimizer.lr=0.5,1e30,1e-9,-1")
    assert (status, sorted(before := get_model_timestamps(SPECIAL_NAME))) == (1, ["0", "2"])
    assert "executing job" not in errors
    assert "Traceback" not in errors
    assert errors.endswith("failed: 1, 3.\n")
    rows = read_sweep_table(SPECIAL_NAME)
    assert [(row["rank"], row["job"]) for row in rows] == [("1", "2"), ("2", "0"), ("", "1"), ("", "3")]
    assert float(rows[0]["dice"]) == read_dice(Path(SPECIAL_NAME, "2")) > float(rows[1]["dice"])
    assert (rows[0]["optimizer.lr"], rows[0]["steps_done"], "steps" in rows[0]) == ("1e-09", "4", False)
    assert "diverged" in rows[2]["error"]
    assert "must be above 0" in rows[3]["error"]
    assert ["1", "2", "1e-09", f"{float(rows[0]['dice']):.4f}"] in [line.split()[:4] for line in out.splitlines()]
    colors = {color for _, color in Pillow.open(Path(SPECIAL_NAME, "sweep.png")).convert("RGB").getcolors(2**20)}
    assert [color in colors for color in ((31, 119, 180), (255, 127, 14), (44, 160, 44))] == [True, True, False]

    status, out, errors = run_sweep(*options, "optimizer.lr=0.4,-2,1e-9")
    assert (get_model_timestamps(SPECIAL_NAME), out.count("done already")) == (before, 1)
    assert "0/model.safetensors: a model already exists" in errors


def test_table_averages_over_folds(run_sweep):
    status, _, errors = run_sweep("data.fold_count=2", "optimizer.lr=0.01,1e-9", "data.fold=0,1")
    assert status == 0, errors
    dice = np.reshape([read_dice(f"run/{index}") for index in range(4)], (2, 2))
    rows, best = read_sweep_table("run"), dice.mean(1).argmax()
    assert [(row["rank"], row["run_count"], "data.fold" in row) for row in rows] == [
        ("1", "2", False),
        ("2", "2", False),
    ]
    assert rows[0]["job"] == ["0 1", "2 3"][best]
    assert (float(rows[0]["dice"]), float(rows[0]["dice_std"])) == pytest.approx(
        (dice[best].mean(), dice[best].std(ddof=1))
    )
    assert [row["data.fold"] for row in read_sweep_table("run", "jobs.csv")] == ["0", "1", "0", "1"]

    assert run_sweep("data.fold_count=2", "optimizer.lr=0.01", "data.fold=0,1,2")[0] == 1
    [row] = read_sweep_table("run")
    assert (row["rank"], row["run_count"], row["error"][:18]) == ("", "2", "job 2: data.fold=2")


def test_optuna_maximizes_the_validation_score_and_continues_after_a_failed_trial(run_sweep):
    options = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "steps=4", "optimizer.lr=-1,0.5,1e-9"]
    assert run_sweep(*options)[0] == 1
    best, worse, failed = read_sweep_table("run")
    assert float(best["dice"]) > float(worse["dice"])
    assert "must be above 0" in failed["error"]
    assert run_sweep(*options[:-1], "optimizer.lr=0.5,1e-9", "out=valid")[0] == 0
    results = OmegaConf.load("valid/optimization_results.yaml")
    assert (float(results.best_params["optimizer.lr"]), results.best_value) == (1e-9, read_dice(f"run/{best['job']}"))
    assert run_sweep(*options)[1].count("done already") == 2


def test_optuna_rejects_jobs_without_validation(run_sweep):
    options = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "loss.diffusion=interval(0.1,1)"]
    status, _, errors = run_sweep(*options, "data.val_fraction=0")
    assert (status, errors.count("needs a validation score"), errors.endswith("failed: 0, 1.\n")) == (1, 2, True)


class HookPrinter(Callback):
    def on_job_end(self, config, job_return, **_):
        print(f"Callback: job {config.hydra.job.num} returned {job_return.return_value}")

    def on_multirun_end(self, config, **_):
        print("Callback: end")


def test_hydra_callbacks_are_called(run_sweep):
    out = run_sweep("steps=0,-1", f"+hydra.callbacks.printer._target_={__name__}.HookPrinter")[1]
    assert out.splitlines() == ["Callback: job 0 returned nan", "Callback: job 1 returned nan", "Callback: end"]


def test_killed_sweep_resumes(run_sweep, options):
    overrides = ["steps=6", "++network.drop_path=0.3", "overwrite=true", KILL_OVERRIDE, "save_seconds=0"]
    assert run_sweep(*overrides, "seed=5,-1")[0] == 1  # Job 0 then needs no process of its own.
    before = get_model_timestamps("run")
    command = [sys.executable, ROOT / "train.py", *options, *overrides, "-m", "seed=5,6"]
    killed = subprocess.run(command, env=os.environ | {"KILL_AT": "6:4"}, timeout=600)
    assert (killed.returncode, list(get_model_timestamps("run"))) == (-signal.SIGKILL, ["0"])

    assert run_sweep(*overrides, "seed=5,6")[0] == 0
    assert get_model_timestamps("run")["0"] == before["0"]
    assert json.loads(Path("run/1/logs/outcome.json").read_text())["resumed_after"] == 3
    assert run_sweep(*overrides, "seed=6", "out=single")[0] == 0
    assert Path("run/1/model.safetensors").read_bytes() == Path("single/0/model.safetensors").read_bytes()


def test_submitit_sweep_waits_for_the_jobs_after_a_killed_one(run_sweep, monkeypatch):
    monkeypatch.setenv("KILL_AT", "5:1:job")
    assert run_sweep(KILL_OVERRIDE, "hydra/launcher=submitit_local", "seed=5,6")[0] == 1
    killed, finished = read_sweep_table("run", "jobs.csv")
    assert (float(finished["dice"]), list(get_model_timestamps("run"))) == (read_dice("run/1"), ["1"])
    assert ".submitit" in killed["error"]


def test_slurm_receives_launcher_options(run_sweep, monkeypatch, tmp_path):
    for name in ("srun", "sbatch", "squeue"):
        Path(name).write_text(f'#!/bin/sh\ncp -- "$1" "{tmp_path}/submitted"; echo "no such partition" >&2; exit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    options = ["hydra/launcher=submitit_slurm", "seed=0,1", "devices=2"]
    options += ["hydra.launcher.partition=gpus", "hydra.launcher.gres=gpu:2", "hydra.launcher.tasks_per_node=2"]
    assert_rejected(run_sweep(*options[:-1]), "hydra.launcher.tasks_per_node=2")
    assert not Path("submitted").exists()
    status, _, errors = run_sweep(*options)
    assert (status, "cannot be submitted" in errors, "no such partition" in errors) == (1, True, True)
    for line in ("--partition=gpus", "--gres=gpu:2", "--ntasks-per-node=2", "--array=0-1", "--job-name=transmorph-"):
        assert f"#SBATCH {line}" in Path("submitted").read_text()
    Path("squeue").write_text("#!/bin/sh\necho 17\n")
    assert_rejected(run_sweep(*options), "still in Slurm's queue")
