"""Worker processes: their state, their crashes, and their end."""

import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from transmorph.execution.process_pool import ProcessPool

PARENT_SCRIPT = """
import os, subprocess, sys, time
from transmorph.execution.process_pool import ProcessPool

def start_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    print(os.getpid(), child.pid)
    time.sleep(120)

pool = ProcessPool()
pool.start_worker(0, {})
pool.submit_task(0, start_child)
list(pool.iterate_results())
"""


@pytest.fixture
def pool():
    with closing(ProcessPool()) as pool:
        yield pool


def run_task(pool, function):
    pool.submit_task(0, function)
    [result] = pool.iterate_results()
    return result.value


def test_crash_affects_only_its_worker(pool):
    for worker_id, task in (("crashing", lambda: os._exit(3)), ("healthy", lambda: os.environ["WORKER_NAME"])):
        pool.start_worker(worker_id, {"WORKER_NAME": worker_id})
        pool.submit_task(worker_id, task)
    actual = {result.worker_id: result[1:] for result in pool.iterate_results()}
    assert actual == {"crashing": (None, "The worker process crashed (exit code 3)."), "healthy": ("healthy", None)}
    assert ("crashing" in pool, "healthy" in pool) == (False, True)


def test_worker_is_not_replaced_when_its_memory_grows(pool):
    def allocate_memory():
        sys.retained_buffer = b"x" * 400_000_000
        time.sleep(1.1)  # loky measures the memory at most once per second.

    pool.start_worker(0, {})
    pid = run_task(pool, os.getpid)
    run_task(pool, allocate_memory)
    assert run_task(pool, os.getpid) == pid


def test_worker_killed_while_idle_is_reported_as_crash(pool):
    pool.start_worker(0, {})
    psutil.Process(run_task(pool, os.getpid)).kill()
    time.sleep(0.5)
    pool.submit_task(0, os.getpid)
    [result] = pool.iterate_results()
    assert result.crash_message


def test_worker_and_its_children_end_with_killed_parent():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as parent:
        assert len(parent.stdout.readline().split()) == 2
        parent.kill()
        parent.communicate(timeout=60)  # Both inherit the pipes, so this returns only once they have ended.
