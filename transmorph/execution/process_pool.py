"""Local worker processes that fail independently and never outlive their parent.

The workers are loky's. Unlike those of `multiprocessing`, they do not re-run the caller's script, do not fork a
process that holds thread pools or a GPU, and accept classes and functions that were defined in a notebook.
"""

import gc
import multiprocessing
import re
import signal
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import loky
import psutil

_WORKER_ENVIRONMENT = {
    # By default loky replaces a worker whose memory has grown by 300 MB, which would discard the worker's state.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    # A file in the working directory, such as `signal.py`, must not shadow a module during start-up.
    "PYTHONSAFEPATH": "1",
    # Buffered output would be lost when a worker is killed.
    "PYTHONUNBUFFERED": "1",
}


class TaskResult(NamedTuple):
    """The result of one task.

    Attributes:
        worker_id: The ID of the worker that ran it.
        value: Its return value; None after a crash.
        crash_message: Why the worker's process died, or None if the task returned.
    """

    worker_id: Any
    value: Any = None
    crash_message: str | None = None


class ProcessPool:
    """Worker processes that are addressed by ID and keep their state between tasks.

    A crash breaks a whole loky executor, so every worker has an executor of its own. `close` kills all workers.
    """

    def __init__(self) -> None:
        self._executors: dict[Hashable, loky.ProcessPoolExecutor] = {}
        self._futures: dict[Hashable, Future[Any]] = {}
        # Nothing is sent through this pipe. The operating system closes it when this process ends, even by SIGKILL.
        self._liveness_reader, self._liveness_writer = multiprocessing.Pipe(duplex=False)

    def __contains__(self, worker_id: Hashable) -> bool:
        return worker_id in self._executors

    def start_worker(self, worker_id: Hashable, environment: Mapping[str, str]) -> None:
        """Add a worker, whose process starts with its first task.

        Args:
            worker_id: An ID that no other worker has.
            environment: Variables to set in addition to those of this process.
        """
        self._executors[worker_id] = loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=_initialize_worker,
            initargs=(self._liveness_reader, multiprocessing.get_start_method()),
            env={**_WORKER_ENVIRONMENT, **environment},
        )

    def submit_task(self, worker_id: Hashable, function: Callable[..., Any], *args: Any) -> None:
        """Run `function(*args)` in a worker.

        Args:
            worker_id: The ID of an idle worker.
            function: The task. It is serialized with cloudpickle.
            *args: Its arguments.
        """
        try:
            self._futures[worker_id] = self._executors[worker_id].submit(_run_task, function, *args)
        except loky.BrokenProcessPool as error:  # The process died while it was idle.
            self._futures[worker_id] = Future()
            self._futures[worker_id].set_exception(error)

    def iterate_results(self) -> Iterator[TaskResult]:
        """Wait for tasks until none is left, including those submitted meanwhile. A task's exception is re-raised.

        Yields:
            The results in order of completion. A worker that crashed has been removed from the pool.
        """
        while self._futures:
            wait(self._futures.values(), return_when=FIRST_COMPLETED)
            worker_id = next(worker_id for worker_id, future in self._futures.items() if future.done())
            try:
                result = TaskResult(worker_id, self._futures.pop(worker_id).result())
            except loky.BrokenProcessPool as error:
                self.stop_worker(worker_id)
                result = TaskResult(worker_id, crash_message=_describe_crash(error))
            yield result

    def stop_worker(self, worker_id: Hashable, kill: bool = True) -> None:
        """Remove a worker, if it exists, and wait until its process has ended.

        Args:
            worker_id: The worker's ID.
            kill: Kill the process and its descendants. If False, the process exits normally and runs exit handlers.
        """
        self._futures.pop(worker_id, None)
        if executor := self._executors.pop(worker_id, None):
            executor.shutdown(kill_workers=kill)

    def close(self) -> None:
        """Kill all workers."""
        for worker_id in list(self._executors):
            self.stop_worker(worker_id)
        self._liveness_reader.close()
        self._liveness_writer.close()


def _describe_crash(error: Exception) -> str:
    # loky reports the exit code only in its message, as in "{SIGKILL(-9)}".
    exit_code = match[1] if (match := re.search(r"\{\w+\((-?\d+)\)\}", str(error))) else "unknown"
    if exit_code == "-9":
        return "The worker process was killed, most likely for lack of memory. Crop the images, or add memory."
    return f"The worker process crashed (exit code {exit_code})."


def _initialize_worker(liveness_reader: Connection, start_method: str) -> None:
    gc.disable()  # Until `_run_task`.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    multiprocessing.set_start_method(start_method, force=True)  # A DataLoader would otherwise use loky's.
    threading.Thread(target=_exit_with_parent, args=(liveness_reader,), daemon=True).start()


def _run_task(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, after excluding the modules that the first task imported from garbage collection."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return function(*args)


def _exit_with_parent(liveness_reader: Connection) -> None:
    """Kill this process and its descendants once the parent has ended, to release their GPUs and locks."""
    with suppress(EOFError, OSError):
        liveness_reader.recv_bytes()
    worker = psutil.Process()
    for process in (*worker.children(recursive=True), worker):
        with suppress(psutil.NoSuchProcess):
            process.kill()
