import numpy as np
import pytest
import torch
from scipy import ndimage

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.ops.inpaint import inpaint
from transmorph.solvers.auto.outliers import detect_outliers
from transmorph.stage import ImagePair

GRID = create_axis_aligned_grid((46, 48, 44), 3.0)
RADII = np.linalg.norm(np.moveaxis(np.indices(GRID.shape), 0, -1) - (25, 22, 21), axis=-1)
LESION = RADII < 7


def create_image(values):
    return tm.Image.from_array(values.astype(np.float32), GRID.affine)


def create_tissue(seed, ball=None, value=0.0):
    """Create one textured ellipsoid with the noise of `seed`, and with `value` inside the mask `ball`."""
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=GRID.shape), 1.5)
    radius = sum(((i - n / 2) / (0.45 * n)) ** 2 for i, n in zip(np.indices(GRID.shape), GRID.shape, strict=True))
    values = (0.8 + 0.2 * np.tanh(texture / texture.std())) * (radius < 1)
    values = values if ball is None else np.where(ball, value, values)
    return create_image(ndimage.gaussian_filter(values, 0.5) + np.random.default_rng(seed).normal(0, 0.02, GRID.shape))


def compute_volume_ratio(transform, role):
    """Return the lesion's volume in the other image's space over its volume in the space of `role`."""
    transform = transform if role == "moving" else transform.inverse()
    return tm.resample(create_image(LESION), GRID, transform).numpy().sum() / LESION.sum()


@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_excluded_lesion_keeps_its_volume(role):
    images = {"fixed": create_tissue(1), "moving": create_tissue(1), role: create_tissue(2, LESION, 0.2)}
    result = tm.register(**images, stages="dense", metric="lncc", **{f"{role}_exclude": create_image(LESION)})
    assert compute_volume_ratio(result.transform, role) == pytest.approx(1, abs=0.1)
    assert compute_jacobian_map(result.transform, GRID).numpy()[RADII < 4].std() < 0.03


@pytest.mark.parametrize(("role", "value", "label"), [("moving", 0.2, 2), ("fixed", 1.5, 1), ("fixed", 0.6, 1)])
def test_lesion_is_detected_without_mask(role, value, label, tmp_path):
    images = {"fixed": create_tissue(1), "moving": create_tissue(1), role: create_tissue(2, LESION, value)}
    result = tm.register(**images, stages="dense", out=tmp_path)
    assert compute_volume_ratio(result.transform, role) == pytest.approx(1, abs=0.1)
    labels = tm.read_image(tmp_path / "unmatched.nii.gz").numpy()
    assert (labels[LESION] == label).mean() > 0.9 and not labels[RADII > 10].any()


def test_lesion_is_detected_across_contrasts():
    inverted = create_tissue(1).numpy()
    fixed = create_image(np.where(inverted > 0.3, 1.5 - inverted, inverted))
    result = tm.register(fixed, create_tissue(2, LESION, 0.2), stages="dense")
    assert result.metrics["stages"][0]["metric"] == "mixed"
    assert compute_volume_ratio(result.transform, "moving") == pytest.approx(1, abs=0.1)
    labels = result.maps["unmatched"].numpy()
    assert (labels[LESION] == 2).mean() > 0.9 and not labels[RADII > 10].any()


@pytest.mark.parametrize(("role", "label", "motion_voxels"), [("fixed", 1, 0), ("moving", 2, 0), ("fixed", 1, 1.5)])
def test_cavity_open_to_background_is_not_filled(role, label, motion_voxels):
    indices = np.indices(GRID.shape)
    cavity = np.linalg.norm(np.moveaxis(indices, 0, -1) - (41, 24, 22), axis=-1) < 9
    displacement = motion_voxels * np.sin(np.roll(indices, 1, 0) / 12)
    images = {"fixed": create_tissue(1), "moving": create_tissue(1), role: create_tissue(2, cavity)}
    fixed, removed = (
        ndimage.map_coordinates(values, indices + displacement, order=1)
        for values in (images["fixed"].numpy(), 1.0 * cavity * (create_tissue(1).numpy() > 0.5))
    )
    result = tm.register(create_image(fixed), images["moving"], stages="dense")
    errors = np.linalg.norm(result.transform.shift_on(GRID)[0].numpy() - displacement, axis=0)
    assert errors[removed > 0.5].mean() < 0.3 + 0.3 * motion_voxels
    assert (result.maps["unmatched"].numpy()[removed > 0.5] == label).mean() > 0.9


@pytest.mark.parametrize("half_thickness", [1, 2])
def test_cavity_adjacent_to_layer_of_same_intensity_is_detected(half_thickness):
    skull = np.abs(np.indices(GRID.shape)[0] - 32) <= half_thickness
    result = tm.register(create_tissue(2, skull | LESION, 0.2), create_tissue(1, skull, 0.2), stages="dense")
    assert compute_volume_ratio(result.transform, "fixed") == pytest.approx(1, abs=0.1)
    labels = result.maps["unmatched"].numpy()
    assert (labels[LESION] == 1).mean() > 0.9 and not labels[RADII > 10].any()


def test_indented_surface_is_matched():
    offsets = np.moveaxis(np.indices(GRID.shape), 0, -1) - (38, 24, 22)
    displacement = np.multiply.outer([1, 0, 0], 7 * np.exp(-np.square(offsets).sum(-1) / 200))
    moving = create_tissue(1)
    fixed = ndimage.map_coordinates(create_tissue(2).numpy(), np.indices(GRID.shape) + displacement, order=1)
    result = tm.register(create_image(fixed), moving, stages="dense")
    assert not result.maps
    assert np.abs(result.transform.shift_on(GRID)[0].numpy() - displacement)[:, fixed > 0.5].mean() < 0.15


def test_enlarged_cavity_with_counterpart_is_matched():
    result = tm.register(create_tissue(1, RADII < 4.5, 0.2), create_tissue(2, LESION, 0.2), stages="dense")
    assert not result.maps
    assert compute_volume_ratio(result.transform, "moving") < 0.5


@pytest.mark.parametrize(("fixed_radius", "moving_radius"), [(2, 7), (3, 9)])
def test_region_that_encloses_small_counterpart_is_not_outlier(fixed_radius, moving_radius):
    pair = ImagePair(create_tissue(1, fixed_radius > RADII, 0.2), create_tissue(2, moving_radius > RADII, 0.2))
    assert detect_outliers((pair.fixed, pair.moving), pair.resolution_mm, tm.Affine(), tm.Affine()) == [None, None]


def test_enlarged_ventricle_is_matched_to_narrow_one_with_partial_volume():
    offsets = np.indices(GRID.shape) - np.reshape((25, 22, 21), (3, 1, 1, 1))
    displacement = -offsets * 3 / 7 * np.exp(-np.square(np.maximum(RADII - 7, 0) / 5))  # Maps radius 7 to radius 4.
    enlarged = ndimage.map_coordinates(
        create_tissue(2, RADII < 4, 0.2).numpy(), np.indices(GRID.shape) + displacement, order=1
    )
    result = tm.register(create_image(enlarged), create_tissue(1, RADII < 4, 0.45), stages="dense")
    assert not result.maps
    assert compute_volume_ratio(result.transform, "fixed") == pytest.approx((4 / 7) ** 3, abs=0.1)


@pytest.mark.parametrize(
    ("fixed_radius_mm", "moving_radius_mm", "expected"),
    [(0, 16, [False, True]), (7, 16, [False, False]), (0, 6, [False, False])],
    ids=["lesion", "enlarged ventricle", "cross-section of a sulcus"],
)
def test_only_large_region_without_counterpart_is_outlier_in_slice(fixed_radius_mm, moving_radius_mm, expected):
    radii, rng = np.hypot(*np.indices((160, 160)) - 80), np.random.default_rng(0)
    images = (
        np.where(radii < radius_mm, 0.2, radii < 70) + rng.normal(0, 0.02, radii.shape)
        for radius_mm in (fixed_radius_mm, moving_radius_mm)
    )
    pair = ImagePair(*(tm.Image.from_array(values[..., None].astype(np.float32), np.eye(4)) for values in images))
    # The identity stands for a deformation that has not converged.
    regions = detect_outliers((pair.fixed, pair.moving), pair.resolution_mm, tm.Affine(), tm.Affine())
    assert [region is not None for region in regions] == expected


def test_inpaint_reproduces_linear_function():
    expected = torch.from_numpy(np.indices(GRID.shape)).float()[None]
    confidence = torch.from_numpy(~LESION).float()[None, None]
    torch.testing.assert_close(inpaint(expected * confidence, confidence), expected, atol=0.7, rtol=0)
