"""Synthetic images with known objects, as arrays in memory order."""

import numpy as np

from transmorph.geometry.image import Image
from transmorph.preprocessing.pyramid import resample_mask
from transmorph.segmentation.input import SegmentationInput


def create_ball(shape, centre, radius, spacing=(1, 1, 1)):
    return np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - centre) * spacing, axis=-1) <= radius


def create_noise(shape, sigma):
    return np.random.default_rng(0).normal(0, sigma, shape)


def create_image(values, spacing=(1, 1, 1)):
    """Create an image from (I, J, K) or (C, I, J, K) values."""
    return Image.from_array(np.asarray(values, np.float32).T, np.diag([*spacing[::-1], 1.0]))


def create_segmentation_input(values, spacing=(1, 1, 1)):
    return SegmentationInput.from_image(create_image(values, spacing))


def resample_mask_array(mask, image):
    """Return the boolean mask (I, J, K) that a registration derives on the grid of `image`."""
    return resample_mask(mask, image.grid)[0, 0].numpy() > 0


def compute_dice(mask, expected):
    return 2 * ((mask > 0) & expected).sum() / (np.count_nonzero(mask) + expected.sum())
