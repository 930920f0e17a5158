"""Surface distances of label maps: between boundary voxels, or area-weighted as in Learn2Reg."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from transmorph.geometry.grid import apply_affine
from transmorph.geometry.image import Image

_CUBE_CORNERS = list(product((0, 1), repeat=3))


class SurfaceDistance(NamedTuple):
    """Distances between two surfaces, in mm.

    Attributes:
        hd95: the larger of the two directed 95th percentiles.
        mean: the mean over the voxels of both surfaces.
    """

    hd95: float
    mean: float


def compute_surface_distances(fixed: Image, warped: Image, labels: Iterable[int]) -> dict[int, SurfaceDistance]:
    """Compute the distances between the boundary voxels of each label in two label maps.

    Args:
        fixed: the fixed label map.
        warped: the warped moving label map.
        labels: the IDs to score.

    Returns:
        Distances by ID, for the labels that occur in both maps.
    """
    fixed_surfaces, warped_surfaces = _extract_surface_voxels(fixed), _extract_surface_voxels(warped)
    distances = {}
    for label in labels:
        if label in fixed_surfaces and label in warped_surfaces:
            forward = _compute_nearest_distances(fixed_surfaces[label], warped_surfaces[label])
            backward = _compute_nearest_distances(warped_surfaces[label], fixed_surfaces[label])
            hd95 = max(np.percentile(forward, 95), np.percentile(backward, 95))
            distances[label] = SurfaceDistance(float(hd95), float(np.concatenate((forward, backward)).mean()))
    return distances


def _compute_nearest_distances(points: np.ndarray, surface: np.ndarray) -> np.ndarray:
    return KDTree(surface, balanced_tree=False, compact_nodes=False).query(points)[0]


def _extract_surface_voxels(image: Image) -> dict[int, np.ndarray]:
    """Return each non-zero label's voxels that are face-adjacent to another label or the border, in world mm."""
    volume, grid = image.to_packed()
    labels = volume[0, 0].cpu().numpy()
    boundary = np.zeros(labels.shape, bool)
    for axis in grid.axes:
        values, is_boundary = np.moveaxis(labels, axis, 0), np.moveaxis(boundary, axis, 0)
        differs = values[1:] != values[:-1]
        is_boundary[1:] |= differs
        is_boundary[:-1] |= differs
        is_boundary[[0, -1]] = True
    boundary &= labels != 0
    boundary_labels = labels[boundary]
    order = np.argsort(boundary_labels, kind="stable")
    ids, starts = np.unique(boundary_labels[order], return_index=True)
    points = apply_affine(grid.affine, np.argwhere(boundary)[order])
    return dict(zip(map(int, ids), np.split(points, starts)[1:], strict=True))


def compute_area_weighted_hd95(fixed: np.ndarray, warped: np.ndarray, labels: Sequence[int]) -> dict[int, float]:
    """Compute the 95% Hausdorff distance weighted by surface area (Nikolov et al., 2021).

    Args:
        fixed: (X, Y, Z) labels.
        warped: (X, Y, Z) labels.
        labels: the IDs to score.

    Returns:
        Distances in voxels by ID. The distance is infinite if either map lacks the label.
    """
    fixed_surfaces, warped_surfaces = (_extract_surface_elements(volume, labels) for volume in (fixed, warped))
    distances = dict.fromkeys(labels, math.inf)
    for label in fixed_surfaces.keys() & warped_surfaces.keys():
        forward = _compute_directed_hd95(*fixed_surfaces[label], warped_surfaces[label][0])
        distances[label] = max(forward, _compute_directed_hd95(*warped_surfaces[label], fixed_surfaces[label][0]))
    return distances


def _compute_directed_hd95(points: np.ndarray, areas: np.ndarray, surface: np.ndarray) -> float:
    distances = _compute_nearest_distances(points, surface)
    return float(np.quantile(distances, 0.95, weights=areas, method="inverted_cdf"))


def _extract_surface_elements(volume: np.ndarray, labels: Sequence[int]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return the voxel corners on each present label's surface, and the area of the surface element at each."""
    ids = np.unique(labels)
    ranks = np.empty_like(volume, np.min_scalar_type(len(ids)))  # 1-based; 0 for any other label.
    for plane, plane_ranks in zip(volume.T, ranks.T, strict=True):
        nearest = np.searchsorted(ids, plane).clip(max=len(ids) - 1)
        plane_ranks[...] = (nearest + 1) * (ids[nearest] == plane)
    surfaces = {}
    for label, box in zip(ids, ndimage.find_objects(ranks), strict=False):
        if box is not None:
            inside = np.pad(volume[box] == label, 1).view(np.uint8)
            codes = np.zeros(np.subtract(inside.shape, 1), np.uint8)
            for bit, corner in enumerate(_CUBE_CORNERS):
                window = tuple(slice(start, start + size) for start, size in zip(corner, codes.shape, strict=True))
                codes |= inside[window] << bit
            on_surface = (codes != 0) & (codes != 255)
            origin = np.array([axis_slice.start for axis_slice in box])
            surfaces[int(label)] = np.argwhere(on_surface) + origin, _build_area_table()[codes[on_surface]]
    return surfaces


@cache
def _build_area_table() -> np.ndarray:
    """Tabulate the marching-cubes surface area of a 2x2x2 neighbourhood, indexed by its 8-bit occupancy code."""
    from skimage.measure import marching_cubes, mesh_surface_area

    areas = np.zeros(256)
    for code in range(1, 255):
        cube = (code >> np.arange(8) & 1).reshape(2, 2, 2)
        # Triangulate around the minority voxels, so that a region and its complement have the same surface.
        vertices, faces, *_ = marching_cubes(cube if cube.sum() <= 4 else 1 - cube, 0.5, method="lorensen")
        areas[code] = mesh_surface_area(vertices.astype(np.float64), faces)
    return areas
