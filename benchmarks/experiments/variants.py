"""Train the network variants on `hippocampus` for equal time, in one sweep, and score each on the test cases.

    python -m benchmarks.experiments.variants [NETWORK ...] [--minutes N] [--out DIRECTORY]
        [--set OVERRIDE ...] [--score-only]

Training uses one thread, and takes about 20 minutes by default. --out keeps the models, and --score-only scores the
models that are already there. The scores come from ../shared/tools/score.py, as in cases.py.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.experiments.cases import run_transmorph, score_transforms
from benchmarks.harness.datasets import DATA, get_case_list
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH
from transmorph.networks.checkpoint.model import TrainedModel

NETWORKS = ("transmorph", "diff", "bspline", "bayes", "half", "tvf", "voxelmorph", "pyramid")
DEFAULT_OVERRIDES = ("loss.diffusion=0.3",)
CASE_LIST = get_case_list("hippocampus")


def _run_sweep(networks: list[str], minutes: float, directory: Path, overrides: list[str]) -> None:
    options = [
        "experiment=quick",
        f"network={','.join(networks)}",
        f"minutes={minutes}",
        f"out={directory}",
        *overrides,
    ]
    command = [*TRANSMORPH, "train", "-m", f"data.subjects={DATA / 'hippocampus' / 'subjects.csv'}", *options]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr)


def _evaluate_options(options: dict[str, str]) -> list[object]:
    """Return the table cells of `tm.register(**options)` on the test cases."""
    with tempfile.TemporaryDirectory() as directory:
        scores = run_transmorph(CASE_LIST, Path(directory), options) | score_transforms(CASE_LIST, Path(directory))
    folding = f"{scores['folded_pct']:.4f}", f"{scores['folded_grid_pct']:.4f}"
    return [scores["dice"], *folding, f"{scores['seconds']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--out", type=Path)
    parser.add_argument(
        "--set", nargs="*", default=DEFAULT_OVERRIDES, help="training overrides; with none, the loss is that of `quick`"
    )
    parser.add_argument("--score-only", action="store_true")
    args = parser.parse_args()
    if args.score_only and not args.out:
        parser.error("--score-only requires --out, the directory of an earlier sweep")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.out or Path(temporary_directory)
        if not args.score_only:
            _run_sweep(args.networks, args.minutes, directory, args.set)
        print_header("Network", "Parameters", "Steps", "Dice", "Folded % in labels", "in the grid", "Seconds")
        print_row("affine stage only", "", "", *_evaluate_options({"stages": "affine"}))
        for path in sorted(directory.glob("*/model.safetensors")):
            model = TrainedModel.load(path)
            parameter_count = sum(weight.numel() for weight in model.network.parameters())
            cells = f"`{model.network.architecture}`", f"{parameter_count:,}", model.training["steps"]
            print_row(*cells, *_evaluate_options({"model": str(path)}))


if __name__ == "__main__":
    main()
