"""The transformation of point sets and surfaces."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.io import surfaces
from transmorph.io.errors import PathName, expand_path
from transmorph.io.points import open_points
from transmorph.workflows.transform_chain import MessageCallback, TransformChain, report_residual

_POINT_SUFFIXES = (".csv", ".tsv", ".txt", ".pts", ".fcsv", ".json")


def is_point_source(source: Any) -> bool:
    """Return whether `source` is an array, a point file or a surface file, rather than an image."""
    if isinstance(source, str | PathLike):
        return Path(source).suffix.lower() in (*_POINT_SUFFIXES, *surfaces.SURFACE_SUFFIXES)
    return isinstance(source, np.ndarray | list | tuple)


def apply_to_points(
    chain: TransformChain,
    source: Any,
    reference_grid: Grid | None,
    output_path: PathName | None,
    on_message: MessageCallback,
) -> np.ndarray | Path:
    """Map points or the vertices of a surface from a chain's source space to its target space.

    Args:
        chain: the transforms.
        source: a point file, a surface file, or an array (N, 3) or (3,) in RAS mm.
        reference_grid: overrides the chain's target grid, for formats that store voxel indices.
        output_path: the file to write, in the format of `source`.
        on_message: receives the point count and the error of any numerical inverse.

    Returns:
        The output path if there is one, and otherwise the mapped points.
    """
    point_file = None
    if isinstance(source, str | PathLike):
        is_surface = Path(source).suffix.lower() in surfaces.SURFACE_SUFFIXES
        point_file = (surfaces.open_surface if is_surface else open_points)(source, chain.source_grid)
    points = np.asarray(source if point_file is None else point_file.points, dtype=np.float64)
    if points.ndim > 2 or points.shape[-1:] != (3,) or not np.isfinite(points).all():
        raise InputError(
            f"Points must be finite and of shape (N, 3), in RAS mm; these have the shape {points.shape}. "
            "If the array is an image, pass Image.from_array(array, affine)."
        )
    mapped_points, residual_mm = chain.transform_points(points.reshape(-1, 3))
    on_message(f"{len(mapped_points)} point{'s' * (len(mapped_points) != 1)} moved")
    report_residual(residual_mm, on_message)
    if output_path is None:
        return mapped_points.reshape(points.shape)
    if point_file is None:
        raise InputError(f"{output_path}: points are written in their input's format, and an array has none. Omit out.")
    point_file.write(mapped_points, output_path, reference_grid or chain.target_grid)
    return expand_path(output_path)
