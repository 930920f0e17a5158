"""`transmorph doctor`: what is installed, and whether the CUDA kernels work on this machine."""

import platform
import time
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import numpy as np
import torch

from transmorph import __version__
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.resample import resample
from transmorph.ops.cuda.support import find_triton_problem
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.kernels import get_kernel_mode, plain_forms, select_kernels
from transmorph.ops.verification import KERNEL_CASES, KERNEL_TOLERANCE, measure_kernel_error
from transmorph.runtime.device import describe_gpus, is_gpu
from transmorph.workflows.register.workflow import register

_LIBRARIES = ("torch", "triton", "numba", "numpy", "lightning")
_PAIR_SHAPE = (160, 192, 160)  # At 1 mm, about the size of a skull-stripped brain.
_MAX_LANDMARK_ERROR_MM = 0.5


class Diagnostic(NamedTuple):
    """One line of the report.

    Attributes:
        subject: what was inspected.
        result: the value or the measurement.
        has_passed: whether a check passed; None for information.
    """

    subject: str
    result: str
    has_passed: bool | None = None


def run_diagnostics(device: torch.device) -> Iterator[Diagnostic]:
    """List versions and devices. On a GPU, also check every kernel and time one registration.

    Args:
        device: the device to check.

    Yields:
        Each result as soon as it is known.
    """
    yield Diagnostic("transmorph", __version__)
    yield Diagnostic("Python", f"{platform.python_version()} on {platform.platform()}")
    for library in _LIBRARIES:
        yield Diagnostic(library, next((d.version for d in metadata.distributions(name=library)), "not installed"))
    yield Diagnostic("cpu", f"{torch.get_num_threads()} threads")
    gpus = describe_gpus()
    yield from (Diagnostic(f"cuda:{index}", description) for index, description in enumerate(gpus))
    yield Diagnostic("TRANSMORPH_KERNELS", get_kernel_mode())
    if not is_gpu(device):
        yield Diagnostic("CUDA kernels", "not checked: " + ("device is cpu" if gpus else "PyTorch detects no GPU"))
    elif problem := find_triton_problem(device):
        yield Diagnostic("CUDA kernels", f"not available: {problem}")
        yield _time_registration(device, "reference")
    else:
        yield from (_check_kernel(name, device) for name in KERNEL_CASES)
        yield _time_registration(device, "triton")


def _check_kernel(name: str, device: torch.device) -> Diagnostic:
    try:
        error = measure_kernel_error(name, device)
    except Exception as exception:  # A kernel that does not compile must not hide the results of the others.
        return Diagnostic(name, f"{type(exception).__name__}: {exception}", has_passed=False)
    return Diagnostic(name, f"relative error {error:.1e}", error < KERNEL_TOLERANCE)


def _time_registration(device: torch.device, kernel_mode: str) -> Diagnostic:
    """Register a synthetic pair twice, and time the second run, which compiles nothing."""
    rng, grid = np.random.default_rng(0), Grid(_PAIR_SHAPE, np.eye(4))
    points = grid.centre + rng.uniform(-0.25, 0.25, (200, 3)) * grid.extent
    with plain_forms():  # The CPU kernels might have to be compiled first.
        noise = torch.from_numpy(rng.standard_normal((1, 1, *grid.shape), np.float32)).to(device)
        moving = Image((smooth_gaussian(noise, (2, 2, 2)) + 4 * smooth_gaussian(noise, (6, 6, 6)))[0].cpu(), grid)
        field = create_random_field(grid, rng, rms_mm=1.5, smoothness_mm=30)
        true_transform = field.then(create_random_affine(grid, rng, rotation_degrees=4, translation_mm=3))
        fixed, expected_points = resample(moving, grid, true_transform), true_transform.map_points(points)
    with select_kernels(kernel_mode):
        register(fixed, moving, device=device)
        start_time = time.perf_counter()
        transform = register(fixed, moving, device=device).transform
        seconds = time.perf_counter() - start_time
        error_mm = np.linalg.norm(transform.map_points(points) - expected_points, axis=1).mean()
    result = f"{seconds:.2f} s with TRANSMORPH_KERNELS={kernel_mode}, mean landmark error {error_mm:.2f} mm"
    return Diagnostic(
        f"registration at {'x'.join(map(str, grid.shape))}", result, bool(error_mm < _MAX_LANDMARK_ERROR_MM)
    )
