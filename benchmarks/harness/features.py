"""Jobs that time each feature through each interface, on a small input, a typical one and one ten times as large.

A Python row is one process. It runs the small input once to load the kernels, and then the sizes in increasing order,
so that each memory peak belongs to its size. It writes the same files as the command, except that `register` returns
its result in memory, as the peers do. A command is compared with the peer's whole process, imports included.
"""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.datasets import ROOT, SHARED
from benchmarks.harness.jobs import BenchmarkContext, BenchmarkJob
from benchmarks.harness.rows import Measurement, ScalingRow
from benchmarks.harness.timing import TRANSMORPH, ProcessResult, call_in_subprocess, measure_call, run_command

SHAPES = (32, 38, 32), (74, 88, 76), (159, 190, 164)
INPUT_SIZES = {"pair": SHAPES, "rigid_pair": SHAPES, "group": (2, 3, 30), "series": (5, 20, 200)}
PAIR = "@fixed.nii.gz", "@moving.nii.gz"
POINTS = {"fixed_points": "@fixed_points.csv", "moving_points": "@moving_points.csv"}
LABELS = {"fixed_labels": "@fixed_labels.nii.gz", "moving_labels": "@moving_labels.nii.gz"}


class PeerSpec(NamedTuple):
    """The call of another tool that does a feature's work.

    Attributes:
        name: the tool's name in the table.
        function: the dotted name of a function that takes `args` and an output path, and returns its seconds.
        args: as in `FeatureSpec`.
        size_count: how many of the input sizes it runs, smallest first.
        needs_shared: whether it imports from ../shared.
    """

    name: str
    function: str
    args: tuple[str, ...]
    size_count: int = 3
    needs_shared: bool = False


class FeatureSpec(NamedTuple):
    """The call of one transmorph command, or of the Python function of the same name.

    Attributes:
        command: the command's name.
        input_type: a key of `INPUT_SIZES`. The function `write_<input_type>` of inputs.py writes the input files.
        args: the positional arguments. `@name` stands for the input file `name`.
        options: the keyword arguments, with the same placeholders.
        output_name: the name of the output file or directory.
        peer: the tool to compare with, if any.
    """

    command: str
    input_type: str
    args: tuple[str, ...]
    options: dict[str, str]
    output_name: str = "out"
    peer: PeerSpec | None = None


GREEDY = PeerSpec("greedy", "peers.itk.register_cases", ("greedy-tuned", "@cases.csv"), size_count=2, needs_shared=True)
SIMPLEITK_RIGID = PeerSpec("SimpleITK", "peers.itk.register_cases", ("simpleitk-rigid", "@cases.csv"))
ANTS_APPLY = PeerSpec("ANTs", "peers.ants.apply_transform", ("@transform.h5", *PAIR, "linear"))
SIMPLEITK_CONVERT = PeerSpec("SimpleITK", "peers.itk.write_field", ("@transform.h5", PAIR[0]), size_count=2)
FEATURES = {
    "register": FeatureSpec("register", "pair", PAIR, POINTS, peer=GREEDY),
    "register rigid": FeatureSpec("register", "rigid_pair", PAIR, POINTS | {"stages": "rigid"}, peer=SIMPLEITK_RIGID),
    "register brain": FeatureSpec("register", "pair", PAIR, POINTS | {"model": "brain"}, peer=GREEDY),
    "apply": FeatureSpec("apply", "pair", ("@transform.h5", PAIR[1]), {}, "out.nii.gz", ANTS_APPLY),
    "convert": FeatureSpec("convert", "pair", ("@transform.h5",), {}, "out.nii.gz", SIMPLEITK_CONVERT),
    "evaluate": FeatureSpec(
        "evaluate", "pair", ("@transform.h5",), {"fixed": PAIR[0], "moving": PAIR[1]} | LABELS | POINTS, "out.json"
    ),
    "measure": FeatureSpec("measure", "pair", ("@transform.h5",), {"labels": LABELS["fixed_labels"]}),
    "segment": FeatureSpec("segment", "pair", PAIR[:1], {}, "out.nii.gz"),
    "fuse": FeatureSpec("fuse", "pair", (PAIR[0], "@pet.nii.gz"), {}, "out.nii.gz"),
    "label": FeatureSpec("label", "group", PAIR[:1], {"atlases": "@subjects.csv"}, "out.nii.gz"),
    "template": FeatureSpec("template", "group", ("@subjects.csv",), {}),
    "motion": FeatureSpec("motion", "series", ("@series.nii.gz",), {}),
    "cohort": FeatureSpec("register", "group", (), {"pairs": "@cases.csv"}),
}
INFER_OPTIONS = {"checkpoint": "brain", "fixed": PAIR[0], "moving": PAIR[1]} | POINTS
TRAIN_OPTIONS = {"experiment": "quick", "data.subjects": "@subjects.csv", "steps": "3"}


@cache
def prepare_inputs(context: BenchmarkContext, input_type: str) -> dict[Path, str]:
    """Write the input files for each size, once per context.

    Args:
        context: at the `smoke` scale, only the smallest size is written.
        input_type: a key of `INPUT_SIZES`.

    Returns:
        The directory of each size, mapped to a description such as `5 frames of 48x56x36`.
    """
    write_inputs = getattr(importlib.import_module("benchmarks.harness.inputs"), f"write_{input_type}")
    sizes = context.select_by_scale(INPUT_SIZES[input_type][:1], INPUT_SIZES[input_type])
    return {(directory := context.create_directory()): write_inputs(directory, size) for size in sizes}


def measure_command(program: tuple[object, ...], feature: FeatureSpec, directory: Path, output: Path) -> Measurement:
    """Run a feature from the command line, in a new process.

    Args:
        program: the command line before the feature's arguments.
        feature: the arguments and options.
        directory: contains the input files.
        output: the output path.

    Returns:
        The time and memory, and the mean landmark error in mm if the output's metrics.json has one.
    """
    options = {key: _resolve_input(value, directory) for key, value in feature.options.items()} | {"out": output}
    if feature.command in ("train", "infer"):
        flags = [f"{key}={value}" for key, value in options.items()]
    elif feature.command == "convert":
        flags = [output]
    else:
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    run = run_command(*program, *(_resolve_input(arg, directory) for arg in feature.args), *flags)
    return Measurement(run.seconds, run.peak_gb, error=_read_landmark_error(output))


def _resolve_input(value: str, directory: Path | str) -> str:
    """Replace a placeholder `@name` with the path of that file in `directory`."""
    return str(Path(directory, value[1:])) if value.startswith("@") else value


def _read_landmark_error(output: Path) -> float | None:
    path = output / "metrics.json"
    return json.loads(path.read_text()).get("after", {}).get("tre_mm") if path.is_file() else None


def _measure_python_api(name: str, input_directories: list[str], output_directory: str) -> list[Measurement]:
    """Run `FEATURES[name]` on each input in this process, after one warm-up run."""
    import transmorph as tm

    feature, measurements = FEATURES[name], []
    for index, directory in enumerate([input_directories[0], *input_directories]):
        args = [_resolve_input(arg, directory) for arg in feature.args]
        options = {key: _resolve_input(value, directory) for key, value in feature.options.items()}
        if not name.startswith("register"):
            options["out"] = Path(output_directory, f"{index}{feature.output_name}")
        result, seconds, peak_gb = measure_call(os.getpid(), partial(getattr(tm, feature.command), *args, **options))
        error = None if "out" in options else result.metrics["after"]["tre_mm"]
        measurements.append(Measurement(seconds, peak_gb, error=error))
        del result  # Otherwise it would count towards the next size's memory.
    return measurements[1:]


@cache
def _run_peer(context: BenchmarkContext, peer: PeerSpec | None, input_type: str) -> list[ProcessResult]:
    if not (peer and context.peer_python) or (peer.needs_shared and not SHARED.is_dir()):
        return []
    return [
        context.call_peer(
            peer.function,
            *(_resolve_input(arg, directory) for arg in peer.args),
            context.create_directory() / "out.nii.gz",
        )
        for directory in list(prepare_inputs(context, input_type))[: peer.size_count]
    ]


def _build_row(
    context: BenchmarkContext, name: str, feature: FeatureSpec, actual: list[Measurement], include_startup: bool
) -> ScalingRow:
    sizes = [description.split(" ", 1) for description in prepare_inputs(context, feature.input_type).values()]
    peer_runs = _run_peer(context, feature.peer, feature.input_type)
    baseline = [Measurement(run.seconds if include_startup else run.value) for run in peer_runs]
    input_sizes = f"{', '.join(size for size, _ in sizes)} {sizes[0][1]}"
    skip_reason = "needs ../shared" if context.peer_python else "needs --peers"
    return ScalingRow(name, input_sizes, actual, feature.peer.name if feature.peer else "", baseline, skip_reason)


def _create_python_job(name: str) -> BenchmarkJob:
    def measure_rows(context: BenchmarkContext) -> Iterator[ScalingRow]:
        directories = list(prepare_inputs(context, FEATURES[name].input_type))
        run = call_in_subprocess("harness.features._measure_python_api", name, directories, context.create_directory())
        actual = [Measurement(*fields) for fields in run.value]
        yield _build_row(context, f"{name}: Python", FEATURES[name], actual, include_startup=False)

    return BenchmarkJob(f"{name}: Python", measure_rows, ScalingRow)


def _create_command_job(name: str, feature: FeatureSpec, script: str | None = None) -> BenchmarkJob:
    """Create a job that runs `script` from the repository root or, by default, `transmorph COMMAND`."""
    program = (sys.executable, ROOT / script) if script else (*TRANSMORPH, feature.command)

    def measure_rows(context: BenchmarkContext) -> Iterator[ScalingRow]:
        actual = [
            measure_command(program, feature, directory, context.create_directory() / feature.output_name)
            for directory in prepare_inputs(context, feature.input_type)
        ]
        yield _build_row(context, name, feature, actual, include_startup=True)

    return BenchmarkJob(name, measure_rows, ScalingRow)


# Each Python job precedes its command job, so that no command is timed while it compiles a kernel.
JOBS = [
    *(
        job
        for name, feature in FEATURES.items()
        for job in (_create_python_job(name), _create_command_job(f"{name}: command", feature))
    ),
    _create_command_job(
        "register brain: infer.py", FeatureSpec("infer", "pair", (), INFER_OPTIONS, peer=GREEDY), "infer.py"
    ),
    _create_command_job("train, 3 steps: train.py", FeatureSpec("train", "pair", (), TRAIN_OPTIONS), "train.py"),
    _create_command_job("train, 3 steps: command", FeatureSpec("train", "group", (), TRAIN_OPTIONS)),
]
