"""Smoke-test an installation with a new user's first commands, on tiny synthetic images.

Run it in an empty directory, with the installation's interpreter.
"""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage


def _run_transmorph(arguments: str, expected_exit_code: int = 0) -> str:
    """Run the console script, and return its combined standard output and standard error."""
    print("transmorph", arguments, flush=True)
    command = [Path(sys.executable).with_name("transmorph"), *arguments.split()]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert process.returncode == expected_exit_code and "Traceback" not in process.stdout, process.stdout
    return process.stdout


def _write_phantom_pair() -> None:
    """Write images and label maps of a sphere of three tissues. The moving one is translated by two voxels."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(24, 26, 22)), 1.5)
    sphere = np.linalg.norm(np.indices(noise.shape).T - np.divide(noise.shape, 2), axis=-1).T < 8
    labels = (1 + np.digitize(noise / noise.std(), (-0.5, 0.5))) * sphere
    for directory, values in (("scans", ndimage.gaussian_filter(300.0 * labels, 0.5)), ("labels", labels)):
        Path(directory).mkdir()
        for role, translation in (("fixed", 0), ("moving", 2)):
            image = nibabel.Nifti1Image(np.roll(values, translation, 0).astype(np.int16), np.diag([3.0, 3, 3, 1]))
            image.to_filename(f"{directory}/{role}.nii.gz")


def _check_registration(output_directory: str, options: str = "") -> dict:
    """Register the pair, check its Dice and its report, and return the content of metrics.json."""
    labels = "--fixed-labels labels/fixed.nii.gz --moving-labels labels/moving.nii.gz"
    _run_transmorph(f"register scans/fixed.nii.gz scans/moving.nii.gz {labels} -o {output_directory} {options}")
    metrics = json.loads(Path(output_directory, "metrics.json").read_bytes())
    assert metrics["before"]["dice"] < 0.6 and metrics["after"]["dice"] > 0.9, metrics
    assert "<canvas" in Path(output_directory, "report.html").read_text(encoding="utf-8")
    return metrics


_write_phantom_pair()
assert metadata.version("transmorph-registration") in _run_transmorph("--version")
assert "register" in _run_transmorph("--help")
_check_registration("default")
assert _check_registration("pretrained", "--model brain")["model_sha256"]
_run_transmorph("train experiment=quick data.subjects=scans out=run steps=2")
assert _check_registration("trained", "--model run")["model_sha256"]
assert "pip install nilearn" in _run_transmorph("demo", expected_exit_code=1)
print("The installed package works.")
