"""The initial network of a run: a new built-in network, a custom module, or a pretrained model."""

import inspect
from typing import Any

from torch import nn

from transmorph.errors import InputError
from transmorph.networks.base import Network
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.custom import wrap_network
from transmorph.networks.registry import create_network, get_option_names
from transmorph.training.config import TrainConfig
from transmorph.training.instantiation import instantiate_target


def create_initial_network(config: TrainConfig, ndim: int) -> tuple[Network, TrainedModel | None]:
    """Create the network that a run starts from.

    Args:
        config: The run's options.
        ndim: The dimensionality of the images, 2 or 3.

    Returns:
        The network in training mode, and the pretrained model if `init` is set.
    """
    custom_network = instantiate_custom_network(config.network, ndim) if "_target_" in config.network else None
    in_channels = 2 * (config.data.channels or 1)
    if config.init:
        model = TrainedModel.load(config.init, custom_network)
        return _prepare_fine_tuning(model.network, config, ndim, rebuild=custom_network is None).train(), model
    if custom_network is None:
        options: dict[str, Any] = (
            config.network | {"ndim": ndim} | ({"in_channels": in_channels} if in_channels > 2 else {})
        )
        return create_network(**options), None
    return wrap_network(custom_network, ndim, in_channels).train(), None


def _prepare_fine_tuning(network: Network, config: TrainConfig, ndim: int, rebuild: bool) -> Network:
    channel_count = config.data.channels or 1
    if (network.ndim, network.in_channels) != (ndim, 2 * channel_count):
        raise InputError(
            f"{config.init}: the model takes {network.ndim}-D images of {network.in_channels // 2} channel(s), "
            f"but these images are {ndim}-D with {channel_count}. Choose another init, or omit it."
        )
    if not rebuild:
        return network
    # These arguments do not affect the weights' shapes, so the run's values replace the file's.
    overrides = {"checkpointing": config.network.get("checkpointing", False), "diffusion": config.loss.diffusion}
    arguments = {name: overrides.get(name, value) for name, value in network.arguments.items()}
    new_network = create_network(network.architecture, **arguments)
    new_network.load_state_dict(network.state_dict())
    return new_network


def instantiate_custom_network(config: dict[str, Any], ndim: int) -> nn.Module:
    """Instantiate a user's module.

    Args:
        config: `_target_`, its arguments, and optionally `size_multiple`, which sets the attribute of that name.
        ndim: Passed to the constructor if that has a parameter of this name.

    Returns:
        The module.
    """
    parameters = inspect.signature(instantiate_target("network", config, _partial_=True).func).parameters
    # When `_target_` is added on the command line, the recipe's built-in network and its options are left over.
    recipe_options = get_option_names(config.get("name"))
    ignored = {"name", "checkpointing", "size_multiple", *recipe_options} - set(parameters)
    ignored |= {"name"} if recipe_options else set()
    options = {key: value for key, value in config.items() if key not in ignored}
    network = instantiate_target("network", options | ({"ndim": ndim} if "ndim" in parameters else {}))
    if not isinstance(network, nn.Module) or next(network.parameters(), None) is None:
        raise InputError(f"network: {config['_target_']} is not a torch.nn.Module with weights. Name such a class.")
    if "size_multiple" in config:
        network.size_multiple = config["size_multiple"]
    return network
