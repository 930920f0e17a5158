"""The contrast transfer between the images of a pair."""

import numpy as np
import pytest
import torch

from tests.helpers.phantoms import create_random_tensor
from transmorph.networks.layers.contrast import fit_contrast_curves
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.intensity_curve import apply_intensity_curves


@pytest.fixture(params=[(1, 120, 120), (30, 30, 30)])
def image(request):
    texture = smooth_gaussian(create_random_tensor(1, 1, *request.param), (3, 3, 3))
    return (0.5 + 0.22 * (texture - texture.mean()) / texture.std()).clamp(0, 1).squeeze(2)


def test_intensity_curves_match_numpy_interpolation():
    images, curves = 1.2 * create_random_tensor(2, 3, 5, 4) - 0.1, create_random_tensor(2, 3, 7, seed=1)
    expected = np.interp(images[1, 2], np.linspace(0, 1, 7), curves[1, 2])
    np.testing.assert_allclose(apply_intensity_curves(images, curves)[1, 2], expected, atol=1e-6)


@pytest.mark.parametrize("mapping", [lambda x: (2 * x - 0.9).abs(), lambda x: (torch.pi * x).sin()])
def test_non_monotonic_contrast_is_transferred_to_the_image_that_determines_it(image, mapping):
    mapped = mapping(image).clamp(0, 1)
    curve, identity, has_two_contrasts = fit_contrast_curves(image, mapped.roll(1, -1), None)
    torch.testing.assert_close(apply_intensity_curves(mapped, identity), mapped)
    assert (apply_intensity_curves(image, curve) - mapped).abs().mean() < 0.04
    torch.testing.assert_close(
        tuple(fit_contrast_curves(mapped.roll(1, -1), image, None)), (identity, curve, has_two_contrasts)
    )
    assert has_two_contrasts


def test_one_contrast_gets_identity_curves_despite_misalignment_and_masked_difference(image):
    moving, overlap = 0.7 * image.roll(2, -1) ** 1.2, torch.ones_like(image)
    half = image.shape[-1] // 2
    moving[..., half:], overlap[..., half:] = 1 - image[..., half:], 0
    for pair in ((image, moving, overlap), (image, image, torch.zeros_like(image)), (0 * image, 0 * image, None)):
        *curves, has_two_contrasts = fit_contrast_curves(*pair)
        assert not has_two_contrasts
        for curve in curves:
            torch.testing.assert_close(curve.flatten(), torch.linspace(0, 1, curve.shape[-1]))
