import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.helpers.phantoms import create_oblique_grid
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, align_field_axes

SHAPES = [(29, 33, 21), (41, 1, 37)]


def compute_voxel_centers(grid):
    return apply_affine(grid.affine, np.indices(grid.shape).reshape(3, -1).T)


def create_random_transform(grid, seed, rms_mm=2.5):
    rng = np.random.default_rng(seed)
    return create_random_field(grid, rng, rms_mm, smoothness_mm=9).then(
        create_random_affine(grid, rng, rotation_degrees=20, translation_mm=8, max_scale_change=0.1)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_inverse_is_consistent_and_reports_residual(shape, seed):
    grid = create_oblique_grid(shape, (1, 1, 1), seed)
    transform = create_random_transform(grid, seed)
    points, inverse = compute_voxel_centers(transform.components[0].grid), transform.inverse()
    errors = np.linalg.norm(inverse.map_points(transform.map_points(points)) - points, axis=1)
    assert errors.mean() < 0.1 * transform.components[0].grid.min_spacing
    assert inverse.residual == pytest.approx(errors.mean(), rel=0.01)


def test_inverse_converges_where_fixed_point_iteration_diverges():
    grid = Grid((40, 6, 5), np.eye(4))
    displacement = torch.zeros(1, 3, *grid.shape)
    displacement[0, 0] = 2.5 * (torch.arange(40.0).clamp(15, 25) - 20).view(-1, 1, 1)
    inverse = DisplacementFieldTransform.from_displacement(displacement, grid).inverse()
    np.testing.assert_allclose(inverse.map_points([[27, 2, 2], [-10, 1, 1]]), [[22, 2, 2], [2.5, 1, 1]], atol=0.01)


def test_inverse_of_folded_field_has_large_residual():
    noise = 3 * torch.randn(1, 3, 12, 12, 12, generator=torch.Generator().manual_seed(0))
    assert DisplacementFieldTransform.from_displacement(noise, Grid((12, 12, 12), np.eye(4))).inverse().residual > 1


@pytest.mark.parametrize("shape", SHAPES)
def test_composite_map_positions_matches_map_points(shape):
    grid = create_oblique_grid(shape)
    first, second = create_random_transform(grid, 0, 1), create_random_transform(grid, 1, 1)
    interior = grid.get_subgrid([3 * (length > 1) for length in shape], [max(length - 6, 1) for length in shape])
    expected = second.map_points(first.map_points(compute_voxel_centers(interior)))
    actual = first.then(second).map_positions(interior.positions).to_coordinates(torch.device("cpu"))
    np.testing.assert_allclose(actual[0].flatten(1).T, expected, atol=1e-3)


def test_jacobian_map_equals_volume_ratio_on_oblique_grid():
    grid = create_oblique_grid()
    matrix = create_random_affine(grid, np.random.default_rng(0), 25, 5, 0.3).matrix
    points = compute_voxel_centers(grid)
    field = DisplacementFieldTransform(
        Image.from_array((apply_affine(matrix, points) - points).reshape(*grid.shape, 3), grid.affine)
    )
    for transform in (Affine(matrix), field):
        np.testing.assert_allclose(compute_jacobian_map(transform, grid).numpy(), np.linalg.det(matrix), atol=1e-4)


def test_rotation_matrix_matches_scipy():
    vectors = np.vstack([np.zeros(3), np.random.default_rng(0).normal(size=(5, 3))])
    np.testing.assert_allclose(create_rotation_matrix(vectors), Rotation.from_rotvec(vectors).as_matrix(), atol=1e-12)


def test_coarsened_grid_preserves_field_of_view():
    grid = create_oblique_grid()
    coarse = grid.coarsened(4.0)
    corners = [apply_affine(level.affine, [(-0.5,) * 3, np.subtract(level.shape, 0.5)]) for level in (grid, coarse)]
    np.testing.assert_allclose(*corners)
    assert coarse.shape == (6, 5, 9)
    assert grid.coarsened(1.0).shape == (19, 21, 17)


@pytest.mark.parametrize("shape", [*SHAPES, (23, 19, 1)])
def test_align_field_axes_keeps_mapping_and_avoids_interpolation(shape):
    grid = create_oblique_grid(shape)
    packed_grid = grid.permute_axes(grid.memory_order)
    displacement = create_random_transform(grid, seed=0).shift_on(packed_grid)
    field = DisplacementFieldTransform.from_displacement(displacement, packed_grid)
    actual, points = align_field_axes(field, grid), compute_voxel_centers(grid.coarsened(5))
    np.testing.assert_allclose(actual.map_points(points), field.map_points(points), atol=1e-4)
    assert actual.map_positions(packed_grid.positions).displacement.data_ptr() == actual.vectors.data.data_ptr()
