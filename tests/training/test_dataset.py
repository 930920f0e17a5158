"""The pairing, resampling and pre-alignment of training images."""

import numpy as np
import pytest
import torch
from PIL import Image as Pillow

from tests.helpers.phantoms import create_axis_aligned_grid, replace_data, transform_header
from tests.helpers.training import (
    SLICE_SHAPE,
    VOLUME_SHAPE,
    compose_train_config,
    create_data_module,
    create_pair_dataset,
    create_subject,
    reorient_image,
    write_manifest,
    write_subjects,
)
from transmorph.errors import InputWarning
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.resample import resample
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.training.data import training_data


def format_pair(pair):
    return pair.fixed.image.name[0] + pair.moving.image.name[0]


def compute_mean_error(sample):
    return ((sample["fixed"] - sample["moving"]).abs() * sample["overlap"]).sum() / sample["overlap"].sum()


def test_random_pairs_cover_all_distinct_subjects(volumes):
    data, rng = create_data_module(compose_train_config(volumes)), np.random.default_rng(0)
    assert {format_pair(data.get_pair(index % 3, rng)) for index in range(60)} == {"01", "02", "10", "12", "20", "21"}
    assert [format_pair(pair) for pair in data.validation_pairs] == ["30"]


def test_atlas_is_moving_image_of_every_pair(tmp_path):
    manifest = write_subjects(tmp_path, splits=["train", "train", "val", "test"])
    data = create_data_module(
        compose_train_config(f"data.subjects={manifest}", f"data.atlas={tmp_path / '3_image.nii'}")
    )
    assert [format_pair(pair) for pair in data.train_pairs + data.validation_pairs] == ["03", "13", "23"]


def test_listed_pairs_are_kept_and_test_rows_are_not_read(tmp_path):
    write_subjects(tmp_path)
    (tmp_path / "9_image.nii").write_text("not an image")
    rows = [("0", "1", "train"), ("2", "0", ""), ("1", "2", "val"), ("9", "8", "test")]
    rows = [
        {"fixed": f"{fixed}_image.nii", "moving": f"{moving}_image.nii", "split": split}
        for fixed, moving, split in rows
    ]
    data = create_data_module(compose_train_config(f"data.pairs={write_manifest(tmp_path / 'cases.csv', rows)}"))
    assert (
        [format_pair(pair) for pair in data.train_pairs],
        [format_pair(pair) for pair in data.validation_pairs],
    ) == (["01", "20"], ["12"])


def test_test_subjects_and_unused_labels_are_not_read(tmp_path, volumes):
    manifest = write_subjects(tmp_path, splits=["train", "train", "test"])
    for name in ("2_image.nii", "2_labels.nii", "0_labels.nii"):
        (tmp_path / name).write_text("not an image")
    assert set(create_pair_dataset(f"data.subjects={manifest}")[0]) == set(create_pair_dataset(volumes)[0])
    assert "fixed_labels" not in create_pair_dataset(volumes)[0]


def test_both_directions_follows_pair_with_swapped_pair(volumes):
    dataset = create_pair_dataset(volumes, "data.both_directions=true")
    torch.testing.assert_close((dataset[4]["fixed"], dataset[4]["moving"]), (dataset[5]["moving"], dataset[5]["fixed"]))


def test_dataset_accepts_mixed_shapes_spacings_and_orientations(tmp_path):
    def modify_subject(index, *_):
        grid = create_axis_aligned_grid((28, 28, 24), 2.0) if index == 2 else create_axis_aligned_grid(VOLUME_SHAPE)
        images = [
            resample(image, grid, labels=is_label_map)
            for image, is_label_map in zip(create_subject(0), (False, True), strict=True)
        ]
        return [reorient_image(image, (2, 0, 1), (0, 2)) for image in images] if index == 1 else images

    dataset = create_pair_dataset(
        f"data.subjects={write_subjects(tmp_path, splits=['train'] * 3, modify_subject=modify_subject)}", "loss.dice=1"
    )
    preprocessing = dataset.data.preprocessing
    assert (preprocessing.spacing, preprocessing.orientation, preprocessing.intensity_range) == ((4, 4, 4), "RAS", None)
    for index in range(6):
        assert dataset[index]["fixed"].shape == (1, *VOLUME_SHAPE)
        assert compute_mean_error(dataset[index]) < 0.11  # Downsampling has blurred the finer image.
        assert (dataset[index]["fixed_labels"] == dataset[index]["moving_labels"]).float().mean() > 0.99


@pytest.mark.parametrize("shape", [(26, 30, 1), (26, 1, 30), (1, 26, 30)])
def test_slice_in_any_plane_and_position_is_2d(tmp_path, shape):
    def modify_subject(index, *_):
        translation = create_affine_matrix(offset=50.0 * index * (np.array(shape) == 1))
        return [transform_header(image, translation) for image in create_subject(0, shape)]

    sample = create_pair_dataset(
        f"data.subjects={write_subjects(tmp_path, shape, modify_subject=modify_subject)}", "loss.dice=1"
    )[0]
    assert sample["fixed"].shape == (1, 26, 30)
    assert compute_mean_error(sample) < 1e-4
    assert torch.equal(sample["fixed_labels"], sample["moving_labels"])


def test_align_removes_translation(tmp_path):
    def modify_subject(index, *_):
        return [
            transform_header(image, create_affine_matrix(offset=(20.0 * index, -12.0 * index, 0)))
            for image in create_subject(0, SLICE_SHAPE)
        ]

    manifest = f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE, ['train'] * 3, modify_subject)}"
    assert max(compute_mean_error(create_pair_dataset(manifest, "data.align=true")[index]) for index in range(2)) < 0.04
    assert compute_mean_error(create_pair_dataset(manifest)[0]) > 0.15


def test_align_handles_mixed_planes_and_handedness(tmp_path):
    def modify_subject(index, *_):
        rotation = create_affine_matrix(create_rotation_matrix(np.array([np.pi / 2 * (index == 1), 0, 0])))
        return [
            reorient_image(transform_header(image, rotation), (1, 2, 0), (0,) * (index == 2))
            for image in create_subject(0, SLICE_SHAPE)
        ]

    dataset = create_pair_dataset(
        f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE, ['train'] * 3, modify_subject)}", "data.align=true"
    )
    assert max(compute_mean_error(dataset[index]) for index in range(6)) < 0.04


def test_ct_images_share_one_intensity_range(tmp_path):
    def modify_subject(index, image, labels):
        return replace_data(image, image.data * (1 + index) - 1000), labels

    data = create_data_module(
        compose_train_config(f"data.subjects={write_subjects(tmp_path, modify_subject=modify_subject)}")
    )
    low, high = data.preprocessing.intensity_range
    darker_values = data.load_subject(data.unpaired_subjects[0]).pyramid.values
    assert low == pytest.approx(-1000, abs=5)
    assert darker_values.max().item() * (high - low) == pytest.approx(create_subject(0)[0].data.max().item(), rel=0.02)
    assert darker_values.max() < 0.8


def test_time_series_is_averaged(tmp_path, volumes):
    def modify_subject(index, image, labels):
        noise = 100 * torch.rand_like(image.data)
        return replace_data(image, torch.cat((image.data + noise, image.data - noise))) if index else image, labels

    with pytest.warns(InputWarning, match="their mean"):
        sample = create_pair_dataset(
            f"data.subjects={write_subjects(tmp_path, splits=['train'] * 3, modify_subject=modify_subject)}"
        )[0]
    torch.testing.assert_close(sample, create_pair_dataset(volumes)[0], atol=5e-3, rtol=0)


def test_rgb_image_is_converted_to_grayscale(tmp_path):
    for index in range(2):
        gray = (create_subject(index, SLICE_SHAPE)[0].numpy()[..., 0] / 4).astype(np.uint8)
        Pillow.fromarray(np.stack((gray, gray // 2, gray // 3), -1)).save(tmp_path / f"{index}.png")
    assert create_pair_dataset(f"data.subjects={tmp_path}")[0]["moving"].shape in ((1, 26, 30), (1, 30, 26))


def test_mask_restricts_loss(tmp_path):
    write_subjects(tmp_path)
    rows = [{"image": f"{index}_image.nii", "mask": f"{index}_labels.nii"} for index in range(2)]
    sample = create_pair_dataset(f"data.subjects={write_manifest(tmp_path / 'masked.csv', rows)}")[0]
    expected = (create_subject(0)[1].data > 0) & (create_subject(1)[1].data > 0)
    assert torch.equal(sample["loss_mask"] > 0.5, expected)


def test_flip_applies_to_images_and_labels(volumes):
    baseline, flipped = (
        create_pair_dataset(volumes, "loss.dice=1", f"augment.flip={probability}")[0] for probability in (0, 1)
    )
    torch.testing.assert_close(flipped, {name: value.flip(1, 2, 3) for name, value in baseline.items()})


def test_patch_and_spacing_set_sample_shape_with_or_without_cache(volumes):
    options = (volumes, "data.patch=[8,99,10]", "data.spacing=[2]", "augment.degrees=5")
    sample = create_pair_dataset(*options)[7]
    assert sample["moving"].shape == (1, 8, 32, 10)
    torch.testing.assert_close(create_pair_dataset(*options, "data.cache_gb=0")[7], sample, atol=0, rtol=0)


def test_cached_image_is_read_once(volumes, monkeypatch):
    read_names, read_image = [], training_data.read_image
    monkeypatch.setattr(training_data, "read_image", lambda path: read_names.append(path.name) or read_image(path))
    create_pair_dataset(volumes, "validation.pairs=0")[0]
    assert sorted(read_names) == [f"{index}_image.nii" for index in range(3)]
