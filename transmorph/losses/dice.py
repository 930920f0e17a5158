"""Soft Dice losses, on one-hot maps and on integer label maps."""

import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.losses.base import MIN_TOTAL_WEIGHT, SPATIAL_DIMS, Similarity
from transmorph.ops.overlap import compute_label_overlap
from transmorph.runtime.precision import upcast_to_float32


class Dice(Similarity):
    """1 minus the mean soft Dice of one-hot maps (B, classes, *S), from 0 (best) to 1.

    Args:
        epsilon: added to each class's denominator.
        skip_absent: exclude a class that is absent from both maps. The paper scores it with a Dice of 0.
    """

    def __init__(self, epsilon: float = 1e-5, skip_absent: bool = True) -> None:
        super().__init__()
        self.epsilon, self.skip_absent = epsilon, skip_absent

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        masked_fixed, masked_warped = (fixed, warped) if weight is None else (fixed * weight, warped * weight)
        volume = (masked_fixed * fixed).sum(SPATIAL_DIMS) + (masked_warped * warped).sum(SPATIAL_DIMS)
        class_loss = (1 - 2 * (masked_fixed * warped).sum(SPATIAL_DIMS) / (volume + self.epsilon)).clamp(0, 1)
        if not self.skip_absent:
            return class_loss.mean(1)
        return (class_loss * (volume > 0)).sum(1) / (volume > 0).sum(1).clamp(min=1)


class LabelOverlap(nn.Module):
    """1 - mean of 2 sum(p q) / (sum p + sum q + smoothing), at a cost independent of the number of labels.

    p is the fixed one-hot map and q the linearly warped moving one. Neither is materialized, because a sampling
    position involves only the labels at the corners of its cell. The mean is over the non-zero labels present.

    Args:
        smoothing: in voxels. It downweights small fragments of structures that a patch boundary cuts off.
    """

    def __init__(self, smoothing: float = 20.0) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, fixed_labels: Tensor, moving_labels: Tensor, displacement: Tensor) -> Tensor:
        """Compute the loss, averaged over the batch.

        Args:
            fixed_labels: (B, 1, *S) integers.
            moving_labels: (B, 1, *S) integers, not warped.
            displacement: (B, len(S), *S), in voxels.

        Returns:
            A scalar from 0 (best) to 1.
        """
        batch_size, ndim, *shape = displacement.shape
        if ndim != len(shape) or not fixed_labels.shape == moving_labels.shape == (batch_size, 1, *shape):
            raise InputError(
                "LabelOverlap takes two label maps (B, 1, *S) and a displacement (B, len(S), *S), but got "
                f"{tuple(fixed_labels.shape)}, {tuple(moving_labels.shape)} and {tuple(displacement.shape)}."
            )
        losses = map(self._measure_sample, fixed_labels, moving_labels, upcast_to_float32(displacement))
        return torch.stack(list(losses)).mean()

    def _measure_sample(self, fixed: Tensor, moving: Tensor, displacement: Tensor) -> Tensor:
        intersections, volume_sums, is_foreground = compute_label_overlap(fixed[0], moving[0], displacement)
        dice = 2 * intersections / (volume_sums + self.smoothing).clamp(min=MIN_TOTAL_WEIGHT)
        return 1 - (dice * is_foreground).sum() / is_foreground.sum().clamp(min=1)
