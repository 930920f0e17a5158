"""The options that several commands share, so that each has one name, one type and one help text."""

from pathlib import Path
from typing import Annotated, Any

import typer

from transmorph.errors import InputError
from transmorph.io.suffixes import get_image_suffix

METHOD_PANEL, RUNTIME_PANEL, INTEROP_PANEL = "Method", "Runtime", "Other programs' transforms"


def create_option(help_text: str, panel: str | None = None, *names: str, **kwargs: Any) -> Any:
    """Create a Typer option.

    Args:
        help_text: its description in --help.
        panel: the title of the group that lists it.
        *names: its flags; by default derived from the parameter's name.
        **kwargs: passed to `typer.Option`.

    Returns:
        The option, for use in `Annotated`.
    """
    return typer.Option(*names, help=help_text, rich_help_panel=panel, **kwargs)


def create_output_option(help_text: str, **kwargs: Any) -> Any:
    """Create `--out`, with the arguments of `create_option`."""
    return create_option(help_text, None, "--out", "-o", **kwargs)


def create_directory_option(help_text: str) -> Any:
    """Create `--out` for a command that writes a directory, with the description `help_text`."""

    def reject_image_path(path: Path | None) -> Path | None:
        if path and get_image_suffix(path) and not path.is_dir():
            raise InputError(f"{path}: this command writes a directory, not an image. Specify one, as in -o result.")
        return path

    return create_output_option(help_text, callback=reject_image_path)


def create_stages_option(help_text: str) -> Any:
    """Create `--stages`, described by `help_text`. It takes comma-separated names and, as in ANTs, may repeat."""
    return create_option(
        help_text, METHOD_PANEL, callback=lambda values: ",".join(values).strip(", ").split(",") if values else None
    )


OverwriteOption = Annotated[bool, create_option("Replace an existing output.", RUNTIME_PANEL, "--overwrite")]
DeviceOption = Annotated[str, create_option("auto (CUDA if available), cpu, cuda or cuda:N.", RUNTIME_PANEL)]
ThreadsOption = Annotated[int | None, create_option("CPU threads; by default all.", RUNTIME_PANEL)]
SeriesOption = Annotated[str | None, create_option("The series to read from a DICOM directory.")]

StagesOption = Annotated[
    list[str] | None,
    create_stages_option("Any of rigid, similarity, affine, bspline, dense, model:M, ... By default affine,dense."),
]
ModelOption = Annotated[
    str | None, create_option("brain, a model file or hf:OWNER/NAME. Short for --stages affine,model:M.", METHOD_PANEL)
]
NetworkOption = Annotated[
    str | None, create_option("The class of a custom model, as in 'own.UNet(width=32)'.", METHOD_PANEL, metavar="CLASS")
]
RefineOption = Annotated[
    bool, create_option("Refine the model's result with the dense stage.", METHOD_PANEL, "--refine")
]
QualityOption = Annotated[str, create_option("fast, default or best.", METHOD_PANEL)]
SmoothnessOption = Annotated[float, create_option("Regularization: stronger above 1, weaker below 1.", METHOD_PANEL)]
MetricOption = Annotated[
    str | None, create_option("auto (the default), lncc, mind, mi, nmi, ncc, mse, ...", METHOD_PANEL)
]
LabelsOption = Annotated[list[Path] | None, create_option("A label map for each image, in the same order; repeatable.")]

ThenOption = Annotated[
    list[str] | None,
    create_option(
        "The next transform toward the fixed space; repeatable. inverse:PATH applies its inverse.", metavar="TRANSFORM"
    ),
]
FormatOption = Annotated[
    str | None,
    create_option("itk, fsl, lta, afni, ras, elastix or learn2reg, if the file does not identify it.", INTEROP_PANEL),
]
FixedOption = Annotated[
    Path | None, create_option("The fixed image, if the transform does not record its grid.", INTEROP_PANEL)
]
MovingOption = Annotated[Path | None, create_option("The moving image, as for --fixed.", INTEROP_PANEL)]
