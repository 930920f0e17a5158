"""TransMorph-TVF: a time-varying velocity field, with one encoding and a small decoder per time step."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from transmorph.networks.base import Prediction
from transmorph.networks.layers.conv import FieldHead
from transmorph.networks.layers.decoder import ConvDecoder, UpBlock
from transmorph.networks.layers.swin import SwinEncoder
from transmorph.networks.multipass import MultipassNetwork, PassInput, PassOptions
from transmorph.networks.options import BackboneOptions, NetworkOptions
from transmorph.ops.conv import downsample_2x, upsample_2x


@dataclass(frozen=True)
class TVFOptions(NetworkOptions):
    """The options of `TransMorphTVF`.

    Attributes:
        time_steps: the number of updates that each pass composes.
    """

    time_steps: int = 7

    def __post_init__(self) -> None:
        self.require_positive_int("time_steps")


class TimeStepDecoder(nn.Module):
    """The last decoder block and the head of one time step.

    Args:
        options: the backbone's options.
        in_channels: the channel count of the shared decoder's features.
    """

    def __init__(self, options: BackboneOptions, in_channels: int) -> None:
        super().__init__()
        self.options, skip_channels = options, max(options.embed_dim // 2, 1)
        self.block = UpBlock(options, in_channels, skip_channels, options.head_channels, has_image_skip=True)
        self.head = FieldHead(options, options.head_channels)

    def forward(self, features: Tensor, network_input: Tensor) -> Tensor:
        """Predict this time step's update.

        Args:
            features: the output of the shared decoder.
            network_input: (B, C, *S), the pair warped by the current displacement; it is the skip connection.

        Returns:
            (B, ndim, *S), in voxels.
        """
        skip = downsample_2x(network_input, self.options.padding) if self.options.half_resolution else network_input
        field = self.head.predict_field(self.block(features, skip, skip.shape[2:]))
        return upsample_2x(field, network_input.shape[2:]) if self.options.half_resolution else field


class TransMorphTVF(MultipassNetwork):
    """Encodes the pair once per pass, and composes one update per time step.

    Args:
        architecture: the name in the registry.
        options: the backbone's options.
        pass_options: the coarse-to-fine schedule and the input channels.
        tvf_options: the number of time steps.
    """

    option_groups = (BackboneOptions, PassOptions, TVFOptions)

    def __init__(
        self, architecture: str, options: BackboneOptions, pass_options: PassOptions, tvf_options: TVFOptions
    ) -> None:
        super().__init__(architecture, options, pass_options, tvf_options)
        is_valid = options.patch_size > 2 or not options.half_resolution
        options.require_condition("patch_size", is_valid, "at least 4 with half_resolution=True")
        self.options, options = options, replace(options, in_channels=self.backbone_channels)
        self.encoder, self.decoder = SwinEncoder(options), ConvDecoder(options, omit_last_block=True)
        channels = self.decoder.out_channels
        self.steps = nn.ModuleList(TimeStepDecoder(options, channels) for _ in range(tvf_options.time_steps))

    def _run_pass(self, level: PassInput, previous: Prediction | None) -> Prediction:
        displacement = level.get_initial_displacement(previous)
        network_input = self._build_input(level, displacement)
        features, (first_step, *later_steps) = self.decoder(network_input, self.encoder(network_input)), self.steps
        displacement = level.compose_update(displacement, first_step(features, network_input))
        for step in later_steps:
            displacement = level.compose_update(displacement, step(features, self._build_input(level, displacement)))
        return Prediction(displacement)
