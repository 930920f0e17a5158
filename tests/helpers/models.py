"""Small untrained models whose weights are perturbed to predict a non-zero displacement."""

import torch

from tests.helpers.training import TINY_NETWORK_OPTIONS
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.registry import create_network
from transmorph.preprocessing.network_input import NetworkPreprocessor

_UNET_OPTIONS = {"encoder_channels": [6, 8], "decoder_channels": [8, 8, 6, 6]}
# Small options for each variant.
VARIANT_OPTIONS = {
    "transmorph": TINY_NETWORK_OPTIONS,
    "half": TINY_NETWORK_OPTIONS,
    "diff": TINY_NETWORK_OPTIONS,
    "bspline": TINY_NETWORK_OPTIONS | {"control_channels": [6]},
    "bayes": TINY_NETWORK_OPTIONS | {"samples": 4},
    "tvf": TINY_NETWORK_OPTIONS | {"time_steps": 2},
    "affine": TINY_NETWORK_OPTIONS,
    "voxelmorph": _UNET_OPTIONS | {name: TINY_NETWORK_OPTIONS[name] for name in ("half_resolution", "passes", "cues")},
}
OPTIONAL_PYRAMID_LAYERS = {"residual_layers": 1, "gated": True, "multimodal": True, "conditioned": True}
PYRAMID_OPTIONS = {
    "passes": [2, 1],
    "features": [1, 1],
    "widths": [2, 2],
    "layers": [1, 1],
    "depths": [1],
    "heads": [1],
}


def create_perturbed_network(ndim=3, name="transmorph", **options):
    """Create a network with noise on its weights. A new network's near-zero displacement would mask errors."""
    torch.manual_seed(0)
    network = create_network(name, ndim, **(VARIANT_OPTIONS.get(name, {}) | options)).eval()
    for weight in network.parameters():
        weight.data += 0.04 * torch.randn_like(weight)
    return network


def create_perturbed_model(ndim=3, name="transmorph", **options):
    """Create a perturbed network with preprocessing at 4 mm spacing."""
    preprocessing = NetworkPreprocessor((4.0,) * ndim, "RAS"[:ndim])
    return TrainedModel(create_perturbed_network(ndim, name, **options), preprocessing, {"scans": 2})
