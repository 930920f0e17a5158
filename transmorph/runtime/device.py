"""Device selection, host-to-device copies and synchronization."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError

ConstantCache = dict[Hashable, Any]
_constants: ConstantCache | None = None  # Not thread-local, because autograd runs a backward pass in its own thread.


class _ThreadState(threading.local):
    """By device, how often this thread has waited for its current stream."""

    def __init__(self) -> None:
        self.synchronization_counts: Counter[torch.device] = Counter()


_thread_state = _ThreadState()


def select_device(name: str | torch.device = "auto", device_count: int = 1) -> torch.device:
    """Resolve and validate a device name.

    Args:
        name: `cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if it is available and the CPU otherwise.
        device_count: the number of consecutive GPUs required, starting at the named one.

    Returns:
        The named device.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name).lower().partition(":")
    if device_type not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if device_type == "cuda" and int(index or 0) >= get_gpu_count():
        raise InputError(f"Device {name!r} is not available: PyTorch detects {get_gpu_count()} GPUs. Use auto or cpu.")
    if device_type == "cuda" and int(index or 0) + device_count > get_gpu_count():
        raise InputError(
            f"devices={device_count} starting at {name} are not available: PyTorch detects {get_gpu_count()} GPUs. "
            "Request fewer devices, or make all GPUs of the node visible to each task."
        )
    return torch.device(str(name).lower())


def get_gpu_count() -> int:
    """Return the number of visible CUDA devices."""
    return torch.cuda.device_count()


def describe_gpus() -> list[str]:
    """Return the name, memory and compute capability of each visible CUDA device."""
    return [
        f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GB, compute capability {gpu.major}.{gpu.minor}"
        for gpu in map(torch.cuda.get_device_properties, range(get_gpu_count()))
    ]


def get_worker_devices(name: str) -> list[torch.device]:
    """List the devices that are assigned to workers round-robin.

    Args:
        name: a device name, as in `select_device`.

    Returns:
        Every GPU for CUDA without an index, and otherwise the named device.
    """
    device = select_device(name)
    return [torch.device("cuda", i) for i in range(get_gpu_count())] if device == torch.device("cuda") else [device]


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` is anything other than the CPU."""
    return device.type != "cpu"


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy host values to a device without the synchronization of `torch.tensor(values, device=device)`.

    Args:
        values: a number, a sequence or a NumPy array.
        device: the device of the result.
        dtype: the dtype of the result.

    Returns:
        A tensor that must not be modified, because `cache_constants` may return it again.
    """
    tensor, constants = torch.tensor(values, dtype=dtype), _constants
    if constants is None or device.type != "cuda":
        return tensor.to(device, non_blocking=True)
    key = tensor.flatten().view(torch.uint8).numpy().tobytes(), tensor.shape, dtype, device
    if key not in constants:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"A CUDA graph cannot capture values={values}, which its warm-up call did not copy.")
        constants[key] = tensor.to(device, non_blocking=True)
    return constants[key]


@contextmanager
def cache_constants(constants: ConstantCache) -> Iterator[None]:
    """Make `copy_to_device` reuse its earlier results, because a CUDA graph cannot capture a copy from the host.

    Args:
        constants: where the results are stored. It must live as long as a graph that reads them.
    """
    global _constants
    previous_constants, _constants = _constants, constants
    try:
        yield
    finally:
        _constants = previous_constants


def retain_constant[Value](value: Value) -> Value:
    """Add tensors from an evicting cache to the active `cache_constants`, so that a CUDA graph can keep reading them.

    Args:
        value: a tensor, or an object that holds tensors.

    Returns:
        `value`.
    """
    if (constants := _constants) is not None:
        constants[id(value)] = value
    return value


def copy_to_host(*tensors: Tensor) -> list[Tensor]:
    """Copy tensors to the CPU with a single synchronization.

    Args:
        tensors: small tensors on one device. From a GPU they are copied to page-locked memory.

    Returns:
        The tensors on the CPU.
    """
    return start_copy_to_host(*tensors)()


def start_copy_to_host(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Queue the copies of `copy_to_host` without waiting, so that several reads can share one synchronization.

    Args:
        tensors: small tensors on one device, which must not be modified afterwards.

    Returns:
        A function that returns the copies. It synchronizes unless `synchronize_device` has been called since.
    """
    copies = [tensor if tensor.is_cpu else tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
    device, counts = tensors[0].device, _thread_state.synchronization_counts
    initial_count = counts[device]

    def get_copies() -> list[Tensor]:
        if counts[device] == initial_count:
            synchronize_device(device)
        return copies

    return get_copies


def generate_normal_noise(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    """Sample from the standard normal distribution.

    Args:
        rng: the source of randomness. On a GPU it only seeds PyTorch's generator, so the values differ from a CPU's.
        shape: the shape of the result.
        device: the device of the result.

    Returns:
        A float32 tensor.
    """
    if not is_gpu(device):
        return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(int(rng.integers(2**63))), device=device)


def synchronize_device(device: torch.device) -> None:
    """Wait for queued operations, so that a timer measures them.

    Args:
        device: the device to wait for; a no-op for the CPU.
    """
    if device.type == "cuda":
        # Synchronizing the whole device would invalidate a graph capture in another thread.
        torch.cuda.current_stream(device).synchronize()
        _thread_state.synchronization_counts[device] += 1


def may_be_true(condition: Tensor) -> bool:
    """Decide whether to run work that has an effect only where a condition holds, without synchronizing a device.

    Args:
        condition: booleans of any shape.

    Returns:
        False only if no element is true, and that can be read for free: on the CPU, outside compilation and export.
        While gradients are recorded across ranks it is True, since every rank must use every parameter.
    """
    is_distributed = torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_gpu(condition.device) or torch.compiler.is_compiling() or is_distributed or bool(condition.any())
