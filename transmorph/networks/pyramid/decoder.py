"""One level of the pyramid network's decoder, which estimates a small velocity from two warped feature maps.

Swapping the images must negate the velocity. Every feature map is therefore either odd (the swap negates it) or even
(the swap leaves it unchanged), and the layers preserve both parities, at the cost of an ordinary ConvNet.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from transmorph.networks.layers.conditioning import SmoothnessModulation
from transmorph.networks.layers.conv import ConvLayer, PointwiseConv
from transmorph.networks.layers.resizing import downsample, resize_volume
from transmorph.networks.options import BackboneOptions
from transmorph.ops.filter import apply_separable_filter, compute_gaussian_taps
from transmorph.ops.matching import compute_matching_maps
from transmorph.ops.warp import view_as_volume
from transmorph.runtime.precision import upcast_to_float32

_GRADIENT_EPS = 0.02  # The squared feature gradient below which a residual does not determine a direction.
_INITIAL_GATES = (1.0, 0.3, 2.0)  # The weights of the fine step, the Laplacian and the smoothed step.


class SwapEquivariantLayer(nn.Module):
    """A convolution and ReLU that map odd and even features to odd and even features.

    Args:
        options: supplies `ndim` and `padding`.
        odd_channels: the channel count of the odd input.
        even_channels: the channel count of the even input.
        out_channels: the channel count of each output.
    """

    def __init__(self, options: BackboneOptions, odd_channels: int, even_channels: int, out_channels: int) -> None:
        super().__init__()
        self.odd = ConvLayer(options, odd_channels, out_channels, bias=False)
        self.even = ConvLayer(options, even_channels, out_channels)

    def forward(self, odd: Tensor, even: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the layer.

        Args:
            odd: (B, odd_channels, *S), negated by a swap of the images.
            even: (B, even_channels, *S), unchanged by the swap.

        Returns:
            The odd and the even output, each (B, out_channels, *S).
        """
        odd, even = self.odd(odd), self.even(even)
        unswapped, swapped = functional.relu(even + odd, inplace=True), functional.relu(even - odd, inplace=True)
        return unswapped - swapped, unswapped + swapped


class VelocityEstimator(nn.Module):
    """A ConvNet at half the level's resolution. Fine detail comes from a demons step that the ConvNet gates.

    Args:
        options: supplies `ndim` and `padding`.
        feature_channels: the channel count of each image's features.
        hidden_channels: the channel count of the odd and of the even hidden features.
        layer_count: the number of `SwapEquivariantLayer`s.
        conditioned: whether the smoothness modulates the even features of each layer.
    """

    def __init__(
        self, options: BackboneOptions, feature_channels: int, hidden_channels: int, layer_count: int, conditioned: bool
    ) -> None:
        super().__init__()
        self.ndim, self.feature_channels = options.ndim, feature_channels
        inputs = [(4 * self.ndim, 2 + feature_channels), *[(hidden_channels, hidden_channels)] * (layer_count - 1)]
        self.layers = nn.ModuleList(SwapEquivariantLayer(options, odd, even, hidden_channels) for odd, even in inputs)
        self.modulations = nn.ModuleList(SmoothnessModulation(hidden_channels) for _ in inputs if conditioned)
        self.velocity = ConvLayer(options, hidden_channels, self.ndim, bias=False)
        self.gates = PointwiseConv(hidden_channels, len(_INITIAL_GATES))
        with torch.no_grad():
            self.velocity.weight.mul_(0.1)
            self.gates.weight.mul_(0.1)
            self.gates.bias.copy_(torch.tensor(_INITIAL_GATES))

    def forward(
        self,
        fixed: Tensor,
        moving: Tensor,
        overlap: Tensor | None,
        displacement: Tensor,
        previous: Tensor | None,
        smoothness: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Estimate the velocity of one pass.

        Args:
            fixed: (B, feature_channels, *S), the fixed image's features, warped to the midpoint space. Any further
                channels are matched too, but are no input of the ConvNet.
            moving: the same for the moving image.
            overlap: (B, 1, *S), 0 where either image has no data.
            displacement: (B, ndim, *S), the moving image's sampling positions minus the fixed image's, in voxels.
            previous: the second output of the previous pass at this level, or None in the first pass.
            smoothness: a scalar if the estimator is conditioned, and otherwise None.

        Returns:
            The velocity (B, ndim, *S) in this level's voxels, and `displacement` downsampled by 2.
        """
        shape = fixed.shape[2:]
        maps = compute_matching_maps(view_as_volume(fixed), view_as_volume(moving))
        maps = maps[:, 3 - self.ndim :].view(len(fixed), -1, *shape)
        maps = _smooth_maps(maps if overlap is None else maps * overlap, sigma=0.7)
        fine_step, laplacian = _compute_demons_step(maps), _compute_laplacian(displacement)

        coarse_maps, current = downsample(maps, 2), downsample(displacement, 2)
        smoothed_step = _compute_demons_step(_smooth_maps(coarse_maps, sigma=1.0))
        momentum = torch.zeros_like(current) if previous is None else current - previous
        odd = torch.cat(
            (4 * _compute_demons_step(coarse_maps), 8 * smoothed_step, 2 * _compute_laplacian(current), momentum), 1
        )
        mean_features = downsample(fixed[:, : self.feature_channels] + moving[:, : self.feature_channels], 2) / 2
        even = torch.cat(((coarse_maps[:, -2:] + _GRADIENT_EPS).log() / 2, mean_features), 1)
        for index, layer in enumerate(self.layers):
            odd, even = layer(odd, even)
            if smoothness is not None:
                even = self.modulations[index](even, smoothness)
        gates, smoothed_gate = self.gates(even).split(2, 1)
        velocity = resize_volume(upcast_to_float32(self.velocity(odd)) + smoothed_gate * smoothed_step, shape)
        fine_gate, laplacian_gate = resize_volume(gates, shape).split(1, 1)
        return velocity.addcmul(fine_gate, fine_step).addcmul(laplacian_gate, laplacian), current


def _compute_demons_step(maps: Tensor) -> Tensor:
    """Compute the offset that best aligns the features, damped where their gradient is small or the residual large."""
    force, squared_gradient, squared_residual = maps.split((maps.shape[1] - 2, 1, 1), 1)
    return force / (squared_gradient.add(squared_residual, alpha=0.25) + _GRADIENT_EPS)


def _smooth_maps(maps: Tensor, sigma: float) -> Tensor:
    return apply_separable_filter(view_as_volume(maps), [compute_gaussian_taps(sigma)] * 3, "zeros").view(maps.shape)


def _compute_laplacian(field: Tensor) -> Tensor:
    """Approximate the Laplacian, up to a factor, by the local Gaussian mean minus the field."""
    return _smooth_maps(field, sigma=0.8) / _smooth_maps(torch.ones_like(field[:1, :1]), sigma=0.8) - field
