"""The registry of network architectures."""

from dataclasses import fields
from typing import Any

from transmorph.errors import InputError
from transmorph.networks.affine import AffineNetwork
from transmorph.networks.base import Network
from transmorph.networks.baselines import MonaiNetwork, MonaiRegUNet, MonaiVoxelMorph
from transmorph.networks.multipass import MultipassNetwork
from transmorph.networks.pyramid.network import PyramidNetwork
from transmorph.networks.transmorph.bayes import TransMorphBayes
from transmorph.networks.transmorph.bspline import TransMorphBSpline
from transmorph.networks.transmorph.diff import TransMorphDiff
from transmorph.networks.transmorph.network import TransMorph
from transmorph.networks.transmorph.tvf import TransMorphTVF
from transmorph.networks.voxelmorph import VoxelMorph

# By name: the class, and the options in which the paper's network differs from the class's defaults.
ARCHITECTURES: dict[str, tuple[type[MultipassNetwork | PyramidNetwork], dict[str, Any]]] = {
    "transmorph": (TransMorph, {}),
    "transmorph-tiny": (TransMorph, {"embed_dim": 6, "heads": (2, 2, 4, 4)}),
    "transmorph-small": (TransMorph, {"embed_dim": 48, "heads": (4, 4, 4, 4)}),
    "transmorph-large": (TransMorph, {"embed_dim": 128, "depths": (2, 2, 12, 2), "heads": (4, 4, 8, 16)}),
    "half": (TransMorph, {"half_resolution": True}),
    "diff": (TransMorphDiff, {"half_resolution": True}),
    "bspline": (TransMorphBSpline, {"half_resolution": True, "head_channels": 48}),
    "bayes": (TransMorphBayes, {"dropout": 0.15}),
    "tvf": (TransMorphTVF, {"depths": (4, 4, 5), "heads": (8, 8, 8), "window": 3, "passes": (2,)}),
    "affine": (AffineNetwork, {}),
    "voxelmorph": (VoxelMorph, {}),
    "pyramid": (PyramidNetwork, {}),
}
# They need the extra `monai`.
BASELINES: dict[str, tuple[type[MonaiNetwork], dict[str, Any]]] = {
    "monai-voxelmorph": (MonaiVoxelMorph, {}),
    "monai-regunet": (MonaiRegUNet, {}),
}
_REGISTRY: dict[str, tuple[Any, dict[str, Any]]] = {**ARCHITECTURES, **BASELINES}


def is_registered(network: Network) -> bool:
    """Check whether `create_network` can rebuild a network.

    Args:
        network: any network.

    Returns:
        False for a custom network, and for a subclass that only inherits a registered name.
    """
    name = getattr(network, "architecture", None)
    return name in _REGISTRY and type(network) is _REGISTRY[name][0]


def get_option_names(name: object) -> list[str]:
    """List the options of an architecture.

    Args:
        name: the architecture's name.

    Returns:
        The keyword arguments that `create_network` accepts for it; none if the name is unknown.
    """
    groups = _REGISTRY[name][0].option_groups if isinstance(name, str) and name in _REGISTRY else ()
    return [field.name for group in groups for field in fields(group)]


def create_network(name: str, ndim: int = 3, **options: Any) -> Network:
    """Create an untrained network.

    Args:
        name: the architecture, such as `transmorph` or `pyramid`.
        ndim: the number of spatial axes, 2 or 3.
        options: overrides of the architecture's default options.

    Returns:
        The network, in training mode.
    """
    if name not in _REGISTRY:
        raise InputError(f"unknown network {name!r}. Choose from: {', '.join(_REGISTRY)}.")
    network_class, preset = _REGISTRY[name]
    options = preset | options | {"ndim": ndim}
    group_keys = {group: [field.name for field in fields(group)] for group in network_class.option_groups}
    valid = get_option_names(name)
    if unknown := sorted(set(options) - set(valid)):
        owners = [other for other in _REGISTRY if set(unknown) <= set(get_option_names(other))]
        remedy = f"Use one of the networks {', '.join(owners)}, or choose" if owners else "Choose"
        raise InputError(f"unknown network option {', '.join(unknown)} for {name}. {remedy} from: {', '.join(valid)}.")
    groups: Any = (group(**{key: options[key] for key in keys if key in options}) for group, keys in group_keys.items())
    return network_class(name, *groups)
