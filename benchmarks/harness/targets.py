"""Jobs that check the speed targets, each with the functions of the experiment that has its full table.

The jobs import those experiments lazily, so that a missing package fails only the rows that need it.
"""

import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.experiments import cases
from benchmarks.harness.datasets import DATA, ROOT, TOOLS, get_case_list, read_manifest, write_manifest
from benchmarks.harness.features import FEATURES, measure_command, prepare_inputs
from benchmarks.harness.jobs import BenchmarkContext, BenchmarkJob
from benchmarks.harness.rows import MAX_GROWTH, ComparisonRow, Measurement, Target
from benchmarks.harness.timing import TRANSMORPH, ProcessResult, call_in_subprocess, run_command

Rows = Iterator[ComparisonRow]
CT_SHAPE = (512, 512, 400)
MAX_VERDICT_OVERHEAD = 0.15  # As a fraction of the registration's time.
MAX_UNCERTAINTY_OVERHEAD = 3


def _measure_help(context: BenchmarkContext) -> Rows:
    programs = {"transmorph": TRANSMORPH, "transmorph register": (*TRANSMORPH, "register")}
    programs |= {name: (sys.executable, ROOT / name) for name in ("train.py", "infer.py")}
    for name, program in programs.items():
        run = min(run_command(*program, "--help") for _ in range(context.select_by_scale(1, 3)))
        yield ComparisonRow(f"`{name} --help`", Measurement(run.seconds, run.peak_gb), Target(seconds=0.3))


def _measure_first_run(context: BenchmarkContext) -> Rows:
    """Run a command twice, starting with an empty Numba cache."""
    directory, cache_directory = next(iter(prepare_inputs(context, "pair"))), context.create_directory()
    command, input_name, output_name = context.select_by_scale(
        ("apply", "transform.h5", "out.nii.gz"), ("register", "fixed.nii.gz", "out")
    )
    runs, cache_listings = [], []
    for _ in range(2):
        args = directory / input_name, directory / "moving.nii.gz", "-o", context.create_directory() / output_name
        runs.append(run_command(*TRANSMORPH, command, *args, NUMBA_CACHE_DIR=cache_directory))
        cache_listings.append(set(cache_directory.rglob("*")))
    reports_compilation = ["compil" in (run.stdout + run.stderr).lower() for run in runs]
    compiles_once = reports_compilation == [True, False] and cache_listings[0] == cache_listings[1]
    first, second = (Measurement(run.seconds, run.peak_gb) for run in runs)
    name, target = f"first `{command}`, small input", Target(condition="reports compilation, and compiles once")
    yield ComparisonRow(name, first, target, "the second", second, condition_met=compiles_once)


def _measure_large_ct(context: BenchmarkContext) -> Rows:
    """Register a CT at half resolution, which is an eighth of the voxels, and then at full resolution."""
    full_shape, max_ratio = context.select_by_scale((64, 64, 50), CT_SHAPE), MAX_GROWTH * 8 / 10
    target, baseline_name, baseline = Target(), "", None
    for shape in ([length // 2 for length in full_shape], full_shape):
        directory = context.create_directory()
        run_command(sys.executable, ROOT / "benchmarks/harness/phantoms.py", "ct", directory, "--shape", *shape)
        actual = measure_command((*TRANSMORPH, "register"), FEATURES["register"], directory, directory / "out")
        name = f"`transmorph register`, CT of {'x'.join(map(str, shape))}"
        yield ComparisonRow(name, actual, target, baseline_name, baseline, "mm")
        target, baseline_name, baseline = Target(max_ratio, peak_gb=8, memory_ratio=max_ratio), "an eighth", actual


def _measure_network(mode: str, size: str, target: Target, context: BenchmarkContext) -> Rows:
    size = context.select_by_scale("64x32x32", size)
    runs = (
        call_in_subprocess("experiments.network.measure_network", mode, size),
        run_command(sys.executable, TOOLS / "yardstick.py", mode, size),
    )
    actual, baseline = (Measurement(run.value["seconds"], run.value["peak_gb"]) for run in runs)
    yield ComparisonRow(f"base network, {mode}, {size}", actual, target, "yardstick", baseline)


@cache
def _prepare_case_list(context: BenchmarkContext, name: str) -> Path:
    """Copy a data set's case list. At the `smoke` scale, every list is the first `hippocampus` case."""
    if context.scale == "smoke" and name != "hippocampus":
        return _prepare_case_list(context, "hippocampus")
    rows = read_manifest(get_case_list(name))[: context.select_by_scale(1, None)]
    return write_manifest(rows, context.create_directory() / f"{name}.csv")


@cache
def _evaluate_transmorph(context: BenchmarkContext, case_list: Path, **options: object) -> cases.Statistics:
    directory = context.create_directory()
    return cases.run_transmorph(case_list, directory, options) | cases.score_transforms(case_list, directory)


@cache
def _evaluate_peer(context: BenchmarkContext, case_list: Path, peer: str) -> Measurement | None:
    if not context.peer_python:
        return None
    directory = context.create_directory()
    statistics = cases.run_peer(context.peer_python, peer, case_list, directory)
    return _to_measurement(statistics | cases.score_transforms(case_list, directory))


def _to_measurement(statistics: cases.Statistics) -> Measurement:
    accuracy = {"error": statistics["tre_mm"]} if "tre_mm" in statistics else {"overlap": statistics["dice"]}
    return Measurement(statistics["seconds"], statistics["gb"], **accuracy)


def _describe_case_list(case_list: Path) -> str:
    return f"`{case_list.stem}` ({len(read_manifest(case_list))})"


def _measure_cases(
    title: str, name: str, peers: dict[str, str], time_ratio: float, context: BenchmarkContext, **options: str
) -> Rows:
    """Compare `tm.register(**options)` on a case list with each peer. `peers` maps display names to peer keys."""
    case_list, target = _prepare_case_list(context, name), Target(time_ratio, as_accurate=True)
    actual = _to_measurement(_evaluate_transmorph(context, case_list, **options))
    for peer, key in peers.items():
        baseline, unit = _evaluate_peer(context, case_list, key), "Dice" if actual.error is None else "mm"
        yield ComparisonRow(f"{title}, {_describe_case_list(case_list)}", actual, target, peer, baseline, unit)


def _measure_register_command(context: BenchmarkContext) -> Rows:
    case_list = _prepare_case_list(context, "miccai2012")
    statistics = cases.run_register_command(case_list, context.create_directory(), {})
    actual, greedy = (
        Measurement(statistics["seconds"], statistics["gb"]),
        _evaluate_peer(context, case_list, "greedy-tuned"),
    )
    baseline = greedy and Measurement(greedy.seconds, greedy.peak_gb)
    name = f"`transmorph register`, {_describe_case_list(case_list)}"
    yield ComparisonRow(name, actual, Target(time_ratio=1 / 2, peak_gb=2), "greedy", baseline)


def _build_overhead_row(name: str, statistics: cases.Statistics, key: str, max_overhead: float) -> ComparisonRow:
    """Compare the time that a step adds, the fraction `statistics[key]`, with the time of the run without it."""
    baseline = Measurement(statistics["seconds"] / (1 + statistics[key]))
    overhead = Measurement(statistics["seconds"] - baseline.seconds)
    return ComparisonRow(name, overhead, Target(max_overhead), "the run without", baseline)


def _measure_verdict(context: BenchmarkContext) -> Rows:
    case_lists = (_prepare_case_list(context, name) for name in cases.DATASETS)
    runs = {case_list.stem: _evaluate_transmorph(context, case_list) for case_list in case_lists}
    worst = max(runs, key=lambda dataset: runs[dataset]["verdict_cost"])
    name = f"verdict, default, worst of {len(runs)} sets: `{worst}`"
    yield _build_overhead_row(name, runs[worst], "verdict_cost", MAX_VERDICT_OVERHEAD)


def _measure_uncertainty(context: BenchmarkContext) -> Rows:
    case_list = _prepare_case_list(context, "lung_ct")  # It has the highest overhead in experiments/uncertainty.py.
    statistics = cases.run_transmorph(case_list, context.create_directory(), {"uncertainty": True})
    name = f"uncertainty, {_describe_case_list(case_list)}"
    yield _build_overhead_row(name, statistics, "uncertainty_cost", MAX_UNCERTAINTY_OVERHEAD)


def _measure_rigid(name: str, context: BenchmarkContext) -> Rows:
    from benchmarks.experiments import parametric_peers

    runs = parametric_peers.compare_rigid(name, context.create_directory(), context.peer_python)
    measurements = {tool: Measurement(run["seconds"], run["gb"], error=run["error"]) for tool, run in runs.items()}
    target, unit = Target(time_ratio=1 / 3, as_accurate=True), "pixels" if name == "slices" else "mm"
    title = f"rigid MI, `{name}`"
    for peer in parametric_peers.RIGID_PEERS:
        yield ComparisonRow(title, measurements["transmorph"], target, peer, measurements.get(peer), unit)
    yield _build_overhead_row(f"verdict, {title}", runs["transmorph"], "verdict_cost", MAX_VERDICT_OVERHEAD)


def _measure_apply(context: BenchmarkContext) -> Rows:
    from benchmarks.experiments import apply

    crop = read_manifest(get_case_list("hippocampus"))[0]
    description, fixed, moving = context.select_by_scale(
        ("a crop", crop["fixed"], crop["moving"]), ("1 mm brain", apply.FIXED, apply.MOVING)
    )
    directory, run_count = context.create_directory(), context.select_by_scale(1, 2, 3)
    apply.write_random_transform(transform := directory / "transform.h5", fixed, moving)
    costs = apply.measure_transmorph(run_count, transform, moving, "linear", directory / "transmorph.nii.gz")
    ants_costs = context.peer_python and apply.measure_ants(
        context.peer_python, run_count, transform, fixed, moving, "linear", directory / "ants.nii.gz"
    )
    for scope, title in {"call": "in memory", "files": "files to file", "command": "fresh process"}.items():
        baseline = ants_costs[scope] if ants_costs else None
        yield ComparisonRow(f"apply, {description}, {title}", costs[scope], Target(time_ratio=1 / 2), "ANTs", baseline)


def _measure_report(context: BenchmarkContext) -> Rows:
    spacing_mm = context.select_by_scale(6, 1)
    first_seconds = call_in_subprocess("experiments.report.measure_report", spacing_mm).value[0]
    yield ComparisonRow(f"report, {spacing_mm} mm brain", Measurement(first_seconds), Target(seconds=1))


def _get_comparable_gb(tool: str, run: ProcessResult) -> float | None:
    """Omit a peer's memory: OpenCV runs in transmorph's interpreter, so its peak would include PyTorch."""
    return run.peak_gb if tool == "transmorph" else None


def _evaluate_segmentation(context: BenchmarkContext, mode: str, tool: str) -> list[Measurement]:
    run = call_in_subprocess("experiments.segment.evaluate_tool", mode, tool, context.select_by_scale(21, 1))
    return [Measurement(seconds, _get_comparable_gb(tool, run), iou) for iou, seconds in run.value]


def _measure_box(context: BenchmarkContext) -> Rows:
    (actual,), (baseline,) = (_evaluate_segmentation(context, "box", tool) for tool in ("transmorph", "OpenCV"))
    name = f"box, {context.select_by_scale(1, 21)} of 21 photographs"
    yield ComparisonRow(name, actual, Target(time_ratio=1 / 2, as_accurate=True), "grabCut", baseline, "IoU")


def _measure_strokes(context: BenchmarkContext) -> Rows:
    (first, second), (baseline,) = (
        _evaluate_segmentation(context, "strokes", tool) for tool in ("transmorph", "OpenCV")
    )
    name = f"strokes, {context.select_by_scale(1, 21)} of 21 photographs"
    yield ComparisonRow(name, first, Target(time_ratio=1, as_accurate=True), "grabCut", baseline, "IoU")
    yield ComparisonRow("one more stroke", second, Target(time_ratio=1 / 5), "the first cut", first, "IoU")


def _measure_mean_shift(context: BenchmarkContext) -> Rows:
    max_levels = {"transmorph": None, "OpenCV at full size": 0, "OpenCV with its pyramid": 1}
    image_count = context.select_by_scale(1, 4)
    runs = {
        tool: call_in_subprocess("experiments.segment.time_mean_shift", max_level, image_count)
        for tool, max_level in max_levels.items()
    }
    for radii in runs["transmorph"].value:
        costs = {tool: Measurement(run.value[radii], _get_comparable_gb(tool, run)) for tool, run in runs.items()}
        for peer in list(max_levels)[1:]:
            name = f"mean shift, radii {radii}, {image_count} of 21 photographs"
            yield ComparisonRow(name, costs["transmorph"], Target(time_ratio=1 / 2), peer, costs[peer])


def _measure_fusion(context: BenchmarkContext) -> Rows:
    runs = [
        call_in_subprocess("experiments.fusion.time_implementation", name, context.select_by_scale(1, 3, 5))
        for name in ("NumPy", "shearlets", "paper")
    ]
    baseline, shearlets, workflow = (
        Measurement(runs[0].value),
        *(Measurement(run.value, run.peak_gb) for run in runs[1:]),
    )
    name = "fusion by the paper's rule, 256x256"
    yield ComparisonRow(name, shearlets, Target(time_ratio=1 / 10), "NumPy and SciPy", baseline)
    yield ComparisonRow("`fuse` with that rule and its scores", workflow, Target(seconds=0.1))


def _measure_cohort(context: BenchmarkContext) -> Rows:
    from benchmarks.experiments import cohort

    directory = context.create_directory()
    subset_count, case_count = context.select_by_scale(2, 20), context.select_by_scale(14, 100, 200)
    rows, output = cohort.create_cases(case_count, directory), directory / str(case_count)
    valid_rows = cohort.filter_valid_cases(rows)
    loop = call_in_subprocess("experiments.cohort.time_register_loop", valid_rows[::4], directory / "loop")
    subset, full = (cohort.run_cohort(rows[:count], directory / str(count)) for count in (subset_count, case_count))
    completed_count = sum(row["status"] != "error" for row in cohort.read_summary(output))
    yield ComparisonRow(
        f"cohort of {case_count}, a pair, one thread",
        Measurement(full.seconds / completed_count, full.peak_gb),
        Target(time_ratio=1.3, condition="all valid pairs finish"),
        "`tm.register`",
        Measurement(loop.value[0], loop.peak_gb),
        condition_met=len(list(output.glob("valid-*/transform.h5"))) == len(valid_rows),
    )
    actual, baseline = (Measurement(run.seconds, run.peak_gb) for run in (full, subset))
    name = f"cohort of {case_count}, memory"
    yield ComparisonRow(name, actual, Target(memory_ratio=1.1), f"its first {subset_count}", baseline)


def _measure_template(context: BenchmarkContext) -> Rows:
    name, count = context.select_by_scale(("hippocampus", 2), ("ixi", 2), ("ixi", 16))
    images = [row["image"] for row in read_manifest(DATA / name / "subjects.csv")[:count]]
    runs = (
        call_in_subprocess("experiments.template.time_template", images, context.create_directory()),
        context.call_peer("peers.ants.build_template", images, context.create_directory() / "ants.nii.gz"),
    )
    actual, baseline = (run and Measurement(run.value, run.peak_gb) for run in runs)
    yield ComparisonRow(f"template of {count} `{name}` subjects", actual, Target(time_ratio=1 / 5), "ANTs", baseline)


def _measure_motion(context: BenchmarkContext) -> Rows:
    from benchmarks.experiments import motion

    frame_count = context.select_by_scale(2, 10, 200)
    simulation = motion.simulate_series(motion.EPI, frame_count, motion.NOISE_FRACTION)

    def measure_tool(ants_python: str | None) -> Measurement:
        run, (errors_mm, errors_degrees) = motion.evaluate_correction(*simulation, ants_python)
        return Measurement(run.seconds, run.peak_gb, error=max(errors_mm.max(), errors_degrees.max()))

    actual, baseline = measure_tool(None), measure_tool(context.peer_python) if context.peer_python else None
    name, target = f"`transmorph motion`, {frame_count} volumes", Target(time_ratio=1 / 5, error=0.1)
    yield ComparisonRow(name, actual, target, "ANTs", baseline, "mm or degrees, maximum")


_GREEDY, _BSPLINE_PEERS = {"greedy": "greedy-tuned"}, {"SimpleITK": "simpleitk-bspline", "elastix": "elastix"}
_SHARED_DATA_JOBS = {
    "network forward": partial(_measure_network, "forward", "160x192x224", Target(1 / 2.25, memory_ratio=0.5)),
    "network step": partial(_measure_network, "train", "96x96x96", Target(1 / 2.25)),
    "linear": partial(_measure_cases, "linear stage", "ixi", {"greedy": "affine"}, 1 / 2, stages="affine"),
    **{f"default {name}": partial(_measure_cases, "default", name, _GREEDY, 1 / 3) for name in cases.DATASETS},
    "verdict": _measure_verdict,
    "uncertainty": _measure_uncertainty,
    "whole miccai2012": _measure_register_command,
    "brain ixi": partial(_measure_cases, "`brain`", "ixi", _GREEDY, 1 / 4, stages="affine,model:brain"),
    **{f"rigid MI {name}": partial(_measure_rigid, name) for name in ("slices", "volume")},
    "bspline": partial(_measure_cases, "`bspline`", "lung_ct", _BSPLINE_PEERS, 1 / 3, stages="affine,bspline"),
    "apply brain": _measure_apply,
    "box": _measure_box,
    "strokes": _measure_strokes,
    "mean shift": _measure_mean_shift,
    "fusion": _measure_fusion,
    "cohort hippocampus": _measure_cohort,
    "template ixi": _measure_template,
    "motion epi": _measure_motion,
}
JOBS = [
    BenchmarkJob("target: help", _measure_help),
    BenchmarkJob("target: first run", _measure_first_run),
    BenchmarkJob("target: large CT", _measure_large_ct),
    BenchmarkJob("target: report", _measure_report),
    *(BenchmarkJob(f"target: {name}", function, needs_shared=True) for name, function in _SHARED_DATA_JOBS.items()),
]
