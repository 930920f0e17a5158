"""Running a cohort's cases as a job array: sharding and the sbatch options."""

import math
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from transmorph.errors import InputError
from transmorph.execution.slurm import JobArray
from transmorph.workflows.cohort.cases import CohortJob
from transmorph.workflows.cohort.pipeline import CohortPlan
from transmorph.workflows.cohort.store import CaseStatus
from transmorph.workflows.cohort.workers import run_local_cases

_DEFAULT_OPTIONS = {"time": "4:00:00", "mem": "8G"}
_RESERVED_OPTIONS = ("array", "job-name", "output", "error", "signal", "nodes", "ntasks", "ntasks-per-node")
_CASES_PER_SHARD, _MAX_SHARD_COUNT = 10, 100
_MAX_REQUEUES = 50  # Otherwise a case that exceeds the time limit would be retried forever.


def run_cluster_cases(
    job_array: JobArray, options: dict[str, Any], plan: CohortPlan, jobs: Sequence[CohortJob], shard_count: int | None
) -> Generator[CaseStatus]:
    """Run cases on a cluster. A job that is requeued skips the cases that it has finished.

    Args:
        job_array: The cohort's job array.
        options: The result of `parse_sbatch_options`.
        plan: What all cases share.
        jobs: The cases.
        shard_count: The size of the array; None derives it from the number of cases.

    Yields:
        The status of every case, when the job of its shard ends.
    """
    shard_count = min(shard_count or min(math.ceil(len(jobs) / _CASES_PER_SHARD), _MAX_SHARD_COUNT), len(jobs))
    shards = [jobs[start::shard_count] for start in range(shard_count)]
    parameters = {"timeout_min": 10**6} if job_array.backend == "local" else _get_slurm_parameters(plan, options)
    for index, values, error in job_array.run_jobs(partial(_run_shard, plan), shards, _MAX_REQUEUES, **parameters):
        yield from (_recover_status(plan, job, error) for job in shards[index]) if error else values[0]


def parse_sbatch_options(sbatch: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """Normalize and validate the user's options for sbatch.

    Args:
        sbatch: Long options, as a mapping or as NAME=VALUE strings.

    Returns:
        The values by option name, without leading hyphens. A flag has the value True.
    """
    if not isinstance(sbatch, Mapping):
        entries = [str(entry).partition("=") for entry in ([sbatch] if isinstance(sbatch, str) else sbatch)]
        sbatch = {name: value if separator else True for name, separator, value in entries}
    options = {str(name).strip().lstrip("-").replace("_", "-"): value for name, value in sbatch.items()}
    for name, value in options.items():
        if not re.fullmatch(r"[a-z][a-z-]+", name) or not str(value).isprintable():
            raise InputError(f"Invalid sbatch option {name!r}. Pass a long name and a value, as in partition=gpu.")
        if name in _RESERVED_OPTIONS:
            raise InputError(f"The sbatch option {name} is reserved. Omit it; --workers sets the size of the array.")
    return options


def _get_slurm_parameters(plan: CohortPlan, options: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = _DEFAULT_OPTIONS | {"cpus-per-task": str(plan.thread_count), "requeue": True}
    if plan.device == "cuda" and not any(name.startswith(("gres", "gpus")) for name in options):
        defaults["gres"] = "gpu:1"
    options = defaults | options
    if any(name.startswith("mem-per") for name in options):
        del options["mem"]
    return {"slurm_additional_parameters": options}


def _run_shard(plan: CohortPlan, jobs: Sequence[CohortJob]) -> list[CaseStatus]:
    try:
        return list(run_local_cases(plan, jobs, worker_count=1))
    except InputError as error:
        return [CaseStatus(job.id, error=str(error)) for job in jobs]


def _recover_status(plan: CohortPlan, job: CohortJob, error: str) -> CaseStatus:
    """Return the status of a case whose cluster job was killed."""
    with suppress(InputError):
        if status := plan.store.read_finished_status(job):
            return status
    return CaseStatus(job.id, error=f"{error} Run the command again.")
