"""The DICOM reader, for image series and segmentations."""

import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.io.images.dicom.pixels import decode_pixels, has_palette, suppress_pydicom_warnings
from transmorph.io.images.dicom.series import find_series, select_series
from transmorph.io.images.dicom.slices import DicomSlice, parse_slices
from transmorph.io.images.dicom.stacking import remove_duplicates, sort_frames, stack_slices
from transmorph.io.images.lazy import LazyImage


def open_file(path: Path, series: str | int | None) -> LazyImage:
    """Read the headers of a DICOM series.

    Args:
        path: a file, or a directory that is searched recursively.
        series: the number, description, modality or UID of the series, if there are several.

    Returns:
        The lazily loaded image. Slices with repeated positions become frames, and a segmentation is a label map.
    """
    with suppress_pydicom_warnings():
        files = select_series(find_series(path), series)
        header = files[0][1]
        is_segmentation = "SegmentationType" in header
        slices = remove_duplicates([item for file in files for item in parse_slices(*file)])
        grid, planes = stack_slices(slices, is_sparse=is_segmentation)
    if not slices[0].has_pixel_spacing:
        message = f"{path}: the header gives no positive pixel spacing, so 1 mm is used. Distances are in pixels."
        warnings.warn(message, InputWarning, stacklevel=2)
    if is_segmentation:
        return _open_segmentation(header, grid, planes)
    volumes = list(zip(*sort_frames(list(planes.values())), strict=True))
    time_step = (slices[0].repetition_time or None) if len(volumes) > 1 else None
    is_colour = header.get("SamplesPerPixel") == 3 or has_palette(header)
    is_rescaled = any((item.slope, item.intercept) != (1, 0) for volume in volumes for item in volume)
    if is_colour and len(volumes) > 1:
        raise InputError("this is a series of colour images over time. Export one frame, or convert it to greyscale.")

    def load_frames() -> Iterator[np.ndarray]:
        read_pixels = lru_cache(maxsize=1)(decode_pixels)  # A multi-frame file is decoded only once.
        for volume in volumes:
            yield np.stack([_read_slice(item, read_pixels, is_rescaled) for item in volume]).swapaxes(0, 2)

    if is_colour:
        return LazyImage(grid, 3, lambda: next(load_frames()), is_colour=True)
    return LazyImage(
        grid, len(volumes), lambda: np.stack([frame.T for frame in load_frames()]).T, load_frames, time_step
    )


def _read_slice(dicom_slice: DicomSlice, read_pixels: Callable[[Path], np.ndarray], is_rescaled: bool) -> np.ndarray:
    values = read_pixels(dicom_slice.file)[dicom_slice.frame_index]
    return (values * dicom_slice.slope + dicom_slice.intercept).astype(np.float32) if is_rescaled else values


def _open_segmentation(header: Any, grid: Grid, planes: dict[int, list[DicomSlice]]) -> LazyImage:
    """Combine the frames of a DICOM SEG into a label map of its segment numbers."""
    slices = [item for plane in planes.values() for item in plane]
    segmentation_type = header.SegmentationType
    if segmentation_type not in ("BINARY", "FRACTIONAL", "LABELMAP"):
        raise InputError(f"the SegmentationType {segmentation_type!r} is not supported. Export a BINARY segmentation.")
    if len({item.file for item in slices}) > 1 and "ConcatenationUID" not in header:
        raise InputError("the series contains several segmentations, each with its own segment numbers. Name one file.")
    if segmentation_type != "LABELMAP" and not all(item.segment_number for item in slices):
        raise InputError("a frame of this segmentation has no ReferencedSegmentNumber. Export it again.")
    if len(slices) > 1 and any(item.position is None for item in slices):
        raise InputError("the frames of this segmentation have no positions. Export it as NIfTI or NRRD.")
    foreground_value = header.get("MaximumFractionalValue") or 1

    def load_labels() -> np.ndarray:
        read_pixels = lru_cache(maxsize=1)(decode_pixels)
        labels = np.zeros(grid.shape[::-1], np.uint16)
        for index, plane in planes.items():
            for item in plane:
                values = read_pixels(item.file)[item.frame_index]
                mask = values != 0
                if segmentation_type != "LABELMAP":
                    if (values[mask] != foreground_value).any():
                        raise InputError(
                            f"segment {item.segment_number} of this {segmentation_type} segmentation contains "
                            "fractions, which a label map cannot store. Threshold it, and export a BINARY segmentation."
                        )
                    values = mask * np.uint16(item.segment_number)
                if (overlap := mask & (labels[index] != 0) & (labels[index] != values)).any():
                    raise InputError(
                        f"segments {labels[index][overlap][0]} and {values[overlap][0]} overlap, but a label map "
                        "contains one ID per voxel. Export segments that do not overlap."
                    )
                labels[index][mask] = values[mask]
        return labels.T

    return LazyImage(grid, 1, load_labels)
