"""A custom network and a custom loss. experiment/own.yaml trains the network with the loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class TwoScales(nn.Module):
    """A network with two convolutions at half resolution and two at full resolution.

    Args:
        ndim: the number of spatial dimensions, 2 or 3.
        width: the number of hidden channels.
    """

    def __init__(self, ndim: int = 3, width: int = 16) -> None:
        super().__init__()
        conv = nn.Conv2d if ndim == 2 else nn.Conv3d
        self.coarse = nn.Sequential(
            conv(2, width, 3, stride=2, padding=1), nn.LeakyReLU(), conv(width, width, 3, padding=1), nn.LeakyReLU()
        )
        self.fine = nn.Sequential(conv(width + 2, width, 3, padding=1), nn.LeakyReLU(), conv(width, ndim, 3, padding=1))

    def forward(self, fixed: Tensor, moving: Tensor) -> Tensor:
        """Map two images (B, 1, *spatial) in [0, 1] to a displacement (B, ndim, *spatial) in voxels."""
        pair = torch.cat((fixed, moving), 1)
        context = functional.interpolate(self.coarse(pair), pair.shape[2:])
        return self.fine(torch.cat((pair, context), 1))


class Huber(nn.Module):
    """The Huber loss of the intensity differences.

    Args:
        delta: the difference above which the loss is linear instead of quadratic.
    """

    def __init__(self, delta: float = 0.1) -> None:
        super().__init__()
        self.delta = delta

    def forward(self, fixed: Tensor, warped: Tensor, mask: Tensor | None = None) -> Tensor:
        errors = functional.huber_loss(warped, fixed, reduction="none", delta=self.delta)
        return (errors if mask is None else errors * mask).mean()
