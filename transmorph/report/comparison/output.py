"""The files of a comparison."""

import base64
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transmorph.evaluation.comparison import STRUCTURE_METRICS, Comparison
from transmorph.io.tables import encode_csv, escape_formula, format_csv_records
from transmorph.report.comparison.box_plots import render_metric_box_plots, render_structure_box_plots
from transmorph.report.comparison.figures import RenderedFigure, apply_figure_style
from transmorph.report.comparison.latex import format_latex_document, format_latex_table
from transmorph.report.comparison.panel import CaseSlices, render_case_panel
from transmorph.report.comparison.tables import (
    ResultTable,
    create_tables,
    get_structure_file_stem,
    list_score_records,
    replace_unprintable,
)
from transmorph.report.templates import create_template_environment

OUTPUT_FILE_NAMES = (
    *("index.html", "summary.csv", "scores.csv", "comparison.tex", "summary.tex", "tests.tex"),
    *("scores.pdf", "median_case.pdf"),
    *(get_structure_file_stem(metric) + suffix for metric in STRUCTURE_METRICS for suffix in (".tex", ".pdf")),
)
_MIN_INTERVAL_CASE_COUNT = 6  # With fewer, even the range of the values covers the median in under 95% of samples.


def write_comparison(comparison: Comparison, slices: CaseSlices, notes: Sequence[str], directory: Path) -> None:
    """Write the page, the CSV files, the LaTeX tables and the PDF figures.

    Args:
        comparison: the scores and statistics.
        slices: the median case.
        notes: the warnings of scoring, for the page.
        directory: an empty directory, which receives some or all of `OUTPUT_FILE_NAMES`.
    """
    tables = create_tables(comparison)
    with apply_figure_style():
        figures = [
            render_metric_box_plots(comparison),
            render_case_panel(slices),
            *render_structure_box_plots(comparison),
        ]
    summaries = [asdict(summary) for by_method in comparison.summaries.values() for summary in by_method.values()]
    files = {
        "index.html": _render_page(comparison, tables, figures, notes).encode(),
        "summary.csv": _encode_records(summaries),
        "scores.csv": _encode_records(list_score_records(comparison)),
        "comparison.tex": format_latex_document(tables, figures).encode(),
        **{f"{table.name}.tex": format_latex_table(table).encode() for table in tables},
        **{f"{figure.name}.pdf": figure.pdf for figure in figures},
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)


def _encode_records(records: list[dict[str, Any]]) -> bytes:
    rows = [
        {name: escape_formula(value) if isinstance(value, str) else value for name, value in record.items()}
        for record in records
    ]
    return encode_csv(format_csv_records(rows))


def _render_page(
    comparison: Comparison, tables: Sequence[ResultTable], figures: Sequence[RenderedFigure], notes: Sequence[str]
) -> str:
    environment = create_template_environment(__package__)
    environment.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "printable": replace_unprintable}
    return environment.get_template("comparison.html").render(
        comparison=comparison,
        tables={table.name: table for table in tables},
        figures={figure.name: figure for figure in figures},
        notes=notes,
        min_case_count=_MIN_INTERVAL_CASE_COUNT,
    )
