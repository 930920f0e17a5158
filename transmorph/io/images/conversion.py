"""Conversion from and to the in-memory images of SimpleITK, MONAI and nibabel."""

import sys
from typing import Any

import numpy as np
import torch

from transmorph.errors import InputError, require_monai
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.io.coordinates import RAS_TO_LPS, PlanarGrid, embed_affine, get_itk_ndim
from transmorph.io.images import metaimage, nifti
from transmorph.io.images.lazy import LazyImage, check_voxel_count, is_colour_type, to_storable_array


def is_simpleitk_image(source: object) -> bool:
    """Test whether `source` is a `SimpleITK.Image`, without importing SimpleITK."""
    return isinstance(source, getattr(sys.modules.get("SimpleITK"), "Image", ()))


def is_meta_tensor(source: object) -> bool:
    """Test whether `source` is a `monai.data.MetaTensor`, without importing MONAI."""
    return isinstance(source, getattr(sys.modules.get("monai.data"), "MetaTensor", ()))


def open_meta_tensor(tensor: Any) -> LazyImage:
    """Wrap a MONAI `MetaTensor`.

    Args:
        tensor: one image: channel-first, or in the layout that `LoadImage` returns.

    Returns:
        The image, on the grid of the tensor's current affine.
    """
    if tensor.is_batch or not 2 <= tensor.ndim <= 4 or tensor.affine.ndim != 2:
        raise InputError(
            f"the MetaTensor of shape {tuple(tensor.shape)} is not one 2-D or 3-D image. "
            "Split a batch with monai.data.decollate_batch."
        )
    if tensor.pending_operations:
        raise InputError("the MetaTensor has pending lazy transforms. Apply monai.transforms.ApplyPending first.")
    check_voxel_count(tensor.shape)
    affine, channel_axis = tensor.affine.double().cpu().numpy(), _find_channel_axis(tensor)
    data = tensor.as_tensor()
    data = data[None] if channel_axis is None else data.movedim(channel_axis, 0)
    if len(affine) == 3:
        affine = embed_affine(affine[:2, :2], affine[:2, 2])
    if tensor.meta.get("space") == "LPS":
        affine = RAS_TO_LPS @ affine
    is_planar = data.ndim == 3 and not affine[2, [0, 1, 3]].any()
    grid = (PlanarGrid if is_planar else Grid)((*data.shape[1:], 1)[:3], affine)
    values = to_storable_array(Image(data.reshape(-1, *grid.shape), grid))
    return LazyImage(grid, len(data), lambda: values, is_colour=is_colour_type(values.dtype, len(data)))


def _find_channel_axis(tensor: Any) -> int | None:
    """Infer the layout, which a `MetaTensor` does not record: `EnsureChannelFirst` leaves the metadata unchanged."""
    shape = tuple(tensor.shape)
    file_shape = tuple(np.ravel(tensor.meta.get("spatial_shape", ())).tolist())
    if len(shape) == 2 or (len(shape) == 3 and shape == file_shape):
        return None
    if shape[:-1] == file_shape and shape[1:] != file_shape and not tensor.applied_operations:
        return -1
    is_planar = len(file_shape) == 2 or len(tensor.affine) == 3 or shape[0] == 1
    return 0 if len(shape) == 4 or is_planar else None


def convert_to_monai(image: Image) -> Any:
    """Implement `Image.to_monai` for `image`."""
    require_monai()
    from monai.data import MetaTensor

    data = image.data[..., 0] if get_itk_ndim(image.grid) == 2 else image.data
    metadata = {"spatial_shape": np.array(data.shape[1:]), "original_channel_dim": 0}
    return MetaTensor(data.clone(), affine=torch.tensor(image.grid.affine), meta=metadata)


def convert_to_simpleitk(image: Image) -> Any:
    """Implement `Image.to_simpleitk` for `image`."""
    as_vectors = len(image.data) > 1 and image.time_step is None
    return metaimage.create_simpleitk_image(image.grid, to_storable_array(image), image.time_step, as_vectors)


def convert_to_nibabel(image: Image) -> Any:
    """Implement `Image.to_nibabel` for `image`."""
    return nifti.create_nibabel_image(image.grid, to_storable_array(image), image.time_step)
