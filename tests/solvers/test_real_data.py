"""Accuracy on the shared real datasets."""

import numpy as np
import pytest

import transmorph as tm
from tests.helpers.phantoms import compute_mean_error, transform_header
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_affine
from transmorph.io.datasets.manifests import read_cases


def compute_dice_scores(shared, dataset, case_index, **options):
    """Register one case, and return the Dice scores before and after."""
    case = read_cases(shared / "data/cases" / f"{dataset}.csv")[case_index]
    labels = {"fixed_labels": case.fixed_labels, "moving_labels": case.moving_labels}
    metrics = tm.register(case.fixed, case.moving, **labels, **options).metrics
    assert metrics["after"]["folded_grid_pct"] < 0.01
    return metrics["before"]["dice"], metrics["after"]["dice"]


@pytest.mark.parametrize(
    ("dataset", "case_index", "min_dice"), [("ixi", 0, 0.7), ("hippocampus", 1, 0.86), ("acdc", 0, 0.8)]
)
def test_default_reaches_min_dice(shared, dataset, case_index, min_dice):
    assert compute_dice_scores(shared, dataset, case_index)[1] > min_dice


def test_brain_model_reaches_min_dice(shared):
    assert compute_dice_scores(shared, "ixi", 0, model="brain")[1] > 0.62


@pytest.mark.parametrize("case_index", range(4))
def test_affine_does_not_reduce_dice_on_cardiac_cine(shared, case_index):
    initial_dice, final_dice = compute_dice_scores(shared, "acdc", case_index, stages="affine")
    assert final_dice > initial_dice - 0.005


def test_default_aligns_distant_epi_as_multimodal(shared):
    fixed, moving = (tm.read_image(shared / "data/brain_t1_epi" / f"{name}.nii.gz") for name in ("t1", "t2_epi"))
    brain_points = apply_affine(fixed.grid.affine, np.argwhere(fixed.numpy() > 0)[::200])
    perturbation = create_random_affine(moving.grid, np.random.default_rng(0), 30, 40)
    expected = tm.register(fixed, moving, stages="rigid").transform.then(perturbation)
    result = tm.register(fixed, transform_header(moving, perturbation.matrix))
    assert result.metrics["stages"][1]["metric"] == "mixed"
    assert compute_mean_error(result.transform, expected, brain_points) < 3
