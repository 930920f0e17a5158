"""Learn2Reg dataset and evaluation files as case lists, and the challenge's naming conventions."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transmorph.errors import InputError
from transmorph.io.errors import PathName, expand_path, require_file, wrap_read_errors
from transmorph.io.suffixes import get_image_stem
from transmorph.io.tables import read_text

# The split of each section. Held-out sections come first, and so determine the split of a pair that is listed twice.
_PAIR_SPLITS = {
    "registration_val": "val",
    "eval_pairs": "val",
    "registration_test": "test",
    "test_paired_images": "test",
    "training_paired_images": "train",
}
_SCAN_SPLITS = {"training": "train", "test": "test"}
_ROLES = ("fixed", "moving")
_DIRECTORY_BY_FILE_TYPE = {"label": "labels", "mask": "masks"}

DatasetRow = dict[str, Any]


def get_manifest_path(source: PathName) -> Path:
    """Return the file of a case list.

    Args:
        source: a path, which for Learn2Reg may end in `.json:SECTION`.

    Returns:
        The path without the section.
    """
    return _split_section(source)[0]


def is_learn2reg_dataset(source: PathName) -> bool:
    """Test whether a case list is a Learn2Reg dataset.

    Args:
        source: a path, optionally with `:SECTION`.

    Returns:
        True if the file's suffix is `.json`.
    """
    return get_manifest_path(source).suffix.lower() == ".json"


def _split_section(source: PathName) -> tuple[Path, str | None]:
    match = re.fullmatch(r"(.*\.json):\s*([\w-]*)", str(source), re.IGNORECASE | re.DOTALL)
    return (expand_path(match[1]), match[2].lower().replace("-", "_")) if match else (expand_path(source), None)


def format_pair_name(fixed: Path, moving: Path, with_modalities: bool = False) -> str:
    """Format the name of a pair, as it follows `disp_` in a submission.

    Args:
        fixed: the fixed image, named `TASK_SUBJECT_MODALITY`.
        moving: the moving image.
        with_modalities: include the modalities even if they are equal, or 0000 and 0001.

    Returns:
        Both subject numbers with any modalities, or both stems for names in another format.
    """
    fixed_match, moving_match = (re.search(r"(\d{4})_(\d{4})$", get_image_stem(path)) for path in (fixed, moving))
    if not (fixed_match and moving_match):
        return f"{get_image_stem(fixed)}_{get_image_stem(moving)}"
    modalities = fixed_match[2], moving_match[2]
    if not with_modalities and (modalities[0] == modalities[1] or modalities == ("0000", "0001")):
        return f"{fixed_match[1]}_{moving_match[1]}"
    return f"{fixed_match[0]}_{moving_match[0]}"


def is_learn2reg_directory(directory: Path) -> bool:
    """Test whether a directory belongs to a Learn2Reg dataset, where headerless points are voxel indices.

    Args:
        directory: the directory of a point file.

    Returns:
        True if it has a Learn2Reg name, or if it or its parent holds a `*_dataset.json`.
    """
    directory = directory.absolute()
    if re.fullmatch(r"(landmarks|keypoints)\d*T[rs]", directory.name, re.IGNORECASE):
        return True
    return any(any(candidate.glob("*_dataset.json")) for candidate in (directory, directory.parent))


@dataclass(frozen=True)
class Learn2RegDataset:
    """A Learn2Reg `*_dataset.json` or `*_evaluation_config.json`.

    Attributes:
        file: the JSON file.
        section: the selected section, or None.
        document: the parsed JSON.
        sections: the rows of each non-empty section. A row maps the challenge's keys to files.
    """

    file: Path
    section: str | None
    document: dict[str, Any]
    sections: dict[str, list[DatasetRow]]

    @classmethod
    def from_file(cls, source: PathName) -> "Learn2RegDataset":
        """Read a dataset.

        Args:
            source: `FILE.json` or `FILE.json:SECTION`.

        Returns:
            The dataset, with paths resolved against the file's directory.
        """
        file, section = _split_section(source)
        with wrap_read_errors(file, "a Learn2Reg dataset"):
            document = json.loads(read_text(require_file(file)))
            names = [name for name in _PAIR_SPLITS | _SCAN_SPLITS if isinstance(document, dict) and document.get(name)]
            sections = {name: _parse_rows(document[name], name, file.parent) for name in names}
            if not sections:
                raise InputError("this lists no images in Learn2Reg's format. Give a *_dataset.json or a CSV list.")
            if section is not None and section not in sections:
                raise InputError(f"it lists nothing under '{section}'. After the colon, name {' or '.join(sections)}.")
            return cls(file, section, document, sections)

    def get_case_rows(self, for_evaluation: bool) -> list[DatasetRow]:
        """List the image pairs, with their labels, points and masks.

        Args:
            for_evaluation: if no section is selected, list only the validation pairs instead of all pairs.

        Returns:
            Keyword arguments for `RegistrationCase`, one dict per pair.
        """
        names = [name for name in _PAIR_SPLITS if name in self.sections and self.section in (None, name)]
        if not names:
            raise InputError(
                f"{self.file}: {f'{self.section} lists' if self.section else 'this lists'} scans, but no pairs. "
                "Name a section that has pairs, such as registration_val, or train on it as data.subjects."
            )
        # The challenge lists test pairs whose scans it has not released.
        released = [name for name in names if _PAIR_SPLITS[name] != "test" or self.sections[name][0]["fixed"].exists()]
        rows_by_image, held_out_splits = self._index_images(), self._get_held_out_splits()
        rows: dict[tuple[Path, Path], DatasetRow] = {}
        for name in (released or names)[: 1 if for_evaluation else None]:
            for fixed, moving in ((row["fixed"], row["moving"]) for row in self.sections[name]):
                if (split := _PAIR_SPLITS[name]) == "train":
                    split = held_out_splits.get(fixed, held_out_splits.get(moving, "train"))
                rows.setdefault((fixed, moving), {"fixed": fixed, "moving": moving, "split": split})
        used_ids: set[str] = set()
        for pair, row in rows.items():
            row["id"] = format_pair_name(*pair, with_modalities=format_pair_name(*pair) in used_ids)
            used_ids.add(row["id"])
            for column, file_types in (("labels", ["label"]), ("points", self._list_point_types(pair))):
                candidates = ([_find_annotation(image, key, rows_by_image) for image in pair] for key in file_types)
                row[f"fixed_{column}"], row[f"moving_{column}"] = next(filter(all, candidates), (None, None))
            row["fixed_mask"], row["moving_mask"] = (_find_annotation(image, "mask", rows_by_image) for image in pair)
        return list(rows.values())

    def get_subject_rows(self) -> list[DatasetRow]:
        """List the scans. A scan that is in a held-out pair gets that pair's split.

        Returns:
            Keyword arguments for `SubjectRecord`, one dict per scan.
        """
        name = self.section or ("training" if "training" in self.sections else next(iter(self.sections)))
        keys = ("image",) if name in _SCAN_SPLITS else _ROLES
        rows_by_image, held_out_splits = self._index_images(), self._get_held_out_splits()
        default_split = (_PAIR_SPLITS | _SCAN_SPLITS)[name]
        return [
            {"id": get_image_stem(image), "image": image, "split": held_out_splits.get(image, default_split)}
            | {
                "labels": _find_annotation(image, "label", rows_by_image),
                "mask": _find_annotation(image, "mask", rows_by_image),
            }
            for image in dict.fromkeys(row[key] for row in self.sections[name] for key in keys)
        ]

    @property
    def evaluation_labels(self) -> list[int] | None:
        """The label IDs that an evaluation file lists, or None."""
        return next((method["labels"] for method in self._evaluation_methods if "labels" in method), None)

    @property
    def uses_masked_evaluation(self) -> bool:
        """Whether scores are restricted to a mask. Only evaluation files state this; the default is true for NLST."""
        return bool(self.document.get("masked_evaluation", self.document.get("name") == "NLST"))

    @property
    def _evaluation_methods(self) -> list[dict[str, Any]]:
        return [method for method in self.document.get("evaluation_methods") or () if isinstance(method, dict)]

    def _list_point_types(self, pair: Sequence[Path]) -> list[str]:
        """List the point types by preference. A scan in several pairs has keypoints per pair, as in `keypoints02`."""
        modalities = "".join(sorted(get_image_stem(image)[-1:] for image in pair))
        point_types = [str(method["dest"]) for method in self._evaluation_methods if "dest" in method]
        return [name + suffix for name in point_types or ("landmarks", "keypoints") for suffix in (modalities, "")]

    def _index_images(self) -> dict[Path, DatasetRow]:
        return {row["image"]: row for name in _SCAN_SPLITS for row in self.sections.get(name, ())}

    def _get_held_out_splits(self) -> dict[Path, str]:
        names = [name for name in reversed(_PAIR_SPLITS) if _PAIR_SPLITS[name] != "train" and name in self.sections]
        return {pair[role]: _PAIR_SPLITS[name] for name in names for pair in self.sections[name] for role in _ROLES}


def _parse_rows(entries: Any, section: str, directory: Path) -> list[DatasetRow]:
    if isinstance(entries, dict):  # One list for each modality.
        entries = [entry for group in entries.values() for entry in group]
    rows = []
    for number, entry in enumerate(entries, 1):
        files = entry if isinstance(entry, dict) else {"image": entry}
        names = {key: name for key, name in files.items() if isinstance(name, str) and name}
        rows.append({key: directory / name.replace("\\", "/") for key, name in names.items()})
        for key in ("image",) if section in _SCAN_SPLITS else _ROLES:
            if key not in rows[-1]:
                raise InputError(f"entry {number} of '{section}' names no file under '{key}'. Add one, or remove it.")
    return rows


def _find_annotation(image: Path, file_type: str, rows_by_image: dict[Path, DatasetRow]) -> Path | None:
    """Return the label, mask or point file that the dataset lists, or else the one at the challenge's default path."""
    listed_path = rows_by_image.get(image, {}).get(file_type)
    if listed_path and listed_path.exists():
        return listed_path
    # Some datasets list their point files with an image suffix.
    name = image.name if file_type in _DIRECTORY_BY_FILE_TYPE else f"{get_image_stem(image)}.csv"
    directory_name = image.parent.name.replace("images", _DIRECTORY_BY_FILE_TYPE.get(file_type, file_type))
    default_path = image.parent.parent / directory_name / name
    return default_path if default_path.parent != image.parent and default_path.exists() else listed_path
