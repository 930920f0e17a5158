"""Path validation, and conversion of operating system and file library errors to `InputError`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transmorph.errors import InputError
from transmorph.io.journal import complete_pending_update

PathName = str | os.PathLike[str]


def expand_path(path: PathName) -> Path:
    """Expand a leading `~`.

    Args:
        path: a path from the user.

    Returns:
        The expanded path.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on a file named ~x)


def require_file(path: PathName) -> Path:
    """Raise `InputError` if an input does not exist or is an empty file.

    Args:
        path: a file or a directory.

    Returns:
        The path, with `~` expanded.
    """
    expanded_path = expand_path(path)
    with wrap_read_errors(path, "a file"):
        # The input may be part of a result, as in template/subjects/ID/transform.h5, whose replacement was killed.
        for directory in (expanded_path, *expanded_path.parents[:3]):
            complete_pending_update(directory)
        if not expanded_path.exists():
            raise InputError(f"{path}: there is no such file. Check the path.")
        if expanded_path.is_file() and not expanded_path.stat().st_size:
            raise InputError(f"{path}: the file is empty. Copy or export it again.")
    return expanded_path


@contextmanager
def prefix_errors(name: PathName) -> Iterator[None]:
    """Prefix the message of any `InputError` raised in the context, so that callers need only state the cause.

    Args:
        name: the prefix, usually a file's path.
    """
    try:
        yield
    except InputError as error:
        if not str(error).startswith(f"{name}: "):
            error.args = (f"{name}: {error}",)
        raise


@contextmanager
def wrap_read_errors(name: PathName, description: str) -> Iterator[None]:
    """Convert exceptions raised while reading a file to `InputError`.

    Args:
        name: the file's path, which starts the message.
        description: the expected content, such as "an image".
    """
    try:
        with prefix_errors(name):
            yield
    except (InputError, MemoryError, ImportError, Warning):
        raise
    except PermissionError as error:
        raise InputError(f"{name}: there is no permission to read it. Check its owner and mode.") from error
    except Exception as error:  # Each library has its own errors for a corrupt file, and many are built-in types.
        raise InputError(
            f"{name}: cannot be read as {description} ({_format_cause(error)}). "
            "It is corrupt, truncated or in another format: copy or export it again."
        ) from error


@contextmanager
def wrap_write_errors(name: PathName) -> Iterator[None]:
    """Convert an `OSError` raised while writing a file to `InputError`.

    Args:
        name: the file's path, which starts the message.
    """
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{name}: cannot be written ({_format_cause(error)}). "
            "Check the free space and the permissions, or choose another path."
        ) from error


def _format_cause(error: Exception) -> str:
    """Return the last line of the message, without ITK's source file and object address."""
    lines = (getattr(error, "strerror", None) or str(error)).strip().splitlines() or [type(error).__name__]
    return re.sub(r"^.*\(0x[0-9a-fA-F]+\): |^\w+::ERROR: ", "", lines[-1]).strip(" .")[:200]
