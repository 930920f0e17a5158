"""The calling convention of CPU kernels, and the one loop that runs the tasks of all of them.

Numba optimizes a `prange` loop, with everything that it calls, several times. Each kernel is therefore a serial C
callback, `(task index, argument words)`, and a shared loop calls it by address. The words are 64 bits each: an array is
its address and shape. Such arrays have no reference count, which threads would contend for.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from transmorph.ops.cpu.compilation import create_cached_callback, create_cached_kernel, create_helper
from transmorph.ops.cpu.subroutines import link_subroutines

# The three pointers are one address, at which the words are read as addresses, integers and floating-point numbers.
_CALLBACK_SIGNATURE = types.int64(types.int64, *map(types.CPointer, (types.voidptr, types.int64, types.float64)))
_CALLBACK_SOURCE = """\
def run_task(task, addresses, integers, reals):
    kernel(task, {arguments})
    return 1
"""


def run_tasks(kernel: Callable[..., None], task_count: int, arguments: tuple[Any, ...], parallel: bool) -> None:
    """Call `kernel(task, *arguments)` for each task index, after compiling it if necessary.

    Args:
        kernel: a Python function that Numba can compile.
        task_count: the number of tasks.
        arguments: C-contiguous CPU tensors and NumPy arrays, scalars, and tuples of them. The kernel receives each
            tensor as an array that shares its memory.
        parallel: whether Numba's thread pool runs the tasks.
    """
    words: list[int] = []
    callback = _get_callback(kernel, _pack_arguments(arguments, words))
    loop = _parallel_loop if parallel else _serial_loop
    if not loop(callback.address, task_count, np.array(words, np.int64)):
        raise MemoryError(f"The CPU kernel {kernel.__name__} could not allocate its scratch memory.")


def _pack_arguments(arguments: tuple[Any, ...], words: list[int]) -> tuple[Any, ...]:
    """Append the words of `arguments`, and return their layout: a (type, dimension count or nested layout) for each."""
    layout: list[tuple[Any, Any]] = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.is_cpu and argument.is_contiguous():
            words += argument.data_ptr(), *argument.shape
            layout.append((argument.dtype, argument.ndim))
        elif isinstance(argument, np.ndarray) and argument.flags.c_contiguous:
            words += argument.ctypes.data, *argument.shape
            layout.append((argument.dtype, argument.ndim))
        elif isinstance(argument, tuple):
            layout.append((tuple, _pack_arguments(argument, words)))
        elif isinstance(argument, (int, np.integer, np.bool_)):
            words.append(int(argument))
            layout.append((type(argument), None))
        elif isinstance(argument, (float, np.floating)):
            words.append(int(np.float64(argument).view(np.int64)))
            layout.append((type(argument), None))
        else:
            message = f"Kernel argument {len(layout)} ({type(argument).__name__}) must be a scalar"
            raise TypeError(f"{message} or a C-contiguous array on the CPU.")
    return tuple(layout)


def _format_arguments(layout: tuple[Any, ...], word_indices: Iterator[int]) -> str:
    """Return the source code that reverses `_pack_arguments`."""
    expressions = []
    for argument_type, structure in layout:
        if argument_type is tuple:
            expressions.append(f"({_format_arguments(structure, word_indices)})")
            continue
        is_tensor, index = isinstance(argument_type, torch.dtype), next(word_indices)
        dtype = torch.empty(0, dtype=argument_type).numpy().dtype if is_tensor else np.dtype(argument_type)
        type_name = f"np.{'bool_' if dtype.kind == 'b' else dtype.name}"
        if structure is None:
            expressions.append(f"{type_name}({'reals' if dtype.kind == 'f' else 'integers'}[{index}])")
        else:
            shape = "".join(f"integers[{next(word_indices)}], " for _ in range(structure))
            expressions.append(f"carray(addresses[{index}], ({shape}), {type_name})")
    return "".join(f"{expression}, " for expression in expressions)


@functools.cache
def _get_callback(kernel: Callable[..., None], layout: tuple[Any, ...]) -> Any:
    return _compile_callback(kernel, _CALLBACK_SOURCE.format(arguments=_format_arguments(layout, itertools.count())))


@functools.cache  # A tensor and an array have different layouts, but the same source.
def _compile_callback(kernel: Callable[..., None], source: str) -> Any:
    link_subroutines(kernel.__module__)
    namespace: dict[str, Any] = {"__name__": kernel.__module__, "np": np, "carray": numba.carray}
    namespace["kernel"] = create_helper(kernel, inline=True)
    # The callback takes the kernel's source location, so that it is cached beside that file and changes with it.
    padding = "\n" * (kernel.__code__.co_firstlineno - 1)
    exec(compile(padding + source, kernel.__code__.co_filename, "exec"), namespace)
    namespace["run_task"].__name__ = kernel.__name__
    return create_cached_callback(namespace["run_task"], _CALLBACK_SIGNATURE, source)


@intrinsic
def _call_callback(typing_context: Any, address: Any, task: Any, words_address: Any) -> Any:
    """Call the function at `address`, which has `_CALLBACK_SIGNATURE`. It returns 0 if it raised an exception."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integer, pointer = ir.IntType(64), ir.IntType(8).as_pointer()
        function = builder.inttoptr(arguments[0], ir.FunctionType(integer, [integer, *[pointer] * 3]).as_pointer())
        return builder.call(function, [arguments[1], *[builder.inttoptr(arguments[2], pointer)] * 3])

    return types.int64(types.int64, types.int64, types.uintp), generate_code


def _loop_over_tasks(address: int, task_count: int, words: np.ndarray) -> bool:
    """Run all tasks, and return whether each succeeded."""
    words_address, success_count = words.ctypes.data, 0
    for task in numba.prange(task_count):
        success_count += _call_callback(address, np.int64(task), words_address)  # type: ignore[call-arg]
    return success_count == task_count


_serial_loop = create_cached_kernel(_loop_over_tasks)
_parallel_loop = create_cached_kernel(_loop_over_tasks, parallel=True)
