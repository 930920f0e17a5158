"""First-order matching of two feature maps: the terms of the optical-flow equation."""

import torch
from torch import Tensor
from torch.nn import functional

from transmorph.ops import cuda
from transmorph.ops.cpu import matching_kernels
from transmorph.ops.kernels import can_use_kernels, can_use_triton


def compute_matching_maps(fixed: Tensor, moving: Tensor) -> Tensor:
    """Compute d g along each axis, |g|² and d², summed over channels.

    Here d = fixed - moving, and g is the central difference of their mean. The first three maps measure how much
    better the features agree at an offset of +1 voxel than of -1 voxel. They change sign when the inputs are swapped;
    the last two do not.

    Args:
        fixed: features (B, C, I, J, K).
        moving: features of the same shape.

    Returns:
        (B, 5, I, J, K), zero on the border voxels.
    """
    if can_use_kernels(fixed, moving):
        return matching_kernels.MatchingMaps.apply(fixed.contiguous(), moving.contiguous())
    if can_use_triton(fixed, moving):
        return cuda.matching.compute_matching_maps(fixed, moving)
    margins = [1 if length > 1 else 0 for length in fixed.shape[2:]]

    def crop_border(volume: Tensor, shifted_axis: int = -1, offset: int = 0) -> Tensor:
        for axis, length in enumerate(volume.shape[2:]):
            if margins[axis]:
                volume = volume.narrow(2 + axis, 1 + offset * (axis == shifted_axis), length - 2)
        return volume

    total, difference = fixed + moving, crop_border(fixed - moving)
    gradients = [(crop_border(total, axis, 1) - crop_border(total, axis, -1)) / 4 for axis in range(3)]
    products = [difference * gradient for gradient in gradients]
    maps = [*products, sum(gradient.square() for gradient in gradients), difference.square()]
    padding = [margin for margin in reversed(margins) for _ in range(2)]
    return functional.pad(torch.stack(maps, 1).sum(2), padding)  # type: ignore[arg-type]
