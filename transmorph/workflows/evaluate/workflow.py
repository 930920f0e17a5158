"""Evaluation of one registration or of a case list, by this or another program."""

from collections.abc import Callable
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from transmorph.errors import InputError
from transmorph.io.atomic import check_output_file
from transmorph.io.datasets.learn2reg import Learn2RegDataset, get_manifest_path, is_learn2reg_dataset
from transmorph.io.datasets.manifests import RegistrationCase, read_cases
from transmorph.io.errors import PathName, prefix_errors, require_file
from transmorph.workflows.evaluate.output import check_scores_path, write_scores
from transmorph.workflows.evaluate.pair import EvaluationInputs, Scores, score_pair
from transmorph.workflows.evaluate.transform_paths import is_submission, resolve_transform_paths
from transmorph.workflows.threads import apply_thread_limit
from transmorph.workflows.transform_chain import TransformSource, get_input_paths

_Job = tuple[TransformSource, TransformSource, EvaluationInputs]  # Forward transform, backward transform, inputs.
_INPUT_NAMES = [field.name for field in fields(EvaluationInputs)]
_FILE_INPUT_NAMES = [name for name in _INPUT_NAMES if not name.endswith("_series")]


@apply_thread_limit
def evaluate(
    transform: TransformSource = None,
    *,
    pairs: PathName | None = None,
    out: PathName | None = None,
    backward: TransformSource = None,
    format: str | None = None,
    protocol: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: Callable[[str, float], None] = lambda case, fraction: None,
    **inputs: Any,
) -> Scores:
    """Score a transform, or the results of a case list; see docs/guides/evaluate.md.

    Args:
        transform: a transform as for `apply`, or None for the identity. With `pairs`, the results directory or a path
            that contains `{id}`.
        pairs: a case list.
        out: a .json or .csv file to write.
        backward: the transform of the reverse registration, for inverse consistency.
        format: the transform file format, if it cannot be detected.
        protocol: learn2reg or transmorph-ixi, to compute that benchmark's scores instead of the default ones.
        threads: the maximum number of CPU threads.
        overwrite: whether to replace an existing `out`.
        progress: called with a task label and its completed fraction.
        **inputs: any of fixed, moving, fixed_labels, moving_labels, fixed_points, moving_points and fixed_mask.
            fixed_series and moving_series select a series of a DICOM directory.

    Returns:
        Scores by metric name. With `pairs`, `{"mean": scores, "cases": {id: scores}}`.
    """
    if unknown := sorted(set(inputs) - set(_INPUT_NAMES)):
        raise InputError(f"Unknown option {unknown[0]!r}. Choose from {', '.join(_INPUT_NAMES)}.")
    if backward is not None and transform is None:
        raise InputError("backward is compared with the forward transform. Pass transform too.")
    if backward is not None and protocol is not None:
        raise InputError("The protocol does not score a backward transform. Omit backward or protocol.")
    defaults = EvaluationInputs(**inputs)
    dataset = Learn2RegDataset.from_file(pairs) if pairs is not None and is_learn2reg_dataset(pairs) else None
    benchmark = None
    if protocol is not None:
        from transmorph.workflows.evaluate.protocols import EvaluationProtocol  # SciPy is slow to import.

        benchmark = EvaluationProtocol(protocol.lower(), dataset.evaluation_labels if dataset else None)
    if pairs is None:
        jobs = {"": (transform, backward, defaults)}
    else:
        rows = read_cases(pairs, for_evaluation=True)
        if benchmark and dataset and not dataset.uses_masked_evaluation:
            rows = [replace(case, fixed_mask=None) for case in rows]
        jobs = {case.id: _create_job(case, transform, backward, defaults) for case in rows}
        if format is None and dataset and is_submission(transform):
            format = "learn2reg"
    files = [file for job in jobs.values() for file in _list_input_paths(*job)]
    if out is not None:
        check_scores_path(out)
        check_output_file(out, overwrite, files + get_input_paths(pairs and get_manifest_path(pairs)))

    def score_job(forward: TransformSource, reverse: TransformSource, case_inputs: EvaluationInputs) -> Scores:
        if benchmark:
            return benchmark.compute_scores(forward, case_inputs, format)
        return score_pair(forward, reverse, case_inputs, format)

    if pairs is None:
        scores = score_job(transform, backward, defaults)
    else:
        # Require every result: a mean over only the cases that have one would be biased upward.
        for name, (forward, reverse, _) in jobs.items():
            with prefix_errors(f"case {name}"):
                for file in get_input_paths(forward, reverse):
                    require_file(file)
        cases: dict[str, Scores] = {}
        for name, job in jobs.items():
            progress("scoring", len(cases) / len(jobs))
            with prefix_errors(f"case {name}"):
                cases[name] = score_job(*job)
        means = _compute_means(list(cases.values()))
        statistics = benchmark.summarize_scores(list(cases.values()), means) if benchmark else {}
        scores = {"mean": means, **statistics, "cases": cases}
    if benchmark:
        scores = {"protocol": benchmark.name, **scores}
    if out is not None:
        write_scores(scores, out)
    return scores


def _create_job(case: RegistrationCase, transform: Any, backward: Any, defaults: EvaluationInputs) -> _Job:
    """Resolve the transform paths and inputs of `case`. `defaults` fills its empty cells."""
    inputs = replace(defaults, **{name: cell for name in _FILE_INPUT_NAMES if (cell := getattr(case, name))})
    paths = [None if source is None else resolve_transform_paths(case, source) for source in (transform, backward)]
    return paths[0], paths[1], inputs


def _list_input_paths(forward: TransformSource, backward: TransformSource, inputs: EvaluationInputs) -> list[Path]:
    images = [getattr(inputs, name) for name in _FILE_INPUT_NAMES if "points" not in name]
    paths = get_input_paths(forward, backward, *images)
    point_sources = inputs.fixed_points, inputs.moving_points
    return paths + [Path(source) for source in point_sources if isinstance(source, str | PathLike)]


def _compute_means(cases: list[Scores]) -> Scores:
    """Average each metric over the cases that have a value for it."""
    names = dict.fromkeys(name for case in cases for name in case if name not in ("labels", "length_unit"))
    samples = {name: [case[name] for case in cases if case.get(name) is not None] for name in names}
    return {name: fmean(values) if values else None for name, values in samples.items()}
