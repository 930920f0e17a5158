"""Each architecture matches its CPU result on a GPU: in float32 with gradients, and in bfloat16."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import transmorph as tm
from tests.cuda.cases import create_labels
from tests.cuda.compare import CPU, assert_matches_cpu
from tests.cuda.networks import ARCHITECTURE_NAMES, create_perturbed_network
from tests.helpers.phantoms import create_random_tensor
from transmorph.losses import LocalNCC
from transmorph.ops.filter import smooth_gaussian
from transmorph.runtime.precision import enable_inference_autocast
from transmorph.training.loss import CompositeLoss

VOLUME, SLICE = (13, 18, 11), (19, 26)
FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def create_images(shape, device):
    noise = create_random_tensor(2, 1, *(1,) * (3 - len(shape)), *shape)
    smoothed = smooth_gaussian(noise, (1, 1, 1)).view(2, 1, 1, *shape)
    return (6 * smoothed - 2.5).clamp(0, 1).to(device)


@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_network_loss_and_gradient_match_cpu(gpu, name):
    def compute_outputs(device):
        network, (fixed, moving) = create_perturbed_network(name).to(device), create_images(VOLUME, device)
        batch = {"fixed": fixed, "moving": moving, "loss_mask": (fixed > 0.1).float()}
        batch |= {"fixed_labels": create_labels(fixed), "moving_labels": create_labels(moving)}
        prediction = network(fixed, moving, batch["loss_mask"])
        loss = CompositeLoss(LocalNCC(), 1.0, 1.0)(batch, prediction)["loss"]
        gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
        return (
            prediction.displacement.detach(),
            loss.detach(),
            torch.cat([gradient.flatten() for gradient in gradients]),
        )

    assert_matches_cpu(gpu, compute_outputs, 1e-2)


@torch.no_grad()
def run_inference(network, shape, device):
    with enable_inference_autocast(device):
        return [network.to(device)(*create_images(shape, device)).displacement]


@pytest.mark.parametrize("shape", [VOLUME, SLICE])
@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_bfloat16_inference_matches_cpu(gpu, name, shape):
    assert_matches_cpu(
        gpu, lambda device: run_inference(create_perturbed_network(name, len(shape)), shape, device), 0.05
    )


@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_full_size_network_matches_cpu(gpu, name):
    if not gpu.is_real:
        pytest.skip("takes a minute without a GPU")
    assert_matches_cpu(
        gpu, lambda device: run_inference(create_perturbed_network(name, small=False), (64, 70, 48), device), 0.1
    )


def test_attention_is_fused_and_convolutions_are_channels_last_in_bfloat16(gpu, monkeypatch):
    """Use the head dimension and window size of the paper's network, which determine the eligible kernels."""
    network, conv_outputs = tm.create_network("transmorph", depths=[2], heads=[4], head_channels=4), []

    def record_convolution(x, *args, **options):
        out = torch.conv3d(x, *args, **options)
        conv_outputs.append((out.dtype, x.stride(1)))
        return out

    monkeypatch.setattr(torch.nn.functional, "conv3d", record_convolution)
    with gpu() as device, sdpa_kernel(FUSED_BACKENDS), nullcontext() if gpu.is_real else torch.no_grad():
        with enable_inference_autocast(device):  # The CPU's fused kernel has no gradient for the bias.
            displacement = network.to(device)(*create_images((4, 8, 4), device)).displacement
        if gpu.is_real:
            displacement.square().sum().backward()
    assert (set(conv_outputs), displacement.dtype) == ({(torch.bfloat16, 1)}, torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["transmorph-tiny", "pyramid"])
def test_compiled_network_matches_cpu(name):
    """Without a GPU, tracing is covered by the training test with compile=true."""
    network = create_perturbed_network(name)
    (expected,) = run_inference(network, VOLUME, CPU)
    network.compile()
    (actual,) = run_inference(network, VOLUME, torch.device("cuda"))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0.05 * expected.abs().max().item())
