"""The inputs of `transmorph demo`: a brain template and a deformed copy of it."""

from typing import Any

import numpy as np
import torch

from transmorph.errors import require_extra
from transmorph.geometry.image import Image
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.resample import resample
from transmorph.io.images import read_image


def create_demo_pair(seed: int) -> dict[str, Any]:
    """Deform the MNI152 template, with its grey and white matter labels, by a random transform.

    Args:
        seed: seeds the transform and the landmarks.

    Returns:
        The fixed and moving images, labels and corresponding points, as keyword arguments of `register`.
    """
    require_extra("demo", "nilearn")
    from nilearn import datasets

    template = read_image(datasets.load_mni152_template())
    grey_matter = read_image(datasets.load_mni152_gm_template()).data
    white_matter = read_image(datasets.load_mni152_wm_template()).data
    rng, grid = np.random.default_rng(seed), template.grid
    labels = Image(((grey_matter + white_matter > 0.5) * (1 + (white_matter > grey_matter))).to(torch.uint8), grid)
    field = create_random_field(grid, rng, rms_mm=4, smoothness_mm=25)
    affine = create_random_affine(grid, rng, rotation_degrees=12, translation_mm=15, max_scale_change=0.05)
    true_transform = field.then(affine)
    points = grid.centre + rng.uniform(-35, 35, (500, 3))
    return {
        "fixed": resample(template, grid, true_transform),
        "fixed_labels": resample(labels, grid, true_transform, labels=True),
        "fixed_points": points,
        "moving": template,
        "moving_labels": labels,
        "moving_points": true_transform.map_points(points),
    }
