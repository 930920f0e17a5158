"""Motion parameters with fMRIPrep's column names and conventions, which are those of FSL's MCFLIRT."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, Transform
from transmorph.io.coordinates import is_neurological
from transmorph.preprocessing.pyramid import resample_mask
from transmorph.solvers.initialization.point_fit import fit_linear_model

MOTION_PARAMETERS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
MotionTable = dict[str, np.ndarray]
_POWER_RADIUS, _JENKINSON_RADIUS = 50.0, 80.0  # The head radius in mm that each measure assumes.
_MAX_POINT_COUNT = 4000


def compute_motion_table(
    transforms: Iterable[Transform], reference: Image, mask: Image | None, grid: Grid
) -> MotionTable:
    """Compute the motion parameters and the measures derived from them.

    Args:
        transforms: one map per frame, from the reference world to the frame. A non-rigid transform is approximated by a
            least-squares rigid fit.
        reference: the reference image, whose centre of mass is the centre of rotation.
        mask: the region of the rigid fit, or None for the voxels above the mean intensity.
        grid: the grid of the series, which defines the axes.

    Returns:
        One value per frame by column name, in mm and radians. Differences are NaN for the first frame.
    """
    centre, points = _sample_foreground(reference, mask)
    rigid, residuals = zip(*(_fit_rigid_matrix(transform, points) for transform in transforms), strict=True)
    inverses = np.linalg.inv(rigid)  # FSL's matrices go from the frame to the reference.
    axes = _get_fsl_axes(grid)
    translations = (inverses[:, :3, :3] @ centre + inverses[:, :3, 3] - centre) @ axes
    rotations = axes.T @ inverses[:, :3, :3] @ axes
    # FSL's angles are left-handed: the transposed matrix is Rx Ry Rz.
    angles = (
        np.arctan2(-rotations[:, 2, 1], rotations[:, 2, 2]),
        np.arcsin(rotations[:, 2, 0].clip(-1, 1)),
        np.arctan2(-rotations[:, 1, 0], rotations[:, 0, 0]),
    )
    parameters = np.vstack((translations.T, angles))
    differences = np.diff(parameters, prepend=np.nan)
    table = dict(zip(MOTION_PARAMETERS, parameters, strict=True))
    table["framewise_displacement"] = np.abs(differences).T @ np.repeat((1, _POWER_RADIUS), 3)
    table["rmsd"] = _compute_rms_deviation(inverses, reference.grid.centre)
    for name, values, delta in zip(MOTION_PARAMETERS, parameters, differences, strict=True):
        table |= {f"{name}_derivative1": delta, f"{name}_power2": values**2, f"{name}_derivative1_power2": delta**2}
    return table | ({"deformation": np.array(residuals)} if any(residuals) else {})


def rotate_bvecs(bvecs: np.ndarray, table: MotionTable, series_grid: Grid, reference_grid: Grid) -> np.ndarray:
    """Rotate each frame's diffusion gradient direction by the frame's motion correction.

    Args:
        bvecs: (N, 3), along the FSL axes of `series_grid`.
        table: the result of `compute_motion_table`.
        series_grid: the grid of the series.
        reference_grid: the grid of the corrected series.

    Returns:
        (N, 3), along the FSL axes of `reference_grid`.
    """
    from scipy.spatial.transform import Rotation

    transposed = Rotation.from_euler("XYZ", np.transpose([table[name] for name in MOTION_PARAMETERS[3:]])).as_matrix()
    output_axes = _get_fsl_axes(replace(reference_grid, has_orientation=True))  # Every output has an sform.
    return np.einsum("na,nab->nb", bvecs, transposed) @ _get_fsl_axes(series_grid).T @ output_axes


def _sample_foreground(reference: Image, mask: Image | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre of mass and (N, 3) points inside `mask` or, without one, above the mean intensity."""
    volume, grid = reference.to_packed()
    values = volume[0, 0].float().nan_to_num(reference.intensity_statistics[0].background, 0, 0).cpu().numpy()
    mass = values.clip(min=0).astype(np.float64) + 1e-30
    centre = [np.arange(grid.shape[i]) @ np.moveaxis(mass, i, 0).sum((1, 2)) / mass.sum() for i in range(3)]
    voxels = np.argwhere(values > values.mean() if mask is None else resample_mask(mask, grid)[0, 0].cpu().numpy())
    voxels = np.random.default_rng(0).permutation(voxels)[:_MAX_POINT_COUNT]
    return apply_affine(grid.affine, centre), apply_affine(grid.affine, voxels)


def _fit_rigid_matrix(transform: Transform, points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the closest rigid matrix and its mean residual at `points`, in mm."""
    if isinstance(transform, Affine) and np.allclose(transform.linear_part() @ transform.linear_part().T, np.eye(3)):
        return transform.matrix, 0.0
    mapped = transform.map_points(points)
    matrix = fit_linear_model("rigid", points, mapped)
    return matrix, float(np.linalg.norm(apply_affine(matrix, points) - mapped, axis=1).mean())


def _get_fsl_axes(grid: Grid) -> np.ndarray:
    """Return the voxel axes as orthonormal columns. FSL flips the first in a neurological image."""
    left, _, right = np.linalg.svd(grid.affine[:3, :3] / grid.spacing)
    return left @ right * (-1 if is_neurological(grid) else 1, 1, 1)


def _compute_rms_deviation(matrices: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Compute Jenkinson's RMS displacement of the points in a sphere between consecutive frames, in mm."""
    difference = (matrices[1:] @ np.linalg.inv(matrices[:-1]) - np.eye(4))[:, :3]
    linear_term = _JENKINSON_RADIUS**2 / 5 * (difference[:, :, :3] ** 2).sum((1, 2))
    squares = ((difference @ (*centre, 1)) ** 2).sum(1) + linear_term
    return np.r_[np.nan, np.sqrt(squares)]


def write_motion_table(table: MotionTable, path: Path) -> None:
    """Write a motion table as tab-separated values, with n/a for NaN.

    Args:
        table: the result of `compute_motion_table`.
        path: the output file.
    """
    cells = [["n/a" if np.isnan(value) else f"{value + 0.0:.8g}" for value in column] for column in table.values()]
    path.write_text("".join("\t".join(row) + "\n" for row in (table, *zip(*cells, strict=True))), encoding="utf-8")
