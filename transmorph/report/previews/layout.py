"""The layout of PNG previews: slices on a black background, with titles and orientation labels."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from transmorph.io.errors import PathName, expand_path
from transmorph.io.suffixes import get_image_stem
from transmorph.report.views import ReportView

TITLE_HEIGHT, PANEL_GAP = 30, 6  # Pixels.


def get_preview_path(output_path: PathName) -> Path:
    """Derive the path of an output's preview.

    Args:
        output_path: the output image file.

    Returns:
        `<stem>_preview.png` in the same directory.
    """
    path = expand_path(output_path)
    return path.with_name(f"{get_image_stem(path)}_preview.png")


def render_panel(values: np.ndarray, view: ReportView, pixels_per_mm: float) -> Pillow.Image:
    """Resize a slice to its physical proportions.

    Args:
        values: uint8 (height, width, 1 or 3).
        view: the view that the slice belongs to.
        pixels_per_mm: the output scale.

    Returns:
        An RGB image.
    """
    width, height = (max(round(length_mm * pixels_per_mm), 1) for length_mm in view.grid.extent[:2])
    panel = Pillow.fromarray(np.ascontiguousarray(values[..., 0] if values.shape[2] == 1 else values))
    return panel.resize((width, height), Pillow.Resampling.BILINEAR).convert("RGB")


class PreviewCanvas:
    """A black RGB image to draw panels and titles on.

    Args:
        width: in pixels.
        height: in pixels.
    """

    def __init__(self, width: int, height: int) -> None:
        self.image = Pillow.new("RGB", (width, height))
        self.draw = ImageDraw.Draw(self.image)
        self.draw.font = ImageFont.load_default(15)

    def draw_title(self, text: str, left: int, width: int) -> None:
        """Draw a title, centred above a column.

        Args:
            text: the title.
            left: the column's left edge, in pixels.
            width: the column's width, in pixels.
        """
        self.draw.text((left + width // 2, TITLE_HEIGHT // 2), text, "white", anchor="mm")

    def paste_panel(self, panel: Pillow.Image, view: ReportView, left: int, top: int, width: int, height: int) -> None:
        """Centre a panel in a cell, with orientation labels at the cell's left and top edges.

        Args:
            panel: the result of `render_panel`.
            view: provides the orientation labels.
            left: the cell's left edge, in pixels.
            top: the cell's top edge, in pixels.
            width: the cell's width, in pixels.
            height: the cell's height, in pixels.
        """
        self.image.paste(panel, (left + (width - panel.width) // 2, top + (height - panel.height) // 2))
        if view.anatomical:
            style: dict[str, Any] = {"fill": "white", "stroke_width": 2, "stroke_fill": "black"}
            self.draw.text((left + 4, top + height // 2), view.orientation_labels["left"], anchor="lm", **style)
            self.draw.text((left + width // 2, top + 2), view.orientation_labels["top"], anchor="mt", **style)

    def encode_png(self) -> bytes:
        """Encode the canvas.

        Returns:
            PNG bytes.
        """
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
