"""Landmarks of a case list, from their files to the loss."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from tests.helpers.phantoms import create_axis_aligned_grid
from tests.helpers.training import (
    SLICE_SHAPE,
    create_pair_dataset,
    create_subject,
    read_logged_metric,
    reorient_image,
    train_model,
    write_manifest,
)
from transmorph.errors import InputError
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.image import Image
from transmorph.io.images import write_image
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.training.data.dataset import ValidationDataset
from transmorph.training.validation import compute_pair_scores


def write_points(path, points):
    np.savetxt(path, points, delimiter=",", header="r,a,s", comments="")


def create_row(split="train", points=True):
    files = {"fixed_points": "fixed.csv", "moving_points": "moving.csv"}
    return {"fixed": "fixed.nii", "moving": "moving.nii", "split": split} | {
        column: path * points for column, path in files.items()
    }


@pytest.mark.parametrize("shape", [(40, 44, 1), (24, 26, 22)])
def test_landmarks_follow_every_spatial_augmentation(tmp_path, shape):
    grid, rng, blob_centers = create_axis_aligned_grid(shape), np.random.default_rng(0), {}
    voxels = np.indices(shape).reshape(3, -1).T
    for role in ("fixed", "moving"):
        # Gaussian blobs: an error in a landmark lowers the intensity that is sampled at it.
        blob_centers[role] = (np.array(shape) - 1) * (np.array([[0.35], [0.65]]) + rng.uniform(-0.05, 0.05, (2, 3)))
        values = sum(np.exp(-np.square(voxels - center).sum(1) / 12) for center in blob_centers[role]).reshape(
            1, *shape
        )
        image = Image(torch.from_numpy(values).float(), grid)
        write_image(reorient_image(image, (1, 0, 2), (0,)) if role == "moving" else image, tmp_path / f"{role}.nii")
        write_points(tmp_path / f"{role}.csv", [*apply_affine(grid.affine, blob_centers[role]), (900, 900, 0)])
    manifest = write_manifest(tmp_path / "cases.csv", [create_row(), create_row(points=False)])
    augmentations = (
        "augment.flip=0.5",
        "augment.degrees=20",
        "augment.translation=2",
        "augment.scale=0.1",
        "augment.deform=3",
    )
    dataset = create_pair_dataset(
        f"data.pairs={manifest}",
        "loss.landmarks=1",
        "data.both_directions=true",
        "data.intensity_range=[0,1]",
        "data.patch=[20]",
        *augmentations,
    )
    intensities, empty_count = [], 0
    for sample in map(dataset.__getitem__, range(16)):
        assert sample["moving_points"].shape == (3, grid.ndim)
        assert sample["fixed_points"][2].isnan().all()
        empty_count += bool(sample["fixed_points"].isnan().all())
        for role in blob_centers:
            points = sample[f"{role}_points"].numpy()
            points = points[((points >= 0) & (points <= 19)).all(1)]
            intensities += list(map_coordinates(sample[role][0].numpy(), points.T, order=1))
    assert empty_count >= 8
    assert len(intensities) >= 12
    assert min(intensities) > 0.85  # That is 1.4 voxels from a center; two interpolations lose up to 0.12.


@pytest.fixture
def offset_landmarks(tmp_path):
    """The override for a pair of identical slices whose landmarks differ by a translation of 6 mm."""
    image = create_subject(0, SLICE_SHAPE)[0]
    points = apply_affine(image.grid.affine, [(8, 9, 0), (17, 10, 0), (12, 21, 0)])
    for role, offset in (("fixed", 0), ("moving", 6)):
        write_image(image, tmp_path / f"{role}.nii")
        write_points(tmp_path / f"{role}.csv", points + np.array([offset, 0, 0]))
    return f"data.pairs={write_manifest(tmp_path / 'cases.csv', [create_row(), create_row('val')])}"


def test_validation_reports_landmark_error_in_mm(offset_landmarks):
    pair = ValidationDataset(create_pair_dataset(offset_landmarks, "data.spacing=[2,5]").data)[0]
    batch, displacement = (
        {name: value[None] for name, value in pair.items()},
        torch.zeros(1, 2, *pair["fixed"].shape[1:]),
    )
    displacement[:, 0], displacement[:, 1] = 1.5, 0.8
    assert compute_pair_scores(batch, displacement)["tre_mm"] == pytest.approx(5, abs=0.01)


def test_landmarks_supervise_training_only_with_loss_weight(tmp_path, offset_landmarks):
    assert "fixed_points" not in create_pair_dataset(offset_landmarks)[0]
    options = ("steps=30", "optimizer.lr=1e-2", "augment.flip=0", "validation.times=3")
    model = TrainedModel.load(train_model(tmp_path, offset_landmarks, "loss.landmarks=10", *options))
    assert model.training["kept"]["val/tre_mm"] == pytest.approx(
        min(read_logged_metric(tmp_path, "val/tre_mm").values())
    )
    assert model.training["kept"]["val/tre_mm"] < 2


def test_mismatched_landmark_files_are_rejected(tmp_path, offset_landmarks):
    write_points(tmp_path / "moving.csv", np.zeros((2, 3)))
    with pytest.raises(InputError, match=r"fixed.csv has 3 points but .*moving.csv has 2"):
        create_pair_dataset(offset_landmarks, "loss.landmarks=1")
    with pytest.raises(InputError, match="only one image"):
        create_pair_dataset(
            f"data.pairs={write_manifest(tmp_path / 'half.csv', [create_row() | {'moving_points': ''}])}"
        )
