"""Input of the annotations that guide a graph cut: seed strokes and bounding boxes."""

import re
from collections.abc import Callable, Sequence
from os import PathLike

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.io.coordinates import RasterGrid
from transmorph.io.errors import expand_path, prefix_errors
from transmorph.io.images import ImageSource, load_image, open_image
from transmorph.io.images.raster import open_pil_image
from transmorph.segmentation.input import RegionSlices
from transmorph.segmentation.seeds import parse_color_seeds, parse_label_seeds
from transmorph.workflows.raster_formats import has_placeholder_geometry

Array = np.ndarray


def read_seeds(source: ImageSource, image: Image, on_message: Callable[[str], None]) -> Array:
    """Read seed strokes onto an image's grid.

    Args:
        source: a label map or an RGB annotation.
        image: the image to segment.
        on_message: receives a description of the detected encoding.

    Returns:
        (I, J, K) uint8 of 0, `OBJECT_SEED` and `BACKGROUND_SEED`, in memory order.
    """
    palette_indices = alpha = None
    if isinstance(source, Image):
        annotation = source
    else:
        is_file = isinstance(source, str | PathLike)
        lazy_image = open_image(source)
        annotation = load_image(lazy_image, str(source) if is_file else "the seeds")
        if lazy_image.palette_index_loader is not None:
            palette_indices = lazy_image.palette_index_loader().reshape(lazy_image.grid.shape)
        if is_file and isinstance(lazy_image.grid, RasterGrid):
            alpha = _read_alpha(source)
    with prefix_errors(annotation.name):
        seeds, description = _decode_seeds(annotation, palette_indices, alpha, image)
        resampled = _resample_seeds(Image(torch.from_numpy(seeds)[None], annotation.grid), image)
    on_message(f"Seeds: {description}")
    return resampled.to_packed()[0][0, 0].numpy()


def _read_alpha(path: ImageSource) -> Array | None:
    with open_pil_image(expand_path(path)) as pil_image:
        return np.asarray(pil_image.convert("RGBA"))[..., 3].T[..., None] if pil_image.has_transparency_data else None


def _decode_seeds(
    annotation: Image, palette_indices: Array | None, alpha: Array | None, image: Image
) -> tuple[Array, str]:
    values = _to_finite_array(annotation)
    if len(values) not in (1, 3):
        raise InputError(f"expected a label map or an RGB image as seeds, but got {len(values)} channels.")
    if palette_indices is not None and _is_label_palette(palette_indices, values):
        return palette_indices.astype(np.uint8), "palette entry 1 marks the object and 2 the background"
    is_transparent_layer = alpha is not None and not alpha.all() and values.max() > 2
    if not is_transparent_layer and (values == values[:1]).all() and (parsed := parse_label_seeds(values[0])):
        return parsed
    may_be_copy = image.grid.shape == annotation.grid.shape and len(image.data) in (1, 3)
    return parse_color_seeds(_to_rgb_array(annotation), alpha, _to_rgb_array(image) if may_be_copy else None)


def _is_label_palette(indices: Array, colors: Array) -> bool:
    if indices.max() != 2 or np.mean(indices == 0) <= 0.5:
        return False
    # An image editor orders its palette arbitrarily, so if entry 2 is green, the colours take precedence.
    color = colors[:, indices == 2].mean(1)
    return not (len(color) == 3 and color[1] > 1.4 * max(color[0], color[2]))


def _to_finite_array(image: Image) -> Array:
    return np.nan_to_num(image.data.detach().cpu().numpy())


def _to_rgb_array(image: Image) -> Array:
    """Return (3, I, J, K) in [0, 255]."""
    values = _to_finite_array(image).astype(np.float32)
    full_scale = 65535 if values.max() > 255 else 1 if image.data.is_floating_point() and values.max() <= 1 else 255
    return np.broadcast_to(values * (255 / full_scale), (3, *values.shape[1:]))


def _resample_seeds(seeds: Image, image: Image) -> Image:
    if seeds.grid.matches(image.grid):
        return Image(seeds.data, image.grid)
    if has_placeholder_geometry(seeds.grid) or isinstance(image.grid, RasterGrid):
        # A raster image has no world coordinates, so pixels correspond by index.
        shapes = [[grid.shape[axis] for axis in grid.axes] for grid in (seeds.grid, image.grid)]
        if shapes[0] != shapes[1]:
            actual, expected = (" x ".join(map(str, shape)) for shape in shapes)
            raise InputError(f"the seeds are {actual}, but {image.name} is {expected}. Draw on a copy of that image.")
        return Image(seeds.data.reshape(1, *image.grid.shape), image.grid)
    resampled = resample(seeds, image.grid, labels=True)
    if seeds.data.any() and not resampled.data.any():
        raise InputError(f"the strokes lie outside {image.name}. Check that they were drawn on that image.")
    return resampled


def parse_box(box: str | Sequence[float], image: Image, on_message: Callable[[str], None]) -> RegionSlices:
    """Parse a bounding box.

    Args:
        box: the voxel indices x0,y0,x1,y1 or x0,y0,z0,x1,y1,z1, with exclusive upper bounds.
        image: the image to which the box is clipped.
        on_message: receives a description of the parsed box.

    Returns:
        One slice per axis, in memory order.
    """
    grid = image.grid
    syntax = "x0,y0,x1,y1" if grid.ndim == 2 else "x0,y0,z0,x1,y1,z1"
    syntax_error = InputError(f"Invalid --box {box!r}. {image.name} is {grid.ndim}-D: expected {syntax}, in voxels.")
    try:
        coordinates = np.array(re.findall(r"[^][(),;\s]+", box) if isinstance(box, str) else box, float).ravel()
    except (TypeError, ValueError):
        raise syntax_error from None
    if len(coordinates) == 6 and grid.ndim == 2:  # Viewers report three indices even for a 2-D image.
        coordinates = coordinates.reshape(2, 3)[:, grid.axes].ravel()
    if len(coordinates) != 2 * grid.ndim or not np.isfinite(coordinates).all():
        raise syntax_error
    shape = np.array(grid.shape)[grid.axes]
    if np.abs(coordinates).max() <= 1:
        raise InputError(f"--box {box!r} appears to be in fractions of the image. Pass {syntax} in voxels.")
    start, stop = np.rint(coordinates.reshape(2, -1)).clip(0, shape).astype(int)
    if (stop <= start).any():
        raise InputError(
            f"--box {box!r} contains no voxel of {image.name}, which is {' x '.join(map(str, shape))}. "
            f"Pass two corners, {syntax}, the lower one first; not a width and a height."
        )
    # A width and a height can be mistaken for a corner, so report the interpretation.
    extent = " x ".join(map(str, stop - start))
    on_message(f"Box: {extent} voxels, from {','.join(map(str, start))} to {','.join(map(str, stop))}")
    spans = dict(zip(grid.axes, map(slice, start.tolist(), stop.tolist()), strict=True))
    return tuple(spans.get(axis, slice(0, 1)) for axis in grid.memory_order)
