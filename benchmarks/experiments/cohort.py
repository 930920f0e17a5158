"""Run a cohort of hippocampus pairs that includes corrupt, missing and unrelated images. Requires Linux.

    python -m benchmarks.experiments.cohort [--pairs 200] [--keep DIRECTORY]

The command runs three times: on the first 20 pairs, on all pairs, and on all pairs with two workers, where it is killed
halfway and resumed. The first two runs, and the loop over `tm.register` that is their baseline, use one thread.
"""

import argparse
import csv
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import transmorph as tm
from benchmarks.harness.datasets import DATA, write_manifest
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH, ProcessResult, call_in_subprocess, run_command
from transmorph.geometry.grid import create_affine_matrix

UNRELATED_GLOBS = "lung_ct/fixed_image*", "chaos/*_image*", "acdc/*_ed_image*", "ixi/*_image*", "brain_t1_epi/t2_epi*"
COLUMNS = ("id", "fixed", "moving", "fixed_labels", "moving_labels")
Cases = list[dict[str, object]]


def _write_invalid_images(reference: Path, directory: Path) -> dict[str, Path]:
    """Return a path for each invalid case. Unrelated anatomy gets the grid of `reference`, so its header is normal."""
    content, image = reference.read_bytes(), tm.read_image(reference)
    corrupt = {
        "corrupt-truncated": content[: len(content) // 2],
        "corrupt-empty": b"",
        "corrupt-text": b"not a scan\n" * 99,
    }
    volumes = {"corrupt-zeros": torch.zeros(1, *image.grid.shape)}
    volumes["unrelated-noise"] = torch.rand(1, *image.grid.shape, generator=torch.Generator().manual_seed(0))
    for pattern in UNRELATED_GLOBS:
        unrelated = tm.read_image(min(DATA.glob(pattern)))
        translation = tm.Affine(create_affine_matrix(offset=unrelated.grid.centre - image.grid.centre))
        volumes[f"unrelated-{pattern.partition('/')[0]}"] = tm.resample(unrelated, image.grid, translation).data
    paths = {name: directory / f"{name}.nii.gz" for name in (*corrupt, *volumes, "missing-1", "missing-2")}
    for name, corrupt_content in corrupt.items():
        paths[name].write_bytes(corrupt_content)
    for name, values in volumes.items():
        tm.write_image(tm.Image(values, image.grid), paths[name])
    return paths


def create_cases(count: int, directory: Path) -> Cases:
    """Draw random hippocampus pairs, and replace the moving images of 12 of them with invalid ones.

    Args:
        count: the number of cases, at least 12.
        directory: receives the invalid images.

    Returns:
        The rows of the case list. The IDs of the valid cases start with `valid-`.
    """
    images, rng = sorted((DATA / "hippocampus").glob("*_image.nii.gz")), np.random.default_rng(0)
    cases = []
    for case_index in range(count):
        pair = [images[index] for index in rng.choice(len(images), 2, replace=False)]
        labels = [image.with_name(image.name.replace("image", "labels")) for image in pair]
        cases.append(dict(zip(COLUMNS, (f"valid-{case_index}", *pair, *labels), strict=True)))
    invalid = _write_invalid_images(images[0], directory)
    for index, (name, path) in zip(rng.choice(count, len(invalid), replace=False), invalid.items(), strict=True):
        cases[index] = {"id": name, "fixed": cases[index]["fixed"], "moving": path}
    return cases


def filter_valid_cases(cases: Cases) -> Cases:
    """Return the rows of a case list or summary whose images are both valid."""
    return [case for case in cases if case["id"].startswith("valid")]


def _prepare_command(cases: Cases, output_directory: Path, worker_count: int) -> list[str]:
    """Write the case list beside `output_directory`, and return the command line that registers it."""
    case_list = write_manifest(cases, output_directory.with_suffix(".csv"))
    options = "--pairs", case_list, "-o", output_directory, "--workers", worker_count
    return [*TRANSMORPH, "register", *map(str, options), "--device", "cpu", "--threads", "1"]


def run_cohort(cases: Cases, output_directory: Path, worker_count: int = 1) -> ProcessResult:
    """Run `transmorph register --pairs`, with one thread per worker.

    Args:
        cases: the rows of the case list.
        output_directory: the cohort directory.
        worker_count: the number of worker processes.

    Returns:
        The resource usage. The exit code is not checked, because the invalid cases make it 1.
    """
    return run_command(*_prepare_command(cases, output_directory, worker_count), check=False)


def read_summary(directory: Path) -> list[dict[str, str]]:
    """Return the rows of a cohort directory's summary.csv."""
    with (directory / "summary.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def time_register_loop(cases: Cases, output_directory: str) -> tuple[float, float]:
    """Call `tm.register` on each case in this process, after one warm-up call.

    Args:
        cases: valid cases.
        output_directory: receives one result directory per call.

    Returns:
        The wall seconds and the CPU seconds per pair.
    """
    for index, case in enumerate([cases[0], *cases]):
        if index == 1:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
        inputs = {name: case[name] for name in COLUMNS[1:]}
        tm.register(**inputs, out=Path(output_directory, str(index)), device="cpu", threads=1)
    return (time.perf_counter() - wall_start) / len(cases), (time.process_time() - cpu_start) / len(cases)


def _kill_and_resume(cases: Cases, directory: Path) -> int:
    """Kill a two-worker cohort halfway and run it again. Return how many cases had finished before the kill."""
    command = _prepare_command(cases, directory, worker_count=2)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while (count := len(list(directory.glob("[!.]*/transform.h5")))) < len(cases) // 2 and process.poll() is None:
        time.sleep(0.1)
    process.kill()
    process.wait()
    run_cohort(cases, directory, worker_count=2)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="a new directory in which the results are kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (args.keep or Path(temporary_directory)).absolute()
        directory.mkdir(exist_ok=True)
        cases, output, resumed = create_cases(args.pairs, directory), directory / "all", directory / "resumed"
        valid_cases = filter_valid_cases(cases)
        loop = call_in_subprocess("experiments.cohort.time_register_loop", valid_cases[::4], directory / "loop")
        subset, full = run_cohort(cases[:20], directory / "subset"), run_cohort(cases, output)
        count_at_kill = _kill_and_resume(cases, resumed)
        paths = [path for pattern in ("*/*.h5", "*/*.nii.gz", "summary.csv") for path in output.glob(pattern)]
        identical_count = sum(path.read_bytes() == (resumed / path.relative_to(output)).read_bytes() for path in paths)
        summary = read_summary(output)
    completed = [case for case in summary if case["status"] != "error"]
    invalid_ranks = [rank for rank, case in enumerate(summary, 1) if not filter_valid_cases([case])]
    verdicts = [case["status"] for case in filter_valid_cases(summary)]
    seconds, cpu_seconds = full.seconds / len(completed), full.cpu_seconds / len(completed)
    table = {
        "valid pairs that finish": f"{len(filter_valid_cases(completed))} of {len(valid_cases)}",
        "their verdicts": ", ".join(f"{verdicts.count(name)} {name}" for name in ("ok", "check", "failed")),
        f"ranks of the {len(invalid_ranks)} invalid cases in the summary": " ".join(map(str, invalid_ranks)),
        f"identical files after a kill at {count_at_kill} cases, two workers": f"{identical_count} of {len(paths)}",
        f"peak GB for 20 and {len(cases)} pairs, command and worker": f"{subset.peak_gb:.2f} and {full.peak_gb:.2f}",
        "seconds per pair, including start-up: cohort and loop": f"{seconds:.3f} and {loop.value[0]:.3f}",
        "CPU seconds per pair: cohort and loop": f"{cpu_seconds:.3f} and {loop.value[1]:.3f}",
    }
    print_header("Measure", "Result")
    for cells in table.items():
        print_row(*cells)


if __name__ == "__main__":
    main()
