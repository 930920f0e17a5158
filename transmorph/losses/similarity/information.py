"""The base classes of joint-histogram similarities, and the measures based on Shannon entropy."""

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.base import MIN_TOTAL_WEIGHT, Similarity, scale_to_unit_range, validate_intensity_range
from transmorph.ops.histogram import ParzenWindow, compute_histogram_vjp, compute_joint_histogram

BIN_DIMS = (-2, -1)
_MAX_BINS = 512
_MIN_ENTROPY = 1e-4  # In nats. Bounds the denominators on constant images.


class HistogramSimilarity(Similarity):
    """A similarity based on a Parzen-window estimate of the joint intensity histogram.

    Args:
        bins: the number of bins per image.
        parzen: the Parzen window, `bspline` or the paper's `gaussian`.
        epsilon: added to denominators and to the arguments of logarithms.
        intensity_range: the range of the bins; intensities outside it are clipped. By default each image's range.
    """

    def __init__(
        self,
        bins: int = 32,
        parzen: ParzenWindow = "bspline",
        epsilon: float = 1e-10,
        intensity_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        if not 4 <= bins <= _MAX_BINS or epsilon <= 0:
            raise InputError(f"bins must be from 4 to {_MAX_BINS} and epsilon positive, not {bins} and {epsilon}.")
        if parzen not in ("bspline", "gaussian"):
            raise InputError(f"Unknown Parzen window {parzen!r}. Use bspline or gaussian.")
        self.bins, self.parzen, self.epsilon = bins, parzen, epsilon
        self.intensity_range = validate_intensity_range(intensity_range)

    def compute_histogram(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        """Compute the joint histogram of each sample and channel.

        Args:
            fixed, warped, weight: as for `measure`.

        Returns:
            Weighted counts (B, C, fixed bins, moving bins).
        """
        counts = compute_joint_histogram(*self._flatten_channels(fixed, warped, weight), self.bins, self.parzen)
        return counts.unflatten(0, warped.shape[:2])

    def _flatten_channels(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Scale both images to [0, 1], and flatten them and the weights to (B * C, voxels)."""
        fixed, warped = (scale_to_unit_range(image, weight, self.intensity_range) for image in (fixed, warped))
        volumes = fixed, warped, warped.new_ones(()) if weight is None else weight
        row_count = warped.shape[:2].numel()
        fixed_rows, warped_rows, weight_rows = (volume.expand_as(warped).reshape(row_count, -1) for volume in volumes)
        return fixed_rows, warped_rows, weight_rows


class InformationMeasure(HistogramSimilarity):
    """A function of the global joint histogram, for any density estimator. Subclasses implement `of_joint`."""

    pointwise = True

    def of_joint(self, joint: Tensor) -> Tensor:
        """Compute the loss of joint distributions.

        Args:
            joint: probabilities (..., fixed bins, moving bins).

        Returns:
            The loss (...), which is 0 if the intensities are independent or `joint` is all 0.
        """
        raise NotImplementedError

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        return self.measure_histogram(self.compute_histogram(fixed, warped, weight)).mean(1)

    def measure_histogram(self, counts: Tensor) -> Tensor:
        """Normalize joint histograms and apply `of_joint`.

        Args:
            counts: (..., fixed bins, moving bins), with any total.

        Returns:
            The loss (...).
        """
        return self.of_joint(counts / counts.sum(BIN_DIMS, keepdim=True).clamp(min=MIN_TOTAL_WEIGHT))


class MutualInformation(InformationMeasure):
    """The negative mutual information in nats, from -log(bins) to 0. It supports multimodal images."""

    @classmethod
    def paper(cls) -> "MutualInformation":
        """Create the TransMorph paper's variant, for images in [0, 1]."""
        return cls(parzen="gaussian", epsilon=1e-6, intensity_range=(0, 1))

    def of_joint(self, joint: Tensor) -> Tensor:
        return -_compute_information(joint, self.epsilon)

    def compute_value_and_gradient(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.intensity_range != (0, 1) or self.parzen != "bspline":
            return super().compute_value_and_gradient(fixed, warped, weight)
        counts, vjp = compute_histogram_vjp(*self._flatten_channels(fixed, warped, weight), self.bins)
        total = counts.sum(BIN_DIMS, keepdim=True).clamp_(min=MIN_TOTAL_WEIGHT)
        joint = counts / total
        # An intensity change only moves weight between bins, so terms that are constant across bins cancel.
        joint_gradient = _compute_log_ratio(joint, _multiply_marginals(joint), self.epsilon).div_(-warped.shape[1])
        return (joint * joint_gradient).view(len(warped), -1).sum(1), vjp(joint_gradient / total).view_as(warped)


class NormalisedMutualInformation(InformationMeasure):
    """1 - (H(fixed) + H(warped)) / H(fixed, warped), from -1 to 0. It depends less on the overlap than MI."""

    def of_joint(self, joint: Tensor) -> Tensor:
        negative_information = -_compute_information(joint, self.epsilon)
        return negative_information / _compute_entropy(joint.flatten(-2), self.epsilon).clamp(min=_MIN_ENTROPY)


class EntropyCorrelation(InformationMeasure):
    """The negative entropy correlation coefficient, 2 MI / (H(fixed) + H(warped)), from -1 to 0."""

    def of_joint(self, joint: Tensor) -> Tensor:
        entropy_sum = _compute_entropy(joint.sum(-1), self.epsilon) + _compute_entropy(joint.sum(-2), self.epsilon)
        return -2 * _compute_information(joint, self.epsilon) / entropy_sum.clamp(min=_MIN_ENTROPY)


class CCRE(InformationMeasure):
    """The negative cross cumulative residual entropy (Wang and Vemuri, 2007), from -1/e to 0.

    It is mutual information with the fixed image's survival function in place of its density, integrated over
    a unit range. With the images swapped, a deformation could lower the loss by widening the warped histogram.
    """

    def of_joint(self, joint: Tensor) -> Tensor:
        survival = joint.flip(-2).cumsum(-2)[..., :-1, :]
        independent = survival.sum(-1, keepdim=True) * joint.sum(-2, keepdim=True)
        return -_compute_kl_divergence(survival, independent, self.epsilon) / survival.shape[-2]


def _compute_entropy(probabilities: Tensor, epsilon: float) -> Tensor:
    return -(probabilities * torch.log(probabilities + epsilon)).sum(-1)


def _compute_information(joint: Tensor, epsilon: float) -> Tensor:
    return _compute_kl_divergence(joint, _multiply_marginals(joint), epsilon)


def _multiply_marginals(joint: Tensor) -> Tensor:
    return joint.sum(-1, keepdim=True) * joint.sum(-2, keepdim=True)


def _compute_kl_divergence(joint: Tensor, independent: Tensor, epsilon: float) -> Tensor:
    return (joint * _compute_log_ratio(joint, independent, epsilon)).sum(BIN_DIMS).clamp(min=0)


def _compute_log_ratio(joint: Tensor, independent: Tensor, epsilon: float) -> Tensor:
    return torch.log(joint / (independent + epsilon) + epsilon)
