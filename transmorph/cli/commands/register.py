"""`transmorph register` and `transmorph demo`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from transmorph.cli.options import (
    METHOD_PANEL,
    RUNTIME_PANEL,
    DeviceOption,
    MetricOption,
    ModelOption,
    NetworkOption,
    OverwriteOption,
    QualityOption,
    RefineOption,
    SmoothnessOption,
    StagesOption,
    ThreadsOption,
    create_directory_option,
    create_option,
)
from transmorph.cli.terminal import print_scores, show_stage_progress
from transmorph.errors import InputError

_INPUT_PANEL, _SCORING_PANEL, _COHORT_PANEL = "Additional inputs", "For scoring only", "Cohorts"
_PARAMETRIC_PANEL = "For the parametric stages, from translation to bspline"


def _print_choices(is_requested: bool) -> None:
    if is_requested:
        from transmorph.registration.registry import describe_choices

        for option, choices in describe_choices().items():
            print(f"--{option}", *(f"  {name:22}{summary}" for name, summary in choices.items()), "", sep="\n")
        raise typer.Exit


def register(
    fixed: Annotated[Path | None, typer.Argument(help="The reference image, which defines the output space.")] = None,
    moving: Annotated[
        list[Path] | None, typer.Argument(help="The image to align to FIXED; or several, or a pattern.")
    ] = None,
    *,
    out: Annotated[Path, create_directory_option("The result directory.")],
    pairs: Annotated[Path | None, typer.Option(help="A CSV with the columns fixed and moving, for a cohort.")] = None,
    outputs: Annotated[str, typer.Option(help="Extra files: any of inverse,jacobian,warp.")] = "",
    uncertainty: Annotated[
        bool, typer.Option("--uncertainty", help="Also write a map of each voxel's 90% confidence radius, in mm.")
    ] = False,
    stages: StagesOption = None,
    model: ModelOption = None,
    network: NetworkOption = None,
    refine: RefineOption = False,
    quality: QualityOption = "default",
    smoothness: SmoothnessOption = 1.0,
    metric: MetricOption = None,
    subject: Annotated[
        str, create_option("Whether the images show the same subject: same, different or auto.", METHOD_PANEL)
    ] = "auto",
    restrict: Annotated[
        str | None, create_option("Deform along one voxel axis of MOVING: i, j or k.", METHOD_PANEL)
    ] = None,
    optimizer: Annotated[
        str | None, create_option("auto (the default), l-bfgs, adam, powell, ...", _PARAMETRIC_PANEL)
    ] = None,
    density: Annotated[
        str | None, create_option("parzen (the default), gaussian, partial-volume or continuous.", _PARAMETRIC_PANEL)
    ] = None,
    samples: Annotated[
        str | None, create_option("all voxels (the default), or a Halton sample of N.", _PARAMETRIC_PANEL)
    ] = None,
    preset: Annotated[str | None, create_option("arimoto-rigid or arimoto-bspline.", METHOD_PANEL)] = None,
    list_choices: Annotated[
        bool,
        typer.Option(
            "--list",
            help="Print every stage, metric, optimizer, density and preset.",
            rich_help_panel=METHOD_PANEL,
            callback=_print_choices,
            is_eager=True,
        ),
    ] = False,
    fixed_mask: Annotated[
        Path | None, create_option("Use only its non-zero voxels; auto segments the foreground.", _INPUT_PANEL)
    ] = None,
    moving_mask: Annotated[Path | None, create_option("Likewise for MOVING, also with auto.", _INPUT_PANEL)] = None,
    fixed_exclude: Annotated[
        Path | None, create_option("Ignore its non-zero voxels, such as a lesion.", _INPUT_PANEL)
    ] = None,
    moving_exclude: Annotated[Path | None, create_option("Likewise for MOVING.", _INPUT_PANEL)] = None,
    initial: Annotated[
        Path | None, create_option("The initial transform: a file or a result directory.", _INPUT_PANEL)
    ] = None,
    fixed_channel: Annotated[
        list[Path] | None, create_option("Another image in FIXED's space; repeatable.", _INPUT_PANEL)
    ] = None,
    moving_channel: Annotated[
        list[Path] | None, create_option("The corresponding channel in MOVING's space.", _INPUT_PANEL)
    ] = None,
    fixed_series: Annotated[
        str | None, create_option("The series to read from FIXED's DICOM directory.", _INPUT_PANEL)
    ] = None,
    moving_series: Annotated[str | None, create_option("Likewise for MOVING.", _INPUT_PANEL)] = None,
    fixed_labels: Annotated[Path | None, create_option("A label map, for Dice.", _SCORING_PANEL)] = None,
    moving_labels: Annotated[
        Path | None, create_option("The moving label map, which is also written warped.", _SCORING_PANEL)
    ] = None,
    fixed_points: Annotated[
        Path | None,
        create_option("Landmarks, for their error. They drive the landmarks stage, if used.", _SCORING_PANEL),
    ] = None,
    moving_points: Annotated[
        Path | None, create_option("The corresponding moving landmarks, by row.", _SCORING_PANEL)
    ] = None,
    device: DeviceOption = "auto",
    threads: Annotated[
        int | None, create_option("CPU threads; by default all, or one per case of a cohort.", RUNTIME_PANEL)
    ] = None,
    overwrite: Annotated[
        bool,
        create_option(
            "Replace an existing result; in a cohort, also rerun finished cases.", RUNTIME_PANEL, "--overwrite"
        ),
    ] = False,
    strict: Annotated[
        bool, create_option("Exit with status 1 if a verdict is 'failed'.", RUNTIME_PANEL, "--strict")
    ] = False,
    model_memory: Annotated[
        float | None,
        create_option("Above this, run the model on tiles; by default the free memory.", RUNTIME_PANEL, metavar="GB"),
    ] = None,
    workers: Annotated[
        int | None, create_option("Concurrent cases; by default one per GPU, or one per core.", _COHORT_PANEL)
    ] = None,
    cluster: Annotated[
        str | None, create_option("slurm submits the cases as a job array; local emulates that.", _COHORT_PANEL)
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        create_option("An option for sbatch, as in partition=gpu; repeatable.", _COHORT_PANEL, metavar="NAME=VALUE"),
    ] = None,
) -> None:
    """Register MOVING to FIXED, many images to one, or each row of a list."""
    options = dict(locals())
    del options["list_choices"], options["network"]
    if network is not None:
        if model is None:
            raise InputError(f"--network {network} names the class of a model. Give its weights with --model.")
        from transmorph.networks.checkpoint.model import load_model

        options["model"] = load_model(model, network)
    for path in (moving or ())[1:]:
        if stages and str(path).isalpha() and not path.exists():
            raise InputError(f"{path}: no such file. If it is a stage, join the stages by commas, with no space.")
    if moving and len(moving) == 1:
        options["moving"] = moving[0]
    if (fixed_channel or moving_channel) and len(moving or ()) != 1:
        raise InputError("Channels need exactly one FIXED and one MOVING image. Register each subject separately.")
    if moving_channel and not fixed_channel:
        options["fixed"] = [fixed]  # Otherwise MOVING's channels would be read as the cases of a cohort.
    for role in ("fixed", "moving"):
        if extra_channels := options.pop(f"{role}_channel"):
            options[role] = [options[role], *extra_channels]
    run_registration(options)


def run_registration(options: dict[str, Any]) -> None:
    """Call `tm.register` with the keyword arguments `options`, and print its progress, scores and summary."""
    from transmorph.workflows.register import workflow

    counts: Counter[str] = Counter()

    def report_case(case_id: str | None, metrics: dict[str, Any]) -> None:
        print_scores(case_id, metrics)
        if case_id is not None:
            counts.update({metrics["verdict"]: 1, "skipped": int(metrics["skipped"])})

    try:
        with show_stage_progress() as progress:
            workflow.register(**options, progress=progress, finished=report_case)
    finally:
        if summary := [f"{counts[name]} {name}" for name in ("ok", "check", "failed", "error") if counts[name]]:
            print(", ".join(summary) + f"; {counts['skipped']} done already" * bool(counts["skipped"]), flush=True)
    if out := options["out"]:
        print(f"Written to {out}" + f"; start with {Path(out) / 'index.html'}" * bool(counts))


def demo(
    out: Annotated[Path | None, create_directory_option("Save the result in this directory.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the random deformation.", min=0)] = 0,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Register the MNI152 template to a deformed copy of itself, with the shipped brain model."""
    options = dict(locals())
    from transmorph.workflows.demo import create_demo_pair

    run_registration(create_demo_pair(options.pop("seed")) | options | {"model": "brain", "quality": "fast"})
