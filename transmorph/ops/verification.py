"""Comparing each Triton kernel with its reference implementation, for `transmorph doctor` and for the tests."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from transmorph.ops import conv, derivatives, search
from transmorph.ops.adam import FieldAdam
from transmorph.ops.correlation import CorrelationWindow, compute_local_correlation
from transmorph.ops.difference import compute_squared_difference
from transmorph.ops.filter import apply_separable_filter, compute_gaussian_taps
from transmorph.ops.histogram import compute_joint_histogram
from transmorph.ops.kernels import select_kernels
from transmorph.ops.linear_step import LinearStepConfig, create_linear_stepper
from transmorph.ops.matching import compute_matching_maps
from transmorph.ops.overlap import compute_label_overlap
from transmorph.ops.patches import compute_patch_distances
from transmorph.ops.sample import SamplingGrid, sample_linear, sample_nearest

KERNEL_TOLERANCE = 1e-4
"""Of the relative L2 error. Float32 rounding gives about 1e-6, and one wrong voxel more than 1e-3."""

_MATRICES = np.eye(4) + np.pad(0.1 * np.random.default_rng(0).standard_normal((2, 3, 4)), ((0, 0), (0, 1), (0, 0)))
_TAPS = [compute_gaussian_taps(sigma) for sigma in (0.7, 2.5, 1.1)]
_SIGNED_WINDOW = CorrelationWindow((2, 1, 2), True, 1e-5, 0.0, False, 1e-5)
_PADDED_WINDOW = CorrelationWindow((1, 2, 1), False, 0.0, 1e-8, True)


def _create_grid(field: Tensor) -> SamplingGrid:
    return SamplingGrid(tuple(field.shape[2:]), _MATRICES[: len(field)], 4 * field - 2, _MATRICES[1, :3, :3])


def _run_adam(fixed: Tensor, moving: Tensor, field: Tensor) -> Tensor:
    first, second = (field.detach() - 0.5).split(1)
    optimizer = FieldAdam(_MATRICES[0, :3, :3], _MATRICES[1, :3, :3], (0.5, 0.9), 0.3 * first)
    return torch.cat([optimizer.compute_step(gradient.clone(), 0.8) for gradient in (first, second)])


def _run_linear_steps(field: Tensor, transform_type: str) -> Tensor:
    shape, affine = tuple(field.shape[2:]), _MATRICES[0]
    points = torch.cat((4 * field[0] - 2, torch.ones_like(field[0, :1]))).detach().flatten(1).T.contiguous()
    directions, metric = np.eye(3)[np.array(shape) > 1], np.eye(12) + 0.1
    config = LinearStepConfig(
        shape, affine, np.linalg.inv(affine), np.ones(3), directions, points, metric, metric, transform_type, 0.5
    )
    stepper = create_linear_stepper(config, _MATRICES, 0.3)
    for offset in (0.45, 0.55):
        stepper.step(field.detach() - offset)
    matrices = stepper.fetch_results(field.new_zeros(2))[0]
    coordinates = stepper.get_positions().to_coordinates(field.device, field.dtype)
    return torch.cat((coordinates.flatten() / math.sqrt(coordinates.numel()), field.new_tensor(matrices).flatten()))


def _run_label_overlap(fixed: Tensor, moving: Tensor, field: Tensor) -> Tensor:
    fixed_labels, moving_labels = (1000 * (5 * image[0, 0].detach()).long() - 1000 for image in (fixed, moving))
    intersections, sizes, is_scored = compute_label_overlap(fixed_labels, moving_labels, 4 * field[0] - 2)
    return (intersections / (sizes + 1))[is_scored]


def _run_search(fixed: Tensor, moving: Tensor, field: Tensor) -> Tensor:
    first, second = field.detach()[..., ::3, ::3, ::3]  # The cost grows with the square of the voxel count.
    radii = [length // 2 for length in first.shape[1:]]
    return search.aggregate_path_costs(search.compute_cost_volume(first, second, radii), 1, 0.5, 0.9)


def _run_upsampling(fixed: Tensor, moving: Tensor, field: Tensor) -> Tensor:
    weight = torch.arange(3 * 5 * 27, device=field.device).sin().view(3, 5, 3, 3, 3).to(field.dtype)
    return conv.apply_convolution(moving, weight, coarse=field[..., ::2, ::2, ::2], size=field.shape[2:])


KERNEL_CASES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "sampling": lambda f, m, u: sample_linear(m[..., ::2], _create_grid(u)),
    "sampling with fill value": lambda f, m, u: sample_linear(f, SamplingGrid(u.shape[2:], None, 4 * u - 2), -3.0),
    "sampling without displacement": lambda f, m, u: sample_linear(f, SamplingGrid(u.shape[2:], _MATRICES)),
    "nearest-neighbor sampling": lambda f, m, u: sample_nearest(f.detach(), _create_grid(u[:1].detach()), -3.0),
    "coordinates": lambda f, m, u: _create_grid(u.detach()).to_coordinates(u.device, u.dtype),
    "filter with zero padding": lambda f, m, u: apply_separable_filter(m, _TAPS, "zeros"),
    "filter with replicated border": lambda f, m, u: apply_separable_filter(m.detach(), _TAPS),
    "local correlation": lambda f, m, u: compute_local_correlation(f, m[:1], None, _PADDED_WINDOW),
    "weighted local correlation": lambda f, m, u: compute_local_correlation(f, m, u[:, :1].detach(), _SIGNED_WINDOW),
    "squared difference": lambda f, m, u: compute_squared_difference(f.detach(), m, u[:1, :1].detach()),
    "joint histogram": lambda f, m, u: compute_joint_histogram(
        1.2 * f[0].flatten(1) - 0.1, 1.2 * m[0].flatten(1) - 0.1, u[:, 0].detach().flatten(1), 20
    ),
    "MIND patch distances": lambda f, m, u: compute_patch_distances(f, 2, 0),
    "cost volume": lambda f, m, u: compute_matching_maps(m, u[:, :2]),
    "discrete search": _run_search,
    "spatial gradient": lambda f, m, u: torch.cat(derivatives.compute_spatial_gradient(m.detach())),
    "displacement gradient": lambda f, m, u: derivatives.compute_displacement_gradient(f.detach(), m.detach()),
    "Jacobian determinant": lambda f, m, u: derivatives.compute_jacobian_determinant(u.detach()),
    "Adam": _run_adam,
    "affine step": lambda f, m, u: _run_linear_steps(u, "affine"),
    "rigid step": lambda f, m, u: _run_linear_steps(u, "rigid"),
    "similarity step": lambda f, m, u: _run_linear_steps(u, "similarity"),
    "label overlap": _run_label_overlap,
    "instance norm": lambda f, m, u: conv.apply_activation(u + 10, normalize=True),
    "upsampling": _run_upsampling,
}
"""Each takes fixed (1, 2, *S) and moving (2, 2, *S) images and a field (2, 3, *S), with values in [0, 1]."""


def evaluate_kernel_case(name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Run one of `KERNEL_CASES` on seeded inputs.

    Args:
        name: of the case.
        shape: (I, J, K) of the inputs.
        device: of the inputs.
        dtype: of the inputs.

    Returns:
        The output, and the gradients of a random projection of it with respect to the inputs that receive one.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.rand(*sizes, *shape, generator=generator).to(device, dtype) for sizes in ((1, 2), (2, 2), (2, 3))]
    output = KERNEL_CASES[name](*(tensor.requires_grad_() for tensor in inputs))
    if output.requires_grad:
        (output * torch.randn(output.shape, generator=generator).to(output)).sum().backward()
    return [output.detach(), *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def measure_kernel_error(name: str, device: torch.device, shape: tuple[int, ...] = (7, 10, 9)) -> float:
    """Compare one of `KERNEL_CASES` between the Triton kernels and the reference implementation in float64 on the CPU.

    Args:
        name: of the case.
        device: a GPU, or the CPU if Triton's interpreter is enabled.
        shape: (I, J, K) of the inputs.

    Returns:
        The largest relative L2 error of the output and of the gradients; NaN if any value is NaN.
    """
    with select_kernels("reference"):
        expected = evaluate_kernel_case(name, shape, torch.device("cpu"), torch.float64)
    # TF32 convolutions would hide the error of the kernel before them.
    with select_kernels("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = evaluate_kernel_case(name, shape, device, torch.float32)
    errors = [(a.cpu() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()
