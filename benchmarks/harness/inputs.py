"""The input files of features.py.

Each function writes phantoms of one size to `directory`, and returns a description that starts with that size.
"""

import math
from pathlib import Path

import torch
from scipy import ndimage

from benchmarks.experiments import apply, motion
from benchmarks.harness import phantoms
from benchmarks.harness.datasets import write_manifest

GROUP_SHAPE, FRAME_SHAPE = (32, 38, 32), (48, 56, 36)


def write_pair(directory: Path, shape: tuple[int, ...]) -> str:
    """Write two heads, their case list and subject list, a transform, and a PET-like image of the fixed head."""
    phantoms.write_head_pair(directory, shape)
    fixed, moving = (directory / f"{role}.nii.gz" for role in ("fixed", "moving"))
    write_manifest([{"id": "case", "fixed": fixed, "moving": moving}], directory / "cases.csv")
    write_manifest([{"image": image} for image in (fixed, moving)], directory / "subjects.csv")
    apply.write_random_transform(directory / "transform.h5", fixed, moving)
    grid = phantoms.create_head_grid([length // 2 for length in shape])
    labels = phantoms.render_head(grid, phantoms.create_deformation(seed=1), seed=0)[1]
    uptake = torch.tensor([0.0, 1, 8, 3, 10, 0])[labels.long()]
    pet = torch.from_numpy(ndimage.gaussian_filter(uptake, 3 / grid.spacing[::-1]))
    grid.write_volume(pet, directory / "pet.nii.gz")
    return f"{math.prod(shape) / 1e6:.2f}M voxels"


def write_rigid_pair(directory: Path, shape: tuple[int, ...]) -> str:
    """Write two images of one head that differ by a rigid transform, and their case list."""
    rigid = phantoms.create_deformation(seed=1, rms_mm=0, max_scale_change=0, pose_range=10)
    phantoms.write_head_pair(directory, shape, rigid)
    write_manifest([{"id": "case", "fixed": "fixed.nii.gz", "moving": "moving.nii.gz"}], directory / "cases.csv")
    return f"{math.prod(shape) / 1e6:.2f}M voxels"


def write_group(directory: Path, subject_count: int) -> str:
    """Write labelled subjects, one additional fixed image, and a case list that pairs it with each subject."""
    grid, names = phantoms.create_head_grid(GROUP_SHAPE), [f"s{index}" for index in range(subject_count)]
    for seed, name in enumerate(["fixed", *names]):
        image, labels = phantoms.render_head(grid, phantoms.create_deformation(seed), seed)
        grid.write_volume(image, directory / f"{name}.nii.gz")
        grid.write_volume(labels, directory / f"{name}_labels.nii.gz")
    subjects = [{"image": f"{name}.nii.gz", "labels": f"{name}_labels.nii.gz"} for name in names]
    cases = [{"id": name, "fixed": "fixed.nii.gz", "moving": f"{name}.nii.gz"} for name in names]
    write_manifest(subjects, directory / "subjects.csv")
    write_manifest(cases, directory / "cases.csv")
    return f"{subject_count} scans of {'x'.join(map(str, GROUP_SHAPE))}"


def write_series(directory: Path, frame_count: int) -> str:
    """Write a time series of one head with simulated rigid motion."""
    grid, reference = phantoms.create_head_grid(FRAME_SHAPE), directory / "reference.nii.gz"
    grid.write_volume(phantoms.render_head(grid, phantoms.IDENTITY, seed=0)[0], reference)
    motion.simulate_series(reference, frame_count, motion.NOISE_FRACTION)[0].to_filename(directory / "series.nii.gz")
    return f"{frame_count} frames of {'x'.join(map(str, FRAME_SHAPE))}"
