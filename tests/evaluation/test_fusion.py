import numpy as np
import pytest
from scipy.signal import convolve2d
from skimage.measure import shannon_entropy
from sklearn.metrics import mutual_info_score

from transmorph import read_image
from transmorph.evaluation.fusion import compute_fusion_metrics
from transmorph.fusion.display import convert_to_grey
from transmorph.fusion.rules import get_slice_view


def test_fusion_statistics_match_skimage_and_sklearn():
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 128, (2, 3, 20, 30), np.uint8)
    fused = first + second
    scores = compute_fusion_metrics(fused, first, second)
    assert scores["EN"] == pytest.approx(shannon_entropy(fused, base=2))
    assert scores["STD"] == pytest.approx(fused.std())
    assert scores["MI"] == pytest.approx(
        sum(mutual_info_score(fused.ravel(), image.ravel()) for image in (first, second))
    )


def test_fusion_metrics_of_linear_ramp_match_closed_form():
    ramp = (200 - 3 * np.arange(20)[:, None] - 4 * np.arange(30)).astype(np.uint8)[None]
    scores = compute_fusion_metrics(ramp, ramp, ramp)
    assert (scores["SF"], scores["AVG"]) == pytest.approx((5, 5 / 2**0.5))
    assert scores["Qabf"] == pytest.approx(0.9994 / (1 + np.exp(-7.5)) * 0.9879 / (1 + np.exp(-4.4)))


def test_qabf_matches_formula():
    images = np.random.default_rng(1).integers(1, 4, (3, 14, 17), np.uint8)  # Few levels, so gx is often 0.
    sobel = np.outer((1, 2, 1), (1, 0, -1))
    gx, gy = (np.array([convolve2d(image, taps, "same") for image in images]) for taps in (-sobel, sobel.T))
    strength, angle = np.hypot(gx, gy), np.where(gx == 0, np.pi / 2, np.arctan(gy / np.where(gx == 0, 1, gx)))
    strength_ratio = np.minimum(strength[0], strength[1:]) / (np.maximum(strength[0], strength[1:]) + 1e-12)
    angle_similarity = 1 - np.abs(angle[0] - angle[1:]) / (np.pi / 2)
    preservation = (
        0.9994 / (1 + np.exp(-15 * (strength_ratio - 0.5))) * 0.9879 / (1 + np.exp(-22 * (angle_similarity - 0.8)))
    )
    assert compute_fusion_metrics(*images[:, None])["Qabf"] == pytest.approx(
        np.average(preservation, weights=strength[1:]), rel=1e-5
    )


def test_fusion_metrics_of_constant_images_are_zero():
    assert set(compute_fusion_metrics(*np.zeros((3, 1, 4, 5), np.uint8)).values()) == {0}


@pytest.mark.parametrize(("modality", "expected"), [("pet", 0.75), ("ct", 0.51)])
def test_qabf_of_mri_alone_matches_reference_value(shared, modality, expected):
    actual = []
    for path in (shared / "data" / "fusion" / f"{modality}_mri").glob("*_mri.png"):
        files = path, path.with_name(path.name.replace("mri", modality))
        mri, other = (get_slice_view(convert_to_grey(read_image(file)))[:, 0].numpy() for file in files)
        actual.append(compute_fusion_metrics(mri, mri, other)["Qabf"])
    assert np.mean(actual) == pytest.approx(expected, abs=0.005)
