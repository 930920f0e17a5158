"""elastix's TransformParameters files."""

import re
from pathlib import Path, PureWindowsPath

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.transform import Affine, Transform
from transmorph.io.coordinates import create_grid_from_itk, swap_ras_lps
from transmorph.io.images.lazy import check_voxel_count
from transmorph.io.tables import read_text
from transmorph.io.transforms import itk, itk_fields

_Parameters = dict[str, list[str]]
_LINE_PATTERN = re.compile(r'\s*(?:\(\s*(\w+)((?:\s+(?:"[^"]*"|[^\s"()]+))*)\s*\)\s*)?(?://.*)?')
_SWITCHES = ("UseDirectionCosines", "UseBinaryFormatForTransformationParameters", "UseCyclicTransform", "ComputeZYX")
_CHOICES = {"HowToCombineTransforms": ("Compose", "Add"), **dict.fromkeys(_SWITCHES, ("true", "false"))}


def read_elastix_transform(path: Path, visited_paths: tuple[Path, ...] = ()) -> Transform:
    """Read an elastix transform, combined with the chain of initial transforms that it names.

    Args:
        path: a TransformParameters file.
        visited_paths: the files of the chain that are being read, to detect a cycle.

    Returns:
        The transform from fixed to moving world coordinates, in RAS mm.
    """
    if path.resolve() in visited_paths:
        raise InputError(f"{path.name} is its own initial transform. Correct the name in the file.")
    parameters = _parse_parameters(read_text(path))
    if not {"Transform", "FixedImageDimension"} <= set(parameters):
        raise InputError("these are not the parameters of a transform. Name the TransformParameters file of a result.")
    ndim = int(parameters["FixedImageDimension"][0])
    if ndim not in (2, 3):
        raise InputError(f"the transform has {ndim} dimensions. Only two or three are supported.")
    ignores_direction = parameters.get("UseDirectionCosines") == ["false"]
    if ignores_direction and not np.allclose(_parse_direction(parameters, "Direction", ndim), np.eye(ndim)):
        raise InputError("it ignores the images' orientation. Run elastix again with UseDirectionCosines set to true.")

    names = parameters.get("InitialTransformParameterFileName") or parameters.get("InitialTransformParametersFileName")
    if not names or names[0] == "NoInitialTransform":
        return _create_transform(parameters, ndim, path, np.eye(4))
    initial = read_elastix_transform(_find_referenced_file(path, names[0]), (*visited_paths, path.resolve()))
    if parameters.get("HowToCombineTransforms") != ["Add"]:
        return initial.then(_create_transform(parameters, ndim, path, np.eye(4)))
    if not isinstance(initial, Affine) or "DeformationField" in parameters["Transform"][0]:
        raise InputError("it adds two deformations. Write their sum as a field with transformix -def all.")
    # A x + u(x) is A (x + inverse(A) u(x)).
    current = _create_transform(parameters, ndim, path, swap_ras_lps(initial.inverse().matrix))
    if isinstance(current, Affine):
        return Affine(initial.matrix + current.matrix - np.eye(4))
    return current.then(initial)


def _parse_parameters(text: str) -> _Parameters:
    parameters: _Parameters = {}
    for line, content in enumerate(text.split("\n"), 1):
        if not (match := _LINE_PATTERN.fullmatch(content)):
            raise InputError(f"line {line} is neither (Name values) nor a // comment. Copy the file again.")
        if key := match[1]:
            if key in parameters:
                raise InputError(f"line {line} repeats the parameter {key}. Keep one.")
            parameters[key] = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', match[2])]
            if key in _CHOICES and " ".join(parameters[key]) not in _CHOICES[key]:
                raise InputError(f"line {line} sets {key} to {match[2].strip()}. Use {' or '.join(_CHOICES[key])}.")
    return parameters


def _create_transform(parameters: _Parameters, ndim: int, path: Path, displacement_matrix: np.ndarray) -> Transform:
    """Create the file's transform, without its initial one. `displacement_matrix` (LPS) multiplies B-spline vectors."""
    transform_type = parameters["Transform"][0]
    if transform_type == "DeformationFieldTransform":
        field_path = _find_referenced_file(path, parameters["DeformationFieldFileName"][0])
        return itk_fields.read_itk_field(field_path, assume_itk=True)
    if parameters.get("UseBinaryFormatForTransformationParameters") == ["true"]:
        values = np.fromfile(_find_referenced_file(path, parameters["TransformParameters"][0]))
    else:
        values = np.array(parameters.get("TransformParameters") or parameters["ITKTransformParameters"], float)
    if len(values) != (expected_count := int(parameters.get("NumberOfParameters", [len(values)])[0])):
        raise InputError(f"it has {len(values)} of {expected_count} parameters. Copy the file again.")
    if not np.isfinite(values).all():
        raise InputError("its TransformParameters are not all finite. Run elastix again.")
    is_cyclic = parameters.get("UseCyclicTransform") == ["true"]
    if transform_type not in ("BSplineTransform", "RecursiveBSplineTransform") or is_cyclic:
        return _create_linear_transform(transform_type, values, parameters, ndim)

    from transmorph.io.transforms.bspline import ItkBSplineTransform

    size = [int(length) for length in parameters["GridSize"]]
    check_voxel_count(size)
    origin, spacing = np.array(parameters["GridOrigin"], float), np.array(parameters["GridSpacing"], float)
    grid = create_grid_from_itk(size, origin, spacing, _parse_direction(parameters, "GridDirection", ndim))
    grid = grid.get_subgrid(np.array([*parameters.get("GridIndex", [0] * ndim), 0][:3], int), grid.shape)
    coefficients = (displacement_matrix[:ndim, :ndim] @ values.reshape(ndim, -1)).reshape(ndim, *grid.shape[::-1])
    order = int(parameters.get("BSplineTransformSplineOrder", ["3"])[0])
    return ItkBSplineTransform(coefficients.swapaxes(1, 3), grid, order)


def _create_linear_transform(transform_type: str, values: np.ndarray, parameters: _Parameters, ndim: int) -> Transform:
    import SimpleITK as sitk

    if transform_type in ("TranslationTransform", "AffineTransform"):
        transform = getattr(sitk, transform_type)(ndim)
    elif transform_type in ("EulerTransform", "SimilarityTransform"):
        transform = getattr(sitk, transform_type.replace("Transform", f"{ndim}DTransform"))()
    else:
        raise InputError(f"this {transform_type} is not supported. Write it as a field with transformix -def all.")
    if transform_type != "TranslationTransform":
        centre = parameters.get("CenterOfRotationPoint") or parameters["ITKTransformFixedParameters"][:ndim]
        if len(centre) != ndim or not np.isfinite(np.array(centre, float)).all():
            raise InputError(f"the centre of rotation, {centre}, is not {ndim} finite numbers. Copy the file again.")
        transform.SetCenter([float(value) for value in centre])
    if parameters.get("ComputeZYX") == ["true"] and (transform_type, ndim) == ("EulerTransform", 3):
        transform.SetComputeZYX(True)
    if len(values) != (expected_count := transform.GetNumberOfParameters()):
        raise InputError(
            f"it has {len(values)} parameters, but a {transform_type} has {expected_count}. Copy it again."
        )
    transform.SetParameters(values.tolist())
    return itk.convert_simpleitk_transform(transform)


def _parse_direction(parameters: _Parameters, key: str, ndim: int) -> np.ndarray:
    # elastix writes a direction matrix column by column.
    return np.array(parameters[key], float).reshape(ndim, ndim).T if key in parameters else np.eye(ndim)


def _find_referenced_file(path: Path, name: str) -> Path:
    """Resolve `name`, which is relative to elastix's working directory. Results get moved, so search near `path`."""
    relative = Path(*PureWindowsPath(name).parts) if "\\" in name else Path(name)
    candidates = [relative] if relative.is_absolute() else [parent / relative for parent in path.absolute().parents]
    for candidate in (*candidates, path.parent / relative.name, relative):
        if candidate.is_file() and (candidate.resolve() != path.resolve() or relative.name == name):
            return candidate
    raise InputError(f"it needs '{name}', which is missing. Put that file in the same directory.")
