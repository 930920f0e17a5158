import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import transmorph as tm
from tests.helpers.models import VARIANT_OPTIONS, create_perturbed_model
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_random_tensor
from transmorph.errors import InputError
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.custom import CustomNetworkAdapter
from transmorph.networks.transmorph.network import TransMorph


@pytest.fixture
def path(tmp_path):
    create_perturbed_model().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_load_restores_model_from_file_or_directory(path):
    original, pair = create_perturbed_model(), create_random_tensor(2, 1, 1, 9, 12, 10)
    for source in (path, str(path), path.parent):
        loaded = TrainedModel.load(source)
        assert (loaded.preprocessing, loaded.training) == (original.preprocessing, original.training)
        assert loaded.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
        assert torch.equal(loaded.network(*pair).displacement, original.network(*pair).displacement)
    assert not tm.load_model(path).training


@pytest.mark.parametrize("name", VARIANT_OPTIONS)
def test_load_restores_spacing_of_every_variant(tmp_path, name):
    original, pair = create_perturbed_model(2, name), create_random_tensor(2, 1, 1, 19, 26)
    original.network.set_spacing(original.preprocessing.spacing)
    original.save(tmp_path / "model.safetensors")
    assert torch.equal(tm.load_model(tmp_path)(*pair).displacement, original.network(*pair).displacement)


class CustomNetwork(torch.nn.Module):
    def __init__(self, kernel_size=3, out_channels=3):
        super().__init__()
        self.layer = torch.nn.Conv3d(2, out_channels, kernel_size, padding="same")
        self.tied = self.layer

    def forward(self, fixed, moving):
        return self.layer(torch.cat((fixed, moving), 1))


def test_load_model_fills_custom_module_usable_by_register(path):
    original = TrainedModel(CustomNetworkAdapter(CustomNetwork(), 3), create_perturbed_model().preprocessing)
    original.save(path)
    module, images = (
        CustomNetwork(),
        [create_head_phantom(create_axis_aligned_grid((14, 16, 12)), seed)[0] for seed in (1, 2)],
    )
    assert tm.load_model(path, network=module) is module
    assert not module.training
    expected, actual = (tm.register(*images, stages="model", model=model).transform for model in (original, module))
    assert expected.shift_on(images[0].grid).abs().mean() > 0.05
    assert torch.equal(actual.shift_on(images[0].grid), expected.shift_on(images[0].grid))


def test_load_model_rejects_missing_or_mismatched_custom_network(path):
    TrainedModel(CustomNetworkAdapter(CustomNetwork(), 3), create_perturbed_model().preprocessing).save(path)
    for network, message in (
        (None, r"'CustomNetwork'.*network=\.\.\."),
        (CustomNetwork(5), "this CustomNetwork, first at layer"),
        (CustomNetwork, r"MyNet\(\)"),
    ):
        with pytest.raises(InputError, match=message):
            tm.load_model(path, network)
    with pytest.raises(InputError, match=r"CustomNetwork must return .* \(1, 3, 4, 5, 6\), not \(1, 2, 4, 5, 6\)"):
        CustomNetworkAdapter(CustomNetwork(out_channels=2), 3)(*create_random_tensor(2, 1, 1, 4, 5, 6))


def test_save_treats_subclass_as_custom_network(path):
    model = create_perturbed_model()
    model.network.__class__ = type("Subclass", (TransMorph,), {})
    model.save(path)
    with pytest.raises(InputError, match="'Subclass'"):
        TrainedModel.load(path)
    assert tm.load_model(path, model.network) is model.network


def test_save_is_independent_of_memory_format(path):
    model, expected = create_perturbed_model(), path.read_bytes()
    model.network.backbone.decoder.to(memory_format=torch.channels_last_3d)
    model.save(path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-10]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path: torch.save({"weight": torch.ones(3)}, path),
        lambda path: safetensors.torch.save_file({"weight": torch.ones(3)}, path),
        lambda path: safetensors.torch.save_file({"weight": torch.ones(3)}, path, {"transmorph": "{"}),
        lambda path: safetensors.torch.save_file({"weight": torch.ones(3)}, path, {"transmorph": "[]"}),
    ],
)
def test_load_rejects_corrupt_or_unrelated_file_in_one_line(path, corrupt):
    corrupt(path)
    with pytest.raises(InputError, match=r"\A.*model.safetensors: not a usable transmorph model \(.+\)\. Pass .*\Z"):
        TrainedModel.load(path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda metadata, weights: metadata.update(format_version=2), "Upgrade"),
        (lambda metadata, weights: metadata.update(architecture="collections.Counter"), "unknown network"),
        (lambda metadata, weights: metadata.pop("preprocessing"), "lacks 'preprocessing'"),
        (lambda metadata, weights: metadata["arguments"].update(embed_dim=16), "do not match"),
        (lambda metadata, weights: metadata["preprocessing"].update(spacing=[1, 1], orientation="RA"), "do not match"),
        (lambda metadata, weights: metadata["preprocessing"].update(intensity_range=[1, 1]), "intensity range"),
        (lambda metadata, weights: weights.popitem(), "do not match"),
        (lambda metadata, weights: next(iter(weights.values())).fill_(torch.nan), "not finite"),
    ],
)
def test_load_rejects_invalid_metadata_or_weights(path, corrupt, message):
    with safetensors.safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["transmorph"])
    weights = create_perturbed_model().network.state_dict()
    corrupt(metadata, weights)
    path.write_bytes(
        safetensors.torch.save(
            {name: weight.contiguous() for name, weight in weights.items()}, {"transmorph": json.dumps(metadata)}
        )
    )
    with pytest.raises(InputError, match=message):
        TrainedModel.load(path)


def test_load_rejects_unknown_source(tmp_path):
    for source in ("brian", tmp_path):
        with pytest.raises(InputError, match="no such model"):
            TrainedModel.load(source)
    with pytest.raises(InputError, match="not as a TransMorph"):
        TrainedModel.load(create_perturbed_model().network)


def test_format_1_model_reproduces_stored_points():
    """The file comes from 200 training steps on phantoms. A failure here means that users' models break too."""
    model_path = Path(__file__).parents[2] / "data" / "format_1.safetensors"
    points, expected = np.hsplit(np.loadtxt(model_path.with_suffix(".txt")), 2)
    fixed, moving = (create_head_phantom(create_axis_aligned_grid((14, 16, 12)), seed)[0] for seed in (1, 2))
    actual = tm.register(fixed, moving, stages="model", model=model_path, device="cpu").transform
    assert np.abs(expected - points).mean() > 0.3
    np.testing.assert_allclose(actual.map_points(points), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("file_name", "source", "message"),
    [
        ("dsc0.744.pth.tar", "dsc0.744.pth.tar", "transmorph convert"),
        ("resume.ckpt", "", "has not finished"),
        ("resume.ckpt", "resume.ckpt", "has not finished"),
        ("sweep.csv", "", "a job's directory"),
    ],
)
def test_load_names_remedy_for_checkpoint_unfinished_run_or_sweep(tmp_path, file_name, source, message):
    torch.save({"state_dict": {}}, tmp_path / file_name)
    with pytest.raises(InputError, match=message):
        TrainedModel.load(tmp_path / source)
