"""Every reader rejects a newer format version with the same message, whatever else the file contains."""

import json
import re
from pathlib import Path

import h5py
import pytest
import safetensors.torch
import torch

import transmorph as tm
from tests.formats.jobs import is_sweep_job_finished, run_cohort, run_training
from transmorph.io.transforms import is_planar, read_grids
from transmorph.networks.checkpoint.model import read_model_ndim
from transmorph.workflows.cohort import FailedCases

NEWER_RECORD = {"format_version": 2}
PAIR = "scans/fixed.nii.gz", "scans/moving.nii.gz"
TRANSFORM, MODEL, CHECKPOINT = "result/transform.h5", "model.safetensors", "run/checkpoints/last.ckpt"
READERS = {
    "read_transform": (TRANSFORM, lambda: tm.read_transform("result")),
    "read_grids": (TRANSFORM, lambda: read_grids("result")),
    "is_planar": (TRANSFORM, lambda: is_planar("result")),
    "apply": (TRANSFORM, lambda: tm.apply("result", PAIR[1])),
    "evaluate": (TRANSFORM, lambda: tm.evaluate("result", fixed=PAIR[0], moving=PAIR[1])),
    "measure": (TRANSFORM, lambda: tm.measure("result")),
    "measure_metrics": ("result/metrics.json", lambda: tm.measure("result")),
    "apply_metrics": ("result/metrics.json", lambda: tm.apply("result", PAIR[1])),
    "initial_metrics": ("result/metrics.json", lambda: tm.register(*PAIR, initial="result")),
    "motion_metrics": ("motion/metrics.json", lambda: tm.apply("motion", "scans/series.nii.gz")),
    "convert": (TRANSFORM, lambda: tm.convert("result", "warp.nii.gz")),
    "initial": (TRANSFORM, lambda: tm.register(*PAIR, initial="result")),
    "frame": ("motion/transforms/frame_0001.h5", lambda: tm.apply("motion", "scans/series.nii.gz")),
    "template": ("template/metrics.json", lambda: tm.measure("template")),
    "subject": ("template/subjects/moving/transform.h5", lambda: tm.measure("template")),
    "load_model": (MODEL, lambda: tm.load_model(MODEL)),
    "read_model_ndim": (MODEL, lambda: read_model_ndim(MODEL)),
    "register": (MODEL, lambda: tm.register(*PAIR, model=MODEL)),
    "resume": (CHECKPOINT, run_training),
    "checkpoint": (CHECKPOINT, lambda: tm.load_model(CHECKPOINT)),
}


def write_newer_file(name):
    """Write a file of the next format version, and return the pattern of the expected error message."""
    path, version = Path(name), 2
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_group("TransMorph").attrs.update(NEWER_RECORD)
    elif path.suffix == ".safetensors":
        safetensors.torch.save_file({"weight": torch.ones(1)}, path, {"transmorph": json.dumps(NEWER_RECORD)})
    elif path.suffix == ".ckpt":
        path.parent.mkdir(exist_ok=True)
        torch.save({"format_version": (version := 3)}, path)
    else:
        path.write_text(json.dumps(NEWER_RECORD))
    cause = f"it has format version {version}, and this transmorph reads up to {version - 1}. Upgrade transmorph."
    return rf"\A(Error: )?\S*{re.escape(f'{path}: {cause}')}\Z"


@pytest.mark.parametrize("reader", READERS)
def test_reader_rejects_newer_format(reader):
    name, read_file = READERS[reader]
    pattern, content = write_newer_file(name), Path(name).read_bytes()
    with pytest.raises(tm.InputError, match=pattern):
        read_file()
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("name", [".transmorph-case", "metrics.json"])
def test_cohort_replaces_newer_case_only_with_overwrite(name):
    run_cohort(overwrite=True)
    pattern = write_newer_file(file := Path("cohort/one", name))
    with pytest.raises(FailedCases) as raised:
        run_cohort()
    assert re.match(pattern, raised.value.errors["one"])
    assert json.loads(file.read_bytes()) == NEWER_RECORD
    run_cohort(overwrite=True)
    assert json.loads(file.read_bytes())["format_version"] == 1


def test_training_replaces_newer_run_only_with_overwrite():
    write_newer_file(CHECKPOINT)
    run_training("overwrite=true")
    outcome = json.loads(Path("run/logs/outcome.json").read_bytes())
    assert (outcome["format_version"], outcome["resumed_after"]) == (1, 0)
    assert is_sweep_job_finished()

    pattern = write_newer_file("run/logs/outcome.json")
    with pytest.raises(tm.InputError, match=pattern):
        is_sweep_job_finished()
    assert not is_sweep_job_finished("overwrite=true")
