"""The planes in which a grid is displayed, their orientation and their anatomical labels."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.io.coordinates import RasterGrid

# The world axes along each view's horizontal, vertical and slice axis. On screen all three point opposite to RAS,
# which is the radiological convention, and also the orientation of a raster image's columns and rows.
_PLANES = {"Axial": (0, 1, 2), "Coronal": (0, 2, 1), "Sagittal": (1, 2, 0)}
_MIN_FOREGROUND_CONTRAST = 0.1  # The difference from the background, as a fraction of the intensity range.
_MIN_OBLIQUE_COMPONENT = np.sin(np.radians(20))  # A direction tilted by more than 20 degrees gets a second letter.


@dataclass(frozen=True)
class ReportView:
    """One anatomical plane of the fixed grid.

    Attributes:
        name: the name of the plane, or "" for a raster image.
        grid: the fixed grid, with its axes in horizontal, vertical and slice order.
        middle_index: the slice through the middle of the foreground, along the last axis of `grid`.
        anatomical: whether the grid has an anatomical orientation.
    """

    name: str
    grid: Grid
    middle_index: int
    anatomical: bool

    @property
    def edge_vectors(self) -> np.ndarray:
        """The top and left edges of a slice as columns (2, 2), in mm along the screen axes. Shear is preserved."""
        return self._screen_axes.T @ (self.grid.affine[:3, :2] * self.grid.shape[:2])

    @property
    def orientation_labels(self) -> dict[str, str]:
        """The anatomical direction letters at each screen edge; empty for a raster image."""
        right, down = self._screen_axes.T
        directions = {"left": -right, "right": right, "top": -down, "bottom": down}
        return {edge: _format_direction(direction) for edge, direction in directions.items() if self.anatomical}

    @property
    def _screen_axes(self) -> np.ndarray:
        """The world directions (3, 2) of the screen's rightward and downward axes."""
        directions, triangle = np.linalg.qr(self.grid.affine[:3, :2])
        return directions * np.sign(triangle.diagonal())


def select_views(image: Image) -> list[ReportView]:
    """Select the planes to display.

    Args:
        image: the fixed image.

    Returns:
        Three views of a 3-D image, or one of a 2-D image.
    """
    grid, anatomical = _reorient_to_lpi(image.grid), not isinstance(image.grid, RasterGrid)
    middle = _find_foreground_middle(image, grid) if grid.ndim == 3 else [0, 0, 0]
    return [
        ReportView(name if anatomical else "", grid.permute_axes(order), middle[order[2]], anatomical)
        for name, order in _PLANES.items()
        if min(grid.shape[order[0]], grid.shape[order[1]]) > 1
    ]


def compute_foreground(image: Image, grid: Grid) -> Image:
    """Threshold the first channel of an image against its background.

    Args:
        image: the image.
        grid: the output grid.

    Returns:
        A bool mask on `grid`, which is all true if no voxel differs from the background.
    """
    low, high, background = image.intensity_statistics[0][:3]
    values = resample(image, grid, labels=True).data[:1].float()
    mask = (values.clamp(low, high) - background).abs() > _MIN_FOREGROUND_CONTRAST * (high - low)
    return Image(mask | ~mask.any(), grid)


def _reorient_to_lpi(grid: Grid) -> Grid:
    """Permute and flip the axes of `grid` to point as closely as possible left, posterior and inferior."""
    directions = grid.affine[:3, :3] / grid.spacing
    # The third axis of a 2-D image is arbitrary, so it is ignored.
    cosines = np.abs(directions) * (np.array(grid.shape) > 1)
    grid = grid.permute_axes(max(permutations(range(3)), key=lambda order: cosines[:, order].trace()))
    flip = grid.affine.diagonal()[:3] > 0
    flip_matrix = create_affine_matrix(np.where(flip, -1, 1), flip * (np.array(grid.shape) - 1))
    return Grid(grid.shape, grid.affine @ flip_matrix)


def _find_foreground_middle(image: Image, grid: Grid) -> list[int]:
    """Return the voxel of `grid` at the centre of the foreground's bounding box."""
    coarse = grid.resized(np.minimum(grid.shape, 32).tolist())
    indices = np.argwhere(compute_foreground(image, coarse).numpy())
    first, stop = np.round(np.array([indices.min(0), indices.max(0) + 1]) / coarse.shape * grid.shape).astype(int)
    return ((first + stop - 1) // 2).tolist()


def _format_direction(direction: np.ndarray) -> str:
    """Format a direction as in DICOM: the closest of L, R, P, A, I and S, then any other oblique component."""
    order = np.argsort(-np.abs(direction), kind="stable")
    axes = [axis for axis in order if abs(direction[axis]) > _MIN_OBLIQUE_COMPONENT]
    return "".join(("RAS" if direction[axis] > 0 else "LPI")[axis] for axis in axes)
