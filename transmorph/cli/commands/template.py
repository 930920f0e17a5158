"""`transmorph template`."""

from pathlib import Path
from typing import Annotated

import typer

from transmorph.cli.options import (
    DeviceOption,
    LabelsOption,
    MetricOption,
    ModelOption,
    OverwriteOption,
    QualityOption,
    RefineOption,
    SmoothnessOption,
    StagesOption,
    ThreadsOption,
    create_directory_option,
)
from transmorph.cli.terminal import print_verdicts, show_stage_progress


def template(
    images: Annotated[
        list[str], typer.Argument(help="Images, or a subjects list, a directory or a pattern.", metavar="IMAGE...")
    ],
    out: Annotated[Path, create_directory_option("The output directory.")],
    labels: LabelsOption = None,
    rounds: Annotated[int, typer.Option(help="The number of rounds of registration to the mean.")] = 2,
    stages: StagesOption = None,
    model: ModelOption = None,
    refine: RefineOption = False,
    quality: QualityOption = "default",
    smoothness: SmoothnessOption = 1.0,
    metric: MetricOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Build the unbiased average of a group. With --stages rigid, two visits yield their halfway space."""
    options = dict(locals())
    from transmorph.workflows import template as workflow

    with show_stage_progress() as progress:
        result = workflow.template(**options, progress=progress)
    print_verdicts(result.subjects, "subjects")
    print(f"Written to {out}")
