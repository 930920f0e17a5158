"""The lazily loaded image that every reader returns, and header validation."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import DTypeLike

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image

MAX_VOXELS = 2**31


def check_voxel_count(shape: Sequence[int]) -> None:
    """Reject an empty or oversized image before any memory is allocated for it.

    Args:
        shape: the axis lengths from a file's header.
    """
    size_text = " x ".join(str(length) for length in shape)
    if min(shape, default=0) < 1:
        raise InputError(f"the header gives a size of {size_text or 0}, so there are no voxels. Export the file again.")
    if math.prod(int(length) for length in shape) > MAX_VOXELS:
        raise InputError(
            f"the header claims {size_text} voxels, more than the limit of 2^31. "
            "Crop or downsample the image; if it is not that large, the header is corrupt."
        )


def is_colour_type(dtype: DTypeLike | None, component_count: int) -> bool:
    """Test whether vector pixels are RGB colours. ITK stores colours like displacements, but those are signed.

    Args:
        dtype: the component type, or None if it is unknown.
        component_count: the number of components per pixel.

    Returns:
        True for three unsigned 8-bit or 16-bit components.
    """
    return component_count == 3 and dtype is not None and np.dtype(dtype).str[1:] in ("u1", "u2")


def to_storable_array(image: Image) -> np.ndarray:
    """Return the (I, J, K, channels) values of `image`, in a dtype that file formats support."""
    file_dtypes = {torch.bool: torch.uint8, torch.float16: torch.float32, torch.bfloat16: torch.float32}
    return image.data.detach().to("cpu", file_dtypes.get(image.data.dtype, image.data.dtype)).movedim(0, 3).numpy()


@dataclass(frozen=True)
class LazyImage:
    """An image whose header has been read, and whose voxel data is loaded on demand.

    Attributes:
        grid: the shape and the voxel-to-world matrix, in RAS mm.
        channel_count: the number of frames, colour components or vector components.
        loader: loads an array that reshapes to (*grid.shape, channel_count).
        frame_loader: loads one channel at a time, if the format supports it.
        time_step: the interval between frames in seconds, or None.
        is_colour: whether the channels are RGB.
        vector_space: "LPS" or "RAS" if the header declares the channels to be vector components.
        palette_index_loader: loads the palette indices of an indexed-colour image.
    """

    grid: Grid
    channel_count: int
    loader: Callable[[], np.ndarray]
    frame_loader: Callable[[], Iterator[np.ndarray]] | None = None
    time_step: float | None = None
    is_colour: bool = False
    vector_space: str | None = None
    palette_index_loader: Callable[[], np.ndarray] | None = None

    def __post_init__(self) -> None:
        check_voxel_count(self.grid.shape + (self.channel_count,) * (self.channel_count != 1))

    def read_array(self) -> np.ndarray:
        """Load all voxel data.

        Returns:
            An array (I, J, K, channels).
        """
        return self.loader().reshape(*self.grid.shape, self.channel_count)

    def iter_frames(self) -> Iterator[np.ndarray]:
        """Load the channels one at a time.

        Returns:
            An iterator of (I, J, K) arrays.
        """
        return self.frame_loader() if self.frame_loader else iter(np.moveaxis(self.read_array(), 3, 0))
