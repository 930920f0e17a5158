"""Cache tiling for the Swin block.

Each function applies a layer to tokens or windows. CPU inference processes them in slabs that fit the cache; training
and GPUs process them all at once. T is the number of tokens, W of windows, and N of tokens per window.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from transmorph.networks.layers.windows import WindowPartition
from transmorph.ops.cpu.conv_slabs import apply_in_slabs


def map_tokens(function: Callable[[Tensor], Tensor], tokens: Tensor, hidden_channels: int) -> Tensor:
    """Apply a function to each token independently.

    Args:
        function: acts on the last axis.
        tokens: (T, ..., C).
        hidden_channels: the largest channel count within `function`.

    Returns:
        `function(tokens)`.
    """
    return apply_in_slabs(function, tokens.shape[1:-1].numel() * hidden_channels, tokens)


def map_windows(attend: Callable[..., Tensor], qkv: Tensor, partition: WindowPartition, head_count: int) -> Tensor:
    """Partition tokens into windows and apply attention to each window independently.

    Args:
        attend: takes windows (W, N, B, 3 * C) and, for windows that need one, their attention mask.
        qkv: (T + 1, B, 3 * C). The last token represents padding.
        partition: the index tables of the windows.
        head_count: the number of attention heads.

    Returns:
        The outputs of all windows, (W * N, B, C).
    """

    def gather_and_attend(indices: Tensor, mask: Tensor | None = None) -> Tensor:
        return attend(qkv.index_select(0, indices.flatten()).unflatten(0, indices.shape), mask)

    _, batch_size, qkv_channels = qkv.shape
    window_tokens = partition.unmasked_indices.shape[1]
    element_count = batch_size * window_tokens * max(qkv_channels, head_count * window_tokens)
    groups = (partition.unmasked_indices,), (partition.masked_indices, partition.attention_mask)
    outputs = [apply_in_slabs(gather_and_attend, element_count, *group) for group in groups if len(group[0])]
    return torch.cat(outputs).reshape(-1, batch_size, qkv_channels // 3)


def merge_windows(projection: nn.Linear, windows: Tensor, partition: WindowPartition) -> Tensor:
    """Restore the token order, drop the padding and apply the output projection.

    Args:
        projection: the output projection.
        windows: (W * N, B, C), from `map_windows`.
        partition: the index tables of the windows.

    Returns:
        (T, B, C).
    """
    element_count, inverse_indices = windows.shape[1:].numel(), partition.inverse_indices
    return apply_in_slabs(lambda indices: projection(windows.index_select(0, indices)), element_count, inverse_indices)
