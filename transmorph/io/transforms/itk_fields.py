"""ITK displacement fields: images of LPS vectors in mm."""

from pathlib import Path

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import DisplacementFieldTransform, Transform
from transmorph.io.coordinates import LPS_SIGNS, PlanarGrid, get_planar_axis_order, orthogonalize_grid
from transmorph.io.images import open_image, write_vector_image
from transmorph.ops.sample import apply_matrix


def convert_field_from_itk(vectors: np.ndarray, grid: Grid, vector_space: str = "LPS") -> DisplacementFieldTransform:
    """Create a transform from the vectors of an ITK displacement field.

    Args:
        vectors: (I, J, K, 2 or 3), in mm.
        grid: the field's grid.
        vector_space: LPS or RAS.

    Returns:
        The transform, with float32 RAS vectors.
    """
    packed = np.zeros((3, *grid.shape[::-1]), np.float32)
    for axis in range(vectors.shape[3]):
        np.multiply(vectors[..., axis].T, np.float32(LPS_SIGNS[axis] if vector_space == "LPS" else 1), out=packed[axis])
    if not np.isfinite(packed.sum()):
        raise InputError("the displacement field contains values that are not finite. Compute it again.")
    return DisplacementFieldTransform(Image(torch.from_numpy(packed).permute(0, 3, 2, 1), grid))


def convert_field_to_itk(field: DisplacementFieldTransform, ndim: int) -> tuple[Grid, np.ndarray]:
    """Convert a displacement field to ITK's layout.

    Args:
        field: the transform.
        ndim: the dimension of the ITK field, 2 or 3.

    Returns:
        The grid, with the singleton axis last in 2-D, and the vectors (K, J, I, ndim) in LPS mm.
    """
    order = [0, 1, 2] if ndim == 3 else get_planar_axis_order(field.grid)
    grid, data = field.grid.permute_axes(order), field.vectors.data.detach().cpu().numpy()
    vectors = np.empty((*grid.shape[::-1], ndim), np.float32)
    for axis in range(ndim):
        np.multiply(data[axis].transpose(order[::-1]), np.float32(LPS_SIGNS[axis]), out=vectors[..., axis])
    return grid, vectors


def read_itk_field(path: Path, assume_itk: bool = False) -> DisplacementFieldTransform:
    """Read a displacement field from an image file.

    Args:
        path: a NIfTI, NRRD or MetaImage file.
        assume_itk: read the channels as LPS mm even if the header does not declare them as vectors.

    Returns:
        The transform from fixed to moving world coordinates.
    """
    lazy_image = open_image(path)
    ndim = 2 if lazy_image.channel_count == 2 and lazy_image.grid.shape[2] == 1 else 3
    if lazy_image.channel_count != ndim or lazy_image.is_colour:
        raise InputError("this is an image, not a displacement field, which has a vector per voxel. Check the path.")
    if lazy_image.vector_space is None and not assume_itk:
        # FSL, NiftyReg and VoxelMorph all write such files, each in a different coordinate system.
        raise InputError(
            "the header does not mark these as ITK's displacement vectors, so their axes and units are unknown. "
            "If they are LPS mm, give the format itk, and if they are voxels as in Learn2Reg, learn2reg; "
            "if neither, convert the field with the program that wrote it."
        )
    grid = lazy_image.grid
    if ndim == 2:  # ITK reads only the first two rows of a 2-D header.
        affine = np.eye(4)
        affine[:2, [0, 1, 3]] = grid.affine[:2, [0, 1, 3]]
        grid = PlanarGrid(grid.shape, affine)
    return convert_field_from_itk(lazy_image.read_array(), grid, lazy_image.vector_space or "LPS")


def write_itk_field(transform: Transform, path: Path, ndim: int, fixed: Grid | None) -> None:
    """Write a transform as one displacement field.

    Args:
        transform: the transform from fixed to moving world coordinates.
        path: a NIfTI, NRRD or MetaImage file.
        ndim: the dimension of the ITK field, 2 or 3.
        fixed: the grid on which to sample it. Optional if `transform` is a displacement field.
    """
    if fixed is None:
        if not isinstance(transform, DisplacementFieldTransform):
            raise InputError("a displacement field is written on the fixed image's grid. Name the fixed image.")
        fixed = transform.grid if ndim == 3 else PlanarGrid(transform.grid.shape, transform.grid.affine)
    if ".nii" in path.name.lower():
        fixed = orthogonalize_grid(fixed)  # ITK rejects a sheared NIfTI file.
        if ndim == 3 and fixed.shape[2] == 1:  # ITK would read a single slice of vectors as a 2-D image.
            fixed = fixed.resized((*fixed.shape[:2], 2))
    grid = fixed.permute_axes(fixed.memory_order)
    vectors = apply_matrix((LPS_SIGNS[:, None] * grid.affine[:3, :3]), transform.shift_on(grid))
    write_vector_image(Image.from_packed(vectors[:, :ndim], fixed), path)
