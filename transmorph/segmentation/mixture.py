"""Gaussian mixture models of colours, initialized by binary-tree splitting and refined by EM."""

from dataclasses import dataclass
from typing import Self

import numpy as np

Array = np.ndarray
_CHUNK_SIZE = 8192  # Colours per chunk, so that the moments fit the CPU cache.
_MIN_VARIANCE = 0.008**2  # Added to every variance, so that a constant region gives no singular component.
_SAMPLES_PER_COMPONENT = 20


@dataclass(frozen=True)
class GaussianMixture:
    """A mixture of K Gaussians over C channels.

    Attributes:
        weights: (K,), summing to 1.
        means: (K, C).
        covariances: (K, C, C).
    """

    weights: Array
    means: Array
    covariances: Array

    @classmethod
    def fit(cls, colors: Array, max_components: int = 5, iterations: int = 2) -> Self:
        """Fit a mixture by expectation maximization.

        Args:
            colors: (C, N) samples.
            max_components: the maximum of K.
            iterations: the number of EM iterations.

        Returns:
            The fitted mixture.
        """
        colors = colors.astype(np.float64)
        labels = cluster_by_bisection(colors, min(max_components, 1 + colors.shape[1] // _SAMPLES_PER_COMPONENT))
        moments = _compute_moments(colors)
        mixture = cls._from_responsibilities(moments, labels == np.arange(labels.max() + 1)[:, None], len(colors))
        for _ in range(iterations):
            log_densities = mixture._compute_coefficients() @ moments
            densities = np.exp(log_densities - log_densities.max(0))
            mixture = cls._from_responsibilities(moments, densities / densities.sum(0), len(colors))
        return mixture

    def compute_log_density(self, colors: Array) -> Array:
        """Evaluate the natural logarithm of the mixture's density.

        Args:
            colors: (C, N).

        Returns:
            (N,) float32.
        """
        output, coefficients = np.empty(colors.shape[1], np.float32), self._compute_coefficients()
        for start in range(0, len(output), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            log_densities = (coefficients @ _compute_moments(colors[:, chunk])).astype(np.float32)
            maximum = log_densities.max(0)
            log_densities -= maximum
            output[chunk] = maximum + np.log(np.exp(log_densities.clip(min=-30)).sum(0))
        return output

    def _compute_coefficients(self) -> Array:
        """Return the matrix that maps the output of `_compute_moments` to each component's weighted log density."""
        precisions = np.linalg.inv(self.covariances)
        linear = np.einsum("kij,kj->ki", precisions, self.means)
        log_determinants = np.linalg.slogdet(2 * np.pi * self.covariances)[1]
        constant = np.log(self.weights) - 0.5 * (log_determinants + (linear * self.means).sum(1))
        return np.hstack((constant[:, None], linear, -0.5 * precisions.reshape(len(linear), -1)))

    @classmethod
    def _from_responsibilities(cls, moments: Array, responsibilities: Array, channels: int) -> Self:
        """Run the M step, dropping empty components."""
        sums = responsibilities @ moments.T
        sums = sums[sums[:, 0] > 1e-3]
        means, second_moments = sums[:, 1 : 1 + channels] / sums[:, :1], sums[:, 1 + channels :] / sums[:, :1]
        covariances = second_moments.reshape(-1, channels, channels) - means[:, :, None] * means[:, None]
        return cls(sums[:, 0] / sums[:, 0].sum(), means, covariances + _MIN_VARIANCE * np.eye(channels))


def cluster_by_bisection(points: Array, max_clusters: int) -> Array:
    """Cluster by repeatedly splitting the leaf of largest variance along its principal axis (Orchard and Bouman).

    Args:
        points: (C, N).
        max_clusters: the maximum number of leaves.

    Returns:
        (N,) cluster labels from 0.
    """

    def create_leaf(indices: Array) -> tuple[float, Array, Array]:
        centered = points.take(indices, axis=1)
        centered -= centered.mean(1, keepdims=True)
        variances, axes = np.linalg.eigh(centered @ centered.T / len(indices))
        is_positive = axes[:, -1] @ centered > 0
        return (variances[-1] if 0 < np.count_nonzero(is_positive) < len(indices) else 0.0), indices, is_positive

    leaves = [create_leaf(np.arange(points.shape[1]))]
    while len(leaves) < max_clusters and leaves[-1][0] > 1e-12:
        _, indices, is_positive = leaves.pop()
        leaves += [create_leaf(indices[is_positive]), create_leaf(indices[~is_positive])]
        leaves.sort(key=lambda leaf: leaf[0])
    labels = np.empty(points.shape[1], np.intp)
    for label, (_, indices, _) in enumerate(leaves):
        labels[indices] = label
    return labels


def _compute_moments(colors: Array) -> Array:
    """Return (1 + C + C², N): the constant 1, the channels, and their pairwise products."""
    channels = len(colors)
    moments = np.empty((1 + channels + channels**2, colors.shape[1]))
    moments[0], moments[1 : 1 + channels] = 1, colors
    linear = moments[1 : 1 + channels]
    np.multiply(linear[:, None], linear, out=moments[1 + channels :].reshape(channels, channels, -1))
    return moments
