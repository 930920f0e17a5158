"""`transmorph segment`."""

from pathlib import Path
from typing import Annotated

import typer

from transmorph.cli.options import OverwriteOption, SeriesOption, ThreadsOption, create_option, create_output_option

_MEAN_SHIFT_PANEL, _GRAPH_CUT_PANEL, _OBJECTS_PANEL = "Mean shift", "Graph cut", "Objects"


def segment(
    image: Annotated[Path, typer.Argument(help="An image file or a DICOM directory.", metavar="IMAGE")],
    out: Annotated[Path, create_output_option("The mask or label map. A preview is written next to it.")],
    method: Annotated[
        str | None, typer.Option(help="mean-shift, the default, or objects. --seeds and --box select a graph cut.")
    ] = None,
    seeds: Annotated[
        Path | None, create_option("Strokes: 1 or green on the object, 2 or red on the background.", _GRAPH_CUT_PANEL)
    ] = None,
    interactive: Annotated[
        bool, create_option("Draw the strokes in a window.", _GRAPH_CUT_PANEL, "--interactive")
    ] = False,
    box: Annotated[
        str | None, create_option("A bounding box in voxels: x0,y0,x1,y1 or x0,y0,z0,x1,y1,z1.", _GRAPH_CUT_PANEL)
    ] = None,
    spatial_radius: Annotated[
        float | None, create_option("In mm, or pixels for a raster image. By default 2 or 3 voxels.", _MEAN_SHIFT_PANEL)
    ] = None,
    range_radius: Annotated[
        float | None,
        create_option("A fraction of the intensity range. By default estimated from the noise.", _MEAN_SHIFT_PANEL),
    ] = None,
    fill: Annotated[
        bool | None,
        create_option(
            "Fill cavities. By default only in a volume with one component.", _MEAN_SHIFT_PANEL, "--fill/--no-fill"
        ),
    ] = None,
    invert: Annotated[bool, create_option("Swap object and background.", _MEAN_SHIFT_PANEL, "--invert")] = False,
    min_size: Annotated[
        float | None, create_option("The minimum area or volume, in mm², mm³ or pixels.", _OBJECTS_PANEL)
    ] = None,
    max_size: Annotated[float | None, create_option("The maximum area or volume.", _OBJECTS_PANEL)] = None,
    series: SeriesOption = None,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Segment the foreground of IMAGE, or its objects."""
    options = dict(locals())
    from transmorph.workflows.segment import workflow

    workflow.segment(**options, tell=print)
