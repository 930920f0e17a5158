"""`save_model`, which turns a network from any training loop into a model file."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from transmorph.errors import InputError
from transmorph.io.errors import expand_path
from transmorph.networks.base import Network
from transmorph.networks.checkpoint.card import write_model_card
from transmorph.networks.checkpoint.model import MODEL_FILE_NAME, TrainedModel, has_model_metadata
from transmorph.networks.custom import wrap_network
from transmorph.preprocessing.network_input import NetworkPreprocessor


def save_model(
    network: nn.Module,
    path: str | PathLike[str],
    *,
    spacing: float | Sequence[float] | None = None,
    orientation: str | None = None,
    intensity_range: tuple[float, float] | None = None,
    channel_count: int | None = None,
) -> Path:
    """Save a trained network with the preprocessing that `register` must reproduce.

    Omitted arguments keep the values that a `RegistrationModule` or a result of `load_model` already has.

    Args:
        network: a built-in network, a custom module, or the `RegistrationModule` that trained either.
        path: a `.safetensors` file, or a directory for `model.safetensors` and a model card. A model there is replaced.
        spacing: the voxel size of the training tensors in mm, for each spatial axis or as one number.
        orientation: for each spatial axis of the training tensors, the letter of RASLPI towards which the index
            increases, such as `RAS`; in 2-D, two letters.
        intensity_range: the range that training mapped to [0, 1], as for CT. By default each image's robust range.
        channel_count: the channels per image of a custom module. By default 1.

    Returns:
        The model file.
    """
    if not isinstance(network, nn.Module):
        raise InputError(f"network must be a torch.nn.Module, not a {type(network).__name__}.")
    network, loaded = _unpack_network(network)
    output_path = expand_path(path)
    is_directory = output_path.is_dir() or not output_path.suffix
    if not is_directory and output_path.suffix.lower() != ".safetensors":
        raise InputError(f"{path}: a model file is in safetensors format. End the name in .safetensors.")
    model = _create_model(network, loaded, spacing, orientation, intensity_range, channel_count)
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise InputError(f"{path}: the network's weights are not finite, so its training diverged. Nothing was saved.")
    model_path = output_path / MODEL_FILE_NAME if is_directory else output_path
    model.save(model_path)
    if is_directory:
        write_model_card(model, output_path)
    return model_path


def _unpack_network(module: Any) -> tuple[nn.Module, TrainedModel | None]:
    """Return the network, and the model whose preprocessing and channel count are the defaults, if there is one."""
    if hasattr(module, "training_step") and hasattr(
        module, "create_model"
    ):  # A RegistrationModule, from a layer above.
        if module.preprocessing is not None:
            return module.network, module.create_model({})
        module = module.network
    return module, TrainedModel.load(module) if has_model_metadata(module) else None


def _create_model(
    network: nn.Module,
    loaded: TrainedModel | None,
    spacing: Any,
    orientation: str | None,
    intensity_range: Any,
    channel_count: int | None,
) -> TrainedModel:
    if loaded:
        spacing = loaded.preprocessing.spacing if spacing is None else spacing
        orientation = orientation or loaded.preprocessing.orientation
        intensity_range = loaded.preprocessing.intensity_range if intensity_range is None else intensity_range
    if spacing is None or not isinstance(orientation, str):
        raise InputError(
            "save_model needs the spacing and the orientation of the tensors that the network was trained on, as in "
            f"spacing=(1, 1, 1), orientation='RAS', but got spacing={spacing!r}, orientation={orientation!r}."
        )
    orientation = orientation.strip().upper()
    try:
        spacing = tuple(map(float, [spacing] * len(orientation) if isinstance(spacing, Real | str) else spacing))
        intensity_range = None if intensity_range is None else tuple(map(float, intensity_range))
    except (TypeError, ValueError) as error:
        raise InputError(f"spacing={spacing!r} and intensity_range={intensity_range!r} must be numbers.") from error
    preprocessing = NetworkPreprocessor(spacing, orientation, intensity_range)
    if channel_count is not None and (type(channel_count) is not int or channel_count < 1):
        raise InputError(f"channel_count={channel_count!r} must be a positive integer.")

    known = loaded.network if loaded else network if isinstance(network, Network) else None
    in_channels = 2 * channel_count if channel_count else known.in_channels if known else 2
    if known is not None and (known.ndim, known.in_channels) != (preprocessing.ndim, in_channels):
        raise InputError(
            f"The network takes {known.ndim}-D images of {known.in_channels // 2} channel(s), but the arguments "
            f"describe {preprocessing.ndim}-D images (orientation={orientation!r}) of {in_channels // 2}."
        )
    if loaded and (spacing, orientation) == (loaded.preprocessing.spacing, loaded.preprocessing.orientation):
        preprocessing = replace(loaded.preprocessing, intensity_range=intensity_range)
    # A loaded file's scores and image statistics are omitted, because they do not describe further training.
    return TrainedModel(wrap_network(network, preprocessing.ndim, in_channels), preprocessing)
