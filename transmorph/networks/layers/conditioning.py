"""Conditioning a network on the regularization weight, so that one training run replaces a sweep over that weight."""

import math

import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.losses.regularization import SMOOTHNESS_RANGE
from transmorph.networks.base import Network

_DEFAULT_SMOOTHNESS_PROBABILITY = 0.4  # Most runs use the default, so it gets more than its share of the training.
_HIDDEN_CHANNELS = 16


def resolve_smoothness(smoothness: Tensor | float | None, network: Network, device: torch.device) -> Tensor | None:
    """Convert the `smoothness` argument of a network to a tensor, without synchronizing the device.

    Args:
        smoothness: the factor on the regularization. None is 1, except in training, where it is drawn at random:
            log-uniformly from `SMOOTHNESS_RANGE`, with additional probability on 1.
        network: unless it is `conditioned`, `smoothness` must be None.
        device: the network's device.

    Returns:
        A scalar, or None if the network is not conditioned.
    """
    if not network.conditioned:
        if smoothness is None:
            return None
        raise InputError(f"smoothness={smoothness} needs a network that was trained with conditioned=True. Omit it.")
    if isinstance(smoothness, Tensor):
        return smoothness
    if smoothness is not None or not network.training:
        return torch.full((), 1.0 if smoothness is None else smoothness, device=device)
    (low, high), (position, choice) = map(math.log, SMOOTHNESS_RANGE), torch.rand(2, device=device)
    return ((low + (high - low) * position) * (choice >= _DEFAULT_SMOOTHNESS_PROBABILITY)).exp()


class SmoothnessModulation(nn.Module):
    """Scales and shifts each channel by a learned function of the smoothness. It is initialized as the identity.

    Args:
        channels: the channel count of the features.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(1, _HIDDEN_CHANNELS), nn.Linear(_HIDDEN_CHANNELS, 2 * channels)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, features: Tensor, smoothness: Tensor) -> Tensor:
        """Modulate the features.

        Args:
            features: (B, channels, *S).
            smoothness: a scalar.

        Returns:
            (B, channels, *S), in the dtype of `features`.
        """
        embedding = self.hidden(smoothness.log().view(1, 1).to(self.hidden.weight.dtype)).tanh()
        scale, shift = self.output(embedding).to(features.dtype).view(2, -1, *[1] * (features.ndim - 2))
        return torch.addcmul(shift, features, 1 + scale)
