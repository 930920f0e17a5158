"""The transform files of ITK, ANTs and 3D Slicer, through SimpleITK."""

from pathlib import Path
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Affine, Transform, compose_transforms
from transmorph.io.coordinates import create_grid_from_itk, embed_affine, swap_ras_lps
from transmorph.io.simpleitk import capture_simpleitk_errors, check_disk_space
from transmorph.io.transforms.itk_fields import convert_field_from_itk


def read_itk_transform(path: Path) -> Transform:
    """Read any transform file that ITK supports.

    Args:
        path: a .tfm, .txt, .mat or .h5 file.

    Returns:
        The transform from fixed to moving world coordinates, in RAS mm.
    """
    if path.suffix in (".tfm", ".txt"):
        # ITK would silently read only the first of several transforms, and use defaults for missing parameters.
        text = path.read_bytes()
        count = text.count(b"\nTransform:") - text.count(b"CompositeTransform")
        if count > 1 and b"CompositeTransform" not in text:
            raise InputError("it contains a list of transforms, one for each frame or stage. Keep one.")
        if text.count(b"\nFixedParameters:") < count:
            raise InputError("it ends before its FixedParameters. Copy or export it again.")
    with capture_simpleitk_errors() as sitk:
        transform = sitk.ReadTransform(str(path))
    return convert_simpleitk_transform(transform)


def convert_simpleitk_transform(transform: Any) -> Transform:
    """Convert a SimpleITK transform from LPS to RAS.

    Args:
        transform: a linear, B-spline, displacement field or composite transform.

    Returns:
        The equivalent transform.
    """
    import SimpleITK as sitk

    transform, ndim = transform.Downcast(), transform.GetDimension()
    if isinstance(transform, sitk.CompositeTransform):
        indices = reversed(range(transform.GetNumberOfTransforms()))
        return compose_transforms(convert_simpleitk_transform(transform.GetNthTransform(index)) for index in indices)
    if isinstance(transform, sitk.DisplacementFieldTransform):
        field = transform.GetDisplacementField()
        grid = _get_grid(field)
        vectors = sitk.GetArrayViewFromImage(field).reshape(*grid.shape[::-1], ndim).swapaxes(0, 2)
        return convert_field_from_itk(vectors, grid)
    if isinstance(transform, sitk.BSplineTransform):
        from transmorph.io.transforms.bspline import ItkBSplineTransform

        control_grid = _get_grid(transform.GetCoefficientImages()[0])
        coefficients = np.reshape(transform.GetParameters(), (ndim, *control_grid.shape[::-1])).swapaxes(1, 3)
        return ItkBSplineTransform(coefficients, control_grid, transform.GetOrder())
    if not transform.IsLinear():
        raise InputError(f"ITK's {transform.GetName()} is not supported. Save it as a displacement field.")
    # Mapping the origin and the unit vectors covers every parameterization: versors, Euler angles, scales, centres.
    origin, *axis_points = np.array([transform.TransformPoint(point) for point in np.eye(ndim + 1, ndim, -1).tolist()])
    return Affine(swap_ras_lps(embed_affine(np.transpose(axis_points - origin), origin)))


def _get_grid(image: Any) -> Grid:
    return create_grid_from_itk(image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection())


def write_itk_affine(matrix: np.ndarray, path: Path, ndim: int) -> None:
    """Write an ITK affine transform, and verify it by reading it back.

    Args:
        matrix: (4, 4), from fixed to moving world coordinates in RAS mm.
        path: a .tfm, .txt or .mat file.
        ndim: the dimension of the ITK transform, 2 or 3.
    """
    lps = swap_ras_lps(matrix) + 0.0
    with capture_simpleitk_errors() as sitk:
        transform = sitk.AffineTransform(lps[:ndim, :ndim].ravel(), lps[:ndim, 3])
        sitk.WriteTransform(transform, str(path))
        check_disk_space(path)
        written_parameters = sitk.ReadTransform(str(path)).GetParameters()
        if not np.allclose(written_parameters, transform.GetParameters(), rtol=1e-12, atol=0):
            raise OSError("the written file is incomplete")
