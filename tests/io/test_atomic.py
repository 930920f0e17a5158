import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from transmorph.errors import InputError
from transmorph.io.atomic import (
    MANIFEST_NAME,
    check_output_directory,
    check_output_file,
    write_directory_atomically,
    write_file_atomically,
)
from transmorph.io.errors import require_file


def write_result(directory, files, overwrite=False, inputs=()):
    with write_directory_atomically(directory, overwrite, inputs) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)


def read_contents(directory):
    paths = [path for path in directory.rglob("*") if path.name != MANIFEST_NAME]
    return {str(path.relative_to(directory)): path.is_file() and path.read_text() for path in paths}


def test_write_directory_atomically_creates_directory_only_on_success(tmp_path):
    with write_directory_atomically(tmp_path / "a/b", overwrite=False) as staging_directory:
        (staging_directory / "x").write_text("1")
        assert not (tmp_path / "a/b").exists()
    assert read_contents(tmp_path) == {"a": False, "a/b": False, "a/b/x": "1"}
    assert (tmp_path / "a/b").stat().st_mode == (tmp_path / "a").stat().st_mode


def test_overwrite_replaces_only_files_of_previous_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scan.nii").write_text("user")
    write_result(".", {"transform.h5": "old", "logs/stale": "old", "kept/stale": "old"}, inputs=["scan.nii"])
    Path("kept/notes").write_text("user")
    with pytest.raises(InputError, match=r"earlier result.*--overwrite"):
        check_output_directory(".", overwrite=False)
    write_result(".", {"transform.h5": "new"}, overwrite=True, inputs=["scan.nii"])
    assert read_contents(Path()) == {"scan.nii": "user", "kept": False, "kept/notes": "user", "transform.h5": "new"}


def test_write_directory_atomically_rejects_replacing_unrelated_file(tmp_path):
    (tmp_path / "warped.nii.gz").write_text("ANTs")
    with pytest.raises(InputError, match="not part of an earlier result"):
        check_output_directory(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="not part of an earlier result"):
        write_result(tmp_path, {"a": "1", "warped.nii.gz": "new"}, overwrite=True)
    assert read_contents(tmp_path) == {"warped.nii.gz": "ANTs"}


def test_check_output_rejects_replacing_input_through_symlink(tmp_path):
    write_result(tmp_path / "out", {"jacobian.nii": "old"})
    (tmp_path / "link.nii").symlink_to(tmp_path / "out/jacobian.nii")
    with pytest.raises(InputError, match="would replace this input"):
        check_output_directory(tmp_path / "out", True, [tmp_path / "link.nii"])
    with pytest.raises(InputError, match="would replace this input"):
        check_output_file(tmp_path / "out/jacobian.nii", True, [tmp_path / "link.nii"])
    with pytest.raises(InputError, match="--overwrite"):
        check_output_file(tmp_path / "out/jacobian.nii", False)


def test_overwrite_ignores_manifest_entries_outside_directory(tmp_path):
    (tmp_path / "scan").write_text("user")
    write_result(tmp_path / "out", {"a": "old"})
    (tmp_path / "out" / MANIFEST_NAME).write_text(json.dumps(["a", "../scan", str(tmp_path / "scan")]))
    write_result(tmp_path / "out", {"a": "new"}, overwrite=True)
    assert read_contents(tmp_path) == {"scan": "user", "out": False, "out/a": "new"}


def test_failed_write_preserves_previous_output(tmp_path, monkeypatch):
    write_result(tmp_path, expected := {"a": "old", "b": "old"})
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(tmp_path, overwrite=True) as staging_directory:
        (staging_directory / "a").write_text("partial")
        raise KeyboardInterrupt
    with (
        pytest.raises(InputError, match=r"/a: cannot be written \(No space left"),
        write_file_atomically(tmp_path / "a") as file,
    ):
        file.write_text("partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def rename_or_fail(source, target):
        if source.name == "b" and source.read_text() == "new":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        source.replace(target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(InputError, match="Permission denied"):
        write_result(tmp_path, {"a": "new", "b": "new"}, overwrite=True)
    assert read_contents(tmp_path) == expected


def test_check_output_rejects_wrong_path_type(tmp_path):
    (tmp_path / "file").write_text("user")
    for name in ("file", "file/below"):
        with pytest.raises(InputError, match="needs a directory"):
            check_output_directory(tmp_path / name, overwrite=True)
    with pytest.raises(InputError, match="Name a file"):
        check_output_file(tmp_path, overwrite=True)


@pytest.mark.parametrize("rename_count", range(9))
@pytest.mark.parametrize("resume", [require_file, lambda path: check_output_directory(path.parent, overwrite=True)])
def test_killed_overwrite_leaves_one_complete_result(tmp_path, monkeypatch, rename_count, resume):
    old, new = {"a": "old", "b": "old", "logs/stale": "old"}, {"a": "new", "b": "new", "c": "new"}
    write_result(tmp_path / "out", old)
    rename, sources = Path.rename, []

    def snapshot_then_rename(source, target):
        if len(sources) == rename_count:  # The copy is what a kill at this moment would leave.
            shutil.copytree(tmp_path / "out", tmp_path / "killed")
        sources.append(source)
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", snapshot_then_rename)
        write_result(tmp_path / "out", new, overwrite=True)
    assert len(sources) == 9
    for directory in (tmp_path / "killed").glob(".transmorph-partial-*"):  # The manual allows this.
        shutil.rmtree(directory)
    resume(tmp_path / "killed/a")
    assert read_contents(tmp_path / "killed") == (new if rename_count else old | {"logs": False})
    assert json.loads((tmp_path / "killed" / MANIFEST_NAME).read_text()) == list(new if rename_count else old)


def test_journal_moves_nothing_outside_directory(tmp_path):
    (pending := tmp_path / "out/.transmorph-pending").mkdir(parents=True)
    (tmp_path / "scan").write_text("user")
    (pending / ".journal").write_text(json.dumps([["../scan", ".transmorph-pending/.replaced-0"]]))
    require_file(tmp_path / "out")
    assert read_contents(tmp_path) == {"scan": "user", "out": False}


def test_outputs_are_flushed_before_rename(tmp_path, monkeypatch):
    flushed_inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed_inodes.append(os.fstat(descriptor).st_ino))
    write_result(tmp_path / "out", {"a": "1"})
    with write_file_atomically(tmp_path / "b") as file:
        file.write_text("2")
    assert {(tmp_path / name).stat().st_ino for name in ("out/a", "b")} <= set(flushed_inodes)
