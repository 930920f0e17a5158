"""Inputs survive, shared outputs hold no private path, and faults of the environment cost no result."""

import multiprocessing
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import transmorph as tm
from tests.helpers.cohorts import SLICE_GRID, read_summary, study  # noqa: F401
from tests.helpers.phantoms import create_head_phantom
from transmorph.cli.main import main
from transmorph.runtime.threads import limit_threads
from transmorph.workflows.cohort import FailedCases

pytestmark = pytest.mark.usefixtures("study")


@pytest.mark.parametrize(
    ("path", "run_workflow"),
    [
        ("out/warped.nii.gz", lambda image: tm.register("b.nii", image, out="out", stages="rigid", overwrite=True)),
        ("a.nii", lambda image: tm.segment(image, "a.nii", overwrite=True)),
        ("a.nii", lambda image: tm.fuse(image, "b.nii", "a.nii", overwrite=True)),
        ("a.nii", lambda image: tm.apply(tm.Affine(), image, "a.nii", reference="b.nii", overwrite=True)),
    ],
)
def test_overwrite_rejects_file_of_nibabel_input(path, run_workflow):
    tm.register("fixed.nii", "a.nii", out="out", stages="rigid")
    expected = Path(path).read_bytes()
    with pytest.raises(tm.InputError, match="would replace this input"):
        run_workflow(nibabel.load(path))
    assert Path(path).read_bytes() == expected


def test_cohort_files_hold_no_absolute_path(tmp_path):
    for name in ("a", "b"):
        (directory := tmp_path / "private" / name).mkdir(parents=True)
        shutil.copy(f"{name}.nii", directory / "t1.nii")
    (tmp_path / "private/b/t1.nii").write_text("corrupt")
    rows = [f"{name},{tmp_path / 'fixed.nii'},{tmp_path / 'private' / name / 't1.nii'}" for name in "abc"]
    Path("cases.csv").write_text("\n".join(["id,fixed,moving", *rows]))
    with pytest.raises(FailedCases) as raised:
        tm.register(pairs=tmp_path / "cases.csv", out=tmp_path / "out", stages="rigid", workers=0)
    assert str(tmp_path) in raised.value.errors["b"]
    summary = read_summary()
    assert (summary["a"]["fixed"], summary["a"]["moving"]) == ("fixed.nii", str(Path("a/t1.nii")))
    assert summary["b"]["reasons"].startswith(f"{Path('b/t1.nii')}: ")
    contents = b"".join(file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    assert b"private" not in contents and tmp_path.name.encode() not in contents


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_standard_output_does_not_stop_cohort(monkeypatch):
    arguments = "transmorph register --pairs cases.csv -o out --stages rigid --workers 0"
    monkeypatch.setattr(sys, "argv", arguments.split())
    with Path("/dev/full").open("w") as full_device, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full_device)
        with pytest.raises(SystemExit, match=r"standard output cannot be written \(No space left"):
            main()
    assert sorted(file.parent.name for file in Path("out").glob("*/transform.h5")) == ["a", "b", "c"]


@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_labels_outside_their_image_are_rejected(role):
    image, labels = create_head_phantom(SLICE_GRID)
    distant_affine = SLICE_GRID.affine + np.outer([1000, 0, 0, 0], [0, 0, 0, 1])
    inputs = {"fixed": image, "moving": image, "fixed_labels": labels, "moving_labels": labels}
    inputs[f"{role}_labels"] = tm.Image(labels.data, tm.Grid(SLICE_GRID.shape, distant_affine))
    for run_workflow in (tm.register, tm.evaluate):
        with pytest.raises(tm.InputError, match="labels are outside the image"):
            run_workflow(**inputs)


def register_on_two_threads():
    with limit_threads(2):
        torch.ones(2**20).exp()  # Large enough to use OpenMP's thread pool.
    tm.register("fixed.nii", "a.nii", stages="rigid", threads=2, out=f"out-{multiprocessing.current_process().name}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_register_runs_in_process_forked_after_threads():
    register_on_two_threads()
    process = multiprocessing.get_context("fork").Process(target=register_on_two_threads, name="child", daemon=True)
    process.start()
    process.join(timeout=120)
    process.kill()
    assert process.exitcode == 0 and Path("out-child/transform.h5").exists()
