"""Image fusion metrics, defined as in CDDFuse so that they are comparable with published values."""

import numpy as np
from scipy import ndimage, special


def compute_fusion_metrics(fused: np.ndarray, source_a: np.ndarray, source_b: np.ndarray) -> dict[str, float]:
    """Compute the fusion metrics, pooling the pixels of all slices.

    Args:
        fused: uint8 grey values, (slices, rows, columns).
        source_a: the first source image, with the same type and shape.
        source_b: the second source image.

    Returns:
        Entropy (EN), standard deviation (STD), average gradient (AVG), mutual information (MI), edge preservation
        (Qabf) and spatial frequency (SF).
    """
    joint, sums = np.zeros((2, 256, 256)), np.zeros(4)
    for planes in zip(fused, source_a, source_b, strict=True):
        for counts, source in zip(joint, planes[1:], strict=True):
            counts += np.bincount((256 * planes[0].astype(int) + source).ravel(), minlength=256**2).reshape(256, 256)
        plane, *sources = (values.astype(np.float32, order="C") for values in planes)
        gradient_y, gradient_x = np.gradient(plane)
        squared_frequency = sum(np.mean(np.diff(plane, axis=axis) ** 2) for axis in (0, 1))
        sums[:2] += np.sqrt((gradient_y**2 + gradient_x**2) / 2).mean(), squared_frequency
        sums[2:] += _compute_edge_preservation(plane, sources)
    joint /= fused.size
    levels, probabilities = np.arange(256), joint[0].sum(1)
    entropy = _compute_entropy(probabilities)
    return {
        "EN": entropy / float(np.log(2)),
        "STD": float(np.sqrt(probabilities @ (levels - probabilities @ levels) ** 2)),
        "AVG": float(sums[0] / len(fused)),
        "MI": sum(entropy + _compute_entropy(histogram.sum(0)) - _compute_entropy(histogram) for histogram in joint),
        "Qabf": float(sums[2] / sums[3]) if sums[3] else 0.0,
        "SF": float(np.sqrt(sums[1] / len(fused))),
    }


def _compute_entropy(probabilities: np.ndarray) -> float:
    return float(special.entr(probabilities[probabilities > 0]).sum())


def _compute_edge_preservation(fused: np.ndarray, sources: list[np.ndarray]) -> tuple[float, float]:
    """Return the numerator and denominator of Xydeas and Petrovic's Qabf: preserved and total edge strength."""
    strength, angle = _compute_sobel_edges(fused)
    preserved = total = 0.0
    for source_strength, source_angle in map(_compute_sobel_edges, sources):
        ratio = np.minimum(strength, source_strength) / np.maximum(strength, source_strength).clip(min=1)
        angle_similarity = 1 - np.abs(angle - source_angle) / (np.pi / 2)
        quality = 0.9994 / (1 + np.exp(-15 * (ratio - 0.5))) * 0.9879 / (1 + np.exp(-22 * (angle_similarity - 0.8)))
        preserved, total = preserved + float((quality * source_strength).sum()), total + float(source_strength.sum())
    return preserved, total


def _compute_sobel_edges(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Qabf does not wrap angles, so it depends on the sign of sobel_x and on the angle chosen where sobel_x is 0.
    sobel_x, sobel_y = -ndimage.sobel(plane, 1, mode="constant"), ndimage.sobel(plane, 0, mode="constant")
    tangent = np.divide(sobel_y, sobel_x, out=np.full_like(sobel_x, np.inf), where=sobel_x != 0)
    return np.sqrt(sobel_x**2 + sobel_y**2), np.arctan(tangent)
