"""The convolutional decoder."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from transmorph.networks.layers.conditioning import SmoothnessModulation
from transmorph.networks.layers.conv import ConvBlock
from transmorph.networks.options import BackboneOptions
from transmorph.ops.conv import downsample_2x


class UpBlock(nn.Module):
    """Upsamples by 2, concatenates a skip connection and applies two `ConvBlock`s.

    Args:
        options: the backbone's options.
        in_channels: the channel count of the coarse input.
        skip_channels: the channel count of the skip connection; 0 for none.
        out_channels: the output channel count.
        has_image_skip: compute the skip connection from the images, at a level where the encoder has no stage.
    """

    def __init__(
        self, options: BackboneOptions, in_channels: int, skip_channels: int, out_channels: int, has_image_skip: bool
    ) -> None:
        super().__init__()
        self.skip = ConvBlock(options, options.in_channels, skip_channels) if skip_channels and has_image_skip else None
        self.dropout = (nn.Dropout3d if options.ndim == 3 else nn.Dropout2d)(options.dropout)
        self.join = ConvBlock(options, in_channels + skip_channels, out_channels)
        self.refine = ConvBlock(options, out_channels, out_channels)

    def forward(self, x: Tensor, skip: Tensor | None, output_shape: Sequence[int]) -> Tensor:
        """Decode one level.

        Args:
            x: (B, in_channels, *ceil(output_shape / 2)).
            skip: the encoder's features or the images at `output_shape`, or None.
            output_shape: the spatial shape of the output.

        Returns:
            (B, out_channels, *output_shape).
        """
        if self.skip is not None:
            skip = self.dropout(self.skip(skip))
        return self.refine(self.join(skip, x, output_shape, inplace=self.skip is not None), inplace=True)


class ConvDecoder(nn.Module):
    """A U-Net decoder whose level n has the shape ceil(S / 2**n). It crops after upsampling, so S can be any shape.

    Args:
        options: the backbone's options.
        omit_last_block: stop one level early, for a caller that supplies the last block.
        stage_channels: the channel count of each encoder stage, if it is not the Swin encoder's.
    """

    def __init__(
        self, options: BackboneOptions, omit_last_block: bool = False, stage_channels: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.options = options
        self.image_level_count = options.patch_size.bit_length() - 1
        image_channels = [max(options.embed_dim >> n, 1) for n in range(self.image_level_count - 1, 0, -1)]
        channels = [options.head_channels, *image_channels, *(stage_channels or options.stage_channels)]
        self.levels = range(len(channels) - 2, options.half_resolution + omit_last_block - 1, -1)
        self.blocks = nn.ModuleList()
        self.out_channels = channels[-1]
        for level in self.levels:
            is_image_level = level < self.image_level_count
            has_skip = options.conv_skips if is_image_level else options.transformer_skips
            out_channels = options.head_channels if level == options.half_resolution else channels[level]
            skip_channels = channels[level] if has_skip else 0
            self.blocks.append(UpBlock(options, self.out_channels, skip_channels, out_channels, is_image_level))
            self.out_channels = out_channels

    def add_modulations(self) -> None:
        """Add a `SmoothnessModulation` after each block, so that `forward` takes `smoothness`."""
        blocks: Any = self.blocks
        self.modulations = nn.ModuleList(SmoothnessModulation(len(block.refine.weight)) for block in blocks)

    def forward(self, images: Tensor, encoder_features: list[Tensor], smoothness: Tensor | None = None) -> Tensor:
        """Decode the encoder's features.

        Args:
            images: the encoder's input, (B, in_channels, *S).
            encoder_features: the output of each encoder stage, finest first.
            smoothness: a scalar after `add_modulations`, and otherwise None.

        Returns:
            (B, out_channels, *S). `half_resolution` and `omit_last_block` each halve the resolution.
        """
        skips: list[Tensor | None] = [images if self.options.conv_skips else None]
        while len(skips) < self.image_level_count:
            skips.append(None if skips[-1] is None else downsample_2x(skips[-1], self.options.padding))
        skips += [features if self.options.transformer_skips else None for features in encoder_features]
        x = encoder_features[-1]
        for index, (level, block) in enumerate(zip(self.levels, self.blocks, strict=True)):
            x = block(x, skips[level], [-(-length // 2**level) for length in images.shape[2:]])
            if smoothness is not None:
                x = self.modulations[index](x, smoothness)
        return x
