"""The program of `ops.cpu.background`: it compiles the CPU kernels that a default registration needs last."""

import numpy as np
import torch

from transmorph.ops.adam import FieldAdam
from transmorph.ops.correlation import CorrelationWindow, compute_correlation_vjp
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.search import compute_cost_volume
from transmorph.ops.warp import warp


def precompile_kernels() -> None:
    """Run operations on a tiny volume.

    The parent process compiles sampling and filtering meanwhile, and needs the correlation next. The other operations
    are in the reverse order of its calls, so that neither process waits for the other's lock.
    """
    field = torch.zeros(1, 3, 4, 4, 4)
    totals, compute_gradient = compute_correlation_vjp(
        field, field, None, CorrelationWindow((1, 1, 1), True, 1, 1, True)
    )
    compute_gradient(totals)
    compute_cost_volume(field[0], field[0], (1, 1, 1))
    warp(field, field.clone().requires_grad_()).sum().backward()
    compute_jacobian_determinant(field)
    FieldAdam(np.eye(3), np.eye(3), (0.9, 0.99), field).compute_step(field)


if __name__ == "__main__":
    torch.set_num_threads(1)  # This also prevents a further background process.
    precompile_kernels()
