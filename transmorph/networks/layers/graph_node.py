"""A function call that TorchDynamo records as one graph node instead of tracing it. See `call_traceable`."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


@torch.compiler.allow_in_graph
def call_in_graph(module_name: str, function_name: str, *arguments: Any) -> Tensor:
    """Call a module-level function by name, because a graph node cannot take a function as an argument.

    Args:
        module_name: the module that defines the function.
        function_name: the function's name.
        arguments: tensors, numbers and lists of numbers.

    Returns:
        The function's result.
    """
    return getattr(import_module(module_name), function_name)(*arguments)
