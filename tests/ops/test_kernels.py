"""Kernel launches after a fork and from several threads, where a parallel Numba kernel would abort; buffer reuse."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import transmorph as tm
from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.kernels import allocate_buffer, reuse_buffers
from transmorph.runtime.threads import limit_threads


def compute_loss_gradient(seed):
    fixed, moving = create_random_tensor(1, 1, 12, 13, 14), create_random_tensor(1, 1, 12, 13, 14, seed=1)
    displacement = create_random_tensor(1, 3, 12, 13, 14, seed=seed).requires_grad_()
    warped = tm.warp(moving, displacement)
    (tm.losses.LocalNCC()(fixed, warped) + tm.losses.MutualInformation()(fixed, warped)).backward()
    return displacement.grad


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_kernels_run_in_forked_loader_workers():
    with limit_threads(2):
        expected = [compute_loss_gradient(seed) for seed in range(4)]
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        actual = list(DataLoader(range(4), batch_size=None, collate_fn=compute_loss_gradient, **options))
    torch.testing.assert_close(actual, expected)


def test_kernels_run_concurrently_in_threads():
    with limit_threads(2), ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(compute_loss_gradient, range(16)))
        expected = [compute_loss_gradient(seed) for seed in range(16)]
    torch.testing.assert_close(actual, expected)


def test_buffer_is_reused_only_after_its_last_view_is_freed():
    with reuse_buffers():
        first = allocate_buffer(2, 1 << 16)
        address, view = first.data_ptr(), first[1:].detach()
        del first
        second = allocate_buffer(2, 1 << 16)
        assert second.data_ptr() != address
        del view
        assert allocate_buffer(1 << 17).data_ptr() == address
