import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

import transmorph as tm
from transmorph.geometry.transform import DisplacementFieldTransform

HEAVY_MODULES = {"torch", "numpy", "numba", "scipy", "nibabel", "hydra", "omegaconf"}
# Typer needs pydantic only to convert values.
MODULES_UNUSED_BY_HELP = HEAVY_MODULES | {"pydantic"}
RUNNER_SCRIPT = """
import sys
from transmorph.cli.main import main
for line in sys.argv[1:]:
    sys.argv = ["transmorph", *line.split()]
    try:
        main()
    except SystemExit as exit_error:
        if exit_error.code:
            print(exit_error.code)
print(*sys.modules)
"""


def run_commands(directory, *lines):
    """Run command lines in one new process, and return their output and the imported modules."""
    process = subprocess.run(
        [sys.executable, "-c", RUNNER_SCRIPT, *lines], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    output, _, modules = process.stdout.rstrip().rpartition("\n")
    return output, set(modules.split())


def test_help_imports_no_heavy_library(tmp_path):
    from transmorph.cli.main import app

    names = [command.callback.__name__ for command in app.registered_commands]
    output, modules = run_commands(tmp_path, "--help", "apply -h", *(f"{name} --help" for name in names))
    assert not MODULES_UNUSED_BY_HELP & modules
    assert output.count("Usage: transmorph") == len(names)
    assert "# probability of flipping" in output
    assert "voxelmorph (by default transmorph)" in output


def test_invalid_arguments_are_rejected_before_torch_import(tmp_path):
    (tmp_path / "a.nii").write_text("only its presence is checked")
    missing = [
        "register a.nii missing -o out",
        "register a.nii a.nii --fixed-mask auto --initial missing -o out",
        "apply missing a.nii -o b.nii",
        "convert missing b.nii",
        "evaluate --pairs missing",
        "segment missing -o b.nii",
    ]
    output, modules = run_commands(tmp_path, *missing, "register a.nii a.nii -o out --threads many", "apply --nothing")
    assert output.splitlines() == ["Error: missing: there is no such file. Check the path."] * len(missing) + ["2"] * 2
    assert not HEAVY_MODULES & modules


def test_nifti_commands_import_only_required_modules(tmp_path):
    nib.Nifti1Image(np.random.default_rng(0).random((6, 7, 8), np.float32), np.eye(4)).to_filename(tmp_path / "a.nii")
    field = DisplacementFieldTransform(tm.Image.from_array(np.full((6, 7, 8, 3), 0.3, np.float32), np.eye(4)))
    tm.write_transform(field, tmp_path / "t.h5", field.grid, field.grid)
    lines = ["apply t.h5 a.nii -o b.nii.gz", "convert t.h5 -o w.nii", "evaluate --fixed a.nii --moving b.nii.gz"]
    # A process that has to compile a kernel imports more.
    tm.evaluate(fixed=tmp_path / "a.nii", moving=tm.apply(field, tmp_path / "a.nii"))
    output, modules = run_commands(tmp_path, *lines)
    assert output.count("Written to") == 2
    assert "SSIM" in output
    # pydicom and PIL are not listed, since nibabel imports pydicom, which imports PIL.
    # Nor is scipy.linalg, which Numba imports when it loads a cached kernel.
    unused_packages = {"SimpleITK", "nrrd", "nitransforms", "matplotlib", "sympy", "transmorph.networks"}
    assert not modules & (unused_packages | {"scipy.ndimage", "scipy.spatial"})


@pytest.mark.parametrize(
    ("arguments", "status", "expected_output"),
    [(["--version"], 0, "transmorph "), (["convert", "missing", "b"], 1, "")],
)
def test_process_exit_sets_status_and_flushes_output(tmp_path, arguments, status, expected_output):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    process = subprocess.run(
        [sys.executable, "-m", "transmorph", *arguments], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == status
    assert process.stdout.decode().startswith(expected_output)
