"""Start-up of a command: cheap input checks first, and then the slow imports."""

import functools
import gc
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transmorph.io.errors import require_file

# The workflows resolve patterns, paths with {id}, inverse:PATH, FILE.json:PART and the mask `auto`.
_NON_LITERAL_PATH = re.compile(r"[*?[{:]|^auto$", re.IGNORECASE)


def preload_libraries(command: Callable[..., None]) -> Callable[..., None]:
    """Check a command's input paths, and import PyTorch and nibabel, before it runs.

    The wrapper freezes the garbage collector's objects, so it is for entry points and not for library code.

    Args:
        command: takes keyword arguments only.

    Returns:
        The wrapped command.
    """

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        _check_input_paths(options)
        # Modules are never garbage, so traversing their objects, now and at exit, only costs time.
        gc.disable()
        try:
            importlib.import_module("transmorph.io.transforms")
        finally:
            gc.freeze()
            gc.enable()
        command(**options)

    return run_command


def _check_input_paths(options: dict[str, Any]) -> None:
    """Reject a missing input before PyTorch loads. A list of several is left to the workflow, which may skip one."""
    for name, value in options.items():
        path = value[0] if isinstance(value, list) and len(value) == 1 else value
        is_input = not name.startswith("out") if isinstance(path, Path) else name == "transform" and path
        if is_input and not _NON_LITERAL_PATH.search(str(path)):
            require_file(path)
