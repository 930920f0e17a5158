"""Similarities that compare gradient orientations, regardless of contrast polarity."""

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.base import RELATIVE_NOISE_LEVEL, SPATIAL_DIMS, Similarity, compute_weighted_mean
from transmorph.losses.similarity.information import HistogramSimilarity, MutualInformation
from transmorph.ops.derivatives import compute_gradient_products


class NormalisedGradientFields(Similarity):
    """The negative mean squared cosine between the image gradients (Haber and Modersitzki, 2006), from -1 to 0.

    Args:
        floor: the edge parameter, as a fraction of the image's RMS gradient. Weaker gradients are treated as noise.
    """

    def __init__(self, floor: float = 0.5) -> None:
        super().__init__()
        if floor <= 0:
            raise InputError(f"floor must be positive to avoid division by zero in constant regions, not {floor}.")
        self.floor = floor

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        fixed_square, warped_square, dot_product = _compute_normalized_products(fixed, warped, weight)
        squared_cosine = dot_product.square() / ((fixed_square + self.floor**2) * (warped_square + self.floor**2))
        return -compute_weighted_mean(squared_cosine, weight).mean(1)


class GradientMutualInformation(HistogramSimilarity):
    """The negative mutual information times a gradient term (Pluim et al., 2000), from -log(bins) to 0.

    The term is sum(cos²(angle) * min(|∇fixed|, |∇warped|)) / sum(|∇fixed|), with each gradient divided by its RMS.
    """

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        fixed_square, warped_square, dot_product = _compute_normalized_products(fixed, warped, weight)
        # The offset keeps the undefined angle between zero gradients from contributing.
        fixed_square, warped_square = fixed_square + 1e-4, warped_square + 1e-4
        squared_cosine = dot_product.square() / (fixed_square * warped_square)
        agreement = compute_weighted_mean(squared_cosine * torch.minimum(fixed_square, warped_square).sqrt(), weight)
        gradient_term = agreement / compute_weighted_mean(fixed_square.sqrt(), weight).clamp(min=1e-6)
        histogram = self.compute_histogram(fixed, warped, weight)
        return (MutualInformation(epsilon=self.epsilon).measure_histogram(histogram) * gradient_term).mean(1)


def _compute_normalized_products(fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Compute |∇fixed|², |∇warped|² and ∇fixed · ∇warped, with each gradient divided by its RMS."""
    fixed_square, warped_square, dot_product = compute_gradient_products(fixed, warped)
    fixed_scale = _compute_inverse_rms(fixed_square, fixed, weight)
    warped_scale = _compute_inverse_rms(warped_square, warped, weight)
    fixed_square = fixed_square * (fixed_scale * fixed_scale)
    return fixed_square, warped_square * (warped_scale * warped_scale), dot_product * (fixed_scale * warped_scale)


def _compute_inverse_rms(squared_gradient: Tensor, image: Tensor, weight: Tensor | None) -> Tensor:
    noise_variance = (RELATIVE_NOISE_LEVEL * compute_weighted_mean(image, weight)).square()
    # The unmasked mean keeps gradients finite outside a mask within which the image is constant.
    eps = noise_variance + 1e-8 * squared_gradient.mean(SPATIAL_DIMS) + 1e-20
    return (compute_weighted_mean(squared_gradient, weight) + eps).rsqrt()[..., None, None, None]
