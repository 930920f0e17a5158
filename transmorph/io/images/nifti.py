"""NIfTI-1, NIfTI-2 and MGZ reading and writing, and Analyze and MINC reading, through nibabel."""

import logging
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.io.coordinates import RAS_TO_LPS, PlanarGrid, get_itk_ndim, is_sheared
from transmorph.io.images.compression import open_output_stream
from transmorph.io.images.lazy import LazyImage, check_voxel_count, is_colour_type

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # By the low bits of xyzt_units: metres, micrometres.
_SECONDS_PER_UNIT = {0: 1.0, 8: 1.0, 16: 1e-3, 24: 1e-6}  # Code 0, nibabel's default, is taken as seconds.
_VECTOR_SPACE_BY_INTENT = {1006: "RAS", 1007: "LPS"}
_CHUNK_BYTES = 1 << 18  # Small enough to still be in the CPU cache when it is copied.
_MAX_QFORM_ERROR_VOXELS = 0.25
_MAX_DEFLATE_RATIO = 1032
_GZIP_SUFFIXES = (".gz", ".mgz")


def open_file(path: Path, name: str) -> LazyImage:
    """Read the header of a file that nibabel supports, and warn if its geometry is unreliable.

    Args:
        path: the image file.
        name: the image's name in warnings.

    Returns:
        The lazily loaded image.
    """
    import nibabel

    repairs: list[logging.LogRecord] = []
    # nibabel logs header repairs without the file's name. A filter that returns None suppresses the record.
    log_filter: Any = repairs.append
    nibabel.imageglobals.logger.addFilter(log_filter)
    try:
        image: Any = nibabel.load(path)
    finally:
        nibabel.imageglobals.logger.removeFilter(log_filter)
    has_sform = "sform_code" in _get_field_names(image.header) and image.header["sform_code"]
    for repair in dict.fromkeys(record.getMessage() for record in repairs if record.levelno >= logging.WARNING):
        if repair.startswith("pixdim") and not has_sform:
            message = f"{name}: the header gives a voxel size that is not positive. Its sign is dropped, and 0 is 1 mm."
            warnings.warn(f"{message} Check the image's size and orientation.", InputWarning, stacklevel=2)
        elif "form_code" in repair:
            message = f"{name}: the header's {repair[:5]} has an unknown code, and is ignored. Check left and right."
            warnings.warn(message, InputWarning, stacklevel=2)
    if isinstance(image, nibabel.AnalyzeImage) and "sform_code" not in image.header:
        message = f"{name}: Analyze stores no reliable orientation. SPM's convention is used; check left and right."
        warnings.warn(message, InputWarning, stacklevel=2)
    return open_nibabel_image(image, name)


def open_nibabel_image(image: Any, name: str) -> LazyImage:
    """Wrap a nibabel image, whether its data is in memory or on disk.

    Args:
        image: the nibabel image.
        name: the image's name in warnings.

    Returns:
        The lazily loaded image.
    """
    import nibabel

    check_voxel_count(image.shape)
    header, proxy = image.header, image.dataobj
    if isinstance(image, nibabel.Minc1Image) and nibabel.is_proxy(proxy):
        # MINC lists its axes slowest first, time included.
        grid = Grid(image.shape[:-4:-1], image.affine[:, [2, 1, 0, 3]])
        return LazyImage(grid, math.prod(image.shape[:-3]), lambda: _read_minc_values(proxy))

    shape, channel_count = (*image.shape, 1, 1)[:3], math.prod(map(int, image.shape[3:]))
    affine = _read_affine(image, name)
    is_planar = len(image.shape) == 2 and not affine[2, [0, 1, 3]].any()
    grid = (PlanarGrid if is_planar else Grid)(shape, affine, _has_orientation(image))
    if proxy.dtype.names:
        return LazyImage(grid, 3, lambda: np.stack([np.asarray(proxy)[band] for band in "RGB"], -1), is_colour=True)

    time_step = _read_time_step(header) if channel_count > 1 else None
    # NiftyReg uses ITK's intent code for fields with a different convention.
    has_intent = "intent_code" in _get_field_names(header) and not header["intent_name"].item().startswith(b"NREG")
    vector_space = _VECTOR_SPACE_BY_INTENT.get(int(header["intent_code"])) if has_intent else None
    if vector_space and is_colour_type(proxy.dtype, channel_count) and getattr(proxy, "slope", 1) == 1:
        return LazyImage(grid, 3, lambda: np.asarray(proxy), is_colour=True)
    data_file = getattr(proxy, "file_like", None)
    data_file = getattr(data_file, "name", data_file)  # For MGZ, nibabel keeps the open file object.
    create_image = partial(LazyImage, grid, channel_count, time_step=time_step, vector_space=vector_space)
    if type(proxy) is not nibabel.arrayproxy.ArrayProxy or not isinstance(data_file, str):
        return create_image(lambda: np.asarray(proxy).reshape((*shape, -1), order="F"))
    if not Path(data_file).exists():
        raise InputError(f"the data file {Path(data_file).name} is missing. Copy both files.")
    # The header of a truncated file must not cause an allocation, here or for an output on its grid.
    if not data_file.lower().endswith((".bz2", ".zst")):
        max_ratio = _MAX_DEFLATE_RATIO if data_file.lower().endswith(_GZIP_SUFFIXES) else 1
        _check_data_length(proxy, max_ratio * Path(data_file).stat().st_size)

    def load_array() -> np.ndarray:
        (block,) = _read_blocks(data_file, proxy, (*shape, channel_count), block_count=1)
        return block

    return create_image(load_array, lambda: _read_blocks(data_file, proxy, shape, channel_count))


def _get_field_names(header: Any) -> list[str]:
    return header.keys() if hasattr(header, "keys") else []


def _read_minc_values(proxy: Any) -> np.ndarray:
    values = np.asarray(proxy).T
    # MINC rescales all data to float64. Only label IDs above 2^24 need that precision.
    return values if np.abs(values).max() > 2**24 else values.astype(np.float32)


def _check_data_length(proxy: Any, byte_count: int) -> None:
    """Reject a file whose uncompressed length, at most `byte_count`, is less than its header requires."""
    if byte_count < proxy.offset + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize:
        raise InputError(
            f"the file is shorter than its header says ({' x '.join(map(str, proxy.shape))} voxels of "
            f"{proxy.dtype.name}). Copy or export it again."
        )


def _read_blocks(data_file: str, proxy: Any, shape: tuple[int, ...], block_count: int) -> Iterator[np.ndarray]:
    """Yield consecutive blocks of voxels, decompressed directly into their arrays."""
    from nibabel.openers import ImageOpener

    is_compressed = data_file.lower().endswith(_GZIP_SUFFIXES)
    with igzip.open(data_file) if is_compressed else ImageOpener(data_file) as file:
        file.read(proxy.offset)
        for _ in range(block_count):
            try:
                block = np.empty(math.prod(map(int, shape)), proxy.dtype)
            except MemoryError:
                _check_data_length(proxy, file.seek(0, os.SEEK_END))
                raise
            block_bytes = block.view(np.uint8)
            for start in range(0, len(block_bytes), _CHUNK_BYTES):
                chunk = block_bytes[start : start + _CHUNK_BYTES]
                if file.readinto(chunk.data) != len(chunk):
                    _check_data_length(proxy, file.tell())
            if (proxy.slope, proxy.inter) != (1, 0):
                block = block.astype(np.float64 if block.dtype.char == "d" else np.float32)
                block *= proxy.slope
                block += proxy.inter
            yield block.reshape(shape, order="F")
        file.read(_CHUNK_BYTES)  # gzip verifies its checksum at the end of the stream.


def _has_orientation(image: Any) -> bool:
    """Return False for a NIfTI image with neither an sform nor a qform."""
    header = image.header
    if "sform_code" not in _get_field_names(header) or header["sform_code"] or header["qform_code"]:
        return True
    return image.affine is not None and not np.allclose(image.affine, header.get_base_affine())


def _read_affine(image: Any, name: str) -> np.ndarray:
    """Return the voxel-to-world matrix in RAS mm."""
    header = image.header
    affine = header.get_best_affine() if image.affine is None else image.affine
    if "sform_code" not in _get_field_names(header):
        return affine
    to_mm = create_affine_matrix(_MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0))
    if not _has_orientation(image):
        message = f"{name}: the header has neither an sform nor a qform, so left and right are unknown."
        warnings.warn(f"{message} ITK's default orientation is used.", InputWarning, stacklevel=2)
        affine = RAS_TO_LPS @ create_affine_matrix(np.linalg.norm(affine[:3, :3], axis=0))
    affine = to_mm @ affine
    shape = (*image.shape, 1, 1)[:3]
    if shape[2] == 1 and not affine[:3, 2].any():  # Some writers store a zero thickness for a single slice.
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    if header["sform_code"] and header["qform_code"]:
        _check_qform(header, to_mm, Grid(shape, affine), name)
    return affine


def _check_qform(header: Any, to_mm: np.ndarray, grid: Grid, name: str) -> None:
    """Warn if the qform disagrees with the sform, which defines `grid`."""
    from nibabel.spatialimages import HeaderDataError

    try:
        qform = to_mm @ header.get_qform()
    except (HeaderDataError, ValueError):
        return  # The qform is invalid.
    corners = list(product(*((0, length - 1) for length in grid.shape)))
    error_mm = np.linalg.norm(apply_affine(qform - grid.affine, corners), axis=1).max()
    if error_mm > _MAX_QFORM_ERROR_VOXELS * grid.spacing.min():
        warnings.warn(
            f"{name}: the header's sform and qform disagree by up to {error_mm:.3g} mm. The sform is used; "
            "programs that use the qform, as ITK sometimes does, give this image other coordinates.",
            InputWarning,
            stacklevel=2,
        )


def _read_time_step(header: Any) -> float | None:
    if "xyzt_units" in _get_field_names(header):
        step = float(header["pixdim"][4]) * _SECONDS_PER_UNIT.get(int(header["xyzt_units"]) & 56, 0.0)
    else:
        step = float(header["tr"]) / 1000 if "tr" in _get_field_names(header) else 0.0
    return step if step > 0 else None


def write_nifti(
    path: Path,
    grid: Grid,
    frames: Iterable[np.ndarray],
    frame_count: int,
    time_step: float | None = None,
    as_vectors: bool = False,
) -> None:
    """Write a NIfTI file incrementally, one frame at a time.

    Args:
        path: the .nii or .nii.gz file.
        grid: the grid of every frame.
        frames: (I, J, K) arrays of one dtype.
        frame_count: the number of arrays in `frames`.
        time_step: the interval between frames in seconds, or None.
        as_vectors: write the frames as the components of ITK's vector pixels.
    """
    with open_output_stream(path, compress=path.suffix.lower() == ".gz") as file:
        for index, frame in enumerate(frames):
            if not index:
                _create_header(grid, frame.dtype, frame_count, time_step, as_vectors).write_to(file)
            file.write(frame.ravel(order="F").view(np.uint8).data)


def write_colour_nifti(path: Path, grid: Grid, values: np.ndarray) -> None:
    """Write a colour image: 8-bit as RGB24, which viewers display in colour, and 16-bit as ITK's vector pixels.

    Args:
        path: the .nii or .nii.gz file.
        grid: the image's grid.
        values: (I, J, K, 3), uint8 or uint16.
    """
    if values.dtype != np.uint8:
        write_nifti(path, grid, np.moveaxis(values, 3, 0), 3, as_vectors=True)
        return
    voxels = np.ascontiguousarray(values.transpose(2, 1, 0, 3)).view([(band, "u1") for band in "RGB"])
    write_nifti(path, grid, [voxels[..., 0].T], 1)


def create_nibabel_image(grid: Grid, values: np.ndarray, time_step: float | None) -> Any:
    """Copy voxel data into an in-memory NIfTI image, with the header that `write_nifti` writes.

    Args:
        grid: the image's grid.
        values: (I, J, K, channels).
        time_step: the interval between frames in seconds, or None.

    Returns:
        A `Nifti1Image`, or a `Nifti2Image` if an axis is too long for that.
    """
    import nibabel

    header = _create_header(grid, values.dtype, values.shape[3], time_step, as_vectors=False)
    image_class = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    return image_class(values.reshape(header.get_data_shape()).copy("K"), grid.affine, header)


def _create_header(grid: Grid, dtype: np.dtype, frame_count: int, time_step: float | None, as_vectors: bool) -> Any:
    import nibabel

    if as_vectors:
        shape = (*grid.shape, 1, frame_count)
    else:
        shape = (*grid.shape, frame_count) if frame_count > 1 else grid.shape[: get_itk_ndim(grid)]
    header = nibabel.Nifti1Header() if max(shape) < 2**15 else nibabel.Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_sform(grid.affine, "scanner")
    # A qform cannot represent shear. Without a qform ITK rejects the file; with one it would misread the geometry.
    header.set_qform(grid.affine, "unknown" if is_sheared(grid) else "scanner")
    header.set_xyzt_units("mm", "sec" if time_step else None)
    header["pixdim"][4] = time_step or 1
    if as_vectors:
        header.set_intent("vector")
    return header


def write_mgh(path: Path, grid: Grid, values: np.ndarray, time_step: float | None) -> None:
    """Write a FreeSurfer MGH or MGZ file.

    Args:
        path: the .mgh or .mgz file.
        grid: the image's grid.
        values: (I, J, K, channels). Unsupported dtypes are converted to int32 if that is exact, otherwise to float32.
        time_step: the interval between frames in seconds, or None.
    """
    import nibabel

    if values.dtype not in (np.uint8, np.int16, np.int32, np.float32):
        with np.errstate(invalid="ignore"):
            integers = values.astype(np.int32)
        if np.array_equal(integers, values):  # float32 would round large label IDs.
            values = integers
        elif values.dtype.kind == "f":
            values = values.astype(np.float32)
        else:
            raise InputError(f"MGZ cannot store integers as large as {values.max()}. Write NIfTI or NRRD.")
    image = nibabel.MGHImage(values if values.shape[3] > 1 else values[..., 0], grid.affine)
    image.header["tr"] = 1000 * (time_step or 0)
    with open_output_stream(path, compress=path.suffix.lower() == ".mgz") as file:
        file.write(image.to_bytes())
