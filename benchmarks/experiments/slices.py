"""Evaluate the default on 2-D images, the initialization stages, and the update rules of the dense stage.

    python -m benchmarks.experiments.slices [landmarks] [aligned] [initialization] [update-rules]
        [--peers PYTHON] [--every N]

landmarks       the median landmark error in pixels on the histology and hand images. The peers get the same greyscale
                images, and are configured as in ../shared/tools/peers.py
aligned         the displacement of the head in every Nth PET, SPECT and CT slice that is already aligned with its MR
                slice, and in a volume against a blurred copy of itself. The ground truth is 0. Because the identity
                would score best, every second pair also runs with a header error of 8 degrees and 20 pixels or mm
initialization  the error of each initialization stage on its own, on pairs with a known transform
update-rules    the Dice of each update rule of the dense stage on the hippocampus pairs
"""

import argparse
import tempfile
from dataclasses import replace

import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import DATA, get_case_list, list_atlas_slices
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import call_in_subprocess, time_call
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_affine
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.points import read_points
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.channels import average_channels
from transmorph.solvers.dense.update_rules import UPDATE_RULES
from transmorph.solvers.features import Features
from transmorph.solvers.foreground import compute_body_mask
from transmorph.solvers.moments import Moments
from transmorph.solvers.phase import Phase
from transmorph.solvers.surface import Surface

DATA_2D = DATA / "registration2d"
LANDMARK_PAIRS = [
    ("hands/fixed", "hands/moving"),
    ("histology/kidney_he", "histology/kidney_pancytokeratin"),
    *(("histology/lung_he", f"histology/lung_{stain}") for stain in ("cc10", "cd31", "ki67", "prospc")),
]
PEERS = {"elastix": "peers.itk.map_landmarks", "ANTs": "peers.ants.map_landmarks"}


def _load_landmark_pair(names: tuple[str, str]) -> tuple[list[tm.Image], list[np.ndarray]]:
    images = [tm.read_image(DATA_2D / f"{name}.jpg") for name in names]
    point_sets = [read_points(DATA_2D / f"{name}.csv") for name in names]
    return images, [points[: min(map(len, point_sets))] for points in point_sets]


def _map_with_peer(python: str, peer: str, images: list[tm.Image], points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the RAS points as the peer maps them, and its seconds. The pixel (x, y) is at RAS (-x, -y, 0)."""
    with tempfile.TemporaryDirectory() as directory:
        for role, image in zip(("fixed", "moving"), images, strict=True):
            np.save(f"{directory}/{role}.npy", average_channels(image).numpy()[..., 0].astype(np.float32))
        np.save(f"{directory}/points.npy", -points[:, :2])
        pixels, seconds = call_in_subprocess(PEERS[peer], directory, python=python).value
    return np.pad(np.negative(pixels), ((0, 0), (0, 1))), seconds


def _report_landmarks(peer_python: str | None) -> None:
    peers = PEERS if peer_python else ()
    print_header("Moving", "Before", "transmorph", *peers)
    tm.register(*_load_landmark_pair(LANDMARK_PAIRS[0])[0])  # Loads the kernels.
    for names in LANDMARK_PAIRS:
        images, (fixed_points, moving_points) = _load_landmark_pair(names)
        result, seconds = time_call(tm.register, *images)
        runs = [(result.transform.map_points(fixed_points), seconds)]
        runs += [_map_with_peer(peer_python, peer, images, fixed_points) for peer in peers]
        cells = [
            f"{np.median(np.linalg.norm(points - moving_points, axis=1)):.2f} in {seconds:.1f} s"
            for points, seconds in runs
        ]
        print_row(names[1], f"{np.median(np.linalg.norm(fixed_points - moving_points, axis=1)):.1f}", *cells)


def _sample_body_points(image: tm.Image) -> np.ndarray:
    mask = compute_body_mask(average_channels(image).numpy().squeeze().astype(np.float32))
    return apply_affine(image.grid.affine, np.argwhere(mask.reshape(image.grid.shape))[::23])


def _measure_error(
    fixed: tm.Image, moving: tm.Image, fixed_points: np.ndarray, moving_points: np.ndarray, **options: object
) -> float:
    """Return the mean target registration error of `tm.register(fixed, moving, **options)`."""
    transform = tm.register(fixed, moving, **options).transform
    return float(np.linalg.norm(transform.map_points(fixed_points) - moving_points, axis=1).mean())


def _perturb_header(
    fixed: tm.Image, moving: tm.Image, rotation_degrees: float, translation_mm: float
) -> tuple[tm.Image, tm.Image, np.ndarray, np.ndarray]:
    """Misalign an aligned pair through the moving header. Return both images and corresponding points in the body."""
    perturbation = create_random_affine(moving.grid, np.random.default_rng(0), rotation_degrees, translation_mm)
    moving = replace(moving, grid=tm.Grid(moving.grid.shape, perturbation.matrix @ moving.grid.affine))
    points = _sample_body_points(fixed)
    return fixed, moving, points, perturbation.map_points(points)


def _report_aligned(pair_stride: int) -> None:
    print_header("Aligned pairs", "Pairs", "Median displacement", "Mean", "Max", "Median error, perturbed header")
    volume = tm.read_image(read_cases(get_case_list("ixi"))[0].fixed)
    blurred = replace(volume, data=smooth_gaussian(volume.data[None], (2, 2, 2))[0])
    datasets = {"a T1 volume and its blurred copy, mm": [(volume, blurred)]}
    for modality in ("pet", "spect", "ct"):
        path_pairs = list_atlas_slices(modality)[::pair_stride]
        datasets[f"MR and {modality.upper()}, pixels"] = [tuple(map(tm.read_image, paths)) for paths in path_pairs]
    for name, pairs in datasets.items():
        displacements = [_measure_error(*pair, points := _sample_body_points(pair[0]), points) for pair in pairs]
        errors = [_measure_error(*_perturb_header(*pair, rotation_degrees=8, translation_mm=20)) for pair in pairs[::2]]
        statistics = np.median(displacements), np.mean(displacements), max(displacements), np.median(errors)
        print_row(name, len(pairs), *(f"{value:.2f}" for value in statistics))


def _report_initialization() -> None:
    t1, pd = (tm.read_image(DATA_2D / "itk" / f"{name}_border20.png") for name in ("t1", "pd"))
    volume = tm.read_image(read_cases(get_case_list("ixi"))[0].fixed)
    cases = {
        f"{name}, {degrees}°": _perturb_header(fixed, moving, degrees, translation_mm=40)
        for name, fixed, moving, angles in (
            ("PD", pd, pd, (130,)),
            ("T1 and PD", t1, pd, (130, 20)),
            ("Volume", volume, volume, (100, 20, 0)),
        )
        for degrees in angles
    }
    pixels = np.c_[np.indices((10, 10)).reshape(2, -1).T * (60, 50) + (130, 100), np.ones(100)]
    projected = pixels @ np.loadtxt(DATA_2D / "oxford" / "graf_H1to2.txt").T
    views = (DATA_2D / "oxford" / f"graf{view}.png" for view in (1, 2))
    cases["Oxford 1 to 2"] = *views, pixels * (-1, -1, 0), projected / projected[:, 2:] * (-1, -1, 0)
    stages = {"moments": Moments(), "phase": Phase(), "surface": Surface()}
    stages |= {f"features:{variant}": Features(variant) for variant in Features.VARIANTS[1:]}
    print_header("Stage", *cases)
    for name, stage in stages.items():
        cells = []
        for case in cases.values():
            try:
                cells.append(f"{_measure_error(*case, stages=[stage]):.2f}")
            except tm.InputError:
                cells.append("rejected")
        print_row(f"`{name}`", *cells)


def _report_update_rules() -> None:
    print_header("Update rule", "Dice", "Seconds")
    for rule in UPDATE_RULES:
        runs = [
            tm.register(
                case.fixed,
                case.moving,
                stages=["affine", tm.Dense(kind=rule)],
                fixed_labels=case.fixed_labels,
                moving_labels=case.moving_labels,
            ).metrics
            for case in read_cases(get_case_list("hippocampus"))
        ]
        dice, seconds = np.mean([run["after"]["dice"] for run in runs]), np.median([run["seconds"] for run in runs])
        print_row(f"`{rule}`", dice, f"{seconds:.2f}")


def main() -> None:
    reports = {
        "landmarks": lambda: _report_landmarks(args.peers),
        "aligned": lambda: _report_aligned(args.every),
        "initialization": _report_initialization,
        "update-rules": _report_update_rules,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(reports))
    parser.add_argument("--peers", help="a Python interpreter with itk-elastix and antspyx")
    parser.add_argument("--every", type=int, default=3, metavar="N")
    args = parser.parse_args()
    for part in args.parts:
        reports[part]()


if __name__ == "__main__":
    main()
