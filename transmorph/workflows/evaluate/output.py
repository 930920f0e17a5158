"""Writing scores to a JSON or CSV file."""

from pathlib import Path
from typing import Any

from transmorph.errors import InputError
from transmorph.io.atomic import write_file_atomically
from transmorph.io.errors import PathName
from transmorph.io.json_text import format_json
from transmorph.io.tables import encode_csv, escape_formula, format_csv_records

FORMAT_VERSION = 1


def check_scores_path(path: PathName) -> None:
    """Reject an output path whose suffix is neither .json nor .csv.

    Args:
        path: the output file.
    """
    if Path(path).suffix.lower() not in (".json", ".csv"):
        raise InputError(f"{path}: scores cannot be written in this format. Use the suffix .json or .csv.")


def write_scores(scores: dict[str, Any], path: PathName) -> None:
    """Write scores atomically.

    Args:
        scores: the result of `evaluate`.
        path: a .json or .csv file.
    """
    if Path(path).suffix.lower() == ".json":
        text = format_json({"format_version": FORMAT_VERSION, **scores})
    elif "cases" in scores:
        rows = [{"id": escape_formula(name), **_flatten_scores(case)} for name, case in scores["cases"].items()]
        text = format_csv_records(rows)
    else:
        text = format_csv_records([_flatten_scores(scores)])
    with write_file_atomically(path) as file:
        file.write_bytes(encode_csv(text))


def _flatten_scores(scores: dict[str, Any]) -> dict[str, Any]:
    labels = scores.get("labels", {})
    label_columns = {f"{name}_{label}": value for label, row in labels.items() for name, value in row.items()}
    return {name: value for name, value in scores.items() if name != "labels"} | label_columns
