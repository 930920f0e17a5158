"""Thread limits and worker counts."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from threadpoolctl import ThreadpoolController

from transmorph.errors import InputError
from transmorph.runtime.device import is_gpu

_MAX_LOADER_WORKERS = 8
_max_thread_count = os.cpu_count() or sys.maxsize


def _disable_threads() -> None:
    """After `fork`, OpenMP would wait forever for the parent's threads, which the child does not have."""
    global _max_thread_count
    _max_thread_count = 1
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_threads)


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Set the thread count of PyTorch and the CPU kernels, and apply `limit_blas_threads`.

    Args:
        thread_count: capped at the CPU count, and at 1 in a forked process. None keeps the current count.
    """
    previous_count = torch.get_num_threads()
    if thread_count is not None and thread_count < 1:
        raise InputError(f"threads must be 1 or more, not {thread_count}.")
    torch.set_num_threads(min(thread_count, _max_thread_count) if thread_count else previous_count)
    try:
        with limit_blas_threads():
            yield
    finally:
        torch.set_num_threads(previous_count)


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit the OpenBLAS of NumPy and SciPy to one thread.

    They process only small matrices, after which their idle threads would spin on the cores that the kernels use.

    Returns:
        A context that restores the previous limits.
    """
    return _get_blas_pools("scipy.linalg" in sys.modules).limit(limits=1)


@functools.cache
def _get_blas_pools(is_scipy_loaded: bool) -> ThreadpoolController:
    """Find the loaded OpenBLAS libraries. The argument is a cache key, so that SciPy's is found once it is loaded."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


def get_loader_worker_count(device: torch.device) -> int:
    """Choose the number of DataLoader worker processes.

    Args:
        device: the training device.

    Returns:
        The worker count; 0 on the CPU, where workers would compete with the network for cores.
    """
    return min(_MAX_LOADER_WORKERS, torch.get_num_threads() - 1) if is_gpu(device) else 0
