"""The base classes of similarities and regularizers: shape validation, masks and precision."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from transmorph.errors import InputError
from transmorph.ops.vjp import ValueAndVjp, compute_vjp
from transmorph.ops.warp import view_as_volume
from transmorph.runtime.precision import upcast_to_float32

SPATIAL_DIMS = (2, 3, 4)
MIN_TOTAL_WEIGHT = 1e-6  # In voxels. Bounds the denominator of a weighted mean over an empty mask.
# Intensity variations below this fraction of the intensity are treated as the rounding noise of a constant image.
RELATIVE_NOISE_LEVEL = 1e-4


class Similarity(nn.Module):
    """An image similarity loss, called as `loss(fixed, warped, mask=None)`. Lower is better.

    The samples of a batch are independent. Subclasses implement `measure` and declare their capabilities in the
    attributes, so that a solver can reject an unsupported combination.

    Attributes:
        differentiable: it has an informative gradient with respect to the warped image.
        local: that gradient is informative at each voxel, so it can drive the dense solver.
        pointwise: it uses no neighbourhoods, so it also accepts scattered samples, laid out as (B, C, 1, 1, N).
        least_squares: it implements `residuals`.
        feature_metric: if set, the similarity equals this one applied to each image's `compute_features`, and
            solvers warp the features instead of the image.
    """

    differentiable: bool = True
    local: bool = True
    pointwise: bool = False
    least_squares: bool = False
    feature_metric: "Similarity | None" = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass may override `measure`, so it must not inherit an analytic gradient.
        if "compute_value_and_gradient" not in vars(cls):
            cls.compute_value_and_gradient = Similarity.compute_value_and_gradient  # type: ignore[method-assign]

    def forward(self, fixed: Tensor, warped: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the loss, averaged over the batch.

        Args:
            fixed: (B or 1, C, *S), with 2 or 3 spatial axes.
            warped: (B, C, *S), the warped moving image.
            mask: (B or 1, 1, *S). An integer or boolean mask selects its non-zero voxels; a floating-point one
                holds weights.

        Returns:
            A scalar, in at least float32.
        """
        name = type(self).__name__
        if warped.ndim not in (4, 5) or fixed.shape[1:] != warped.shape[1:] or len(fixed) not in (1, len(warped)):
            raise InputError(
                f"{name} takes two images of one shape (B, C, *S) with 2 or 3 spatial axes, "
                f"but got {tuple(fixed.shape)} and {tuple(warped.shape)}."
            )
        fixed, warped = upcast_to_float32(fixed), upcast_to_float32(warped)
        weight = _convert_mask_to_weight(name, mask, warped)
        weight = None if weight is None else view_as_volume(weight)
        return self.measure(view_as_volume(fixed), view_as_volume(warped), weight).mean()

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        """Compute the loss of each sample.

        Args:
            fixed: (B or 1, C, I, J, K), floating-point.
            warped: (B, C, I, J, K), floating-point.
            weight: (B or 1, 1, I, J, K), or None for uniform weights.

        Returns:
            (B,).
        """
        raise NotImplementedError

    def compute_value_and_gradient(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """Compute `measure` and its gradient by autograd. A subclass may override this with an analytic gradient.

        Args:
            fixed, warped, weight: as for `measure`.

        Returns:
            The loss (B,), and its gradient (B, C, I, J, K) with respect to `warped`.
        """
        loss, vjp = compute_vjp(lambda image: self.measure(fixed, image, weight), warped)
        return loss, vjp(torch.ones_like(loss))

    def residuals(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        """Compute the residuals for Gauss-Newton optimization.

        Args:
            fixed, warped, weight: as for `measure`.

        Returns:
            (B, C, I, J, K). Each sample's sum of squares is an increasing function of `measure`.
        """
        raise NotImplementedError

    def compute_features(self, image: Tensor) -> Tensor:
        """Compute the features that `feature_metric` compares.

        Args:
            image: (B, C, I, J, K).

        Returns:
            (B, feature channels, I, J, K).
        """
        return image


class Regulariser(nn.Module):
    """A regularizer of a displacement field, with a minimum of 0. Subclasses implement `penalty`."""

    def forward(self, shift: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the penalty, averaged over the batch.

        Args:
            shift: the displacement field (B, len(S), *S) in voxels, with 2 or 3 spatial axes.
            mask: (B or 1, 1, *S), as for a `Similarity`.

        Returns:
            A scalar, in at least float32.
        """
        return self.penalty(*validate_displacement(self, shift, mask))

    def penalty(self, displacement: Tensor, weight: Tensor | None) -> Tensor:
        """Compute the penalty of validated inputs.

        Args:
            displacement: (B, len(S), *S) in voxels, floating-point.
            weight: (B or 1, 1, *S), or None for uniform weights.

        Returns:
            A scalar.
        """
        raise NotImplementedError


def _convert_mask_to_weight(loss_name: str, mask: Tensor | None, image: Tensor) -> Tensor | None:
    """Validate the mask of a (B, C, *S) tensor, and convert it to weights of that tensor's dtype."""
    if mask is None:
        return None
    if mask.shape[1:] != (1, *image.shape[2:]) or len(mask) not in (1, len(image)):
        expected = (len(image), 1, *image.shape[2:])
        raise InputError(f"{loss_name} needs a mask of shape {expected}, but got {tuple(mask.shape)}.")
    return (mask if mask.is_floating_point() else mask != 0).to(image.dtype)


def validate_displacement(
    loss: nn.Module, displacement: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Validate the shapes of a displacement field and its mask.

    Args:
        loss: the caller, whose class the error message names.
        displacement: (B, len(S), *S), with 2 or 3 spatial axes.
        mask: (B or 1, 1, *S).

    Returns:
        The displacement in at least float32, and the mask as weights of the same dtype.
    """
    name, shape = type(loss).__name__, tuple(displacement.shape)
    if len(shape) not in (4, 5) or shape[1] != len(shape) - 2:
        raise InputError(f"{name} takes a displacement (B, len(S), *S) in 2-D or 3-D, but got {shape}.")
    displacement = upcast_to_float32(displacement)
    return displacement, _convert_mask_to_weight(name, mask, displacement)


def validate_intensity_range(intensity_range: tuple[float, float] | None) -> tuple[float, float] | None:
    """Validate the `intensity_range` option of a similarity.

    Args:
        intensity_range: (low, high), or None.

    Returns:
        The range as a tuple of floats, or None.
    """
    if intensity_range is None:
        return None
    if len(intensity_range) != 2 or not intensity_range[0] < intensity_range[1]:
        raise InputError(f"intensity_range must be (low, high) with low below high, not {intensity_range}.")
    return float(intensity_range[0]), float(intensity_range[1])


def to_3d_displacement(displacement: Tensor) -> Tensor:
    """Embed a 2-D displacement field in 3-D.

    Args:
        displacement: (B, 2, H, W), or (B, 3, I, J, K), which is returned unchanged.

    Returns:
        (B, 3, 1, H, W), whose first component is 0.
    """
    if displacement.ndim == 5:
        return displacement
    return functional.pad(displacement[:, :, None], (0, 0, 0, 0, 0, 0, 1, 0))


def sum_weights(volume: Tensor, weight: Tensor | None) -> Tensor | int:
    """Compute the denominator of a weighted spatial mean.

    Args:
        volume: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K), or None for uniform weights.

    Returns:
        The total weight (B or 1, 1), at least `MIN_TOTAL_WEIGHT`, or the voxel count.
    """
    return volume.shape[2:].numel() if weight is None else weight.sum(SPATIAL_DIMS).clamp(min=MIN_TOTAL_WEIGHT)


def compute_weighted_mean(volume: Tensor, weight: Tensor | None) -> Tensor:
    """Compute the weighted spatial mean of each channel.

    Args:
        volume: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K), or None for uniform weights.

    Returns:
        (B, C).
    """
    return torch.sum(volume if weight is None else volume * weight, SPATIAL_DIMS) / sum_weights(volume, weight)


def compute_mean_and_gradient(
    sums_and_vjp: ValueAndVjp, warped: Tensor, weight: Tensor | None, sign: int = 1
) -> tuple[Tensor, Tensor]:
    """Convert weighted spatial sums to their mean over space and channels, and backpropagate it.

    Args:
        sums_and_vjp: the sums (B, C), and their vector-Jacobian product with respect to `warped`.
        warped: (B, C, I, J, K).
        weight: the weights of the sums, (B or 1, 1, I, J, K) or None.
        sign: -1 negates the mean.

    Returns:
        The mean (B,), and its gradient (B, C, I, J, K).
    """
    sums, vjp = sums_and_vjp
    scale = torch.full_like(sums, sign / sums.shape[1]).div_(sum_weights(warped, weight))
    return sums.mul(scale).sum(1), vjp(scale)


def scale_residuals(differences: Tensor, weight: Tensor | None) -> Tensor:
    """Scale differences so that their sum of squares is their weighted mean square.

    Args:
        differences: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K), or None for uniform weights.

    Returns:
        (B, C, I, J, K).
    """
    if weight is None:
        return differences / differences[0].numel() ** 0.5
    total_weight = differences.shape[1] * weight.sum(SPATIAL_DIMS, keepdim=True).clamp(min=MIN_TOTAL_WEIGHT)
    return differences * (weight / total_weight).clamp(min=1e-30).sqrt()


def standardize_channels(volume: Tensor, weight: Tensor | None) -> Tensor:
    """Normalize each channel to a weighted mean of 0 and a variance of 1. A constant channel becomes 0.

    Args:
        volume: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K), or None for uniform weights.

    Returns:
        (B, C, I, J, K).
    """
    mean = compute_weighted_mean(volume, weight)[..., None, None, None]
    centered = volume - mean
    variance = compute_weighted_mean(centered.square(), weight)[..., None, None, None]
    return centered / (variance + (RELATIVE_NOISE_LEVEL * mean).square() + 1e-20).sqrt()


def rescale_intensity(volume: Tensor, intensity_range: tuple[float, float]) -> Tensor:
    """Map an intensity range linearly to [0, 1], without clipping.

    Args:
        volume: intensities of any shape.
        intensity_range: the intensities that map to 0 and 1.

    Returns:
        A tensor of the same shape.
    """
    low, high = intensity_range
    return volume if (low, high) == (0, 1) else (volume - low) / (high - low)


def scale_to_unit_range(volume: Tensor, weight: Tensor | None, intensity_range: tuple[float, float] | None) -> Tensor:
    """Map either a specified intensity range or each channel's range linearly to [0, 1].

    Args:
        volume: (B, C, I, J, K).
        weight: (B or 1, 1, I, J, K). Only voxels of positive weight determine a channel's range.
        intensity_range: the intensities that map to 0 and 1, or None for each channel's minimum and maximum.

    Returns:
        (B, C, I, J, K).
    """
    if intensity_range:
        return rescale_intensity(volume, intensity_range)
    low = high = volume
    if weight is not None:
        low = torch.where(weight > 0, volume, volume.amax(SPATIAL_DIMS, keepdim=True))
        high = torch.where(weight > 0, volume, volume.amin(SPATIAL_DIMS, keepdim=True))
    low, high = low.amin(SPATIAL_DIMS, keepdim=True), high.amax(SPATIAL_DIMS, keepdim=True)
    return (volume - low) / torch.maximum(high - low, RELATIVE_NOISE_LEVEL * high.abs() + 1e-12)
