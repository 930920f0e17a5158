"""The subjects of `template` and the atlases of `label`: collecting their inputs and tabulating their verdicts."""

import glob
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.image import Image
from transmorph.geometry.resample import require_label_overlap
from transmorph.io.datasets.learn2reg import is_learn2reg_dataset
from transmorph.io.datasets.manifests import SubjectRecord, create_directory_name, match_subject_files, read_subjects
from transmorph.io.errors import expand_path, require_file
from transmorph.io.images import ImageSource, read_grid, read_image, read_labels
from transmorph.io.suffixes import READER_BY_SUFFIX, get_image_stem, get_image_suffix
from transmorph.io.tables import encode_csv, escape_formula, format_csv_records
from transmorph.preprocessing.channels import average_channels
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.quality.verdict import VERDICTS
from transmorph.stage import Stage
from transmorph.workflows.cohort.cases import derive_short_ids
from transmorph.workflows.transform_chain import ensure_list, get_input_paths

# BIDS suffixes. T1 and T2 without the w are omitted, because they also name time points.
_CONTRAST_WORD = re.compile(
    r"(?<![^_])((t1|t2|t2star|pd)(w|map)|flair|inplanet[12]|unit1|angio|bold|boldref|sbref|dwi|asl|m0scan|epi"
    r"|magnitude[12]?|phasediff|fieldmap|pet|ct)(?![^_])",
    re.IGNORECASE,
)
_BIDS_SUFFIX = re.compile(r"^sub-\w.*_([^\W_]+)$")


@dataclass(frozen=True)
class SubjectInputs:
    """The inputs of one subject. Files are read on each call, so that none stays in memory.

    Attributes:
        id: the subject ID.
        image: the image.
        labels: its label map, if any.
        mask: its mask, if any.
        directory_name: a name derived from `id` that is valid on any file system.
    """

    id: str
    image: ImageSource
    labels: ImageSource = None
    mask: ImageSource = None
    directory_name: str = ""

    def read_channel_and_mask(self, full_image: Image | None = None) -> tuple[Image, Image | None]:
        """Read the inputs of the registration.

        Args:
            full_image: the result of `read_full_image`, to avoid reading it again.

        Returns:
            The mean of the image's channels, and the mask or None.
        """
        channel = average_channels(full_image or self.read_full_image())
        return channel, None if self.mask is None else read_image(self.mask)

    def read_full_image(self) -> Image:
        """Read the image with all its channels.

        Returns:
            The image, named after `id` if it has no name.
        """
        image = read_image(self.image)
        return replace(image, name=self.id) if image.name == "image" else image

    def read_labels(self) -> Image:
        """Read the label map.

        Returns:
            The label map. One that does not overlap the image is rejected.
        """
        labels = read_labels(self.labels)
        require_label_overlap(labels, read_grid(self.image), f"of {self.id}")
        return labels


def collect_subjects(sources: Any, labels: Any = None) -> tuple[list[SubjectInputs], list[Path]]:
    """Resolve images, subjects lists, directories and glob patterns to subjects.

    Args:
        sources: one such source, or a list of them.
        labels: one label map for each image in `sources`, in the same order.

    Returns:
        The subjects, and the input files that no output may replace.
    """
    sources, labels = ensure_list(sources), [] if labels is None else ensure_list(labels)
    if labels:
        if len(sources) != len(labels) or not all(map(_is_single_image, sources)):
            raise InputError(
                f"{len(labels)} label maps do not match the images. Pass one label map for each image, in the same "
                "order, or a list with the columns image and labels."
            )
        subjects = [SubjectInputs(*row) for row in zip(_derive_ids(sources), sources, labels, strict=True)]
    else:
        images = [source for source in sources if _is_single_image(source)]
        records = [record for source in sources if not _is_single_image(source) for record in read_subjects(source)]
        if images and all(isinstance(source, str | PathLike) for source in images):
            records, images = records + _match_files_by_name([require_file(source) for source in images]), []
        subjects = [SubjectInputs(record.id, record.image, record.labels, record.mask) for record in records]
        subjects += [SubjectInputs(*row) for row in zip(_derive_ids(images), images, strict=True)]
    ids, used_names = [subject.id for subject in subjects], set[str]()
    if not any(map(_is_manifest, sources)):
        ids = derive_short_ids(ids)
    for name in (name for name, count in Counter(ids).items() if count > 1):
        raise InputError(f"Two subjects have the ID '{name}'. Pass each once, or a list with an id column.")
    directory_names = {name: create_directory_name(name, used_names) for name in sorted(ids)}
    files = get_input_paths([path for subject in subjects for path in (subject.image, subject.labels, subject.mask)])
    for file in files:
        if file.name != "transform.h5":
            require_file(file)
    subjects = [
        replace(subject, id=name, directory_name=directory_names[name])
        for subject, name in zip(subjects, ids, strict=True)
    ]
    return subjects, files + get_input_paths(sources)


def reject_mixed_contrasts(sources: Any, subjects: Sequence[SubjectInputs]) -> None:
    """Reject images whose file names state different contrasts, as in a BIDS dataset. A subjects list is exempt.

    Args:
        sources: the argument of `collect_subjects`.
        subjects: its result.
    """
    if any(map(_is_manifest, ensure_list(sources))):
        return
    paths = [expand_path(subject.image).absolute() for subject in subjects if isinstance(subject.image, str | PathLike)]
    matches = defaultdict(list)
    for path in paths:
        stem = get_image_stem(path)
        if match := _CONTRAST_WORD.search(stem) or _BIDS_SUFFIX.search(stem):
            matches[match[1].casefold()].append((path, match))
    known_contrasts = [contrast for contrast in matches if _CONTRAST_WORD.fullmatch(contrast)]
    if len(matches) < 2 or not known_contrasts:
        return
    selected = max(known_contrasts, key=lambda contrast: (contrast == "t1w", len(matches[contrast])))
    path, match = min(matches[selected], key=lambda entry: (len(entry[0].parts), entry[0]))
    root = Path(os.path.commonpath([path.parent for path in paths]))
    # Starting at sub-* excludes the derivatives of a BIDS dataset.
    has_subject_directories = path.parent.relative_to(root).as_posix().startswith("sub-")
    directory = Path(glob.escape(str(root)), "sub-*" if has_subject_directories else "", "**")
    pattern = directory / f"*{glob.escape(path.name[max(match.start(1) - 1, 0) :])}"
    counts = ", ".join(f"{len(entries)} {entries[0][1][1]}" for entries in matches.values())
    raise InputError(
        f"The images have different contrasts, by their names ({counts}), and a template averages only one. "
        f"Pass a pattern such as '{pattern}', or a list with an image column."
    )


def _is_manifest(source: Any) -> bool:
    """Return whether `source` defines subject IDs, which are then not shortened."""
    return not _is_single_image(source) and (expand_path(source).is_file() or is_learn2reg_dataset(source))


def _is_single_image(source: Any) -> bool:
    """Return whether `source` is one image. A directory is one if it contains only DICOM files."""
    if not isinstance(source, str | PathLike):
        return True
    path = expand_path(source)
    if path.is_dir():
        files = [file for file in path.iterdir() if not file.name.startswith(".")]
        readers = {READER_BY_SUFFIX.get(get_image_suffix(file), "dicom") if file.is_file() else "" for file in files}
        return readers == {"dicom"}
    return bool(get_image_suffix(path)) and (path.exists() or not any(wildcard in str(path) for wildcard in "*?["))


def _match_files_by_name(paths: list[Path]) -> list[SubjectRecord]:
    """Pair images and label maps by file name, so that a shell-expanded pattern behaves like the pattern."""
    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (must not resolve symlinks)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    subjects = match_subject_files(paths, root, paths[0])
    matched = {file for subject in subjects for file in (subject.image, subject.labels)}
    if ignored := [path for path in paths if path not in matched and path.parent not in matched]:
        message = f"Ignored as masks or extra label maps, by their names: {', '.join(path.name for path in ignored)}."
        remedy = "To use them, pass a list with the columns image, labels and mask."
        warnings.warn(f"{message} {remedy}", InputWarning, stacklevel=4)
    return subjects


def _derive_ids(sources: Sequence[Any]) -> list[str]:
    """Derive IDs from the paths relative to their common parent. In-memory images are numbered from 1."""
    if not sources or not all(isinstance(source, str | PathLike) for source in sources):
        return [str(number) for number in range(1, len(sources) + 1)]
    paths = [expand_path(source).absolute() for source in sources]
    root = os.path.commonpath([path.parent for path in paths])
    return [(path.relative_to(root).parent / get_image_stem(path)).as_posix().removesuffix("_image") for path in paths]


def create_config_and_stages(options: Mapping[str, Any]) -> tuple[RegistrationConfig, list[Stage]]:
    """Validate registration options and build their stages.

    Args:
        options: keyword arguments as for `register`.

    Returns:
        The configuration and its stages.
    """
    config = RegistrationConfig.from_options(options)
    return config, config.build_stages()


def sort_by_verdict(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort table rows by verdict, worst first, and then by ID.

    Args:
        rows: rows with the keys `verdict` and `id`.

    Returns:
        A sorted copy.
    """
    return sorted(rows, key=lambda row: (-VERDICTS.index(row["verdict"]), row["id"]))


def write_csv_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a CSV file, escaping text that a spreadsheet would evaluate as a formula.

    Args:
        path: the output file.
        rows: cell values by column name.
    """
    escaped = [
        {name: escape_formula(cell) if isinstance(cell, str) else cell for name, cell in row.items()} for row in rows
    ]
    path.write_bytes(encode_csv(format_csv_records(escaped)))
