"""The entry point of `transmorph apply` and `tm.apply`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.fill import select_fill_value
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.resample import INTERPOLATIONS, Resampler
from transmorph.io.atomic import check_output_file
from transmorph.io.errors import PathName, expand_path
from transmorph.io.images import ImageSource, check_image_suffix, read_grid
from transmorph.io.suffixes import READER_BY_SUFFIX
from transmorph.workflows.apply.frames import resample_frames
from transmorph.workflows.apply.output_grid import resolve_output_grid, transform_grid
from transmorph.workflows.apply.points import apply_to_points, is_point_source
from transmorph.workflows.apply.source import SourceImage, open_source_image
from transmorph.workflows.threads import apply_thread_limit
from transmorph.workflows.transform_chain import (
    MessageCallback,
    TransformChain,
    TransformSource,
    get_input_paths,
    read_transform_chain,
    report_residual,
)

PointArray = np.ndarray | list | tuple


class ApplyOptions(TypedDict, total=False):
    """The keyword arguments of `apply`, for its overloads."""

    inverse: bool
    reference: ImageSource
    interpolation: str
    spacing: float | Sequence[float] | str | None
    fill: float | None
    antialias: bool
    header_only: bool
    fixed: ImageSource
    moving: ImageSource
    format: str | None
    series: str | int | None
    threads: int | None
    overwrite: bool
    tell: MessageCallback


@overload
def apply(transform: TransformSource, source: Any, out: PathName, **options: Unpack[ApplyOptions]) -> Path: ...
@overload
def apply(
    transform: TransformSource, source: PointArray, out: None = None, **options: Unpack[ApplyOptions]
) -> np.ndarray: ...
@overload
def apply(transform: TransformSource, source: Any, out: None = None, **options: Unpack[ApplyOptions]) -> Image: ...
@apply_thread_limit
def apply(
    transform: TransformSource,
    source: Any,
    out: PathName | None = None,
    *,
    inverse: bool = False,
    reference: ImageSource = None,
    interpolation: str = "auto",
    spacing: float | Sequence[float] | str | None = None,
    fill: float | None = None,
    antialias: bool = True,
    header_only: bool = False,
    fixed: ImageSource = None,
    moving: ImageSource = None,
    format: str | None = None,
    series: str | int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    tell: MessageCallback = lambda message: None,
) -> Image | np.ndarray | Path:
    """Transform an image, a series, points or a surface from the moving space to the fixed space.

    See docs/guides/apply.md.

    Args:
        transform: a file, a result directory, a `Result`, the result of `motion` or a `Transform`; or a list of
            them, in the order in which they are applied to `source`.
        source: a file, an image that `read_image` accepts, or an array (N, 3) of points in RAS mm.
        out: the file to write.
        inverse: whether to go from the fixed space to the moving space instead.
        reference: an image with the output grid.
        interpolation: nearest, linear, cubic or label; auto is nearest for a label map, and otherwise linear.
        spacing: the output voxel size, in mm.
        fill: the value outside `source`; by default 0, except -1000 on CT and the background of a bright-field image.
        antialias: whether to smooth an image before downsampling it.
        header_only: whether to apply a linear transform to the header, without resampling.
        fixed: the fixed image, if the transform does not record its grid.
        moving: likewise the moving image.
        format: the format of a transform file that does not identify it.
        series: the series to read from a DICOM directory.
        threads: the number of CPU threads.
        overwrite: whether to replace an existing `out`.
        tell: receives a line for each automatic decision.

    Returns:
        The path `out` if it is set; otherwise an `Image`, or an array for points and surfaces. Type checkers assume
        that a path in `source` is an image.
    """
    if interpolation not in ("auto", *INTERPOLATIONS):
        raise InputError(f"Unknown interpolation {interpolation!r}. Choose from auto, {', '.join(INTERPOLATIONS)}.")
    has_resampling_options = interpolation != "auto" or spacing is not None or fill is not None
    if out is not None:
        check_output_file(out, overwrite, get_input_paths(transform, source, reference, fixed, moving))
    reference_grid, fixed_grid, moving_grid = (
        None if image is None else read_grid(image) for image in (reference, fixed, moving)
    )
    source_grid, target_grid = (fixed_grid, moving_grid) if inverse else (moving_grid, fixed_grid)

    def read_chain(grid: Grid | None, per_frame: bool = False) -> TransformChain:
        if inverse:
            return read_transform_chain(transform, grid, target_grid or reference_grid, format, per_frame).to_reversed()
        return read_transform_chain(transform, target_grid or reference_grid, grid, format, per_frame)

    if is_point_source(source):
        if has_resampling_options or header_only:
            raise InputError("--interpolation, --spacing, --fill and --header-only are for images. Omit them.")
        return apply_to_points(read_chain(source_grid), source, reference_grid, out, tell)

    if header_only and has_resampling_options:
        raise InputError("--header-only resamples nothing. Omit --interpolation, --spacing and --fill.")
    if out is not None and READER_BY_SUFFIX[check_image_suffix(out)] == "pictures" and header_only:
        raise InputError(f"{out}: a raster format has no header for --header-only. Write NIfTI, NRRD or MetaImage.")
    source_image = open_source_image(source, series)
    chain = read_chain(source_grid or source_image.image.grid, per_frame=not header_only)
    _check_direction(chain, source_image.image, inverse)
    operation: Callable[[Image], Image]
    if header_only:
        grid = transform_grid(chain, source_image.image.grid, out)
        operation = partial(replace, grid=grid)
    else:
        grid = resolve_output_grid(chain, source_image.image, reference_grid, spacing, inverse)
        operation, create_resampler = _prepare_resampler(
            chain, source_image, grid, interpolation, fill, antialias, tell
        )
        if chain.frame_count:
            frames = resample_frames(chain, source_image, grid, create_resampler)
            tell(f"{chain.frame_count} frames, with one transform per frame")
            source_image, operation = SourceImage(source_image.image, frames), lambda frame: frame
    if out is None:
        return source_image.map_image(operation, grid)
    source_image.write_mapped_image(operation, grid, out)
    return expand_path(out)


def _check_direction(chain: TransformChain, image: Image, inverse: bool) -> None:
    """Warn if `image` is on the chain's target grid and not on its source grid."""
    source_grid, target_grid = chain.source_grid, chain.target_grid
    if source_grid and target_grid and image.grid.matches(target_grid) and not image.grid.matches(source_grid):
        role, remedy = ("moving", "omit") if inverse else ("fixed", "add")
        message = f"{image.name} is already on the {role} image's grid. For the opposite direction, {remedy} --inverse."
        warnings.warn(message, InputWarning, stacklevel=3)


def _prepare_resampler(
    chain: TransformChain,
    source: SourceImage,
    grid: Grid,
    interpolation: str,
    fill_value: float | None,
    antialias: bool,
    on_message: MessageCallback,
) -> tuple[Resampler, Callable[..., Resampler]]:
    """Return the chain's resampler, and a factory of resamplers with the same options for other transforms."""
    image = source.image
    is_label_map = interpolation == "label" or source.has_label_values()
    if interpolation == "auto":
        interpolation = "nearest" if is_label_map else "linear"
    if is_label_map and interpolation in ("linear", "cubic"):
        message = f"{image.name} looks like a label map, and {interpolation} interpolation blends its IDs."
        warnings.warn(f"{message} To keep them, omit --interpolation.", InputWarning, stacklevel=3)
    elif is_label_map and fill_value is None:
        fill_value = 0
    if fill_value is None:
        fill = select_fill_value(image)
        fill_message = f"Filled with {fill.describe()} outside the input; --fill sets another value"
        fill_value = None if image.colour else fill.values[0]  # All frames of a series get the same value.
    else:
        fill_message = f"Filled with {fill_value:g} outside the input"
    transform = chain.to_transform()
    create_resampler = partial(
        Resampler, image.grid, grid, interpolation=interpolation, fill_value=fill_value, antialias=antialias
    )
    resampler = create_resampler(transform)
    if resampler.is_disjoint():
        message = f"{image.name} maps outside the output grid. Check --inverse, --reference and the transform."
        warnings.warn(message, InputWarning, stacklevel=3)
    content = "a label map" if is_label_map else "intensities"
    on_message(f"Treated as {content}: {interpolation} interpolation" + ", antialiased" * bool(resampler.sigmas.any()))
    on_message(fill_message)
    report_residual(transform.residual, on_message)
    return resampler, create_resampler
