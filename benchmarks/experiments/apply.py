"""Time `apply` against `ants.apply_transforms` on a 1 mm brain, and compare their outputs.

    python -m benchmarks.experiments.apply --peers PYTHON_WITH_ANTSPYX [--fixed IMAGE --moving IMAGE --labels IMAGE]

Both read the same files: the images, and a transform.h5 with an affine matrix and a displacement field on the fixed
grid. Each time is the minimum of several runs, on the threads that OMP_NUM_THREADS allows. There are three scopes:

    call      the images and the result are in memory, and the transform is read from its file
    files     from the input files to a .nii.gz file, in a running process
    command   the same in a new process, including imports
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.rows import Measurement
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH, ProcessResult, call_in_subprocess, run_command, time_best_of
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.images import read_grid

FIXED, MOVING, LABELS = (DATA / "miccai2012" / f"{name}.nii.gz" for name in ("1000_image", "1001_image", "1001_labels"))
Costs = dict[str, Measurement]  # By scope. `call` and `files` run in one process, so they have the same peak memory.


def write_random_transform(path: Path, fixed: Path, moving: Path) -> None:
    """Write a seeded displacement field and affine transform that map one image's grid onto another's.

    Args:
        path: the .h5 file to write.
        fixed: the image file that defines the field's grid.
        moving: the image file onto whose centre the fixed centre is translated.
    """
    grid, moving_grid, rng = read_grid(fixed), read_grid(moving), np.random.default_rng(0)
    displacement = create_random_field(grid, rng, rms_mm=3, smoothness_mm=20).shift_on(grid)
    field = DisplacementFieldTransform.from_displacement(displacement, grid)
    linear = create_random_affine(grid, rng, rotation_degrees=8, max_scale_change=0.05)
    translation = tm.Affine(create_affine_matrix(offset=moving_grid.centre - grid.centre))
    tm.write_transform(field.then(linear).then(translation), path, grid, moving_grid)


def _time_apply(run_count: int, transform: str, moving: str, interpolation: str, output: str) -> dict[str, float]:
    image = tm.read_image(moving)

    def apply_in_memory() -> None:
        # An Image caches its intensity statistics, so each run gets a new one.
        tm.apply(transform, tm.Image(image.data, image.grid), interpolation=interpolation)

    return {
        "call": time_best_of(run_count, apply_in_memory),
        "files": time_best_of(
            run_count, tm.apply, transform, moving, output, interpolation=interpolation, overwrite=True
        ),
    }


def _collect_costs(run_count: int, in_process: ProcessResult, run_process: Callable[[], ProcessResult]) -> Costs:
    fastest = min(run_process() for _ in range(run_count))
    costs = {scope: Measurement(seconds, in_process.peak_gb) for scope, seconds in in_process.value.items()}
    return costs | {"command": Measurement(fastest.seconds, fastest.peak_gb)}


def measure_transmorph(run_count: int, transform: Path, moving: Path, interpolation: str, output: Path) -> Costs:
    """Time transmorph's `apply`.

    Args:
        run_count: each time is the minimum of this many runs.
        transform: the transform file.
        moving: the image file to resample.
        interpolation: `linear`, `nearest`, `cubic` or `label`.
        output: the image file to write.

    Returns:
        The time and memory of each scope.
    """
    command = *TRANSMORPH, "apply", transform, moving, "--interpolation", interpolation, "--overwrite", "-o", output
    in_process = call_in_subprocess(
        "experiments.apply._time_apply", run_count, transform, moving, interpolation, output
    )
    return _collect_costs(run_count, in_process, lambda: run_command(*command))


def measure_ants(
    python: str, run_count: int, transform: Path, fixed: Path, moving: Path, interpolation: str, output: Path
) -> Costs:
    """Time ANTs like `measure_transmorph`, in the interpreter `python`. The image `fixed` defines the output grid."""
    args = transform, fixed, moving, interpolation, output
    in_process = call_in_subprocess("peers.ants.time_apply", run_count, *args, python=python)
    return _collect_costs(
        run_count, in_process, lambda: call_in_subprocess("peers.ants.apply_transform", *args, python=python)
    )


def main() -> None:
    interpolations = "linear", "nearest", "cubic", "label"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", default=sys.executable, help="a Python interpreter with antspyx")
    parser.add_argument("--fixed", type=Path, default=FIXED)
    parser.add_argument("--moving", type=Path, default=MOVING)
    parser.add_argument("--labels", type=Path, default=LABELS, help="the label map of the moving image")
    parser.add_argument("--interpolation", nargs="+", choices=interpolations, default=interpolations[:2])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        transform, *outputs = (Path(directory, name) for name in ("transform.h5", "transmorph.nii.gz", "ants.nii.gz"))
        write_random_transform(transform, args.fixed, args.moving)
        for interpolation in args.interpolation:
            moving = args.labels if interpolation in ("nearest", "label") else args.moving
            costs = measure_transmorph(args.runs, transform, moving, interpolation, outputs[0])
            ants_costs = measure_ants(args.peers, args.runs, transform, args.fixed, moving, interpolation, outputs[1])
            print_header(interpolation, "Seconds", "ANTs", "Ratio")
            for scope, cost in costs.items():
                print_row(scope, cost.seconds, ants_costs[scope].seconds, cost.seconds / ants_costs[scope].seconds)
            actual, expected = (nibabel.load(output).get_fdata() for output in outputs)
            mismatch_fraction = np.mean(np.abs(actual - expected) > 1e-3 * np.ptp(expected))
            print(f"\n{mismatch_fraction:.4%} of the voxels differ by more than 0.1% of the intensity range.")


if __name__ == "__main__":
    main()
