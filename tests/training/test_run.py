"""Complete training runs."""

import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import Timer
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import transmorph as tm
from tests.helpers.phantoms import replace_data
from tests.helpers.training import (
    SLICE_SHAPE,
    compose_train_config,
    create_subject,
    read_logged_metric,
    train_model,
    write_subjects,
)
from transmorph.errors import InputError, TrainingError
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.io.images import write_image
from transmorph.losses import MSE
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.training.data.training_data import TrainingData
from transmorph.training.module import RegistrationModule


def set_step_hook(monkeypatch, action):
    monkeypatch.setattr(RegistrationModule, "on_after_backward", action)


def test_unsupervised_training_improves_dice_and_writes_logs(tmp_path, slices):
    # With one pair per step, the gain depends too much on the seed.
    options = ("steps=150", "validation.times=3", "optimizer.lr=1e-2", "loss.diffusion=0.3", "data.batch_size=3")
    model = train_model(tmp_path, slices, *options)
    (fixed, fixed_labels), (moving, moving_labels) = create_subject(20, SLICE_SHAPE), create_subject(21, SLICE_SHAPE)
    transform = tm.register(fixed, moving, stages="model", model=model, device="cpu").transform
    warped = tm.resample(moving_labels, fixed.grid, transform, labels=True)
    assert (
        compute_mean_dice(fixed_labels.data, warped.data)
        > compute_mean_dice(fixed_labels.data, moving_labels.data) + 0.1
    )

    dice, training_info = read_logged_metric(tmp_path, "val/dice"), TrainedModel.load(model).training
    assert list(dice) == [50, 100, 150]
    assert list(read_logged_metric(tmp_path, "train/loss")) == list(range(10, 151, 10))
    assert (training_info["steps"], training_info["scans"], training_info["kept"]["val/dice"]) == (
        150,
        6,
        pytest.approx(max(dice.values())),
    )
    events = EventAccumulator(str(tmp_path / "logs" / "version_0")).Reload()
    assert {"train/loss", "train/rate", "val/dice"} <= set(events.Tags()["scalars"])
    assert sorted(tag.split("/")[0] for tag in events.Tags()["images"]) == ["train", "val"]
    assert OmegaConf.load(tmp_path / "logs" / "version_0" / "settings.yaml").steps == 150
    assert b"image.nii" not in model.read_bytes()


def test_best_validation_weights_are_kept(tmp_path, slices, monkeypatch):
    def corrupt(module):
        if module.global_step == 1:
            for weight in module.network.parameters():
                weight.data += 1

    set_step_hook(monkeypatch, corrupt)
    model = TrainedModel.load(train_model(tmp_path, slices, "validation.times=2"))
    assert model.training["kept"]["step"] == 1
    assert torch.cat([weight.flatten() for weight in model.network.parameters()]).mean() < 0.5


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded")
def test_seed_determines_model_regardless_of_workers(tmp_path):
    # Large enough for PyTorch to use several threads, which a loader worker does not.
    manifest = f"data.subjects={write_subjects(tmp_path, (35, 37, 33), ['train'] * 2)}"
    options = (manifest, "threads=2", "augment.gamma=0.3", "augment.degrees=5", "++network.passes=[3]")
    first, repeated, other = (
        train_model(tmp_path / str(index), *options, "++network.drop_path=0.3", override).read_bytes()
        for index, override in enumerate(("data.workers=0", "data.workers=1", "seed=1"))
    )
    assert first == repeated
    assert first != other


@pytest.mark.parametrize("limit", [("steps=20",), ("steps=null", "minutes=1"), ("steps=999", "minutes=1")])
def test_learning_rate_follows_budget(tmp_path, slices, monkeypatch, limit):
    rates = []
    set_step_hook(monkeypatch, lambda module: rates.append(module.trainer.optimizers[0].param_groups[0]["lr"]))
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_: 3.0 * len(rates))
    train_model(tmp_path, slices, *limit, "optimizer.lr=1e-3", "scheduler.power=1", "scheduler.warmup=0.2")
    spent_fractions = (torch.arange(20) + 0.5) / 20
    torch.testing.assert_close(
        torch.tensor(rates), 1e-3 * (spent_fractions / 0.2).clamp(max=1) * (1 - spent_fractions), atol=2e-4, rtol=0
    )
    assert rates[-1] < 1e-4


def test_epochs_are_converted_to_steps(tmp_path, slices):
    model = train_model(tmp_path, slices, "steps=null", "epochs=2", "data.batch_size=3", "validation.pairs=0")
    assert TrainedModel.load(model).training["steps"] == 4


@pytest.mark.parametrize("fixture_name", ["volumes", "slices"])
def test_bf16_loss_matches_float32(tmp_path, request, fixture_name):
    options = [request.getfixturevalue(fixture_name), "data.batch_size=2", "loss.dice=1", "trainer.gradient_clip_val=1"]
    for precision in ("32-true", "bf16-mixed"):
        model = train_model(tmp_path / precision, *options, "augment.strip=0.5", f"precision={precision}")
    assert read_logged_metric(tmp_path / "bf16-mixed", "val/loss") == pytest.approx(
        read_logged_metric(tmp_path / "32-true", "val/loss"), 0.02
    )
    assert {weight.dtype for weight in tm.load_model(model).parameters()} == {torch.float32}


def test_model_is_invariant_to_label_ids(tmp_path, volumes):
    def modify_subject(index, image, labels):
        return image, replace_data(labels, torch.tensor([0, 7, 614454277, 614454278]).int()[labels.data.long()])

    large_id_manifest = write_subjects(tmp_path, splits=["train"] * 3 + ["val"], modify_subject=modify_subject)
    models = [
        train_model(tmp_path / str(index), data_override, "loss.dice=1")
        for index, data_override in enumerate((volumes, f"data.subjects={large_id_manifest}"))
    ]
    assert models[0].read_bytes() == models[1].read_bytes()


def test_dice_loss_handles_hundreds_of_labels(tmp_path):
    def modify_subject(index, image, labels):
        return image, replace_data(labels, torch.arange(labels.grid.voxel_count).int().view_as(labels.data) // 2)

    train_model(
        tmp_path, f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE, modify_subject=modify_subject)}", "loss.dice=1"
    )
    # Each label has 2 voxels, against a smoothing of 20.
    assert read_logged_metric(tmp_path, "train/dice_loss")[2] == pytest.approx(1 - 4 / 24, abs=0.03)


@pytest.mark.parametrize("name", ["mi", "mind", "mse"])
def test_similarity_trains(tmp_path, slices, name):
    train_model(tmp_path, slices, f"similarity={name}")
    assert read_logged_metric(tmp_path, "train/diffusion")[2] > 0


@pytest.mark.parametrize("size", ["tiny", "small", "large"])
def test_network_size_has_config(slices, size):
    assert (
        compose_train_config(slices, f"network=transmorph-{size}", base_overrides=[]).network["name"]
        == f"transmorph-{size}"
    )


@pytest.mark.parametrize("steps", [1, 3, 500])
def test_divergence_raises_and_writes_no_model(tmp_path, slices, steps):
    with pytest.raises(TrainingError, match=r"NaN at step [12]: the network diverged. Lower optimizer.lr"):
        train_model(tmp_path, slices, "optimizer.lr=1e30", f"steps={steps}")
    assert not (tmp_path / "model.safetensors").exists()


def test_nan_loss_term_is_named_in_error(tmp_path, slices, monkeypatch):
    monkeypatch.setattr(MSE, "measure", lambda self, fixed, warped, weight: warped.mean() * torch.nan)
    with pytest.raises(TrainingError, match="step 1: 'similarity' is not finite"):
        train_model(tmp_path, slices, "similarity=mse")


@pytest.mark.parametrize(
    ("signal_number", "expected_error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, TrainingError)]
)
def test_signal_raises_and_keeps_existing_model(tmp_path, slices, monkeypatch, signal_number, expected_error):
    (tmp_path / "model.safetensors").write_text("earlier")
    set_step_hook(monkeypatch, lambda module: os.kill(os.getpid(), signal_number))
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job starts with it ignored.
    try:
        with pytest.raises(expected_error):
            train_model(tmp_path, slices, "steps=50", "overwrite=true")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (tmp_path / "model.safetensors").read_text() == "earlier"


def test_existing_model_is_replaced_only_with_overwrite(tmp_path, slices):
    first = train_model(tmp_path, slices).read_bytes()
    with pytest.raises(InputError, match="overwrite=true"):
        train_model(tmp_path, slices)
    assert train_model(tmp_path, slices, "overwrite=true", "seed=1").read_bytes() != first
    assert sorted(path.name for path in (tmp_path / "logs").glob("version*")) == ["version_0", "version_1"]


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("1_image.nii", lambda path: path.unlink(), "no such file"),
        ("1_image.nii", lambda path: path.write_bytes(path.read_bytes()[:900]), "shorter than"),
        ("2_image.nii", lambda path: write_image(create_subject(0, SLICE_SHAPE)[0], path), "is 2-D"),
        (
            "2_image.nii",
            lambda path: write_image(replace_data(image := create_subject(0)[0], 0 * image.data), path),
            "blank",
        ),
        ("2_labels.nii", lambda path: write_image(create_subject(0)[0], path), "must contain integers"),
    ],
)
def test_invalid_file_is_reported_before_alignment(tmp_path, monkeypatch, name, corrupt, message):
    manifest = write_subjects(tmp_path)
    corrupt(tmp_path / name)
    monkeypatch.delattr(TrainingData, "_align_pair")
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        train_model(tmp_path / "out", f"data.subjects={manifest}")
