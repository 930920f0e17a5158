"""The statistics of several methods' scores on the same cases, overall and for each structure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from transmorph.evaluation.statistics import adjust_p_values, compute_mean_interval, compute_wilcoxon_p_value

UNREGISTERED = "Unregistered"
"""The name of the identity transform, which is listed before the methods and is not tested."""


class ScoreKey(NamedTuple):
    """Identifies a score of a case.

    Attributes:
        metric: a key of `METRICS`.
        structure: the structure's name, or None for the case as a whole.
    """

    metric: str
    structure: str | None = None


class MetricSpec(NamedTuple):
    """How a metric is displayed.

    Attributes:
        title: its name and unit; `{unit}` stands for the unit of length.
        decimals: the number of decimal places.
        is_higher_better: whether the best method has the highest mean.
    """

    title: str
    decimals: int
    is_higher_better: bool = False


METRICS = {
    "dice": MetricSpec("Dice", 3, is_higher_better=True),
    "hd95_mm": MetricSpec("HD95 ({unit})", 2),
    "tre_mm": MetricSpec("TRE ({unit})", 2),
    "folded_pct": MetricSpec("Folding (%)", 3),
    "sdlogj": MetricSpec("SDlogJ", 3),
    "seconds": MetricSpec("Time (s)", 2),
}
STRUCTURE_METRICS = ("dice", "hd95_mm")


@dataclass(frozen=True)
class CaseScores:
    """The scores of one method on one case.

    Attributes:
        values: the scores that are defined.
        verdict: of the registration, if it is a result of `register`.
        error: why there are no scores, or None if the method has a usable result.
    """

    values: dict[ScoreKey, float] = field(default_factory=dict)
    verdict: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class ScoreSummary:
    """The statistics of one score of one method. The fields are the columns of `summary.csv`.

    Attributes:
        method: the method's name.
        metric, structure: as in `ScoreKey`.
        case_count: the number of values.
        mean, median, sd: their statistics; `sd` is the sample standard deviation, and None for one case.
        ci_low, ci_high: the bootstrap interval of the mean.
        difference: the mean of this method's score minus the reference method's. None if there is no test.
        difference_ci_low, difference_ci_high: its bootstrap interval.
        p_value: of the Wilcoxon signed-rank test against the reference method.
        p_holm: `p_value` after Holm's correction.
    """

    method: str
    metric: str
    structure: str | None
    case_count: int
    mean: float
    median: float
    sd: float | None
    ci_low: float | None
    ci_high: float | None
    difference: float | None = None
    difference_ci_low: float | None = None
    difference_ci_high: float | None = None
    p_value: float | None = None
    p_holm: float | None = None


@dataclass(frozen=True)
class Comparison:
    """The scores and statistics of several methods.

    Attributes:
        methods: their names. The first is the reference, against which the others are tested.
        scores: by case ID, then by method, including `UNREGISTERED`.
        case_ids: the cases that every method has. Only these enter the statistics.
        samples: by score and method, the values from which the statistics are computed.
        summaries: by score and method.
        length_unit: "mm", or "pixels" for raster images.
    """

    methods: list[str]
    scores: Mapping[str, Mapping[str, CaseScores]]
    case_ids: list[str]
    samples: dict[ScoreKey, dict[str, np.ndarray]]
    summaries: dict[ScoreKey, dict[str, ScoreSummary]]
    length_unit: str

    @classmethod
    def from_scores(
        cls,
        methods: Sequence[str],
        scores: Mapping[str, Mapping[str, CaseScores]],
        structures: Sequence[str],
        length_unit: str = "mm",
    ) -> "Comparison":
        """Compute the statistics.

        Args:
            methods: their names, the reference first.
            scores: by case ID, then by method, including `UNREGISTERED`.
            structures: the names of the structures, in display order.
            length_unit: the unit of the distances.

        Returns:
            The comparison. Scores that no case has are omitted.
        """
        case_ids = [name for name, case in scores.items() if not any(result.error for result in case.values())]
        keys = [
            *map(ScoreKey, METRICS),
            *(ScoreKey(metric, name) for metric in STRUCTURE_METRICS for name in structures),
        ]
        cases = [scores[name] for name in case_ids]
        samples = {key: sample for key in keys if (sample := _collect_samples(cases, methods, key))}
        summaries = {key: dict(_summarize_samples(key, sample, methods[0])) for key, sample in samples.items()}
        _apply_holm_correction(summaries)
        return cls(list(methods), scores, case_ids, samples, summaries, length_unit)

    @property
    def missing_results(self) -> list[tuple[str, str, str]]:
        """The case ID, the method and the reason of each result that could not be scored."""
        return [
            (case_id, method, result.error)
            for case_id, case in self.scores.items()
            for method, result in case.items()
            if result.error
        ]

    def get_keys(self, structure_metric: str | None = None) -> list[ScoreKey]:
        """List the scores of each structure for `structure_metric`, or if that is None, the scores of whole cases."""
        if structure_metric is None:
            return [key for key in self.samples if key.structure is None]
        return [key for key in self.samples if key.structure is not None and key.metric == structure_metric]

    def get_title(self, metric: str) -> str:
        """Return the name and the unit of `metric`."""
        return METRICS[metric].title.format(unit=self.length_unit)

    def select_median_case(self) -> str:
        """Return the ID of the case whose Dice, or else TRE, averaged over the methods, is the (lower) median."""
        key = self.get_keys()[0]
        means = {
            case_id: fmean(self.scores[case_id][method].values[key] for method in self.methods)
            for case_id in self.case_ids
            if all(key in self.scores[case_id][method].values for method in self.methods)
        }
        return sorted(means, key=means.__getitem__)[(len(means) - 1) // 2]


def _collect_samples(
    cases: Sequence[Mapping[str, CaseScores]], methods: Sequence[str], key: ScoreKey
) -> dict[str, np.ndarray]:
    """Return paired samples: those of the cases in which every method that ever has the score has it."""
    methods = [method for method in methods if any(key in case[method].values for case in cases)]
    cases = [case for case in cases if methods and all(key in case[method].values for method in methods)]
    samples = {
        method: np.array([case[method].values[key] for case in cases if key in case[method].values])
        for method in (UNREGISTERED, *methods)
    }
    return {method: values for method, values in samples.items() if len(values)}


def _summarize_samples(
    key: ScoreKey, samples: Mapping[str, np.ndarray], reference: str
) -> Iterator[tuple[str, ScoreSummary]]:
    for method, values in samples.items():
        sd = float(values.std(ddof=1)) if len(values) > 1 else None
        mean, median = float(values.mean()), float(np.median(values))
        summary = ScoreSummary(method, *key, len(values), mean, median, sd, *compute_mean_interval(values))
        if method not in (UNREGISTERED, reference) and reference in samples and len(values) > 1:
            differences = values - samples[reference]
            low, high = compute_mean_interval(differences)
            summary = replace(
                summary,
                difference=float(differences.mean()),
                difference_ci_low=low,
                difference_ci_high=high,
                p_value=compute_wilcoxon_p_value(differences),
            )
        yield method, summary


def _apply_holm_correction(summaries: dict[ScoreKey, dict[str, ScoreSummary]]) -> None:
    """Set `p_holm`. A family is one metric's tests of whole cases, or its tests of all structures."""
    families: dict[tuple[str, bool], dict[tuple[ScoreKey, str], float]] = defaultdict(dict)
    for key, by_method in summaries.items():
        for method, summary in by_method.items():
            if summary.p_value is not None:
                families[key.metric, key.structure is None][key, method] = summary.p_value
    for p_values in families.values():
        for (key, method), p_holm in zip(p_values, adjust_p_values(list(p_values.values())), strict=True):
            summaries[key][method] = replace(summaries[key][method], p_holm=p_holm)
