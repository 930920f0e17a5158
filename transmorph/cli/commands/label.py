"""`transmorph label`."""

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
    create_output_option,
)
from transmorph.cli.terminal import print_verdicts, show_stage_progress


def label(
    image: Annotated[Path, typer.Argument(help="The image to label.")],
    extra_atlases: Annotated[
        list[str] | None, typer.Argument(help="Further values of --atlases.", metavar="[ATLAS]...")
    ] = None,
    *,
    atlases: Annotated[
        list[str], typer.Option(help="A list with the columns image and labels, a directory, a pattern, or images.")
    ],
    out: Annotated[Path, create_output_option("The label map to write. A preview is written next to it.")],
    labels: LabelsOption = None,
    mask: Annotated[Path | None, typer.Option(help="Register only where this mask of IMAGE is non-zero.")] = None,
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Also write the winning label's fraction of the votes.")
    ] = False,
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
    """Segment IMAGE from several labelled atlases, by locally weighted voting."""
    options = dict(locals())
    from transmorph.workflows import label as workflow

    options["atlases"] = [*atlases, *(options.pop("extra_atlases") or ())]
    with show_stage_progress() as progress:
        result = workflow.label(**options, progress=progress)
    print_verdicts(result.atlases, "atlases")
    print(f"Written to {out}")
