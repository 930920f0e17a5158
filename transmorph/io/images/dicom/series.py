"""The search for DICOM series in a directory, and the selection of one."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import pydicom

from transmorph.errors import InputError
from transmorph.io.errors import wrap_read_errors
from transmorph.io.images.dicom.pixels import PIXEL_DATA_TAGS
from transmorph.io.suffixes import get_image_suffix, reject_pickles

_PREFIX_BYTES = 132  # The preamble and "DICM".
_INCOMPLETE_MESSAGE = "this is not a complete DICOM image. Copy or export it again."
_Series = list[tuple[Path, Any]]  # Each file with its header.


def find_series(path: Path) -> dict[str, _Series]:
    """Group the image files under `path`, with their headers, by series UID."""
    files = sorted(filter(Path.is_file, path.rglob("[!.]*"))) if path.is_dir() else [path]
    series_by_uid, other_classes, unknown_files = defaultdict(list), set(), []
    for file in files:
        if not (pydicom.misc.is_dicom(file) or get_image_suffix(file) in (".dcm", ".ima")):
            unknown_files.append(file)
            continue
        with wrap_read_errors(file, "DICOM"):
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            sop_class = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
            is_image_class = not sop_class or "Image Storage" in sop_class.name
            # Spectra and Philips' private objects have Rows and Columns too.
            if "Rows" in header and "Columns" in header and (is_image_class or _has_pixel_data(file)):
                series_by_uid[str(header.get("SeriesInstanceUID"))].append((file, header))
            elif is_image_class or not len(header):
                # Skipping the file would silently drop a slice.
                raise InputError(_INCOMPLETE_MESSAGE)
            else:
                other_classes.add(sop_class)
    if series_by_uid:
        _reject_truncated_slices(unknown_files, [file for series in series_by_uid.values() for file, _ in series])
        return series_by_uid
    if pydicom.uid.RTStructureSetStorage in other_classes:
        raise InputError(
            "this is a DICOM RT Structure Set (RTSTRUCT), which contains contours and no pixel data. "
            "Rasterize it to a label map on its image, for example with 3D Slicer or plastimatch."
        )
    if other_classes:
        names = ", ".join(sorted(sop_class.name.removesuffix(" Storage") for sop_class in other_classes))
        raise InputError(
            f"this is DICOM ({names}), but it has no pixel data. Name the directory or file of an image series."
        )
    reject_pickles(unknown_files)
    if path.is_dir():
        raise InputError(
            "this directory contains no DICOM images. Name an image file, or the directory of a DICOM series. "
            "Where many images are accepted, write a pattern such as 'scans/*.nii.gz'."
        )
    raise InputError(
        "this is not an image in a supported format. "
        "Use NIfTI, Analyze, MGZ, MINC, NRRD, MetaImage, DICOM, PNG, JPEG or TIFF, with its standard suffix."
    )


def _has_pixel_data(file: Path) -> bool:
    dataset = pydicom.dcmread(file, defer_size="1 KB", force=True)
    return any(tag in dataset for tag in PIXEL_DATA_TAGS)


def _reject_truncated_slices(unknown_files: list[Path], slice_files: list[Path]) -> None:
    """Reject slices truncated before the DICM prefix. Only the name distinguishes them from notes or lock files."""

    def get_name_pattern(file: Path) -> tuple[Path, str]:
        return file.parent, re.sub(r"\d+", "0", file.name)

    def get_name_layout(file: Path) -> tuple[Path, int, str]:
        return file.parent, len(file.name), file.suffix

    patterns, layouts = set(map(get_name_pattern, slice_files)), set(map(get_name_layout, slice_files))
    for file in unknown_files:
        is_blank = file.stat().st_size < _PREFIX_BYTES and not file.read_bytes().strip(b"\0DICM")
        if get_name_pattern(file) in patterns or (is_blank and get_name_layout(file) in layouts):
            raise InputError(f"{file}: {_INCOMPLETE_MESSAGE} If it is not a slice, move it out of the directory.")


def select_series(series_by_uid: dict[str, _Series], selector: str | int | None) -> _Series:
    """Return the only series whose number, modality, description or UID is `selector`; None matches every series."""
    tags = ("SeriesNumber", "Modality", "SeriesDescription")
    names = {uid: [str(files[0][1].get(tag, "")) for tag in tags] for uid, files in series_by_uid.items()}
    query = str(selector).casefold()
    matches = [uid for uid in names if selector is None or query in map(str.casefold, (uid, *names[uid]))]
    if len(matches) == 1:
        return series_by_uid[matches[0]]
    rows = (f"\n  {'  '.join(names[uid])}  ({len(series_by_uid[uid])} files, UID {uid})" for uid in matches or names)
    cause = (
        f"it contains {len(names)} series" if selector is None else f"{len(matches) or 'no'} series match '{selector}'"
    )
    raise InputError(f"{cause}. Choose one as the series, by its number, description or UID:{''.join(rows)}")
