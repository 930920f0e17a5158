"""Cohorts in worker processes, including crashes, kills and preemption."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch

import transmorph as tm
from tests.helpers.cohorts import read_output_bytes, read_summary, study, write_cases, write_scan  # noqa: F401
from transmorph.runtime import device
from transmorph.stage import StageResult
from transmorph.workflows.cohort import FailedCases

pytestmark = [pytest.mark.usefixtures("study"), pytest.mark.skipif(os.name != "posix", reason="sends signals")]


def create_stage(on_case):
    """Return a stage that cannot be imported, like one from a notebook. It prints, which must not disturb a worker."""

    def run_stage(pair, initial_transform):
        print("stage output")
        on_case(Path(pair.images[1].name).stem)
        return StageResult(initial_transform)

    run_stage.name = "custom"
    return run_stage


def test_worker_crash_and_stage_exit_fail_one_case_each_and_outputs_match_in_process_run():
    write_scan("d.nii", 4)
    write_cases({name: f"{name}.nii" for name in ("a", "b", "c", "d", "fixed")})
    parent_pid = os.getpid()

    def fail_in_worker(case):
        if case == "b" and os.getpid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        if case == "d" and os.getpid() != parent_pid:
            sys.exit("stage error")

    options = {"pairs": "cases.csv", "stages": ["affine", create_stage(fail_in_worker), "dense"], "outputs": "inverse"}
    with pytest.raises(FailedCases) as raised:
        tm.register(**options, out="out", workers=2, threads=1)
    assert list(raised.value.metrics) == ["a", "c", "fixed"]
    assert raised.value.errors == {"b": ANY, "d": "Unexpected SystemExit: stage error"}
    assert "lack of memory" in read_summary()["b"]["reasons"]
    for out in ("out", "in_process"):
        tm.register(**options, out=out, workers=0)
    assert read_output_bytes("out") == read_output_bytes("in_process")


def test_killed_run_leaves_no_orphan_and_resumes():
    write_cases({str(index): f"{'abc'[index % 3]}.nii" for index in range(8)})
    command = [sys.executable, "-m", "transmorph", "register", "--pairs", "cases.csv", "-o", "out", "--workers", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"0: ")
        process.kill()
        process.communicate(timeout=60)  # The worker inherits both pipes, so this returns only once it has ended.
    assert read_summary()["7"]["status"] == "pending"
    assert not Path("out/7").exists()
    skipped_flags = []
    tm.register(
        pairs="cases.csv", out="out", workers=0, finished=lambda _, metrics: skipped_flags.append(metrics["skipped"])
    )
    assert skipped_flags[0]
    tm.register(pairs="cases.csv", out="in_process", workers=0)
    assert read_output_bytes("out") == read_output_bytes("in_process")


def test_preempted_job_skips_finished_cases():
    def preempt_job(case):
        with Path("computed").open("a") as log:
            log.write(case)
        if case == "c" and Path("computed").read_text() == "abc":
            os.kill(os.getppid(), signal.SIGUSR2)  # The signal by which Slurm announces a preemption to submitit.
            time.sleep(60)

    metrics = tm.register(pairs="cases.csv", out="out", stages=["rigid", create_stage(preempt_job)], cluster="local")
    assert list(metrics) == ["a", "b", "c"]
    assert Path("computed").read_text() in ("abcc", "abcbc")  # b was being written meanwhile.


def test_unpicklable_stage_is_rejected_with_remedy():
    lock = threading.Lock()
    with pytest.raises(tm.InputError, match="workers=0"):
        tm.register(pairs="cases.csv", out="out", stages=[create_stage(lambda case: lock)])


def test_get_worker_devices_returns_every_gpu_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "get_gpu_count", lambda: 2)
    actual = {name: list(map(str, device.get_worker_devices(name))) for name in ("auto", "cuda:1", "cpu")}
    assert actual == {"auto": ["cuda:0", "cuda:1"], "cuda:1": ["cuda:1"], "cpu": ["cpu"]}
