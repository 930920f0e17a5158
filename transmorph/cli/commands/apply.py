"""`transmorph apply`."""

from pathlib import Path
from typing import Annotated

import typer

from transmorph.cli.options import (
    FixedOption,
    FormatOption,
    MovingOption,
    OverwriteOption,
    SeriesOption,
    ThenOption,
    ThreadsOption,
    create_output_option,
)


def apply(
    transform: Annotated[
        str,
        typer.Argument(
            help="A result directory of register or motion, or a transform file.", metavar="RESULT_OR_TRANSFORM"
        ),
    ],
    source: Annotated[
        Path, typer.Argument(help="An image, label map, series, point file or surface.", metavar="INPUT")
    ],
    out: Annotated[Path, create_output_option("The file to write.")],
    inverse: Annotated[bool, typer.Option("--inverse", help="Map from the fixed to the moving space.")] = False,
    then: ThenOption = None,
    reference: Annotated[
        Path | None, typer.Option(help="An image with the output grid; a result directory records one.")
    ] = None,
    interpolation: Annotated[
        str, typer.Option(help="nearest, linear, cubic or label. auto is nearest for a label map, else linear.")
    ] = "auto",
    spacing: Annotated[str | None, typer.Option(help="The output voxel size in mm, such as 2 or 1,1,3.")] = None,
    fill: Annotated[float | None, typer.Option(help="The value outside INPUT; by default 0, or air on CT.")] = None,
    antialias: Annotated[bool, typer.Option(help="Smooth an image before downsampling it.")] = True,
    header_only: Annotated[
        bool, typer.Option("--header-only", help="Apply a linear transform to the header, without resampling.")
    ] = False,
    series: SeriesOption = None,
    format: FormatOption = None,
    fixed: FixedOption = None,
    moving: MovingOption = None,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Transform INPUT from the moving space to the fixed space, or the reverse."""
    options = dict(locals())
    from transmorph.workflows.apply import workflow

    options["transform"] = [transform, *(options.pop("then") or ())]
    print(f"Written to {workflow.apply(**options, tell=print)}")
