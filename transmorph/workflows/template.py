"""The `template` command: an unbiased group average, each subject's transform, and a probabilistic atlas."""

import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Transform
from transmorph.groupwise.average import MeanImageAccumulator
from transmorph.groupwise.label_votes import LabelVotes
from transmorph.groupwise.subjects import TemplateSubject
from transmorph.groupwise.template import TemplateBuilder
from transmorph.io.atomic import check_output_directory, write_directory_atomically
from transmorph.io.errors import PathName, expand_path
from transmorph.io.images import FrameStream, get_default_suffix, write_frames, write_image
from transmorph.io.json_text import format_json
from transmorph.io.transforms import read_transform
from transmorph.io.versions import RESULT_VERSION
from transmorph.registration.config import StageOptions
from transmorph.registration.runner import ProgressCallback
from transmorph.report.previews.segmentation import write_segmentation_preview
from transmorph.runtime.device import select_device
from transmorph.runtime.threads import limit_threads
from transmorph.workflows.subjects import (
    SubjectInputs,
    collect_subjects,
    create_config_and_stages,
    reject_mixed_contrasts,
    sort_by_verdict,
    write_csv_rows,
)

SUBJECTS_DIRECTORY = "subjects"
TEMPLATE_FILENAME = "template.nii.gz"
LABELS_FILENAME = "labels.nii.gz"
METRICS_FILENAME = "metrics.json"
_ATLAS_FILENAMES = (LABELS_FILENAME, "probabilities.nii.gz", "probabilities.csv", "labels.png")
_MAX_ROUNDS = 20


@dataclass(frozen=True)
class TemplateResult:
    """A template and its subjects.

    Attributes:
        image: the mean image.
        labels: the most probable label of each voxel, or None if no subject has labels.
        subjects: each subject's `id`, `folder`, `verdict`, `reasons` and whether it is `used` in the average, worst
            verdict first.
        directory: the output directory.
    """

    image: Image
    labels: Image | None
    subjects: list[dict[str, Any]]
    directory: Path

    def transform(self, subject: str) -> Transform:
        """Read a subject's transform.

        Args:
            subject: the subject ID.

        Returns:
            The map from the template world to the subject's world.
        """
        directories = {row["id"]: row["folder"] for row in self.subjects}
        if subject not in directories:
            raise InputError(f"There is no subject {subject!r}. Choose from {', '.join(directories)}.")
        return read_transform(self.directory / directories[subject])


def template(
    images: Any,
    out: PathName,
    *,
    labels: Any = None,
    rounds: int = 2,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[StageOptions],
) -> TemplateResult:
    """Build the unbiased template of a group of images; see docs/guides/groupwise.md.

    Args:
        images: a subjects list, a directory, a glob pattern, or a list of paths, nibabel images or Images.
        out: the output directory.
        labels: one label map for each image, for a probabilistic atlas.
        rounds: the number of times that the subjects are registered to their mean.
        overwrite: whether to replace an existing `out`.
        device: the device to register on.
        threads: the maximum number of CPU threads.
        progress: called with a task label and its completed fraction.
        **options: registration options, as for `register`.

    Returns:
        The template, its label map and the verdict on each subject.
    """
    start_time, torch_device = time.perf_counter(), select_device(device)
    config, stages = create_config_and_stages(options)
    if not isinstance(rounds, int) or not 1 <= rounds <= _MAX_ROUNDS:
        raise InputError(f"rounds must be an integer from 1 to {_MAX_ROUNDS}, not {rounds!r}. The default is 2.")
    entries, input_paths = collect_subjects(images, labels)
    if len(entries) < 2:
        raise InputError(f"A template needs at least two images, but got {len(entries)}. Pass more, or a directory.")
    reject_mixed_contrasts(images, entries)
    labelled_count = sum(entry.labels is not None for entry in entries)
    filenames = [TEMPLATE_FILENAME, "template.png", "subjects.csv", METRICS_FILENAME]
    filenames += _ATLAS_FILENAMES if labelled_count else ()
    directories = {entry.id: f"{SUBJECTS_DIRECTORY}/{entry.directory_name}" for entry in entries}
    filenames += [f"{path}/{name}" for path in directories.values() for name in ("transform.h5", "warped.nii.gz")]
    check_output_directory(out, overwrite, input_paths, filenames)
    if 0 < labelled_count < len(entries):
        message = f"Only {labelled_count} of the {len(entries)} subjects have labels; the atlas uses only those."
        warnings.warn(message, InputWarning, stacklevel=2)

    with limit_threads(threads), write_directory_atomically(out, overwrite, input_paths) as directory:
        subjects = {_create_subject(entry, directory): entry for entry in sorted(entries, key=lambda entry: entry.id)}
        builder = TemplateBuilder(list(subjects), torch_device, progress)
        builder.build_template(stages, rounds)
        image, votes = _write_subjects(builder, subjects)
        write_image(image, directory / TEMPLATE_FILENAME)
        empty_labels = Image(torch.zeros_like(image.data).byte(), image.grid)
        write_segmentation_preview(directory / "template.png", image, empty_labels)
        label_map = _write_atlas(votes, image, directory) if votes.label_ids else None
        rows = sort_by_verdict(
            {"id": entry.id, "folder": directories[entry.id], "used": subject.is_included, **subject.assessment}
            for subject, entry in subjects.items()
        )
        columns = "id", "folder", "used", "verdict"
        table = [{column: row[column] for column in columns} | {"reasons": " ".join(row["reasons"])} for row in rows]
        write_csv_rows(directory / "subjects.csv", table)
        settings = {"stages": [stage.name for stage in stages], "rounds": rounds, **config.get_settings()}
        metrics = {"format_version": RESULT_VERSION, "settings": settings, "subjects": rows}
        metrics["seconds"] = time.perf_counter() - start_time
        (directory / METRICS_FILENAME).write_text(format_json(metrics), encoding="utf-8")
    for row in (row for row in rows if row["verdict"] == "failed"):
        consequence = "It is kept, because too few subjects passed." if row["used"] else "It is excluded."
        warnings.warn(f"{row['id']} failed to register. {row['reasons'][0]} {consequence}", InputWarning, stacklevel=2)
    return TemplateResult(image, label_map, rows, expand_path(out))


def _create_subject(entry: SubjectInputs, directory: Path) -> TemplateSubject:
    """Read all of a subject's files once, so that an invalid file raises before any registration."""
    if entry.labels is not None:
        entry.read_labels()
    transform_path = directory / SUBJECTS_DIRECTORY / entry.directory_name / "transform.h5"
    return TemplateSubject.from_reader(entry.read_channel_and_mask, transform_path)


def _write_subjects(
    builder: TemplateBuilder, subjects: dict[TemplateSubject, SubjectInputs]
) -> tuple[Image, LabelVotes]:
    """Write each warped image, and return the mean image and the label votes."""
    accumulator = MeanImageAccumulator(builder.included_subjects, builder.grid, builder.device, cubic=True)
    votes = LabelVotes(builder.grid)
    for subject in builder.iterate_subjects("writing"):
        entry, transform = subjects[subject], subject.load_transform(builder.device)
        full_image = entry.read_full_image()
        warped_path = subject.transform_path.with_name(f"warped{get_default_suffix(builder.grid, full_image)}")
        write_image(resample(full_image.to(builder.device), builder.grid, transform), warped_path, like=full_image)
        if subject.is_included:
            channel, mask = entry.read_channel_and_mask(full_image)
            contribution = accumulator.compute_contribution(subject, channel, mask, transform)
            accumulator.add_contribution(contribution)
            if entry.labels is not None:
                fractions = votes.compute_label_fractions(entry.read_labels(), transform)
                votes.add_label_fractions(fractions, contribution[1])
    return accumulator.compute_mean()[0].to(torch.device("cpu")), votes


def _write_atlas(votes: LabelVotes, image: Image, directory: Path) -> Image:
    label_map, ids = votes.select_labels()[0], [0, *votes.label_ids]
    labels_path, maps_path, table_path, preview_path = (directory / name for name in _ATLAS_FILENAMES)
    write_image(label_map, labels_path)
    write_frames(FrameStream(votes.grid, len(ids), None, votes.iter_probabilities), maps_path)
    write_csv_rows(table_path, [{"volume": index, "label": label} for index, label in enumerate(ids)])
    write_segmentation_preview(preview_path, image, label_map)
    return label_map
