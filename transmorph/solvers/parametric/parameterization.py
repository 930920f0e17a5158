"""Global transforms with few parameters (matrix groups and polynomials), and their multi-resolution fit."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import Transform
from transmorph.losses import Similarity
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.generators import compute_generators
from transmorph.solvers.parametric.base import ParametricStage
from transmorph.solvers.parametric.evaluator import MetricEvaluator
from transmorph.solvers.parametric.minimization import optimize_parameters

_MAX_VOXEL_COUNT = 250_000  # More voxels do not improve the estimate of a few parameters.
_MIN_SHRINK_FACTOR = 1.3  # A level below it is replaced by the full resolution.
_ITERATIONS = 30  # Per level; twice as many on the first.
_MIN_HOMOGENEOUS_COORDINATE = 0.1  # A homography's denominator, which is 0 on its horizon.
_MIN_THICKNESS = 0.17  # Fraction of the largest extent. It makes bending across a thin stack non-negligible.


class TransformParameterization:
    """An orthonormal parameterization of a transform family: each parameter displaces a grid's points by 1 mm RMS.

    Args:
        transform_type: `translation`, `rigid`, `similarity`, `affine`, `projective` or `polynomial`.
        grid: the fixed grid. Transforms act about its center, and within its plane in 2-D.
        degree: the total degree of a polynomial.
    """

    def __init__(self, transform_type: str, grid: Grid, degree: int = 1) -> None:
        self.transform_type, self.grid, self.degree = transform_type, grid, degree
        directions, radii = grid.directions, grid.extent[grid.axes] / 2
        self.normalization_matrix = directions / radii.max()
        lattice = np.indices((7,) * grid.ndim).reshape(grid.ndim, -1).T / 3.5 - 6 / 7
        points = torch.from_numpy(lattice * np.maximum(radii, _MIN_THICKNESS * radii.max()) @ directions).T
        terms = self.compute_terms(points).numpy()
        if transform_type == "polynomial":
            basis = np.array([np.outer([*axis, 0], term) for axis in directions for term in np.eye(len(terms))])
        else:
            generators = compute_generators(grid, "affine" if transform_type == "projective" else transform_type)
            basis = np.pad(generators, ((0, 0), (0, 1), (0, 0)))
        if transform_type == "projective":
            perspective = [np.outer([0, 0, 0, 1], [*axis, 0]) for axis in self.normalization_matrix / radii.max()]
            basis = np.concatenate((basis, perspective))
        homogeneous = basis @ terms
        displacements = (homogeneous[:, :3] - homogeneous[:, 3:] * points.numpy()).reshape(len(basis), -1)
        whitening = np.linalg.inv(np.linalg.qr(displacements.T / len(lattice) ** 0.5, mode="r"))
        self.basis = torch.from_numpy(np.tensordot(whitening.T, basis, 1))

    def compute_terms(self, points: Tensor) -> Tensor:
        """Evaluate the monomials that the coefficients multiply.

        Args:
            points: (3, N), in mm from the grid's center.

        Returns:
            (F, N); for a matrix group, the homogeneous coordinates.
        """
        ones = torch.ones_like(points[:1])
        if self.transform_type != "polynomial":
            return torch.cat((points, ones))
        variables = torch.cat((ones, torch.from_numpy(self.normalization_matrix).to(points) @ points))
        monomials = itertools.combinations_with_replacement(range(len(variables)), self.degree)
        return torch.stack([variables[list(indices)].prod(0) for indices in monomials])

    def compute_displacement(self, parameters: Tensor, terms: Tensor) -> Tensor:
        """Evaluate a transform's displacement at a set of points.

        Args:
            parameters: (P,).
            terms: (F, N), from `compute_terms`.

        Returns:
            (3, N), in mm.
        """
        coefficients = self._compute_coefficients(parameters).to(terms)
        if self.transform_type != "projective":
            return coefficients[:3] @ terms
        change = coefficients @ terms
        return (change[:3] - change[3] * terms[:3]) / (1 + change[3]).clamp(min=_MIN_HOMOGENEOUS_COORDINATE)

    def to_matrix(self, parameters: np.ndarray) -> np.ndarray:
        """Convert the `parameters` (P,) of a matrix group to a world matrix (4, 4)."""
        centered = self._compute_coefficients(torch.from_numpy(parameters)).numpy() + np.eye(4)
        return create_affine_matrix(offset=self.grid.centre) @ centered @ create_affine_matrix(offset=-self.grid.centre)

    def _compute_coefficients(self, parameters: Tensor) -> Tensor:
        combination = torch.tensordot(parameters, self.basis, 1)
        if self.transform_type == "polynomial":
            return combination
        return torch.matrix_exp(combination) - torch.eye(4, dtype=combination.dtype)


class _GlobalModel(NamedTuple):
    """The `DisplacementModel` of a parameterization at the points of one level."""

    parameterization: TransformParameterization
    terms: Tensor

    def compute_displacement(self, parameters: Tensor) -> Tensor:
        return self.parameterization.compute_displacement(parameters, self.terms)

    def compute_penalty(self, parameters: Tensor) -> float:
        return 0.0


def compute_level_spacings(grid: Grid, coarsest_mm: float, finest_mm: float) -> list[float]:
    """Halve the spacing until it reaches the resolution, or until a level would exceed the voxel budget.

    Args:
        grid: the fixed grid.
        coarsest_mm: the first level's spacing.
        finest_mm: the pair's resolution.

    Returns:
        The spacings in mm, from coarse to fine.
    """
    spacings_mm, threshold_mm = [max(coarsest_mm, finest_mm)], _MIN_SHRINK_FACTOR * finest_mm
    while spacings_mm[-1] > threshold_mm:
        if grid.coarsened(spacing_mm := max(spacings_mm[-1] / 2, finest_mm)).voxel_count > _MAX_VOXEL_COUNT:
            break
        spacings_mm.append(spacing_mm)
    return [spacing_mm if spacing_mm > threshold_mm else finest_mm for spacing_mm in spacings_mm]


def fit_parameterization(
    stage: ParametricStage,
    parameterization: TransformParameterization,
    metric: Similarity,
    pyramids: Sequence[ImagePyramid],
    initial_transform: Transform,
    spacings_mm: Sequence[float],
    search_radius: float,
    on_progress: Callable[[float], None],
) -> np.ndarray:
    """Fit a global transform from coarse to fine.

    Args:
        stage: supplies the optimizer, the density estimator and the sample count.
        parameterization: the transform family.
        metric: the similarity.
        pyramids: the fixed and the moving pyramid.
        initial_transform: the transform that is applied after the fitted one.
        spacings_mm: the levels, from coarse to fine.
        search_radius: the range of a global optimizer on the first level, in its voxels.
        on_progress: called with the completed fraction of the levels.

    Returns:
        The parameters (P,).
    """
    # Finest first, so that each pyramid level is downsampled from the previous one.
    levels = [[pyramid.get_level(spacing_mm) for pyramid in pyramids] for spacing_mm in reversed(spacings_mm)][::-1]
    parameters = np.zeros(len(parameterization.basis))
    for index, (fixed, moving) in enumerate(levels):
        evaluator = MetricEvaluator(metric, fixed, moving, initial_transform, stage.density, stage.samples)
        model = _GlobalModel(parameterization, parameterization.compute_terms(evaluator.points))
        iterations, radius = (_ITERATIONS, 0) if index else (2 * _ITERATIONS, search_radius)
        parameters = optimize_parameters(evaluator, model, parameters, stage.resolved_optimizer, iterations, radius)
        on_progress((index + 1) / len(levels))
    return parameters
