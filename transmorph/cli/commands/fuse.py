"""`transmorph fuse`."""

from pathlib import Path
from typing import Annotated

import typer

from transmorph.cli.options import OverwriteOption, ThreadsOption, create_output_option


def fuse(
    anatomical: Annotated[Path, typer.Argument(help="MRI or CT. The output has its grid.")],
    functional: Annotated[Path, typer.Argument(help="PET, SPECT or CT, in colour or as scalar values.")],
    out: Annotated[Path, create_output_option("The image to write. A preview is written next to it.")],
    rule: Annotated[
        str, typer.Option(help="edges preserves detail, overlay preserves uptake values, paper is the shearlet method.")
    ] = "edges",
    register: Annotated[bool, typer.Option("--register", help="Align FUNCTIONAL rigidly first.")] = False,
    colour_map: Annotated[
        str, typer.Option("--colour-map", "--colormap", help="For a scalar FUNCTIONAL: grey, or a matplotlib name.")
    ] = "auto",
    window: Annotated[
        str | None, typer.Option(help="FUNCTIONAL's values at the two ends of the colour map.", metavar="LOW,HIGH")
    ] = None,
    anatomical_window: Annotated[
        str | None, typer.Option(help="ANATOMICAL's values for black and white.", metavar="LOW,HIGH")
    ] = None,
    anatomical_series: Annotated[str | None, typer.Option(help="ANATOMICAL's DICOM series.")] = None,
    functional_series: Annotated[str | None, typer.Option(help="Likewise for FUNCTIONAL.")] = None,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Fuse an ANATOMICAL and a FUNCTIONAL image into one."""
    options = dict(locals())
    from transmorph.io.coordinates import get_length_unit
    from transmorph.report.previews.layout import get_preview_path
    from transmorph.workflows import fuse as workflow

    result = workflow.fuse(**options)
    if result.transform is not None:
        translation, rotation_degrees = workflow.compute_rigid_motion(result.transform, result.image)
        unit = get_length_unit(result.image.grid)
        print(f"Aligned by a translation of {translation:.1f} {unit} and a rotation of {rotation_degrees:.1f} degrees")
    if result.window is not None:
        print("Functional window: {:g} to {:g}".format(*result.window))
    for name, value in result.scores.items():
        print(f"  {name:5}{value:8.3f}")
    print(f"Written to {out}, with {get_preview_path(out).name}")
