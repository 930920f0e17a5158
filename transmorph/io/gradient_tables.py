"""The `.bvec` and `.bval` sidecar files of a diffusion series, in the layout of FSL and BIDS."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from transmorph.errors import InputError
from transmorph.io.errors import require_file, wrap_read_errors
from transmorph.io.suffixes import get_image_stem, get_image_suffix


class GradientTable(NamedTuple):
    """The diffusion encoding of a series.

    Attributes:
        bvecs: (frames, 3) directions along the voxel axes, with the first negated if the axes are right-handed.
        bvals: (frames,) b-values in s/mm^2, or None if there is no file.
    """

    bvecs: np.ndarray
    bvals: np.ndarray | None


def find_gradient_files(series_path: Path) -> list[Path]:
    """Find the gradient files of a NIfTI series, including FSL's layout of `data.nii.gz` with `bvecs` and `bvals`.

    Args:
        series_path: the diffusion series.

    Returns:
        The b-vector file and then any b-value file. Empty if there is no b-vector file.
    """
    # Gradient files next to DICOM belong to a converted copy, which has other voxel axes.
    if not get_image_suffix(series_path).startswith(".nii"):
        return []
    stem, files = get_image_stem(series_path), []
    for extension in ("bvec", "bval"):
        names = [f"{stem}.{extension}", f"{stem}.{extension}s", *[f"{extension}s"] * (stem == "data")]
        if not (matches := [series_path.parent / name for name in names if (series_path.parent / name).is_file()]):
            break
        files.append(matches[0])
    return files


def read_gradient_table(series_path: Path, frame_count: int) -> GradientTable | None:
    """Read the gradient files of a series.

    Args:
        series_path: the diffusion series.
        frame_count: its number of frames, which the files must match.

    Returns:
        The table, or None if there is no b-vector file.
    """
    if not (files := find_gradient_files(series_path)):
        return None
    bvecs = _read_values(files[0], frame_count, component_count=3)
    return GradientTable(bvecs, _read_values(files[1], frame_count, component_count=1)[:, 0] if files[1:] else None)


def _read_values(file: Path, frame_count: int, component_count: int) -> np.ndarray:
    """Read a (frame_count, component_count) array, stored with a column per frame as in FSL, or else a row."""
    with wrap_read_errors(file, "rows of numbers"):
        values = np.loadtxt(require_file(file).read_text(encoding="utf-8-sig").replace(",", " ").splitlines(), ndmin=2)
        if values.shape not in ((component_count, frame_count), (frame_count, component_count)):
            raise InputError(
                f"it has {values.shape[0]} by {values.shape[1]} numbers, but the {frame_count} frames need "
                f"{component_count} by {frame_count}. Correct or remove the file."
            )
        values = values.T if values.shape == (component_count, frame_count) else values
        if component_count == 1:
            is_valid = np.isfinite(values[:, 0]) & (values[:, 0] >= 0)
        else:  # Some converters write a direction of three NaN for b = 0.
            is_valid = np.isfinite(values).all(axis=1) | np.isnan(values).all(axis=1)
        for frame in np.flatnonzero(~is_valid):
            raise InputError(f"frame {frame} has the invalid value {values[frame].tolist()}. Correct the file.")
    return values


def write_gradient_table(gradients: GradientTable, series_path: Path) -> None:
    """Write the `.bvec` and `.bval` files of a series.

    Args:
        gradients: the table. No `.bval` file is written if it has no b-values.
        series_path: the series, whose directory and stem the files use.
    """
    stem = get_image_stem(series_path)
    for extension, values in zip(("bvec", "bval"), gradients, strict=True):
        if values is not None:
            np.savetxt(series_path.with_name(f"{stem}.{extension}"), np.atleast_2d(values.T) + 0.0, "%.8g")
