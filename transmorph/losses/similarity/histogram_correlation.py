"""Correlation measures computed from the joint histogram, so that their only per-voxel cost is the binning."""

import torch
from torch import Tensor

from transmorph.losses.similarity.information import BIN_DIMS, InformationMeasure

_DEGREES_OF_FREEDOM = 3  # Of the t distribution. Fewer degrees give outliers less weight.
_REWEIGHTING_ITERATIONS = 4
_MIN_VARIANCE = 1e-3  # In bins squared.


class CorrelationRatio(InformationMeasure):
    """The negative fraction of the warped image's variance that the fixed image explains (Roche et al., 1998).

    From -1 (best) to 0. It assumes that the warped intensity is a function of the fixed intensity.
    """

    def of_joint(self, joint: Tensor) -> Tensor:
        marginal = joint.sum(-2, keepdim=True)
        centered = _center_bins(marginal)
        explained_variance = ((joint * centered).sum(-1).square() / (joint.sum(-1) + self.epsilon)).sum(-1)
        return -explained_variance / (marginal * centered.square()).sum(BIN_DIMS).clamp(min=_MIN_VARIANCE)


class RobustNCC(InformationMeasure):
    """The negative correlation coefficient of an outlier-robust fit, from -1 (best) to 1.

    A bivariate t distribution is fitted to the intensity pairs by iterative reweighting: each iteration downweights
    the pairs by their Mahalanobis distance under the previous fit.
    """

    def of_joint(self, joint: Tensor) -> Tensor:
        correlation, squared_distance = _fit_gaussian(joint)
        for _ in range(_REWEIGHTING_ITERATIONS):
            weights = joint / (_DEGREES_OF_FREEDOM + squared_distance)
            weights = weights / (weights.sum(BIN_DIMS, keepdim=True) + self.epsilon)
            correlation, squared_distance = _fit_gaussian(weights)
        return -correlation[..., 0, 0]


def _center_bins(probabilities: Tensor) -> Tensor:
    """Subtract the distribution's mean from the bin indices along the last axis."""
    bins = torch.arange(probabilities.shape[-1], device=probabilities.device, dtype=probabilities.dtype)
    return bins - (probabilities * bins).sum(-1, keepdim=True)


def _standardize_bins(probabilities: Tensor) -> Tensor:
    centered = _center_bins(probabilities)
    return centered * (probabilities * centered.square()).sum(-1, keepdim=True).clamp(min=_MIN_VARIANCE).rsqrt()


def _fit_gaussian(joint: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the correlation (..., 1, 1) and the squared Mahalanobis distance of every bin."""
    fixed, warped = _standardize_bins(joint.sum(-1))[..., None], _standardize_bins(joint.sum(-2))[..., None, :]
    correlation = (joint * fixed * warped).sum(BIN_DIMS, keepdim=True)
    squared_fixed, squared_residual = fixed.square(), (warped - correlation * fixed).square()
    return correlation, squared_fixed + squared_residual / (1 - correlation.square()).clamp(min=1e-4)
