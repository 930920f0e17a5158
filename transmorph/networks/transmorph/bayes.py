"""TransMorph-Bayes: uncertainty by Monte Carlo dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from transmorph.networks.multipass import PassOptions
from transmorph.networks.options import BackboneOptions, NetworkOptions
from transmorph.networks.transmorph.network import TransMorph
from transmorph.ops.warp import warp
from transmorph.runtime.device import is_gpu

_MAX_SAMPLES = 10_000


@dataclass(frozen=True)
class BayesOptions(NetworkOptions):
    """The options of `TransMorphBayes`.

    Attributes:
        samples: the number of forward passes with dropout.
    """

    samples: int = 25

    def __post_init__(self) -> None:
        is_valid = type(self.samples) is int and 2 <= self.samples <= _MAX_SAMPLES
        self.require_condition("samples", is_valid, f"an integer from 2 to {_MAX_SAMPLES}")


class PosteriorStatistics(NamedTuple):
    """The mean and the unbiased variances of the Monte Carlo samples.

    Attributes:
        displacement: the mean, (B, ndim, *S) in voxels.
        displacement_variance: (B, ndim, *S), in voxels squared.
        appearance_variance: the variance of the warped moving image, (B, C, *S).
    """

    displacement: Tensor
    displacement_variance: Tensor
    appearance_variance: Tensor


class TransMorphBayes(TransMorph):
    """TransMorph with Monte Carlo dropout. `forward` applies no dropout in evaluation mode; `posterior` does.

    Args:
        architecture: the name in the registry.
        options: the backbone's options, which include the dropout rate.
        pass_options: the coarse-to-fine schedule and the input channels.
        bayes_options: the sample count.
    """

    option_groups = (BackboneOptions, PassOptions, BayesOptions)

    def __init__(
        self, architecture: str, options: BackboneOptions, pass_options: PassOptions, bayes_options: BayesOptions
    ) -> None:
        super().__init__(architecture, options, pass_options, bayes_options)
        self.sample_count = bayes_options.samples

    @torch.no_grad()
    def posterior(
        self,
        fixed: Tensor,
        moving: Tensor,
        overlap: Tensor | None = None,
        seed: int = 0,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> PosteriorStatistics:
        """Run the network `sample_count` times with dropout, with one sample in memory at a time.

        Args:
            fixed: (B, C, *S), in [0, 1].
            moving: (B, C, *S), in [0, 1].
            overlap: (B, 1, *S), 0 where either image has no data.
            seed: seeds the dropout masks. The caller's random state is restored afterwards.
            progress: called after each sample with the completed fraction.

        Returns:
            The statistics of the samples.
        """
        self.check_images(fixed, moving)
        training_modes = {module: module.training for module in self.modules()}
        mean = fixed.new_zeros(len(fixed), self.ndim + moving.shape[1], *fixed.shape[2:], dtype=torch.float32)
        sum_of_squares = torch.zeros_like(mean)
        try:
            for module in training_modes:
                module.training = isinstance(module, nn.Dropout | nn.Dropout2d | nn.Dropout3d)
            with torch.random.fork_rng(range(torch.cuda.device_count()) if is_gpu(fixed.device) else ()):
                (torch.manual_seed if is_gpu(fixed.device) else torch.default_generator.manual_seed)(seed)
                for count in range(1, self.sample_count + 1):
                    displacement = self(fixed, moving, overlap).displacement
                    # Welford's algorithm, because raw sums of squares would cancel in float32.
                    deviation = torch.cat((displacement, warp(moving, displacement)), 1).sub_(mean)
                    mean.add_(deviation, alpha=1 / count)
                    sum_of_squares.addcmul_(deviation, deviation, value=1 - 1 / count)
                    progress(count / self.sample_count)
        finally:
            for module, training in training_modes.items():
                module.training = training
        variance = sum_of_squares.div_(self.sample_count - 1)
        return PosteriorStatistics(mean[:, : self.ndim], variance[:, : self.ndim], variance[:, self.ndim :])
