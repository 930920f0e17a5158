"""The methods of a comparison: where each case's transform is, and how long it took."""

import math
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.comparison import UNREGISTERED
from transmorph.io.datasets.learn2reg import is_learn2reg_dataset
from transmorph.io.datasets.manifests import RegistrationCase
from transmorph.io.errors import PathName, require_file, wrap_read_errors
from transmorph.io.tables import is_number, parse_numbers, read_table
from transmorph.io.transforms import TRANSFORM_FORMATS
from transmorph.workflows.evaluate.transform_paths import is_submission, resolve_transform_paths
from transmorph.workflows.transform_chain import ensure_list, get_input_paths

MAX_METHOD_COUNT = 12  # More are not distinguishable in a figure.
MAX_NAME_LENGTH = 40
MethodSources = Mapping[str, PathName | Sequence[PathName]]


@dataclass(frozen=True)
class MethodResults:
    """The results of one method.

    Attributes:
        name: the method's name in the tables.
        paths: by case ID, the chain of transform files or result directories.
        format: their transform format, or None to detect it.
    """

    name: str
    paths: dict[str, list[str]]
    format: str | None

    def find_absent_file(self, case_id: str) -> Path | None:
        """Return the first transform file of the case `case_id` that does not exist, or None."""
        return next((path for path in get_input_paths(self.paths[case_id]) if not path.exists()), None)


def resolve_methods(
    sources: MethodSources, formats: Mapping[str, str], cases: Sequence[RegistrationCase], pairs: PathName
) -> list[MethodResults]:
    """Validate the methods and locate their results.

    Args:
        sources: by method name, a results directory or a path with `{id}`, or a chain of them.
        formats: by method name, the transform format if it cannot be detected.
        cases: the rows of the case list.
        pairs: the case list's path.

    Returns:
        The methods, in the order of `sources`. Each has a result for at least one case.
    """
    if not isinstance(sources, Mapping) or not 0 < len(sources) <= MAX_METHOD_COUNT:
        raise InputError(f"methods must map 1 to {MAX_METHOD_COUNT} names to results, as in {{'ours': 'results'}}.")
    if not isinstance(formats, Mapping):
        raise InputError(f"format must map a method's name to its format, as in {{'flirt': 'fsl'}}, not {formats!r}.")
    for name, file_format in formats.items():
        if name not in sources or file_format not in TRANSFORM_FORMATS:
            raise InputError(
                f"format {name}={file_format} must name one of the methods ({', '.join(map(str, sources))}) "
                f"and one of {', '.join(TRANSFORM_FORMATS)}."
            )
    methods = []
    for name, source in sources.items():
        _check_method_name(name)
        entries = ensure_list(source)
        if not entries or not all(isinstance(entry, str | PathLike) and str(entry) for entry in entries):
            raise InputError(f"method {name}: {source!r:.80} must be a results directory or a path with {{id}}.")
        detected_format = "learn2reg" if is_learn2reg_dataset(pairs) and is_submission(entries) else None
        paths = {case.id: resolve_transform_paths(case, entries) for case in cases}
        method = MethodResults(name, paths, formats.get(name, detected_format))
        if all(method.find_absent_file(case.id) for case in cases):
            raise InputError(
                f"method {name} has no result for any case of {pairs}: {method.find_absent_file(cases[0].id)} does "
                "not exist. Give the output directory of register --pairs, or a path with {id}."
            )
        methods.append(method)
    return methods


def _check_method_name(name: object) -> None:
    is_text = isinstance(name, str) and name.strip() and not any(unicodedata.category(c)[0] == "C" for c in name)
    if not is_text or len(str(name)) > MAX_NAME_LENGTH or name == UNREGISTERED:
        raise InputError(
            f"The method name {name!r:.80} must have 1 to {MAX_NAME_LENGTH} printable characters, and differ from "
            f"{UNREGISTERED}, which is always listed. Write NAME=RESULTS."
        )


def read_times(path: PathName, method_names: Sequence[str], case_ids: Sequence[str]) -> dict[tuple[str, str], float]:
    """Read the run times of other programs.

    Args:
        path: a CSV file with the columns `method`, `id` and `seconds`.
        method_names: the methods of the comparison. Rows of other methods are ignored, with a warning.
        case_ids: the cases of the comparison. A method that has rows needs one of these cases among them.

    Returns:
        The seconds by method name and case ID.
    """
    columns, times = ("method", "id", "seconds"), {}
    with wrap_read_errors(path, "a table of times"):
        records = read_table(require_file(path), [columns], "`method`, `id` and `seconds`", is_number).get_records(
            columns
        )
        for line, row in records.items():
            if not row["seconds"]:
                continue
            seconds = parse_numbers({line: [row["seconds"]]}).item() if is_number(row["seconds"]) else math.nan
            if not seconds >= 0:
                raise InputError(f"line {line} has {row['seconds']!r:.60} under `seconds`. Write a number, like 12.5.")
            if (row["method"], row["id"]) in times:
                raise InputError(f"line {line} repeats the case {row['id']} of {row['method']}. Keep one row.")
            times[row["method"], row["id"]] = seconds
        listed_names, expected_names = {name for name, _ in times}, ", ".join(method_names)
        if listed_names.isdisjoint(method_names):
            raise InputError(f"no row has a time for any of the methods {expected_names}. Check the names.")
        for name in method_names:
            if name in listed_names and not any((name, case_id) in times for case_id in case_ids):
                raise InputError(f"no `id` of {name} is in the case list. Write its IDs, such as {case_ids[0]}.")
    if ignored_names := ", ".join(map(repr, sorted(listed_names - set(method_names)))):
        message = f"{path}: the times of {ignored_names:.200} are ignored, since the methods are {expected_names}."
        warnings.warn(message, InputWarning, stacklevel=2)
    return times
