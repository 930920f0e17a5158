"""The job type of run.py, the context that jobs receive, and the loop that runs them."""

import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.datasets import SHARED
from benchmarks.harness.rows import ComparisonRow, ScalingRow
from benchmarks.harness.tables import format_header, format_row
from benchmarks.harness.timing import ProcessResult, call_in_subprocess


@dataclass(frozen=True)
class BenchmarkContext:
    """The settings of one invocation of run.py.

    Attributes:
        temporary_directory: the parent of all inputs and outputs.
        peer_python: the interpreter that has the peers installed, if any.
        scale: `smoke`, `default` or `full`.
    """

    temporary_directory: Path
    peer_python: str | None = None
    scale: str = "default"

    def select_by_scale(self, smoke: Any, default: Any, full: Any = ...) -> Any:
        """Return the argument that `scale` names. If `full` is omitted, it equals `default`."""
        return {"smoke": smoke, "default": default, "full": default if full is ... else full}[self.scale]

    def create_directory(self) -> Path:
        """Return a new empty directory in `temporary_directory`."""
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def call_peer(self, function: str, *args: object) -> ProcessResult | None:
        """Run `call_in_subprocess` with `peer_python`, or return None if there is none."""
        return call_in_subprocess(function, *args, python=self.peer_python) if self.peer_python else None


class BenchmarkJob(NamedTuple):
    """A benchmark that can be selected by name.

    Attributes:
        name: matched against the command line's filters.
        measure_rows: runs the benchmark and yields its rows.
        row_type: the class of those rows, which determines the table's columns.
        needs_shared: whether the job reads data or tools from ../shared.
    """

    name: str
    measure_rows: Callable[[BenchmarkContext], Iterable[ComparisonRow | ScalingRow]]
    row_type: type[ComparisonRow | ScalingRow] = ComparisonRow
    needs_shared: bool = False


def run_jobs(jobs: Sequence[BenchmarkJob], context: BenchmarkContext) -> Iterator[str]:
    """Run jobs in order. A job that is skipped or fails gets a row with the reason, and the others still run.

    Args:
        jobs: the jobs. A new table starts wherever their `row_type` changes.
        context: passed to each job.

    Yields:
        The Markdown headers and rows, each as soon as it is measured.
    """
    row_type = None
    for job in jobs:
        if job.row_type is not row_type:
            row_type = job.row_type
            yield format_header(*row_type.TITLES)
        leading_cells = job.name, *[""] * (len(row_type.TITLES) - 2)
        if job.needs_shared and not SHARED.is_dir():
            yield format_row(*leading_cells, "needs ../shared")
            continue
        try:
            for row in job.measure_rows(context):
                yield format_row(*row.format_cells())
        except Exception as error:
            traceback.print_exc(file=sys.stderr)
            cause = "; ".join(f"{type(error).__name__}: {error}".splitlines()[-2:])
            yield format_row(*leading_cells, f"**failed**: {cause[-200:].replace('|', '/')}")
