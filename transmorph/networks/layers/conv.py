"""Convolution layers and blocks, and the output head that predicts a vector field."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from transmorph.networks.layers.gradient_checkpointing import apply_checkpointing
from transmorph.networks.options import BackboneOptions
from transmorph.ops.conv import apply_activation, apply_convolution
from transmorph.runtime.precision import upcast_to_float32


class PointwiseConv(nn.Linear):
    """A 1x1 convolution of (B, C, *S) in any memory layout. The output is contiguous and at least float32."""

    def forward(self, x: Tensor) -> Tensor:
        output = torch.baddbmm(self.bias[:, None], self.weight.expand(len(x), -1, -1), x.flatten(2))
        return upcast_to_float32(output).view(len(x), -1, *x.shape[2:])


class ConvLayer(nn.Module):
    """A convolution with kernel size 3 and PyTorch's default initialization.

    Args:
        options: supplies `ndim` and `padding`.
        in_channels: the channel count of all inputs together.
        out_channels: the output channel count.
        bias: whether to add a learned bias.
    """

    def __init__(self, options: BackboneOptions, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        bound = 1 / math.sqrt(in_channels * 3**options.ndim)
        self.padding = options.padding
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *[3] * options.ndim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(
        self, x: Tensor | None, coarse: Tensor | None = None, output_shape: Sequence[int] = (), inplace: bool = False
    ) -> Tensor:
        """Convolve the concatenation of the upsampled `coarse` and `x`.

        Args:
            x: (B, C, *S), or None to convolve only `coarse`.
            coarse: features at half resolution, which are upsampled by 2 and cropped to `output_shape`.
            output_shape: S; required with `coarse`.
            inplace: allow `x` to be overwritten.

        Returns:
            (B, out_channels, *S).
        """
        return apply_convolution(x, self.weight, self.bias, self.padding, coarse, output_shape, inplace)


class FieldHead(ConvLayer):
    """Predicts one component per axis. It is initialized near 0, so that training starts at the identity transform.

    Args:
        options: supplies `ndim` and `padding`.
        in_channels: the channel count of the features.
    """

    def __init__(self, options: BackboneOptions, in_channels: int) -> None:
        super().__init__(options, in_channels, options.ndim)
        nn.init.normal_(self.weight, std=1e-5)
        nn.init.zeros_(self.get_parameter("bias"))

    def predict_field(self, features: Tensor) -> Tensor:
        """Predict the vector field.

        Args:
            features: (B, in_channels, *S).

        Returns:
            (B, ndim, *S), contiguous and in the weights' dtype, also under autocast.
        """
        return self(features).to(self.weight.dtype).contiguous()


class ConvBlock(ConvLayer):
    """A convolution, optional instance normalization and leaky ReLU.

    Args:
        options: supplies `ndim`, `padding`, `norm` and `checkpointing`.
        in_channels: the channel count of all inputs together.
        out_channels: the output channel count.
    """

    def __init__(self, options: BackboneOptions, in_channels: int, out_channels: int) -> None:
        super().__init__(options, in_channels, out_channels, bias=options.norm == "none")
        self.has_instance_norm, self.checkpointing = options.norm == "instance", options.checkpointing

    def forward(
        self, x: Tensor | None, coarse: Tensor | None = None, output_shape: Sequence[int] = (), inplace: bool = False
    ) -> Tensor:
        return apply_checkpointing(self.checkpointing, self._apply_layers, x, coarse, output_shape, inplace)

    def _apply_layers(self, x: Tensor | None, coarse: Tensor | None, shape: Sequence[int], inplace: bool) -> Tensor:
        return apply_activation(super().forward(x, coarse, shape, inplace), self.has_instance_norm)
