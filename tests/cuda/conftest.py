import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tests.cuda.simulated_gpu import DEVICE, SimulatedGPU
from transmorph.ops.kernels import plain_forms, select_kernels


class CudaContext:
    """Used as `with gpu() as device`, in which `gpu.record_synchronizations(function)` lists host synchronizations."""

    is_real = True

    @contextmanager
    def __call__(self):
        with select_kernels("triton"):
            yield torch.device("cuda", 0)

    def record_synchronizations(self, function):
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [
            f"{record.filename}:{record.lineno}"
            for record in records
            if "called a synchronizing" in str(record.message)
        ]


class SimulatedContext:
    """The same interface on a simulated GPU, which runs the reference implementations on the CPU."""

    is_real = False

    @contextmanager
    def __call__(self):
        with pytest.MonkeyPatch.context() as patch, plain_forms(), SimulatedGPU() as self.mode:
            patch.setattr(torch.cuda, "device_count", lambda: DEVICE.index + 1)
            patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**36, 2**36))
            patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
            patch.setattr(torch.cuda, "get_rng_state", lambda device: None)
            patch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
            stream = SimpleNamespace(synchronize=lambda: self.mode.synchronizations.append("synchronize"))
            patch.setattr(torch.cuda, "current_stream", lambda device: stream)
            patch.setattr(torch.accelerator, "is_available", lambda: False)
            patch.setattr(
                torch, "autocast", lambda device_type, *args, **options: torch.amp.autocast("cpu", *args, **options)
            )
            is_autocast_enabled = torch.is_autocast_enabled
            patch.setattr(torch, "is_autocast_enabled", lambda device_type="cpu": is_autocast_enabled("cpu"))
            yield DEVICE

    def record_synchronizations(self, function):
        self.mode.synchronizations.clear()
        function()
        return list(self.mode.synchronizations)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda), "simulated"])
def gpu(request, monkeypatch):
    # TF32 convolutions have 1000 times the rounding error of float32, which would hide real differences.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return CudaContext() if request.param == "cuda" else SimulatedContext()
