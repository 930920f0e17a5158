"""transform.h5: an ITK composite transform, with an extra group for the format version and the image grids."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform, compose_transforms
from transmorph.io.coordinates import (
    PlanarGrid,
    RasterGrid,
    create_grid_from_itk,
    embed_affine,
    get_itk_geometry,
    is_sheared,
    orthogonalize_grid,
    swap_ras_lps,
)
from transmorph.io.images.lazy import check_voxel_count
from transmorph.io.transforms.itk_fields import convert_field_from_itk, convert_field_to_itk
from transmorph.io.versions import check_version

FORMAT_VERSION = 1
_METADATA_GROUP = "TransMorph"
_COMPONENT_TYPES = ("AffineTransform", "DisplacementFieldTransform")
_DATASET_NAMES = {"TransformFixedParameters", "TransformParameters"}
_GRID_CLASSES = {"volume": Grid, "plane": PlanarGrid, "picture": RasterGrid}


def write_hdf5_transform(transform: Transform, path: Path, ndim: int, fixed: Grid | None, moving: Grid | None) -> None:
    """Write a transform as an ITK composite of affine transforms and displacement fields.

    Args:
        transform: the transform from fixed to moving world coordinates.
        path: the output file.
        ndim: the dimension of the ITK transform, 2 or 3.
        fixed: the fixed grid to record, if known.
        moving: the moving grid to record, if known.
    """
    import h5py

    components = compose_transforms(map(_remove_shear, transform.components)).components
    # With a Python file object, a full disk raises OSError, and HDF5 takes no lock, which network drives reject.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:

        def add_group(index: int, transform_type: str) -> h5py.Group:
            group = file.create_group(f"TransformGroup/{index}")
            type_name = f"{transform_type}_double_{ndim}_{ndim}"
            group.create_dataset("TransformType", data=[type_name], dtype=h5py.string_dtype("ascii"))
            return group

        add_group(0, "CompositeTransform")
        # ITK applies the components of a composite in reverse order.
        for index, component in enumerate(reversed(components), 1):
            if isinstance(component, Affine):
                group, matrix = add_group(index, "AffineTransform"), swap_ras_lps(component.matrix)
                fixed_parameters, parameters = np.zeros(ndim), np.append(matrix[:ndim, :ndim], matrix[:ndim, 3])
            else:
                group = add_group(index, "DisplacementFieldTransform")
                field_grid, vectors = convert_field_to_itk(component, ndim)
                origin, spacing, direction = get_itk_geometry(field_grid, ndim)
                fixed_parameters = np.r_[field_grid.shape[:ndim], origin, spacing, direction.ravel()]
                parameters = vectors.ravel()
            group["TransformFixedParameters"], group["TransformParameters"] = fixed_parameters, parameters

        metadata = file.create_group(_METADATA_GROUP)
        metadata.attrs["format_version"] = FORMAT_VERSION
        for role, grid in (("fixed", fixed), ("moving", moving)):
            if grid is not None:
                metadata[f"{role}/shape"], metadata[f"{role}/affine"] = grid.shape, grid.affine
                metadata[role].attrs["kind"] = next(name for name in _GRID_CLASSES if type(grid) is _GRID_CLASSES[name])
                if not grid.has_orientation:
                    metadata[role].attrs["has_orientation"] = 0


def _remove_shear(component: Affine | DisplacementFieldTransform) -> Transform:
    """Rewrite a field on a sheared grid as affine, field on an orthogonal grid, affine, which all readers accept."""
    if isinstance(component, Affine) or not is_sheared(component.grid):
        return component
    grid = component.grid
    axes = orthogonalize_grid(grid).affine[:3, :3]
    orthogonal_grid = Grid(grid.shape, create_affine_matrix(axes, grid.affine[:3, 3]))
    to_orthogonal = Affine(orthogonal_grid.affine @ grid.world_to_voxel)
    field = DisplacementFieldTransform.from_displacement(component.shift_on(grid), orthogonal_grid)
    return compose_transforms((to_orthogonal, field, to_orthogonal.inverse()))


def read_hdf5_transform(path: Path) -> Transform | None:
    """Read a composite of affine transforms and displacement fields, as this package and ANTs write.

    This uses less memory than ITK, which holds several float64 copies of a field.

    Args:
        path: the HDF5 file.

    Returns:
        The transform, or None if the file holds any other type of transform.
    """
    with _open_hdf5(path) as file:
        groups = [file[f"TransformGroup/{index}"] for index in range(len(file["TransformGroup"]))]
        type_names = [group["TransformType"][0].decode().split("_") for group in groups]
        entries = [(group, name[0], int(name[-1])) for group, name in zip(groups, type_names, strict=True)]
        for group, transform_type, ndim in entries:
            for dataset in group.values():
                check_voxel_count((dataset.size // ndim + 1,))
            has_grid = transform_type in ("DisplacementFieldTransform", "BSplineTransform")
            if has_grid and "TransformFixedParameters" in group:
                check_voxel_count(group["TransformFixedParameters"][:ndim].astype(int).tolist())
        is_supported = all(name in _COMPONENT_TYPES and set(group) >= _DATASET_NAMES for group, name, _ in entries[1:])
        if type_names[0][0] != "CompositeTransform" or not is_supported:
            return None
        return compose_transforms(_read_component(*entry) for entry in reversed(entries[1:]))


def _read_component(group: Any, transform_type: str, ndim: int) -> Transform:
    fixed_parameters = group["TransformFixedParameters"][()].astype(np.float64)
    parameters = group["TransformParameters"]
    if transform_type == "AffineTransform":  # The fixed parameters are the centre of rotation.
        matrix = np.reshape(parameters[: ndim * ndim], (ndim, ndim))
        offset = parameters[ndim * ndim :] + (fixed_parameters - matrix @ fixed_parameters)
        return Affine(swap_ras_lps(embed_affine(matrix, offset)))
    size, origin, spacing, direction = np.split(fixed_parameters, (ndim, 2 * ndim, 3 * ndim))
    grid = create_grid_from_itk(size.astype(int).tolist(), origin, spacing, direction)
    vectors = parameters.astype(np.float32)[()].reshape(*grid.shape[::-1], ndim)
    return convert_field_from_itk(vectors.transpose(2, 1, 0, 3), grid)


def read_ndim(path: Path) -> int:
    """Read the dimension of a transform.

    Args:
        path: the HDF5 file.

    Returns:
        2 or 3.
    """
    with _open_hdf5(path) as file:
        return int(file["TransformGroup/0/TransformType"][0].decode().split("_")[-1])


def read_grids(path: Path) -> tuple[Grid, Grid] | None:
    """Read the image grids from the metadata group.

    Args:
        path: the HDF5 file.

    Returns:
        The fixed and the moving grid, or None unless both are recorded.
    """
    with _open_hdf5(path) as file:
        if _METADATA_GROUP not in file or not {"fixed", "moving"} <= set(file[_METADATA_GROUP]):
            return None
        fixed, moving = (
            _GRID_CLASSES[group.attrs["kind"]](
                tuple(group["shape"]), group["affine"][()], bool(group.attrs.get("has_orientation", 1))
            )
            for group in (file[_METADATA_GROUP]["fixed"], file[_METADATA_GROUP]["moving"])
        )
        return fixed, moving


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        if _METADATA_GROUP in file:
            check_version(path, file[_METADATA_GROUP].attrs, FORMAT_VERSION)
        yield file
