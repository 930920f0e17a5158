"""Elastic and fluid regularization of a vector field: the Navier-Lamé equation, solved by FFT."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class NavierFilter:
    """Solves (1 - a (laplacian + b grad div))^order v = f, with a replicated border and orthogonal axes.

    Args:
        shape: (I, J, K) of the field.
        spacing: (3,), in mm.
        sigma_mm: the standard deviation of the equivalent smoothing kernel for shear; a = sigma_mm² / (2 order).
        device: the device of the fields.
        poisson_ratio: sets b = 1 / (1 - 2 poisson_ratio). Compression is penalized 1 + b times as much as shear.
        order: the power of the operator.
    """

    def __init__(
        self,
        shape: Sequence[int],
        spacing: np.ndarray,
        sigma_mm: float,
        device: torch.device,
        poisson_ratio: float = 0.25,
        order: int = 1,
    ) -> None:
        from scipy.fft import next_fast_len

        self.fft_shape: list[int] = []
        self.padding: list[int] = []
        self.crop: list[slice] = []
        for length, step_mm in zip(shape, spacing, strict=True):
            margin = int(np.ceil(4 * sigma_mm / step_mm)) * (length > 1)
            self.fft_shape.append(next_fast_len(length + 2 * margin, real=True))
            self.padding[:0] = margin, self.fft_shape[-1] - length - margin
            self.crop.append(slice(margin, margin + length))
        frequencies = *map(np.fft.fftfreq, self.fft_shape[:2]), np.fft.rfftfreq(self.fft_shape[2])
        omega = 2 * np.pi * np.array(np.meshgrid(*frequencies, indexing="ij"))
        spacing = np.reshape(spacing, (3, 1, 1, 1))
        # The frequency responses of the second and the central difference.
        laplacian, gradient = ((2 - 2 * np.cos(omega)) / spacing**2).sum(0), np.sin(omega) / spacing
        a, b, squared_norm = sigma_mm**2 / (2 * order), 1 / (1 - 2 * poisson_ratio), (gradient**2).sum(0)
        transverse_gain = (1 + a * laplacian) ** -order
        longitudinal_gain = (1 + a * (laplacian + b * squared_norm)) ** -order
        correction = (longitudinal_gain - transverse_gain) / np.maximum(squared_norm, 1e-12)
        self.transverse_gain, self.divergence_weights, self.gradient_weights = (
            torch.tensor(weights, dtype=torch.float32, device=device)
            for weights in (transverse_gain, gradient * spacing, correction * gradient / spacing)
        )

    def __call__(self, vectors: Tensor) -> Tensor:
        """Filter a vector field.

        Args:
            vectors: f, (1, 3, I, J, K), in voxels.

        Returns:
            v, of the same shape and units.
        """
        spectrum = torch.fft.rfftn(functional.pad(vectors, self.padding, mode="replicate"), dim=(2, 3, 4))
        divergence = (self.divergence_weights * spectrum).sum(1, keepdim=True)
        spectrum = self.transverse_gain * spectrum + self.gradient_weights * divergence
        return torch.fft.irfftn(spectrum, self.fft_shape, dim=(2, 3, 4))[..., *self.crop].contiguous()
