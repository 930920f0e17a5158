"""Measure the default's robustness to intensity changes, wrong headers and missing anatomy.

    python -m benchmarks.experiments.robustness [curves] [headers] [skull] [cylinder] [--peers PYTHON_WITH_ITK_ELASTIX]
        [--model MODEL]

curves    `ixi`, with a non-monotonic intensity mapping or a bias field applied to the moving image; takes --model
headers   multimodal images of one head, with ten rigid header errors of up to 30 degrees and 40 mm, against elastix
skull     `ixi` pairs registered to and from the skull-stripped template, with and without their skulls
cylinder  `lung_ct`, with a cylindrical field of view and a bias field in the moving image
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import transmorph as tm
from benchmarks.experiments.cases import run_peer
from benchmarks.harness.datasets import DATA, get_case_list, write_manifest
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_affine
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.images import read_labels
from transmorph.io.points import read_points
from transmorph.ops.filter import smooth_gaussian


def _compute_mean_error(transform: tm.Transform, points: np.ndarray, expected: np.ndarray) -> float:
    return np.linalg.norm(transform.map_points(points) - expected, axis=1).mean()


def _create_ramp(image: tm.Image) -> torch.Tensor:
    """Return a linear ramp along the volume's diagonal, from -1 to 1."""
    i, j, k = torch.meshgrid(*(torch.linspace(-1, 1, length) for length in image.grid.shape), indexing="ij")
    return (i + j + k) / 3


def _normalize_by_percentile(image: tm.Image) -> torch.Tensor:
    """Divide by the 99.8th percentile, which puts the extrema of the intensity curves within the brain's range."""
    return (image.data / image.intensity_statistics[0].high).clamp(0, 1)


def _report_curves(model: str | None) -> None:
    mappings = {
        "unchanged": lambda image: image.data,
        "bias field, 0.5 to 2": lambda image: image.data * 2 ** _create_ramp(image),
        "sin(pi x), x by the maximum": lambda image: torch.sin(np.pi * image.data / image.data.max()),
        "|x - 0.5|, x by the percentile, bias field": lambda image: (
            (_normalize_by_percentile(image) - 0.5).abs() * 2 ** _create_ramp(image)
        ),
        "sin(pi x), x by the percentile, bias field": lambda image: (
            torch.sin(np.pi * _normalize_by_percentile(image)) * 2 ** _create_ramp(image)
        ),
    }
    for name, mapping in mappings.items():
        scores = []
        for case in read_cases(get_case_list("ixi")):
            moving = tm.read_image(case.moving)
            moving = replace(moving, data=mapping(moving))
            labels = {"fixed_labels": case.fixed_labels, "moving_labels": case.moving_labels}
            result = tm.register(case.fixed, moving, model=model, **labels)
            scores.append(result.metrics["after"]["dice"])
        print(f"ixi, {name}: Dice {np.mean(scores):.3f}", flush=True)


def _report_headers(peer_python: str) -> None:
    for dataset, names in (("head_t1_pd", ("t1", "pd")), ("brain_t1_epi", ("t1", "t2_epi"))):
        paths = [DATA / dataset / f"{name}.nii.gz" for name in names]
        with tempfile.TemporaryDirectory() as directory:
            case_list = Path(directory, "cases.csv")
            write_manifest([{"id": "case", "fixed": paths[0], "moving": paths[1]}], case_list)
            run_peer(peer_python, "elastix-rigid-from-headers", case_list, Path(directory))
            reference = tm.read_transform(Path(directory, "case", "transform.h5"))
        fixed, moving = map(tm.read_image, paths)
        head_voxels = np.argwhere(fixed.numpy() > 0.15 * fixed.intensity_statistics[0].high)[::53]
        points, rng, errors = apply_affine(fixed.grid.affine, head_voxels), np.random.default_rng(0), []
        for fraction in np.linspace(0.4, 1, 10):
            perturbation = create_random_affine(moving.grid, rng, 30 * fraction, 40 * fraction)
            misaligned = replace(moving, grid=tm.Grid(moving.grid.shape, perturbation.matrix @ moving.grid.affine))
            transform = tm.register(fixed, misaligned, stages="rigid").transform
            errors.append(_compute_mean_error(transform, points, reference.then(perturbation).map_points(points)))
        default_error = _compute_mean_error(tm.register(fixed, moving).transform, points, reference.map_points(points))
        rigid_summary = f"rigid mean {np.mean(errors):.2f}, max {max(errors):.2f}"
        print(f"{dataset}, error in mm: {rigid_summary}; default {default_error:.2f}", flush=True)


def _report_skull() -> None:
    template = tm.read_image(DATA / "mni152" / "t1.nii.gz")
    scores: dict[str, list[float | None]] = {}
    for case in read_cases(get_case_list("ixi")):
        heads = [tm.read_image(path) for path in (case.fixed, case.moving)]
        label_maps = [read_labels(path) for path in (case.fixed_labels, case.moving_labels)]
        masks = [smooth_gaussian((labels.data[None] > 0).float(), (1, 1, 1))[0] > 0.3 for labels in label_maps]
        brains = [replace(head, data=head.data * mask) for head, mask in zip(heads, masks, strict=True)]
        for condition, images in (("whole heads", heads), ("stripped", brains)):
            directions = {
                "to the template": [tm.register(template, image).transform for image in images],
                "from the template": [tm.register(image, template).transform.inverse() for image in images],
            }
            for direction, transforms in directions.items():
                warped = [
                    tm.resample(labels, template.grid, transform, labels=True).data
                    for labels, transform in zip(label_maps, transforms, strict=True)
                ]
                scores.setdefault(f"{direction}, {condition}", []).append(compute_mean_dice(*warped))
    for name, dice in sorted(scores.items()):
        print(f"ixi {name}: Dice {np.mean(dice):.3f}", flush=True)


def _report_cylinder() -> None:
    (case,) = read_cases(get_case_list("lung_ct"))
    moving = tm.read_image(case.moving)
    fixed_points, moving_points = read_points(case.fixed_points), read_points(case.moving_points)
    radius, centre = 0.48 * min(moving.grid.shape[:2]), (np.array(moving.grid.shape[:2]) - 1) / 2
    disc = np.linalg.norm(np.moveaxis(np.indices(moving.grid.shape[:2]), 0, -1) - centre, axis=-1) < radius
    is_inside = np.linalg.norm(apply_affine(moving.grid.world_to_voxel, moving_points)[:, :2] - centre, axis=1) < radius
    ramp = _create_ramp(moving)
    biased = (moving.data.clamp(min=-1024) + 1000) * (1 + 0.3 * ramp) - 1000 + 100 * ramp
    conditions = {"unchanged": moving.data} | {
        f"cropped, bias field, padded with {padding}": torch.where(torch.from_numpy(disc)[..., None], biased, padding)
        for padding in (-1000, 0)
    }
    for name, values in conditions.items():
        transform = tm.register(case.fixed, replace(moving, data=values)).transform
        error = _compute_mean_error(transform, fixed_points[is_inside], moving_points[is_inside])
        print(f"lung_ct, {name}: {error:.2f} mm at {is_inside.sum()} landmarks", flush=True)


def main() -> None:
    reports = {
        "curves": lambda: _report_curves(args.model),
        "headers": lambda: _report_headers(args.peers),
        "skull": _report_skull,
        "cylinder": _report_cylinder,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(reports))
    parser.add_argument("--peers", help="a Python interpreter with itk-elastix")
    parser.add_argument("--model", help="a model to use instead of the dense stage, in `curves`")
    args = parser.parse_args()
    if "headers" in args.parts and not args.peers:
        parser.error("headers requires --peers, a Python interpreter with itk-elastix")
    for part in args.parts:
        reports[part]()


if __name__ == "__main__":
    main()
