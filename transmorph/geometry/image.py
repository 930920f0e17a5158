"""Images: tensors with a grid in world coordinates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.intensity import IntensityStatistics, compute_intensity_statistics
from transmorph.ops.sample import SamplingGrid, sample_linear, sample_nearest
from transmorph.runtime.device import is_gpu

# Programs mark missing voxels with values near the limit of a dtype, such as -1.8e308, -3.4e38 or 9.97e36.
_MIN_FILL_MAGNITUDE = 1e30


@dataclass(frozen=True, eq=False)
class Image:
    """A 2-D or 3-D image in world coordinates.

    Attributes:
        data: (channels, *grid.shape), of any dtype.
        grid: the voxel grid.
        name: identifies the image in messages; usually its file name.
        time_step: the interval between the channels of a time series, in seconds.
        colour: whether the channels are red, green and blue.
    """

    data: Tensor
    grid: Grid
    name: str = "image"
    time_step: float | None = None
    colour: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.data, Tensor):
            raise InputError(f"{self.name}: data is {type(self.data).__name__}, not a tensor. Use Image.from_array.")
        if (shape := tuple(self.data.shape))[1:] != self.grid.shape:
            raise InputError(f"{self.name}: expected data (channels, *{self.grid.shape}), got {shape}.")

    @classmethod
    def from_array(cls, array: ArrayLike, affine: ArrayLike, name: str = "image") -> "Image":
        """Create an image from an array in nibabel's layout.

        Args:
            array: (I, J), (I, J, K) or (I, J, K, channels).
            affine: the (4, 4) voxel-to-world matrix (RAS, mm).
            name: identifies the image in messages.

        Returns:
            The image, which shares the array's memory where possible. Fill values beyond 1e30 in magnitude become NaN.
        """
        values = np.asarray(array)
        if values.dtype.kind == "c":
            raise InputError(f"{name}: the voxels are complex numbers ({values.dtype}). Save their magnitude instead.")
        if values.ndim not in (2, 3, 4) or values.dtype.kind not in "biuf":
            raise InputError(f"{name}: expected real numbers with 2 to 4 axes, got {values.dtype} {values.shape}.")
        if not values.flags.writeable or not values.dtype.isnative or min(values.strides) < 0:
            values = values.astype(values.dtype.newbyteorder("="))
        if values.dtype.kind == "f" and values.itemsize > 2 and values.size:
            low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
            if max(-low, high) > _MIN_FILL_MAGNITUDE:
                values = np.where(np.isfinite(values) & (np.abs(values) > _MIN_FILL_MAGNITUDE), np.nan, values)
        values = values.reshape(*values.shape, *(1,) * (4 - values.ndim))
        return cls(torch.from_numpy(values).movedim(3, 0), Grid(values.shape[:3], np.asarray(affine)), name)

    @classmethod
    def from_packed(cls, volume: Tensor, grid: Grid, name: str = "image") -> "Image":
        """Create an image from a volume in the layout of `to_packed`.

        Args:
            volume: (1, channels, ...), with its spatial axes in `grid.memory_order`.
            grid: the grid of the result.
            name: identifies the image in messages.

        Returns:
            The image, which shares the volume's memory.
        """
        return cls(volume[0].permute(0, *(1 + np.argsort(grid.memory_order)).tolist()), grid, name)

    def numpy(self) -> np.ndarray:
        """Convert the data to a NumPy array in nibabel's layout.

        Returns:
            (I, J, K), or (I, J, K, channels) if there are several channels.
        """
        return self.data.detach().cpu().movedim(0, 3).squeeze(3).numpy()

    def to_nibabel(self) -> Any:
        """Copy the image to nibabel.

        Returns:
            A NIfTI image, with any channels along the fourth axis.
        """
        from transmorph.io.images.conversion import convert_to_nibabel

        return convert_to_nibabel(self)

    def to_simpleitk(self) -> Any:
        """Copy the image to SimpleITK.

        Returns:
            A `SimpleITK.Image` in LPS mm. Channels become vector pixels, and a time series becomes 4-D.
        """
        from transmorph.io.images.conversion import convert_to_simpleitk

        return convert_to_simpleitk(self)

    def to_monai(self) -> Any:
        """Copy the image to MONAI, which needs the extra `monai`.

        Returns:
            A channel-first `MetaTensor` with the RAS affine, on the same device.
        """
        from transmorph.io.images.conversion import convert_to_monai

        return convert_to_monai(self)

    def to_packed(self) -> tuple[Tensor, Grid]:
        """Convert the data to the layout that the kernels use.

        Returns:
            A contiguous (1, channels, ...) volume with its spatial axes in `grid.memory_order`, and its grid.
        """
        order = self.grid.memory_order
        return self.data.permute(0, *(1 + axis for axis in order)).contiguous()[None], self.grid.permute_axes(order)

    def to(self, device: torch.device) -> "Image":
        """Return the image with its data on `device`."""
        image = replace(self, data=self.data.to(device, non_blocking=is_gpu(torch.device(device))))
        if "intensity_statistics" in vars(self):  # On a GPU, computing them again would take several synchronizations.
            vars(image)["intensity_statistics"] = self.intensity_statistics
        return image

    @cached_property
    def intensity_statistics(self) -> list[IntensityStatistics]:
        """The robust intensity range and the background of each channel."""
        return [compute_intensity_statistics(channel) for channel in self.to_packed()[0][0].detach()]

    def sample_at(self, positions: SamplingGrid, fill_value: float | None = None, nearest: bool = False) -> Tensor:
        """Interpolate the image.

        Args:
            positions: in world coordinates.
            fill_value: the value outside the image; None replicates the border.
            nearest: whether to use nearest-neighbour interpolation, which keeps the dtype, instead of linear.

        Returns:
            (1, channels, *positions.shape).
        """
        volume, grid = self.to_packed()
        positions = positions.apply_affine(grid.world_to_voxel)
        if positions.displacement is not None:
            positions = positions._replace(displacement=positions.displacement.to(volume.device))
        if nearest:
            return sample_nearest(volume, positions, fill_value)
        return sample_linear(volume.float(), positions, fill_value)

    def __repr__(self) -> str:
        return f"Image({self.name}: {len(self.data)} x {self.data.dtype} on {self.grid})"
