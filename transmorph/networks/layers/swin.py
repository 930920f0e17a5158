"""The Swin transformer encoder (Liu et al., 2021), in 2-D and 3-D. Tokens are (B, *S, C) between layers."""

import math
from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from transmorph.networks.layers.gradient_checkpointing import apply_checkpointing
from transmorph.networks.layers.tiling import map_tokens, map_windows, merge_windows
from transmorph.networks.layers.windows import WindowPartition, get_window_partition, space_to_depth
from transmorph.networks.options import BackboneOptions

MASKED_LOGIT = -100.0
POSITION_EMBEDDING_SIZE = 56  # Tokens per axis of the learned embedding, which is resized to the token grid.


class WindowAttention(nn.Module):
    """Multi-head self-attention within windows: softmax(Q Kᵀ / sqrt(d) + relative bias + mask) V, then a projection.

    Args:
        options: the backbone's options.
        channels: the channel count C of the tokens.
        head_count: the number of attention heads.
        shifted: shift the windows by half their size.
    """

    def __init__(self, options: BackboneOptions, channels: int, head_count: int, shifted: bool) -> None:
        super().__init__()
        self.window_size, self.head_count, self.shifted = options.window, head_count, shifted
        self.qkv = nn.Linear(channels, 3 * channels, bias=options.qkv_bias)
        self.project = nn.Linear(channels, channels)
        self.dropout = nn.Dropout(options.dropout)
        bias_shape = math.prod(2 * size - 1 for size in self.window_size), head_count
        self.relative_bias = nn.Parameter(0.02 * torch.randn(bias_shape)) if options.relative_bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Apply attention within each window.

        Args:
            x: tokens (B, *S, C).

        Returns:
            (B, *S, C).
        """
        partition = get_window_partition(x, self.window_size, self.shifted)
        # As in the paper, padding is attended to. It is all zeros, so one appended token represents it.
        tokens = functional.pad(x.flatten(1, -2).transpose(0, 1), (0, 0, 0, 0, 0, 1))
        qkv = map_tokens(self.qkv, tokens, self.qkv.out_features)
        attend = partial(self._compute_attention, bias=self._gather_bias(qkv, partition))
        windows = map_windows(attend, qkv, partition, self.head_count)
        return self.dropout(merge_windows(self.project, windows, partition)).transpose(0, 1).reshape(x.shape)

    def _gather_bias(self, qkv: Tensor, partition: WindowPartition) -> Tensor:
        """Gather the relative position bias of the N tokens of a window, as (1, B * heads, N, N)."""
        size = math.prod(self.window_size)
        if self.relative_bias is None:
            return qkv.new_zeros(1, 1, size, size)
        bias = self.relative_bias.T.index_select(1, partition.bias_indices).view(-1, size, size)
        return bias.repeat(1, qkv.shape[1], 1, 1)

    def _compute_attention(self, qkv: Tensor, mask: Tensor | None, bias: Tensor) -> Tensor:
        """Attend within W windows: (W, N, B, 3 * C) -> (W, N, B * heads, C / heads)."""
        # The batch axis is merged with the heads, because fused attention takes four axes.
        query, key, value = qkv.unflatten(-1, (3, self.head_count, -1)).permute(3, 0, 2, 4, 1, 5).flatten(2, 3).unbind()
        bias = bias if mask is None else torch.add(bias, mask, alpha=MASKED_LOGIT)
        dropout_rate = self.dropout.p if self.dropout.training else 0.0
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout_rate).transpose(1, 2)


class SwinBlock(nn.Module):
    """x = x + DropPath(Attention(LayerNorm(x))), then x = x + DropPath(MLP(LayerNorm(x))).

    Args:
        options: the backbone's options.
        channels: the channel count C of the tokens.
        head_count: the number of attention heads.
        shifted: shift the windows by half their size.
        drop_path_rate: the probability that training skips a residual branch for a sample.
    """

    def __init__(
        self, options: BackboneOptions, channels: int, head_count: int, shifted: bool, drop_path_rate: float
    ) -> None:
        super().__init__()
        hidden_channels = int(channels * options.mlp_ratio)
        self.drop_path_rate, self.checkpointing = drop_path_rate, options.checkpointing
        self.attention_norm = nn.LayerNorm(channels)
        self.attention = WindowAttention(options, channels, head_count, shifted)
        self.mlp_norm = nn.LayerNorm(channels)
        self.expand = nn.Linear(channels, hidden_channels)
        self.contract = nn.Linear(hidden_channels, channels)
        self.dropout = nn.Dropout(options.dropout)

    def forward(self, x: Tensor) -> Tensor:
        """Add the attention branch and the MLP branch.

        Args:
            x: tokens (B, *S, C).

        Returns:
            (B, *S, C).
        """
        return apply_checkpointing(self.checkpointing, self._add_residual_branches, x)

    def _add_residual_branches(self, x: Tensor) -> Tensor:
        x = x + self._drop_path(self.attention(self.attention_norm(x)))
        return x + self._drop_path(map_tokens(self._apply_mlp, x.flatten(0, -2), self.expand.out_features).view_as(x))

    def _apply_mlp(self, tokens: Tensor) -> Tensor:
        hidden = self.dropout(functional.gelu(self.expand(self.mlp_norm(tokens))))
        return self.dropout(self.contract(hidden))

    def _drop_path(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path_rate):
            return branch
        return branch * functional.dropout(branch.new_ones(len(branch), *[1] * (branch.ndim - 1)), self.drop_path_rate)


class SwinStage(nn.Module):
    """The Swin blocks at one resolution. Every stage but the first begins with patch merging.

    Args:
        options: the backbone's options.
        index: the stage's index, 0 for the finest.
    """

    def __init__(self, options: BackboneOptions, index: int) -> None:
        super().__init__()
        channels, merged = options.stage_channels[index], options.stage_channels[index] // 2 * 2**options.ndim
        self.merge = nn.Sequential(nn.LayerNorm(merged), nn.Linear(merged, channels, bias=False)) if index else None
        self.blocks, rate_increment = nn.Sequential(), options.drop_path / max(sum(options.depths) - 1, 1)
        for i in range(options.depths[index]):
            drop_path_rate = rate_increment * (sum(options.depths[:index]) + i)
            self.blocks.append(SwinBlock(options, channels, options.heads[index], i % 2 == 1, drop_path_rate))
        # An output that the decoder ignores gets no norm, because DDP rejects parameters without a gradient.
        is_output_used = options.transformer_skips or index == len(options.depths) - 1
        self.output_norm = nn.LayerNorm(channels) if is_output_used else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Merge patches, except in the first stage, and apply the blocks.

        Args:
            x: tokens (B, *S, C).

        Returns:
            Tokens before `output_norm`: (B, *S, C) in the first stage, otherwise (B, *ceil(S / 2), 2 * C).
        """
        if self.merge is not None:
            x = self.merge(space_to_depth(x, (2,) * (x.ndim - 2)))
        return self.blocks(x)


class SwinEncoder(nn.Module):
    """A patch embedding, an optional position embedding, and the Swin stages.

    Args:
        options: the backbone's options.
    """

    def __init__(self, options: BackboneOptions) -> None:
        super().__init__()
        options.require_condition(
            "encoder", options.encoder == "swin", "swin, except in transmorph, half, diff, bspline and bayes"
        )
        self.options, self.patch_shape = options, (options.patch_size,) * options.ndim
        self.embed = nn.Linear(options.in_channels * math.prod(self.patch_shape), options.embed_dim)
        self.embed_norm = nn.LayerNorm(options.embed_dim) if options.patch_norm else nn.Identity()
        shape = 1, options.embed_dim, *[POSITION_EMBEDDING_SIZE] * options.ndim
        self.positions = nn.Parameter(0.02 * torch.randn(shape)) if options.position_embedding == "learned" else None
        self.stages = nn.ModuleList(SwinStage(options, index) for index in range(len(options.depths)))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Encode images at every stage's resolution.

        Args:
            images: (B, in_channels, *S).

        Returns:
            For stage i, finest first, features (B, stage_channels[i], *ceil(S / (patch_size * 2**i))).
        """
        x = self.embed_norm(self.embed(space_to_depth(images.movedim(1, -1), self.patch_shape)))
        if self.options.position_embedding == "sin":
            x = x + _compute_sinusoidal_embedding(x)
        if self.positions is not None:
            mode = "trilinear" if self.options.ndim == 3 else "bilinear"
            x = x + functional.interpolate(self.positions, x.shape[1:-1], mode=mode).movedim(1, -1)
        features = []
        for stage in cast(Iterable[SwinStage], self.stages):
            x = stage(x)
            features.append(stage.output_norm(x).movedim(-1, 1))
        return features


def _compute_sinusoidal_embedding(x: Tensor) -> Tensor:
    """Compute the (*S, C) position embedding of tokens (B, *S, C): for each axis, its sines and then its cosines."""
    shape, channels = x.shape[1:-1], x.shape[-1]
    frequency_count = math.ceil(channels / (2 * len(shape)))
    frequencies = 10000 ** (-torch.arange(frequency_count, device=x.device) / frequency_count)
    positions = torch.meshgrid([torch.arange(length, device=x.device) for length in shape], indexing="ij")
    angles = torch.stack(positions, -1)[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)[..., :channels].to(x.dtype)
