"""The input files of a training run, split into training and validation."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from transmorph.errors import InputError
from transmorph.io.datasets.learn2reg import get_manifest_path
from transmorph.io.datasets.manifests import read_cases, read_subjects
from transmorph.io.errors import expand_path, require_file
from transmorph.training.config import DataConfig, TrainConfig
from transmorph.training.data.folds import ListRow, assign_splits, get_subject_key
from transmorph.training.loss_terms import create_loss_terms


class SubjectFiles(NamedTuple):
    """The files of one subject.

    Attributes:
        image: The intensity image.
        labels: Its label map.
        mask: The voxels that the loss uses.
    """

    image: Path
    labels: Path | None
    mask: Path | None


class PairFiles(NamedTuple):
    """The files of one pair.

    Attributes:
        fixed: The fixed subject.
        moving: The moving subject.
        points: The fixed and the moving landmarks.
    """

    fixed: SubjectFiles
    moving: SubjectFiles
    points: tuple[Path, Path] | None = None


@dataclass(frozen=True)
class DataSplits:
    """The training and validation files. Rows of the test split are omitted.

    Attributes:
        unpaired_subjects: Training subjects to pair at random; empty if `train_pairs` is not.
        train_pairs: Explicit training pairs.
        validation_pairs: The validation pairs.
    """

    unpaired_subjects: list[SubjectFiles]
    train_pairs: list[PairFiles]
    validation_pairs: list[PairFiles]

    @classmethod
    def from_config(cls, config: TrainConfig) -> "DataSplits":
        """Read the splits of a run of `transmorph train`.

        Args:
            config: The run's options. Training labels and landmarks are dropped if nothing uses them.

        Returns:
            The splits; empty for a custom data module.
        """
        if config.data._target_:
            return cls([], [], [])
        terms = create_loss_terms(config.loss)
        label_options = [term.config_key for term in terms if term.compares_labels or term.masks_by_labels]
        label_option = next(iter(label_options), config.augment.label_option)
        landmark_option = next((term.config_key for term in terms if term.input_type == "landmarks"), None)
        # A checkpoint of format 1 predates the default split, and resumes only with the same subjects.
        splits_by_default = not (expand_path(config.out) / "resume.ckpt").is_file()
        return cls.read(config.data, label_option, landmark_option, config.validation.pairs, splits_by_default)

    @classmethod
    def read(
        cls,
        data: DataConfig,
        label_option: str | None,
        landmark_option: str | None,
        max_val_pairs: int | None = None,
        splits_by_default: bool = True,
    ) -> "DataSplits":
        """Read the subject list or the case list, and check that every required file exists. No image is opened.

        Args:
            data: The options under `data`.
            label_option: The option that needs training labels, for error messages; None drops them.
            landmark_option: The same for training landmarks.
            max_val_pairs: Limits the number of validation pairs.
            splits_by_default: Whether a labelled list without splits gets a validation split.

        Returns:
            The splits.
        """
        read_splits = _read_pair_splits if data.pairs else _read_subject_splits
        subjects, train_pairs, val_pairs = read_splits(data, splits_by_default)
        if landmark_option and not any(pair.points for pair in train_pairs):
            raise InputError(
                f"{landmark_option} needs training pairs with landmarks. "
                f"List them in data.pairs, under fixed_points and moving_points, or set {landmark_option}=0."
            )

        def filter_labels(subject: SubjectFiles) -> SubjectFiles:
            if label_option and not subject.labels:
                raise InputError(
                    f"{subject.image}: {label_option} needs labels for every training image. "
                    f"List them (an atlas's go in data.atlas_labels), or set {label_option}=0."
                )
            return subject if label_option else subject._replace(labels=None)

        splits = cls(
            [filter_labels(subject) for subject in subjects],
            [
                PairFiles(filter_labels(fixed), filter_labels(moving), points if landmark_option else None)
                for fixed, moving, points in train_pairs
            ],
            val_pairs[:max_val_pairs],
        )
        points = [pair.points for pair in splits.train_pairs + splits.validation_pairs if pair.points]
        for path in filter(None, (path for files in (*splits.all_subjects, *points) for path in files)):
            require_file(path)
        return splits

    @property
    def train_subjects(self) -> list[SubjectFiles]:
        """The distinct subjects of the training split."""
        return _collect_subjects(self.unpaired_subjects, self.train_pairs)

    @property
    def all_subjects(self) -> list[SubjectFiles]:
        """The distinct subjects of both splits, with `train_subjects` first."""
        return _collect_subjects(self.train_subjects, self.validation_pairs)


def _collect_subjects(subjects: list[SubjectFiles], pairs: list[PairFiles]) -> list[SubjectFiles]:
    return list(dict.fromkeys([*subjects, *(subject for pair in pairs for subject in (pair.fixed, pair.moving))]))


def _read_pair_splits(
    data: DataConfig, splits_by_default: bool
) -> tuple[list[SubjectFiles], list[PairFiles], list[PairFiles]]:
    assert data.pairs
    path, rows, pairs = data.pairs, [], []
    for case in read_cases(path):
        fixed = SubjectFiles(case.fixed, case.fixed_labels, case.fixed_mask)
        moving = SubjectFiles(case.moving, case.moving_labels, case.moving_mask)
        if bool(case.fixed_points) != bool(case.moving_points):
            raise InputError(f"{path}: '{case.id}' has points for only one image. List both files, or neither.")
        points = (case.fixed_points, case.moving_points) if case.fixed_points and case.moving_points else None
        pairs.append(PairFiles(fixed, moving, points))
        subject_keys = get_subject_key(case.fixed), get_subject_key(case.moving)
        rows.append(ListRow(case.id, case.split, subject_keys, bool(points or (fixed.labels and moving.labels))))
    splits = assign_splits(rows, data, splits_by_default)
    train_pairs = _select_split(pairs, splits, "train")
    if not train_pairs and get_manifest_path(path).suffix.lower() == ".json":
        raise InputError(f"{path}: it lists no pairs to train on. For an unpaired task, pass it as data.subjects.")
    if not train_pairs:
        raise InputError(f"{path}: no row has the split 'train'. Mark some, or drop the column.")
    return [], train_pairs, _select_split(pairs, splits, "val")


def _read_subject_splits(
    data: DataConfig, splits_by_default: bool
) -> tuple[list[SubjectFiles], list[PairFiles], list[PairFiles]]:
    assert data.subjects
    records = read_subjects(data.subjects)
    subjects = [SubjectFiles(record.image, record.labels, record.mask) for record in records]
    rows = [
        ListRow(record.id, record.split, [record.subject or get_subject_key(record.image)], bool(record.labels))
        for record in records
    ]
    splits = assign_splits(rows, data, splits_by_default)
    train_subjects, val_subjects = (_select_split(subjects, splits, name) for name in ("train", "val"))
    if len(train_subjects) < (min_count := 1 if data.atlas else 2):
        raise InputError(
            f"{data.subjects}: training needs at least {min_count} image(s), but found {len(train_subjects)}. "
            "Add images whose split is train or empty, or validate on fewer."
        )
    if data.atlas:
        atlas_labels = expand_path(data.atlas_labels) if data.atlas_labels else None
        atlas = SubjectFiles(expand_path(data.atlas), atlas_labels, mask=None)
        train_pairs = [PairFiles(subject, atlas) for subject in train_subjects]
        return [], train_pairs, [PairFiles(subject, atlas) for subject in val_subjects]
    # A single validation subject is paired with a training subject, which needs labels for a Dice score.
    fallback_partners = [subject for subject in train_subjects if subject.labels] or train_subjects
    partners = [*val_subjects[1:], val_subjects[0]] if len(val_subjects) > 1 else fallback_partners
    return train_subjects, [], list(map(PairFiles, val_subjects, partners))


def _select_split[Row](rows: list[Row], splits: list[str], name: str) -> list[Row]:
    return [row for row, split in zip(rows, splits, strict=True) if split == name]
