"""Per-voxel label votes in a sparse matrix, whose size does not depend on the number of labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.ops.sample import sample_linear

SparseMatrix = Any  # A SciPy csr_array: one row per voxel, in memory order, and one column per non-zero label.
_CHUNK_SIZE = 1 << 18  # Voxels.
_EPS = np.float32(1e-30)


class LabelVotes:
    """Accumulates weighted label votes. The weight that no label received belongs to the background.

    Args:
        grid: the grid of the fused label map.
    """

    def __init__(self, grid: Grid) -> None:
        from scipy import sparse

        self.grid, self.packed_grid = grid, grid.permute_axes(grid.memory_order)
        self._columns: dict[int, int] = {}
        self._votes = sparse.csr_array((grid.voxel_count, 1), dtype=np.float32)
        self._total = np.zeros(grid.voxel_count, np.float32)

    @property
    def label_ids(self) -> list[int]:
        """The non-zero IDs of all label maps added so far, in ascending order."""
        return sorted(self._columns)

    def compute_label_fractions(self, labels: Image, transform: Transform) -> SparseMatrix:
        """Warp each label's one-hot mask with linear interpolation, and register new label IDs.

        Args:
            labels: the label map.
            transform: maps the world of `grid` to the world of `labels`.

        Returns:
            (voxels, labels) fractions in [0, 1].
        """
        from scipy import sparse

        volume, grid = labels.to_packed()
        values, cpu = volume.cpu().numpy().ravel(), torch.device("cpu")
        is_labelled = values != 0
        ids = np.unique(values[is_labelled])
        id_columns = np.array([self._columns.setdefault(int(label), len(self._columns)) for label in ids], np.int32)
        columns = np.full(len(values), -1, np.int32)
        columns[is_labelled] = id_columns[np.searchsorted(ids, values[is_labelled])]

        positions = transform.map_positions(self.packed_grid.positions).apply_affine(grid.world_to_voxel)
        if positions.displacement is not None:
            positions = positions._replace(displacement=positions.displacement.to(cpu))
        foreground = torch.from_numpy(is_labelled).view(volume.shape).float()
        active = sample_linear(foreground, positions, fill_value=0.0).numpy().ravel() > 0
        points = positions.to_coordinates(cpu)[0].flatten(1).numpy()
        chunks = []
        for start in range(0, self.grid.voxel_count, _CHUNK_SIZE):
            chunk = active[start : start + _CHUNK_SIZE]
            rows = np.flatnonzero(chunk).astype(np.int32)
            corners, weights = _compute_linear_weights(points[:, start + rows], grid.shape)
            valid = (columns[corners] >= 0) & (weights > 0)
            entries = weights[valid], (np.broadcast_to(rows, valid.shape)[valid], columns[corners[valid]])
            chunks.append(sparse.csr_array(entries, shape=(len(chunk), max(len(self._columns), 1))))
        return sparse.vstack(chunks, format="csr")

    def add_votes(self, votes: SparseMatrix, total_weight: np.ndarray) -> None:
        """Accumulate weighted votes.

        Args:
            votes: (voxels, labels) weights.
            total_weight: (voxels,) weights of these votes plus those for the background.
        """
        self._votes.resize(votes.shape)
        self._votes = self._votes + votes
        self._total += total_weight

    def add_label_fractions(self, fractions: SparseMatrix, weight: Tensor) -> None:
        """Accumulate label fractions, multiplied by a per-voxel weight.

        Args:
            fractions: the result of `compute_label_fractions`.
            weight: one value per voxel, in memory order.
        """
        total = weight.cpu().numpy().ravel()
        self.add_votes(fractions.multiply(total[:, None]).tocsr(), total)

    def smooth_votes(self, sigma: float) -> None:
        """Smooth the normalized votes with a separable three-tap Gaussian.

        Args:
            sigma: the standard deviation, in units of the finest spacing.
        """
        from scipy import sparse

        votes = self._votes.multiply(1 / np.maximum(self._total, _EPS)[:, None]).tocsr()
        total, shape = np.ones_like(self._total), self.packed_grid.shape
        for axis in self.packed_grid.axes:
            distance = self.packed_grid.spacing[axis] / (sigma * self.packed_grid.min_spacing)
            neighbour_weight = np.float32(np.exp(-0.5 * distance**2))
            stride = int(np.prod(shape[axis + 1 :]))
            band = neighbour_weight * (np.arange(len(total) - stride) // stride % shape[axis] < shape[axis] - 1)
            kernel = sparse.diags_array([band, np.ones_like(total), band], offsets=(-stride, 0, stride), format="csr")
            votes, total = kernel @ votes, kernel @ total
        self._votes, self._total = votes, total

    def select_labels(self) -> tuple[Image, Image]:
        """Select the label with the highest weight at each voxel. Ties go to the lowest ID.

        Returns:
            The label map, and the selected label's fraction of the total weight.
        """
        votes, ids = self._votes, np.array([*self._columns] or [0], np.int64)
        rows = np.flatnonzero(counts := np.diff(votes.indptr))
        max_weight = np.maximum(self._total - votes.sum(1), 0)
        labels: np.ndarray = np.zeros(self.grid.voxel_count, _select_integer_dtype(ids))
        if len(rows):
            max_vote = np.maximum.reduceat(votes.data, votes.indptr[rows])
            tied = np.where(votes.data == np.repeat(max_vote, counts[rows]), ids[votes.indices], ids.max())
            labels[rows] = np.where(max_vote > max_weight[rows], np.minimum.reduceat(tied, votes.indptr[rows]), 0)
            max_weight[rows] = np.maximum(max_vote, max_weight[rows])
        return self._create_image(labels), self._create_image(self._normalize_weight(max_weight))

    def iter_probabilities(self) -> Iterator[Image]:
        """Iterate over the probability maps.

        Yields:
            The map of the background, then that of each label in `label_ids`.
        """
        yield self._create_image(1 - self._normalize_weight(self._votes.sum(1)))
        by_label = self._votes.tocsc()
        for label in self.label_ids:
            yield self._create_image(self._normalize_weight(by_label[:, [self._columns[label]]].toarray().ravel()))

    def _normalize_weight(self, weight: np.ndarray) -> np.ndarray:
        return (weight / np.maximum(self._total, _EPS)).clip(0, 1).astype(np.float32)

    def _create_image(self, values: np.ndarray) -> Image:
        return Image.from_packed(torch.from_numpy(values).view(1, 1, *self.packed_grid.shape), self.grid)


def _compute_linear_weights(points: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices and interpolation weights, (8, N) or (4, N) in 2-D, for `points` (3, N)."""
    voxels, weights = np.zeros((1, points.shape[1]), np.int64), np.ones((1, points.shape[1]), np.float32)
    for coordinate, length in zip(points, shape, strict=True):
        if length > 1:
            coordinate = coordinate.clip(0, length - 1)
            cell = np.minimum(np.floor(coordinate), length - 2)
            voxels, fraction = voxels * length + cell.astype(np.int64), coordinate - cell
            voxels, weights = np.vstack((voxels, voxels + 1)), np.vstack((weights * (1 - fraction), weights * fraction))
    return voxels, weights


def _select_integer_dtype(ids: np.ndarray) -> type:
    """Return the smallest integer type that holds `ids` and that every image format supports."""
    dtypes = (np.uint8, np.int16, np.int32, np.int64)
    return next(dtype for dtype in dtypes if np.iinfo(dtype).min <= ids.min() and ids.max() <= np.iinfo(dtype).max)
