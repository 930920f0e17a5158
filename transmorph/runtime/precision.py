"""Floating-point precision and autocast."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch
from torch import Tensor

from transmorph.runtime.device import is_gpu


def select_training_precision(device: torch.device) -> Literal["bf16-mixed", "32-true"]:
    """Select mixed precision if the hardware supports bfloat16; emulated bfloat16 is slower than float32.

    Args:
        device: the training device.

    Returns:
        Lightning's name of the precision.
    """
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_tile"))
    return "bf16-mixed" if has_bfloat16 else "32-true"


@contextmanager
def restrict_tf32(precision: str) -> Iterator[None]:
    """Keep cuDNN from rounding the inputs of convolutions to TF32, its default, if float32 was requested.

    Args:
        precision: Lightning's name of the precision.
    """
    was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = was_allowed and precision != "32-true"
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


def enable_inference_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Run a network's layers in bfloat16 on a GPU that supports it. The CPU stays in float32, as the reference.

    Args:
        device: the inference device.

    Returns:
        The autocast context.
    """
    enabled = is_gpu(device) and select_training_precision(device) == "bf16-mixed"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Disable autocast, so that coordinates and statistics are not computed in half precision.

    Args:
        tensor: selects the device type.

    Returns:
        A context in which autocast is off.
    """
    device_type = tensor.device.type
    is_enabled = not tensor.is_meta and torch.is_autocast_enabled(device_type)  # The meta device has no autocast.
    return torch.autocast(device_type, enabled=False) if is_enabled else nullcontext()


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Convert a tensor to at least single precision.

    Args:
        tensor: of any dtype.

    Returns:
        `tensor` itself if it is float32 or float64, and otherwise a float32 copy.
    """
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
