"""Comparison of several methods on one case list."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.comparison import Comparison
from transmorph.io.atomic import check_output_directory, write_directory_atomically
from transmorph.io.coordinates import get_length_unit
from transmorph.io.datasets.learn2reg import get_manifest_path
from transmorph.io.datasets.manifests import RegistrationCase, read_cases
from transmorph.io.errors import PathName, prefix_errors, require_file
from transmorph.io.label_names import read_label_names
from transmorph.report.comparison.output import OUTPUT_FILE_NAMES, write_comparison
from transmorph.report.comparison.panel import CaseSlices
from transmorph.report.comparison.tables import create_summary_table, list_score_records
from transmorph.workflows.compare.methods import MethodResults, MethodSources, read_times, resolve_methods
from transmorph.workflows.compare.scoring import CaseScorer, load_case_inputs
from transmorph.workflows.threads import apply_thread_limit
from transmorph.workflows.transform_chain import get_input_paths, read_transform_chain

_INPUT_COLUMNS = ("fixed", "moving", "fixed_labels", "moving_labels", "fixed_points", "moving_points", "fixed_mask")


@apply_thread_limit
def compare(
    methods: MethodSources,
    *,
    pairs: PathName,
    out: PathName | None = None,
    label_names: PathName | Mapping[int, str] | None = None,
    times: PathName | None = None,
    format: Mapping[str, str] | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: Callable[[str, float], None] = lambda task, fraction: None,
) -> dict[str, Any]:
    """Compare registration methods, with statistics, tables and figures; see docs/guides/compare.md.

    Args:
        methods: by name, a results directory or a path that contains `{id}`, or a list of them for a chain. The
            others are tested against the first.
        pairs: a case list with labels or landmarks.
        out: the directory for the page, the tables and the figures.
        label_names: a file or a mapping that names the label IDs.
        times: a CSV file of other programs' run times, with the columns method, id and seconds.
        format: by method name, the transform format if it cannot be detected.
        threads: the maximum number of CPU threads.
        overwrite: whether to replace an earlier comparison in `out`.
        progress: called with a task label and its completed fraction.

    Returns:
        `summary` and `scores`, the rows of the CSV files of those names; `cases`, the IDs in the statistics;
        `missing`, the `id`, `method` and `reason` of each unusable result; `median_case`; and `table`, as text.
    """
    cases = read_cases(pairs, for_evaluation=True)
    if not any(case.moving_labels or case.moving_points for case in cases):
        raise InputError(
            f"{pairs}: no case has labels or landmarks to compare the methods by. "
            "Add the columns fixed_labels and moving_labels, or fixed_points and moving_points."
        )
    results = resolve_methods(methods, format or {}, cases, pairs)
    if not isinstance(times, str | PathLike | None):
        raise InputError(f"times must be the path of a CSV file with method, id and seconds, not {times!r:.80}.")
    seconds = read_times(times, list(methods), [case.id for case in cases]) if times else {}
    scorer = CaseScorer(results, _resolve_label_names(label_names), seconds)
    input_paths = get_input_paths(get_manifest_path(pairs), label_names, times) + _list_case_files(cases, results)
    if out is not None:
        check_output_directory(out, overwrite, input_paths, OUTPUT_FILE_NAMES)

    with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
        comparison = _score_cases(cases, scorer, progress)
    notes = {str(warning.message): warning.category for warning in caught}
    for message, category in notes.items():
        warnings.warn(message, category, stacklevel=3)
    for case_id, method, reason in comparison.missing_results:
        message = f"case {case_id} is excluded from all statistics, because {method} lacks it: {reason}"
        warnings.warn(message, InputWarning, stacklevel=3)

    median_case = comparison.select_median_case()
    if out is not None:
        progress("drawing", 0)
        slices = _sample_case(next(case for case in cases if case.id == median_case), results)
        with write_directory_atomically(out, overwrite, input_paths) as directory:
            write_comparison(comparison, slices, [text for text in notes if notes[text] is InputWarning], directory)
    return {
        "summary": [asdict(summary) for by_method in comparison.summaries.values() for summary in by_method.values()],
        "scores": list_score_records(comparison),
        "cases": comparison.case_ids,
        "missing": [dict(zip(("id", "method", "reason"), row, strict=True)) for row in comparison.missing_results],
        "median_case": median_case,
        "table": create_summary_table(comparison).format_text(),
    }


def _resolve_label_names(source: PathName | Mapping[int, str] | None) -> dict[int, str]:
    if isinstance(source, str | PathLike | None):
        return {} if source is None else read_label_names(source)
    if not isinstance(source, Mapping):
        raise InputError(f"label_names must be a path or a mapping such as {{1: 'Liver'}}, not {source!r:.80}.")
    for label, name in source.items():
        if not (isinstance(label, Integral) and isinstance(name, str) and name.strip()):
            raise InputError(f"label_names must map integer IDs to names, but maps {label!r} to {name!r}.")
    return {int(label): " ".join(name.split()) for label, name in source.items()}


def _list_case_files(cases: Sequence[RegistrationCase], methods: Sequence[MethodResults]) -> list[Path]:
    """List the inputs and transforms of all cases, and reject a missing input before any case is scored."""
    files: list[Path] = []
    for case in cases:
        with prefix_errors(f"case {case.id}"):
            files += [require_file(path) for column in _INPUT_COLUMNS if (path := getattr(case, column))]
        files += get_input_paths(*(method.paths[case.id] for method in methods))
    return files


def _score_cases(
    cases: Sequence[RegistrationCase], scorer: CaseScorer, progress: Callable[[str, float], None]
) -> Comparison:
    scores, units = {}, set()
    for index, case in enumerate(cases):
        progress("scoring", index / len(cases))
        with prefix_errors(f"case {case.id}"):
            inputs = load_case_inputs(case)
            units.add(get_length_unit(inputs.fixed.grid))
            if len(units) > 1:
                raise InputError("some cases are in pixels and others in mm. Compare them in separate lists.")
            scores[case.id] = scorer.score_case(case.id, inputs)
    progress("statistics", 0)
    if scorer.label_names and scorer.label_ids and not scorer.label_ids & set(scorer.label_names):
        warnings.warn("label_names names none of the scored labels. Check its IDs.", InputWarning, stacklevel=2)
    comparison = Comparison.from_scores(
        [method.name for method in scorer.methods], scores, scorer.structures, units.pop()
    )
    if not comparison.case_ids:
        case_id, method, reason = comparison.missing_results[0]
        raise InputError(f"No case has a usable result of every method. In case {case_id}, {method} has none: {reason}")
    return comparison


def _sample_case(case: RegistrationCase, methods: Sequence[MethodResults]) -> CaseSlices:
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # Scoring has reported them.
        inputs = load_case_inputs(case)
        slices = CaseSlices(case.id, inputs.fixed, inputs.moving, inputs.fixed_labels)
        for method in methods:
            chain = read_transform_chain(method.paths[case.id], inputs.fixed.grid, inputs.moving.grid, method.format)
            slices.add_method(method.name, chain.to_transform())
    return slices
