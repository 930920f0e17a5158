"""The scores of `evaluate` against MONAI's. `make test-monai` runs these in an environment that has it."""

import numpy as np
import pytest
import torch
from monai import metrics
from scipy.ndimage import gaussian_filter

import transmorph as tm

SHAPE, SPACING = (26, 30, 22), (1.2, 0.8, 2.5)
AFFINE = np.array([[0, 0.8, 0, 5], [-1.2, 0, 0, 9], [0, 0, 2.5, -20], [0, 0, 0, 1]])


def create_smooth_noise(seed, shape):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return (values / values.std()).astype(np.float32)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("ndim", [2, 3])
def test_scores_match_monai(ndim):
    shape, spacing = SHAPE[:ndim], SPACING[:ndim]
    fixed = 500 + 100 * create_smooth_noise(0, shape)
    moving = fixed + 40 * create_smooth_noise(1, shape)
    labels = [np.digitize((values - 500) / 100, (-0.5, 0.3, 1.2)).astype(np.uint8) for values in (fixed, moving)]
    arrays = {"fixed": fixed, "moving": moving, "fixed_labels": labels[0], "moving_labels": labels[1]}
    actual = tm.evaluate(**{name: tm.Image.from_array(array, AFFINE) for name, array in arrays.items()})
    target, prediction = (torch.from_numpy(np.stack([ids == label for label in range(4)]))[None] for ids in labels)
    for name, expected in {
        "dice": metrics.compute_dice(prediction, target, include_background=False),
        "hd95_mm": metrics.compute_hausdorff_distance(prediction, target, percentile=95, spacing=spacing),
        "mean_surface_mm": metrics.compute_average_surface_distance(
            prediction, target, symmetric=True, spacing=spacing
        ),
    }.items():
        np.testing.assert_allclose([actual["labels"][label][name] for label in (1, 2, 3)], expected[0], rtol=1e-5)
        assert actual[name] == pytest.approx(expected.mean().item(), rel=1e-5)
    target, prediction = torch.from_numpy(fixed)[None, None], torch.from_numpy(moving)[None, None]
    data_range = float(np.ptp(fixed))
    assert actual["psnr_db"] == pytest.approx(metrics.PSNRMetric(data_range)(prediction, target).item(), abs=1e-3)
    assert actual["ssim"] == pytest.approx(metrics.SSIMMetric(ndim, data_range)(prediction, target).item(), abs=1e-4)
