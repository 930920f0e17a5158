"""Detection of the padding outside a cylindrical reconstruction volume, as in cone-beam CT."""

import numpy as np
import torch
from torch import Tensor

_SLICE_FRACTIONS = (0.3, 0.4, 0.5, 0.6, 0.7)  # Central slices only, because the ends of the cylinder are often conical.
_MAX_FOOTPRINT_FRACTION = 0.98  # of the slice area
_MIN_SLICE_OVERLAP = 0.95  # The mean fraction of the footprint that a slice covers.
_MIN_CONTOUR_POINT_COUNT = 40
_MAX_RADIAL_ERROR_PIXELS = 0.8  # 90th percentile


def detect_cylinder_padding(volume: Tensor, spacing: np.ndarray) -> float | None:
    """Detect a constant value outside a circle that is the same in all central slices along some axis.

    Args:
        volume: (I, J, K).
        spacing: (3,), in mm.

    Returns:
        The padding value, or None.
    """
    for axis, length in enumerate(volume.shape if min(volume.shape) > 1 else ()):
        slices = torch.stack([volume.select(axis, int(f * length)).float() for f in _SLICE_FRACTIONS]).cpu().numpy()
        corners = slices[:, [0, 0, -1, -1], [0, -1, 0, -1]]
        values, counts = np.unique(corners, return_counts=True)
        is_inside = slices != (padding_value := values[counts.argmax()])
        footprint = is_inside.any(0)
        is_prism = is_inside.sum() > _MIN_SLICE_OVERLAP * len(slices) * footprint.sum()
        if is_prism and footprint.mean() < _MAX_FOOTPRINT_FRACTION and _is_disk(footprint, np.delete(spacing, axis)):
            return float(padding_value)
    return None


def _is_disk(footprint: np.ndarray, spacing: np.ndarray) -> bool:
    """Test whether the contour of a 2-D mask, excluding the image border, lies on one circle."""
    row_edges, column_edges = np.argwhere(np.diff(footprint, axis=0)), np.argwhere(np.diff(footprint, axis=1))
    contour = np.vstack((row_edges + np.array([0.5, 0]), column_edges + np.array([0, 0.5]))) * spacing
    if len(contour) < _MIN_CONTOUR_POINT_COUNT:
        return False
    # x² + y² = 2 a x + 2 b y + c is linear in the centre (a, b).
    center = np.linalg.lstsq(np.c_[2 * contour, np.ones(len(contour))], (contour**2).sum(1))[0][:2]
    radii = np.linalg.norm(contour - center, axis=1)
    return bool(np.percentile(np.abs(radii - np.median(radii)), 90) < _MAX_RADIAL_ERROR_PIXELS * spacing.max())
