"""A sweep's directory: the records of its jobs, and their ranking."""

import csv
import io
import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transmorph.errors import InputError
from transmorph.execution.run_directory import read_record, write_record
from transmorph.io.atomic import write_file_atomically
from transmorph.io.errors import wrap_write_errors
from transmorph.io.tables import encode_csv, escape_formula
from transmorph.report.previews.sweep import LearningCurve, write_sweep_plot
from transmorph.training.config import TrainConfig
from transmorph.training.data.splits import DataSplits
from transmorph.training.run_directory import RunDirectory

# In order of preference: the axis title, and 1 if higher is better. Losses are not comparable between jobs.
_RANKING_METRICS = {"dice": ("Dice", 1), "tre_mm": ("landmark error, mm", -1), "correlation": ("local correlation", 1)}
SCORE_NAMES = (*_RANKING_METRICS, "folded_pct")
_REPLICATE_KEYS = ("seed", "data.fold")

Row = dict[str, Any]


@dataclass
class SweepJob:
    """One training run of a sweep.

    Attributes:
        index: Hydra's job number, which also names the run's directory.
        overrides: Its values of the swept options, as `name=value`.
        error: Its error message, unless it has finished.
        outcome: The record of the finished run.
    """

    index: int
    overrides: Sequence[str]
    error: str | None = None
    outcome: dict[str, Any] | None = None


class Sweep:
    """The files that the jobs of a sweep share. The jobs may run on other machines.

    Args:
        directory: The parent of the jobs' directories.

    Attributes:
        is_interrupted: Whether the launcher has lost a job, which may then have no record.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.is_interrupted = directory, False
        self.table_path, self.plot_path = directory / "sweep.csv", directory / "sweep.png"
        self._start_marker, self._record_directory = directory / ".unfinished", directory / ".jobs"

    def start(self) -> None:
        """Delete the job records of an earlier command, and mark the start unless its sweep is unfinished."""
        with wrap_write_errors(self.directory):
            shutil.rmtree(self._record_directory, ignore_errors=True)
            self._record_directory.mkdir(exist_ok=True)
            if not self._start_marker.exists():
                self._start_marker.touch()

    def save_job(self, job: SweepJob) -> None:
        """Record the state of `job`."""
        write_record(self._record_directory / f"{job.index}.json", asdict(job))

    def read_jobs(self) -> list[SweepJob]:
        """Return the jobs that have started, in order."""
        jobs = (SweepJob(**read_record(path)) for path in self._record_directory.glob("[0-9]*.json"))
        return sorted(jobs, key=lambda job: job.index)

    def read_finished_outcome(self, config: TrainConfig, needs_score: bool = False) -> dict[str, Any] | None:
        """Validate the input files of a job, and test whether it has finished.

        Args:
            config: The job's options. `overwrite` replaces the models of an earlier sweep, but not those of this one.
            needs_score: Reject a job without validation pairs.

        Returns:
            The record of the run, or None if it has to be trained.
        """
        splits = DataSplits.from_config(config)
        if needs_score and not (splits.validation_pairs or config.data._target_):
            raise InputError(
                "The sweeper needs a validation score, but there are no such pairs. Set data.val_fraction."
            )
        run_directory, marker = RunDirectory(config, splits), self._start_marker
        outcome = run_directory.read_outcome()
        if outcome and config.overwrite:
            return outcome if run_directory.model_path.stat().st_mtime > marker.stat().st_mtime else None
        return outcome

    def write_summary(self) -> list[Row]:
        """Write the tables and the learning curves, unless no job has a model.

        Returns:
            The rows of `sweep.csv`, best first; empty if nothing was written.
        """
        jobs = self.read_jobs()
        if not self.is_interrupted and all(job.outcome for job in jobs):
            self._start_marker.unlink(missing_ok=True)
        if not any(job.outcome for job in jobs):
            return []
        scores = [job.outcome["kept"] for job in jobs if job.outcome and job.outcome["kept"]]
        metric = _select_common_metric(scores)
        shared_overrides = set.intersection(*(set(job.overrides) for job in jobs))
        settings = {job.index: _parse_overrides(job.overrides, shared_overrides) for job in jobs}
        groups: dict[str, list[SweepJob]] = defaultdict(list)
        job_rows = {job.index: _create_row(job, settings[job.index]) for job in jobs}
        has_replicates = any(key in options for options in settings.values() for key in _REPLICATE_KEYS)
        for job in jobs:
            label = " ".join(
                f"{key}={value}" for key, value in settings[job.index].items() if key not in _REPLICATE_KEYS
            )
            groups[label if has_replicates else f"{job.index}: {label}"].append(job)
        rows = {label: [job_rows[job.index] for job in group] for label, group in groups.items()}
        summaries = {label: _average_rows(group) if has_replicates else group[0] for label, group in rows.items()}
        ranking = _rank_rows(summaries, metric)
        _write_table(self.table_path, list(ranking.values()))
        if has_replicates:
            _write_table(self.directory / "jobs.csv", list(job_rows.values()))
        else:
            (self.directory / "jobs.csv").unlink(missing_ok=True)

        key, title = (
            (f"val/{metric}", f"validation {_RANKING_METRICS[metric][0]}")
            if scores
            else ("train/loss", "training loss")
        )
        curves = [curve for label in ranking if (curve := _average_curves(label, groups[label], key))]
        with write_file_atomically(self.plot_path) as staging_path:
            write_sweep_plot(curves, title, staging_path)
        return list(ranking.values())


def compute_objective(outcome: dict[str, Any]) -> float:
    """Compute the value that a sweeper maximizes.

    Args:
        outcome: The record of a finished run.

    Returns:
        The validation Dice, else the negative landmark error in mm, else the local correlation; NaN without validation.
    """
    metric = _select_common_metric([outcome["kept"]] if outcome["kept"] else [])
    return _RANKING_METRICS[metric][1] * float(outcome["kept"].get(f"val/{metric}", "nan"))


def _select_common_metric(scores_per_job: list[dict[str, float]]) -> str:
    return next(name for name in _RANKING_METRICS if all(f"val/{name}" in scores for scores in scores_per_job))


def _parse_overrides(overrides: Sequence[str], omitted: set[str]) -> dict[str, str]:
    parts = (override.lstrip("+").partition("=") for override in overrides if override not in omitted)
    return {key: value for key, _, value in parts}


def _create_row(job: SweepJob, settings: dict[str, str]) -> Row:
    row: Row = {"job": job.index, **settings}
    if (outcome := job.outcome) is None:
        return row | {"error": (job.error or "no model").splitlines()[-1].removeprefix("Error: ")}
    row |= {name: outcome["kept"][f"val/{name}"] for name in SCORE_NAMES if f"val/{name}" in outcome["kept"]}
    row |= {"steps_done": outcome["steps"], "minutes_spent": outcome["seconds"] / 60}
    return row | {"parameters": outcome["parameters"]}


def _average_rows(rows: list[Row]) -> Row:
    """Average the finished folds and seeds of one setting. The scores also get their sample standard deviation."""
    finished_rows = [row for row in rows if "error" not in row]
    average: Row = {"job": " ".join(str(row["job"]) for row in rows), "run_count": len(finished_rows)}
    for name, value in (finished_rows or rows)[0].items():
        if name in ("job", *_REPLICATE_KEYS) or not all(name in row for row in finished_rows):
            continue
        values = [row[name] for row in finished_rows]
        average[name] = value if isinstance(value, str) else type(value)(statistics.mean(values))
        if name in SCORE_NAMES and len(values) > 1:
            average[f"{name}_std"] = statistics.stdev(values)
    return average | next(({"error": f"job {row['job']}: {row['error']}"} for row in rows if "error" in row), {})


def _rank_rows(rows: dict[str, Row], metric: str) -> dict[str, Row]:
    """Sort and number the rows. One with an error gets no rank, since its mean would omit a fold."""
    labels = [label for label, row in rows.items() if metric in row and "error" not in row]
    labels.sort(key=lambda label: -_RANKING_METRICS[metric][1] * rows[label][metric])
    ranks = {label: rank for rank, label in enumerate(labels, 1)}
    labels += sorted((label for label in rows if label not in ranks), key=lambda label: "error" in rows[label])
    return {label: {"rank": ranks.get(label), **rows[label]} for label in labels}


def _average_curves(label: str, jobs: list[SweepJob], key: str) -> LearningCurve | None:
    """Average the histories of the finished jobs, over the validations that all of them have."""
    curves, scores = [], []
    for outcome in filter(None, (job.outcome for job in jobs)):
        if points := [(entry["seconds"] / 60, entry[key]) for entry in outcome["history"] if key in entry]:
            curves.append(points)
            scores.append(outcome["kept"].get(key, points[-1][1]))
    points = [
        (statistics.fmean(minutes for minutes, _ in step), statistics.fmean(score for _, score in step))
        for step in zip(*curves, strict=False)
    ]
    return LearningCurve(label or "all jobs", points, statistics.fmean(scores)) if curves else None


def _write_table(path: Path, rows: list[Row]) -> None:
    stream = io.StringIO()
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(stream, sorted(columns, key=lambda name: name == "error"))
    writer.writeheader()
    for row in rows:
        writer.writerow({name: escape_formula(cell) if isinstance(cell, str) else cell for name, cell in row.items()})
    with write_file_atomically(path) as staging_path:
        staging_path.write_bytes(encode_csv(stream.getvalue()))
