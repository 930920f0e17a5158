import numpy as np
import pytest
import SimpleITK
import torch
from scipy.stats import spearmanr

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_oblique_grid, replace_data
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_field


def create_case(grid, rms_mm, smoothness_mm):
    """Deform a head phantom with one homogeneous half, in which correspondences are ambiguous."""
    moving, labels = create_head_phantom(grid)
    homogeneous = (labels.data > 0) & (torch.arange(grid.shape[2]) < grid.shape[2] // 2)
    moving = replace_data(moving, moving.data.masked_fill(homogeneous, 500))
    rng = np.random.default_rng(0)
    true_transform = create_random_field(grid, rng, rms_mm, smoothness_mm)
    fixed, moving = (
        replace_data(image, image.data + torch.from_numpy(rng.normal(0, 15, image.data.shape)).float())
        for image in (tm.resample(moving, grid, true_transform), moving)
    )
    return fixed, moving, true_transform, np.argwhere(labels.numpy() > 0)


def compute_radii_and_errors(result, true_transform, voxels):
    """Return the radii, the errors of landmarks that are rounded to voxels in both images, and the exact errors."""
    grid = result.uncertainty.grid
    points = apply_affine(grid.affine, voxels)
    jitter = np.random.default_rng(1).uniform(-0.5, 0.5, voxels.shape) * (np.array(grid.shape) > 1)
    true_points = true_transform.map_points(apply_affine(grid.affine, voxels + jitter))
    landmarks = apply_affine(grid.affine, apply_affine(grid.world_to_voxel, true_points).round())
    actual = result.transform.map_points(points)
    errors = (np.linalg.norm(actual - expected, axis=1) for expected in (landmarks, true_transform.map_points(points)))
    return result.uncertainty.numpy()[tuple(voxels.T)], *errors


@pytest.mark.parametrize(
    "grid", [create_oblique_grid((44, 50, 40), (3.0, 2.8, 3.5)), create_axis_aligned_grid((1, 150, 130), 3.0)]
)
def test_uncertainty_is_calibrated_and_correlates_with_error(grid, tmp_path):
    fixed, moving, true_transform, voxels = create_case(grid, 4.0, 45)
    result = tm.register(fixed, moving, uncertainty=True, out=tmp_path / "out")
    radii, landmark_errors, errors = compute_radii_and_errors(result, true_transform, voxels)
    assert 0.75 < np.mean(landmark_errors <= radii) < 0.99
    assert spearmanr(radii, errors).statistic > 0.4
    stored = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "out" / "uncertainty.nii.gz"))
    np.testing.assert_array_equal(stored.T.reshape(grid.shape), result.uncertainty.numpy())


def test_rigid_uncertainty_covers_deformation_without_changing_transform():
    fixed, moving, true_transform, voxels = create_case(create_axis_aligned_grid((1, 150, 130), 3.0), 8.0, 80)
    result = tm.register(fixed, moving, stages="rigid", uncertainty=True)
    radii, _, errors = compute_radii_and_errors(result, true_transform, voxels)
    assert errors.mean() > 4
    assert np.mean(errors <= radii) > 0.75
    baseline = tm.register(fixed, moving, stages="rigid")
    assert baseline.uncertainty is None
    np.testing.assert_array_equal(baseline.transform.matrix, result.transform.matrix)
