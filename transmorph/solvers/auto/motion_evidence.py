"""The local evidence for motion between repeat scans, which sets the regularization and the shrinkage of a field.

A field fits noise and the aliasing of thick slices, even where nothing moved. That lowers the local misfit by a small
fraction, which depends on the field's degrees of freedom per sample but not on the noise level. Motion lowers it by
more. So the field is rebuilt from coarse to fine scales, and each increment is weighted by its local gain over that
fraction, as in a James-Stein estimator.

The regularization that keeps the field from fitting noise also halves the motion of a small region, and suppresses more
of it where noise or thick slices weaken the similarity's gradient. So it is relaxed where the gain shows such motion.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.ops.correlation import CorrelationWindow, compute_local_moments
from transmorph.ops.filter import compute_box_maximum, smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import SamplingGrid
from transmorph.ops.warp import resize_displacement
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.objective import displace_grid


class _GainTest(NamedTuple):
    """The evidence that an increment of the field needs.

    Attributes:
        window_sigma: the Gaussian sigma of the window over which the misfit is summed, in voxels of the level.
        min_gain: the decrease in misfit, over the remaining misfit, up to which the increment gets zero weight.
    """

    window_sigma: float
    min_gain: float


class _Misfit(NamedTuple):
    """The local misfit of two images under one transform. Each tensor is (1, 1, I, J, K).

    Attributes:
        values: (1 - local correlation) times both local standard deviations, which ignores a gain.
        weight: the product of the images' weights.
    """

    values: Tensor
    weight: Tensor


_SHRINK_FACTOR = 2  # Of the level on which the misfit is measured.
# In voxels of that level. The blur suppresses the error of interpolation, which is larger across thick slices.
_IMAGE_SIGMA_VOXELS, _SLICE_SIGMA_VOXELS = 0.6, 1.4
_MISFIT_WINDOW = CorrelationWindow((1, 1, 1), signed=True, variance_offset=0, epsilon=0, zero_padded=False)
# By the Gaussian sigma that filters the increment, in voxels of that level.
_LOW_PASS_TESTS = {4: _GainTest(window_sigma=8, min_gain=0.03), 2: _GainTest(window_sigma=3, min_gain=0.06)}
_DETAIL_TEST = _GainTest(window_sigma=0.8, min_gain=0.15)
_GAIN_EXPONENT = 3  # A higher one approaches a hard threshold.
_FOCAL_TEST = _GainTest(window_sigma=2, min_gain=0.2)  # For the relaxation. This gain halves the weight.
_FOCAL_EXPONENT, _MIN_REGULARIZATION_WEIGHT = 8, 0.1
_FOCAL_MARGIN_VOXELS = 2  # The strain of a moving region lies around the peak of its gain.
_MAX_FOCAL_FRACTION, _WIDESPREAD_FACTOR = 0.2, 5  # The gain must also be this multiple of that upper quantile.
_MISFIT_EPS = 0.1  # Fraction of the mean misfit. It keeps the regularization in regions without structure.


class MotionEvidence:
    """The local decrease in misfit that a deformation achieves, compared with that from overfitting.

    Args:
        pyramids: the fixed and the moving pyramid, of the same anatomy and contrast.
        resolution_mm: the finest spacing that both support.
        linear_transform: the fixed-to-moving transform without the deformation.
    """

    def __init__(self, pyramids: Sequence[ImagePyramid], resolution_mm: float, linear_transform: Transform) -> None:
        spacing_mm = _SHRINK_FACTOR * resolution_mm
        self._fixed, self._moving = (pyramid.get_level(spacing_mm) for pyramid in pyramids)
        self._linear_transform, self._axis_scales = linear_transform, spacing_mm / self._fixed.grid.spacing
        # Thick slices have fewer samples per degree of freedom, and no antialiasing from the pyramid.
        thickness = np.maximum(1 / self._axis_scales, 1)
        self._chance_factor = float(thickness.prod())
        self._image_sigmas = np.maximum(_SLICE_SIGMA_VOXELS * np.sqrt(1 - thickness**-2), _IMAGE_SIGMA_VOXELS)
        self._initial_misfit = self._compute_misfit(self._fixed.grid.positions, linear_transform)

    def compute_regularization_weight(self, transform: Transform) -> Tensor:
        """Relax the regularization around the regions whose gain exceeds both chance and that of most of the image.

        Args:
            transform: the complete fixed-to-moving transform, with a uniformly or locally regularized deformation.

        Returns:
            (1, 1, I, J, K) in (0, 1], on a coarse grid with the extent of the fixed image.
        """
        deformed_misfit = self._compute_misfit(self._fixed.grid.positions, transform)
        gain, misfit, chance_ratio = self._compare_misfits(self._initial_misfit, deformed_misfit, _FOCAL_TEST)
        ratio = gain.clamp(min=0) / (misfit + _MISFIT_EPS * misfit.mean() + 1e-12)
        # Two scans also differ by distortion and artifacts, whose gain is widespread.
        top_count = math.ceil(_MAX_FOCAL_FRACTION * ratio.numel())
        widespread_ratio = ratio.flatten().topk(top_count, sorted=False).values.min()
        excess = ratio / (_WIDESPREAD_FACTOR * widespread_ratio).clamp(min=chance_ratio)
        excess = compute_box_maximum(excess, [round(_FOCAL_MARGIN_VOXELS * scale) for scale in self._axis_scales])
        return _MIN_REGULARIZATION_WEIGHT + (1 - _MIN_REGULARIZATION_WEIGHT) / (1 + excess**_FOCAL_EXPONENT)

    def shrink_displacement(self, displacement: Tensor, grid: Grid) -> Tensor:
        """Keep a field where it lowers the misfit by more than overfitting does, and elsewhere a smoother one or none.

        Args:
            displacement: (1, 3, *grid.shape), in voxels. The linear transform is applied after it.
            grid: a grid with the extent of the fixed image.

        Returns:
            The field, of the same shape and unit. It can fold.
        """

        def compute_misfit(field: Tensor) -> _Misfit:
            return self._compute_misfit(displace_grid(self._fixed.grid, field), self._linear_transform)

        def compute_fraction(candidate: Tensor, test: _GainTest) -> Tensor:
            gain, misfit, chance_ratio = self._compare_misfits(estimate_misfit, compute_misfit(candidate), test)
            chance_gain = chance_ratio * misfit + 1e-12
            return 1 - (chance_gain / gain.maximum(chance_gain)) ** _GAIN_EXPONENT

        target = resize_displacement(displacement, self._fixed.grid.shape)
        estimate, estimate_misfit = torch.zeros_like(target), self._initial_misfit
        for field_sigma, test in _LOW_PASS_TESTS.items():
            candidate = estimate
            for _ in range(2):  # The second pass restores most of the amplitude that the first one attenuates.
                candidate = candidate + smooth_gaussian(target - candidate, field_sigma * self._axis_scales)
            estimate = estimate.lerp(candidate, compute_fraction(candidate, test))
            estimate_misfit = compute_misfit(estimate)
        fraction = resize_antialiased(compute_fraction(target, _DETAIL_TEST), grid.shape)
        return resize_displacement(estimate, grid.shape).lerp(displacement, fraction)

    def _compute_misfit(self, positions: SamplingGrid, transform: Transform) -> _Misfit:
        *images, weight = self._fixed.sample_pair(self._moving, transform.map_positions(positions))
        fixed, warped = (smooth_gaussian(image, self._image_sigmas) for image in images)
        covariance, fixed_variance, warped_variance = compute_local_moments(fixed, warped, None, _MISFIT_WINDOW)
        return _Misfit(((fixed_variance * warped_variance).sqrt() - covariance).mean(1, keepdim=True), weight)

    def _compare_misfits(self, before: _Misfit, after: _Misfit, test: _GainTest) -> tuple[Tensor, Tensor, float]:
        """Return the gain and the remaining misfit in the window of `test`, and their ratio from overfitting."""
        misfits = torch.cat((before.values - after.values, after.values), 1) * before.weight * after.weight
        gain, misfit = smooth_gaussian(misfits, test.window_sigma * self._axis_scales).split(1, 1)
        return gain, misfit.clamp(min=0), test.min_gain * self._chance_factor
