"""Defining, registering and launching Triton kernels."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

BLOCK_SIZE = 512
"""Voxels per program of a voxel-wise kernel."""

MAX_VOXEL_COUNT = 2**31 - 2**20
"""Per channel. Offsets within a channel are int32, with a margin for the last block; all other offsets are int64."""


def define_kernel(function: Callable[..., None]) -> Any:
    """Decorate a kernel so that only its `tl.constexpr` arguments and tensor dtypes cause a recompilation.

    By default Triton also specializes on integers that are 1 or multiples of 16, and on pointer alignment.
    """
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def register_op[Function: Callable[..., Any]](*mutated_arguments: str) -> Callable[[Function], Function]:
    """Register a function that launches kernels as the operator `torch.ops.transmorph.<name>`.

    The function is its own shape inference for `torch.compile`, because `launch_kernel` skips fake tensors.

    Args:
        mutated_arguments: names of the tensor arguments that the function overwrites.

    Returns:
        A decorator that replaces the function with the operator.
    """

    def register(function: Function) -> Function:
        name = f"transmorph::{function.__name__}"
        # `torch.library.custom_op` would import Dynamo, which takes seconds, on the first call.
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutated_arguments))
        torch.library.impl(name, ("cuda", "cpu"), function)  # Triton's interpreter runs on CPU tensors.
        torch.library.register_fake(name, function)
        return cast(Function, getattr(torch.ops.transmorph, function.__name__).default)

    return register


def register_gradient(operator: Any, select_tensors: Callable[[Any, Any], Sequence[Any]]) -> Callable[[Any], None]:
    """Register a function `(ctx, *grad_outputs)` as the first derivative of an operator.

    If the operator returns a tuple, only its first element is differentiable.

    Args:
        operator: a result of `register_op`.
        select_tensors: takes the operator's inputs and output, and returns what becomes `ctx.saved_tensors`.

    Returns:
        A decorator. In `ctx.inputs`, the function finds the operator's inputs, with each tensor's shape and dtype in
        place of the tensor.
    """

    def save_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*select_tensors(inputs, output))
        ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else value for value in inputs]

    def register(backward: Any) -> None:
        torch.library.register_autograd(operator, once_differentiable(backward), setup_context=save_context)

    return register


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the current stream of the device of its first argument.

    Args:
        kernel: a Triton kernel.
        grid: the number of programs along each axis.
        arguments: its runtime arguments, of which the first is a tensor.
        constants: its `tl.constexpr` arguments, and launch options such as `num_warps`.
    """
    device = arguments[0].untyped_storage().device
    if device.type == "meta":
        return
    is_other_gpu = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if is_other_gpu else nullcontext():
        # Triton 3.10 no longer fuses multiplications and additions by default.
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)


def launch_voxelwise(kernel: Any, image_count: int, shape: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """Run a kernel with one program per block of `BLOCK_SIZE` voxels of each image.

    Args:
        kernel: takes `arguments`, then the three sizes of `shape`, then `constants` and `BLOCK_SIZE`.
        image_count: the number of images that `indexing.get_voxel_block` distinguishes.
        shape: (I, J, K) of each image.
        arguments: runtime arguments, of which the first is a tensor.
        constants: `tl.constexpr` arguments.
    """
    grid = (image_count * count_blocks(shape),)
    launch_kernel(kernel, grid, *arguments, *shape, **constants, BLOCK_SIZE=BLOCK_SIZE)


def count_blocks(shape: Sequence[int]) -> int:
    """Return the number of programs that `launch_voxelwise` runs per image of `shape` (I, J, K)."""
    return (count_voxels(shape) + BLOCK_SIZE - 1) // BLOCK_SIZE


def count_voxels(shape: Sequence[int]) -> int:
    """Return I * J * K, or raise ValueError if the kernels cannot index an image of `shape` (I, J, K)."""
    voxel_count = shape[0] * shape[1] * shape[2]
    if voxel_count > MAX_VOXEL_COUNT:
        raise ValueError(
            f"shape={tuple(shape)} has {voxel_count} voxels, but the CUDA kernels index at most {MAX_VOXEL_COUNT}. "
            "Downsample the image, or set TRANSMORPH_KERNELS=reference."
        )
    return voxel_count


def get_batch_stride(tensor: Tensor | None) -> int:
    """Return the elements between the samples of a contiguous tensor: 0 for None or a batch of 1, which broadcasts."""
    return 0 if tensor is None or len(tensor) == 1 else tensor.stride(0)


def make_contiguous(tensor: Tensor | None) -> Tensor | None:
    """Return `tensor.contiguous()`, or None for None."""
    return None if tensor is None else tensor.contiguous()
