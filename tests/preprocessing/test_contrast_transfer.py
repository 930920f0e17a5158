"""The regression between the intensities of two images, and the spatially varying transfer of a contrast."""

import numpy as np
import pytest
import torch

from tests.helpers.phantoms import create_random_tensor
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.transform import Affine
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.contrast_transfer import IntensityRelation, transfer_contrast
from transmorph.preprocessing.pyramid import ImagePyramid


def test_intensity_relation_matches_sample_statistics():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 8, 5000)
    y = np.abs(x - 5) + rng.integers(0, 3, x.size)
    counts = torch.from_numpy(np.histogram2d(x, y, np.arange(9))[0])
    relation = IntensityRelation.from_histogram(counts, torch.arange(8))
    means = np.array([y[x == value].mean() for value in range(8)])
    np.testing.assert_allclose(relation.forward.mean + relation.forward.deviation, means, atol=1e-4)
    assert relation.curve_fraction.item() == pytest.approx(means[x].var() / y.var(), abs=1e-4)
    assert relation.linear_fraction.item() == pytest.approx(-(np.corrcoef(x, y)[0, 1] ** 2), abs=1e-4)


@pytest.mark.parametrize("shape", [(150, 120, 1), (60, 44, 40)])
def test_transfer_reproduces_non_monotonic_contrast_with_bias_field(shape):
    """The two channels need opposite directions, and the moving image is flipped in a distant frame."""
    texture = smooth_gaussian(create_random_tensor(1, 1, *shape), (1.5, 1.5, 1.5))
    source = (0.5 + 0.22 * (texture - texture.mean()) / texture.std()).clamp(0, 1)
    target = (torch.pi * source).sin() * torch.linspace(0.5, 1, shape[0]).view(-1, 1, 1)
    translation = Affine(create_affine_matrix(offset=(300, -40, 0)))
    flip = create_affine_matrix(np.diag([-1, 1, 1]), (shape[0] - 1, 0, 0))
    fixed = ImagePyramid(torch.cat((source, target), 1), None, Grid(shape, np.eye(4)))
    moving = ImagePyramid(torch.cat((target, source), 1).flip(2), None, Grid(shape, translation.matrix @ flip))
    levels = transfer_contrast(fixed, moving, translation.map_positions(fixed.grid.positions), translation)
    errors = (torch.stack((levels[0].values, levels[1].values.flip(2))) - target).abs().mean((1, 3, 4, 5))
    assert errors.diagonal().max() < 0.025  # One curve for the whole image leaves 0.09.
    assert errors.flip(0).diagonal().max() < 1e-6
