"""Build a template of one group with `template` and with `ants.build_template`, and evaluate both identically.

    python -m benchmarks.experiments.template [DATASET] [--count N] [--peers PYTHON_WITH_ANTSPYX --cache DIRECTORY]

DATASET is a directory of ../shared/data with a subjects.csv, whose first N subjects are used. Both tools run with their
defaults and without labels. Seconds include reading and writing, but not imports. A template is evaluated by
registering every subject to it with ANTs' seeded SyN; the score is the mean pairwise Dice of the warped label maps.

ANTs is slow, so its template, its time and each SyN result are cached, and an interrupted run resumes. The
registrations to transmorph's template are repeated only if that template has changed. ANTs runs only with --peers.
"""

import argparse
import hashlib
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import call_in_subprocess, time_call
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.geometry.grid import apply_affine
from transmorph.io.datasets.manifests import SubjectRecord, read_subjects
from transmorph.io.suffixes import get_image_stem
from transmorph.workflows.template import TemplateResult


def _build_template(images: list, directory: Path | str) -> tuple[TemplateResult, float]:
    tm.register(*images[:2], quality="fast")  # Loads the kernels.
    return time_call(tm.template, images, Path(directory, "template"))


def time_template(images: list[str], directory: str) -> float:
    """Return the seconds that `tm.template` takes on the files `images`, with its output in `directory`."""
    return _build_template(images, directory)[1]


def _compute_pairwise_dice(label_maps: list[tm.Image]) -> float:
    pairs = itertools.combinations(label_maps, 2)
    return float(np.mean([compute_mean_dice(first.data, second.data) for first, second in pairs]))


def _evaluate_with_syn(template: Path, subjects: list[SubjectRecord], peer_python: str, cache_directory: Path) -> float:
    image = tm.read_image(template)
    digest = hashlib.sha256(image.numpy().tobytes() + image.grid.affine.tobytes()).hexdigest()
    (directory := cache_directory / f"syn_{digest[:12]}").mkdir(exist_ok=True)
    jobs = [(subject.image, subject.labels, directory / f"{subject.id}.nii.gz") for subject in subjects]
    pending_jobs = [job for job in jobs if not job[2].exists()]
    call_in_subprocess("peers.ants.warp_labels_with_syn", template, pending_jobs, python=peer_python)
    return _compute_pairwise_dice([tm.read_image(output) for _, _, output in jobs])


def _report_transforms(template: TemplateResult, subjects: list[SubjectRecord]) -> None:
    """Print the Dice of the template's transforms, and their mean displacement where most subjects have a label."""
    grid, label_maps = template.image.grid, []
    transforms = [template.transform(get_image_stem(subject.image).removesuffix("_image")) for subject in subjects]
    for subject, transform in zip(subjects, transforms, strict=True):
        label_maps.append(tm.resample(tm.read_image(subject.labels), grid, transform, labels=True))
    consensus_mask = np.mean([labels.numpy() > 0 for labels in label_maps], axis=0) > 0.5
    points = apply_affine(grid.affine, np.argwhere(consensus_mask))
    print(f"Pairwise Dice with the template's transforms: {_compute_pairwise_dice(label_maps):.3f}")
    fields = [transform.components[0] for transform in transforms]
    for name, group in (("displacement fields", fields), ("full transforms, including the poses", transforms)):
        mean_displacement = np.mean([transform.map_points(points) for transform in group], axis=0) - points
        lengths = np.linalg.norm(mean_displacement, axis=1) / grid.min_spacing
        print(f"Mean of the {name}: {lengths.mean():.3f} voxels on average, {lengths.max():.3f} at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", nargs="?", default="ixi")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--peers", help="a Python interpreter with antspyx")
    parser.add_argument("--cache", type=Path, help="the directory in which the results of ANTs are cached")
    args = parser.parse_args()
    if bool(args.peers) != bool(args.cache):
        parser.error("pass both --peers and --cache, or neither")
    subjects = read_subjects(DATA / args.dataset / "subjects.csv")[: args.count]
    images = [subject.image for subject in subjects]
    with tempfile.TemporaryDirectory() as directory:
        template, seconds = _build_template(images, directory)
        print(f"{len(images)} subjects in {seconds:.1f} s", flush=True)
        _report_transforms(template, subjects)
        # The list changes both the order and the IDs, so that sorting by either cannot hide a dependence on the other.
        permutation = np.random.default_rng(0).permutation(len(images))
        rows = [f"s{row_index:03},{images[index]}" for row_index, index in enumerate(permutation)]
        Path(directory, "shuffled.csv").write_text("\n".join(["id,image", *rows]))
        shuffled = tm.template(Path(directory, "shuffled.csv"), Path(directory, "shuffled")).image
        print(f"Largest difference after shuffling: {(shuffled.data - template.image.data).abs().max():g}", flush=True)
        if not args.peers:
            return
        cache_directory = args.cache / f"{args.dataset}_{len(images)}"
        cache_directory.mkdir(parents=True, exist_ok=True)
        ants_template, ants_record = cache_directory / "ants.nii.gz", cache_directory / "ants.nii.gz.json"
        if not ants_record.exists():
            run = call_in_subprocess("peers.ants.build_template", images, ants_template, python=args.peers)
            ants_record.write_text(json.dumps({"seconds": run.value}))
        print_header("Template", "Seconds", "Pairwise Dice after ANTs' SyN")
        for name, path, build_seconds in (
            ("`ants.build_template`", ants_template, json.loads(ants_record.read_text())["seconds"]),
            ("`transmorph template`", template.directory / "template.nii.gz", seconds),
        ):
            print_row(name, f"{build_seconds:.1f}", _evaluate_with_syn(path, subjects, args.peers, cache_directory))


if __name__ == "__main__":
    main()
