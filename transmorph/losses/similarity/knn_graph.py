"""Rényi mutual information estimated from the length of a nearest-neighbour graph, without a histogram."""

import functools

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.base import Similarity, standardize_channels
from transmorph.ops.neighbors import find_nearest_neighbors

_MAX_NEIGHBORS = 100
_MAX_SAMPLES = 100_000
_MIN_EDGE_LENGTH = 1e-2  # In standard deviations. Added in quadrature, so that coincident points have a gradient.


class NeighbourGraph(Similarity):
    """The negative of H(fixed) + H(warped) - H(fixed, warped), by entropic graphs; about 0 for independent images.

    Each sampled voxel is a point whose D coordinates are all channels of both images. D times the log-length of
    their nearest-neighbour graph is their Rényi entropy of order 1 - 1/D, up to a constant. Permuting the pairing
    yields the sum of the marginal entropies, with the same constant. Unlike a histogram per channel, this captures
    dependencies between channels.

    Args:
        neighbours: the number of edges per point. More neighbours reduce the gradient's noise; more samples do not.
        samples: the maximum number of sampled voxels. Only these receive a gradient.
        fresh: resample the voxels on every call, for training. Otherwise the loss is deterministic.
    """

    pointwise = True
    local = False
    capturable = False  # The number of voxels with weight is read on the host.

    def __init__(self, neighbours: int = 30, samples: int = 1500, fresh: bool = False) -> None:
        super().__init__()
        if not 1 <= neighbours <= _MAX_NEIGHBORS or not neighbours < samples <= _MAX_SAMPLES:
            raise InputError(
                f"NeighbourGraph needs 1 <= neighbours <= {_MAX_NEIGHBORS} and neighbours < samples <= {_MAX_SAMPLES}, "
                f"but got neighbours={neighbours} and samples={samples}."
            )
        self.neighbours, self.samples, self.fresh = neighbours, samples, fresh

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        count, device = warped.shape[2:].numel(), warped.device
        order = torch.randperm(count, device=device) if self.fresh else torch.from_numpy(_get_permutation(count))
        weight, order = warped.new_ones(()) if weight is None else weight, order.to(device)
        volumes = (fixed.expand_as(warped), warped, weight.expand_as(warped[:, :1]))
        samples = zip(*(volume.flatten(2) for volume in volumes), strict=True)
        return torch.stack([self._measure_sample(order, *sample) for sample in samples])

    def _measure_sample(self, order: Tensor, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        # With a constant order, a small change of the overlap changes only a few of the selected voxels.
        indices = order[weight[0].gt(0)[order]][: self.samples]
        if len(indices) <= self.neighbours:
            return 0 * warped.sum()
        weight = weight[0, indices]
        fixed, warped = (
            standardize_channels(image[None, :, None, None, indices], weight.view(1, 1, 1, 1, -1))[0, :, 0, 0]
            for image in (fixed, warped)
        )
        joint_length = self._compute_mean_edge_length(torch.cat((fixed, warped)), weight)
        independent_length = self._compute_mean_edge_length(torch.cat((fixed, warped.roll(1, 1))), weight)
        return 2 * len(fixed) * torch.log(joint_length / independent_length)

    def _compute_mean_edge_length(self, points: Tensor, weight: Tensor) -> Tensor:
        """Compute the weighted mean edge length in the nearest-neighbour graph of points (D, N)."""
        indices = find_nearest_neighbors(points.T, self.neighbours).T
        edges = points.index_select(1, indices.flatten()).view(len(points), *indices.shape) - points[:, None]
        return ((edges.square().sum(0) + _MIN_EDGE_LENGTH**2).sqrt().mean(0) * weight).sum() / weight.sum()


@functools.lru_cache(4)
def _get_permutation(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)
