"""The pyramid network: symmetric registration to a midpoint space, by small updates from coarse to fine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.networks.base import Network, Prediction, restrict_to_plane
from transmorph.networks.layers.conditioning import resolve_smoothness
from transmorph.networks.layers.contrast import DescriptorMixer, equalize_gains, fit_contrast_curves
from transmorph.networks.layers.gradient_checkpointing import apply_checkpointing
from transmorph.networks.layers.resizing import resize_displacement, resize_volume
from transmorph.networks.options import BackboneOptions, NetworkOptions
from transmorph.networks.pyramid.decoder import VelocityEstimator
from transmorph.networks.pyramid.encoder import PyramidEncoder
from transmorph.ops.warp import compose_displacements, warp
from transmorph.preprocessing.intensity_curve import apply_intensity_curves
from transmorph.runtime.device import may_be_true

_MAX_ZOOM_STEP = 2.5  # The ratio of the voxel sizes of two successive levels.
_INTENSITY_WEIGHT = 16.0  # On finer images. An edge between two tissues then counts about as much as in the features.


@dataclass(frozen=True)
class PyramidOptions(NetworkOptions):
    """The options of `PyramidNetwork`. Those not listed here are as in `BackboneOptions`.

    Per-level lists start at full resolution, and each further level doubles the voxel size.

    Attributes:
        passes: the downsampling factor of each pass, coarsest first. Passes at one level share weights.
        stem: the channel counts of the encoder's two convolutional levels.
        features: per level, the number of learned feature channels that are matched.
        widths: per level, the hidden channel count of the velocity estimator.
        layers: per level, the layer count of the velocity estimator.
        residual_layers: the number of residual convolutions in the encoder, at half resolution.
        gated: let the encoder's context multiply the features, which training across contrasts needs.
        multimodal: if the images differ in contrast, map one to the other's, and also match invariant descriptors.
        conditioned: train for a range of regularization weights, from which `smoothness` selects at inference.
    """

    ndim: int = 3
    in_channels: int = 2
    passes: tuple[int, ...] = (4, 4, 4, 2, 2, 2, 1, 1)
    stem: tuple[int, ...] = (8, 16)
    features: tuple[int, ...] = (3, 7, 7)
    widths: tuple[int, ...] = (8, 16, 32)
    layers: tuple[int, ...] = (2, 3, 3)
    residual_layers: int = 0
    gated: bool = False
    multimodal: bool = False
    conditioned: bool = False
    embed_dim: int = 32
    depths: tuple[int, ...] = (2, 2)
    heads: tuple[int, ...] = (2, 4)
    window: int | tuple[int, ...] = 4
    checkpointing: bool = False

    def __post_init__(self) -> None:
        self.require_positive_ints("passes", "stem", "features", "widths", "layers", "depths", "heads")
        is_count = type(self.residual_layers) is int and self.residual_layers >= 0
        self.require_condition("residual_layers", is_count, "an integer, 0 or more")
        for name in ("gated", "multimodal", "conditioned"):
            self.require_choice(name)
        level_count, max_level_count = len(self.features), 2 + len(self.depths)
        if not 2 <= level_count == len(self.widths) == len(self.layers) <= max_level_count:
            raise InputError(
                f"network options features={self.features}, widths={self.widths} and layers={self.layers} need one "
                f"entry per level, for 2 to len(depths) + 2 = {max_level_count} levels."
            )
        factors = [2**level for level in reversed(range(level_count))]
        is_ordered = [factor for factor, _ in groupby(self.passes)] == factors
        self.require_condition("passes", is_ordered, f"each of {factors} once or more, in that order")
        self.require_condition("stem", len(self.stem) == 2, "two channel counts")

    def to_backbone_options(self) -> BackboneOptions:
        """Extract the options of the Swin and convolution layers.

        Returns:
            Options without instance normalization, so that a patch has the same features as within the full image.
        """
        names = ("ndim", "in_channels", "embed_dim", "depths", "heads", "window", "checkpointing")
        shared_options = {name: getattr(self, name) for name in names}
        return BackboneOptions(**shared_options, mlp_ratio=2.0, drop_path=0.0, norm="none")


class PyramidNetwork(Network):
    """A diffeomorphic, inverse-consistent network: swapping the images yields the inverse displacement.

    Args:
        architecture: the name in the registry.
        options: the network's options.
    """

    option_groups = (PyramidOptions,)
    diffeomorphic = zoomable = True

    def __init__(self, architecture: str, options: PyramidOptions) -> None:
        super().__init__()
        self.architecture, self.options, layer_options = architecture, options, options.to_backbone_options()
        self.ndim, self.in_channels, self.conditioned = options.ndim, options.in_channels, options.conditioned
        self.matches_descriptors = options.multimodal
        self.encoder = PyramidEncoder(
            layer_options, options.stem, options.features, options.residual_layers, options.gated
        )
        if options.multimodal:
            self.mixer = DescriptorMixer(len(options.features))
        self.decoder = nn.ModuleList(
            VelocityEstimator(layer_options, self.in_channels // 2 + features, width, layers, options.conditioned)
            for features, width, layers in zip(options.features, options.widths, options.layers, strict=True)
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return self.options.to_dict()

    def forward(
        self,
        fixed: Tensor,
        moving: Tensor,
        overlap: Tensor | None = None,
        smoothness: Tensor | float | None = None,
        zoom: Sequence[float] = (),
        force_descriptors: bool = False,
    ) -> Prediction:
        """Predict the displacement that aligns `moving` to `fixed`.

        Args:
            fixed: (B, C, *S), with intensities in [0, 1].
            moving: (B, C, *S), with intensities in [0, 1].
            overlap: (B, 1, *S), 0 where either image has no data.
            smoothness: the factor on the regularization, if the network is `conditioned`; see `resolve_smoothness`.
            zoom: for images finer than those of the training, the training spacing over the image spacing, per axis.
                The pyramid runs at the training spacing, and repeats its finest level down to the image spacing.
            force_descriptors: for a `multimodal` network, that the images had two contrasts before a transfer, which
                is too inaccurate for the learned features alone.

        Returns:
            The prediction, on the grid of `fixed`.
        """
        self.check_images(fixed, moving)
        factor = resolve_smoothness(smoothness, self, fixed.device)
        shapes = _plan_zoom_shapes(fixed.shape[2:], zoom)
        fixed_features, moving_features, encoded = self._encode_pair(fixed, moving, overlap, shapes, force_descriptors)
        # The displacements from the midpoint space to each image, and from the fixed image to the midpoint space.
        to_fixed = to_moving = from_fixed = fixed.new_zeros(len(fixed), self.ndim, *[1] * self.ndim).float()
        displacements = []
        for index, features in reversed(list(enumerate(zip(fixed_features, moving_features, strict=True)))):
            level, shape, previous = max(index - len(shapes), 0), features[0].shape[2:], None
            to_fixed, to_moving, from_fixed = (resize_displacement(u, shape) for u in (to_fixed, to_moving, from_fixed))
            mask = None if overlap is None else resize_volume(overlap, shape)
            for _ in range(self.options.passes.count(2**level)):
                arguments = self.decoder[level], *features, to_fixed, to_moving, mask, previous, factor
                forward_step, backward_step, previous = apply_checkpointing(
                    self.options.checkpointing, _run_pass, *arguments
                )
                to_fixed = compose_displacements(to_fixed, backward_step)
                to_moving = compose_displacements(to_moving, forward_step)
                from_fixed = compose_displacements(forward_step, from_fixed)
            displacements.append(compose_displacements(to_moving, from_fixed))
        return Prediction(displacements[-1], tuple(displacements[:-1]), smoothness=factor, features=encoded)

    def _encode_pair(
        self,
        fixed: Tensor,
        moving: Tensor,
        overlap: Tensor | None,
        coarser_shapes: list[list[int]],
        force_descriptors: bool,
    ) -> tuple[list[Tensor], list[Tensor], tuple[Tensor, ...]]:
        """Return the features to match of both images, and in training the encoder's output for the fixed one."""
        images, uses_descriptors = (fixed, moving), False
        if self.matches_descriptors or coarser_shapes:
            shape = coarser_shapes[-1] if coarser_shapes else fixed.shape[2:]
            mask = None if overlap is None else resize_volume(overlap, shape)
            curves = fit_contrast_curves(resize_volume(fixed, shape), resize_volume(moving, shape), mask)
            curves = curves._replace(has_two_contrasts=curves.has_two_contrasts | force_descriptors)
            if uses_descriptors := self.matches_descriptors and may_be_true(curves.has_two_contrasts):
                images = apply_intensity_curves(fixed, curves.fixed), apply_intensity_curves(moving, curves.moving)
        fixed_features, moving_features = (self._encode_image(image, coarser_shapes) for image in images)
        encoded = tuple(fixed_features) if self.training else ()
        if uses_descriptors:
            fixed_features = self.mixer(fixed_features, fixed, curves.has_two_contrasts)
            moving_features = self.mixer(moving_features, moving, curves.has_two_contrasts)
        if coarser_shapes and may_be_true(~curves.has_two_contrasts):
            # On finer images, the receptive field of the finest level often holds only one tissue and its noise.
            weight = _INTENSITY_WEIGHT * ~curves.has_two_contrasts.view(-1, *[1] * (fixed.ndim - 1))
            for features, image in zip((fixed_features, moving_features), equalize_gains(fixed, moving), strict=True):
                for index, level in enumerate(features[: len(coarser_shapes)]):
                    features[index] = torch.cat((level, weight * resize_volume(image, level.shape[2:])), 1)
        return fixed_features, moving_features, encoded

    def _encode_image(self, image: Tensor, coarser_shapes: list[list[int]]) -> list[Tensor]:
        *finer_images, image = image, *(resize_volume(image, shape) for shape in coarser_shapes)
        return self.encoder(image, finer_images)


def _plan_zoom_shapes(shape: Sequence[int], zoom: Sequence[float]) -> list[list[int]]:
    """Return the shapes after `shape` down to `shape / zoom`, in equal ratios of at most `_MAX_ZOOM_STEP`."""
    step_count = math.ceil(math.log(max(zoom, default=1), _MAX_ZOOM_STEP))
    return [
        [
            max(round(length / factor ** (step / step_count)), min(length, 2))
            for length, factor in zip(shape, zoom, strict=True)
        ]
        for step in range(1, step_count + 1)
    ]


def _run_pass(
    estimator: nn.Module,
    fixed: Tensor,
    moving: Tensor,
    to_fixed: Tensor,
    to_moving: Tensor,
    overlap: Tensor | None,
    previous: Tensor | None,
    smoothness: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Estimate a velocity from the features, and integrate it over the times +1/2 and -1/2, up to a voxel each."""
    velocity, previous = estimator(
        warp(fixed, to_fixed), warp(moving, to_moving), overlap, to_moving - to_fixed, previous, smoothness
    )
    half_step = restrict_to_plane(torch.tanh(velocity / 2), velocity.shape[2:])
    # The second-order term is half the velocity's change along the path, with the same sign in both directions.
    second_order = (warp(half_step, half_step) - warp(half_step, -half_step)) / 4
    return second_order + half_step, second_order - half_step, previous
