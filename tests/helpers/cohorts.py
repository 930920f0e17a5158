"""A small cohort of 2-D images, and readers for a cohort's outputs."""

import csv
from pathlib import Path

import numpy as np
import pytest

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom
from transmorph.geometry.random import create_random_field

SLICE_GRID = create_axis_aligned_grid((48, 56, 1), 3.0)


def write_scan(path, seed):
    """Write the head phantom with a random deformation."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    deformation = create_random_field(SLICE_GRID, np.random.default_rng(seed), 1.5, 60)
    tm.write_image(tm.resample(create_head_phantom(SLICE_GRID)[0], SLICE_GRID, deformation), path)


def write_cases(moving_by_id):
    """Write cases.csv from the moving files by case ID."""
    with Path("cases.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("id", "fixed", "moving"), *((case_id, "fixed.nii", moving) for case_id, moving in moving_by_id.items())]
        )


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Change to a directory with fixed.nii, a.nii to c.nii and their case list."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("fixed", "a", "b", "c")):
        write_scan(f"{name}.nii", seed)
    write_cases({name: f"{name}.nii" for name in "abc"})
    return tmp_path


def read_summary(output_directory="out"):
    """Return the rows of summary.csv by case ID."""
    with Path(output_directory, "summary.csv").open(newline="", encoding="utf-8-sig") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def read_output_bytes(output_directory):
    """Return the content of every output file that holds no timing."""
    patterns = ("*/*.h5", "*/*.nii.gz", "*/*.jpg", "summary.csv", "index.html")
    return {
        file.relative_to(output_directory): file.read_bytes()
        for pattern in patterns
        for file in Path(output_directory).glob(pattern)
    }
