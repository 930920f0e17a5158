"""Whether Triton kernels can run on a GPU."""

import functools
import importlib.util
import warnings

import torch

_MIN_COMPUTE_CAPABILITY = (8, 0)  # Triton's own minimum.


@functools.cache
def find_triton_problem(device: torch.device) -> str | None:
    """Check the requirements of the kernels, and launch a small one. Warn if only that launch fails.

    Args:
        device: a CUDA device.

    Returns:
        Why the kernels cannot run on `device`, or None if they can.
    """
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip:
        return "the kernels are untested on ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < _MIN_COMPUTE_CAPABILITY:
        return f"the compute capability is {capability}, but Triton requires {_MIN_COMPUTE_CAPABILITY}"
    try:
        from transmorph.ops.cuda.derivatives import compute_spatial_gradient

        compute_spatial_gradient(torch.zeros(1, 1, 1, 1, 1, device=device, dtype=torch.float32))
    except Exception as error:  # Triton builds its launcher with the system's C compiler and Python's headers.
        problem = f"Triton cannot launch a kernel ({type(error).__name__}: {error})"
        warnings.warn(f"{device}: {problem}, so the slower reference implementations run.", stacklevel=2)
        return problem
    return None
