"""The metadata of DICOM frames, parsed from their headers."""

import re
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transmorph.errors import InputError
from transmorph.io.images.lazy import check_voxel_count

_REGION_SPACING_TOLERANCE = 1e-3  # Relative.
_INDEX_TAGS = ("TemporalPositionIdentifier", "EchoNumbers")
_COUNTER_TAGS = ("AcquisitionNumber", "ImageIndex", "InstanceNumber")  # Sorted last: these need not follow time.
_PHOTOMETRIC_INTERPRETATIONS = {  # By SamplesPerPixel.
    1: ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"),
    3: ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_PARTIAL_420", "YBR_PARTIAL_422", "YBR_ICT", "YBR_RCT"),
}
_SPATIAL_REGION_FORMAT, _CENTIMETRE_UNIT = 1, 3  # Codes of an ultrasound region.


class DicomSlice(NamedTuple):
    """The metadata of one 2-D frame of a DICOM file."""

    file: Path
    frame_index: int
    shape: tuple[int, int]  # Columns, rows.
    position: np.ndarray | None  # LPS mm
    pixel_axes: np.ndarray  # (2, 3) in LPS mm: the offsets to the next column and to the next row.
    has_pixel_spacing: bool
    slice_spacing: float  # mm, or 0.
    thickness: float  # mm
    slope: float
    intercept: float
    # The next four fields order the slices that have the same position. A missing value is 0.
    temporal_indices: tuple[float, ...]
    trigger_time: float  # Seconds since the last R wave.
    acquisition_times: tuple[float, ...]  # Seconds, from each tag that can hold the time.
    counters: tuple[float, ...]
    segment_number: int  # 0 unless the frame is the mask of one segment.
    uid: str
    repetition_time: float  # Seconds, or 0.


def parse_slices(file: Path, header: Any) -> list[DicomSlice]:
    """Return one slice for a classic file, or one per frame for an enhanced, dose or nuclear medicine file."""
    frame_count = int(header.get("NumberOfFrames") or 1)
    check_voxel_count((header.Columns, header.Rows, frame_count))
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise InputError("this is a Siemens mosaic, with all slices tiled in one image. Convert it with dcm2niix.")
    interpretation, sample_count = header.get("PhotometricInterpretation"), header.get("SamplesPerPixel")
    # The tags of a truncated header are missing, which is reported when the pixels are read.
    if interpretation and interpretation not in _PHOTOMETRIC_INTERPRETATIONS.get(sample_count, ()):
        raise InputError(
            f"the PhotometricInterpretation {interpretation!r} with {sample_count} samples per pixel is not supported. "
            "Export the image as MONOCHROME2 or RGB."
        )
    group_count = len(header.get("PerFrameFunctionalGroupsSequence") or ())
    if 0 < group_count < frame_count:
        raise InputError(f"it has {frame_count} frames, but functional groups for {group_count}. Export it again.")
    return [_parse_slice(file, header, index, frame_count) for index in range(frame_count)]


def _parse_slice(file: Path, header: Any, index: int, frame_count: int) -> DicomSlice:
    groups = [*(header.get("PerFrameFunctionalGroupsSequence") or ())[index : index + 1]]
    groups += header.get("SharedFunctionalGroupsSequence") or ()

    def get_tag(sequence: str, tag: str, default: Any = None) -> Any:
        """Look up `tag` in the per-frame group, the shared group, the file and a gamma camera's detector, in order."""
        datasets = [item for group in groups for item in group.get(sequence) or ()]
        datasets += [header, *(header.get("DetectorInformationSequence") or ())]
        values = (dataset.get(tag) for dataset in datasets)
        return next((value for value in values if value not in (None, "")), default)

    position = get_tag("PlanePositionSequence", "ImagePositionPatient")
    cosines = np.array(get_tag("PlaneOrientationSequence", "ImageOrientationPatient", (1, 0, 0, 0, 1, 0)), float)
    spacing = _select_pixel_spacing(get_tag("PixelMeasuresSequence", "PixelSpacing"), header)
    slice_spacing = float(get_tag("PixelMeasuresSequence", "SpacingBetweenSlices", 0))
    if position is not None:
        position, normal = np.array(position, float), np.cross(cosines[:3], cosines[3:])
        if frame_count > 1 and header.get("GridFrameOffsetVector"):
            # Offsets start at 0, or in an older form at the first plane's z.
            position += normal * (header.GridFrameOffsetVector[index] - header.GridFrameOffsetVector[0])
        elif frame_count > 1 and not groups and "FrameTime" not in header and "FrameTimeVector" not in header:
            if not slice_spacing:
                raise InputError("the frames have no positions and no SpacingBetweenSlices. Export single slices.")
            position += normal * slice_spacing * (header.SliceVector[index] - 1 if "SliceVector" in header else index)

    slope = header.get("DoseGridScaling") or get_tag("PixelValueTransformationSequence", "RescaleSlope", 1)
    intercept = get_tag("PixelValueTransformationSequence", "RescaleIntercept", 0)
    if header.get("ModalityLUTSequence"):  # The lookup table replaces the linear rescaling.
        slope, intercept = 1, 0
    temporal_indices = [get_tag("FrameContentSequence", "TemporalPositionIndex"), *map(header.get, _INDEX_TAGS)]
    acquisition_times = (
        _parse_number(header.get("FrameReferenceTime")) / 1000,
        _parse_date_time(header.get("AcquisitionDateTime")),
        _parse_date_time(header.get("AcquisitionDate")) + _parse_time(header.get("AcquisitionTime")),
        _parse_date_time(get_tag("FrameContentSequence", "FrameAcquisitionDateTime")),
    )
    repetition_ms = header.get("FrameTime") or get_tag("MRTimingAndRelatedParametersSequence", "RepetitionTime", 0)
    return DicomSlice(
        file=file,
        frame_index=index,
        shape=(header.Columns, header.Rows),
        position=position,
        # DICOM gives the rows' spacing first.
        pixel_axes=cosines.reshape(2, 3) * np.array(spacing or (1, 1))[::-1, None],
        has_pixel_spacing=spacing is not None,
        slice_spacing=abs(slice_spacing),
        thickness=abs(slice_spacing) or abs(float(get_tag("PixelMeasuresSequence", "SliceThickness", 0))) or 1.0,
        slope=float(slope),
        intercept=float(intercept),
        temporal_indices=tuple(map(_parse_number, temporal_indices)),
        trigger_time=_parse_number(header.get("TriggerTime")) / 1000,
        acquisition_times=acquisition_times,
        counters=(*(_parse_number(header.get(tag)) for tag in _COUNTER_TAGS), index),
        segment_number=int(get_tag("SegmentIdentificationSequence", "ReferencedSegmentNumber", 0)),
        uid=str(header.get("SOPInstanceUID")),
        repetition_time=float(repetition_ms) / 1000,
    )


def _select_pixel_spacing(pixel_spacing: Any, header: Any) -> tuple[float, float] | None:
    """Return the first valid spacing of the rows and of the columns in mm, or None. Zero means uncalibrated."""
    for spacing in (pixel_spacing, header.get("ImagerPixelSpacing"), header.get("NominalScannedPixelSpacing")):
        if spacing is not None and np.size(spacing) == 2 and all(value and float(value) > 0 for value in spacing):
            return float(spacing[0]), float(spacing[1])
    # The other regions are Doppler spectra, M-mode and ECG traces, which have a time axis.
    spacings = [
        (10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX))
        for region in header.get("SequenceOfUltrasoundRegions") or ()
        if region.get("RegionSpatialFormat", _SPATIAL_REGION_FORMAT) == _SPATIAL_REGION_FORMAT
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRE_UNIT
        and region.get("PhysicalDeltaX")
        and region.get("PhysicalDeltaY")
    ]
    if spacings and not np.allclose(spacings, spacings[0], rtol=_REGION_SPACING_TOLERANCE):
        raise InputError(
            f"its ultrasound regions have different pixel spacings, from {np.min(spacings):.3g} to "
            f"{np.max(spacings):.3g} mm. Export a single view."
        )
    return spacings[0] if spacings else None


def _parse_number(value: Any) -> float:
    """Return the first value of a numeric tag, or 0 if it is missing."""
    return float(np.ravel(value or 0)[0])


def _parse_time(value: Any) -> float:
    """Convert HHMMSS.FFFFFF, whose trailing components are optional, to seconds. A missing time is 0."""
    match = re.match(r"(\d\d)(\d\d)?(\d\d(?:\.\d+)?)?", str(value).replace(":", ""))
    return float(np.dot([float(part or 0) for part in match.groups()], (3600, 60, 1))) if match else 0.0


def _parse_date_time(value: Any) -> float:
    """Convert YYYYMMDD and an optional time to seconds. A missing or anonymized date is day 0."""
    text, day = str(value), 0
    with suppress(ValueError):
        day = date.fromisoformat(text[:8]).toordinal()
    return 86400 * day + _parse_time(text[8:])
