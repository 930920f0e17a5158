"""Display windows and colour maps, which convert a whole volume to the 8-bit values that are fused."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.fusion.colour import compute_luma
from transmorph.geometry.image import Image
from transmorph.io.coordinates import RasterGrid
from transmorph.preprocessing.hounsfield import is_ct

DisplayWindow = tuple[float, float]
"""The values that become 0 and 255."""
_SOFT_TISSUE_WINDOW_HU = (-160.0, 240.0)  # Width 400 at level 40.
_SEPARATOR = re.compile(r"[,;:\s]+|(?<=\d)-")
_CHUNK_VOXELS = 2**17  # Avoids a full-size float or index copy of a volume.
_FADE_FRACTION = 0.1  # A colour map fades in over this fraction of the window, so that zero uptake is black.


def parse_window(window: str | Sequence[float] | None) -> DisplayWindow | None:
    """Parse a display window.

    Args:
        window: two increasing finite numbers, as a sequence or as text such as "0,8"; or None.

    Returns:
        (low, high), or None if `window` is None.
    """
    if window is None:
        return None
    try:
        low, high = map(float, _SEPARATOR.split(window.strip("()[] ")) if isinstance(window, str) else window)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"Invalid window {window!r}. Expected LOW,HIGH with finite LOW < HIGH, such as 0,8.")
    return low, high


def get_native_window(image: Image) -> DisplayWindow | None:
    """Return the full-scale range of `image` if it is RGB or an 8-bit raster image, and otherwise None."""
    if image.data.dtype == torch.uint8 and (image.colour or isinstance(image.grid, RasterGrid)):
        return 0.0, 255.0
    if not image.colour:
        return None
    max_value = float(image.data.float().nan_to_num(0, 0, 0).max())
    return 0.0, next((full_scale for full_scale in (1.0, 255.0) if max_value <= full_scale), 65535.0)


def estimate_window(image: Image, from_zero: bool = False) -> DisplayWindow:
    """Estimate a display window from the intensities.

    Args:
        image: a scalar image.
        from_zero: whether the window starts at 0, as for tracer uptake.

    Returns:
        The soft-tissue window for CT, and otherwise the intensity range without outliers.
    """
    if is_ct(image):
        return _SOFT_TISSUE_WINDOW_HU
    low, high = image.intensity_statistics[0][:2]
    low = 0.0 if from_zero and high > 0 else low
    return low, high if high > low else low + max(abs(low), 1)


def apply_window(image: Image, window: DisplayWindow) -> Image:
    """Map intensities linearly to 8 bits.

    Args:
        image: any image. NaN becomes 0.
        window: the values that become 0 and 255.

    Returns:
        A uint8 image on the same grid.
    """
    low, high = window
    scale = 255 / (high - low)
    return _map_to_uint8(
        image, lambda values: (values.float() - low).mul_(scale).nan_to_num_(0).clamp_(0, 255).round_()
    )


def convert_to_grey(image: Image) -> Image:
    """Return the rounded luma of the uint8 `image`."""
    if len(image.data) == 1:
        return image
    return _map_to_uint8(image, lambda colours: compute_luma(colours.float()).round_()[None])


def create_colour_table(name: str) -> Tensor | None:
    """Create the lookup table of a colour map.

    Args:
        name: "grey" or the name of a matplotlib colour map, in any case.

    Returns:
        (3, 256) uint8 RGB, or None for grey.
    """
    if name.lower() in ("grey", "gray"):
        return None
    from matplotlib import colormaps

    names = {key.lower(): key for key in colormaps}
    if name.lower() not in names:
        raise InputError(f"Unknown colour map {name!r}. Use auto, grey or a matplotlib name, such as inferno or hot.")
    levels = np.linspace(0, 1, 256)
    colours = colormaps[names[name.lower()]](levels)[:, :3].T * np.minimum(levels / _FADE_FRACTION, 1)
    return torch.from_numpy(np.rint(255 * colours).astype(np.uint8))


def apply_colour_table(image: Image, table: Tensor) -> Image:
    """Map grey levels to colours.

    Args:
        image: a single-channel uint8 image.
        table: (3, 256) uint8 RGB.

    Returns:
        A uint8 RGB image on the same grid.
    """
    return _map_to_uint8(image, lambda levels: table.T.index_select(0, levels[0].int()).T)


def _map_to_uint8(image: Image, function: Callable[[Tensor], Tensor]) -> Image:
    """Apply `function` to chunks (C, N) of the voxels, and cast its results to uint8."""
    volume, grid = image.to_packed()
    chunks = volume[0].flatten(1).split(_CHUNK_VOXELS, dim=1)
    values = torch.cat([function(chunk).byte().contiguous() for chunk in chunks], dim=1)
    data = Image.from_packed(values.view(1, -1, *grid.shape), image.grid).data
    return Image(data, image.grid, image.name, colour=len(data) == 3)
