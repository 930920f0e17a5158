"""The primitives of convolutional decoders, on tensors (B, C, *S) with two or three spatial axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from transmorph.ops import cuda
from transmorph.ops.cpu import conv_slabs
from transmorph.ops.cpu.conv_norm import InstanceNormLeakyReLU
from transmorph.ops.cpu.conv_slabs import SlabConvolution, allocate_channels_last
from transmorph.ops.cpu.conv_upsampled import UpsampledConvolution
from transmorph.ops.kernels import can_use_kernels, can_use_triton
from transmorph.runtime.precision import upcast_to_float32

NORM_EPSILON = 1e-5
LEAKY_RELU_SLOPE = 0.01
_TENSOR_CORE_CHANNELS = 8  # In half precision, tensor cores require channel counts that are multiples of this.


def upsample_2x(x: Tensor, size: Sequence[int]) -> Tensor:
    """Upsample linearly by a factor of 2, then crop the end of each axis.

    Args:
        x: (B, C, *S).
        size: the output's spatial shape, at most 2 * S.

    Returns:
        (B, C, *size).
    """
    x = functional.interpolate(x, scale_factor=2.0, mode="trilinear" if x.ndim == 5 else "bilinear")
    return x[tuple(slice(length) for length in (*x.shape[:2], *size))]


def downsample_2x(x: Tensor, padding: str) -> Tensor:
    """Apply average pooling with kernel size 3 and stride 2.

    Args:
        x: (B, C, *S).
        padding: `zeros` or `replicate`.

    Returns:
        (B, C, *ceil(S / 2)), in at least float32.
    """
    pool = functional.avg_pool3d if x.ndim == 5 else functional.avg_pool2d
    return pool(_pad_border(_to_channels_last(upcast_to_float32(x)), padding), 3, 2)


def apply_convolution(
    x: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: str = "zeros",
    coarse: Tensor | None = None,
    size: Sequence[int] = (),
    overwrite: bool = False,
) -> Tensor:
    """Convolve the channel concatenation of `upsample_2x(coarse, size)` and `x`, with kernel size 3.

    Args:
        x: (B, C, *S), or None if there is only `coarse`.
        weight: (output channels, coarse channels + C, 3, ...).
        bias: (output channels,), or None.
        padding: `zeros` or `replicate`.
        coarse: (B, coarse channels, *ceil(S / 2)), or None.
        size: S; required with `coarse`.
        overwrite: whether inference may write the result into the memory of `x`.

    Returns:
        (B, output channels, *S).
    """
    if _can_use_slabs(weight):
        # Float32 also under autocast: the reference has twice the arithmetic, and slow code paths for thin volumes.
        x, coarse = (tensor if tensor is None else upcast_to_float32(tensor) for tensor in (x, coarse))
        if can_use_kernels(x, coarse):
            return _convolve_on_cpu(x, weight, bias, padding, coarse, size, overwrite and not torch.is_grad_enabled())
    if can_use_triton(x, coarse, weight, allow_half=True):
        return _convolve_on_gpu(x, weight, bias, padding, coarse, size)
    inputs = ([] if coarse is None else [upsample_2x(coarse, size)]) + ([] if x is None else [x])
    x = _to_channels_last(torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0])  # Frees the concatenation early.
    return _convolve(x, weight, bias, padding)


def apply_activation(x: Tensor, normalize: bool) -> Tensor:
    """Apply leaky ReLU, optionally after instance normalization.

    Args:
        x: (B, C, *S). It may be overwritten.
        normalize: whether to apply instance normalization first.

    Returns:
        (B, C, *S).
    """
    if normalize:
        if can_use_kernels(x):
            return InstanceNormLeakyReLU.apply(_to_channels_last(x), NORM_EPSILON, LEAKY_RELU_SLOPE)
        if can_use_triton(x, allow_half=True):
            activation = cuda.norm.normalize_and_activate(_to_kernel_layout(x), NORM_EPSILON, LEAKY_RELU_SLOPE)[0]
            return _from_kernel_layout(activation, x.ndim)
        # `functional.instance_norm` does not preserve the channels-last layout, and rejects a single voxel.
        upcast = upcast_to_float32(x)
        variance, mean = torch.var_mean(upcast, list(range(2, x.ndim)), correction=0, keepdim=True)
        x = ((upcast - mean) * (variance + NORM_EPSILON).rsqrt()).to(x.dtype)
    return functional.leaky_relu(x, LEAKY_RELU_SLOPE, inplace=True)


def estimate_peak_elements(
    weight: Tensor, size: Sequence[int], padding: str, coarse_channels: int, overwrite: bool
) -> int:
    """Estimate the peak memory of `apply_convolution` and `apply_activation` in inference.

    Args:
        weight: the convolution's weight.
        size: the output's spatial shape.
        padding: `zeros` or `replicate`.
        coarse_channels: the number of input channels that are upsampled.
        overwrite: as in `apply_convolution`.

    Returns:
        The number of tensor elements, including the result and excluding the inputs.
    """
    (out_channels, in_channels), voxel_count = weight.shape[:2], math.prod(size)
    padded_count = math.prod(length + 2 for length in size) * (padding != "zeros")
    if not _can_use_slabs(weight):
        # The input is upsampled, concatenated and copied to channels-last. The reference norm has two intermediates.
        concat_channels = coarse_channels + in_channels * bool(coarse_channels)
        peak_channels = max(coarse_channels + in_channels + out_channels, concat_channels + in_channels)
        norm_count = out_channels * voxel_count * (1 if can_use_kernels(weight) else 3)
        return max(peak_channels * voxel_count + in_channels * padded_count, norm_count)
    fine_channels, plane_size = in_channels - coarse_channels, voxel_count // size[0]
    slab_size, output_count = conv_slabs.SLAB_ELEMENT_COUNT, out_channels * voxel_count
    slab_planes = min(max(slab_size // (plane_size * max(fine_channels, out_channels)), 1), size[0])
    # Scratch is a slab's input and two results, or the three upsampling buffers of 57 / 8 elements per output element.
    slab_scratch = (fine_channels * (slab_planes + 2) + 2 * out_channels * slab_planes) * plane_size
    upsampling_scratch = 57 * min(max(slab_size // 7, plane_size * out_channels // 4), output_count // 8)
    scratch_count = max(slab_scratch, upsampling_scratch * bool(coarse_channels))
    # Only the input images arrive channels-first and are copied.
    copy_count = fine_channels * voxel_count * (fine_channels < out_channels)
    allocates_output = not overwrite or fine_channels != out_channels or padded_count > 0
    return output_count * allocates_output + fine_channels * padded_count + copy_count + scratch_count


def _can_use_slabs(weight: Tensor) -> bool:
    return weight.ndim == 5 and can_use_kernels(weight) and torch.backends.mkldnn.is_available()


def _convolve_on_cpu(
    x: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    padding: str,
    coarse: Tensor | None,
    size: Sequence[int],
    overwrite: bool,
) -> Tensor:
    zero_padded, fine_weight = padding == "zeros", weight
    if coarse is not None:
        coarse_weight, fine_weight = weight.split([coarse.shape[1], weight.shape[1] - coarse.shape[1]], 1)
    if x is not None:
        x = _to_channels_last(x) if zero_padded else _pad_border(_to_channels_last(x), padding)
        out = SlabConvolution.apply(x, fine_weight, bias, int(zero_padded), overwrite)
    else:
        assert coarse is not None
        out = allocate_channels_last(len(coarse), len(weight), *size).zero_()
        out = out if bias is None else out.add_(bias.view(-1, 1, 1, 1))
    return out if coarse is None else UpsampledConvolution.apply(out, coarse, coarse_weight, zero_padded)


def _convolve_on_gpu(
    x: Tensor | None, weight: Tensor, bias: Tensor | None, padding: str, coarse: Tensor | None, size: Sequence[int]
) -> Tensor:
    device_type, (out_channels, in_channels) = weight.device.type, weight.shape[:2]
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
    if coarse is not None:
        skip, shape = None if x is None else _to_kernel_layout(x), (1, *size)[-3:]
        joined = cuda.upsample.upsample_and_concatenate(_to_kernel_layout(coarse), skip, shape, dtype)
        x = _from_kernel_layout(joined, coarse.ndim)
    assert x is not None
    multiple = 1 if dtype == torch.float32 else _TENSOR_CORE_CHANNELS
    out_padding, in_padding = -out_channels % multiple, -in_channels % multiple
    if in_padding:
        x = functional.pad(x.movedim(1, -1).to(dtype), (0, in_padding)).movedim(-1, 1)
    if in_padding or out_padding:
        weight = functional.pad(weight, [0, 0] * (weight.ndim - 2) + [0, in_padding, 0, out_padding])
        bias = None if bias is None else functional.pad(bias, (0, out_padding))
    out = _convolve(x, weight, bias, padding)
    return out[:, :out_channels].clone() if out_padding else out


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: str) -> Tensor:
    x, conv = _to_channels_last(x), functional.conv3d if x.ndim == 5 else functional.conv2d
    return conv(x, weight, bias, padding=1) if padding == "zeros" else conv(_pad_border(x, padding), weight, bias)


def _to_kernel_layout(x: Tensor) -> Tensor:
    """View (B, C, *S) as (B, I, J, K, C), which is contiguous for a channels-last tensor."""
    return (x if x.ndim == 5 else x.unsqueeze(2)).movedim(1, -1)


def _from_kernel_layout(x: Tensor, ndim: int) -> Tensor:
    return (x if ndim == 5 else x.squeeze(1)).movedim(-1, 1)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)


def _pad_border(x: Tensor, padding: str) -> Tensor:
    return functional.pad(x, [1] * 2 * (x.ndim - 2), "constant" if padding == "zeros" else padding)
