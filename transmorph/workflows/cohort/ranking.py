"""Ranking of a cohort's cases for review: by status, and then by outlier score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transmorph.report.html.index import STATUS_ORDER
from transmorph.workflows.cohort.store import CaseStatus

_MIN_CASE_COUNT = 5  # The median of fewer cases is not representative.
_MAD_TO_STD = 1.4826  # Standard deviation over median absolute deviation, for a normal distribution.


class _OutlierMetric(NamedTuple):
    section: str  # Of metrics.json.
    key: str
    sign: int  # 1 if higher is worse, -1 if lower is worse.
    min_std: float  # In the metric's unit. If nearly all cases agree, a negligible difference must not score high.
    description: str


_OUTLIER_METRICS = (
    _OutlierMetric("evidence", "structure", sign=-1, min_std=0.02, description="few edges line up"),
    _OutlierMetric("evidence", "disagreement", sign=1, min_std=0.005, description="blocks match better elsewhere"),
    _OutlierMetric("evidence", "distortion", sign=1, min_std=0.03, description="strong deformation"),
    _OutlierMetric("evidence", "coverage", sign=-1, min_std=0.05, description="little overlap"),
    _OutlierMetric("after", "local_ncc", sign=-1, min_std=0.02, description="low local correlation"),
    _OutlierMetric("after", "mutual_information", sign=-1, min_std=0.03, description="low mutual information"),
    _OutlierMetric("after", "folded_grid_pct", sign=1, min_std=0.2, description="much folding"),
    _OutlierMetric("after", "dice", sign=-1, min_std=0.02, description="low Dice"),
    _OutlierMetric("after", "tre_mm", sign=1, min_std=0.2, description="large landmark error"),
)


class RankedCase(NamedTuple):
    """A case with its outlier score.

    Attributes:
        case_status: The case.
        distance: The largest one-sided robust z-score of its metrics, at least 0; None if it has none.
        metric_description: Describes the metric with that z-score.
    """

    case_status: CaseStatus
    distance: float | None
    metric_description: str


def rank_cases(statuses: Sequence[CaseStatus]) -> list[RankedCase]:
    """Sort cases from worst to best.

    Args:
        statuses: All cases of the cohort.

    Returns:
        The cases by status, then by decreasing distance, then in their original order.
    """
    z_scores = np.stack([_compute_z_scores(statuses, metric) for metric in _OUTLIER_METRICS], 1)
    cases = []
    for status, row in zip(statuses, z_scores, strict=True):
        distance = round(max(row.max().item(), 0.0), 2) if row.max() > -np.inf else None
        cases.append(RankedCase(status, distance, _OUTLIER_METRICS[row.argmax()].description if distance else ""))
    return sorted(cases, key=lambda case: (STATUS_ORDER.index(case.case_status.status), -(case.distance or 0)))


def _compute_z_scores(statuses: Sequence[CaseStatus], metric: _OutlierMetric) -> np.ndarray:
    """Return robust z-scores, positive where worse than the median, and -inf where a case lacks the metric."""
    raw_values = [(status.metrics or {}).get(metric.section, {}).get(metric.key) for status in statuses]
    values = metric.sign * np.array(raw_values, float)
    is_valid = np.isfinite(values)
    if is_valid.sum() < _MIN_CASE_COUNT:
        return np.full(len(values), -np.inf)
    values -= np.median(values[is_valid])
    std = max(_MAD_TO_STD * np.median(np.abs(values[is_valid])), metric.min_std)
    return np.where(is_valid, values / std, -np.inf)
