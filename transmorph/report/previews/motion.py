"""The plot of motion parameters."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

_COLOURS = {"x": "#d55e00", "y": "#009e73", "z": "#0072b2"}  # Colour-blind safe.


def write_motion_plot(path: Path, table: Mapping[str, np.ndarray], time_step: float | None) -> None:
    """Plot translation, rotation and framewise displacement by frame, shading the unmeasured frames.

    Args:
        path: the PNG file to write.
        table: the columns of `motion.tsv`.
        time_step: the seconds between frames, if known.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = {
        "Translation, mm": {axis: table[f"trans_{axis}"] for axis in _COLOURS},
        "Rotation, degrees": {axis: np.degrees(table[f"rot_{axis}"]) for axis in _COLOURS},
        "Framewise\ndisplacement, mm": {"": table["framewise_displacement"]},
    } | ({"Mean\ndeformation, mm": {"": table["deformation"]}} if "deformation" in table else {})
    unmeasured = np.flatnonzero(table["measured"] == 0)
    figure = Figure(figsize=(10, 2.1 * len(panels) + 0.6))
    figure.subplots_adjust(left=0.1, bottom=0.08, right=0.93, top=0.94, hspace=0.12)
    rows = figure.subplots(len(panels), sharex=True)
    for axes, (title, curves) in zip(rows, panels.items(), strict=True):
        for name, values in curves.items():
            marker = "." if len(values) <= 40 else ""
            axes.plot(values, marker=marker, color=_COLOURS.get(name, "0.15"), linewidth=1.2, label=name)
        spans = [(index - 0.5, 1) for index in unmeasured]
        axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), color="0.88", linewidth=0, zorder=0)
        axes.set_ylabel(title)
        axes.grid(axis="y", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
        if len(curves) > 1:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, handlelength=1)
        else:
            axes.set_ylim(0, 1.1 * np.nanmax(values) or 1)
    displacements = table["framewise_displacement"]
    note = f"; {len(unmeasured)} shaded frames have too little signal to measure" if len(unmeasured) else ""
    mean_mm, max_mm = np.nanmean(displacements), np.nanmax(displacements)
    rows[0].set_title(f"Framewise displacement: mean {mean_mm:.2f} mm, max {max_mm:.2f} mm{note}")
    rows[-1].set_xlabel("Frame" + (f", {time_step:.4g} s each" if time_step else ""))
    rows[-1].set_xlim(-0.5, len(displacements) - 0.5)
    rows[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=100)
