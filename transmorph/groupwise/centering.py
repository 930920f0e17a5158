"""Template centering, which makes the mean of the subjects' affine transforms and displacement fields the identity."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.transform import DisplacementFieldTransform, Transform, extract_affine
from transmorph.ops.sample import SamplingGrid, apply_matrix
from transmorph.solvers.folding import remove_folding

_MAX_ITERATIONS = 12
_TOLERANCE = 1e-8  # Of the mean matrix logarithm, in voxel units.
_INVERSE_ITERATIONS = 4


def compute_centering_matrix(matrices: Sequence[np.ndarray], grid: Grid) -> np.ndarray:
    """Find the matrix C for which the logarithms of all `matrix @ C` sum to zero.

    An arithmetic mean of rotated matrices shrinks, so the subjects' poses would change the template's size.

    Args:
        matrices: (4, 4) maps from the template world to each subject's world.
        grid: the template grid. A 2-D grid stays in its plane.

    Returns:
        C, (4, 4).
    """
    from scipy.linalg import expm, logm

    active_axes = np.array([*(length > 1 for length in grid.shape), True])
    centering_matrix = np.eye(4)
    for _ in range(_MAX_ITERATIONS):
        mean = np.mean([logm(matrix @ centering_matrix).real for matrix in matrices], axis=0)
        in_voxels = grid.world_to_voxel @ mean @ grid.affine * np.outer(active_axes, active_axes)
        centering_matrix = centering_matrix @ expm(-grid.affine @ in_voxels @ grid.world_to_voxel)
        if np.abs(in_voxels).max() < _TOLERANCE:
            break
    return centering_matrix


def correct_centering_translation(
    centering_matrix: np.ndarray, matrices: Sequence[np.ndarray], grid: Grid
) -> np.ndarray:
    """Translate a centering matrix so that the grid centre equals the mean of its positions in the subjects.

    Args:
        centering_matrix: the result of `compute_centering_matrix`.
        matrices: (4, 4) maps from the template world to each subject's world.
        grid: the template grid.

    Returns:
        The corrected (4, 4) matrix.
    """
    residual = grid.centre - apply_affine(np.mean(matrices, axis=0) @ centering_matrix, grid.centre)
    offset = grid.affine[:3, grid.axes] @ (grid.world_to_voxel[grid.axes, :3] @ residual)
    return centering_matrix @ create_affine_matrix(offset=offset)


def extract_displacement(transform: Transform, grid: Grid, device: torch.device) -> Image:
    """Compute the displacement field that, followed by `extract_affine(transform)`, equals `transform`.

    Args:
        transform: any transform.
        grid: the grid to sample the field on.
        device: the device of the result.

    Returns:
        Displacement vectors in world mm.
    """
    packed_grid = grid.permute_axes(grid.memory_order)
    displacement = transform.then(extract_affine(transform).inverse()).shift_on(packed_grid, device)
    return Image.from_packed(apply_matrix(packed_grid.affine[:3, :3], displacement), grid)


def compute_mean_field(fields: Iterable[Image]) -> DisplacementFieldTransform:
    """Average displacement fields, with one in memory at a time.

    Args:
        fields: displacement vectors in world mm, all on the same grid.

    Returns:
        The transform of the mean displacement.
    """
    total, count = torch.zeros(()), 0
    for vectors in fields:
        total, count = total + vectors.to_packed()[0], count + 1
    return DisplacementFieldTransform(Image.from_packed(total / count, vectors.grid))


class FieldRecentering:
    """Converts displacement fields from the previous template to the recentered one.

    New template points map to the previous template by `centering_matrix`, then by the inverse of `mean_transform`. The
    new grid may be larger, so fields are extrapolated, whereas a `DisplacementFieldTransform` is zero outside its grid.

    Args:
        grid: the new template grid.
        centering_matrix: (4, 4).
        mean_transform: the subjects' mean displacement field.
    """

    def __init__(self, grid: Grid, centering_matrix: np.ndarray, mean_transform: DisplacementFieldTransform) -> None:
        self._grid = grid.permute_axes(grid.memory_order)
        positions = self._grid.positions.apply_affine(centering_matrix)
        self._inverse = inverse = mean_transform.inverse().vectors.sample_at(positions)
        self._positions = SamplingGrid(positions.shape, positions.matrix, inverse)
        # inverse() is fitted for interpolation between voxels; fixed-point iterations make it exact at these positions.
        for _ in range(_INVERSE_ITERATIONS):
            inverse.sub_(mean_transform.vectors.sample_at(self._positions).add_(inverse), alpha=0.6)
        self._to_voxels = np.linalg.inv(positions.matrix[:3, :3])  # type: ignore[index]

    def __call__(self, vectors: Image) -> DisplacementFieldTransform:
        """Convert one subject's displacement field.

        Args:
            vectors: the result of `extract_displacement` on the previous template grid.

        Returns:
            The field on the new grid, with foldings removed.
        """
        displacement = apply_matrix(self._to_voxels, vectors.sample_at(self._positions) + self._inverse)
        displacement = remove_folding(displacement, self._grid.spacing)
        return DisplacementFieldTransform.from_displacement(displacement, self._grid)
