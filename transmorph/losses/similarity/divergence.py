"""Information measures based on entropies of order alpha. As alpha tends to 1, each tends to mutual information."""

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.similarity.information import BIN_DIMS, InformationMeasure
from transmorph.ops.histogram import ParzenWindow


class _AlphaMeasure(InformationMeasure):
    """An information measure with an entropy order.

    Args:
        alpha: the order, from 0.1 to 3 and not 1. By default, the class's `default_alpha`.
        bins, parzen, epsilon, intensity_range: as for `HistogramSimilarity`.
    """

    default_alpha: float

    def __init__(
        self,
        alpha: float | None = None,
        bins: int = 32,
        parzen: ParzenWindow = "bspline",
        epsilon: float = 1e-10,
        intensity_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(bins, parzen, epsilon, intensity_range)
        self.alpha = self.default_alpha if alpha is None else alpha
        if not 0.1 <= self.alpha <= 3 or self.alpha == 1:
            raise InputError(f"alpha must be from 0.1 to 3 except 1, not {alpha}. For 1, use MutualInformation.")


class AlphaMutualInformation(_AlphaMeasure):
    """The negative Rényi divergence of the joint distribution from the product of its marginals; default alpha 0.5."""

    default_alpha = 0.5

    def of_joint(self, joint: Tensor) -> Tensor:
        ratio = (joint + self.epsilon) / (joint.sum(-1, keepdim=True) * joint.sum(-2, keepdim=True) + self.epsilon)
        return torch.log1p((joint * (ratio ** (self.alpha - 1) - 1)).sum(BIN_DIMS)) / (1 - self.alpha)


class _JensenDivergence(_AlphaMeasure):
    """The mean entropy of the warped intensities within each fixed bin, minus their marginal entropy."""

    def compute_entropy(self, power_sum: Tensor) -> Tensor:
        """Compute the entropy of order alpha of a distribution p.

        Args:
            power_sum: the sum of p ** alpha, of any shape.

        Returns:
            A tensor of the same shape.
        """
        raise NotImplementedError

    def of_joint(self, joint: Tensor) -> Tensor:
        fixed_marginal = joint.sum(-1)
        conditional = self.compute_entropy(self._sum_powers(joint / (fixed_marginal[..., None] + self.epsilon)))
        marginal = self.compute_entropy(self._sum_powers(joint.sum(-2, keepdim=True)))
        return (fixed_marginal * (conditional - marginal)).sum(-1)

    def _sum_powers(self, probabilities: Tensor) -> Tensor:
        return (probabilities * (probabilities + self.epsilon) ** (self.alpha - 1)).sum(-1).clamp(min=self.epsilon)


class JensenRenyi(_JensenDivergence):
    """The negative Jensen-Rényi divergence; alpha is 0.5 by default. It is bounded by 0 only for alpha < 1."""

    default_alpha = 0.5

    def compute_entropy(self, power_sum: Tensor) -> Tensor:
        return power_sum.log() / (1 - self.alpha)


class JensenTsallis(_JensenDivergence):
    """The negative Jensen-Tsallis divergence, at most 0; alpha is 1.5 by default."""

    default_alpha = 1.5

    def compute_entropy(self, power_sum: Tensor) -> Tensor:
        return (1 - power_sum) / (self.alpha - 1)


class JensenArimoto(_JensenDivergence):
    """The negative Jensen-Arimoto divergence, at most 0; alpha is 1.5 by default."""

    default_alpha = 1.5

    def compute_entropy(self, power_sum: Tensor) -> Tensor:
        return self.alpha / (self.alpha - 1) * (1 - power_sum ** (1 / self.alpha))
