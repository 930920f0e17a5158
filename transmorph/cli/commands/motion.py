"""`transmorph motion`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from transmorph.cli.options import (
    DeviceOption,
    MetricOption,
    OverwriteOption,
    QualityOption,
    SeriesOption,
    SmoothnessOption,
    ThreadsOption,
    create_directory_option,
    create_stages_option,
)
from transmorph.cli.terminal import show_stage_progress


def motion(
    source: Annotated[Path, typer.Argument(help="A 4-D file, or a DICOM directory.", metavar="SERIES")],
    out: Annotated[Path, create_directory_option("The result directory.")],
    reference: Annotated[
        str | None,
        typer.Option(
            help="A frame index, from 0, or an image. By default selected from the series.", metavar="N|IMAGE"
        ),
    ] = None,
    mask: Annotated[Path | None, typer.Option(help="Align only where this reference mask is non-zero.")] = None,
    stages: Annotated[
        list[str] | None,
        create_stages_option(
            "rigid, the default, for a head; rigid,dense or dense for deformable anatomy; any stage of register."
        ),
    ] = None,
    metric: MetricOption = None,
    quality: QualityOption = "default",
    smoothness: SmoothnessOption = 1.0,
    interpolation: Annotated[str, typer.Option(help="linear, cubic or nearest.")] = "linear",
    series: SeriesOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Correct the motion within SERIES: rigidly for fMRI and PET, or deformably for cine and breathing."""
    options: dict[str, Any] = dict(locals(), stages=stages or "rigid")
    from transmorph.workflows.motion import workflow

    with show_stage_progress() as progress:
        result = workflow.motion(**options, progress=progress)
    metrics = result.metrics
    frames, displacement = metrics["reference_frames"], metrics["framewise_displacement"]
    target = f"{'frame' if len(frames) == 1 else 'the mean of frames'} {', '.join(map(str, frames))}"
    print(f"{metrics['frames']} frames aligned to {target if frames else reference} in {metrics['seconds']:.1f} s")
    print(f"Framewise displacement: mean {displacement['mean']:.2f} mm, max {displacement['max']:.2f} mm")
    print(f"Written to {out}" + "; the b-vectors are rotated, in corrected.bvec" * bool(result.gradients))
