"""Compare `segment` with OpenCV, scikit-image and Otsu's threshold.

    python -m benchmarks.experiments.segment [box] [strokes] [objects] [mean-shift] [--random-walker]

A time is that of one call on an image in memory, with compiled kernels, on the threads that OMP_NUM_THREADS allows.
"""

import argparse
import warnings
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
import torch
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.segmentation import random_walker

from benchmarks.experiments.segment_cases import (
    FOREGROUND,
    UNCERTAIN,
    GrabCutCase,
    compute_dice,
    compute_iou,
    compute_object_f1,
    generate_noisy_heads,
    generate_noisy_nuclei,
    load_grabcut_cases,
    load_instance_cases,
    read_pixels,
)
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import time_call
from transmorph.io.images import read_image
from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.mean_shift import apply_mean_shift
from transmorph.segmentation.strokes import StrokeSegmenter
from transmorph.workflows.segment.workflow import segment

RADII = (3, 20), (5, 20), (8, 16), (15, 30)  # The spatial radius in pixels, and the range radius in grey levels.
MIN_OBJECT_PIXEL_COUNT = 16


def _print_table_with_mean(titles: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> None:
    print_header(*titles)
    rows = list(rows)
    for cells in [*rows, ("mean", *np.mean([cells[1:] for cells in rows], axis=0))]:
        print_row(*cells)


def _run_opencv_grabcut(image: np.ndarray, initial_mask: np.ndarray, rectangle: tuple[int, ...] | None) -> np.ndarray:
    cv2.setRNGSeed(0)
    mode = cv2.GC_INIT_WITH_RECT if rectangle else cv2.GC_INIT_WITH_MASK
    return cv2.grabCut(image, initial_mask, rectangle, None, None, 5, mode)[0] & 1


def _segment_from_box(case: GrabCutCase, tool: str) -> list[tuple[np.ndarray, float]]:
    if tool == "transmorph":
        result, seconds = time_call(segment, read_image(case.path), box=case.box)
        return [(result.labels.numpy()[..., 0].T, seconds)]
    x0, y0, x1, y1 = case.box
    rectangle = x0, y0, x1 - x0, y1 - y0
    return [time_call(_run_opencv_grabcut, read_pixels(case.path), np.zeros_like(case.seeds), rectangle)]


def _add_corrective_stroke(seeds: np.ndarray, mask: np.ndarray, trimap: np.ndarray) -> np.ndarray:
    """Simulate a user, who adds a stroke at the centre of the thickest misclassified region."""
    depth = ndimage.distance_transform_edt((mask != (trimap == FOREGROUND)) & (trimap != UNCERTAIN))
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    stroke = np.zeros_like(mask)
    stroke[max(y - 2, 0) : y + 3, max(x - 15, 0) : x + 16] = True
    return np.where(stroke & (trimap == trimap[y, x]), 1 if trimap[y, x] == FOREGROUND else 2, seeds).astype(np.uint8)


def _segment_from_strokes(case: GrabCutCase, tool: str) -> list[tuple[np.ndarray, float]]:
    if tool == "transmorph":
        segmenter = StrokeSegmenter(SegmentationInput.from_image(read_image(case.path)))
        (mask,), seconds = time_call(segmenter.compute_mask, case.seeds[None])
        seeds = _add_corrective_stroke(case.seeds, mask, case.trimap)
        (updated_mask,), update_seconds = time_call(segmenter.compute_mask, seeds[None])
        return [(mask, seconds), (updated_mask, update_seconds)]
    if tool == "random walker":
        labels, seconds = time_call(random_walker, read_pixels(case.path) / 255, case.seeds, mode="bf", channel_axis=-1)
        return [(labels == 1, seconds)]
    # Unmarked pixels start as probable background, with which OpenCV scores higher than with probable foreground.
    initial_mask = np.array([cv2.GC_PR_BGD, cv2.GC_FGD, cv2.GC_BGD], np.uint8)[case.seeds]
    return [time_call(_run_opencv_grabcut, read_pixels(case.path), initial_mask, None)]


def evaluate_tool(mode: str, tool: str, case_stride: int = 1) -> list[list[float]]:
    """Score and time one tool on the GrabCut photographs.

    Args:
        mode: `box` or `strokes`.
        tool: `transmorph`, `OpenCV` or, for strokes, `random walker`.
        case_stride: use only every Nth photograph.

    Returns:
        The mean IoU and seconds of each segmentation. With strokes, transmorph has a second one, after a correction.
    """
    segment_case = {"box": _segment_from_box, "strokes": _segment_from_strokes}[mode]
    cases = list(load_grabcut_cases())[::case_stride]
    cv2.setNumThreads(torch.get_num_threads())
    if tool == "transmorph":
        segment_case(cases[0], tool)  # Loads the kernels.
    scores = [
        [(compute_iou(mask, case.trimap), seconds) for mask, seconds in segment_case(case, tool)] for case in cases
    ]
    return np.mean(scores, 0).tolist()


def _evaluate_instances() -> Iterable[tuple[Any, ...]]:
    for name, path, expected in load_instance_cases():
        result, seconds = time_call(segment, read_image(path), method="objects")
        grey = read_pixels(path, "L" if path.suffix == ".jpg" else None)
        is_bright, otsu_scores = grey > threshold_otsu(grey), []
        # Otsu is scored with the better polarity, and with small components removed as in `segment`.
        for mask in (is_bright, ~is_bright):
            labels = ndimage.label(mask, np.ones((3, 3)))[0]
            is_large = np.bincount(labels.ravel()) >= MIN_OBJECT_PIXEL_COUNT
            otsu_scores.append(compute_object_f1(labels * is_large[labels], expected))
        yield name, compute_object_f1(result.labels.numpy()[..., 0].T, expected), max(otsu_scores), seconds


def _evaluate_masks(cases: Iterable[tuple[str, Any, np.ndarray]]) -> Iterable[tuple[Any, ...]]:
    for name, image, expected in cases:
        unfilled, values = segment(image, fill=False).labels.numpy(), image.numpy()
        default = segment(image).labels.numpy() if image.grid.ndim == 3 else unfilled
        yield name, *(compute_dice(mask, expected) for mask in (default, unfilled, values > threshold_otsu(values)))


def time_mean_shift(opencv_max_level: int | None, image_count: int = 4) -> dict[str, float]:
    """Time one pass of mean-shift filtering.

    Args:
        opencv_max_level: the `maxLevel` of `cv2.pyrMeanShiftFiltering`, or None to time transmorph.
        image_count: the number of photographs.

    Returns:
        The mean seconds for each pair of `RADII`.
    """

    def time_filter(image: np.ndarray, spatial_radius: int, range_radius: int) -> float:
        if opencv_max_level is None:
            return time_call(apply_mean_shift, image.transpose(2, 0, 1)[:, None], (spatial_radius,) * 3, range_radius)[
                1
            ]
        return time_call(cv2.pyrMeanShiftFiltering, image, spatial_radius, range_radius, maxLevel=opencv_max_level)[1]

    images = [read_pixels(case.path) for case in load_grabcut_cases()][1::5][:image_count]
    cv2.setNumThreads(torch.get_num_threads())
    time_filter(images[0][:9, :9].copy(), 1, 1)  # Loads the kernels.
    return {", ".join(map(str, radii)): np.mean([time_filter(image, *radii) for image in images]) for radii in RADII}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["box", "strokes", "objects", "mean-shift"])
    parser.add_argument("--random-walker", action="store_true", help="add it to `strokes`, which takes a minute")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for mode in (mode for mode in ("box", "strokes") if mode in args.parts):
        print_header(f"From {mode}", "Mean IoU", "Seconds")
        for tool in ["transmorph", "OpenCV", *["random walker"] * (mode == "strokes" and args.random_walker)]:
            for name, cells in zip((tool, "with one more stroke"), evaluate_tool(mode, tool), strict=False):
                print_row(name, *cells)
    if "objects" in args.parts:
        _print_table_with_mean(("Scene", "Object F1", "Otsu and components", "Seconds"), _evaluate_instances())
    if "mean-shift" in args.parts:
        for cases in (generate_noisy_nuclei(), generate_noisy_heads()):
            _print_table_with_mean(("Image", "Dice", "With --no-fill", "Otsu"), _evaluate_masks(cases))
        columns = [time_mean_shift(max_level) for max_level in (None, 0, 1)]
        print_header("Radii in pixels and grey levels", "Seconds", "OpenCV", "OpenCV with its pyramid")
        for radii in columns[0]:
            print_row(radii, *(column[radii] for column in columns))


if __name__ == "__main__":
    main()
