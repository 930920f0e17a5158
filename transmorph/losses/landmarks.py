"""The landmark distance loss."""

import numpy as np
import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.losses.base import to_3d_displacement, validate_displacement
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.ops.warp import view_as_volume


class LandmarkDistance(nn.Module):
    """The mean target registration error: the distance from each displaced fixed landmark to its moving landmark."""

    def forward(self, shift: Tensor, fixed_points: Tensor, moving_points: Tensor) -> Tensor:
        """Compute the mean distance. All samples that have landmarks are weighted equally.

        Args:
            shift: the displacement field (B, len(S), *S), in voxels.
            fixed_points: (B, N, len(S)), voxel indices along the array axes.
            moving_points: the corresponding landmarks. A row with a NaN in either set is padding.

        Returns:
            A scalar, in voxels.
        """
        displacement, _ = validate_displacement(self, shift)
        (batch_size, ndim), shape = displacement.shape[:2], fixed_points.shape
        if shape != moving_points.shape or len(shape) != 3 or shape[::2] != (batch_size, ndim):
            raise InputError(
                f"LandmarkDistance takes two sets of points ({batch_size}, N, {ndim}), "
                f"but got {tuple(shape)} and {tuple(moving_points.shape)}."
            )
        if not shape[1]:
            return 0 * displacement.sum()
        is_valid = (fixed_points + moving_points).isfinite().all(2).to(displacement.device)
        fixed = torch.where(is_valid[:, None], fixed_points.to(displacement).mT, 0)
        moving = torch.where(is_valid[:, None], moving_points.to(displacement).mT, 0)
        positions = to_3d_displacement(fixed.view(batch_size, ndim, *(1,) * (ndim - 1), -1))
        grid = SamplingGrid(tuple(positions.shape[2:]), np.diag([0.0, 0, 0, 1]), positions)
        displaced = fixed + sample_linear(view_as_volume(displacement), grid).flatten(2)
        distances = torch.linalg.vector_norm(displaced - moving, dim=1) * is_valid
        return (distances.sum(1) / is_valid.sum(1).clamp(min=1)).sum() / is_valid.any(1).sum().clamp(min=1)
