"""The stage protocol: the input, the output and the interface of one step of a registration."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.rotation import compute_minimal_rotation
from transmorph.geometry.transform import Affine, Transform
from transmorph.preprocessing.pyramid import ImagePyramid

COARSE_VOXEL_COUNT = 40_000  # Maximum size of the pyramid level on which position and overlap are measured.
PROBE_VOXEL_COUNT = 200_000  # Maximum size of the pyramid level on which modality and similarity are measured.


class ImagePair:
    """The fixed and the moving image of a registration, as a stage receives them.

    Labels and landmarks that only score the result are never part of it.

    Args:
        fixed: the image that defines the output space.
        moving: the image to align to `fixed`, with the same number of dimensions and channels.
        fixed_mask: non-zero where `fixed` drives the optimization, on any grid; None uses every voxel.
        moving_mask: the same for `moving`.
        device: the device of the pyramids; None is the CPU.
        initial_transform: the fixed-to-moving transform before the first stage; None aligns by the headers.
        points: corresponding fixed and moving landmarks, each (N, 3) in RAS mm.
        max_voxel_count: an image with more voxels is downsampled for its pyramid; None sets no limit.

    Attributes:
        images: the fixed and the moving `Image`, with their original intensities and grids.
        masks: the fixed and the moving mask, each an `Image` or None.
        fixed: the fixed image's pyramid. It has `values` (1, C, I, J, K) scaled to [0, 1], `weight` (1, 1, I, J, K)
            or None, and `grid`. `get_level(spacing_mm)` returns a coarser level, and `warp_moving(moving, transform)`
            returns the fixed values, the warped moving values and their joint weight.
        moving: the moving image's pyramid.
        device: the device on which a stage should compute.
        initial_transform: the transform before the first stage.
        has_initial_transform: whether the caller supplied that transform.
        points: the landmarks; `register` passes them only if a stage sets `needs_points = True`.
        max_voxel_count: the limit on the size of the pyramids, or None.
        report_progress: a callback that a stage calls with the completed fraction of its work, from 0 to 1.

    Raises:
        InputError: if the images differ in their number of dimensions or channels, or if one is constant.
    """

    def __init__(
        self,
        fixed: Image,
        moving: Image,
        fixed_mask: Image | None = None,
        moving_mask: Image | None = None,
        device: torch.device | None = None,
        initial_transform: Transform | None = None,
        points: tuple[np.ndarray, np.ndarray] | None = None,
        max_voxel_count: int | None = None,
    ) -> None:
        self.images, self.masks, self.points = (fixed, moving), (fixed_mask, moving_mask), points
        self.device = device or torch.device("cpu")
        self.max_voxel_count = max_voxel_count
        self.fixed = ImagePyramid.from_image(fixed, fixed_mask, self.device).limit_voxel_count(max_voxel_count)
        self.moving = ImagePyramid.from_image(moving, moving_mask, self.device).limit_voxel_count(max_voxel_count)
        if fixed.grid.ndim != moving.grid.ndim:
            raise InputError(
                f"{fixed.name} is {fixed.grid.ndim}-D but {moving.name} is {moving.grid.ndim}-D. "
                "Pass two slices or two volumes."
            )
        if len(fixed.data) != len(moving.data):
            raise InputError(
                f"{fixed.name} has {len(fixed.data)} channels but {moving.name} has {len(moving.data)}. "
                "Pass the same channels for both."
            )
        self.has_initial_transform = initial_transform is not None
        self.initial_transform = self._align_headers() if initial_transform is None else initial_transform
        self.report_progress: Callable[[float], None] = lambda fraction: None

    @property
    def resolution_mm(self) -> float:
        """The finest voxel spacing that both pyramids support, in mm."""
        return max(self.fixed.grid.min_spacing, self.moving.grid.min_spacing)

    def select_spacing(self, max_voxel_count: int) -> float:
        """Select the finest of the spacings 1, 2, 4, ... times `resolution_mm` within a voxel budget.

        Args:
            max_voxel_count: the maximum number of fixed voxels at that spacing.

        Returns:
            The spacing in mm.
        """
        spacing_mm = self.resolution_mm
        while self.fixed.grid.coarsened(spacing_mm).voxel_count > max_voxel_count:
            spacing_mm *= 2
        return spacing_mm

    def select_levels(self, max_voxel_count: int) -> tuple[ImagePyramid, ImagePyramid]:
        """Select both pyramids' levels at the spacing of `select_spacing`.

        Args:
            max_voxel_count: the maximum number of voxels of the fixed level.

        Returns:
            The fixed and the moving level.
        """
        spacing_mm = self.select_spacing(max_voxel_count)
        return self.fixed.get_level(spacing_mm), self.moving.get_level(spacing_mm)

    def _align_headers(self) -> Affine:
        """Return the identity, or in 2-D the minimal rigid transform from the fixed plane to the moving plane."""
        fixed, moving = self.fixed.grid, self.moving.grid
        if fixed.ndim == 3:
            return Affine()
        rotation = compute_minimal_rotation(fixed.normal, moving.normal)
        normal_offset = moving.normal * (moving.normal @ (moving.centre - fixed.centre))
        return Affine(create_affine_matrix(rotation, fixed.centre - rotation @ fixed.centre + normal_offset))


@dataclass(frozen=True)
class StageResult:
    """The output of a stage: the complete transform and a record of the run.

    Attributes:
        transform: maps fixed-world points to the moving world, in RAS mm. It includes the stage's initial transform,
            as in `update.then(initial_transform)`.
        diagnostics: JSON-serializable values, stored in the stage's entry of `metrics["stages"]`. The key `kept`
            names the transform if it is not the stage's own.
        fallbacks: simpler complete transforms by name, the simplest first, such as `{"nothing": initial_transform}`.
            Of these and `transform`, the registration continues with the one whose edges agree best.
        maps: images on the fixed grid, which the result saves under these names.
    """

    transform: Transform
    diagnostics: dict[str, Any] = field(default_factory=dict)
    fallbacks: dict[str, Transform] = field(default_factory=dict)
    maps: dict[str, Image] = field(default_factory=dict)


class Stage(Protocol):
    """One step of a registration: any object with a `name` that maps a pair and a transform to a `StageResult`.

    Two members are optional. `validate_pair(pair)` is called before any stage runs, and raises `InputError` for
    unsupported input. `needs_points = True` makes the landmarks available as `pair.points`.
    """

    @property
    def name(self) -> str:
        """The stage's name in progress reports and in `metrics["stages"]`."""

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        """Refine a transform, without modifying it or the images in place.

        Args:
            pair: the images to align.
            initial_transform: the previous stage's transform, or `pair.initial_transform` for the first stage.

        Returns:
            A result whose transform includes `initial_transform`.
        """
