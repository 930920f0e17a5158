import numpy as np
import pytest
from scipy import ndimage

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom
from transmorph.geometry.grid import create_affine_matrix


def create_fill_cases():
    rng, shape = np.random.default_rng(0), (24, 26, 22)
    body = create_head_phantom(create_axis_aligned_grid(shape))[0].numpy()
    smooth_noise = ndimage.gaussian_filter(rng.normal(size=shape), 1.2)
    slide = 240 - body[:, :, 11] / 5 + rng.normal(0, 1, shape[:2])
    return {
        "dose map": (3 + 50 * np.exp(-((np.indices(shape) - 12.0) ** 2).sum(0) / 90), 0, "with 0 outside"),
        "z-map": (12 * smooth_noise, 0, "with 0 outside"),
        "field map down to -1000 Hz": (-1000 * smooth_noise / np.quantile(smooth_noise, 0.001), 0, "with 0 outside"),
        "ct": (np.where(body > 0, body - 300, -1024), -1000, "air on CT"),
        "low-dose ct": (np.where(body > 0, body - 300, -1000) + rng.normal(0, 60, shape), -1000, "air on CT"),
        "bright-field slide": (slide, 240, "bright-field"),
    }


@pytest.mark.parametrize("kind", create_fill_cases())
def test_apply_and_resample_select_and_report_fill_value(kind):
    values, expected, description = create_fill_cases()[kind]
    image, messages = tm.Image.from_array(values, np.eye(4)), []
    translation = tm.Affine(create_affine_matrix(offset=(-10, 0, 0)))
    applied = tm.apply(translation, image, reference=image, tell=messages.append)
    for actual in (applied, tm.resample(image, image.grid, translation)):
        np.testing.assert_allclose(actual.numpy()[:9], expected, rtol=0.005)
    assert any(description in message for message in messages)


def test_register_records_fill_value_of_warped():
    body = create_head_phantom(create_axis_aligned_grid((48, 52, 1)))[0].numpy()
    ct = np.where(body > 0, body - 300, -1024)
    result = tm.register(*(tm.Image.from_array(values, np.eye(4)) for values in (ct, ct[:44])), stages="translation")
    np.testing.assert_array_equal(result.warped.numpy()[46:], -1000)
    assert result.metrics["fill"] == {"values": [-1000], "kind": "air"}
