"""The intensity relationship of two roughly aligned images, and the transfer of one image to the other's contrast."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Affine
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.histogram import compute_joint_histogram
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.preprocessing.pyramid import ImagePyramid

_EPS = 1e-6
_BIN_COUNT = 32
# Per edge length, if the image were a square or a cube. Curves of smaller cells also absorb misalignment.
_CELL_COUNT = 6
_CELL_SAMPLE_COUNT = 1000
_CELL_SIGMA = 0.8  # In cells.
_GLOBAL_WEIGHT = 0.02  # Of the mean histogram, which decides for the intensities that a cell lacks.


class ConditionalMean(NamedTuple):
    """The regression of y on x. Each tensor has the leading axes of the joint distribution.

    Attributes:
        mean: (..., 1), of y.
        deviation: (..., knots), the mean of y at each knot of x, minus `mean`.
        correlation_ratio: (..., 1), the fraction of the variance of y that this curve explains.
        covariance_ratio: (..., 1), cov(x, y) / var(y).
    """

    mean: Tensor
    deviation: Tensor
    correlation_ratio: Tensor
    covariance_ratio: Tensor


class IntensityRelation(NamedTuple):
    """The regressions between two images, in both directions.

    Attributes:
        forward: the regression of the moving intensity on the fixed one.
        backward: the regression of the fixed intensity on the moving one.
    """

    forward: ConditionalMean
    backward: ConditionalMean

    @classmethod
    def from_histogram(cls, counts: Tensor, knots: Tensor) -> "IntensityRelation":
        """Fit both regressions.

        Args:
            counts: (..., fixed knots, moving knots), non-negative.
            knots: (knots,), the intensity of each bin.

        Returns:
            One relation per histogram.
        """
        joint = (counts + _EPS) / (counts + _EPS).sum((-2, -1), keepdim=True)
        return cls(_fit_conditional_mean(joint, knots), _fit_conditional_mean(joint.mT, knots))

    @property
    def linear_fraction(self) -> Tensor:
        """(..., 1), the fraction of the variance that a line explains, with the sign of its slope."""
        return self.forward.covariance_ratio * self.backward.covariance_ratio.abs()

    @property
    def curve_fraction(self) -> Tensor:
        """(..., 1), the fraction of the variance that the curve of the better direction explains."""
        return self.forward.correlation_ratio.maximum(self.backward.correlation_ratio)


def transfer_contrast(
    fixed: ImagePyramid, moving: ImagePyramid, positions: SamplingGrid, linear_transform: Affine
) -> tuple[ImagePyramid, ImagePyramid]:
    """Map the image that better predicts the other to the other's conditional mean, without synchronizing the device.

    The curve need not be monotonic. It varies smoothly in space, so it also reproduces a bias field.

    Args:
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
        positions: for each fixed voxel, its position in the moving world.
        linear_transform: an approximation of `positions`, which locates the curves in the moving image.

    Returns:
        Both levels. In each channel, one of them keeps its values.
    """
    grid = fixed.grid
    cell_counts = np.clip(np.rint(_CELL_COUNT * grid.extent / grid.edge_length_mm), 1, grid.shape)
    cells = grid.resized(cell_counts.astype(int).tolist())
    counts = _compute_cell_histograms(*fixed.sample_pair(moving, positions), cells)
    counts = counts + _GLOBAL_WEIGHT * counts.mean((1, 2, 3), keepdim=True)
    knots = (torch.arange(_BIN_COUNT, device=counts.device) - 1) / (_BIN_COUNT - 3)  # With a padding bin at each end.
    forward, backward = IntensityRelation.from_histogram(counts, knots)
    advantage = (forward.correlation_ratio - backward.correlation_ratio) * counts.sum((-2, -1))[..., None]
    maps_fixed = advantage.sum((1, 2, 3), keepdim=True) >= 0
    fixed_curves = (forward.mean + forward.deviation).where(maps_fixed, knots)
    moving_curves = knots.where(maps_fixed, backward.mean + backward.deviation)
    return (
        _apply_local_curves(fixed, fixed_curves[..., 1:-1], cells.world_to_voxel),
        _apply_local_curves(moving, moving_curves[..., 1:-1], cells.world_to_voxel @ linear_transform.inverse().matrix),
    )


def _fit_conditional_mean(joint: Tensor, knots: Tensor) -> ConditionalMean:
    p_x, p_y = joint.sum(-1), joint.sum(-2)
    mean = (p_y * knots).sum(-1, keepdim=True)
    variance = (p_y * (knots - mean).square()).sum(-1, keepdim=True) + _EPS
    deviation = (joint * (knots - mean)[..., None, :]).sum(-1) / p_x
    explained_variance = (p_x * deviation.square()).sum(-1, keepdim=True)
    covariance = (p_x * deviation * knots).sum(-1, keepdim=True)
    return ConditionalMean(mean, deviation, explained_variance / variance, covariance / variance)


def _compute_cell_histograms(values: Tensor, warped: Tensor, weight: Tensor, cells: Grid) -> Tensor:
    """Return the joint histograms (C, *cells.shape, bins, bins) in a Gaussian window around each cell."""
    block_shape = np.minimum(round(_CELL_SAMPLE_COUNT ** (1 / cells.ndim)), np.array(values.shape[2:]) // cells.shape)
    volumes = torch.cat((values, warped, weight.expand_as(values)))
    samples = functional.interpolate(volumes, (block_shape * cells.shape).tolist(), mode="nearest-exact")
    blocks = samples.view(3, -1, *np.c_[cells.shape, block_shape].ravel()).permute(0, 1, 2, 4, 6, 3, 5, 7)
    values, warped, weight = blocks.reshape(3, -1, int(block_shape.prod()))
    counts = compute_joint_histogram(values, warped, weight, _BIN_COUNT)
    smoothed = smooth_gaussian(counts.view(-1, *cells.shape, _BIN_COUNT**2).movedim(-1, 1), [_CELL_SIGMA] * 3)
    return smoothed.movedim(1, -1).unflatten(-1, (_BIN_COUNT, _BIN_COUNT))


def _apply_local_curves(level: ImagePyramid, curves: Tensor, world_to_cell: np.ndarray) -> ImagePyramid:
    """Interpolate `curves` (C, *cells, knots) at the position and the intensity of each voxel."""
    values, plane_count, segment_count = level.values.transpose(0, 1), curves.shape[1], curves.shape[-1] - 1
    # Stacking the segments along the first axis reduces the interpolation from four dimensions to three.
    segments = torch.stack((curves[..., :-1], curves.diff()), 1).movedim(-1, 2).flatten(2, 3)
    position = values * segment_count
    index = position.floor().clamp_(0, segment_count - 1)
    coordinates = level.grid.positions.apply_affine(world_to_cell).to_coordinates(values.device)
    coordinates = coordinates.expand(len(values), -1, -1, -1, -1).contiguous()
    coordinates[:, :1].clamp_(0, plane_count - 1).add_(index, alpha=plane_count)
    start, slope = sample_linear(segments, SamplingGrid(level.grid.shape, np.zeros((4, 4)), coordinates)).split(1, 1)
    return replace(level, values=start.addcmul(slope, position.sub_(index)).transpose(0, 1))
