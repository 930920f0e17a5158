"""Comparison of GPU compute_outputs with CPU compute_outputs."""

import torch

CPU = torch.device("cpu")


def assert_matches_cpu(gpu, compute_outputs, tolerance=1e-3):
    """`compute_outputs(device)` returns tensors on `device`. `tolerance` is relative to each one's maximum."""
    expected = compute_outputs(CPU)
    with gpu() as device:
        outputs = compute_outputs(device)
        assert {tensor.device for tensor in outputs} == {device}
        outputs = [tensor.cpu() for tensor in outputs]
    assert expected[0].any()
    for actual_tensor, expected_tensor in zip(outputs, expected, strict=True):
        atol = tolerance * expected_tensor.abs().max().item() + 1e-7 if expected_tensor.is_floating_point() else 0
        torch.testing.assert_close(actual_tensor, expected_tensor, rtol=0, atol=atol)
