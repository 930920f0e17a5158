"""Synthetic images with known alignment."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image


def create_oblique_grid(shape=(19, 23, 17), spacing=(1.3, 0.9, 2.1), seed=0):
    """Create a rotated, anisotropic, reflected and off-centre grid."""
    rng = np.random.default_rng(seed)
    linear = Rotation.random(random_state=rng).as_matrix() * np.multiply(spacing, (1, -1, 1))
    return Grid(shape, create_affine_matrix(linear, rng.uniform(-40, 40, 3)))


def create_axis_aligned_grid(shape=(40, 46, 36), spacing=4.0):
    """Create a RAS grid centred on the world origin."""
    return Grid(shape, create_affine_matrix(spacing, -np.multiply(spacing, np.subtract(shape, 1)) / 2))


def create_head_phantom(grid=None, seed=0, with_skull=True):
    """Create an ellipsoid of three convoluted tissues inside a bright shell. Return the image and the label map."""
    grid = grid or create_axis_aligned_grid()
    sigma = np.where(np.array(grid.shape) > 1, grid.extent[grid.axes].mean() / 24 / grid.spacing, 0)
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=grid.shape), sigma)
    index = np.indices(grid.shape)
    radius = np.sqrt(sum(((i - (n - 1) / 2) / (0.5 * n)) ** 2 for i, n in zip(index, grid.shape, strict=True)))
    labels = (1 + np.digitize(noise / noise.std(), (-0.6, 0.3))) * (radius < 0.7)
    values = np.array([0, 200, 550, 900.0])[labels] + 1000.0 * with_skull * (np.abs(radius - 0.82) < 0.04)
    values = ndimage.gaussian_filter(values, sigma / 3, truncate=2)
    image = Image.from_array(values.astype(np.float32), grid.affine)
    return image, Image.from_array(labels.astype(np.uint8), grid.affine)


def transform_header(image, matrix):
    """Apply a (4, 4) world matrix to the image's grid, without resampling."""
    return replace(image, grid=Grid(image.grid.shape, matrix @ image.grid.affine))


def replace_data(image, values):
    return replace(image, data=values)


def remap_intensities(image):
    """Apply a non-monotonic intensity mapping, which simulates another modality."""
    return replace_data(image, torch.sin(image.data / 330) ** 2)


def sample_foreground_points(labels, stride=7):
    """Return the world coordinates (N, 3) of every `stride`-th positive voxel."""
    return apply_affine(labels.grid.affine, np.argwhere(labels.numpy() > 0)[::stride])


def compute_mean_error(actual, expected, points):
    """Compute the mean distance in mm between `points` mapped by the two transforms."""
    return np.linalg.norm(actual.map_points(points) - expected.map_points(points), axis=1).mean()


def create_random_tensor(*shape, seed=0, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
