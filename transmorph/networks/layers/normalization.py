"""Local intensity normalization of network inputs."""

from torch import Tensor

from transmorph.ops.filter import compute_box_mean
from transmorph.ops.warp import view_as_volume

BOX_RADII = (2, 2, 2)  # In voxels: boxes of 5 voxels per axis.


def standardize_locally(images: Tensor, eps: float) -> Tensor:
    """Normalize images to a mean of 0 and a variance near 1 in the box around each voxel.

    Args:
        images: (B, C, *S).
        eps: added to the local variance, so that noise in constant regions is not amplified.

    Returns:
        (B, C, *S).
    """
    volume = view_as_volume(images)
    centered = volume - compute_box_mean(volume, BOX_RADII)
    return (centered * (compute_box_mean(centered.square(), BOX_RADII) + eps).rsqrt()).view(images.shape)
