"""Kernel dispatch, fork-safe and thread-safe launching of Numba kernels, and their output buffers."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.ops.cpu.compilation import create_cached_kernel, create_helper
from transmorph.ops.cpu.subroutines import create_subroutine
from transmorph.ops.cpu.tasks import run_tasks
from transmorph.ops.cuda.support import find_triton_problem
from transmorph.runtime.graphs import is_capturable

KERNEL_MODES = ("auto", "triton", "reference")
"""The values of the environment variable TRANSMORPH_KERNELS. `auto` runs Numba kernels on a CPU and the reference
implementations on a GPU; `triton` adds the Triton kernels and CUDA graphs; `reference` disables all kernels."""

_MIN_POOLED_ELEMENT_COUNT = 1 << 16
_EMPTY_VOLUME = torch.from_numpy(np.empty((0, 0, 0, 0, 0), np.float32))
_PLAIN_TENSOR_TYPES = Tensor, torch.nn.Parameter

_thread_pool_lock, _thread_state = threading.Lock(), threading.local()
_kernel_mode = os.environ.get("TRANSMORPH_KERNELS") or "auto"
_buffer_pool: ContextVar[dict[int, list[np.ndarray]] | None] = ContextVar("buffer_pool", default=None)

if _kernel_mode not in KERNEL_MODES:
    raise InputError(f"TRANSMORPH_KERNELS must be one of {', '.join(KERNEL_MODES)}, but is {_kernel_mode!r}.")

# A forked child cannot use its parent's thread pool, so it holds the lock permanently and runs serial kernels.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _thread_pool_lock.acquire(blocking=False))


def compile_helper(function: Callable[..., Any]) -> Any:
    """JIT-compile a function that only kernels call. It is cached as a part of them.

    Args:
        function: must be defined in the file of its kernels, because only changes to that file invalidate their cache.

    Returns:
        The Numba dispatcher.
    """
    return create_helper(function)


def compile_subroutine(*argument_types: Any) -> Callable[[Callable[..., None]], Any]:
    """JIT-compile and cache a function with long loops once, for all the `compile_kernel` functions of its file.

    Args:
        argument_types: the Numba type of each argument.

    Returns:
        The decorator. `ops.cpu.subroutines.create_subroutine` has the constraints on the function.
    """
    return lambda function: create_subroutine(function, argument_types)


def compile_serial_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """JIT-compile and cache a single-threaded function that Python code calls.

    Args:
        function: a function of NumPy arrays and scalars.

    Returns:
        A callable with the arguments and the result of `function`.
    """
    return create_cached_kernel(function)


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """JIT-compile and cache a function of independent tasks, which run on as many threads as PyTorch uses.

    Args:
        function: takes the task index and then arrays and scalars, and writes its results in place.

    Returns:
        The launcher. It takes the task count and then the other arguments, as `ops.cpu.tasks.run_tasks` does.
    """

    def launch_kernel(task_count: int, *arguments: Any) -> None:
        thread_count = torch.get_num_threads()
        if thread_count == 1 or task_count == 1 or not _thread_pool_lock.acquire(blocking=False):
            run_tasks(function, task_count, arguments, parallel=False)
            return
        try:
            numba_thread_count = min(thread_count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
            # `numba.get_num_threads` takes as long as a small kernel, so the count is tracked here.
            if getattr(_thread_state, "thread_count", None) != numba_thread_count:
                numba.set_num_threads(numba_thread_count)
                _thread_state.thread_count = numba_thread_count
            run_tasks(function, task_count, arguments, parallel=True)
            # Starting Numba's pool resets the OpenMP thread count, which PyTorch shares.
            if torch.get_num_threads() != thread_count:
                torch.set_num_threads(thread_count)
        finally:
            _thread_pool_lock.release()

    return launch_kernel


def can_use_kernels(*tensors: Tensor | None) -> bool:
    """Check whether the CPU kernels apply.

    Args:
        tensors: the inputs of an operation; None is ignored.

    Returns:
        True for float32 CPU tensors that are no subclass instances, outside `torch.compile`, tracing and `plain_forms`.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _kernel_mode == "reference" or _is_interpreted():
        return False
    for tensor in tensors:  # Every operation makes this check, and `all` with a generator takes twice as long.
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TENSOR_TYPES or not tensor.is_cpu or tensor.dtype != torch.float32:
            return False
    return True


def is_triton_enabled(device: torch.device) -> bool:
    """Check whether Triton kernels are selected and can run.

    Args:
        device: a GPU; or the CPU, which runs them in Triton's interpreter if TRITON_INTERPRET=1.

    Returns:
        False also while a model is exported or traced.
    """
    if not (_kernel_mode == "triton" if device.type == "cuda" else device.type == "cpu" and _is_interpreted()):
        return False
    if torch.compiler.is_compiling():  # On a GPU, `torch.compile` itself requires Triton.
        return not torch.compiler.is_exporting()
    return not torch.jit.is_tracing() and (device.type == "cpu" or find_triton_problem(device) is None)


def _is_interpreted() -> bool:
    return _kernel_mode == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def can_use_triton(*tensors: Tensor | None, allow_half: bool = False) -> bool:
    """Check whether the Triton kernels apply.

    Args:
        tensors: the inputs of an operation; None is ignored, but one must be a tensor.
        allow_half: whether the kernel also takes bfloat16 and float16.

    Returns:
        True for non-empty float32 tensors that are no subclass instances, on one device with `is_triton_enabled`.
    """
    inputs = [tensor for tensor in tensors if tensor is not None]
    return is_triton_enabled(inputs[0].device) and all(
        (tensor.dtype == torch.float32 or (allow_half and tensor.dtype in (torch.bfloat16, torch.float16)))
        and (torch.compiler.is_compiling() or type(tensor) in _PLAIN_TENSOR_TYPES)
        and tensor.device == inputs[0].device
        and tensor.numel() > 0
        for tensor in inputs
    )


def can_use_graphs(device: torch.device, *modules: torch.nn.Module) -> bool:
    """Check whether work on a device may be replayed as a CUDA graph.

    Args:
        device: the device. Graphs require the Triton kernels, which keep the optimizers' state on it.
        modules: the networks and losses that the work calls.

    Returns:
        Whether `runtime.graphs.GraphedFunction` applies.
    """
    if device.type != "cuda" or not is_triton_enabled(device) or torch.is_anomaly_enabled():
        return False
    return all(map(is_capturable, modules)) and not torch.cuda.is_current_stream_capturing()


def get_kernel_mode() -> str:
    """Return the current one of `KERNEL_MODES`."""
    return _kernel_mode


@contextmanager
def select_kernels(mode: str) -> Iterator[None]:
    """Override TRANSMORPH_KERNELS in all threads.

    Args:
        mode: one of `KERNEL_MODES`.
    """
    global _kernel_mode
    previous_mode, _kernel_mode = _kernel_mode, mode
    try:
        yield
    finally:
        _kernel_mode = previous_mode


def plain_forms() -> AbstractContextManager[None]:
    """Disable the custom kernels in all threads, so that every operation runs its PyTorch reference implementation.

    The reference implementations support higher-order derivatives and `torch.func`.
    """
    return select_kernels("reference")


def allocate_buffer(*shape: int) -> Tensor:
    """Allocate a kernel output through NumPy, which requests huge pages and so avoids most page faults.

    Args:
        shape: the shape of the tensor.

    Returns:
        An uninitialized float32 CPU tensor. Within `reuse_buffers`, large ones come from a pool.
    """
    pool, element_count = _buffer_pool.get(), math.prod(shape)
    if pool is None or element_count < _MIN_POOLED_ELEMENT_COUNT:
        return torch.from_numpy(np.empty(shape, np.float32))
    free_list = pool.setdefault(element_count, [])
    memory = free_list.pop() if free_list else np.empty(element_count, np.float32)
    # The tensor and all its views reference `buffer`, so `memory` returns to the pool only after the last of them.
    buffer = memory.reshape(shape)
    weakref.finalize(buffer, free_list.append, memory)
    return torch.from_numpy(buffer)


@contextmanager
def reuse_buffers() -> Iterator[None]:
    """Pool the memory of `allocate_buffer` in a loop, where page faults would cost as much as the kernels."""
    token = _buffer_pool.set({})
    try:
        yield
    finally:
        _buffer_pool.reset(token)


def to_kernel_argument(tensor: Tensor | None) -> Tensor:
    """Convert an optional tensor to a kernel argument.

    Args:
        tensor: (B, C, I, J, K), or None.

    Returns:
        The contiguous tensor, or an empty one for None, so that a kernel needs only one signature.
    """
    return _EMPTY_VOLUME if tensor is None else tensor.contiguous()
