"""The base class of networks that run one backbone several times, coarse to fine, and the input of each pass."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from transmorph.networks.base import Network, Prediction, restrict_to_plane
from transmorph.networks.layers.normalization import BOX_RADII, standardize_locally
from transmorph.networks.layers.resizing import downsample, resize_displacement
from transmorph.networks.options import NetworkOptions
from transmorph.ops.derivatives import compute_spatial_gradient
from transmorph.ops.filter import compute_box_mean
from transmorph.ops.warp import compose_displacements, view_as_volume, warp


@dataclass(frozen=True)
class PassOptions(NetworkOptions):
    """How the backbone is run. The defaults are the paper's: one pass at full resolution on the raw images.

    Attributes:
        passes: the downsampling factor of each pass.
        cues: feed the backbone the channels of `compute_cues` instead of the raw images.
    """

    passes: tuple[int, ...] = (1,)
    cues: bool = False

    def __post_init__(self) -> None:
        self.require_positive_ints("passes")
        self.require_choice("cues")


def count_cue_channels(image_channels: int, ndim: int) -> int:
    """Count the output channels of `compute_cues`.

    Args:
        image_channels: the channel count of both images together.
        ndim: the number of spatial axes.

    Returns:
        The channel count.
    """
    return 2 * image_channels + 2 * ndim


def compute_cues(fixed: Tensor, warped: Tensor, displacement: Tensor, overlap: Tensor | None) -> Tensor:
    """Stack the raw images, the locally standardized images, the demons force and the displacement's Laplacian.

    The optimal update is nearly linear in the last two, so a network learns from them in minutes.

    Args:
        fixed: (B, C, *S), in [0, 1].
        warped: (B, C, *S), the moving image warped by `displacement`.
        displacement: (B, ndim, *S), in voxels.
        overlap: (B, 1, *S). Where it is 0, so are the standardized images and the force.

    Returns:
        (B, 4 * C + 2 * ndim, *S).
    """
    images, field = view_as_volume(torch.cat((warped, fixed), 1)), view_as_volume(displacement)
    standardized = standardize_locally(images, eps=1e-4)
    if overlap is not None:
        standardized = standardized * view_as_volume(overlap)
    warped, fixed = standardized.chunk(2, dim=1)
    gradients = compute_spatial_gradient(fixed + warped)[-displacement.shape[1] :]
    forces = [((fixed - warped) * gradient).mean(1, keepdim=True) for gradient in gradients]
    laplacian = 4 * (compute_box_mean(field, BOX_RADII) - field)
    return torch.cat((4 * images - 2, standardized, *forces, laplacian), 1).view(
        len(field), -1, *displacement.shape[2:]
    )


class PassInput(NamedTuple):
    """The image pair at the resolution of one pass.

    Attributes:
        fixed: (B, C, *S).
        moving: (B, C, *S).
        overlap: (B, 1, *S), 0 where either image has no data.
        smoothness: the scalar factor on the regularization, for a conditioned network.
    """

    fixed: Tensor
    moving: Tensor
    overlap: Tensor | None
    smoothness: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """The spatial shape S."""
        return self.fixed.shape[2:]

    def get_initial_displacement(self, previous: Prediction | None) -> Tensor | None:
        """Resize the previous pass's displacement to this grid.

        Args:
            previous: the previous pass's prediction, or None in the first pass.

        Returns:
            (B, ndim, *S) in this grid's voxels, or None in the first pass.
        """
        return None if previous is None else resize_displacement(previous.displacement, self.shape)

    def compose_update(self, displacement: Tensor | None, update: Tensor) -> Tensor:
        """Restrict an update to the image plane and compose it with the current displacement.

        Args:
            displacement: (B, ndim, *S) in voxels, or None for the identity.
            update: (B, ndim, *S) in voxels.

        Returns:
            The new displacement, (B, ndim, *S) in voxels.
        """
        update = restrict_to_plane(update, self.shape)
        return update if displacement is None else compose_displacements(displacement, update)


class MultipassNetwork(Network):
    """A network that refines its prediction in several passes with shared weights. Subclasses implement `_run_pass`.

    A subclass's constructor takes its name and one instance of each class in `option_groups`.

    Args:
        architecture: the name in the registry.
        options: the layers' options, which include `ndim` and `in_channels`.
        pass_options: the coarse-to-fine schedule and the input channels.
        extra_options: the variant's further option groups.
    """

    option_groups: ClassVar[tuple[type[NetworkOptions], ...]]

    def __init__(
        self, architecture: str, options: Any, pass_options: PassOptions, *extra_options: NetworkOptions
    ) -> None:
        super().__init__()
        self.architecture, self.pass_options = architecture, pass_options
        self._all_options = (options, pass_options, *extra_options)
        self.ndim, self.in_channels = options.ndim, options.in_channels
        cue_channels = count_cue_channels(self.in_channels, self.ndim)
        self.backbone_channels = cue_channels if pass_options.cues else self.in_channels

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for group in self._all_options for name, value in group.to_dict().items()}

    def forward(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None) -> Prediction:
        return self._run_passes(self._build_pass_inputs(fixed, moving, overlap), fixed.shape[2:])

    def _run_passes(self, levels: list[PassInput], shape: torch.Size) -> Prediction:
        predictions: list[Prediction] = []
        for level in levels:
            predictions.append(self._run_pass(level, predictions[-1] if predictions else None))
        final = predictions.pop()
        return final._replace(
            displacement=resize_displacement(final.displacement, shape),
            earlier=tuple(prediction.displacement for prediction in predictions),
            regularised=None if final.regularised is None else resize_displacement(final.regularised, shape),
        )

    def _build_pass_inputs(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None) -> list[PassInput]:
        """Downsample the pair once per distinct factor, and return one input per pass."""
        self.check_images(fixed, moving)
        levels = {}
        for factor in set(self.pass_options.passes):
            level_overlap = None if overlap is None else downsample(overlap, factor)
            levels[factor] = PassInput(downsample(fixed, factor), downsample(moving, factor), level_overlap)
        return [levels[factor] for factor in self.pass_options.passes]

    def _run_pass(self, level: PassInput, previous: Prediction | None) -> Prediction:
        """Return the accumulated prediction after this pass, with its displacement on the grid of `level`."""
        raise NotImplementedError

    def _build_input(self, level: PassInput, displacement: Tensor | None) -> Tensor:
        """Build the backbone's input (B, backbone_channels, *level.shape) for the current displacement."""
        fixed, moving, overlap, _ = level
        detached = None if displacement is None else displacement.detach()
        warped = moving if detached is None else warp(moving, detached)
        if not self.pass_options.cues:  # The reference implementation's weights expect the moving image first.
            return torch.cat([warped, fixed], 1)
        detached = fixed.new_zeros(len(fixed), self.ndim, *level.shape) if detached is None else detached
        return compute_cues(fixed, warped, detached, overlap)


def accumulate_velocity(previous: Prediction | None, update: Tensor) -> Tensor:
    """Sum the velocities of the passes, so that the deformation remains the flow of one stationary velocity field.

    Args:
        previous: the previous pass's prediction, or None in the first pass.
        update: this pass's velocity, (B, ndim, *S) in voxels.

    Returns:
        The total velocity on the grid of `update`.
    """
    if previous is None or previous.regularised is None:
        return update
    return update + resize_displacement(previous.regularised, update.shape[2:])
