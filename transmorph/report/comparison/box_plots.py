"""Box plots of a comparison: of each metric, and of each structure."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from transmorph.evaluation.comparison import STRUCTURE_METRICS, UNREGISTERED, Comparison, ScoreKey
from transmorph.report.comparison.figures import FIGURE_WIDTH_INCHES, RenderedFigure, render_figure, wrap_label
from transmorph.report.comparison.tables import describe_cases, get_structure_file_stem

MAX_PLOTTED_STRUCTURES = 200
# Okabe and Ito's palette, then Paul Tol's muted one. Both suit colour-blind readers.
_METHOD_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #f0e442 #332288 #999933 #882255 #44aa99 #ddcc77"
_UNREGISTERED_COLOUR = "#cccccc"
_GROUP_WIDTH = 0.8  # The boxes of one structure, as a fraction of the distance between structures.
_MAX_BOXES_PER_ROW, _MAX_STRUCTURES_PER_ROW, _MAX_ROWS_PER_PAGE = 80, 25, 3
_MIN_STRUCTURES_PER_ROW, _MAX_HORIZONTAL_LABELS = 3, 6
_ROW_HEIGHT_INCHES, _LEGEND_ROW_INCHES, _LABEL_INCHES_PER_CHARACTER = 1.8, 0.2, 0.04
_LEGEND_CHARACTERS_PER_ROW, _LEGEND_HANDLE_CHARACTERS, _MAX_LABEL_CHARACTERS = 125, 8, 32
_LABEL_CHARACTERS_PER_ROW = 96
_BOX_NOTE = " Boxes span the quartiles, with a line at the median; whiskers reach up to 1.5 interquartile ranges."


def render_metric_box_plots(comparison: Comparison) -> RenderedFigure:
    """Plot each metric of the whole cases in axes of its own.

    Args:
        comparison: the scores.

    Returns:
        The figure.
    """
    keys = comparison.get_keys()
    row_count = 1 if len(keys) * (len(comparison.methods) + 1) <= _MAX_BOXES_PER_ROW / 2 else 2
    figure = _create_figure(comparison, row_count * _ROW_HEIGHT_INCHES)
    for index, key in enumerate(keys, 1):
        axes = figure.add_subplot(row_count, math.ceil(len(keys) / row_count), index)
        _draw_boxes(axes, comparison, [key])
        axes.set(title=comparison.get_title(key.metric), xticks=[])
    return render_figure("scores", "Scores", f"The scores {describe_cases(comparison)}{_BOX_NOTE}", [figure])


def render_structure_box_plots(comparison: Comparison) -> Iterator[RenderedFigure]:
    """Plot each metric that has scores per structure.

    Args:
        comparison: the scores.

    Yields:
        One figure per metric, with as many pages as its structures need.
    """
    for metric in STRUCTURE_METRICS:
        if keys := comparison.get_keys(metric):
            title = f"{comparison.get_title(metric)} by structure"
            caption = f"{title}, {describe_cases(comparison)}{_BOX_NOTE}"
            if len(keys) > MAX_PLOTTED_STRUCTURES:
                caption += f" The first {MAX_PLOTTED_STRUCTURES} of {len(keys)} structures are shown."
            pages = _create_structure_pages(comparison, keys[:MAX_PLOTTED_STRUCTURES])
            yield render_figure(get_structure_file_stem(metric), title, caption, pages)


def _create_structure_pages(comparison: Comparison, keys: Sequence[ScoreKey]) -> Iterator[Figure]:
    capacity = min(_MAX_BOXES_PER_ROW // (len(comparison.methods) + 1), _MAX_STRUCTURES_PER_ROW)
    row_length = math.ceil(len(keys) / math.ceil(len(keys) / capacity))
    is_rotated = row_length > _MAX_HORIZONTAL_LABELS
    group_characters = _LABEL_CHARACTERS_PER_ROW // max(row_length, _MIN_STRUCTURES_PER_ROW)
    wrapping = (_MAX_LABEL_CHARACTERS, 1) if is_rotated else (group_characters, 3)
    labels = {key: wrap_label(str(key.structure), *wrapping) for key in keys}
    label_inches = _LABEL_INCHES_PER_CHARACTER * max(map(len, labels.values())) * is_rotated
    label_style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_rotated else {}
    for rows in batched(batched(keys, row_length), _MAX_ROWS_PER_PAGE):
        figure = _create_figure(comparison, len(rows) * (_ROW_HEIGHT_INCHES + label_inches))
        for axes, row in zip(figure.subplots(len(rows), squeeze=False, sharey=True)[:, 0], rows, strict=True):
            _draw_boxes(axes, comparison, row)
            axes.set_xticks(range(len(row)), [labels[key] for key in row], **label_style)
            margin = max(_MIN_STRUCTURES_PER_ROW - row_length, 0) / 2 + 0.5
            axes.set(xlim=(-margin, row_length - 1 + margin), ylabel=comparison.get_title(row[0].metric))
        yield figure


def _get_colours(comparison: Comparison) -> dict[str, str]:
    return {UNREGISTERED: _UNREGISTERED_COLOUR} | dict(zip(comparison.methods, _METHOD_COLOURS.split(), strict=False))


def _create_figure(comparison: Comparison, plot_height_inches: float) -> Figure:
    """Create a figure with the legend of the methods."""
    colours = _get_colours(comparison)
    entry_characters = max(map(len, colours)) + _LEGEND_HANDLE_CHARACTERS
    column_count = min(_LEGEND_CHARACTERS_PER_ROW // entry_characters, len(colours))
    height = plot_height_inches + _LEGEND_ROW_INCHES * math.ceil(len(colours) / column_count)
    figure = Figure((FIGURE_WIDTH_INCHES, height), layout="constrained")
    handles = [Patch(facecolor=colour, edgecolor="black", linewidth=0.4) for colour in colours.values()]
    figure.legend(handles, list(colours), loc="outside upper center", ncols=column_count)
    return figure


def _draw_boxes(axes: Axes, comparison: Comparison, keys: Sequence[ScoreKey]) -> None:
    """Draw a group of boxes at x = 0, 1, ... for each key. Collections render far faster than `Axes.boxplot`."""
    colours = _get_colours(comparison)
    step = _GROUP_WIDTH / len(colours)
    half_width = 0.4 * step
    for index, (method, colour) in enumerate(colours.items()):
        samples = {group: comparison.samples[key].get(method) for group, key in enumerate(keys)}
        boxes = {group: boxplot_stats(values)[0] for group, values in samples.items() if values is not None}
        if not boxes:
            continue
        x = np.array(list(boxes)) + (index + 0.5) * step - _GROUP_WIDTH / 2
        low, q1, median, q3, high = (
            np.array([box[name] for box in boxes.values()]) for name in ("whislo", "q1", "med", "q3", "whishi")
        )
        left, right = x - half_width, x + half_width
        corners = np.array([(left, q1), (right, q1), (right, q3), (left, q3)]).transpose(2, 0, 1)
        axes.vlines(x, low, high, color="black", linewidth=0.5, zorder=2)
        axes.add_collection(PolyCollection(list(corners), facecolor=colour, edgecolor="black", linewidth=0.4, zorder=3))
        axes.hlines(median, left, right, color="black", linewidth=0.9, zorder=4)
        # A box of zero height shows no colour, so it is drawn as a point.
        points = [np.append(box["fliers"], [box["med"]] * int(box["q1"] == box["q3"])) for box in boxes.values()]
        point_x = np.repeat(x, list(map(len, points)))
        axes.scatter(point_x, np.concatenate(points), 6, colour, edgecolors="black", linewidths=0.25, zorder=5)
    axes.set_xlim(-0.5, len(keys) - 0.5)
    axes.grid(axis="y", color="0.9", linewidth=0.5)
    axes.set_axisbelow(True)
    if not any(values.any() for key in keys for values in comparison.samples[key].values()) and len(keys) == 1:
        axes.set_yticks([0])  # No score is negative.
