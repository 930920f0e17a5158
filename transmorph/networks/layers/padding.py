"""Padding for networks that only take certain sizes. It is added at the end of each axis, so indices are unchanged."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional


def pad_to_multiple(x: Tensor, multiples: Sequence[int], mode: str = "replicate") -> Tensor:
    """Pad each spatial axis to a multiple of a number.

    Args:
        x: (B, C, *S).
        multiples: one number per spatial axis.
        mode: a mode of `torch.nn.functional.pad`.

    Returns:
        (B, C, *ceil(S / multiples) * multiples); `x` itself if it has that shape.
    """
    widths = [-length % multiple for length, multiple in zip(x.shape[2:], multiples, strict=True)]
    return functional.pad(x, [side for width in widths[::-1] for side in (0, width)], mode) if any(widths) else x


def crop_to_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Remove the padding of `pad_to_multiple`.

    Args:
        x: (B, C, *S).
        shape: the spatial shape of the result, at most S.

    Returns:
        (B, C, *shape), contiguous.
    """
    for axis, length in enumerate(shape, 2):
        x = x.narrow(axis, 0, length)
    return x.contiguous()
