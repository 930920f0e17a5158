"""Slurm job arrays, submitted through submitit."""

import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import submitit

from transmorph.errors import InputError

CLUSTER_BACKENDS = ("slurm", "local")
_QUEUE_POLL_SECONDS = 30


class JobResult(NamedTuple):
    """The result of one job of an array.

    Attributes:
        job_index: The job's index in the array.
        values: The return values of those of its tasks that returned.
        error: A message with the job's ID and log file if a task was killed or raised an exception, else None.
    """

    job_index: int
    values: list[Any]
    error: str | None


class JobArray:
    """The cluster jobs that write to one output directory.

    Args:
        backend: `slurm`, or `local` for submitit's emulation on this machine.
        output_directory: Determines the job name, by which a later command finds the jobs in the queue.
        log_directory: Where submitit writes its scripts, logs and results.
        name_prefix: The start of the job name.
    """

    def __init__(
        self, backend: str, output_directory: Path, log_directory: str | Path, name_prefix: str = "transmorph"
    ) -> None:
        self.backend, self.output_directory, self.log_directory = backend, output_directory, log_directory
        self.name = f"{name_prefix}-{hashlib.sha256(os.fsencode(output_directory.resolve())).hexdigest()[:10]}"

    def validate_environment(self, alternative: str) -> None:
        """Check that Slurm's commands exist and that Slurm accepts the output path.

        Args:
            alternative: What the user can do without Slurm, for the error message.
        """
        if self.backend == "slurm" and not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise InputError(f"sbatch, srun or squeue is not on the PATH. Run this on a login node, or {alternative}.")
        if "%" in str(self.output_directory.absolute()):
            raise InputError(
                f"{self.output_directory}: Slurm reads a % in a path as a filename pattern. Choose another directory."
            )

    def require_no_queued_jobs(self) -> None:
        """Reject a second submission: jobs outlive the command that submitted them, and its lock."""
        if shutil.which("squeue") and self._read_queue():
            raise InputError(
                f"{self.output_directory}: jobs of an earlier run are still in Slurm's queue. "
                f"Run this again once they have ended, or cancel them with: scancel --name {self.name}"
            )

    def run_jobs(
        self, function: Callable[[Any], Any], arguments: Sequence[Any], max_requeues: int, **parameters: Any
    ) -> Iterator[JobResult]:
        """Submit one job per argument, and wait for all of them.

        Args:
            function: What every job calls.
            arguments: The argument of each job's call.
            max_requeues: How often a job that is preempted or times out is requeued with the same argument.
            **parameters: The parameters of submitit's `AutoExecutor`.

        Yields:
            The results in order of completion.
        """
        try:
            executor = submitit.AutoExecutor(self.log_directory, self.backend, slurm_max_num_timeout=max_requeues)
            executor.update_parameters(name=self.name, **parameters)
            pending_jobs = dict(enumerate(executor.map_array(_RequeueableFunction(function), arguments)))
        except RuntimeError as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise InputError(f"The jobs cannot be submitted ({cause}). Check the Slurm options.") from error
        # Poll until the queue is empty, or an immediate rerun would be rejected because of these jobs.
        start_time, is_running = time.monotonic(), True
        while is_running:
            max_interval_seconds = 30 if pending_jobs else 3
            time.sleep(min(0.5 + (time.monotonic() - start_time) / 10, max_interval_seconds))
            is_running = self._is_running(list(pending_jobs.values()))
            for job_index, job in list(pending_jobs.items()):
                tasks = [task for task in map(job.task, range(job.num_tasks)) if task.paths.result_pickle.exists()]
                if len(tasks) == job.num_tasks or not is_running:
                    del pending_jobs[job_index]
                    values = list(_read_return_values(tasks))
                    message = f"Cluster job {job.job_id} ended before it finished; see {job.paths.stderr}."
                    yield JobResult(job_index, values, message if len(values) < job.num_tasks else None)

    def wait_for_jobs(self, name: str) -> None:
        """Wait for the jobs that another executor of this process has submitted.

        Args:
            name: Their name in Slurm's queue.
        """
        if self.backend == "local":
            children = psutil.Process().children()
            psutil.wait_procs([child for child in children if _is_local_controller(child)])
        while self.backend == "slurm" and self._read_queue(name):
            time.sleep(_QUEUE_POLL_SECONDS)

    def _is_running(self, pending_jobs: list[Any]) -> bool:
        if self.backend == "local":
            return not all(job.done() for job in pending_jobs)
        # submitit queries sacct, which reports nothing on a cluster without accounting.
        queued_ids = self._read_queue()
        return bool(pending_jobs if queued_ids is None else queued_ids)

    def _read_queue(self, name: str | None = None) -> str | None:
        """Return the IDs of this array's pending and running jobs, or None if squeue fails."""
        command = ["squeue", "--all", "--noheader", "--format=%i", f"--name={name or self.name}"]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        return None if process.returncode else process.stdout.strip()


class _RequeueableFunction(submitit.helpers.Checkpointable):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, argument: Any) -> Any:
        return self.function(argument)


def _is_local_controller(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "submitit.local" in " ".join(process.cmdline())
    return False


def _read_return_values(tasks: list[Any]) -> Iterator[Any]:
    for task in tasks:
        with suppress(submitit.core.utils.UncompletedJobError):
            yield task.result()
