"""Running a cohort's cases on this machine, in worker processes or in the calling process."""

import pickle
import signal
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress

import cloudpickle
import torch

from transmorph.errors import InputError
from transmorph.execution.process_pool import ProcessPool
from transmorph.io.atomic import remove_partial_outputs
from transmorph.io.images import read_grid
from transmorph.runtime.device import get_worker_devices, is_gpu, select_device
from transmorph.runtime.memory import get_available_memory, is_out_of_memory
from transmorph.runtime.threads import limit_threads
from transmorph.workflows.cohort.cases import CohortJob
from transmorph.workflows.cohort.pipeline import CasePipeline, CohortPlan
from transmorph.workflows.cohort.store import CaseStatus
from transmorph.workflows.transform_chain import ensure_list

# An upper estimate of a worker's memory: a constant, plus a term in the voxel count of the largest image.
_WORKER_BYTES, _WORKER_BYTES_PER_VOXEL = 900e6, 250
_MAX_MEMORY_FRACTION = 0.75
_MAX_SAMPLED_CASES = 8  # Their headers are read for that estimate.
_SERIALIZATION_REMEDY = "Define the stage in an importable module, or run in this process with workers=0."

_worker_pipeline: CasePipeline  # Exists only in a worker process.


def run_local_cases(plan: CohortPlan, jobs: Sequence[CohortJob], worker_count: int | None) -> Generator[CaseStatus]:
    """Run cases on this machine. A case that crashes its worker does not affect the others.

    Args:
        plan: What all cases share.
        jobs: The cases.
        worker_count: The number of processes. 0 uses the calling process, and None fills the GPUs or the CPU.

    Yields:
        The status of every case, in order of completion.
    """
    if worker_count == 0:
        yield from _run_in_process(plan, jobs)
        return
    devices = get_worker_devices(plan.device)
    worker_count = worker_count or (len(devices) if is_gpu(devices[0]) else _estimate_worker_count(plan, jobs))
    devices = [devices[index % len(devices)] for index in range(min(worker_count, len(jobs)))]
    try:
        interrupted_ids = yield from _run_in_workers(plan, jobs, devices, is_retry=False)
        # A worker holds three cases, and other workers may have exhausted its memory. So a case is an error only if
        # it also fails in isolation.
        if retry_jobs := [job for job in jobs if job.id in interrupted_ids]:
            yield from _run_in_workers(plan, retry_jobs, devices[:1], is_retry=True)
    except pickle.PicklingError as error:
        raise InputError(f"A stage or an input cannot be serialized ({error}). {_SERIALIZATION_REMEDY}") from error
    finally:
        remove_partial_outputs(job.directory for job in jobs)


def _run_in_workers(
    plan: CohortPlan, jobs: Sequence[CohortJob], devices: list[torch.device], is_retry: bool
) -> Generator[CaseStatus, None, set[str]]:
    """Run one worker per entry of `devices`, and return the IDs of the cases that were in a worker when it failed.

    With `is_retry`, a worker holds one case at a time, and a failure is that case's error.
    """
    try:
        serialized_plan = cloudpickle.dumps(plan)
    except (TypeError, RuntimeError) as error:
        raise pickle.PicklingError(error) from error
    thread_variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    pending_jobs, pool = deque(jobs), ProcessPool()
    active_ids: list[set[str]] = [set() for _ in devices]
    interrupted_ids: set[str] = set()

    def submit_step(worker_index: int) -> None:
        case_ids = active_ids[worker_index]
        if job := pending_jobs.popleft() if pending_jobs and not (is_retry and case_ids) else None:
            case_ids.add(job.id)
        if not case_ids:
            pool.stop_worker(worker_index)
        elif worker_index in pool:
            pool.submit_task(worker_index, _run_step, job)
        else:
            pool.start_worker(worker_index, dict.fromkeys(thread_variables, str(plan.thread_count)))
            pool.submit_task(worker_index, _run_first_step, job, serialized_plan, str(devices[worker_index]))

    with closing(pool):
        for worker_index in range(len(devices)):
            submit_step(worker_index)
        for worker_index, statuses, crash_message in pool.iterate_results():
            if error_message := crash_message or (isinstance(statuses, str) and statuses):
                pool.stop_worker(worker_index)  # After an unexpected exception, its state may be corrupt.
                case_ids, active_ids[worker_index] = active_ids[worker_index], set()
                interrupted_ids |= case_ids
                statuses = [CaseStatus(case_id, error=error_message) for case_id in case_ids if is_retry]
            active_ids[worker_index] -= {status.id for status in statuses}
            submit_step(worker_index)
            yield from statuses
    return interrupted_ids


def _run_first_step(job: CohortJob, serialized_plan: bytes, device: str) -> list[CaseStatus] | str:
    """In a new worker: create its pipeline, and then run one step."""
    global _worker_pipeline
    # A scheduler sends these to all processes of a job. The parent handles them, and the worker ends with it.
    for name in ("SIGTERM", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    try:
        _worker_pipeline = CasePipeline(pickle.loads(serialized_plan), select_device(device))
    except Exception as error:
        raise InputError(
            f"A worker cannot load the stages. {_describe_error(error)}. {_SERIALIZATION_REMEDY}"
        ) from None
    return _run_step(job)


def _run_step(job: CohortJob | None) -> list[CaseStatus] | str:
    """In a worker: return the result of `CasePipeline.run_step`, or the message of an unexpected exception."""
    try:
        with limit_threads(_worker_pipeline.plan.thread_count):
            return _worker_pipeline.run_step(job)
    except (Exception, SystemExit) as error:
        return _describe_error(error)


def _run_in_process(plan: CohortPlan, jobs: Sequence[CohortJob]) -> Iterator[CaseStatus]:
    pipeline = CasePipeline(plan, select_device(plan.device))
    for job in jobs:
        try:
            with limit_threads(plan.thread_count):
                status = pipeline.run_case(job)
        except Exception as error:
            status = CaseStatus(job.id, error=_describe_error(error))
        yield status


def _describe_error(error: BaseException) -> str:
    if isinstance(error, Exception) and is_out_of_memory(error):
        return "Out of memory. Crop the images, use --quality fast, or use a machine with more memory."
    return f"Unexpected {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _estimate_worker_count(plan: CohortPlan, jobs: Sequence[CohortJob]) -> int:
    """Return the largest number of CPU workers that the cores and the available memory allow."""
    max_worker_count = torch.get_num_threads() // plan.thread_count
    voxel_counts = [0]
    for job in jobs[:: len(jobs) // _MAX_SAMPLED_CASES + 1] if max_worker_count > 1 else ():
        for role in ("fixed", "moving"):
            with suppress(InputError):
                source, series = getattr(job.inputs, role), getattr(job.inputs, f"{role}_series")
                voxel_counts.append(read_grid(ensure_list(source)[0], series).voxel_count)
    usable_bytes = _MAX_MEMORY_FRACTION * get_available_memory(torch.device("cpu"))
    worker_bytes = _WORKER_BYTES + _WORKER_BYTES_PER_VOXEL * max(voxel_counts)
    return max(1, int(min(max_worker_count, usable_bytes / worker_bytes)))
