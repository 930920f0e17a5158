"""The control grid of a cubic B-spline: evaluation, refinement and bending energy."""

import itertools

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.ops.axes import multiply_axes
from transmorph.ops.bspline import compute_bspline_basis


class ControlGrid:
    """A B-spline lattice with an integer number of cells across an image's field of view.

    Coefficients have the shape (1, ndim, *shape), and are in mm along the image's axes.

    Args:
        grid: the image's grid.
        spacing: the approximate control point spacing, in mm.
    """

    def __init__(self, grid: Grid, spacing: float) -> None:
        self.grid, self.spacing = grid, spacing
        self.cell_counts = np.clip(np.round(grid.extent / spacing), 1, grid.shape).astype(int)
        self.shape = tuple(int(self.cell_counts[axis]) + 3 if grid.shape[axis] > 1 else 1 for axis in range(3))
        # Gauss-Legendre quadrature with four nodes per cell is exact for the product of two cubics.
        nodes, weights = np.polynomial.legendre.leggauss(4)
        self._gram_matrices = []
        for axis, count in enumerate(self.cell_counts):
            coordinates = (np.arange(count)[:, None] + (nodes + 1) / 2).ravel() / count
            bases = [self._compute_basis(axis, coordinates, derivative) for derivative in range(3)]
            self._gram_matrices.append([basis.T * np.tile(weights, count) / (2 * count) @ basis for basis in bases])

    def _compute_basis(self, axis: int, coordinates: np.ndarray, derivative: int = 0) -> np.ndarray:
        """Evaluate the basis functions at `coordinates` in [0, 1] along `axis`. Derivatives are per mm."""
        if self.shape[axis] == 1:
            return np.full((len(coordinates), 1), float(derivative == 0))
        basis = compute_bspline_basis(coordinates * self.cell_counts[axis], self.shape[axis], derivative)
        return basis * (self.cell_counts[axis] / self.grid.extent[axis]) ** derivative

    def compute_bases(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Return one matrix (voxels, control points) per axis, to evaluate the spline on a grid of `shape` voxels."""
        return [self._compute_basis(axis, (np.arange(length) + 0.5) / length) for axis, length in enumerate(shape)]

    def to_world_axes(self, coefficients: Tensor) -> Tensor:
        """Convert `coefficients` (1, ndim, *shape) along the image's axes to (1, 3, *shape) along the world axes."""
        directions = torch.from_numpy((self.grid.affine[:3, :3] / self.grid.spacing)[:, self.grid.axes])
        return (directions.to(coefficients) @ coefficients.flatten(2)).view(1, 3, *self.shape)

    def refit_coefficients(self, source_grid: "ControlGrid", coefficients: Tensor) -> Tensor:
        """Approximate another control grid's spline by least squares.

        Args:
            source_grid: a control grid over the same image.
            coefficients: (1, ndim, *source_grid.shape).

        Returns:
            The coefficients on this grid.
        """
        sample_shape = tuple(8 * length for length in self.shape)
        bases = zip(self.compute_bases(sample_shape), source_grid.compute_bases(sample_shape), strict=True)
        return multiply_axes(coefficients, [np.linalg.pinv(target) @ source for target, source in bases])

    def compute_bending_energy(self, coefficients: Tensor) -> Tensor:
        """Compute the exact mean, over the field of view, of the sum of all squared second derivatives.

        Args:
            coefficients: (1, ndim, *shape), in mm.

        Returns:
            A differentiable scalar, in 1 / mm².
        """
        detached, half_gradient = coefficients.detach(), torch.zeros_like(coefficients)
        for i, j in itertools.combinations_with_replacement(self.grid.axes, 2):
            matrices = [by_order[(axis == i) + (axis == j)] for axis, by_order in enumerate(self._gram_matrices)]
            half_gradient.add_(multiply_axes(detached, matrices), alpha=1 if i == j else 2)
        # The quadratic form is symmetric, so this has its value and gradient, with no backward pass through `matrices`.
        return (half_gradient * (2 * coefficients - detached)).sum()
