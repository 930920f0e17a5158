"""Files that name the IDs of a label map: tables, JSON, and the colour tables of FreeSurfer, 3D Slicer and ITK-SNAP."""

import json
import re
from pathlib import Path

from transmorph.errors import InputError
from transmorph.io.errors import PathName, require_file, wrap_read_errors
from transmorph.io.tables import NOT_UTF8_MESSAGE, has_undecoded_bytes, iter_csv_rows, read_table, read_text

_ID_COLUMNS = ("label_id", "label_number", "label_index", "label_value", "index", "id", "value", "number", "label")
_NAME_COLUMNS = ("name", "label_name", "structure", "structure_name", "region", "label")
_LABEL_ID = re.compile(r"([+-]?\d{1,18})([.,]0{1,2})?")
_ITK_SNAP_LINE = re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"')
_HEADERLESS_LINE = re.compile(r'"?(-?\d+)"?(?: *([,;\t|])|\s*[:=]|[.)] | +[-\N{EN DASH}] | +)(.*)')
_COLOUR_FIELD_COUNT = 4  # Red, green, blue and alpha.


def read_label_names(path: PathName) -> dict[int, str]:
    """Read the names of labels.

    Args:
        path: a CSV or TSV file with columns such as `id` and `name`; lines of an ID and a name; a colour table; or
            JSON that maps IDs to names or names to IDs, also under `labels`, as in nnU-Net's dataset.json.

    Returns:
        The non-empty names by label ID, with normalized white space.
    """
    file = require_file(path)
    with wrap_read_errors(path, "label names"):
        text = read_text(file)
        if has_undecoded_bytes(text):
            raise InputError(NOT_UTF8_MESSAGE)
        lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1)}
        lines = {number: line for number, line in lines.items() if line.strip(",;|") and not line.startswith("#")}
        if text.lstrip().startswith("{"):
            entries = _parse_json(text)
        elif all(map(_HEADERLESS_LINE.fullmatch, lines.values())):
            entries = {f"line {number}": _parse_headerless_line(number, line) for number, line in lines.items()}
        else:
            entries = _read_named_columns(file)
        names: dict[int, str] = {}
        for location, (label, name) in entries.items():
            if not (match := _LABEL_ID.fullmatch(label)):
                raise InputError(f"{location} has {label!r:.60} for a label ID. Write an integer.")
            if (name := " ".join(name.split())) and names.setdefault(int(match[1]), name) != name:
                raise InputError(f"{location} gives label {match[1]} a second name, {name!r:.60}. Keep one.")
        if not names:
            raise InputError("it names no label. Write lines such as 17,Hippocampus.")
    return names


def _parse_json(text: str) -> dict[str, tuple[str, str]]:
    document, entries = json.loads(text), {}
    mapping = document["labels"] if isinstance(document.get("labels"), dict) else document
    for key, value in mapping.items():
        location = f"the key {key!r:.60}"
        if not isinstance(value, str | int):
            raise InputError(f'{location} has {value!r:.60}. Write one ID and one name, as in "17": "Hippocampus".')
        entries[location] = (key, value) if isinstance(value, str) and _LABEL_ID.fullmatch(key) else (str(value), key)
    return entries


def _parse_headerless_line(number: int, line: str) -> tuple[str, str]:
    if match := _ITK_SNAP_LINE.fullmatch(line):
        return match[1], match[2]
    match = _HEADERLESS_LINE.fullmatch(line)
    assert match is not None
    words = match[3].split()
    if len(words) > _COLOUR_FIELD_COUNT and all(map(str.isdecimal, words[-_COLOUR_FIELD_COUNT:])):
        return match[1], " ".join(words[:-_COLOUR_FIELD_COUNT])
    if match[2]:
        cells = [cell for cell in next(iter_csv_rows([line], match[2], number))[1][1:] if cell.strip()]
        if len(cells) > 1:
            raise InputError(f"line {number} has several cells after the ID. Add a header with `id` and `name`.")
        return match[1], "".join(cells)
    return match[1], match[3]


def _read_named_columns(path: Path) -> dict[str, tuple[str, str]]:
    column_sets = [(label, name) for label in _ID_COLUMNS for name in _NAME_COLUMNS if label != name]
    table = read_table(path, column_sets, "`id` and `name`", _LABEL_ID.fullmatch)
    label, name = table.key_columns
    records = table.get_records(table.key_columns)
    return {f"line {number}": (row[label], row[name]) for number, row in records.items() if row[label][:1] != "#"}
