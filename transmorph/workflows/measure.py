"""The `measure` command: log-Jacobian maps and the volume change of each label."""

import json
import time
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.volume_change import (
    compute_linear_volume_ratio,
    compute_log_volume_ratio,
    compute_volume_changes,
    compute_volume_ratio,
)
from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.groupwise.symmetric import register_symmetric
from transmorph.io.atomic import check_output_directory, write_directory_atomically
from transmorph.io.errors import PathName, expand_path, wrap_read_errors
from transmorph.io.images import ImageSource, read_grid, read_labels, write_image
from transmorph.io.json_text import format_json
from transmorph.io.transforms import write_transform
from transmorph.io.versions import RESULT_VERSION, check_version
from transmorph.registration.config import StageOptions
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.quality.verdict import assess_quality
from transmorph.registration.runner import ProgressCallback
from transmorph.report.html.page import render_report
from transmorph.report.html.scene import ReportScene
from transmorph.runtime.device import select_device
from transmorph.runtime.threads import limit_threads
from transmorph.solvers.dense.subvoxel import SubvoxelRefinement
from transmorph.solvers.linear.stage import Linear
from transmorph.stage import ImagePair
from transmorph.workflows import template
from transmorph.workflows.register.inputs import RegistrationInputs
from transmorph.workflows.register.metrics import compute_result_metrics
from transmorph.workflows.register.result import Result
from transmorph.workflows.subjects import create_config_and_stages, write_csv_rows
from transmorph.workflows.transform_chain import TransformLink, get_input_paths, read_transform_chain

_MAP_FILENAMES, _TABLE_FILENAME = ("log_jacobian.nii.gz", "nonlinear_log_jacobian.nii.gz"), "volumes.csv"
_PAIR_FILENAMES = ("transform.h5", "metrics.json", "report.html")  # Written only for two images.
_ASSESSMENT_KEYS = ("verdict", "reasons", "evidence")
_LONGITUDINAL_SMOOTHNESS = 2.0  # Longitudinal change is small, and weaker regularization would fit the noise.
# Two visits of one head have a linear_structure of about 0.9 and a distortion of 0.1; two heads have 0.7 and 0.35.
_MIN_LONGITUDINAL_STRUCTURE, _MAX_LONGITUDINAL_DISTORTION = 0.8, 0.3
_MIN_RELIABLE_CHANGE_PCT = 5  # A smaller volume change can be within the error of a one-directional registration.
_MAX_OUTSIDE_FRACTION = 0.01  # Of the labelled voxels.


@dataclass(frozen=True)
class MeasurementResult:
    """Volume changes, which are positive where the moving anatomy is larger.

    Attributes:
        volumes: the rows of volumes.csv.
        log_jacobian: the log-Jacobian map. None for a template, whose maps are only written to files.
        nonlinear_log_jacobian: the same map without the contribution of the linear part.
        quality_assessment: for two images or a registration result, the `verdict` and its `reasons`.
    """

    volumes: list[dict[str, Any]]
    log_jacobian: Image | None = None
    nonlinear_log_jacobian: Image | None = None
    quality_assessment: dict[str, Any] = field(default_factory=dict)


def measure(
    source: Any,
    moving: ImageSource = None,
    *,
    out: PathName | None = None,
    labels: ImageSource = None,
    moving_labels: ImageSource = None,
    reference: ImageSource = None,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[StageOptions],
) -> MeasurementResult:
    """Compute log-Jacobian maps and the volume change of each label; see docs/guides/groupwise.md.

    Args:
        source: a registration result, a transform or a template. With `moving`, the baseline image.
        moving: the follow-up image, which is registered to `source` symmetrically.
        out: the output directory.
        labels: a label map in the fixed space.
        moving_labels: a label map in the moving space, instead of `labels`.
        reference: an image whose grid the maps use.
        overwrite: whether to replace an existing `out`.
        device: the device to register on.
        threads: the maximum number of CPU threads.
        progress: called with a task label and its completed fraction.
        **options: registration options for two images, as for `register`.

    Returns:
        The volume table, the maps and the quality assessment.
    """
    if labels is not None and moving_labels is not None:
        raise InputError("One label map defines the regions. Pass labels or moving_labels, not both.")
    source = source.directory if isinstance(source, template.TemplateResult) else source
    stage_options = {name: value for name, value in options.items() if value is not None}
    if moving is None and stage_options:
        raise InputError(f"{next(iter(stage_options))} applies only when registering two images. Pass moving too.")
    if moving is not None and reference is not None:
        raise InputError("With two images, the maps use the grid of the first. Omit reference.")
    subjects = _read_template_subjects(source) if moving is None else None
    if subjects and moving_labels is not None:
        raise InputError(f"{source}: a template has many moving images. Pass labels in the template space.")
    if subjects and labels is None and (expand_path(source) / template.LABELS_FILENAME).exists():
        labels = expand_path(source) / template.LABELS_FILENAME
    input_paths = get_input_paths(source, moving, labels, moving_labels, reference)
    input_paths += [expand_path(source) / template.TEMPLATE_FILENAME] if subjects else []
    if out is not None:
        filenames = [*_MAP_FILENAMES, _TABLE_FILENAME, *_PAIR_FILENAMES * (moving is not None)]
        check_output_directory(out, overwrite, input_paths, filenames)
    label_source = moving_labels if labels is None else labels
    label_map = None if label_source is None else read_labels(label_source)
    if label_map is not None and not label_map.numpy().any():
        raise InputError(f"{label_map.name}: the label map is empty; every voxel is 0. Check the file.")
    grid = None if reference is None else read_grid(reference)

    with (
        limit_threads(threads),
        nullcontext() if out is None else write_directory_atomically(out, overwrite, input_paths) as directory,
    ):
        if subjects:
            rows = []
            for index, subject in enumerate(subjects):
                if progress:
                    progress("measuring", index / len(subjects))
                link = _read_transform_link(expand_path(source) / subject["folder"], grid, label_map)
                subject_directory = directory and directory / Path(subject["folder"]).name
                volumes = _measure_transform(link, label_map, False, subject_directory, subject["id"]).volumes
                rows += [{"subject": subject["id"], "verdict": subject["verdict"], **row} for row in volumes]
            result = MeasurementResult(rows)
        else:
            if moving is None:
                link = _read_transform_link(source, grid, label_map if labels is not None else None)
            else:
                link, metrics, scene = _register_longitudinal_pair(
                    source, moving, stage_options, select_device(device), progress
                )
            in_moving_space = _is_in_moving_space(link, label_map, declared=labels is None)
            result = _measure_transform(link, label_map, in_moving_space, directory, link.name)
            if moving is None:
                metrics = _check_result_quality(source, result.volumes)
            elif directory:
                scene = (
                    replace(scene, moving_labels=label_map)
                    if in_moving_space
                    else replace(scene, fixed_labels=label_map)
                )
                _write_pair_files(directory, scene, metrics, result.volumes)
            assessment = {key: metrics[key] for key in _ASSESSMENT_KEYS if key in metrics}
            result = replace(result, quality_assessment=assessment)
        if directory:
            write_csv_rows(directory / _TABLE_FILENAME, result.volumes)
    return result


def _is_in_moving_space(link: TransformLink, labels: Image | None, declared: bool) -> bool:
    """Return `declared`, unless the grid of `labels` matches only the other image's grid."""
    if labels is None or link.fixed_grid is None or link.moving_grid is None:
        return declared
    in_fixed_space, in_moving_space = labels.grid.matches(link.fixed_grid), labels.grid.matches(link.moving_grid)
    if in_fixed_space != in_moving_space and in_moving_space != declared:
        role = "moving" if in_moving_space else "fixed"
        message = f"{labels.name}: it has the {role} image's grid, so it is used as the {role} label map."
        warnings.warn(message, InputWarning, stacklevel=3)
        return in_moving_space
    return declared


def _measure_transform(
    link: TransformLink, labels: Image | None, in_moving_space: bool, directory: Path | None, name: str
) -> MeasurementResult:
    transform, grid = link.transform, link.fixed_grid
    assert grid is not None
    ratio = compute_volume_ratio(transform, grid)
    if folded_count := int((ratio.data <= 0).sum()):
        message = f"{name}: the transform folds in {folded_count} voxels. Their volume ratio is clamped to 0.01."
        warnings.warn(message, InputWarning, stacklevel=3)
    if labels is None:
        whole_grid = Image(torch.ones_like(ratio.data, dtype=torch.uint8), grid)
        rows = [compute_volume_changes(transform, whole_grid)[0] | {"label": "grid"}]
    else:
        _check_label_coverage(labels, (link.moving_grid if in_moving_space else grid) or labels.grid)
        rows = compute_volume_changes(transform, labels, in_moving_space)
    linear_ratio = compute_linear_volume_ratio(transform, grid)
    maps = compute_log_volume_ratio(ratio), compute_log_volume_ratio(ratio, linear_ratio)
    if directory:
        for file, image in zip(_MAP_FILENAMES, maps, strict=True):
            write_image(image, directory / file)
    return MeasurementResult(rows, *maps)


def _check_label_coverage(labels: Image, grid: Grid) -> None:
    """Reject labels outside the registered image, where every region would appear to keep its volume."""
    if labels.grid.matches(grid):
        return
    voxels = apply_affine(grid.world_to_voxel @ labels.grid.affine, np.argwhere(labels.numpy()))
    outside_fraction = ((voxels < -1) | (voxels > grid.shape)).any(1).mean()
    if outside_fraction > _MAX_OUTSIDE_FRACTION or labels.grid.ndim != grid.ndim:
        raise InputError(
            f"{labels.name}: {outside_fraction:.0%} of the labelled voxels are outside the image, or only one of "
            "the two is 2-D. Pass labels of the fixed image, or moving_labels of the moving image."
        )


def _read_template_subjects(source: Any) -> list[dict[str, Any]] | None:
    """Return the subjects if `source` is a template directory, otherwise None."""
    if not isinstance(source, str | PathLike) or not (expand_path(source) / template.TEMPLATE_FILENAME).is_file():
        return None
    with wrap_read_errors(file := expand_path(source) / template.METRICS_FILENAME, "a template's metrics"):
        check_version(file, metrics := json.loads(file.read_text(encoding="utf-8")), RESULT_VERSION)
        subjects = [{key: row[key] for key in ("id", "folder", "verdict")} for row in metrics["subjects"]]
        return sorted(subjects, key=lambda subject: subject["id"])


def _read_transform_link(source: Any, grid: Grid | None, labels: Image | None) -> TransformLink:
    link, *remaining = read_transform_chain(source, grid).links
    if remaining or link.is_inverted:
        raise InputError("measure takes a single, non-inverted transform. Compose or invert transforms with convert.")
    grid = grid or link.fixed_grid or (labels.grid if labels else None)
    if grid is None:
        raise InputError(f"{link.name}: it does not record the fixed image's grid. Pass that image as reference.")
    return TransformLink(link.transform, link.name, grid, link.moving_grid)


def _register_longitudinal_pair(
    fixed: ImageSource,
    moving: ImageSource,
    options: dict[str, Any],
    device: torch.device,
    progress: ProgressCallback | None,
) -> tuple[TransformLink, dict[str, Any], ReportScene]:
    """Register two images symmetrically. Return the transform, the content of `metrics.json` and the report's scene."""
    start_time = time.perf_counter()
    config, stages = create_config_and_stages({"smoothness": _LONGITUDINAL_SMOOTHNESS} | options)
    if not isinstance(stages[-1], Linear) and not config.restrict:
        stages.append(SubvoxelRefinement(config.smoothness))
    fixed_inputs, moving_inputs, _ = RegistrationInputs(fixed, moving).read_pair()
    pair = ImagePair(fixed_inputs.metric_image, moving_inputs.metric_image, device=device)
    name = f"{fixed_inputs.image.name} and {moving_inputs.image.name}"
    transform, records = register_symmetric(pair, stages, progress)
    assessment = assess_quality(pair, transform, stages)
    _check_verdict(name, assessment, "To see what went wrong, run register on them and open its report.")
    metrics = {
        "format_version": RESULT_VERSION,
        "settings": {"stages": [stage.name for stage in stages], **config.get_settings(), "device": str(device)},
        "model_sha256": next((s.model.sha256 for s in reversed(stages) if isinstance(s, NetworkStage)), None),
        "symmetric": True,
        "stages": records,
        **compute_result_metrics(pair, fixed_inputs, moving_inputs, transform),
        **assessment,
        "seconds": time.perf_counter() - start_time,
    }
    link = TransformLink(transform, name, fixed_inputs.image.grid, moving_inputs.image.grid)
    return link, metrics, ReportScene(*pair.images, pair.initial_transform, transform)


def _write_pair_files(directory: Path, scene: ReportScene, metrics: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    transform_path, metrics_path, report_path = (directory / name for name in _PAIR_FILENAMES)
    write_transform(scene.transform, transform_path, scene.fixed.grid, scene.moving.grid)
    metrics_path.write_text(format_json(metrics), encoding="utf-8")
    report_path.write_text(render_report(scene, metrics | {"volumes": rows}), encoding="utf-8")


def _check_result_quality(source: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the metrics if `source` is a result of `register`, rejecting one that is too inaccurate to measure."""
    if isinstance(source, Result):
        name, metrics = "The result", source.metrics
        transform_hint, pair_hint = "its .transform", "measure(fixed, moving)"
    elif isinstance(source, str | PathLike) and (file := expand_path(source) / "metrics.json").is_file():
        name = str(source)
        transform_hint, pair_hint = str(file.with_name("transform.h5")), "transmorph measure FIXED MOVING"
        with wrap_read_errors(file, "a result's metrics"):
            check_version(file, metrics := json.loads(file.read_bytes()), RESULT_VERSION)
    else:
        return {}
    if "evidence" not in metrics:  # Another program's file.
        return {}
    remedy = f"To skip this check, pass {transform_hint}."
    _check_verdict(name, metrics, remedy)
    structure, distortion = metrics["evidence"]["linear_structure"], metrics["evidence"]["distortion"]
    is_longitudinal = structure > _MIN_LONGITUDINAL_STRUCTURE and distortion < _MAX_LONGITUDINAL_DISTORTION
    is_biased = is_longitudinal and not metrics.get("symmetric")
    if is_biased and all(abs(row["change_pct"]) < _MIN_RELIABLE_CHANGE_PCT for row in rows):
        raise InputError(
            f"{name}: the images appear to be longitudinal, and the error of register, up to 2% of a volume, can be "
            f"as large as their change. Pass the two images instead: {pair_hint}. {remedy}"
        )
    return metrics


def _check_verdict(name: str, assessment: dict[str, Any], remedy: str) -> None:
    """Raise for the verdict "failed", and warn for any other verdict that has reasons, such as a wrong voxel size."""
    message = f"{name}: the verdict on the registration is '{assessment['verdict']}'. {' '.join(assessment['reasons'])}"
    if assessment["verdict"] == "failed":
        raise InputError(f"{message} {remedy}")
    if assessment["reasons"]:
        warnings.warn(message, InputWarning, stacklevel=4)
