import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.interpolate import BSpline

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.bspline import compute_bspline_basis, compute_control_shape, evaluate_bspline


@pytest.mark.parametrize(("shape", "spacing"), [((13, 9), (4, 2.5)), ((7, 10, 1), (3, 4.2, 2)), ((5, 9, 8), (2, 4, 3))])
def test_evaluate_bspline_matches_scipy(shape, spacing):
    coefficients = create_random_tensor(2, 3, *compute_control_shape(shape, spacing), dtype=torch.float64)
    coordinates = [index / step + 1 for index, step in zip(np.indices(shape), spacing, strict=True)]
    expected = ndimage.map_coordinates(coefficients[1, 2].numpy(), coordinates, prefilter=False)
    np.testing.assert_allclose(evaluate_bspline(coefficients, spacing, shape)[1, 2], expected, atol=1e-12)


@pytest.mark.parametrize("derivative_order", range(3))
def test_bspline_basis_matches_scipy(derivative_order):
    coordinates = np.linspace(0, 4, 29)
    expected = BSpline(np.arange(-3, 8), np.eye(7), 3)(coordinates, derivative_order)
    np.testing.assert_allclose(compute_bspline_basis(coordinates, 7, derivative_order), expected, atol=1e-12)


def test_evaluate_bspline_passes_gradcheck():
    coefficients = create_random_tensor(1, 2, 5, 6, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(evaluate_bspline, (coefficients, (3, 2), (6, 7)))
