"""The B-spline transforms of ITK and elastix."""

import numpy as np
from scipy.interpolate import BSpline
from scipy.ndimage import map_coordinates

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.coordinates import LPS_SIGNS

_TOLERANCE_MM = 0.01
_MIN_SAMPLES_PER_CELL = 8
_MAX_SAMPLE_COUNT = 2**24


class ItkBSplineTransform(DisplacementFieldTransform):
    """A B-spline transform, evaluated exactly for points, and as a dense field for resampling, inversion and export."""

    def __init__(self, coefficients: np.ndarray, control_grid: Grid, order: int) -> None:
        """Validate the spline and sample its displacement field.

        Args:
            coefficients: (2 or 3, *control_grid.shape), in LPS mm.
            control_grid: the grid of the control points.
            order: the spline order, from 1 to 3.
        """
        self._control_grid, self._order = control_grid, order
        self._coefficients = np.zeros((3, *control_grid.shape))
        self._coefficients[: len(coefficients)] = coefficients * LPS_SIGNS[: len(coefficients), None, None, None]
        is_grid_too_small = any(1 < length <= order for length in control_grid.shape)
        if not 1 <= order <= 3 or is_grid_too_small or not np.isfinite(coefficients).all():
            raise InputError(
                f"a B-spline of order {order} on {control_grid.shape} control points is invalid. "
                "It needs an order from 1 to 3, more control points per axis than its order, and finite coefficients."
            )
        # The displacement is zero where a point lacks the full support of control points.
        self._first_index = np.where(np.array(control_grid.shape) > 1, (order - 1) / 2, 0)
        self._last_index = np.array(control_grid.shape) - 1 - self._first_index
        super().__init__(self._sample_field())

    def _map_array(self, points: np.ndarray) -> np.ndarray:
        index = apply_affine(self._control_grid.world_to_voxel, points)
        tolerance = np.where(np.array(self._control_grid.shape) > 1, 1e-9, 0.5)
        is_inside = ((index >= self._first_index - tolerance) & (index <= self._last_index + tolerance)).all(1)
        displacement = [
            map_coordinates(component, index.T, order=self._order, mode="nearest", prefilter=False)
            for component in self._coefficients
        ]
        return points + is_inside[:, None] * np.transpose(displacement)

    def _sample_field(self) -> Image:
        axes, cell_counts = self._control_grid.axes, self._last_index - self._first_index
        # With m samples per cell, the linear interpolation error per axis is at most the second difference over 8 m^2.
        curvatures = [np.abs(np.diff(self._coefficients, 2, axis=1 + axis)).max(initial=0) for axis in axes]
        max_density = (_MAX_SAMPLE_COUNT / cell_counts[axes].prod()) ** (1 / len(axes))
        required_density = max(np.sqrt(sum(curvatures) / (8 * _TOLERANCE_MM)) + 1, _MIN_SAMPLES_PER_CELL)
        density = max(int(min(required_density, max_density)), 1)
        basis = BSpline.basis_element(np.arange(self._order + 2) - (self._order + 1) / 2, extrapolate=False)
        values = self._coefficients.astype(np.float32).transpose(0, 3, 2, 1)
        for axis in reversed(axes):
            positions = self._first_index[axis] + np.arange(round(cell_counts[axis]) * density + 1) / density
            offsets = positions[:, None] - np.arange(self._control_grid.shape[axis])
            weights = np.nan_to_num(basis(offsets)).astype(np.float32)
            values = np.moveaxis(np.tensordot(values, weights, (3 - axis, 1)), -1, 3 - axis)
        steps = np.where(cell_counts > 0, 1 / density, 1)
        return Image.from_array(values.T, self._control_grid.affine @ create_affine_matrix(steps, self._first_index))
