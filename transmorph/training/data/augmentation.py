"""Intensity augmentation: simulated skull stripping, contrast changes and acquisition artifacts."""

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.preprocessing.intensity_curve import apply_intensity_curves
from transmorph.runtime.device import copy_to_device, generate_normal_noise
from transmorph.training.config import AugmentConfig

_CURVE_SEGMENT_COUNT = 6
_GLOBAL_CURVE_PROBABILITY = 0.35  # That a synthetic contrast ignores the labels.
_LABEL_SLOT_COUNT = 4099  # A prime. Labels are hashed into slots, since listing them would synchronize a GPU.
_MAX_LABEL_OFFSET = 0.1  # The standard deviation of a label's own change of intensity, as a fraction of the peak.
_PEAK_PER_MEAN = 1.6  # The top of the labelled region's intensity range, over its mean.
_ROLES = ("fixed", "moving")


def apply_skull_stripping(sample: dict[str, Tensor], rng: np.random.Generator) -> None:
    """Zero the voxels outside the labels: in both images with probability 0.6, and otherwise in one.

    Args:
        sample: Volumes (1, C, I, J, K) with labels. It is modified in place.
        rng: The source of randomness.
    """
    threshold = rng.uniform(0.15, 0.5)
    roles = (_ROLES, ("fixed",), ("moving",))[rng.choice(3, p=(0.6, 0.2, 0.2))]
    soft_masks = {role: smooth_gaussian((sample[f"{role}_labels"] != 0).float(), (1.0, 1.0, 1.0)) for role in _ROLES}
    for role in roles:
        stripped = sample[role] * torch.clamp((soft_masks[role] - threshold) * 8 + 0.5, 0, 1)
        # Renormalize by the 99.8th percentile, as happens to a real image without its bright scalp.
        robust_max = stripped.flatten().topk(stripped.numel() // 500 + 1, sorted=False).values.min()
        sample[role] = (stripped / robust_max.clamp(min=0.25)).clamp(max=1)
    if len(roles) == 1:  # The remaining skull has no counterpart, so it is excluded from the loss.
        sample["loss_mask"] = sample["overlap"] * (soft_masks["fixed"] > threshold)


def augment_intensity(
    sample: dict[str, Tensor], config: AugmentConfig, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Augment the intensities of the network's inputs. The loss uses the original images.

    Args:
        sample: Volumes (1, C, I, J, K) in [0, 1], with labels if `config.synthetic` is above 0.
        config: The probabilities and magnitudes.
        rng: The source of randomness.

    Returns:
        The augmented fixed and moving images, in [0, 1].
    """
    images, device = [sample[role] for role in _ROLES], sample["fixed"].device
    if config.synthetic and rng.random() < config.synthetic:
        for index in ((0, 1), (0,), (1,))[rng.choice(3, p=(0.2, 0.4, 0.4))]:
            images[index] = _synthesize_contrast(images[index], sample[f"{_ROLES[index]}_labels"], rng)
    if rng.random() < config.contrast:
        curve = _sample_intensity_curve(rng, device)
        images = [apply_intensity_curves(image, curve) for image in images]
    if rng.random() < config.mixed:
        index = int(rng.integers(2))
        images[index] = apply_intensity_curves(images[index], _sample_intensity_curve(rng, device))
    return _simulate_acquisition(images[0], config, rng), _simulate_acquisition(images[1], config, rng)


def _sample_intensity_curve(rng: np.random.Generator, device: torch.device, preserves_zero: bool = True) -> Tensor:
    """Sample the knots of a piecewise linear intensity map: arbitrary, increasing or decreasing, with a peak of 1."""
    knot_values = rng.uniform(size=_CURVE_SEGMENT_COUNT + (not preserves_zero))
    knot_values = (knot_values, np.sort(knot_values), np.sort(knot_values)[::-1])[rng.integers(3)]
    return copy_to_device([0.0] * preserves_zero + list(knot_values / knot_values.max()), device, torch.float32)


def _synthesize_contrast(image: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw another contrast from a label map, with the image's own texture inside and between the structures.

    Independent intensities per label would draw edges between adjacent parts of one tissue, which no scan shows. So
    a label's intensity is a random function of its mean in `image`, and the unlabelled region has another function.
    """
    device, is_labelled = image.device, (labels != 0).float()
    if rng.random() < _GLOBAL_CURVE_PROBABILITY:
        return apply_intensity_curves(image, _sample_intensity_curve(rng, device, preserves_zero=rng.random() < 0.5))
    slots, values = (labels % _LABEL_SLOT_COUNT).flatten(), torch.cat((image, is_labelled), 1)[0].flatten(1)
    sums = values.new_zeros(len(values), _LABEL_SLOT_COUNT).index_add_(1, slots, values * is_labelled.flatten())
    means = sums[:-1] / sums[-1].clamp(min=1)
    peak = _PEAK_PER_MEAN * sums[:-1].sum() / (len(means) * sums[-1].sum()).clamp(min=1)
    offsets = _MAX_LABEL_OFFSET * rng.uniform() ** 2 * generate_normal_noise(rng, means.shape, device)
    change = rng.uniform() ** 3 * (means[:, slots].view_as(image) - image) + peak * offsets[:, slots].view_as(image)
    inside = (image + smooth_gaussian(change * is_labelled, (0.5, 0.5, 0.5))) / peak.clamp(min=0.05)
    inside = apply_intensity_curves(inside, _sample_intensity_curve(rng, device, preserves_zero=False))
    outside = apply_intensity_curves(image, rng.uniform(0.2, 1) * _sample_intensity_curve(rng, device))
    # The region extends beyond the labels, to the fluid between and around the structures.
    region = (smooth_gaussian(is_labelled, (1.0, 1.0, 1.0)) - rng.uniform(0.02, 0.2)) * 4
    return outside.lerp(inside, region.clamp(0, 1))


def _simulate_acquisition(image: Tensor, config: AugmentConfig, rng: np.random.Generator) -> Tensor:
    """Apply a random gamma, bias field, blur and noise."""
    shape, foreground_mask = image.shape[2:], image > 0
    if config.gamma:
        image = image.clamp(min=0) ** float(np.exp(rng.uniform(-config.gamma, config.gamma)))
    if config.bias:
        knots = generate_normal_noise(rng, (1, 1, *(min(length, 3) for length in shape)), image.device)
        image = image * resize_antialiased(rng.uniform(0, config.bias) * knots, shape).exp()
    # Most real images have little blur and noise, so both distributions are skewed toward 0.
    if config.blur:
        image = smooth_gaussian(image, np.round(config.blur * rng.uniform(size=3) ** 3, 1).tolist())
    if config.noise:
        noise = generate_normal_noise(rng, image.shape, image.device)
        image = image + config.noise * rng.uniform() ** 2 * noise * foreground_mask
    return image.clamp(0, 1)
