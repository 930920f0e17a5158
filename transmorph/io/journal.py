"""Replacement of the files in a directory, with a journal so that a later process can complete it after a kill."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PENDING_NAME = ".transmorph-pending"
"""The subdirectory that holds the new and the replaced files while an update is incomplete."""
_JOURNAL_NAME = ".journal"


def flush_files(files: Iterable[Path]) -> None:
    """Flush files to disk, so that a power failure after their rename cannot leave them empty.

    Args:
        files: closed files that this process may write.
    """
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def replace_files(directory: Path, old_names: list[str], staging_directory: Path, new_names: list[str]) -> None:
    """Replace files in `directory`, which may be a mount or a working directory and so is never renamed itself.

    An exception undoes the update. After a kill, `complete_pending_update` finishes it.

    Args:
        directory: the directory to update.
        old_names: the files to remove, relative to `directory`.
        staging_directory: holds the new files, flushed, on the same file system. It is consumed.
        new_names: the files to add, relative to both directories.
    """
    moves = [(name, f"{PENDING_NAME}/.replaced-{index}") for index, name in enumerate(old_names)]
    moves += [(f"{PENDING_NAME}/{name}", name) for name in new_names]
    (staging_directory / _JOURNAL_NAME).write_text(json.dumps(moves), encoding="utf-8")
    flush_files([staging_directory / _JOURNAL_NAME])
    staging_directory.rename(directory / PENDING_NAME)
    _apply_journal(directory, undo_on_error=True)


def complete_pending_update(directory: Path) -> None:
    """Finish the `replace_files` of a killed process, if there is one. Wait for that of a running process.

    Args:
        directory: any path.
    """
    if os.path.lexists(directory / PENDING_NAME):
        _apply_journal(directory, undo_on_error=False)


def _apply_journal(directory: Path, undo_on_error: bool) -> None:
    journal = directory / PENDING_NAME / _JOURNAL_NAME
    try:
        with _lock_file(journal.with_name(".lock")):
            moves = _read_moves(directory, journal)
            try:
                _rename_files(moves)
            except BaseException:
                if undo_on_error:
                    _rename_files((target, source) for source, target in reversed(moves))
                    journal.unlink()
                raise
            journal.unlink(missing_ok=True)
    finally:
        if not journal.exists():
            shutil.rmtree(journal.parent, ignore_errors=True)
    subdirectories = {parent for source, _ in moves for parent in source.relative_to(directory).parents[:-1]}
    for subdirectory in sorted(subdirectories, reverse=True):
        with suppress(OSError):  # It is not empty.
            (directory / subdirectory).rmdir()


def _read_moves(directory: Path, journal: Path) -> list[tuple[Path, Path]]:
    """Return the journal's renames that stay inside `directory`; none if another process has completed them."""
    names = json.loads(journal.read_bytes()) if journal.exists() else []
    moves, root = [(directory / source, directory / target) for source, target in names], directory.resolve()
    return [move for move in moves if all(path.parent.resolve().is_relative_to(root) for path in move)]


def _rename_files(moves: Iterable[tuple[Path, Path]]) -> None:
    """Perform the renames that are still outstanding, so that repeating an interrupted sequence is harmless."""
    for source, target in moves:
        if os.path.lexists(source) and not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(NotImplementedError):  # The file system has no locks.
            stack.enter_context(FileLock(path))
        yield
