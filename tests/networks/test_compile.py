import pytest
import torch

from tests.helpers.models import OPTIONAL_PYRAMID_LAYERS, PYRAMID_OPTIONS, create_perturbed_network
from tests.helpers.phantoms import create_random_tensor

OPTIONS = {
    "affine": {"passes": [2], "cues": False},
    "bspline": {"passes": [2], "integration_steps": 1},
    "pyramid": PYRAMID_OPTIONS | OPTIONAL_PYRAMID_LAYERS,
}


@pytest.mark.parametrize("name", OPTIONS)
@torch.no_grad()
def test_compile_captures_network_in_one_graph(name):
    """These architectures cover every operation that computes its weights in NumPy."""
    network, images = create_perturbed_network(2, name, **OPTIONS[name]), create_random_tensor(3, 1, 1, 10, 12)
    compiled = torch.compile(network, fullgraph=True, backend="eager", dynamic=False)
    torch.testing.assert_close(compiled(*images).displacement, network(*images).displacement, atol=1e-4, rtol=0)
