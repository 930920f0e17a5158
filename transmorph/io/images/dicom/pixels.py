"""The decoding of DICOM pixel data."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels.utils import get_expected_length

from transmorph.errors import InputError
from transmorph.io.errors import wrap_read_errors
from transmorph.io.simpleitk import capture_simpleitk_errors

_DIMENSION_TAGS = ("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PlanarConfiguration")
_ENCODING_TAGS = ("PhotometricInterpretation", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
PIXEL_DATA_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """Suppress pydicom's warnings about non-conformant values: they quote the value, even a patient's name."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def has_palette(header: Any) -> bool:
    """Return whether the values index colours. The palette of a segmentation only visualizes its segment numbers."""
    return header.get("PhotometricInterpretation") == "PALETTE COLOR" and "SegmentationType" not in header


def decode_pixels(file: Path) -> np.ndarray:
    """Decode the values, (frames, rows, columns) or (frames, rows, columns, 3), without the linear rescaling."""
    with wrap_read_errors(file, "DICOM"), suppress_pydicom_warnings():
        dataset = pydicom.dcmread(file, force=True)
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
        pixel_data = next(filter(None, map(dataset.get, PIXEL_DATA_TAGS)), None)
        if not pixel_data or (not syntax.is_compressed and len(pixel_data) < get_expected_length(dataset)):
            raise InputError("the pixel data is shorter than the header says. Copy or export the file again.")
        is_native = not syntax.is_compressed or syntax == pydicom.uid.RLELossless
        values = dataset.pixel_array if is_native else _decompress_pixels(dataset)
        if has_palette(dataset):
            values = pydicom.pixels.apply_color_lut(values, dataset)
        elif dataset.SamplesPerPixel == 1:
            values = _convert_greyscale(values, dataset)
        colour_shape = (3,) if dataset.SamplesPerPixel == 3 or has_palette(dataset) else ()
        return values.reshape(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns, *colour_shape)


def _convert_greyscale(values: np.ndarray, dataset: Any) -> np.ndarray:
    """Apply any Modality LUT, and invert MONOCHROME1 within the range of its bit depth, as ITK does."""
    bit_depth = dataset.get("BitsStored")
    if dataset.get("ModalityLUTSequence"):
        table = dataset.ModalityLUTSequence[0]
        entry_count, first_value, bit_depth = table.LUTDescriptor
        # pydicom derives the dtype from the depth, and radiographs also declare 10 to 15 bits.
        table.LUTDescriptor = [entry_count, first_value, 16]
        values = pydicom.pixels.apply_modality_lut(values.astype(np.int32), dataset)
    if dataset.PhotometricInterpretation != "MONOCHROME1":
        return values
    return (-1 if values.dtype.kind == "i" else 2**bit_depth - 1) - values


def _decompress_pixels(dataset: Any) -> np.ndarray:
    """Decode with SimpleITK's GDCM. It receives only the pixel tags, so that it does not rescale or invert values."""
    tags = (*_DIMENSION_TAGS, *_ENCODING_TAGS, "PixelData")
    pixel_dataset = pydicom.Dataset({dataset[tag].tag: dataset[tag] for tag in tags if tag in dataset})
    if dataset.SamplesPerPixel == 1:
        pixel_dataset.PhotometricInterpretation = "MONOCHROME2"
    pixel_dataset.SOPClassUID, pixel_dataset.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    pixel_dataset.file_meta = pydicom.dataset.FileMetaDataset()
    pixel_dataset.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as directory, capture_simpleitk_errors() as sitk:
        pixel_dataset.save_as(f"{directory}/pixels.dcm", enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(f"{directory}/pixels.dcm", imageIO="GDCMImageIO"))
