"""Stages run on a downsampled copy of an image above `MAX_STAGE_VOXELS`, which these tests lower."""

import numpy as np
import pytest
import torch

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    sample_foreground_points,
)
from transmorph.geometry.random import create_random_field
from transmorph.solvers.auto.schedule import plan_levels
from transmorph.stage import ImagePair
from transmorph.workflows.register import pipeline

MAX_VOXEL_COUNT = 20_000


@pytest.fixture
def case(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_STAGE_VOXELS", MAX_VOXEL_COUNT)
    moving, labels = create_head_phantom()
    true_transform = create_random_field(moving.grid, np.random.default_rng(0), 5, 45)
    return tm.resample(moving, moving.grid, true_transform), moving, true_transform, sample_foreground_points(labels)


def test_register_downsamples_field_but_not_outputs(case):
    fixed, moving, true_transform, points = case
    result = tm.register(fixed, moving, uncertainty=True)
    assert 0.8 * MAX_VOXEL_COUNT < result.transform.components[0].grid.voxel_count <= MAX_VOXEL_COUNT
    initial_error = compute_mean_error(tm.Affine(), true_transform, points)
    assert compute_mean_error(result.transform, true_transform, points) < 0.3 * initial_error
    assert result.uncertainty.grid.matches(fixed.grid)
    torch.testing.assert_close(result.warped.data, tm.resample(moving, fixed.grid, result.transform).data)


@pytest.mark.parametrize("options", [{"quality": "best"}, {"stages": [tm.Dense(quality="best")]}])
def test_best_quality_uses_full_resolution(case, options):
    fixed, moving = case[:2]
    result = tm.register(fixed, moving, **{"stages": "dense"} | options)
    assert result.transform.components[0].grid.voxel_count == fixed.grid.voxel_count


def test_downsampled_pyramid_keeps_padding_value():
    image = create_head_phantom()[0]
    full, coarse = ImagePair(image, image).fixed, ImagePair(image, image, max_voxel_count=MAX_VOXEL_COUNT).fixed
    assert coarse.padding_value == full.padding_value is not None
    assert coarse.without_padding.weight.mean() < 0.9


def test_first_level_spacing_is_independent_of_resolution():
    first_spacings_mm = []
    for length in 256, 1024:
        grid = create_axis_aligned_grid((length, length, 8), (256 / length, 256 / length, 32.0))
        image = tm.Image(torch.rand(1, *grid.shape, generator=torch.Generator().manual_seed(0)), grid)
        pair = ImagePair(image, image)
        first_spacings_mm.append(plan_levels(pair, "default", is_monomodal=True)[0].shrink_factor * pair.resolution_mm)
    assert first_spacings_mm == [8, 8]
