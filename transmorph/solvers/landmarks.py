"""The `landmarks` stage: a transform fitted to corresponding points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.transform import Transform
from transmorph.solvers.choices import validate_variant
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.solvers.initialization.point_fit import (
    LINEAR_MODELS,
    fit_linear_model,
    is_model_determined,
    transform_points,
)
from transmorph.solvers.initialization.resampling import CoordinateFrame
from transmorph.stage import COARSE_VOXEL_COUNT, ImagePair, StageResult

_RBF_VARIANTS = ("tps", "cubic", "gaussian", "multiquadric")
_MAX_RBF_POINTS = 5000  # Radial basis functions solve a dense linear system with one equation per point.
_MAX_RBF_EVALUATIONS = 100_000_000  # Points times voxels. Above it, the field is coarser than the image.
_FOLD_COUNT = 10
_MAX_CROSS_VALIDATION_POINTS = 1000  # From this number of points, only the first fold is evaluated.

PointMapping = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Landmarks:
    """A least-squares linear transform, or a radial basis function interpolant, through corresponding landmarks.

    Attributes:
        variant: a linear model or a radial basis function, one of `VARIANTS`.
        smoothing: above 0, a radial basis function approximates imprecise landmarks; at 1 it is nearly affine.
        name: the stage's name in the results.
    """

    VARIANTS: ClassVar[tuple[str, ...]] = (*LINEAR_MODELS, *_RBF_VARIANTS)
    needs_points: ClassVar[bool] = True

    variant: str = "affine"
    smoothing: float = 0.0
    name: str = "landmarks"

    def __post_init__(self) -> None:
        validate_variant("landmarks", self.variant, self.VARIANTS)
        if not isinstance(self.smoothing, int | float) or not 0 <= self.smoothing < np.inf:
            raise InputError(f"smoothing must be a finite, non-negative number, not {self.smoothing!r}.")

    @property
    def _linear_model(self) -> str:
        return "affine" if self.variant in _RBF_VARIANTS else self.variant

    def validate_pair(self, pair: ImagePair) -> None:
        """Raise `InputError` if the landmarks of `pair` are missing, malformed, too many or degenerate."""
        if pair.points is None:
            raise InputError("The landmarks stage requires points. Pass --fixed-points and --moving-points.")
        for image, points in zip(pair.images, pair.points, strict=True):
            if points.ndim != 2 or points.shape[1] != 3 or not np.isfinite(points).all():
                raise InputError(f"The landmarks of {image.name} must be finite numbers of shape (N, 3), in RAS mm.")
            if self.variant in _RBF_VARIANTS and len(points) > _MAX_RBF_POINTS:
                raise InputError(f"landmarks:{self.variant} takes at most {_MAX_RBF_POINTS} points, not {len(points)}.")
            if not is_model_determined(self._linear_model, CoordinateFrame(image.grid).from_world(points)):
                raise InputError(
                    f"The {len(points)} landmarks of {image.name} are too few, or nearly collinear or coplanar, for "
                    f"landmarks:{self.variant}. Add landmarks, or use landmarks:rigid or landmarks:translation."
                )

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        assert pair.points is not None
        frame = CoordinateFrame(pair.fixed.grid)
        source = frame.from_world(pair.points[0])
        target = frame.from_world(initial_transform.inverse().map_points(pair.points[1]))
        matrix = fit_linear_model(self._linear_model, source, target)
        if (determinant := np.linalg.det(matrix)) < 1e-6:
            raise InputError(
                f"The landmarks would mirror or collapse {pair.images[1].name} (determinant {determinant:.3g}). Check "
                "that their rows correspond, and that neither left and right nor LPS and RAS are swapped."
            )
        transform: Transform = frame.to_world_affine(matrix)
        if self.variant in _RBF_VARIANTS:
            # The affine part remains a matrix, which also extends beyond the fixed image.
            residual_mapping = self._fit_mapping(source, transform_points(np.linalg.inv(matrix), target))
            spacing_mm = pair.select_spacing(max(_MAX_RBF_EVALUATIONS // len(source), COARSE_VOXEL_COUNT))
            field = _sample_mapping(residual_mapping, frame, pair.fixed.grid.coarsened(spacing_mm), pair.device)
            transform = field.then(transform)
        diagnostics = {"points": len(source), "held_out_mm": self._compute_held_out_error(source, target)}
        return StageResult(transform.then(initial_transform), diagnostics)

    def _fit_mapping(self, source: np.ndarray, target: np.ndarray) -> PointMapping:
        from scipy.interpolate import RBFInterpolator
        from scipy.spatial import KDTree

        if self.variant not in _RBF_VARIANTS:
            return partial(transform_points, fit_linear_model(self.variant, source, target))
        # Duplicate source points would make the system singular, so their targets are averaged.
        source, inverse, counts = np.unique(source.round(6), axis=0, return_inverse=True, return_counts=True)
        target = np.transpose([np.bincount(inverse.ravel(), column) / counts for column in target.T])
        # The kernel that minimizes the thin-plate bending energy is r² log r in 2-D, and r in 3-D.
        kernel = {"tps": "thin_plate_spline" if source.shape[1] == 2 else "linear"}.get(self.variant, self.variant)
        neighbor_distance = np.median(KDTree(source).query(source, 2)[0][:, 1])
        epsilon = 1 / (neighbor_distance if kernel in ("gaussian", "multiquadric") else np.ptp(source, axis=0).max())
        return RBFInterpolator(
            source, target, smoothing=self.smoothing + 1e-9, kernel=kernel, epsilon=epsilon, degree=1
        )

    def _compute_held_out_error(self, source: np.ndarray, target: np.ndarray) -> float | None:
        """Return the mean 10-fold cross-validation error in mm, or None if no fold determines the model."""
        errors: list[float] = []
        for fold in range(min(_FOLD_COUNT if len(source) < _MAX_CROSS_VALIDATION_POINTS else 1, len(source))):
            held_out = np.arange(len(source)) % _FOLD_COUNT == fold
            training_points = source[~held_out], target[~held_out]
            if all(is_model_determined(self._linear_model, points) for points in training_points):
                predicted = self._fit_mapping(*training_points)(source[held_out])
                errors.extend(np.linalg.norm(predicted - target[held_out], axis=1))
        return float(np.mean(errors)) if errors else None


def _sample_mapping(mapping: PointMapping, frame: CoordinateFrame, grid: Grid, device: torch.device) -> Transform:
    """Sample a mapping of frame coordinates as a displacement field on `grid`."""
    points = frame.from_world(apply_affine(grid.affine, np.indices(grid.shape).reshape(3, -1).T))
    vectors = (mapping(points) - points) @ frame.axes @ grid.world_to_voxel[:3, :3].T
    displacement = torch.tensor(vectors.T.reshape(1, 3, *grid.shape), dtype=torch.float32, device=device)
    return create_diffeomorphic_transform(displacement.contiguous(), grid)
