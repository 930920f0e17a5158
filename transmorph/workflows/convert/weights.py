"""Conversion of training checkpoints, this package's or the TransMorph authors', to model files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from transmorph.errors import InputError
from transmorph.io.atomic import check_output_file
from transmorph.io.errors import PathName, expand_path, prefix_errors
from transmorph.io.pickles import read_weights
from transmorph.networks.checkpoint.model import TrainedModel, load_model
from transmorph.networks.checkpoint.reference_weights import import_reference_network
from transmorph.preprocessing.network_input import NetworkPreprocessor

ConversionSettings = Mapping[str, Any] | Sequence[str]
"""Values by name, or strings such as `window=5,6,7`."""

_ORIENTATIONS = {3: "LIA", 2: "PL"}  # In 2-D, the rows and columns of a raster image.
_PAPER_SHAPE = (160, 192, 224)  # A B-spline checkpoint does not record its input shape.
# The upper end of the robust intensity range in the authors' OASIS volumes, just above FreeSurfer's 110 / 255.
_WHITE_MATTER_INTENSITY = 0.44


def convert_training_checkpoint(
    source: Path, output_path: PathName, network: nn.Module | str | None, overwrite: bool
) -> None:
    """Extract the model from a checkpoint of `RegistrationModule`, without the optimizer's state and the data's paths.

    Args:
        source: the `.ckpt` file.
        output_path: the `.safetensors` file.
        network: for a custom network, its module or class; see `load_model`.
        overwrite: whether an existing file may be replaced.
    """
    _check_model_output(source, output_path, overwrite)
    TrainedModel.load(load_model(source, network)).save(expand_path(output_path))


def _check_model_output(source: Path, output_path: PathName, overwrite: bool) -> None:
    if Path(output_path).suffix.lower() != ".safetensors":
        raise InputError(f"{output_path}: a checkpoint becomes a model file. End the name in .safetensors.")
    check_output_file(output_path, overwrite, [source])


def convert_weights(source: Path, output_path: PathName, settings: ConversionSettings, overwrite: bool) -> str:
    """Convert a checkpoint to a model file.

    Args:
        source: the `.pth.tar`, `.pth` or `.pt` checkpoint.
        output_path: the `.safetensors` file.
        settings: network options that the weights do not determine, and preprocessing overrides.
        overwrite: whether an existing file may be replaced.

    Returns:
        A one-line description of the detected network.
    """
    _check_model_output(source, output_path, overwrite)
    options = parse_settings(settings)
    overrides = {field.name: options.pop(field.name) for field in fields(NetworkPreprocessor) if field.name in options}
    weights = read_weights(source)
    with prefix_errors(source):
        network, family, shape = import_reference_network(weights, **options)
        if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
            raise InputError("its weights are not finite, as after training diverges. Give an earlier checkpoint.")
    defaults: dict[str, Any] = {"spacing": 1.0, "orientation": _ORIENTATIONS[network.ndim], "intensity_range": (0, 1)}
    has_paper_window = network.arguments["window"] == [length // 32 for length in _PAPER_SHAPE]
    defaults["frame"] = shape or (_PAPER_SHAPE if has_paper_window else None)
    peak_intensity = _WHITE_MATTER_INTENSITY if network.ndim == 3 else 1.0
    defaults["stray_peak"] = None if "intensity_range" in overrides else peak_intensity
    preprocessing = _create_preprocessor(defaults | overrides, network.ndim)
    TrainedModel(network, preprocessing, {"imported": family}).save(expand_path(output_path))
    return (
        f"The authors' {family} network: {sum(parameter.numel() for parameter in network.parameters()):,} weights, "
        f"for {'x'.join(f'{size:g}' for size in preprocessing.spacing)} mm, {preprocessing.orientation}"
    )


def parse_settings(settings: ConversionSettings) -> dict[str, Any]:
    """Parse conversion settings.

    Args:
        settings: a mapping, or `NAME=VALUE` strings. Values are JSON if possible, and commas make a list.

    Returns:
        The values by name.
    """
    return dict(settings) if isinstance(settings, Mapping) else dict(map(_parse_setting, settings))


def _create_preprocessor(values: dict[str, Any], ndim: int) -> NetworkPreprocessor:
    if isinstance(values["spacing"], int | float):
        values["spacing"] = (values["spacing"],) * ndim
    try:
        preprocessing = NetworkPreprocessor(**values)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The settings {values} need numbers, as in spacing=1,1,2 or intensity_range=0,1.") from error
    if preprocessing.ndim != ndim:
        raise InputError(f"The network is {ndim}-D, so its spacing and its orientation need {ndim} entries.")
    return preprocessing


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise InputError(f"{text!r} is not a setting. Write NAME=VALUE, as in position_embedding=sin.")
    try:
        return name, json.loads(f"[{value.strip('[]()')}]" if "," in value else value.lower())
    except ValueError:
        return name, value
