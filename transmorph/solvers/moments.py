"""The `moments` stage: alignment of centroids and principal axes."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from transmorph.geometry.transform import Transform
from transmorph.losses import MutualInformation
from transmorph.solvers.foreground import compute_body_mask
from transmorph.solvers.initialization.point_fit import create_homogeneous_matrix
from transmorph.solvers.initialization.resampling import IsotropicImage, resample_isotropic_pair
from transmorph.stage import COARSE_VOXEL_COUNT, ImagePair, StageResult

_VOXEL_COUNT = 100_000


@dataclass(frozen=True)
class Moments:
    """Aligns the centroids and principal axes of the two body masks. Both images must contain the whole body.

    Attributes:
        scaled: whether to match the masks' volumes too, by an isotropic scale.
        name: the stage's name in the results.
    """

    VARIANTS: ClassVar[tuple[str, ...]] = ()

    scaled: bool = False
    name: str = "moments"

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        frame, fixed_array, moving_array = resample_isotropic_pair(pair, initial_transform, _VOXEL_COUNT)
        fixed_centroid, fixed_axes, fixed_volume = _compute_moments(fixed_array)
        moving_centroid, moving_axes, moving_volume = _compute_moments(moving_array)
        scale = (moving_volume / fixed_volume) ** (1 / frame.ndim) if self.scaled else 1.0
        # Principal axes have no sign, and those of a round body have no order. So mutual information selects among
        # all proper rotations between them and the identity.
        rotations = [np.eye(frame.ndim)] + [
            rotation
            for order in itertools.permutations(range(frame.ndim))
            for signs in itertools.product((1, -1), repeat=frame.ndim)
            if np.linalg.det(rotation := (moving_axes[:, order] * signs) @ fixed_axes.T) > 0
        ]
        matrices = (create_homogeneous_matrix(scale * matrix, fixed_centroid, moving_centroid) for matrix in rotations)
        candidates = [frame.to_world_affine(matrix).then(initial_transform) for matrix in matrices]
        fixed, moving = pair.select_levels(COARSE_VOXEL_COUNT)
        mi_loss = MutualInformation(intensity_range=(0, 1))
        transform = min(candidates, key=lambda candidate: mi_loss(*fixed.warp_moving(moving, candidate)).item())
        return StageResult(transform, fallbacks={"nothing": initial_transform})


def _compute_moments(image: IsotropicImage) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the body mask's centroid, its principal axes as columns, and its voxel count."""
    points = image.to_frame_coordinates(np.argwhere(compute_body_mask(image.values)))
    return points.mean(0), np.linalg.eigh(np.cov(points.T, bias=True))[1], len(points)
