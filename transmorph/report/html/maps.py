"""The maps that the report draws in colour, with their legends, and the positions at which each is worst."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Transform
from transmorph.ops.filter import smooth_gaussian
from transmorph.report.html.encoding import QuantizedVolume, encode_mask
from transmorph.report.html.layers import sample_intensities
from transmorph.report.views import compute_foreground

UNMATCHED_MAP_NAME = "unmatched"
_JACOBIAN_VALUES = 2 ** ((np.arange(256) - 128) / 42.5)  # From 1/8 to 8. Code 128 is exactly 1.
_MAX_JACOBIAN_VOXEL_COUNT = 2**25  # As for the folding score.
_LEGEND_QUANTILES = 0.01, 0.99  # Of a map's foreground. The colours saturate beyond them.
_SPOT_SIGMA_VOXELS = 2.0  # Along the finest axis.


class MapDescription(NamedTuple):
    """The texts of a scalar map. `{unit}` stands for the unit of length.

    Attributes:
        title: the name of its view.
        legend: the quantity and its unit.
        unit: the unit in the read-out.
        worst: the label of the button that goes to its maximum.
    """

    title: str
    legend: str
    unit: str
    worst: str


_MAP_DESCRIPTIONS = {
    "uncertainty": MapDescription("Uncertainty", "Uncertainty radius, {unit}", "{unit}", "Highest uncertainty"),
    "transformation_uncertainty": MapDescription(
        "Transform SD", "SD of the sampled transforms, {unit}", "{unit}", "Highest transform SD"
    ),
    "appearance_uncertainty": MapDescription(
        "Appearance SD", "SD of the warped image, fraction of its range", "of the range", "Highest appearance SD"
    ),
}


def describe_map(name: str, unit: str) -> MapDescription:
    """Describe a scalar map.

    Args:
        name: its key in `Result.maps`. A custom stage's map is described by this name alone.
        unit: the unit of length.

    Returns:
        The texts.
    """
    if name in _MAP_DESCRIPTIONS:
        return MapDescription(*(text.format(unit=unit) for text in _MAP_DESCRIPTIONS[name]))
    return MapDescription(name, name, "", f"Highest {name}")


def sample_jacobian(transform: Transform, grid: Grid) -> tuple[QuantizedVolume, bool]:
    """Compute the Jacobian determinant for display.

    Args:
        transform: maps the fixed world to the moving world.
        grid: the display grid.

    Returns:
        The determinant on `grid`, and whether any value is non-positive.
    """
    determinants = compute_jacobian_map(transform, grid)
    return QuantizedVolume.from_image(determinants, _JACOBIAN_VALUES), bool(determinants.data.amin() <= 0)


def locate_folds(transform: Transform, fixed_grid: Grid, grid: Grid) -> tuple[dict[str, Any], np.ndarray] | None:
    """Find the folds at the fixed image's resolution, since a coarser display grid could miss them.

    Args:
        transform: maps the fixed world to the moving world.
        fixed_grid: the fixed image's grid.
        grid: the display grid.

    Returns:
        The encoded mask of the voxels of `grid` that contain a fold, and the world position (3,) of the lowest
        determinant; None without folds.
    """
    determinants = compute_jacobian_map(transform, fixed_grid.limit_voxel_count(_MAX_JACOBIAN_VOXEL_COUNT))
    is_folded = determinants.numpy().T <= 0
    if not is_folded.any():
        return None
    mask = np.zeros(grid.shape[::-1], bool)
    plane_bins, row_bins, column_bins = (
        ((np.arange(length) + 0.5) * bin_count / length).astype(int)
        for length, bin_count in zip(is_folded.shape, mask.shape, strict=True)
    )
    for plane_bin, plane in zip(plane_bins, is_folded, strict=True):
        rows, columns = np.divmod(np.flatnonzero(plane), plane.shape[1])
        mask[plane_bin, row_bins[rows], column_bins[columns]] = True
    return encode_mask(mask, grid), _locate_maximum(-determinants.to_packed()[0], determinants.grid)


def sample_scalar_map(image: Image, fixed: Image, grid: Grid) -> tuple[dict[str, Any], np.ndarray]:
    """Quantize a map, and select the range of its colour bar.

    Args:
        image: the map. Several channels are displayed as their Euclidean norm.
        fixed: the fixed image, whose foreground decides the range and the maximum.
        grid: the display grid.

    Returns:
        The map's `volume` and `range`, and the world position (3,) of its maximum in the foreground.
    """
    volume = sample_intensities(image, grid).to_packed()[0].cpu().nan_to_num(0, 0, 0)
    volume = volume if volume.shape[1] == 1 else volume.norm(dim=1, keepdim=True)
    foreground = compute_foreground(fixed, grid).to_packed()[0].cpu()
    lower, upper = np.quantile(volume[foreground].numpy(), _LEGEND_QUANTILES).tolist()
    low, high = min(volume.min().item(), 0), volume.max().item()
    high = high if high > low else low + 1
    # The steps are finer at low values, since an uncertainty has a long tail.
    values = low + (high - low) * np.linspace(0, 1, 256) ** (2 if low == 0 else 1)
    lower = min(lower, 0)
    limits = [-_round_up(-lower), _round_up(upper if upper > lower else high)]
    layer = {"volume": QuantizedVolume.from_image(Image.from_packed(volume, grid), values), "range": limits}
    return layer, _locate_maximum(volume.where(foreground, -torch.inf), grid)


def sample_unmatched_map(image: Image, grid: Grid) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Encode the regions without a counterpart.

    Args:
        image: 1 for tissue that only the fixed image has, and 2 for that of the moving image.
        grid: the display grid.

    Returns:
        The two encoded masks, and a world position (3,) deep inside a region.
    """
    labels = resample(image, grid, labels=True).to_packed()[0].cpu()
    mask = (labels > 0).float()
    sigmas = [_SPOT_SIGMA_VOXELS * min(grid.min_spacing / grid.spacing[axis], 1) for axis in grid.memory_order]
    depth = mask * smooth_gaussian(mask, sigmas)
    return [encode_mask(labels.numpy() == label, grid) for label in (1, 2)], _locate_maximum(depth, grid)


def _locate_maximum(volume: Tensor, grid: Grid) -> np.ndarray:
    """Return the world position of the maximum of a packed single-channel volume."""
    index = volume.cpu().numpy().argmax()
    return apply_affine(grid.affine, np.unravel_index(index, grid.shape, order="F"))


def _round_up(value: float) -> float:
    """Round a non-negative value up to one significant digit."""
    power = 10 ** np.floor(np.log10(value)) if value > 0 else 1
    return float(np.ceil(value / power) * power)
