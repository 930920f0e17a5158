"""Evaluation of a similarity on one pyramid level, at all voxels or at a Halton sample."""

import math

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.transform import Transform
from transmorph.losses import InformationMeasure, Similarity
from transmorph.losses.base import rescale_intensity
from transmorph.ops.histogram import compute_continuous_histogram, compute_partial_volume_histogram
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.objective import generate_jitter


class MetricEvaluator:
    """A similarity as a function of the displacement (3, N), in mm, of N sample points in the fixed image.

    Args:
        metric: the similarity.
        fixed: a level of the fixed image.
        moving: the corresponding level of the moving image.
        initial_transform: the transform that is applied after the displacement.
        density: a key of `DENSITY_ESTIMATORS`.
        sample_count: the size of a Halton sample; None samples one point per voxel.
        at_voxel_centers: whether those points are the voxel centers, instead of seeded random positions.

    Attributes:
        points: (3, N), in mm from the fixed grid's center.
        shape: the arrangement of the N points as a 3-D array.
    """

    def __init__(
        self,
        metric: Similarity,
        fixed: ImagePyramid,
        moving: ImagePyramid,
        initial_transform: Transform,
        density: str = "parzen",
        sample_count: int | None = None,
        at_voxel_centers: bool = False,
    ) -> None:
        self.metric, self.fixed, self.moving = metric, fixed, moving
        self.initial_transform, self.density = initial_transform, density
        grid, device = fixed.grid, fixed.values.device
        if sample_count:
            coordinates = torch.from_numpy(sample_halton_points(fixed, sample_count).T)
            coordinates = coordinates.float().to(device)[None, :, None, None]
        else:
            jitter = None if at_voxel_centers else generate_jitter(grid.shape, device)
            coordinates = SamplingGrid(grid.shape, displacement=jitter).to_coordinates(device)
        if density == "continuous":  # Each sample is a vertex of a simplex whose edges are one voxel long.
            vertices = coordinates.new_tensor(np.eye(3, 4, 1)[:, [0, *(1 + axis for axis in grid.axes)]])
            coordinates = coordinates.reshape(1, 3, 1, 1, -1) + vertices[:, None, :, None]
        self.shape = tuple(coordinates.shape[2:])
        centered_affine = create_affine_matrix(offset=-grid.centre) @ grid.affine
        positions = SamplingGrid(self.shape, create_affine_matrix(0.0), coordinates).apply_affine(centered_affine)
        self.points = positions.to_coordinates(device).reshape(3, -1)
        fixed_values, self.fixed_weight = fixed.sample_at(self.displace_points(0.0))
        self.fixed_values = fixed_values.contiguous()

    def displace_points(self, displacement: Tensor | float) -> SamplingGrid:
        """Return the fixed-world positions of the points after `displacement`."""
        displaced = (self.points + displacement).view(1, 3, *self.shape)
        return SamplingGrid(self.shape, create_affine_matrix(0.0, self.fixed.grid.centre), displaced)

    def compute_loss(self, displacement: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar loss after `displacement`, and the total weight of the overlapping points."""
        positions, warped, weight = self._sample_moving(displacement)
        if self.density in ("partial-volume", "continuous"):
            return self._compute_histogram_loss(positions, warped, weight), weight.sum()
        return self.metric.measure(self.fixed_values, warped, weight)[0], weight.sum()

    def compute_residuals(self, displacement: Tensor) -> Tensor:
        """Return the flattened residuals of a least-squares metric after `displacement`."""
        return self.metric.residuals(self.fixed_values, *self._sample_moving(displacement)[1:]).flatten()

    def _sample_moving(self, displacement: Tensor) -> tuple[SamplingGrid, Tensor, Tensor]:
        positions = self.initial_transform.map_positions(self.displace_points(displacement))
        warped, weight = self.moving.sample_at(positions)
        # The weight is detached, so that no gradient moves poorly matching points out of the overlap.
        return positions, warped, weight.detach() * self.fixed_weight

    def _compute_histogram_loss(self, positions: SamplingGrid, warped: Tensor, weight: Tensor) -> Tensor:
        metric = self.metric
        assert isinstance(metric, InformationMeasure)
        intensity_range = metric.intensity_range or (0, 1)
        fixed = rescale_intensity(self.fixed_values[0], intensity_range)
        if self.density == "continuous":
            moving = rescale_intensity(warped[0, :, 0], intensity_range)
            counts = compute_continuous_histogram(fixed[:, 0], moving, weight[0, 0, 0].amin(0), metric.bins)
        else:
            points = positions.apply_affine(self.moving.grid.world_to_voxel).to_coordinates(weight.device)[0].flatten(1)
            moving = rescale_intensity(self.moving.values[0], intensity_range)
            counts = compute_partial_volume_histogram(fixed.flatten(1), moving, points, weight.flatten(), metric.bins)
        return metric.measure_histogram(counts).mean()


def sample_halton_points(pyramid: ImagePyramid, sample_count: int) -> np.ndarray:
    """Sample the region of non-zero weight with a low-discrepancy Halton sequence.

    Args:
        pyramid: the level to sample.
        sample_count: the maximum number of points.

    Returns:
        Continuous voxel coordinates (N, 3).
    """
    from scipy.stats import qmc

    grid = pyramid.grid
    mask = np.ones(grid.shape, bool) if pyramid.weight is None else (pyramid.weight[0, 0] > 0).cpu().numpy()
    # The sequence fills the mask's bounding box, and points outside the mask are rejected.
    bounds = [np.flatnonzero(mask.any(tuple({0, 1, 2} - {axis})))[[0, -1]] for axis in range(3)]
    low, high = np.transpose(bounds)
    mask_fraction = mask.sum() / (high - low + 1).prod()
    unit_points = np.zeros((math.ceil(sample_count / max(mask_fraction, 0.05)), 3))
    unit_points[:, grid.axes] = qmc.Halton(grid.ndim, scramble=False).random(len(unit_points))
    points = low + unit_points * (high - low)
    points = points[mask[tuple(points.round().astype(int).T)]][:sample_count]
    return points if len(points) else np.argwhere(mask)
