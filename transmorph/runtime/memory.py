"""Available memory and detection of out-of-memory errors."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch


def get_available_memory(device: torch.device) -> float:
    """Return the memory that this process can still allocate.

    Args:
        device: a GPU, or the CPU, for which the limits of cgroups, RLIMIT_AS and Slurm apply.

    Returns:
        The free memory in bytes. On a GPU it includes the blocks that PyTorch's allocator has cached.
    """
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    import psutil

    process = psutil.Process()
    usage, free_bytes = process.memory_info(), [psutil.virtual_memory().available, *_read_cgroup_free_bytes(Path("/"))]
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free_bytes.append(limit - usage.vms)
    # Slurm may enforce its limit by polling, without a cgroup.
    cpu_limit_mb = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if limit_mb := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpu_limit_mb:
        free_bytes.append(limit_mb * 2**20 - usage.rss)
    return max(min(free_bytes), 0)


def _read_cgroup_free_bytes(root: Path) -> Iterator[int]:
    """Yield the bytes below the limit of each Linux cgroup that contains this process. Page cache counts as free."""
    cgroup_file = root / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, name = line.split(":", 2)
        limit_file, prefix = ("memory.limit_in_bytes", "total_") if controllers else ("memory.max", "")
        for group in (Path(name), *Path(name).parents):
            directory = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # Another controller, a cgroup outside the container, or "max".
                statistics = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                used_bytes = sum(int(statistics.get(prefix + key, 0)) for key in ("rss", "anon", "shmem"))
                yield int((directory / limit_file).read_text()) - used_bytes


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a MemoryError, or the RuntimeError that PyTorch's allocators raise."""
    if isinstance(error, RuntimeError):
        # CUDA's message, and that of the CPU allocator on POSIX and on Windows.
        return any(fragment in str(error) for fragment in ("out of memory", "allocate memory", "not enough memory"))
    return isinstance(error, MemoryError)
