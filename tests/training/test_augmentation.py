"""The effects and invariants of augmentation."""

import numpy as np
import pytest
import torch

from tests.helpers.training import compose_train_config, create_pair_dataset
from transmorph.training.data.augmentation import augment_intensity
from transmorph.training.data.dataset import ValidationDataset

AUGMENTED_KEYS = {"augmented_fixed", "augmented_moving"}
INTENSITY_OPTIONS = ("synthetic", "contrast", "mixed", "gamma", "bias", "blur", "noise")


def get_changed_keys(first, second):
    return {name for name, value in first.items() if not value.equal(second[name])}


def sample_augmentations(image, *options, count=20, labels=None):
    sample = {"fixed": image, "moving": image, "fixed_labels": labels, "moving_labels": labels}
    config = compose_train_config("data.subjects=unused", *options).augment
    return [augment_intensity(sample, config, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("name", INTENSITY_OPTIONS)
def test_intensity_augmentation_changes_only_network_inputs(slices, name):
    baseline, augmented = (
        create_pair_dataset(slices, "augment.translation=3", "loss.dice=1", f"augment.{name}={magnitude}")
        for magnitude in (0, 1)
    )
    # Sample 0 is repeated, to detect an in-place change of the cache.
    assert (
        set().union(*(get_changed_keys(baseline[index], augmented[index]) for index in (0, 1, 2, 3, 0)))
        == AUGMENTED_KEYS
    )
    assert all(baseline[0][f"augmented_{role}"].equal(baseline[0][role].clamp(0, 1)) for role in ("fixed", "moving"))
    assert all(0 <= augmented[0][key].min() < augmented[0][key].max() <= 1 for key in AUGMENTED_KEYS)
    assert not get_changed_keys(ValidationDataset(augmented.data)[0], ValidationDataset(baseline.data)[0])


@pytest.mark.parametrize("fixture_name", ["slices", "volumes"])
def test_sample_depends_only_on_seed_and_index(request, fixture_name):
    options = [
        request.getfixturevalue(fixture_name),
        *(f"augment.{name}=0.5" for name in (*INTENSITY_OPTIONS, "flip", "strip", "deform")),
    ]
    first, repeated = create_pair_dataset(*options), create_pair_dataset(*options)
    expected = [first[index] for index in range(4)]
    for index in (3, 1):
        torch.manual_seed(index)
        assert not get_changed_keys(repeated[index], expected[index])
    assert get_changed_keys(create_pair_dataset(*options, "seed=1")[3], expected[3]) >= AUGMENTED_KEYS


def test_contrast_changes_both_images_and_mixed_changes_one():
    ramp = torch.linspace(0, 1, 61).view(1, 1, 1, 1, -1)
    curves = sample_augmentations(ramp, "augment.contrast=1")
    assert all(
        fixed.equal(moving) and fixed.flatten()[0] == 0 and fixed.max() == pytest.approx(1) for fixed, moving in curves
    )
    assert {bool((fixed.diff() >= -1e-6).all()) for fixed, _ in curves} == {True, False}
    assert {
        (fixed.equal(ramp), moving.equal(ramp)) for fixed, moving in sample_augmentations(ramp, "augment.mixed=1")
    } == {(True, False), (False, True)}


def test_magnitudes_stay_within_configured_limits():
    gray = torch.full((1, 1, 1, 40, 48), 0.25)
    powers = [float(fixed.mean().log() / np.log(0.25)) for fixed, _ in sample_augmentations(gray, "augment.gamma=0.5")]
    assert 0.35 < np.abs(np.log(powers)).max() <= 0.5
    assert 0.03 < max(fixed.std() for fixed, _ in sample_augmentations(gray, "augment.noise=0.05")) < 0.053
    gains = [(fixed / gray).log() for fixed, _ in sample_augmentations(gray, "augment.bias=0.2")]
    assert 0.05 < max(gain.std() for gain in gains) < 0.3
    assert max(gain.diff().abs().max() for gain in gains) < 0.1
    line = torch.zeros_like(gray).index_fill_(4, torch.tensor(24), 1)
    variances = [
        (fixed[0, 0, 0, 20] * (torch.arange(48) - 24) ** 2).sum()
        for fixed, _ in sample_augmentations(line, "augment.blur=2")
    ]
    assert 1 < max(variances) ** 0.5 <= 2


def test_background_stays_zero():
    image = torch.rand(1, 1, 6, 7, 8, generator=torch.Generator().manual_seed(0)).sub(0.5).relu()
    for augmented, _ in sample_augmentations(
        image, *(f"augment.{name}=1" for name in INTENSITY_OPTIONS if name not in ("synthetic", "blur")), count=5
    ):
        assert not augmented[image == 0].any()


def test_deformation_warps_moving_image_and_labels_consistently(slices):
    baseline, deformed = (create_pair_dataset(slices, "loss.dice=1", f"augment.deform={voxels}") for voxels in (0, 4))
    matched_stds, mismatched_stds = [], []
    for before, after in ((baseline[index], deformed[index]) for index in range(6)):
        assert get_changed_keys(before, after) & {"fixed", "fixed_labels", "moving", "moving_labels"} <= {
            "moving",
            "moving_labels",
        }
        for stds, labels in ((matched_stds, after["moving_labels"]), (mismatched_stds, before["moving_labels"])):
            stds += [float(after["moving"][labels == label].std()) for label in (1, 2, 3)]
    assert np.mean(matched_stds) < 0.7 * np.mean(mismatched_stds)


def test_skull_stripping_reduces_intensity_outside_labels(slices):
    baseline, stripped = (
        create_pair_dataset(slices, "loss.dice=1", f"augment.strip={probability}") for probability in (0, 1)
    )
    for index in range(4):
        retained_fractions = [
            (stripped[index][role] / baseline[index][role].sum())[baseline[index][f"{role}_labels"] == 0].sum()
            / (baseline[index][role] / baseline[index][role].sum())[baseline[index][f"{role}_labels"] == 0].sum()
            for role in ("fixed", "moving")
        ]
        assert min(retained_fractions) < 0.6


def test_skull_in_only_one_image_is_excluded_from_loss(slices):
    baseline, stripped = (
        create_pair_dataset(slices, "loss.dice=1", f"augment.strip={probability}") for probability in (0, 1)
    )
    stripped_counts = set()
    for before, after in ((baseline[index], stripped[index]) for index in range(12)):
        stripped_counts.add(stripped_count := len(get_changed_keys(before, after) & {"fixed", "moving"}))
        background_mask = before["fixed_labels"] == 0
        assert (after["loss_mask"][background_mask].mean() < 0.3 * before["loss_mask"][background_mask].mean()) == (
            stripped_count == 1
        )
    assert stripped_counts == {1, 2}


def test_synthetic_contrast_maps_labelled_and_unlabelled_regions_independently():
    image = torch.linspace(0.1, 0.9, 24).expand(1, 1, 1, 40, 24).contiguous()
    labels = (torch.arange(40) < 20).view(1, 1, 1, 40, 1).expand_as(image) * (2**40 + 7)
    synthesized = [
        result[0, 0, 0]
        for pair in sample_augmentations(image, "augment.synthetic=1", count=30, labels=labels)
        for result in pair
        if not result.equal(image)
    ]
    assert 30 < len(synthesized) < 45  # One image of a pair, and sometimes both.
    trends = {tuple(bool(result[row, 20] > result[row, 3]) for row in (5, 35)) for result in synthesized}
    assert len(trends) == 4


def test_self_pair_differs_only_by_geometric_augmentation(slices):
    sample = create_pair_dataset(slices, "augment.self_pair=1")[0]
    assert sample["fixed"].equal(sample["moving"])
    for options in (["augment.self_pair=1", "augment.translation=3"], []):
        sample = create_pair_dataset(slices, *options)[0]
        assert (sample["fixed"] - sample["moving"]).abs().max() > 0.1
