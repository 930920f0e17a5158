"""Train a small 2-D network with every similarity, and score it on held-out subjects.

    python -m benchmarks.experiments.metrics_training [METRIC ...] [--steps N]

The slices are those of ../shared/data/oasis2d at half resolution. Every run has the same narrow TransMorph, seed,
pairs and diffusion weight. Each similarity is configured by its file in configs/similarity.
The exit code is 1 if a similarity does not increase Dice.
"""

import argparse
import sys
from statistics import mean

import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import Tensor, nn

import transmorph as tm
from benchmarks.harness.datasets import ROOT, list_subjects
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_call
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.losses.base import to_3d_displacement
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.warp import resize_displacement
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.metrics import METRICS

DIFFUSION_WEIGHT, LEARNING_RATE = 0.3, 2e-3
NETWORK_OPTIONS = {
    "embed_dim": 24,
    "depths": (2, 2),
    "heads": (2, 4),
    "window": 4,
    "mlp_ratio": 2.0,
    "drop_path": 0.0,
    "half_resolution": True,
    "cues": True,
}


def _load_split(split: str) -> tuple[Tensor, Tensor]:
    """Return the images at half resolution and the label maps at full resolution, both (N, 1, H, W)."""
    subjects = list_subjects("oasis2d", split)
    images = torch.stack([ImagePyramid.from_image(tm.read_image(path)).values.squeeze() for path, _ in subjects])
    labels = torch.stack([tm.read_image(path).to_packed()[0].squeeze() for _, path in subjects])
    return resize_antialiased(images[:, None], [length // 2 for length in images.shape[1:]]), labels[:, None]


def _train_network(similarity: nn.Module, images: Tensor, step_count: int) -> nn.Module:
    torch.manual_seed(0)
    network, regularizer = tm.create_network("transmorph", ndim=2, **NETWORK_OPTIONS), tm.losses.Diffusion()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    for step, indices in enumerate(torch.randint(len(images), (step_count, 2, 1))):
        fixed, moving = images[indices]
        displacement = network(fixed, moving).displacement
        optimizer.zero_grad()
        (similarity(fixed, tm.warp(moving, displacement)) + DIFFUSION_WEIGHT * regularizer(displacement)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / step_count)
        optimizer.step()
    return network.eval()


def _score_displacement(displacement: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the mean Dice and the percentage of folded pixels, with subject i fixed and subject i + 1 moving."""
    displacement = resize_displacement(displacement, labels.shape[2:])
    warped = tm.warp(labels.roll(-1, 0), displacement, interpolation="nearest")
    folded_pct = 100 * (compute_jacobian_determinant(to_3d_displacement(displacement)) <= 0).float().mean().item()
    return mean(compute_mean_dice(*pair) or 0.0 for pair in zip(labels, warped, strict=True)), folded_pct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("metrics", nargs="*", default=list(METRICS))
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    train_images, (images, labels) = _load_split("train")[0], _load_split("test")
    initial_dice = _score_displacement(torch.zeros(len(images), 2, *images.shape[2:]), labels)[0]
    print_header("Similarity", "Dice", "Folded, %", "Seconds")
    print_row("no registration", initial_dice, 0, "")
    failures = []
    for name in args.metrics:
        config = OmegaConf.load(ROOT / "configs" / "similarity" / f"{name}.yaml")
        similarity = instantiate(config, _convert_="all", _execution_whitelist_="transmorph.losses.*")
        network, seconds = time_call(_train_network, similarity, train_images, args.steps)
        with torch.no_grad():
            dice, folded_pct = _score_displacement(network(images, images.roll(-1, 0)).displacement, labels)
        print_row(name, dice, f"{folded_pct:.2f}", f"{seconds:.1f}")
        if dice <= initial_dice:
            failures.append(name)
    if failures:
        sys.exit(f"Dice did not increase from {initial_dice:.3f} with {', '.join(failures)}.")


if __name__ == "__main__":
    main()
