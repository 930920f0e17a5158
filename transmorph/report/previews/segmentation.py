"""The preview of a segmentation: label outlines over the image, in one or three views."""

from pathlib import Path

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw

from transmorph.geometry.image import Image
from transmorph.report.previews.layout import PANEL_GAP, TITLE_HEIGHT, PreviewCanvas, render_panel
from transmorph.report.previews.slices import ViewSlicer
from transmorph.report.views import select_views

STROKE_COLOURS = np.array([(0, 0, 0, 0), (0, 230, 0, 255), (255, 30, 30, 255)], np.uint8)
"""RGBA for unmarked, object and background."""
_PALETTE = np.array(
    [(255, 215, 0), (0, 200, 255), (255, 90, 200), (120, 255, 90), (255, 130, 30), (170, 130, 255), (0, 255, 200)],
    np.uint8,
)
_MAX_WIDTH, _MAX_HEIGHT = 1400, 800  # Pixels, of all panels together.
_MIN_CELL_SIZE = 130  # Pixels.


def render_label_overlay(labels: np.ndarray, outline_width: int = 1) -> np.ndarray:
    """Render a label slice as translucent colours with opaque outlines.

    Args:
        labels: (height, width) label IDs.
        outline_width: in pixels.

    Returns:
        uint8 RGBA, (height, width, 4).
    """
    padded = np.pad(labels, outline_width, mode="edge")
    inner, offset = slice(outline_width, -outline_width), 2 * outline_width
    neighbours = (padded[:-offset, inner], padded[offset:, inner], padded[inner, :-offset], padded[inner, offset:])
    inside, overlay = labels > 0, np.zeros((*labels.shape, 4), np.uint8)
    outline = np.any([neighbour != labels for neighbour in neighbours], axis=0)[inside]
    colours = _PALETTE.take((labels[inside].astype(int) - 1) % len(_PALETTE), axis=0)
    overlay[inside] = np.column_stack((colours, np.where(outline, 255, 55).astype(np.uint8)))
    return overlay


def write_segmentation_preview(
    path: Path, image: Image, labels: Image, seeds: Image | None = None, box: tuple[slice, ...] | None = None
) -> None:
    """Write a preview of the slice with the most labelled voxels in each view.

    Args:
        path: the PNG file to write.
        image: the segmented image.
        labels: the label map, on the same grid.
        seeds: the object and background strokes to draw, if any.
        box: the bounding box to draw, as slices in memory order, if any.
    """
    views, label_array = select_views(image), labels.numpy()
    box_mask = np.zeros(image.grid.shape, bool)
    if box is not None:
        box_mask.transpose(image.grid.memory_order)[box] = True
    # All views use one scale, so that a thin slab's through-plane views do not displace its in-plane view.
    extents = np.array([view.grid.extent[:2] for view in views])
    scale = min(_MAX_WIDTH / extents[:, 0].sum(), _MAX_HEIGHT / extents[:, 1].max())
    widths, heights = np.maximum(np.rint(extents * scale), _MIN_CELL_SIZE).astype(int).T.tolist()
    canvas = PreviewCanvas(sum(widths) + PANEL_GAP * (len(views) + 1), TITLE_HEIGHT + max(heights) + PANEL_GAP)
    left = PANEL_GAP
    for view, width in zip(views, widths, strict=True):
        slicer = ViewSlicer(image, view)
        counts = np.count_nonzero(slicer.extract_slice(label_array, slice(None)), axis=(0, 1))
        index = int(counts.argmax()) if counts.any() else slicer.slice_count // 2
        step = max(int(1 / (scale * view.grid.spacing[:2].max())), 1)
        panel = render_panel(slicer.render_slice(index, step), view, scale)
        label_slice = _resize_to_panel(panel, slicer.extract_slice(label_array, index))
        _paste_overlay(render_label_overlay(label_slice, outline_width=2), panel)
        if seeds is not None:
            _paste_overlay(STROKE_COLOURS[_resize_to_panel(panel, slicer.extract_slice(seeds.numpy(), index))], panel)
        if box is not None and (
            corners := Pillow.fromarray(_resize_to_panel(panel, slicer.extract_slice(box_mask, index))).getbbox()
        ):
            ImageDraw.Draw(panel).rectangle((*corners[:2], corners[2] - 1, corners[3] - 1), outline="red", width=2)
        canvas.draw_title(slicer.format_title(index), left, width)
        canvas.paste_panel(panel, view, left, TITLE_HEIGHT, width, max(heights))
        left += width + PANEL_GAP
    path.write_bytes(canvas.encode_png())


def _resize_to_panel(panel: Pillow.Image, plane: np.ndarray) -> np.ndarray:
    """Resize `plane` to the size of `panel` with nearest-neighbour interpolation."""
    for axis, pixels in enumerate((panel.height, panel.width)):
        plane = plane.take((2 * np.arange(pixels) + 1) * plane.shape[axis] // (2 * pixels), axis)
    return plane


def _paste_overlay(rgba: np.ndarray, panel: Pillow.Image) -> None:
    layer = Pillow.fromarray(rgba)
    panel.paste(layer, mask=layer)
