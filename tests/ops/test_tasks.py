"""The calling convention of CPU kernels: arguments arrive unchanged, failures raise, and threads change no result."""

import numpy as np
import pytest
import torch
from numba import float64, int64

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.correlation import CorrelationWindow, compute_correlation_vjp
from transmorph.ops.cpu import tasks
from transmorph.ops.kernels import compile_kernel, compile_subroutine
from transmorph.runtime.threads import limit_threads


def combine_arguments(task, source, pair, scale, is_negated, out):
    offset, indices = pair
    out[task] = (-scale if is_negated else scale) * source[indices[task], 1] + offset


def allocate_scratch(task, sizes, out):
    scratch = np.empty(sizes[task], np.int64)
    scratch[0] = 7
    out[task] = scratch[0]


@compile_subroutine(float64[::1], float64)
def add_offset(values, offset):
    for index in range(len(values)):
        values[index] += offset


@compile_subroutine(float64[:, ::1], int64)
def add_row_index(rows, index):
    add_offset(rows[index], index)


def call_subroutines(task, rows):
    add_row_index(rows, task)
    add_offset(rows[task][1:], 0.5)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_kernel_receives_tensors_arrays_tuples_and_scalars(thread_count):
    source, indices, out = torch.arange(12.0).view(4, 3)[1:], np.array([2, 0, 1], np.uint8), np.zeros(4)
    with limit_threads(thread_count):
        compile_kernel(combine_arguments)(3, source, (-(2**40), indices), 0.25, True, out)
    assert out.tolist() == [-(2**40) - 2.5, -(2**40) - 1, -(2**40) - 1.75, 0]


def test_kernel_calls_nested_subroutines_with_converted_arguments():
    rows = np.zeros((3, 2))
    compile_kernel(call_subroutines)(3, rows)
    assert rows.tolist() == [[0, 0.5], [1, 1.5], [2, 2.5]]


@pytest.mark.parametrize("sizes", [np.ones(4, int)[::2], torch.ones(2, 2).T, torch.ones(2, device="meta"), None])
def test_kernel_rejects_arguments_that_are_not_contiguous_memory(sizes):
    with pytest.raises(TypeError, match=r"argument 0 .* C-contiguous"):
        compile_kernel(allocate_scratch)(2, sizes, np.zeros(2, int))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("thread_count", [1, 2])
def test_failed_allocation_in_any_task_raises(thread_count):
    with limit_threads(thread_count), pytest.raises(MemoryError, match="allocate_scratch"):
        compile_kernel(allocate_scratch)(2, np.array([1, 2**58]), np.zeros(2, int))


def test_callback_is_loaded_from_the_cache(monkeypatch):
    callbacks, create_callback = [], tasks.create_cached_callback

    def record_callback(*arguments):
        callbacks.append(create_callback(*arguments))
        return callbacks[-1]

    monkeypatch.setattr(tasks, "create_cached_callback", record_callback)
    for name in ("_get_callback", "_compile_callback"):  # Bypass the caches in memory.
        monkeypatch.setattr(tasks, name, getattr(tasks, name).__wrapped__)
    for _ in range(2):
        out = np.zeros(1, int)
        compile_kernel(allocate_scratch)(1, np.ones(1, int), out)
        assert out[0] == 7
    assert callbacks[1].cache_hits == 1


@pytest.mark.parametrize("batch_size", [1, 3, 17])
def test_correlation_is_identical_for_any_thread_count(batch_size, monkeypatch):
    fixed, warped, weight = (create_random_tensor(batch_size, 1, 23, 10, 9, seed=seed) for seed in range(3))
    window = CorrelationWindow((2, 2, 2), signed=True, variance_offset=1e-3, epsilon=0, zero_padded=False)

    def correlate(thread_count):
        # The count determines the slabs, also where it exceeds the number of cores.
        monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
        sums, vjp = compute_correlation_vjp(fixed, warped, weight, window)
        return sums, vjp(torch.ones_like(sums))

    with limit_threads(2):
        expected = correlate(1)
        for thread_count in (2, 7, 64):
            torch.testing.assert_close(correlate(thread_count), expected, rtol=0, atol=0)
