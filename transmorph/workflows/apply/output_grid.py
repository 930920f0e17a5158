"""The selection of the output grid of a transformed image."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine
from transmorph.io.coordinates import PlanarGrid, is_sheared
from transmorph.io.errors import PathName
from transmorph.io.images.lazy import MAX_VOXELS
from transmorph.workflows.transform_chain import TransformChain


def transform_grid(chain: TransformChain, grid: Grid, output_path: PathName | None) -> Grid:
    """Apply a linear chain to a grid's header.

    Args:
        chain: rejected unless it is linear.
        grid: a grid in the source space.
        output_path: the file to be written, if any. A sheared grid in NIfTI causes a warning.

    Returns:
        The grid of the same shape in the target space.
    """
    if not chain.is_linear:
        raise InputError(
            "--header-only needs a linear transform, but this one is deformable. "
            "Omit the option, or register with --stages rigid or affine."
        )
    source_to_target = chain.to_reversed().to_transform()
    assert isinstance(source_to_target, Affine)
    affine = source_to_target.matrix @ grid.affine
    is_planar = isinstance(grid, PlanarGrid) and not affine[2, [0, 1, 3]].any()
    output_grid = (PlanarGrid if is_planar else Grid)(grid.shape, affine)
    if is_sheared(output_grid) and ".nii" in Path(output_path or "").name.lower():
        message = f"{output_path}: its grid is sheared, which ITK and ANTs reject in NIfTI."
        warnings.warn(f"{message} For them, write NRRD or resample.", InputWarning, stacklevel=3)
    return output_grid


def resolve_output_grid(
    chain: TransformChain, image: Image, reference_grid: Grid | None, spacing: Any, inverse: bool
) -> Grid:
    """Select the grid onto which an image is resampled.

    Args:
        chain: supplies the default, its target grid.
        image: the image to resample.
        reference_grid: overrides the default.
        spacing: overrides the voxel size, in mm: one number, or one per axis, as a sequence or comma-separated text.
        inverse: whether the target is the moving space, for the error message.

    Returns:
        The output grid.
    """
    grid = reference_grid or chain.target_grid
    if grid is None:
        raise InputError(
            f"{chain.links[-1].name}: this does not record the grid of the {'moving' if inverse else 'fixed'} image. "
            "Specify that image with --reference."
        )
    check_dimensions(image, grid)
    return grid if spacing is None else _change_spacing(grid, spacing)


def check_dimensions(image: Image, grid: Grid) -> None:
    """Reject resampling `image` onto `grid` if one is a volume and the other is planar, without a 3-D position."""
    pairs = (image.grid, grid), (grid, image.grid)
    if any(isinstance(first, PlanarGrid) and second.ndim == 3 for first, second in pairs):
        raise InputError(
            f"{image.name}: this is {image.grid.ndim}-D, but the target grid is {grid.ndim}-D. "
            "Check that the images and the transform belong together."
        )


def _change_spacing(grid: Grid, spacing: float | Sequence[float] | str) -> Grid:
    """Return a concentric grid with exactly `spacing` that covers `grid`. A single slice keeps its thickness."""
    try:
        spacing_mm = np.array(spacing.split(",") if isinstance(spacing, str) else spacing, dtype=np.float64).ravel()
    except ValueError:
        spacing_mm = np.array([np.nan])
    if len(spacing_mm) not in (1, grid.ndim) or not (np.isfinite(spacing_mm) & (spacing_mm > 0)).all():
        raise InputError(
            f"spacing must be one positive number of mm, or {grid.ndim} joined by commas, not {spacing!r}."
        )
    ratio = np.ones(3)
    ratio[grid.axes] = spacing_mm / grid.spacing[grid.axes]
    shape = np.ceil(grid.shape / ratio - 1e-3).clip(min=1)
    if math.prod(shape.tolist()) > MAX_VOXELS:
        raise InputError(f"spacing={spacing!r} yields more voxels than the limit of 2^31. Use a larger one, in mm.")
    origin_index = (np.array(grid.shape) - 1 - ratio * (shape - 1)) / 2
    return replace(grid, shape=tuple(shape), affine=grid.affine @ create_affine_matrix(ratio, origin_index))
