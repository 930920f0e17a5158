"""Format version checks, which reject files from a later release instead of misreading them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transmorph.errors import InputError
from transmorph.io.errors import PathName

RESULT_VERSION = 1
"""The format version of `metrics.json` for a registration, a template or a series."""


class NewerFormatError(InputError):
    """The file is valid, but a later release wrote it."""


def check_version(name: PathName, record: Mapping[str, Any], max_version: int) -> None:
    """Raise `NewerFormatError` if a record's version is unsupported. Call this before reading its other fields.

    Args:
        name: the file's name in the message.
        record: the stored fields. Without `format_version`, the version is 1.
        max_version: the highest supported version.
    """
    if "format_version" in record and (version := record["format_version"]) > max_version:
        raise NewerFormatError(
            f"{name}: it has format version {version}, and this transmorph reads up to {max_version}. Upgrade "
            "transmorph."
        )


def check_result_version(directory: Path) -> None:
    """Check the format version of a result directory.

    Args:
        directory: the result. Its transforms are usable without `metrics.json`, so a missing or corrupt one is ignored.
    """
    with suppress(OSError, json.JSONDecodeError, UnicodeError, TypeError):
        check_version(file := directory / "metrics.json", json.loads(file.read_bytes()), RESULT_VERSION)
