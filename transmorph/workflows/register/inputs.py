"""The loading and validation of the inputs of one registration."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.image import Image
from transmorph.geometry.resample import require_label_overlap, resample
from transmorph.geometry.transform import Transform
from transmorph.io.images import ImageSource, read_image, read_labels
from transmorph.io.points import read_point_pairs
from transmorph.io.transforms import read_transform
from transmorph.preprocessing.channels import average_channels, select_channels
from transmorph.preprocessing.pyramid import resample_mask
from transmorph.workflows.transform_chain import ensure_list, get_input_paths

_MAX_SIZE_RATIO = 100  # Between two fields of view. Metres and micrometres read as mm give about 1000.
_MIN_EXCLUDED_FRACTION = 0.01  # A voxel is excluded if the excluded region covers this fraction of it.


@dataclass(frozen=True)
class ImageInputs:
    """The fixed or the moving image, with its annotations.

    Attributes:
        image: the image as read, with its colours or frames. This is the one that is resampled.
        metric_image: the channels that the stages compare.
        mask: non-zero where the image is used; None to use all of it.
        labels: the label map, for scoring.
        points: landmarks (N, 3), in RAS mm.
    """

    image: Image
    metric_image: Image
    mask: Image | None
    labels: Image | None
    points: np.ndarray | None = None


@dataclass(frozen=True)
class RegistrationInputs:
    """The inputs of one registration, as paths or objects. The field names are the columns of a case list.

    Attributes:
        fixed, moving: an image, or a list with one image per channel.
        fixed_mask, moving_mask: non-zero where the image is used, or "auto" to segment the foreground.
        fixed_exclude, moving_exclude: non-zero where the image is ignored.
        fixed_labels, moving_labels: label maps, for scoring.
        fixed_points, moving_points: corresponding landmarks, as files or as arrays (N, 3) in RAS mm.
        initial: the initial transform.
        fixed_series, moving_series: the series to read from a DICOM directory.
    """

    fixed: ImageSource | Sequence[ImageSource]
    moving: ImageSource | Sequence[ImageSource]
    fixed_mask: ImageSource = None
    moving_mask: ImageSource = None
    fixed_exclude: ImageSource = None
    moving_exclude: ImageSource = None
    fixed_labels: ImageSource = None
    moving_labels: ImageSource = None
    fixed_points: Any = None
    moving_points: Any = None
    initial: str | PathLike[str] | Transform | None = None
    fixed_series: str | int | None = None
    moving_series: str | int | None = None

    def get_paths(self) -> list[Path]:
        """Return the inputs that are files or directories."""
        paths = []
        for name, value in vars(self).items():
            if not (name.endswith("_series") or (name.endswith("_mask") and _is_auto_mask(value))):
                paths += [Path(source) for source in ensure_list(value) if isinstance(source, str | PathLike)]
        return paths

    def get_protected_paths(self) -> list[Path]:
        """Return the paths that no output may replace, including the files of nibabel images."""
        sources = [source for value in vars(self).values() for source in ensure_list(value)]
        return get_input_paths(self.get_paths(), [source for source in sources if hasattr(source, "get_filename")])

    def read_pair(self, channel_count: int = 1) -> tuple[ImageInputs, ImageInputs, Transform | None]:
        """Read and validate every input.

        Args:
            channel_count: a single file with this many channels keeps them. Any other is reduced to its mean.

        Returns:
            The fixed inputs, the moving inputs and the initial transform, if any.
        """
        fixed, moving = (self._read_image_inputs(role, channel_count) for role in ("fixed", "moving"))
        grids = fixed.image.grid, moving.image.grid
        if (self.fixed_points is None) != (self.moving_points is None):
            raise InputError("Points come in pairs. Specify both fixed_points and moving_points, or neither.")
        if self.fixed_points is not None:
            fixed_points, moving_points = read_point_pairs((self.fixed_points, self.moving_points), grids)
            fixed, moving = replace(fixed, points=fixed_points), replace(moving, points=moving_points)
        initial_transform = self.initial
        if isinstance(initial_transform, str | PathLike):
            initial_transform = read_transform(initial_transform, *grids)
        elif not isinstance(initial_transform, Transform | None):
            raise InputError(
                "initial must be a file, a result directory or a Transform, such as tm.Affine(matrix), "
                f"not {type(initial_transform).__name__}."
            )
        if initial_transform is None and self.fixed_points is None:
            _check_length_units(fixed.image, moving.image)
        if fixed.labels and not moving.labels:
            warnings.warn("Dice is not computed, since it needs moving_labels too.", InputWarning, stacklevel=2)
        return fixed, moving, initial_transform

    def _read_image_inputs(self, role: str, channel_count: int) -> ImageInputs:
        sources, mask, exclude, labels, series = (
            getattr(self, role + suffix) for suffix in ("", "_mask", "_exclude", "_labels", "_series")
        )
        images = [_read_named_image(source, f"the {role} image", series) for source in ensure_list(sources)]
        if not images:
            raise InputError(f"The list of {role} images is empty. Specify one image, or one per channel.")
        image = images[0]
        first_channels = select_channels(image, channel_count if len(images) == 1 else 1)
        channels = [first_channels, *(resample(average_channels(other), image.grid) for other in images[1:])]
        metric_image = channels[0]
        if len(channels) > 1:
            metric_image = Image(torch.cat([channel.data.float() for channel in channels]), image.grid, image.name)
        if labels is not None:
            require_label_overlap(labels := read_labels(labels), image.grid, image.name)
        if _is_auto_mask(mask):
            from transmorph.segmentation.foreground import compute_foreground_mask  # SciPy is slow to import.

            mask = compute_foreground_mask(image if image.colour else channels[0])
        return ImageInputs(image, metric_image, _combine_masks(image, mask, exclude), labels)


def _read_named_image(source: ImageSource, default_name: str, series: str | int | None = None) -> Image:
    """Read an image; one that has no file name is called `default_name` in messages."""
    image = read_image(source, series)
    return replace(image, name=default_name) if image.name == "image" else image


def _check_length_units(fixed: Image, moving: Image) -> None:
    """Reject images whose sizes differ so much that one header must be in another unit than mm."""
    if min(fixed.grid.ndim, moving.grid.ndim) < 2:
        return
    small, large = sorted((fixed, moving), key=lambda image: image.grid.edge_length_mm)
    if large.grid.edge_length_mm > _MAX_SIZE_RATIO * small.grid.edge_length_mm:
        raise InputError(
            f"{small.name} is {small.grid.edge_length_mm:.3g} mm wide, but {large.name} is "
            f"{large.grid.edge_length_mm:.3g} mm wide. A header is probably in metres or micrometres without declaring "
            "it. Correct its unit or its voxel size; if both are right, specify an initial transform."
        )


def _is_auto_mask(mask: Any) -> bool:
    return isinstance(mask, str | PathLike) and str(mask).lower() == "auto"


def _combine_masks(image: Image, mask: ImageSource, exclude: ImageSource) -> Image | None:
    """Return `mask` without the region `exclude`. Either may be None."""
    mask = None if mask is None else _read_named_image(mask, "the mask")
    if exclude is None:
        return mask
    exclude = _read_named_image(exclude, "the region to exclude")
    grid = image.grid.permute_axes(image.grid.memory_order)
    excluded = resample_mask(exclude, grid, min_fraction=_MIN_EXCLUDED_FRACTION)
    if not excluded.any() and exclude.data.float().nan_to_num().any():
        raise InputError(
            f"{exclude.name}: its region lies outside {image.name}. Check that it was drawn on that image."
        )
    weight = (1 - excluded) if mask is None else (1 - excluded) * resample_mask(mask, grid)
    return Image(weight[0], grid, exclude.name if mask is None else f"{mask.name} without {exclude.name}")
