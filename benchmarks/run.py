"""Time every feature against its peers, and print the results with their targets.

    python -m benchmarks.run [FILTER ...] [--peers PYTHON] [--smoke | --full] [--out FILE] [--list]

The first table has each feature through each interface, on phantoms of three sizes (harness/features.py). The second
has the speed targets (harness/targets.py). A ratio is transmorph's time divided by the peer's. Every row runs in a new
process, and its memory is the peak of that process and its workers, in GB of 2^30 bytes. The time of a command
includes imports; that of a Python call does not.

FILTER selects the jobs whose name contains it. To finish in half an hour on two cores, the template, motion and cohort
jobs run fewer cases than their targets specify, for the peers too; --full runs all cases. --smoke only exercises the
code, on tiny inputs.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import features, targets
from benchmarks.harness.datasets import ROOT
from benchmarks.harness.jobs import BenchmarkContext, run_jobs

JOBS = [*features.JOBS, *targets.JOBS]


def main(argv: list[str] | None = None) -> int:
    """Run the jobs that `argv` selects, and return the exit code: 1 if any job failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", metavar="FILTER")
    parser.add_argument("--peers", help="a Python interpreter with antspyx, itk-elastix, picsl-greedy and SimpleITK")
    for scale in ("smoke", "full"):
        parser.add_argument(f"--{scale}", dest="scale", action="store_const", const=scale, default="default")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench.md", help="each row is appended to it")
    parser.add_argument("--list", action="store_true", help="print the job names and exit")
    args = parser.parse_args(argv)
    if unmatched := [substring for substring in args.filters if not any(substring in job.name for job in JOBS)]:
        parser.error(f"no job name contains {unmatched[0]!r}; --list prints the names")
    if args.peers and not shutil.which(args.peers):
        parser.error(f"--peers {args.peers} is not executable; pass the path of a Python interpreter")
    jobs = [job for job in JOBS if any(substring in job.name for substring in args.filters or [""])]
    if args.list:
        print(*(job.name for job in jobs), sep="\n")
        return 0
    args.out.parent.mkdir(parents=True, exist_ok=True)
    start, has_failure = time.perf_counter(), False
    with tempfile.TemporaryDirectory() as directory, args.out.open("a") as file:
        for line in run_jobs(jobs, BenchmarkContext(Path(directory), args.peers, args.scale)):
            has_failure |= "**failed**" in line
            for stream in (sys.stdout, file):
                print(line, file=stream, flush=True)
    print(f"\n{(time.perf_counter() - start) / 60:.1f} minutes. The rows are also in {args.out}", file=sys.stderr)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
