"""Evaluate the parametric stages, their optimizers and their density estimators on slices with a known transform.

    python -m benchmarks.experiments.parametric [slices] [homography] [optimizers] [densities]

The translation error is measured at the rotation centre of truth.csv. Seconds are per pair, including reading and
excluding imports.
"""

import argparse
import csv

import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_call
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.solvers.parametric.base import DENSITY_ESTIMATORS
from transmorph.solvers.parametric.optimizers import OPTIMIZERS

ITK, OXFORD = (DATA / "registration2d" / name for name in ("itk", "oxford"))
CENTRE = np.array([-110.0, -128.0, 0.0])  # The pixel (x, y) is at RAS (-x, -y, 0).
PD, T1, MOVING = "pd_border20.png", "t1_border20.png", "pd_r10x13y17.png"


def read_ground_truth() -> dict[str, tm.Affine]:
    """Return the true fixed-to-moving transform for the file name of each moving slice in `ITK`."""
    transforms = {}
    for row in csv.DictReader((ITK / "truth.csv").read_text().splitlines()):
        degrees, scale, x, y = (float(row[f"fitted_{name}"]) for name in ("angle_deg", "scale", "tx", "ty"))
        linear = create_rotation_matrix(np.radians([0, 0, degrees])) * (scale, scale, 1)
        transforms[row["moving"]] = tm.Affine(create_affine_matrix(linear, CENTRE - linear @ CENTRE - (x, y, 0)))
    return transforms


def _evaluate_pair(fixed: str, moving: str, **options: object) -> str:
    """Return three table cells: the error in pixels, the error in degrees, and the seconds."""
    result, seconds = time_call(tm.register, ITK / fixed, ITK / moving, **options)
    actual, expected = result.transform, read_ground_truth()[moving]
    residual = actual.linear_part() @ np.linalg.inv(expected.linear_part())
    error_pixels = np.linalg.norm(actual.map_points(CENTRE) - expected.map_points(CENTRE))
    error_degrees = abs(np.degrees(np.arctan2(residual[1, 0], residual[0, 0])))
    return f"{error_pixels:.3f} | {error_degrees:.3f} | {seconds:.2f}"


def _report_slices() -> None:
    print_header("Moving", "Stage", "PD: pixels", "Degrees", "Seconds", "T1: pixels", "Degrees", "Seconds")
    for moving, stage in zip(read_ground_truth(), ("translation", "rigid", "rigid", "similarity"), strict=True):
        print_row(f"`{moving}`", f"`{stage}`", *(_evaluate_pair(fixed, moving, stages=stage) for fixed in (PD, T1)))


def _report_homography() -> None:
    print_header("Views", "Stages", "Mean, pixels", "Largest", "Seconds")
    pixels = np.mgrid[0:800:10, 0:640:10, 1:2].reshape(3, -1).T
    for view, stages in ((2, "affine"), (2, "projective"), (3, "projective")):
        result, seconds = time_call(tm.register, OXFORD / "graf1.png", OXFORD / f"graf{view}.png", stages=stages)
        actual = -result.transform.map_points(pixels * (-1, -1, 0))[:, :2]
        expected = pixels @ np.loadtxt(OXFORD / f"graf_H1to{view}.txt").T
        errors = np.linalg.norm(actual - expected[:, :2] / expected[:, 2:], axis=1)
        print_row(f"1 to {view}", f"`{stages}`", *(f"{value:.2f}" for value in (errors.mean(), errors.max(), seconds)))


def _report_optimizers() -> None:
    """Disable the multi-start search, so that each optimizer must recover the full 10 degrees and 21 pixels."""
    print_header("Optimizer", "PD, `ncc`: pixels", "Degrees", "Seconds", "T1, `mi`: pixels", "Degrees", "Seconds")
    for name in ("auto", *OPTIMIZERS):
        cells = []
        for fixed, metric in ((PD, "ncc"), (T1, "mi")):
            try:
                stage = tm.Linear("rigid", metric, optimizer=name, search=False)
                cells.append(_evaluate_pair(fixed, MOVING, stages=[stage]))
            except tm.InputError:
                cells.append("rejected | |")
        print_row(f"`{name}`", *cells)


def _report_densities() -> None:
    titles = "All voxels: pixels", "Degrees", "Seconds", "5,000 samples: pixels", "Degrees", "Seconds"
    print_header("Density, T1, `mi`", *titles)
    for name in DENSITY_ESTIMATORS:
        options = {"stages": "rigid", "metric": "mi", "density": name}
        print_row(f"`{name}`", *(_evaluate_pair(T1, MOVING, **options, samples=count) for count in (None, 5000)))
    print_row("`--preset arimoto-rigid`", "", "", "", _evaluate_pair(T1, MOVING, preset="arimoto-rigid"))


def main() -> None:
    reports = {
        "slices": _report_slices,
        "homography": _report_homography,
        "optimizers": _report_optimizers,
        "densities": _report_densities,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(reports))
    args = parser.parse_args()
    for options in ({}, {"samples": 1000}):  # Loads the kernels and SciPy.
        tm.register(ITK / T1, ITK / MOVING, stages="rigid", **options)
    for part in args.parts:
        reports[part]()


if __name__ == "__main__":
    main()
