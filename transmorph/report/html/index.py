"""The cohort index: a page that lists the cases, worst first, with links to their reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transmorph.report.html.page import SCORE_DESCRIPTIONS, format_score, load_template

THUMBNAIL_FILENAME = "thumbnail.jpg"
STATUS_ORDER = ("error", "pending", "failed", "check", "ok")
"""Worst first."""
_OUTLIER_DISTANCE = 3  # Standard deviations. A case at or above this distance is highlighted.


class CohortIndexEntry(NamedTuple):
    """One case in the cohort index.

    Attributes:
        id: the case ID.
        directory_name: the case's directory, relative to the index.
        status: one of `STATUS_ORDER`.
        reasons: the reasons for the status.
        notes: warnings about the case.
        scores: the metrics after registration, or None without a result.
        initial_scores: the metrics before registration.
        distance: the distance of the case's worst metric from the cohort median, in standard deviations.
        measure: a description of that metric.
    """

    id: str
    directory_name: str
    status: str
    reasons: Sequence[str]
    notes: Sequence[str]
    scores: Mapping[str, float | None] | None
    initial_scores: Mapping[str, float | None]
    distance: float | None
    measure: str


def render_index(entries: Sequence[CohortIndexEntry]) -> str:
    """Render the cohort index. Thumbnails are linked from the case directories and loaded lazily.

    Args:
        entries: the cases, in display order.

    Returns:
        The HTML text.
    """
    counts = Counter(entry.status for entry in entries)
    present = {key for entry in entries for key, value in (entry.scores or {}).items() if value is not None}
    columns = {key: description for key, description in SCORE_DESCRIPTIONS.items() if key in present}
    return load_template("index.html").render(
        entries=entries,
        counts={status: counts[status] for status in STATUS_ORDER if counts[status]},
        columns=columns,
        format_score=format_score,
        thumbnail=THUMBNAIL_FILENAME,
        outlier_distance=_OUTLIER_DISTANCE,
    )
