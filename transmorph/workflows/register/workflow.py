"""The entry point that `transmorph register`, infer.py and `tm.register` share, for one pair or a cohort."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, Unpack, overload

import torch
from numpy.typing import ArrayLike

from transmorph.errors import FailedVerdict, InputError
from transmorph.geometry.transform import Transform
from transmorph.io.atomic import check_output_directory
from transmorph.io.errors import PathName, expand_path, require_file
from transmorph.io.images import ImageSource
from transmorph.registration.config import RegistrationConfig, StageOptions, parse_extra_outputs, validate_option_names
from transmorph.registration.runner import ProgressCallback
from transmorph.runtime.device import select_device
from transmorph.runtime.threads import limit_threads
from transmorph.workflows.cohort.cases import is_cohort
from transmorph.workflows.register.inputs import RegistrationInputs
from transmorph.workflows.register.pipeline import Metrics, load_inputs, register_pair
from transmorph.workflows.register.result import Result

_INPUT_OPTIONS = [field.name for field in fields(RegistrationInputs) if field.name not in ("fixed", "moving")]


class RegisterOptions(StageOptions, total=False):
    """The keyword arguments that all overloads of `register` accept."""

    fixed_mask: ImageSource
    moving_mask: ImageSource
    fixed_exclude: ImageSource
    moving_exclude: ImageSource
    fixed_labels: ImageSource
    moving_labels: ImageSource
    fixed_points: PathName | ArrayLike | None
    moving_points: PathName | ArrayLike | None
    initial: PathName | Transform | None
    fixed_series: str | int | None
    moving_series: str | int | None
    outputs: str | Iterable[str]
    uncertainty: bool
    strict: bool
    overwrite: bool
    device: str | torch.device
    threads: int | None
    workers: int | None
    cluster: str | None
    sbatch: Mapping[str, Any] | Iterable[str] | None
    progress: ProgressCallback | None
    finished: Callable[[str | None, Metrics], None]


@overload
def register(
    fixed: list[Any], moving: list[Any], *, out: PathName | None = None, **options: Unpack[RegisterOptions]
) -> Result: ...
@overload
def register(
    fixed: ImageSource, moving: list[Any], *, out: PathName, **options: Unpack[RegisterOptions]
) -> dict[str, Metrics]: ...
@overload
def register(
    fixed: ImageSource, moving: ImageSource, *, out: PathName | None = None, **options: Unpack[RegisterOptions]
) -> Result: ...
@overload
def register(*, pairs: PathName, out: PathName, **options: Unpack[RegisterOptions]) -> dict[str, Metrics]: ...
def register(
    fixed: ImageSource = None,
    moving: ImageSource = None,
    *,
    pairs: PathName | None = None,
    out: PathName | None = None,
    outputs: str | Iterable[str] = (),
    uncertainty: bool = False,
    strict: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    threads: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    sbatch: Mapping[str, Any] | Iterable[str] | None = None,
    progress: ProgressCallback | None = None,
    finished: Callable[[str | None, Metrics], None] = lambda case_id, metrics: None,
    **options: Any,
) -> Result | dict[str, Metrics]:
    """Register `moving` to `fixed`, or every case of a cohort.

    See docs/tutorials/register.md and docs/tutorials/cohorts.md.

    Args:
        fixed: a path or an image that `read_image` accepts; or a list of them, one per channel.
        moving: likewise. With a single `fixed`, a pattern or a list of files defines a cohort.
        pairs: a case list, which defines a cohort instead of `fixed` and `moving`.
        out: the result directory. A cohort requires it, and saves each case in `out/<id>`.
        outputs: extra files to write: any of inverse, jacobian and warp.
        uncertainty: whether to estimate the uncertainty map.
        strict: whether a `failed` verdict raises `transmorph.errors.FailedVerdict`, after the results are saved.
        overwrite: whether to replace an existing result.
        device: auto, cpu, cuda or cuda:N.
        threads: the number of CPU threads per case.
        workers: the number of cases of a cohort that run concurrently.
        cluster: slurm or local, to run a cohort as a job array.
        sbatch: options for sbatch.
        progress: called as `progress(stage_name, fraction)` during each stage.
        finished: called as `finished(case_id, metrics)` after each case.
        **options: the command's other options, with underscores for hyphens.

    Returns:
        The `Result` of a pair, or the metrics of a cohort by case ID.
    """
    validate_option_names(options, [*StageOptions.__annotations__, *_INPUT_OPTIONS])
    for name, flag in {"uncertainty": uncertainty, "strict": strict}.items():
        if isinstance(flag, str):  # Even "no" would be truthy.
            raise InputError(f"{name} must be true or false, not {flag!r}.")
    inputs = RegistrationInputs(fixed, moving, **{name: options.pop(name, None) for name in _INPUT_OPTIONS})
    config = RegistrationConfig.from_options(
        options, uncertainty=bool(uncertainty), outputs=parse_extra_outputs(outputs)
    )
    if config.outputs and out is None:
        raise InputError(f"outputs={outputs!r} names files to write. Set out too, or pass outputs to Result.save.")
    if (fixed is not None, moving is not None) != (pairs is None, pairs is None):
        raise InputError("Specify a fixed and a moving image, or a list with the option --pairs, but not both.")
    _ = config.built_stages  # Rejects invalid options before any image is read.

    if pairs is not None or is_cohort(fixed, moving):
        from transmorph.workflows.cohort.runner import CohortResources, run_cohort

        if out is None:
            raise InputError(
                "A cohort needs an output directory. Set out; for channels, pass lists as both fixed and moving."
            )
        resources = CohortResources(str(device).lower(), threads, workers, cluster, sbatch)
        return run_cohort(inputs, pairs, expand_path(out), config, resources, overwrite, strict, progress, finished)

    if cluster is not None or sbatch:
        raise InputError("cluster and sbatch are for a cohort. Specify a list of pairs, or a quoted pattern as MOVING.")
    selected_device = select_device(device)
    for path in inputs.get_paths():
        require_file(path)
    if out is not None:
        check_output_directory(out, overwrite, inputs.get_protected_paths())
    with limit_threads(threads):
        result = register_pair(config, load_inputs(inputs, config), selected_device, progress)
        if out is not None:
            result.save(out, config.outputs, overwrite)
    finished(None, result.metrics)
    if strict and result.verdict == "failed":
        raise FailedVerdict("The verdict is 'failed'.")
    return result
