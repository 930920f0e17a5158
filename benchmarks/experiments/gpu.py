"""Time a GPU. The package need not be installed, and TRANSMORPH_KERNELS selects the kernels.

    python -m benchmarks.experiments.gpu [PART ...] [--yardstick PATH] [--cases CASES.csv] [--subjects SUBJECTS.csv]
    python -m benchmarks.experiments.gpu --device cpu --size 32x32x32 --runs 1      (only to try the script)

A time is the minimum over the runs, which excludes compilation; memory is the peak of PyTorch's tensors and weights.

pairs: the default registration of each of `--cases` from images in memory, with its resampling and its verdict.
targets: the base network against the yardstick, TransMorph's decoder and loss in unoptimized float32 PyTorch.
training: `experiment=ixi` on `--subjects`, with the GPU utilization that nvidia-smi reports between validations.
solver: the dense stage and FireANTs, if that is installed, on the same pairs after an affine stage that is not timed.
networks, stages, ops: each of them on synthetic inputs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import transmorph as tm
from benchmarks.harness.datasets import TOOLS, get_case_list
from benchmarks.harness.tables import print_header, print_row
from tests.cuda import cases
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.images import read_labels
from transmorph.networks.registry import ARCHITECTURES
from transmorph.ops.kernels import get_kernel_mode
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.runner import run_stages
from transmorph.runtime.device import is_gpu, select_device, synchronize_device
from transmorph.runtime.precision import select_training_precision
from transmorph.stage import ImagePair

PARTS = ("pairs", "targets", "training", "solver", "networks", "stages", "ops")
FULL_SHAPE, PATCH_SHAPE = (160, 192, 224), (96, 96, 96)
TRAINING_STEPS, TRAINING_WARMUP_STEPS = 400, 50
LabeledImage = tuple[tm.Image, tm.Image]


class Measurement(NamedTuple):
    """The cost of a function.

    Attributes:
        seconds: its minimum time.
        peak_gb: its peak of GPU memory; NaN on a CPU.
        result: what it returned.
    """

    seconds: float
    peak_gb: float
    result: Any = None

    def __str__(self) -> str:
        return f"{1000 * self.seconds:.1f} ms" + ("" if np.isnan(self.peak_gb) else f", {self.peak_gb:.2f} GB")


class GpuBenchmark:
    """Prints one table for each of `PARTS`, with the method `print_<part>`.

    Args:
        arguments: the command line.
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.device = arguments, select_device(arguments.device)
        self.full_shape, self.patch_shape = arguments.size or FULL_SHAPE, arguments.size or PATCH_SHAPE
        self.spacing_mm = max(FULL_SHAPE) / max(self.full_shape)
        self.has_bf16 = is_gpu(self.device) and select_training_precision(self.device) == "bf16-mixed"

    def _measure(self, function: Callable[[], Any]) -> Measurement:
        if is_gpu(self.device):
            torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(self.arguments.runs):
            result = None  # The previous result must not count toward the peak.
            synchronize_device(self.device)
            start_time = time.perf_counter()
            result = function()
            synchronize_device(self.device)
            seconds.append(time.perf_counter() - start_time)
        peak_gb = torch.cuda.max_memory_allocated() / 2**30 if is_gpu(self.device) else np.nan
        return Measurement(min(seconds), peak_gb, result)

    def _format_cost(self, function: Callable[[], Any]) -> str:
        try:
            return str(self._measure(function))
        except tm.InputError:  # Some stages take only 2-D or only 3-D images.
            return "rejected"
        except torch.OutOfMemoryError:
            return "out of memory"

    def _create_step(self, network: nn.Module, shape: tuple[int, ...], is_training: bool, bf16: bool) -> Callable:
        """As in the yardstick, a step warps the moving image, and in training backpropagates the paper's NCC."""
        network.to(self.device).train(is_training).zero_grad()
        (fixed, moving), loss = torch.rand(2, 1, 1, *shape, device=self.device), tm.losses.LocalNCC.paper()

        def run_step() -> None:
            with torch.set_grad_enabled(is_training), torch.autocast(self.device.type, torch.bfloat16, bf16):
                warped = tm.warp(moving, network(fixed, moving).displacement)
            if is_training:
                loss(fixed, warped).backward()

        return run_step

    def _iter_pairs(self) -> Iterator[tuple[LabeledImage, LabeledImage]]:
        if not self.arguments.cases:
            yield cases.create_phantom_pair(self.full_shape, self.spacing_mm)[:2]
            return
        for case in read_cases(self.arguments.cases):
            fixed = tm.read_image(case.fixed), read_labels(case.fixed_labels)
            yield fixed, (tm.read_image(case.moving), read_labels(case.moving_labels))

    def print_pairs(self) -> None:
        """Print the cost and the Dice of the default registration."""
        print_header("Fixed image", "tm.register", "Linear, s", "Dense, s", "Verdict, s", "Dice")
        for (fixed, fixed_labels), (moving, moving_labels) in self._iter_pairs():
            cost = self._measure(partial(tm.register, fixed, moving, device=self.device))
            metrics, transform = cost.result.metrics, cost.result.transform
            warped = tm.resample(moving_labels, fixed_labels.grid, transform, labels=True)
            dice = compute_mean_dice(fixed_labels.data, warped.data, moving_labels.data)
            seconds = *(stage["seconds"] for stage in metrics["stages"]), metrics["verdict_seconds"]
            print_row(_format_shape(fixed.grid.shape), str(cost), *seconds, dice)
            del cost, transform

    def print_targets(self) -> None:
        """Print the cost of the base network relative to the yardstick's."""
        if not self.arguments.yardstick.is_file():
            return print(f"\nThe targets need {self.arguments.yardstick}, which is missing. Pass --yardstick.")
        print_header("Base network", "Precision", "Cost", "Yardstick", "Speed (target 3)", "Memory (target 0.5)")
        network, size = tm.create_network("transmorph"), _format_shape(self.full_shape)
        environment = os.environ | ({} if is_gpu(self.device) else {"CUDA_VISIBLE_DEVICES": ""})
        for mode in ("forward", "train"):
            output = subprocess.check_output([sys.executable, self.arguments.yardstick, mode, size], env=environment)
            baseline = Measurement(*json.loads(output).values())
            for bf16 in (False, True) if self.has_bf16 else (False,):
                cost = self._measure(self._create_step(network, self.full_shape, mode == "train", bf16))
                ratios = baseline.seconds / cost.seconds, cost.peak_gb / baseline.peak_gb
                print_row(f"{mode}, {size}", "bfloat16" if bf16 else "float32", str(cost), str(baseline), *ratios)

    def print_training(self) -> None:
        """Print the time per training step and the GPU's utilization."""
        if not (self.arguments.subjects and is_gpu(self.device)):
            return print("\nThe training needs a GPU and --subjects.")
        from rich.progress import Progress

        from tests.helpers.training import compose_train_config
        from transmorph.training.module import RegistrationModule
        from transmorph.training.runner import train_network

        end_times, monitors = {}, []
        command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]

        def record_step(module: RegistrationModule, *_: Any) -> None:
            end_times[module.global_step] = time.perf_counter()
            if module.global_step == TRAINING_WARMUP_STEPS:
                monitors.append(subprocess.Popen([*command, "--id=0"], stdout=subprocess.PIPE, text=True))
            elif module.global_step == TRAINING_STEPS - 1:
                monitors[0].terminate()

        RegistrationModule.on_train_batch_end = record_step
        with tempfile.TemporaryDirectory() as directory:
            overrides = "experiment=ixi", f"data.subjects={self.arguments.subjects}", f"steps={TRAINING_STEPS}"
            config = compose_train_config(*overrides, "validation.times=1", f"out={directory}", base_overrides=())
            train_network(config, Progress(disable=True))
        seconds = end_times[TRAINING_STEPS - 1] - end_times[TRAINING_WARMUP_STEPS]
        utilization = np.mean([float(line) for line in monitors[0].communicate()[0].split()])
        print_header("Training", "Step, ms", "GPU utilization, % (target 90)")
        print_row("experiment=ixi", 1000 * seconds / (TRAINING_STEPS - 1 - TRAINING_WARMUP_STEPS), float(utilization))

    def print_solver(self) -> None:
        """Print the time and the Dice of the dense stage and of FireANTs."""
        solvers = {"transmorph": _run_dense_stage} | ({"FireANTs": _run_fireants} if find_spec("fireants") else {})
        scores: dict[str, list[tuple[float, float]]] = {name: [] for name in solvers}
        for (fixed, fixed_labels), (moving, moving_labels) in self._iter_pairs():
            linear = run_stages(ImagePair(fixed, moving, device=self.device), [tm.Linear()])[0]
            aligned = tm.resample(moving, fixed.grid, linear)
            labels = tm.resample(moving_labels, fixed.grid, linear, labels=True).data
            for name, solver in solvers.items():
                cost = self._measure(partial(solver, fixed, aligned, self.device))
                warped = tm.warp(labels[None].long(), cost.result.cpu(), outside=0, interpolation="nearest")
                scores[name].append((cost.seconds, compute_mean_dice(fixed_labels.data, warped[0], labels)))
        print_header("Solver", "Seconds per pair", "Dice", "Time of transmorph relative to it (target 0.5)")
        means = {name: np.mean(pair_scores, axis=0).tolist() for name, pair_scores in scores.items()}
        for name, (seconds, dice) in means.items():
            print_row(name, seconds, dice, "" if name == "transmorph" else means["transmorph"][0] / seconds)
        if len(solvers) == 1:
            print("\nFor the comparison: pip install fireants")

    def print_networks(self) -> None:
        """Print the cost of each architecture."""
        print_header(
            "Network", f"forward, {_format_shape(self.full_shape)}", f"train, {_format_shape(self.patch_shape)}"
        )
        for name in ARCHITECTURES:
            network, modes = tm.create_network(name), ((self.full_shape, False), (self.patch_shape, True))
            print_row(name, *(self._format_cost(self._create_step(network, *mode, self.has_bf16)) for mode in modes))

    def print_stages(self) -> None:
        """Print the cost of each stage in 3-D and 2-D. Each run builds its pyramids, as a registration does."""
        shapes = self.full_shape, (*self.full_shape[:2], 1)
        phantoms = [cases.create_phantom_pair(shape, self.spacing_mm) for shape in shapes]
        print_header("Stage", *map(_format_shape, shapes))

        def run_on_phantom(stages: list[Any], phantom: tuple[Any, ...]) -> None:
            run_stages(cases.create_image_pair(self.device, *phantom), stages)

        for name in cases.STAGE_NAMES:
            stages = RegistrationConfig("model:brain" if name == "model" else name).build_stages()
            print_row(name, *(self._format_cost(partial(run_on_phantom, stages, phantom)) for phantom in phantoms))

    def print_ops(self) -> None:
        """Print the cost of each op and loss."""
        inputs = cases.create_inputs(self.patch_shape, self.device)
        print_header(f"Op or loss, {_format_shape(self.patch_shape)}", "Forward", "With its gradient")

        def backpropagate(function: Callable[..., Tensor]) -> None:
            output = function(*(tensor.detach().requires_grad_() for tensor in inputs))
            output.backward(torch.ones_like(output))

        losses = {name: partial(_call_without_mask, loss) for name, (_, loss) in cases.LOSSES.items()}
        for name, function in (cases.OPS | losses).items():
            gradient_cost = "" if name in cases.FORWARD_ONLY else self._format_cost(partial(backpropagate, function))
            print_row(name, self._format_cost(partial(function, *inputs)), gradient_cost)


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _call_without_mask(loss: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return loss(*inputs, None)


def _run_dense_stage(fixed: tm.Image, moving: tm.Image, device: torch.device) -> Tensor:
    return run_stages(ImagePair(fixed, moving, device=device), [tm.Dense()])[0].shift_on(fixed.grid)


def _run_fireants(fixed: tm.Image, moving: tm.Image, device: torch.device) -> Tensor:
    """Return the displacement from its greedy solver, with the settings of the comparisons on a CPU."""
    import SimpleITK
    from fireants.io.image import BatchedImages, Image
    from fireants.registration.greedy import GreedyRegistration

    batches = []
    for image in (fixed, moving):
        scaled = SimpleITK.RescaleIntensity(SimpleITK.GetImageFromArray(image.numpy().astype(np.float32)), 0, 1)
        scaled.SetSpacing(image.grid.spacing[::-1].tolist())
        batches.append(BatchedImages([Image(scaled, device=str(device))]))
    options = {"cc_kernel_size": 5, "smooth_warp_sigma": 0.5, "progress_bar": False}
    solver = GreedyRegistration([4, 2, 1], [200, 100, 25], *batches, **options)
    solver.optimize()
    # Its coordinates run from -1 to 1 across the image, with the last array axis first.
    coordinates, shape = solver.get_warped_coordinates(*batches).detach().flip(-1), fixed.grid.shape
    indices = torch.stack(torch.meshgrid([torch.arange(length, device=device) for length in shape], indexing="ij"))
    return ((coordinates + 1) / 2 * (coordinates.new_tensor(shape) - 1)).movedim(-1, 1) - indices


def main() -> None:
    """Run the parts that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default all")
    parser.add_argument("--yardstick", type=Path, default=TOOLS / "yardstick.py")
    parser.add_argument("--cases", type=Path, help="labeled pairs; by default the MICCAI 2012 list if it exists")
    parser.add_argument("--subjects", type=Path, help="for the training")
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), help="in multiples of 32")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown_parts.pop()!r}: choose from {', '.join(PARTS)}")
    if not (arguments.cases or arguments.size) and get_case_list("miccai2012").is_file():
        arguments.cases = get_case_list("miccai2012")
    try:
        benchmark = GpuBenchmark(arguments)
    except tm.InputError as error:
        parser.error(str(error))
    warnings.filterwarnings("ignore", module="transmorph")
    device_name = torch.cuda.get_device_name() if is_gpu(benchmark.device) else "CPU"
    print(f"{device_name}, PyTorch {torch.__version__}, TRANSMORPH_KERNELS={get_kernel_mode()}")
    for part in arguments.parts or PARTS:
        getattr(benchmark, f"print_{part}")()


if __name__ == "__main__":
    main()
