"""Compare the affine network with the linear solver, on randomly transformed `oasis2d` test slices.

    python -m benchmarks.experiments.affine_network [--model FILE | --minutes N]

Without --model, a model is first trained with experiment=affine. Each test slice is paired with the next one, which is
rotated by up to 20 degrees, translated by up to 15 mm and scaled by up to 10%. Gain is a method's increase in Dice, as
a fraction of the solver's. "Network only" starts from the headers and, unlike the stage, has no acceptance test.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import DATA, list_subjects
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH, time_call
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.random import create_random_affine
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.io.images import read_labels
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.runner import run_stages
from transmorph.stage import ImagePair

SUBJECT_LIST = DATA / "oasis2d" / "subjects.csv"
MAX_ROTATION_DEGREES, MAX_TRANSLATION_MM, MAX_SCALE_CHANGE = 20.0, 15.0, 0.1
REPEAT_COUNT = 2


def _predict_transform(stage: NetworkStage, fixed: tm.Image, moving: tm.Image) -> tm.Transform:
    return stage(ImagePair(fixed, moving, initial_transform=tm.Affine()), tm.Affine()).transform


def _compare_methods(stage: NetworkStage, subjects: list[tuple[tm.Image, tm.Image]]) -> None:
    methods = {
        "no registration": lambda *_: tm.Affine(),
        "linear solver": lambda *images: run_stages(ImagePair(*images), [tm.Linear()])[0],
        "network only": lambda *images: _predict_transform(stage, *images),
        "network stage": lambda *images: run_stages(ImagePair(*images), [stage])[0],
    }
    rng, scores = np.random.default_rng(0), {name: [] for name in methods}
    pairs = list(zip(subjects, subjects[1:] + subjects[:1], strict=True))
    for (fixed, fixed_labels), (image, labels) in REPEAT_COUNT * pairs:
        rotation_degrees, translation_mm = rng.uniform(0, (MAX_ROTATION_DEGREES, MAX_TRANSLATION_MM))
        perturbation = create_random_affine(image.grid, rng, rotation_degrees, translation_mm, MAX_SCALE_CHANGE)
        moving = tm.resample(image, image.grid, perturbation)
        moving_labels = tm.resample(labels, image.grid, perturbation, labels=True)
        for name, method in methods.items():
            transform, seconds = time_call(method, fixed, moving)
            warped = tm.resample(moving_labels, fixed.grid, transform, labels=True)
            scores[name].append((compute_mean_dice(fixed_labels.data, warped.data, moving_labels.data), seconds))
    dice = {name: np.mean(rows, 0)[0] for name, rows in scores.items()}
    print_header("Method", "Dice", "Gain", "Median seconds")
    for name, rows in scores.items():
        gain = (dice[name] - dice["no registration"]) / (dice["linear solver"] - dice["no registration"])
        print_row(name, dice[name], f"{gain:.0%}", np.median(rows, 0)[1])


def _compare_opposite_motions(stage: NetworkStage, fixed: tm.Image) -> None:
    """Print the network's estimates of two rigid transforms whose parameters have opposite signs."""
    centre = fixed.grid.centre
    plane_basis = fixed.grid.affine[:3, fixed.grid.axes] / fixed.grid.spacing[fixed.grid.axes]
    normal = np.cross(*plane_basis.T)
    print_header("True rotation", "Estimate", "True translation, mm", "Estimate")
    for degrees, translation in ((12, (8, -5)), (-12, (-8, 5))):
        rotation = create_rotation_matrix(np.radians(degrees) * normal)
        expected = tm.Affine(create_affine_matrix(rotation, centre - rotation @ centre + plane_basis @ translation))
        actual = _predict_transform(stage, fixed, tm.resample(fixed, fixed.grid, expected.inverse()))
        matrix = plane_basis.T @ actual.linear_part() @ plane_basis
        angle = np.arctan2(matrix[1, 0] - matrix[0, 1], np.trace(matrix))
        x, y = plane_basis.T @ (actual.map_points(centre) - centre)
        print_row(f"{degrees}°", f"{np.degrees(angle):.1f}°", translation, f"({x:.1f}, {y:.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if not args.model:
            overrides = ["experiment=affine", f"data.subjects={SUBJECT_LIST}", f"minutes={args.minutes}"]
            subprocess.run([*TRANSMORPH, "train", *overrides, f"out={directory}"], check=True)
        stage = NetworkStage(TrainedModel.load(args.model or directory))
    subjects = [(tm.read_image(image), read_labels(labels)) for image, labels in list_subjects("oasis2d", "test")]
    _compare_methods(stage, subjects)
    _compare_opposite_motions(stage, subjects[0][0])


if __name__ == "__main__":
    main()
