"""Data-dependent decisions of the dense stage: its metric, its levels, and how much of each level to keep."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.transform import DisplacementFieldTransform, Transform
from transmorph.losses import LocalNCC, Similarity
from transmorph.ops.warp import resize_displacement
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_host
from transmorph.solvers.auto.agreement import get_edge_evaluator, get_texture_evaluator
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.modality import Contrast
from transmorph.solvers.auto.outliers import classify_contrast_without_outliers
from transmorph.solvers.auto.schedule import MAX_FINE_SHRINK_FACTOR, MIN_COARSE_SHRINK_FACTOR, LevelConfig, plan_levels
from transmorph.solvers.metrics import create_similarity
from transmorph.solvers.objective import displace_grid
from transmorph.stage import PROBE_VOXEL_COUNT

_MIN_DESCRIPTOR_SHRINK_FACTOR = 2  # On finer levels, the `mixed` metric is unsigned local correlation.
_MAX_FEATURE_VOXEL_COUNT = 2_000_000  # MIND and the descriptors store several arrays of up to 12 values per voxel.
_FEATURE_GRADIENT_EPS, _FEATURE_STEP_DECAY = 0.8, 0.5  # Fractions; see `LevelConfig`.
_MAX_SMALL_MOTION_VOXELS = 0.8  # The mean displacement after the coarse levels, in the finest voxels.
_MIN_ALIGNED_TEXTURE_AGREEMENT = 0.2  # Two subjects stay below it, even if their coarse anatomy is aligned.
_BIASED_SIGMA_FACTOR = 2  # On the sigmas of the levels that limit the bias between two modalities.
_MAX_SMALL_MOTION_VOXEL_COUNT = 500_000  # Of the two finest levels, which add little to so smooth a field.
_MULTIMODAL_WINDOW_VOXELS = 3  # Two contrasts are linearly related only where a window holds two tissues.
_TRANSFER_ITERATION_FRACTION = 0.6  # Further iterations fit the residual difference in contrast.
_MIN_VALIDATION_SHRINK_FACTOR = 2  # Of the level that validates a coarser level's update.
_UPDATE_FRACTIONS = (0.0, 0.5, 1.0)


class DensePolicy:
    """The decisions for one run of the dense stage.

    Multimodal images also differ in their edges, and every metric explains part of that difference by motion.
    Equalization and pooling widen the capture range, but add to that bias. So if the coarse levels find little motion,
    the rest use MIND on the original intensities with stronger regularization. So do the finest levels of images of
    unequal sharpness, where a transferred contrast shrinks what it cannot predict, such as PET uptake.
    Similar contrasts have no such bias, and then only skip the remaining descriptor levels.

    Args:
        analysis: the pair under the stage's initial transform.
        metric: the requested similarity, its name, or `auto`.
        quality: a key of `SCHEDULES`.
        smoothness: the factor on the automatic sigmas.
        explicit_schedule: those of the stage's `shrink_factors`, `iterations`, `gradient_sigma` and `field_sigma`
            that the user set, each a number or a tuple with one per level. No decision changes them.
        update_rule: a key of `UPDATE_RULES`.
        subject: one of `SUBJECTS`.
        is_restricted: whether points may move along one axis only.

    Attributes:
        pyramids: the fixed and the moving pyramid to optimize on.
        metric: the similarity. `mixed` compares descriptors for their capture range, then transferred contrasts.
        is_monomodal: whether `auto` found equal or similar contrasts.
        levels: the planned levels, from coarse to fine.
        grids: the fixed grid of each level.
        test_level_count: the number of levels that precede the tests for outliers and for the subject.
        tests_subject: whether the same-subject model is a candidate.
        selects_model: whether the deformation is compared with stiffer candidates.
    """

    def __init__(
        self,
        analysis: PairAnalysis,
        metric: str | Similarity,
        quality: str,
        smoothness: float,
        explicit_schedule: dict[str, Any],
        update_rule: str,
        subject: str,
        is_restricted: bool,
    ) -> None:
        self.quality, self.smoothness, self.subject = quality, smoothness, subject
        self._pair, self._initial_transform = (pair := analysis.pair), analysis.transform
        self.pyramids, self.metric = analysis.restrict_to_shared_anatomy(), metric
        self.is_monomodal = False
        if metric == "auto":
            contrast = classify_contrast_without_outliers(analysis, self.pyramids)
            # `mixed` loses little on one contrast, whereas `lncc` can fail on two, so it requires clear evidence.
            self.metric = "lncc" if contrast is Contrast.EQUAL else "mixed"
            self.is_monomodal = contrast >= Contrast.SIMILAR
        self._uses_features, self._has_small_motion = self.metric in ("mind", "mixed"), False
        self._correlation = LocalNCC(_MULTIMODAL_WINDOW_VOXELS, signed=False, intensity_range=(0, 1))
        blur_sigma_mm = max(analysis.estimate_matching_sigmas())
        self._limits_detail = self.metric == "mixed" and blur_sigma_mm > 0 and not self.is_monomodal
        self._allows_small_motion = subject != "different"

        self._overrides = dict(explicit_schedule)
        self._has_fixed_level_count = any(isinstance(value, tuple) for value in explicit_schedule.values())
        levels = plan_levels(
            pair, quality, not self._uses_features, blur_sigma_mm, self._overrides.pop("shrink_factors", None)
        )
        shrink_factors = tuple(level.shrink_factor for level in levels)
        for name, value in self._overrides.items():
            if isinstance(value, tuple) and len(value) != len(levels):
                raise InputError(
                    f"{name}={value} has {len(value)} values, but the automatic schedule for {pair.images[0].name} "
                    f"has shrink_factors={shrink_factors}. Pass one value per level, or set shrink_factors too."
                )
        levels = [replace(level, update_rule=update_rule) for level in levels]
        self.levels = [self._apply_overrides(level, index) for index, level in enumerate(levels)]
        self.grids = [pair.fixed.grid.coarsened(factor * pair.resolution_mm) for factor in shrink_factors]

        is_unconstrained = metric == "auto" and not is_restricted
        self.selects_model = is_unconstrained and not explicit_schedule
        self.test_level_count = min(sum(factor > MAX_FINE_SHRINK_FACTOR for factor in shrink_factors) + 1, len(levels))
        self._may_test_outliers = is_unconstrained and (self.is_monomodal or not blur_sigma_mm)
        shares_texture = self.is_monomodal and not blur_sigma_mm and pair.fixed.grid.ndim == 3
        self.tests_subject = self.selects_model and shares_texture and update_rule == "dense" and subject != "different"

    @property
    def tests_outliers(self) -> bool:
        """Whether to detect regions without a counterpart. One contrast predicts another only in aligned anatomy."""
        return self._may_test_outliers and (self._has_small_motion or self.is_monomodal)

    def configure_level(self, index: int) -> LevelConfig | None:
        """Set a level's metric and regularization, given the outcome of the levels before it.

        Args:
            index: an index of `levels`.

        Returns:
            The level to run, or None if it is too large for MIND and the stage ends before it.
        """
        # A run that starts again must not inherit the decision on its coarse levels.
        self._has_small_motion &= self.levels[index].shrink_factor < MIN_COARSE_SHRINK_FACTOR
        is_fine = self.levels[index].shrink_factor < _MIN_DESCRIPTOR_SHRINK_FACTOR
        is_nearly_aligned = self._has_small_motion and not self.is_monomodal
        limits_bias = is_nearly_aligned or (is_fine and self._limits_detail)
        sigma_factor = self.smoothness * (_BIASED_SIGMA_FACTOR if limits_bias else 1)
        level = self._apply_overrides(self.levels[index].scale_sigmas(sigma_factor), index)
        if not self._uses_features:
            return replace(level, metric=self.metric)
        feature_level = replace(level, gradient_eps=_FEATURE_GRADIENT_EPS, step_decay=_FEATURE_STEP_DECAY)
        is_too_large = index > 0 and self.grids[index].voxel_count > _MAX_FEATURE_VOXEL_COUNT
        is_needlessly_fine = is_fine and self.grids[index].voxel_count > _MAX_SMALL_MOTION_VOXEL_COUNT
        ends_early = is_nearly_aligned and (is_too_large or is_needlessly_fine)
        if self.metric == "mind":
            ends_early = is_too_large
        if ends_early and not self._has_fixed_level_count:
            return None
        if self.metric == "mind" or (limits_bias and not is_too_large):
            return replace(feature_level, metric="mind")
        if is_too_large or (index > 0 and is_fine) or self._has_small_motion:
            iterations = math.ceil(_TRANSFER_ITERATION_FRACTION * level.iterations)
            level = replace(level, metric=self._correlation, features="transferred", iterations=iterations)
            return self._apply_overrides(level, index)
        return replace(feature_level, metric="mse", features="descriptors")

    def validate_update(
        self,
        pyramids: Sequence[ImagePyramid],
        level: LevelConfig,
        initial: Tensor,
        updated: Tensor,
        transform: Transform,
    ) -> tuple[Tensor, float]:
        """Between multimodal images, keep the fraction of a level's update that is best by another metric.

        Args:
            pyramids: the fixed and the moving pyramid, with zero weight in the excluded regions.
            level: the level that was run.
            initial: the displacement (1, 3, I, J, K) before it, in its voxels.
            updated: the displacement after it.
            transform: the transform that is applied after the displacement.

        Returns:
            The displacement to continue with, and the fraction of the update that it contains.
        """
        if not self._uses_features or (level.shrink_factor <= MAX_FINE_SHRINK_FACTOR and self.metric != "mind"):
            return updated, 1.0
        metric = create_similarity("mi") if self.metric == "mind" else self._correlation
        pair = self._pair
        spacing_mm = max(pair.select_spacing(PROBE_VOXEL_COUNT), _MIN_VALIDATION_SHRINK_FACTOR * pair.resolution_mm)
        spacing_mm = min(level.shrink_factor * pair.resolution_mm, spacing_mm)
        fixed, moving = (pyramid.get_level(spacing_mm) for pyramid in pyramids)
        start, end = resize_displacement(initial, fixed.grid.shape), resize_displacement(updated, fixed.grid.shape)

        def compute_loss(fraction: float) -> Tensor:
            positions = transform.map_positions(displace_grid(fixed.grid, start.lerp(end, fraction)))
            return metric(*fixed.sample_pair(moving, positions))

        losses = dict(zip(_UPDATE_FRACTIONS, copy_to_host(*map(compute_loss, _UPDATE_FRACTIONS)), strict=True))
        fraction = min(losses, key=lambda fraction: losses[fraction].item())
        displacement = initial.lerp(updated, fraction)
        if level.shrink_factor == MIN_COARSE_SHRINK_FACTOR and self._allows_small_motion:
            self._has_small_motion = self._measure_motion(displacement, transform) < _MAX_SMALL_MOTION_VOXELS
        return displacement, fraction

    def revise_small_motion(self) -> bool:
        """After an accepted deformation, test whether the coarse levels missed the finer motion between two subjects.

        Returns:
            Whether the run assumed small motion although the texture is misaligned. The next run does not assume it.
        """
        if not self._has_small_motion or self.is_monomodal or self._limits_detail or self.subject == "same":
            return False
        texture = get_texture_evaluator(self._pair, self._initial_transform).measure_agreement(self._initial_transform)
        self._allows_small_motion = self._has_small_motion = texture.total >= _MIN_ALIGNED_TEXTURE_AGREEMENT
        return not self._allows_small_motion

    def _measure_motion(self, displacement: Tensor, transform: Transform) -> float:
        """Return the mean length of a displacement that precedes `transform`, in the finest voxels."""
        pair, evaluator = self._pair, get_edge_evaluator(self._pair, self._initial_transform)
        field = DisplacementFieldTransform.from_displacement(
            displacement, pair.fixed.grid.resized(displacement.shape[2:])
        )
        return evaluator.measure_distance(field.then(transform), transform) * evaluator.spacing_mm / pair.resolution_mm

    def _apply_overrides(self, level: LevelConfig, index: int) -> LevelConfig:
        values = {name: value[index] if isinstance(value, tuple) else value for name, value in self._overrides.items()}
        return replace(level, **values)
