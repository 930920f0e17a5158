"""Sampling positions and similarity evaluation, shared by the solvers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.losses import Similarity
from transmorph.ops.derivatives import compute_displacement_gradient
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid


class SimilarityResult(NamedTuple):
    """A similarity and its gradient, for a batch of transforms.

    Attributes:
        loss: (B,).
        weight: (B, 1, I, J, K), the product of the fixed and the warped moving weights.
        gradient: (B, 3, I, J, K), of the loss with respect to each fixed voxel's displacement in voxels.
    """

    loss: Tensor
    weight: Tensor
    gradient: Tensor


def evaluate_similarity(
    metric: Similarity, fixed: ImagePyramid, moving: ImagePyramid, positions: SamplingGrid
) -> SimilarityResult:
    """Evaluate a similarity and its gradient between the fixed and the warped moving image.

    Args:
        metric: the similarity.
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
        positions: the moving-world position of each fixed voxel, for each of B transforms.

    Returns:
        The loss, weight and gradient of each transform.
    """
    values, warped, weight = fixed.sample_pair(moving, positions)
    loss, intensity_gradient = metric.compute_value_and_gradient(values, warped, weight)
    return SimilarityResult(loss, weight, compute_displacement_gradient(intensity_gradient, warped))


def displace_grid(grid: Grid, displacement: Tensor) -> SamplingGrid:
    """Displace the voxel centers of a grid.

    Args:
        grid: the grid.
        displacement: (B, 3, *grid.shape), in its voxels.

    Returns:
        The displaced positions, in world coordinates.
    """
    return SamplingGrid(grid.shape, grid.affine, displacement, grid.affine[:3, :3])


def generate_jitter(shape: Sequence[int], device: torch.device) -> Tensor:
    """Generate a seeded, uniformly distributed offset within each voxel.

    Sampling off the voxel centers blurs both images equally, so that grid-aligned transforms have no advantage.

    Args:
        shape: the grid's shape (I, J, K).
        device: the device of the result.

    Returns:
        A displacement (1, 3, I, J, K) in voxels, which is zero along axes of length 1.
    """
    offsets = torch.rand(1, 3, *shape, generator=torch.Generator().manual_seed(0)) - 0.5
    return (offsets * torch.tensor([axis_length > 1 for axis_length in shape]).view(3, 1, 1, 1)).to(
        device, non_blocking=True
    )
