"""Foreground masks of raw and preprocessed images, from `segment` and from the `auto` masks of `register`."""

import numpy as np
import pytest
import typer
from scipy import ndimage
from typer.testing import CliRunner

from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from tests.helpers.segmentation import compute_dice, create_ball, create_image, resample_mask_array
from transmorph import Affine, read_transform, write_image
from transmorph.cli.commands.register import register
from transmorph.geometry.grid import create_affine_matrix
from transmorph.workflows.register.inputs import RegistrationInputs
from transmorph.workflows.segment.workflow import segment

SHAPE, CENTRE = (60, 44, 48), (30, 22, 24)
BODY = create_ball(SHAPE, CENTRE, 17, (0.65, 1, 1))


def create_noise(sigma, shape=SHAPE):
    return np.random.default_rng(0).normal(0, sigma, shape)


def assert_foreground(values, expected, min_dice=0.95):
    image = create_image(values)
    assert compute_dice(segment(image).labels.numpy().T, expected) > min_dice
    auto_mask = resample_mask_array(RegistrationInputs(image, image, fixed_mask="auto").read_pair()[0].mask, image).T
    assert auto_mask[expected].mean() > 0.99 and compute_dice(auto_mask, expected) > 0.8


@pytest.mark.parametrize(("brain", "bladder"), [(8, 25), (0, 25), (8, 0)])
def test_foreground_includes_body_despite_hot_organs(brain, bladder):
    organs = [(brain, (48, 22, 24), 6), (2, (32, 22, 17), 7), (bladder, (12, 22, 24), 3.5)]
    uptake = 0.7 * BODY + sum(value * create_ball(SHAPE, centre, radius) for value, centre, radius in organs)
    assert_foreground(ndimage.gaussian_filter(uptake * (1 + create_noise(0.4)), 0.8), BODY, min_dice=0.9)


@pytest.mark.parametrize("background_type", ["glow", "noise", "round field"])
def test_foreground_excludes_background_around_small_subject(background_type):
    subject = create_ball(SHAPE, CENTRE, 7)
    backgrounds = {
        "glow": 40 * ndimage.gaussian_filter(create_ball(SHAPE, CENTRE, 2).astype(float), 10),
        "noise": np.abs(create_noise(0.03)),
        "round field": np.abs(create_noise(0.03)) * create_ball(SHAPE, CENTRE, 22, (0, 1, 1)),
    }
    assert compute_dice(segment(create_image(subject + backgrounds[background_type])).labels.numpy().T, subject) > 0.95


@pytest.mark.parametrize("max_intensity", [600, 900, 1100, 4000])
def test_foreground_of_mri_with_ct_like_offset(max_intensity):
    values = max_intensity * (
        0.4 * BODY
        + 0.3 * create_ball(SHAPE, CENTRE, 13)
        + 0.3 * create_ball(SHAPE, CENTRE, 8)
        + np.abs(create_noise(0.01))
    )
    assert_foreground(values - 1000, BODY)


def test_foreground_of_ct_follows_skin_not_bone():
    assert_foreground(1000 * BODY + 1800 * create_ball(SHAPE, CENTRE, 15) + create_noise(20) - 1000, BODY)


def test_foreground_of_masked_z_scored_image():
    tissue = ndimage.gaussian_filter(create_noise(1), 3)
    assert_foreground(BODY * (tissue - tissue[BODY].mean()) / tissue[BODY].std(), BODY)


@pytest.mark.parametrize("margins", [(6, 6), (0, 9), (9, 0)])
def test_foreground_ignores_zero_padding(margins):
    values = BODY + create_noise(0.03)
    assert_foreground(np.pad((values - values.mean()) / values.std(), margins), np.pad(BODY, margins))


def test_foreground_of_slide_with_black_border():
    tissue, margins = BODY[30:31], ((0, 0), (8, 8), (8, 8))
    assert_foreground(np.pad(240 - 120 * tissue + create_noise(3, tissue.shape), margins), np.pad(tissue, margins))


def test_foreground_of_homogeneous_block_is_not_padding():
    block = np.pad(np.ones((20, 20, 20), bool), 8)
    assert_foreground(block * (1 + create_noise(0.03, block.shape)), block)


def test_register_accepts_auto_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, labels = create_head_phantom(create_axis_aligned_grid((32, 36, 30), 6.0))
    expected = create_affine_matrix(offset=(9, -6, 4))
    noisy = replace_data(image, image.data + image.data.new_tensor(np.abs(create_noise(10, image.grid.shape))))
    write_image(noisy, "fixed.nii")
    write_image(transform_header(noisy, expected), "moving.nii")
    for inputs in RegistrationInputs("fixed.nii", "moving.nii", "auto", "AUTO").read_pair()[:2]:
        mask = resample_mask_array(inputs.mask, inputs.image)
        assert mask[labels.numpy() > 0].all() and mask.mean() < 0.6
    app = typer.Typer()
    app.command()(register)
    line = "fixed.nii moving.nii -o out --stages rigid --fixed-mask auto --moving-mask auto"
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    assert compute_mean_error(read_transform("out"), Affine(expected), sample_foreground_points(labels)) < 1
