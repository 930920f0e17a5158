"""The thumbnail of a registration: fixed-image edges over the warped image, in the middle slice of each view."""

import io

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.report.html import layers
from transmorph.report.html.encoding import QuantizedVolume
from transmorph.report.html.scene import ReportScene
from transmorph.report.views import ReportView, select_views

_TILE_SIZE, _FONT_SIZE = 160, 14  # Pixels.
_EDGE_COLOUR = (255, 140, 0)
_MAX_EDGE_FRACTION = 0.2  # Only this fraction of the pixels, those with the largest gradient, can be edges.


def render_thumbnail(scene: ReportScene) -> bytes:
    """Render three labelled tiles: one overlay per view or, in 2-D, the fixed image, the warped image and the overlay.

    Args:
        scene: the registration to display.

    Returns:
        JPEG bytes.
    """
    tiles = {}
    views = select_views(scene.fixed)
    for view in views:
        fixed, warped = _render_tile(scene.fixed, view), _render_tile(scene.moving, view, scene.transform)
        overlay = np.array(warped)
        overlay[_detect_edges(np.asarray(fixed.convert("F")))] = _EDGE_COLOUR
        if len(views) == 1:
            tiles = {"Fixed": fixed, "Warped": warped, "Overlay": Pillow.fromarray(overlay)}
        else:
            tiles[view.name] = Pillow.fromarray(overlay)
    strip, file = Pillow.new("RGB", (3 * _TILE_SIZE, _TILE_SIZE)), io.BytesIO()
    draw, font = ImageDraw.Draw(strip), ImageFont.load_default(_FONT_SIZE)
    for index, (label, tile) in enumerate(tiles.items()):
        strip.paste(tile, (index * _TILE_SIZE + (_TILE_SIZE - tile.width) // 2, (_TILE_SIZE - tile.height) // 2))
        draw.text((index * _TILE_SIZE + 4, 2), label, "white", font, stroke_width=2, stroke_fill="black")
    strip.save(file, "JPEG", quality=70, subsampling="4:4:4")
    return file.getvalue()


def _render_tile(image: Image, view: ReportView, transform: Transform | None = None) -> Pillow.Image:
    """Render a view's middle slice to fit a tile, preserving its physical aspect ratio."""
    extent = view.grid.extent[:2]
    width, height = np.maximum(np.round((_TILE_SIZE - 4) * extent / extent.max()), 2).astype(int).tolist()
    plane = view.grid.get_subgrid((0, 0, view.middle_index), (*view.grid.shape[:2], 1))
    grid = plane.resized(np.minimum(plane.shape, (width, height, 1)).tolist())
    intensities = layers.sample_intensities(image, grid, transform)
    codes = QuantizedVolume.from_image(intensities, np.linspace(*layers.get_window(image), 256)).codes
    pixels = np.moveaxis(codes[:, 0], 0, 2).repeat(3 // len(codes), 2)
    return Pillow.fromarray(pixels).resize((width, height), Pillow.Resampling.BICUBIC)


def _detect_edges(values: np.ndarray) -> np.ndarray:
    """Threshold the smoothed gradient magnitude, with non-maximum suppression."""
    for _ in range(8):  # Four binomial passes along each axis.
        padded = np.pad(values, ((1, 1), (0, 0)), "edge")
        values = ((padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4).T
    gradient_y, gradient_x = np.gradient(values)
    magnitude = np.hypot(gradient_y, gradient_x)
    padded_magnitude = np.pad(magnitude, 1, "edge")
    neighbour_max = np.where(
        abs(gradient_y) > abs(gradient_x),
        np.maximum(padded_magnitude[:-2, 1:-1], padded_magnitude[2:, 1:-1]),
        np.maximum(padded_magnitude[1:-1, :-2], padded_magnitude[1:-1, 2:]),
    )
    threshold = max(np.quantile(magnitude, 1 - _MAX_EDGE_FRACTION), 0.2 * magnitude.max())
    return (magnitude >= neighbour_max) & (magnitude > threshold)
