"""The plot of a sweep: each job's learning curve and final score."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_MAX_COLOURED_CURVES = 10  # More colours are not distinguishable.
_MAX_LISTED_CURVES = 40


class LearningCurve(NamedTuple):
    """The validation scores of one job.

    Attributes:
        label: the job's name.
        points: (training minutes, score) pairs.
        score: the score of the saved weights.
    """

    label: str
    points: Sequence[tuple[float, float]]
    score: float


def write_sweep_plot(curves: Sequence[LearningCurve], metric_name: str, path: Path) -> None:
    """Plot the learning curves, next to a ranking that is also their legend.

    Args:
        curves: best first. Only the best are coloured and listed.
        metric_name: the name of the score.
        path: the PNG file to write.
    """
    from matplotlib.figure import Figure

    listed = curves[:_MAX_LISTED_CURVES]
    figure = Figure((12, max(4, 0.4 * len(listed) + 1)), dpi=110, layout="constrained")
    history, ranking = figure.subplots(1, 2, width_ratios=(3, 2))
    for rank, curve in enumerate(curves):
        colour = f"C{rank}" if rank < _MAX_COLOURED_CURVES else "0.75"
        history.plot(*zip(*curve.points, strict=True), ".-", color=colour, zorder=2 + len(curves) - rank)
        if rank < _MAX_LISTED_CURVES:
            ranking.plot(curve.score, rank, "o", color=colour)
            text = f"{curve.score:.3f}"
            ranking.annotate(text, (curve.score, rank), xytext=(7, 0), textcoords="offset points", va="center")
    history.set(xlabel="minutes of training", ylabel=metric_name)
    # A dollar sign in a user's text would start a formula.
    labels = [textwrap.fill(curve.label, 48, max_lines=2, placeholder="...") for curve in listed]
    ranking.set_yticks(range(len(listed)), labels, parse_math=False)
    ranking.set(xlabel=f"{metric_name} of the model", ylim=(len(listed) - 0.5, -0.5), xmargin=0.25)
    ranking.yaxis.tick_right()
    for axes in (history, ranking):
        axes.grid(color="0.92")
    figure.savefig(path)
