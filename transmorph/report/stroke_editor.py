"""An interactive window for drawing seed strokes, which updates the graph cut after each stroke."""

from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.report.previews.segmentation import STROKE_COLOURS, render_label_overlay
from transmorph.report.previews.slices import ViewSlicer
from transmorph.report.views import select_views
from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.strokes import BACKGROUND_SEED, OBJECT_SEED, StrokeSegmenter

_HELP = "Left button: object.  Right button or Shift: background.  u: undo.  [ ]: brush.  Enter: save.  Esc: cancel."
_VOLUME_HELP = "\nWheel or up, down: slice.  v: view."


def run_stroke_editor(
    image: Image, segmentation_input: SegmentationInput, seeds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Open the editor and block until its window is closed.

    Args:
        image: the image to display.
        segmentation_input: the preprocessed image to segment.
        seeds: the initial seeds, (I, J, K) in memory order.

    Returns:
        The boolean mask and the edited seeds, both in memory order.
    """
    from matplotlib import pyplot

    figure = _open_figure()
    try:
        editor = StrokeEditor(figure, image, segmentation_input, seeds)
        pyplot.show(block=True)
    finally:
        pyplot.close(figure)
    if editor.cancelled:
        raise InputError("Cancelled, so nothing was written.")
    if not editor.has_both_seed_classes:
        raise InputError("The window was closed before both the object and the background had a stroke. Draw both.")
    return editor.mask, editor.seeds


def _open_figure() -> Any:
    from matplotlib import pyplot

    display_error = InputError(
        "--interactive needs a display, and Tk or Qt for matplotlib, but no window can be opened here. "
        "Use ssh -X or install PySide6; or draw the strokes in any editor and pass that file with --seeds."
    )
    try:
        figure = pyplot.figure("transmorph segment", figsize=(10, 8))
    except ImportError as error:
        raise display_error from error
    if figure.canvas.required_interactive_framework is None:
        pyplot.close(figure)
        raise display_error
    return figure


class StrokeEditor:
    """Converts a figure's mouse and key events to seeds, and updates the mask after each stroke.

    Args:
        figure: the matplotlib figure to draw in.
        image: the image to display.
        segmentation_input: the preprocessed image to segment.
        seeds: the initial seeds, (I, J, K) in memory order.
    """

    def __init__(self, figure: Any, image: Image, segmentation_input: SegmentationInput, seeds: np.ndarray) -> None:
        self.seeds, self.mask, self.cancelled = seeds.copy(), np.zeros(segmentation_input.shape, bool), False
        self._figure, self._axis_order = figure, np.argsort(image.grid.memory_order)
        self._segmenter = StrokeSegmenter(segmentation_input)
        # The view with the finest in-plane resolution comes first.
        views = sorted(select_views(image), key=lambda view: -round(view.grid.spacing[2], 2))
        self._slicers = [ViewSlicer(image, view) for view in views]
        self._brush_radius_mm = max(views[0].grid.extent[:2].max() / 200, image.grid.min_spacing)
        self._stroke: list[tuple[float, float]] = []
        self._seed_class = OBJECT_SEED
        self._undo_stack: list[tuple[np.ndarray, np.ndarray]] = []  # Per stroke: its seed slice and the prior values.
        self.axes = figure.add_axes((0.04, 0.1, 0.92, 0.85))
        figure.text(0.5, 0.01, _HELP + _VOLUME_HELP * (len(views) > 1), ha="center", va="bottom", fontsize=9)
        handlers = {"button_press": self._on_press, "motion_notify": self._on_move, "button_release": self._on_release}
        for name, handler in (handlers | {"scroll": self._on_scroll, "key_press": self._on_key}).items():
            figure.canvas.mpl_connect(f"{name}_event", handler)
        self._reset_axes()
        self._update_mask()

    @property
    def has_both_seed_classes(self) -> bool:
        """Whether there are both object and background seeds."""
        return bool((self.seeds == OBJECT_SEED).any() and (self.seeds == BACKGROUND_SEED).any())

    def _get_slice(self, volume: np.ndarray) -> np.ndarray:
        return self._slicers[0].extract_slice(volume.transpose(self._axis_order), self._slice_index)

    def _reset_axes(self) -> None:
        self._slice_index = self._slicers[0].slice_count // 2
        self.axes.clear()
        placeholder, view = render_label_overlay(self._get_slice(self.mask)), self._slicers[0].view
        spacing_x, spacing_y, _ = view.grid.spacing
        self._layers = [self.axes.imshow(placeholder, aspect=spacing_y / spacing_x) for _ in range(3)]
        self.axes.set(xticks=[], yticks=[], xlabel=view.orientation_labels.get("bottom", ""))
        self.axes.set_ylabel(view.orientation_labels.get("left", ""), rotation=0, ha="right")
        (self._line,) = self.axes.plot([], [], linewidth=3, scalex=False, scaley=False)

    def _redraw_slice(self) -> None:
        layers = (
            self._slicers[0].render_slice(self._slice_index),
            render_label_overlay(self._get_slice(self.mask)),
            STROKE_COLOURS[self._get_slice(self.seeds)],
        )
        for layer, values in zip(self._layers, layers, strict=True):
            layer.set_data(values)
        self._line.set_data([], [])
        self.axes.set_title(self._slicers[0].format_title(self._slice_index), fontsize=10)
        self._figure.canvas.draw_idle()

    def _update_mask(self, restart: bool = False) -> None:
        if self.has_both_seed_classes:
            self.mask = self._segmenter.compute_mask(self.seeds, restart)
        else:
            self.mask = np.zeros_like(self.mask)
        self._redraw_slice()

    def _on_press(self, event: Any) -> None:
        # The toolbar holds the lock while it pans or zooms.
        if event.inaxes is self.axes and event.button in (1, 3) and not self._figure.canvas.widgetlock.locked():
            self._seed_class = OBJECT_SEED if event.button == 1 and "shift" not in event.modifiers else BACKGROUND_SEED
            self._stroke = [(event.xdata, event.ydata)]

    def _on_move(self, event: Any) -> None:
        if self._stroke and event.inaxes is self.axes:
            self._stroke.append((event.xdata, event.ydata))
            self._line.set(data=np.transpose(self._stroke), color=STROKE_COLOURS[self._seed_class] / 255)
            self._figure.canvas.draw_idle()

    def _on_release(self, event: Any) -> None:
        from skimage.draw import ellipse, line

        if not self._stroke:
            return
        self._on_move(event)
        plane = self._get_slice(self.seeds)
        self._undo_stack.append((plane, plane.copy()))
        points = np.rint(self._stroke).astype(int)[:, ::-1].clip(0, np.array(plane.shape) - 1)
        radii = self._brush_radius_mm / self._slicers[0].view.grid.spacing[1::-1]
        for start, end in zip(points, [*points[1:], points[-1]], strict=True):
            for row, column in zip(*line(*start, *end), strict=True):
                plane[ellipse(row, column, radii[0], radii[1], shape=plane.shape)] = self._seed_class
        self._stroke = []
        self._update_mask()

    def _on_scroll(self, event: Any) -> None:
        self._step_slice(1 if event.step > 0 else -1)

    def _step_slice(self, offset: int) -> None:
        if not self._stroke:
            self._slice_index = min(max(self._slice_index + offset, 0), self._slicers[0].slice_count - 1)
            self._redraw_slice()

    def _on_key(self, event: Any) -> None:
        from matplotlib import pyplot

        if event.key in ("enter", "escape"):
            self.cancelled = event.key == "escape"
            pyplot.close(self._figure)
        elif event.key in ("u", "ctrl+z") and self._undo_stack:
            plane, previous = self._undo_stack.pop()
            plane[:] = previous
            self._update_mask(restart=True)
        elif event.key in ("[", "]"):
            self._brush_radius_mm *= 1.4 if event.key == "]" else 1 / 1.4
        elif event.key in ("up", "down"):
            self._step_slice(1 if event.key == "up" else -1)
        elif event.key == "v" and not self._stroke:
            self._slicers.append(self._slicers.pop(0))
            self._reset_axes()
            self._redraw_slice()
