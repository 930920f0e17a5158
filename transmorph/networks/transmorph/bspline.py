"""TransMorph-bspl: a diffeomorphic deformation from a cubic B-spline velocity field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from transmorph.networks.base import Prediction, restrict_to_plane
from transmorph.networks.layers.conv import ConvLayer
from transmorph.networks.layers.gradient_checkpointing import apply_checkpointing
from transmorph.networks.layers.resizing import call_traceable
from transmorph.networks.multipass import MultipassNetwork, PassInput, PassOptions, accumulate_velocity
from transmorph.networks.options import MAX_INTEGRATION_STEPS, BackboneOptions, NetworkOptions
from transmorph.networks.transmorph.backbone import Backbone
from transmorph.ops.axes import multiply_axes
from transmorph.ops.bspline import compute_control_shape, evaluate_bspline
from transmorph.ops.warp import integrate, warp

CONTROL_NEGATIVE_SLOPE = 0.2  # Of the leaky ReLUs on the control grid.


@dataclass(frozen=True)
class BSplineOptions(NetworkOptions):
    """The options of `TransMorphBSpline`.

    Attributes:
        control_spacing: the control point spacing, in voxels of each pass.
        control_channels: the output channels of each convolution on the control grid.
        integration_steps: the number of squarings in scaling and squaring.
        legacy_sampler: reproduce the reference implementation's off-centre sampling, which its weights require.
    """

    control_spacing: int = 3
    control_channels: tuple[int, ...] = (32, 32)
    integration_steps: int = 7
    legacy_sampler: bool = False

    def __post_init__(self) -> None:
        self.require_positive_int("control_spacing", "integration_steps")
        self.require_in_range("integration_steps", 1, MAX_INTEGRATION_STEPS + 1)
        self.require_positive_ints("control_channels")
        self.require_choice("legacy_sampler")


class TransMorphBSpline(MultipassNetwork):
    """Predicts the B-spline coefficients of a stationary velocity field, and integrates it.

    Args:
        architecture: the name in the registry.
        options: the backbone's options.
        pass_options: the coarse-to-fine schedule and the input channels.
        spline_options: the control grid and the integration.
    """

    option_groups = (BackboneOptions, PassOptions, BSplineOptions)
    diffeomorphic = True

    def __init__(
        self, architecture: str, options: BackboneOptions, pass_options: PassOptions, spline_options: BSplineOptions
    ) -> None:
        super().__init__(architecture, options, pass_options, spline_options)
        self.options, self.spline_options = options, spline_options
        control_channels = spline_options.control_channels
        self.backbone = Backbone(replace(options, in_channels=self.backbone_channels), control_channels[-1])
        layer_channels = pairwise((self.backbone.decoder.out_channels, *control_channels))
        self.control = nn.ModuleList(ConvLayer(options, *channels) for channels in layer_channels)
        for layer in self.control:
            nn.init.kaiming_uniform_(layer.get_parameter("weight"), CONTROL_NEGATIVE_SLOPE)

    def predict_control_points(self, network_input: Tensor) -> Tensor:
        """Predict the B-spline coefficients.

        Args:
            network_input: (B, backbone_channels, *S).

        Returns:
            (B, ndim, *control_shape), in voxels.
        """
        spacing, is_legacy = self.spline_options.control_spacing, self.spline_options.legacy_sampler
        shape, stride = list(network_input.shape[2:]), 1 + self.options.half_resolution
        x = self.backbone.features(network_input)
        x = call_traceable(_sample_control_grid, x, shape, spacing, stride, is_legacy)
        for layer in self.control:
            x = functional.leaky_relu(layer(x), CONTROL_NEGATIVE_SLOPE)
        return self.backbone.head.predict_field(x)

    def _run_pass(self, level: PassInput, previous: Prediction | None) -> Prediction:
        coefficients = self.predict_control_points(self._build_input(level, level.get_initial_displacement(previous)))
        coefficients = restrict_to_plane(coefficients, level.shape)
        spacing, steps = [self.spline_options.control_spacing] * self.ndim, self.spline_options.integration_steps
        update = call_traceable(evaluate_bspline, coefficients, spacing, list(level.shape))
        velocity = accumulate_velocity(previous, update)
        integrator = _integrate_legacy if self.spline_options.legacy_sampler else integrate
        displacement = apply_checkpointing(self.options.checkpointing, integrator, velocity, steps)
        return Prediction(displacement, regularised=velocity)


def _sample_control_grid(features: Tensor, shape: Sequence[int], spacing: int, stride: int, is_legacy: bool) -> Tensor:
    """Interpolate features, which lie `stride` voxels apart in an image of `shape`, at the control points."""
    matrices = []
    for length, count in zip(features.shape[2:], compute_control_shape(shape, [spacing] * len(shape)), strict=True):
        # The reference implementation resizes the features to the control grid, which is larger than the image.
        indices = np.arange(count)
        coordinates = (indices + 0.5) * length / count if is_legacy else ((indices - 1) * spacing + 0.5) / stride
        distances = np.abs(np.clip(coordinates - 0.5, 0, length - 1)[:, None] - np.arange(length))
        matrices.append(np.maximum(1 - distances, 0))
    return multiply_axes(features, matrices)


def compute_legacy_sampler_offset(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    """Compute the offset x / (N - 1) - 1/2 that the reference implementation's B-spline sampler adds to x + u.

    Args:
        shape: the image's spatial shape, with N voxels along an axis.
        device: the device of the result.

    Returns:
        (1, ndim, *shape), in voxels.
    """
    axes = [torch.linspace(-0.5, 0.5, length, device=device) * (length > 1) for length in shape]
    return torch.stack(torch.meshgrid(axes, indexing="ij"))[None]


def _integrate_legacy(velocity: Tensor, steps: int) -> Tensor:
    """Compute the effective displacement of the reference implementation's scaling and squaring and its final warp."""
    displacement, offset = velocity / 2**steps, compute_legacy_sampler_offset(velocity.shape[2:], velocity.device)
    for _ in range(steps):
        displacement = displacement + warp(displacement, displacement + offset, outside=0.0)
    return displacement + offset
