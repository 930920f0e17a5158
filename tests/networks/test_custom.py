"""User-defined networks: padding, construction by name, `register --network` and ONNX export."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional
from typer.testing import CliRunner

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_random_tensor
from transmorph.cli.main import app
from transmorph.networks.base import Network, Prediction
from transmorph.networks.custom import create_custom_network, wrap_network
from transmorph.training.network_factory import instantiate_custom_network


class UNet(torch.nn.Module):
    """Fails unless every axis length is a multiple of 4."""

    def __init__(self, ndim, width=3, name="unnamed"):
        super().__init__()
        convolution = torch.nn.Conv2d if ndim == 2 else torch.nn.Conv3d
        self.name, self.down, self.head = name, convolution(2, width, 4, 4), convolution(width + 2, ndim, 3, padding=1)

    def forward(self, fixed, moving):
        pair = torch.cat((fixed, moving), 1)
        return self.head(torch.cat((pair, functional.interpolate(self.down(pair), scale_factor=4)), 1))


UNET = f"{__name__}.UNet"


def test_undeclared_multiple_raises_input_error_with_remedy():
    with pytest.raises(tm.InputError, match=r"\AUNet failed on .*\(1, 1, 9, 14\).*size_multiple.*\Z"):
        wrap_network(UNet(2), 2)(*create_random_tensor(2, 1, 1, 9, 14))


@pytest.mark.parametrize("size_multiple", [0, 2.5, "4", True, [4], 2048])
def test_invalid_multiple_is_rejected(size_multiple):
    module = UNet(2)
    module.size_multiple = size_multiple
    with pytest.raises(tm.InputError, match="must be an integer from 1"):
        wrap_network(module, 2)


def test_network_subclass_is_padded_and_receives_overlap_and_spacing():
    class Subclass(Network):
        ndim, in_channels, size_multiple, diffeomorphic = 2, 2, (4, 8), True

        def set_spacing(self, spacing):
            self.spacing = spacing

        def forward(self, fixed, moving, overlap=None):
            assert overlap.shape[2:] == (12, 16) and overlap.sum() == 9 * 14
            field = torch.cat((fixed, moving), 1)
            return Prediction(field, (field[..., ::2, ::2],), field)

    network, pair = wrap_network(Subclass(), 2), create_random_tensor(2, 1, 1, 9, 14)
    network.set_spacing((1, 2))
    prediction, expected = network(*pair, torch.ones(1, 1, 9, 14)), torch.cat(tuple(pair), 1)
    torch.testing.assert_close(prediction[:3], (expected, (expected[..., ::2, ::2],), expected))
    assert network.diffeomorphic and network.module.spacing == (1, 2)


def test_recipe_options_do_not_reach_the_constructor():
    recipe = {"name": "half", "checkpointing": False, "embed_dim": 24}
    network = instantiate_custom_network(recipe | {"_target_": UNET, "width": 5, "size_multiple": 4}, 2)
    assert (network.name, network.down.out_channels, network.size_multiple) == ("unnamed", 5, 4)
    assert instantiate_custom_network({"_target_": UNET, "name": "mine"}, 2).name == "mine"
    with pytest.raises(tm.InputError, match="widht"):
        instantiate_custom_network(recipe | {"_target_": UNET, "widht": 5}, 2)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (f"{UNET}(width=len('ab'))", "literal arguments"),
        (f"{UNET}(", "literal arguments"),
        (f"{UNET}(widht=3)", "cannot be instantiated"),
        (f"{UNET}2", "cannot be imported"),
        ("fractions.Fraction", "not a torch.nn.Module"),
    ],
)
def test_invalid_class_expression_is_rejected(expression, message):
    with pytest.raises(tm.InputError, match=message):
        create_custom_network(expression, 2)


@pytest.fixture
def padded_module(tmp_path):
    torch.manual_seed(0)
    module = UNet(3, width=5)
    torch.nn.init.constant_(module.head.bias, 0.5)
    module.size_multiple = 4  # Only the file records it.
    tm.save_model(module, tmp_path / "model", spacing=2, orientation="RAS")
    return module


def test_register_command_runs_custom_network_on_odd_sizes(tmp_path, monkeypatch, padded_module):
    monkeypatch.chdir(tmp_path)
    grid = create_axis_aligned_grid((13, 15, 11))
    for seed in (1, 2):
        tm.write_image(create_head_phantom(grid, seed)[0], f"{seed}.nii")
    arguments = ["register", "1.nii", "2.nii", "--stages", "model", "--model", "model", "-o", "result"]
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert CliRunner().invoke(app, [*arguments, "--network", f"{UNET}(width=5)"], catch_exceptions=False).exit_code == 0
    expected = tm.register("1.nii", "2.nii", stages="model", model=tm.load_model("model", padded_module)).transform
    assert expected.shift_on(grid).abs().mean() > 0.05
    torch.testing.assert_close(tm.read_transform("result").shift_on(grid), expected.shift_on(grid), atol=1e-3, rtol=0)


def test_onnx_export_includes_padding(tmp_path, padded_module):
    path = tm.convert(tmp_path / "model", tmp_path / "m.onnx", network=f"{UNET}(width=5)", settings=["shape=5,6,8"])
    pair = create_random_tensor(2, 1, 1, 5, 6, 8).numpy()
    padded = np.pad(pair, [(0, 0)] * 3 + [(0, 3), (0, 2), (0, 0)], "edge")
    expected = padded_module(*torch.from_numpy(padded)).detach()[..., :5, :6, :]
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"fixed": pair[0], "moving": pair[1]})
    np.testing.assert_allclose(actual, expected, atol=1e-5)
