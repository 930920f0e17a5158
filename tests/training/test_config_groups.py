"""The config groups `trainer`, `logger`, `callbacks`, `optimizer` and `scheduler`."""

import importlib
import io
import json
import math
import sqlite3
import warnings
from contextlib import closing

import pytest
import torch
from rich.console import Console
from rich.progress import Progress

from tests.helpers.training import compose_train_config, read_logged_metric, train_model
from transmorph import __version__
from transmorph.errors import InputError
from transmorph.training import runner
from transmorph.training.module import RegistrationModule


@pytest.fixture
def optimizer_steps(monkeypatch):
    """The optimizer's class, the learning rate and the gradient norm of every step."""
    steps, clip = [], RegistrationModule.configure_gradient_clipping

    def record_step(module, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        clip(module, optimizer, gradient_clip_val, gradient_clip_algorithm)
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in module.parameters() if weight.grad is not None])
        steps.append((type(optimizer).__name__, optimizer.param_groups[0]["lr"], float(norm)))

    monkeypatch.setattr(RegistrationModule, "configure_gradient_clipping", record_step)
    return steps


@pytest.mark.parametrize(
    ("overrides", "name", "factors"),
    [
        ("optimizer=sgd scheduler=cosine", "SGD", [(1 + math.cos(math.pi * step / 6)) / 2 for step in (1, 3, 5)]),
        ("optimizer=adamw scheduler.power=0 precision=bf16-mixed", "AdamW", [1, 1, 1]),
        (
            "optimizer._target_=torch.optim.RMSprop scheduler._target_=torch.optim.lr_scheduler.StepLR "
            "+scheduler.step_size=2",
            "RMSprop",
            [1, 1, 0.1],
        ),
    ],
)
def test_optimizer_scheduler_and_clipping_apply(tmp_path, slices, optimizer_steps, overrides, name, factors):
    train_model(tmp_path, slices, "steps=3", "trainer.gradient_clip_val=1e-4", "logger=none", *overrides.split())
    assert optimizer_steps == [(name, pytest.approx(3e-3 * factor), pytest.approx(1e-4, 0.01)) for factor in factors]
    assert not list(tmp_path.rglob("metrics.csv"))


def test_plateau_scheduler_and_early_stopping_see_validation_scores(tmp_path, slices, optimizer_steps):
    options = ("scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=9", "+scheduler.threshold_mode=abs")
    options += ("callbacks=early_stopping", "+callbacks.early_stopping.min_delta=9", "data.batch_size=6")
    train_model(tmp_path, slices, *options, "steps=50")
    assert [lr for _, lr, _ in optimizer_steps] == pytest.approx([3e-3, 3e-3, 1.5e-3, 7.5e-4])


@pytest.mark.parametrize(("limit", "step_count"), [("limit_train_batches=2", 4), ("limit_train_batches=0.5", 6)])
def test_batch_limit_shortens_epochs(tmp_path, slices, optimizer_steps, limit, step_count):
    train_model(tmp_path, slices, "steps=null", "trainer.max_epochs=2", f"+trainer.{limit}", "logger=none")
    assert len(optimizer_steps) == step_count


def test_overfit_batches_repeats_first_batch(tmp_path, slices, monkeypatch):
    images = []
    monkeypatch.setattr(RegistrationModule, "on_train_batch_start", lambda _, batch, __: images.append(batch["moving"]))
    train_model(tmp_path, slices, "steps=null", "epochs=3", "+trainer.overfit_batches=1", "augment.degrees=5")
    assert [torch.equal(image, images[0]) for image in images] == [True] * 3


def test_trainer_arguments_replace_run_options():
    options = ("trainer.max_steps=7", "trainer.max_time='00:01:30:30'", "trainer.devices=2", "trainer.precision=16")
    config = compose_train_config("data.subjects=unused", *options, "trainer.accelerator=gpu")
    assert (config.steps, config.minutes, config.devices, config.precision) == (7, 90.5, 2, "16-mixed")
    assert config.device == "cuda"


def test_run_ends_with_comparison_and_shows_only_unexpected_warnings(tmp_path, slices, monkeypatch):
    def warn(module):
        warnings.warn_explicit("unexpected", UserWarning, "loop.py", 1, module="lightning.pytorch.loops")

    monkeypatch.setattr(RegistrationModule, "on_after_backward", warn)
    config = compose_train_config(slices, f"out={tmp_path}", "optimizer.lr=1e-9", "steps=5", "validation.times=2")
    with pytest.warns(UserWarning) as records:
        runner.train_network(config, Progress(console=Console(file=(output := io.StringIO()), width=500), disable=True))
    assert {str(record.message) for record in records} == {"unexpected"}
    dice = read_logged_metric(tmp_path, "val/initial_dice")
    assert list(dice) == [3, 5]
    assert f"{dice[5]:.3f} for the unregistered pairs. The model is no better" in output.getvalue().splitlines()[-1]
    outcome = json.loads((tmp_path / "logs/outcome.json").read_text())
    assert (outcome["kept"]["step"], outcome["transmorph_version"]) == (5, __version__)  # The scores are tied.


def test_remote_loggers_write_only_locally_by_default(tmp_path, slices, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "run" / name))
    train_model(tmp_path / "run", slices, "logger=[wandb,mlflow]")
    importlib.import_module("wandb").teardown()  # As at the exit of the process.
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    [wandb_log] = tmp_path.glob("run/logs/wandb/offline-run-*/*.wandb")
    assert b"val/dice" in wandb_log.read_bytes()
    with closing(sqlite3.connect("run/logs/mlflow.db")) as database:
        assert database.execute("SELECT step FROM metrics WHERE key = 'val/dice'").fetchall() == [(2,)]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+trainer.max_stepz=1", "trainer: .*max_stepz"),
        ("+trainer.accumulate_grad_batches=0", "accumulate_grad_batches=0 must be above 0"),
        ("+trainer.gradient_clip_algorithm=mean", "trainer: .*mean"),
        ("+trainer.callbacks=[]", r"\+callbacks.NAME"),
        ("trainer.devices=[0,2]", "must be a count"),
        ("trainer.max_time=5", "DD:HH:MM:SS"),
        ("+optimizer.nesterov=true", "optimizer cannot be instantiated: .*nesterov"),
        ("optimizer.lr=fast", "optimizer.lr=fast must be above 0"),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR", "scheduler cannot be instantiated: .*step_size"),
        ("+logger.own=3", "logger.own=3 must be a config"),
        ("+callbacks.own={_target_:torch.nn.ReLU}", "not a Lightning Callback"),
    ],
)
def test_invalid_option_is_rejected_before_writing(tmp_path, slices, override, message):
    with pytest.raises(InputError, match=message):
        train_model(tmp_path / "run", slices, override)
    assert not (tmp_path / "run").exists()


def test_unknown_monitor_is_rejected(tmp_path, slices):
    with pytest.raises(InputError, match=r"monitors 'val/tre_mm'.*val/dice"):
        train_model(tmp_path, slices, "callbacks=early_stopping", "callbacks.early_stopping.monitor=val/tre_mm")
