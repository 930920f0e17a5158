"""ANTs as a peer. `call_in_subprocess` runs these functions in the peers' interpreter, so paths are strings."""

import shutil
import tempfile
from pathlib import Path

import ants
import numpy as np

from benchmarks.harness.timing import time_best_of, time_call

INTERPOLATORS = {"linear": "linear", "nearest": "nearestNeighbor", "cubic": "bSpline", "label": "genericLabel"}


def apply_transform(transform: str, fixed: str, moving: str, interpolation: str, output: str) -> float:
    """Resample an image from file to file.

    Args:
        transform: the fixed-to-moving transform file.
        fixed: the image that defines the output grid.
        moving: the image to resample.
        interpolation: a key of `INTERPOLATORS`.
        output: the image file to write.

    Returns:
        The seconds, including reading and writing.
    """

    def resample_file() -> None:
        images = map(ants.image_read, (fixed, moving))
        ants.image_write(ants.apply_transforms(*images, [transform], INTERPOLATORS[interpolation]), output)

    return time_call(resample_file)[1]


def time_apply(
    run_count: int, transform: str, fixed: str, moving: str, interpolation: str, output: str
) -> dict[str, float]:
    """Return the minimum seconds over `run_count` runs of `apply_transform`: in memory (`call`) and with `files`."""
    images = [ants.image_read(path) for path in (fixed, moving)]
    return {
        "call": time_best_of(run_count, ants.apply_transforms, *images, [transform], INTERPOLATORS[interpolation]),
        "files": time_best_of(run_count, apply_transform, transform, fixed, moving, interpolation, output),
    }


def correct_motion(series: str, output_directory: str) -> None:
    """Run `ants.motion_correction`.

    Args:
        series: the 4-D image file.
        output_directory: receives corrected.nii.gz and one numbered .mat file per frame.
    """
    result = ants.motion_correction(ants.image_read(series))
    ants.image_write(result["motion_corrected"], f"{output_directory}/corrected.nii.gz")
    for index, paths in enumerate(result["motion_parameters"]):
        shutil.move(paths[0], f"{output_directory}/{index:04}.mat")


def build_template(images: list[str], output: str) -> float:
    """Run `ants.build_template`.

    Args:
        images: the subjects' image files.
        output: the template file to write.

    Returns:
        The seconds, including reading and writing.
    """

    def write_template(directory: str) -> None:
        template = ants.build_template(image_list=list(map(ants.image_read, images)), output_dir=directory)
        ants.image_write(template, output)

    with tempfile.TemporaryDirectory() as directory:
        return time_call(write_template, directory)[1]


def warp_labels_with_syn(template: str, subjects: list[list[str]]) -> None:
    """Register subjects to a template with seeded SyN, and write their warped label maps atomically.

    Args:
        template: the fixed image file.
        subjects: the image, label map and output path of each subject.
    """
    fixed = ants.image_read(template)
    for image, labels, output in subjects:
        with tempfile.TemporaryDirectory(dir=Path(output).parent) as directory:
            result = ants.registration(fixed, ants.image_read(image), "SyN", outprefix=f"{directory}/", random_seed=1)
            warped = ants.apply_transforms(fixed, ants.image_read(labels), result["fwdtransforms"], "genericLabel")
            ants.image_write(warped, f"{directory}/labels.nii.gz")
            Path(directory, "labels.nii.gz").rename(output)


def map_landmarks(directory: str) -> tuple[list[list[float]], float]:
    """Register two 2-D images with SyN.

    Args:
        directory: contains fixed.npy, moving.npy and the fixed landmarks, points.npy.

    Returns:
        The landmarks (N, 2) mapped to the moving image, in pixels, and the registration's seconds.
    """
    import pandas

    fixed, moving, points = (np.load(f"{directory}/{name}.npy") for name in ("fixed", "moving", "points"))
    images = map(ants.from_numpy, (fixed, moving))
    result, seconds = time_call(ants.registration, *images, "SyN", outprefix=f"{directory}/")
    table = pandas.DataFrame(points, columns=["x", "y"])
    return ants.apply_transforms_to_points(2, table, result["fwdtransforms"]).to_numpy().tolist(), seconds
