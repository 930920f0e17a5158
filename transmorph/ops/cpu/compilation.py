"""Compilation of Numba kernels, with an on-disk cache that concurrent processes can share.

Numba replaces each cache file atomically, but it numbers the data files of a function without a lock and writes the
index before the data. A race or a failed write could thus leave an index that points to the code of another
signature, CPU or source version. Each such variant therefore gets a function name, and so an index, of its own.
"""

import functools
import hashlib
import logging
import types
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from filelock import FileLock
from llvmlite import binding
from numba.core import event

from transmorph.ops.cpu.background import start_background_compilation

# A subset of fastmath: a NaN must propagate, and never become an index.
_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}
_LOCK_TIMEOUT_SECONDS = 120


def create_helper(function: Callable[..., Any], *, inline: bool = False) -> Any:
    """Wrap a function that only compiled code calls. It is cached as a part of its callers.

    Args:
        function: the Python function.
        inline: whether it is compiled only within each caller. Otherwise, each caller optimizes its code again.

    Returns:
        The Numba dispatcher, which Python code must not call.
    """
    options: dict[str, Any] = _JIT_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    # A call would reach differently optimized copies after a compilation and after a load, which round differently.
    options["forceinline"] = True
    options["inline"] = "always" if inline else "never"
    return numba.njit(**options)(function)


def create_cached_callback(function: Callable[..., Any], signature: Any, source: str = "") -> Any:
    """Load a function from the cache as a C callback, or compile it.

    Args:
        function: the Python function.
        signature: its Numba signature.
        source: its source code, if it is generated.

    Returns:
        The `numba.cfunc`, whose `address` is valid as long as it is referenced.
    """
    return _compile_variant(
        function,
        (signature, source),
        lambda variant, cache: numba.cfunc(signature, cache=cache, **_JIT_OPTIONS)(variant),
        start_background_compilation,
    )


def create_cached_kernel(function: Callable[..., Any], *, parallel: bool = False) -> Callable[..., Any]:
    """Wrap a function so that the first call with each signature loads it from the cache, or compiles it.

    Args:
        function: a function of NumPy arrays and scalars.
        parallel: whether `numba.prange` loops use the thread pool.

    Returns:
        A callable with the arguments and the result of `function`.
    """
    dispatchers: dict[tuple[Any, ...], Any] = {}

    def call_kernel(*arguments: Any) -> Any:
        # `numba.typeof` would take longer than a small kernel.
        key = tuple(
            [(arg.dtype, arg.ndim, arg.flags.num) if type(arg) is np.ndarray else type(arg) for arg in arguments]
        )
        if key not in dispatchers:
            dispatchers[key] = _load_or_compile(function, tuple(map(numba.typeof, arguments)), parallel)
        return dispatchers[key](*arguments)

    return call_kernel


@functools.cache
def _load_or_compile(function: Callable[..., Any], signature: tuple[Any, ...], parallel: bool) -> Any:
    """Return a dispatcher that is compiled for `signature`, whether or not the cache is usable."""

    def compile_dispatcher(variant: Callable[..., Any], cache: bool) -> Any:
        dispatcher = numba.njit(parallel=parallel, cache=cache, nogil=True, **_JIT_OPTIONS)(variant)
        dispatcher.compile(signature)
        return dispatcher

    dispatcher = _compile_variant(function, (signature, parallel), compile_dispatcher)
    if parallel and dispatcher.stats.cache_misses:
        # Later single-threaded runs, such as cohort workers, then compile nothing.
        _load_or_compile(function, signature, False)
    return dispatcher


def _compile_variant(
    function: Callable[..., Any],
    key: tuple[Any, ...],
    compile_function: Callable[..., Any],
    on_cache_miss: Callable[[], None] = lambda: None,
) -> Any:
    """Return `compile_function(copy of function, cache)`, with the cache if it is usable. `key` names the variant.

    `on_cache_miss` is called before each compiler pass, if the cache is usable but lacks the variant.
    """
    try:
        variant = _create_variant(function, key)
        cache_directory = str(numba.njit(cache=True)(variant).stats.cache_path)
        with ExitStack() as stack:
            # Under the lock one process compiles, and the others load its result. Not every file system has locks.
            with suppress(OSError, NotImplementedError):
                lock_path = Path(cache_directory, f"{variant.__qualname__}.lock")
                stack.enter_context(FileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS))
            with event.install_listener("numba:run_pass", _CompilationListener(on_cache_miss)):
                return compile_function(variant, True)
    except (OSError, RuntimeError):  # The disk is full, or no cache directory is writable.
        _log_compilation("To cache them for later runs, set NUMBA_CACHE_DIR to a writable directory.")
        return compile_function(function, False)


def _create_variant(function: Callable[..., Any], key: tuple[Any, ...]) -> Callable[..., Any]:
    """Copy `function` under a name that identifies its machine code; Numba derives the cache file names from it."""
    cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    source = Path(function.__code__.co_filename).read_bytes()
    digest = hashlib.sha256(source + repr((key, cpu, numba.__version__)).encode()).hexdigest()
    variant = types.FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ = f"{function.__name__}_{digest[:12]}"
    return variant


class _CompilationListener(event.Listener):
    """Logs the start of a compilation, and calls `on_cache_miss`. A load from the cache emits no event."""

    def __init__(self, on_cache_miss: Callable[[], None]) -> None:
        self._on_cache_miss = on_cache_miss

    def on_start(self, compile_event: Any) -> None:
        _log_compilation("Later runs load them.")
        self._on_cache_miss()

    def on_end(self, compile_event: Any) -> None:
        pass


@functools.cache
def _log_compilation(cache_note: str) -> None:
    """Log the notice once per process."""
    logging.getLogger("transmorph").warning(f"Compiling CPU kernels, which takes several seconds. {cache_note}")
