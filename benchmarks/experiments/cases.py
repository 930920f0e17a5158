"""Score and time `tm.register` on the case lists, and the peers in the same run.

    python -m benchmarks.experiments.cases [DATASET ...] [--peers PYTHON] [--against PEER ...]
        [--stages STAGES] [--quality QUALITY] [--command]

DATASET names a case list in ../shared/data/cases; the default is all of them. The scores come from
../shared/tools/score.py, which uses only SimpleITK. The peers run in their own interpreter, configured by
../shared/tools/peers.py. As there, seconds are the mean per pair, including reading and excluding imports; one untimed
registration loads the kernels first. `back_voxels` is the mean inverse-consistency error over the fixed grid.
With --command, each pair also runs through `transmorph register`, to measure that command's time and peak memory.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.harness.datasets import TOOLS, get_case_list, read_manifest
from benchmarks.harness.timing import TRANSMORPH, call_in_subprocess, run_command, time_call

DATASETS = ("ixi", "miccai2012", "hippocampus", "chaos", "acdc", "lung_ct")
Statistics = dict[str, float]


def compute_verdict_cost(metrics: dict) -> float:
    """Return the verdict's time as a fraction of the registration's time without it."""
    return metrics["verdict_seconds"] / (metrics["seconds"] - metrics["verdict_seconds"])


def compute_uncertainty_cost(metrics: dict, total_seconds: float) -> float:
    """Return the uncertainty estimate's time as a fraction of the remainder of `total_seconds`."""
    return metrics["uncertainty"]["seconds"] / (total_seconds - metrics["uncertainty"]["seconds"])


def _register_cases(case_list: str, output_directory: str, options: dict, check_inverse: bool) -> Statistics:
    """Do the work of `run_transmorph` in its subprocess."""
    import transmorph as tm

    cases, rows = read_manifest(case_list), []
    tm.register(cases[0]["fixed"], cases[0]["moving"], **options)  # Loads the kernels.
    for case in cases:
        result, seconds = time_call(tm.register, case["fixed"], case["moving"], **options)
        tm.write_transform(result.transform, Path(output_directory, case["id"], "transform.h5"))
        row = {"seconds": seconds, "verdict_cost": compute_verdict_cost(result.metrics)}
        if "uncertainty" in result.metrics:
            row["uncertainty_cost"] = compute_uncertainty_cost(result.metrics, seconds)
        if check_inverse:
            row["back_voxels"] = result.transform.inverse().residual / result.warped.grid.min_spacing
        rows.append(row)
        del result  # Otherwise it would count towards the next pair's memory.
    return {key: round(mean(row[key] for row in rows), 3) for key in rows[0]}


def run_transmorph(case_list: Path, output_directory: Path, options: dict, check_inverse: bool = False) -> Statistics:
    """Register every pair with `tm.register`, in one new process.

    Args:
        case_list: the CSV file.
        output_directory: receives <id>/transform.h5 for each case.
        options: keyword arguments of `tm.register`.
        check_inverse: also measure `back_voxels`.

    Returns:
        The peak memory `gb`, and the means of `seconds`, `verdict_cost` and, if it applies, `uncertainty_cost`.
    """
    run = call_in_subprocess("experiments.cases._register_cases", case_list, output_directory, options, check_inverse)
    return run.value | {"gb": round(run.peak_gb, 2)}


def run_peer(python: str, peer: str, case_list: Path, output_directory: Path) -> Statistics:
    """Register every pair with a peer, in one new process.

    Args:
        python: the interpreter that has the peer installed.
        peer: a name that `peers.itk.register_cases` accepts. On `acdc`, greedy is replaced with `greedy-thin`.
        case_list: the CSV file.
        output_directory: receives <id>/transform.h5 for each case.

    Returns:
        The name of the `peer` that ran, the mean `seconds` and the peak memory `gb`.
    """
    peer = "greedy-thin" if case_list.stem == "acdc" and peer.startswith("greedy") else peer
    run = call_in_subprocess("peers.itk.register_cases", peer, case_list, output_directory, python=python)
    return {"peer": peer, "seconds": round(run.value, 3), "gb": round(run.peak_gb, 2)}


def run_register_command(case_list: Path, output_directory: Path, options: dict[str, str]) -> Statistics:
    """Run `transmorph register` once per pair.

    Args:
        case_list: the CSV file.
        output_directory: receives one result directory per case.
        options: passed as --name=value.

    Returns:
        The mean `seconds` and the maximum memory `gb`.
    """
    flags = [f"--{name}={value}" for name, value in options.items()]
    runs = [
        run_command(*TRANSMORPH, "register", case["fixed"], case["moving"], "-o", output_directory / case["id"], *flags)
        for case in read_manifest(case_list)
    ]
    return {"seconds": round(mean(run.seconds for run in runs), 2), "gb": round(max(run.peak_gb for run in runs), 2)}


def score_transforms(case_list: Path, directory: Path) -> Statistics:
    """Return the scores of ../shared/tools/score.py for the files <id>/transform.h5 in `directory`."""
    return run_command(sys.executable, TOOLS / "score.py", case_list, directory).value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=DATASETS)
    parser.add_argument("--peers", help="a Python interpreter with the peers installed")
    parser.add_argument("--against", nargs="+", default=["greedy"], help="peer names from ../shared/tools/peers.py")
    parser.add_argument("--stages", default="affine,dense")
    parser.add_argument("--quality", default="default")
    parser.add_argument("--command", action="store_true")
    args = parser.parse_args()
    options = {"stages": args.stages, "quality": args.quality}
    for name in args.datasets:
        with tempfile.TemporaryDirectory() as directory:
            case_list, output = get_case_list(name), Path(directory, "transmorph")
            statistics = run_transmorph(case_list, output, options, check_inverse=True)
            statistics |= score_transforms(case_list, output)
            if args.command:
                command_statistics = run_register_command(case_list, Path(directory, "command"), options)
                statistics |= {f"command_{key}": value for key, value in command_statistics.items()}
            print(json.dumps({"set": name} | statistics), flush=True)
            for peer in args.against if args.peers else ():
                output = Path(directory, peer)
                baseline = run_peer(args.peers, peer, case_list, output) | score_transforms(case_list, output)
                baseline["speedup"] = round(baseline["seconds"] / statistics["seconds"], 2)
                print(json.dumps({"set": name} | baseline), flush=True)


if __name__ == "__main__":
    main()
