"""The `surface` stage: iterative closest point (ICP) alignment of the two body surfaces."""

import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.transform import Transform
from transmorph.solvers.choices import validate_variant
from transmorph.solvers.foreground import compute_body_mask
from transmorph.solvers.initialization.point_fit import create_homogeneous_matrix, transform_points
from transmorph.solvers.initialization.resampling import IsotropicImage, resample_isotropic_pair
from transmorph.stage import ImagePair, StageResult

_VOXEL_COUNT = {2: 100_000, 3: 250_000}
_MIN_POINT_COUNT = 20
_MAX_QUERY_COUNT = 1500  # Per surface and iteration.
_MAX_ITERATIONS = 40
_TOLERANCE_VOXELS = 0.01


class _PointCloud(NamedTuple):
    points: np.ndarray  # (N, ndim), in frame coordinates.
    normals: np.ndarray  # (N, ndim), outward and of unit length.


@dataclass(frozen=True)
class Surface:
    """Aligns the surfaces of the two body masks, regardless of their contents. It is robust to partial overlap.

    Attributes:
        variant: the transform type: `rigid`, `similarity` or `affine`.
        name: the stage's name in the results.
    """

    VARIANTS: ClassVar[tuple[str, ...]] = ("rigid", "similarity", "affine")

    variant: str = "rigid"
    name: str = "surface"

    def __post_init__(self) -> None:
        validate_variant("surface", self.variant, self.VARIANTS)

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        frame, *arrays = resample_isotropic_pair(pair, initial_transform, _VOXEL_COUNT[pair.fixed.grid.ndim])
        fixed, moving = (_extract_surface(array, image.name) for array, image in zip(arrays, pair.images, strict=True))
        centroid_matrix = create_homogeneous_matrix(np.eye(frame.ndim), fixed.points.mean(0), moving.points.mean(0))
        initial_matrices, spacing_mm = (np.eye(frame.ndim + 1), centroid_matrix), arrays[0].spacing_mm
        # Rigid first: with a free scale, a distant surface would collapse onto the nearest part of the other.
        fits = (_run_icp(fixed, moving, initial_matrix, "rigid", spacing_mm) for initial_matrix in initial_matrices)
        distance_mm, matrix = min(fits, key=lambda fit: fit[0])
        if self.variant != "rigid":
            distance_mm, matrix = _run_icp(fixed, moving, matrix, self.variant, spacing_mm)
        transform = frame.to_world_affine(matrix).then(initial_transform)
        return StageResult(transform, {"distance_mm": round(distance_mm, 3)}, {"nothing": initial_transform})


def _extract_surface(image: IsotropicImage, image_name: str) -> _PointCloud:
    """Return the body mask's isosurface, except where the field of view or a mask truncates the body."""
    from scipy import ndimage
    from skimage.measure import find_contours, marching_cubes

    mask = ndimage.gaussian_filter(compute_body_mask(image.values).astype(np.float32), 1, mode="nearest")
    points = np.empty((0, mask.ndim))
    if mask.min() < 0.5 < mask.max():
        points = np.concatenate(find_contours(mask, 0.5)) if mask.ndim == 2 else marching_cubes(mask, 0.5)[0]
        points = points[image.is_interior(points)]
    if len(points) < _MIN_POINT_COUNT:
        raise InputError(
            f"{image_name}: the surface stage needs a boundary between body and background, but finds {len(points)} "
            "points. A mask must include some background; to align two masks, pass them as the images."
        )
    normals = -np.transpose(
        [ndimage.map_coordinates(derivative, points.T, order=1) for derivative in np.gradient(mask)]
    )
    normals = normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9)
    return _PointCloud(image.to_frame_coordinates(points), normals)


def _compute_frame_generators(transform_type: str, ndim: int) -> np.ndarray:
    """Return the infinitesimal generators (P, ndim + 1, ndim + 1) of a transform group on frame coordinates."""
    identity = np.eye(ndim + 1)
    axes = identity[:-1]
    translations = [np.outer(axis, identity[-1]) for axis in axes]
    if transform_type == "affine":
        return np.array(translations + [np.outer(row, column) for row, column in itertools.product(axes, repeat=2)])
    rotations = [np.outer(row, column) - np.outer(column, row) for row, column in itertools.combinations(axes, 2)]
    return np.array(translations + rotations + [identity - np.diag(identity[-1])] * (transform_type == "similarity"))


def _run_icp(
    fixed: _PointCloud, moving: _PointCloud, matrix: np.ndarray, transform_type: str, spacing_mm: float
) -> tuple[float, np.ndarray]:
    """Refine `matrix` by symmetric point-to-plane ICP (Chen and Medioni); return the median distance and the matrix."""
    from scipy.linalg import expm
    from scipy.spatial import KDTree

    generators = _compute_frame_generators(transform_type, len(matrix) - 1)
    fixed_tree, moving_tree = KDTree(fixed.points), KDTree(moving.points)
    fixed_queries, moving_queries = (
        np.arange(0, len(cloud.points), 1 + len(cloud.points) // _MAX_QUERY_COUNT) for cloud in (fixed, moving)
    )
    for _ in range(_MAX_ITERATIONS):
        _, nearest_fixed = fixed_tree.query(transform_points(np.linalg.inv(matrix), moving.points[moving_queries]))
        _, nearest_moving = moving_tree.query(transform_points(matrix, fixed.points[fixed_queries]))
        fixed_indices, moving_indices = np.r_[fixed_queries, nearest_fixed], np.r_[nearest_moving, moving_queries]
        points, normals = transform_points(matrix, fixed.points[fixed_indices]), moving.normals[moving_indices]
        residuals = moving.points[moving_indices] - points
        distances = np.linalg.norm(residuals, axis=1)
        normals_agree = (fixed.normals[fixed_indices] @ matrix[:-1, :-1].T * normals).sum(1) > 0
        weights = normals_agree / (1 + (distances / (2 * np.median(distances) + 0.5 * spacing_mm)) ** 2) ** 2
        velocities = np.einsum("gab,nb->nag", generators[:, :-1], np.c_[points, np.ones(len(points))])
        jacobian = np.einsum("na,nag->ng", normals, velocities)
        # Damping constrains the rotation of a rotationally symmetric surface.
        damping = 1e-3 * np.einsum("nag,nah->gh", velocities, velocities, optimize=True)
        hessian = (weights * jacobian.T) @ jacobian + damping
        step = np.linalg.lstsq(hessian, (weights * jacobian.T) @ (residuals * normals).sum(1))[0]
        matrix = expm(np.tensordot(step, generators, 1)) @ matrix
        if np.abs(velocities @ step).max() < _TOLERANCE_VOXELS * spacing_mm:
            break
    return float(np.median(distances)), matrix
