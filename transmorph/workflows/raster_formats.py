"""Output format checks of `segment` and `fuse` for raster images, which store no world geometry."""

import warnings

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.io.coordinates import RAS_TO_LPS, RasterGrid
from transmorph.io.errors import PathName
from transmorph.io.images import check_image_suffix
from transmorph.io.suffixes import READER_BY_SUFFIX


def has_placeholder_geometry(grid: Grid) -> bool:
    """Test whether a grid has the default geometry of a raster image or a TIFF stack.

    Args:
        grid: the grid to test.

    Returns:
        True if writing it to a raster format loses no geometry.
    """
    return isinstance(grid, RasterGrid) or np.array_equal(grid.affine, RAS_TO_LPS)


def is_raster_path(path: PathName) -> bool:
    """Test whether an output path selects a raster format.

    Args:
        path: the output file. A suffix that cannot be written raises `InputError`.

    Returns:
        True for PNG and TIFF.
    """
    return READER_BY_SUFFIX[check_image_suffix(path)] == "raster"


def check_output_format(output_path: PathName, grid: Grid) -> None:
    """Reject a format that cannot hold an image on `grid`, and warn if the format drops its geometry.

    Args:
        output_path: the output file.
        grid: the grid of the output image.
    """
    if check_image_suffix(output_path) == ".png" and grid.ndim == 3:
        raise InputError(f"{output_path}: a PNG cannot store a volume. End the name in .nii.gz or .nrrd.")
    if is_raster_path(output_path) and not has_placeholder_geometry(grid):
        message = (
            f"{output_path}: a raster format cannot store the image's geometry. To keep it, write .nii.gz or .nrrd."
        )
        warnings.warn(message, InputWarning, stacklevel=1)  # One source location, so that it is issued only once.
