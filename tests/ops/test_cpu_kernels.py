"""Each CPU kernel matches its PyTorch reference implementation, gradients included."""

import numpy as np
import pytest
import torch

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.adam import FieldAdam
from transmorph.ops.correlation import CorrelationWindow, compute_local_correlation
from transmorph.ops.derivatives import compute_displacement_gradient, compute_jacobian_determinant
from transmorph.ops.filter import apply_separable_filter, compute_gaussian_taps
from transmorph.ops.histogram import compute_joint_histogram
from transmorph.ops.kernels import plain_forms
from transmorph.ops.matching import compute_matching_maps
from transmorph.ops.sample import SamplingGrid, sample_linear
from transmorph.runtime.threads import limit_threads

SHAPES = [(11, 14, 9), (1, 13, 17), (12, 1, 7), (9, 10, 1), (2, 3, 2)]


def compute_output_and_gradients(function, inputs, gradients):
    inputs = [tensor.clone().requires_grad_(gradients) for tensor in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, create_random_tensor(*out.shape, seed=9))] if gradients else [out]


def assert_matches_reference(function, *inputs, gradients=True):
    with limit_threads(2):
        parallel_results = compute_output_and_gradients(function, inputs, gradients)
    with limit_threads(1):
        serial_results = compute_output_and_gradients(function, inputs, gradients)
    with plain_forms():
        reference_results = compute_output_and_gradients(function, [tensor.double() for tensor in inputs], gradients)
    for actual, serial, expected in zip(parallel_results, serial_results, reference_results, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-4 * expected.abs().max().item() + 1e-7)
        torch.testing.assert_close(actual, serial, rtol=1e-5, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fill_value", [None, -3.0])
def test_sample_linear_matches_reference(shape, fill_value):
    rng = np.random.default_rng(0)
    matrix = np.eye(4) + 0.05 * rng.normal(size=(2, 4, 4))
    displacement_matrix = np.eye(3) + 0.2 * rng.normal(size=(3, 3))

    def sample_volume(volume, displacement):
        return sample_linear(volume, SamplingGrid((13, 9, 10), matrix, displacement, displacement_matrix), fill_value)

    displacement = 4 * create_random_tensor(2, 3, 13, 9, 10, seed=1) - 3
    assert_matches_reference(sample_volume, create_random_tensor(1, 2, *shape), displacement)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("border", ["replicate", "zeros"])
def test_separable_filter_matches_reference(shape, border):
    taps = [compute_gaussian_taps(sigma) for sigma in (1.1, 0.3, 2.0)]
    assert_matches_reference(
        lambda volume: apply_separable_filter(volume, taps, border), create_random_tensor(2, 2, *shape), gradients=False
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_zero_padded_filter_gradient_matches_reference(shape):
    taps = [(0.5, 0.2, 0.05)] * 3
    assert_matches_reference(
        lambda volume: apply_separable_filter(volume, taps, "zeros"), create_random_tensor(2, 2, *shape)
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        CorrelationWindow((2, 1, 3), True, variance_offset=1e-3, epsilon=0, zero_padded=False, covariance_offset=1e-3),
        CorrelationWindow((2, 2, 2), False, variance_offset=0, epsilon=1e-9, zero_padded=True),
    ],
)
def test_local_correlation_matches_reference(shape, weighted, window):
    weight = (2 * create_random_tensor(2, 1, *shape, seed=2) - 0.3).clamp(0, 1)
    assert_matches_reference(
        lambda fixed, warped: compute_local_correlation(fixed, warped, weight.to(fixed) if weighted else None, window),
        create_random_tensor(1, 2, *shape),
        create_random_tensor(2, 2, *shape, seed=1),
    )


def test_joint_histogram_matches_reference():
    weight = create_random_tensor(2, 40000, seed=2)
    assert_matches_reference(
        lambda fixed, warped: compute_joint_histogram(fixed, warped, weight.to(fixed), 16),
        create_random_tensor(2, 40000),
        1.2 * create_random_tensor(2, 40000, seed=1) - 0.1,
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_matching_maps_match_reference(shape):
    assert_matches_reference(compute_matching_maps, *(create_random_tensor(2, 3, *shape, seed=seed) for seed in (0, 1)))


@pytest.mark.parametrize("shape", SHAPES)
def test_derivatives_match_reference(shape):
    grad_warped, warped = (create_random_tensor(2, 2, *shape, seed=seed) for seed in (0, 1))
    assert_matches_reference(compute_displacement_gradient, grad_warped, warped, gradients=False)
    assert_matches_reference(compute_jacobian_determinant, create_random_tensor(2, 3, *shape), gradients=False)


def test_field_adam_matches_reference():
    gradient_matrix, step_matrix = np.random.default_rng(0).normal(size=(2, 3, 3))

    def compute_last_step(gradients):
        adam = FieldAdam(gradient_matrix, step_matrix, (0.5, 0.9), 0.3 * gradients[:1])
        return [adam.compute_step(gradient.clone(), lr=0.7) for gradient in gradients.split(1)][-1]

    assert_matches_reference(compute_last_step, create_random_tensor(3, 3, 20, 21, 22) - 0.5, gradients=False)
