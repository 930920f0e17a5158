"""A cohort's `index.html` and `summary.csv`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from transmorph.errors import InputError
from transmorph.execution.fingerprint import compute_file_digest
from transmorph.io.atomic import check_output_file, write_file_atomically
from transmorph.io.errors import PathName, wrap_read_errors
from transmorph.io.tables import encode_csv, escape_formula, format_csv_records
from transmorph.report.html.index import CohortIndexEntry, render_index
from transmorph.workflows.cohort.cases import CohortJob
from transmorph.workflows.cohort.ranking import RankedCase, rank_cases
from transmorph.workflows.cohort.store import CaseStatus, has_result

INDEX_FILENAME, TABLE_FILENAME = "index.html", "summary.csv"
STATE_DIRECTORY = ".transmorph-cohort"
"""Holds the lock, the cluster's logs and the digests of the two summary files."""
_STALE_RESULT_NOTE = "The directory contains an earlier result, which may be of other inputs or options."


def require_replaceable_summary(output_directory: Path, inputs: Sequence[PathName]) -> None:
    """Reject summary files that are inputs, were edited, or were not written by a cohort.

    Args:
        output_directory: The cohort's directory.
        inputs: The paths that must not be overwritten.
    """
    for name in (INDEX_FILENAME, TABLE_FILENAME):
        check_output_file(output_directory / name, True, inputs)
        _require_unmodified(output_directory, name)


def write_summary(output_directory: Path, jobs: Sequence[CohortJob], statuses: Mapping[str, CaseStatus]) -> None:
    """Write both summary files. They hold no timings, so equal results give equal bytes.

    Args:
        output_directory: The cohort's directory.
        jobs: All cases.
        statuses: Their statuses by case ID.
    """
    jobs_by_id = {job.id: job for job in jobs}
    cases = rank_cases([statuses[job.id] for job in jobs])
    entries = [_create_index_entry(case, jobs_by_id[case.case_status.id]) for case in cases]
    rows = [_create_row(entry, statuses[entry.id], jobs_by_id[entry.id]) for entry in entries]
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
    table = format_csv_records([{name: row.get(name) for name in columns} for row in rows])
    _replace_file(output_directory, INDEX_FILENAME, render_index(entries).encode(errors="replace"))
    _replace_file(output_directory, TABLE_FILENAME, encode_csv(table))


def _create_index_entry(case: RankedCase, job: CohortJob) -> CohortIndexEntry:
    status, distance, description = case
    notes = [*status.notes, _STALE_RESULT_NOTE] if status.error and has_result(job) else list(status.notes)
    after, before = (status.metrics["after"], status.metrics["before"]) if status.metrics else (None, {})
    reasons, notes = ([job.shorten_paths(text) for text in texts] for texts in (status.reasons, notes))
    return CohortIndexEntry(
        job.id, job.directory.name, status.status, reasons, notes, after, before, distance, description
    )


def _create_row(entry: CohortIndexEntry, status: CaseStatus, job: CohortJob) -> dict[str, Any]:
    row = {"id": entry.id, "status": entry.status, "distance": entry.distance, "distance_by": entry.measure}
    row |= {"reasons": " ".join(entry.reasons), "notes": " ".join(entry.notes)}
    if metrics := status.metrics:
        for name, value in metrics["after"].items():
            row |= {f"{name}_before": metrics["before"].get(name), name: value}
        row |= {name: metrics["evidence"][name] for name in ("structure", "disagreement", "distortion", "coverage")}
        if "uncertainty" in metrics:
            row["median_uncertainty_mm"] = metrics["uncertainty"]["median_mm"]
    paths = {"folder": job.directory.name, "fixed": job.inputs.fixed, "moving": job.inputs.moving}
    row |= {
        name: job.shorten_paths(str(path)) if isinstance(path, str | PathLike) else "" for name, path in paths.items()
    }
    return {name: _format_cell(value) for name, value in row.items()}


def _format_cell(value: Any) -> Any:
    return escape_formula(value) if isinstance(value, str) else value and round(value, 6)


def _replace_file(output_directory: Path, name: str, content: bytes) -> None:
    # Both digests are recorded first, so that the file is recognized whether or not a kill prevents its replacement.
    digests = [_require_unmodified(output_directory, name), hashlib.sha256(content).hexdigest()]
    with write_file_atomically(output_directory / STATE_DIRECTORY / f"{name}.json") as staging_path:
        staging_path.write_text(json.dumps(digests), encoding="utf-8")
    with write_file_atomically(output_directory / name) as staging_path:
        staging_path.write_bytes(content)


def _require_unmodified(output_directory: Path, name: str) -> str | None:
    """Return the digest of a summary file, if it exists. Users annotate these files, so an edited one is rejected."""
    path, digests_path = output_directory / name, output_directory / STATE_DIRECTORY / f"{name}.json"
    with wrap_read_errors(path, "a file"):
        if not path.is_file() or not path.stat().st_size:
            return None
        digest = compute_file_digest(path)
        if not digests_path.is_file() or digest not in digests_path.read_text(encoding="utf-8"):
            raise InputError("this file was edited, or no cohort wrote it. Rename or delete it, and run this again.")
    return digest
