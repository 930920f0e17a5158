"""timm encoders. No test downloads: the pretrained weights are a local stand-in."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

import transmorph as tm
from tests.helpers.phantoms import create_random_tensor
from transmorph.networks.memory import memory_need

RESNET = "test_resnet.r160_in1k"  # A ResNet of 0.5 M parameters.


@pytest.fixture(autouse=True)
def empty_offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize(("name", "encoder"), [("diff", RESNET), ("transmorph", "swin_tiny_patch4_window7_224")])
def test_every_weight_trains_on_odd_sizes(name, encoder):
    network = tm.create_network(name, 2, encoder=f"timm:{encoder}")
    displacement = network(*create_random_tensor(2, 1, 1, 21, 70)).displacement
    assert displacement.shape == (1, 2, 21, 70)
    displacement.sum().backward()
    assert all(weight.grad is not None for weight in network.backbone.parameters())
    assert memory_need(network, (21, 70)) is None


def test_pretrained_encoder_is_saved_and_loads_without_download(tmp_path):
    options = {"encoder": f"timm:{RESNET}", "pretrained": True}
    with pytest.raises(tm.InputError, match="cannot be downloaded"):
        tm.create_network("half", 2, **options)
    repository, published = tmp_path / f"models--timm--{RESNET}", timm.create_model(RESNET)
    weights_path = repository / "snapshots" / ("a" * 40) / "model.safetensors"
    weights_path.parent.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    safetensors.torch.save_file(published.state_dict(), weights_path)

    network, pair = tm.create_network("half", 2, **options).eval(), create_random_tensor(2, 1, 1, 40, 33)
    assert torch.equal(network.backbone.encoder.model.layer2[0].conv1.weight, published.layer2[0].conv1.weight)
    path = tm.save_model(network, tmp_path / "m.safetensors", spacing=1, orientation="RA")
    weights_path.unlink()
    assert torch.equal(tm.load_model(path)(*pair).displacement, network(*pair).displacement)

    with safetensors.safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["transmorph"])
    metadata["arguments"]["pretrained"] = True
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, {"transmorph": json.dumps(metadata)})
    with pytest.raises(tm.InputError, match="requests a download"):
        tm.load_model(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("half", {"encoder": "timm:hf-hub:lab/model"}, "timm:NAME"),
        ("half", {"encoder": "resnet18"}, "timm:NAME"),
        ("half", {"encoder": "timm:resnet18", "ndim": 3}, "for 2-D images"),
        ("half", {"encoder": "timm:resnet1"}, "list_models"),
        ("half", {"encoder": "timm:resnet18.unknown"}, "Invalid pretrained tag"),
        ("half", {"encoder": "timm:test_vit"}, "such as timm:resnet18"),
        ("half", {"pretrained": True}, "unless encoder is timm"),
        ("pyramid", {"encoder": "timm:resnet18"}, "encoder"),
        ("tvf", {"encoder": "timm:resnet18"}, "except in transmorph"),
    ],
)
def test_invalid_encoder_is_rejected(name, options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.create_network(name, **{"ndim": 2} | options)
