import psutil
import pytest
import torch

from transmorph.runtime import memory
from transmorph.runtime.memory import _read_cgroup_free_bytes, get_available_memory

CPU = torch.device("cpu")
CGROUP_FILES = {
    "version 2, limit on the parent cgroup": {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/task/memory.stat": "anon 100\nfile 500\nshmem 0\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 250\nfile 700\nshmem 50\n",
    },
    "version 1, container with only its cgroup mounted": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.stat": "rss 7\ntotal_cache 700\ntotal_rss 300\n",
    },
}


@pytest.mark.parametrize("name", CGROUP_FILES)
def test_cgroup_free_bytes_count_page_cache_as_free(tmp_path, name):
    assert not list(_read_cgroup_free_bytes(tmp_path))
    for file, text in CGROUP_FILES[name].items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
    assert list(_read_cgroup_free_bytes(tmp_path)) == [700]


@pytest.mark.parametrize("per_cpu", [False, True])
def test_available_memory_is_slurm_limit_minus_rss(monkeypatch, per_cpu):
    megabytes = psutil.Process().memory_info().rss // 2**20 + 200
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv(
        *(("SLURM_MEM_PER_CPU", str(megabytes // 4)) if per_cpu else ("SLURM_MEM_PER_NODE", str(megabytes)))
    )
    assert get_available_memory(CPU) == pytest.approx(200 * 2**20, rel=0.1)


def test_available_memory_is_minimum_over_limits(monkeypatch):
    assert 0 < get_available_memory(CPU) <= psutil.virtual_memory().total
    monkeypatch.setattr(memory, "_read_cgroup_free_bytes", lambda root: [2**50, 1234])
    assert get_available_memory(CPU) == 1234


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.", True),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", True),
        ("unsupported memory format", False),
    ],
)
def test_is_out_of_memory_recognizes_allocator_messages(message, expected):
    assert memory.is_out_of_memory(RuntimeError(message)) == expected
