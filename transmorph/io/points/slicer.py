"""3D Slicer's landmark files: .fcsv and .mrk.json."""

import difflib
import json
import math
import re
from functools import lru_cache
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.io.points.base import WORLD_TO_RAS, PointFile, convert_from_ras, convert_to_ras
from transmorph.io.tables import encode_text, format_csv_rows, iter_csv_rows, parse_numbers

_POSITION_STATUSES = ("undefined", "preview", "defined", "missing")  # An .fcsv file stores the index.
_FCSV_STATUS_COLUMN = 14  # Slicer 5 appends it to each row, but not to the header's column list.
_POINT_MARKUP_TYPES = ("fiducial", "line", "angle", "curve", "closedcurve")
_MM_PER_UNIT = {"mm": 1.0, "um": 1e-3}
_MARKUP_KEYS = ("type", "coordinateSystem", "coordinateUnits", "controlPoints", "position", "positionStatus")
_MIN_KEY_SIMILARITY = 0.9  # By difflib; no other key of the schema is this close to one of those.


def parse_fiducials(text: str) -> PointFile:
    """Parse a Slicer fiducial list. Control points without a defined position are skipped.

    Args:
        text: the content of an .fcsv file.

    Returns:
        The points in RAS mm, with a writer for the same format.
    """
    comments: list[str] = []
    rows: dict[int, list[str]] = {}
    for line, content in enumerate(text.split("\n"), 1):
        if content.lstrip('" ').startswith("#"):
            comments.append(content)
        elif content.strip(", \t"):
            rows.update(iter_csv_rows([content], first_line=line))  # Slicer's records never span lines.
    system = _parse_fiducial_header("\n".join(comments))
    cells, first_line = {}, min(rows, default=0)
    for line, row in rows.items():
        if len(row) != len(rows[first_line]):
            raise InputError(
                f"line {line} has {len(row)} cells, but line {first_line} has {len(rows[first_line])}. "
                "Save the file again in 3D Slicer."
            )
        code = row[_FCSV_STATUS_COLUMN].strip() if len(row) > _FCSV_STATUS_COLUMN else "defined"
        status = {str(index): name for index, name in enumerate(_POSITION_STATUSES)}.get(code, code)
        if _is_defined(status, f"line {line}"):
            cells[line] = [*row, "", "", ""][1:4]

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        moved = dict(zip(cells, convert_from_ras(points, system, 3, None).tolist(), strict=True))
        body = format_csv_rows([[row[0], *moved.get(line, row[1:4]), *row[4:]] for line, row in rows.items()])
        return encode_text("\n".join([*comments, body]))

    unplaced_indices = tuple(index for index, line in enumerate(rows) if line not in cells)
    return PointFile(convert_to_ras(parse_numbers(cells), system, None), (".fcsv",), encode_points, unplaced_indices)


def _parse_fiducial_header(comments: str) -> str:
    """Validate the comments of an .fcsv file, and return its coordinate system."""
    for columns in re.findall(r"#\s*columns\s*=(.*)", comments, re.IGNORECASE):
        if [name.strip('" ') for name in columns.casefold().split(",")[1:4]] != ["x", "y", "z"]:
            raise InputError(f"the columns are '{columns.strip()}', but x,y,z must follow the ID. Reorder them.")
    names = re.findall(r"CoordinateSystem\s*=\s*(\w+)", comments, re.IGNORECASE)
    systems = {_validate_coordinate_system({"0": "RAS", "1": "LPS"}.get(name, name)) for name in names}
    # Only Slicer 3's fiducial lists, which are RAS, omit the coordinate system.
    if len(systems) > 1 or (not systems and "markups fiducial" in comments.casefold()):
        raise InputError(f"it declares {len(systems)} coordinate systems. Give it one '# CoordinateSystem = ' line.")
    return systems.pop() if systems else "RAS"


def parse_markups(text: str) -> PointFile:
    """Parse a Slicer markups file. Control points without a defined position are skipped.

    Args:
        text: the content of an .mrk.json file.

    Returns:
        The points in RAS mm, with a writer for the same format.
    """
    document = json.loads(text, object_pairs_hook=_create_json_object)
    if not isinstance(document, dict) or "markups" not in document:
        raise InputError("it has no key 'markups', so it is not a 3D Slicer markups file. Save the points as CSV.")
    control_points, axis_scales, unplaced_indices = [], [], []
    entries = [(markup, point) for markup in document["markups"] for point in markup.get("controlPoints", [])]
    for index, (markup, point) in enumerate(entries):
        markup_scales, position = _get_axis_scales(markup), point.get("position")
        name = f"control point {index + 1}"
        if not _is_defined(point.get("positionStatus", "defined" if "position" in point else "undefined"), name):
            unplaced_indices.append(index)
        elif isinstance(position, list) and len(position) == 3 and all(map(_is_finite_number, position)):
            control_points.append(point)
            axis_scales.append(markup_scales)
        else:
            raise InputError(
                f"{name} has the position {json.dumps(position)}. "
                "Give it three finite numbers, or the positionStatus 'undefined'."
            )
    to_ras = np.reshape(axis_scales, (-1, 3))
    positions = np.array([point["position"] for point in control_points], dtype=np.float64).reshape(to_ras.shape)

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        for point, position in zip(control_points, (points / to_ras).round(6).tolist(), strict=True):
            point["position"] = position
        return encode_text(json.dumps(document, indent=4, ensure_ascii=False))

    points = convert_to_ras(positions * to_ras, "RAS", None)
    return PointFile(points, (".mrk.json", ".json"), encode_points, tuple(unplaced_indices))


def _create_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject a repeated or misspelled key, for which a default or another value would silently be used."""
    for key in _MARKUP_KEYS:
        spellings = [name for name, _ in pairs if _is_spelling_of(name, key)]
        if spellings not in ([], [key]):
            raise InputError(f"an object has the keys {spellings}. Write '{key}' once, with this spelling.")
    return dict(pairs)


@lru_cache(maxsize=1024)
def _is_spelling_of(name: str, key: str) -> bool:
    return difflib.SequenceMatcher(None, name.casefold(), key.casefold()).ratio() >= _MIN_KEY_SIMILARITY


def _get_axis_scales(markup: dict[str, Any]) -> np.ndarray:
    """Return the (3,) factors from a markup's coordinates to RAS mm."""
    if str(markup.get("type", "Fiducial")).casefold() not in _POINT_MARKUP_TYPES:
        raise InputError(f"markups of type {markup['type']} are not supported. Save them as a point list.")
    units = markup.get("coordinateUnits", "mm")
    unit = units[0] if isinstance(units, list) else units  # A list is a code, its scheme and its meaning.
    if unit not in _MM_PER_UNIT:
        raise InputError(f"the coordinateUnits are '{unit}'. Save the points in mm or um.")
    system = _validate_coordinate_system(markup.get("coordinateSystem", "LPS"))
    return _MM_PER_UNIT[unit] * WORLD_TO_RAS[system].diagonal()[:3]


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_defined(status: object, point_name: str) -> bool:
    if str(status).casefold() not in _POSITION_STATUSES:
        raise InputError(f"{point_name} has the unknown position status '{status}'. Save the file again in 3D Slicer.")
    return str(status).casefold() == "defined"


def _validate_coordinate_system(name: object) -> str:
    if (system := str(name).upper()) not in WORLD_TO_RAS:
        raise InputError(f"the coordinate system is '{name}'. Save the points in RAS or LPS.")
    return system
