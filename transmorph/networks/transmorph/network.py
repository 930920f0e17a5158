"""The TransMorph network (Chen et al., 2022)."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from transmorph.networks.base import Prediction
from transmorph.networks.layers.conditioning import resolve_smoothness
from transmorph.networks.multipass import MultipassNetwork, PassInput, PassOptions
from transmorph.networks.options import BackboneOptions, NetworkOptions
from transmorph.networks.transmorph.backbone import Backbone


@dataclass(frozen=True)
class ConditioningOptions(NetworkOptions):
    """The option of `TransMorph` that its variants lack.

    Attributes:
        conditioned: train for a range of regularization weights, from which `smoothness` selects at inference.
    """

    conditioned: bool = False

    def __post_init__(self) -> None:
        self.require_choice("conditioned")


class TransMorph(MultipassNetwork):
    """Predicts a displacement field with the backbone, and composes the updates of its passes.

    Args:
        architecture: the name in the registry.
        options: the backbone's options.
        pass_options: the coarse-to-fine schedule and the input channels.
        extra_options: the `ConditioningOptions`, or a subclass's further option groups.
    """

    option_groups: ClassVar[tuple[type[NetworkOptions], ...]] = (BackboneOptions, PassOptions, ConditioningOptions)

    def __init__(
        self, architecture: str, options: BackboneOptions, pass_options: PassOptions, *extra_options: NetworkOptions
    ) -> None:
        super().__init__(architecture, options, pass_options, *extra_options)
        self.options = options
        self.backbone = Backbone(replace(options, in_channels=self.backbone_channels))
        self.conditioned = ConditioningOptions(conditioned=True) in extra_options
        if self.conditioned:
            self.backbone.decoder.add_modulations()

    def forward(
        self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None, smoothness: Tensor | float | None = None
    ) -> Prediction:
        """Predict the displacement that aligns `moving` to `fixed`.

        Args:
            fixed: (B, C, *S), with intensities in [0, 1].
            moving: (B, C, *S), with intensities in [0, 1].
            overlap: (B, 1, *S), 0 where either image has no data.
            smoothness: the factor on the regularization, if the network is `conditioned`; see `resolve_smoothness`.

        Returns:
            The prediction, on the grid of `fixed`.
        """
        factor = resolve_smoothness(smoothness, self, fixed.device)
        levels = [level._replace(smoothness=factor) for level in self._build_pass_inputs(fixed, moving, overlap)]
        return self._run_passes(levels, fixed.shape[2:])._replace(smoothness=factor)

    def _run_pass(self, level: PassInput, previous: Prediction | None) -> Prediction:
        displacement = level.get_initial_displacement(previous)
        update = self.backbone(self._build_input(level, displacement), level.smoothness)
        return Prediction(level.compose_update(displacement, update))
