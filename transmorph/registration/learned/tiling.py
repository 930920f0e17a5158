"""Tiled inference, for a pair that does not fit in memory at once."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_OVERLAP_VOXELS = 32  # Between neighbouring tiles.
_MARGIN_VOXELS = 8  # A tile has zero weight this close to an interior face, since correspondences may lie beyond it.
_MIN_TILE_LENGTH = 2 * _OVERLAP_VOXELS


@dataclass(frozen=True)
class Tiling:
    """Overlapping tiles of equal shape that cover an image.

    Attributes:
        shape: the spatial shape of the image.
        tile_counts: the number of tiles along each axis.
    """

    shape: tuple[int, ...]
    tile_counts: tuple[int, ...]

    @classmethod
    def from_constraint(cls, shape: Sequence[int], fits_in_memory: Callable[[tuple[int, ...]], bool]) -> Self:
        """Split the longest axis of the tiles until they fit, since cubic tiles have the lowest overlap overhead.

        Args:
            shape: the spatial shape of the image.
            fits_in_memory: whether a tile of a shape is small enough.

        Returns:
            The first tiling that fits, or the one with tiles of the minimum length if none does.
        """
        tiling = cls(tuple(shape), (1,) * len(shape))
        while not fits_in_memory(tiling.tile_shape) and max(tiling.tile_shape) > _MIN_TILE_LENGTH:
            tile_counts = list(tiling.tile_counts)
            tile_counts[tiling.tile_shape.index(max(tiling.tile_shape))] += 1
            tiling = cls(tiling.shape, tuple(tile_counts))
        return tiling

    def __len__(self) -> int:
        return math.prod(self.tile_counts)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The spatial shape of every tile."""
        axes = zip(self.shape, self.tile_counts, strict=True)
        return tuple(_OVERLAP_VOXELS - (_OVERLAP_VOXELS - length) // count for length, count in axes)

    @property
    def tile_slices(self) -> list[tuple[Any, ...]]:
        """The index of each tile in a tensor whose last axes are `shape`."""
        return [(..., *slices) for slices in itertools.product(*map(self._get_axis_slices, range(len(self.shape))))]

    def map_and_blend(self, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
        """Apply a function to each tile, and blend the outputs linearly across the overlaps.

        Args:
            function: maps `(tile_index, *tiles)` to a tensor (B, C, *tile_shape).
            *images: tensors (B, any channels, *shape).

        Returns:
            The blended output (B, C, *shape).
        """
        if len(self) == 1:
            return function(0, *images)
        output = None
        axis_weights = [self._compute_axis_weights(axis, images[0].device) for axis in range(len(self.shape))]
        tiles = zip(self.tile_slices, itertools.product(*axis_weights), strict=True)
        for tile_index, (region, weights) in enumerate(tiles):
            tile_output = function(tile_index, *(image[region].contiguous() for image in images))
            output = tile_output.new_zeros(*tile_output.shape[:2], *self.shape) if output is None else output
            output[region].addcmul_(tile_output, functools.reduce(torch.mul, weights))
            del tile_output  # Frees it before the next one is allocated.
        assert output is not None
        return output

    def _get_axis_slices(self, axis: int) -> list[slice]:
        length, count, tile_length = self.shape[axis], self.tile_counts[axis], self.tile_shape[axis]
        starts = [index * (length - tile_length) // max(count - 1, 1) for index in range(count)]
        return [slice(start, start + tile_length) for start in starts]

    def _compute_axis_weights(self, axis: int, device: torch.device) -> list[Tensor]:
        """Return each tile's blending weights along `axis`, which sum to 1 at every voxel."""
        spans, length = self._get_axis_slices(axis), self.shape[axis]
        positions = torch.arange(self.tile_shape[axis], device=device) + 0.5
        ramp = ((positions - _MARGIN_VOXELS) / (_OVERLAP_VOXELS - 2 * _MARGIN_VOXELS)).clamp(0, 1)
        weights = [ramp ** int(span.start > 0) * ramp.flip(0) ** int(span.stop < length) for span in spans]
        total, trailing_axes = ramp.new_zeros(length), [1] * (len(self.shape) - 1 - axis)
        for span, weight in zip(spans, weights, strict=True):
            total[span] += weight
        return [(weight / total[span]).view(-1, *trailing_axes) for span, weight in zip(spans, weights, strict=True)]
