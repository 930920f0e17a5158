"""The preview of a fusion: both inputs, the fused image and a colour bar."""

from dataclasses import dataclass

import torch
from PIL import Image as Pillow
from torch import Tensor

from transmorph.fusion.display import DisplayWindow, convert_to_grey
from transmorph.fusion.rules import fuse_overlay
from transmorph.geometry.image import Image
from transmorph.report.previews.layout import PANEL_GAP, TITLE_HEIGHT, PreviewCanvas, render_panel
from transmorph.report.previews.slices import ViewSlicer
from transmorph.report.views import select_views

_PANEL_SIZE = 420  # Pixels along the longest axis of any panel.
_LEGEND_WIDTH, _BAR_WIDTH, _MIN_HEIGHT = 140, 26, 160  # Pixels.


@dataclass(frozen=True)
class ColourBar:
    """The colour bar of a fusion preview.

    Attributes:
        lookup_table: (3, 256) RGB values.
        window: the intensity range that the table spans.
        is_blended: whether to blend each colour as the overlay does, over a horizontal black-to-white ramp.
    """

    lookup_table: Tensor
    window: DisplayWindow
    is_blended: bool


def render_fusion_preview(anatomical: Image, functional: Image, fused: Image, colour_bar: ColourBar | None) -> bytes:
    """Render one row per view, sliced through the centre of the functional image's foreground.

    Args:
        anatomical: the anatomical image, as uint8.
        functional: the functional image, as uint8 on the same grid.
        fused: the fused image, as uint8 on the same grid.
        colour_bar: the colour bar to draw, if any.

    Returns:
        PNG bytes.
    """
    views = select_views(convert_to_grey(functional))
    scale = _PANEL_SIZE / max(view.grid.extent[:2].max() for view in views)
    heights = [max(round(view.grid.extent[1] * scale), 60) for view in views]
    height = max(TITLE_HEIGHT + sum(heights) + PANEL_GAP * len(views), _MIN_HEIGHT)
    canvas = PreviewCanvas(3 * (_PANEL_SIZE + PANEL_GAP) + _LEGEND_WIDTH * (colour_bar is not None), height)
    for column, (title, image) in enumerate((("Anatomical", anatomical), ("Functional", functional), ("Fused", fused))):
        left, top = column * (_PANEL_SIZE + PANEL_GAP), TITLE_HEIGHT
        canvas.draw_title(title, left, _PANEL_SIZE)
        for view, row_height in zip(views, heights, strict=True):
            values = ViewSlicer(image, view).get_image_slice(view.middle_index)
            canvas.paste_panel(render_panel(values, view, scale), view, left, top, _PANEL_SIZE, row_height)
            top += row_height + PANEL_GAP
    if colour_bar is not None:
        _draw_colour_bar(canvas, colour_bar)
    return canvas.encode_png()


def _draw_colour_bar(canvas: PreviewCanvas, bar: ColourBar) -> None:
    from matplotlib.ticker import MaxNLocator

    image, draw = canvas.image, canvas.draw
    left, top = image.width - _LEGEND_WIDTH + 10, TITLE_HEIGHT + 10
    length = min(image.height - TITLE_HEIGHT - 30, _PANEL_SIZE)
    colours = bar.lookup_table[:, torch.linspace(255, 0, length).round().long(), None].expand(-1, -1, _BAR_WIDTH) / 255
    if bar.is_blended:
        colours = fuse_overlay(torch.linspace(0, 1, _BAR_WIDTH), colours)
    image.paste(Pillow.fromarray((255 * colours).round().byte().permute(1, 2, 0).numpy()), (left, top))
    right, (low, high) = left + _BAR_WIDTH, bar.window
    draw.rectangle((left - 1, top - 1, right, top + length), outline="grey")
    ticks = MaxNLocator(length // 50 + 2, steps=[1, 2, 5, 10]).tick_values(low, high)
    for value in (tick for tick in ticks if low <= tick <= high):
        y = top + round((high - value) / (high - low) * (length - 1))
        draw.line((right, y, right + 4, y), "white")
        draw.text((right + 8, y), f"{value:g}", "white", anchor="lm")
