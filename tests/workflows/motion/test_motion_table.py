import numpy as np
import pytest
from nitransforms.io.fsl import FSLLinearTransform
from scipy import ndimage
from scipy.spatial.transform import Rotation

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_oblique_grid
from tests.helpers.timeseries import create_trajectory
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.workflows.motion.parameters import MOTION_PARAMETERS, compute_motion_table, rotate_bvecs


@pytest.mark.parametrize(
    "grid", [create_axis_aligned_grid((16, 18, 14), 9.0), create_oblique_grid((16, 18, 14), (9.0, 8.0, 10.0))]
)
def test_motion_parameters_match_fsl_matrices(grid):
    reference, trajectory = create_head_phantom(grid)[0], create_trajectory(5, grid)
    table = compute_motion_table(map(tm.Affine, trajectory), reference, None, grid)
    fsl = np.array(
        [FSLLinearTransform.from_ras(matrix, moving=grid, reference=grid)["parameters"] for matrix in trajectory]
    )
    centre = np.array(ndimage.center_of_mass(reference.numpy()))
    if np.linalg.det(grid.affine) > 0:
        centre[0] = grid.shape[0] - 1 - centre[0]
    centre *= grid.spacing
    angles = Rotation.from_matrix(fsl[:, :3, :3]).inv().as_euler("XYZ")
    expected = np.c_[(fsl @ (*centre, 1))[:, :3] - centre, angles]
    np.testing.assert_allclose(np.transpose([table[name] for name in MOTION_PARAMETERS]), expected, atol=1e-5)
    np.testing.assert_allclose(table["rot_y_derivative1_power2"][1:], np.diff(angles[:, 1]) ** 2, atol=1e-7)
    assert "deformation" not in table


def test_framewise_displacement_and_rmsd_match_closed_forms():
    grid = create_axis_aligned_grid((16, 18, 14), 9.0)
    box = tm.Image.from_array(np.pad(np.ones((8, 10, 6)), 4), grid.affine)
    rotation = create_affine_matrix(Rotation.from_rotvec((0, 0, 0.02)).as_matrix())
    table = compute_motion_table(
        map(tm.Affine, (rotation, np.eye(4), create_affine_matrix(offset=(1, 2, -2)))), box, None, grid
    )
    np.testing.assert_allclose(table["framewise_displacement"], (np.nan, 50 * 0.02, 5), atol=1e-9)
    np.testing.assert_allclose(table["rmsd"], (np.nan, 0.02 * 80 * 0.4**0.5, 3), rtol=1e-4)
    assert [table[name][2] for name in MOTION_PARAMETERS[:3]] == pytest.approx([1, -2, 2])


def test_displacement_field_is_reduced_to_nearest_rigid_motion():
    grid = create_axis_aligned_grid((16, 18, 14), 9.0)
    reference, matrices = create_head_phantom(grid)[0], [tm.Affine(matrix) for matrix in create_trajectory(3, grid)]
    fields = [DisplacementFieldTransform.from_displacement(matrix.shift_on(grid), grid) for matrix in matrices]
    exact, fitted = (compute_motion_table(transforms, reference, None, grid) for transforms in (matrices, fields))
    for name in MOTION_PARAMETERS:
        np.testing.assert_allclose(fitted[name], exact[name], atol=1e-4)
    assert fitted["deformation"].max() < 1e-3


def test_rotate_bvecs_converts_unoriented_series_to_neurological_output():
    grid = Grid((4, 4, 4), np.diag([-1.0, -1, 1, 1]), has_orientation=False)
    table = dict.fromkeys(MOTION_PARAMETERS, np.zeros(1))
    np.testing.assert_allclose(rotate_bvecs(np.array([[0.6, 0.8, 0]]), table, grid, grid), [[-0.6, 0.8, 0]], atol=1e-9)
