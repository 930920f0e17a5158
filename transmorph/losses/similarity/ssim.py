"""Structural similarity (Wang et al., 2004)."""

from typing import Literal

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.base import (
    Similarity,
    compute_weighted_mean,
    rescale_intensity,
    scale_to_unit_range,
    validate_intensity_range,
)
from transmorph.ops.filter import apply_separable_filter, compute_gaussian_taps

_LUMINANCE_EPS, _CONTRAST_EPS = 0.01**2, 0.03**2  # The constants C1 and C2, for intensities in [0, 1].


class SSIM(Similarity):
    """1 minus the mean structural similarity, from 0 (best) to 2. It requires images on the same intensity scale.

    Args:
        sigma: the Gaussian window's standard deviation in voxels. The window is truncated at 3 sigma.
        border: `cut` truncates a window at the image border; `zeros` pads with zeros, as the paper does.
        intensity_range: the intensities that map to 0 and 1. By default the joint range of both images.
    """

    def __init__(
        self,
        sigma: float = 1.5,
        border: Literal["cut", "zeros"] = "cut",
        intensity_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        if not 0.3 <= sigma <= 50:
            raise InputError(f"sigma must be from 0.3 to 50 voxels, not {sigma}.")
        if border not in ("cut", "zeros"):
            raise InputError(f"Unknown border {border!r}. Use cut or zeros.")
        self.taps, self.border = (compute_gaussian_taps(float(sigma)),) * 3, border
        self.intensity_range = validate_intensity_range(intensity_range)

    @classmethod
    def paper(cls) -> "SSIM":
        """Create the TransMorph paper's variant, for images in [0, 1]."""
        return cls(border="zeros", intensity_range=(0, 1))

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        fixed, warped = self._normalize_intensities(fixed, warped, weight)
        scale = None
        if self.border == "cut":
            support = torch.ones_like(warped[:1, :1]) if weight is None else weight
            scale = 1 / apply_separable_filter(support, self.taps, "zeros").clamp(min=1e-6)

        def compute_local_mean(volume: Tensor) -> Tensor:
            local_sum = apply_separable_filter(volume if weight is None else volume * weight, self.taps, "zeros")
            return local_sum if scale is None else local_sum * scale

        # SSIM's two factors follow from the moments of the images' sum and difference.
        pair = fixed + warped, fixed - warped
        squared_means = [compute_local_mean(x).square() for x in pair]
        variances = [(compute_local_mean(x * x) - square).relu() for x, square in zip(pair, squared_means, strict=True)]
        ssim = _compute_factor(_LUMINANCE_EPS, *squared_means) * _compute_factor(_CONTRAST_EPS, *variances)
        return compute_weighted_mean(1 - ssim, weight).mean(1)

    def _normalize_intensities(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, ...]:
        if self.intensity_range:
            return rescale_intensity(fixed, self.intensity_range), rescale_intensity(warped, self.intensity_range)
        weight = None if weight is None else torch.cat((weight, weight), 2)
        return scale_to_unit_range(torch.cat((fixed.expand_as(warped), warped), 2), weight, None).chunk(2, 2)


def _compute_factor(eps: float, squared_sum: Tensor, squared_difference: Tensor) -> Tensor:
    """Compute (2 f m + eps) / (f² + m² + eps) from (f + m)² and (f - m)². Rounding cannot push it outside [-1, 1]."""
    squared_sum = squared_sum + 2 * eps
    return (squared_sum - squared_difference) / (squared_sum + squared_difference)
