"""Gradient-domain fusion, the default rule.

Selecting coefficients band by band takes the components of one edge from different images, which distorts and weakens
it. Here one selection per pixel applies to every scale and direction, and a screened Poisson equation reconstructs the
image from the selected gradients.
"""

import numpy as np
import torch
from scipy import fft, ndimage
from torch import Tensor

from transmorph.fusion.colour import compute_luma, replace_luma

_SELECTION_SIGMA = 1.0  # In pixels: the Gaussian window within which gradient magnitudes are compared.
_SCREENING_LENGTH = 4.5  # In pixels: the selected gradients dominate at finer scales, the brighter image at coarser.


def fuse_gradients(anatomical: Tensor, functional: Tensor) -> Tensor:
    """Fuse two slices, taking the gradients of the one with stronger edges and the level of the brighter one.

    Args:
        anatomical: (H, W) in [0, 1]; a in the formulas.
        functional: (C, H, W) in [0, 1]; its luma is b in the formulas.

    Returns:
        (C, H, W) with the hues of `functional`.
    """
    a, b = anatomical.numpy(), compute_luma(functional).numpy()
    magnitude_difference = _compute_sobel_magnitude(a) - _compute_sobel_magnitude(b)
    selection = (ndimage.gaussian_filter(magnitude_difference, _SELECTION_SIGMA) >= 0).astype(np.float32)
    # Solve for the correction to b, whose target gradient is that of a - b where a is selected, and 0 elsewhere.
    difference = a - b
    rhs = np.maximum(difference, 0) / _SCREENING_LENGTH**2
    for rhs_view, values, weights in ((rhs, difference, selection), (rhs.T, difference.T, selection.T)):
        gradient = (values[1:] - values[:-1]) * (weights[1:] + weights[:-1]) / 2
        rhs_view[1:] += gradient
        rhs_view[:-1] -= gradient
    # The DCT diagonalizes the Laplacian.
    row_eigenvalues, column_eigenvalues = (
        2 - 2 * np.cos(np.linspace(0, np.pi, length, endpoint=False, dtype=np.float32)) for length in a.shape
    )
    fused = b + fft.idctn(fft.dctn(rhs) / (1 / _SCREENING_LENGTH**2 + row_eigenvalues[:, None] + column_eigenvalues))
    # Clipping between the minimum and the screen blend prevents halos and preserves black.
    return replace_luma(functional, torch.from_numpy(fused.clip(np.minimum(a, b), a + b - a * b)))


def _compute_sobel_magnitude(plane: np.ndarray) -> np.ndarray:
    # Sums of offset views take a fifth of the time of ndimage.sobel.
    padded = np.pad(plane, 1, "edge")
    dy, dx = padded[2:] - padded[:-2], padded[:, 2:] - padded[:, :-2]
    dy, dx = dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:], dx[:-2] + 2 * dx[1:-1] + dx[2:]
    return np.sqrt(dy**2 + dx**2)
