"""The modality-independent neighbourhood descriptor with self-similarity context (Heinrich et al., 2013)."""

from torch import Tensor

from transmorph.errors import InputError
from transmorph.losses.base import SPATIAL_DIMS, Similarity
from transmorph.losses.similarity.difference import MSE
from transmorph.ops.patches import compute_patch_distances

_MAX_VARIANCE_RATIO = 1000  # The upper bound of the local variance, relative to its mean over the image.


class MIND(Similarity):
    """The mean squared difference of MIND-SSC descriptors, from 0 (best) to 1. It supports multimodal images.

    Args:
        radius: the patch radius in voxels. The paper uses 2.
        dilation: the distance from a voxel to its neighbouring patches, in voxels. The paper uses 2.
        floor: the minimum local variance, as a fraction of its mean over the image. Weaker structure counts as noise.
    """

    feature_metric: Similarity = MSE()

    def __init__(self, radius: int = 1, dilation: int = 2, floor: float = 1e-3) -> None:
        super().__init__()
        if radius < 0 or dilation < 1 or floor <= 0:
            raise InputError(f"MIND needs radius >= 0, dilation >= 1 and floor > 0, not {radius}, {dilation}, {floor}.")
        self.radius, self.dilation, self.floor = radius, dilation, floor

    @classmethod
    def paper(cls) -> "MIND":
        """Create the TransMorph paper's variant, with a patch radius of 2."""
        return cls(radius=2)

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        return self.feature_metric.measure(self.compute_features(fixed), self.compute_features(warped), weight)

    def compute_features(self, image: Tensor) -> Tensor:
        """Compute the patch similarity of each pair of perpendicular neighbours.

        Args:
            image: (B, C, I, J, K).

        Returns:
            The descriptors, with 12 channels per input channel in 3-D and 4 in 2-D.
        """
        distance = compute_patch_distances(image, self.dilation, self.radius)
        min_distance = distance.amin(1, keepdim=True)
        variance = distance.mean(1, keepdim=True) - min_distance
        # The intensity term keeps the rounding noise of a constant image from being amplified.
        mean_variance = variance.mean(SPATIAL_DIMS, keepdim=True)
        mean_variance = mean_variance + 1e-8 * image.square().mean(SPATIAL_DIMS).view(-1, 1, 1, 1, 1) + 1e-12
        scale = -1 / variance.clamp(self.floor * mean_variance, _MAX_VARIANCE_RATIO * mean_variance)
        return ((distance - min_distance) * scale).exp_().view(len(image), -1, *image.shape[2:])
