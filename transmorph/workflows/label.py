"""The `label` command: multi-atlas segmentation."""

import os
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.overlap import get_label_ids
from transmorph.geometry.image import Image
from transmorph.groupwise.multi_atlas import MultiAtlasLabeler
from transmorph.groupwise.template import create_failed_verdict
from transmorph.io.atomic import check_output_file, write_file_atomically
from transmorph.io.errors import PathName
from transmorph.io.images import ImageSource, write_image
from transmorph.io.suffixes import get_image_stem
from transmorph.registration.config import StageOptions
from transmorph.registration.runner import ProgressCallback
from transmorph.report.previews.segmentation import write_segmentation_preview
from transmorph.runtime.device import select_device
from transmorph.runtime.threads import limit_threads
from transmorph.workflows.segment.result import resolve_output_paths
from transmorph.workflows.subjects import SubjectInputs, collect_subjects, create_config_and_stages, sort_by_verdict
from transmorph.workflows.transform_chain import get_input_paths


@dataclass(frozen=True)
class LabelFusionResult:
    """The result of a multi-atlas segmentation.

    Attributes:
        labels: the label map on the image's grid, with the atlases' IDs.
        confidence: the fraction of the votes that each voxel's label received.
        atlases: each atlas's `id`, `verdict`, `reasons` and whether it was `used`, worst verdict first.
    """

    labels: Image
    confidence: Image
    atlases: list[dict[str, Any]]


def label(
    image: ImageSource,
    atlases: Any,
    out: PathName | None = None,
    *,
    labels: Any = None,
    mask: ImageSource = None,
    confidence: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[StageOptions],
) -> LabelFusionResult:
    """Segment an image by locally weighted voting of registered atlases; see docs/guides/groupwise.md.

    Args:
        image: the image to label.
        atlases: a subjects list, a directory, a glob pattern, or a list of images.
        out: the label map file to write.
        labels: one label map for each image in `atlases`.
        mask: restricts the registration to its non-zero voxels in `image`.
        confidence: whether to write the confidence map next to `out`.
        overwrite: whether to replace existing outputs.
        device: the device to register on.
        threads: the maximum number of CPU threads.
        progress: called with a task label and its completed fraction.
        **options: registration options, as for `register`.

    Returns:
        The label map, its confidence, and the verdict on each atlas.
    """
    torch_device, stages = select_device(device), create_config_and_stages(options)[1]
    subjects, input_paths = collect_subjects(atlases, labels)
    subjects = _select_labelled(_exclude_target(subjects, image))
    target = SubjectInputs("the image", image, mask=mask)
    channel, target_mask = target.read_channel_and_mask(full_image := target.read_full_image())
    paths: dict[str, Path] = {}
    if out is not None:
        input_paths += get_input_paths(image, mask)
        paths = resolve_output_paths(
            out, channel.grid, overwrite, input_paths, include_table=False, include_seeds=False
        )
        if confidence:
            paths["confidence"] = paths["labels"].with_name(f"{get_image_stem(paths['labels'])}_confidence.nii.gz")
            check_output_file(paths["confidence"], overwrite, input_paths)

    rows, label_ids = [], {}
    with limit_threads(threads):
        labeler = MultiAtlasLabeler(channel, target_mask, stages, torch_device)
        for index, subject in enumerate(subjects):
            if progress:
                progress("atlases", index / len(subjects))
            try:
                label_map = subject.read_labels()
                if not (ids := get_label_ids(label_map.data)):
                    raise InputError(f"{label_map.name}: the label map is empty; every voxel is 0. Check the file.")
                assessment = labeler.register_atlas(*subject.read_channel_and_mask(), label_map)
                label_ids[subject.id] = ids
            except InputError as error:
                assessment = create_failed_verdict(error)
            rows.append({"id": subject.id, "used": assessment["verdict"] != "failed", **assessment})
        if not any(row["used"] for row in rows):
            reason = f"{rows[0]['id']}: {rows[0]['reasons'][0]}"
            raise InputError(f"{channel.name}: no atlas could be registered to it. {reason}")
        result = LabelFusionResult(*labeler.fuse_labels(), sort_by_verdict(rows))
    _warn_about_atlases(rows, label_ids)

    if paths:
        with ExitStack() as stack:
            files = {role: stack.enter_context(write_file_atomically(path)) for role, path in paths.items()}
            write_image(result.labels, files["labels"])
            write_segmentation_preview(files["preview"], full_image if full_image.colour else channel, result.labels)
            if confidence:
                write_image(result.confidence, files["confidence"])
    return result


def _exclude_target(subjects: list[SubjectInputs], image: ImageSource) -> list[SubjectInputs]:
    """Remove the target image from the atlases: its labels would dominate the vote and inflate the accuracy."""
    if not (image_paths := [os.path.realpath(file) for file in get_input_paths(image)]):
        return subjects
    remaining = [
        subject for subject in subjects if [*map(os.path.realpath, get_input_paths(subject.image))] != image_paths
    ]
    if not remaining:
        raise InputError(f"{image_paths[0]}: the only atlas is the target image. Pass other labelled images.")
    if len(remaining) < len(subjects):
        warnings.warn("The target image is among the atlases, and is excluded from them.", InputWarning, stacklevel=3)
    return remaining


def _select_labelled(subjects: list[SubjectInputs]) -> list[SubjectInputs]:
    """Return the subjects that have labels, sorted by ID so that the input order does not affect rounding."""
    if not any(subject.labels is not None for subject in subjects):
        raise InputError(
            "No atlas has a label map. Pass a list with the columns image and labels, a directory with names such as "
            "01_image.nii.gz and 01_labels.nii.gz, a pattern that matches both, or --labels for each atlas."
        )
    if unlabelled := [subject.id for subject in subjects if subject.labels is None]:
        warnings.warn(f"Atlases without a label map are excluded: {', '.join(unlabelled)}.", InputWarning, stacklevel=3)
    return sorted((subject for subject in subjects if subject.labels is not None), key=lambda subject: subject.id)


def _warn_about_atlases(rows: list[dict[str, Any]], label_ids: dict[str, set[int]]) -> None:
    """Warn about excluded atlases, and about atlases whose label IDs mostly occur in no other."""
    for row in (row for row in rows if not row["used"]):
        warnings.warn(f"The atlas {row['id']} is excluded. {row['reasons'][0]}", InputWarning, stacklevel=3)
    atlas_counts = Counter(label_id for ids in label_ids.values() for label_id in ids)
    for name, ids in label_ids.items():
        if len(label_ids) > 1 and sum(atlas_counts[label_id] == 1 for label_id in ids) > len(ids) / 2:
            message = f"Most labels of the atlas {name} occur in no other atlas. Check that all use the same IDs."
            warnings.warn(message, InputWarning, stacklevel=3)
