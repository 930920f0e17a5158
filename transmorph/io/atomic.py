"""Atomic output files and directories, which never overwrite an input or an unrelated file."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transmorph.errors import InputError
from transmorph.io.errors import PathName, expand_path, wrap_write_errors
from transmorph.io.journal import complete_pending_update, flush_files, replace_files
from transmorph.io.sidecars import find_data_files, get_output_data_path

MANIFEST_NAME = ".transmorph-files"
"""Lists the files of a result, to distinguish them from other files in its directory."""
DEFAULT_RESULT_FILES = ("transform.h5", "warped.nii.gz", "report.html", "metrics.json", "model.safetensors")


def check_output_file(path: PathName, overwrite: bool, inputs: Iterable[PathName] = ()) -> None:
    """Raise `InputError` if `path` is not writable, is an input, or exists without `overwrite`.

    Args:
        path: the output file.
        overwrite: whether an existing file may be replaced.
        inputs: files that must not be replaced, under any name.
    """
    path = expand_path(path)
    with wrap_write_errors(path):
        _check_writable(path.parent)
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: the output path is a directory or a device. Name a file.")
        data_files = [get_output_data_path(path)] if path.suffix.lower() == ".mhd" else []
        _check_inputs_preserved([path, *data_files], inputs)
        _check_data_files(path, data_files)
        if path.exists() and not overwrite:
            raise InputError(f"{path}: the file exists. Replace it with --overwrite, or choose another name.")


def check_output_directory(
    path: PathName, overwrite: bool, inputs: Iterable[PathName] = (), file_names: Iterable[str] = DEFAULT_RESULT_FILES
) -> None:
    """Raise `InputError` if a result cannot be written to the directory `path`.

    Args:
        path: the output directory, which need not exist.
        overwrite: whether a previous result may be replaced.
        inputs: files that must not be replaced, under any name.
        file_names: the files of the new result, relative to `path`.
    """
    path = expand_path(path)
    with wrap_write_errors(path):
        _check_writable(path)
        complete_pending_update(path)
        previous_files = _find_result_files(path)
        targets = [path / name for name in file_names]
        _check_inputs_preserved(previous_files + targets, inputs)
        if previous_files and not overwrite:
            raise InputError(f"{path}: this contains an earlier result. Use --overwrite, or choose another directory.")
        for target in targets:
            if os.path.lexists(target) and target not in previous_files:
                raise InputError(f"{target}: this is not part of an earlier result. Move it, or change the output.")


@contextmanager
def write_file_atomically(path: PathName) -> Iterator[Path]:
    """Write a file in a staging directory, and rename it to `path` on success.

    Args:
        path: the output file. An existing file is replaced.

    Yields:
        A temporary path with the same name. Data files written next to it are renamed with it.
    """
    path = expand_path(path)
    check_output_file(path, overwrite=True)
    with _create_staging_directory(path.parent, path, path.parent) as staging_directory:
        yield staging_directory / path.name
        data_files = [file for file in staging_directory.iterdir() if file.name != path.name]
        _check_data_files(path, [path.parent / file.name for file in data_files])
        flush_files(files := [*data_files, staging_directory / path.name])
        for file in files:
            file.replace(path.parent / file.name)


@contextmanager
def write_directory_atomically(path: PathName, overwrite: bool, inputs: Iterable[PathName] = ()) -> Iterator[Path]:
    """Write a result in a staging directory, and move its files to `path` on success.

    Args:
        path: the output directory. Files that are not part of a previous result are preserved.
        overwrite: whether a previous result may be replaced.
        inputs: files that must not be replaced, under any name.

    Yields:
        The empty staging directory.
    """
    path, inputs = expand_path(path), list(inputs)
    check_output_directory(path, overwrite, inputs, file_names=())
    with _create_staging_directory(path if path.is_dir() else path.parent, path, path) as staging_directory:
        yield staging_directory
        files = (file for file in staging_directory.rglob("*") if not file.is_dir())
        names = sorted(file.relative_to(staging_directory).as_posix() for file in files)
        (staging_directory / MANIFEST_NAME).write_text(json.dumps(names), encoding="utf-8")
        check_output_directory(path, overwrite, inputs, names)
        names.append(MANIFEST_NAME)
        flush_files(staging_directory / name for name in names)
        if path.exists():
            old_names = [file.relative_to(path).as_posix() for file in _find_result_files(path)]
            replace_files(path, [*old_names, MANIFEST_NAME], staging_directory, names)
        else:
            staging_directory.rename(path)


def read_result_manifest(directory: Path) -> list[str]:
    """Read the manifest of a result directory.

    Args:
        directory: the result directory.

    Returns:
        The relative file names, whether or not the files exist. Empty if there is no readable manifest.
    """
    try:
        return [str(name) for name in json.loads((directory / MANIFEST_NAME).read_text(encoding="utf-8"))]
    except (OSError, ValueError, TypeError):
        return []


def remove_partial_outputs(outputs: Iterable[Path]) -> None:
    """Complete the updates that killed processes began, and remove their staging directories.

    Args:
        outputs: output files or directories. No running process may be writing them.
    """
    outputs = list(outputs)
    for output in outputs:
        with wrap_write_errors(output):
            complete_pending_update(output)
    prefixes = {_get_staging_prefix(output) for output in outputs}
    for directory in {parent for output in outputs for parent in (output, output.parent)}:
        with suppress(OSError):
            for entry in list(directory.iterdir()):
                if entry.name.rpartition("-")[0] in prefixes:
                    shutil.rmtree(entry)


def _get_staging_prefix(output: Path) -> str:
    return f".transmorph-partial-{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:12]}"


@contextmanager
def _create_staging_directory(parent: Path, output: Path, destination: Path) -> Iterator[Path]:
    """Yield a hidden directory on the file system of `output`, where a rename is atomic."""
    staging_directory = parent / f"{_get_staging_prefix(output)}-{uuid.uuid4().hex[:12]}"
    try:
        with wrap_write_errors(output):
            staging_directory.mkdir(parents=True)
            yield staging_directory
    except InputError as error:
        error.args = (str(error).replace(str(staging_directory), str(destination)),)
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _find_result_files(directory: Path) -> list[Path]:
    files = [directory / name for name in read_result_manifest(directory)]
    return [file for file in files if file.is_file() and file.parent.resolve().is_relative_to(directory.resolve())]


def _check_writable(directory: Path) -> None:
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise InputError(f"{ancestor}: this is a file, but the output needs a directory. Choose another path.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{ancestor}: there is no permission to write here. Choose another path.")


def _check_data_files(path: Path, data_files: list[Path]) -> None:
    """Reject `data_files` that would replace anything but the data files of the existing `path`."""
    for file in data_files:
        if os.path.lexists(file) and file not in find_data_files(path):
            raise InputError(f"{file}: the voxel data of {path.name} would replace this unrelated file. Move it first.")


def _check_inputs_preserved(targets: list[Path], inputs: Iterable[PathName]) -> None:
    existing_targets = [target for target in targets if target.exists()]
    for source in map(expand_path, inputs if existing_targets else ()):
        for file in (source, *find_data_files(source)):
            if file.exists() and any(file.samefile(target) for target in existing_targets):
                description = "this input" if file == source else f"this input's {file.name}"
                raise InputError(f"{source}: the output would replace {description}. Choose another output path.")
