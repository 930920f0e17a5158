"""Passes, cues and the registry."""

import json

import pytest
import torch

import transmorph as tm
from tests.helpers.models import create_perturbed_network
from tests.helpers.phantoms import create_random_tensor
from transmorph.errors import InputError
from transmorph.networks.multipass import compute_cues, count_cue_channels


@pytest.mark.parametrize("with_cues", [False, True])
@pytest.mark.parametrize("shape", [(17, 22, 9), (17, 22, 1), (19, 26)])
def test_passes_run_coarse_to_fine_and_train_every_weight(shape, with_cues):
    network = create_perturbed_network(len(shape), passes=[4, 2, 2], cues=with_cues)
    displacement, earlier, *_ = network(*create_random_tensor(2, 2, 1, *shape))
    assert displacement.shape == (2, len(shape), *shape)
    assert [field.shape[2] for field in earlier] == [-(-shape[0] // 4), -(-shape[0] // 2)]
    assert [bool(component.any()) for component in displacement.unbind(1)] == [length > 1 for length in shape]
    displacement.square().mean().backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in network.parameters())


def test_passes_compose_in_full_resolution_voxels(monkeypatch):
    network = create_perturbed_network(2, passes=[4, 2, 1])
    monkeypatch.setattr(network.backbone, "forward", lambda x, smoothness: torch.ones_like(x[:, :2]))
    torch.testing.assert_close(
        network(*create_random_tensor(2, 1, 1, 16, 24)).displacement, torch.full((1, 2, 16, 24), 4.0 + 2 + 1)
    )


def test_single_pass_applies_backbone_to_moving_and_fixed():
    network = create_perturbed_network(passes=[1], cues=False)
    fixed, moving = create_random_tensor(2, 1, 1, 9, 12, 10)
    assert torch.equal(network(fixed, moving).displacement, network.backbone(torch.cat((moving, fixed), 1)))
    assert tm.create_network("transmorph-tiny").arguments.items() >= {"passes": [1], "cues": False}.items()


def test_network_treats_batch_samples_independently():
    network, (fixed, moving) = create_perturbed_network(), create_random_tensor(2, 3, 1, 9, 12, 10)
    torch.testing.assert_close(network(fixed, moving).displacement[1:2], network(fixed[1:2], moving[1:2]).displacement)


@pytest.mark.parametrize("shape", [(12, 14, 10), (20, 24)])
def test_force_cue_points_to_match_inside_overlap_only(shape):
    ndim, coordinates = len(shape), torch.arange(shape[-1]).expand(1, 1, *shape)
    fixed, moving, displacement = (
        torch.sin(coordinates / 1.5),
        torch.sin((coordinates - 1) / 1.5),
        torch.zeros(1, ndim, *shape),
    )
    cues = compute_cues(fixed, moving, displacement, (coordinates < 6).float())
    assert cues.shape == (1, count_cue_channels(2, ndim), *shape)
    force = cues[:, -ndim - 1]
    assert force[..., :5].mean() > 0.1
    assert not force[..., 6:].any()


def test_cues_are_finite_on_constant_images():
    constant = torch.ones(1, 1, 8, 9, 10)
    assert compute_cues(constant, 0 * constant, torch.zeros(1, 3, 8, 9, 10), None).isfinite().all()


def test_create_network_rebuilds_from_arguments():
    network, pair = create_perturbed_network(2, in_channels=4, passes=(3, 1)), create_random_tensor(2, 1, 2, 15, 18)
    rebuilt = tm.create_network(network.architecture, **json.loads(json.dumps(network.arguments))).eval()
    rebuilt.load_state_dict(network.state_dict())
    assert rebuilt.arguments == network.arguments
    assert torch.equal(rebuilt(*pair).displacement, network(*pair).displacement)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unet", {}, "Choose from: transmorph, "),
        ("transmorph", {"pases": [1]}, "option pases.*passes"),
        *(("transmorph", {"passes": value}, "positive integers") for value in ([], [0], [1.5], 2, "21")),
        ("transmorph", {"cues": "yes"}, "one of True, False"),
    ],
)
def test_create_network_rejects_invalid_name_or_options(name, options, message):
    with pytest.raises(InputError, match=message):
        tm.create_network(name, **options)


@pytest.mark.parametrize("shapes", [[(1, 1, 8, 8, 8), (1, 1, 8, 8, 9)], [(1, 1, 8, 8)] * 2, [(1, 2, 8, 8, 8)] * 2])
def test_network_rejects_wrong_image_shapes(shapes):
    with pytest.raises(InputError, match="takes two images of one shape"):
        create_perturbed_network()(*map(torch.zeros, shapes))
