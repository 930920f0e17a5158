"""Learn2Reg displacement fields: at each fixed voxel, the moving voxel index minus the fixed voxel index."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform
from transmorph.io.errors import PathName, require_file, wrap_read_errors
from transmorph.io.images import open_image
from transmorph.io.images.nifti import write_nifti
from transmorph.io.suffixes import get_image_suffix

VOXEL_FIELD_SUFFIXES = (".nii.gz", ".npz")
"""The formats that the challenge accepts."""


def compute_index_displacement(transform: Transform, fixed: Grid, moving: Grid) -> Tensor:
    """Sample a transform as a Learn2Reg displacement field.

    Args:
        transform: the transform from fixed to moving world coordinates.
        fixed: the fixed grid.
        moving: the moving grid.

    Returns:
        (1, 3, *fixed.shape), in voxels, on the CPU.
    """
    order = fixed.memory_order
    positions = transform.map_positions(fixed.permute_axes(order).positions).apply_affine(moving.world_to_voxel)
    assert positions.matrix is not None
    # Without rounding, an error of 1e-16 would map the first slice outside the image under the identity transform.
    matrix = (positions.matrix - np.eye(4)[:, [*order, 3]]).round(10)
    device = torch.device("cpu") if positions.displacement is None else positions.displacement.device
    displacement = positions._replace(matrix=matrix).to_coordinates(device)
    return Image.from_packed(displacement.cpu(), fixed).data[None]


def is_voxel_field_candidate(path: Path) -> bool:
    """Test whether a file can be a Learn2Reg displacement field.

    Args:
        path: an existing file.

    Returns:
        True for an .npz file, or an image whose header does not declare ITK vectors.
    """
    return path.suffix.lower() == ".npz" or (bool(get_image_suffix(path)) and open_image(path).vector_space is None)


def read_index_displacement(path: PathName, fixed: Grid) -> Tensor:
    """Read the values of a Learn2Reg displacement field. As in the challenge, the header's geometry is ignored.

    Args:
        path: an .npz or image file of shape (*fixed.shape, 3).
        fixed: the fixed grid.

    Returns:
        (1, 3, *fixed.shape), float32, in voxels.
    """
    with wrap_read_errors(path, "a Learn2Reg displacement"):
        file = require_file(path)
        if not is_voxel_field_candidate(file):
            raise InputError("this is an ITK field or not a field, rather than Learn2Reg's. Omit the format.")
        if file.suffix.lower() == ".npz":
            with np.load(file) as arrays:
                values = arrays["arr_0"]
        else:
            values = open_image(file).read_array()
        if values.shape != (*fixed.shape, 3):
            raise InputError(
                f"its shape is {values.shape}, but a displacement of this fixed image has {(*fixed.shape, 3)}. "
                "Give one at full size, with the components last."
            )
        if not np.isfinite(values).all():
            raise InputError("the displacement contains values that are not finite. Compute it again.")
        return Image.from_array(values, fixed.affine).data[None].float()


def read_voxel_field(path: Path, fixed: Grid | None, moving: Grid | None) -> Transform:
    """Read a Learn2Reg displacement field as a transform.

    Args:
        path: an .npz or image file.
        fixed: the fixed grid. None raises `InputError`.
        moving: the moving grid. None raises `InputError`.

    Returns:
        The transform from fixed to moving world coordinates.
    """
    fixed, moving = _require_grids(fixed, moving)
    field = DisplacementFieldTransform.from_displacement(read_index_displacement(path, fixed), fixed)
    return field if fixed.matches(moving) else field.then(Affine(moving.affine @ fixed.world_to_voxel))


def write_voxel_field(transform: Transform, path: Path, fixed: Grid | None, moving: Grid | None) -> None:
    """Write a transform as a float32 Learn2Reg displacement field, (I, J, K, 3). The write is not atomic.

    Args:
        transform: the transform from fixed to moving world coordinates.
        path: a NIfTI file.
        fixed: the fixed grid. None raises `InputError`.
        moving: the moving grid. None raises `InputError`.
    """
    if get_image_suffix(path) not in (".nii", ".nii.gz"):
        raise InputError("a Learn2Reg displacement is a NIfTI file. End the name in .nii.gz.")
    fixed, moving = _require_grids(fixed, moving)
    write_nifti(path, fixed, compute_index_displacement(transform, fixed, moving)[0].numpy(), 3)


def _require_grids(fixed: Grid | None, moving: Grid | None) -> tuple[Grid, Grid]:
    if fixed is None or moving is None:
        raise InputError("a Learn2Reg displacement depends on both images' grids. Name the fixed and the moving image.")
    return fixed, moving
