"""A second test of the matches that block matching finds, by the joint intensity distribution of the whole images.

Two modalities can show different boundaries, so gradient directions can prefer to match the brain in a PET with the
scalp in an MR. Such a match pairs intensities that rarely occur together elsewhere, whereas a true match does not.
"""

import numpy as np

_BIN_COUNT = 16  # At most 16, so that the index of a pair of bins fits in uint8.
_SMOOTHING_SIGMA_BINS = 0.6
_INDEPENDENT_FRACTION = 0.05  # Of the distribution. It bounds the penalty for a pair of intensities that never occurs.


class JointIntensityModel:
    """The pointwise mutual information (PMI) of two images' intensities under the assessed transform, on the host.

    Args:
        fixed: (I, J, K), the fixed intensities.
        moving: (T, I, J, K), the moving intensities under the assessed transform, and then under any others.
        weights: (T, I, J, K), the joint weight of both images under each transform.

    Attributes:
        correlation: Pearson's coefficient of the intensities under the assessed transform.
    """

    def __init__(self, fixed: np.ndarray, moving: np.ndarray, weights: np.ndarray) -> None:
        self._rows, self._columns, self._weights = _BIN_COUNT * _quantize(fixed), _quantize(moving), weights
        counts = np.bincount((self._rows + self._columns[0]).ravel(), weights[0].ravel(), _BIN_COUNT**2) + 1e-9
        bins = np.indices((_BIN_COUNT, _BIN_COUNT)).reshape(2, -1)
        covariance = np.cov(bins, aweights=counts, ddof=0)
        self.correlation = float(covariance[0, 1] / np.sqrt(covariance.diagonal().prod()))
        kernel = np.exp(-0.5 * ((bins[0] - bins[1]) / _SMOOTHING_SIGMA_BINS) ** 2).reshape(_BIN_COUNT, -1)
        kernel /= kernel.sum(0)
        joint = kernel @ counts.reshape(_BIN_COUNT, -1) @ kernel.T / counts.sum()
        self._pmi = np.log(joint / np.outer(joint.sum(1), joint.sum(0)) + _INDEPENDENT_FRACTION).ravel()

    def compute_pmi_gains(self, centres: np.ndarray, sigmas: np.ndarray, matches: np.ndarray) -> np.ndarray:
        """Compare each block's match with its present position.

        Args:
            centres: (N, 3), the blocks' voxel indices.
            sigmas: (3,), of their Gaussian window, in voxels.
            matches: (N, 4), the index of each match's transform, and its translation in voxels.

        Returns:
            (N,), the mean PMI at the match minus that at the present position, in nats.
        """
        shape = self._rows.shape
        # Per axis, a lattice of (N, samples) indices within 1.5 sigma, with at most 7 samples.
        steps = np.ceil(sigmas / 2).astype(int)
        radii = np.where(np.array(shape) > 1, (1.5 * sigmas / steps).round(), 0).astype(int)
        sources, targets, window = np.zeros((len(centres), 1), int), matches[:, :1], np.ones(1)
        for axis, length in enumerate(shape):
            offsets = steps[axis] * np.arange(-radii[axis], radii[axis] + 1)
            indices = (centres[:, axis, None] + offsets).clip(0, length - 1)
            shifted = (indices + matches[:, 1 + axis, None]).clip(0, length - 1)
            sources, targets = (
                (length * flat[:, :, None] + last[:, None]).reshape(len(centres), -1)
                for flat, last in ((sources, indices), (targets, shifted))
            )
            window = np.outer(window, np.exp(-0.5 * (offsets / sigmas[axis]) ** 2)).ravel()
        rows, columns, weights = self._rows.take(sources), self._columns, self._weights
        gains = self._pmi.take(rows + columns.take(targets)) - self._pmi.take(rows + columns.take(sources))
        return (gains * weights.take(sources) * weights.take(targets)) @ window / window.sum()


def _quantize(values: np.ndarray) -> np.ndarray:
    """Return the histogram bin of each value, as uint8."""
    scale = _BIN_COUNT / (np.ptp(values) + 1e-6)
    return np.minimum(((values - values.min()) * scale).astype(np.uint8), _BIN_COUNT - 1)
