"""Compare rigid mutual-information registration and the `bspline` stage with SimpleITK and elastix, in the same run.

    python -m benchmarks.experiments.parametric_peers --peers PYTHON [DATASET ...] [--pairs N]

The rigid data sets are scored by the mean error in mm over the fixed image's voxels of above-average intensity:
  slices  ITK's T1 slice against its three rigidly transformed PD slices
  volume  an IXI head against a copy with a non-monotonic intensity mapping and 3% noise, rotated by 10 degrees and
          translated by 15 mm
  head    real T1 and PD images of one head. There is no ground truth, so the error is the distance from elastix
Other names are case lists, scored by ../shared/tools/score.py. elastix takes 20 to 50 s per pair on them, so by default
only the first pairs of `hippocampus` and `lung_ct` run. Seconds are per pair, including reading and excluding imports.
benchmarks/peers/itk.py has the peers' settings.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import transmorph as tm
from benchmarks.experiments.cases import Statistics, run_peer, run_transmorph, score_transforms
from benchmarks.experiments.parametric import ITK, read_ground_truth
from benchmarks.harness.datasets import DATA, get_case_list, read_manifest, write_manifest
from benchmarks.harness.tables import print_header, print_row
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_affine

RIGID_DATASETS = ("slices", "volume", "head")
BSPLINE_PEERS = {"SimpleITK": "simpleitk-bspline", "elastix": "elastix"}
RIGID_PEERS = {"SimpleITK": "simpleitk-rigid", "elastix": "elastix-rigid"}


def _prepare_rigid_pairs(name: str, directory: Path) -> tuple[list[dict[str, object]], list[tm.Transform] | None]:
    """Return the paths of each pair, and the true transforms if they are known."""
    if name == "head":
        return [{"fixed": DATA / "head_t1_pd/t1.nii.gz", "moving": DATA / "head_t1_pd/pd.nii.gz"}], None
    if name == "slices":
        rigid = {moving: transform for moving, transform in read_ground_truth().items() if "s12" not in moving}
        return [{"fixed": ITK / "t1_border20.png", "moving": ITK / moving} for moving in rigid], list(rigid.values())
    fixed, rng = DATA / "ixi/254_image.nii.gz", np.random.default_rng(0)
    image = tm.read_image(fixed)
    remapped = replace(image, data=torch.sin(np.pi * image.data.float() / image.data.max()))
    transforms = [create_random_affine(image.grid, rng, 10, 15) for _ in range(2)]
    for index, transform in enumerate(transforms):
        moving = tm.resample(remapped, image.grid, transform.inverse())
        noise = torch.from_numpy(rng.normal(0, 0.03, moving.data.shape)).float()
        tm.write_image(replace(moving, data=(moving.data + noise).abs()), directory / f"{index}.nii.gz")
    return [{"fixed": fixed, "moving": directory / f"{index}.nii.gz"} for index in range(2)], transforms


def compare_rigid(name: str, directory: Path, peer_python: str | None) -> dict[str, Statistics]:
    """Run rigid mutual-information registration with each tool.

    Args:
        name: one of `RIGID_DATASETS`.
        directory: receives the inputs and the transforms.
        peer_python: the peers' interpreter, or None to run only transmorph.

    Returns:
        The statistics of each tool, with the mean `error` in mm if there is a ground truth or elastix ran.
    """
    pairs, references = _prepare_rigid_pairs(name, directory)
    case_list = write_manifest([{"id": index} | pair for index, pair in enumerate(pairs)], directory / "cases.csv")
    runs = {"transmorph": run_transmorph(case_list, directory / "transmorph", {"stages": "rigid", "metric": "mi"})}
    if peer_python:
        runs |= {peer: run_peer(peer_python, key, case_list, directory / peer) for peer, key in RIGID_PEERS.items()}
        references = references or [tm.read_transform(directory / "elastix/0/transform.h5")]
    image = tm.read_image(pairs[0]["fixed"])
    points = apply_affine(image.grid.affine, np.argwhere(image.numpy() > image.numpy().mean())[::37])
    for tool in runs if references else ():
        residuals = [
            tm.read_transform(directory / tool / str(index) / "transform.h5").map_points(points)
            - reference.map_points(points)
            for index, reference in enumerate(references)
        ]
        runs[tool]["error"] = float(np.linalg.norm(residuals, axis=-1).mean())
    return runs


def _compare_bspline(name: str, directory: Path, peer_python: str, pair_count: int) -> dict[str, Statistics]:
    case_list = write_manifest(read_manifest(get_case_list(name))[:pair_count], directory / "cases.csv")
    runs = {"transmorph": run_transmorph(case_list, directory / "transmorph", {"stages": "affine,bspline"})}
    runs |= {peer: run_peer(peer_python, key, case_list, directory / peer) for peer, key in BSPLINE_PEERS.items()}
    return {tool: statistics | score_transforms(case_list, directory / tool) for tool, statistics in runs.items()}


def _format_accuracy(statistics: Statistics) -> str:
    error = statistics.get("error", statistics.get("tre_mm"))
    return f"Dice {statistics['dice']:.3f}" if error is None else f"{error:.3f} mm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=(*RIGID_DATASETS, "hippocampus", "lung_ct"))
    parser.add_argument("--peers", required=True, help="a Python interpreter with SimpleITK and itk-elastix")
    parser.add_argument("--pairs", type=int, default=1, help="the number of pairs from each case list")
    args = parser.parse_args()
    titles = (title for tool in ("transmorph", *RIGID_PEERS) for title in (tool, "Seconds"))
    print_header("Case", *titles, "Speedup over SimpleITK", "Over elastix")
    for name in args.datasets:
        with tempfile.TemporaryDirectory() as directory:
            if name in RIGID_DATASETS:
                method, runs = "rigid MI", compare_rigid(name, Path(directory), args.peers)
            else:
                method, runs = "`bspline`", _compare_bspline(name, Path(directory), args.peers, args.pairs)
        cells = (cell for run in runs.values() for cell in (_format_accuracy(run), f"{run['seconds']:.2f}"))
        speedups = (f"{runs[peer]['seconds'] / runs['transmorph']['seconds']:.1f}" for peer in RIGID_PEERS)
        print_row(f"{method}, `{name}`", *cells, *speedups)


if __name__ == "__main__":
    main()
