"""Compare multi-atlas segmentation by `label` with single atlases and with majority voting.

    python -m benchmarks.experiments.label [DATASET ...] [--atlases N] [--scans N]

DATASET is a directory of ../shared/data with a subjects.csv. The atlases are its first 8 training subjects, and the
targets are its test subjects: the first 2 of `ixi`, otherwise all. A single atlas's labels are warped by the same
registration, with nearest-neighbour interpolation, as `register` writes them. The best atlas is selected with the
ground truth, once for all targets and once per target. The majority vote uses the same warped labels.
"""

import argparse
from unittest import mock

import numpy as np
import torch

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_call
from transmorph.evaluation.overlap import compute_dice_per_label, get_label_ids
from transmorph.groupwise import multi_atlas
from transmorph.io.datasets.manifests import SubjectRecord, read_subjects
from transmorph.workflows.label import label


def _evaluate_target(target: SubjectRecord, atlases: list[SubjectRecord]) -> tuple[list[float], float]:
    """Return the Dice of each atlas, of the majority vote and of `label`, and the seconds of `label`."""
    atlas_images, label_paths = [atlas.image for atlas in atlases], [atlas.labels for atlas in atlases]
    # `assess_quality` receives every transform, so recording its calls avoids registering each atlas again.
    with mock.patch.object(multi_atlas, "assess_quality", wraps=multi_atlas.assess_quality) as spy:
        result, seconds = time_call(label, target.image, atlas_images, labels=label_paths)
    transforms = {call.args[0].images[1].name: call.args[1] for call in spy.call_args_list}
    expected, atlas_labels = tm.read_image(target.labels), [tm.read_image(path) for path in label_paths]
    warped = [
        tm.resample(labels, expected.grid, transforms[str(image)], labels=True).data.long()
        for image, labels in zip(atlas_images, atlas_labels, strict=True)
    ]
    # A label that is missing from some atlas would bias the comparison in favour of the vote.
    common_ids = get_label_ids(expected.data).intersection(*(get_label_ids(labels.data) for labels in atlas_labels))
    segmentations = [*warped, torch.stack(warped).mode(0).values, result.labels.data]
    scores = [compute_dice_per_label(expected.data, labels, expected.data) for labels in segmentations]
    return [float(np.mean([dice[label_id] for label_id in common_ids])) for dice in scores], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=["ixi", "hippocampus"])
    parser.add_argument("--atlases", type=int, default=8)
    parser.add_argument("--scans", type=int, help="the number of targets")
    args = parser.parse_args()
    print_header("Set", "Scans", "Mean atlas", "Best atlas", "Best per scan", "Majority", "`label`", "Seconds per scan")
    for name in args.datasets:
        subjects = read_subjects(DATA / name / "subjects.csv")
        atlases = [subject for subject in subjects if subject.split == "train"][: args.atlases]
        target_count = args.scans or (2 if name == "ixi" else None)
        targets = [subject for subject in subjects if subject.split == "test"][:target_count]
        dice, seconds = map(np.array, zip(*(_evaluate_target(target, atlases) for target in targets), strict=True))
        atlas_dice = dice[:, :-2]
        cells = [atlas_dice.mean(), atlas_dice.mean(0).max(), atlas_dice.max(1).mean(), *dice[:, -2:].mean(0)]
        print_row(f"`{name}`", len(targets), *cells, f"{seconds.mean():.1f}")


if __name__ == "__main__":
    main()
