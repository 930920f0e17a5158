"""A background process that fills the kernel cache, since Numba compiles on only one core per process."""

import atexit
import functools
import os
import subprocess
import sys
from contextlib import suppress


@functools.cache
def start_background_compilation() -> None:
    """Run `transmorph.ops.precompile` in a second process, if this one may use several threads.

    Nothing depends on its outcome: this process compiles each kernel that it does not find in the cache.
    """
    import torch  # Only here, so that the kernel cache itself needs no PyTorch.

    # In a frozen application, `sys.executable` is the application.
    if torch.get_num_threads() == 1 or not sys.executable or getattr(sys, "frozen", False):
        return
    with suppress(OSError):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "transmorph.ops.precompile"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        # Cache files are replaced atomically, and the operating system releases the locks. The last handler runs first.
        atexit.register(process.wait)
        atexit.register(process.kill)
