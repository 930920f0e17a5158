"""SPM's deformation fields, y_*.nii and iy_*.nii: images of absolute RAS coordinates in mm."""

from pathlib import Path

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.images import open_image
from transmorph.io.suffixes import get_image_suffix
from transmorph.io.transforms.itk_fields import convert_field_from_itk

_DESCRIPTION_BY_PREFIX = {"y": b"Deformation", "iy": b"Inverse Deformation"}


def is_spm_deformation(path: Path) -> bool:
    """Test whether a file is one of SPM's deformation fields, which may have the same intent code as ITK's.

    Args:
        path: an image file.

    Returns:
        True for the intent name `Mapping`, and for the fields of SPM's segmentation, which have no intent.
    """
    if not get_image_suffix(path).startswith((".nii", ".hdr", ".img")):
        return False

    import nibabel

    header = nibabel.load(path).header
    if not isinstance(header, nibabel.Nifti1Header):
        return False
    has_description = header["descrip"].item() == _DESCRIPTION_BY_PREFIX.get(path.name.partition("_")[0])
    return header["intent_name"].item() == b"Mapping" or (has_description and not header["intent_code"])


def read_spm_deformation(path: Path) -> DisplacementFieldTransform:
    """Read a deformation field.

    Args:
        path: a NIfTI file on the fixed grid, whose voxels hold positions in the moving world.

    Returns:
        The transform from fixed to moving world coordinates.
    """
    lazy_image = open_image(path)
    if lazy_image.channel_count != 3:
        raise InputError(f"an SPM deformation has 3 values per voxel, not {lazy_image.channel_count}. Check the path.")
    grid, vectors = lazy_image.grid, np.array(lazy_image.read_array(), np.float32)
    if undefined_count := np.count_nonzero(~np.isfinite(vectors).all(axis=3)):
        raise InputError(
            f"this SPM deformation is undefined at {undefined_count} voxels, as an inverted one can be. "
            "Use the forward deformation and invert it here."
        )
    indices = np.moveaxis(np.indices((*grid.shape[:2], 1)), 0, -1)[:, :, 0]
    for slice_index in range(grid.shape[2]):  # By slice, to bound the float64 temporaries.
        vectors[:, :, slice_index] -= apply_affine(grid.affine, np.add(indices, (0, 0, slice_index)))
    return convert_field_from_itk(vectors, grid, "RAS")
