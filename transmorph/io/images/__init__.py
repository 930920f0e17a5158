"""Image reading and writing, with the format selected by the file suffix."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.io.atomic import write_file_atomically
from transmorph.io.coordinates import RasterGrid
from transmorph.io.errors import PathName, prefix_errors, require_file, wrap_read_errors
from transmorph.io.images import conversion, metaimage, nifti, nrrd, raster
from transmorph.io.images.lazy import LazyImage, is_colour_type, to_storable_array
from transmorph.io.suffixes import READER_BY_SUFFIX, get_image_suffix, reject_pickles

ImageSource = Any
"""A path, an `Image`, or a nibabel, SimpleITK or MONAI image."""

WRITABLE_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha", ".mhd", ".mgz", ".mgh", ".png", ".tif", ".tiff")


@dataclass(frozen=True)
class FrameStream:
    """A series whose frames are loaded lazily, as single-channel images, during iteration.

    Attributes:
        grid: the grid of every frame.
        frame_count: the number of frames.
        time_step: the interval between frames in seconds, or None.
        frame_loader: starts an iteration over the frames.
    """

    grid: Grid
    frame_count: int
    time_step: float | None
    frame_loader: Callable[[], Iterable[Image]]

    def __iter__(self) -> Iterator[Image]:
        return iter(self.frame_loader())

    def map(self, function: Callable[[Image], Image], grid: Grid) -> "FrameStream":
        """Apply a function lazily to each frame.

        Args:
            function: maps a frame to an image on `grid`.
            grid: the grid of the mapped frames.

        Returns:
            The mapped series.
        """
        return replace(self, grid=grid, frame_loader=lambda: map(function, self))


def read_image(source: ImageSource, series: str | int | None = None) -> Image:
    """Read an image. Frames and colour components become channels.

    Args:
        source: a file, a DICOM directory, an `Image`, or a nibabel, SimpleITK or MONAI image.
        series: the number, description or UID of a series, if a DICOM directory has several.

    Returns:
        The image, with its grid in RAS mm.
    """
    if isinstance(source, Image):
        return source
    return load_image(open_image(source, series), _get_source_name(source))


def load_image(lazy_image: LazyImage, name: str) -> Image:
    """Load the voxel data of an image opened by `open_image`.

    Args:
        lazy_image: the opened image.
        name: the image's name in messages.

    Returns:
        The image, with its time step and colour flag.
    """
    with wrap_read_errors(name, "an image"):
        image = _create_image(lazy_image.read_array(), lazy_image.grid, name)
        return replace(image, time_step=lazy_image.time_step, colour=lazy_image.is_colour)


def read_labels(source: ImageSource) -> Image:
    """Read a label map, and validate that it has one integer per voxel.

    Args:
        source: a file, an `Image`, or a nibabel, SimpleITK or MONAI image.

    Returns:
        A single-channel image with the stored dtype and label IDs.
    """
    if isinstance(source, Image):
        image = source
    else:
        lazy_image, name = open_image(source), _get_source_name(source)
        with wrap_read_errors(name, "a label map"):
            load_labels = lazy_image.palette_index_loader or lazy_image.read_array
            image = _create_image(load_labels(), lazy_image.grid, name)
    if len(image.data) == 3 and (image.data == image.data[:1]).all():  # Greyscale saved as RGB.
        image = Image(image.data[:1], image.grid, image.name)
    if len(image.data) != 1:
        raise InputError(
            f"{image.name}: a label map contains one number per voxel, but this has {len(image.data)} channels. "
            "Save it with one ID for each region."
        )
    if image.data.is_floating_point():
        values = image.to_packed()[0]
        non_integer = values[values.frac() != 0]
        if len(non_integer):
            raise InputError(
                f"{image.name}: a label map must contain integers, but {len(non_integer)} voxels do not (e.g. "
                f"{non_integer[0]:g}). "
                "Resample the original labels with nearest-neighbour interpolation, or pass this file as an image."
            )
    return image


def read_grid(source: ImageSource, series: str | int | None = None) -> Grid:
    """Read the grid of an image from its header, without loading the voxel data.

    Args:
        source: a file, a DICOM directory, an `Image`, or a nibabel, SimpleITK or MONAI image.
        series: selects a DICOM series, as in `read_image`.

    Returns:
        The shape and the voxel-to-world matrix, in RAS mm.
    """
    return source.grid if isinstance(source, Image) else open_image(source, series).grid


def read_frames(source: PathName, series: str | int | None = None) -> FrameStream:
    """Open a series as a stream of frames. For NIfTI, MGZ and DICOM, one frame at a time is in memory.

    Args:
        source: a file or a DICOM directory.
        series: selects a DICOM series, as in `read_image`.

    Returns:
        The lazily loaded frames.
    """
    return stream_frames(open_image(source, series), _get_source_name(source))


def stream_frames(lazy_image: LazyImage, name: str) -> FrameStream:
    """Stream the frames of an image opened by `open_image`.

    Args:
        lazy_image: the opened image.
        name: the image's name in messages.

    Returns:
        The lazily loaded frames.
    """

    def load_frames() -> Iterator[Image]:
        with wrap_read_errors(name, "an image"):
            for values in lazy_image.iter_frames():
                yield _create_image(values, lazy_image.grid, name)

    return FrameStream(lazy_image.grid, lazy_image.channel_count, lazy_image.time_step, load_frames)


def open_image(source: ImageSource, series: str | int | None = None) -> LazyImage:
    """Read the header of an image, and defer loading the voxel data.

    Args:
        source: a file, a DICOM directory, or a nibabel, SimpleITK or MONAI image.
        series: selects a DICOM series, as in `read_image`.

    Returns:
        The header's metadata, with loaders for the data.
    """
    name = _get_source_name(source)
    with wrap_read_errors(name, "an image"):
        if hasattr(source, "dataobj"):
            return nifti.open_nibabel_image(source, name)
        if conversion.is_simpleitk_image(source):
            return metaimage.open_simpleitk_image(source)
        if conversion.is_meta_tensor(source):
            return conversion.open_meta_tensor(source)
        if not isinstance(source, str | PathLike):
            raise InputError(
                f"expected a path, an Image, or a nibabel, SimpleITK or MONAI image, not {type(source).__name__}. "
                "Convert an array with Image.from_array(array, affine)."
            )
        path = require_file(source)
        reject_pickles([path])
        # DICOM files often have no suffix, or end in the last digits of a UID.
        reader_name = "dicom" if path.is_dir() else READER_BY_SUFFIX.get(get_image_suffix(path), "dicom")
        reader = importlib.import_module(f"transmorph.io.images.{reader_name}")
        return reader.open_file(path, series if reader_name == "dicom" else name)


def _get_source_name(source: ImageSource) -> str:
    if isinstance(source, str | PathLike):
        return str(source)
    return (source.get_filename() if hasattr(source, "get_filename") else None) or "image"


def _create_image(values: np.ndarray, grid: Grid, name: str) -> Image:
    return Image(Image.from_array(values, grid.affine, name).data, grid, name)


def check_image_suffix(path: PathName) -> str:
    """Raise `InputError` if no image writer supports the suffix of `path`.

    Args:
        path: the output file.

    Returns:
        The suffix, in lower case and including any `.gz`.
    """
    suffix = get_image_suffix(Path(path))
    if suffix not in WRITABLE_SUFFIXES:
        choices = ", ".join(WRITABLE_SUFFIXES)
        raise InputError(f"{path}: images cannot be written in this format. End the name in {choices}.")
    return suffix


def get_default_suffix(grid: Grid, like: Image) -> str:
    """Choose the output format for a resampled image: PNG or TIFF on a raster grid, otherwise NIfTI.

    Args:
        grid: the output grid.
        like: the image before resampling.

    Returns:
        The file suffix.
    """
    if not isinstance(grid, RasterGrid) or not (like.colour or len(like.data) == 1):
        return ".nii.gz"
    return ".png" if like.data.dtype in (torch.uint8, torch.uint16) else ".tif"


def write_image(image: Image, path: PathName, like: Image | None = None) -> None:
    """Write an image atomically. The file holds the values, the grid and the time step, and no other metadata.

    Args:
        image: the image to write.
        path: the output file, whose suffix selects the format.
        like: the image that `image` was resampled from. It supplies the time step, the colour flag and the bit depth of
            a raster file.
    """
    check_image_suffix(path)
    with write_file_atomically(path) as staging_path, prefix_errors(staging_path):
        _write_file(image, staging_path, like or image)


def write_frames(frames: FrameStream, path: PathName) -> None:
    """Write a series atomically. NIfTI is written incrementally, one frame at a time.

    Args:
        frames: the series.
        path: the output file, whose suffix selects the format.
    """
    if check_image_suffix(path) not in (".nii", ".nii.gz"):
        data = torch.cat([frame.data for frame in frames])
        write_image(Image(data, frames.grid, time_step=frames.time_step), path)
        return
    with write_file_atomically(path) as staging_path:
        arrays = (to_storable_array(frame)[..., 0] for frame in frames)
        nifti.write_nifti(staging_path, frames.grid, arrays, frames.frame_count, frames.time_step)


def write_vector_image(image: Image, path: Path) -> None:
    """Write an image with ITK's vector pixel type. The write is not atomic.

    Args:
        image: has one channel per vector component.
        path: a NIfTI, MetaImage or NRRD file.
    """
    _write_file(image, path, image, as_vectors=True)


def _write_file(image: Image, path: Path, like: Image, as_vectors: bool = False) -> None:
    suffix, values, grid = get_image_suffix(path), to_storable_array(image), image.grid
    if suffix in (".nii", ".nii.gz"):
        if like.colour and is_colour_type(dtype := to_storable_array(like).dtype, values.shape[3]):
            nifti.write_colour_nifti(path, grid, raster.round_to_dtype(values, dtype))
        else:
            nifti.write_nifti(path, grid, np.moveaxis(values, 3, 0), values.shape[3], like.time_step, as_vectors)
    elif suffix in (".mha", ".mhd"):
        if like.colour:  # Only the dtype distinguishes colours from displacements.
            values = raster.round_to_dtype(values, to_storable_array(like).dtype)
        metaimage.write_metaimage(path, grid, values, like.time_step, as_vectors or like.colour)
    elif suffix == ".nrrd":
        channel_kind = "vector" if as_vectors else "RGB-color" if like.colour else "list"
        nrrd.write_nrrd(path, grid, values, like.time_step, channel_kind)
    elif suffix in (".mgz", ".mgh"):
        nifti.write_mgh(path, grid, values, like.time_step)
    else:
        raster.write_raster(path, values, to_storable_array(like).dtype)
