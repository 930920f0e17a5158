"""Patch distances within an image, as used by self-similarity descriptors (MIND-SSC)."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from transmorph.ops import cuda
from transmorph.ops.filter import apply_separable_filter, compute_box_mean
from transmorph.ops.kernels import allocate_buffer, can_use_kernels, can_use_triton


def compute_patch_distances(image: Tensor, dilation: int, radius: int) -> Tensor:
    """Compute the mean squared difference between the patches at each pair of perpendicular neighbours of a voxel.

    Args:
        image: (B, C, I, J, K). Its border is replicated.
        dilation: the distance of the neighbours, in voxels.
        radius: the patch radius, in voxels.

    Returns:
        (B * C, P, I, J, K), where P is 12 in 3-D and 4 in 2-D.
    """
    shape, squares = image.shape[2:], _compute_neighbor_differences(image, dilation)
    if not radius:
        return squares
    if not squares.requires_grad:
        return compute_box_mean(squares, (radius,) * 3)
    # The same box mean by explicit padding, because only the zero-padded filter has a fast backward pass.
    squares = functional.pad(squares, _compute_padding(shape, radius), mode="replicate")
    means = apply_separable_filter(squares, [(1 / (2 * radius + 1),) * (radius + 1)] * 3, "zeros")
    return functional.pad(means, _compute_padding(shape, -radius))


def _compute_neighbor_differences(image: Tensor, dilation: int) -> Tensor:
    if can_use_triton(image):
        return cuda.patches.compute_neighbor_differences(image, dilation)
    shape = image.shape[2:]
    padded = functional.pad(image, _compute_padding(shape, dilation), mode="replicate").flatten(0, 1)
    if can_use_kernels(image):
        return _SquaredNeighborDifferences.apply(padded, shape, dilation)
    return torch.stack([first - second for first, second in _get_neighbor_pairs(padded, shape, dilation)], 1).square()


def _compute_padding(shape: Sequence[int], margin: int) -> list[int]:
    return [margin * (length > 1) for length in reversed(shape) for _ in range(2)]


def _get_neighbor_pairs(padded: Tensor, shape: Sequence[int], dilation: int) -> list[tuple[Tensor, Tensor]]:
    """Return views of `padded` for each two neighbours on different axes."""

    def get_neighbor(shifted_axis: int, sign: int) -> Tensor:
        i, j, k = (dilation * ((length > 1) + sign * (axis == shifted_axis)) for axis, length in enumerate(shape))
        return padded[..., i : i + shape[0], j : j + shape[1], k : k + shape[2]]

    return [
        (get_neighbor(first_axis, first_sign), get_neighbor(second_axis, second_sign))
        for first_axis, second_axis in itertools.combinations([axis for axis in range(3) if shape[axis] > 1], 2)
        for first_sign, second_sign in itertools.product((-1, 1), repeat=2)
    ]


class _SquaredNeighborDifferences(torch.autograd.Function):
    """Works in place, because autograd would allocate a volume for the gradient of every neighbour."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, shape: Sequence[int], dilation: int) -> Tensor:
        ctx.save_for_backward(padded)
        ctx.layout = shape, dilation
        pairs = _get_neighbor_pairs(padded, shape, dilation)
        out = allocate_buffer(len(padded), len(pairs), *shape)
        for index, (first, second) in enumerate(pairs):
            torch.sub(first, second, out=out[:, index]).square_()
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (padded,) = ctx.saved_tensors
        grad_padded, product = allocate_buffer(*padded.shape).zero_(), allocate_buffer(*grad_output[:, 0].shape)
        pairs, grad_pairs = _get_neighbor_pairs(padded, *ctx.layout), _get_neighbor_pairs(grad_padded, *ctx.layout)
        for pair, (grad_first, grad_second), grad_square in zip(pairs, grad_pairs, grad_output.unbind(1), strict=True):
            torch.sub(*pair, out=product).mul_(grad_square)
            grad_first.add_(product, alpha=2)
            grad_second.sub_(product, alpha=2)
        return grad_padded, None, None
