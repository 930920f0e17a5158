"""Estimates a network's peak memory in inference from its layers, without running it.

Each `count_*` function counts the float32 elements that are live at the peak of one part of a forward pass. Tests
compare the total with the measured peak, so a layer that retains more tensors needs its count updated here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transmorph.networks.affine import AffineNetwork
from transmorph.networks.base import Network
from transmorph.networks.multipass import MultipassNetwork
from transmorph.networks.options import BackboneOptions
from transmorph.networks.pyramid.network import PyramidNetwork
from transmorph.networks.registry import BASELINES, is_registered
from transmorph.networks.transmorph.bayes import TransMorphBayes
from transmorph.networks.transmorph.bspline import TransMorphBSpline
from transmorph.networks.transmorph.diff import TransMorphDiff
from transmorph.networks.transmorph.tvf import TransMorphTVF
from transmorph.networks.voxelmorph import VoxelMorph
from transmorph.ops.conv import estimate_peak_elements
from transmorph.ops.kernels import can_use_kernels

_SAFETY_FACTOR = 1.15  # Covers the small tensors that are not counted.
# The allocator caches freed blocks of up to 32 MB, and cannot always reuse them.
_ALLOCATOR_CACHE_BYTES = 8 * 2**25


def memory_need(network: Network, shape: Sequence[int]) -> int | None:
    """Estimate the peak memory of inference on one image pair, on the network's device.

    Args:
        network: the network.
        shape: the spatial shape of the images.

    Returns:
        The peak in bytes, excluding the weights and the input images. None for a custom, MONAI or timm network.
    """
    if not is_registered(network) or network.architecture in BASELINES or "encoder" in network.arguments:
        return None
    level = _LevelMemory(tuple(shape), can_use_kernels(next(network.parameters())))
    count_elements: Any = _count_pyramid if isinstance(network, PyramidNetwork) else _count_multipass
    tensor_bytes = math.ceil(4 * _SAFETY_FACTOR * count_elements(network, level))
    return tensor_bytes + min(tensor_bytes, _ALLOCATOR_CACHE_BYTES)


@dataclass(frozen=True)
class _LevelMemory:
    """Element counts of the ops at one resolution. Reference implementations need more than the CPU kernels."""

    shape: tuple[int, ...]
    uses_kernels: bool

    @property
    def voxel_count(self) -> int:
        return math.prod(self.shape)

    def downsample(self, factor: int) -> "_LevelMemory":
        return _LevelMemory(tuple(-(-length // factor) for length in self.shape), self.uses_kernels)

    def count_warp(self, channels: int) -> int:
        """Count the output, a 2-D displacement padded to 3-D, and the reference implementation's coordinate grids."""
        return (channels + 3 * (len(self.shape) == 2) + 9 * (not self.uses_kernels)) * self.voxel_count

    def count_integration(self) -> int:
        """Count the velocity, two displacements, the indices, their two bounds, the overshoot and one warp."""
        return 7 * len(self.shape) * self.voxel_count + self.count_warp(len(self.shape))

    def count_conv(self, layer: Any, coarse_channels: int = 0, inplace: bool = False) -> int:
        return estimate_peak_elements(layer.weight, self.shape, layer.padding, coarse_channels, inplace)

    def count_outputs(self, layer: Any) -> int:
        return len(layer.weight) * self.voxel_count


def _count_swin(options: BackboneOptions, level: _LevelMemory) -> tuple[int, int]:
    """Count the encoder's peak, and the features and index tables that it retains."""
    peak, retained, window_tokens = 2 * options.in_channels * level.voxel_count, 0, math.prod(options.window)
    for stage, (channels, head_count) in enumerate(zip(options.stage_channels, options.heads, strict=True)):
        tokens = level.downsample(options.patch_size * 2**stage)
        padded = math.prod(length + -length % size for length, size in zip(tokens.shape, options.window, strict=True))
        retained += 4 * window_tokens**2 + padded * (8 + window_tokens // 4)  # Regular and shifted windows' tables.
        # The stage's input, the block's input, its norm, q, k and v; then the windows' outputs and their concatenation.
        attention = 6 * channels * tokens.voxel_count + 2 * channels * padded + 2 * head_count * window_tokens**2
        mlp = 5 * channels * tokens.voxel_count
        if not level.uses_kernels:  # There is no tiling, and fused attention copies its mask for each window.
            attention += (3 * channels + head_count * window_tokens) * padded
            mlp += int(2 * options.mlp_ratio * channels) * tokens.voxel_count
        peak = max(peak, retained + attention, retained + mlp)
        retained += channels * tokens.voxel_count
    return peak, retained


def _count_up_block(block: Any, level: _LevelMemory, coarse_channels: int, uses_dropout: bool = False) -> int:
    """Count an `UpBlock`'s peak, excluding its coarse input and a skip connection from the encoder."""
    has_image_skip = block.skip is not None
    skip = level.count_outputs(block.skip) if has_image_skip else 0
    joined = level.count_outputs(block.join)
    inplace = level.uses_kernels and len(level.shape) == 3 and skip == joined and block.join.padding == "zeros"
    return max(
        level.count_conv(block.skip) + skip * uses_dropout if has_image_skip else 0,
        skip + level.count_conv(block.join, coarse_channels, inplace=has_image_skip),
        skip + joined * (not inplace) + level.count_conv(block.refine, inplace=True),
    )


def _count_encoder_decoder(decoder: Any, level: _LevelMemory, uses_dropout: bool = False) -> tuple[int, int]:
    """Count the peak of a Swin encoder and its decoder, and their output features."""
    options = decoder.options
    peak, retained = _count_swin(options, level)
    peak = max(peak, retained + 3 * options.in_channels * level.voxel_count * options.conv_skips)  # Downsampling.
    retained += options.in_channels * level.downsample(2).voxel_count
    channels, features = options.stage_channels[-1], 0
    for index, block in zip(decoder.levels, decoder.blocks, strict=True):
        block_level = level.downsample(2**index)
        peak = max(peak, retained + features + _count_up_block(block, block_level, channels, uses_dropout))
        channels, features = len(block.refine.weight), block_level.count_outputs(block.refine)
    return peak, features


def _count_unet(network: Any, finest: _LevelMemory) -> int:
    levels = [finest.downsample(2**index) for index in range(len(network.down))]
    skips = [level.count_outputs(block) for level, block in zip(levels, network.down, strict=True)]
    # Max pooling copies its input and stores the index of each maximum.
    peak = max(finest.count_conv(network.down[0]), 2 * skips[0] + 3 * skips[0] // 2 ** len(finest.shape))
    channels, features = len(network.down[-1].weight), skips.pop()
    for step, block in enumerate([*network.up, network.head]):
        index, coarse_channels = max(len(skips) - 1 - step, 0), channels * (step < len(skips))
        peak = max(peak, sum(skips[: index + 1]) + features + levels[index].count_conv(block, coarse_channels))
        channels, features = len(block.weight), levels[index].count_outputs(block)
    return peak


def _count_pass(network: Any, level: _LevelMemory) -> int:
    """Count the peak of one pass, excluding the backbone's input."""
    if isinstance(network, AffineNetwork):
        return _count_swin(network.encoder.options, level)[0]
    field, head_level = network.ndim * level.voxel_count, level.downsample(1 + network.options.half_resolution)
    network_input = network.backbone_channels * level.voxel_count
    downsampling = 3 * network_input * network.options.half_resolution
    if isinstance(network, VoxelMorph):
        downsampled_input = network.backbone_channels * head_level.voxel_count * network.options.half_resolution
        return max(downsampling, downsampled_input + _count_unet(network, head_level))
    if isinstance(network, TransMorphTVF):
        peak, features = _count_encoder_decoder(network.decoder, level)
        step: Any = network.steps[0]
        block = _count_up_block(step.block, head_level, network.decoder.out_channels)
        head = head_level.count_outputs(step.block.refine) + head_level.count_conv(step.head)
        time_step = max(_count_input(network, level), network_input + max(block, head, downsampling))
        return max(peak, features + 2 * field + time_step)
    peak, features = _count_encoder_decoder(network.backbone.decoder, level, isinstance(network, TransMorphBayes))
    if isinstance(network, TransMorphBSpline):
        control_shape = tuple(length // network.spline_options.control_spacing + 4 for length in level.shape)
        points = _LevelMemory(control_shape, level.uses_kernels)
        layers: Any = network.control
        control = max(layer.weight.shape[1] * points.voxel_count + points.count_conv(layer) for layer in layers)
        integration = level.count_integration() + 2 * field * network.spline_options.legacy_sampler
        return max(peak, 3 * features, 2 * control, integration)
    integration = head_level.count_integration() + field if isinstance(network, TransMorphDiff) else 0
    return max(peak, features + max(head_level.count_conv(network.backbone.head) + field, integration))


def _count_input(network: MultipassNetwork, level: _LevelMemory) -> int:
    """Count the peak of `_build_input`. Concatenation holds the cues twice, the images and a zero displacement."""
    channels, network_input = network.in_channels, network.backbone_channels * level.voxel_count
    cues = network_input + (channels + max(channels // 2, network.ndim)) * level.voxel_count
    return network_input + max(level.count_warp(channels // 2), cues * network.pass_options.cues)


def _count_multipass(network: MultipassNetwork, finest: _LevelMemory) -> int:
    ndim, channels, factors, peak = network.ndim, network.in_channels, network.pass_options.passes, 0
    field_channels = ndim * (1 + network.diffeomorphic)  # A velocity is retained with its displacement.
    retained = sum((channels + 1) * finest.downsample(factor).voxel_count for factor in set(factors) - {1})
    for index, factor in enumerate(factors):
        level = finest.downsample(factor)
        initial_displacement = ndim * level.voxel_count * bool(index or network.linear)
        backbone = network.backbone_channels * level.voxel_count + _count_pass(network, level)
        composition = 2 * ndim * level.voxel_count + level.count_warp(ndim) * (not network.linear)
        peak = max(peak, retained + initial_displacement + max(_count_input(network, level), backbone, composition))
        retained += field_channels * level.voxel_count
    peak = max(peak, retained + (field_channels + ndim) * finest.voxel_count * (level != finest or network.linear))
    if isinstance(network, TransMorphBayes):  # The running mean, the sum of squares and the last sample's deviation.
        return max(peak, finest.count_warp(channels // 2)) + (4 * ndim + 3 * channels // 2) * finest.voxel_count
    return peak


def _count_pyramid(network: PyramidNetwork, finest: _LevelMemory) -> int:
    options, ndim, image_channels = network.options, network.ndim, network.in_channels // 2
    matched_channels = image_channels * (1 + options.multimodal * ndim * (ndim + 1) // 2)  # With the descriptors.
    level_channels = {index: matched_channels + count for index, count in enumerate(options.features)}
    features = sum(channels * finest.downsample(2**index).voxel_count for index, channels in level_channels.items())
    stem = options.stem[0] * finest.voxel_count
    swin_peak, swin_retained = _count_swin(network.encoder.swin.options, finest)
    head = 4 * level_channels[0] * finest.voxel_count  # Its output, the context, their sum and the concatenation.
    after_stem = max(stem, swin_peak, head + swin_retained) + 3 * options.stem[1] * finest.downsample(2).voxel_count
    encoder = max(finest.count_conv(network.encoder.stems[0]), stem + after_stem)
    peak = features + 3 * image_channels * finest.voxel_count + encoder
    for index, channels in level_channels.items():
        level, map_count = finest.downsample(2**index), ndim + 2
        # Three displacements, the previous pass's two half steps, the relative displacement and both warped features.
        retained = (6 * ndim + 2 * channels) * level.voxel_count
        # The reference implementation holds the sum, the difference and three gradients, then five products twice.
        matching = (5 if level.uses_kernels else 15 * channels + 5) * level.voxel_count
        smoothing = (5 + map_count * (2 if level.uses_kernels else 4)) * level.voxel_count
        # The maps, the fine step, the Laplacian, the velocity, two sums and two gates; then the ConvNet's activations.
        gating = (map_count + 5 * ndim + 2) * level.voxel_count
        gating += (4 * ndim + map_count + 7 * options.widths[index]) * level.downsample(2).voxel_count
        peak = max(peak, 2 * features + retained + max(matching, smoothing, gating, level.count_warp(channels)))
    return peak
