"""The tables of a comparison, as plain text cells that each output format escapes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from transmorph.evaluation.comparison import (
    METRICS,
    STRUCTURE_METRICS,
    UNREGISTERED,
    Comparison,
    ScoreKey,
    ScoreSummary,
)
from transmorph.evaluation.statistics import CONFIDENCE_LEVEL, SIGNIFICANCE_LEVEL, compute_min_case_count

_NO_VALUE = "\N{EN DASH}"
_BOLD_NOTE = " Bold: the best mean."
_P_VALUE_DECIMALS = 3
_MAX_LISTED_CASES = 5  # In a caption.


class TableCell(NamedTuple):
    """A cell of a table.

    Attributes:
        text: plain text.
        is_best: whether it is set in bold, as the best mean.
        is_significant: whether it gets an asterisk, for a significant difference from the reference method.
    """

    text: str
    is_best: bool = False
    is_significant: bool = False


@dataclass(frozen=True)
class ResultTable:
    """A table whose first column names the rows.

    Attributes:
        name: the stem of its file name.
        title: its heading on the page.
        caption: plain text.
        header: the column titles.
        rows: the cells of each row.
    """

    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[TableCell]]

    def format_text(self) -> str:
        """Format the table for a terminal, in ASCII apart from the users' names."""
        lines = [self.header, *([cell.text + "*" * cell.is_significant for cell in row] for row in self.rows)]
        lines = [[_to_terminal_text(text) for text in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        rows = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*rows, _to_terminal_text(self.caption.replace(_BOLD_NOTE, ""))])


def _to_terminal_text(text: str) -> str:
    return replace_unprintable(text).replace("±", "+-").replace(_NO_VALUE, "-")


def replace_unprintable(text: str) -> str:
    """Replace the control characters and undecodable bytes of `text`, which no output format can display."""
    return "".join(character if character.isprintable() else " " if character.isspace() else "?" for character in text)


def create_tables(comparison: Comparison) -> list[ResultTable]:
    """Create every table that has a row.

    Args:
        comparison: the statistics.

    Returns:
        The summary, the intervals and tests, and one table for each metric that has scores per structure.
    """
    tables = [create_summary_table(comparison), _create_test_table(comparison)]
    tables += [_create_structure_table(comparison, metric) for metric in STRUCTURE_METRICS]
    return [table for table in tables if table.rows]


def create_summary_table(comparison: Comparison) -> ResultTable:
    """Tabulate the mean and the standard deviation of each method and metric.

    Args:
        comparison: the statistics.

    Returns:
        The table, with a row per method.
    """
    keys = comparison.get_keys()
    columns = [_create_mean_cells(comparison, key) for key in keys]
    rows = [[TableCell(name), *(cells[name] for cells in columns)] for name in (UNREGISTERED, *comparison.methods)]
    caption = f"Mean ± SD {describe_cases(comparison)}{_describe_marks(comparison, keys, 'the methods')}"
    header = ["Method", *(comparison.get_title(key.metric) for key in keys)]
    return ResultTable("summary", "Summary", caption, header, rows)


def _create_structure_table(comparison: Comparison, metric: str) -> ResultTable:
    keys, title = comparison.get_keys(metric), comparison.get_title(metric)
    rows = [[TableCell(str(key.structure)), *_create_mean_cells(comparison, key).values()] for key in keys]
    marks = _describe_marks(comparison, keys, "the methods and structures")
    caption = f"{title} by structure: mean ± SD {describe_cases(comparison)}{marks}"
    header = ["Structure", UNREGISTERED, *comparison.methods]
    return ResultTable(get_structure_file_stem(metric), f"{title} by structure", caption, header, rows)


def get_structure_file_stem(metric: str) -> str:
    """Return the stem of the table and the figure of `metric` by structure."""
    return f"{metric.removesuffix('_mm')}_by_structure"


def _create_test_table(comparison: Comparison) -> ResultTable:
    rows = []
    for key in comparison.get_keys():
        summaries = [summary for name, summary in comparison.summaries[key].items() if name != UNREGISTERED]
        for summary in summaries:
            decimals = METRICS[key.metric].decimals
            texts = [
                comparison.get_title(key.metric) if summary is summaries[0] else "",
                summary.method,
                str(summary.case_count),
                _format_interval(summary.mean, summary.ci_low, summary.ci_high, decimals),
                _format_interval(summary.difference, summary.difference_ci_low, summary.difference_ci_high, decimals),
                _format_number(summary.p_value, _P_VALUE_DECIMALS),
            ]
            p_holm = TableCell(_format_number(summary.p_holm, _P_VALUE_DECIMALS), False, _is_significant(summary))
            rows.append([*map(TableCell, texts), p_holm])
    caption = (
        f"Means, and mean paired differences from {comparison.methods[0]}, with {CONFIDENCE_LEVEL:.0%} percentile "
        f"bootstrap intervals, {describe_cases(comparison)} The p-values are of two-sided Wilcoxon signed-rank tests, "
        "before and after Holm's correction over the methods. The intervals are not corrected."
    )
    header = ["Metric", "Method", "n", "Mean [CI]", "Difference [CI]", "p", "p (Holm)"]
    return ResultTable("tests", "Intervals and tests", caption, header, rows)


def describe_cases(comparison: Comparison) -> str:
    """Return the end of a caption's sentence: the number of cases, and which are excluded from `comparison`."""
    count = len(comparison.case_ids)
    if not (missing := comparison.missing_results):
        return f"over {count} case{'s' * (count != 1)}."
    entries = [f"{case_id} ({method})" for case_id, method, _ in missing[:_MAX_LISTED_CASES]]
    more = f" and {len(missing) - len(entries)} more" * (len(missing) > len(entries))
    return f"over {count} of {len(comparison.scores)} cases. Excluded for a missing result: {', '.join(entries)}{more}."


def _describe_marks(comparison: Comparison, keys: list[ScoreKey], family: str) -> str:
    summaries = [summary for key in keys for summary in comparison.summaries[key].values()]
    text = _BOLD_NOTE * (len(comparison.methods) > 1)
    if test_counts := Counter(summary.metric for summary in summaries if summary.p_holm is not None):
        text += (
            f" *: differs from {comparison.methods[0]} at p < {SIGNIFICANCE_LEVEL:g} (two-sided Wilcoxon signed-rank "
            f"test, with Holm's correction over {family})."
        )
        # The metric with the most tests has all the methods. Time often has fewer.
        min_case_count = compute_min_case_count(max(test_counts.values()))
        if len(comparison.case_ids) < min_case_count and not any(map(_is_significant, summaries)):
            text += f" A significant difference needs at least {min_case_count} cases."
    if any(summary.case_count < len(comparison.case_ids) for summary in summaries):
        text += " (n): the number of cases, where the score is undefined in some."
    return text


def _create_mean_cells(comparison: Comparison, key: ScoreKey) -> dict[str, TableCell]:
    """Return a cell for `UNREGISTERED` and each method. Means that are equal as displayed are all the best."""
    spec, summaries = METRICS[key.metric], comparison.summaries[key]
    means = [summary.mean for name, summary in summaries.items() if name != UNREGISTERED]
    best_text = _format_number((max if spec.is_higher_better else min)(means), spec.decimals)
    cells = dict.fromkeys((UNREGISTERED, *comparison.methods), TableCell(_NO_VALUE))
    for name, summary in summaries.items():
        text = _format_number(summary.mean, spec.decimals)
        is_best = text == best_text and name != UNREGISTERED and len(means) > 1
        text += "" if summary.sd is None else f" ± {summary.sd:.{spec.decimals}f}"
        text += f" ({summary.case_count})" * (summary.case_count < len(comparison.case_ids))
        cells[name] = TableCell(text, is_best, _is_significant(summary))
    return cells


def _is_significant(summary: ScoreSummary) -> bool:
    return summary.p_holm is not None and summary.p_holm < SIGNIFICANCE_LEVEL


def _format_number(value: float | None, decimals: int) -> str:
    """Format a non-negative number. A small one is not rounded to 0, which would claim that nothing folds."""
    if value is None:
        return _NO_VALUE
    return f"<{10**-decimals:.{decimals}f}" if 0 < value < 10**-decimals else f"{value:.{decimals}f}"


def _format_interval(value: float | None, low: float | None, high: float | None, decimals: int) -> str:
    if value is None:
        return _NO_VALUE
    return f"{value:z.{decimals}f}" + ("" if low is None else f" [{low:z.{decimals}f}, {high:z.{decimals}f}]")


def list_score_records(comparison: Comparison) -> list[dict[str, Any]]:
    """List every score, also of the cases that the statistics exclude.

    Args:
        comparison: the scores.

    Returns:
        The rows of `scores.csv`: for each case and method, one for the whole case and one for each structure.
    """
    records, included_ids = [], set(comparison.case_ids)
    for case_id, case in comparison.scores.items():
        for method, result in case.items():
            rows: dict[str | None, dict[str, float | None]] = {None: dict.fromkeys(METRICS)}
            for (metric, structure), value in result.values.items():
                rows.setdefault(structure, dict.fromkeys(METRICS))[metric] = value
            status = {"included": case_id in included_ids, "verdict": result.verdict, "error": result.error}
            records += [
                {"id": case_id, "method": method, "structure": name} | row | status for name, row in rows.items()
            ]
    return records
