"""Global and local normalized cross-correlation."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.base import (
    Similarity,
    compute_mean_and_gradient,
    compute_weighted_mean,
    rescale_intensity,
    scale_residuals,
    standardize_channels,
    sum_weights,
    validate_intensity_range,
)
from transmorph.ops.correlation import CorrelationWindow, compute_correlation_vjp, compute_local_correlation


class LocalNCC(Similarity):
    """The negative mean squared correlation in a window around each voxel: -1 at best, 0 for uncorrelated images.

    Args:
        window: the odd window size in voxels, as one number or one per spatial axis.
        signed: keep the correlation's sign, so that inverted contrast scores up to +1. Disable it for
            multimodal images.
        border: `cut` truncates a window at the image border; `zeros` pads with zeros, as the paper does.
        floor: added to each variance, so that constant windows score 0.
        epsilon: added to the product of the two sums of squares, as in the paper.
        intensity_range: the intensities that map to 0 and 1, which sets the scale of `floor` and `epsilon`. By
            default each image is centred and divided by four standard deviations, which removes its units.
        unbiased: also add `floor` to the covariance, as SSIM does. Identical images are then an exact optimum,
            and two constant windows score -1.
    """

    def __init__(
        self,
        window: int | Sequence[int] = 5,
        signed: bool = True,
        border: Literal["cut", "zeros"] = "cut",
        floor: float = 1e-5,
        epsilon: float = 0.0,
        intensity_range: tuple[float, float] | None = None,
        unbiased: bool = False,
    ) -> None:
        super().__init__()
        sizes = (window,) * 3 if isinstance(window, int) else tuple(window)
        if len(sizes) not in (2, 3) or any(size < 1 or size % 2 != 1 for size in sizes):
            raise InputError(f"window must be an odd number of voxels, or one for each axis, not {window}.")
        if border not in ("cut", "zeros"):
            raise InputError(f"Unknown border {border!r}. Use cut or zeros.")
        if min(floor, epsilon) < 0 or floor + epsilon == 0:
            raise InputError(f"floor and epsilon must be non-negative and not both 0, but got {floor} and {epsilon}.")
        radii = (0,) * (3 - len(sizes)) + tuple(size // 2 for size in sizes)
        self.window = CorrelationWindow(radii, signed, floor, epsilon, border == "zeros", floor * unbiased)
        self.intensity_range, self._window_ndim = validate_intensity_range(intensity_range), len(sizes)

    @classmethod
    def paper(cls, window: int = 9) -> "LocalNCC":
        """Create the TransMorph paper's variant, for images in [0, 1].

        Args:
            window: the odd window size in voxels.

        Returns:
            An unsigned, zero-padded loss.
        """
        return cls(window, signed=False, border="zeros", floor=0.0, epsilon=1e-5, intensity_range=(0, 1))

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        window = self._get_window(warped)
        fixed, warped = self._normalize_intensity(fixed, weight), self._normalize_intensity(warped, weight)
        return -(compute_local_correlation(fixed, warped, weight, window) / sum_weights(warped, weight)).mean(1)

    def compute_value_and_gradient(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.intensity_range != (0, 1):
            return super().compute_value_and_gradient(fixed, warped, weight)
        sums_and_vjp = compute_correlation_vjp(fixed, warped, weight, self._get_window(warped))
        return compute_mean_and_gradient(sums_and_vjp, warped, weight, sign=-1)

    def _get_window(self, image: Tensor) -> CorrelationWindow:
        if self._window_ndim == 2 and image.shape[2] > 1:
            raise InputError(f"window has 2 sizes, but the images are {tuple(image.shape[2:])}. Pass 3 sizes, or 1.")
        if not (window := self.window).epsilon:
            return window
        # The op uses variances instead of sums of squares, so epsilon is divided by the squared voxel count.
        voxel_count = window._replace(zero_padded=True).get_min_count(image.shape[2:])
        return window._replace(epsilon=window.epsilon / voxel_count**2)

    def _normalize_intensity(self, image: Tensor, weight: Tensor | None) -> Tensor:
        if self.intensity_range:
            return rescale_intensity(image, self.intensity_range)
        return standardize_channels(image, weight) / 4


class NCC(Similarity):
    """The negative global correlation coefficient, from -1 (best) to 1. It is invariant to gain and offset.

    The enhanced correlation coefficient (ECC) is the same measure.
    """

    pointwise = least_squares = True

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        products = standardize_channels(fixed, weight) * standardize_channels(warped, weight)
        return -compute_weighted_mean(products, weight).mean(1)

    def residuals(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        return scale_residuals(standardize_channels(warped, weight) - standardize_channels(fixed, weight), weight)
