from contextlib import nullcontext

import pytest
import torch

import transmorph as tm
from benchmarks.experiments.network_memory import PeakMemoryTracker
from tests.helpers.models import VARIANT_OPTIONS
from tests.helpers.phantoms import create_random_tensor
from transmorph.networks import memory
from transmorph.networks.custom import CustomNetworkAdapter
from transmorph.networks.memory import memory_need
from transmorph.networks.registry import ARCHITECTURES
from transmorph.ops.cpu import conv_slabs
from transmorph.ops.kernels import plain_forms

# With these options the full-resolution decoder sets the peak, as in the paper. In the small variants the cues do.
WIDE_OPTIONS = {"embed_dim": 16, "depths": [2], "heads": [2], "window": 3, "head_channels": 8}
CASES = [
    *VARIANT_OPTIONS.items(),
    *((name, WIDE_OPTIONS) for name in ("transmorph", "diff", "bspline", "affine")),
    ("transmorph", WIDE_OPTIONS | {"padding": "replicate", "head_channels": 16}),
    ("bayes", WIDE_OPTIONS | {"samples": 2}),
    ("tvf", WIDE_OPTIONS | {"time_steps": 2, "passes": [1]}),
    ("voxelmorph", {"encoder_channels": [8, 16], "decoder_channels": [16, 16, 8, 8]}),
    ("pyramid", {"passes": [4, 2, 1, 1], "depths": [1], "heads": [2], "window": 2}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
@torch.no_grad()
def test_memory_need_bounds_measured_peak_within_factor_2(name, options, monkeypatch):
    monkeypatch.setattr(conv_slabs, "SLAB_ELEMENT_COUNT", 2**15)  # Smaller than the images, as in real use.
    monkeypatch.setattr(memory, "_ALLOCATOR_CACHE_BYTES", 0)  # Only tensors are measured here.
    for shape, kernel_context in ((36, 24, 30), nullcontext), ((24, 30, 20), plain_forms), ((72, 90), nullcontext):
        network, images = tm.create_network(name, len(shape), **options).eval(), create_random_tensor(3, 1, 1, *shape)
        with kernel_context():
            estimate = memory_need(network, shape)
            with PeakMemoryTracker(images, *network.parameters()) as tracker:
                getattr(network, "posterior", network)(*images)
        assert 1 <= estimate / tracker.peak_bytes < 2, (shape, kernel_context)


def test_memory_need_covers_every_architecture_but_not_custom_networks():
    assert {ARCHITECTURES[name][0] for name, _ in CASES} == {
        network_class for network_class, _ in ARCHITECTURES.values()
    }
    assert memory_need(CustomNetworkAdapter(torch.nn.Bilinear(1, 1, 1), 3), (8, 8, 8)) is None
