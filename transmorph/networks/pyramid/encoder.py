"""The pyramid network's single-image encoder: two convolutional levels, and a Swin encoder for the coarser ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from transmorph.networks.layers.conv import ConvBlock, PointwiseConv
from transmorph.networks.layers.normalization import standardize_locally
from transmorph.networks.layers.resizing import downsample, resize_volume
from transmorph.networks.layers.swin import SwinEncoder
from transmorph.networks.options import BackboneOptions
from transmorph.ops.conv import LEAKY_RELU_SLOPE
from transmorph.runtime.precision import upcast_to_float32


class PyramidEncoder(nn.Module):
    """A feature pyramid whose top-down path carries the transformer's long-range context to the fine levels.

    Args:
        options: the Swin encoder's options. Its input is the raw and the standardized channels of one image.
        stem_channels: the channel counts of the two convolutional levels.
        feature_channels: the number of learned output channels at each level, finest first.
        residual_layer_count: the number of residual convolutions at half resolution, after the context is added.
        gated: whether the context multiplies every output channel. It can then invert an edge's polarity, so that
            the features need not depend on the contrast.
    """

    def __init__(
        self,
        options: BackboneOptions,
        stem_channels: tuple[int, ...],
        feature_channels: tuple[int, ...],
        residual_layer_count: int,
        gated: bool,
    ) -> None:
        super().__init__()
        channels = [*stem_channels, *options.stage_channels]
        self.swin = SwinEncoder(options)
        self.stems = nn.ModuleList([ConvBlock(options, options.in_channels, channels[0])])
        self.stems.append(ConvBlock(options, options.in_channels + channels[0], channels[1]))
        self.blend = ConvBlock(options, channels[1], channels[1])
        self.residuals = nn.ModuleList(ConvBlock(options, *[channels[1]] * 2) for _ in range(residual_layer_count))
        # The finest level has too many voxels for more channels, so its context is added to the head's output.
        self.down = nn.ModuleList(map(PointwiseConv, channels[1:], [feature_channels[0], *channels[1:-1]]))
        self.heads = nn.ModuleList(map(PointwiseConv, channels, feature_channels))
        output_channels = [options.in_channels // 2 + count for count in feature_channels if gated]
        self.gates = nn.ModuleList(map(PointwiseConv, [channels[1], *channels[1:]], output_channels))

    def forward(self, image: Tensor, finer_images: Sequence[Tensor] = ()) -> list[Tensor]:
        """Compute the feature pyramid of one image.

        Args:
            image: (B, C, *S), in [0, 1], at the spacing that the network was trained on.
            finer_images: the same image at finer spacings, finest first. Each repeats the finest level's layers, with
                the context of `image`, since the anatomy has its learned size only there.

        Returns:
            The features of each of `finer_images`, and then of each level i of `image`: the standardized image and the
            learned features, concatenated to (B, C + feature_channels[i], *shape), where shape is about S / 2**i.
        """
        levels = [upcast_to_float32(image), *(downsample(image, 2**i) for i in range(1, 1 + len(self.down)))]
        inputs = [_build_input(level) for level in levels[: len(self.heads)]]
        finest = self.stems[0](inputs[0])
        pooled = resize_volume(_average_pool_2x(upcast_to_float32(finest)), levels[1].shape[2:])
        hidden = [finest, self.stems[1](torch.cat((inputs[1], pooled), 1)), *self.swin(inputs[0])]

        features = []
        x: Tensor | None = None
        for i in range(len(levels) - 1, 0, -1):
            shape, coarser = levels[i].shape[2:], x
            x = resize_volume(hidden[i], shape) if i > 1 else hidden[i]
            if coarser is not None:
                x = x + resize_volume(self.down[i](coarser), shape)
                x = self.blend(x) if i == 1 else functional.leaky_relu(x, LEAKY_RELU_SLOPE)
            for layer in self.residuals if i == 1 else ():
                x = x + layer(x)
            if i < len(self.heads):
                features.append(self._assemble_features(i, inputs[i], self.heads[i](x), x))
        context = self.down[0](x)
        for level_input in (inputs[0], *map(_build_input, finer_images[::-1])):
            learned = self.heads[0](finest if level_input is inputs[0] else self.stems[0](level_input))
            learned = learned + resize_volume(context, level_input.shape[2:])
            features.append(self._assemble_features(0, level_input, learned, x))
        return features[::-1]

    def _assemble_features(self, level: int, level_input: Tensor, learned: Tensor, hidden: Tensor | None) -> Tensor:
        features = torch.cat((level_input.chunk(2, 1)[1], learned), 1)
        return features * resize_volume(1 + self.gates[level](hidden), features.shape[2:]) if self.gates else features


def _build_input(image: Tensor) -> Tensor:
    return torch.cat((4 * image - 2, standardize_locally(image, eps=1e-3)), 1)


def _average_pool_2x(x: Tensor) -> Tensor:
    """Average blocks of 2 voxels per axis. PyTorch's average pooling is several times slower on a CPU."""
    for axis in range(2, x.ndim):
        if x.shape[axis] % 2:
            x = torch.cat((x, x.narrow(axis, x.shape[axis] - 1, 1)), axis)
        x = torch.add(*x.unflatten(axis, (-1, 2)).unbind(axis + 1))
    return x / 2 ** (x.ndim - 2)
