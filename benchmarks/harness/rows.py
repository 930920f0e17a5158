"""The table rows that run.py prints, and the checks of each row against its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

# The limit on the growth of time and memory for ten times the input. The extra 20% covers caches and timer noise.
MAX_GROWTH = 12


class Measurement(NamedTuple):
    """The cost and accuracy of one tool on one job.

    Attributes:
        seconds: wall time.
        peak_gb: peak resident memory.
        overlap: Dice or IoU, if that is the job's accuracy measure.
        error: a distance, if that is the job's accuracy measure.
    """

    seconds: float
    peak_gb: float | None = None
    overlap: float | None = None
    error: float | None = None

    def format_accuracy(self) -> str:
        """Return the overlap or the error, or an empty string if neither was measured."""
        return "".join(f"{value:.3f}" for value in (self.overlap, self.error) if value is not None)

    def format_cost(self) -> str:
        """Return the time and, if measured, the memory."""
        memory = f", {self.peak_gb:.2f} GB" if self.peak_gb else ""
        return f"{self.seconds:.{3 if self.seconds < 1 else 2}f} s{memory}"


@dataclass(frozen=True)
class Target:
    """The requirements on a measurement. A limit that is None is not checked.

    Attributes:
        time_ratio: the maximum time, as a fraction of the baseline's.
        seconds: the maximum time.
        peak_gb: the maximum memory.
        memory_ratio: the maximum memory, as a fraction of the baseline's.
        error: the maximum error.
        as_accurate: whether the accuracy must be at least the baseline's.
        condition: the description of a further requirement, which the job checks itself.
    """

    time_ratio: float | None = None
    seconds: float | None = None
    peak_gb: float | None = None
    memory_ratio: float | None = None
    error: float | None = None
    as_accurate: bool = False
    condition: str = ""

    def check_limits(self, actual: Measurement, baseline: Measurement | None) -> dict[str, bool | None]:
        """Check a measurement against each limit.

        Args:
            actual: transmorph's measurement.
            baseline: the measurement to compare with, or None if the peer did not run.

        Returns:
            For each limit's description, whether it is met; None if that depends on a missing baseline.
        """
        checks = {}
        if self.time_ratio:
            checks[f"ratio {self.time_ratio:.2f}"] = baseline and actual.seconds <= self.time_ratio * baseline.seconds
        if self.seconds:
            checks[f"{self.seconds:g} s"] = actual.seconds <= self.seconds
        if self.peak_gb:
            checks[f"{self.peak_gb:g} GB"] = actual.peak_gb <= self.peak_gb
        if self.memory_ratio:
            checks[f"{self.memory_ratio:g} of its memory"] = (
                baseline and actual.peak_gb <= self.memory_ratio * baseline.peak_gb
            )
        if self.error:
            checks[f"error {self.error:g}"] = actual.error <= self.error
        if self.as_accurate:
            checks["as accurate"] = baseline and (
                actual.overlap >= baseline.overlap if actual.error is None else actual.error <= baseline.error
            )
        return checks


def _format_status(checks: dict[str, bool | None]) -> str:
    if failures := [name for name, passed in checks.items() if passed is not None and not passed]:
        return f"**no**: {', '.join(failures)}"
    return "no peer" if None in checks.values() else "yes" if checks else ""


@dataclass(frozen=True)
class ComparisonRow:
    """One job, compared with a peer or with another transmorph run.

    Attributes:
        name: the job's description.
        actual: transmorph's measurement.
        target: the requirements on `actual`.
        baseline_name: the peer or run to compare with, if any.
        baseline: its measurement, or None if it did not run.
        accuracy_unit: the unit or name of the accuracy measure.
        condition_met: whether `target.condition` is met.
    """

    TITLES: ClassVar = (
        "Job",
        "transmorph",
        "Baseline",
        "Baseline figures",
        "Ratio",
        "Accuracy: transmorph, baseline",
        "Target",
        "Met",
    )
    name: str
    actual: Measurement
    target: Target
    baseline_name: str = ""
    baseline: Measurement | None = None
    accuracy_unit: str = ""
    condition_met: bool = True

    def format_cells(self) -> list[str]:
        """Return one cell for each of `TITLES`."""
        checks = self.target.check_limits(self.actual, self.baseline)
        checks |= {self.target.condition: self.condition_met} if self.target.condition else {}
        accuracy = ", ".join(filter(None, (run.format_accuracy() for run in (self.actual, self.baseline) if run)))
        baseline_cells = "needs --peers" if self.baseline_name else "", ""
        if self.baseline:
            baseline_cells = self.baseline.format_cost(), f"{self.actual.seconds / self.baseline.seconds:.2f}"
        return [
            self.name,
            self.actual.format_cost(),
            self.baseline_name,
            *baseline_cells,
            accuracy and f"{accuracy} {self.accuracy_unit}",
            ", ".join(checks),
            _format_status(checks),
        ]


@dataclass(frozen=True)
class ScalingRow:
    """One feature through one interface, on a small input, a typical one and one ten times as large.

    Time and memory may grow by at most `MAX_GROWTH`, and the feature must be no slower than its peer at any size.

    Attributes:
        name: the feature and the interface.
        input_sizes: the description of the inputs.
        actual: transmorph's measurement for each size.
        baseline_name: the peer, if any.
        baseline: the peer's measurement for each size that it ran, smallest first.
        skip_reason: displayed if the peer did not run.
    """

    TITLES: ClassVar = (
        "Feature",
        "Inputs",
        "Small",
        "Usual",
        "Ten times",
        "Growth: time, memory",
        "Error, mm",
        "Peer",
        "Ratios",
        "Met",
    )
    name: str
    input_sizes: str
    actual: Sequence[Measurement]
    baseline_name: str = ""
    baseline: Sequence[Measurement] = ()
    skip_reason: str = ""

    def format_cells(self) -> list[str]:
        """Return one cell for each of `TITLES`."""
        ratios = [run.seconds / peer_run.seconds for run, peer_run in zip(self.actual, self.baseline, strict=False)]
        growth, checks = (), {}
        if len(self.actual) == 3:
            typical, large = self.actual[1:]
            growth = large.seconds / typical.seconds, large.peak_gb / typical.peak_gb
            checks = {"time grows": growth[0] <= MAX_GROWTH, "memory grows": growth[1] <= MAX_GROWTH}
        if self.baseline_name:
            checks["slower"] = max(ratios) <= 1 if ratios else None
        return [
            self.name,
            self.input_sizes,
            *(run.format_cost() for run in self.actual),
            *[""] * (3 - len(self.actual)),
            ", ".join(f"{factor:.1f}" for factor in growth),
            ", ".join(f"{run.error:.2f}" for run in self.actual if run.error is not None),
            self.baseline_name,
            ", ".join(f"{ratio:.2f}" for ratio in ratios) or (self.skip_reason if self.baseline_name else ""),
            _format_status(checks),
        ]
