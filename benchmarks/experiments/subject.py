"""Compare the smooth model with the default on pairs of one subject, by landmark errors and the rigidity of bone.

    python -m benchmarks.experiments.subject [DATASET ...] [--noise FRACTION]

The errors are those of all landmarks of a set, except that the mean is taken over its pairs. On CT, the bone figure is
the fraction of the fixed voxels above 200 HU whose volume changes by over 10%. --noise adds independent Gaussian noise
to both images, as a fraction of each one's robust intensity range.
"""

import argparse

import numpy as np

import transmorph as tm
from benchmarks.harness.datasets import get_case_list, read_manifest
from benchmarks.harness.tables import print_header, print_row
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.io.points import read_points
from transmorph.preprocessing.hounsfield import is_ct

MIN_BONE_HU, MAX_VOLUME_CHANGE = 200, 0.1
MODELS = {"smooth": "different", "default": "auto"}  # The value of `subject` that selects each.


def _add_noise(image: tm.Image, noise_fraction: float, rng: np.random.Generator) -> tm.Image:
    statistics = image.intensity_statistics[0]
    values = rng.normal(image.numpy(), noise_fraction * (statistics.high - statistics.low))
    return tm.Image.from_array(values.astype(np.float32), image.grid.affine)


def _score_case(case: dict[str, str], subject: str, noise_fraction: float) -> tuple[np.ndarray, float | None]:
    """Return each landmark's error in mm, and the bone figure or None."""
    fixed, moving, rng = tm.read_image(case["fixed"]), tm.read_image(case["moving"]), np.random.default_rng(0)
    images = (_add_noise(image, noise_fraction, rng) if noise_fraction else image for image in (fixed, moving))
    transform = tm.register(*images, subject=subject).transform
    points, targets = (np.asarray(read_points(case[column])) for column in ("fixed_points", "moving_points"))
    errors_mm = np.linalg.norm(transform.map_points(points) - targets, axis=1)
    if not is_ct(fixed):
        return errors_mm, None
    determinants = compute_jacobian_map(transform, fixed.grid).numpy()[fixed.numpy() > MIN_BONE_HU]
    return errors_mm, float(np.mean(np.abs(determinants - 1) > MAX_VOLUME_CHANGE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=["liver_mr", "lung_ct"])
    parser.add_argument("--noise", type=float, default=0.0)
    args = parser.parse_args()
    print_header("Cases", "Model", "Mean error, mm", "Median", "Largest", "Bone that changes volume")
    for name in args.datasets:
        for model, subject in MODELS.items():
            scores = [_score_case(case, subject, args.noise) for case in read_manifest(get_case_list(name))]
            errors_mm = np.concatenate([errors for errors, _ in scores])
            mean_mm = np.mean([errors.mean() for errors, _ in scores])
            fractions = [fraction for _, fraction in scores if fraction is not None]
            figures = f"{mean_mm:.2f}", f"{np.median(errors_mm):.2f}", f"{errors_mm.max():.1f}"
            print_row(f"`{name}`", model, *figures, f"{np.mean(fractions):.0%}" if fractions else "")


if __name__ == "__main__":
    main()
