"""A U-Net in the style of VoxelMorph, as a baseline without attention."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from transmorph.networks.base import Prediction
from transmorph.networks.layers.conv import ConvBlock, FieldHead
from transmorph.networks.multipass import MultipassNetwork, PassInput, PassOptions
from transmorph.networks.options import BackboneOptions, NetworkOptions
from transmorph.ops.conv import downsample_2x, upsample_2x


@dataclass(frozen=True)
class UNetOptions(NetworkOptions):
    """The options of `VoxelMorph`. Those not listed here are as in `BackboneOptions`.

    Attributes:
        encoder_channels: the output channels of each encoder level, finest first.
        decoder_channels: the output channels of each decoder layer, coarsest first. Layers beyond the number of
            levels run at the finest resolution.
    """

    ndim: int = 3
    in_channels: int = 2
    encoder_channels: tuple[int, ...] = (16, 32, 32, 32)
    decoder_channels: tuple[int, ...] = (32, 32, 32, 32, 32, 16, 16)
    half_resolution: bool = False
    norm: str = "none"
    checkpointing: bool = False

    def __post_init__(self) -> None:
        self.require_positive_ints("encoder_channels", "decoder_channels")
        is_longer = len(self.decoder_channels) > len(self.encoder_channels)
        self.require_condition("decoder_channels", is_longer, "a longer list than encoder_channels")
        self.to_backbone_options()  # Validates the remaining options.

    def to_backbone_options(self) -> BackboneOptions:
        """Extract the options of the convolution layers.

        Returns:
            The options that `ConvBlock` and `FieldHead` take.
        """
        names = ("ndim", "in_channels", "half_resolution", "norm", "checkpointing")
        return BackboneOptions(**{name: getattr(self, name) for name in names})


class VoxelMorph(MultipassNetwork):
    """A U-Net that predicts a displacement field.

    Args:
        architecture: the name in the registry.
        options: the U-Net's options.
        pass_options: the coarse-to-fine schedule and the input channels.
    """

    option_groups = (UNetOptions, PassOptions)

    def __init__(self, architecture: str, options: UNetOptions, pass_options: PassOptions) -> None:
        super().__init__(architecture, options, pass_options)
        self.options, conv_options = options, options.to_backbone_options()
        encoder_channels = (self.backbone_channels, *options.encoder_channels, options.decoder_channels[0])
        self.down = nn.ModuleList(ConvBlock(conv_options, *channels) for channels in pairwise(encoder_channels))
        self.up, skip_channels = nn.ModuleList(), reversed(options.encoder_channels)
        for in_channels, out_channels in pairwise(options.decoder_channels):
            self.up.append(ConvBlock(conv_options, in_channels + next(skip_channels, 0), out_channels))
        self.head = FieldHead(conv_options, options.decoder_channels[-1])

    def _run_pass(self, level: PassInput, previous: Prediction | None) -> Prediction:
        displacement = level.get_initial_displacement(previous)
        network_input = self._build_input(level, displacement)
        if self.options.half_resolution:
            update = upsample_2x(self._predict_field(downsample_2x(network_input, "zeros")), level.shape)
        else:
            update = self._predict_field(network_input)
        return Prediction(level.compose_update(displacement, update))

    def _predict_field(self, x: Tensor) -> Tensor:
        max_pool = functional.max_pool3d if self.ndim == 3 else functional.max_pool2d
        skips: list[Tensor] = []
        for block in self.down:
            x = block(max_pool(x, [min(length, 2) for length in x.shape[2:]], ceil_mode=True) if skips else x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = block(skip := skips.pop(), x, skip.shape[2:]) if skips else block(x)
        return self.head.predict_field(x)
