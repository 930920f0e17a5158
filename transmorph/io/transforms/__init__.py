"""Transform reading and writing, with format detection."""

import re
import warnings
from pathlib import Path

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Affine, Transform
from transmorph.io.atomic import write_file_atomically
from transmorph.io.coordinates import PlanarGrid
from transmorph.io.errors import PathName, prefix_errors, require_file, wrap_read_errors
from transmorph.io.images import open_image
from transmorph.io.suffixes import get_image_suffix
from transmorph.io.transforms import elastix, hdf5, itk, itk_fields, matrices, spm, voxel_fields
from transmorph.io.versions import check_result_version

TRANSFORM_FORMATS = ("itk", "fsl", "lta", "afni", "ras", "elastix", "learn2reg")
FRAME_DIRECTORY = "transforms"
_HDF5_SUFFIXES = (".h5", ".hdf5")
_FIELD_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
_MAX_OUT_OF_PLANE_MM = 1e-4
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((*_HDF5_SUFFIXES, ".tfm", ".txt", ".mat"), "itk"),
    **{".fsl": "fsl", ".lta": "lta", ".afni": "afni", ".1d": "afni"},
}


def read_transform(
    path: PathName, fixed: Grid | None = None, moving: Grid | None = None, format: str | None = None
) -> Transform:
    """Read a transform from a file or a result directory.

    Args:
        path: the transform file, or a directory with `transform.h5`.
        fixed: the fixed image's grid. FSL and Learn2Reg files require both grids, as do AFNI files for oblique images.
        moving: the moving image's grid.
        format: itk, fsl, lta, afni, ras, elastix or learn2reg. Detected from the file by default.

    Returns:
        The transform from fixed to moving world coordinates, in RAS mm.
    """
    file = _resolve_transform_file(path)
    with wrap_read_errors(file, "a transform"):
        _check_format(format)
        if format == "learn2reg":
            return voxel_fields.read_voxel_field(file, fixed, moving)
        if get_image_suffix(file):
            if format not in (None, "itk"):
                raise InputError(f"only matrices are read in the format {format}. Convert the field to ITK's format.")
            if spm.is_spm_deformation(file):
                return spm.read_spm_deformation(file)
            return itk_fields.read_itk_field(file, assume_itk=format == "itk")
        format = format or _detect_format(file)
        if format == "elastix":
            return elastix.read_elastix_transform(file)
        if format != "itk":
            return matrices.read_matrix(file, format, fixed, moving)
        composite = hdf5.read_hdf5_transform(file) if file.suffix.lower() in _HDF5_SUFFIXES else None
        return composite or itk.read_itk_transform(file)


def read_grids(path: PathName) -> tuple[Grid, Grid] | None:
    """Read the image grids that a transform records, as `transform.h5` and LTA files do.

    Args:
        path: the transform file, or a result directory.

    Returns:
        The fixed and the moving grid, or None unless both are recorded.
    """
    file = _resolve_transform_file(path)
    with wrap_read_errors(file, "a transform"):
        if file.suffix.lower() == ".lta":
            return matrices.read_lta_grids(file)
        return hdf5.read_grids(file) if file.suffix.lower() in _HDF5_SUFFIXES else None


def is_planar(path: PathName) -> bool:
    """Test whether an ITK or elastix transform is declared as 2-D.

    Args:
        path: the transform file, or a result directory.

    Returns:
        True for a 2-D transform.
    """
    file = _resolve_transform_file(path)
    with wrap_read_errors(file, "a transform"):
        if get_image_suffix(file):
            return open_image(file).channel_count == 2
        if file.suffix.lower() in _HDF5_SUFFIXES:
            return hdf5.read_ndim(file) == 2
        return bool(re.search(rb"_(float|double)_2_2|\(FixedImageDimension 2\)", file.read_bytes()))


def write_transform(
    transform: Transform,
    path: PathName,
    fixed: Grid | None = None,
    moving: Grid | None = None,
    format: str | None = None,
    planar: bool = False,
) -> None:
    """Write a transform atomically, in the format that the suffix of `path` or else `format` selects.

    `.h5` holds any transform and both grids. An image format holds one displacement field on `fixed`. The other formats
    hold a matrix.

    Args:
        transform: the transform from fixed to moving world coordinates.
        path: the output file.
        fixed: the fixed image's grid.
        moving: the moving image's grid. FSL, LTA and Learn2Reg files require both grids.
        format: itk, fsl, lta, afni, ras or learn2reg.
        planar: write ITK's 2-D form when there is no `fixed` grid to determine the dimension.
    """
    suffix, ndim = Path(path).suffix.lower(), _infer_itk_ndim(transform, fixed, moving, planar)
    with write_file_atomically(path) as file, prefix_errors(file):
        _check_format(format)
        if format == "learn2reg":
            voxel_fields.write_voxel_field(transform, file, fixed, moving)
            return
        format = format or ("itk" if get_image_suffix(file) else _FORMAT_BY_SUFFIX.get(suffix))
        is_itk = _FORMAT_BY_SUFFIX.get(suffix) == "itk" or get_image_suffix(file) in _FIELD_SUFFIXES
        needs_itk = suffix in _HDF5_SUFFIXES or bool(get_image_suffix(file))
        if format is None or format == "elastix" or (not is_itk if format == "itk" else needs_itk):
            raise InputError(
                "a transform cannot be written with this suffix and format. End the name in .h5, in .nii.gz, .nrrd or "
                ".mha for a field, or in .tfm, .mat, .fsl, .lta or .1D for a matrix."
            )
        if suffix in _HDF5_SUFFIXES:
            hdf5.write_hdf5_transform(transform, file, ndim, fixed, moving)
        elif get_image_suffix(file):
            itk_fields.write_itk_field(transform, file, ndim, fixed)
        elif not isinstance(transform, Affine):
            raise InputError("this format stores only a matrix, but the transform is non-linear. Write .h5 or .nii.gz.")
        elif format == "itk":
            itk.write_itk_affine(transform.matrix, file, ndim)
        else:
            matrices.write_matrix(transform.matrix, file, format, fixed, moving)


def infer_format_from_path(path: PathName) -> str | None:
    """Infer a transform's format from its suffix.

    Args:
        path: a transform file or a result directory.

    Returns:
        The format, or None for an unknown suffix and for `.txt` and `.mat`, which several programs use.
    """
    file = Path(path)
    if file.suffix.lower() in (".txt", ".mat"):
        return None
    return "itk" if get_image_suffix(file) or file.is_dir() else _FORMAT_BY_SUFFIX.get(file.suffix.lower())


def is_transform_path(path: PathName) -> bool:
    """Test whether a path names a transform rather than an image.

    Args:
        path: a file or a directory.

    Returns:
        True for a result directory, or a suffix that only transforms have.
    """
    file = Path(path)
    return file.suffix.lower() in _FORMAT_BY_SUFFIX or (file / "transform.h5").exists() or bool(find_frame_files(file))


def find_frame_files(directory: Path) -> list[Path]:
    """Find the per-frame transforms of a series.

    Args:
        directory: a result of `motion`, or its `transforms` subdirectory.

    Returns:
        The sorted files. Empty for any other directory.
    """
    return sorted((directory / FRAME_DIRECTORY).glob("frame_*.h5")) or sorted(directory.glob("frame_*.h5"))


def _check_format(format: str | None) -> None:
    if format is not None and format not in TRANSFORM_FORMATS:
        raise InputError(f"there is no transform format '{format}'. Choose from {', '.join(TRANSFORM_FORMATS)}.")


def _detect_format(file: Path) -> str:
    """Detect the format from the suffix or, for the ambiguous .txt and .mat, from the content."""
    suffix = file.suffix.lower()
    if suffix_format := infer_format_from_path(file):
        return suffix_format
    with file.open("rb") as stream:
        content = stream.read(1 << 20)
    if b"Insight Transform File" in content or (suffix == ".mat" and b"\0" in content):
        return "itk"
    if re.search(rb"\((Transform|NumberOfParameters|FixedImageDimension) ", content):
        return "elastix"
    if not re.fullmatch(rb"[\d\s.eE+-]+", content):
        raise InputError("this is not a supported transform format. Use ITK, ANTs, FSL, FreeSurfer, AFNI or elastix.")
    if suffix != ".mat":
        raise InputError("the matrix has no header. Give its format: fsl, afni, or ras for greedy.")
    message = f"{file}: read as a FLIRT matrix. If greedy or c3d wrote it, give the format ras; fsl silences this."
    warnings.warn(message, InputWarning, stacklevel=3)
    return "fsl"


def _resolve_transform_file(path: PathName) -> Path:
    check_result_version(file := require_file(path))
    if file.is_dir() and not (file / "transform.h5").exists():
        if frames := find_frame_files(file):
            raise InputError(f"{path}: this contains a transform for each frame of a series. Name one, as {frames[0]}.")
        raise InputError(
            f"{path}: this directory contains no transform.h5. Name a result directory or a transform file."
        )
    return require_file(file / "transform.h5") if file.is_dir() else file


def _infer_itk_ndim(transform: Transform, fixed: Grid | None, moving: Grid | None, planar: bool) -> int:
    """Return 2 if ITK reads both images as 2-D and the transform preserves the plane z = 0, otherwise 3."""
    if not (planar if fixed is None else isinstance(fixed, PlanarGrid)) or not isinstance(moving, PlanarGrid | None):
        return 3
    for component in transform.components:
        if isinstance(component, Affine):
            out_of_plane_mm = np.abs(component.matrix[2, [0, 1, 3]]).max()
        else:
            grid_offset_mm = np.abs(component.grid.affine[2, [*component.grid.axes, 3]]).max()
            out_of_plane_mm = max(grid_offset_mm, component.vectors.data[2].abs().max().item())
        if out_of_plane_mm > _MAX_OUT_OF_PLANE_MM:
            return 3
    return 2
