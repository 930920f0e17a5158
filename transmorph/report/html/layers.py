"""The layers of the report's viewer, sampled on a grid that covers the fixed image."""

from dataclasses import replace

import numpy as np
import torch

from transmorph.geometry.fill import select_fill_value
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.resample import Resampler, resample
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.resize import resize_antialiased

# Linear interpolation needs a float copy of the image, and a larger image is finer than the display anyway.
_MAX_INTERPOLATED_VOXEL_COUNT = 2**25
_MAX_SAMPLE_COUNT = 3  # Per axis of a 2-D pixel that covers several voxels.
# Codes and their values in HU. The steps are finest where the windows are narrowest: 1.5 HU in the brain's.
_CT_CODES, _CT_VALUES_HU = (0, 60, 92, 172, 212, 255), (-1024, -180, -20, 100, 300, 2000)
# Codes and their values as fractions of the robust range. A wider window shows the values above that range.
_CODES, _RANGE_FRACTIONS = (0, 240, 255), (0, 1, 1.5)


def get_window(image: Image) -> tuple[float, float]:
    """Return the intensities that are displayed as black and white by default.

    Args:
        image: a single-channel or colour image.

    Returns:
        The robust range, or 0 and 255 for 8-bit colour. It is never empty.
    """
    if image.colour and image.data.dtype == torch.uint8:
        return 0.0, 255.0
    low = min(channel.low for channel in image.intensity_statistics)
    high = max(channel.high for channel in image.intensity_statistics)
    return low, high if high > low else low + max(abs(low), 1)


def is_ct(image: Image) -> bool:
    """Return whether an image's intensities are Hounsfield units."""
    return select_fill_value(image).kind == "air"


def is_aligned(image: Image, grid: Grid, transform: Transform | None) -> bool:
    """Return whether `transform` (None is the identity) maps each voxel of `grid` to the same voxel of `image`."""
    is_identity = transform is None or (isinstance(transform, Affine) and np.array_equal(transform.matrix, np.eye(4)))
    return is_identity and grid.matches(image.grid)


def sample_intensities(image: Image, grid: Grid, transform: Transform | None = None) -> Image:
    """Resample an image for display.

    Args:
        image: a single-channel or colour image.
        grid: the output grid.
        transform: maps the world of `grid` to the world of `image`; None is the identity.

    Returns:
        The image on `grid`, in float32.
    """
    if is_aligned(image, grid, transform):
        return replace(image, data=image.data.float(), grid=grid)
    # An anti-aliasing filter would process the whole image. Supersampling a volume would take too much memory.
    max_count = _MAX_SAMPLE_COUNT if grid.ndim == 2 else 1
    counts = (grid.spacing / image.grid.min_spacing + 1e-6).astype(int).clip(1, max_count)
    sampling_grid = grid.resized(np.where(np.array(grid.shape) > 1, grid.shape * counts, 1).tolist())
    interpolation = "linear" if image.grid.voxel_count <= _MAX_INTERPOLATED_VOXEL_COUNT else "nearest"
    values = Resampler(image.grid, sampling_grid, transform, interpolation)(image).to_packed()[0].float()
    return Image.from_packed(resize_antialiased(values, grid.permute_axes(grid.memory_order).shape), grid)


def select_code_values(image: Image) -> np.ndarray:
    """Select the quantization of an image, such that the viewer can apply other windows than `get_window`.

    Args:
        image: a single-channel or colour image.

    Returns:
        (256,), the intensity of each code.
    """
    low, high = get_window(image)
    if image.colour:
        return np.linspace(low, high, 256)
    if is_ct(image):
        return np.interp(range(256), _CT_CODES, _CT_VALUES_HU)
    return low + (high - low) * np.interp(range(256), _CODES, _RANGE_FRACTIONS)


def compute_label_boundaries(labels: Image, grid: Grid, transform: Transform | None = None) -> list[np.ndarray]:
    """Find the boundaries between labels.

    Args:
        labels: the label map.
        grid: the output grid.
        transform: maps the world of `grid` to the world of `labels`; None is the identity.

    Returns:
        For each axis of `grid`, a mask (K, J, I) of the voxels whose successor along that axis has another label.
        It is meaningless at the axis's last index.
    """
    if not is_aligned(labels, grid, transform):
        labels = resample(labels, grid, transform, labels=True)
    ids, masks = labels.numpy().ravel("F"), []
    for stride in np.cumprod((1, *grid.shape[:2])):
        mask = np.zeros(len(ids), bool)
        np.not_equal(ids[:-stride], ids[stride:], out=mask[:-stride])
        masks.append(mask.reshape(grid.shape[::-1]))
    return masks


def sample_displacement(transform: Transform, grid: Grid, max_node_count: int) -> Image:
    """Evaluate a transform at evenly spaced nodes, from the first voxel centre of a grid to the last.

    Args:
        transform: maps the fixed world to the moving world.
        grid: the fixed grid.
        max_node_count: the upper bound. An affine transform needs only the corners.

    Returns:
        The displacement in RAS mm, on the grid of the nodes.
    """
    shape = np.minimum(grid.shape, 2 if isinstance(transform, Affine) else grid.limit_voxel_count(max_node_count).shape)
    steps = np.maximum(np.array(grid.shape) - 1, 1) / np.maximum(shape - 1, 1)
    nodes = Grid(tuple(shape), grid.affine @ create_affine_matrix(steps))
    packed_nodes = nodes.permute_axes(nodes.memory_order)
    positions = transform.map_positions(packed_nodes.positions)
    assert positions.matrix is not None
    device = torch.device("cpu") if positions.displacement is None else positions.displacement.device
    vectors = positions._replace(matrix=positions.matrix - packed_nodes.affine).to_coordinates(device)
    return Image.from_packed(vectors, nodes)
