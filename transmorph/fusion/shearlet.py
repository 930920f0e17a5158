"""The non-subsampled shearlet transform of a plane. Its filters sum to one, so the inverse is the sum of the bands."""

import functools
from collections.abc import Iterator

import torch
from scipy.fft import next_fast_len
from torch import Tensor

_SHEAR_LEVELS = (2, 3, 3, 4)  # log2 of the number of directions, from the coarsest scale to the finest.
_MARGIN = 16  # Pixels of reflection padding at each border, against the FFT's wraparound.
_BATCH_PIXELS = 400_000  # Per batch of bands: enough to parallelize, and few enough to fit the CPU cache.


class ShearletTransform:
    """The shearlet bands of a batch of planes, computed lazily because all 37 would take 37 times the memory.

    Args:
        planes: (N, H, W).
    """

    def __init__(self, planes: Tensor) -> None:
        self._shape = planes.shape[-2:]
        rows, columns = (_create_reflection_indices(length, planes.device) for length in self._shape)
        self._padded_shape = len(rows), len(columns)
        self._spectrum = torch.fft.rfft2(planes[:, rows][:, :, columns])[:, None]
        self._lowpass_filter = _create_frequency_partition(*self._padded_shape, planes.device)[0]

    def compute_lowpass(self) -> Tensor:
        """Return the low-pass band (N, H, W)."""
        return self._apply_filters(self._lowpass_filter[None])[:, 0]

    def iter_highpass_bands(self) -> Iterator[Tensor]:
        """Yield the directional bands from coarse to fine, in batches (N, bands, H, W)."""
        batch_size = max(_BATCH_PIXELS // (self._padded_shape[0] * self._padded_shape[1]), 1)
        create_filters = _create_cached_filters if batch_size > 1 else _create_filters
        for scale, shear_level in enumerate(_SHEAR_LEVELS):
            for start in range(0, 2**shear_level, batch_size):
                stop = min(start + batch_size, 2**shear_level)
                yield self._apply_filters(create_filters(self._padded_shape, self._spectrum.device, scale, start, stop))

    def _apply_filters(self, filters: Tensor) -> Tensor:
        height, width = self._shape
        bands = torch.fft.irfft2(self._spectrum * filters, self._padded_shape)
        return bands[..., _MARGIN : _MARGIN + height, _MARGIN : _MARGIN + width]


def _create_reflection_indices(length: int, device: torch.device) -> Tensor:
    """Return the indices that pad an axis symmetrically to a fast FFT length."""
    index = (torch.arange(next_fast_len(length + 2 * _MARGIN, real=True), device=device) - _MARGIN) % (2 * length)
    return torch.minimum(index, 2 * length - 1 - index)


@functools.lru_cache(maxsize=1)
def _create_frequency_partition(height: int, width: int, device: torch.device) -> tuple[Tensor, list[Tensor], Tensor]:
    """Return the low-pass filter, each scale's band-pass filter, and each frequency (u, v)'s direction in [0, 1]."""
    v, u = torch.fft.fftfreq(height, device=device)[:, None], torch.fft.rfftfreq(width, device=device)[None]
    # The à trous pyramid: a B3 spline whose tap spacing doubles at each scale.
    lowpass = torch.ones(height, u.shape[1], device=device)
    bandpass_filters: list[Tensor] = []
    for level in range(len(_SHEAR_LEVELS)):
        next_lowpass = lowpass * (torch.cos(torch.pi * 2**level * u) * torch.cos(torch.pi * 2**level * v)) ** 4
        lowpass, bandpass_filters = next_lowpass, [lowpass - next_lowpass, *bandpass_filters]
    # Shears are uniform in v / u in the horizontal cone and in u / v in the vertical one, not in angle.
    shear = torch.where(v.abs() <= u, v / u, 2 - u / v).nan_to_num()
    return lowpass, bandpass_filters, (shear + 1) / 4


def _create_filters(shape: tuple[int, int], device: torch.device, scale: int, start: int, stop: int) -> Tensor:
    """Return one scale's filters for the directions `start` to `stop`: Meyer windows in the angular distance x."""
    _, bandpass_filters, direction = _create_frequency_partition(*shape, device)
    direction_count = 2 ** _SHEAR_LEVELS[scale]
    centres = torch.arange(start, stop, device=device)[:, None, None] + 0.5
    x = (
        ((direction * direction_count - centres + direction_count / 2) % direction_count - direction_count / 2)
        .abs()
        .clamp(max=1)
    )
    window = torch.cos(torch.pi / 2 * x**4 * (35 - 84 * x + 70 * x**2 - 20 * x**3)) ** 2
    return (bandpass_filters[scale] * window).to(torch.complex64)


_create_cached_filters = functools.lru_cache(maxsize=sum(2**shear_level for shear_level in _SHEAR_LEVELS))(
    _create_filters
)
