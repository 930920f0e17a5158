import numpy as np
import pytest

from transmorph.segmentation.mean_shift import apply_mean_shift


def apply_reference_mean_shift(values, radii, range_radius, max_iterations, tolerance):
    positions, colors = np.argwhere(np.ones(values.shape[1:])), values.reshape(len(values), -1).T.astype(float)
    modes = []
    for position, color in zip(positions, colors, strict=True):
        for _ in range(max_iterations):
            in_window = (((positions - position) / np.maximum(radii, 0.5)) ** 2).sum(1) <= 1
            in_window &= np.linalg.norm(colors - color, axis=1) <= range_radius
            if not in_window.any():
                break
            previous_position, previous_color = position, color
            position, color = np.floor(positions[in_window].mean(0) + 0.5), colors[in_window].mean(0)
            if (position == previous_position).all() and np.linalg.norm(
                color - previous_color
            ) <= tolerance * range_radius:
                break
        modes.append(color)
    return np.transpose(modes).reshape(values.shape)


@pytest.mark.parametrize(
    ("shape", "radii"),
    [
        ((1, 1, 17, 21), (3, 3, 3)),
        ((3, 1, 14, 19), (4, 4, 2.5)),
        ((2, 6, 7, 9), (1, 2, 2.5)),
        ((1, 5, 4, 3), (0.4, 6, 6)),
        ((3, 1, 9, 31), (0, 2, 12.5)),
        ((1, 6, 7, 1), (2, 2, 2)),
    ],
)
def test_apply_mean_shift_matches_reference(shape, radii):
    values = np.random.default_rng(0).random(shape, np.float32)
    expected = apply_reference_mean_shift(values, radii, range_radius=0.4, max_iterations=5, tolerance=0.05)
    np.testing.assert_allclose(apply_mean_shift(values, radii, range_radius=0.4), expected, atol=1e-5)


def test_apply_mean_shift_removes_noise_and_preserves_edge():
    clean = np.zeros((1, 1, 30, 40), np.float32)
    clean[..., 17:] = 1
    noisy = clean + np.random.default_rng(0).normal(0, 0.05, clean.shape)
    assert np.abs(apply_mean_shift(noisy, (4, 4, 4), 0.3) - clean).max() < 0.04
