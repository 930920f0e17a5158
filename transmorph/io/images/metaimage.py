"""MetaImage (.mha, .mhd) through SimpleITK, and that library's in-memory images."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.io.coordinates import create_grid_from_itk, get_itk_geometry, get_itk_ndim
from transmorph.io.images.lazy import LazyImage, check_voxel_count, is_colour_type
from transmorph.io.sidecars import get_output_data_path, is_slice_pattern, match_data_file_field
from transmorph.io.simpleitk import capture_simpleitk_errors, check_disk_space


def open_file(path: Path, name: str) -> LazyImage:
    """Read the header of a MetaImage file.

    Args:
        path: the .mha or .mhd file.
        name: unused; all readers have the same signature.

    Returns:
        The lazily loaded image.
    """
    with capture_simpleitk_errors() as sitk:
        reader = sitk.ImageFileReader()
        reader.SetImageIO("MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()

    def load_image() -> Any:
        with _escape_data_path(path) as header_path, capture_simpleitk_errors():
            reader.SetFileName(str(header_path))
            return reader.Execute()

    return _create_lazy_image(reader, reader.GetNumberOfComponents(), load_image)


def open_simpleitk_image(image: Any) -> LazyImage:
    """Wrap a SimpleITK image.

    Args:
        image: 2-D, 3-D or a 4-D series, with scalar or vector pixels.

    Returns:
        The image, which copies the voxel data on loading.
    """
    return _create_lazy_image(image, image.GetNumberOfComponentsPerPixel(), lambda: image)


def _create_lazy_image(header: Any, component_count: int, load_image: Callable[[], Any]) -> LazyImage:
    """Describe a SimpleITK image by `header`, which is either the image or its `ImageFileReader`."""
    import SimpleITK as sitk

    size = header.GetSize()
    check_voxel_count(size)
    direction = np.reshape(header.GetDirection(), (len(size), -1))[:3, :3]
    grid = create_grid_from_itk(size[:3], header.GetOrigin()[:3], header.GetSpacing()[:3], direction)

    def load_array() -> np.ndarray:
        values = sitk.GetArrayFromImage(load_image()).T
        return np.moveaxis(values, 0, -1) if component_count > 1 else values

    unsigned_dtype = {sitk.sitkVectorUInt8: "u1", sitk.sitkVectorUInt16: "u2"}.get(header.GetPixelID())
    is_colour = len(size) < 4 and is_colour_type(unsigned_dtype, component_count)
    return LazyImage(
        grid,
        component_count * int(np.prod(size[3:])),
        load_array,
        time_step=header.GetSpacing()[3] if len(size) > 3 else None,
        is_colour=is_colour,
        vector_space="LPS" if component_count > 1 and not is_colour else None,
    )


@contextmanager
def _escape_data_path(path: Path) -> Iterator[Path]:
    """Yield `path`, or a renamed copy if the data file's name contains %, which ITK would pass to printf."""
    field = match_data_file_field(path)
    name = os.fsdecode(field[1]) if field else ""
    data_path = path.parent / name
    if field is None or "%" not in name or (is_slice_pattern(name) and not data_path.is_file()):
        yield path
        return
    if not data_path.is_file():
        raise InputError(f"the data file {name} is missing. Copy both files.")
    with tempfile.TemporaryDirectory() as directory:
        shutil.copyfile(data_path, Path(directory, "voxels.raw"))
        header_path = Path(directory, "header.mhd")
        header_path.write_bytes(field.string[: field.start(1)] + b"voxels.raw\n")
        yield header_path


def create_simpleitk_image(grid: Grid, values: np.ndarray, time_step: float | None, as_vectors: bool) -> Any:
    """Copy voxel data into a SimpleITK image.

    Args:
        grid: the image's grid.
        values: (I, J, K, channels).
        time_step: the interval between frames in seconds, or None.
        as_vectors: store the channels as vector components, instead of as a fourth axis.

    Returns:
        The `SimpleITK.Image`, in LPS mm.
    """
    import SimpleITK as sitk

    is_series = values.shape[3] > 1 and not as_vectors
    ndim = 3 if is_series else get_itk_ndim(grid)
    origin, spacing, direction = get_itk_geometry(grid, ndim)
    if is_series:
        image = sitk.GetImageFromArray(values.T, isVector=False)
        origin, spacing, direction = np.append(origin, 0), np.append(spacing, time_step or 1), np.pad(direction, (0, 1))
        direction[3, 3] = 1
    else:
        array = values.transpose(2, 1, 0, 3).reshape(grid.shape[:ndim][::-1] + values.shape[3:] * as_vectors)
        image = sitk.GetImageFromArray(array, isVector=as_vectors)
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())
    return image


def write_metaimage(path: Path, grid: Grid, values: np.ndarray, time_step: float | None, as_vectors: bool) -> None:
    """Write a compressed MetaImage file.

    Args:
        path: the .mha file, or the .mhd header.
        grid: the image's grid.
        values: (I, J, K, channels).
        time_step: the interval between frames in seconds, or None.
        as_vectors: write the channels as vector components, instead of as a fourth axis.
    """
    import SimpleITK as sitk

    image = create_simpleitk_image(grid, values, time_step, as_vectors)
    # ITK would pass the path of a separate data file to printf, so one combined file is written and then split.
    combined_path = path.with_name(".transmorph-combined.mha")
    with capture_simpleitk_errors():
        sitk.WriteImage(image, str(combined_path), useCompression=True, compressionLevel=1)
    check_disk_space(combined_path)
    if path.suffix.lower() == ".mha":
        combined_path.replace(path)
        return
    header, _, voxels = combined_path.read_bytes().partition(b"ElementDataFile = LOCAL\n")
    combined_path.unlink()
    data_path = get_output_data_path(path)
    data_path.write_bytes(voxels)
    path.write_bytes(header + b"ElementDataFile = " + os.fsencode(data_path.name) + b"\n")
