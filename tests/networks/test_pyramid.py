import pytest
import torch

import transmorph as tm
from tests.helpers.models import OPTIONAL_PYRAMID_LAYERS
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_random_tensor
from transmorph.networks.layers.contrast import equalize_gains
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.kernels import plain_forms
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.warp import compose_displacements, resize_displacement


def create_deformed_pair(shape):
    fixed = create_head_phantom(create_axis_aligned_grid(shape))[0].data[None] / 1000
    displacement = smooth_gaussian(create_random_tensor(1, 3, *shape) - 0.5, (6, 6, 6))
    displacement = 1.2 * (displacement - displacement.mean()) / displacement.std()
    if shape[0] == 1:
        return tm.warp(fixed[:, :, 0], displacement[:, 1:, 0]), fixed[:, :, 0]
    return tm.warp(fixed, displacement), fixed


@pytest.mark.parametrize(
    ("shape", "options"), [((30, 37, 26), {}), ((1, 61, 50), {}), ((1, 61, 50), OPTIONAL_PYRAMID_LAYERS)]
)
def test_pyramid_is_inverse_consistent_for_any_weights(shape, options):
    torch.manual_seed(0)
    fixed, moving = create_deformed_pair(shape)
    network = tm.create_network("pyramid", ndim=fixed.ndim - 2, **options).eval()
    moving = 1 - moving if options else moving
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.01 * torch.randn_like(weight)
        forward, backward = network(fixed, moving).displacement, network(moving, fixed).displacement
        assert network(fixed, fixed).displacement.abs().max() < 1e-4
    assert forward.norm(dim=1).mean() > 0.5
    assert compose_displacements(forward, backward).norm(dim=1).mean() < 0.1  # The interpolation error of composition.


def test_pyramid_reduces_error_before_and_during_training():
    torch.manual_seed(0)
    fixed, moving = create_deformed_pair((1, 61, 50))
    network, losses = tm.create_network("pyramid", ndim=2), []
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(12):
        optimizer.zero_grad()
        losses.append((fixed - tm.warp(moving, network(fixed, moving).displacement)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert all(weight.grad.abs().max() > 0 for weight in network.parameters())
    assert losses[-1] < 0.9 * losses[0] < 0.5 * (fixed - moving).square().mean()


def test_pyramid_is_small_diffeomorphic_and_matches_reference_implementation():
    torch.manual_seed(0)
    network, images = tm.create_network("pyramid"), create_deformed_pair((30, 37, 26))
    assert sum(weight.numel() for weight in network.parameters()) < 3_000_000
    with torch.no_grad():
        displacement = network(*images).displacement
        with plain_forms():
            torch.testing.assert_close(network(*images).displacement, displacement, atol=2e-3, rtol=0)
    assert compute_jacobian_determinant(displacement).min() > 0


@pytest.mark.parametrize("shape", [(1, 9, 7), (2, 3, 5), (13, 4, 1), (3, 2)])
def test_pyramid_supports_any_shape_and_batch_size(shape):
    network = tm.create_network("pyramid", ndim=len(shape), in_channels=4, **OPTIONAL_PYRAMID_LAYERS).eval()
    fixed, moving = create_random_tensor(2, 2, *shape), create_random_tensor(2, 2, *shape, seed=1)
    displacement = network(fixed, moving).displacement
    assert displacement.shape == (2, len(shape), *shape)
    assert all(not displacement[:, axis].any() for axis, length in enumerate(shape) if length == 1)
    torch.testing.assert_close(network(fixed[1:], moving[1:]).displacement, displacement[1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"passes": [1, 2, 4]}, {"passes": [4, 1]}, {"widths": [8]}, {"stem": [8]}, {"layers": 2}, {"cues": True}],
)
def test_pyramid_rejects_invalid_options(options):
    with pytest.raises(tm.InputError, match=next(iter(options))):
        tm.create_network("pyramid", **options)


@pytest.mark.parametrize("shape", [(12, 14, 10), (1, 30, 26)])
def test_pyramid_checkpointing_saves_memory_with_equal_gradients(shape):
    images, results = create_deformed_pair(shape), []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        network, saved_bytes = tm.create_network("pyramid", ndim=images[0].ndim - 2, checkpointing=checkpointing), {}

        def record_size(tensor, saved_bytes=saved_bytes):
            if not tensor.is_leaf:
                saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            displacement = network(*images).displacement
        displacement.square().mean().backward()
        results.append((sum(saved_bytes.values()), [weight.grad for weight in network.parameters()]))
    torch.testing.assert_close(results[1][1], results[0][1])
    assert results[1][0] < 0.5 * results[0][0]


def test_equalize_gains_removes_bias_field_symmetrically():
    image = create_deformed_pair((1, 96, 96))[0]
    biased = image * torch.linspace(0.6, 1.0, 96)
    fixed, moving = equalize_gains(image, biased)
    assert (fixed - moving).abs().mean() < 0.1 * (image - biased).abs().mean()
    torch.testing.assert_close(equalize_gains(biased, image), (moving, fixed))


@pytest.mark.parametrize("zoom", [(2, 2), (1, 3), (4, 4)])
def test_zoomed_pyramid_refines_the_prediction_at_training_spacing(zoom):
    torch.manual_seed(0)
    fixed, moving = create_deformed_pair((1, 96, 96))
    network, shape = tm.create_network("pyramid", ndim=2).eval(), [96 // factor for factor in zoom]
    with torch.no_grad():
        coarse = network(resize_antialiased(fixed, shape), resize_antialiased(moving, shape)).displacement
        zoomed = network(fixed, moving, zoom=zoom)
    torch.testing.assert_close(zoomed.earlier[2], coarse)
    errors = [
        (fixed - tm.warp(moving, field)).square().mean()
        for field in (zoomed.displacement, resize_displacement(coarse, (96, 96)))
    ]
    assert errors[0] < 0.9 * errors[1]
