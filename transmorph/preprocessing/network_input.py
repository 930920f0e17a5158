"""Conversion of images to the spacing, orientation and intensity range that a network was trained on."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.intensity import IntensityStatistics
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid

# The axes are perturbed, so that ties (a slice in another plane, a rotation by 45 degrees) are broken in world
# coordinates and not by the storage order of the file.
_AXES = np.eye(3) + 1e-3 * np.sqrt([[0, 2, 3], [5, 0, 7], [11, 13, 0]])
_DIRECTIONS = dict(zip("RASLPI", np.concatenate((_AXES, -_AXES)), strict=True))
MAX_NETWORK_VOXELS = 2**28
_FOREGROUND_THRESHOLD = 0.05  # The distance from the background, as a fraction of the image's robust range.
_RANGE_TOLERANCE = 0.05  # fraction of `intensity_range`
_MIN_DOWNSAMPLING_FACTOR = 1.3


@dataclass(frozen=True)
class NetworkPreprocessor:
    """The input convention of a network. The last two attributes are for weights trained on one data set only.

    Attributes:
        spacing: for each of the network's axes, in mm.
        orientation: for each axis, the letter of RASLPI towards which the index increases.
        intensity_range: the range that is mapped to [0, 1]. None selects each image's robust range, as suits MRI.
        stray_peak: if set, an image whose robust range does not match `intensity_range` is not clipped; its robust
            range is mapped to [0, stray_peak] instead.
        frame: the shape of the training images, in voxels.
    """

    spacing: tuple[float, ...]
    orientation: str
    intensity_range: tuple[float, float] | None = None
    stray_peak: float | None = None
    frame: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "spacing", tuple(map(float, self.spacing)))
        axes = {"RASLPI".find(letter) % 3 for letter in self.orientation if letter in _DIRECTIONS}
        is_spacing_valid = self.ndim in (2, 3) and all(0 < spacing < math.inf for spacing in self.spacing)
        if not (is_spacing_valid and len(axes) == len(self.orientation) == self.ndim):
            raise InputError(
                f"Spacing {list(self.spacing)} and orientation {self.orientation!r} must specify a positive value and "
                "a letter of RASLPI for each axis, such as [1, 1, 1] and RAS."
            )
        if self.intensity_range is not None:
            bounds = tuple(map(float, self.intensity_range))
            if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
                raise InputError(f"The intensity range {list(bounds)} must be [low,high], with low below high.")
            object.__setattr__(self, "intensity_range", bounds)
        if self.stray_peak is not None and not 0 < self.stray_peak <= 1:
            raise InputError(f"stray_peak={self.stray_peak} must be above 0, and at most 1.")
        if self.frame is not None:
            frame = tuple(map(int, self.frame))
            if len(frame) != self.ndim or min(frame) < 2 or math.prod(frame) > MAX_NETWORK_VOXELS:
                raise InputError(
                    f"The frame {list(frame)} must have {self.ndim} axis lengths of 2 or more, "
                    f"and at most {MAX_NETWORK_VOXELS} voxels."
                )
            object.__setattr__(self, "frame", frame)

    @property
    def ndim(self) -> int:
        """The number of spatial axes of the network."""
        return len(self.spacing)

    @classmethod
    def fit(
        cls, grids: Sequence[Grid], intensities: Sequence[IntensityStatistics], orientation: str | None = None
    ) -> "NetworkPreprocessor":
        """Derive the convention from a training set.

        Args:
            grids: the grid of each image.
            intensities: the intensity statistics of each image.
            orientation: overrides the most frequent orientation.

        Returns:
            A preprocessor with the median spacing. CT, whose intensities are calibrated, also gets the median range.
        """
        orientation = orientation or Counter(map(_detect_orientation, grids)).most_common(1)[0][0]
        unit = cls((1.0,) * grids[0].ndim, orientation)
        spacing = np.median([unit.reorient_grid(grid).spacing[-unit.ndim :] for grid in grids], axis=0)
        low, high = np.median([(statistics.low, statistics.high) for statistics in intensities], axis=0)
        is_ct = all(statistics.has_ct_air for statistics in intensities)
        return cls(tuple(spacing.round(4)), orientation, (low, high) if is_ct else None)

    def reorient_grid(self, grid: Grid) -> Grid:
        """Permute and flip the axes of a grid to best match `orientation`.

        Args:
            grid: an image's grid.

        Returns:
            A grid with the same voxel centres. In 2-D, its first axis has length 1.
        """
        cosines = np.array([_DIRECTIONS[letter] for letter in self.orientation]) @ (grid.affine[:3, :3] / grid.spacing)
        rows = range(self.ndim)
        order = max(itertools.permutations(grid.axes), key=lambda axes: np.abs(cosines[rows, axes]).sum())
        signs = np.array([1] * (3 - self.ndim) + [1 if cosine >= 0 else -1 for cosine in cosines[rows, order]])
        grid = grid.permute_axes([axis for axis in range(3) if axis not in order] + list(order))
        return Grid(grid.shape, grid.affine @ create_affine_matrix(signs, (signs < 0) * (np.array(grid.shape) - 1)))

    def compute_network_grid(self, grid: Grid, name: str = "The image") -> Grid:
        """Compute the grid on which the network receives an image.

        Args:
            grid: the image's grid.
            name: identifies the image in messages.

        Returns:
            A grid with the same field of view, in the network's orientation and spacing.
        """
        grid = self.reorient_grid(grid)
        shape = np.maximum(np.round(grid.extent[-self.ndim :] / self.spacing), 2)
        if shape.prod() > MAX_NETWORK_VOXELS:
            raise InputError(
                f"{name} needs {shape.prod():.3g} voxels at the model's spacing of {list(self.spacing)} mm, over the "
                f"limit of {MAX_NETWORK_VOXELS}. Check the voxel size in its header, or crop it."
            )
        return grid.resized([1] * (3 - self.ndim) + shape.astype(int).tolist())

    def crop_or_pad_grid(self, grid: Grid, image: Image) -> Grid:
        """Crop or pad a network grid to the shape `frame`, centred on the foreground.

        Instance normalization includes the background, so the background fraction affects every feature.

        Args:
            grid: the result of `compute_network_grid`.
            image: defines the foreground.

        Returns:
            A grid with the shape `frame`, enlarged where the foreground would not fit.
        """
        shape = np.array((1,) * (3 - self.ndim) + (self.frame or grid.shape[-self.ndim :]))
        if tuple(shape) == grid.shape:
            return grid
        low, high, background = image.intensity_statistics[0][:3]
        mask = (image.sample_at(grid.positions)[0, 0] - background).abs() > _FOREGROUND_THRESHOLD * (high - low)
        axis_indices = [mask.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0].tolist() or [0] for axis in range(3)]
        start, stop = np.array([(indices[0], indices[-1] + 1) for indices in axis_indices]).T
        shape = np.maximum(shape, stop - start)
        return grid.get_subgrid((start + stop - shape) // 2, shape)

    def _select_intensity_range(self, image: Image) -> tuple[float, float] | None:
        if self.intensity_range is None or self.stray_peak is None:
            return self.intensity_range
        (model_low, model_high), (low, high) = self.intensity_range, image.intensity_statistics[0][:2]
        margin = _RANGE_TOLERANCE * (model_high - model_low)
        is_in_range = low > model_low - margin and model_low + margin < high < model_high + margin
        return self.intensity_range if is_in_range else (low, low + (high - low) / self.stray_peak)

    def build_pyramid(
        self, image: Image, mask: Image | None = None, device: torch.device | None = None
    ) -> ImagePyramid:
        """Normalize an image for the network, and downsample it if it is much finer than `spacing`.

        Args:
            image: the input image.
            mask: non-zero where voxels are used, or None.
            device: the device of the result; by default the image's.

        Returns:
            The normalized image and its weights.
        """
        pyramid = ImagePyramid.from_image(image, mask, device, self._select_intensity_range(image))
        needs_downsampling = min(self.spacing) > _MIN_DOWNSAMPLING_FACTOR * pyramid.grid.min_spacing
        return pyramid.get_level(min(self.spacing)) if needs_downsampling else pyramid

    def sample_input(
        self, image: Image, mask: Image | None, positions: SamplingGrid, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Normalize and resample an image as network input.

        Args:
            image: the input image.
            mask: non-zero where voxels are used, or None.
            positions: the voxels of the network grid, in the image's world coordinates.
            device: the device of the result.

        Returns:
            The values (1, C, *S) and the weights (1, 1, *S), with `ndim` spatial axes.
        """
        values, weight = self.build_pyramid(image, mask, device).sample_at(positions)
        if self.frame:  # Such networks were trained only on images with a zero background.
            values.mul_(weight)
        return self.to_network_layout(values), self.to_network_layout(weight)

    def to_network_layout(self, volume: Tensor) -> Tensor:
        """Remove the axis of length 1 for a 2-D network.

        Args:
            volume: (B, C, I, J, K), on the network grid.

        Returns:
            (B, C, J, K) in 2-D, and `volume` in 3-D.
        """
        return volume.squeeze(2) if self.ndim == 2 else volume


def _detect_orientation(grid: Grid) -> str:
    """Return the closest letter of RASLPI for each axis that is longer than one voxel."""
    directions = grid.affine[:3, grid.axes] / grid.spacing[grid.axes]
    columns = range(grid.ndim)
    order = max(itertools.permutations(range(3), grid.ndim), key=lambda rows: np.abs(directions[rows, columns]).sum())
    return "".join("RASLPI"[row + 3 * int(directions[row, column] < 0)] for column, row in enumerate(order))
