"""Landmark files: CSV, elastix, Learn2Reg's, and 3D Slicer's .fcsv and .mrk.json."""

import codecs
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.io.coordinates import RasterGrid
from transmorph.io.datasets.learn2reg import is_learn2reg_directory
from transmorph.io.errors import PathName, require_file, wrap_read_errors
from transmorph.io.points.base import PointFile, convert_from_ras, convert_to_ras
from transmorph.io.points.slicer import parse_fiducials, parse_markups
from transmorph.io.tables import (
    CsvTable,
    encode_csv,
    escape_formula,
    format_csv_rows,
    is_number,
    parse_numbers,
    read_table,
    read_text,
)

_COORDINATE_COLUMNS = ("ras", "lps", "ijk", "xyz", "ij", "xy")
_INDEX_UNITS = ("px", "pixel", "pixels", "vox", "voxel", "voxels")
_IS_PLACED_BY_FLAG = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_points(path: PathName, grid: Grid | None = None) -> np.ndarray:
    """Read a landmark file.

    Args:
        path: a CSV, elastix, Learn2Reg or 3D Slicer file.
        grid: the grid of the points' image. Required for files in voxel coordinates.

    Returns:
        The points (N, 3), in RAS mm, without those that 3D Slicer marks as unplaced.
    """
    return open_points(path, grid).points


def read_point_pairs(
    sources: Sequence[PathName | ArrayLike], grids: Sequence[Grid | None], learn2reg: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Read fixed and moving landmarks, which correspond by row. A pair is skipped if either point is unplaced.

    Args:
        sources: the fixed and the moving points, each a file or an (N, 3) array in RAS mm.
        grids: the fixed and the moving grid, for files in voxel coordinates.
        learn2reg: read headerless files as voxel indices.

    Returns:
        The fixed and the moving points, each (N, 3) in RAS mm.
    """
    fixed_points, moving_points = (
        _read_entries(source, grid, learn2reg) for source, grid in zip(sources, grids, strict=True)
    )
    fixed_name, moving_name = (source if isinstance(source, str | PathLike) else "an array" for source in sources)
    pair_count = min(len(fixed_points), len(moving_points))
    if np.isfinite(fixed_points[pair_count:]).any() or np.isfinite(moving_points[pair_count:]).any():
        raise InputError(
            f"{fixed_name} has {len(fixed_points)} points but {moving_name} has {len(moving_points)}. "
            "Their rows must correspond, including those of unplaced points."
        )
    fixed_points, moving_points = fixed_points[:pair_count], moving_points[:pair_count]
    is_placed = np.isfinite(fixed_points + moving_points).all(axis=1)
    if not is_placed.any():
        raise InputError(f"No point is placed in both {fixed_name} and {moving_name}. Place at least one pair.")
    return fixed_points[is_placed], moving_points[is_placed]


def _read_entries(source: PathName | ArrayLike, grid: Grid | None, learn2reg: bool) -> np.ndarray:
    """Return (N, 3) in RAS mm, with a row of NaN for each unplaced point of a file."""
    if isinstance(source, str | PathLike):
        file = open_points(source, grid, learn2reg)
        entries = np.full((len(file.points) + len(file.unplaced_indices), 3), np.nan)
        entries[np.delete(np.arange(len(entries)), list(file.unplaced_indices))] = file.points
        return entries
    points = np.atleast_2d(np.asarray(source, float))
    if points.shape[1:] != (3,) or not np.isfinite(points).all():
        raise InputError(
            f"An array of points must be finite and of shape (N, 3), in RAS mm; this one has the shape {points.shape} "
            f"and {np.count_nonzero(~np.isfinite(points))} non-finite values. Remove missing points from both arrays."
        )
    return points


def open_points(path: PathName, grid: Grid | None = None, learn2reg: bool = False) -> PointFile:
    """Read a landmark file, keeping what is needed to write it again with other coordinates.

    Args:
        path: a CSV, elastix, Learn2Reg or 3D Slicer file.
        grid: the grid of the points' image. Required for files in voxel coordinates.
        learn2reg: read a headerless file as voxel indices. This is implied inside a Learn2Reg dataset.

    Returns:
        The points in RAS mm, with a writer for the same format.
    """
    with wrap_read_errors(path, "a point file"):
        file = require_file(path)
        text = read_text(file)
        if file.suffix.lower() == ".json":
            return parse_markups(text)
        if file.suffix.lower() == ".fcsv":
            return parse_fiducials(text)
        if re.match(r"\s*(point|index|\d+)\s*\n", text, re.IGNORECASE) and file.suffix.lower() != ".csv":
            return _open_elastix(text, grid)
        if re.fullmatch(r"[\d\s.,;eE+-]+", text) and (learn2reg or is_learn2reg_directory(file.parent)):
            return _open_indices(text, grid)
        return _open_table(file, grid)


def _open_table(path: Path, grid: Grid | None) -> PointFile:
    expected = "r,a,s or l,p,s (mm), x,y,z (RAS mm), i,j,k (voxels) or x,y (pixels)"
    table = read_table(path, _COORDINATE_COLUMNS, expected, is_number)
    axes = "".join(table.key_columns)
    if axes == "xyz" and "t" in table.columns and not isinstance(grid, RasterGrid):
        raise InputError("x,y,z are RAS here, but x,y,z,t is how ANTs writes LPS. Rename x,y,z to l,p,s or to r,a,s.")
    for line, row in table.rows.items():
        if row[0].strip(" :").casefold() in ("total", "sum", "mean", "average"):
            raise InputError(f"line {line}, '{row[0]}', is a summary and not a point. Remove it, or rename the point.")
    xyz_system = "index" if isinstance(grid, RasterGrid) else "RAS"
    coordinate_system = {"ras": "RAS", "lps": "LPS", "xyz": xyz_system}.get(axes, "index")
    _check_units(table, coordinate_system)
    records = table.get_records([*axes, "defined"])
    cells = {line: [record[axis] for axis in axes] for line, record in records.items() if _is_placed(line, record)}
    decimal_mark = "," if any("," in cell for row in cells.values() for cell in row) else "."
    has_bom = path.read_bytes().startswith(codecs.BOM_UTF8)

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        rows = {line: list(map(escape_formula, row)) for line, row in table.rows.items()}
        for line, point in zip(cells, convert_from_ras(points, coordinate_system, len(axes), grid), strict=True):
            for axis, value in zip(axes, point, strict=True):
                rows[line][table.columns.index(axis)] = str(value).replace(".", decimal_mark)
        return encode_csv(
            format_csv_rows([map(escape_formula, table.header), *rows.values()], table.delimiter), has_bom
        )

    points = convert_to_ras(parse_numbers(cells), coordinate_system, grid)
    unplaced_indices = tuple(index for index, line in enumerate(records) if line not in cells)
    return PointFile(points, (".csv", ".tsv", ".txt"), encode_points, unplaced_indices)


def _check_units(table: CsvTable, coordinate_system: str) -> None:
    """Reject a unit in the header that contradicts the coordinate system of the column names."""
    is_index = coordinate_system == "index"
    for axis in table.key_columns:
        if (unit := table.get_unit(axis)) and unit not in (_INDEX_UNITS if is_index else ("mm",)):
            raise InputError(
                f"line {table.header_line} gives {axis} in '{unit}', but {','.join(table.key_columns)} are "
                f"{'voxel indices' if is_index else 'mm'} here. "
                "Name the columns i,j,k for voxel indices from 0, or r,a,s or l,p,s for mm."
            )


def _is_placed(line: int, record: dict[str, str]) -> bool:
    """Interpret the column `defined` of 3D Slicer's control point tables."""
    flag = record.get("defined", "1")
    name = f"{float(flag.replace(',', '.')):g}" if flag[:1].isdigit() and is_number(flag) else flag.casefold()
    if name not in _IS_PLACED_BY_FLAG:
        raise InputError(f"line {line} has '{flag}' under 'defined'. Write 1 for a placed point, and otherwise 0.")
    return _IS_PLACED_BY_FLAG[name]


def _open_indices(text: str, grid: Grid | None) -> PointFile:
    separator = next((character for character in ";\t," if character in text), None)
    rows = {line: row.split(separator) for line, row in enumerate(text.splitlines(), 1) if row.strip(" ;\t,")}
    for line, row in rows.items():
        if len(row) != 3:
            raise InputError(f"line {line} has {len(row)} values. Give every point its three voxel indices.")

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        return format_csv_rows(convert_from_ras(points, "index", 3, grid).tolist()).encode()

    return PointFile(convert_to_ras(parse_numbers(rows), "index", grid), (".csv", ".txt"), encode_points)


def _open_elastix(text: str, grid: Grid | None) -> PointFile:
    rows = {line: row.split() for line, row in enumerate(text.splitlines(), 1) if row.strip()}
    # As in elastix, a file without the keyword holds indices.
    keyword = "index" if rows[min(rows)][0].isdigit() else rows.pop(min(rows))[0].lower()
    count = " ".join(rows.pop(min(rows))) if rows else ""
    if not count.isdigit() or int(count) != len(rows):
        raise InputError(f"the count after '{keyword}' is '{count}', but {len(rows)} lines follow. Correct it.")
    ndim = len(rows[min(rows)]) if rows else 3
    for line, row in rows.items():
        if len(row) != ndim or ndim not in (2, 3):
            raise InputError(f"line {line} has {len(row)} values. Give every point three, or every point two.")
    coordinate_system = "LPS" if keyword == "point" else "index"

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        # Always written as points, since elastix rounds indices to integers. A slice of a volume has 3-D coordinates.
        is_3d_slice = coordinate_system == "index" and grid is not None and grid.affine[2, [0, 1, 3]].any()
        coordinates = convert_from_ras(points, "LPS", 3 if is_3d_slice else ndim, grid)
        return format_csv_rows([["point"], [len(points)], *coordinates.tolist()], " ").encode()

    return PointFile(convert_to_ras(parse_numbers(rows), coordinate_system, grid), (".txt", ".pts"), encode_points)
