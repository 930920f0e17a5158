"""Locking and resuming an output directory.

A run holds a lock while it writes. After a result is complete, it stores a JSON record with the fingerprint of the
inputs and options. A later run skips the work if that fingerprint equals its own.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from transmorph.errors import InputError
from transmorph.io.atomic import write_file_atomically
from transmorph.io.errors import wrap_write_errors
from transmorph.io.versions import check_version


@contextmanager
def lock_directory(directory: Path, lock_name: str, timeout_seconds: float = 0) -> Iterator[None]:
    """Create a directory and hold its lock. The operating system releases the lock of a killed process.

    Args:
        directory: The output directory.
        lock_name: The path of the lock file, relative to `directory`.
        timeout_seconds: How long to wait for another process to release the lock.
    """
    with wrap_write_errors(directory):
        (directory / lock_name).parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(directory / lock_name).acquire(timeout=timeout_seconds)
        except Timeout:
            raise InputError(
                f"{directory}: another run holds the lock on this directory. "
                "Wait for it, stop it, or choose another output directory."
            ) from None
    with lock:
        yield


def read_record(path: Path, max_version: int | None = None) -> dict[str, Any]:
    """Read the record of a finished result.

    Args:
        path: The JSON file.
        max_version: The newest format version to accept; None accepts any.

    Returns:
        The record; empty if the file is missing or corrupt.
    """
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if max_version is not None:
        check_version(path, record, max_version)
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write the record of a finished result atomically.

    Args:
        path: The JSON file.
        record: Its content.
    """
    with write_file_atomically(path) as staging_path:
        staging_path.write_text(json.dumps(record, indent=1), encoding="utf-8")
