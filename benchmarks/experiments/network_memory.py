"""Estimate the GPU memory of one training step, without a GPU.

    python -m benchmarks.experiments.network_memory [NETWORK ...]

The step runs in float32 on meta tensors, through the PyTorch reference implementations. The result is the peak size of
all live tensors: weights, gradients, AMSGrad's state, activations, and the local NCC and diffusion losses. Attention is
counted unfused, which overestimates it. The CUDA context, cuDNN's workspace and fragmentation are not counted.
"""

import sys
import weakref
from typing import Any

import torch

# PyTorch documents this class in "Extending PyTorch", but exports it from no other module. No other hook sees the
# tensors of the backward pass, and the profiler records no memory for meta tensors.
from torch.utils._python_dispatch import TorchDispatchMode

import transmorph as tm
from benchmarks.harness.tables import print_header, print_row
from transmorph.ops.kernels import plain_forms

SHAPES = ((160, 192, 224), (128, 128, 128), (96, 96, 96))


class PeakMemoryTracker(TorchDispatchMode):
    """A context manager that tracks the storage of every tensor that an operation returns.

    Args:
        excluded: existing tensors whose storage is not counted.

    Attributes:
        peak_bytes: the maximum total size of the storages that were alive at the same time.
    """

    def __init__(self, *excluded: torch.Tensor) -> None:
        super().__init__()
        self._live_bytes = {id(tensor.untyped_storage()): 0 for tensor in excluded}
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._track_storages(result)
        self.peak_bytes = max(self.peak_bytes, sum(self._live_bytes.values()))
        return result

    def _track_storages(self, value: object) -> None:
        if isinstance(value, tuple | list):
            for element in value:
                self._track_storages(element)
        elif isinstance(value, torch.Tensor) and id(storage := value.untyped_storage()) not in self._live_bytes:
            self._live_bytes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._live_bytes.pop, id(storage))


def _estimate_training_gb(name: str, shape: tuple[int, ...], checkpointing: bool) -> float:
    with PeakMemoryTracker() as tracker, torch.device("meta"):
        network = tm.create_network(name, checkpointing=checkpointing)
        optimizer_state = [torch.empty_like(weight) for weight in network.parameters() for _ in range(3)]
        fixed, moving = torch.empty(2, 1, 1, *shape)
        displacement = network(fixed, moving).displacement
        similarity, regularizer = tm.losses.LocalNCC(intensity_range=(0, 1)), tm.losses.Diffusion()
        loss = similarity(fixed, tm.warp(moving, displacement)) + regularizer(displacement)
        loss.backward()
        del optimizer_state
    return tracker.peak_bytes / 2**30


def main() -> None:
    print_header("Network", "Voxels", "GB", "With checkpointing")
    with plain_forms():
        for name in sys.argv[1:] or ["transmorph"]:
            for shape in SHAPES if name == "transmorph" else SHAPES[:1]:
                cells = (f"{_estimate_training_gb(name, shape, checkpointing):.1f}" for checkpointing in (False, True))
                print_row(f"`{name}`", "x".join(map(str, shape)), *cells)


if __name__ == "__main__":
    main()
