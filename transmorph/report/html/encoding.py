"""Encoding of volumes as text for the HTML report. `assets/decode.js` decodes them.

Voxels are serialized with the grid's first axis varying fastest, which is the layout of `Image.to_packed`.
"""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from PIL import Image as Pillow

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image

_LOOKUP_LENGTH = 2**14  # Entries of the table from values to codes.
_CHUNK_LENGTH = 2**16  # Values quantized at once, which fit in the CPU's cache.
_MAX_JPEG_HEIGHT = 4096  # Pixels. Every browser can draw an image of this size on a canvas.
_JPEG_BLOCK_SIZE = 8  # Pixels.
_MAX_FIELD_CODE = 32_000  # Fits in int16.


@dataclass(frozen=True)
class QuantizedVolume:
    """A volume of 8-bit codes.

    Attributes:
        codes: uint8 (channels, planes, rows, columns), in the layout of `Image.to_packed`.
        grid: the voxel grid.
        values: (256,), the value of each code, in ascending order.
    """

    codes: np.ndarray
    grid: Grid
    values: np.ndarray

    @classmethod
    def from_image(cls, image: Image, values: np.ndarray) -> "QuantizedVolume":
        """Replace each voxel by the code of the nearest value.

        Args:
            image: one or three channels. NaN becomes code 0.
            values: (256,), strictly ascending; they need not be evenly spaced.

        Returns:
            The codes on the image's grid.
        """
        volume = image.data.detach().cpu().numpy()
        low, high = float(values[0]), float(values[-1])
        lookup = np.interp(np.linspace(low, high, _LOOKUP_LENGTH), values, range(256)).round().astype(np.uint8)
        # The voxels are visited in their memory order, so that only the codes may need transposing.
        order = np.argsort(volume.strides)[::-1]
        voxels, codes = volume.transpose(order).ravel(), np.empty(volume.size, np.uint8)
        for start in range(0, len(voxels), _CHUNK_LENGTH):
            indices = voxels[start : start + _CHUNK_LENGTH].clip(low, high) - low
            indices *= (_LOOKUP_LENGTH - 1) / (high - low)
            indices[np.isnan(indices)] = 0
            lookup.take(indices.astype(np.int32), out=codes[start : start + _CHUNK_LENGTH], mode="clip")
        codes = codes.reshape(np.take(volume.shape, order)).transpose(np.argsort(order))
        return cls(Image(torch.from_numpy(codes), image.grid).to_packed()[0][0].numpy(), image.grid, values)

    def encode(self, quality: int) -> dict[str, Any]:
        """Encode the planes as JPEGs, in which they are stacked vertically.

        Args:
            quality: the JPEG quality, from 1 to 100.

        Returns:
            A `VolumeData` of `decode.js`.
        """
        channel_count, plane_count, row_count, _ = self.codes.shape
        # With this padding, no JPEG block spans two planes.
        padding = -row_count % _JPEG_BLOCK_SIZE
        step, jpegs = max(_MAX_JPEG_HEIGHT // (row_count + padding), 1), []
        for start in range(0, plane_count, step):
            planes = np.pad(self.codes[:, start : start + step], ((0, 0), (0, 0), (0, padding), (0, 0)), "edge")
            bands = [Pillow.fromarray(band.reshape(-1, band.shape[-1])) for band in planes]
            image, file = Pillow.merge("RGB", bands) if channel_count == 3 else bands[0], io.BytesIO()
            # No `optimize`: on noise it overflows the buffer that Pillow allocates.
            image.save(file, "JPEG", quality=quality, subsampling="4:4:4")
            jpegs.append(_encode_base64(file.getvalue()))
        return {
            "shape": self.grid.shape,
            "channelCount": channel_count,
            "rowCount": row_count,
            "paddedRowCount": row_count + padding,
            "values": [float(f"{value:.7g}") for value in self.values],
            "jpegs": jpegs,
        }


def encode_mask(mask: np.ndarray, grid: Grid) -> dict[str, Any]:
    """Compress a binary volume losslessly.

    Args:
        mask: bool, in the layout of `Image.to_packed`.
        grid: its grid.

    Returns:
        A `MaskData` of `decode.js`.
    """
    return {"shape": grid.shape, "bytes": _compress(np.packbits(mask, bitorder="little"))}


def encode_field(field: Image, step: float) -> dict[str, Any]:
    """Quantize a smooth vector field, and compress its differences losslessly.

    Args:
        field: three channels.
        step: the quantization step, in the field's units. It is raised if the vectors would overflow 16 bits.

    Returns:
        A `FieldData` of `decode.js`.
    """
    vectors = field.to_packed()[0].nan_to_num().cpu().numpy().ravel()
    step = max(step, float(max(vectors.max(), -vectors.min())) / _MAX_FIELD_CODE)
    codes = np.rint(vectors / np.float32(step)).astype("<i2")
    strides = [1, field.grid.shape[field.grid.axes[0]]]
    for stride in strides:
        codes[stride:] = codes[stride:] - codes[:-stride]
    # With the offset and the bytes grouped by significance, the high bytes are nearly constant.
    byte_planes = (codes + 128).reshape(-1, 1).view(np.uint8).T
    return {"shape": field.grid.shape, "step": step, "strides": strides, "bytes": _compress(byte_planes)}


def _compress(values: np.ndarray) -> str:
    return _encode_base64(isal_zlib.compress(values.tobytes()))


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")
