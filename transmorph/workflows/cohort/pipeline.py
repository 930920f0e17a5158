"""The per-process pipeline of a cohort: one case is read and another written while a third is computed."""

import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from transmorph.errors import InputError, InputWarning
from transmorph.registration.config import RegistrationConfig
from transmorph.runtime.device import is_gpu
from transmorph.workflows.cohort.cases import CohortJob
from transmorph.workflows.cohort.store import CaseStatus, ResultStore
from transmorph.workflows.register.pipeline import load_inputs, register_pair


@dataclass(frozen=True)
class CohortPlan:
    """What all cases share. It is sent to each worker once.

    Attributes:
        config: The stages and their options.
        store: Reads and writes the results.
        device: The device name, as the user passed it.
        thread_count: The CPU threads per case.
    """

    config: RegistrationConfig
    store: ResultStore
    device: str
    thread_count: int


@dataclass
class _ActiveCase:
    job: CohortJob
    fingerprint: str = ""
    payload: Any = None  # The loaded inputs, and later the result.
    notes: list[str] = field(default_factory=list)
    status: CaseStatus | None = None  # Set when the case has ended.


class CasePipeline:
    """Reads, computes and writes cases.

    An `InputError` ends one case. Any other exception propagates, since the process's state may be corrupt.

    Args:
        plan: What all cases share.
        device: Where this process computes.
    """

    def __init__(self, plan: CohortPlan, device: torch.device) -> None:
        self.plan, self._device = plan, device
        self._io_executor = ThreadPoolExecutor(max_workers=2)
        self._thread_state = threading.local()
        self._loaded_case: _ActiveCase | None = None
        self._computed_case: _ActiveCase | None = None

    def run_step(self, job: CohortJob | None) -> list[CaseStatus]:
        """Advance the pipeline: concurrently read a new case, compute the previous one, and write the one before.

        Args:
            job: The new case, or None to drain the pipeline.

        Returns:
            The statuses of the cases that ended in this step.
        """
        # Kernels that contend for the thread pool run serially instead, so timing would change the rounding.
        if job and self.plan.thread_count > 1 and not is_gpu(self._device):
            return [self.run_case(job)]
        cases = self._computed_case, self._loaded_case, _ActiveCase(job) if job else None
        with self._capture_warnings():
            write_future = self._io_executor.submit(self._run_phase, self._write_result, cases[0])
            read_future = self._io_executor.submit(self._run_phase, self._read_inputs, cases[2])
            self._run_phase(self._compute_result, cases[1])
            write_future.result()
            read_future.result()
        self._computed_case, self._loaded_case = (case if case and not case.status else None for case in cases[1:])
        return [case.status for case in cases if case and case.status]

    def run_case(self, job: CohortJob) -> CaseStatus:
        """Read, compute and write one case in the calling thread.

        Args:
            job: The case.

        Returns:
            Its final status.
        """
        case = _ActiveCase(job)
        with self._capture_warnings():
            for phase in (self._read_inputs, self._compute_result, self._write_result):
                self._run_phase(phase, case)
        assert case.status
        return case.status

    def _read_inputs(self, case: _ActiveCase) -> None:
        store, job = self.plan.store, case.job
        # Hash before reading, so that the next run detects a file that changes in the meantime.
        case.fingerprint = store.compute_fingerprint(job)
        case.status = store.read_finished_status(job, case.fingerprint)
        if not case.status:
            store.require_replaceable(job)
            case.payload = load_inputs(job.inputs, self.plan.config)

    def _compute_result(self, case: _ActiveCase) -> None:
        with torch.random.fork_rng(()):  # A stage's random numbers must not depend on the earlier cases.
            torch.default_generator.manual_seed(0)
            case.payload = register_pair(self.plan.config, case.payload, self._device)

    def _write_result(self, case: _ActiveCase) -> None:
        outputs = self.plan.config.outputs
        case.status = self.plan.store.save_result(case.job, case.fingerprint, case.payload, outputs, case.notes)

    def _run_phase(self, phase: Callable[[_ActiveCase], None], case: _ActiveCase | None) -> None:
        if case and not case.status:
            self._thread_state.notes = case.notes
            try:
                phase(case)
            except InputError as error:
                case.status = CaseStatus(case.job.id, error=str(error))

    @contextmanager
    def _capture_warnings(self) -> Iterator[None]:
        """Append every `InputWarning` to the notes of the case that the warning's thread is processing."""
        default_handler = warnings.showwarning

        def record_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if issubclass(category, InputWarning) and hasattr(self._thread_state, "notes"):
                self._thread_state.notes.append(str(message))
            else:
                default_handler(message, category, *args, **kwargs)

        with warnings.catch_warnings(action="always", category=InputWarning):
            warnings.showwarning = record_warning
            yield
