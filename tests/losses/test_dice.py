"""`LabelOverlap` compared with the Dice of explicit one-hot maps."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from transmorph.errors import InputError
from transmorph.losses.dice import LabelOverlap

LABEL_IDS = torch.tensor([0, 3, 7, 614454277, 614454278])


def create_case(shape, seed=0):
    """Create two label map pairs, the second without label 7, and displacements that also point outside the image."""
    generator = torch.Generator().manual_seed(seed)
    fixed, moving = LABEL_IDS[torch.randint(len(LABEL_IDS), (2, 2, 1, *shape), generator=generator)]
    fixed[1][fixed[1] == 7] = moving[1][moving[1] == 7] = 0
    return fixed, moving, 2 * torch.randn(2, len(shape), *shape, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize("smoothing", [0, 20])
@pytest.mark.parametrize("shape", [(9, 12), (5, 7, 6), (1, 7, 6)])
def test_label_overlap_matches_dice_of_scipy_warped_one_hot_maps(shape, smoothing):
    fixed, moving, displacement = create_case(shape)
    expected = []
    for fixed_map, moving_map, field in zip(
        fixed[:, 0].numpy(), moving[:, 0].numpy(), displacement.numpy(), strict=True
    ):
        dice = []
        for label in set(np.union1d(fixed_map, moving_map)) - {0}:
            warped = map_coordinates(
                (moving_map == label).astype(float), np.indices(shape) + field, order=1, mode="nearest"
            )
            dice.append(2 * warped[fixed_map == label].sum() / (warped.sum() + (fixed_map == label).sum() + smoothing))
        expected.append(1 - np.mean(dice))
    assert LabelOverlap(smoothing)(fixed, moving, displacement).item() == pytest.approx(np.mean(expected), abs=1e-9)


@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 2)])
def test_label_overlap_passes_gradcheck(shape):
    fixed, moving, displacement = create_case(shape)
    assert torch.autograd.gradcheck(
        lambda field: LabelOverlap(1)(fixed, moving, field), displacement.requires_grad_(), fast_mode=True
    )


def test_label_overlap_is_zero_for_equal_maps_and_has_no_gradient_for_empty_maps():
    fixed, _, displacement = create_case((9, 12))
    assert LabelOverlap(0)(fixed, fixed, 0 * displacement).item() == pytest.approx(0, abs=1e-12)
    LabelOverlap(0)(0 * fixed, 0 * fixed, displacement.requires_grad_()).backward()
    assert not displacement.grad.any()


def test_label_overlap_rejects_mismatched_shapes():
    fixed, moving, displacement = create_case((9, 12))
    with pytest.raises(InputError, match=r"\(2, 1, 9, 11\)"):
        LabelOverlap()(fixed, moving[..., 1:], displacement)
