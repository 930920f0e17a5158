"""Compare one model that is conditioned on the regularization weight with one model per weight, on `hippocampus`.

    python -m benchmarks.experiments.conditioning [NETWORK] [--steps N] [--set OVERRIDE ...]

Every model trains for the same number of steps, on one thread. The scores are those of the test cases.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import DATA, get_case_list, read_manifest
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH
from transmorph.evaluation.deformation import compute_sd_log_jacobian
from transmorph.ops.derivatives import compute_jacobian_determinant

DIFFUSION_WEIGHT, SMOOTHNESS_VALUES = 0.5, (0.25, 1, 8)


def _train_model(directory: Path, overrides: list[str]) -> Path:
    options = ["experiment=quick", f"data.subjects={DATA / 'hippocampus' / 'subjects.csv'}", "validation.pairs=0"]
    command = [*TRANSMORPH, "train", *options, f"out={directory}", *overrides]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr)
    return directory


def _score_model(cases: list[dict], model: Path, smoothness: float) -> list[float]:
    """Return the mean Dice and SDlogJ."""
    scores = []
    for case in cases:
        result = tm.register(**case, stages=f"model:{model}", smoothness=smoothness)
        determinants = compute_jacobian_determinant(result.transform.shift_on(result.warped.grid))
        scores.append((result.metrics["after"]["dice"], compute_sd_log_jacobian(determinants.numpy())))
    return np.mean(scores, 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", nargs="?", default="pyramid")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--set", nargs="*", default=["data.patch=[32]"], help="training overrides")
    args = parser.parse_args()
    overrides, cases = [f"network={args.network}", f"steps={args.steps}", *args.set], []
    for case in read_manifest(get_case_list("hippocampus")):
        del case["id"]
        cases.append(case | {"initial": tm.register(case["fixed"], case["moving"], stages="affine").transform})
    with tempfile.TemporaryDirectory() as directory:
        options = [f"loss.diffusion={DIFFUSION_WEIGHT}", "+network.conditioned=true"]
        conditioned = _train_model(Path(directory, "conditioned"), overrides + options)
        print_header("`--smoothness`", "Conditioned: Dice", "SDlogJ", "Separate: Dice", "SDlogJ")
        for smoothness in SMOOTHNESS_VALUES:
            options = [f"loss.diffusion={DIFFUSION_WEIGHT * smoothness}"]
            separate = _train_model(Path(directory, f"separate_{smoothness}"), overrides + options)
            print_row(smoothness, *_score_model(cases, conditioned, smoothness), *_score_model(cases, separate, 1))


if __name__ == "__main__":
    main()
