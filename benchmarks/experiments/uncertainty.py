"""Compare the radii of `--uncertainty` with the true registration errors.

    python -m benchmarks.experiments.uncertainty [--fit]

The errors are those of landmarks. In the synthetic pairs, an image is deformed by a known random field with two spatial
scales and an RMS of 1 to 3 voxels. Both copies get independent noise, bias fields and gamma, and one pair in four is
made multimodal. Their landmarks lie where the labels are non-zero or, in a crop, everywhere, and are rounded to the
nearest voxel in both images, like manual ones.

--fit estimates `FITTED_FACTORS` in transmorph/registration/quality/uncertainty.py by quantile regression, on synthetic
pairs of training subjects and on the real landmarks of ms_repeat, resect, histology and hands. The report uses test
subjects, and liver_mr and lung_ct, of which the fit contains no pair.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.stats import spearmanr

import transmorph as tm
from benchmarks.experiments.cases import compute_uncertainty_cost
from benchmarks.experiments.verdict_cases import VerdictCase, generate_listed_cases, load_slice_case
from benchmarks.harness.datasets import list_subjects
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_call
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.io.images import read_labels
from transmorph.ops.resize import resize_antialiased
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.quality.uncertainty import (
    combine_uncertainty_terms,
    compute_uncertainty_terms,
    ends_with_network,
)
from transmorph.stage import ImagePair

# The data set, the stages and the number of pairs.
SYNTHETIC_GROUPS = (
    ("hippocampus", "affine,dense", 8),
    ("oasis2d", "affine,dense", 8),
    ("ixi", "affine,dense", 2),
    ("ixi", "affine,model:brain", 2),
)
LANDMARK_COUNT = 3000


class Sample(NamedTuple):
    """The landmarks of one registered pair.

    Attributes:
        terms: (5, N), the channels of `compute_uncertainty_terms` at the landmarks.
        is_slice: whether the images are 2-D.
        is_network: whether a network predicted the deformation.
        errors: (N,), in mm.
    """

    terms: torch.Tensor
    is_slice: bool
    is_network: bool
    errors: np.ndarray


def _augment_intensity(image: tm.Image, rng: np.random.Generator, multimodal: bool) -> tm.Image:
    values = (image.data.float() / image.intensity_statistics[0].high).clamp(0, 1)
    values = torch.sin(0.8 * np.pi * values) if multimodal else values ** float(np.exp(rng.uniform(-0.4, 0.4)))
    shape = values.shape[1:]
    knots = torch.from_numpy(rng.standard_normal((1, 1, *(min(length, 3) for length in shape)), dtype=np.float32))
    noise = torch.from_numpy(rng.standard_normal(values.shape, dtype=np.float32))
    bias_field = resize_antialiased(0.15 * knots, shape)[0].exp()
    return replace(image, data=values * bias_field + rng.uniform(0.005, 0.05) * noise)


def _round_to_voxels(points: np.ndarray, grid: tm.Grid) -> np.ndarray:
    return apply_affine(grid.affine, np.round(apply_affine(grid.world_to_voxel, points)))


def _generate_synthetic_cases(dataset: str, stages: str, count: int, split: str) -> Iterator[VerdictCase]:
    for index, (image_path, labels_path) in enumerate(list_subjects(dataset, split)[:count]):
        rng, image = np.random.default_rng((index, split == "test")), tm.read_image(image_path)
        grid, rms_mm = image.grid, image.grid.min_spacing * rng.uniform(1, 3)
        coarse = create_random_field(grid, rng, 0.9 * rms_mm, grid.min_spacing * rng.uniform(16, 30))
        fine = create_random_field(grid, rng, 0.4 * rms_mm, grid.min_spacing * rng.uniform(6, 10))
        transform = fine.then(coarse).then(create_random_affine(grid, rng, 4, 2 * grid.min_spacing, 0.04))
        mask = tm.resample(read_labels(labels_path), grid, transform, labels=True).data[0].numpy() != 0
        if dataset == "hippocampus":
            mask[5:-5, 5:-5, 5:-5] = True
        indices = rng.permutation(np.argwhere(mask))[:LANDMARK_COUNT]
        points = apply_affine(grid.affine, indices + rng.uniform(-0.5, 0.5, indices.shape) * (np.array(grid.shape) > 1))
        landmarks = _round_to_voxels(points, grid), _round_to_voxels(transform.map_points(points), grid)
        fixed = _augment_intensity(tm.resample(image, grid, transform), rng, multimodal=False)
        moving = _augment_intensity(image, rng, multimodal=index % 4 == 3)
        yield VerdictCase(dataset, fixed, moving, points=landmarks, options={"stages": stages})


def generate_groups(split: str) -> Iterator[tuple[str, Iterator[VerdictCase]]]:
    """Yield the title and the cases of each group of the split `train` or `test`."""
    for dataset, stages, count in SYNTHETIC_GROUPS:
        yield f"`{dataset}`, `{stages}`, synthetic", _generate_synthetic_cases(dataset, stages, count, split)
    if split == "test":
        yield from ((f"`{name}`", generate_listed_cases(name)) for name in ("liver_mr", "lung_ct"))
        return
    yield "`ms_repeat`", generate_listed_cases("ms_repeat", lambda case_id: "s1_flair-s2_flair" in case_id)
    yield "`resect`", generate_listed_cases("resect")
    stains = ("kidney_he", "kidney_pancytokeratin"), ("lung_he", "lung_cd31"), ("lung_he", "lung_prospc")
    yield "histology", (load_slice_case("histology", *names) for names in stains)
    yield "hands", iter([load_slice_case("hands", "fixed", "moving")])


def _sample_nearest(image: tm.Image, points: np.ndarray) -> np.ndarray:
    """Return the values (N, C) of the voxels nearest to the world points (N, 3)."""
    voxels = np.clip(np.round(apply_affine(image.grid.world_to_voxel, points)), 0, np.array(image.grid.shape) - 1)
    return image.data.numpy()[(slice(None), *voxels.astype(int).T)].T


def _compute_errors(case: VerdictCase, transform: tm.Transform) -> np.ndarray:
    return np.linalg.norm(transform.map_points(case.points[0]) - case.points[1], axis=1)


def measure_sample(case: VerdictCase) -> Sample:
    """Register a case, and return the uncertainty terms and the errors at its landmarks."""
    transform, stages = case.register().transform, RegistrationConfig(**case.options).build_stages()
    term_maps = compute_uncertainty_terms(ImagePair(case.fixed, case.moving), stages, transform)
    terms = torch.from_numpy(_sample_nearest(term_maps, case.points[0]).T).double()
    return Sample(terms, case.fixed.grid.ndim == 2, ends_with_network(stages), _compute_errors(case, transform))


def fit_factors(samples: list[Sample]) -> np.ndarray:
    """Return the factors of `combine_uncertainty_terms` that minimize the pinball loss of the 0.9 quantile."""

    def compute_loss(sample: Sample, factors: np.ndarray) -> float:
        residuals = np.log(sample.errors + 1e-6) - combine_uncertainty_terms(*sample[:3], factors).log().numpy()
        return float(np.maximum(0.9 * residuals, -0.1 * residuals).mean())

    def compute_total_loss(log_factors: np.ndarray) -> float:  # Every pair has the same weight.
        return sum(compute_loss(sample, np.exp(log_factors)) for sample in samples)

    return np.exp(minimize(compute_total_loss, np.zeros(6), method="L-BFGS-B").x).round(2)


def _evaluate_case(case: VerdictCase) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the predicted radii and the true errors at the points, in mm, and the relative cost of the estimate."""
    result, seconds = time_call(case.register, uncertainty=True)
    radii = _sample_nearest(result.uncertainty, case.points[0])[:, 0]
    return radii, _compute_errors(case, result.transform), compute_uncertainty_cost(result.metrics, seconds)


def _report_coverage() -> None:
    titles = "Pairs", "Covered", "Spearman", "Within a pair", "Error, mm", "Radius, mm", "Cost, runs"
    print_header("Scans, stages", *titles)
    for title, cases in generate_groups("test"):
        runs = list(map(_evaluate_case, cases))
        pair_radii, pair_errors, costs = zip(*runs, strict=True)
        radii, errors = np.concatenate(pair_radii), np.concatenate(pair_errors)
        within_pair_correlation = np.mean([spearmanr(*run[:2]).statistic for run in runs])
        statistics = spearmanr(radii, errors).statistic, within_pair_correlation, np.median(errors), np.median(radii)
        cells = (f"{value:.2f}" for value in statistics)
        print_row(title, len(runs), f"{np.mean(errors <= radii):.0%}", *cells, f"{np.mean(costs):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    if parser.parse_args().fit:
        print(fit_factors([measure_sample(case) for _, cases in generate_groups("train") for case in cases]))
    else:
        _report_coverage()


if __name__ == "__main__":
    main()
