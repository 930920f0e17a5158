"""Paths of the data sets and scoring tools, and CSV manifests. The peers' interpreter also imports this module."""

import csv
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
DATA, TOOLS = SHARED / "data", SHARED / "tools"


def get_case_list(name: str) -> Path:
    """Return the path of the case list of the data set `name`."""
    return DATA / "cases" / f"{name}.csv"


def read_manifest(path: Path | str) -> list[dict[str, str]]:
    """Read a case list or subject list.

    Args:
        path: the CSV file.

    Returns:
        One dict per row, with file paths resolved against the directory of `path`.
    """
    rows, directory = csv.DictReader(Path(path).read_text().splitlines()), Path(path).parent
    return [
        {column: cell if column in ("id", "split") else str(directory / cell) for column, cell in row.items()}
        for row in rows
    ]


def write_manifest(rows: Sequence[dict[str, object]], path: Path) -> Path:
    """Write a case list or subject list.

    Args:
        rows: one dict per row. The columns are the union of their keys.
        path: the CSV file.

    Returns:
        `path`.
    """
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(column for row in rows for column in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def list_subjects(name: str, split: str) -> list[tuple[str, str]]:
    """List the subjects of one split.

    Args:
        name: the data set's directory in `DATA`.
        split: a value of the subject list's `split` column.

    Returns:
        The image path and the label map path of each subject.
    """
    rows = read_manifest(DATA / name / "subjects.csv")
    return [(row["image"], row["labels"]) for row in rows if row["split"] == split]


def list_atlas_slices(modality: str) -> list[tuple[Path, Path]]:
    """List aligned slice pairs of the Harvard Whole Brain Atlas.

    Args:
        modality: `ct`, `pet` or `spect`.

    Returns:
        The paths of each MR slice and of the aligned slice of `modality`.
    """
    mr_paths = sorted((DATA / "fusion" / f"{modality}_mri").glob("*_mri.png"))
    return [(path, path.with_name(path.name.replace("mri", modality))) for path in mr_paths]
