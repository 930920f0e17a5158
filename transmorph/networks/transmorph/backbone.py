"""TransMorph's backbone: a Swin or timm encoder, a convolutional decoder and a head that predicts a vector field."""

from dataclasses import replace

from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.networks.layers.conv import FieldHead
from transmorph.networks.layers.decoder import ConvDecoder
from transmorph.networks.layers.swin import SwinEncoder
from transmorph.networks.layers.timm_encoder import TimmEncoder
from transmorph.networks.options import BackboneOptions
from transmorph.ops.conv import upsample_2x


class Backbone(nn.Module):
    """Maps concatenated images of any shape to a vector field.

    Args:
        options: the backbone's options.
        head_in_channels: the head's input channel count, for a network that inserts layers after `features`.
    """

    def __init__(self, options: BackboneOptions, head_in_channels: int | None = None) -> None:
        super().__init__()
        self.options = options
        self.encoder = encoder = SwinEncoder(options) if options.encoder == "swin" else TimmEncoder(options)
        if isinstance(encoder, TimmEncoder):
            decoder_options = replace(options, patch_size=encoder.strides[0])
            self.decoder = ConvDecoder(decoder_options, stage_channels=encoder.stage_channels)
        else:
            self.decoder = ConvDecoder(options)
        self.head = FieldHead(options, head_in_channels or self.decoder.out_channels)

    def features(self, x: Tensor, smoothness: Tensor | None = None) -> Tensor:
        """Compute the head's input.

        Args:
            x: (B, in_channels, *S).
            smoothness: a scalar if the decoder has modulations, and otherwise None.

        Returns:
            (B, decoder.out_channels, *S), or of spatial shape ceil(S / 2) with `half_resolution`.
        """
        ndim, channels = self.options.ndim, self.options.in_channels
        if x.ndim != ndim + 2 or x.shape[1] != channels or 0 in x.shape:
            raise InputError(f"the backbone takes (batch, {channels}, {ndim} spatial axes), but got {tuple(x.shape)}.")
        return self.decoder(x, self.encoder(x), smoothness)

    def forward(self, x: Tensor, smoothness: Tensor | None = None) -> Tensor:
        """Predict the vector field.

        Args:
            x: (B, in_channels, *S).
            smoothness: a scalar if the decoder has modulations, and otherwise None.

        Returns:
            (B, ndim, *S), in the weights' dtype, also under autocast.
        """
        field = self.head.predict_field(self.features(x, smoothness))
        return upsample_2x(field, x.shape[2:]) if self.options.half_resolution else field
