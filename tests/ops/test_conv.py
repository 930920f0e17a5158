import pytest
import torch
from torch.nn import functional

from transmorph.ops.conv import apply_activation, apply_convolution, downsample_2x, upsample_2x
from transmorph.ops.cpu import conv_slabs
from transmorph.ops.kernels import plain_forms

SIZES = [(9, 6, 11), (12, 7, 1), (1, 2, 3), (1, 1, 1)]


@pytest.fixture(params=[1, 3000, 2**21], ids=["thin slabs", "uneven slabs", "one slab"])
def slab_element_count(request, monkeypatch):
    monkeypatch.setattr(conv_slabs, "SLAB_ELEMENT_COUNT", request.param)


def create_leaf_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def assert_matches_reference(function, inputs, kernel_node_name):
    inputs = [tensor for tensor in inputs if tensor is not None]
    kernel_output = function()
    with plain_forms():
        reference_output = function()
    assert kernel_node_name in kernel_output.grad_fn.name()
    assert kernel_node_name not in reference_output.grad_fn.name()
    grad_output = create_leaf_tensor(*reference_output.shape).flip(0)
    results = [(out, *torch.autograd.grad(out, inputs, grad_output)) for out in (kernel_output, reference_output)]
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, atol=2e-5 * max(expected.abs().max().item(), 1), rtol=0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("padding", ["zeros", "replicate"])
@pytest.mark.parametrize(
    ("fine_channels", "coarse_channels", "out_channels"), [(2, 0, 5), (5, 0, 1), (3, 4, 2), (1, 1, 17), (0, 3, 4)]
)
def test_convolution_matches_reference(slab_element_count, size, padding, fine_channels, coarse_channels, out_channels):
    x = create_leaf_tensor(2, fine_channels, *size) if fine_channels else None
    coarse = create_leaf_tensor(2, coarse_channels, *[-(-length // 2) for length in size]) if coarse_channels else None
    weight, bias = (
        create_leaf_tensor(out_channels, coarse_channels + fine_channels, 3, 3, 3),
        create_leaf_tensor(out_channels) if padding == "replicate" else None,
    )
    assert_matches_reference(
        lambda: apply_convolution(x, weight, bias, padding, coarse, size),
        [x, weight, bias, coarse],
        "UpsampledConvolution" if coarse_channels else "SlabConvolution",
    )


@pytest.mark.parametrize("size", [*SIZES, (13, 8)])
def test_instance_norm_matches_reference(slab_element_count, size):
    x = create_leaf_tensor(2, 5, *size)
    assert_matches_reference(lambda: apply_activation(3 * x + 7, normalize=True), [x], "InstanceNormLeakyReLU")


def test_instance_norm_is_accurate_with_large_mean():
    x = create_leaf_tensor(1, 2, 90, 100, 110).detach() + 100
    expected = functional.leaky_relu(functional.instance_norm(x.double()))
    torch.testing.assert_close(apply_activation(x, normalize=True).double(), expected, atol=1e-4, rtol=0)


def test_replicate_padding_preserves_constant_image():
    constant = torch.ones(1, 1, 5, 4, 1)
    torch.testing.assert_close(upsample_2x(downsample_2x(constant, "replicate"), constant.shape[2:]), constant)
    torch.testing.assert_close(
        apply_convolution(constant, torch.ones(1, 1, 3, 3, 3), padding="replicate"), 27 * constant
    )


@pytest.mark.parametrize("out_channels", [3, 4])
def test_convolution_result_is_independent_of_overwrite(slab_element_count, out_channels):
    x, weight = create_leaf_tensor(2, 9, 6, 11, 3).detach().movedim(-1, 1), create_leaf_tensor(out_channels, 3, 3, 3, 3)
    expected = apply_convolution(x, weight, overwrite=True)  # The backward pass needs x, so it must be preserved.
    with torch.no_grad():
        torch.testing.assert_close(apply_convolution(x, weight, overwrite=True), expected)
