"""Interrupted runs. tests/cli/test_sweep.py kills real processes."""

import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from lightning.pytorch.callbacks import Timer

import transmorph as tm
from tests.helpers.training import SLICE_SHAPE, create_subject, read_logged_metric, train_model, write_subjects
from transmorph.errors import InputError
from transmorph.io.images import write_image
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.training import run_directory
from transmorph.training.module import RegistrationModule

LAST, BEST = "checkpoints/last.ckpt", "checkpoints/best.ckpt"
OPTIONS = ("steps=9", "validation.times=3", "save_seconds=0", "++network.drop_path=0.3", "augment.degrees=5")


class SimulatedKill(BaseException):
    pass


def train_until_killed(out, *options, kill_step, hook="on_after_backward"):
    def raise_kill(module, *_):
        if module.global_step + (hook == "on_after_backward") == kill_step:
            raise SimulatedKill

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(RegistrationModule, hook, raise_kill)
        train_model(out, *options)


@pytest.mark.parametrize("override", ["data.batch_size=2", "+trainer.accumulate_grad_batches=2", "validation.pairs=0"])
def test_resumed_run_equals_uninterrupted_run(tmp_path, slices, override):
    options = (slices, *OPTIONS, override)
    uninterrupted = train_model(tmp_path / "uninterrupted", *options)
    train_until_killed(tmp_path, *options, kill_step=5)
    train_until_killed(tmp_path, *options, kill_step=9, hook="on_train_batch_end")
    assert train_model(tmp_path, *options, "data.cache_gb=0").read_bytes() == uninterrupted.read_bytes()
    if override != "validation.pairs=0":
        assert [list(read_logged_metric(tmp_path, "val/loss", version)) for version in range(3)] == [[3], [6], [9]]


def test_resume_keeps_earlier_best_weights_of_moved_run(tmp_path, slices, monkeypatch):
    train_until_killed(tmp_path / "run", slices, *OPTIONS, kill_step=5)
    expected = torch.load(tmp_path / "run" / BEST)["state_dict"]
    monkeypatch.setattr(
        RegistrationModule,
        "on_after_backward",
        lambda module: [weight.data.add_(0.3) for weight in module.parameters()],
    )
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    model = TrainedModel.load(train_model(moved, slices, *OPTIONS))
    assert model.training["kept"]["step"] == 3
    torch.testing.assert_close(model.network.state_dict(prefix="network."), expected, atol=0, rtol=0)


def test_resume_counts_elapsed_minutes(tmp_path, slices, monkeypatch):
    def advance_ten_minutes(module, *_):
        timer = next(callback for callback in module.trainer.callbacks if isinstance(callback, Timer))
        timer.load_state_dict({"time_elapsed": {"train": 600 * (timer.time_elapsed() // 600 + 1)}})

    monkeypatch.setattr(RegistrationModule, "on_before_backward", advance_ten_minutes)
    options = (slices, "steps=null", "minutes=100", "save_seconds=0")
    train_until_killed(tmp_path, *options, kill_step=7)
    assert TrainedModel.load(train_model(tmp_path, *options)).training["steps"] == 10


def test_resume_rejects_changed_options_or_images_but_accepts_moved_images(tmp_path):
    image_directory, out = tmp_path / "scans", tmp_path / "out"
    options = (f"data.subjects={write_subjects(image_directory, SLICE_SHAPE)}", *OPTIONS)
    train_until_killed(out, *options, kill_step=5)
    checkpoint_bytes = (out / LAST).read_bytes()
    for change, message in (
        ("steps=8", "steps was 9"),
        ("data.batch_size=2", "pairs per step"),
        ("similarity=mi", "NCC"),
    ):
        with pytest.raises(InputError, match=f"last.ckpt: .*{message}.*overwrite=true"):
            train_model(out, *options, change)
    shutil.copytree(image_directory, tmp_path / "copy")
    write_image(create_subject(7, SLICE_SHAPE)[0], image_directory / "0_image.nii")
    with pytest.raises(InputError, match="the images or their list"):
        train_model(out, *options)
    assert (out / LAST).read_bytes() == checkpoint_bytes

    shutil.copytree(out, tmp_path / "restarted")
    train_model(out, *options, f"data.subjects={tmp_path / 'copy' / 'subjects.csv'}", "overwrite=true")
    train_model(tmp_path / "restarted", *options, "overwrite=true")
    assert [list(read_logged_metric(directory, "val/loss", 1)) for directory in (out, tmp_path / "restarted")] == [
        [6, 9],
        [3, 6, 9],
    ]


@pytest.mark.parametrize("first_budget", [4, 6])  # Within an epoch, and at its end.
def test_extended_run_equals_longer_run_at_constant_learning_rate(tmp_path, slices, first_budget):
    options = (slices, *OPTIONS, "scheduler.power=0", "validation.times=1")
    train_model(tmp_path / "long", *options)
    train_model(tmp_path, *options, f"steps={first_budget}")
    with pytest.raises(InputError, match=r"already exists.*larger budget"):
        train_model(tmp_path, *options, "seed=1")
    train_until_killed(tmp_path, *options, kill_step=8)
    assert TrainedModel.load(train_model(tmp_path, *options)).training["steps"] == 9
    actual, expected = (torch.load(directory / LAST)["state_dict"] for directory in (tmp_path, tmp_path / "long"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_checkpoints_of_interrupted_run_are_models(tmp_path, slices):
    train_until_killed(tmp_path, slices, *OPTIONS, kill_step=6)
    with pytest.raises(InputError, match=r"has not finished.*best\.ckpt"):
        tm.load_model(tmp_path)
    images = [create_subject(index, SLICE_SHAPE)[0] for index in range(2)]
    for name, step in ((BEST, 3), (LAST, 5)):
        path = tm.convert(tmp_path / name, tmp_path / f"{step}.safetensors")
        model, checkpoint = TrainedModel.load(path), torch.load(tmp_path / name)
        torch.testing.assert_close(
            model.network.state_dict(prefix="network."), checkpoint["state_dict"], atol=0, rtol=0
        )
        assert (model.training["steps"], b"subjects.csv" in path.read_bytes()) == (step, False)
    assert (checkpoint["transmorph_version"], checkpoint["config"]["optimizer"]["lr"]) == (tm.__version__, 3e-3)
    actual, expected = (tm.register(*images, stages="model", model=model) for model in (tmp_path / LAST, path))
    torch.testing.assert_close(actual.warped.data, expected.warped.data, atol=0, rtol=0)


def test_kill_during_save_keeps_previous_checkpoint(tmp_path, slices, monkeypatch):
    def save_partially(content, file, save=torch.save):
        save(content, file)
        if content["global_step"] == 4:
            file.truncate(100)
            raise SimulatedKill

    monkeypatch.setattr(torch, "save", save_partially)
    with pytest.raises(SimulatedKill):
        train_model(tmp_path, slices, *OPTIONS)
    assert torch.load(tmp_path / LAST)["global_step"] == 3


def test_corrupt_or_executable_checkpoint_is_rejected(tmp_path, slices):
    class ExecutablePayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = tmp_path / LAST
    file.parent.mkdir()
    torch.save({"identity": ExecutablePayload()}, file)
    for content in (complete_bytes := file.read_bytes(), complete_bytes[:200], b"", b"some text"):
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"last.ckpt: this file is corrupt"):
            train_model(tmp_path, slices)
        with pytest.raises(InputError, match=r"last.ckpt: not a usable .* corrupt"):
            TrainedModel.load(file)
    assert not (tmp_path / "ran").exists()


def test_locked_directory_is_rejected(tmp_path, slices, monkeypatch):
    monkeypatch.setattr(run_directory, "_LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another run holds the lock"):
        train_model(tmp_path, slices)
