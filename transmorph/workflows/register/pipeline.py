"""The registration of one pair: loading, the stages, the metrics and the verdict."""

import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from transmorph.errors import InputWarning
from transmorph.geometry.fill import select_fill_value
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Transform
from transmorph.io.coordinates import get_length_unit
from transmorph.io.versions import RESULT_VERSION
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.quality.uncertainty import estimate_uncertainty
from transmorph.registration.quality.verdict import assess_quality
from transmorph.registration.runner import ProgressCallback, run_stages
from transmorph.stage import ImagePair
from transmorph.workflows.register.inputs import ImageInputs, RegistrationInputs
from transmorph.workflows.register.metrics import compute_result_metrics
from transmorph.workflows.register.result import Result

MAX_STAGE_VOXELS = 2**25
"""Stages see a downsampled copy of a larger image, unless quality is "best". The dense stage then needs under 8 GB."""
Metrics = dict[str, Any]


class LoadedInputs(NamedTuple):
    """The inputs of one registration, in memory.

    Attributes:
        fixed: the fixed image with its mask, labels and points.
        moving: the same for the moving image.
        initial_transform: the user's initialization, if any.
        input_paths: the files that no output may replace.
        load_seconds: the time that reading took.
    """

    fixed: ImageInputs
    moving: ImageInputs
    initial_transform: Transform | None
    input_paths: list[Path]
    load_seconds: float


def load_inputs(inputs: RegistrationInputs, config: RegistrationConfig) -> LoadedInputs:
    """Read and validate every file of `inputs`, with the channels that a network of `config` takes, and time that."""
    networks = [stage.model.network for stage in config.built_stages if isinstance(stage, NetworkStage)]
    channel_count = networks[0].in_channels // 2 if networks else 1
    start_time = time.perf_counter()
    return LoadedInputs(
        *inputs.read_pair(channel_count), inputs.get_protected_paths(), time.perf_counter() - start_time
    )


def register_pair(
    config: RegistrationConfig, inputs: LoadedInputs, device: torch.device, progress: ProgressCallback | None = None
) -> Result:
    """Run the stages on one pair, warp the moving image and assess the result.

    Args:
        config: the stages and their options.
        inputs: the pair.
        device: where to compute. The warped images are returned on the CPU.
        progress: receives each stage's name and completed fraction.

    Returns:
        The result, not yet saved.
    """
    start_time, stages, settings = time.perf_counter(), config.built_stages, config.get_settings()
    fixed, moving = inputs.fixed, inputs.moving
    uses_points = any(getattr(stage, "needs_points", False) for stage in stages)
    points = None if fixed.points is None or moving.points is None else (fixed.points, moving.points)
    is_full_resolution = "best" in (settings["quality"], *(getattr(stage, "quality", None) for stage in stages))
    pair = ImagePair(
        fixed.metric_image,
        moving.metric_image,
        fixed.mask,
        moving.mask,
        device,
        inputs.initial_transform,
        points if uses_points else None,
        None if is_full_resolution else MAX_STAGE_VOXELS,
    )
    transform, records, maps = run_stages(pair, stages, progress)
    if uses_points:
        message = "The landmarks drove this registration, so their error is not an independent check."
        warnings.warn(message, InputWarning, stacklevel=3)
    cpu, grid = torch.device("cpu"), fixed.image.grid
    warped = resample(moving.image.to(device), grid, transform).to(cpu)
    labels = moving.labels and resample(moving.labels.to(device), grid, transform, labels=True).to(cpu)
    fill = select_fill_value(moving.image)
    model_digests = [stage.model.sha256 for stage in stages if isinstance(stage, NetworkStage)]
    metrics: Metrics = {
        "format_version": RESULT_VERSION,
        "settings": {"stages": [stage.name for stage in stages], **settings, "device": str(device)},
        "model_sha256": model_digests[-1] if model_digests else None,
        "stages": records,
        "points_steered": uses_points,
        "length_unit": get_length_unit(grid),
        "fill": {"values": list(fill.values), "kind": fill.kind},
        **compute_result_metrics(pair, fixed, moving, transform, labels),
    }
    step_start = time.perf_counter()
    metrics |= assess_quality(pair, transform, stages, records) | {"verdict_seconds": time.perf_counter() - step_start}
    if config.uncertainty:
        step_start = time.perf_counter()
        maps["uncertainty"] = radii = estimate_uncertainty(pair, stages, transform, progress)
        metrics["uncertainty"] = {"median_mm": radii.data.median().item(), "seconds": time.perf_counter() - step_start}
    metrics["seconds"] = inputs.load_seconds + time.perf_counter() - start_time
    return Result(transform, warped, labels, metrics, fixed, moving, inputs.input_paths, pair.initial_transform, maps)
