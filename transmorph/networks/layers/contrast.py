"""The layers that relate two images' intensities: a fitted gain or contrast, and contrast-invariant descriptors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from transmorph.networks.layers.resizing import resize_volume
from transmorph.ops.filter import compute_box_mean, smooth_gaussian
from transmorph.ops.warp import view_as_volume
from transmorph.preprocessing.contrast_transfer import ConditionalMean, IntensityRelation
from transmorph.preprocessing.descriptors import compute_structure_tensors, equalize_values
from transmorph.runtime.precision import disable_autocast, upcast_to_float32

_KNOT_COUNT = 16
_STRIDE_VOXELS = 2
_TEXTURE_RADII = (2, 2, 2)  # In strides.
_TEXTURE_HALF_WEIGHT = 0.3  # The local variance at which a voxel has half its weight, as a fraction of the mean one.
# A pair has one contrast if an increasing line explains this fraction of the variance that the best curve explains.
_MIN_LINEARITY = 0.8
_GAIN_CELL_COUNT, _GAIN_SIGMA_CELLS = 12, 1.5  # Per axis. A more local ratio would also absorb misalignment.
_EPS = 1e-6
_INITIAL_FEATURE_WEIGHT, _INITIAL_DESCRIPTOR_WEIGHT = 0.5, 3.5
_LOG_WEIGHT_GAIN = 4.0  # Lets the two weights change by a large factor at the learning rate of the other parameters.


class ContrastCurves(NamedTuple):
    """The result of `fit_contrast_curves`.

    Attributes:
        fixed: the fixed image's curves for `apply_intensity_curves`, (B, C, knots).
        moving: the moving image's.
        has_two_contrasts: (B,), whether the images differ in contrast in any channel.
    """

    fixed: Tensor
    moving: Tensor
    has_two_contrasts: Tensor


class DescriptorMixer(nn.Module):
    """Appends the solver's multimodal descriptors to an image's features, with learned weights for both.

    Args:
        level_count: the number of levels with weights of their own. Further, finer levels use those of the finest.
    """

    def __init__(self, level_count: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(level_count, 2))

    def forward(self, features: list[Tensor], image: Tensor, has_two_contrasts: Tensor) -> list[Tensor]:
        """Extend the features of one image.

        Args:
            features: (B, channels, *shape) per level, finest first.
            image: (B, C, *S) in its own contrast, with the shape of the finest level.
            has_two_contrasts: (B,). Where it is false, the features are unchanged and the descriptors are 0.

        Returns:
            The features of each level, followed by the descriptors.
        """
        source, mixed = equalize_values(upcast_to_float32(image).detach()), []
        is_active = has_two_contrasts.view(-1, *[1] * (image.ndim - 1))
        for index, level in enumerate(features):
            if index > 1:  # Each level pools the descriptors of the next finer one, if there is one.
                source = resize_volume(source, features[index - 1].shape[2:])
            if index != 1:
                tensors = compute_structure_tensors(view_as_volume(source)).view(len(source), -1, *source.shape[2:])
            weights = (_LOG_WEIGHT_GAIN * self.log_weights[max(index - len(features) + len(self.log_weights), 0)]).exp()
            weighted = level * torch.where(is_active, _INITIAL_FEATURE_WEIGHT * weights[0], 1)
            descriptor_weight = is_active * _INITIAL_DESCRIPTOR_WEIGHT * weights[1]
            mixed.append(torch.cat((weighted, resize_volume(tensors, level.shape[2:]) * descriptor_weight), 1))
        return mixed


def fit_contrast_curves(fixed: Tensor, moving: Tensor, overlap: Tensor | None) -> ContrastCurves:
    """Fit curves after which two roughly aligned images have a similar contrast, without synchronizing the device.

    The image that predicts the other one better is mapped to the other's conditional mean, which need not be
    monotonic. The other image, and both images of a pair with one contrast, get the identity. Swapping the images
    swaps the curves.

    Args:
        fixed: (B, C, *S), in [0, 1].
        moving: (B, C, *S), in [0, 1].
        overlap: (B, 1, *S), 0 where either image has no data.

    Returns:
        The curves.
    """
    knots = torch.arange(_KNOT_COUNT, device=fixed.device) / (_KNOT_COUNT - 1)
    with disable_autocast(fixed):
        relation = IntensityRelation.from_histogram(_compute_joint_histogram(fixed, moving, overlap, knots), knots)
    has_two_contrasts = relation.linear_fraction < _MIN_LINEARITY * relation.curve_fraction
    fixed_ratio, moving_ratio = relation.forward.correlation_ratio, relation.backward.correlation_ratio
    return ContrastCurves(
        _create_curve(relation.forward).where(has_two_contrasts & (fixed_ratio > moving_ratio), knots),
        _create_curve(relation.backward).where(has_two_contrasts & (moving_ratio > fixed_ratio), knots),
        has_two_contrasts.flatten(1).any(1),
    )


def equalize_gains(fixed: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """Remove the smooth ratio of two roughly aligned images of one contrast, such as their relative bias field.

    Args:
        fixed: (B, C, *S), in [0, 1].
        moving: (B, C, *S), in [0, 1].

    Returns:
        Both images, each corrected by half of the ratio.
    """
    shape = fixed.shape[2:]
    weight = fixed * moving  # Only the foreground of both images shows their ratio.
    sums = resize_volume(torch.cat((weight * moving, weight * fixed), 1), [min(n, _GAIN_CELL_COUNT) for n in shape])
    smoothed = smooth_gaussian(view_as_volume(sums), [_GAIN_SIGMA_CELLS] * 3).view(sums.shape) + _EPS
    gain = resize_volume(torch.div(*smoothed.chunk(2, 1)).log() / 2, shape).exp()
    return fixed * gain, moving / gain


def _compute_joint_histogram(fixed: Tensor, moving: Tensor, overlap: Tensor | None, knots: Tensor) -> Tensor:
    """Return (B, C, knots, knots). Voxels count where both images have texture, since any two backgrounds agree."""
    step = slice(None, None, _STRIDE_VOXELS)
    strides = ..., step, step, step
    images = [view_as_volume(upcast_to_float32(image).detach())[strides].contiguous() for image in (fixed, moving)]
    weight = _compute_texture_weight(images[0]) * _compute_texture_weight(images[1])
    weight = weight if overlap is None else weight * view_as_volume(overlap)[strides]
    fixed_bins, moving_bins = (
        (1 - (image.flatten(2)[:, :, None].clamp(0, 1) - knots[:, None]).abs() * (len(knots) - 1)).clamp(min=0)
        for image in images
    )
    return (fixed_bins * weight.flatten(2)[:, :, None]) @ moving_bins.transpose(2, 3)


def _compute_texture_weight(volume: Tensor) -> Tensor:
    variance = compute_box_mean((volume - compute_box_mean(volume, _TEXTURE_RADII)).square(), _TEXTURE_RADII)
    return variance / (variance + _TEXTURE_HALF_WEIGHT * variance.mean((2, 3, 4), keepdim=True) + _EPS)


def _create_curve(fit: ConditionalMean) -> Tensor:
    """Return the conditional mean, stretched to the variance of its target, since misalignment flattens it."""
    return (fit.mean + fit.deviation * (fit.correlation_ratio + _EPS).rsqrt()).clamp(0, 1)
