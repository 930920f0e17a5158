"""Running a cohort: skip the finished cases, launch the others, and keep the summary up to date."""

import time
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from transmorph.errors import FailedVerdict, InputError, InputWarning
from transmorph.execution.fingerprint import compute_digest
from transmorph.execution.run_directory import lock_directory
from transmorph.io.atomic import remove_partial_outputs
from transmorph.io.errors import PathName, require_file
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.runner import ProgressCallback
from transmorph.runtime.device import select_device
from transmorph.runtime.threads import limit_threads
from transmorph.workflows.cohort import FailedCases
from transmorph.workflows.cohort.cases import CohortJob, collect_jobs
from transmorph.workflows.cohort.pipeline import CohortPlan
from transmorph.workflows.cohort.store import CaseStatus, ResultStore
from transmorph.workflows.cohort.summary import (
    INDEX_FILENAME,
    STATE_DIRECTORY,
    TABLE_FILENAME,
    require_replaceable_summary,
    write_summary,
)
from transmorph.workflows.cohort.workers import run_local_cases
from transmorph.workflows.register.inputs import RegistrationInputs
from transmorph.workflows.register.pipeline import Metrics

_SUMMARY_INTERVAL_SECONDS = 60
_MAX_LISTED_IDS = 3

_Launcher = Callable[[CohortPlan, Sequence[CohortJob], int | None], Generator[CaseStatus, None, None]]


@dataclass(frozen=True)
class CohortResources:
    """Where the cases run.

    Attributes:
        device: auto, cpu, cuda or cuda:N.
        threads: The CPU threads per case; None divides the cores among the cases.
        workers: The number of worker processes, or of cluster jobs; None chooses it automatically.
        cluster: `slurm`, `local` for its emulation, or None for worker processes.
        sbatch: Options for sbatch, as a mapping or as NAME=VALUE strings.
    """

    device: str
    threads: int | None
    workers: int | None
    cluster: str | None
    sbatch: Any

    def __post_init__(self) -> None:
        min_workers = int(self.cluster is not None)
        if self.workers is not None and not (isinstance(self.workers, int) and self.workers >= min_workers):
            raise InputError(f"workers must be an integer of at least {min_workers}, not {self.workers!r}.")
        if self.sbatch and self.cluster is None:
            raise InputError(f"sbatch={self.sbatch!r} requires a cluster. Add --cluster slurm, or omit it.")
        if self.cluster is None or self.device not in ("auto", "cuda"):  # A login node has no GPU.
            select_device(self.device)
        with limit_threads(self.threads):  # Validates `threads`.
            pass


def run_cohort(
    shared_inputs: RegistrationInputs,
    pairs: PathName | None,
    output_directory: Path,
    config: RegistrationConfig,
    resources: CohortResources,
    overwrite: bool,
    strict: bool,
    progress: ProgressCallback | None,
    on_finished: Callable[[str | None, Metrics], None],
) -> dict[str, Metrics]:
    """Register every case that has no up-to-date result. `FailedCases` is raised only after all others are saved.

    Args:
        shared_inputs: Defaults for the inputs that a case leaves empty.
        pairs: A case list, or None to take the cases from `shared_inputs.moving`.
        output_directory: Receives one directory per case, and the summary.
        config: The stages and their options.
        resources: Where the cases run.
        overwrite: Recompute every case, and replace results that were edited.
        strict: Raise `FailedVerdict` if any verdict is `failed`.
        progress: Called with a description and the fraction of the cases that have ended.
        on_finished: Called with the ID and the metrics of every case that ends.

    Returns:
        The metrics by case ID.
    """
    jobs = collect_jobs(shared_inputs, pairs, output_directory)
    # The thread count changes the rounding of sums, so it must not depend on `workers` or on the finished cases.
    thread_count = resources.threads or (1 if resources.cluster else max(1, torch.get_num_threads() // len(jobs)))
    store = ResultStore(compute_digest(config.get_fingerprint_data()), overwrite)
    plan = CohortPlan(config, store, resources.device, thread_count)
    launch_cases = _select_launcher(resources, output_directory)
    require_replaceable_summary(output_directory, [*shared_inputs.get_paths(), *filter(None, [pairs])])
    index_path = output_directory / INDEX_FILENAME
    statuses = {job.id: CaseStatus(job.id) for job in jobs}
    ended_count = 0

    def record_status(status: CaseStatus, is_skipped: bool = False) -> None:
        nonlocal ended_count
        statuses[status.id] = status
        ended_count += 1
        for message in () if is_skipped else status.notes:
            warnings.warn(f"{status.id}: {message}", InputWarning, stacklevel=4)
        metrics = status.metrics or {"verdict": status.status, "reasons": status.reasons}
        on_finished(status.id, metrics | {"skipped": is_skipped})
        if progress:
            progress(f"{ended_count} of {len(jobs)} cases", ended_count / len(jobs))

    with lock_directory(output_directory, f"{STATE_DIRECTORY}/lock"):
        remove_partial_outputs([index_path, output_directory / TABLE_FILENAME, *(job.directory for job in jobs)])
        for job in jobs:
            if status := _get_initial_status(job, store):
                record_status(status, is_skipped=status.metrics is not None)
        try:
            # Before any result changes, so that the previous summary is never mistaken for that of this run.
            write_summary(output_directory, jobs, statuses)
            if pending_jobs := [job for job in jobs if statuses[job.id].status == "pending"]:
                with closing(launch_cases(plan, pending_jobs, resources.workers)) as results:
                    summary_time = time.monotonic()
                    for status in results:
                        record_status(status)
                        if time.monotonic() - summary_time > _SUMMARY_INTERVAL_SECONDS:
                            with suppress(InputError):  # A table that Excel has locked must not abort the run.
                                write_summary(output_directory, jobs, statuses)
                            summary_time = time.monotonic()
        finally:
            write_summary(output_directory, jobs, statuses)
    return _collect_metrics(list(statuses.values()), strict, index_path)


def _select_launcher(resources: CohortResources, output_directory: Path) -> _Launcher:
    log_directory = output_directory / STATE_DIRECTORY / "jobs"
    if resources.cluster is None and not log_directory.is_dir():
        return run_local_cases
    from transmorph.execution.slurm import CLUSTER_BACKENDS, JobArray
    from transmorph.workflows.cohort.slurm import parse_sbatch_options, run_cluster_cases

    job_array = JobArray(str(resources.cluster).lower(), output_directory, log_directory)
    if log_directory.is_dir():  # An earlier run used a cluster.
        job_array.require_no_queued_jobs()
    if resources.cluster is None:
        return run_local_cases
    if job_array.backend not in CLUSTER_BACKENDS:
        raise InputError(f"Unknown cluster {resources.cluster!r}. Use slurm, or local to emulate it on this machine.")
    options = parse_sbatch_options(resources.sbatch or ())
    job_array.validate_environment(alternative="use --workers")
    return partial(run_cluster_cases, job_array, options)


def _get_initial_status(job: CohortJob, store: ResultStore) -> CaseStatus | None:
    """Return the status of a case that is up to date or cannot start, or None if it needs a worker."""
    try:
        if job.directory.name.casefold() in (INDEX_FILENAME, TABLE_FILENAME):
            raise InputError(f"The case ID {job.id} is reserved for a summary file. Change it.")
        for path in job.inputs.get_paths():
            require_file(path)
        if store.overwrite:
            store.invalidate_result(job)
        return store.read_finished_status(job)
    except InputError as error:
        return CaseStatus(job.id, error=str(error))


def _collect_metrics(statuses: list[CaseStatus], strict: bool, index_path: Path) -> dict[str, Metrics]:
    """Return the metrics by case ID, or raise an error that lists the failed cases."""
    metrics = {status.id: status.metrics for status in statuses if status.metrics}
    if errors := {status.id: status.error for status in statuses if status.error}:
        message = f"{len(errors)} of {len(statuses)} cases could not run: {_format_ids(list(errors))}. See {index_path}"
        exception = FailedCases(message)
        exception.metrics, exception.errors = metrics, errors
        raise exception
    if strict and (failed_ids := [status.id for status in statuses if status.status == "failed"]):
        raise FailedVerdict(f"The verdict is 'failed' for {_format_ids(failed_ids)}. See {index_path}")
    return metrics


def _format_ids(case_ids: list[str]) -> str:
    suffix = f" and {len(case_ids) - _MAX_LISTED_IDS} more" if len(case_ids) > _MAX_LISTED_IDS else ""
    return ", ".join(map(repr, case_ids[:_MAX_LISTED_IDS])) + suffix
