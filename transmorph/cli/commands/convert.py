"""`transmorph convert`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

from transmorph.cli.options import (
    FixedOption,
    MovingOption,
    NetworkOption,
    OverwriteOption,
    SeriesOption,
    ThreadsOption,
    create_output_option,
)
from transmorph.errors import InputError

_SOURCE_HELP = "An image, transform, result directory or model; or the TransMorph authors' checkpoint or .pkl volumes."


def _parse_source(text: str) -> Path | str:
    """Keep the name of a shipped or Hub model as text, so that it is not checked as a path."""
    is_shipped = any(file.name == f"{text}.safetensors" for file in files("transmorph.checkpoints").iterdir())
    return text if is_shipped or text.startswith("hf:") else Path(text)


def convert(
    source: Annotated[Any, typer.Argument(help=_SOURCE_HELP, metavar="IN", parser=_parse_source)],
    out: Annotated[
        Path | None, typer.Argument(help="The file to write; its suffix selects the format.", metavar="OUT")
    ] = None,
    out_option: Annotated[Path | None, create_output_option("OUT as an option, as in the other commands.")] = None,
    inverse: Annotated[bool, typer.Option("--inverse", help="Write the inverse transform.")] = False,
    format: Annotated[
        str | None,
        typer.Option(
            help="itk, fsl, lta, afni, ras, elastix or learn2reg: OUT's format, or IN's if only its suffix is "
            "ambiguous. jacobian writes the determinant as an image. With learn2reg, IN may be a directory of "
            "results, and OUT a directory."
        ),
    ] = None,
    input_format: Annotated[str | None, typer.Option(help="IN's format, if both suffixes are ambiguous.")] = None,
    fixed: FixedOption = None,
    moving: MovingOption = None,
    series: SeriesOption = None,
    pairs: Annotated[Path | None, typer.Option(help="With learn2reg: the case list whose results to export.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            help="For a checkpoint: options that its weights do not determine, as in spacing=2. For ONNX: "
            "shape=96,96,80, which --fixed derives from an image, and overlap=true.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    network: NetworkOption = None,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write an image, a transform, a model or the authors' weights in another format."""
    options = dict(locals())
    if (out is None) == (out_option is None):
        raise InputError("Specify the output once: transmorph convert IN OUT.")
    options["out"] = options.pop("out_option") or out
    from transmorph.workflows.convert import workflow

    print(f"Written to {workflow.convert(**options, tell=print)}")
