"""The paper's recipes, at a small size, and fine-tuning."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.learn2reg import write_dataset
from tests.helpers.phantoms import replace_data
from tests.helpers.training import (
    SLICE_SHAPE,
    compose_train_config,
    create_data_module,
    read_logged_metric,
    train_model,
    write_subjects,
)
from transmorph.errors import InputError
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.training.module import RegistrationModule

SMALL_OVERRIDES = ["++network.embed_dim=8", "++network.depths=[1,1]", "++network.heads=[2,2]", "++network.window=2"]


@pytest.mark.parametrize(
    ("recipe", "optimizer", "terms"),
    [
        ("ixi", "Adam", {"similarity": 1, "diffusion": 1}),
        ("oasis", "Adam", {"similarity": 1, "diffusion": 1, "dice_loss": 1}),
        ("ixi-diff", "Adamax", {"similarity": 1e4, "diffusion": 45, "kl": 1}),
        ("jhu", "Adam", {"similarity": 1, "diffusion": 0.02}),
        ("faces", "Adam", {"similarity": 1, "diffusion": 1}),
        ("paper-affine", "AdamW", None),
        ("quick", "Adam", None),
    ],
)
def test_recipe_trains_with_its_optimizer_and_weights(tmp_path, monkeypatch, request, recipe, optimizer, terms):
    data_override = request.getfixturevalue("slices" if recipe in ("faces", "paper-affine") else "volumes")
    options = [
        data_override,
        f"experiment={recipe}",
        *SMALL_OVERRIDES,
        "steps=3",
        "validation.times=1",
        "optimizer.lr=1e-2",
    ]
    options += [f"data.atlas={data_override.partition('=')[2].replace('subjects.csv', '3_image.nii')}"] * (
        "ixi" in recipe
    )
    optimizer_classes = set()
    monkeypatch.setattr(
        RegistrationModule,
        "on_after_backward",
        lambda module: optimizer_classes.add(type(module.trainer.optimizers[0])),
    )
    model = TrainedModel.load(
        train_model(tmp_path, *options, base_overrides=["device=cpu", "data.align=false", "precision=32-true"])
    )
    assert (model.training["steps"], [optimizer_class.__name__ for optimizer_class in optimizer_classes]) == (
        3,
        [optimizer],
    )
    assert read_logged_metric(tmp_path, "train/diffusion")[3] > 1e-9
    if terms:
        total = sum(weight * read_logged_metric(tmp_path, f"train/{name}")[3] for name, weight in terms.items())
        assert read_logged_metric(tmp_path, "train/loss")[3] == pytest.approx(total, rel=1e-5)


def test_defaults_match_paper():
    config = compose_train_config("data.subjects=unused", "experiment=ixi", base_overrides=[])
    assert config.optimizer == {"_target_": "torch.optim.Adam", "lr": 1e-4, "amsgrad": True, "weight_decay": 0}
    assert (config.scheduler["power"], config.scheduler["warmup"], config.trainer["gradient_clip_val"]) == (
        0.9,
        0,
        None,
    )
    assert (config.epochs, config.pairs_per_step, config.augment.flip) == (500, 1, 0.5)


@pytest.fixture(scope="module")
def pretrained_path(tmp_path_factory, slices):
    """A model with preprocessing like the authors': a spacing and orientation unlike the data's, and range [0, 1]."""
    path = train_model(tmp_path_factory.mktemp("pretrained"), slices, "++network.drop_path=0.3")
    replace(TrainedModel.load(path), preprocessing=NetworkPreprocessor((5, 6), "PL", (0, 1))).save(path)
    return path


def test_fine_tuning_uses_pretrained_network_and_preprocessing(tmp_path, slices, pretrained_path, monkeypatch):
    modes = []
    monkeypatch.setattr(RegistrationModule, "on_after_backward", lambda module: modes.append(module.network.training))
    options = (slices, f"init={pretrained_path}", "steps=2", "optimizer.lr=1e-6", "network.checkpointing=true")
    before, after = (
        TrainedModel.load(pretrained_path),
        TrainedModel.load(train_model(tmp_path, *options, base_overrides=["device=cpu", "data.align=false"])),
    )
    torch.testing.assert_close(after.network.state_dict(), before.network.state_dict(), atol=1e-5, rtol=0)
    assert any(
        not tuned_weight.equal(initial_weight)
        for tuned_weight, initial_weight in zip(after.network.parameters(), before.network.parameters(), strict=True)
    )
    assert (modes, after.network.arguments) == ([True] * 2, before.network.arguments | {"checkpointing": True})
    # These images reach about 1000, so the range [0, 1] would saturate them.
    assert after.preprocessing == NetworkPreprocessor((5, 6), "PL", None)
    assert after.training["init_sha256"] == before.sha256


def test_fine_tuning_keeps_compatible_range_and_applies_overrides(tmp_path, pretrained_path):
    manifest = write_subjects(
        tmp_path,
        SLICE_SHAPE,
        modify_subject=lambda index, image, labels: (replace_data(image, image.data / image.data.max()), labels),
    )
    model = TrainedModel.load(
        train_model(tmp_path, f"data.subjects={manifest}", f"init={pretrained_path.parent}", "data.spacing=[4]")
    )
    assert model.preprocessing == NetworkPreprocessor((4, 4), "PL", (0, 1))


def test_init_is_rejected_if_overwritten_or_incompatible(tmp_path, slices, volumes, pretrained_path):
    with pytest.raises(InputError, match="would replace this input"):
        train_model(pretrained_path.parent, slices, f"init={pretrained_path.parent}", "overwrite=true")
    with pytest.raises(InputError, match=r"takes 2-D images .* these images are 3-D"):
        train_model(tmp_path, volumes, f"init={pretrained_path}")


@pytest.mark.parametrize(("peak", "frame"), [(0.44, (26, 30)), (3000, (64, 64))])
def test_fine_tuning_keeps_imported_intensity_range_and_matching_shape(tmp_path, pretrained_path, peak, frame):
    manifest = write_subjects(
        tmp_path,
        SLICE_SHAPE,
        modify_subject=lambda index, image, labels: (replace_data(image, peak * image.data / image.data.max()), labels),
    )
    preprocessor = replace(
        create_data_module(compose_train_config(f"data.subjects={manifest}")).preprocessing,
        intensity_range=(0, 1),
        stray_peak=0.44,
    )
    replace(TrainedModel.load(pretrained_path), preprocessing=replace(preprocessor, frame=frame)).save(
        tmp_path / "imported.safetensors"
    )
    tuned = TrainedModel.load(
        train_model(tmp_path / "run", f"data.subjects={manifest}", f"init={tmp_path / 'imported.safetensors'}")
    )
    assert tuned.preprocessing == replace(preprocessor, frame=frame if frame == SLICE_SHAPE[:2] else None)


def test_unpaired_task_error_suggests_data_subjects(tmp_path):
    with pytest.raises(InputError, match=r"pass it as data\.subjects"):
        train_model(tmp_path / "run", f"data.pairs={write_dataset(tmp_path, training_paired_images=[])}")
