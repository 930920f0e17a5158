"""Warping, composition and integration of 2-D and 3-D displacement fields, in voxels along the array axes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from transmorph.errors import InputError
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.sample import SamplingGrid, sample_linear, sample_nearest
from transmorph.runtime.device import copy_to_device
from transmorph.runtime.precision import disable_autocast, upcast_to_float32


def view_as_volume(tensor: Tensor) -> Tensor:
    """View a 2-D image as a volume of one slice.

    Args:
        tensor: (B, C, H, W), or (B, C, I, J, K), which is returned unchanged.

    Returns:
        (B, C, 1, H, W), or `tensor`.
    """
    return tensor.unsqueeze(2) if tensor.ndim == 4 else tensor


def warp(moving: Tensor, displacement: Tensor, outside: float | None = None, interpolation: str = "linear") -> Tensor:
    """Sample `moving` at x + displacement(x).

    Args:
        moving: (B, C, *S), with two or three spatial axes.
        displacement: (B, len(S), *S), in voxels along the array axes.
        outside: the padding value, which linear interpolation blends in over one voxel (the TransMorph paper uses 0).
            None replicates the border.
        interpolation: `linear` returns at least float32, also under autocast; `nearest` keeps the dtype and values, as
            label maps require.

    Returns:
        The warped image (B, C, *S).
    """
    ndim = moving.ndim - 2
    if ndim not in (2, 3) or displacement.shape[1:] != (ndim, *moving.shape[2:]) or len(displacement) != len(moving):
        raise InputError(
            "warp expects moving (B, C, *S) with 2 or 3 spatial axes and displacement (B, len(S), *S), "
            f"but got {tuple(moving.shape)} and {tuple(displacement.shape)}."
        )
    if interpolation not in ("linear", "nearest"):
        raise InputError(f"Unknown interpolation {interpolation!r}. Use linear or nearest.")
    volume, displacement = view_as_volume(moving), upcast_to_float32(view_as_volume(displacement))
    shape = tuple(volume.shape[2:])
    if ndim == 2:
        displacement = functional.pad(displacement, (0, 0, 0, 0, 0, 0, 1, 0))
    if interpolation == "nearest":
        grids = (SamplingGrid(shape, displacement=field) for field in displacement.split(1))
        pairs = zip(volume.split(1), grids, strict=True)
        warped = torch.cat([sample_nearest(image, grid, outside) for image, grid in pairs])
    elif outside is None:
        warped = sample_linear(volume, SamplingGrid(shape, displacement=displacement))
    else:
        padded = functional.pad(upcast_to_float32(volume), (1,) * 6, value=outside)
        warped = sample_linear(padded, SamplingGrid(shape, displacement=displacement + 1))
    return warped.reshape(moving.shape)


def compose_displacements(displacement: Tensor, update: Tensor) -> Tensor:
    """Compose two displacement fields.

    Args:
        displacement: (B, len(S), *S) in voxels; it warps the image first.
        update: (B, len(S), *S) in voxels; it warps the result.

    Returns:
        update(x) + displacement(x + update(x)).
    """
    return warp(displacement, update) + update


def resize_displacement(displacement: Tensor, shape: Sequence[int]) -> Tensor:
    """Resample a displacement field to another resolution over the same extent.

    Args:
        displacement: (B, len(S), *S), in input voxels.
        shape: the output's spatial shape.

    Returns:
        (B, len(S), *shape), in output voxels.
    """
    if tuple(shape) == displacement.shape[2:]:
        return displacement
    ratios = [new / old for new, old in zip(shape, displacement.shape[2:], strict=True)]
    scale = copy_to_device(ratios, displacement.device, displacement.dtype)
    return resize_antialiased(displacement * scale.view(-1, *(1,) * len(shape)), shape)


def integrate(velocity: Tensor, steps: int = 7) -> Tensor:
    """Integrate a stationary velocity field over unit time by scaling and squaring.

    The negated velocity gives the inverse. Outside the grid the velocity is extrapolated with its mean Jacobian, so
    a rotation or a scaling is as accurate at the border as in the interior.

    Args:
        velocity: (B, len(S), *S), in voxels along the array axes.
        steps: the number of squarings; the velocity is first divided by 2**steps.

    Returns:
        The displacement (B, len(S), *S), in voxels.
    """
    field = upcast_to_float32(velocity) / 2**steps
    shape = field.shape[2:]
    indices = torch.meshgrid([torch.arange(length, device=field.device) for length in shape], indexing="ij")
    coordinates = torch.stack(indices).to(field)
    min_displacement = -coordinates
    max_displacement = torch.stack([length - 1 - x for length, x in zip(shape, coordinates, strict=True)])
    # The Jacobian at the border would be exact for linear fields too, but its noise grows exponentially.
    deltas = [(field.select(axis, -1) - field.select(axis, 0)).flatten(2).mean(2) for axis in range(2, field.ndim)]
    jacobian = torch.stack([delta / max(length - 1, 1) for delta, length in zip(deltas, shape, strict=True)], 2)
    with disable_autocast(field):
        for _ in range(steps):
            overshoot = field - field.clamp(min_displacement, max_displacement)
            composed = compose_displacements(field, field)
            field = torch.baddbmm(composed.flatten(2), jacobian, overshoot.flatten(2)).view(field.shape)
            jacobian = 2 * jacobian + jacobian @ jacobian
    return field
