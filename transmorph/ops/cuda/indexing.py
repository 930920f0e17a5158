"""Device functions that several kernels share. Kernels name the sizes of the three spatial axes ni, nj and nk."""

from typing import TypeAlias

import triton
import triton.language as tl

# Triton's compiler rejects the objects that a `type` statement creates.
Pointer: TypeAlias = tl.tensor  # noqa: UP040
"""An address, or a block of addresses."""
Block: TypeAlias = tl.tensor  # noqa: UP040
"""One value per voxel of a program, or a scalar that broadcasts."""
Blocks: TypeAlias = tl.tuple  # noqa: UP040
"""A tuple of blocks, usually one per spatial axis."""


@triton.jit
def get_voxel_block(voxel_count: Block, BLOCK_SIZE: tl.constexpr) -> Blocks:
    """Find the voxels of this program, under `launch.launch_voxelwise`.

    Args:
        voxel_count: per image.
        BLOCK_SIZE: voxels per program.

    Returns:
        The image index (int64), the flat voxel indices (int32), and which of those are in the image.
    """
    block_count = (voxel_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    image = tl.program_id(0) // block_count
    index = (tl.program_id(0) - image * block_count) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return image.to(tl.int64), index, index < voxel_count


@triton.jit
def unravel_index(index: Block, nj: Block, nk: Block) -> Blocks:
    """Return the indices (i, j, k) of the non-negative flat `index`, for last axes of sizes `nj` and `nk`."""
    # Unsigned division takes fewer instructions.
    row = (index.to(tl.uint32) // nk.to(tl.uint32)).to(tl.int32)
    i = (row.to(tl.uint32) // nj.to(tl.uint32)).to(tl.int32)
    return i, row - i * nj, index - row * nk


@triton.jit
def clamp_value(value: Block, low: Block, high: Block) -> Block:
    """Return `value` clamped to [`low`, `high`]. As in `torch.clamp`, NaN propagates."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def clamp_index(index: Block, size: Block) -> Block:
    """Return `index` clamped to [0, `size` - 1]."""
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def is_in_range(index: Block, size: Block) -> Block:
    """Return whether `index` is in [0, `size` - 1]."""
    return (index >= 0) & (index < size)


@triton.jit
def _locate_on_axis(coordinate: Block, size: Block) -> Blocks:
    clamped = clamp_value(coordinate, 0.0, size - 1.0)
    lower = tl.maximum(tl.minimum(clamped.to(tl.int32), size - 2), 0)
    return lower, clamped - lower


@triton.jit
def locate_cell(x: Block, y: Block, z: Block, ni: Block, nj: Block, nk: Block) -> Blocks:
    """Find the trilinear interpolation cell of a position, which is first clamped to the volume.

    Args:
        x: the first coordinate, in voxels.
        y: the second coordinate.
        z: the third coordinate.
        ni: the size of the first axis.
        nj: the size of the second axis.
        nk: the size of the third axis.

    Returns:
        The flat index of the cell's first corner, which is valid even for NaN, and the three fractions beyond it.
    """
    i, fraction_i = _locate_on_axis(x, ni)
    j, fraction_j = _locate_on_axis(y, nj)
    k, fraction_k = _locate_on_axis(z, nk)
    return (i * nj + j) * nk + k, (fraction_i, fraction_j, fraction_k)


@triton.jit
def get_neighbor_strides(ni: Block, nj: Block, nk: Block) -> Blocks:
    """Return the offset to the next voxel along each axis of a volume (`ni`, `nj`, `nk`); 0 for an axis of size 1."""
    return tl.minimum(ni - 1, 1) * nj * nk, tl.minimum(nj - 1, 1) * nk, tl.minimum(nk - 1, 1)


@triton.jit
def get_corner(fractions: Blocks, strides: Blocks, CORNER: tl.constexpr) -> Blocks:
    """Select a corner of an interpolation cell.

    Args:
        fractions: from `locate_cell`.
        strides: from `get_neighbor_strides`.
        CORNER: from 0 to 7; bit n selects the upper neighbor along axis n.

    Returns:
        The corner's offset from the first corner, and its trilinear weight.
    """
    offset = (CORNER & 1) * strides[0] + (CORNER >> 1 & 1) * strides[1] + (CORNER >> 2) * strides[2]
    weight = fractions[0] if CORNER & 1 else 1 - fractions[0]
    weight *= fractions[1] if CORNER & 2 else 1 - fractions[1]
    weight *= fractions[2] if CORNER & 4 else 1 - fractions[2]
    return offset, weight


@triton.jit
def load_vector(field: Pointer, channel_stride: Block, mask: Block) -> Blocks:
    """Return three channels of `field` that lie `channel_stride` elements apart; 0 where `mask` is false."""
    stride = channel_stride.to(tl.int64)
    return tl.load(field, mask, 0.0), tl.load(field + stride, mask, 0.0), tl.load(field + 2 * stride, mask, 0.0)


@triton.jit
def store_vector(field: Pointer, vector: Blocks, channel_stride: Block, mask: Block) -> None:
    """Store `vector` in three channels of `field` that lie `channel_stride` elements apart, where `mask` is true."""
    for axis in tl.static_range(3):
        tl.store(field + axis * channel_stride.to(tl.int64), vector[axis], mask)


@triton.jit
def compute_dot(row: Pointer, stride: tl.constexpr, vector: Blocks) -> Block:
    """Return the dot product of `vector` with three scalars from `row` on that lie `stride` elements apart."""
    return tl.load(row) * vector[0] + tl.load(row + stride) * vector[1] + tl.load(row + 2 * stride) * vector[2]
