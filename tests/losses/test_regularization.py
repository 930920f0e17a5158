import numpy as np
import pytest
import torch
from scipy import ndimage

import transmorph as tm
from tests.helpers.phantoms import create_random_tensor
from transmorph.losses import Bending, Diffusion, InverseConsistency, JacobianPenalty, LandmarkDistance, TotalVariation

SHAPES = [(9, 12), (7, 9, 8)]
SMOOTHNESS_LOSSES = [Diffusion(), TotalVariation(), Bending(), Bending.paper()]


def create_identity_grid(shape):
    return torch.tensor(np.indices(shape), dtype=torch.float64)[None]


def create_random_field(shape, batch=2, seed=0):
    return 3 * create_random_tensor(batch, len(shape), *shape, seed=seed, dtype=torch.float64) - 1.5


@pytest.mark.parametrize("shape", SHAPES)
def test_regularizers_match_closed_forms(shape):
    x, ndim = create_identity_grid(shape), len(shape)
    assert Diffusion()(0.3 * x).item() == pytest.approx(0.09 / ndim)
    assert TotalVariation()(-0.3 * x).item() == pytest.approx(0.3 / ndim)
    quadratic = (x[:, :1] ** 2 + 3 * x[:, :1] * x[:, 1:2]).expand_as(x) + 0.5 * x
    for bending in (Bending(), Bending.paper()):
        assert bending(quadratic).item() == pytest.approx(2**2 + 2 * 3**2)
    mirrored = x * torch.tensor([-1.5, 0, 0][:ndim]).view(-1, *(1,) * ndim)
    assert JacobianPenalty()(mirrored).item() == pytest.approx(0.6)
    assert JacobianPenalty()(-0.2 * x) == 0


def test_only_central_bending_ignores_checkerboard():
    checkerboard = create_identity_grid((9, 12)) % 2
    assert Bending.paper()(checkerboard) == 0
    assert Bending()(checkerboard).item() == pytest.approx(4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("loss", SMOOTHNESS_LOSSES[:3])
def test_mask_is_equivalent_to_crop(loss, shape):
    displacement, mask = create_random_field(shape), torch.zeros(1, 1, *shape, dtype=torch.uint8)
    mask[:, :, :5] = 255
    torch.testing.assert_close(loss(displacement, mask), loss(displacement[:, :, :5]))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("loss", [*SMOOTHNESS_LOSSES, JacobianPenalty()])
def test_regularizer_passes_gradcheck_and_handles_full_and_empty_masks(loss, shape):
    displacement, weight = create_random_field(shape).requires_grad_(), create_random_tensor(2, 1, *shape, seed=1)
    assert torch.autograd.gradcheck(lambda field: loss(field, weight), displacement, fast_mode=True)
    torch.testing.assert_close(loss(displacement, weight >= 0), loss(displacement))
    assert loss(displacement, 0 * weight) == 0 < loss(displacement)


@pytest.mark.parametrize("shape", SHAPES)
def test_inverse_consistency_matches_scipy(shape):
    forward, backward = (
        create_random_field(shape, 1).requires_grad_(),
        create_random_field(shape, 1, seed=1).requires_grad_(),
    )
    displaced = (create_identity_grid(shape) + forward)[0].detach().numpy()
    round_trip = displaced + [
        ndimage.map_coordinates(component, displaced, order=1, mode="nearest") for component in backward[0].detach()
    ]
    squared_error = ((round_trip - np.indices(shape)) ** 2).sum(0)
    assert InverseConsistency()(forward, backward).item() == pytest.approx(squared_error.mean())
    assert InverseConsistency()(forward, backward, torch.tensor(squared_error > 1)[None, None]).item() == pytest.approx(
        squared_error[squared_error > 1].mean()
    )
    assert torch.autograd.gradcheck(InverseConsistency(), (forward, backward), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_landmark_distance_matches_scipy_and_skips_padding(shape, dtype):
    displacement = create_random_field(shape, 3).to(dtype).requires_grad_()
    fixed, moving = create_random_tensor(2, 3, 5, len(shape)) * (torch.tensor(shape) - 1)
    fixed[0, 3:], moving[1, 0], fixed[2] = torch.nan, torch.nan, torch.nan
    expected = []
    for field, source, target in zip(
        displacement.detach()[:2], (fixed[0, :3], fixed[1, 1:]), (moving[0, :3], moving[1, 1:]), strict=True
    ):
        offsets = np.transpose([ndimage.map_coordinates(component, source.T, order=1) for component in field])
        expected.append(np.linalg.norm((source - target).numpy() + offsets, axis=1).mean())
    value = LandmarkDistance()(displacement, fixed, moving)
    assert value.item() == pytest.approx(np.mean(expected), rel=1e-5)
    (gradient,) = torch.autograd.grad(value, displacement)
    assert LandmarkDistance()(displacement - gradient, fixed, moving) < value
    assert not gradient[2].any()


def test_landmark_distance_has_zero_gradient_for_matching_or_absent_points():
    displacement, points = torch.zeros(1, 2, 9, 12, requires_grad=True), 5 * create_random_tensor(1, 4, 2)
    for landmarks in (points, points[:, :0]):
        assert not torch.autograd.grad(LandmarkDistance()(displacement, landmarks, landmarks), displacement)[0].any()


def test_losses_reject_wrong_shapes():
    displacement = torch.zeros(1, 2, 4, 5)
    with pytest.raises(tm.InputError, match=r"Bending takes a displacement.*\(1, 4, 5, 2\)"):
        Bending()(displacement.movedim(1, -1))
    with pytest.raises(tm.InputError, match=r"mask of shape \(1, 1, 4, 5\)"):
        Diffusion()(displacement, torch.ones(4, 5))
    with pytest.raises(tm.InputError, match=r"\(1, N, 2\)"):
        LandmarkDistance()(displacement, torch.ones(1, 4, 3), torch.ones(1, 4, 3))
