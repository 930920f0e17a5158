"""Error handling for SimpleITK's readers and writers, which print some errors instead of raising them."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Without the lock, two threads that redirect descriptor 2 could leave it pointing at a closed file permanently.
_stderr_lock = threading.RLock()


def check_disk_space(path: Path) -> None:
    """Raise `OSError` if a file cannot grow by one byte. ITK's writers truncate silently when the disk is full.

    Args:
        path: the file that ITK has just written.
    """
    with path.open("r+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.write(b"\0")
        file.truncate(size)


@contextmanager
def capture_simpleitk_errors() -> Iterator[Any]:
    """Capture SimpleITK's error output. On failure, its first line becomes the message of an `OSError`.

    Yields:
        The `SimpleITK` module.
    """
    import SimpleITK

    # Its C++ code writes to descriptor 2, bypassing sys.stderr.
    with _stderr_lock, tempfile.TemporaryFile() as captured:
        stderr_descriptor = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield SimpleITK
        except RuntimeError as error:
            captured.seek(0)
            raise OSError(captured.readline().decode(errors="replace").strip() or str(error)) from error
        finally:
            os.dup2(stderr_descriptor, 2)
            os.close(stderr_descriptor)
        captured.seek(0)
        # GDCM tries its 8-bit JPEG decoder on every slice, and reports the failure, before a 12-bit or 16-bit one.
        sys.stderr.writelines(line.decode(errors="replace") for line in captured if b"JPEG data precision" not in line)
