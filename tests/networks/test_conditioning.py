"""Conditioning on the regularization weight."""

import pytest
import torch

from tests.helpers.models import create_perturbed_network
from tests.helpers.phantoms import create_random_tensor
from transmorph.errors import InputError
from transmorph.networks.layers.conditioning import resolve_smoothness


def test_training_draws_smoothness_over_the_whole_range_and_evaluation_uses_1():
    network = create_perturbed_network(2, conditioned=True)
    values = torch.stack([resolve_smoothness(None, network.train(), torch.device("cpu")) for _ in range(500)])
    assert 0.25 <= values.min() < 0.3
    assert 17 < values.max() <= 20
    assert (values == 1).float().mean() == pytest.approx(0.4, abs=0.06)
    assert resolve_smoothness(None, network.eval(), torch.device("cpu")) == 1


@pytest.mark.parametrize("name", ["pyramid", "transmorph"])
def test_prediction_reports_the_smoothness_that_it_used(name):
    network = create_perturbed_network(2, name, conditioned=True).train()
    images = create_random_tensor(2, 1, 1, 20, 18)
    drawn = next(prediction for prediction in iter(lambda: network(*images), None) if prediction.smoothness != 1)
    torch.testing.assert_close(network(*images, None, drawn.smoothness).displacement, drawn.displacement)
    assert not network(*images, None, 1.0).displacement.allclose(drawn.displacement)


def test_unconditioned_network_rejects_smoothness():
    with pytest.raises(InputError, match="conditioned=True"):
        create_perturbed_network(2)(*create_random_tensor(2, 1, 1, 20, 18), smoothness=8)
