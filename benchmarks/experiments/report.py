"""Time the HTML report on a 1 mm brain, and on the same pair at coarser spacings.

    python -m benchmarks.experiments.report [--millimetres 1 2 4] [--cpu-time]

The pair is the demo's, with labels, registered with the default stages. "First" is the cost in one run of
`transmorph register`. "Later" is the fastest of three more calls, the cost for each further case of a cohort.
"""

import argparse
import time
import timeit

import transmorph as tm
from benchmarks.harness.tables import print_header, print_row
from transmorph.workflows.demo import create_demo_pair


def measure_report(spacing_mm: float, cpu_time: bool = False) -> tuple[float, float, float]:
    """Time the report of the demo pair.

    Args:
        spacing_mm: the voxel spacing to which the pair is resampled.
        cpu_time: whether to measure CPU seconds instead of wall time.

    Returns:
        The seconds of the first call, the seconds of later calls, and the report's size in MB.
    """
    images = {name: value for name, value in create_demo_pair(0).items() if isinstance(value, tm.Image)}
    grid = images["fixed"].grid.coarsened(spacing_mm)
    result = tm.register(**{name: tm.resample(image, grid, labels="labels" in name) for name, image in images.items()})
    timer = time.process_time if cpu_time else time.perf_counter
    first_seconds, *later_seconds = timeit.repeat(result.report, timer=timer, repeat=4, number=1)
    return first_seconds, min(later_seconds), len(result.report().encode()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millimetres", type=float, nargs="+", default=[1, 2, 4], help="voxel spacings")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU seconds")
    args = parser.parse_args()
    print_header("Spacing", "First, seconds", "Later", "MB")
    for spacing_mm in args.millimetres:
        print_row(f"{spacing_mm:g} mm", *measure_report(spacing_mm, args.cpu_time))


if __name__ == "__main__":
    main()
