"""The discrete search: exhaustive block matching of MIND features, regularized by semi-global matching."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.losses import MIND
from transmorph.ops.sample import apply_matrix
from transmorph.ops.search import aggregate_path_costs, compute_cost_volume
from transmorph.ops.warp import resize_displacement
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.stage import ImagePair, StageResult

# Edge length of the search grid if it were a square or a cube, by number of dimensions. It bounds time and memory.
_EDGE_VOXELS = {2: 96, 3: 38}
_MIN_SHRINK_FACTOR = 2
_STAGE_RADIUS_FRACTION = 0.15  # Of the image's edge length.
_WINDOW_VOXELS = 4  # Edge length of the window that `compute_cost_volume` sums.
_UNMATCHED_DISTANCE = 0.8  # Squared feature distance of a voxel without a counterpart, relative to that by chance.
_PENALTY = 0.02  # Per voxel of difference between adjacent nodes. A node's cost ranges from -1 (equal) to about 0.
_PENALTY_FACTORS = (1.0, 2.8, 5.2)  # Each axis aggregates the output of the previous one, whose costs are larger.
_PATH_DECAY = 0.9  # Per node.
_TIE_BREAK_COST = 1e-5  # Makes zero displacement win where nothing has weight.


class SearchResult(NamedTuple):
    """The outcome of `search_displacements`.

    Attributes:
        displacement_mm: (1, 3, *nodes) along the world axes. The nodes cover the extent of the fixed grid.
        cost: the mean matching cost of that displacement, from -1 (equal features) to about 0 (chance).
    """

    displacement_mm: Tensor
    cost: float


def plan_search_grid(pair: ImagePair) -> Grid:
    """Select the grid whose voxels are the steps of the search.

    Args:
        pair: the images.

    Returns:
        A grid over the fixed image, with an even number of voxels along each of its spatial axes.
    """
    grid = pair.fixed.grid
    spacing_mm = max(grid.edge_length_mm / _EDGE_VOXELS[grid.ndim], _MIN_SHRINK_FACTOR * pair.resolution_mm)
    shape = np.maximum(2 * np.round(grid.extent / spacing_mm / 2).astype(int), 2)
    return grid.resized(np.where(np.array(grid.shape) > 1, shape, 1).tolist())


def search_displacements(
    fixed: ImagePyramid, moving: ImagePyramid, transform: Transform, grid: Grid, radii_mm: np.ndarray
) -> SearchResult:
    """Find a piecewise constant displacement, by testing every multiple of the voxel size within a radius.

    Args:
        fixed: the fixed pyramid.
        moving: the moving pyramid, of any modality.
        transform: the transform that is applied after the displacement.
        grid: the result of `plan_search_grid`.
        radii_mm: (3,), the largest displacement along each axis of `grid`.

    Returns:
        The displacement and its cost.
    """
    descriptor, spacing_mm = MIND(radius=0, dilation=1), grid.min_spacing
    fixed_values, fixed_weight = fixed.get_level(spacing_mm).sample_at(grid.positions)
    warped, moving_weight = moving.get_level(spacing_mm).sample_at(transform.map_positions(grid.positions))
    fixed_features, moving_features = (descriptor.compute_features(x.contiguous())[0] for x in (fixed_values, warped))
    scale = (_UNMATCHED_DISTANCE * 2 * fixed_features.var((1, 2, 3)).sum() + 1e-12).rsqrt()
    radii = np.minimum(np.ceil(radii_mm / grid.spacing).astype(int), np.array(grid.shape) // 2).tolist()
    costs = compute_cost_volume(
        torch.cat((scale * fixed_features, fixed_weight[0] / _WINDOW_VOXELS**grid.ndim)),
        torch.cat((scale * moving_features, moving_weight[0])),
        radii,
    )
    costs[(..., *radii)] -= _TIE_BREAK_COST
    aggregated = costs
    for axis, factor in zip(grid.axes, _PENALTY_FACTORS, strict=False):
        aggregated = aggregate_path_costs(aggregated, axis, factor * _PENALTY, _PATH_DECAY)
    labels = aggregated.flatten(3).argmin(3)
    # `torch.unravel_index` imports SymPy, which takes longer than the search.
    candidates = torch.cartesian_prod(*(torch.arange(-radius, radius + 1, device=labels.device) for radius in radii))
    displacement = candidates.T[:, labels]
    cost = costs.flatten(3).gather(3, labels[..., None]).mean().item()
    return SearchResult(apply_matrix(grid.affine[:3, :3], displacement[None].float()), cost)


@dataclass(frozen=True)
class Search:
    """A coarse deformable stage for local motion that exceeds the capture range of gradient descent.

    Attributes:
        name: the stage's name in the results.
    """

    name: str = "search"

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        grid = plan_search_grid(pair)
        radius_mm = _STAGE_RADIUS_FRACTION * grid.edge_length_mm
        pyramids = PairAnalysis(pair, initial_transform).restrict_to_shared_anatomy()
        displacement_mm, _ = search_displacements(*pyramids, initial_transform, grid, np.full(3, radius_mm))
        displacement = apply_matrix(grid.resized(displacement_mm.shape[2:]).world_to_voxel[:3, :3], displacement_mm)
        # Folding is removed at full resolution, because a coarser field can fold between its voxels.
        field = create_diffeomorphic_transform(
            resize_displacement(displacement, pair.fixed.grid.shape), pair.fixed.grid
        )
        diagnostics = {"voxel_mm": round(grid.min_spacing, 3), "radius_mm": round(radius_mm, 3)}
        return StageResult(field.then(initial_transform), diagnostics)
