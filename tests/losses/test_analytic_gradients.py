"""The analytic gradients that the solvers use, compared with autograd."""

from contextlib import nullcontext

import pytest
import torch

from tests.helpers.phantoms import create_random_tensor
from transmorph.losses import MSE, LocalNCC, MutualInformation
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.kernels import plain_forms


class DoubledMSE(MSE):
    def measure(self, fixed, warped, weight):
        return 2 * super().measure(fixed, warped, weight)


METRICS = {
    "mse": MSE(),
    "subclass": DoubledMSE(),
    "lncc": LocalNCC(intensity_range=(0, 1), unbiased=True),
    "paper's ncc": LocalNCC.paper(5),
    "lncc of any range": LocalNCC(signed=False),
    "mi": MutualInformation(intensity_range=(0, 1)),
    "mi of another range": MutualInformation(intensity_range=(0, 2)),
    "paper's mi": MutualInformation.paper(),
}


@pytest.mark.parametrize("kernel_context", [nullcontext, plain_forms])
@pytest.mark.parametrize(("shape", "weighted"), [((9, 12, 10), True), ((1, 30, 26), False)])
@pytest.mark.parametrize("name", METRICS)
def test_compute_value_and_gradient_matches_autograd(name, shape, weighted, kernel_context):
    fixed = smooth_gaussian(create_random_tensor(1, 2, *shape), (0.5, 0.5, 0.5))
    warped = (0.6 * fixed + 0.4 * create_random_tensor(3, 2, *shape, seed=1)).requires_grad_()
    weight = create_random_tensor(3, 1, *shape, seed=2) if weighted else None
    with plain_forms():
        expected = METRICS[name].measure(fixed, warped, weight)
        (expected_gradient,) = torch.autograd.grad(expected.sum(), warped)
    with kernel_context(), torch.no_grad():
        actual, actual_gradient = METRICS[name].compute_value_and_gradient(fixed, warped.detach(), weight)
    torch.testing.assert_close(actual, expected.detach(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        actual_gradient, expected_gradient, atol=1e-3 * expected_gradient.abs().max().item(), rtol=0
    )
