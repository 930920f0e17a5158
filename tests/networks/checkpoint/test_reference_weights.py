import gzip
import json
import math

import numpy as np
import pytest
import torch

from tests.helpers.golden import GOLDEN_DIRECTORY, create_buffers, generate_images, generate_weights
from transmorph.errors import InputError
from transmorph.networks.checkpoint.reference_weights import import_reference_network
from transmorph.networks.transmorph.bspline import compute_legacy_sampler_offset

CASES = sorted(path.stem for path in GOLDEN_DIRECTORY.glob("*.npz"))
FULL_SIZE_CASES = json.loads(gzip.decompress((GOLDEN_DIRECTORY / "full_size_shapes.json.gz").read_bytes()))
UNSUPPORTED = {
    name: architecture
    for name in FULL_SIZE_CASES
    for architecture in ("diff", "tvf", "affine")
    if architecture in name.lower()
}
EXPLICIT_OPTIONS = {"sin": {"position_embedding": "sin"}, "no_rel_pos": {"window": (3, 5, 7)}}


def read_case(name):
    return json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())


def create_state_dict(case):
    return generate_weights(case) | create_buffers(case["state_dict"], case["config"]["window_size"])


def create_full_size_weights(name):
    """Create zero tensors of the full-size shapes, as expanded views that allocate no memory."""
    return {key: torch.zeros(()).expand(shape) for key, shape in FULL_SIZE_CASES[name]["state_dict"].items()}


@pytest.mark.parametrize("name", CASES)
def test_import_reproduces_reference_outputs(name):
    case = read_case(name)
    abs_sum = sum(weight.double().abs().sum() for weight in generate_weights(case).values())
    assert abs_sum == pytest.approx(case["weights_abs_sum"], rel=1e-8)
    fixed, moving = generate_images(case)
    network, family, _ = import_reference_network(create_state_dict(case), **EXPLICIT_OPTIONS.get(name, {}))
    assert family == {"oasis": "oasis", "bayes": "bayes", "bspl": "bspline"}.get(name, "plain")
    with torch.no_grad():
        stages = network.backbone.encoder(torch.cat([moving, fixed], 1))
        outputs = {
            f"stage{i}": tensor for i, tensor in enumerate(stages) if case["config"]["transformer_skips"] or i == 3
        }
        prediction = network(fixed, moving)
    outputs["displacement"] = prediction.displacement
    if family == "bspline":  # The prediction includes the reference sampler's offset; the golden output does not.
        outputs["displacement"] = prediction.displacement - compute_legacy_sampler_offset(fixed.shape[2:])
        outputs["velocity"] = prediction.regularised
    with np.load(GOLDEN_DIRECTORY / f"{name}.npz") as expected:
        for key, output in outputs.items():
            spec = case["outputs"][key]
            assert list(output.shape) == spec["shape"]
            tolerance = spec["tolerance"] * spec["max_abs"]
            np.testing.assert_allclose(output.flatten()[:: spec["step"]], expected[key], 0, tolerance, err_msg=key)


@pytest.mark.parametrize("name", sorted(set(FULL_SIZE_CASES) - set(UNSUPPORTED)))
def test_import_accepts_full_size_weights(name):
    weights = create_full_size_weights(name)
    network, family, _ = import_reference_network(weights)
    unused_prefixes = {"oasis": ("c2.",), "bayes": ("net.reg_head.", "net.sigma_head.")}.get(family, ())
    unused_prefixes += ("c1.", "c2.") if name.endswith(("No-Conv-Skip", "No-Skip")) else ()
    unused_prefixes += tuple(key for key in weights if key.endswith("bias_table") and "No-RelPos" in name)
    unused_prefixes += tuple(f"transformer.norm{i}." for i in range(3)) if not network.options.transformer_skips else ()
    unused_count = sum(math.prod(tensor.shape) for key, tensor in weights.items() if key.startswith(unused_prefixes))
    assert sum(tensor.numel() for tensor in network.parameters()) == FULL_SIZE_CASES[name]["parameters"] - unused_count
    assert not any(tensor.is_meta for tensor in (*network.parameters(), *network.buffers()))
    assert network.options.window == ((8, 8) if "2D" in name else (5, 6, 7))
    assert (family == "oasis") == name.startswith("OASIS")
    assert network.options.dropout == (0.15 if "Bayes" in name else 0)


@pytest.mark.parametrize(("name", "architecture"), UNSUPPORTED.items())
def test_import_rejects_unsupported_family(name, architecture):
    with pytest.raises(InputError, match=f"depend on defects of their code: .*network={architecture}"):
        import_reference_network(create_full_size_weights(name))


def test_import_infers_window_only_from_index_buffer():
    case = read_case("padded")
    permuted = generate_weights(case) | create_buffers(case["state_dict"], (7, 3, 5))
    assert import_reference_network(permuted).network.options.window == (7, 3, 5)
    with pytest.raises(InputError, match="--set window="):
        import_reference_network(generate_weights(case))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qkv_bias": True}, "lack .*qkv.bias"),
        ({"half_resolution": True}, "no parameter for up4"),
        ({"window": 4}, r"bias_table is \(585, 2\), but this network needs \(343, 2\)"),
    ],
)
def test_import_rejects_mismatched_architecture(options, message):
    with pytest.raises(InputError, match=message):
        import_reference_network(create_state_dict(read_case("padded")), **options)
