"""Export of a trained model to ONNX, for one input shape."""

import math
from numbers import Integral
from typing import Any

from torch import nn

from transmorph.errors import InputError
from transmorph.io.atomic import check_output_file
from transmorph.io.errors import PathName, expand_path
from transmorph.io.images import ImageSource, read_grid
from transmorph.networks.checkpoint.model import TrainedModel, load_model
from transmorph.networks.checkpoint.onnx_export import OPSET, write_onnx
from transmorph.preprocessing.network_input import MAX_NETWORK_VOXELS
from transmorph.workflows.convert.weights import ConversionSettings, parse_settings


def convert_onnx(
    source: PathName,
    output_path: PathName,
    fixed: ImageSource,
    settings: ConversionSettings,
    network: nn.Module | str | None,
    overwrite: bool,
) -> str:
    """Export a model as an ONNX file.

    Args:
        source: a model name, file or run directory, as `register` accepts.
        output_path: the .onnx file.
        fixed: an image that determines the input shape, or None.
        settings: `shape` in voxels, and `overlap`, which adds the overlap mask as an input.
        network: the module or the class of a custom network, or None.
        overwrite: whether an existing file may be replaced.

    Returns:
        A one-line description of the exported model.
    """
    options = parse_settings(settings)
    shape, overlap = options.pop("shape", None), options.pop("overlap", False)
    if options:
        raise InputError(f"Unknown setting {next(iter(options))!r} for ONNX. Choose from shape, overlap.")
    if not isinstance(overlap, bool):
        raise InputError(f"The setting overlap must be true or false, not {overlap!r}.")
    if shape is not None and fixed is not None:
        raise InputError("--fixed and the setting shape both give the size. Omit one of them.")
    check_output_file(output_path, overwrite, [source])
    model = TrainedModel.load(load_model(source, network))
    input_shape, preprocessing = _resolve_input_shape(model, shape, fixed), model.preprocessing
    write_onnx(model, expand_path(output_path), input_shape, overlap)
    return (
        f"{model.network.architecture}, opset {OPSET}, for {'x'.join(map(str, input_shape))} voxels of "
        f"{'x'.join(f'{size:g}' for size in preprocessing.spacing)} mm, {preprocessing.orientation}"
    )


def _resolve_input_shape(model: TrainedModel, shape: Any, fixed: ImageSource) -> tuple[int, ...]:
    """Return the shape that covers `fixed`, or else `shape`, or else the shape of the training images."""
    preprocessing = model.preprocessing
    if fixed is not None:
        grid = read_grid(fixed)
        if grid.ndim != preprocessing.ndim:
            raise InputError(f"{fixed} is {grid.ndim}-D, but the model is {preprocessing.ndim}-D. Give another image.")
        return preprocessing.compute_network_grid(grid, str(fixed)).shape[-preprocessing.ndim :]
    example = f"--set shape={','.join(['96'] * preprocessing.ndim)}"
    if shape is None and (shape := preprocessing.frame or model.training.get("median_shape")) is None:
        raise InputError(f"The model does not record the size of its images. Give --fixed IMAGE, or {example}.")
    lengths = tuple(shape) if isinstance(shape, list | tuple) else ()
    is_valid = all(isinstance(length, Integral) and int(length) > 1 for length in lengths)
    if len(lengths) != preprocessing.ndim or not is_valid or math.prod(lengths) > MAX_NETWORK_VOXELS:
        raise InputError(
            f"shape={shape} must be {preprocessing.ndim} integers above 1, as in {example}, with at most "
            f"{MAX_NETWORK_VOXELS} voxels in total."
        )
    return tuple(map(int, lengths))
