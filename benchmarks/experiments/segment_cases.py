"""The images, ground truth and overlap measures of segment.py."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
from scipy import ndimage

import transmorph as tm
from benchmarks.harness.datasets import DATA

SEGMENTATION_DATA = DATA / "segmentation"
UNCERTAIN, FOREGROUND = 128, 255


class GrabCutCase(NamedTuple):
    """One photograph of the GrabCut data set.

    Attributes:
        path: the image file.
        trimap: the ground truth (H, W): 0, `UNCERTAIN` or `FOREGROUND`.
        seeds: the strokes (H, W): 1 for foreground, 2 for background, otherwise 0.
        box: the bounding box x0, y0, x1, y1, in pixels.
    """

    path: Path
    trimap: np.ndarray
    seeds: np.ndarray
    box: tuple[int, ...]


def read_pixels(path: Path, mode: str | None = None) -> np.ndarray:
    """Read an image file as (H, W) or (H, W, C), converted to the Pillow `mode` if there is one."""
    with PIL.Image.open(path) as image:
        return np.array(image.convert(mode) if mode else image)


def load_grabcut_cases() -> Iterator[GrabCutCase]:
    """Yield the photographs in the order of boxes.csv."""
    directory = SEGMENTATION_DATA / "grabcut"
    for name, *box in list(csv.reader((directory / "boxes.csv").read_text().splitlines()))[1:]:
        trimap, seeds = read_pixels(directory / f"{name}_labels.png", "L"), read_pixels(directory / f"{name}_seeds.png")
        yield GrabCutCase(directory / f"{name}_image.jpg", trimap, seeds, tuple(map(int, box)))


def load_instance_cases() -> Iterator[tuple[str, Path, np.ndarray]]:
    """Yield the name, image path and true instance label map of each scene."""
    for path in sorted(SEGMENTATION_DATA.glob("[an]*/*_image.*")):
        name = path.name.rsplit("_", 1)[0]
        labels_path, mask_path = path.with_name(f"{name}_labels.png"), path.with_name(f"{name}_gt.png")
        yield name, path, read_pixels(labels_path) if labels_path.exists() else ndimage.label(read_pixels(mask_path))[0]


def generate_noisy_nuclei() -> Iterator[tuple[str, tm.Image, np.ndarray]]:
    """Yield the name, image and true mask of two microscopy images at four levels of Gaussian noise."""
    for name in ("dsb1", "dsb2"):
        image = tm.read_image(SEGMENTATION_DATA / "nuclei" / f"{name}_image.png")
        mask = read_pixels(SEGMENTATION_DATA / "nuclei" / f"{name}_gt.png").T[..., None] > 0
        for sigma in (0, 10, 25, 40):
            values = (image.numpy() + np.random.default_rng(0).normal(0, sigma, mask.shape)).round().clip(0, 255)
            yield f"{name}, noise {sigma}", tm.Image.from_array(values.astype(np.uint8), image.grid.affine), mask


def generate_noisy_heads() -> Iterator[tuple[str, tm.Image, np.ndarray]]:
    """Yield the name, image and reference mask of three heads at two levels of Rician noise.

    No image has a manual head mask. The reference is the original image thresholded at a tenth of its 99.5th
    percentile, with morphological closing and hole filling.
    """
    for path in (*sorted((DATA / "ixi").glob("*_image.nii.gz"))[:2], DATA / "brain_t1_epi" / "t1.nii.gz"):
        image = tm.read_image(path)
        values = image.numpy().astype(np.float32)
        robust_max = np.percentile(values, 99.5)
        mask = np.pad(ndimage.gaussian_filter(values, 0.5) > 0.1 * robust_max, 4)
        mask = ndimage.binary_closing(mask, iterations=3)[4:-4, 4:-4, 4:-4]
        for axis in range(3):
            mask = np.stack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(mask, axis, 0)], axis)
        for fraction in (0.05, 0.1):
            real, imaginary = np.random.default_rng(0).normal(0, fraction * robust_max, (2, *values.shape))
            noisy = tm.Image.from_array(np.hypot(values + real, imaginary).astype(np.float32), image.grid.affine)
            yield f"{path.parent.name}/{path.name.split('.')[0]}, Rician {fraction:.0%}", noisy, mask


def compute_iou(mask: np.ndarray, trimap: np.ndarray) -> float:
    """Return the intersection over union of `mask` and the foreground of `trimap`, ignoring uncertain pixels."""
    mask, foreground = mask.astype(bool), trimap == FOREGROUND
    return (mask & foreground).sum() / ((mask | foreground) & (trimap != UNCERTAIN)).sum()


def compute_dice(mask: np.ndarray, expected: np.ndarray) -> float:
    """Return the Dice coefficient of the non-zero elements of `mask` and the boolean array `expected`."""
    return 2 * (mask.astype(bool) & expected).sum() / (np.count_nonzero(mask) + expected.sum())


def compute_object_f1(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the F1 score of two instance label maps. Objects match at an IoU above 0.5, so matches are unique."""
    actual, expected = actual.astype(np.int64).ravel(), expected.astype(np.int64).ravel()
    actual_areas, expected_areas, overlap = np.bincount(actual), np.bincount(expected), (actual > 0) & (expected > 0)
    pair_ids, intersections = np.unique(actual[overlap] * len(expected_areas) + expected[overlap], return_counts=True)
    actual_ids, expected_ids = np.divmod(pair_ids, len(expected_areas))
    match_count = (
        intersections > 0.5 * (actual_areas[actual_ids] + expected_areas[expected_ids] - intersections)
    ).sum()
    return 2 * match_count / (np.count_nonzero(actual_areas[1:]) + np.count_nonzero(expected_areas[1:]))
