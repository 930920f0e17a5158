"""Compare the verdict with the true outcome of real, degraded and corrupted registrations, and measure its overhead.

    python -m benchmarks.experiments.verdict [--calibration] [--verbose]

A run is wrong if its Dice is under 80% of the achievable one, if its points are over 3 voxels off on average, or if 5%
of them are over 6 voxels off. A pair with neither labels nor points is assumed to be right, and other anatomy to be
wrong. A rejected input is counted as failed.
--calibration runs the suite on which the thresholds were set (see verdict_cases.py).
--verbose prints the verdict and the evidence of every run.
"""

import argparse
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

import transmorph as tm
from benchmarks.experiments.cases import compute_verdict_cost
from benchmarks.experiments.verdict_cases import (
    VerdictCase,
    create_corrupted_cases,
    create_degraded_cases,
    generate_real_cases,
    generate_simulated_cases,
)
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row
from transmorph.errors import InputWarning

MIN_DICE_RATIO, MAX_MEAN_ERROR_VOXELS, MAX_LOCAL_ERROR_VOXELS = 0.8, 3, 6
# The achievable Dice is that of the pair's default result, or this value if it is higher.
MIN_ACHIEVABLE_DICE = {"abdomen_ct_mr": 0.6, "cardiac_lge": 0.8}
DEGRADED_PAIR_COUNTS = defaultdict(lambda: 1, {"hippocampus": 6, "oasis2d": 6, "liver_mr": 2, "acdc": 2, "ixi": 2})
CORRUPTED_PAIR_COUNTS = {"ixi": 1, "hippocampus": 4, "oasis2d": 4, "acdc": 1}
CALIBRATION_CORRUPTED_PAIR_COUNTS = {"ixi": 1, "hippocampus": 20, "oasis2d": 10}
UNRELATED_IMAGES = {
    "ixi": "chaos/01_image.nii.gz",
    "hippocampus": "acdc/001_ed_image.nii.gz",
    "oasis2d": "registration2d/hands/fixed.jpg",
    "acdc": "lung_ct/moving_image.mha",
}


class Run(NamedTuple):
    """One assessed registration.

    Attributes:
        group: the data set.
        condition: `real`, or the name of a degradation or corruption.
        is_wrong: the true outcome.
        scores: the Dice ratio and the point errors that decided it.
        metrics: the result's metrics.
    """

    group: str
    condition: str
    is_wrong: bool
    scores: dict[str, float]
    metrics: dict[str, Any]


def _score_run(case: VerdictCase, condition: str, result: tm.Result, achievable_dice: float) -> Run:
    scores, is_wrong = {}, condition == "other anatomy"
    if case.fixed_labels:
        scores["dice_ratio"] = result.metrics["after"]["dice"] / achievable_dice
        is_wrong |= scores["dice_ratio"] < MIN_DICE_RATIO
    if case.points:
        errors = np.linalg.norm(result.transform.map_points(case.points[0]) - case.points[1], axis=1) / case.voxel_mm
        scores |= {"mean_voxels": float(errors.mean()), "local_voxels": float(np.quantile(errors, 0.95))}
        is_wrong |= scores["mean_voxels"] > MAX_MEAN_ERROR_VOXELS or scores["local_voxels"] > MAX_LOCAL_ERROR_VOXELS
    return Run(case.group, condition, is_wrong, {name: round(x, 2) for name, x in scores.items()}, result.metrics)


def generate_runs(suite: str) -> Iterator[Run]:
    """Register and score every case of the suite `calibration` or `test`."""
    pair_counts, is_calibration = Counter(), suite == "calibration"
    corrupted_pair_counts = CALIBRATION_CORRUPTED_PAIR_COUNTS if is_calibration else CORRUPTED_PAIR_COUNTS
    for case in generate_real_cases(suite):
        result, variants = case.register(), {}
        achievable_dice = max(result.metrics["after"].get("dice", 0), MIN_ACHIEVABLE_DICE.get(case.group, 0))
        yield (run := _score_run(case, "real", result, achievable_dice))
        if run.is_wrong:
            continue
        pair_counts[case.group] += 1
        if (seed := pair_counts[case.group]) <= DEGRADED_PAIR_COUNTS[case.group] or is_calibration:
            variants |= create_degraded_cases(suite, case, result.transform, pair_counts.total())
        if seed <= corrupted_pair_counts.get(case.group, 0):
            unrelated = tm.read_image(DATA / UNRELATED_IMAGES[case.group])
            variants |= create_corrupted_cases(suite, case, result.transform, unrelated, seed)
        for condition, variant in variants.items():
            try:
                yield _score_run(variant, condition, variant.register(), achievable_dice)
            except tm.InputError:
                yield Run(case.group, condition, True, {}, {"verdict": "failed"})
    for case in generate_simulated_cases() if is_calibration else ():
        yield _score_run(case, "real", case.register(), 1)


def _print_counts(title: str, runs_by_name: dict[str, list[Run]], has_cost: bool) -> None:
    print_header(title, "Right", "of them `ok`", "Wrong", "of them not `ok`", *["Added time"] * has_cost)
    all_runs = [run for runs in runs_by_name.values() for run in runs]
    for name, runs in (*runs_by_name.items(), ("all", all_runs)):
        right, wrong = ([run.metrics["verdict"] for run in runs if run.is_wrong == flag] for flag in (False, True))
        costs = [f"{mean(compute_verdict_cost(run.metrics) for run in runs):.0%}"] if has_cost else []
        print_row(name, len(right), right.count("ok"), len(wrong), len(wrong) - wrong.count("ok"), *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calibration", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    suite = "calibration" if args.calibration else "test"
    next(generate_real_cases(suite)).register()  # Loads the kernels.
    real_runs, modified_runs = defaultdict(list), defaultdict(list)
    for run in generate_runs(suite):
        if args.verbose:
            print(*run[:4], run.metrics["verdict"], run.metrics.get("evidence"), flush=True)
        (real_runs[run.group] if run.condition == "real" else modified_runs[run.condition]).append(run)
    _print_counts("Real pairs", real_runs, has_cost=True)
    _print_counts("Degraded results and corrupted inputs", modified_runs, has_cost=False)


if __name__ == "__main__":
    main()
