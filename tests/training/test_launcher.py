"""The assignment of jobs to GPUs and to workers."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from tests.helpers.training import compose_train_config
from transmorph.errors import InputError
from transmorph.execution.process_pool import ProcessPool, TaskResult
from transmorph.training import launcher


@pytest.fixture
def reserve_device(monkeypatch, tmp_path):
    """Reserve some of four mock GPUs until an `ExitStack` closes. A job that would wait raises `TimeoutError`."""

    def raise_timeout(seconds):
        raise TimeoutError

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(launcher.time, "sleep", raise_timeout)
    return lambda stack, *overrides: stack.enter_context(
        launcher._reserve_device(compose_train_config("data.subjects=unused", "device=auto", *overrides), tmp_path)
    )


def test_jobs_receive_free_gpus_and_otherwise_wait(reserve_device):
    with ExitStack() as first, ExitStack() as others:
        assert reserve_device(first, "device=cuda:1") == "cuda:1"
        assert [reserve_device(others, "devices=2"), reserve_device(others)] == ["cuda:2", "cuda:0"]
        assert reserve_device(others, "device=cpu") == "cpu"
        with pytest.raises(TimeoutError):
            reserve_device(others)
        first.close()
        assert reserve_device(others) == "cuda:1"


def test_device_count_above_gpu_count_is_rejected(reserve_device):
    with pytest.raises(InputError, match=r"devices=2 .*cuda:3.* 4 GPU"):
        reserve_device(ExitStack(), "device=cuda:3", "devices=2")


@pytest.mark.parametrize(
    ("results", "expected_error", "expected_exited_ranks"),
    [
        ([("Error: diverged.", None)], "Error: diverged.", [0]),
        ([(None, "killed.")], "Error: killed.", [0]),
        ([(None, None), (None, None)], None, [0, 1]),
        ([("Traceback", None), (None, None)], "Traceback", []),
    ],
)
def test_ranks_exit_normally_unless_one_of_several_fails(monkeypatch, results, expected_error, expected_exited_ranks):
    pool = mock.create_autospec(ProcessPool, instance=True)
    pool.iterate_results.return_value = [TaskResult(rank, *result) for rank, result in enumerate(results)]
    monkeypatch.setattr(launcher, "ProcessPool", lambda: pool)
    config = compose_train_config("data.subjects=unused", f"devices={len(results)}")
    assert launcher.run_in_workers(None, config, None) == expected_error
    assert pool.stop_worker.call_args_list == [mock.call(rank, kill=False) for rank in expected_exited_ranks]
    pool.close.assert_called_once()
