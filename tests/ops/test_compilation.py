"""Kernels are compiled once for all later processes, and the compiling process logs a notice."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

import transmorph as tm
from transmorph.ops.cpu import sample_kernels

SCRIPT = """
import os
import sys
import numpy as np
from numba import prange
from transmorph.ops.cpu.compilation import create_cached_kernel

def scale_values(values):
    for index in prange(len(values)):
        values[index] *= FACTOR

FACTOR = 2
kernel = create_cached_kernel(scale_values, parallel=sys.argv[1] == "parallel")
if "MAX_FILE_BYTES" in os.environ:
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, [int(os.environ["MAX_FILE_BYTES"])] * 2)
for dtype in sys.argv[2:]:
    values = np.ones(5, dtype)
    kernel(values)
    assert (values == FACTOR).all()
"""
NOTICE = "Compiling CPU kernels, which takes several seconds. Later runs load them.\n"


@pytest.fixture
def start_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), tmp_path / "home")

    def start_script(*arguments, **variables):
        command = [sys.executable, "script.py", *arguments]
        return subprocess.Popen(command, cwd=tmp_path, env=environment | variables, stderr=subprocess.PIPE, text=True)

    return start_script


def read_stderr(process):
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    return stderr


def test_cache_serves_later_processes_with_any_thread_count(start_script):
    assert read_stderr(start_script("parallel", "f4", NUMBA_NUM_THREADS="2")) == NOTICE
    assert read_stderr(start_script("parallel", "f4", NUMBA_NUM_THREADS="3")) == ""
    assert read_stderr(start_script("serial", "f4")) == ""


def test_concurrent_processes_cache_each_signature_separately(start_script, tmp_path):
    processes = [start_script("serial", *dtypes) for dtypes in (("f4", "i2"), ("f8", "u1"))]
    assert [read_stderr(process) for process in processes] == [NOTICE] * 2
    # With one index and one data file per signature, no order of writes can confuse them.
    assert [len(list(tmp_path.glob(f"__pycache__/*.{suffix}"))) for suffix in ("nbi", "nbc")] == [4, 4]
    assert read_stderr(start_script("serial", "u1", "i2", "f8", "f4")) == ""


def test_concurrent_processes_compile_a_signature_once(start_script):
    processes = [start_script("serial", "f4") for _ in range(2)]
    assert sorted(read_stderr(process) for process in processes) == ["", NOTICE]


@pytest.mark.skipif(os.name == "nt", reason="needs RLIMIT_FSIZE")
def test_failed_cache_write_neither_raises_nor_exposes_stale_code(start_script, tmp_path):
    assert read_stderr(start_script("serial", "f4")) == NOTICE
    (tmp_path / "script.py").write_text(SCRIPT.replace("FACTOR = 2", "FACTOR = 3"))
    # As on a nearly full disk, the index can be written and the larger data file cannot.
    assert "set NUMBA_CACHE_DIR" in read_stderr(start_script("serial", "f4", MAX_FILE_BYTES="4096"))
    assert [len(list(tmp_path.glob(f"__pycache__/*.{suffix}"))) for suffix in ("nbi", "nbc")] == [2, 1]
    assert read_stderr(start_script("serial", "f4")) == NOTICE


@pytest.mark.skipif(os.name == "nt", reason="the user cache directory is not read from the environment")
def test_read_only_install_falls_back_to_user_cache_directory(start_script, tmp_path):
    (tmp_path / "__pycache__").touch()  # Unlike a permission, a file in place of the directory also blocks root.
    assert [read_stderr(start_script("serial", "f4")) for _ in range(2)] == [NOTICE, ""]
    assert list((tmp_path / "home").rglob("*.nbc"))
    unwritable_home = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), tmp_path / "__pycache__")
    assert "set NUMBA_CACHE_DIR" in read_stderr(start_script("serial", "f4", **unwritable_home))


def test_resample_uses_one_kernel_signature_for_all_dtypes_and_dimensions(monkeypatch):
    signatures, kernel = set(), sample_kernels._gather_values

    def record_signature(*arguments):
        signatures.add(tuple(numba.typeof(value.numpy() if torch.is_tensor(value) else value) for value in arguments))
        kernel(*arguments)

    monkeypatch.setattr(sample_kernels, "_gather_values", record_signature)
    for shape in ((6, 7, 8), (6, 7)):
        for dtype in ("u1", "i2", ">i4", "f4", "f8"):
            image = tm.Image.from_array(np.ones(shape, dtype), np.eye(4))
            tm.resample(image, image.grid.resized((5, 4, image.grid.shape[2])))
    assert len(signatures) == 1
