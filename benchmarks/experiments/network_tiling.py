"""Check the estimate of inference memory, and measure the accuracy that tiled inference loses.

    python -m benchmarks.experiments.network_tiling [memory] [accuracy]
        [--shape I J K] [--networks NAME ...] [--model NAME_OR_FILE]

memory    each architecture at the paper's size, on a CPU under Linux, against the increase in resident memory
accuracy  the first `ixi` pair, without tiling and under decreasing memory budgets
"""

import argparse
import ctypes
import time
from pathlib import Path

import psutil
import torch

import transmorph as tm
from benchmarks.harness.datasets import get_case_list, read_manifest
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import get_peak_gb
from transmorph.networks.memory import memory_need
from transmorph.networks.registry import ARCHITECTURES
from transmorph.registration.learned.stage import BYTES_PER_GB

NETWORK_OPTIONS = {"bayes": {"samples": 2}, "tvf": {"time_steps": 2}}  # Larger values only repeat the same peak.


@torch.no_grad()
def _report_memory(shape: list[int], names: list[str]) -> None:
    print_header("Network", "Estimated, GB", "Measured, GB", "Ratio")
    images = torch.rand(3, 1, 1, *shape)
    for name in names or [name for name in ARCHITECTURES if not name.startswith("transmorph-")]:
        network = tm.create_network(name, **NETWORK_OPTIONS.get(name, {})).eval()
        predict = getattr(network, "posterior", network)
        predict(*images[..., :16, :16, :16])  # Loads the kernels.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident memory to the current value.
        initial_gb = psutil.Process().memory_info().rss / BYTES_PER_GB
        predict(*images)
        estimated_gb, measured_gb = memory_need(network, shape) / BYTES_PER_GB, get_peak_gb("self") - initial_gb
        print_row(f"`{name}`", f"{estimated_gb:.2f}", f"{measured_gb:.2f}", f"{estimated_gb / measured_gb:.2f}")


def _report_accuracy(model: str) -> None:
    print_header("`--model-memory`", "Tiles", "Dice", "Folded, %", "Distance from untiled, mean and 99%, mm", "Time")
    case = read_manifest(get_case_list("ixi"))[0]
    images = {name: tm.read_image(path) for name, path in case.items() if name != "id"}
    initial_transform = tm.register(images["fixed"], images["moving"], stages="affine").transform
    labelled_voxels = torch.nonzero(images["fixed_labels"].data[0])[::7].numpy()
    points, untiled_points, required_gb = tm.Affine(images["fixed"].grid.affine).map_points(labelled_voxels), None, None
    for fraction in (None, 0.75, 0.45, 0.3):
        budget_gb, start = fraction and round(fraction * required_gb, 2), time.perf_counter()
        result = tm.register(**images, stages=f"model:{model}", initial=initial_transform, model_memory=budget_gb)
        seconds, (stage,), scores = time.perf_counter() - start, result.metrics["stages"], result.metrics["after"]
        mapped_points, required_gb = torch.from_numpy(result.transform.map_points(points)), stage["memory_need_gb"]
        if untiled_points is None:
            untiled_points = mapped_points
        distances = (mapped_points - untiled_points).norm(dim=1)
        print_row(
            str(budget_gb or f"none; it needs {required_gb:.2f}"),
            stage["slabs"],
            f"{scores['dice']:.4f}",
            f"{scores['folded_grid_pct']:g}",
            f"{distances.mean():.2f}, {distances.quantile(0.99):.2f}",
            f"{seconds:.1f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["memory", "accuracy"])
    parser.add_argument("--shape", type=int, nargs=3, default=[128, 128, 128])
    parser.add_argument("--networks", nargs="+")
    parser.add_argument("--model", default="brain")
    args = parser.parse_args()
    if "memory" in args.parts:
        _report_memory(args.shape, args.networks)
    if "accuracy" in args.parts:
        _report_accuracy(args.model)


if __name__ == "__main__":
    main()
