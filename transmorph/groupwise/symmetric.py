"""Symmetric registration: the mean of a forward and an inverted backward registration.

A solver that warps only the moving image has a small bias toward compressing it. The bias is invisible in an overlay,
but as large as one year of atrophy. It has the same sign in both directions, so it cancels in the mean.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from transmorph.geometry.transform import (
    Affine,
    DisplacementFieldTransform,
    Transform,
    align_field_axes,
    extract_affine,
)
from transmorph.groupwise.centering import compute_centering_matrix
from transmorph.registration.quality.metrics import fit_nearest_affine
from transmorph.registration.runner import ProgressCallback, run_stages
from transmorph.solvers.folding import remove_folding
from transmorph.stage import ImagePair, Stage

_AFFINE_FIT_VOXEL_COUNT = 40_000


def register_symmetric(
    pair: ImagePair, stages: Sequence[Stage], progress: ProgressCallback | None = None
) -> tuple[Transform, list[dict[str, Any]]]:
    """Register a pair in both directions and average, so that swapping the images inverts the result.

    Args:
        pair: the fixed and the moving image.
        stages: the stages to run in each direction.
        progress: called with a stage label and its completed fraction.

    Returns:
        The map from the fixed world to the moving world, and the stage records: forward, then backward.
    """

    def report_progress(direction: str, stage: str, fraction: float) -> None:
        if progress:
            progress(f"{stage}, {direction}", fraction)

    (fixed, moving), (fixed_mask, moving_mask) = pair.images, pair.masks
    forward, records, _ = run_stages(pair, stages, partial(report_progress, "forward"))
    reversed_pair = ImagePair(moving, fixed, moving_mask, fixed_mask, pair.device)
    backward, backward_records, _ = run_stages(reversed_pair, stages, partial(report_progress, "backward"))
    records += backward_records
    del reversed_pair  # Frees its image pyramids.
    estimates, grid = (forward, backward.inverse()), pair.fixed.grid
    first, second = (extract_affine(estimate).matrix for estimate in estimates)
    if any(stage.name == "affine" for stage in stages):
        # The affine stage may leave part of a small global scale to the fields, where it would count as local change.
        coarse = pair.select_levels(_AFFINE_FIT_VOXEL_COUNT)[0]
        weight = coarse.values.mean(1) + 1e-6
        first, second = (fit_nearest_affine(estimate, coarse.grid, weight).matrix for estimate in estimates)
    linear = Affine(first @ np.linalg.inv(compute_centering_matrix([np.eye(4), np.linalg.solve(first, second)], grid)))
    if all(isinstance(estimate, Affine) for estimate in estimates):
        return linear, records
    fields = [estimate.then(linear.inverse()).shift_on(grid, pair.device) for estimate in estimates]
    displacement = remove_folding(fields[0].lerp(fields[1], 0.5), grid.spacing)
    field = align_field_axes(DisplacementFieldTransform.from_displacement(displacement, grid), fixed.grid)
    return field.then(linear), records
