"""A damaged image or surface file gives the values of the intact file or an `InputError`, never other values."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pytest

from tests.helpers.dicom import write_dicom
from transmorph.errors import InputError, InputWarning
from transmorph.io.images import read_image
from transmorph.io.surfaces import open_surface

NRRD_START = b"NRRD0004\ntype: ushort\nendian: big\nencoding: raw\n"
FACET = b"facet normal 0 0 1\nouter loop\nvertex 1 2 3\nvertex 4.5 2 3\nvertex 1 -6 %d\nendloop\nendfacet\n"
TEXT_FILES = {
    "directions.nrrd": NRRD_START + b"dimension: 4\nsizes: 2 3 2 2\nspace: right-anterior-superior\n"
    b"space directions: none (0,2,0) (3,0,0) (0,0,4.5)\nkinds: list domain domain domain\n"
    b'space units: "cm" "cm" "cm"\nspace origin: (1,2,3)\n',
    "extents.nrrd": NRRD_START + b"dimension: 3\nsizes: 2 3 4\nspacings: 2 3 4.5\naxis mins: 10 20 30\n"
    b"centers: node cell node\nkinds: space space space\n",
    "text.stl": b"solid a\n" + b"".join(FACET % index for index in range(4)) + b"endsolid a\n",
}


def damage_text(text, generator):
    """Apply one random edit that leaves no valid file with another meaning, as a changed digit would."""
    word = generator.choice(list(re.finditer(rb"\S+", text)))
    start, end, index = word.start(), word.end(), generator.integers(word.start(), word.end())
    line = generator.choice(list(re.finditer(rb".*\n", text)))
    edits = (
        text[:index] + b"@" + text[index + 1 :],
        text[:start] + text[end:],
        text[:end] + b" " + text[start:],
        text[:start] + word[0].swapcase() + text[end:],
        text[: line.end()] + text[line.start() :],
        text[:index],
    )
    return edits[generator.integers(len(edits))]


def read_values(path):
    if path.suffix == ".stl":
        return open_surface(path).points.tolist()
    image = read_image(path)
    return image.numpy().tolist(), image.grid.affine.tolist()


@pytest.mark.parametrize("name", TEXT_FILES)
def test_damaged_text_gives_same_values_or_input_error(tmp_path, name):
    warnings.simplefilter("ignore", InputWarning)
    path, generator = tmp_path / name, np.random.default_rng(0)
    data = b"\n" + bytes(range(48)) if path.suffix == ".nrrd" else b""
    path.write_bytes(TEXT_FILES[name] + data)
    expected = read_values(path)
    for _ in range(400):
        path.write_bytes((text := damage_text(TEXT_FILES[name], generator)) + data)
        with suppress(InputError):
            assert read_values(path) == expected, text


def test_truncated_dicom_slice_gives_same_values_or_input_error(tmp_path):
    generator = np.random.default_rng(0)
    for index in range(3):
        pixels = generator.integers(0, 999, (5, 7)).astype(np.uint16)
        write_dicom(tmp_path / f"IM{index}", pixels, ImagePositionPatient=[-4 * index, 3 * index, 0], RescaleSlope=2)
    expected, content = read_values(tmp_path), (tmp_path / "IM2").read_bytes()
    for length in generator.choice(len(content), 80, replace=False):
        (tmp_path / "IM2").write_bytes(content[:length])
        with suppress(InputError):
            assert read_values(tmp_path) == expected, length
