"""The evaluation protocols of published benchmarks, which measure in voxels on the images' native grids."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation import ixi, learn2reg
from transmorph.evaluation.deformation import compute_folding_percent
from transmorph.evaluation.overlap import compute_dice_per_label, get_label_ids
from transmorph.evaluation.surface_distance import compute_area_weighted_hd95
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine
from transmorph.io.errors import expand_path
from transmorph.io.images import read_grid, read_image, read_labels
from transmorph.io.points import read_point_pairs
from transmorph.io.transforms.voxel_fields import (
    compute_index_displacement,
    is_voxel_field_candidate,
    read_index_displacement,
)
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.workflows.evaluate.pair import EvaluationInputs, Scores, check_paired_inputs, compute_region_mask
from transmorph.workflows.transform_chain import TransformSource, ensure_list, read_transform_chain

PROTOCOLS = ("learn2reg", "transmorph-ixi")
_MAX_UNKNOWN_LABEL_COUNT = 10


@dataclass(frozen=True)
class EvaluationProtocol:
    """A published benchmark's definition of the scores.

    Attributes:
        name: one of `PROTOCOLS`.
        labels: the IDs that a Learn2Reg evaluation file selects, or None to score all.
    """

    name: str
    labels: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.name not in PROTOCOLS:
            raise InputError(f"Unknown protocol {self.name!r}. Choose from {', '.join(PROTOCOLS)}.")

    def compute_scores(self, source: TransformSource, inputs: EvaluationInputs, format: str | None) -> Scores:
        """Compute the benchmark's scores for one pair.

        Args:
            source: the transform to score, or None for the identity.
            inputs: the data to score with.
            format: the transform file format, or None to detect it.

        Returns:
            Scores by metric name, with per-label scores under `labels`.
        """
        check_paired_inputs(inputs)
        label_sources = () if inputs.moving_labels is None else (inputs.fixed_labels, inputs.moving_labels)
        labels = [read_labels(label_source) for label_source in label_sources]
        grids: Sequence[Grid | None] = [label.grid for label in labels] or [
            None if image is None else read_grid(image, series)
            for image, series in ((inputs.fixed, inputs.fixed_series), (inputs.moving, inputs.moving_series))
        ]
        displacement, fixed, moving = self._read_displacement(source, grids[0], grids[1], format)
        if self.name == "transmorph-ixi":
            return _score_ixi(displacement, labels)
        scores = self._score_labels(labels[0], labels[1], displacement[0].numpy()) if labels else {}
        if inputs.fixed_points is not None:
            points = read_point_pairs((inputs.fixed_points, inputs.moving_points), (fixed, moving), learn2reg=True)
            fixed_indices = apply_affine(fixed.world_to_voxel, points[0]).round(8)
            moving_indices = apply_affine(moving.world_to_voxel, points[1]).round(8)
            errors = learn2reg.compute_landmark_errors(
                fixed_indices, moving_indices, displacement[0].numpy(), moving.spacing
            )
            scores["tre_mm"] = float(errors.mean())
        mask = None if inputs.fixed_mask is None else read_image(inputs.fixed_mask)
        determinants = learn2reg.compute_determinants(displacement[0].numpy(), compute_region_mask(mask, fixed).numpy())
        if not len(determinants):
            raise InputError(f"{inputs.fixed_mask}: the mask covers only the unscored image border. Check the mask.")
        return scores | {
            "sdlogj": learn2reg.compute_sd_log_jacobian(determinants),
            "folded_pct": compute_folding_percent(determinants),
        }

    def summarize_scores(self, cases: list[Scores], means: Scores) -> Scores:
        """Compute the statistics that the benchmark reports in addition to the means.

        Args:
            cases: the scores of each case.
            means: the mean of each metric.

        Returns:
            `std` and, for Learn2Reg, `quantile_30`, each by metric name.
        """
        samples = {name: [case[name] for case in cases if name in case] for name in means}
        if self.name == "transmorph-ixi":  # The paper's deviation is over structures and subjects.
            samples["dice"] = [structure["dice"] for case in cases for structure in case["labels"].values()]
        with np.errstate(invalid="ignore"):
            deviations = {"std": {name: float(np.std(values)) for name, values in samples.items()}}
            quantiles = {"quantile_30": {name: float(np.quantile(values, 0.3)) for name, values in samples.items()}}
        return deviations | quantiles if self.name == "learn2reg" else deviations

    def _read_displacement(
        self, source: TransformSource, fixed: Grid | None, moving: Grid | None, format: str | None
    ) -> tuple[Tensor, Grid, Grid]:
        """Return the (1, 3, X, Y, Z) displacement in voxels, the fixed grid and the moving grid."""
        first, *remaining = ensure_list(source)
        is_file = not remaining and isinstance(first, str | PathLike) and expand_path(first).is_file()
        if is_file and (format or self.name) == "learn2reg" and is_voxel_field_candidate(expand_path(first)):
            fixed, moving = _require_grids(fixed, moving)
            # Read directly: a round trip through world coordinates would change nearest-neighbour ties by rounding.
            return read_index_displacement(first, fixed), fixed, moving
        chain = read_transform_chain(Affine() if source is None else source, fixed, moving, format)
        fixed, moving = _require_grids(fixed or chain.target_grid, moving or chain.source_grid)
        return compute_index_displacement(chain.to_transform(), fixed, moving), fixed, moving

    def _score_labels(self, fixed: Image, moving: Image, displacement: np.ndarray) -> Scores:
        warped = learn2reg.warp_labels_nearest(moving.numpy(), displacement)
        dice = compute_dice_per_label(fixed.data[0], torch.from_numpy(warped), moving.data)
        dice = {label: value for label, value in dice.items() if self.labels is None or label in self.labels}
        if not dice:
            raise InputError(f"{fixed.name} and {moving.name} have no scored label in common. Use matching IDs.")
        hd95 = compute_area_weighted_hd95(fixed.numpy(), warped, list(dice))
        if missing := [str(label) for label in dice if np.isinf(hd95[label])]:
            message = f"{moving.name}: label {', '.join(missing)} has no voxels after warping to the fixed grid."
            warnings.warn(f"{message} Its Dice is 0, and its HD95 infinite.", InputWarning, stacklevel=2)
        label_scores = {label: {"dice": dice[label], "hd95_voxels": hd95[label]} for label in dice}
        return {"dice": fmean(dice.values()), "hd95_voxels": fmean(hd95.values()), "labels": label_scores}


def _require_grids(fixed: Grid | None, moving: Grid | None) -> tuple[Grid, Grid]:
    if fixed is None or moving is None:
        raise InputError("A protocol needs both voxel grids. Pass the fixed and the moving images or labels.")
    return fixed, moving


def _score_ixi(displacement: Tensor, labels: list[Image]) -> Scores:
    if not labels:
        raise InputError("The protocol transmorph-ixi scores FreeSurfer labels. Pass fixed_labels and moving_labels.")
    for image in labels:
        ids = get_label_ids(image.data)
        missing_ids = sorted(set(ixi.EVALUATED_LABELS) - ids)
        # Other schemes use many of the same numbers, for other structures.
        is_other_scheme = len(missing_ids) > 1 and len(ids - set(ixi.VALID_LABELS)) > _MAX_UNKNOWN_LABEL_COUNT
        if is_other_scheme or len(missing_ids) > len(ixi.EVALUATED_LABELS) / 2:
            raise InputError(
                f"{image.name}: the protocol expects FreeSurfer aseg labels, but {len(missing_ids)} of the "
                f"{len(ixi.EVALUATED_LABELS)} scored IDs are missing. Pass aseg labels, or omit protocol."
            )
        if missing_ids:
            message = f"{image.name}: FreeSurfer's label {', '.join(map(str, missing_ids))} is missing."
            warnings.warn(f"{message} As in the paper, its Dice counts as 0.", InputWarning, stacklevel=2)
    fixed, moving = (image.data[0] for image in labels)
    dice = ixi.compute_structure_dice(compute_dice_per_label(fixed, ixi.warp_labels_linear(moving, displacement)))
    return {
        "dice": fmean(dice.values()),
        "folded_grid_pct": compute_folding_percent(compute_jacobian_determinant(displacement).numpy()),
        "labels": {name: {"dice": value} for name, value in dice.items()},
    }
