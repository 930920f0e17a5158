"""Extraction of an image's native slices, oriented as in a view."""

import numpy as np
import torch

from transmorph.geometry.grid import apply_affine
from transmorph.geometry.image import Image
from transmorph.report.views import ReportView


class ViewSlicer:
    """Slices arrays of an image's shape in a view's orientation, without resampling.

    Args:
        image: the image.
        view: a view of the image's grid.
    """

    def __init__(self, image: Image, view: ReportView) -> None:
        self.view, self._image = view, image
        self._view_to_image = np.rint(image.grid.world_to_voxel @ view.grid.affine)
        permutation = self._view_to_image[:3, :3]
        self._order, self._flips = np.abs(permutation).argmax(0), tuple(np.flatnonzero(permutation.sum(0) < 0).tolist())
        self.slice_count = view.grid.shape[2]

    def extract_slice(self, volume: np.ndarray, index: int | slice) -> np.ndarray:
        """Extract a slice as a writable NumPy view.

        Args:
            volume: (I, J, K, ...), on the image's grid.
            index: the position along the view's slice axis.

        Returns:
            (height, width, ...).
        """
        return np.flip(np.moveaxis(volume, self._order, (0, 1, 2)), self._flips)[:, :, index].swapaxes(0, 1)

    def get_image_slice(self, index: int) -> np.ndarray:
        """Extract a slice of the image.

        Args:
            index: the position along the view's slice axis.

        Returns:
            (height, width, channels), in the image's dtype.
        """
        return self.extract_slice(self._image.data.detach().cpu().movedim(0, 3).numpy(), index)

    def render_slice(self, index: int, step: int = 1) -> np.ndarray:
        """Window a slice to the image's intensity range. Channels other than colours are averaged.

        Args:
            index: the position along the view's slice axis.
            step: the subsampling stride, in voxels.

        Returns:
            uint8 (height, width, 3).
        """
        image, values = self._image, self.get_image_slice(index)[::step, ::step]
        if image.colour and image.data.dtype == torch.uint8:
            return values
        low, high = np.array([statistics[:2] for statistics in image.intensity_statistics], np.float32).T
        if image.colour:
            low, high = low.min(), high.max()
        normalized = np.nan_to_num((values - low) / np.where(high > low, high - low, 1)).clip(0, 1)
        return (255 * (normalized if image.colour else normalized.mean(2, keepdims=True).repeat(3, 2))).astype(np.uint8)

    def format_title(self, index: int) -> str:
        """Format the title of a slice.

        Args:
            index: the position along the view's slice axis.

        Returns:
            The view's name and the slice's index in the image, or "" for a 2-D image.
        """
        native_index = int(apply_affine(self._view_to_image, (0, 0, index))[self._order[2]])
        return f"{self.view.name} {'xyz'[self._order[2]]} = {native_index}" if self.slice_count > 1 else ""
