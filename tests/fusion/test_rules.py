import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.helpers import fusion_metrics, fusion_reference
from tests.helpers.phantoms import create_random_tensor
from transmorph.fusion.colour import compute_luma, replace_intensity, replace_luma
from transmorph.fusion.gradient_domain import fuse_gradients
from transmorph.fusion.rules import FUSION_RULES, fuse_overlay
from transmorph.fusion.shearlet import ShearletTransform
from transmorph.fusion.shearlet_mixture import compute_sum_modified_laplacian, fuse_shearlets


def compute_bands(plane):
    transform = ShearletTransform(plane[None])
    return torch.cat((transform.compute_lowpass()[:, None], *transform.iter_highpass_bands()), 1)[0]


def create_smooth_tensor(*shape, seed=0):
    values = ndimage.gaussian_filter(create_random_tensor(*shape, seed=seed).numpy(), 1.5, axes=(-2, -1))
    return torch.from_numpy((values - values.min()) / np.ptp(values))


def convert_to_uint8(colours):
    return (255 * colours).round().byte().movedim(0, -1).numpy()


@pytest.mark.parametrize("shape", [(64, 64), (37, 49), (2, 5), (430, 450)])
def test_shearlet_bands_sum_to_input(shape):
    plane = create_random_tensor(*shape)
    bands = compute_bands(plane)
    assert bands.shape == (1 + 4 + 8 + 8 + 16, *shape)
    torch.testing.assert_close(bands.sum(0), plane, atol=2e-6, rtol=0)


def test_shearlet_lowpass_matches_a_trous_spline():
    expected = plane = create_random_tensor(90, 80)
    for dilation in (1, 2, 4, 8):
        taps = np.zeros(4 * dilation + 1)
        taps[::dilation] = np.array([1, 4, 6, 4, 1]) / 16
        expected = ndimage.correlate1d(ndimage.correlate1d(expected, taps, 0), taps, 1)
    error = np.abs(compute_bands(plane)[0].numpy() - expected)
    # The filter's tails extend beyond the reflection padding, so the border has a larger error.
    assert error[14:-14, 14:-14].max() < 1e-6 and error.max() < 1 / 255


@pytest.mark.parametrize("shear", range(16))
def test_shearlet_band_matches_plane_wave_direction(shear):
    frequency_ratio = (shear % 8 + 0.5) / 4 - 1
    u, v = (0.4, 0.4 * frequency_ratio) if shear < 8 else (-0.4 * frequency_ratio, 0.4)
    wave = torch.cos(2 * torch.pi * (u * torch.arange(96) + v * torch.arange(96)[:, None]))
    energy = compute_bands(wave)[:, 32:64, 32:64].square().sum((1, 2))
    assert energy[21 + shear] > 0.99 * energy.sum()


def test_sum_modified_laplacian_is_nonzero_at_saddle():
    x = torch.arange(9.0)
    assert (compute_sum_modified_laplacian((x**2 - x[:, None] ** 2)[None])[0, 2:-2, 2:-2] == 9 * 4).all()


def test_fuse_shearlets_matches_numpy_reference():
    anatomy, colours = (
        0.9 * create_smooth_tensor(40, 52) + 0.1 * create_random_tensor(40, 52),
        create_smooth_tensor(3, 40, 52, seed=1),
    )
    expected = fusion_reference.fuse_images(anatomy.numpy(), colours.numpy())
    error = 255 * np.abs(fuse_shearlets(anatomy, colours).numpy() - expected)
    assert np.quantile(error, 0.99) < 0.1 and error.max() < 2


def test_replace_intensity_matches_hsi_round_trip():
    colours, intensity = create_random_tensor(3, 9, 11), create_random_tensor(9, 11, seed=1)
    colours[:, 0] = 0
    expected = fusion_reference.hsi_to_rgb(*fusion_reference.rgb_to_hsi(colours.numpy())[:2], intensity.numpy())
    np.testing.assert_allclose(replace_intensity(colours, intensity), expected, atol=1e-5)


def test_replace_luma_preserves_hue_and_gamut():
    colours, target_luma = create_random_tensor(3, 60, 60), (3 * create_random_tensor(60, 60, seed=1) - 1).clamp(0, 1)
    actual = replace_luma(colours, target_luma)
    assert actual.min() > -1e-6 and actual.max() < 1 + 1e-6
    hue_errors = fusion_metrics.compute_hue_errors(*(255 * rgb.movedim(0, -1).numpy() for rgb in (actual, colours)))
    assert hue_errors.max() < 0.01
    in_gamut = (target_luma - 0.5).abs() < 0.1
    torch.testing.assert_close(compute_luma(actual)[in_gamut], target_luma[in_gamut])
    # Rounding error in a grey input must not be treated as chroma.
    torch.testing.assert_close(replace_luma(colours[:1].expand(3, -1, -1), target_luma)[1], target_luma)


@pytest.mark.parametrize("rule", [fuse_gradients, fuse_shearlets])
def test_fusion_rule_is_idempotent(rule):
    plane = create_smooth_tensor(33, 41)
    torch.testing.assert_close(rule(plane, plane[None])[0], plane, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("rule", "gain"), [(fuse_gradients, 1), (fuse_overlay, 0.6)])
def test_fusion_rule_returns_anatomy_at_zero_uptake(rule, gain):
    plane = create_smooth_tensor(33, 41)
    torch.testing.assert_close(rule(plane, torch.zeros(3, 33, 41)), gain * plane.expand(3, -1, -1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("rule", FUSION_RULES)
def test_fusion_rule_preserves_black_slices(rule):
    assert not convert_to_uint8(FUSION_RULES[rule](torch.zeros(8, 9), torch.zeros(3, 8, 9))).any()


def test_fuse_overlay_is_monotonic_in_uptake():
    blue_ramp = torch.zeros(3, 50, 20)
    blue_ramp[2] = torch.linspace(0, 1, 50)[:, None]
    assert fuse_overlay(torch.linspace(0, 1, 20), blue_ramp).amax(0).diff(dim=0).min() > -1e-6


def test_fuse_gradients_preserves_detail_in_high_uptake_without_halo():
    anatomy, colours = torch.zeros(64, 64), torch.zeros(3, 64, 64)
    anatomy[12:52, 12:52] = 0.3
    anatomy[26:38, 31:33] = 0.1
    colours[:, 16:48, 16:48] = torch.tensor([1, 0.6, 0])[:, None, None]
    fused = fuse_gradients(anatomy, colours)
    assert compute_luma(fused)[32, 29] - compute_luma(fused)[32, 31] == pytest.approx(0.2, abs=0.03)
    assert fusion_metrics.compute_peak_retention(convert_to_uint8(fused), convert_to_uint8(colours)) > 0.95
    assert not convert_to_uint8(fused)[:12].any()
