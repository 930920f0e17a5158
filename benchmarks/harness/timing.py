"""Wall time and peak memory of calls and subprocesses. Requires Linux.

The peers' interpreter also runs this module, so it imports only the standard library.
"""

import importlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

TRANSMORPH = (sys.executable, "-m", "transmorph")
_POLL_INTERVAL_SECONDS = 0.1


class ProcessResult(NamedTuple):
    """The resource usage and output of a finished process. Instances are ordered by `seconds`.

    Attributes:
        seconds: wall time.
        cpu_seconds: user and system time.
        peak_gb: peak resident memory, including child processes, in GB of 2^30 bytes.
        exit_code: 0 on success.
        stdout: standard output.
        stderr: standard error.
    """

    seconds: float
    cpu_seconds: float
    peak_gb: float
    exit_code: int
    stdout: str
    stderr: str

    @property
    def value(self) -> Any:
        """The JSON value on the last line of `stdout`."""
        return json.loads(self.stdout.splitlines()[-1])


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """Return the result of `function(*args, **kwargs)` and its wall time in seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def time_best_of(run_count: int, function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Return the minimum wall time in seconds over `run_count` calls of `function(*args, **kwargs)`."""
    return min(time_call(function, *args, **kwargs)[1] for _ in range(run_count))


def get_peak_gb(pid: int | str, parent_command: bytes | None = None) -> float:
    """Sum the peak resident memory of a running process and of its descendants.

    Args:
        pid: the process ID, or `self`.
        parent_command: the parent's command line. A process with the same one was forked without exec and is
            skipped, because it reports its parent's memory again.

    Returns:
        The sum in GB of 2^30 bytes, or 0 if the process has exited.
    """
    directory = Path(f"/proc/{pid}")
    with suppress(OSError, IndexError):  # The process can exit between the reads.
        if (command := (directory / "cmdline").read_bytes()) != parent_command:
            children = [child for file in directory.glob("task/*/children") for child in file.read_text().split()]
            peak_gb = int((directory / "status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
            return peak_gb + sum(get_peak_gb(child, command) for child in children)
    return 0.0


def measure_call(pid: int, function: Callable[[], Any]) -> tuple[Any, float, float]:
    """Time a call while polling the memory of a process.

    Args:
        pid: the process to poll.
        function: called without arguments.

    Returns:
        The call's result, its wall time in seconds, and the maximum of `get_peak_gb(pid)` during the call.
    """
    finished, peaks = threading.Event(), [0.0]

    def poll_memory() -> None:
        while not finished.wait(_POLL_INTERVAL_SECONDS):
            peaks.append(get_peak_gb(pid))

    threading.Thread(target=poll_memory).start()
    try:
        return *time_call(function), max(*peaks, get_peak_gb(pid))
    finally:
        finished.set()


def run_command(*command: object, check: bool = True, **variables: object) -> ProcessResult:
    """Run and measure a command. ITK gets the thread count that OMP_NUM_THREADS gives PyTorch.

    Args:
        command: the program and its arguments, converted to strings.
        check: raise RuntimeError on a non-zero exit code.
        variables: additional environment variables.

    Returns:
        The resource usage and output of the process.
    """
    thread_count = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
    variables = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": thread_count} | variables
    environment = {name: str(value) for name, value in variables.items()}
    # A process inherits its parent's peak memory, so a small launcher process starts the command.
    launcher = _build_call_command(sys.executable, "harness.timing._launch_command", command)
    process = subprocess.run(launcher, env=environment, capture_output=True, text=True)
    stdout, _, usage = process.stdout.rstrip().rpartition("\n")
    result = ProcessResult(*json.loads(usage or "[0, 0, 0, 1]"), stdout.rstrip(), process.stderr)
    if check and result.exit_code:
        raise RuntimeError(f"{' '.join(map(str, command))}\n{result.stderr.strip()}\nexit status {result.exit_code}")
    return result


def call_in_subprocess(function: str, *args: object, python: str = sys.executable) -> ProcessResult:
    """Call and measure a function in a new process.

    Args:
        function: its dotted name relative to the `benchmarks` package, such as `peers.ants.apply_transform`.
        args: its arguments, serialized as JSON. Paths become strings.
        python: the interpreter.

    Returns:
        The resource usage of the process. Its `value` is the function's return value.
    """
    return run_command(*_build_call_command(python, function, args))


def _launch_command(*command: object) -> tuple[float, float, float, int]:
    """Run a command in the launcher process, and return the first four fields of its `ProcessResult`."""
    pid, spawn_seconds = time_call(os.posix_spawnp, str(command[0]), list(map(str, command)), os.environ)
    (_, status, usage), seconds, peak_gb = measure_call(pid, lambda: os.wait4(pid, 0))
    cpu_seconds, peak_gb = usage.ru_utime + usage.ru_stime, max(peak_gb, usage.ru_maxrss / 2**20)
    return spawn_seconds + seconds, cpu_seconds, peak_gb, os.waitstatus_to_exitcode(status)


def _build_call_command(python: str, function: str, args: tuple[object, ...]) -> list[str]:
    return [python, __file__, function, json.dumps(args, default=str)]


if __name__ == "__main__":
    # This file is run by its path, so that it works in any interpreter and working directory.
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    module, _, name = f"benchmarks.{sys.argv[1]}".rpartition(".")
    print(f"\n{json.dumps(getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2])), default=float)}")
