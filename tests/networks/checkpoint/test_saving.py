"""`save_model`, the model card, and models on the Hub, which are read from a local cache only."""

import json
import sys
from dataclasses import replace

import huggingface_hub
import pytest
import safetensors.torch
import torch

import transmorph as tm
from tests.helpers.models import create_perturbed_model
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_random_tensor
from transmorph.networks.checkpoint.card import write_model_card
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.preprocessing.network_input import NetworkPreprocessor


class TwoChannelNetwork(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(4, 2, 3, padding=1)

    def forward(self, fixed, moving):
        return super().forward(torch.cat((fixed, moving), 1))


def test_saved_network_registers_like_the_original(tmp_path):
    model = create_perturbed_model()
    spacing, orientation = model.preprocessing.spacing, model.preprocessing.orientation
    path = tm.save_model(model.network, tmp_path / "new", spacing=spacing, orientation=orientation.lower())
    assert sorted(file.name for file in path.parent.iterdir()) == ["README.md", "model.safetensors"]
    images = [create_head_phantom(create_axis_aligned_grid((14, 16, 12)), seed)[0] for seed in (1, 2)]
    original = TrainedModel(model.network, NetworkPreprocessor(spacing, orientation))
    expected, actual = (
        tm.register(*images, stages="model", model=source).transform.shift_on(images[0].grid)
        for source in (original, path)
    )
    assert expected.abs().mean() > 0.01
    assert torch.equal(actual, expected)


def test_save_model_keeps_preprocessing_of_loaded_custom_network(tmp_path):
    network, pair = TwoChannelNetwork(), create_random_tensor(2, 1, 2, 5, 6)
    options = {"spacing": 2, "orientation": "PL", "intensity_range": (-100, 300), "channel_count": 2}
    first_path = tm.save_model(network, tmp_path / "first.safetensors", **options)
    second_path = tm.save_model(tm.load_model(first_path, TwoChannelNetwork()), tmp_path / "second.safetensors")
    model = TrainedModel.load(second_path, TwoChannelNetwork())
    assert model.preprocessing == NetworkPreprocessor((2, 2), "PL", (-100, 300))
    assert torch.equal(model.network(*pair).displacement, network(*pair))


def test_save_model_takes_network_and_preprocessing_from_registration_module(tmp_path):
    network = create_perturbed_model(2).network
    model = TrainedModel.load(tm.save_model(tm.RegistrationModule(network, spacing=(1, 2), orientation="PL"), tmp_path))
    assert model.preprocessing == NetworkPreprocessor((1, 2), "PL")
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spacing": None}, "needs the spacing and the orientation"),
        ({"spacing": (1, 1)}, "for each axis"),
        ({"spacing": "1 mm"}, "must be numbers"),
        ({"orientation": "RA"}, "takes 3-D images"),
        ({"channel_count": 2}, "of 1 channel"),
        ({"channel_count": 0}, "positive integer"),
        ({"path": "model.pt"}, "End the name in .safetensors"),
        ({"network": {}}, "not a dict"),
    ],
)
def test_save_model_rejects_invalid_arguments_without_output(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    valid = {"network": create_perturbed_model().network, "path": "model", "spacing": 1, "orientation": "RAS"}
    with pytest.raises(tm.InputError, match=message):
        tm.save_model(**valid | options)
    assert not list(tmp_path.iterdir())


def test_save_model_keeps_existing_file_if_weights_diverged(tmp_path):
    network = TwoChannelNetwork()
    path = tm.save_model(network, tmp_path, spacing=1, orientation="RA")
    expected = path.read_bytes()
    network.weight.data[0] = torch.nan
    with pytest.raises(tm.InputError, match="not finite"):
        tm.save_model(network, tmp_path, spacing=1, orientation="RA")
    assert path.read_bytes() == expected


def test_model_card_is_valid_and_never_replaces_a_foreign_readme(tmp_path):
    model, path = create_perturbed_model(), tmp_path / "README.md"
    write_model_card(model, tmp_path)
    write_model_card(replace(model, training={"kept": {"val/dice": 0.81234, "a|b`\n<i>": 1.0}}), tmp_path)
    card = huggingface_hub.ModelCard.load(path)
    assert card.data.library_name == "transmorph"
    assert "| `val/dice` | 0.8123 |\n| `a b <i>` | 1 |" in card.text
    path.write_text("My notes")
    write_model_card(model, tmp_path)
    assert path.read_text() == "My notes"


@pytest.fixture
def snapshot_directory(tmp_path, monkeypatch):
    """The files of `hf:lab/heart` in an offline cache, which has huggingface_hub's documented layout."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--lab--heart", "a" * 40
    (repository / "refs").mkdir(parents=True)
    for revision in ("main", "v1"):
        (repository / "refs" / revision).write_text(commit)
    return repository / "snapshots" / commit


def test_hub_model_loads_from_cache(snapshot_directory):
    create_perturbed_model().save(snapshot_directory / "model.safetensors")
    expected = TrainedModel.load(snapshot_directory).sha256
    for source in ("hf:lab/heart", "hf:lab/heart@v1", f"hf:lab/heart@{snapshot_directory.name}"):
        assert TrainedModel.load(source).sha256 == expected
    for source, message in {
        "hf:lab/lung": "not in the local cache",
        "hf:lab/heart@v2": "not in the local cache",
        "hf:heart": "expected hf:OWNER/NAME",
        "hf:lab/heart@../x": "expected hf:OWNER/NAME",
        "hf:lab/a--b": "download failed",
    }.items():
        with pytest.raises(tm.InputError, match=rf"\A.*{message}.*\Z"):
            tm.load_model(source)


def test_hub_model_never_imports_the_class_that_it_names(snapshot_directory, monkeypatch):
    path = tm.save_model(TwoChannelNetwork(), snapshot_directory, spacing=1, orientation="RA")
    (snapshot_directory / "shared_network.py").write_text("class Net: ...")
    monkeypatch.syspath_prepend(snapshot_directory)
    with safetensors.safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["transmorph"])
    for key in ("class", "architecture"):
        description = json.dumps(metadata | {"arguments": {}, key: "shared_network.Net"})
        safetensors.torch.save_file(TwoChannelNetwork().state_dict(), path, {"transmorph": description})
        with pytest.raises(tm.InputError, match=r"shared_network\.Net"):
            tm.load_model("hf:lab/heart")
    assert "shared_network" not in sys.modules
