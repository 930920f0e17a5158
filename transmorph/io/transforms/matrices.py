"""Text matrices: FreeSurfer and AFNI through nitransforms, and headerless FSL and RAS matrices."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import Affine
from transmorph.io.coordinates import is_neurological
from transmorph.io.tables import read_text

_LAST_ROW = (0, 0, 0, 1)
_LAST_ROW_TOLERANCE = 1e-5
# Generous bounds on the scales and shears among the 12 parameters of 3dAllineate.
_MAX_AFNI_SCALE = 2.0
_MAX_AFNI_SHEAR = 0.5


def read_matrix(path: Path, format: str, fixed: Grid | None, moving: Grid | None) -> Affine:
    """Read an affine transform.

    Args:
        path: the text file.
        format: fsl, lta, afni or ras.
        fixed: the fixed grid. FSL requires both grids, as does AFNI for oblique images.
        moving: the moving grid.

    Returns:
        The transform from fixed to moving world coordinates, in RAS mm.
    """
    if format == "lta":
        return Affine(_read_lta(path).to_ras())
    text = read_text(path)
    values = np.loadtxt(text.splitlines(), ndmin=2)
    if not np.isfinite(values).all():
        raise InputError("the matrix contains NaN or infinity. Compute it again.")
    if format == "afni":
        from nitransforms.io import afni

        file_transform = afni.AFNILinearTransform()
        file_transform.structarr["parameters"] = _validate_afni_matrix(values, text)
        # nitransforms accepts a Grid as an image, since it reads only `shape` and `affine`.
        return Affine(file_transform.to_ras(moving=moving, reference=fixed))
    if values.shape not in ((4, 4), (1, 16)):
        raise InputError(
            f"it contains {values.size} numbers, which is not one 4x4 {format.upper()} matrix. Keep just one."
        )
    matrix = values.reshape(4, 4)
    if not np.allclose(matrix[3], _LAST_ROW, rtol=0, atol=_LAST_ROW_TOLERANCE):
        raise InputError(f"the last row is {matrix[3].tolist()}, not 0 0 0 1. If the matrix is transposed, undo that.")
    matrix[3] = _LAST_ROW
    if format == "ras":
        return Affine(matrix)
    fixed_to_fsl, moving_to_fsl = map(_compute_world_to_fsl, _require_grids(format, fixed, moving))
    return Affine(np.linalg.inv(matrix @ moving_to_fsl) @ fixed_to_fsl)


def _validate_afni_matrix(values: np.ndarray, text: str) -> np.ndarray:
    """Return the (4, 4) matrix of an .aff12.1D file. Reject 3dAllineate's parameters, which are 12 numbers too."""
    remedy = "Save one matrix with -1Dmatrix_save; -1Dfile and -1Dparam_save write parameters."
    if values.shape not in ((1, 12), (3, 4)):
        raise InputError(f"it contains {len(values)} rows of {values.shape[1]} numbers, not one AFNI matrix. {remedy}")
    scales, shears = values.ravel()[6:9], values.ravel()[9:]
    has_parameter_values = (
        len(values) == 1
        and 1 / _MAX_AFNI_SCALE <= scales.min() <= scales.max() <= _MAX_AFNI_SCALE
        and np.abs(shears).max() <= _MAX_AFNI_SHEAR
    )
    has_parameter_header = re.search(r"3dAllineate parameters|x-shift", text, re.IGNORECASE)
    if has_parameter_header or (has_parameter_values and "DICOM-to-DICOM" not in text):
        raise InputError(f"it contains shifts, angles, scales and shears, not a matrix. {remedy}")
    return np.vstack((values.reshape(3, 4), _LAST_ROW))


def _compute_world_to_fsl(grid: Grid) -> np.ndarray:
    """Return the (4, 4) matrix from RAS mm to FSL's coordinates: radiological voxel indices times the spacing."""
    flip = create_affine_matrix((-1, 1, 1), (grid.shape[0] - 1, 0, 0)) if is_neurological(grid) else np.eye(4)
    return create_affine_matrix(grid.spacing) @ flip @ grid.world_to_voxel


def read_lta_grids(path: Path) -> tuple[Grid, Grid] | None:
    """Read the volume geometries of an LTA file.

    Args:
        path: the .lta file.

    Returns:
        The fixed and the moving grid, or None unless both are valid.
    """
    lta = _read_lta(path)
    if not (lta["dst"]["valid"] and lta["src"]["valid"]):
        return None
    fixed, moving = (Grid(lta[key]["volume"], lta[key].as_affine()) for key in ("dst", "src"))
    return fixed, moving


def _read_lta(path: Path) -> Any:
    from nitransforms.io import lta

    # nitransforms fails to parse a space or an equals sign in the volumes' file names.
    text = re.sub(r"(?m)^(filename\s*=|subject).*", r"\1 x", read_text(path))
    transforms = lta.FSLinearTransformArray.from_string(text)
    if len(transforms.xforms) != 1 or transforms["type"] not in (0, 1):
        raise InputError("it is not one voxel-to-voxel or RAS-to-RAS matrix. Convert it with lta_convert.")
    return transforms.xforms[0]


def write_matrix(matrix: np.ndarray, path: Path, format: str, fixed: Grid | None, moving: Grid | None) -> None:
    """Write an affine transform.

    Args:
        matrix: (4, 4), from fixed to moving world coordinates in RAS mm.
        path: the text file.
        format: fsl, lta, afni or ras.
        fixed: the fixed grid. FSL and LTA require both grids, as does AFNI for oblique images.
        moving: the moving grid.
    """
    if format == "ras":
        np.savetxt(path, matrix, "%.17g")
        return
    if format == "fsl":
        fixed_to_fsl, moving_to_fsl = map(_compute_world_to_fsl, _require_grids(format, fixed, moving))
        np.savetxt(path, fixed_to_fsl @ np.linalg.inv(moving_to_fsl @ matrix), "%.8f")
        return

    from nitransforms.io import afni, lta

    if format == "afni":
        file_transform = afni.AFNILinearTransform.from_ras(matrix, moving=moving, reference=fixed)
    else:
        _require_grids(format, fixed, moving)
        # FreeSurfer's source volume is the moving one, but nitransforms fills it from `reference`.
        file_transform = lta.FSLinearTransformArray.from_ras(matrix[None], moving=fixed, reference=moving)
    path.write_text(file_transform.to_string(), encoding="utf-8")


def _require_grids(format: str, fixed: Grid | None, moving: Grid | None) -> tuple[Grid, Grid]:
    if fixed is None or moving is None:
        raise InputError(f"an {format.upper()} matrix depends on both images' grids. Name the fixed and moving images.")
    return fixed, moving
