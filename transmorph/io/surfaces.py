"""GIFTI and STL surfaces as point files. Vertices can be replaced, and the triangles are preserved."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.io.coordinates import LPS_SIGNS
from transmorph.io.errors import PathName, require_file, wrap_read_errors
from transmorph.io.points.base import PointFile

SURFACE_SUFFIXES = (".gii", ".stl")
_TRIANGLE_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_SCANNER_CODE = 1  # NIfTI's code for scanner coordinates.
_CONFORMED_AXES = np.array([[-1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # The voxel axes that FreeSurfer assumes.
_STL_HEADER_BYTES = 84  # 80 bytes of text, and the triangle count.
_MIN_TRIANGLE_BYTES = 24  # Of a binary triangle, without its leading and trailing zeros.
_STL_FACET_PATTERN = re.compile(
    rb"(?i)facet\s+normal(?:\s+\S+){3}\s+outer\s+loop"
    + rb"\s+vertex\s+(\S+)\s+(\S+)\s+(\S+)" * 3
    + rb"\s+endloop\s+endfacet"
)
_STL_SOLIDS_PATTERN = re.compile(rb"(?i)(?:\s*+solid[^\r\n]*+\s++endsolid[^\r\n]*+)+[\s\0]*")
_CENTRE_TOLERANCE_MM = 0.5
_NEGLIGIBLE_OFFSET_MM = 0.01
# A reading of the vertices fits an image if this fraction of them is inside it, and is excluded below the second.
_MIN_FITTING_FRACTION, _MAX_EXCLUDED_FRACTION = 0.99, 0.9


def open_surface(path: PathName, grid: Grid | None = None) -> PointFile:
    """Read a surface.

    Args:
        path: a GIFTI or STL file.
        grid: the grid of the surface's image, for a FreeSurfer GIFTI that does not declare its coordinate system.

    Returns:
        The vertices in RAS mm, with a writer for the same format.
    """
    with wrap_read_errors(path, "a surface"):
        file = require_file(path)
        surface = _open_stl(file.read_bytes()) if file.suffix.lower() == ".stl" else _open_gifti(file, grid)
        if not len(surface.points) or not np.isfinite(surface.points).all():
            raise InputError("the surface has no vertices, or some that are not finite. Export it again.")
        return surface


def _open_gifti(path: Path, grid: Grid | None) -> PointFile:
    from nibabel import gifti

    surface = gifti.GiftiImage.from_filename(path)
    arrays = surface.get_arrays_from_intent("pointset")
    if len(arrays) != 1:
        raise InputError(f"it contains {len(arrays)} sets of vertices, not one. Name the surface itself (.surf.gii).")
    (vertices,) = arrays
    points = _convert_to_scanner(vertices, grid)

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        vertices.data, vertices.datatype = points.astype(np.float32), 16  # NIfTI's code for float32.
        vertices.coordsys = gifti.GiftiCoordSystem(_SCANNER_CODE, _SCANNER_CODE)
        for array_metadata in (surface.meta, *(array.meta for array in surface.darrays)):
            # These entries describe the previous coordinate system, or identify a person.
            for key in list(array_metadata):
                if key.startswith(("VolGeom", "Subject", "UserName", "SurfaceCenter")):
                    del array_metadata[key]
        return surface.to_bytes()

    return PointFile(points, (".gii",), encode_points)


def _convert_to_scanner(vertices: Any, grid: Grid | None) -> np.ndarray:
    """Return a GIFTI point set (N, 3) in scanner coordinates, or reject it if its coordinate system is ambiguous."""
    points, metadata, system = vertices.data.astype(np.float64), vertices.meta, vertices.coordsys
    centre = [float(metadata.get(f"VolGeomC_{axis}", 0)) for axis in "RAS"]
    # Since version 7.4, FreeSurfer declares either scanner coordinates or the matrix to them.
    declares_matrix = system.xformspace == _SCANNER_CODE
    if system.dataspace == _SCANNER_CODE or not (declares_matrix or any(centre)):
        return points
    if declares_matrix:
        to_scanner = np.reshape(system.xform, (4, 4))
    else:
        # FreeSurfer's tkregister coordinates are relative to the volume's centre, along the volume's axes.
        keys = [f"VolGeom{voxel_axis}_{world_axis}" for world_axis in "RAS" for voxel_axis in "XYZ"]
        values = [metadata.get(key, default) for key, default in zip(keys, _CONFORMED_AXES.flat, strict=True)]
        to_scanner = create_affine_matrix(np.array(values, float).reshape(3, 3) @ _CONFORMED_AXES.T, centre)
    converted = apply_affine(to_scanner, points)

    # Other programs move the vertices and keep the metadata, which includes their original bounding box's centre.
    recorded_centre = [float(metadata.get(f"SurfaceCenter{axis}", "nan")) for axis in "XYZ"]
    is_unmoved, is_converted = (
        np.linalg.norm((candidate.min(0) + candidate.max(0)) / 2 - recorded_centre) < _CENTRE_TOLERANCE_MM
        for candidate in (points, apply_affine(np.linalg.inv(to_scanner), points))
    )
    if is_converted and not is_unmoved:
        return points
    offset_mm = np.linalg.norm(converted - points, axis=1).max()
    if declares_matrix or offset_mm < _NEGLIGIBLE_OFFSET_MM:
        return converted
    if grid is not None:
        for candidate, other in ((points, converted), (converted, points)):
            fits = _compute_inside_fraction(candidate, grid) >= _MIN_FITTING_FRACTION
            if fits and _compute_inside_fraction(other, grid) < _MAX_EXCLUDED_FRACTION:
                return candidate
    raise InputError(
        "its coordinate system is ambiguous: the vertices may be in scanner coordinates, or in FreeSurfer's tkregister "
        f"coordinates, which its VolGeom metadata puts {offset_mm:.3g} mm away. Export it with `mris_convert "
        "--to-scanner` of FreeSurfer 7.4 or later. If it is in scanner coordinates, set its DataSpace to "
        "NIFTI_XFORM_SCANNER_ANAT."
    )


def _compute_inside_fraction(points: np.ndarray, grid: Grid) -> float:
    indices = apply_affine(grid.world_to_voxel, points)
    return float(((indices >= -0.5) & (indices <= np.array(grid.shape) - 0.5)).all(1).mean())


def _open_stl(content: bytes) -> PointFile:
    triangle_count = int.from_bytes(content[80:_STL_HEADER_BYTES], "little")
    end = _STL_HEADER_BYTES + triangle_count * _TRIANGLE_DTYPE.itemsize
    # Some writers pad the file, but further triangles mean that the count is wrong.
    if triangle_count and len(content) >= end and len(content[end:].strip(b"\0 \r\n")) < _MIN_TRIANGLE_BYTES:
        triangles = np.frombuffer(content, _TRIANGLE_DTYPE, triangle_count, offset=_STL_HEADER_BYTES).copy()
    elif _STL_SOLIDS_PATTERN.fullmatch(_STL_FACET_PATTERN.sub(b"", content)):
        corners = np.array(_STL_FACET_PATTERN.findall(content), float).reshape(-1, 3, 3)
        triangles = np.zeros(len(corners), _TRIANGLE_DTYPE)
        triangles["corners"] = corners
    else:
        raise InputError("this is not a complete STL file. Copy or export it again.")
    # As in 3D Slicer, a model is LPS unless its header says otherwise.
    space, signs = ("RAS", np.ones(3)) if b"SPACE=RAS" in content[:80] else ("LPS", LPS_SIGNS)

    def encode_points(points: np.ndarray, grid: Grid | None) -> bytes:
        mapped = triangles.copy()
        mapped["corners"] = corners = (points * signs).reshape(-1, 3, 3)
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        mapped["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-30)
        header = f"TransMorph output. SPACE={space}".encode().ljust(80) + len(mapped).to_bytes(4, "little")
        return header + mapped.tobytes()

    return PointFile(triangles["corners"].reshape(-1, 3) * signs, (".stl",), encode_points)
