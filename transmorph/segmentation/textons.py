"""Texture classification: a filter bank, Fisher feature selection, k-means textons and their local histograms."""

import numpy as np

from transmorph.segmentation.input import SegmentationInput
from transmorph.segmentation.mixture import cluster_by_bisection
from transmorph.segmentation.sampling import resize_volume, sample_indices, sample_voxels

Array = np.ndarray
_FILTER_SIGMAS = (0.7, 1.5, 3.0)  # In units of the minimum spacing.
_FEATURE_COUNT, _TEXTON_COUNT = 8, 16
_MAX_SAMPLES = 1500
_HISTOGRAM_SIGMA = 1.5  # In coarse voxels.


def compute_texture_features(image: SegmentationInput, coarse_image: SegmentationInput) -> Array:
    """Compute the channels, their smoothed values, and gradient and band-pass magnitudes at three scales.

    Args:
        image: the normalized image to filter.
        coarse_image: its downsampled copy with N voxels, on which the responses are pooled.

    Returns:
        (F, N) features with zero mean and unit variance.
    """
    axes, magnitudes = image.grid.axes, []
    brightness = previous = image.values.mean(0, keepdims=True)
    for sigma in _FILTER_SIGMAS:
        smoothed = image.smooth_volume(brightness, sigma)
        responses = [np.gradient(smoothed[0], axis=axis) / np.float32(image.relative_spacing[axis]) for axis in axes]
        if len(axes) == 2:
            responses += [responses[0] + responses[1], responses[0] - responses[1]]
        responses.append((previous - smoothed)[0])
        magnitudes += [resize_volume(np.abs(response), coarse_image.shape) for response in responses]
        previous = smoothed
    # The square root stabilizes the variance, since a magnitude's standard deviation is proportional to its mean.
    pooled = np.sqrt(coarse_image.smooth_volume(np.stack(magnitudes), sigma=1.0))
    features = np.concatenate([coarse_image.values, coarse_image.smooth_volume(coarse_image.values, sigma=1.5), pooled])
    features = features.reshape(len(features), -1)
    return (features - features.mean(1, keepdims=True)) / (features.std(1, keepdims=True) + 1e-4)


def compute_fisher_scores(first_samples: Array, second_samples: Array) -> Array:
    """Compute each feature's squared difference of class means over the sum of the class variances.

    Args:
        first_samples: (F, N) samples of one class.
        second_samples: (F, M) samples of the other.

    Returns:
        (F,) scores.
    """
    return (first_samples.mean(1) - second_samples.mean(1)) ** 2 / (first_samples.var(1) + second_samples.var(1) + 0.01)


def compute_texture_log_odds(image: SegmentationInput, features: Array, foreground: Array, background: Array) -> Array:
    """Classify each voxel by its local histogram of textons, clustered from the most discriminative features.

    Args:
        image: the coarse image, with N voxels.
        features: (F, N) from `compute_texture_features`.
        foreground: (I, J, K) the foreground sample.
        background: (I, J, K) the background sample.

    Returns:
        (I, J, K) the Bhattacharyya distance to the background's histogram minus that to the foreground's.
    """
    masks = foreground, background
    samples = [
        features[:, indices[sample_indices(len(indices), _MAX_SAMPLES)]] for indices in map(np.flatnonzero, masks)
    ]
    selected = np.argsort(-compute_fisher_scores(*samples))[:_FEATURE_COUNT]
    # Unlabelled voxels are included, so that a texture without seeds gets a separate texton.
    points = np.hstack([*samples, sample_voxels(features, _MAX_SAMPLES)])[selected]
    labels = cluster_by_bisection(points, _TEXTON_COUNT)
    for _ in range(4):
        memberships = (labels == np.unique(labels)[:, None]).astype(np.float32)
        centers = memberships @ points.T / memberships.sum(1, keepdims=True)
        labels = _assign_clusters(centers, points)
    one_hot = _assign_clusters(centers, features[selected]) == np.arange(len(centers))[:, None]
    histograms = image.smooth_volume(one_hot.reshape(-1, *image.shape), _HISTOGRAM_SIGMA).reshape(len(centers), -1)
    class_histograms = np.array([histograms @ (mask.ravel() / np.float32(mask.sum())) for mask in masks], np.float32)
    to_foreground, to_background = -np.log(np.sqrt(class_histograms) @ np.sqrt(histograms) + 0.05)
    return (to_background - to_foreground).reshape(image.shape)


def _assign_clusters(centers: Array, points: Array) -> Array:
    """Return the index of the nearest of `centers` (K, F) for each of `points` (F, N)."""
    return (points.T @ centers.T - 0.5 * (centers**2).sum(1)).argmax(1)
