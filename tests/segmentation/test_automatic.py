import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import ConvexHull

from tests.helpers.phantoms import create_oblique_grid
from tests.helpers.segmentation import (
    compute_dice,
    create_ball,
    create_image,
    create_noise,
    create_segmentation_input,
    resample_mask_array,
)
from transmorph.geometry.image import Image
from transmorph.segmentation import foreground, objects
from transmorph.segmentation.binarization import binarize_image, compute_entropy
from transmorph.segmentation.foreground import compute_foreground_mask
from transmorph.segmentation.morphology import dilate_mask
from transmorph.segmentation.objects import segment_objects
from transmorph.segmentation.region_properties import compute_shape_descriptor

SHAPE_2D = (1, 90, 120)
DISC = create_ball(SHAPE_2D, (0, 42, 55), 26)


def test_compute_entropy_is_in_bits():
    assert compute_entropy(np.arange(8).reshape(1, 1, 2, 4) / 8) == pytest.approx(3)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sigma", [0, 0.1, 0.5])
def test_binarize_image_segments_bright_or_dark_foreground(sign, sigma):
    result = binarize_image(create_segmentation_input(sign * DISC + create_noise(SHAPE_2D, sigma)))
    assert compute_dice(result.mask, DISC) > 0.97
    assert not sigma or result.entropies[-1] < result.entropies[0] - 0.5


def test_binarize_image_keeps_small_foreground():
    expected = create_ball((1, 200, 200), (0, 60, 70), 4)
    assert (
        compute_dice(
            binarize_image(create_segmentation_input(expected + create_noise(expected.shape, 0.03))).mask, expected
        )
        > 0.95
    )


def test_binarize_image_uses_informative_channel():
    values = create_noise((6, *SHAPE_2D), 0.2) * np.array([900, 1, 5, 1, 1, 40])[:, None, None, None]
    values[4] += DISC
    assert compute_dice(binarize_image(create_segmentation_input(values)).mask, DISC) > 0.97


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("modality", ["mr", "ct"])
def test_compute_foreground_mask_covers_body_and_cavities(modality, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(foreground, "_MAX_INPUT_VOXELS", 60_000)
        monkeypatch.setattr(foreground, "_COARSE_VOXELS", 30_000)
    grid = create_oblique_grid((60, 56, 24), (2, 2, 4))
    body, cavity = (create_ball(grid.shape, (30, 27, 11), radius, (2, 2, 4)) for radius in (40, 25))
    cavity[28:32, 25:29, :12] = True  # An airway connects the cavity to the exterior.
    values = (body & ~cavity) + create_noise(grid.shape, 0.03)
    values[2, 2, 20] = 1
    if modality == "ct":
        values = 1040 * values - 1000
        values[:6, :, :12] = -3024
    values[30, 27, 11] = np.nan
    image = Image.from_array(values, grid.affine)
    mask = resample_mask_array(compute_foreground_mask(image), image)
    assert mask[body].mean() > 0.995
    assert not mask[~create_ball(grid.shape, (30, 27, 11), 50 if is_large else 48, (2, 2, 4))].any()


@pytest.mark.parametrize("radius", [0, 1, 2, 5, 13, 100])
def test_dilate_mask_matches_maximum_filter(radius):
    mask = np.random.default_rng(radius).random((9, 40, 31)) < 0.0005
    mask[0, -1, 0] = True
    expected = ndimage.maximum_filter(mask, (2 * round(radius / 3) + 1, 2 * radius + 1, 2 * radius + 1))
    np.testing.assert_array_equal(dilate_mask(create_segmentation_input(mask, (3, 1, 1)), mask, radius), expected)


@pytest.mark.parametrize("shape", [(9, 12), (5, 7, 6)])
def test_solidity_matches_convex_hull_of_all_faces(shape):
    mask, axes = np.random.default_rng(0).random(shape) < 0.3, np.eye(len(shape))
    faces = np.vstack([np.argwhere(mask) + offset for offset in (*axes / 2, *-axes / 2)])
    actual = compute_shape_descriptor(mask, np.ones(len(shape))).solidity
    assert actual == pytest.approx(mask.sum() / ConvexHull(faces).volume)


def test_compute_shape_descriptor_matches_analytic_shapes():
    ellipse = create_ball(SHAPE_2D, (0, 45, 60), 40, (1, 2, 1))[0]
    assert compute_shape_descriptor(ellipse, np.ones(2)) == pytest.approx((80, 40, 1), rel=0.03)
    cross = np.kron([[0, 1, 0], [1, 1, 1], [0, 1, 0]], np.ones((20, 20))) > 0
    assert compute_shape_descriptor(cross, np.ones(2)).solidity == pytest.approx(5 / 7, abs=0.02)


@pytest.mark.parametrize("sigma", [0, 0.05])
def test_segment_objects_splits_discs_and_rejects_bar_on_intensity_ramp(sigma):
    shape = (1, 140, 200)
    disc_parameters = [(25, 30, 9), (30, 160, 14), (70, 60, 11), (70, 80, 11), (100, 150, 6), (105, 25, 10)]
    discs = [create_ball(shape, (0, y, x), radius) for y, x, radius in disc_parameters]
    values = 0.6 * np.any(discs[:-1], axis=0) - 0.5 * discs[-1] + np.linspace(0, 0.8, 200) + create_noise(shape, sigma)
    values[0, 128:132, 10:190] += 0.6
    labels = segment_objects(create_segmentation_input(values))
    assert labels.max() == len(discs)
    for disc, (y, x, _) in zip(discs, disc_parameters, strict=True):
        assert compute_dice(labels == labels[0, y, x], disc) > 0.9
    assert segment_objects(create_segmentation_input(values), min_voxels=200, max_voxels=500).max() == 4


def test_segment_objects_splits_large_objects(monkeypatch):
    monkeypatch.setattr(objects, "_LARGE_OBJECT_VOXELS", 3000)
    discs = [create_ball((1, 230, 330), (0, y, x), 40) for y, x in ((60, 70), (60, 142), (160, 250))]
    labels = segment_objects(create_segmentation_input(np.any(discs, axis=0) + create_noise(discs[0].shape, 0.05)))
    assert labels.max() == 3
    assert min(compute_dice(labels == label, expected) for label, expected in enumerate(discs, 1)) > 0.97


def test_segment_objects_supports_anisotropic_volume():
    balls = [create_ball((16, 50, 60), centre, 8, (2, 1, 1)) for centre in ((6, 12, 14), (9, 35, 42))]
    labels = segment_objects(
        create_segmentation_input(np.any(balls, axis=0) + create_noise(balls[0].shape, 0.1), (2, 1, 1))
    )
    assert labels.max() == 2
    assert min(compute_dice(labels == label, expected) for label, expected in enumerate(balls, 1)) > 0.9


def test_segment_objects_detects_nothing_in_noise():
    assert not segment_objects(create_segmentation_input(create_noise((1, 150, 150), 1))).any()


def test_compute_foreground_mask_fills_2d_ring():
    ring = create_image(DISC & ~create_ball(SHAPE_2D, (0, 42, 55), 15))
    assert compute_dice(resample_mask_array(compute_foreground_mask(ring), ring).T, DISC) > 0.94
