"""Explicit vector-Jacobian products (VJPs), for optimization loops in which autograd's overhead would dominate."""

from collections.abc import Callable

import torch
from torch import Tensor

ValueAndVjp = tuple[Tensor, Callable[[Tensor], Tensor]]
"""A function's value, and the map from the gradient of that value to the gradient of the argument."""


def compute_vjp(function: Callable[[Tensor], Tensor], argument: Tensor) -> ValueAndVjp:
    """Evaluate a function and derive its VJP with autograd, which supports any function and device.

    Args:
        function: a differentiable function of one tensor.
        argument: the point of evaluation.

    Returns:
        The detached value, and the VJP, which can be called once.
    """
    leaf = argument.detach().requires_grad_()
    with torch.enable_grad():
        value = function(leaf)

    @torch.enable_grad()
    def backpropagate(grad_output: Tensor) -> Tensor:
        # Passing `grad_outputs` would make autograd import SymPy.
        return torch.autograd.grad((value * grad_output).sum(), leaf)[0]

    return value.detach(), backpropagate
