"""The partition of a token grid into attention windows.

One index table performs the padding, the cyclic shift and the partition, so a block gathers its tokens once in each
direction.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from transmorph.runtime.device import retain_constant


class WindowPartition(NamedTuple):
    """The index tables of windows of N tokens over a grid of T tokens.

    Attributes:
        unmasked_indices: (windows, N), the token indices of the windows that need no mask. T denotes padding.
        masked_indices: the same for the windows that the cyclic shift fills from both ends of an axis.
        inverse_indices: (T,), each token's index in the flattened concatenation of the two tables above.
        attention_mask: (masked windows, 1, N, N), true for pairs that are adjacent only through the cyclic shift.
        bias_indices: (N * N,), each pair's row in the relative position bias table.
    """

    unmasked_indices: Tensor
    masked_indices: Tensor
    inverse_indices: Tensor
    attention_mask: Tensor
    bias_indices: Tensor


def space_to_depth(x: Tensor, block_shape: tuple[int, ...]) -> Tensor:
    """Move each block of adjacent elements into the channel axis, after zero-padding the end of each axis.

    Args:
        x: (B, *S, C).
        block_shape: the block's size along each spatial axis.

    Returns:
        (B, *ceil(S / block_shape), prod(block_shape) * C).
    """
    padding = [-length % size for length, size in zip(x.shape[1:-1], block_shape, strict=True)]
    if any(padding):
        x = functional.pad(x, [0, 0, *(amount for end in reversed(padding) for amount in (0, end))])
    p, q = block_shape[:2]
    if len(block_shape) == 2:
        return rearrange(x, "b (i p) (j q) c -> b i j (p q c)", p=p, q=q)
    return rearrange(x, "b (i p) (j q) (k r) c -> b i j k (p q r c)", p=p, q=q, r=block_shape[2])


def get_window_partition(x: Tensor, window_size: tuple[int, ...], shifted: bool) -> WindowPartition:
    """Get the cached window partition of a token grid.

    Args:
        x: tokens (B, *S, C).
        window_size: tokens per window along each axis.
        shifted: shift the windows cyclically by half their size. Ignored if `window_size` contains 1.

    Returns:
        The index tables, on the device of `x`.
    """
    # The fake tensors of a tracer must not enter the cache.
    is_tracing = torch.compiler.is_compiling() or type(x) is not Tensor
    arguments = tuple(x.shape[1:-1]), window_size, shifted and min(window_size) > 1, x.device
    return _build_partition(*arguments) if is_tracing else retain_constant(_build_cached_partition(*arguments))


def _build_partition(
    shape: tuple[int, ...], window_size: tuple[int, ...], shifted: bool, device: torch.device
) -> WindowPartition:
    token_count = math.prod(shape)
    window_counts = [-(-length // size) for length, size in zip(shape, window_size, strict=True)]
    indices = regions = offsets = torch.zeros((), dtype=torch.long, device=device)
    is_padding = torch.zeros((), dtype=torch.bool, device=device)
    for length, size, window_count in zip(shape, window_size, window_counts, strict=True):
        unwrapped = torch.arange(window_count * size, device=device) + (size // 2 if shifted else 0)
        source = unwrapped % (window_count * size)
        indices = indices[..., None] * length + source
        is_padding = is_padding[..., None] | (source >= length)
        regions = regions[..., None] * 2 + (source != unwrapped)
        offsets = offsets[..., None] * (2 * size - 1) + torch.arange(size, device=device)
    indices = space_to_depth(indices.where(~is_padding, token_count)[None, ..., None], window_size).flatten(0, -2)
    regions = space_to_depth(regions[None, ..., None], window_size).flatten(0, -2)

    # Only the last window along an axis contains tokens that wrapped around.
    unmasked_count = math.prod([count - shifted for count in window_counts])
    order = regions.amax(1).argsort()
    indices, regions, offsets = indices[order], regions[order[unmasked_count:]], offsets.flatten()
    return WindowPartition(
        unmasked_indices=indices[:unmasked_count],
        masked_indices=indices[unmasked_count:],
        inverse_indices=indices.flatten().argsort()[:token_count],
        attention_mask=regions[:, None, :, None] != regions[:, None, None, :],
        bias_indices=(offsets[:, None] - offsets + offsets[-1]).flatten(),
    )


# Tables that were cached in inference mode could not be used in a later training step.
_build_cached_partition = lru_cache(maxsize=64)(torch.inference_mode(False)(_build_partition))
