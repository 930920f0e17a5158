"""The per-label sums of a soft Dice loss, at a cost that does not grow with the number of labels."""

import itertools

import torch
from torch import Tensor

from transmorph.ops import cuda
from transmorph.ops.kernels import can_use_triton


def compute_label_overlap(fixed: Tensor, moving: Tensor, displacement: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compare a label map with the linearly warped one-hot encoding of another, which is never materialized.

    Args:
        fixed: the fixed labels (*S), with 2 or 3 spatial axes.
        moving: the moving labels (*S).
        displacement: (len(S), *S), in voxels.

    Returns:
        Three vectors with one entry per label in ascending order, possibly followed by padding: the intersection in
        voxels, the sum of the two volumes in voxels, and whether the entry belongs to a label other than 0.
    """
    labels = torch.stack((fixed.flatten(), moving.flatten()))
    if can_use_triton(displacement):
        return _compute_overlap_on_device(labels, displacement)
    ids, (fixed, moving) = labels.unique(return_inverse=True)
    shape = displacement.shape[1:]
    indices = torch.meshgrid([torch.arange(n, device=displacement.device) for n in shape], indexing="ij")
    neighbors = []  # For each axis, the flat offsets and the weights of the two neighbors.
    for axis, (size, index, component) in enumerate(zip(shape, indices, displacement, strict=True)):
        position, stride = (index + component).flatten().clamp(0, size - 1), shape[axis + 1 :].numel()
        lower = position.detach().long().clamp(0, size - 1)
        fraction = position - lower
        neighbors.append(((lower * stride, 1 - fraction), ((lower + 1).clamp(max=size - 1) * stride, fraction)))
    agreement, warped_volumes = torch.zeros_like(fraction), fraction.new_zeros(len(ids))
    for (corner, weight), *other_axes in itertools.product(*neighbors):
        for offset, factor in other_axes:
            corner, weight = corner + offset, weight * factor
        label = moving[corner]
        agreement = agreement + weight * (label == fixed)
        warped_volumes = warped_volumes.scatter_add(0, label, weight)
    intersections = torch.zeros_like(warped_volumes).scatter_add(0, fixed, agreement)
    fixed_volumes = fixed.new_zeros(len(ids)).scatter_add_(0, fixed, torch.ones_like(fixed))  # bincount synchronizes.
    return intersections, warped_volumes + fixed_volumes, ids != 0


def _compute_overlap_on_device(labels: Tensor, displacement: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unlike `unique`, sorting gives a result of known size, so the host does not wait for the number of labels."""
    ids, order = labels.flatten().sort()
    ranks = (ids != ids.roll(1)).cumsum(0) - (ids[0] != ids[-1]).long()
    # The background would draw most of the atomic additions, and is not scored.
    compact_labels = torch.empty_like(ranks).scatter_(0, order, ranks.masked_fill(ids == 0, -1))
    if len(displacement) == 2:
        displacement = torch.cat((torch.zeros_like(displacement[:1]), displacement))[:, None]
    sums = cuda.overlap.compute_label_sums(compact_labels.view(2, *displacement.shape[1:]), displacement, len(ranks))
    zero_rank = torch.where(ids == 0, ranks, -1).max()
    index = torch.arange(len(ranks), device=ranks.device)
    intersections, volume_sums = sums.unbind(1)
    return intersections, volume_sums, (index <= ranks[-1]) & (index != zero_rank)
