import contextlib
import json

import pytest
import torch
from torch.overrides import TorchFunctionMode

from transmorph.errors import InputError
from transmorph.networks.options import BackboneOptions
from transmorph.networks.registry import create_network
from transmorph.networks.transmorph.backbone import Backbone
from transmorph.ops.cpu import conv_slabs
from transmorph.ops.kernels import plain_forms

NARROW_OPTIONS = {"embed_dim": 8, "depths": (2, 2), "heads": (2, 4), "window": 3, "head_channels": 4, "drop_path": 0}
HALF_RESOLUTION_OPTIONS = {"in_channels": 8, "half_resolution": True, "norm": "none", "padding": "replicate"}


def create_narrow_backbone(**options):
    torch.manual_seed(0)
    backbone = Backbone(BackboneOptions(**(NARROW_OPTIONS | options)))
    # The untrained head outputs nearly zero, which would pass any comparison.
    torch.nn.init.normal_(backbone.head.weight, std=0.1)
    return backbone


@pytest.mark.parametrize(
    ("name", "ndim", "parameter_count"),
    [
        ("transmorph", 3, 46_771_251),
        ("transmorph-tiny", 3, 244_527),
        ("transmorph-small", 3, 11_757_195),
        ("transmorph-large", 3, 108_343_907),
        ("transmorph", 2, 31_013_570),
    ],
)
def test_parameter_counts_match_paper(name, ndim, parameter_count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in create_network(name, ndim).parameters()) == parameter_count


@pytest.mark.parametrize("shape", [(33, 47, 20), (40, 48, 1), (1, 1, 1), (5, 3), (31, 18)])
@pytest.mark.parametrize("options", [{"depths": (2, 1, 1, 2), "heads": (1, 2, 2, 4)}, HALF_RESOLUTION_OPTIONS])
def test_backbone_preserves_spatial_shape(shape, options):
    backbone = create_narrow_backbone(ndim=len(shape), **options)
    field = backbone(torch.rand(2, backbone.options.in_channels, *shape))
    assert field.shape == (2, len(shape), *shape)
    field.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {},
        HALF_RESOLUTION_OPTIONS,
        {"transformer_skips": False, "conv_skips": False, "relative_bias": False, "patch_norm": False},
        {"position_embedding": "learned", "qkv_bias": True, "patch_size": 8},
        {"position_embedding": "sin", "patch_size": 2, "half_resolution": True, "depths": [2], "heads": [2]},
    ],
)
def test_backbone_gives_every_parameter_a_gradient(options):
    backbone = create_narrow_backbone(**options)
    backbone(torch.rand(1, backbone.options.in_channels, 17, 24, 20)).square().sum().backward()
    assert [
        name for name, parameter in backbone.named_parameters() if parameter.grad is None or not parameter.grad.any()
    ] == []


def test_backbone_passes_gradcheck():
    backbone = create_narrow_backbone().double()
    x = torch.rand(1, 2, 9, 14, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(backbone, x, eps=1e-7, fast_mode=True)


def test_backbone_treats_batch_samples_independently():
    backbone, x = create_narrow_backbone(), torch.rand(3, 2, 13, 30, 18)
    torch.testing.assert_close(backbone(x), torch.cat([backbone(sample[None]) for sample in x]), atol=1e-4, rtol=0)


def test_backbone_trains_after_inference_mode():
    backbone, x = create_narrow_backbone(), torch.rand(1, 2, 11, 29, 7)
    with torch.inference_mode():
        expected = backbone(x)
    field = backbone(x)
    field.sum().backward()
    torch.testing.assert_close(field, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, HALF_RESOLUTION_OPTIONS])
@pytest.mark.parametrize("kernel_context", [contextlib.nullcontext, plain_forms])
def test_backbone_returns_float32_under_autocast(options, kernel_context):
    backbone = create_narrow_backbone(**options)
    x = torch.rand(1, backbone.options.in_channels, 12, 20, 16)
    with kernel_context(), torch.autocast("cpu", torch.bfloat16):
        field = backbone(x)
    field.sum().backward()
    expected = backbone(x)
    torch.testing.assert_close(field, expected, atol=0.05 * expected.abs().max().item(), rtol=0)
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())


def test_drop_path_applies_only_in_training():
    backbone, x = create_narrow_backbone(ndim=2, drop_path=0.5), torch.rand(8, 2, 12, 20)
    assert not torch.equal(backbone(x), backbone(x))
    assert torch.equal(backbone.eval()(x), backbone(x))


def test_backbone_options_round_trip_through_json():
    options = BackboneOptions(**NARROW_OPTIONS, **HALF_RESOLUTION_OPTIONS)
    assert json.loads(json.dumps(options.to_dict())) == options.to_dict()
    assert BackboneOptions(**options.to_dict()) == options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "batch"}, "'instance', 'none'"),
        ({"ndim": 4}, "ndim=4"),
        ({"conv_skips": "no"}, "conv_skips='no'"),
        ({"embed_dim": 0}, "embed_dim=0"),
        ({"depths": 2}, "list of positive integers"),
        ({"depths": [2, 2]}, "one entry per stage"),
        ({"heads": [5, 4, 8, 8]}, "must be divisors"),
        ({"window": [4, 4]}, "must be 3 integers"),
        ({"drop_path": 1}, "below 1"),
    ],
)
def test_backbone_options_reject_invalid_values(options, message):
    with pytest.raises(InputError, match=message):
        BackboneOptions(**options)


def test_backbone_rejects_wrong_input_shape():
    with pytest.raises(InputError, match=r"\(batch, 2, 3 spatial axes\), but got \(1, 2, 8, 8\)"):
        create_narrow_backbone()(torch.rand(1, 2, 8, 8))


@pytest.mark.parametrize("options", [{}, HALF_RESOLUTION_OPTIONS, {"conv_skips": False}, {"ndim": 2}])
def test_backbone_kernels_match_reference_implementation(options, monkeypatch):
    monkeypatch.setattr(conv_slabs, "SLAB_ELEMENT_COUNT", 3000)
    backbone = create_narrow_backbone(**options)
    x = torch.rand(2, backbone.options.in_channels, *(29, 18, 15)[: backbone.options.ndim])
    with plain_forms():
        expected = backbone(x)
    with torch.no_grad():
        torch.testing.assert_close(backbone(x), expected, atol=1e-4, rtol=0)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(field.square().mean(), list(backbone.parameters())) for field in (backbone(x), expected)
    )
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        # Rounding can flip the sign of a pre-activation near 0.
        assert (actual_gradient - expected_gradient).norm() < 1e-2 * expected_gradient.norm()


def test_export_and_compile_capture_full_graph():
    backbone, x = create_narrow_backbone(depths=[2], heads=[2]).eval(), torch.rand(1, 2, 17, 14, 9)
    exported = torch.export.export(backbone, (x,)).module()
    compiled = torch.compile(backbone, fullgraph=True, backend="eager")
    with torch.no_grad():
        for traced in (exported, compiled):
            torch.testing.assert_close(traced(x), backbone(x), atol=1e-4, rtol=0)


class DeviceRecorder(TorchFunctionMode):
    """Records the device type of every tensor that a PyTorch function returns."""

    def __init__(self):
        super().__init__()
        self.device_types = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self.device_types.add(output.device.type)
        return output


@pytest.mark.parametrize("options", [{"position_embedding": "sin"}, HALF_RESOLUTION_OPTIONS])
def test_backbone_creates_tensors_on_input_device(options):
    with torch.device("meta"):
        backbone, x = create_narrow_backbone(**options), torch.rand(1, options.get("in_channels", 2), 17, 14, 9)
    with DeviceRecorder() as recorder, torch.no_grad():
        assert backbone(x).device == x.device
    assert recorder.device_types == {"meta"}
