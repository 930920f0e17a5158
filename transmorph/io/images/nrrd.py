"""NRRD, the format of Teem and 3D Slicer."""

import math
import os
import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.io.coordinates import RAS_TO_LPS, create_grid_from_itk, get_itk_ndim
from transmorph.io.images.compression import open_output_stream
from transmorph.io.images.lazy import LazyImage, check_voxel_count, is_colour_type

_PER_AXIS_FIELDS = ("sizes", "spacings", "axis mins", "axis maxs", "centerings", "kinds", "units", "space directions")
_OTHER_FIELDS = (
    *("dimension", "type", "encoding", "endian", "data file", "line skip", "byte skip"),
    *("space", "space dimension", "space units", "space origin"),
)
# The specification ignores letter case in a field's name, and allows it without spaces.
_FIELD_BY_IDENTIFIER = {field.replace(" ", ""): field for field in (*_PER_AXIS_FIELDS, *_OTHER_FIELDS)}
_FIELD_BY_IDENTIFIER["centers"] = "centerings"
_UNUSED_IDENTIFIERS = (
    *("content", "number", "blocksize", "min", "max", "oldmin", "oldmax", "sampleunits"),
    *("thicknesses", "labels", "measurementframe"),
)
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color")
_CHANNEL_KIND_PATTERN = re.compile(
    r"time|list|point|stub|scalar|quaternion|(covariant-|[234]-)?vector|(3-)?normal|3-gradient"
    r"|(3|4|rgba?|hsv|xyz)-color|[23]d-(masked-)?(symmetric-)?matrix"
)
# The axis signs that convert each space to LPS. As in ITK, a space that is unnamed or not anatomical is LPS.
_LPS_SIGNS_BY_SPACE = {
    **dict.fromkeys(("rightanteriorsuperior", "ras", "rast"), (-1, -1, 1)),
    **dict.fromkeys(("leftanteriorsuperior", "las", "last"), (1, -1, 1)),
    **dict.fromkeys(("leftposteriorsuperior", "lps", "lpst"), (1, 1, 1)),
    **dict.fromkeys(("", "scannerxyz", "scannerxyzt", "3drighthanded", "3dlefthanded"), (1, 1, 1)),
    **dict.fromkeys(("rightup", "rightdown"), (1, 1, 1)),
}
_UNSIGNED_DTYPES = {
    **dict.fromkeys(("uchar", "unsigned char", "uint8"), "u1"),
    **dict.fromkeys(("ushort", "unsigned short", "unsigned short int", "uint16"), "u2"),
}
_MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre", "pixel", "voxel", "???", ""), 1.0),
    **dict.fromkeys(("um", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}
_MICRO_SIGN_PATTERN = re.compile(rb"\xc2\xb5|\xce\xbc|\xb5")  # In UTF-8, as the Greek letter, and in Latin-1.


def open_file(path: Path, name: str) -> LazyImage:
    """Read the header of an NRRD file.

    Args:
        path: the .nrrd or .nhdr file.
        name: the image's name in warnings.

    Returns:
        The lazily loaded image. Non-spatial axes become channels.
    """
    import nrrd

    with path.open("rb") as file:
        header, data_offset = _read_header(file), file.tell()
    sizes = [int(size) for size in header["sizes"]]
    check_voxel_count(sizes)
    kinds = _parse_kinds(header)
    spacings = np.array(header.get("spacings", [np.nan] * len(sizes)), float)
    if "space directions" in header:
        directions = np.array(header["space directions"])
        axes = np.flatnonzero(~np.isnan(directions).all(1)).tolist()[:3]
        if directions.shape == (4, 4):  # ITK writes time as a fourth direction.
            spacings[3] = directions[3, 3]
    else:
        axes = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS][:3]
    if len(axes) < 2:
        raise InputError(f"an image needs at least 2 spatial axes, but the header has {len(axes)}. Check the file.")
    signs = _get_lps_signs(header)
    grid = _create_grid(header, axes, signs, name)

    channel_axes = [axis for axis in range(len(sizes)) if axis not in axes]
    kind = kinds[channel_axes[0]] if channel_axes else ""
    channel_count = math.prod(sizes[axis] for axis in channel_axes)
    unsigned_dtype = _UNSIGNED_DTYPES.get(header["type"].removesuffix("_t"))
    is_colour = kind in _COLOUR_KINDS or ("vector" in kind and is_colour_type(unsigned_dtype, channel_count))
    channel_count = 3 if is_colour else channel_count

    def load_array() -> np.ndarray:
        with path.open("rb") as file:
            file.seek(data_offset)
            values = nrrd.read_data(header, file, str(path))
        return values.transpose(*axes, *channel_axes).reshape(*grid.shape, -1, order="F")[..., :channel_count]

    return LazyImage(
        grid,
        channel_count,
        load_array,
        time_step=float(spacings[channel_axes[-1]]) if channel_axes and spacings[channel_axes[-1]] > 0 else None,
        is_colour=is_colour,
        vector_space="LPS" if "vector" in kind and not is_colour and min(signs) > 0 else None,
    )


def _read_header(file: BinaryIO) -> dict[str, Any]:
    """Parse the fields of the specification, reject any other, and leave `file` at the start of the data."""
    import nrrd

    # pynrrd alone takes an unknown spelling for a custom field, a key for a field, and the unit µm for m.
    lines = [file.readline(len("NRRD0004\r\n")).decode("ascii", "replace").strip()]
    if not lines[0].startswith("NRRD"):
        raise InputError("it does not start with NRRD, so it is in another format. Check the file and its suffix.")
    for line_number, line in enumerate(iter(lambda: file.readline().rstrip(), b""), start=2):
        label, _, value = line.partition(b":")
        identifier = label.decode("ascii", "replace").lower().replace(" ", "")
        is_key_value_pair = b":=" in line.partition(b": ")[0]
        if line.startswith(b"#") or is_key_value_pair or identifier in _UNUSED_IDENTIFIERS:
            continue
        if field := _FIELD_BY_IDENTIFIER.get(identifier):
            text = os.fsdecode(value if field == "data file" else _MICRO_SIGN_PATTERN.sub(b"u", value).lower())
            lines.append(f"{field}: {text}")
        elif b":=" not in line:
            label_text = label[:40].decode("ascii", "replace")
            raise InputError(f"line {line_number}: {label_text!r} is not an NRRD field. Correct or delete the line.")
    header = nrrd.read_header(lines)
    for field in ("dimension", "sizes", "type", "encoding"):
        if field not in header:
            raise InputError(f"the header has no field {field!r}. Copy or export the file again.")
    lengths = dict.fromkeys(_PER_AXIS_FIELDS, header["dimension"])
    if "space directions" in header:
        lengths |= dict.fromkeys(("space origin", "space units"), np.shape(header["space directions"])[1])
    for field, length in lengths.items():
        if field in header and len(header[field]) != length:
            raise InputError(f"the field {field!r} has {len(header[field])} values, not {length}. Correct the header.")
    return header


def _parse_kinds(header: dict[str, Any]) -> list[str]:
    kinds = header.get("kinds", ["domain"] * header["dimension"])
    for kind in kinds:
        if kind == "complex":
            raise InputError("the voxels are complex numbers. Save their magnitude as a real image.")
        if kind not in _SPATIAL_KINDS and not _CHANNEL_KIND_PATTERN.fullmatch(kind):
            raise InputError(f"the axis kind {kind!r} is unknown. Correct the header's kinds.")
    return kinds


def _get_lps_signs(header: dict[str, Any]) -> tuple[int, int, int]:
    space = re.sub(r"[-_ ]|time$", "", header.get("space", ""))
    if space not in _LPS_SIGNS_BY_SPACE or ("space" in header and not space):
        raise InputError(f"the space {header['space']!r} is unknown. Use LPS, RAS or LAS.")
    return _LPS_SIGNS_BY_SPACE[space]


def _create_grid(header: dict[str, Any], axes: list[int], signs: tuple[int, int, int], name: str) -> Grid:
    """Return the grid of the spatial `axes`, given the `signs` that convert the header's space to LPS."""
    shape = [int(header["sizes"][axis]) for axis in axes]
    if "space directions" in header:
        linear = np.array(header["space directions"])[axes, :3].T
        origin = np.zeros(len(linear))
    else:
        spacings, origin = _parse_axis_extents(header, axes)
        linear = np.diag(spacings)
    ndim = len(linear)
    scales = np.array(signs[:ndim]) * _parse_units(header, axes, ndim, name)
    linear, origin = scales[:, None] * linear, scales * header.get("space origin", origin)[:ndim]
    if linear.shape == (3, 2):  # A single slice embedded in 3-D.
        normal = np.cross(*linear.T)
        shape, linear = [*shape, 1], np.column_stack((linear, normal / np.linalg.norm(normal)))
    return create_grid_from_itk(shape, origin, spacing=1.0, direction=linear)


def _parse_axis_extents(header: dict[str, Any], axes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the spacings and the centre of the first voxel of a header without directions, as ITK computes them."""
    spacings, mins, maxs = (
        np.array(header[field], float)[axes] if field in header else np.full(len(axes), np.nan)
        for field in ("spacings", "axis mins", "axis maxs")
    )
    centerings = [header.get("centerings", ["cell"] * header["dimension"])[axis] for axis in axes]
    if unknown := set(centerings) - {"cell", "node", "???", "none"}:
        raise InputError(f"the centering {min(unknown)!r} is unknown. Use cell or node.")
    is_node = np.array(centerings) == "node"
    implied_spacings = (maxs - mins) / np.maximum(header["sizes"][axes] - is_node, 1)
    spacings = np.where(np.isnan(spacings), np.where(np.isclose(implied_spacings, 1), 1, np.nan), spacings)
    if (np.isnan(spacings) & np.isfinite(implied_spacings)).any():
        raise InputError(
            f"the header has no spacings. Its axis mins and maxs imply {' '.join(map(str, implied_spacings))}, "
            "but ITK uses 1. Add the field 'spacings' with the correct values."
        )
    if np.isnan(mins).all() or np.isnan(spacings).all():
        return np.nan_to_num(spacings, nan=1.0), np.zeros(len(axes))
    if np.isnan(mins + spacings).any():
        raise InputError("only some spatial axes have both 'axis mins' and 'spacings'. Add the missing values.")
    return spacings, mins + np.where(is_node, 0, spacings / 2)


def _parse_units(header: dict[str, Any], axes: list[int], ndim: int, name: str) -> np.ndarray:
    """Return the millimetres per unit of the `ndim` world axes, and warn if ITK would read other coordinates."""
    units = header.get("space units") or [header.get("units", [""] * header["dimension"])[axis] for axis in axes]
    units = [re.sub(r"(?<=\w{5})s$", "", unit) for unit in units[:ndim] + units[:1] * (ndim - len(units))]  # Plurals.
    for unit in units:
        if unit not in _MM_PER_UNIT:
            raise InputError(f"the unit {unit!r} of a spatial axis is unknown. Use m, cm, mm, um or nm.")
    mm_per_unit = np.array([_MM_PER_UNIT[unit] for unit in units])
    if (mm_per_unit != 1).any():
        warnings.warn(
            f"{name}: the header's units ({' '.join(units)}) are converted to mm. ITK ignores them, so in ITK the "
            "transforms do not fit this file. For ITK, use a copy in mm from `transmorph convert`.",
            InputWarning,
            stacklevel=2,
        )
    return mm_per_unit


def write_nrrd(path: Path, grid: Grid, values: np.ndarray, time_step: float | None, channel_kind: str) -> None:
    """Write a compressed NRRD file.

    Args:
        path: the .nrrd file.
        grid: the image's grid.
        values: (I, J, K, channels).
        time_step: the interval between frames in seconds, or None.
        channel_kind: the NRRD `kinds` entry of the channel axis: list, vector or RGB-color.
    """
    # pynrrd would add a timestamp to the header, and its gzip is slow.
    ndim = get_itk_ndim(grid)
    vectors = (RAS_TO_LPS @ grid.affine)[:ndim, [*range(ndim), 3]].T + 0.0
    *directions, origin = (f"({','.join(map(str, vector))})" for vector in vectors)
    axes = [(str(size), direction, "domain", "nan") for size, direction in zip(grid.shape, directions, strict=False)]
    if values.shape[3] > 1:
        channel_axis = (str(values.shape[3]), "none", channel_kind, str(time_step or "nan"))
        axes.insert(ndim if channel_kind == "list" else 0, channel_axis)
    columns = zip(("sizes", "space directions", "kinds", "spacings"), zip(*axes, strict=True), strict=True)
    lines = [
        "NRRD0004",
        f"type: {values.dtype.name.replace('float32', 'float').replace('float64', 'double')}",
        f"dimension: {len(axes)}",
        "space: left-posterior-superior" if ndim == 3 else "space dimension: 2",
        *(f"{field}: {' '.join(cells)}" for field, cells in columns if set(cells) != {"nan"}),
        f"space origin: {origin}",
        "endian: little",
        "encoding: gzip",
    ]
    data = values if channel_kind == "list" else np.moveaxis(values, 3, 0)
    with open_output_stream(path, compress=True, header="\n".join([*lines, "\n"]).encode()) as file:
        file.write(data.ravel(order="F").view(np.uint8).data)
