import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.helpers.phantoms import create_oblique_grid, create_random_tensor
from transmorph import Affine, Image
from transmorph.geometry.grid import apply_affine
from transmorph.geometry.random import create_random_affine
from transmorph.groupwise.atlas_voter import AtlasVoter
from transmorph.groupwise.label_votes import LabelVotes
from transmorph.preprocessing.pyramid import ImagePyramid

IDS = np.array([0, -3, 7, 2**24 + 1, 2**24 + 2])  # The last two are equal in float32.


def create_random_labels(grid, seed, ids=IDS):
    return Image.from_array(np.random.default_rng(seed).choice(ids, grid.shape), grid.affine)


def encode_one_hot(labels):
    return np.stack([labels.numpy() == label for label in (0, *sorted(IDS[1:]))]).astype(float)


def stack_probabilities(votes):
    return np.stack([image.numpy() for image in votes.iter_probabilities()])


@pytest.mark.parametrize("shape", [(9, 11, 7), (12, 1, 10)])
def test_probabilities_equal_weighted_mean_of_interpolated_masks(shape):
    grid = create_oblique_grid(shape)
    votes, expected, total = LabelVotes(grid), 0, 0
    interior = grid.get_subgrid(-3 * (np.array(shape) > 1), np.add(shape, 6 * (np.array(shape) > 1)))
    for seed in range(3):
        labels = create_random_labels(interior, seed, IDS[: 3 + seed])  # Each map adds one label.
        transform = create_random_affine(grid, np.random.default_rng(seed), 3, 0.8)
        weight = Image(create_random_tensor(1, *shape, seed=seed) + 0.1, grid)
        votes.add_label_fractions(votes.compute_label_fractions(labels, transform), weight.to_packed()[0])
        points = transform.map_points(apply_affine(grid.affine, np.indices(shape).reshape(3, -1).T))
        coordinates = apply_affine(interior.world_to_voxel, points).T
        masks = [ndimage.map_coordinates(mask, coordinates, order=1, mode="nearest") for mask in encode_one_hot(labels)]
        expected, total = expected + np.reshape(masks, (-1, *shape)) * weight.numpy(), total + weight.numpy()
    np.testing.assert_allclose(stack_probabilities(votes), expected / total, atol=1e-4)
    selected, confidence = votes.select_labels()
    np.testing.assert_array_equal(selected.numpy(), np.array([0, *sorted(IDS[1:])])[expected.argmax(0)])
    np.testing.assert_allclose(confidence.numpy(), (expected / total).max(0), atol=1e-4)


def test_smooth_votes_matches_truncated_three_tap_gaussian():
    grid = create_oblique_grid((6, 7, 5))
    labels, votes = create_random_labels(grid, 0), LabelVotes(grid)
    votes.add_label_fractions(
        votes.compute_label_fractions(labels, Affine()), create_random_tensor(grid.voxel_count) + 0.1
    )
    votes.smooth_votes(0.8)
    expected = encode_one_hot(labels)
    for axis, spacing in enumerate(grid.spacing):
        neighbour_weight = np.exp(-0.5 * (spacing / (0.8 * grid.min_spacing)) ** 2)
        expected = ndimage.convolve1d(expected, [neighbour_weight, 1, neighbour_weight], axis + 1, mode="constant")
    np.testing.assert_allclose(stack_probabilities(votes), expected / expected.sum(0), atol=1e-4)


@pytest.mark.parametrize(("offset", "sign"), list(itertools.product([(1, 0, 0), (0, -1, 1)], [1, -1])))
def test_atlas_voter_corrects_one_voxel_misalignment(offset, sign):
    grid = create_oblique_grid((14, 16, 12), (1, 1, 1))
    image, labels = Image(create_random_tensor(1, *grid.shape), grid), create_random_labels(grid, 1)
    atlas, atlas_labels = (Image(source.data.roll(offset, (1, 2, 3)), grid) for source in (image, labels))
    votes = LabelVotes(grid)
    warped = 0.5 * ImagePyramid.from_image(atlas).values + 0.2
    # Translated noise is uncorrelated and gives no contrast sign, so invert the contrast only without a translation.
    if sign < 0:
        warped, atlas_labels = 1 - ImagePyramid.from_image(image).values, labels
    AtlasVoter(ImagePyramid.from_image(image), votes).add_atlas(
        warped, torch.ones_like(warped), votes.compute_label_fractions(atlas_labels, Affine()), sign > 0
    )
    interior = (slice(3, -3),) * 3
    assert (votes.select_labels()[0].numpy() == labels.numpy())[interior].mean() > 0.99


def test_atlas_voter_weights_matching_atlas_above_three_mismatched():
    grid = create_oblique_grid((14, 16, 12), (1, 1, 1))
    target, votes = ImagePyramid.from_image(Image(create_random_tensor(1, *grid.shape), grid)), LabelVotes(grid)
    voter, ones = AtlasVoter(target, votes), torch.ones_like(target.values)
    for seed in range(4):
        warped = create_random_tensor(*ones.shape, seed=seed) if seed else target.values
        voter.add_atlas(
            warped, ones, votes.compute_label_fractions(create_random_labels(grid, 0, [2 if seed else 5]), Affine())
        )
    assert (votes.select_labels()[0].data == 5).all()
