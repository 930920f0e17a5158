"""Time `compare` on a case list, and on that list repeated ten times.

python -m benchmarks.experiments.compare [SET]

The default set is `ixi`. The two methods are the affine stage and the fast dense solver.
"""

import resource
import sys
import tempfile
import time
import warnings
from dataclasses import asdict
from pathlib import Path

import transmorph as tm
from benchmarks.harness.datasets import get_case_list
from benchmarks.harness.tables import print_header, print_row
from transmorph.errors import InputWarning
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.tables import format_csv_records

METHOD_OPTIONS = {"fast": {"quality": "fast"}, "affine": {"stages": "affine"}}


def main() -> None:
    warnings.simplefilter("ignore", InputWarning)  # Labels that only one image of a pair has.
    case_list = get_case_list(sys.argv[1] if len(sys.argv) > 1 else "ixi")
    cases = read_cases(case_list)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for method, options in METHOD_OPTIONS.items():
            tm.register(pairs=case_list, out=directory / method, workers=0, **options)
        print_header("Cases", "CPU seconds", "Peak memory, GB", "Page, MB")
        for repeat_count in (1, 10):
            rows = []
            for case in cases * repeat_count:
                case_id = f"case{repeat_count}-{len(rows)}"
                paths = {column: path for column, path in asdict(case).items() if isinstance(path, Path)}
                rows.append({"id": case_id, **paths})
                for method in METHOD_OPTIONS:
                    (directory / method / case_id).symlink_to(case.directory_name)
            (directory / "cases.csv").write_text(format_csv_records(rows), encoding="utf-8")
            methods, output_directory = {method: directory / method for method in METHOD_OPTIONS}, directory / "out"
            start = time.process_time()
            tm.compare(methods, pairs=directory / "cases.csv", out=output_directory, overwrite=True)
            peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            page_mb = (output_directory / "index.html").stat().st_size / 1e6
            print_row(str(len(rows)), f"{time.process_time() - start:.0f}", f"{peak_gb:.1f}", f"{page_mb:.1f}")


if __name__ == "__main__":
    main()
