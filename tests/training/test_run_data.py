"""Training on several channels, and on a custom data module."""

import re
import warnings

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

import transmorph as tm
from tests.helpers.phantoms import replace_data
from tests.helpers.training import SLICE_SHAPE, TINY_OVERRIDES, create_pair_dataset, train_model, write_subjects
from transmorph.errors import InputWarning
from transmorph.networks.checkpoint.model import TrainedModel

CUSTOM_OVERRIDES = [f"data._target_={__name__}.RandomPairs", "data.spacing=2", "data.orientation=RA"]


def add_squared_channel(index, image, labels):
    return replace_data(image, torch.cat((image.data, image.data.square()))), labels


@pytest.mark.parametrize(
    "base_overrides", [TINY_OVERRIDES, ["experiment=quick", "steps=2", "device=cpu", "validation.times=1"]]
)
def test_multichannel_model_trains_and_registers(tmp_path, base_overrides):
    options = (
        f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE, modify_subject=add_squared_channel)}",
        "data.channels=2",
    )
    first, second = create_pair_dataset(*options)[0]["fixed"]
    assert (first - second).abs().mean() > 0.02  # Each channel has its own range.
    torch.testing.assert_close(first.square(), second, atol=0.1, rtol=0)
    model = train_model(tmp_path / "run", *options, "logger=none", base_overrides=base_overrides)
    assert tm.load_model(model).in_channels == 4
    paths = [tmp_path / f"{index}_image.nii" for index in range(2)]
    with warnings.catch_warnings(action="error", category=InputWarning):
        actual = tm.register(*paths, model=model, stages="model", device="cpu")
    channels = [
        [tm.Image(channel, image.grid) for channel in image.data.split(1)] for image in map(tm.read_image, paths)
    ]
    expected = tm.register(*channels, model=model, stages="model", device="cpu")
    torch.testing.assert_close(actual.warped.data[:1], expected.warped.data, atol=1e-3, rtol=1e-4)


class RandomPairs(LightningDataModule):
    def __init__(self, batch_size, pair_count=6, channel_count=1):
        super().__init__()
        images = torch.rand(pair_count, 2, channel_count, 12, 10)
        self.batch_size, self.pairs = batch_size, [{"fixed": fixed, "moving": moving} for fixed, moving in images]

    def train_dataloader(self):
        return DataLoader(self.pairs, self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.pairs[:2])


def test_custom_data_module_receives_its_options_and_sets_the_epoch_length(tmp_path):
    options = ["data.batch_size=2", "+data.pair_count=4", "steps=null", "epochs=3", "logger=none"]
    model = TrainedModel.load(train_model(tmp_path, *CUSTOM_OVERRIDES, *options))
    assert (model.preprocessing.spacing, model.preprocessing.orientation, model.training["steps"]) == ((2, 2), "RA", 6)
    assert "val/correlation" in model.training["kept"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.spacing=null", "data.spacing=1 data.orientation=RA"),
        ("+data.channel_count=3", "Set data.channels=3"),
        ("+data.pair_cont=3", "pair_cont"),
        ("loss.dice=1", "loss.dice needs fixed_labels and moving_labels"),
        ("data._target_=torch.nn.Identity", "is not a LightningDataModule"),
    ],
)
def test_invalid_custom_data_is_rejected(tmp_path, override, message):
    with pytest.raises(tm.InputError, match=re.escape(message)):
        train_model(tmp_path / "run", *CUSTOM_OVERRIDES, override)
    assert not (tmp_path / "run").exists()
