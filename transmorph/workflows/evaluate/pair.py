"""The scores of one image pair: every metric that its inputs allow."""

import warnings
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation import deformation, image_similarity
from transmorph.evaluation.overlap import compute_dice_per_label, get_label_ids
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.resample import require_label_overlap, resample
from transmorph.geometry.transform import Affine, Transform
from transmorph.io.coordinates import get_length_unit
from transmorph.io.images import ImageSource, read_image, read_labels
from transmorph.io.points import read_point_pairs
from transmorph.preprocessing.pyramid import resample_mask
from transmorph.workflows.apply.output_grid import check_dimensions
from transmorph.workflows.transform_chain import TransformSource, read_transform_chain

Scores = dict[str, Any]
_LABEL_METRICS = ("dice", "hd95_mm", "mean_surface_mm")


@dataclass(frozen=True)
class EvaluationInputs:
    """The data that a transform is scored with, as paths or objects. The names are the columns of a case list.

    Attributes:
        fixed: the fixed image.
        moving: the moving image.
        fixed_labels: the fixed label map.
        moving_labels: the moving label map.
        fixed_points: the fixed landmarks.
        moving_points: the corresponding moving landmarks.
        fixed_mask: restricts the similarity and regularity metrics to its non-zero voxels.
        fixed_series: the series to read, if `fixed` is a DICOM directory.
        moving_series: the series to read, if `moving` is a DICOM directory.
    """

    fixed: ImageSource = None
    moving: ImageSource = None
    fixed_labels: ImageSource = None
    moving_labels: ImageSource = None
    fixed_points: Any = None
    moving_points: Any = None
    fixed_mask: ImageSource = None
    fixed_series: str | int | None = None
    moving_series: str | int | None = None


def check_paired_inputs(inputs: EvaluationInputs) -> None:
    """Reject points without their counterpart, and moving labels without fixed labels.

    Args:
        inputs: the inputs of one pair.
    """
    for input_type in ("labels", "points"):
        has_fixed, has_moving = (getattr(inputs, f"{role}_{input_type}") is not None for role in ("fixed", "moving"))
        # fixed_labels alone is valid: it defines the region of folded_pct.
        if has_fixed != has_moving and (has_moving or input_type == "points"):
            raise InputError(f"Pass both fixed_{input_type} and moving_{input_type}: they are scored in pairs.")


def score_pair(
    source: TransformSource,
    backward: TransformSource,
    inputs: EvaluationInputs,
    format: str | None,
    is_brief: bool = False,
) -> Scores:
    """Compute the overlap, landmark, regularity and similarity metrics of one pair.

    Args:
        source: the transform to score, or None for the identity.
        backward: the transform of the reverse registration, for inverse consistency, or None.
        inputs: the data to score with.
        format: the transform file format, or None to detect it.
        is_brief: omit the image similarity and the inverse consistency, which take most of the time.

    Returns:
        Scores by metric name, with per-label scores under `labels`, and `length_unit` if distances are not in mm.
    """
    check_paired_inputs(inputs)
    images = (inputs.fixed, inputs.fixed_series), (inputs.moving, inputs.moving_series), (inputs.fixed_mask, None)
    fixed, moving, mask = (None if image is None else read_image(image, series) for image, series in images)
    fixed_labels = None if inputs.fixed_labels is None else read_labels(inputs.fixed_labels)
    moving_labels = None if inputs.moving_labels is None else read_labels(inputs.moving_labels)
    for image, labels in ((fixed, fixed_labels), (moving, moving_labels)):
        if image and labels:
            require_label_overlap(labels, image.grid, image.name)
    fixed_image, moving_image = fixed or fixed_labels, moving or moving_labels
    fixed_grid, moving_grid = (image.grid if image else None for image in (fixed_image, moving_image))
    chain = read_transform_chain(Affine() if source is None else source, fixed_grid, moving_grid, format)
    transform = chain.to_transform()
    fixed_grid, moving_grid = fixed_grid or chain.target_grid, moving_grid or chain.source_grid

    scores: Scores = {}
    label_scores = _score_labels(fixed_labels, moving_labels, transform) if fixed_labels and moving_labels else {}
    for name in _LABEL_METRICS if label_scores else ():
        values = [row[name] for row in label_scores.values() if row[name] is not None]
        scores[name] = fmean(values) if values else None
    if inputs.fixed_points is not None:
        scores |= _score_landmarks(inputs, fixed_grid, moving_grid, transform)
    grid = fixed_labels.grid if fixed_labels else fixed_grid
    if source is not None and grid is not None:
        if backward is not None:
            backward = read_transform_chain(backward, moving_grid, fixed_grid, format).to_transform()
        scores |= _score_regularity(transform, backward, grid, fixed_labels, mask, is_brief)
    if fixed and moving and not is_brief:
        scores |= _score_similarity(fixed, moving, transform, mask)
    if not scores:
        raise InputError("There is nothing to score. Pass the fixed and the moving images, labels or points.")
    if fixed_grid and (unit := get_length_unit(fixed_grid)) != "mm":
        scores["length_unit"] = unit
    return scores | ({"labels": label_scores} if label_scores else {})


def _score_labels(fixed: Image, moving: Image, transform: Transform) -> dict[int, Scores]:
    from transmorph.evaluation.surface_distance import compute_surface_distances  # SciPy is slow to import.

    check_dimensions(moving, fixed.grid)
    warped = resample(moving, fixed.grid, transform, labels=True)
    dice = compute_dice_per_label(fixed.data, warped.data, moving.data)
    if not dice:
        raise InputError(f"{fixed.name} and {moving.name} have no non-zero label in common. Use the same IDs in both.")
    for label_map, other in ((fixed, moving), (moving, fixed)):
        if unmatched := sorted(get_label_ids(label_map.data) - set(dice)):
            ids = ", ".join(map(str, unmatched[:10])) + f" and {len(unmatched) - 10} more" * (len(unmatched) > 10)
            message = f"{label_map.name}: label {ids} is not in {other.name}, so it is not scored."
            warnings.warn(message, InputWarning, stacklevel=2)
    distances = compute_surface_distances(fixed, warped, dice)
    if missing := [str(label) for label in dice if label not in distances]:
        message = f"{moving.name}: label {', '.join(missing)} has no voxels after warping to the fixed grid."
        warnings.warn(f"{message} Its Dice is 0, and it has no distances.", InputWarning, stacklevel=2)
    return {key: dict(zip(_LABEL_METRICS, (dice[key], *distances.get(key, (None, None))), strict=True)) for key in dice}


def _score_landmarks(
    inputs: EvaluationInputs, fixed_grid: Grid | None, moving_grid: Grid | None, transform: Transform
) -> Scores:
    points = read_point_pairs((inputs.fixed_points, inputs.moving_points), (fixed_grid, moving_grid))
    errors = deformation.compute_landmark_errors(transform, *points)
    return {
        "tre_mm": float(errors.mean()),
        "tre_median_mm": float(np.median(errors)),
        "tre_max_mm": float(errors.max()),
    }


def _score_regularity(
    transform: Transform,
    backward: Transform | None,
    grid: Grid,
    labels: Image | None,
    mask: Image | None,
    is_brief: bool,
) -> Scores:
    packed_grid = grid.permute_axes(grid.memory_order)
    region = compute_region_mask(mask, packed_grid).numpy()
    # Computed first to lower peak memory: it needs several displacement fields at once.
    if is_brief:
        consistency = None
    elif backward is not None:
        consistency = deformation.compute_inverse_consistency_error(transform, backward, packed_grid, region)
    else:
        consistency = transform.inverse().residual
    determinants = compute_jacobian_map(transform, grid).to_packed()[0][0, 0].cpu().numpy()
    foreground = region if labels is None else compute_region_mask(labels, packed_grid).numpy()
    return {
        "folded_pct": deformation.compute_folding_percent(determinants[foreground]),
        "folded_grid_pct": deformation.compute_folding_percent(determinants),
        "sdlogj": deformation.compute_sd_log_jacobian(determinants[region]),
        "inverse_consistency_mm": consistency,
    }


def _score_similarity(fixed: Image, moving: Image, transform: Transform, mask: Image | None) -> Scores:
    check_dimensions(moving, fixed.grid)
    for image in (fixed, moving):
        if all(channel.low == channel.high for channel in image.intensity_statistics):
            raise InputError(f"{image.name}: the image is blank (constant or without finite values). Check the file.")
    grey_images = _convert_to_grey(fixed), _convert_to_grey(moving)
    if len(fixed.data) != len(moving.data):
        fixed, moving = grey_images
    (values, grid), warped = fixed.to_packed(), resample(moving, fixed.grid, transform).to_packed()[0].cpu()
    values = values.cpu().float()
    finite = values.isfinite()
    region = compute_region_mask(mask, grid) & finite[0].all(0)
    if not region.any():
        raise InputError(f"{fixed.name}: no voxel to be scored has a finite value. Check the file and the mask.")
    values = torch.where(finite, values, warped)
    data_range = float(np.ptp(values.numpy()[finite.numpy()]))
    fixed_range, moving_range = (grey.intensity_statistics[0][:2] for grey in grey_images)
    return {
        "psnr_db": image_similarity.compute_psnr(values, warped, region, data_range),
        "ssim": image_similarity.compute_ssim(values, warped, region, data_range),
        "mutual_information": image_similarity.compute_mutual_information(
            values.mean(1, keepdim=True), warped.mean(1, keepdim=True), region, (fixed_range, moving_range)
        ),
    }


def _convert_to_grey(image: Image) -> Image:
    return image if len(image.data) == 1 else Image(image.data.float().mean(0, keepdim=True), image.grid, image.name)


def compute_region_mask(mask: Image | None, grid: Grid) -> torch.Tensor:
    """Resample a mask to a grid, rejecting an empty result.

    Args:
        mask: non-zero inside the region, or None for the whole grid.
        grid: the target grid.

    Returns:
        A boolean (I, J, K) tensor on the CPU.
    """
    if mask is None:
        return torch.ones(grid.shape, dtype=torch.bool)
    region = resample_mask(mask, grid)[0, 0].cpu() > 0
    if not region.any():
        raise InputError(f"{mask.name}: the mask is 0 throughout the fixed image. Set the voxels to score to 1.")
    return region
