"""The multi-resolution schedules of the dense solver, and their adaptation to the fixed image's grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from transmorph.losses import Similarity
from transmorph.stage import ImagePair

MIN_COARSE_SHRINK_FACTOR = 4  # The coarse levels end here.
MAX_FINE_SHRINK_FACTOR = 2  # Levels up to this shrink factor are the fine levels.

# Edge lengths of a level, in voxels, if the image were a square or a cube.
_MIN_LEVEL_VOXELS = 9  # A coarser level shows too little anatomy to be reliable.
_MAX_FIRST_LEVEL_VOXELS = {2: 64, 3: 36}  # A finer first level cannot capture large motion.
_FULL_ITERATION_VOXELS = 30  # A smaller level has small displacements, and gets proportionally fewer iterations.
_MIN_ITERATION_FRACTION = 0.3
# Monomodal volumes overfit on a level below the first length, and an image below the second needs fewer iterations.
_MIN_MONOMODAL_LEVEL_VOXELS, _FULL_ITERATION_IMAGE_VOXELS = 11, 70
_MIN_SPACING_PER_BLUR = 0.6  # A level's spacing over the blur's sigma. A finer level adds no detail.
_MAX_THICKNESS_FACTOR = 1.4  # On the sigmas of the fine levels, for thick slices.

# A 2-D window holds fewer samples than a 3-D one, so false matches are more frequent, especially in a large image.
_GRADIENT_SIGMA_FACTOR_2D, _FIELD_SIGMA_FACTOR_2D = 2, 1.5
_MIN_VARIANCE = 1e-3  # For intensities in [0, 1].
_REFERENCE_PIXELS_2D = 256  # Above this edge length, the field sigma grows with the square root of the ratio.
_MAX_SIZE_RATIO_2D = 3


@dataclass(frozen=True)
class LevelConfig:
    """The parameters of the dense solver on one level. Lengths are in the level's voxels, isotropic in mm.

    Attributes:
        shrink_factor: the level's spacing over the pair's `resolution_mm`.
        iterations: the number of update steps.
        gradient_sigma: the Gaussian sigma that smooths each update.
        field_sigma: the Gaussian sigma that smooths the displacement field after each update.
        min_variance: the variance floor of local correlation. A higher one weights strong edges over noise.
        window_radius: the radius of the window of local correlation.
        step_size: the maximum length of an update.
        gradient_eps: the fraction of a typical gradient below which updates get shorter.
        step_decay: the fraction by which the step size decreases over the level.
        metric: the similarity, or its name.
        update_rule: a key of `UPDATE_RULES`.
        features: what `metric` compares: the `intensities`, those `transferred` to one contrast, or `descriptors`.
    """

    shrink_factor: float
    iterations: int
    gradient_sigma: float
    field_sigma: float
    min_variance: float = _MIN_VARIANCE
    window_radius: int = 2
    step_size: float = 0.5
    gradient_eps: float = 0.3
    step_decay: float = 0.0
    metric: str | Similarity = "lncc"
    update_rule: str = "dense"
    features: Literal["intensities", "transferred", "descriptors"] = "intensities"

    def scale_sigmas(self, factor: float) -> "LevelConfig":
        """Return a copy with both sigmas multiplied by `factor`."""
        return replace(self, gradient_sigma=self.gradient_sigma * factor, field_sigma=self.field_sigma * factor)


def _derive_qualities(*levels: LevelConfig) -> dict[str, tuple[LevelConfig, ...]]:
    """Return the schedule of each quality, given the levels of `default`."""
    coarse_levels = [replace(level, iterations=30) for level in levels if level.shrink_factor > MAX_FINE_SHRINK_FACTOR]
    last_level = LevelConfig(shrink_factor=2, iterations=25, gradient_sigma=1.0, field_sigma=0.6, min_variance=1e-4)
    return {
        "fast": (*coarse_levels, last_level),
        "default": levels,
        "best": tuple(replace(level, iterations=3 * level.iterations) for level in levels),
    }


_COARSE_LEVELS = (
    LevelConfig(shrink_factor=8, iterations=50, gradient_sigma=2.5, field_sigma=1.1),
    LevelConfig(shrink_factor=4, iterations=50, gradient_sigma=2.5, field_sigma=1.1),
)
SCHEDULES = _derive_qualities(
    *_COARSE_LEVELS,
    LevelConfig(shrink_factor=2, iterations=30, gradient_sigma=2.5, field_sigma=0.8, min_variance=1e-4),
    LevelConfig(shrink_factor=1.4, iterations=20, gradient_sigma=1.5, field_sigma=0.7),
    LevelConfig(shrink_factor=1, iterations=15, gradient_sigma=0.7, field_sigma=0.62, step_size=0.7),
)
"""The levels by quality, for 2-D images, thick slices and multimodal images."""

# The gradient between monomodal volumes is reliable with less smoothing. The third level moves small structures, such
# as neighbouring gyri, independently while their offset is within its capture range. The last level's larger window
# spans several tissues, so that it matches their intensities and not only their edges.
_DETAIL_SHRINK_FACTOR = 3.7  # Thicker slices than this level's voxels do not resolve those structures.
_DETAIL_SCHEDULES = _derive_qualities(
    *_COARSE_LEVELS,
    LevelConfig(_DETAIL_SHRINK_FACTOR, iterations=30, gradient_sigma=1.0, field_sigma=0.75, min_variance=1e-4),
    LevelConfig(shrink_factor=2, iterations=30, gradient_sigma=1.5, field_sigma=0.8, min_variance=1e-4),
    LevelConfig(shrink_factor=1.4, iterations=20, gradient_sigma=1.2, field_sigma=0.65),
    LevelConfig(shrink_factor=1, iterations=15, gradient_sigma=0.7, field_sigma=0.56, step_size=0.7, window_radius=4),
)

_SLIDING_SCHEDULE = ((2.8, 30), (1.7, 16), (1.0, 9))
SLIDING_SCHEDULES = {
    "fast": _SLIDING_SCHEDULE[:2],
    "default": _SLIDING_SCHEDULE,
    "best": tuple((shrink_factor, 3 * iterations) for shrink_factor, iterations in _SLIDING_SCHEDULE),
}
"""The shrink factor and the iteration count of each level of the total variation solver, by quality."""


def plan_levels(
    pair: ImagePair,
    quality: str,
    is_monomodal: bool,
    blur_sigma_mm: float = 0.0,
    shrink_factors: Sequence[float] | None = None,
) -> list[LevelConfig]:
    """Adapt a schedule to the size, the number of dimensions and the slice thickness of the fixed image.

    Args:
        pair: the images.
        quality: a key of `SCHEDULES`.
        is_monomodal: whether the metric compares intensities of the same contrast.
        blur_sigma_mm: the blur that matches the images' sharpness. Levels much finer than it are omitted.
        shrink_factors: the exact levels to plan, each from the schedule's nearest level; None selects them.

    Returns:
        The levels, from coarse to fine.
    """
    grid, resolution_mm = pair.fixed.grid, pair.resolution_mm
    edge_voxels = grid.edge_length_mm / resolution_mm
    is_monomodal_volume = is_monomodal and grid.ndim == 3
    thickness_voxels = grid.spacing[grid.axes].max() / resolution_mm
    has_reliable_detail = is_monomodal_volume and thickness_voxels <= _DETAIL_SHRINK_FACTOR
    schedule = (_DETAIL_SCHEDULES if has_reliable_detail else SCHEDULES)[quality]
    if shrink_factors is None:
        min_level_voxels = _MIN_MONOMODAL_LEVEL_VOXELS if is_monomodal_volume else _MIN_LEVEL_VOXELS
        factors = [level.shrink_factor for level in schedule]
        factors = [factor for factor in factors if edge_voxels / factor >= min_level_voxels] or factors[-1:]
        min_spacing_mm = _MIN_SPACING_PER_BLUR * blur_sigma_mm
        factors = [factor for factor in factors if factor * resolution_mm >= min_spacing_mm] or factors[:1]
        while edge_voxels / factors[0] >= _MAX_FIRST_LEVEL_VOXELS[grid.ndim]:
            factors.insert(0, 2 * factors[0])
        shrink_factors = factors

    def plan_level(shrink_factor: float) -> LevelConfig:
        level = min(schedule, key=lambda candidate: abs(math.log(candidate.shrink_factor / shrink_factor)))
        if grid.ndim == 2:
            size_factor = min(max(edge_voxels / _REFERENCE_PIXELS_2D, 1), _MAX_SIZE_RATIO_2D) ** 0.5
            gradient_sigma = _GRADIENT_SIGMA_FACTOR_2D * level.gradient_sigma
            field_sigma = _FIELD_SIGMA_FACTOR_2D * size_factor * level.field_sigma
            level = replace(level, gradient_sigma=gradient_sigma, field_sigma=field_sigma, min_variance=_MIN_VARIANCE)
        if shrink_factor <= MAX_FINE_SHRINK_FACTOR:
            # Thick slices average anatomy, so their in-plane detail is less reliable than the pixel size suggests.
            level = level.scale_sigmas(min(max(thickness_voxels, 1.0), _MAX_THICKNESS_FACTOR))
        full_edge_voxels = max(
            shrink_factor * _FULL_ITERATION_VOXELS, is_monomodal_volume * _FULL_ITERATION_IMAGE_VOXELS
        )
        fraction = min(max(edge_voxels / full_edge_voxels, _MIN_ITERATION_FRACTION), 1)
        return replace(level, shrink_factor=shrink_factor, iterations=round(level.iterations * fraction))

    return [plan_level(shrink_factor) for shrink_factor in shrink_factors]
