"""Tiny images on disk, and training runs on them."""

import csv

import numpy as np
from hydra import compose, initialize_config_module
from rich.console import Console
from rich.progress import Progress

from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom
from transmorph.cli.hydra.overrides import quote_path
from transmorph.cli.hydra.train import to_train_config
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.random import create_random_field
from transmorph.geometry.resample import resample
from transmorph.io.images import write_image
from transmorph.training import runner
from transmorph.training.data.dataset import PairDataset
from transmorph.training.data.splits import DataSplits
from transmorph.training.data.training_data import TrainingData

VOLUME_SHAPE, SLICE_SHAPE = (14, 16, 12), (26, 30, 1)
TINY_NETWORK_OPTIONS = {
    "embed_dim": 8,
    "depths": [1],
    "heads": [2],
    "window": 2,
    "mlp_ratio": 1.0,
    "head_channels": 8,
    "drop_path": 0.0,
    "half_resolution": True,
    "norm": "none",
    "passes": [2, 1],
    "cues": True,
}
TINY_OVERRIDES = [
    *(f"++network.{name}={value}" for name, value in TINY_NETWORK_OPTIONS.items()),
    *("steps=2", "device=cpu", "precision=32-true", "validation.times=1", "data.align=false", "optimizer.lr=3e-3"),
]


def create_subject(seed, shape=VOLUME_SHAPE):
    """Return the image and labels of the head phantom under a random deformation."""
    grid = create_axis_aligned_grid(shape)
    field = create_random_field(grid, np.random.default_rng(seed), 4.0, 40.0)
    image, labels = create_head_phantom(grid)
    return resample(image, grid, field), resample(labels, grid, field, labels=True)


def reorient_image(image, axis_order, flip_axes):
    """Return the same image in world space, with permuted and flipped voxel axes."""
    grid, data = image.grid.permute_axes(axis_order), image.data.permute(0, *(1 + axis for axis in axis_order))
    is_flipped = np.isin(range(3), flip_axes)
    affine = grid.affine @ create_affine_matrix(1 - 2 * is_flipped, is_flipped * (np.array(grid.shape) - 1))
    return Image(data.flip([1 + axis for axis in flip_axes]), Grid(grid.shape, affine))


def write_manifest(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_subjects(
    directory, shape=VOLUME_SHAPE, splits=("train", "train", "val"), modify_subject=lambda index, *images: images
):
    """Write N_image.nii, N_labels.nii and their list. `modify_subject(index, image, labels)` may alter a subject."""
    rows = [
        {"image": f"{index}_image.nii", "labels": f"{index}_labels.nii", "split": split}
        for index, split in enumerate(splits)
    ]
    for index, row in enumerate(rows):
        for image, column in zip(
            modify_subject(index, *create_subject(index, shape)), ("image", "labels"), strict=True
        ):
            write_image(image, directory / row[column])
    return write_manifest(directory / "subjects.csv", rows)


def compose_train_config(*overrides, base_overrides=TINY_OVERRIDES):
    with initialize_config_module("transmorph.configs"):
        config = compose("train", [*base_overrides, "out=unused", *map(quote_path, overrides)])
    return to_train_config(config)


def create_data_module(config):
    return TrainingData(DataSplits.from_config(config), config.data, lambda items, title: items)


def create_pair_dataset(*overrides):
    config = compose_train_config("augment.flip=0", *overrides)
    return PairDataset(create_data_module(config), config)


def train_model(output_directory, *overrides, base_overrides=TINY_OVERRIDES):
    """Train in this process, and return the path of the model."""
    return runner.train_network(
        compose_train_config(f"out={output_directory}", *overrides, base_overrides=base_overrides),
        Progress(console=Console(quiet=True), disable=True),
    )


def read_logged_metric(output_directory, column, version=0):
    """Return a column of a run's CSV log, by step."""
    with (output_directory / "logs" / f"version_{version}" / "metrics.csv").open(newline="") as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row.get(column)}
