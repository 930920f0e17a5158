"""Scoring every method on one case, with the scores of `evaluate`."""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.comparison import METRICS, STRUCTURE_METRICS, UNREGISTERED, CaseScores, ScoreKey
from transmorph.io.datasets.manifests import RegistrationCase
from transmorph.io.errors import expand_path, wrap_read_errors
from transmorph.io.images import read_image, read_labels
from transmorph.io.versions import RESULT_VERSION, check_version
from transmorph.workflows.compare.methods import MethodResults
from transmorph.workflows.evaluate.pair import EvaluationInputs, Scores, score_pair

# Equal distances between different voxels differ by rounding errors, which a rank test would count as differences.
_SCORE_DECIMALS = 9
_MIN_SDLOGJ = 1e-4  # A lower value is the float32 rounding error of a linear transform's constant Jacobian.


def load_case_inputs(case: RegistrationCase) -> EvaluationInputs:
    """Read a case's images once, for all methods.

    Args:
        case: a row of the case list.

    Returns:
        The inputs, with `Image`s in place of the image paths.
    """
    return EvaluationInputs(
        read_image(case.fixed),
        read_image(case.moving),
        case.fixed_labels and read_labels(case.fixed_labels),
        case.moving_labels and read_labels(case.moving_labels),
        case.fixed_points,
        case.moving_points,
        case.fixed_mask and read_image(case.fixed_mask),
    )


class CaseScorer:
    """Scores cases, and collects the structures that they contain.

    Args:
        methods: the methods to score.
        label_names: the structure of each label ID. Labels of the same name are averaged.
        times: by method name and case ID, run times in seconds that replace those in `metrics.json`.
    """

    def __init__(
        self, methods: Sequence[MethodResults], label_names: Mapping[int, str], times: Mapping[tuple[str, str], float]
    ) -> None:
        self.methods, self.label_names, self.times = methods, label_names, times
        self.label_ids: set[int] = set()

    @property
    def structures(self) -> list[str]:
        """The names of the structures scored so far, by ascending label ID."""
        return list(dict.fromkeys(map(self._get_structure_name, sorted(self.label_ids))))

    def score_case(self, case_id: str, inputs: EvaluationInputs) -> dict[str, CaseScores]:
        """Score the identity and every method. Invalid inputs raise an error, but an unusable result is recorded.

        Args:
            case_id: the case's ID.
            inputs: its data, from `load_case_inputs`.

        Returns:
            The scores by method name, including `UNREGISTERED`.
        """
        has_truth = any(item is not None for item in (inputs.moving_labels, inputs.fixed_points, inputs.moving_points))
        initial_scores = score_pair(None, None, inputs, None, is_brief=True) if has_truth else {}
        results = {UNREGISTERED: CaseScores(self._flatten_scores(initial_scores))}
        for method in self.methods:
            if absent_file := method.find_absent_file(case_id):
                results[method.name] = CaseScores(error=f"{absent_file} does not exist.")
                continue
            try:
                results[method.name] = self._score_method(method, case_id, inputs)
            except InputError as error:
                results[method.name] = CaseScores(error=str(error))
        return results

    def _score_method(self, method: MethodResults, case_id: str, inputs: EvaluationInputs) -> CaseScores:
        with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
            scores = score_pair(method.paths[case_id], None, inputs, method.format, is_brief=True)
        for warning in caught:  # Without its name, a warning would not identify the method that lost a label.
            is_about_inputs = "is not scored" in str(warning.message)
            prefix = "" if is_about_inputs else f"{method.name}: "
            warnings.warn(f"{prefix}{warning.message}", warning.category, stacklevel=2)
        if scores["sdlogj"] < _MIN_SDLOGJ:
            scores["sdlogj"] = 0.0
        records = [_read_result_record(path) for path in method.paths[case_id]]
        if all("seconds" in record for record in records):
            scores["seconds"] = sum(record["seconds"] for record in records)
        scores["seconds"] = self.times.get((method.name, case_id), scores.get("seconds"))
        if "tre_mm" in scores and any(record.get("points_steered") for record in records):
            message = (
                f"{method.name} was registered with landmarks. If they are the scored ones, its TRE is optimistic."
            )
            warnings.warn(message, InputWarning, stacklevel=2)
        return CaseScores(self._flatten_scores(scores), records[-1].get("verdict"))

    def _flatten_scores(self, scores: Scores) -> dict[ScoreKey, float]:
        values = defaultdict(list, {ScoreKey(name): [scores[name]] for name in METRICS if scores.get(name) is not None})
        for label, label_scores in scores.get("labels", {}).items():
            self.label_ids.add(label)
            for metric in STRUCTURE_METRICS:
                if label_scores[metric] is not None:
                    values[ScoreKey(metric, self._get_structure_name(label))].append(label_scores[metric])
        return {key: round(fmean(items), _SCORE_DECIMALS) for key, items in values.items()}

    def _get_structure_name(self, label: int) -> str:
        return self.label_names.get(label, f"Label {label}")


def _read_result_record(transform_path: str) -> dict[str, Any]:
    """Return the time, the verdict and the use of landmarks from `register`'s metrics.json; {} for another program."""
    path = expand_path(transform_path)
    path = (path.parent if path.name == "transform.h5" else path) / "metrics.json"
    if not path.is_file():
        return {}
    with wrap_read_errors(path, "a result's metrics"):
        metrics = json.loads(path.read_bytes())
        check_version(path, metrics, RESULT_VERSION)
        converters = {"seconds": float, "verdict": str, "points_steered": bool}
        return {name: convert(metrics[name]) for name, convert in converters.items() if metrics.get(name) is not None}
