"""The interface of a registration network: two images in, a `Prediction` out."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transmorph.errors import InputError


class Prediction(NamedTuple):
    """The output of a network. Fields are (B, ndim, *S) float32, in voxels along the array axes.

    Attributes:
        displacement: fixed voxel x corresponds to moving voxel x + displacement(x).
        earlier: the displacement after each earlier pass, on that pass's grid and in its voxels.
        regularised: the velocity field, if regularizers should act on it instead of on `displacement`.
        penalties: the network's additional loss terms by name, already weighted.
        matrix: (B, ndim + 1, ndim + 1), from fixed to moving voxel indices. Only a `linear` network sets it.
        smoothness: the scalar factor on the regularization that a `conditioned` network predicted for.
        features: in training, the fixed image's feature maps, if the network has a single-image `encoder`.
    """

    displacement: Tensor
    earlier: tuple[Tensor, ...] = ()
    regularised: Tensor | None = None
    penalties: Mapping[str, Tensor] = MappingProxyType({})
    matrix: Tensor | None = None
    smoothness: Tensor | None = None
    features: tuple[Tensor, ...] = ()


class Network(nn.Module):
    """The base class of registration networks.

    Attributes:
        architecture: the name in the registry.
        ndim: the number of spatial axes, 2 or 3.
        in_channels: the channel count of both images together.
        diffeomorphic: whether the displacement is the flow of a velocity field.
        linear: whether the network predicts an affine matrix.
        conditioned: whether `forward` also takes `smoothness`, the factor on the regularization.
        zoomable: whether `forward` also takes `zoom`, to run on images that are finer than those of the training.
        matches_descriptors: whether it adapts to two contrasts, and `forward` also takes `force_descriptors`.
    """

    architecture: str
    ndim: int
    in_channels: int
    diffeomorphic: bool = False
    linear: bool = False
    conditioned: bool = False
    zoomable: bool = False
    matches_descriptors: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """The options with which `create_network(self.architecture, **self.arguments)` rebuilds the network."""
        raise NotImplementedError

    def forward(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None) -> Prediction:
        """Predict the displacement that aligns `moving` to `fixed`.

        Args:
            fixed: (B, C, *S), with intensities in [0, 1].
            moving: (B, C, *S), with intensities in [0, 1].
            overlap: (B, 1, *S), 0 where either image has no data.

        Returns:
            The prediction, on the grid of `fixed`.
        """
        raise NotImplementedError

    def set_spacing(self, spacing: tuple[float, ...]) -> None:
        """Set the voxel spacing. Training and inference call this; only networks that work in mm override it.

        Args:
            spacing: the voxel size along each array axis, in mm.
        """

    def check_images(self, fixed: Tensor, moving: Tensor) -> None:
        """Raise `InputError` unless both images have the same shape, with the network's `ndim` and channel count.

        Args:
            fixed: (B, in_channels / 2, *S).
            moving: (B, in_channels / 2, *S).
        """
        if fixed.shape != moving.shape or fixed.ndim != self.ndim + 2 or 2 * fixed.shape[1] != self.in_channels:
            raise InputError(
                f"this {self.ndim}-D network takes two images of one shape, (batch, {self.in_channels / 2:g}, "
                f"{self.ndim} spatial axes), but fixed is {tuple(fixed.shape)} and moving is {tuple(moving.shape)}."
            )


def restrict_to_plane(field: Tensor, shape: Sequence[int]) -> Tensor:
    """Zero the components of a vector field along axes of length 1, so that a single slice stays in its plane.

    Args:
        field: (B, ndim, ...).
        shape: the spatial shape of the images.

    Returns:
        A field of the same shape.
    """
    if 1 not in shape:
        return field
    return torch.stack([component * (length > 1) for component, length in zip(field.unbind(1), shape, strict=True)], 1)
