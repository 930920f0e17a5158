"""Image headers whose voxel data is in separate files: .mhd, .nhdr, and .hdr with .img."""

import hashlib
import os
import re
from pathlib import Path

from transmorph.io.suffixes import get_image_stem, get_image_suffix

_DATA_FILE_PATTERN = re.compile(rb"(?im)^[ \t]*(?:ElementDataFile|data ?file)[ \t]*[=:][ \t]*(.*?)[ \t\r]*$")
_SLICE_PATTERN = re.compile(r"([^%\s]*)%\d*d([^%\s]*)(?: +\d+){0,3}|([^%]*)%\d*d([^%]*?)(?: +-?\d+){3,4}")
_HEADER_BYTES = 1 << 20


def match_data_file_field(header_path: Path) -> re.Match[bytes] | None:
    """Find the field of a MetaImage or NRRD header that names the data file.

    Args:
        header_path: the header file.

    Returns:
        The match, whose group 1 is the name, or None if there is no such field.
    """
    with header_path.open("rb") as file:
        return _DATA_FILE_PATTERN.search(file.read(_HEADER_BYTES))


def find_data_files(path: Path) -> list[Path]:
    """Find the data files that are read together with an image header.

    Args:
        path: an image file of any format.

    Returns:
        The data files that exist. Empty for a single-file format.
    """
    suffix = get_image_suffix(path)
    if suffix.startswith((".hdr", ".img")):
        extensions = (".hdr", ".img", ".hdr.gz", ".img.gz", ".mat")  # SPM stores the affine in .mat.
        stem = get_image_stem(path)
        names = [stem + variant for extension in extensions for variant in (extension, extension.upper())]
    elif suffix in (".mhd", ".mha", ".nhdr", ".nrrd") and os.access(path, os.R_OK) and path.is_file():
        names = _list_data_file_names(path)
    else:
        names = []
    return [path.parent / name for name in names if os.path.lexists(path.parent / name)]


def _list_data_file_names(header_path: Path) -> list[str]:
    field = match_data_file_field(header_path)
    if field is None:
        return []
    name = os.fsdecode(field[1])
    if name.startswith("LIST"):
        return [name, *(os.fsdecode(line.strip()) for line in field.string[field.end() :].splitlines() if line.strip())]
    if slice_match := _SLICE_PATTERN.fullmatch(name):
        prefix, suffix = (part for part in slice_match.groups() if part is not None)
        first_slice = header_path.parent / f"{prefix}0"
        pattern = re.compile(rf"{re.escape(str(first_slice)[:-1])} *\d+{re.escape(suffix)}")
        files = first_slice.parent.glob("*")
        return [name, *(str(file.absolute()) for file in files if pattern.fullmatch(str(file)))]
    return [name]


def is_slice_pattern(name: str) -> bool:
    """Test whether a data file field is a printf pattern with one file per slice.

    Args:
        name: the value of the field.

    Returns:
        True for a value such as `slice%03d.raw 1 40 1`.
    """
    return bool(_SLICE_PATTERN.fullmatch(name))


def get_output_data_path(header_path: Path) -> Path:
    """Choose the data file of an .mhd output.

    Args:
        header_path: the .mhd file.

    Returns:
        A .zraw path in the same directory.
    """
    stem = get_image_stem(header_path)
    # ITK parses a name with % as a printf pattern and a leading LIST as a list, and strips a leading space, = or :.
    if "%" in stem or stem.startswith(("LIST", " ", "=", ":")):
        stem = f"data-{stem.replace('%', '')}-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}"
    return header_path.with_name(f"{stem}.zraw")
