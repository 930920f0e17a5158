"""The arrangement of DICOM slices on a grid and in time."""

from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.io.coordinates import RAS_TO_LPS, embed_affine
from transmorph.io.images.dicom.slices import DicomSlice

_POSITION_TOLERANCE_MM = 0.011  # Scanners round positions to as few as two decimals.
_MAX_POSITION_ERROR_SLICES = 0.02
_COSINE_TOLERANCE = 1e-3


def sort_frames(planes: list[list[DicomSlice]]) -> list[list[DicomSlice]]:
    """Sort the slices of each plane by cardiac phase if they cover one heartbeat, and otherwise by acquisition."""
    # TriggerTime restarts at each R wave, so the frames of one beat span no more than its maximum.
    spans_several_beats = any(
        np.ptp([item.acquisition_times for item in plane], axis=0).max() > max(item.trigger_time for item in plane)
        for plane in planes
    )

    def get_sort_key(item: DicomSlice) -> tuple[float, ...]:
        phase = 0 if spans_several_beats else item.trigger_time
        return *item.temporal_indices, phase, *item.acquisition_times, item.trigger_time, *item.counters

    return [sorted(plane, key=get_sort_key) for plane in planes]


def remove_duplicates(slices: list[DicomSlice]) -> list[DicomSlice]:
    """Drop the slices of a copied file, which are not another time point."""

    def get_identity(item: DicomSlice) -> tuple[Any, ...]:
        times = item.temporal_indices, item.trigger_time, item.acquisition_times
        return item.uid, times, item.counters, str(item.position)

    return list({get_identity(item): item for item in slices}.values())


def stack_slices(slices: list[DicomSlice], is_sparse: bool) -> tuple[Grid, dict[int, list[DicomSlice]]]:
    """Return the grid, and the slices by their index on its third axis. If `is_sparse`, planes may be omitted."""
    first = slices[0]
    if any(item.position is None for item in slices) and len({item.file for item in slices}) > 1:
        raise InputError("the images have no positions, so they form no volume. Name one file.")
    pixel_axes = np.array([item.pixel_axes for item in slices])
    directions = pixel_axes / np.linalg.norm(pixel_axes, axis=2, keepdims=True)
    if np.ptp(directions, axis=0).max() > _COSINE_TOLERANCE:
        raise InputError("the slices differ in orientation, as a localizer's do. Keep only the slices of one stack.")
    if len({item.shape for item in slices}) > 1 or not np.allclose(pixel_axes, first.pixel_axes, rtol=1e-4, atol=2e-3):
        raise InputError("the slices differ in size or pixel spacing. Keep only the slices of one stack.")

    normal = np.cross(*directions[0])
    positions = np.array([np.zeros(3) if item.position is None else item.position for item in slices])
    order = np.argsort(positions @ normal, kind="stable")
    planes = np.split(order, 1 + np.flatnonzero(np.diff(positions[order] @ normal) > _POSITION_TOLERANCE_MM))
    counts = [len(plane) for plane in planes]
    if min(counts) != max(counts) and not is_sparse:
        raise InputError(
            f"slice positions repeat unevenly, from {min(counts)} to {max(counts)} times, so this is neither one "
            "volume nor a complete series. Export it again, or keep one acquisition."
        )

    origin, last = positions[planes[0][0]], positions[planes[-1][0]]
    distances_mm = (positions[[plane[0] for plane in planes]] - origin) @ normal
    indices = np.arange(len(planes))
    if is_sparse and len(planes) > 1:
        gaps = np.diff(distances_mm)
        # Some writers store the slice thickness as the spacing, which then does not divide the gaps.
        multiples = gaps / (first.slice_spacing or gaps.min())
        if np.abs(multiples - multiples.round().clip(min=1)).max() > _MAX_POSITION_ERROR_SLICES:
            multiples = gaps / gaps.min()
        indices = np.append(0, multiples.round().cumsum()).astype(int)
    step = (last - origin) / indices[-1] if len(planes) > 1 else normal * first.thickness
    planes_by_index = dict(zip(indices.tolist(), planes, strict=True))
    error_mm = max(np.abs(positions[plane] - origin - index * step).max() for index, plane in planes_by_index.items())
    if error_mm > max(_POSITION_TOLERANCE_MM, _MAX_POSITION_ERROR_SLICES * np.linalg.norm(step)):
        gaps = np.diff(distances_mm) if len(planes) > 1 else np.zeros(1)
        raise InputError(
            f"uneven slice spacing: the gaps run from {gaps.min():.3g} to {gaps.max():.3g} mm, and a regular grid "
            f"would misplace a slice by {error_mm:.2g} mm. Add the missing slices, or resample with dcm2niix."
        )

    affine = RAS_TO_LPS @ embed_affine(np.column_stack((*first.pixel_axes, step)), origin)
    grid = Grid((*first.shape, indices[-1] + 1), affine)
    return grid, {index: [slices[member] for member in plane] for index, plane in planes_by_index.items()}
