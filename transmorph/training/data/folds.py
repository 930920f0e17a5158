"""Assignment of the rows of a list to training and validation, such that no subject is in both."""

import hashlib
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from transmorph.errors import InputError
from transmorph.training.config import DataConfig

_DEFAULT_VAL_FRACTION = 0.2
_MIN_DEFAULT_SPLIT_SUBJECTS = 5
_BIDS_SUBJECT = re.compile(r"(?<![a-zA-Z0-9])sub-[a-zA-Z0-9]+")


class ListRow(NamedTuple):
    """A subject or a pair of a list.

    Attributes:
        id: Its name, which does not depend on the location of the files.
        split: train, val, test or None, as listed.
        subject_keys: Rows that share one of these belong to the same subject.
        is_labelled: Whether it has the labels or the landmarks that validation scores.
    """

    id: str
    split: str | None
    subject_keys: Sequence[Hashable]
    is_labelled: bool


def get_subject_key(image: Path) -> Hashable:
    """Identify the subject of an image.

    Args:
        image: Its file.

    Returns:
        The BIDS entity `sub-LABEL` of its name if there is one, else the path.
    """
    return match[0] if (match := _BIDS_SUBJECT.search(image.name)) else image


def assign_splits(rows: Sequence[ListRow], data: DataConfig, splits_by_default: bool) -> list[str]:
    """Apply `fold_count` or `val_fraction`. The result depends on neither the seed nor the order of the rows.

    Args:
        rows: The rows of the list. Those of the test split stay in it.
        data: The options under `data`.
        splits_by_default: Whether a labelled list without splits gets a validation split if neither option is set.

    Returns:
        train, val or test for each row.
    """
    source, subjects = data.subjects or data.pairs, _group_by_subject(rows)
    labelled_subjects = [indices for indices in subjects if all(rows[index].is_labelled for index in indices)]
    # Dice is reported only if every validation image has labels, so unlabelled subjects always train.
    candidates = labelled_subjects or subjects
    fraction = data.val_fraction
    if data.fold_count:
        if len(candidates) < data.fold_count:
            raise InputError(
                f"{source}: data.fold_count={data.fold_count} exceeds its {len(candidates)} "
                f"{'labelled ' * bool(labelled_subjects)}subject(s); pairs that share an image count as one. Lower it."
            )
        val_subjects = candidates[data.fold or 0 :: data.fold_count]
    elif fraction is not None:
        val_subjects = candidates[: max(1, round(fraction * len(candidates))) if fraction else 0]
    elif (
        splits_by_default
        and len(labelled_subjects) >= _MIN_DEFAULT_SPLIT_SUBJECTS
        and not any(row.split for row in rows)
    ):
        val_subjects = candidates[: round(_DEFAULT_VAL_FRACTION * len(candidates))]
    else:
        return [row.split or "train" for row in rows]
    val_indices = {index for indices in val_subjects for index in indices}
    return [
        "test" if row.split == "test" else "val" if index in val_indices else "train" for index, row in enumerate(rows)
    ]


def _group_by_subject(rows: Sequence[ListRow]) -> list[list[int]]:
    """Return the row indices of each subject outside the test split, in a fixed pseudorandom order."""
    indices = [index for index, row in enumerate(rows) if row.split != "test"]
    groups, first_index_by_key = DisjointSet(indices), dict[Hashable, int]()
    # An image that occurs in every pair is an atlas.
    key_sets = [set(rows[index].subject_keys) for index in indices]
    atlas_keys = set.intersection(*key_sets) if key_sets and all(len(keys) > 1 for keys in key_sets) else set()
    for index, keys in zip(indices, key_sets, strict=True):
        for key in keys - atlas_keys:
            groups.merge(index, first_index_by_key.setdefault(key, index))

    def compute_sort_key(group: list[int]) -> bytes:
        return hashlib.sha256(min(rows[index].id for index in group).encode(errors="surrogateescape")).digest()

    return sorted(map(sorted, groups.subsets()), key=compute_sort_key)
