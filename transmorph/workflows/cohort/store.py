"""The result directories of a cohort's cases: whether one is up to date or may be replaced, and writing it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from transmorph.errors import InputError
from transmorph.execution.fingerprint import compute_digest, compute_file_digest, compute_input_digest
from transmorph.execution.run_directory import read_record, write_record
from transmorph.io.atomic import check_output_directory, read_result_manifest, write_directory_atomically
from transmorph.io.errors import require_file, wrap_read_errors
from transmorph.io.versions import RESULT_VERSION, check_version
from transmorph.report.html.index import THUMBNAIL_FILENAME
from transmorph.workflows.cohort.cases import CohortJob
from transmorph.workflows.register.pipeline import Metrics
from transmorph.workflows.register.result import Result

RECORD_FILENAME = ".transmorph-case"
"""Holds a result's fingerprint (`key`), and the size and digest of its files. It is versioned with metrics.json."""


@dataclass(frozen=True)
class CaseStatus:
    """The state of a case. With neither `metrics` nor `error`, it is pending.

    Attributes:
        id: The case ID.
        metrics: The content of its metrics.json, if it is finished.
        error: The error message, if it could not run.
        notes: The warnings that it raised.
    """

    id: str
    metrics: Metrics | None = None
    error: str | None = None
    notes: Sequence[str] = ()

    @property
    def status(self) -> str:
        """The verdict, `error` or `pending`."""
        return self.metrics["verdict"] if self.metrics else "error" if self.error else "pending"

    @property
    def reasons(self) -> list[str]:
        """The reasons for the verdict, or the error message."""
        return self.metrics["reasons"] if self.metrics else [self.error] if self.error else []


@dataclass(frozen=True)
class ResultStore:
    """Reads and writes the results of one configuration.

    Attributes:
        config_digest: The digest of the stages and options.
        overwrite: Whether results may be replaced that were edited or that no cohort wrote.
    """

    config_digest: str
    overwrite: bool

    def compute_fingerprint(self, job: CohortJob) -> str:
        """Hash the configuration and the content of a case's inputs.

        Args:
            job: The case.

        Returns:
            The hexadecimal digest.
        """
        paths = set(job.inputs.get_paths())

        def hash_paths(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [hash_paths(name, channel) for channel in value]
            if not (isinstance(value, str | PathLike) and Path(value) in paths):
                return value
            path = require_file(value)
            if name == "initial" and path.is_dir():
                path = require_file(path / "transform.h5")
            return compute_input_digest(path, pattern="[!.]*")

        inputs = {name: hash_paths(name, value) for name, value in vars(job.inputs).items() if value is not None}
        return compute_digest([self.config_digest, inputs])

    def read_finished_status(self, job: CohortJob, fingerprint: str | None = None) -> CaseStatus | None:
        """Look for a complete, up-to-date result.

        Args:
            job: The case.
            fingerprint: Its fingerprint, if that is already known.

        Returns:
            The status of that result, or None if the case must be computed.
        """
        record = read_record(job.directory / RECORD_FILENAME, None if self.overwrite else RESULT_VERSION)
        if not record or record["key"] != (fingerprint or self.compute_fingerprint(job)):
            return None
        try:
            sizes = {name: (job.directory / name).stat().st_size for name in record["files"]}
            metrics = json.loads((job.directory / "metrics.json").read_bytes())
        except (OSError, ValueError):
            return None
        check_version(job.directory / "metrics.json", metrics, RESULT_VERSION)
        if not all(sizes.values()):  # A power failure can leave empty files.
            return None
        modified_names = [name for name, size in sizes.items() if size != record["files"][name]["bytes"]]
        notes = [
            f"{name} was changed after it was written. Delete it to recompute the case." for name in modified_names
        ]
        return CaseStatus(job.id, metrics, notes=record["notes"] + notes)

    def invalidate_result(self, job: CohortJob) -> None:
        """Mark a result as out of date. Its files stay until the new ones are complete.

        Args:
            job: The case.
        """
        if record := read_record(job.directory / RECORD_FILENAME):
            write_record(job.directory / RECORD_FILENAME, record | {"key": None})

    def require_replaceable(self, job: CohortJob) -> None:
        """Without `overwrite`, reject a directory whose result no cohort wrote or that has been edited.

        Args:
            job: The case.
        """
        check_output_directory(job.directory, self.overwrite or has_result(job), job.protected_paths)
        files = {} if self.overwrite else read_record(job.directory / RECORD_FILENAME).get("files", {})
        for name, file_record in files.items():
            with wrap_read_errors(path := job.directory / name, "a file"):
                if path.is_file() and path.stat().st_size and compute_file_digest(path) != file_record["sha256"]:
                    raise InputError(
                        "this was changed after it was written, and recomputing the case would replace it. "
                        "Move or delete it, or use --overwrite."
                    )

    def save_result(
        self, job: CohortJob, fingerprint: str, result: Result, outputs: list[str], notes: list[str]
    ) -> CaseStatus:
        """Replace a case's directory atomically with a result, its thumbnail and its record.

        Args:
            job: The case.
            fingerprint: Its fingerprint from before the inputs were read.
            result: The registration result.
            outputs: The names of the optional outputs.
            notes: The warnings that the case raised.

        Returns:
            The status of the finished case.
        """
        with write_directory_atomically(job.directory, True, job.protected_paths) as staging_directory:
            metrics = result.write_files(staging_directory, outputs)
            (staging_directory / THUMBNAIL_FILENAME).write_bytes(result.render_thumbnail())
            files = {
                path.name: {"bytes": path.stat().st_size, "sha256": compute_file_digest(path)}
                for path in sorted(staging_directory.iterdir())
            }
            notes = list(dict.fromkeys(map(job.shorten_paths, notes)))
            record = {"format_version": RESULT_VERSION, "key": fingerprint, "files": files, "notes": notes}
            write_record(staging_directory / RECORD_FILENAME, record)
        return CaseStatus(job.id, metrics, notes=notes)


def has_result(job: CohortJob) -> bool:
    """Return whether a cohort has written to a case's directory, even if it was killed while writing.

    Args:
        job: The case.
    """
    return RECORD_FILENAME in read_result_manifest(job.directory)
