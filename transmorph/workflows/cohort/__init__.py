"""Batch registration of many cases, with resumption and per-case error isolation."""

from typing import TYPE_CHECKING

from transmorph.errors import TransmorphError

if TYPE_CHECKING:
    from transmorph.workflows.register.pipeline import Metrics


class FailedCases(TransmorphError):
    """Some cases of a cohort could not run. The results of the others are saved.

    Attributes:
        metrics: The metrics of the cases that ran, by case ID.
        errors: The error messages of the other cases, by case ID.
    """

    metrics: dict[str, "Metrics"]
    errors: dict[str, str]
