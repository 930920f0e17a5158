"""Functions that are compiled and cached once, and that kernels call through a linker symbol.

LLVM optimizes a helper again within each of its callers, which for vectorized loops is most of the compilation time.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from transmorph.ops.cpu.compilation import create_cached_callback

_subroutines_by_module: dict[str, list[tuple[Callable[..., None], tuple[Any, ...]]]] = defaultdict(list)


def create_subroutine(function: Callable[..., None], argument_types: tuple[Any, ...]) -> Any:
    """Declare a function that the kernels and the later subroutines of its module call.

    Args:
        function: writes its results in place. It must not allocate or raise, since a C callback discards exceptions.
        argument_types: the Numba type of each argument.

    Returns:
        The intrinsic that calls it, which Python code must not call.
    """
    _subroutines_by_module[function.__module__].append((function, argument_types))
    symbol = _get_symbol(function)

    def generate_code(context: Any, builder: Any, signature: Any, packed_arguments: Any) -> Any:
        arguments = [builder.extract_value(packed_arguments[0], index) for index in range(len(argument_types))]
        function_type = ir.FunctionType(context.get_value_type(types.void), [value.type for value in arguments])
        callee = builder.module.globals.get(symbol) or ir.Function(builder.module, function_type, symbol)
        return builder.call(callee, arguments)

    @intrinsic
    def call_subroutine(typing_context: Any, *arguments: Any) -> Any:
        return types.void(types.Tuple(argument_types)), generate_code

    return call_subroutine


def link_subroutines(module_name: str) -> None:
    """Load or compile the subroutines of a module. This must precede loading or compiling any of its kernels.

    Args:
        module_name: the `__module__` of the kernels.
    """
    for function, argument_types in _subroutines_by_module[module_name]:
        _link_subroutine(function, argument_types)


@functools.cache  # The reference keeps the machine code in memory.
def _link_subroutine(function: Callable[..., None], argument_types: tuple[Any, ...]) -> Any:
    callback = create_cached_callback(function, types.void(*argument_types))
    binding.add_symbol(_get_symbol(function), callback.address)
    return callback


def _get_symbol(function: Callable[..., None]) -> str:
    return f"{function.__module__}.{function.__name__}"
