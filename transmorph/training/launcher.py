"""Running one training job in worker processes on this machine, one per device.

Lightning starts the other ranks by repeating the command line, so each of them would repeat a whole sweep.
"""

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock, Timeout

from transmorph.execution.process_pool import ProcessPool
from transmorph.runtime.device import get_gpu_count, is_gpu, select_device
from transmorph.training.config import TrainConfig

TrainFunction = Callable[[TrainConfig], Any]
"""Trains in the calling process, and reports a failure by `sys.exit(message)`."""

_PEER_CRASH_TIMEOUT_SECONDS = 1
_GPU_POLL_SECONDS = 0.5


def run_in_workers(train_function: TrainFunction, config: TrainConfig, lock_directory: Path | None) -> str | None:
    """Run one job in new processes. If a rank fails, the others are killed; the calling process is not affected.

    Args:
        train_function: What every rank calls.
        config: Its argument.
        lock_directory: Jobs that share this directory wait for free GPUs. None uses the configured ones.

    Returns:
        The error message, or None.
    """
    with _reserve_device(config, lock_directory) as device, closing(ProcessPool()) as pool:
        thread_count = config.threads or max(1, torch.get_num_threads() // config.devices)
        for rank, environment in enumerate(_create_rank_environments(config.devices)):
            pool.start_worker(rank, environment)
            pool.submit_task(rank, _run_rank, train_function, replace(config, device=device, threads=thread_count))
        for rank, message, crash_message in pool.iterate_results():
            if not message or config.devices == 1:  # A normal exit flushes the loggers. A failed rank's may deadlock.
                pool.stop_worker(rank, kill=False)
            if crash_message or message:
                return message or f"Error: {crash_message}"
    return None


def call_reporting_errors(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Call a function.

    Args:
        function: Reports an expected error by `sys.exit(message)`.
        *arguments: Passed to it.

    Returns:
        That message, the traceback of an exception, or None if it returned.
    """
    try:
        function(*arguments)
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, str):  # Ctrl-C, or submitit after it has requeued the job.
            raise
        return system_exit.code
    except Exception:
        return traceback.format_exc().rstrip()
    return None


@cache
def exit_with_process(pid: int) -> None:
    """Kill this process when the process `pid` ends. joblib's workers would outlive a killed command."""

    def wait_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).wait()
        psutil.Process().kill()

    if pid != os.getpid():
        threading.Thread(target=wait_and_exit, daemon=True).start()


def _run_rank(train_function: TrainFunction, config: TrainConfig) -> str | None:
    try:
        error = call_reporting_errors(train_function, config)
    except SystemExit as system_exit:
        return f"Error: the process exited with status {system_exit.code}."
    if error and config.devices > 1 and not error.startswith("Error: "):
        time.sleep(_PEER_CRASH_TIMEOUT_SECONDS)  # If another rank crashed and caused this, that is reported first.
    return error


@contextmanager
def _reserve_device(config: TrainConfig, lock_directory: Path | None) -> Iterator[str]:
    """Wait for `config.devices` consecutive GPUs that no other job has locked, and yield the name of the first."""
    device = select_device(config.device, config.devices)
    if lock_directory is None or not is_gpu(device):
        yield config.device
        return
    start_indices = range(get_gpu_count() - config.devices + 1) if device.index is None else [device.index]
    while True:
        for start in start_indices:
            with ExitStack() as locks:
                try:
                    for index in range(start, start + config.devices):
                        locks.enter_context(FileLock(lock_directory / f".gpu{index}.lock", timeout=0))
                except Timeout:
                    continue
                yield f"cuda:{start}"
                return
        time.sleep(_GPU_POLL_SECONDS)


def _create_rank_environments(world_size: int) -> list[dict[str, str]]:
    """Return the environment variables that torchrun would set for each rank."""
    if world_size == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": "0", "WORLD_SIZE": str(world_size)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]
