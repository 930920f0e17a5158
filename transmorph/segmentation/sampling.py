"""Resizing and deterministic subsampling of NumPy volumes."""

import functools

import numpy as np
import torch

from transmorph.ops.resize import resize_antialiased

Array = np.ndarray
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


def resize_volume(volume: Array, shape: tuple[int, ...]) -> Array:
    """Resize a volume with antialiasing, preserving its field of view.

    Args:
        volume: (I, J, K) or (C, I, J, K).
        shape: the output's three spatial dimensions.

    Returns:
        float32 `shape` or (C, *shape).
    """
    tensor = torch.from_numpy(np.asarray(volume, np.float32)).reshape(1, -1, *volume.shape[-3:])
    return resize_antialiased(tensor, shape).reshape(*volume.shape[:-3], *shape).numpy()


@functools.lru_cache(8)
def sample_indices(total_count: int, max_samples: int) -> Array:
    """Sample indices from a low-discrepancy sequence, which does not alias with the image rows.

    Args:
        total_count: the length of the indexed array.
        max_samples: the maximum number of indices.

    Returns:
        Sorted indices (N,). The array is cached and must not be modified.
    """
    if total_count <= max_samples:
        return np.arange(total_count)
    return np.sort((np.arange(max_samples) * _INVERSE_GOLDEN_RATIO % 1 * total_count).astype(int))


def sample_voxels(values: Array, max_samples: int) -> Array:
    """Subsample the voxels of a multichannel array.

    Args:
        values: (C, ...).
        max_samples: the maximum number of voxels.

    Returns:
        (C, N) values.
    """
    flat_values = values.reshape(len(values), -1)
    return flat_values[:, sample_indices(flat_values.shape[1], max_samples)]
