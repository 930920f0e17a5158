"""Gradient checkpointing."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def apply_checkpointing[Result](enabled: bool, function: Callable[..., Result], *inputs: Any) -> Result:
    """Call a function, with gradient checkpointing if it is enabled and gradients are recorded.

    Args:
        enabled: save only `inputs` for the backward pass, which then recomputes `function`.
        function: the function or module to call.
        inputs: its positional arguments.

    Returns:
        `function(*inputs)`.
    """
    if enabled and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)
