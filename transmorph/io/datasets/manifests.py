"""Case lists (image pairs to register) and subject lists (images to train on)."""

import difflib
import glob
import hashlib
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from transmorph.errors import InputError, InputWarning
from transmorph.io.datasets.learn2reg import Learn2RegDataset, is_learn2reg_dataset
from transmorph.io.errors import PathName, expand_path, require_file, wrap_read_errors
from transmorph.io.suffixes import READER_BY_SUFFIX, get_image_stem, get_image_suffix, reject_pickles
from transmorph.io.tables import NOT_UTF8_MESSAGE, has_undecoded_bytes, read_table

_SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LABEL_WORD = re.compile(r"labels?(map)?|lbl|[adp]?segs?|segmentations?|(a|wm)?parc|parcellation|gt|annot(ations?)?")
_MASK_WORD = re.compile(r"[a-z]*masks?|probseg|exclude")
_IMAGE_WORD = re.compile(r"images?|img|vol(ume)?s?|scans?")
_MAX_NAME_BYTES = 200
_PORTABLE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w .,+=@()-]*(?<![ .])", re.IGNORECASE)


@dataclass(frozen=True)
class RegistrationCase:
    """The input files of one registration.

    Attributes:
        id: the case ID, verbatim from the list.
        directory_name: a unique form of `id` that is valid on any file system.
        fixed, moving: the images.
        fixed_labels, moving_labels: the label maps.
        fixed_points, moving_points: the landmark files.
        fixed_mask, moving_mask: masks of the voxels to use.
        fixed_exclude, moving_exclude: masks of the voxels to ignore.
        initial: the initial transform.
        split: train, val, test or None.
    """

    id: str
    directory_name: str
    fixed: Path
    moving: Path
    fixed_labels: Path | None = None
    moving_labels: Path | None = None
    fixed_points: Path | None = None
    moving_points: Path | None = None
    fixed_mask: Path | None = None
    moving_mask: Path | None = None
    fixed_exclude: Path | None = None
    moving_exclude: Path | None = None
    initial: Path | None = None
    split: str | None = None


@dataclass(frozen=True)
class SubjectRecord:
    """The files of one subject.

    Attributes:
        id: the subject ID.
        image: the image file or DICOM directory.
        labels: the label map.
        mask: the mask of the voxels to use.
        split: train, val, test or None.
        subject: names the person or specimen, if that has several images.
    """

    id: str
    image: Path
    labels: Path | None = None
    mask: Path | None = None
    split: str | None = None
    subject: str | None = None


def read_cases(path: PathName, for_evaluation: bool = False) -> list[RegistrationCase]:
    """Read a case list, without opening the files that it names.

    Args:
        path: a CSV file with the columns `fixed` and `moving`, or a Learn2Reg `FILE.json` or `FILE.json:SECTION`.
        for_evaluation: for a Learn2Reg dataset without a section, list only the validation pairs.

    Returns:
        The cases, in the order of the list.
    """
    if is_learn2reg_dataset(path):
        rows = Learn2RegDataset.from_file(path).get_case_rows(for_evaluation)
    else:
        rows = _read_csv_list(path, RegistrationCase, ("moving", "fixed"))
    used_names: set[str] = set()
    return [RegistrationCase(directory_name=create_directory_name(row["id"], used_names), **row) for row in rows]


def read_subjects(source: PathName) -> list[SubjectRecord]:
    """Read a subject list, without opening the images.

    Args:
        source: a CSV file with the column `image`, a Learn2Reg dataset, a directory, a glob pattern or one image.

    Returns:
        The subjects, with any label maps and masks.
    """
    path = expand_path(source)
    if is_learn2reg_dataset(source):
        return [SubjectRecord(**row) for row in Learn2RegDataset.from_file(source).get_subject_rows()]
    if path.is_dir():
        files = [file for file in path.iterdir() if is_image_file(file)]
        nested_files = (file for file in path.glob("*/**/*") if is_image_file(file))
        if files and (nested_file := next(nested_files, None)):
            message = f"{path}: only the images directly in it are used, not {nested_file}. Give a pattern for others."
            warnings.warn(message, InputWarning, stacklevel=2)
        files = files or list(nested_files)
        reject_pickles(() if files else path.rglob("*"))
        return match_subject_files(files, path, source)
    if path.is_file() and is_image_file(path):
        return [SubjectRecord(get_image_stem(path), path)]
    if path.exists() or not glob.has_magic(str(path)):
        return [SubjectRecord(**row) for row in _read_csv_list(source, SubjectRecord, ("image",))]
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (it may be absolute)
    # If no image file matches, each matching directory is taken as a DICOM series.
    files = [match for match in matches if is_image_file(match)] or [match for match in matches if match.is_dir()]
    reject_pickles(() if files else matches)
    root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    return match_subject_files(files, root, source)


def _read_csv_list(path: PathName, record_type: type, required: Sequence[str]) -> list[dict[str, Any]]:
    """Return keyword arguments for `record_type`, per row. A row without an ID is named after its `required` files."""
    known_columns = [field.name for field in fields(record_type) if field.name != "directory_name"]
    with wrap_read_errors(path, "a CSV list"):
        file = require_file(path)
        reject_pickles([file])
        table = read_table(file, [required], " and ".join(sorted(required)), lambda cell: get_image_suffix(Path(cell)))
        missing_columns = [name for name in known_columns if name not in table.columns]
        for column in (column for column in table.columns if column not in known_columns):
            for suggestion in difflib.get_close_matches(column, missing_columns, n=1, cutoff=0.85):
                message = f"{path}: the column '{column}' is ignored. Did you mean '{suggestion}'?"
                warnings.warn(message, InputWarning, stacklevel=3)

        rows: list[dict[str, Any]] = []
        line_by_id: dict[str, int] = {}
        resolver = _PathResolver(file.parent)
        for line, record in table.get_records(known_columns).items():
            if any(map(has_undecoded_bytes, record.values())):
                raise InputError(NOT_UTF8_MESSAGE)
            for name in (name for name in required if not record[name]):
                raise InputError(f"line {line} has nothing under '{name}'. Fill it in, or remove the row.")
            row_id, split = record.pop("id", ""), record.pop("split", "")
            if row_id and row_id in line_by_id:
                raise InputError(f"lines {line_by_id[row_id]} and {line} have the same ID, '{row_id}'. Change one.")
            if split and split.casefold() not in _SPLIT_BY_ALIAS:
                raise InputError(f"line {line} has the split '{split}'. Use train, val or test, or leave it empty.")
            line_by_id[row_id] = line
            text_cells = {"subject": subject} if (subject := record.pop("subject", "")) else {}
            paths = {name: resolver.resolve_cell(cell) for name, cell in record.items() if cell}
            rows.append({**paths, **text_cells, "id": row_id, "split": _SPLIT_BY_ALIAS.get(split.casefold())})

    names = [row["id"] or "_to_".join(get_image_stem(row[name]) for name in required) for row in rows]
    unique_names = _deduplicate_names(names, set(line_by_id), is_explicit=[bool(row["id"]) for row in rows])
    for row, name in zip(rows, unique_names, strict=True):
        row["id"] = name
    return rows


def _deduplicate_names(names: list[str], used_names: set[str], is_explicit: list[bool]) -> list[str]:
    """Append the row number to each generated name that is not unique. Explicit names are unchanged."""
    counts, unique_names = Counter(names), []
    for number, (name, keeps_name) in enumerate(zip(names, is_explicit, strict=True), 1):
        while not keeps_name and (counts[name] > 1 or name in used_names):
            name = f"{name}_{number}"
        used_names.add(name)
        unique_names.append(name)
    return unique_names


class _PathResolver:
    """Resolves the paths of one list. Each directory is listed at most once, so the time is linear in the row count."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._match_case = cache(self._match_case_uncached)
        self._index_directory = cache(_index_by_casefolded_name)

    def resolve_cell(self, cell: str) -> Path:
        """Resolve a listed path. If it does not exist, apply Windows rules: backslashes, and case-insensitive names."""
        path = self._directory / expand_path(cell)
        if os.path.lexists(path):
            return path
        path = self._directory / cell.replace("\\", "/")
        return self._match_case(path) or path

    def _match_case_uncached(self, path: Path) -> Path | None:
        """Return the only existing path that equals `path` except for letter case, or None."""
        if os.path.lexists(path):
            return path
        if path.parent == path or (parent := self._match_case(path.parent)) is None:
            return None
        if os.path.lexists(parent / path.name):
            return parent / path.name
        names = self._index_directory(parent).get(path.name.casefold(), [])
        return parent / names[0] if len(names) == 1 else None


def _index_by_casefolded_name(directory: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    for entry in directory.glob("*"):
        names[entry.name.casefold()].append(entry.name)
    return names


def create_directory_name(text: str, used_names: set[str]) -> str:
    """Derive a unique directory name that is valid on any file system.

    Args:
        text: a case ID.
        used_names: the casefolded names in use. The new name is added to it.

    Returns:
        `text` itself if possible, otherwise a sanitized form with a hash.
    """
    name = text
    if not _PORTABLE_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES or name.casefold() in used_names:
        # The hash distinguishes IDs that differ only in replaced characters, regardless of their order in the list.
        readable = re.sub(r"\W+", "_", text)[:48].strip("_") or "case"
        name = f"{readable}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    while name.casefold() in used_names:
        name += "_"
    used_names.add(name.casefold())
    return name


def is_image_file(path: Path) -> bool:
    """Test whether a file in a directory listing is an image, by its name.

    Args:
        path: the file, which is not opened.

    Returns:
        True for an image suffix, except for hidden files and `.img` data files.
    """
    # An .img file is the data of an .hdr, and macOS writes a ._ file for each file on non-native file systems.
    return get_image_suffix(path) not in ("", ".img", ".img.gz") and not path.name.startswith(".")


def match_subject_files(files: list[Path], root: Path, source: PathName) -> list[SubjectRecord]:
    """Match images to label maps whose names differ only in a role word, such as `image` and `seg`.

    Args:
        files: the candidate files. Masks are skipped.
        root: the directory that subject IDs are relative to.
        source: the directory or pattern, for the error message.

    Returns:
        One subject per image, sorted by path.
    """
    images, labels = {}, defaultdict(list)
    # The DICOM files of a subdirectory are the slices of one image.
    slices = {file for file in files if READER_BY_SUFFIX.get(get_image_suffix(file)) == "dicom" and file.parent != root}
    for file in sorted({file.parent if file in slices else file for file in files}):
        name = (file.relative_to(root).parent / get_image_stem(file)).as_posix()
        words = [word.casefold() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+", name)]
        key = tuple(word for word in words if not (_LABEL_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word)))
        if any(map(_MASK_WORD.fullmatch, words)):
            continue  # It may cover the subject or a lesion; only a CSV list can specify which.
        if any(map(_LABEL_WORD.fullmatch, words)):
            labels[key].append(file)
        else:
            images[file] = re.sub(r"(?<=.)[_.-](image|img)$", "", name), key
    if not images:
        matched = "only label maps and masks, by their names" if files else "no images"
        raise InputError(f"{source}: found {matched}. Check the path, or list the images in a CSV file under 'image'.")
    names = _deduplicate_names([name for name, _ in images.values()], set(), [False] * len(images))
    return [
        SubjectRecord(name, file, labels[key][0] if len(labels[key]) == 1 else None)
        for name, (file, (_, key)) in zip(names, images.items(), strict=True)
    ]
