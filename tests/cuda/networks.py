"""Small configurations of every architecture."""

import torch

from tests.helpers.models import OPTIONAL_PYRAMID_LAYERS, VARIANT_OPTIONS
from transmorph.networks.registry import ARCHITECTURES, create_network

_SMALL_DIMENSIONS = {"depths": [2, 1], "heads": [2, 2], "embed_dim": 8, "head_channels": 4}
SMALL_OPTIONS = VARIANT_OPTIONS | {
    "transmorph-tiny": {"depths": [2, 1], "heads": [2, 2], "head_channels": 4},
    "transmorph-small": _SMALL_DIMENSIONS | {"position_embedding": "sin", "padding": "replicate", "passes": [2, 1]},
    "transmorph-large": _SMALL_DIMENSIONS | {"position_embedding": "learned", "checkpointing": True},
    "pyramid": {"passes": [4, 2, 1], "widths": [4, 4, 4], "layers": [1, 2, 1], "embed_dim": 8, "depths": [2, 1]}
    | OPTIONAL_PYRAMID_LAYERS,
}
ARCHITECTURE_NAMES = list(ARCHITECTURES)


def create_perturbed_network(name, ndim=3, small=True):
    """Add noise to the weights, because a new network's near-zero displacement would hide errors."""
    torch.manual_seed(0)
    network = create_network(name, ndim, **(SMALL_OPTIONS[name] if small else {})).eval()
    for weight in network.parameters():
        weight.data += (0.04 if small else 0.004) * torch.randn_like(weight)
    return network
