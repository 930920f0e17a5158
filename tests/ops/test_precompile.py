"""A background process compiles some of the kernels of the first registration."""

import runpy
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from numba import int64

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom
from transmorph.geometry.random import create_random_field
from transmorph.ops.cpu import background, compilation, tasks
from transmorph.ops.precompile import precompile_kernels

start_uncached = background.start_background_compilation.__wrapped__


def test_precompiled_signatures_are_those_of_default_registration(monkeypatch):
    signatures, get_callback = set(), tasks._get_callback
    monkeypatch.setattr(tasks, "_get_callback", lambda *key: signatures.add(key) or get_callback(*key))
    precompile_kernels()
    precompiled_callbacks = {get_callback(*key) for key in signatures}
    signatures.clear()
    moving, _ = create_head_phantom(create_axis_aligned_grid((28, 32, 26)))
    field = create_random_field(moving.grid, np.random.default_rng(0), 5, 45)
    tm.register(tm.resample(moving, moving.grid, field), moving)
    assert precompiled_callbacks <= {get_callback(*key) for key in signatures}


def test_only_cache_miss_starts_background_compilation(tmp_path, monkeypatch):
    (tmp_path / "kernel.py").write_text("def increment(value):\n    return value + 1\n")
    function = runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["increment"]
    for expected in (True, False):
        monkeypatch.setattr(compilation, "start_background_compilation", start := Mock())
        assert compilation.create_cached_callback(function, int64(int64)).ctypes(1) == 2
        assert start.called == expected


def test_background_process_succeeds_silently_and_ignores_working_directory(tmp_path, monkeypatch, capfd):
    (tmp_path / "numpy.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [directory for directory in sys.path if directory])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(background.atexit, "register", register := Mock())
    start_uncached()
    wait, kill = (call.args[0] for call in register.call_args_list)
    assert (wait(timeout=300), kill.__name__, *capfd.readouterr()) == (0, "kill", "", "")


@pytest.mark.parametrize(
    ("thread_count", "name", "value", "expected_attempt"),
    [
        (1, "frozen", False, False),
        (2, "frozen", True, False),
        (2, "executable", None, False),
        (2, "frozen", False, True),
    ],
)
def test_background_process_is_optional(monkeypatch, thread_count, name, value, expected_attempt):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(subprocess, "Popen", popen := Mock(side_effect=PermissionError))
    start_uncached()
    assert popen.called == expected_attempt
