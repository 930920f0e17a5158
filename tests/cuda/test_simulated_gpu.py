"""The simulated GPU raises the device errors that CUDA raises."""

import pytest
import torch

from tests.cuda.simulated_gpu import DEVICE, SimulatedGPU


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat((x * 2, torch.arange(3.0))),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x[1:].numpy(),
        lambda x: x.cpu() * x,
        lambda x: torch.nn.Linear(3, 3)(x),
    ],
)
def test_simulated_gpu_rejects_mixed_devices(invalid_operation):
    with SimulatedGPU(), pytest.raises((RuntimeError, TypeError), match=r"on .*the GPU"):
        invalid_operation(torch.ones(3, device=DEVICE))


def test_simulated_gpu_accepts_valid_cross_device_operations():
    with SimulatedGPU():
        source = torch.ones(3)
        x = torch.nn.Linear(3, 3).to(DEVICE)(source.to(DEVICE)) * torch.tensor(0.0)
        x = x[torch.arange(3)] + x.new_tensor([1, 2, 3]) + source.to(x)
        assert (x.device, source.device.type) == (DEVICE, "cpu")
        assert x.detach().cpu().numpy().tolist() == [2, 3, 4]
