"""`RegistrationModule` under a user's own `Trainer`."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import transmorph as tm
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.training import module as module_source
from transmorph.training.validation import describe_scores

pytestmark = pytest.mark.filterwarnings("ignore:.*many workers", "ignore:.*LeafSpec", "ignore:.*no `val_dataloader`")


class Translation(nn.Module):
    """Predicts one learned translation for every pair."""

    capturable = True

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(2))

    def forward(self, fixed, moving):
        return self.offset.view(1, 2, 1, 1).expand(len(fixed), 2, *fixed.shape[2:])


def create_pair(center, length=20):
    """Return a Gaussian blob, and the same blob 2 voxels further along the first axis."""
    rows, columns = torch.meshgrid(torch.arange(float(length)), torch.arange(17.0), indexing="ij")
    fixed, moving = (torch.exp(-((rows - row) ** 2 + (columns - 8) ** 2) / 12)[None] for row in (center, center + 2))
    return {"fixed": fixed, "moving": moving, "name": "ignored"}


def fit(module, pairs, validation_pairs=None, batch_size=1, **options):
    defaults = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator="cpu", **defaults | options)
    trainer.fit(module, DataLoader(pairs, batch_size), validation_pairs and DataLoader(validation_pairs, 2))
    return trainer


def test_list_of_dicts_trains_with_early_stopping_and_checkpoint(tmp_path):
    pairs = [create_pair(center) for center in (7, 8, 9)]
    labelled = [pair | {f"{role}_labels": pair[role] > 0.5 for role in ("fixed", "moving")} for pair in pairs]
    module = tm.RegistrationModule(Translation(), tm.losses.MSE(), lr=0.3, spacing=(1, 2), orientation="ra")
    best = ModelCheckpoint(tmp_path, monitor="val/loss")
    callbacks = [EarlyStopping("val/dice", mode="max"), best]
    trainer = fit(module, pairs, labelled, max_epochs=30, callbacks=callbacks, enable_checkpointing=True)
    assert trainer.current_epoch < 15
    masks = labelled[0]["fixed_labels"], labelled[0]["moving_labels"]
    assert module.scores["val/initial_dice"] == pytest.approx(float((masks[0] & masks[1]).sum() / masks[0].sum()))
    model = TrainedModel.load(best.best_model_path, Translation())
    assert model.training["kept"]["val/dice"] == 1
    torch.testing.assert_close(model.network.module.offset.data, torch.tensor([2.0, 0]), atol=0.3, rtol=0)
    assert (model.preprocessing.spacing, model.preprocessing.orientation) == ((1, 2), "RA")


def test_accumulated_gradients_equal_larger_batch():
    pairs, offsets = [create_pair(center) for center in (5, 7, 9, 11)], []
    for options in ({"batch_size": 2}, {"accumulate_grad_batches": 2}):
        module = tm.RegistrationModule(Translation(), tm.losses.MSE(), optimizer=torch.optim.SGD, lr=10)
        fit(module, pairs, max_steps=4, **options)
        offsets.append(module.network.offset.data)
    assert offsets[0][0] > 0.1
    torch.testing.assert_close(*offsets)


def test_learning_rate_decays_over_max_epochs():
    rates = []
    callback = LambdaCallback(on_before_optimizer_step=lambda *hook: rates.append(hook[2].param_groups[0]["lr"]))
    fit(tm.RegistrationModule(Translation(), lr=1), [create_pair(7)] * 2, max_epochs=2, callbacks=callback)
    assert rates == pytest.approx([(1 - (step + 0.5) / 4) ** 0.9 for step in range(4)])


@pytest.mark.parametrize(("options", "graphed_count"), [({}, 4), ({"accumulate_grad_batches": 2}, 0)])
def test_graph_is_used_only_for_first_shape_and_without_accumulation(monkeypatch, options, graphed_count):
    """The control flow around a CUDA graph, with the graph's function run eagerly on the CPU."""
    pairs, calls = [create_pair(7), create_pair(8, length=22), create_pair(9)], []
    expected, actual = (tm.RegistrationModule(Translation(), lr=0.1) for _ in range(2))
    fit(expected, pairs, max_epochs=2, **options)
    monkeypatch.setattr(module_source, "can_use_graphs", lambda *arguments: True)
    monkeypatch.setattr(
        module_source,
        "GraphedFunction",
        lambda function, device: lambda *tensors: calls.append(0) or function(*tensors),
    )
    fit(actual, pairs, max_epochs=2, **options)
    assert len(calls) == graphed_count
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_data_module_provides_preprocessing_and_validation_can_precede_training(tmp_path, slices):
    datamodule = tm.RegistrationDataModule(slices.partition("=")[2], align=False)
    module = tm.RegistrationModule(tm.create_network("pyramid", ndim=2))
    trainer = Trainer(accelerator="cpu", max_steps=1, logger=False, default_root_dir=tmp_path)
    [scores] = trainer.validate(module, datamodule)
    assert scores["val/score"] == scores["val/dice"] > 0
    trainer.fit(module, datamodule)
    assert TrainedModel.load(trainer.checkpoint_callback.best_model_path).preprocessing == datamodule.preprocessing


@pytest.mark.parametrize(
    ("pair", "dice", "message"),
    [
        ((torch.ones(1, 9, 9),) * 2, 0, "a dict with the tensors 'fixed' and 'moving', not a list"),
        ({"image": torch.ones(1, 9, 9)}, 0, r"keys \['image'\]"),
        ({"fixed": torch.ones(1, 9, 9), "moving": torch.ones(1, 9, 8)}, 0, "must have one shape"),
        (create_pair(7), 1, "'dice_loss' needs 'fixed_labels'"),
    ],
)
def test_invalid_batch_is_rejected(pair, dice, message):
    with pytest.raises(tm.InputError, match=message):
        fit(tm.RegistrationModule(Translation(), dice=dice), [pair], max_steps=1)


def test_network_name_and_list_without_loader_are_rejected():
    with pytest.raises(tm.InputError, match=r"network='pyramid'.*tm\.create_network"):
        tm.RegistrationModule("pyramid")
    with pytest.raises(tm.InputError, match="a DataLoader of such dicts"):
        Trainer(max_steps=1, barebones=True).fit(tm.RegistrationModule(Translation()), [create_pair(7)])


def test_unscaled_images_warn_and_checkpoint_without_spacing_is_no_model(tmp_path):
    pair = create_pair(7)
    with pytest.warns(UserWarning, match="to 1000, but"):
        trainer = fit(tm.RegistrationModule(Translation()), [pair | {"fixed": 1000 * pair["fixed"]}], max_steps=1)
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(tm.InputError, match="a spacing and an orientation"):
        tm.load_model(tmp_path / "own.ckpt", Translation())


@pytest.mark.parametrize(
    ("name", "score", "is_better"),
    [("dice", 0.8, True), ("dice", 0.7301, False), ("dice", 0.7, False), ("tre_mm", 0.7, True), ("tre_mm", 0.8, False)],
)
def test_summary_says_when_model_is_no_better(name, score, is_better):
    text = describe_scores({"step": 5, f"val/{name}": score, f"val/initial_{name}": 0.73}, "the affine start")
    assert f"{score:.3f} at step 5, and 0.730 for the affine start." in text
    assert ("no better" in text) != is_better
