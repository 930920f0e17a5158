"""The figure of one case: each method's warped image, deformed grid and Jacobian determinant, on one slice."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Affine2D
from scipy.linalg import block_diag

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Transform
from transmorph.io.coordinates import get_length_unit
from transmorph.report.comparison.figures import FIGURE_WIDTH_INCHES, RenderedFigure, render_figure, wrap_label
from transmorph.report.views import ReportView, select_views

_MAX_SLICE_PIXELS = 1024  # Along the longer axis.
_MAX_GRID_SAMPLES = 256  # Along the longer axis.
_GRID_LINE_COUNT = 24  # Along the longer axis.
_MAX_SPACING_RATIO = 1.5  # A plane whose pixels are this much coarser than the finest plane's is not shown.
_MAX_OUTLINED_LABELS = 30  # More outlines would hide the image.
_JACOBIAN_QUANTILE = 0.99  # Of the magnitude of its logarithm. The colour scale reaches the next limit above it.
_JACOBIAN_LIMITS = (1.1, 1.25, 1.5, 2, 4, 8)
_FOLD_COLOUR, _OUTLINE_COLOUR = "#00c000", "#ffc000"
_SOFT_TISSUE_WINDOW_HU, _LUNG_WINDOW_HU = (-160, 240), (-1000, 200)
_MIN_CELL_INCHES, _MAX_CELL_HEIGHT_INCHES, _TITLE_INCHES, _MARGIN_INCHES, _GAP_INCHES = 1.0, 2.3, 0.32, 0.18, 0.04
_TITLE_CHARACTERS_PER_INCH = 14


class _MethodSlices(NamedTuple):
    warped: np.ndarray  # (rows, columns), or (rows, columns, 3) in colour; in [0, 1].
    displacement: np.ndarray  # (2, rows, columns), in mm along the slice's horizontal and vertical edge.
    jacobian: np.ndarray  # (rows, columns)


class CaseSlices:
    """One slice of a case, to which each method's result is added, so that one transform is in memory at a time.

    The slice is in the plane of the finest pixels, where the fixed labels have the largest area.

    Args:
        case_id: the case's ID.
        fixed: the fixed image.
        moving: the moving image.
        labels: the fixed label map, or None.
    """

    def __init__(self, case_id: str, fixed: Image, moving: Image, labels: Image | None) -> None:
        self.case_id, self.length_unit, self._moving = case_id, get_length_unit(fixed.grid), moving
        self.view, self.jacobian_quantity = _select_view(fixed), "area" if fixed.grid.ndim == 2 else "volume"
        plane = self.view.grid.coarsened(self.view.grid.extent[:2].max() / _MAX_SLICE_PIXELS)
        self._volume_grid = grid = self.view.grid.resized((*plane.shape[:2], self.view.grid.shape[2]))
        label_volume = None if labels is None else resample(labels, grid, labels=True).numpy()
        areas = None if label_volume is None else np.count_nonzero(label_volume, axis=(0, 1))
        self.slice_index = int(areas.argmax()) if areas is not None and areas.any() else self.view.middle_index
        self.labels = None if label_volume is None else label_volume[..., self.slice_index].T
        self.grid = grid.get_subgrid((0, 0, self.slice_index), (*grid.shape[:2], 1))
        self._ct_window = _select_ct_window(fixed, self.grid, self.labels)
        self.fixed, self.moving = self._sample_image(fixed), self._sample_image(moving)
        self.methods: dict[str, _MethodSlices] = {}

    def add_method(self, name: str, transform: Transform) -> None:
        """Sample the result of the method `name`, whose `transform` maps the fixed world to the moving world."""
        grid, index = self._volume_grid, self.slice_index
        # The neighbouring slices give the same central differences as the whole volume.
        first, stop = max(index - 1, 0), min(index + 2, grid.shape[2])
        slab = grid.get_subgrid((0, 0, first), (*grid.shape[:2], stop - first))
        jacobian = compute_jacobian_map(transform, slab).numpy()[..., index - first].T
        samples = self.grid.resized([min(length, _MAX_GRID_SAMPLES) for length in self.grid.shape])
        displacement = transform.shift_on(samples)[0, :2, ..., 0].cpu().numpy().transpose(0, 2, 1)
        displacement = displacement * samples.spacing[:2, None, None]
        self.methods[name] = _MethodSlices(self._sample_image(self._moving, transform), displacement, jacobian)

    def _sample_image(self, image: Image, transform: Transform | None = None) -> np.ndarray:
        statistics = image.intensity_statistics if image.colour else image.intensity_statistics[:1]
        low, high = min(channel.low for channel in statistics), max(channel.high for channel in statistics)
        if self._ct_window and statistics[0].has_ct_air:
            low, high = self._ct_window
        values = resample(image, self.grid, transform).data[: len(statistics), ..., 0].cpu().numpy().T
        values = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
        return values if image.colour else values[..., 0]


def _select_view(image: Image) -> ReportView:
    """Return the first plane, starting with the axial one, that does not cut across thick slices."""
    views = select_views(image)
    finest_spacing = min(view.grid.spacing[:2].max() for view in views)
    return next(view for view in views if view.grid.spacing[:2].max() < _MAX_SPACING_RATIO * finest_spacing)


def _select_ct_window(image: Image, grid: Grid, labels: np.ndarray | None) -> tuple[int, int] | None:
    """Return the window that shows the labelled tissue of a CT, or None to use each image's robust range."""
    if labels is None or not labels.any() or not image.intensity_statistics[0].has_ct_air:
        return None
    median = np.nanmedian(resample(image, grid).data[0, ..., 0].cpu().numpy().T[labels != 0])
    return next(
        (window for window in (_SOFT_TISSUE_WINDOW_HU, _LUNG_WINDOW_HU) if window[0] < median < window[1]), None
    )


def render_case_panel(slices: CaseSlices) -> RenderedFigure:
    """Draw the inputs in the first column, and each method in a further one.

    Args:
        slices: the case, with its methods.

    Returns:
        The figure. Every image has its true proportions, and all Jacobians share one colour scale.
    """
    painter = _SlicePainter(slices)
    figure, cells = _create_layout(len(slices.methods) + 1, painter.size[1] / painter.size[0])
    title_width = int(_TITLE_CHARACTERS_PER_INCH * cells[0, 0].get_position().width * figure.get_figwidth())
    for axes, image, label in zip(cells[:2, 0], (slices.fixed, slices.moving), ("Fixed", "Moving"), strict=True):
        painter.draw_anatomy(axes, image)
        axes.set_ylabel(label)
    painter.draw_annotations(cells[0, 0])
    limit = _select_jacobian_limit([method.jacobian for method in slices.methods.values()])
    mappable = ScalarMappable(LogNorm(1 / limit, limit), colormaps["RdBu_r"].with_extremes(bad=_FOLD_COLOUR))
    for column, (name, method) in zip(cells.T[1:], slices.methods.items(), strict=True):
        column[0].set_title(wrap_label(name, title_width), pad=3)
        painter.draw_anatomy(column[0], method.warped)
        painter.draw_grid(column[1], method.displacement)
        colours = mappable.to_rgba(np.ma.masked_less_equal(method.jacobian, 0))
        painter.draw_image(column[2], colours, interpolation="nearest")
    for axes, label in zip(cells[:, -1], ("Warped", "Deformed grid", "Jacobian"), strict=True):
        axes.yaxis.set_label_position("right")
        axes.set_ylabel(label, rotation=270, va="bottom")
    _draw_jacobian_legend(cells[2, 0], mappable, limit, slices.jacobian_quantity)

    plane = f"{slices.view.name.lower()} slice" if slices.view.name else "image"
    caption = (
        f"The median case, {slices.case_id} ({plane}). For each method: the warped moving image; a regular grid in the "
        "moving space, warped likewise; and the Jacobian determinant, the ratio of moving to fixed "
        f"{slices.jacobian_quantity}."
    )
    caption += " The outlines are the fixed labels." * bool(painter.outlined_labels)
    return render_figure("median_case", "The median case", caption, [figure])


def _create_layout(column_count: int, aspect_ratio: float) -> tuple[Figure, np.ndarray]:
    """Create three rows of axes whose height is `aspect_ratio` times their width."""
    fixed_width = 2 * _MARGIN_INCHES + (column_count - 1) * _GAP_INCHES
    cell_width = min((FIGURE_WIDTH_INCHES - fixed_width) / column_count, _MAX_CELL_HEIGHT_INCHES / aspect_ratio)
    cell_width = max(cell_width, _MIN_CELL_INCHES)
    cell_height = float(np.clip(cell_width * aspect_ratio, _MIN_CELL_INCHES, _MAX_CELL_HEIGHT_INCHES))
    width, height = fixed_width + column_count * cell_width, _TITLE_INCHES + 3 * (cell_height + _GAP_INCHES)
    figure = Figure((width, height))
    spacing = {"wspace": _GAP_INCHES / cell_width, "hspace": _GAP_INCHES / cell_height}
    margins = {"left": _MARGIN_INCHES / width, "right": 1 - _MARGIN_INCHES / width}
    margins |= {"bottom": _GAP_INCHES / height, "top": 1 - _TITLE_INCHES / height}
    cells = figure.subplots(3, column_count, squeeze=False, gridspec_kw=spacing | margins)
    for axes in cells.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, cells


def _select_jacobian_limit(jacobians: list[np.ndarray]) -> float:
    magnitudes = [np.abs(np.log(values[values > 0])) for values in jacobians]
    ratio = max((np.exp(np.quantile(values, _JACOBIAN_QUANTILE)) for values in magnitudes if len(values)), default=1)
    return next((limit for limit in _JACOBIAN_LIMITS if limit >= ratio), _JACOBIAN_LIMITS[-1])


def _draw_jacobian_legend(axes: Axes, mappable: ScalarMappable, limit: float, quantity: str) -> None:
    bar = axes.figure.colorbar(
        mappable, axes.inset_axes((0.08, 0.55, 0.84, 0.07)), orientation="horizontal", extend="both"
    )
    bar.set_ticks([1 / limit, 1, limit], labels=[f"{1 / limit:.3g}", "1", f"{limit:g}"])
    bar.minorticks_off()
    bar.ax.set_title(f"{quantity.capitalize()} ratio", fontsize="medium", pad=3)
    axes.legend([Patch(color=_FOLD_COLOUR)], ["Folded"], loc="upper center", bbox_to_anchor=(0.5, 0.33), handlelength=1)


class _SlicePainter:
    """Draws on a slice in screen coordinates (mm, y down), which preserve anisotropic and sheared pixels."""

    def __init__(self, slices: CaseSlices) -> None:
        self.slices, self.edges = slices, slices.view.edge_vectors
        corners = self.edges @ [[0, 1, 0, 1], [0, 0, 1, 1]]
        self.origin, self.size = corners.min(1), np.ptp(corners, axis=1)
        labels = [] if slices.labels is None else np.unique(slices.labels[slices.labels != 0]).tolist()
        self.outlined_labels = labels if len(labels) <= _MAX_OUTLINED_LABELS else []

    def draw_image(self, axes: Axes, values: np.ndarray, **options: Any) -> None:
        to_screen = Affine2D(block_diag(self.edges, 1)) + axes.transData
        axes.imshow(values, origin="upper", extent=(0, 1, 1, 0), transform=to_screen, **options)
        self._set_limits(axes)

    def draw_anatomy(self, axes: Axes, values: np.ndarray) -> None:
        self.draw_image(axes, values, cmap="gray", vmin=0, vmax=1, interpolation="bilinear")
        if self.slices.labels is not None:
            x, y = np.tensordot(self.edges, _compute_pixel_centres(values.shape), 1)
            for label in self.outlined_labels:
                axes.contour(x, y, self.slices.labels == label, [0.5], colors=_OUTLINE_COLOUR, linewidths=0.3)

    def draw_grid(self, axes: Axes, displacement: np.ndarray) -> None:
        """Draw the isolines of the moving coordinates, which are the moving space's grid lines after warping."""
        centres, extent = _compute_pixel_centres(displacement.shape[1:]), self.slices.grid.extent[:2]
        x, y = np.tensordot(self.edges, centres, 1)
        for coordinates in (centres * extent[:, None, None] + displacement) * _GRID_LINE_COUNT / extent.max():
            # The number of lines is bounded, since a failed registration can have extreme displacements.
            centre = int(np.median(coordinates))
            levels = np.arange(centre - 4 * _GRID_LINE_COUNT, centre + 4 * _GRID_LINE_COUNT)
            levels = levels[(levels > coordinates.min()) & (levels < coordinates.max())]
            if len(levels):
                axes.contour(x, y, coordinates, levels, colors="black", linewidths=0.35, linestyles="solid")
        self._set_limits(axes)

    def draw_annotations(self, axes: Axes) -> None:
        """Draw the scale bar, and the anatomical directions of the left and the top edge."""
        style: dict[str, Any] = {
            "color": "white",
            "path_effects": [patheffects.withStroke(linewidth=1.6, foreground="black")],
        }
        power = 10 ** math.floor(math.log10(self.size[0] / 3))
        length = max(factor * power for factor in (1, 2, 5) if factor * power <= self.size[0] / 3)
        x, y = self.origin + self.size * (0.04, 0.95)
        bar = Rectangle((x, y), length, 0.012 * self.size.max(), facecolor="white", edgecolor="black", linewidth=0.3)
        axes.add_artist(bar).set_zorder(3)
        axes.annotate(f"{length:g} {self.slices.length_unit}", (x, y), (0, 3), textcoords="offset points", **style)
        for edge, position, alignment in (("left", (0.02, 0.5), "left"), ("top", (0.5, 0.98), "center")):
            if letters := self.slices.view.orientation_labels.get(edge):
                axes.text(*position, letters, transform=axes.transAxes, ha=alignment, va="top", **style)

    def _set_limits(self, axes: Axes) -> None:
        (left, top), (right, bottom) = self.origin, self.origin + self.size
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")


def _compute_pixel_centres(shape: tuple[int, ...]) -> np.ndarray:
    """Return (2, rows, columns): each pixel's position along the horizontal and the vertical edge, from 0 to 1."""
    return np.array(np.meshgrid(*((np.arange(length) + 0.5) / length for length in (shape[1], shape[0]))))
