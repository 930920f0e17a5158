"""`transmorph measure`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from transmorph.cli.options import (
    METHOD_PANEL,
    DeviceOption,
    MetricOption,
    OverwriteOption,
    StagesOption,
    ThreadsOption,
    create_directory_option,
    create_option,
)
from transmorph.cli.terminal import show_stage_progress

_MAX_PRINTED_ROWS = 20  # With more labels, only the total is printed.


def measure(
    source: Annotated[
        Path,
        typer.Argument(
            help="The first of two images; or a result, a transform or a template.", metavar="FIXED_OR_RESULT"
        ),
    ],
    moving: Annotated[Path | None, typer.Argument(help="The second image.", show_default=False)] = None,
    *,
    out: Annotated[Path, create_directory_option("The output directory.")],
    labels: Annotated[Path | None, typer.Option(help="The regions to measure, on the fixed image.")] = None,
    moving_labels: Annotated[Path | None, typer.Option(help="Or the regions on the moving image.")] = None,
    reference: Annotated[
        Path | None, typer.Option(help="The fixed image, if the transform does not record its grid.")
    ] = None,
    stages: StagesOption = None,
    quality: Annotated[str | None, create_option("fast, default or best.", METHOD_PANEL)] = None,
    smoothness: Annotated[float | None, create_option("Regularization strength; by default 2.", METHOD_PANEL)] = None,
    metric: MetricOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Measure volume change. For two visits, pass both images: they are registered symmetrically, without bias."""
    options = dict(locals())
    from transmorph.workflows import measure as workflow

    with show_stage_progress() as progress:
        result = workflow.measure(**options, progress=progress)
    if result.log_jacobian is not None:
        _print_volumes(result.volumes if len(result.volumes) <= _MAX_PRINTED_ROWS else result.volumes[-1:])
        if moving is None:
            print("A one-way registration can bias a volume by 2%. For two visits: transmorph measure FIXED MOVING")
    if assessment := result.quality_assessment:
        print(f"Verdict: {assessment['verdict']}", *assessment["reasons"], sep="\n  - ")
    print(f"Written to {out}")


def _print_volumes(rows: list[dict[str, Any]]) -> None:
    print(f"{'label':>10}{'fixed':>14}{'moving':>14}{'change, %':>12}{'nonlinear, %':>14}")
    for row in rows:
        volumes = f"{row['fixed_volume']:14.1f}{row['moving_volume']:14.1f}"
        print(f"{row['label']:>10}{volumes}{row['change_pct']:+12.2f}{row['nonlinear_change_pct']:+14.2f}")
