"""Score and time `fuse` on the pairs of the Harvard Whole Brain Atlas.

    python -m benchmarks.experiments.fusion [--part quality|speed|register] [--every N]

A time is the median over several PET pairs of each pair's fastest run, with the images in memory.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.harness.datasets import list_atlas_slices
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_best_of
from tests.helpers import fusion_metrics, fusion_reference
from transmorph import Affine, Image, read_image, resample
from transmorph.fusion.rules import FUSION_RULES, get_slice_view
from transmorph.fusion.shearlet_mixture import fuse_shearlets
from transmorph.geometry.grid import create_affine_matrix
from transmorph.workflows.fuse import compute_rigid_motion, fuse

PairsByModality = dict[str, list[tuple[Image, Image]]]


def _report_quality(datasets: PairsByModality) -> None:
    print_header("Pairs", "Rule", "EN", "STD", "AVG", "MI", "Qabf", "SF", "Peak retention", "Hue error, mean and 99%")
    for modality, pairs in datasets.items():
        for rule in FUSION_RULES:
            scores, hue_errors, hue_cell = [], [], ""
            for pair in pairs:
                result = fuse(*pair, rule=rule)
                arrays = [image.data.movedim(0, -1).numpy() for image in (result.image, result.functional)]
                scores.append([*result.scores.values(), fusion_metrics.compute_peak_retention(*arrays)])
                if result.image.colour:
                    hue_errors.append(fusion_metrics.compute_hue_errors(*arrays))
            if hue_errors:
                errors = np.concatenate(hue_errors)
                hue_cell = f"{np.mean(errors):.1f}°, {np.quantile(errors, 0.99):.1f}°"
            print_row(f"{modality.upper()}, {len(pairs)}", rule, *np.mean(scores, 0), hue_cell)


def _bind_implementations(pair: tuple[Image, Image]) -> dict[str, Callable[[], object]]:
    anatomical, functional = (get_slice_view(image)[0].contiguous() / 255 for image in pair)
    return {
        "NumPy": partial(fusion_reference.fuse_images, anatomical[0].numpy(), functional.numpy()),
        "shearlets": partial(fuse_shearlets, anatomical[0], functional),
        **{rule: partial(fuse, *pair, rule=rule) for rule in FUSION_RULES},
    }


def time_implementation(name: str, pair_count: int = 5) -> float:
    """Time one implementation of fusion.

    Args:
        name: `NumPy` for the reference implementation of shearlet fusion, `shearlets` for transmorph's, or a rule of
            `fuse`, whose time includes the scores.
        pair_count: the number of PET pairs.

    Returns:
        The median seconds per pair.
    """
    pairs = [tuple(map(read_image, paths)) for paths in list_atlas_slices("pet")[::10][:pair_count]]
    run_count = 1 if name == "NumPy" else 3
    return float(np.median([time_best_of(run_count, _bind_implementations(pair)[name]) for pair in pairs]))


def _report_speed(datasets: PairsByModality) -> None:
    titles = {"NumPy": "NumPy and SciPy", "shearlets": "`paper`, the same computation"}
    implementations = _bind_implementations(datasets["pet"][0])
    durations = {name: time_implementation(name) for name in implementations}
    print_header(f"256x256, threads: {torch.get_num_threads()}", "Seconds", "Pairs per second", "Speedup")
    for name, seconds in durations.items():
        title = titles.get(name, f"`fuse` with scores, `{name}`")
        print_row(title, seconds, f"{1 / seconds:.1f}", f"{durations['NumPy'] / seconds:.0f}")
    difference = 255 * np.abs(implementations["shearlets"]().numpy() - implementations["NumPy"]()).mean()
    print(f"\nOn the first pair, the two implementations of `paper` differ by {difference:.4f} grey levels on average.")


def _report_registration(datasets: PairsByModality) -> None:
    quantile_titles = "Translation error, px: median", "90%", "max", "Rotation error, °: median", "90%", "max"
    print_header("Pairs", "Functional image", *quantile_titles)
    for modality, pairs in datasets.items():
        grid = pairs[0][0].grid
        rotation = Rotation.from_euler("z", 8, degrees=True).as_matrix()
        rigid = Affine(create_affine_matrix(rotation, grid.centre - rotation @ grid.centre + (9, -6, 0)))
        for name, perturbation in (("aligned", Affine()), ("moved by 11 px and 8°", rigid)):
            errors = []
            for anatomical, functional in pairs[::3]:
                moving = replace(functional, data=resample(functional, grid, perturbation).data.round().byte())
                residual = fuse(anatomical, moving, register=True).transform.then(perturbation)
                errors.append(compute_rigid_motion(residual, anatomical))
            cells = (f"{quantile:.1f}" for quantile in np.quantile(errors, (0.5, 0.9, 1), 0).T.flat)
            print_row(f"{modality.upper()}, {len(errors)}", name, *cells)


def main() -> None:
    reports = {"quality": _report_quality, "speed": _report_speed, "register": _report_registration}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=reports, action="append")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth pair")
    args = parser.parse_args()
    datasets = {
        modality: [tuple(map(read_image, paths)) for paths in list_atlas_slices(modality)[:: args.every]]
        for modality in ("pet", "spect", "ct")
    }
    for name in args.part or reports:
        reports[name](datasets)


if __name__ == "__main__":
    main()
