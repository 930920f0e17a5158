"""Measure a known volume loss of 2% between a baseline and a follow-up image, in both orders.

    python -m benchmarks.experiments.shrinkage [SUBJECT ...] [--one-way] [--order 1|3] [--noise FRACTION]

The baseline is an `ixi` image. The follow-up is that image with one region contracted, then rotated by 4 degrees,
translated by 3 mm, resampled by SciPy and multiplied by 1.1. The interpolation is linear, which also blurs it, or cubic
with --order 3. Each image gets independent noise, by default 2% of the brain's mean intensity. The regions are:

    head     the whole image contracts, as under scanner drift; the volume is measured over the brain
    brain    the brain contracts, and the displacement decays to zero within 6 mm of it
    region   a sphere of 25 mm radius in the brain contracts, and the displacement decays to zero within 15 mm of it

The results are volume changes in percent: the ground truth is -2.00, and +2.04 in the reverse order.
--one-way adds `register` followed by `measure` of its transform.
"""

import argparse
import time

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row

VOLUME_RATIO = 0.98
DECAY_DISTANCES_MM = {"head": np.inf, "brain": 6, "region": 15}


def _simulate_visits(subject: str, region: str, order: int, noise_fraction: float) -> tuple[tm.Image, ...]:
    """Return the baseline image, the follow-up image, and the mask of the contracting region in the baseline."""
    image, rng = tm.read_image(DATA / "ixi" / f"{subject}_image.nii.gz"), np.random.default_rng(int(subject))
    values, spacing_mm = image.numpy().astype(np.float32), image.grid.min_spacing
    brain = tm.read_image(DATA / "ixi" / f"{subject}_labels.nii.gz").numpy() > 0
    mask = brain = ndimage.binary_fill_holes(ndimage.binary_closing(brain, iterations=3))
    indices = np.indices(values.shape, np.float32).reshape(3, -1)
    centre = np.array(ndimage.center_of_mass(brain))[:, None]
    if region == "region":
        centre = centre + np.array([[0], [3], [10]])
        mask = (np.linalg.norm(indices - centre, axis=0) * spacing_mm < 25).reshape(brain.shape)

    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3, 1)))
    rotation = Rotation.from_rotvec(np.radians(4) * axis[:, 0]).as_matrix()
    positions = rotation @ (indices - centre) + centre + direction * 3 / spacing_mm
    # The scale is uniform up to the centres of the voxels adjacent to the mask, and therefore over the whole mask.
    distance_mm = (ndimage.distance_transform_edt(~mask) - 1).clip(0) * spacing_mm
    taper = (1 + np.cos(np.pi * (distance_mm / DECAY_DISTANCES_MM[region]).clip(max=1))) / 2
    weight = ndimage.map_coordinates(taper, positions, order=1, mode="nearest")
    positions = positions + weight * (VOLUME_RATIO ** (-1 / 3) - 1) * (positions - centre)
    follow_up = ndimage.map_coordinates(values, positions, order=order).reshape(values.shape)
    noise = noise_fraction * values[brain].mean() * rng.normal(size=(2, *values.shape))
    visits = np.abs(np.stack((values, 1.1 * follow_up)) + noise).astype(np.float32)
    return tuple(tm.Image.from_array(array, image.grid.affine) for array in (*visits, mask.astype(np.uint8)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subjects", nargs="*", default=["254", "255"])
    parser.add_argument("--one-way", action="store_true")
    parser.add_argument("--order", type=int, choices=(1, 3), default=1)
    parser.add_argument("--noise", type=float, default=0.02)
    args = parser.parse_args()
    one_way_titles = ["One way, first to second", "Second to first"] if args.one_way else []
    print_header(
        "Scan", "Region", "First to second", "Second to first", "Sum of log ratios", "Seconds", *one_way_titles
    )
    for subject in args.subjects:
        for region in DECAY_DISTANCES_MM:
            first, second, mask = _simulate_visits(subject, region, args.order, args.noise)
            start = time.perf_counter()
            results = [tm.measure(first, second, labels=mask), tm.measure(second, first, moving_labels=mask)]
            seconds = (time.perf_counter() - start) / 2
            if args.one_way:
                results.append(tm.measure(tm.register(first, second).transform, labels=mask))
                results.append(tm.measure(tm.register(second, first).transform, moving_labels=mask, reference=second))
            volumes = [result.volumes[0] for result in results]
            changes = [f"{volume['change_pct']:+.2f}" for volume in volumes]
            asymmetry = volumes[0]["log_ratio"] + volumes[1]["log_ratio"]
            print_row(subject, region, *changes[:2], f"{asymmetry:+.5f}", f"{seconds:.1f}", *changes[2:])


if __name__ == "__main__":
    main()
