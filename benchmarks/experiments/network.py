"""Time the base network against the baseline ../shared/tools/yardstick.py, each in a new process.

    python -m benchmarks.experiments.network [forward] [train] [--yardstick PATH]

The baseline is an unoptimized implementation of TransMorph's decoder and loss; transmorph also runs the encoder.
Both warp the moving image, use a GPU if there is one, and report the fastest of three runs.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness.datasets import TOOLS

SIZES = {"forward": "160x192x224", "train": "96x96x96"}


def measure_network(mode: str, size: str) -> dict[str, float]:
    """Time the base network in this process.

    Args:
        mode: `forward`, or `train` to include the loss and the backward pass.
        size: the image shape, such as `96x96x96`.

    Returns:
        The minimum `seconds` of three runs, and `peak_gb`: allocated memory on CUDA, otherwise resident memory.
    """
    # These imports are local, because a child process inherits its parent's peak memory.
    import torch

    from transmorph.losses import LocalNCC
    from transmorph.networks.registry import create_network
    from transmorph.ops.warp import warp
    from transmorph.runtime.device import select_device, synchronize_device

    device, is_training = select_device(), mode == "train"
    torch.set_grad_enabled(is_training)
    network = create_network("transmorph").to(device).train(is_training)
    fixed, moving = torch.rand(2, 1, 1, *map(int, size.split("x")), device=device)
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        warped = warp(moving, network(fixed, moving).displacement)
        if is_training:
            LocalNCC()(fixed, warped).backward()
        synchronize_device(device)
        durations.append(time.perf_counter() - start)
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak_bytes = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident_bytes
    return {"seconds": min(durations), "peak_gb": peak_bytes / 2**30}


def _run_python(*args: object) -> dict[str, float]:
    """Run this interpreter with `args`, and parse the last line of its output as JSON."""
    return json.loads(subprocess.check_output([sys.executable, *map(str, args)], text=True).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="*", help="forward, train, or by default both")
    parser.add_argument("--yardstick", type=Path, default=TOOLS / "yardstick.py", help="the baseline script")
    parser.add_argument("--size", help="such as 64x64x64; the baseline requires multiples of 32")
    parser.add_argument("--alone", action="store_true", help="skip the baseline, run in this process and print JSON")
    args = parser.parse_args()
    if unknown_modes := set(args.modes) - set(SIZES):
        parser.error(f"unknown mode {unknown_modes.pop()!r}: choose from {', '.join(SIZES)}")
    if not (args.alone or args.yardstick.is_file()):
        parser.error(f"{args.yardstick} does not exist: pass its path with --yardstick, or use --alone")
    for mode in args.modes or SIZES:
        size = args.size or SIZES[mode]
        if args.alone:
            print(json.dumps(measure_network(mode, size)))
            continue
        baseline = _run_python(args.yardstick, mode, size)
        actual = _run_python("-m", "benchmarks.experiments.network", mode, "--size", size, "--alone")
        print(f"{mode} {size}")
        for name, result in (("baseline", baseline), ("transmorph", actual)):
            print(f"  {name:<11}{result['seconds']:7.2f} s{result['peak_gb']:7.2f} GB")
        speedup, memory_ratio = baseline["seconds"] / actual["seconds"], actual["peak_gb"] / baseline["peak_gb"]
        print(f"  {speedup:.2f} times as fast, in {memory_ratio:.2f} of the memory", flush=True)


if __name__ == "__main__":
    main()
