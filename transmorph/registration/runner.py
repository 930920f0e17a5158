"""The sequential execution of stages."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform, align_field_axes
from transmorph.solvers.auto.acceptance import select_candidate
from transmorph.stage import COARSE_VOXEL_COUNT, ImagePair, Stage, StageResult

ProgressCallback = Callable[[str, float], None]
"""Receives a stage's name and its completed fraction, in [0, 1]."""


def run_stages(
    pair: ImagePair, stages: Sequence[Stage], progress: ProgressCallback | None = None
) -> tuple[Transform, list[dict[str, Any]], dict[str, Image]]:
    """Run the stages in order, each initialized with the transform of the previous one.

    Args:
        pair: the images, which every stage validates before the first one runs.
        stages: the stages. The result of one is replaced by one of its fallbacks if that scores better.
        progress: receives progress updates.

    Returns:
        The final transform; per stage, a record of its name, duration and diagnostics; and the maps of all stages.
    """
    for stage in stages:
        getattr(stage, "validate_pair", lambda pair: None)(pair)
    transform, records = pair.initial_transform, []
    maps: dict[str, Image] = {}
    for stage in stages:
        start_time = time.perf_counter()
        if progress:
            pair.report_progress = partial(progress, stage.name)
        pair.report_progress(0.0)
        result = stage(pair, transform)
        _validate_stage_result(result, stage.name)
        names = [*result.fallbacks, result.diagnostics.get("kept", stage.name)]
        candidates = [*result.fallbacks.values(), result.transform]
        index = select_candidate(pair, candidates) if result.fallbacks else 0
        transform = candidates[index]
        _require_overlap(pair, transform, stage.name)  # This waits for a GPU, so the time includes all queued work.
        pair.report_progress(1.0)
        seconds = time.perf_counter() - start_time
        records.append({"name": stage.name, "seconds": seconds, **result.diagnostics, "kept": names[index]})
        maps |= result.maps
    return align_field_axes(transform, pair.images[0].grid), records, maps


def _validate_stage_result(result: object, stage_name: str) -> None:
    if not isinstance(result, StageResult):
        raise InputError(f"The {stage_name} stage returned {type(result).__name__}. Return tm.StageResult(transform).")
    if not isinstance(result.transform, Transform):
        raise InputError(
            f"The {stage_name} stage returned a StageResult whose transform is {type(result.transform).__name__}. "
            "Pass a tm.Transform, such as tm.Affine(matrix)."
        )


def _require_overlap(pair: ImagePair, transform: Transform, stage_name: str) -> None:
    # A thin slab can lie between the voxel centres of the coarse level, so full resolution is checked next.
    levels = pair.select_levels(COARSE_VOXEL_COUNT), (pair.fixed, pair.moving)
    if not any(fixed.warp_moving(moving, transform)[2].any() for fixed, moving in levels):
        raise InputError(
            f"{pair.images[0].name} and {pair.images[1].name} do not overlap after the {stage_name} stage. "
            "Begin the stages with rigid or affine, and check any masks and initial transform."
        )
