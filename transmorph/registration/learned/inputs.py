"""The tensors that a trained network receives for an image pair."""

from typing import NamedTuple

from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Affine, Transform
from transmorph.ops.inpaint import inpaint
from transmorph.ops.warp import view_as_volume
from transmorph.preprocessing.contrast_transfer import transfer_contrast
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.stage import ImagePair


class NetworkInputs(NamedTuple):
    """The arguments of a network, on its grid.

    Attributes:
        fixed: (1, C, *S), in [0, 1].
        moving: (1, C, *S), resampled by the initial transform.
        overlap: (1, 1, *S), 0 where either image has no data.
    """

    fixed: Tensor
    moving: Tensor
    overlap: Tensor

    @classmethod
    def sample(
        cls, preprocessor: NetworkPreprocessor, pair: ImagePair, grid: Grid, initial_transform: Transform
    ) -> "NetworkInputs":
        """Normalize and resample a pair.

        Args:
            preprocessor: the model's preprocessing.
            pair: the images.
            grid: the network's grid.
            initial_transform: the fixed-to-moving transform before the network.

        Returns:
            The inputs, on the pair's device.
        """
        fixed, overlap = preprocessor.sample_input(pair.images[0], pair.masks[0], grid.positions, pair.device)
        moving, weight = preprocessor.sample_input(
            pair.images[1], pair.masks[1], initial_transform.map_positions(grid.positions), pair.device
        )
        return cls(fixed, moving.clone(), overlap.mul_(weight))  # Cloning releases the storage shared with `weight`.

    def inpaint_regions(self, fixed_confidence: Tensor, moving_confidence: Tensor) -> "NetworkInputs":
        """Replace the values of excluded regions, which a network sees despite a zero overlap.

        Args:
            fixed_confidence: (1, 1, I, J, K), 0 in the fixed image's regions.
            moving_confidence: the same for the moving image.

        Returns:
            The inputs without these regions.
        """
        return NetworkInputs(
            inpaint(view_as_volume(self.fixed), fixed_confidence).view(self.fixed.shape),
            inpaint(view_as_volume(self.moving), moving_confidence).view(self.moving.shape),
            self.overlap * (fixed_confidence * moving_confidence).view(self.overlap.shape),
        )

    def transfer_contrast(self, grid: Grid, field: Transform) -> "NetworkInputs":
        """Map one image to the contrast of the other.

        Args:
            grid: the network's grid.
            field: a transform that aligns `moving` to `fixed`.

        Returns:
            The inputs in one contrast.
        """
        fixed = ImagePyramid(view_as_volume(self.fixed), view_as_volume(self.overlap), grid)
        moving = ImagePyramid(view_as_volume(self.moving), None, grid)
        fixed, moving = transfer_contrast(fixed, moving, field.map_positions(grid.positions), Affine())
        return NetworkInputs(fixed.values.reshape_as(self.fixed), moving.values.reshape_as(self.moving), self.overlap)
