"""`transmorph evaluate`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from transmorph.cli.options import (
    FormatOption,
    OverwriteOption,
    ThenOption,
    ThreadsOption,
    create_option,
    create_output_option,
)
from transmorph.cli.terminal import sanitize_text, show_stage_progress

_SCORE_TITLES = {
    "dice": "Dice",
    "hd95_mm": "HD95, {unit}",
    "hd95_voxels": "HD95, voxels",
    "mean_surface_mm": "mean surface distance, {unit}",
    "tre_mm": "landmark error, {unit}",
    "tre_median_mm": "  median",
    "tre_max_mm": "  maximum",
    "folded_pct": "folded voxels, %",
    "folded_grid_pct": "  in the entire grid",
    "sdlogj": "SDlogJ",
    "inverse_consistency_mm": "inverse consistency, {unit}",
    "psnr_db": "PSNR, dB",
    "ssim": "SSIM",
    "mutual_information": "mutual information",
}
_CASE_COLUMNS = ("dice", "hd95_mm", "hd95_voxels", "tre_mm", "folded_pct", "sdlogj", "ssim")


def _create_input_option(help_text: str) -> Any:
    return create_option(help_text, "Inputs for scoring")


def evaluate(
    transform: Annotated[
        str | None,
        typer.Argument(
            help="A result directory or a transform file. With --pairs, a cohort directory or a path with {id}. "
            "Without one, the identity transform is scored.",
            metavar="[RESULT_OR_TRANSFORM]",
        ),
    ] = None,
    pairs: Annotated[Path | None, typer.Option(help="A case list or a Learn2Reg dataset, as for register.")] = None,
    out: Annotated[Path | None, create_output_option("Write every score to a .json or .csv file.")] = None,
    protocol: Annotated[
        str | None, typer.Option(help="learn2reg or transmorph-ixi: compute that benchmark's scores instead.")
    ] = None,
    then: ThenOption = None,
    backward: Annotated[
        list[str] | None,
        typer.Option(help="The registration in the opposite direction, for inverse consistency.", metavar="TRANSFORM"),
    ] = None,
    fixed: Annotated[
        Path | None, _create_input_option("The fixed image, for PSNR, SSIM and mutual information.")
    ] = None,
    moving: Annotated[Path | None, _create_input_option("The moving image.")] = None,
    fixed_labels: Annotated[Path | None, _create_input_option("A label map, for Dice and surface distances.")] = None,
    moving_labels: Annotated[Path | None, _create_input_option("The label map in the moving space.")] = None,
    fixed_points: Annotated[Path | None, _create_input_option("Landmarks, for the target registration error.")] = None,
    moving_points: Annotated[Path | None, _create_input_option("The corresponding moving landmarks, by row.")] = None,
    fixed_mask: Annotated[
        Path | None, _create_input_option("Score images and deformation only within this mask.")
    ] = None,
    fixed_series: Annotated[str | None, _create_input_option("The DICOM series to read from --fixed.")] = None,
    moving_series: Annotated[str | None, _create_input_option("Likewise for --moving.")] = None,
    format: FormatOption = None,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Score a registration, or each row of a list."""
    options = dict(locals())
    from transmorph.workflows.evaluate import workflow

    options["transform"] = ([transform] if transform else []) + (options.pop("then") or []) or None
    with show_stage_progress() as progress:
        scores = workflow.evaluate(**options, progress=progress)
    deviations = scores.get("std", {})
    cases = scores["cases"].values() if pairs else [scores]
    unit = "/".join(sorted({case.get("length_unit", "mm") for case in cases}))
    if pairs:
        _print_table("id", scores["cases"], [name for name in _CASE_COLUMNS if name in scores["mean"]], unit)
        print(f"Mean of {len(scores['cases'])} cases" if len(scores["cases"]) != 1 else "1 case")
        scores = scores["mean"]
    elif labels := scores.get("labels"):
        _print_table("label", labels, next(iter(labels.values())), unit)
    titles = (
        _SCORE_TITLES if "folded_pct" in scores else _SCORE_TITLES | {"folded_grid_pct": _SCORE_TITLES["folded_pct"]}
    )
    titles = {name: title.format(unit=unit) for name, title in titles.items()}
    width = max(map(len, titles.values())) + 1
    for name, title in titles.items():
        if name in scores:
            deviation = f" +- {_format_score(deviations[name])}" if name in deviations else ""
            print(f"{title:{width}}{_format_score(scores[name]):>10}{deviation}")
    if out:
        print(f"Written to {out}")


def _print_table(title: str, rows: dict[Any, dict[str, Any]], columns: Collection[str], unit: str) -> None:
    lines = [[title, *(column.replace("_mm", f"_{unit}") for column in columns)]]
    for key, row in rows.items():
        lines.append([sanitize_text(str(key)), *(_format_score(row.get(column)) for column in columns)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
    print()


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
