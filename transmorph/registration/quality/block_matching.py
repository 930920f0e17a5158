"""The residual misalignment of a registration, measured by exhaustive block matching of gradient directions.

The search has no smoothness term, so it does not share a solver's local optimum. It is least independent of the
multimodal solver, whose coarse levels also compare gradient directions, though of equalized images. Between
modalities, a match counts only if the images' joint intensity distribution prefers it too.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid, apply_affine
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.search import compute_cost_volume
from transmorph.registration.quality.joint_intensity import JointIntensityModel
from transmorph.runtime.device import copy_to_device

# By number of dimensions, in voxels of the level. A window in a slice must be wider to contain as many edges.
_SEARCH_RADIUS_VOXELS = {2: 6, 3: 2}
_WINDOW_SIGMA_VOXELS = {2: 7.0, 3: 2.8}
_PENALTY_PER_VOXEL = {2: 0.01, 3: 0.02}  # In units of agreement. It suppresses chance matches, and those along an edge.
_PRIOR_WEIGHT = 0.3  # Relative to a typical block's edge weight. It shrinks the agreement of blocks with few edges.
_POOREST_FRACTION = 0.05  # Of the total edge weight.
_MISMATCH_WEIGHT = 0.02  # Of 1 - agreement, relative to the gain. It ranks the blocks that have no better match.
_CERTAIN_GAIN = 0.08  # The relative gain from which the distance to a match counts in full as the block's error.
_MIN_TESTED_GAIN = 0.02  # A match of a smaller relative gain is not tested against the intensities.
_MIN_PMI_GAIN_NATS = 0.02  # Between modalities, a match that gains less is refuted.
_CERTAIN_PMI_GAIN_NATS = 0.5  # Like `_CERTAIN_GAIN`, and added to it, since edges gain less between modalities.
_MAX_MULTIMODAL_CORRELATION = 0.9  # Images of more strongly correlated intensities show the same boundaries.


class EdgeField(NamedTuple):
    """The edges of an image on the grid of the fixed level.

    Attributes:
        gradient: (1, 3, I, J, K), with a norm near 1 on edges and near 0 elsewhere.
        weight: (1, 1, I, J, K), the joint weight of this image and the fixed one.
        values: (1, C, I, J, K), the intensities.
    """

    gradient: Tensor
    weight: Tensor
    values: Tensor


class Rival(NamedTuple):
    """A further candidate for every block, beyond the search radius.

    Where a smooth field drags a static structure along with a sliding organ, it also shears it. Then no translation of
    the warped image matches, but the undeformed image does.

    Attributes:
        edges: of the moving image under another transform.
        distance_mm: (1, 1, I, J, K), between the positions under that transform and under the assessed one.
    """

    edges: EdgeField
    distance_mm: Tensor


class Residual(NamedTuple):
    """A summary of `match_blocks`. Means are weighted by the edges that both images cover.

    Attributes:
        mean_gain: by how much the blocks' best matches exceed their present agreement, which is 1 at best.
        mean_mm: the mean distance to those matches.
        local_error_mm: the mean of the largest 5% of those distances, each scaled down if its relative gain is small.
            That is the block's gain over 1 minus its best agreement, since chance gains grow with that remainder.
        poorest_position: (3,), the centre of the most poorly matched block, in the fixed world.
        poorest_mm: the distance from that block to its best match.
    """

    mean_gain: float
    mean_mm: float
    local_error_mm: float
    poorest_position: np.ndarray
    poorest_mm: float


def match_blocks(fixed_gradient: Tensor, warped: EdgeField, grid: Grid, rival: Rival | None = None) -> Tensor:
    """Search for the translation at which each block of the fixed image agrees best with the warped image.

    Args:
        fixed_gradient: (1, 3, *grid.shape), normalized like that of `warped`.
        warped: the edges of the moving image under the assessed transform.
        grid: the grid of the level.
        rival: a further candidate, or None.

    Returns:
        (6, *block counts): each block's present agreement, that of its best match, the distance to that match in mm,
        the block's edge weight, the agreement of a perfect match, and the match's label, which is -1 for `rival`.
    """
    device, ndim = fixed_gradient.device, grid.ndim
    fixed = _compute_direction_features(warped._replace(gradient=fixed_gradient), grid)
    sigmas, offsets = _get_search_geometry(grid)
    scores = compute_cost_volume(fixed, _compute_direction_features(warped, grid), offsets[-1].tolist()).flatten(3)
    # A perfect match to edges of weight 1 gives the cost of the fixed weights alone.
    candidates = [torch.cat((fixed[:-1], torch.ones_like(fixed[-1:])))]
    candidates += [_compute_direction_features(rival.edges, grid)] if rival else []
    unshifted = torch.cat([compute_cost_volume(fixed, features, [0, 0, 0]).flatten(3) for features in candidates], 3)
    weights = unshifted[..., 0]
    prior_weight = _PRIOR_WEIGHT * weights.square().sum() / (1e-9 - weights.sum()) + 1e-9
    for axis, sigma in enumerate(sigmas):
        window = copy_to_device(_create_window_matrix(grid.shape[axis], sigma), device, scores.dtype)
        scores, unshifted = (
            (window @ x.reshape(x.shape[:axis].numel(), x.shape[axis], -1)).view(
                *x.shape[:axis], -1, *x.shape[axis + 1 :]
            )
            for x in (scores, unshifted)
        )
    normalizer = unshifted[..., :1] - prior_weight  # Costs are negative.
    distances_mm = copy_to_device(np.linalg.norm(offsets * grid.spacing, axis=1), device, scores.dtype)
    agreements = scores.div_(normalizer).sub_(distances_mm, alpha=_PENALTY_PER_VOXEL[ndim] / grid.min_spacing)
    best, labels = agreements.max(3)
    residual_mm, (perfect, *rival_agreement) = distances_mm[labels], (unshifted / normalizer).unbind(3)
    if rival:
        rival_mm = resize_antialiased(rival.distance_mm, tuple(best.shape))[0, 0]
        prefers_rival = rival_agreement[0] > best
        residual_mm, labels = torch.where(prefers_rival, rival_mm, residual_mm), labels.masked_fill(prefers_rival, -1)
        best = best.maximum(rival_agreement[0])
    present = agreements[..., len(offsets) // 2]
    return torch.stack((present, best, residual_mm, -unshifted[..., 0], perfect, labels.to(best.dtype)))


def summarize_blocks(blocks: np.ndarray, intensities: np.ndarray, grid: Grid) -> Residual:
    """Reduce the result of `match_blocks` to a few numbers.

    Args:
        blocks: (6, *block counts), on the host.
        intensities: the result of `stack_intensities`, on the host.
        grid: the grid that was passed to `match_blocks`.

    Returns:
        The summary.
    """
    present, best, distances_mm, weights, perfect, labels = blocks.reshape(6, -1).astype(float)
    weights /= weights.sum() + 1e-12
    gains = (best - present) / (1 - best)
    certainties, indices = gains / _CERTAIN_GAIN, np.flatnonzero(gains > _MIN_TESTED_GAIN)
    model = JointIntensityModel(intensities[0], intensities[1::2], intensities[2::2]) if len(indices) else None
    if model and model.correlation <= _MAX_MULTIMODAL_CORRELATION:
        pmi_gains = _compute_pmi_gains(model, grid, blocks.shape[1:], indices, labels[indices].astype(int))
        certainties[indices] += pmi_gains / _CERTAIN_PMI_GAIN_NATS
        refuted = indices[pmi_gains < _MIN_PMI_GAIN_NATS]
        gains[refuted], distances_mm[refuted], best[refuted] = 0, 0, present[refuted]
    errors_mm = distances_mm * np.minimum(certainties, 1)
    order = np.argsort(-errors_mm)
    tail_weights = np.diff(np.minimum(weights[order].cumsum() / _POOREST_FRACTION, 1), prepend=0)
    poorest = np.argmax(gains + _MISMATCH_WEIGHT * (perfect - present))
    block_index = np.array(np.unravel_index(poorest, blocks.shape[1:]))
    position = apply_affine(grid.resized(blocks.shape[1:]).affine, block_index)
    error_mm = tail_weights @ errors_mm[order]
    return Residual(weights @ (best - present), weights @ distances_mm, error_mm, position, distances_mm[poorest])


def stack_intensities(fixed_values: Tensor, warped: EdgeField, rival: Rival | None = None) -> Tensor:
    """Collect the intensities that `summarize_blocks` needs, for one copy to the host.

    Args:
        fixed_values: (1, C, I, J, K).
        warped: as passed to `match_blocks`.
        rival: as passed to `match_blocks`.

    Returns:
        (3 or 5, I, J, K): the fixed image's first channel, then that channel and the weight of `warped` and `rival`.
    """
    fields = [warped, rival.edges] if rival else [warped]
    volumes = [volume for field in fields for volume in (field.values[:, :1], field.weight)]
    return torch.cat([fixed_values[:, :1], *volumes], 1)[0]


def _compute_pmi_gains(
    model: JointIntensityModel, grid: Grid, block_counts: tuple[int, ...], indices: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the gain in nats of the match `labels` (N,) of each block of the flat `indices` (N,)."""
    sigmas, offsets = _get_search_geometry(grid)
    centres = (np.column_stack(np.unravel_index(indices, block_counts)) + 0.5) * grid.shape / block_counts
    is_rival = labels[:, None] < 0
    matches = np.hstack((is_rival, offsets[labels] * ~is_rival))
    return model.compute_pmi_gains(centres.astype(int), sigmas, matches)


def _get_search_geometry(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the window's sigmas (3,) and the translation (labels, 3) of each label, in voxels."""
    voxel_scales = grid.min_spacing / grid.spacing
    radii = np.minimum(np.round(_SEARCH_RADIUS_VOXELS[grid.ndim] * voxel_scales).astype(int), np.array(grid.shape) // 2)
    return _WINDOW_SIGMA_VOXELS[grid.ndim] * voxel_scales, np.indices(2 * radii + 1).reshape(3, -1).T - radii


def _compute_direction_features(edges: EdgeField, grid: Grid) -> Tensor:
    """Return features and a weight for which `compute_cost_volume` sums minus the squared cosine above chance.

    The features are the traceless part of the unit gradient's outer product, with a squared norm of 1/2.
    """
    components = torch.stack([edges.gradient[0, axis] for axis in grid.axes])
    squared_norm = components.square().sum(0, keepdim=True)
    x, y, *rest = components * squared_norm.clamp(min=1e-12).rsqrt()
    features = [x * x - y * y, 2 * x * y]
    if rest:
        features += [2 * x * rest[0], 2 * y * rest[0], 3**0.5 * (rest[0] * rest[0] - 1 / 3)]
    return torch.cat((torch.stack(features) * (3 / 8 if rest else 1 / 2) ** 0.5, squared_norm * edges.weight[0]))


def _create_window_matrix(voxel_count: int, sigma_voxels: float) -> np.ndarray:
    """Return the Gaussian weights (blocks, nodes) along an axis whose cost volume has one node per 2 voxels."""
    nodes = 2 * np.arange((voxel_count + 1) // 2) + 1
    block_count = min(len(nodes), int(np.ceil(voxel_count / sigma_voxels)))
    centres = (np.arange(block_count) + 0.5) * voxel_count / block_count
    exponents = 0.5 * ((nodes - centres[:, None]) / sigma_voxels) ** 2
    weights = np.exp(exponents.min(1, keepdims=True) - exponents)
    weights[weights < 1e-6] = 0  # Denormal numbers are slow.
    return weights / weights.sum(1, keepdims=True)
