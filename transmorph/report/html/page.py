"""The registration report: a self-contained HTML page."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Template

from transmorph.io.coordinates import get_length_unit
from transmorph.report.html.scene import ReportScene
from transmorph.report.templates import create_template_environment


class _ScoreDescription(NamedTuple):
    name: str
    description: str = ""
    sign: int = 0  # 1 if higher is better, -1 if lower is better.
    suffix: str = ""


SCORE_DESCRIPTIONS = {
    "dice": _ScoreDescription("Dice", "Label overlap; 1 is perfect", 1),
    "tre_mm": _ScoreDescription("Landmark error", "Mean distance in {unit}; 0 is perfect", -1),
    "local_ncc": _ScoreDescription("Local correlation", "Local NCC; higher is better", 1),
    "mutual_information": _ScoreDescription("Mutual information", "Multimodal similarity; higher is better", 1),
    "folded_grid_pct": _ScoreDescription("Folded voxels", "Of the fixed grid; 0% is best", -1, "%"),
}


_FITTED_LANDMARKS = _ScoreDescription(
    "Landmark fit", "Mean distance in {unit}. Not independent: these points drove the registration"
)


def render_report(scene: ReportScene, metrics: Mapping[str, Any]) -> str:
    """Render the report. Image names are omitted, because they contain file paths.

    Args:
        scene: the images and transforms to display.
        metrics: the contents of `metrics.json`.

    Returns:
        The HTML text.
    """
    unit = get_length_unit(scene.fixed.grid)
    has_folds = bool(metrics["after"].get("folded_grid_pct"))
    poorest_position = metrics.get("poorest_match", {}).get("position_mm")
    return load_template("report.html").render(
        scene=scene,
        layers=scene.encode_layers(has_folds, poorest_position),
        unit=unit,
        metrics=metrics,
        scores=_format_scores(metrics, unit),
    )


def _format_scores(metrics: Mapping[str, Any], unit: str) -> Iterator[dict[str, str]]:
    before, after = metrics["before"], metrics["after"]
    descriptions = SCORE_DESCRIPTIONS | ({"tre_mm": _FITTED_LANDMARKS} if metrics.get("points_steered") else {})
    descriptions |= {key: _ScoreDescription(key) for key in after if key not in descriptions}
    for key, score in descriptions.items():
        old, new = before.get(key), after.get(key)
        if isinstance(new, int | float):
            improvement = 0 if old is None or format_score(old) == format_score(new) else score.sign * (new - old)
            yield {
                "name": score.name,
                "description": score.description.format(unit=unit),
                "before": "none" if old is None else format_score(old) + score.suffix,
                "after": format_score(new) + score.suffix,
                "trend": "better" if improvement > 0 else "worse" if improvement < 0 else "",
            }


def format_score(value: float) -> str:
    """Format a score with three decimals.

    Args:
        value: the score.

    Returns:
        The text, which is "<0.001" for a positive value that would round to 0.
    """
    # A few folded voxels must not round to 0.
    return "<0.001" if 0 < value < 0.0005 else f"{value:.3f}"


@cache
def load_template(name: str) -> Template:
    """Load a Jinja template from the `assets` directory.

    Args:
        name: its file name.

    Returns:
        The compiled template, with autoescaping.
    """
    environment = create_template_environment(__package__)
    # Assets are included verbatim, since Jinja would parse the braces of CSS and JavaScript.
    environment.globals["asset"] = lambda asset: (files(__package__) / "assets" / asset).read_text(encoding="utf-8")
    return environment.get_template(name)
