import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from transmorph.geometry.image import Image
from transmorph.io.images import read_image
from transmorph.preprocessing.label_detection import is_label_map

SHAPE = (40, 46, 34)
INDEX = np.indices(SHAPE)


def create_voronoi_labels(count):
    seeds = np.random.default_rng(0).uniform(0, SHAPE, (count, 3))
    return KDTree(seeds).query(np.moveaxis(INDEX, 0, -1))[1]


def create_quantized_noise(sigma, levels):
    values = gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), sigma)
    return np.rint((values - values.min()) / np.ptp(values) * (levels - 1)).astype(np.uint8)


def upsample_nearest(values, factor):
    return values.repeat(factor, 0).repeat(factor, 1).repeat(factor, 2)


def create_isolated_voxels(dtype, *values):
    volume = np.zeros(SHAPE, dtype)
    for index, value in enumerate(values):
        volume[5 + 4 * index, 9, 3 + 5 * index] = value
    return volume


LABELS = {
    "parcels": lambda: create_voronoi_labels(200).astype(np.int16),
    "parcels as floats": lambda: create_voronoi_labels(30).astype(np.float32),
    "huge IDs": lambda: create_voronoi_labels(30) + 2**40,
    "a stack of vertebrae": lambda: ((INDEX[0] // 8 + 1 + 5 * (INDEX[2] // 12)) * (INDEX[1] > 30)).astype(np.uint8),
    "random blocks": lambda: upsample_nearest(np.random.default_rng(0).integers(0, 40, (12, 11, 10)), 4),
    **{
        f"masked bands of {width}": lambda width=width: (INDEX[1] // width * (create_voronoi_labels(5) > 1)).astype(
            np.uint8
        )
        for width in (1, 2, 3)
    },
    "oblique bands": lambda: (INDEX.sum(0) // 4 * (create_voronoi_labels(5) > 1)).astype(np.uint8),
    "axis-aligned bands": lambda: (INDEX[1] // 3).astype(np.uint8),
    "a speckled mask": lambda: create_quantized_noise(0, 255) > 140,
    "a mask of 255": lambda: (create_quantized_noise(2, 255) > 140).astype(np.uint8) * 255,
    "landmarks": lambda: create_isolated_voxels(np.uint8, 1, 2, 3),
    "an empty mask": lambda: create_isolated_voxels(np.uint8),
}
INTENSITIES = {
    "8 bits": lambda: create_quantized_noise(1, 255),
    "smooth": lambda: create_quantized_noise(6, 255),
    "smooth and coarsely quantized": lambda: create_quantized_noise(6, 32),
    "saturated": lambda: create_quantized_noise(1, 255).clip(110, 140),
    "Poisson noise": lambda: np.random.default_rng(0).poisson(0.5, SHAPE),
    "upsampled": lambda: upsample_nearest(create_quantized_noise(1, 255), 3),
    "a ramp": lambda: INDEX[0].astype(np.int16),
    "a CT phantom": lambda: np.where(create_voronoi_labels(5) > 2, 40, -1000).astype(np.int16),
    "a bright voxel": lambda: create_isolated_voxels(np.float32, 1000),
    "fractions": lambda: create_voronoi_labels(5) / 4,
}


@pytest.mark.parametrize("name", [*LABELS, *INTENSITIES])
def test_is_label_map_classifies_synthetic_images(name):
    assert is_label_map(Image.from_array((LABELS | INTENSITIES)[name](), np.eye(4))) == (name in LABELS)


@pytest.mark.parametrize("dataset", ["ixi", "hippocampus", "oasis2d", "acdc", "chaos", "lung_ct"])
def test_is_label_map_classifies_real_images(shared, dataset):
    files = sorted((shared / "data" / dataset).glob("*.nii.gz"))[:4]
    assert [is_label_map(read_image(file)) for file in files] == ["labels" in file.name for file in files]
