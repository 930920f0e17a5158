"""TransMorph-diff: a diffeomorphic deformation from a Gaussian velocity with a smooth prior (Dalca et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from transmorph.networks.base import Prediction, restrict_to_plane
from transmorph.networks.layers.conv import FieldHead
from transmorph.networks.layers.gradient_checkpointing import apply_checkpointing
from transmorph.networks.multipass import PassInput, PassOptions, accumulate_velocity
from transmorph.networks.options import MAX_INTEGRATION_STEPS, BackboneOptions, NetworkOptions
from transmorph.networks.transmorph.network import TransMorph
from transmorph.ops.conv import upsample_2x
from transmorph.ops.warp import integrate


@dataclass(frozen=True)
class DiffOptions(NetworkOptions):
    """The options of `TransMorphDiff`.

    Attributes:
        prior_precision: the precision of the prior on differences between adjacent velocities, in 1 / voxels².
        diffusion: the training loss's weight of `Diffusion(velocity)`, one of the two terms of the KL divergence.
        integration_steps: the number of squarings in scaling and squaring.
    """

    prior_precision: float = 10.0
    diffusion: float = 1.0
    integration_steps: int = 7

    def __post_init__(self) -> None:
        self.require_in_range("prior_precision", 1e-6)
        self.require_in_range("diffusion", 0)
        self.require_positive_int("integration_steps")
        self.require_in_range("integration_steps", 1, MAX_INTEGRATION_STEPS + 1)


class TransMorphDiff(TransMorph):
    """Predicts the mean and the log-variance of a velocity field. Training samples it; evaluation uses the mean.

    Per voxel and up to a constant, KL = (precision ndim² / 2) (Diffusion(mean) + variance_term / (precision ndim)).
    The training loss has the first term for every network, so `penalties["kl"]` is the second, at the same weight.

    Args:
        architecture: the name in the registry.
        options: the backbone's options.
        pass_options: the coarse-to-fine schedule and the input channels.
        diff_options: the prior and the integration.
    """

    option_groups = (BackboneOptions, PassOptions, DiffOptions)
    diffeomorphic = True

    def __init__(
        self, architecture: str, options: BackboneOptions, pass_options: PassOptions, diff_options: DiffOptions
    ) -> None:
        super().__init__(architecture, options, pass_options, diff_options)
        self.diff_options = diff_options
        self.log_variance = FieldHead(options, self.backbone.decoder.out_channels)
        nn.init.constant_(self.log_variance.get_parameter("bias"), -10.0)

    def _run_pass(self, level: PassInput, previous: Prediction | None) -> Prediction:
        features = self.backbone.features(self._build_input(level, level.get_initial_displacement(previous)))
        mean = accumulate_velocity(previous, restrict_to_plane(self.backbone.head.predict_field(features), level.shape))
        velocity, penalties, steps = mean, {}, self.diff_options.integration_steps
        if self.training:
            log_variance, precision = self.log_variance.predict_field(features), self.diff_options.prior_precision
            velocity = mean + restrict_to_plane((log_variance / 2).exp() * torch.randn_like(mean), level.shape)
            weight = self.diff_options.diffusion / (precision * self.ndim)
            penalties["kl"] = weight * compute_kl_variance_term(log_variance, precision)
        displacement = apply_checkpointing(self.options.checkpointing, integrate, velocity, steps)
        displacement = upsample_2x(2 * displacement, level.shape) if self.options.half_resolution else displacement
        return Prediction(displacement, regularised=mean, penalties=penalties)


def compute_kl_variance_term(log_variance: Tensor, precision: float) -> Tensor:
    """Compute the mean of r - 1 - ln r, where r = variance * precision * the voxel's number of neighbours.

    Args:
        log_variance: (B, ndim, *S), the log-variance of the velocity.
        precision: the prior's precision.

    Returns:
        A scalar with a minimum of 0.
    """
    neighbor_count = log_variance.new_zeros(())
    for length in log_variance.shape[2:]:
        indices = torch.arange(length, device=log_variance.device)
        neighbor_count = neighbor_count[..., None] + (indices > 0) + (indices < length - 1)
    log_ratio = log_variance + (precision * neighbor_count.clamp(min=1)).log()
    return (log_ratio.expm1() - log_ratio).mean()
