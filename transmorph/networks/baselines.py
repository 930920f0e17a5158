"""MONAI's VoxelMorph and RegUNet, as baselines. MONAI is imported only when one is created."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from transmorph.errors import require_monai
from transmorph.networks.base import Network, Prediction, restrict_to_plane
from transmorph.networks.layers.padding import crop_to_shape, pad_to_multiple
from transmorph.networks.options import MAX_INTEGRATION_STEPS, NetworkOptions

_MAX_DEPTH = 8  # The number of downsampling steps.


@dataclass(frozen=True)
class _BaselineOptions(NetworkOptions):
    ndim: int = 3
    in_channels: int = 2

    def __post_init__(self) -> None:
        self.require_choice("ndim", (2, 3))
        self.require_positive_int("in_channels")


@dataclass(frozen=True)
class MonaiVoxelMorphOptions(_BaselineOptions):
    """The arguments of MONAI's `VoxelMorphUNet` and `VoxelMorph`, with MONAI's defaults.

    Attributes:
        channels: for each level, the channel counts of its encoder and its decoder.
        unet_out_channels: the U-Net's output channel count.
        final_conv_channels: the channel counts of the convolutions after the U-Net.
        integration_steps: the squarings that integrate the velocity field; 0 predicts the displacement directly.
    """

    channels: tuple[int, ...] = (16, 32, 32, 32, 32, 32)
    unet_out_channels: int = 32
    final_conv_channels: tuple[int, ...] = (16, 16)
    integration_steps: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive_ints("channels", "final_conv_channels")
        self.require_positive_int("unet_out_channels")
        is_paired = len(self.channels) % 2 == 0 and len(self.channels) <= 2 * _MAX_DEPTH
        self.require_condition("channels", is_paired, f"two numbers for each of at most {_MAX_DEPTH} levels")
        self.require_choice("integration_steps", tuple(range(MAX_INTEGRATION_STEPS + 1)))


@dataclass(frozen=True)
class MonaiRegUNetOptions(_BaselineOptions):
    """The arguments of MONAI's `RegUNet`.

    Attributes:
        num_channel_initial: the channel count at full resolution; each level doubles it.
        depth: the number of downsampling steps.
    """

    num_channel_initial: int = 16
    depth: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive_int("num_channel_initial")
        self.require_choice("depth", tuple(range(1, _MAX_DEPTH + 1)))


class MonaiNetwork(Network):
    """The base class of the baselines, which pads the images to the size that their U-Nets need.

    Args:
        architecture: the name in the registry.
        options: the network's options.
        depth: the number of downsampling steps.
    """

    option_groups: ClassVar[tuple[type[NetworkOptions], ...]]

    def __init__(self, architecture: str, options: _BaselineOptions, depth: int) -> None:
        super().__init__()
        require_monai()
        self.architecture, self.options = architecture, options
        self.ndim, self.in_channels = options.ndim, options.in_channels
        self.multiples = (2**depth,) * options.ndim

    @property
    def arguments(self) -> dict[str, Any]:
        return self.options.to_dict()

    def forward(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None) -> Prediction:
        self.check_images(fixed, moving)
        shape = fixed.shape[2:]
        # MONAI's `Warp` computes coordinates in the field's dtype, which is too coarse in half precision.
        with torch.autocast(fixed.device.type, enabled=False):
            field = self._predict_displacement(*(pad_to_multiple(x.float(), self.multiples) for x in (fixed, moving)))
        return Prediction(restrict_to_plane(crop_to_shape(field, shape), shape))

    def _predict_displacement(self, fixed: Tensor, moving: Tensor) -> Tensor:
        raise NotImplementedError


class MonaiVoxelMorph(MonaiNetwork):
    """`monai.networks.nets.VoxelMorph`.

    Args:
        architecture: the name in the registry.
        options: the network's options.
    """

    option_groups = (MonaiVoxelMorphOptions,)

    def __init__(self, architecture: str, options: MonaiVoxelMorphOptions) -> None:
        super().__init__(architecture, options, len(options.channels) // 2)
        from monai.networks.nets import VoxelMorph, VoxelMorphUNet

        unet = VoxelMorphUNet(
            self.ndim, self.in_channels, options.unet_out_channels, options.channels, options.final_conv_channels
        )
        with warnings.catch_warnings():  # MONAI announces that it lacks its optional C++ extension.
            warnings.filterwarnings("ignore", ".*Using PyTorch native grid_sample")
            self.net: nn.Module = VoxelMorph(unet, options.integration_steps, spatial_dims=self.ndim)
        self.diffeomorphic = options.integration_steps > 0

    def _predict_displacement(self, fixed: Tensor, moving: Tensor) -> Tensor:
        return self.net(moving, fixed)[1]


class MonaiRegUNet(MonaiNetwork):
    """`monai.networks.nets.RegUNet`, which starts at the identity and averages the fields of all its levels.

    Args:
        architecture: the name in the registry.
        options: the network's options.
    """

    option_groups = (MonaiRegUNetOptions,)

    def __init__(self, architecture: str, options: MonaiRegUNetOptions) -> None:
        super().__init__(architecture, options, options.depth)
        from monai.networks.nets import RegUNet

        self.net: nn.Module = RegUNet(
            self.ndim,
            self.in_channels,
            options.num_channel_initial,
            options.depth,
            out_kernel_initializer="zeros",
            out_channels=self.ndim,
            extract_levels=tuple(range(options.depth + 1)),
        )

    def _predict_displacement(self, fixed: Tensor, moving: Tensor) -> Tensor:
        return self.net(torch.cat((moving, fixed), 1))
