"""Measurements of the size, position and shape of labelled objects."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from transmorph.geometry.grid import apply_affine
from transmorph.geometry.image import Image
from transmorph.io.coordinates import RasterGrid
from transmorph.segmentation.morphology import iter_components

Array = np.ndarray


class ShapeDescriptor(NamedTuple):
    """The shape of one object.

    Attributes:
        length: the longest axis of the ellipsoid with the same second moments.
        width: the shortest axis of that ellipsoid.
        solidity: the object's volume divided by that of its convex hull.
    """

    length: float
    width: float
    solidity: float


def compute_shape_descriptor(mask: Array, spacing: Array) -> ShapeDescriptor:
    """Measure the shape of a mask.

    Args:
        mask: a non-empty 2-D or 3-D boolean array.
        spacing: the voxel size along each axis of `mask`.

    Returns:
        The descriptor, with lengths in the units of `spacing`.
    """
    points = np.argwhere(mask) * spacing
    centered = points - points.mean(0)
    variances = np.linalg.eigvalsh(centered.T @ centered / len(points) + np.diag(spacing**2) / 12)
    width, *_, length = 2 * np.sqrt((mask.ndim + 2) * variances)
    solidity = min(len(points) / ConvexHull(_compute_outer_face_centers(mask)).volume, 1.0)
    return ShapeDescriptor(float(length), float(width), solidity)


def _compute_outer_face_centers(mask: Array) -> Array:
    """Return the centres of the first and last face of each line of voxels. A smooth convex shape fills their hull."""
    centers = []
    for axis, length in enumerate(mask.shape):
        lines = np.nonzero(mask.any(axis))
        ends = mask.argmax(axis)[lines] - 0.5, length - 0.5 - np.flip(mask, axis).argmax(axis)[lines]
        centers += [np.column_stack((*lines[:axis], end, *lines[axis:])) for end in ends]
    return np.vstack(centers)


def get_object_columns(image: Image) -> list[str]:
    """Return the column names of the object table of `image`."""
    axis_names = "xyz"[: image.grid.ndim]
    world_columns = [] if isinstance(image.grid, RasterGrid) else ["r_mm", "a_mm", "s_mm"]
    box_columns = [f"{axis_name}{corner}" for corner in "01" for axis_name in axis_names]
    size_column = "area" if image.grid.ndim == 2 else "volume"
    return ["label", "voxels", size_column, *axis_names, *world_columns, *box_columns, *ShapeDescriptor._fields, "mean"]


def measure_objects(labels: Image, image: Image) -> list[dict[str, float]]:
    """Measure each object's size, centroid, bounding box, shape and mean intensity.

    Args:
        labels: a label map with consecutive labels from 1.
        image: the intensities, on the same grid.

    Returns:
        One row per object, keyed by `get_object_columns`, with floats rounded to six significant digits.
    """
    grid, values, columns = labels.grid, image.data.detach().cpu().numpy(), get_object_columns(image)
    axes, rows = grid.axes, []
    for label, (region, mask) in enumerate(iter_components(labels.numpy()), 1):
        voxel_count = int(mask.sum())
        size = voxel_count * grid.spacing[axes].prod()
        centroid = np.argwhere(mask).mean(0) + [span.start for span in region]
        world_centroid = [] if isinstance(grid, RasterGrid) else apply_affine(grid.affine, centroid).tolist()
        corners = [region[axis].start for axis in axes] + [region[axis].stop for axis in axes]
        shape = compute_shape_descriptor(mask.reshape([mask.shape[axis] for axis in axes]), grid.spacing[axes])
        intensities = values[:, *region][:, mask]
        mean = intensities[np.isfinite(intensities)].mean(dtype=float) if np.isfinite(intensities).any() else math.nan
        cells = [label, voxel_count, size, *centroid[axes], *world_centroid, *corners, *shape, mean]
        cells = [cell if isinstance(cell, int) else float(f"{cell:.6g}") for cell in cells]
        rows.append(dict(zip(columns, cells, strict=True)))
    return rows
