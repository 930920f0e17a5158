"""Locally weighted label voting, with patch similarity as the weight and a search radius of one voxel."""

from itertools import product

import numpy as np
from torch import Tensor
from torch.nn import functional

from transmorph.groupwise.label_votes import LabelVotes, SparseMatrix
from transmorph.ops.filter import compute_box_mean, smooth_gaussian
from transmorph.preprocessing.pyramid import ImagePyramid

# Gaussian sigmas, in units of the finest spacing: of a patch, and of the local intensity normalization.
_PATCH_SIGMA, _NORMALIZATION_SIGMA = 0.5, 8.0
_MIN_VARIANCE = 1e-4
# A patch with the squared distance d has the weight (d + _DISTANCE_OFFSET) ** -_WEIGHT_EXPONENT.
_DISTANCE_OFFSET, _WEIGHT_EXPONENT = 0.1, 6
_MIN_COVERAGE = 1e-6  # The weight factor outside an atlas's field of view or mask.
_MIN_AXIS_SCALE = 0.6  # Finest spacing / axis spacing. Coarser axes are not searched.
_CHUNK_SIZE = 1 << 17


class AtlasVoter:
    """Accumulates the locally weighted votes of atlases for one target image.

    Args:
        target: the image to label.
        votes: the accumulator, on the grid of `target`.
    """

    def __init__(self, target: ImagePyramid, votes: LabelVotes) -> None:
        self._votes, self._shape = votes, target.grid.shape
        self._axis_scales = target.grid.min_spacing / target.grid.spacing
        self._radii = ((np.array(self._shape) > 1) & (self._axis_scales > _MIN_AXIS_SCALE)).astype(int).tolist()
        self._offsets = np.array([*product(*(range(-radius, radius + 1) for radius in self._radii))])
        self._target = self._normalize_locally(target.values)

    def add_atlas(
        self, warped: Tensor, coverage: Tensor, label_fractions: SparseMatrix, is_monomodal: bool = True
    ) -> None:
        """Add the labels of each voxel's neighbours in an atlas, weighted by patch similarity.

        Args:
            warped: (1, 1, I, J, K), the atlas intensities on the target grid, in memory order.
            coverage: (1, 1, I, J, K), in [0, 1]; 0 outside the atlas's field of view or mask.
            label_fractions: the warped labels, from `LabelVotes.compute_label_fractions`.
            is_monomodal: if false, the atlas's contrast is inverted where it correlates negatively with the target.
        """
        from scipy import sparse

        atlas = self._normalize_locally(warped)
        if not is_monomodal:
            atlas = atlas * self._compute_local_mean(atlas * self._target).sign()
        atlas = functional.pad(atlas, np.repeat(self._radii[::-1], 2).tolist(), mode="replicate")
        labelled = warped.new_tensor(np.diff(label_fractions.indptr) > 0).view(1, 1, *self._shape)
        active = (compute_box_mean(labelled, self._radii).flatten() > 1e-3).cpu().numpy()
        total, weights, coverage = np.zeros(len(active), np.float32), [], coverage.clamp(min=_MIN_COVERAGE)
        for offset in self._offsets + self._radii:
            i, j, k = (slice(lower, lower + size) for lower, size in zip(offset, self._shape, strict=True))
            difference = self._target - atlas[:, :, i, j, k]
            distance = smooth_gaussian(difference.square_(), _PATCH_SIGMA * self._axis_scales)
            similarity = distance.mul_(0.5).add_(_DISTANCE_OFFSET).reciprocal_().pow_(_WEIGHT_EXPONENT)
            weight = similarity.mul_(coverage).flatten().cpu().numpy()
            total += weight
            weights.append(weight[active])

        chunks, row = [], 0
        for start in range(0, len(active), _CHUNK_SIZE):
            chunk = active[start : start + _CHUNK_SIZE]
            index = np.unravel_index(start + np.flatnonzero(chunk), self._shape)
            neighbours = [indices[:, None] + steps for indices, steps in zip(index, self._offsets.T, strict=True)]
            columns = np.ravel_multi_index(neighbours, self._shape, mode="clip").astype(np.int32)
            values = np.stack([weight[row : row + len(columns)] for weight in weights], axis=1)
            row_pointers = (np.r_[0, chunk.cumsum()] * len(weights)).astype(np.int32)
            weight_matrix = sparse.csr_array((values.ravel(), columns.ravel(), row_pointers), (len(chunk), len(active)))
            chunks.append(weight_matrix @ label_fractions)
            row += len(columns)
        self._votes.add_votes(sparse.vstack(chunks, format="csr"), total)

    def _compute_local_mean(self, values: Tensor) -> Tensor:
        return smooth_gaussian(values, _NORMALIZATION_SIGMA * self._axis_scales)

    def _normalize_locally(self, values: Tensor) -> Tensor:
        """Normalize to zero local mean and unit local variance, which removes gain and bias fields."""
        centred = values - self._compute_local_mean(values)
        return centred / (self._compute_local_mean(centred.square()) + _MIN_VARIANCE).sqrt()
