"""The scores in `metrics.json` before and after a registration."""

from collections.abc import Callable

import numpy as np
import torch

from transmorph.evaluation.deformation import compute_landmark_errors
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Affine, Transform
from transmorph.losses import LocalNCC, MutualInformation
from transmorph.runtime.device import start_copy_to_host
from transmorph.stage import PROBE_VOXEL_COUNT, ImagePair
from transmorph.workflows.register.inputs import ImageInputs


def compute_result_metrics(
    pair: ImagePair, fixed: ImageInputs, moving: ImageInputs, transform: Transform, warped_labels: Image | None = None
) -> dict[str, dict[str, float | None]]:
    """Score the initial and the final transform by similarity within the overlap, folding, labels and landmarks.

    Args:
        pair: the image pyramids.
        fixed: supplies the fixed labels and points.
        moving: supplies the moving labels and points.
        transform: the final one, which maps the fixed world to the moving world.
        warped_labels: the moving labels, if they are already resampled through `transform`.

    Returns:
        Under `before` and `after`: `local_ncc`, `mutual_information` and `folded_grid_pct`; with labels `dice`, and
        with points `tre_mm`.
    """
    get_before, get_after = (_start_image_scores(pair, each) for each in (pair.initial_transform, transform))
    return {
        "before": get_before() | _score_annotations(fixed, moving, pair.initial_transform, None, pair.device),
        "after": get_after() | _score_annotations(fixed, moving, transform, warped_labels, pair.device),
    }


def _start_image_scores(pair: ImagePair, transform: Transform) -> Callable[[], dict[str, float | None]]:
    """Queue the scores that need no annotations, and return the function that reads them."""
    fixed_level, moving_level = pair.select_levels(PROBE_VOXEL_COUNT)
    loss_inputs = fixed_level.warp_moving(moving_level, transform)
    losses = LocalNCC(signed=False, intensity_range=(0, 1)), MutualInformation(intensity_range=(0, 1))
    if isinstance(transform, Affine):
        determinants = torch.from_numpy(np.linalg.det([transform.linear_part()]))
    else:
        # In the image's axis order, which is that of the final fields, so that they are not interpolated.
        grid = pair.fixed.grid.permute_axes(np.argsort(pair.images[0].grid.memory_order).tolist())
        determinants = compute_jacobian_map(transform, grid).data
    get_values = start_copy_to_host(*(loss(*loss_inputs) for loss in losses), (determinants <= 0).count_nonzero())
    voxel_count = determinants.numel()

    def get_scores() -> dict[str, float | None]:
        ncc_loss, mi_loss, folded_count = (value.item() for value in get_values())
        return {  # Subtracting from 0.0 avoids -0.0.
            "local_ncc": 0.0 - ncc_loss,
            "mutual_information": 0.0 - mi_loss,
            "folded_grid_pct": 100 * folded_count / voxel_count,
        }

    return get_scores


def _score_annotations(
    fixed: ImageInputs, moving: ImageInputs, transform: Transform, warped_labels: Image | None, device: torch.device
) -> dict[str, float | None]:
    scores: dict[str, float | None] = {}
    if fixed.labels and moving.labels:
        if warped_labels is None or not warped_labels.grid.matches(fixed.labels.grid):
            warped_labels = resample(moving.labels.to(device), fixed.labels.grid, transform, labels=True)
        scores["dice"] = compute_mean_dice(fixed.labels.data, warped_labels.data, moving.labels.data)
    if fixed.points is not None and moving.points is not None:
        scores["tre_mm"] = float(compute_landmark_errors(transform, fixed.points, moving.points).mean())
    return scores
