"""Chains of transforms from any source, in the order in which they are applied to data."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform, compose_transforms
from transmorph.io.errors import expand_path, prefix_errors
from transmorph.io.suffixes import get_image_suffix
from transmorph.io.transforms import find_frame_files, read_grids, read_transform
from transmorph.io.transforms.series import FrameTransforms

TransformSource = Any
"""A file, a result directory, a `Result`, a `MotionCorrectionResult` or a `Transform`; or a list of them."""
MessageCallback = Callable[[str], None]

_INVERSE_PREFIX = "inverse:"
# Errors of a numerical inverse above which a warning is issued.
_MAX_MEAN_RESIDUAL_VOXELS = 0.25
_MAX_POINT_ERROR_MM = 0.5
_CORRECTION_STEP_SIZES = (1.0, 1.0, 0.5, 1.0, 0.25)


@dataclass(frozen=True)
class TransformLink:
    """One registration in a chain, which carries data from its moving space to its fixed space.

    Attributes:
        transform: maps the fixed world to the moving world.
        name: identifies the link in messages.
        fixed_grid, moving_grid: the grids of the registered images, if they are known.
        is_inverted: whether data go from the fixed space to the moving space instead.
        frame_transforms: for a series, one transform per frame; `transform` is then the first.
    """

    transform: Transform
    name: str
    fixed_grid: Grid | None = None
    moving_grid: Grid | None = None
    is_inverted: bool = False
    frame_transforms: Sequence[Transform] | FrameTransforms | None = None

    def compute_inverse(self) -> Transform:
        """Return the inverse of `transform`. An error names this link."""
        with prefix_errors(self.name):
            return self.transform.inverse()


@dataclass(frozen=True)
class TransformChain:
    """A sequence of registrations that carries data from a source space to a target space.

    Attributes:
        links: the registrations, in the order in which they are applied to data.
    """

    links: tuple[TransformLink, ...]

    @property
    def source_grid(self) -> Grid | None:
        """The grid of the source space, if it is known."""
        return self.links[0].fixed_grid if self.links[0].is_inverted else self.links[0].moving_grid

    @property
    def target_grid(self) -> Grid | None:
        """The grid of the target space, if it is known."""
        return self.to_reversed().source_grid

    @property
    def is_linear(self) -> bool:
        """Whether every link is affine."""
        return all(isinstance(link.transform, Affine) for link in self.links)

    @property
    def frame_count(self) -> int | None:
        """The number of frames, if a link has per-frame transforms."""
        return next((len(link.frame_transforms) for link in self.links if link.frame_transforms is not None), None)

    def select_frame(self, index: int) -> "TransformChain":
        """Return the chain that applies to the frame `index`."""
        links = [
            replace(link, transform=link.frame_transforms[index]) if link.frame_transforms else link
            for link in self.links
        ]
        return TransformChain(tuple(links))

    def to_reversed(self) -> "TransformChain":
        """Return the chain from the target space to the source space."""
        return TransformChain(tuple(replace(link, is_inverted=not link.is_inverted) for link in self.links[::-1]))

    def to_transform(self) -> Transform:
        """Return the map from the target world to the source world, which is the one that resamples an image."""
        transforms = []
        for link in self.links[::-1]:
            transform = link.compute_inverse() if link.is_inverted else link.transform
            fields = [part for part in link.transform.components if isinstance(part, DisplacementFieldTransform)]
            spacing_mm = min((field.grid.min_spacing for field in fields), default=np.inf)
            if transform.residual > _MAX_MEAN_RESIDUAL_VOXELS * spacing_mm:
                _warn_inexact_inverse(link, f"{transform.residual:.2g} mm on average")
            transforms.append(transform)
        return compose_transforms(transforms)

    def transform_points(self, points: np.ndarray) -> tuple[np.ndarray, float]:
        """Map points from the source world to the target world.

        Args:
            points: (N, 3), in RAS mm.

        Returns:
            The mapped points (N, 3), and the mean error of the numerical inverses at them, in mm.
        """
        residual_mm = 0.0
        for link in self.links:
            if link.is_inverted:
                points = link.transform.map_points(points)
            elif isinstance(link.transform, Affine):
                points = link.compute_inverse().map_points(points)
            elif len(points):
                points, errors = _solve_preimages(link, points)
                residual_mm += float(errors.mean())
                if count := np.count_nonzero(errors > _MAX_POINT_ERROR_MM):
                    _warn_inexact_inverse(link, f"up to {errors.max():.2g} mm at {count} of {len(errors)} points")
        return points, residual_mm


def _solve_preimages(link: TransformLink, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points that the link's transform maps to `targets`, and the error of each in mm.

    An inverse field is exact only at its voxel centres, so its estimates are corrected by their round-trip errors.
    """
    inverse = link.compute_inverse()
    points = initial_points = inverse.map_points(targets)
    mapped = link.transform.map_points(points)
    for step_size in _CORRECTION_STEP_SIZES:
        trial_points = points + step_size * (initial_points - inverse.map_points(mapped))
        trial_mapped = link.transform.map_points(trial_points)
        is_closer = (np.linalg.norm(trial_mapped - targets, axis=1) < np.linalg.norm(mapped - targets, axis=1))[:, None]
        points, mapped = np.where(is_closer, trial_points, points), np.where(is_closer, trial_mapped, mapped)
    return points, np.linalg.norm(mapped - targets, axis=1)


def report_residual(residual: float, on_message: MessageCallback) -> None:
    """Pass the mean error `residual` (mm) of a numerical inverse to `on_message`, unless it is zero."""
    if residual:
        on_message(f"Inverted numerically, to {residual:.2g} mm on average")


def _warn_inexact_inverse(link: TransformLink, error: str) -> None:
    remedy = "A field has no inverse where it folds or ends; for an exact result, register in the opposite direction."
    warnings.warn(f"{link.name}: its inverse is off by {error}. {remedy}", InputWarning, stacklevel=3)


def read_transform_chain(
    transforms: TransformSource,
    fixed_grid: Grid | None = None,
    moving_grid: Grid | None = None,
    format: str | None = None,
    per_frame: bool = False,
) -> TransformChain:
    """Read the chain from the moving space to the fixed space.

    Args:
        transforms: in the order in which they are applied to data. The prefix `inverse:` inverts a path's transform.
        fixed_grid: the grid of the target space, for a file that records none.
        moving_grid: likewise for the source space.
        format: the format of every file other than `.h5` files.
        per_frame: whether to accept the per-frame transforms of a series.

    Returns:
        The chain.
    """
    sources = ensure_list(transforms)
    if not sources:
        raise InputError("The list of transforms is empty. Specify a result directory or a transform file.")
    links: list[TransformLink] = []
    for index, entry in enumerate(sources):
        source_grid = TransformChain(tuple(links)).target_grid if links else moving_grid
        target_grid = fixed_grid if index == len(sources) - 1 else None
        source, is_inverted = _split_inverse_prefix(entry)
        grids = (source_grid, target_grid) if is_inverted else (target_grid, source_grid)
        link = (_read_series_link(source) if per_frame else None) or _read_link(source, *grids, format)
        links.append(replace(link, is_inverted=is_inverted))
    if len(names := {len(link.frame_transforms): link.name for link in links if link.frame_transforms}) > 1:
        counts = " and ".join(f"{name} for {count}" for count, name in names.items())
        raise InputError(f"The transforms are for different numbers of frames: {counts}. Chain those of one series.")
    return TransformChain(tuple(links))


def _read_series_link(source: Any) -> TransformLink | None:
    if hasattr(source, "transforms"):  # A MotionCorrectionResult; importing that class would import every stage.
        grids = source.reference.grid, source.series.grid
        return TransformLink(source.transforms[0], "motion", *grids, frame_transforms=source.transforms)
    if not isinstance(source, str | PathLike) or not find_frame_files(expand_path(source)):
        return None
    frames = FrameTransforms(source)
    return replace(_read_link(frames.files[0], None, None, None), name=str(source), frame_transforms=frames)


def _read_link(source: Any, fixed_grid: Grid | None, moving_grid: Grid | None, format: str | None) -> TransformLink:
    if isinstance(source, Transform):
        field_grid = source.grid if type(source) is DisplacementFieldTransform else None
        return TransformLink(source, "transform", fixed_grid or field_grid, moving_grid)
    if isinstance(getattr(source, "transform", None), Transform):  # A Result, duck-typed for the same reason.
        return TransformLink(source.transform, "result", source.fixed.image.grid, source.moving.image.grid)
    if not isinstance(source, str | PathLike):
        raise InputError(
            f"A transform is a file, a result directory, a Result or a Transform, not {type(source).__name__}."
        )
    path = expand_path(source)
    fixed_grid, moving_grid = read_grids(source) or (fixed_grid, moving_grid)
    file_format = None if path.is_dir() or path.suffix == ".h5" else format
    transform = read_transform(source, fixed_grid, moving_grid, file_format)
    if fixed_grid is None and isinstance(transform, DisplacementFieldTransform) and get_image_suffix(path):
        fixed_grid = transform.grid
    return TransformLink(transform, str(source), fixed_grid, moving_grid)


def _split_inverse_prefix(source: Any) -> tuple[Any, bool]:
    if isinstance(source, str) and source.startswith(_INVERSE_PREFIX):
        return source.removeprefix(_INVERSE_PREFIX), True
    return source, False


def ensure_list(value: Any) -> list[Any]:
    """Return the items of `value` if it is a list or a tuple, and otherwise `[value]`."""
    return list(value) if isinstance(value, list | tuple) else [value]


def get_input_paths(*sources: Any) -> list[Path]:
    """Collect the input files, which no output may replace.

    Args:
        *sources: transforms and images, or lists of them. Those without a file are skipped.

    Returns:
        Their paths, and the transform files within those that are directories.
    """
    names = [_split_inverse_prefix(entry)[0] for source in sources for entry in ensure_list(source)]
    names = [name.get_filename() if hasattr(name, "get_filename") else name for name in names]
    paths = [expand_path(name) for name in names if isinstance(name, str | PathLike)]
    directories = filter(Path.is_dir, paths)
    return paths + [file for path in directories for file in (path / "transform.h5", *find_frame_files(path))]
