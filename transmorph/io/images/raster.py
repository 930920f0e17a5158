"""PNG, JPEG, TIFF and BMP. The spacing is 1 mm per pixel, regardless of the resolution in the file."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.io.coordinates import RAS_TO_LPS, RasterGrid
from transmorph.io.images.lazy import LazyImage, check_voxel_count
from transmorph.io.simpleitk import capture_simpleitk_errors, check_disk_space

_ORIENTATION, _SUBFILE_TYPE, _BITS_PER_SAMPLE, _SAMPLE_FORMAT = 274, 254, 258, 339  # TIFF and EXIF tags.
_SIGNED_FORMAT = 2
_GREYSCALE_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


def open_file(path: Path, name: str) -> LazyImage:
    """Read the header of a raster image.

    Args:
        path: the image file.
        name: the image's name in warnings.

    Returns:
        The lazily loaded image. A multi-page TIFF is a volume, and alpha is dropped.
    """
    with open_pil_image(path) as pil_image:
        check_voxel_count(pil_image.size)
        size, has_palette, is_colour = pil_image.size, pil_image.mode == "P", pil_image.mode not in _GREYSCALE_MODES
        if has_palette:
            is_colour = bool(np.ptp(np.reshape(pil_image.getpalette(), (-1, 3)), axis=1).any())
        is_int16 = False
        if pil_image.format == "TIFF":
            tags = pil_image.tag_v2
            is_int16 = tags.get(_BITS_PER_SAMPLE) == (16,) and tags.get(_SAMPLE_FORMAT) == (_SIGNED_FORMAT,)
            exceeds_8_bits = np.max(tags.get(_BITS_PER_SAMPLE, 1)) > 8
        else:
            exceeds_8_bits = pil_image.format == "PNG" and any(";16" in str(tile[3]) for tile in pil_image.tile)
        if pil_image.format in ("JPEG", "MPO") and pil_image.getexif().get(_ORIENTATION, 1) > 1:
            message = f"{name}: viewers rotate this image by its EXIF orientation. The tag is ignored, as in ITK."
            warnings.warn(message, InputWarning, stacklevel=2)
        pages = _find_slice_pages(pil_image)

    def load_array(as_indices: bool = False) -> np.ndarray:
        if is_colour and exceeds_8_bits:  # Pillow would truncate these to 8 bits.
            with capture_simpleitk_errors() as sitk:
                values = sitk.GetArrayFromImage(sitk.ReadImage(str(path)))
            return values.reshape(-1, *size[::-1], values.shape[-1])[pages, ..., :3].swapaxes(0, 2)
        with open_pil_image(path) as pil_image:
            planes = []
            for page in pages:
                pil_image.seek(page)
                mode = "RGB" if is_colour else "L" if pil_image.mode in ("1", "LA", "P") else pil_image.mode
                keeps_mode = as_indices or mode == pil_image.mode
                planes.append(np.asarray(pil_image if keeps_mode else pil_image.convert(mode)))
        return np.stack(planes, dtype=np.int16 if is_int16 else None).swapaxes(0, 2)  # Pillow widens int16.

    grid = (RasterGrid if len(pages) == 1 else Grid)((*size, len(pages)), RAS_TO_LPS)
    load_indices = (lambda: load_array(as_indices=True)) if has_palette else None
    return LazyImage(grid, 3 if is_colour else 1, load_array, is_colour=is_colour, palette_index_loader=load_indices)


@contextmanager
def open_pil_image(path: Path) -> Iterator[Any]:
    """Open a raster image with Pillow, without its pixel limit and its metadata warnings.

    Args:
        path: a PNG, JPEG, TIFF or BMP file.

    Yields:
        The open Pillow image.
    """
    from PIL import Image

    # Pillow's limit is below MAX_VOXELS, and below the size of many microscopy slides.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # Metadata only; corrupt pixel data raises.
            with Image.open(path, formats=("PNG", "JPEG", "TIFF", "BMP")) as pil_image:
                yield pil_image
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _find_slice_pages(pil_image: Any) -> list[int]:
    """Return the indices of the TIFF pages that are slices, excluding thumbnails and pyramid levels."""
    pages, size = [0], pil_image.size
    for page in range(1, pil_image.n_frames if pil_image.format == "TIFF" else 1):
        pil_image.seek(page)
        if pil_image.size == size and not pil_image.tag_v2.get(_SUBFILE_TYPE, 0) & 1:
            pages.append(page)
    return pages


def write_raster(path: Path, values: np.ndarray, source_dtype: np.dtype) -> None:
    """Write a PNG or TIFF file.

    Args:
        path: the output file. Only TIFF supports several slices.
        values: (I, J, K, 1 or 3).
        source_dtype: the dtype before resampling. If it is an 8-bit or 16-bit integer, `values` are rounded to it.
    """
    from PIL import Image

    is_png = path.suffix.lower() == ".png"
    if 1 in values.shape[:2] and values.shape[2] > 1:
        values = np.moveaxis(values, values.shape.index(1), 2)
    if values.shape[3] not in (1, 3) or (is_png and values.shape[2] > 1):
        raise InputError(f"this format cannot store an image of shape {values.shape}. Write NIfTI or NRRD.")
    values = np.ascontiguousarray(_convert_to_storable(values, source_dtype, is_png).swapaxes(0, 2))
    if values.shape[3] == 3 and values.dtype != np.uint8:  # Pillow has no 16-bit colour mode.
        with capture_simpleitk_errors() as sitk:
            sitk.WriteImage(sitk.GetImageFromArray(values[0] if len(values) == 1 else values, isVector=True), str(path))
            check_disk_space(path)
            if sitk.GetArrayFromImage(sitk.ReadImage(str(path))).tobytes() != values.tobytes():
                raise OSError("the written file is incomplete")
        return
    tags = {}
    if values.dtype == np.int16:  # Pillow has no int16 mode, so the bits are written as uint16.
        values, tags = values.view(np.uint16), {_SAMPLE_FORMAT: _SIGNED_FORMAT}
    first_page, *other_pages = (Image.fromarray(page if page.shape[2] == 3 else page[..., 0]) for page in values)
    # With a file object, Pillow writes to its descriptor and does not detect a short write.
    content = io.BytesIO()
    if is_png:
        first_page.save(content, "PNG", compress_level=1)
    else:
        for page in other_pages:
            page.encoderinfo = {"tiffinfo": tags}
        first_page.save(content, "TIFF", save_all=True, append_images=other_pages, tiffinfo=tags)
    path.write_bytes(content.getbuffer())


def round_to_dtype(values: np.ndarray, source_dtype: np.dtype) -> np.ndarray:
    """Round and clip resampled values to their original 8-bit or 16-bit integer type.

    Args:
        values: an array of any shape.
        source_dtype: the dtype before resampling.

    Returns:
        The values as `source_dtype`, or unchanged if it is not uint8, uint16 or int16.
    """
    if source_dtype not in (np.uint8, np.uint16, np.int16):
        return values
    return np.rint(values).clip(np.iinfo(source_dtype).min, np.iinfo(source_dtype).max).astype(source_dtype)


def _convert_to_storable(values: np.ndarray, source_dtype: np.dtype, is_png: bool) -> np.ndarray:
    if source_dtype in (np.uint8, np.uint16) or (source_dtype == np.int16 and not is_png):
        return round_to_dtype(values, source_dtype)
    # float32 would round large label IDs.
    if values.dtype.kind == "f" and not is_png and (values.itemsize == 4 or (values % 1).any()):
        return values.astype(np.float32)
    for dtype in (np.uint8, np.uint16, np.int32)[: 2 if is_png else 3]:
        with np.errstate(invalid="ignore"):
            if np.array_equal(converted := values.astype(dtype), values):
                return converted
    raise InputError(
        f"this format cannot store these values exactly ({values.dtype}, {np.nanmin(values):g} to "
        f"{np.nanmax(values):g}). Write {'TIFF or ' * is_png}NIfTI."
    )
