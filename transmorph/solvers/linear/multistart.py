"""Initial transforms for the multi-start search of the linear stages."""

from collections.abc import Iterator

import numpy as np

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import Affine, Transform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_host
from transmorph.solvers.auto.parametric import is_partial_view
from transmorph.solvers.generators import get_rotation_axes
from transmorph.stage import COARSE_VOXEL_COUNT, ImagePair

_ROTATION_RADIANS = np.radians(25)
_SCALE_FACTOR = 1.15
_SCALE_RANGE = (0.4, 2.5)  # Of the scale that is estimated from the radii of gyration.
_TRANSLATION_FRACTION, _LATTICE_FRACTION = 0.2, 0.3  # Of the fixed image's edge length.


def generate_initial_transforms(
    fixed: ImagePyramid, moving: ImagePyramid, initial_matrix: np.ndarray, transform_type: str
) -> np.ndarray:
    """Generate candidates that align the grid centers or the centroids, with rotations, translations and scales.

    Args:
        fixed: a coarse level of the fixed image.
        moving: the corresponding level of the moving image.
        initial_matrix: (4, 4), the current fixed-to-moving matrix.
        transform_type: `translation`, `rigid`, `similarity` or `affine`.

    Returns:
        Fixed-to-moving matrices (B, 4, 4), of which the first is `initial_matrix`.
    """
    has_scale = transform_type in ("similarity", "affine")
    grid, directions = fixed.grid, fixed.grid.directions
    (fixed_centroid, fixed_radius), (moving_centroid, moving_radius) = compute_moments(fixed, moving)

    def create_matrix(
        source: np.ndarray, rotation: np.ndarray | None = None, scale: float = 1, target: np.ndarray = moving_centroid
    ) -> np.ndarray:
        linear = initial_matrix[:3, :3] @ (np.eye(3) + (scale - 1) * directions.T @ directions)
        linear = linear if rotation is None else linear @ create_rotation_matrix(rotation)
        return create_affine_matrix(linear, target - linear @ source)

    rotation_axes = () if transform_type == "translation" else get_rotation_axes(grid)
    rotations = [sign * _ROTATION_RADIANS * axis for axis in rotation_axes for sign in (-1, 1)]
    offsets = [sign * _TRANSLATION_FRACTION * grid.edge_length_mm * axis for axis in directions for sign in (-1, 1)]
    matrices = [initial_matrix, create_matrix(grid.centre, target=moving.grid.centre), create_matrix(fixed_centroid)]
    matrices += [create_matrix(fixed_centroid, rotation) for rotation in rotations]
    matrices += [create_matrix(fixed_centroid + offset) for offset in offsets]
    if grid.ndim == 2:  # In 2-D, candidates are cheap and local optima are more frequent.
        matrices += [create_matrix(fixed_centroid + offset / 2, vector) for vector in rotations for offset in offsets]
        matrices += [create_matrix(fixed_centroid, factor * vector) for vector in rotations for factor in (0.5, 1.7)]
    if has_scale:
        matrices += [create_matrix(fixed_centroid, scale=scale) for scale in (_SCALE_FACTOR, 1 / _SCALE_FACTOR)]
    if is_partial_view(grid, moving.grid):
        lattice = np.indices((7,) * grid.ndim).reshape(grid.ndim, -1).T - 3
        for index in lattice[np.linalg.norm(lattice, axis=1) <= 3]:
            offset = index @ directions * _LATTICE_FRACTION * grid.edge_length_mm
            matrices.append(initial_matrix @ create_affine_matrix(offset=offset))
    elif has_scale and not 1 / _SCALE_FACTOR < moving_radius / fixed_radius < _SCALE_FACTOR:
        matrices.append(
            create_matrix(fixed_centroid, scale=float(np.clip(moving_radius / fixed_radius, *_SCALE_RANGE)))
        )
    return np.array(matrices)


def align_centroids(pair: ImagePair, initial_transform: Affine) -> Transform:
    """Append the translation that aligns the intensity centroids.

    Args:
        pair: the images.
        initial_transform: the fixed-to-moving transform to start from.

    Returns:
        A transform that maps the fixed centroid to the moving centroid.
    """
    (fixed_centroid, _), (moving_centroid, _) = compute_moments(*pair.select_levels(COARSE_VOXEL_COUNT))
    translation = moving_centroid - initial_transform.map_points(fixed_centroid)
    return initial_transform.then(Affine(create_affine_matrix(offset=translation)))


def deduplicate_matrices(matrices: np.ndarray, grid: Grid) -> np.ndarray:
    """Remove each matrix that is within one voxel of an earlier one at every corner of the grid.

    Args:
        matrices: (B, 4, 4), in order of preference.
        grid: the fixed grid.

    Returns:
        The remaining matrices, in the same order.
    """
    corners = apply_affine(grid.affine, np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(grid.shape) - 1))
    mapped = np.array([apply_affine(matrix, corners) for matrix in matrices])
    indices: list[int] = []
    for index, points in enumerate(mapped):
        if (np.abs(mapped[indices] - points).max((1, 2)) > grid.min_spacing).all():
            indices.append(index)
    return matrices[indices]


def compute_moments(*levels: ImagePyramid) -> Iterator[tuple[np.ndarray, float]]:
    """Compute the moments of the weighted intensities of images.

    Args:
        levels: a coarse level of each image.

    Yields:
        Each image's centroid (3,) and radius of gyration, in world mm.
    """
    images = [(level.values if level.weight is None else level.values * level.weight)[0].mean(0) for level in levels]
    for level, image in zip(levels, copy_to_host(*images), strict=True):
        masses, grid = image.double().numpy() + 1e-12, level.grid
        marginals = [masses.sum(axes) / masses.sum() for axes in ((1, 2), (0, 2), (0, 1))]
        means, mean_squares = (np.array([p @ np.arange(len(p)) ** power for p in marginals]) for power in (1, 2))
        yield apply_affine(grid.affine, means), float(np.sqrt(abs(mean_squares - means**2) @ grid.spacing**2))
