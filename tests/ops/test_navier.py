import numpy as np
import torch

from transmorph.ops.navier import NavierFilter


def test_navier_filter_solves_navier_equation_in_mm():
    spacing, sigma, b = np.array([1.0, 1.5, 2.0]), 2.0, 2.0
    force = torch.zeros(1, 3, 41, 31, 25)
    force[0, :, 20, 15, 12] = torch.tensor([1.0, -2.0, 0.5])
    solution = NavierFilter(force.shape[2:], spacing, sigma, force.device)(force)
    f, v = (field[0].double().numpy() * spacing.reshape(3, 1, 1, 1) for field in (force, solution))
    laplacian = sum(
        (np.roll(v, 1, 1 + axis) - 2 * v + np.roll(v, -1, 1 + axis)) / spacing[axis] ** 2 for axis in range(3)
    )
    divergence = sum(np.gradient(v[axis], spacing[axis], axis=axis) for axis in range(3))
    residual = v - sigma**2 / 2 * (laplacian + b * np.array(np.gradient(divergence, *spacing))) - f
    assert np.abs(residual[:, 2:-2, 2:-2, 2:-2]).max() < 1e-5
