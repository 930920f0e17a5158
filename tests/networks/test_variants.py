"""Properties common to all network variants, and those specific to one."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import interpolate, linalg

import transmorph as tm
from tests.helpers.models import VARIANT_OPTIONS, create_perturbed_network
from tests.helpers.phantoms import create_random_tensor
from tests.helpers.training import compose_train_config
from transmorph.losses import Diffusion
from transmorph.networks.transmorph.diff import compute_kl_variance_term
from transmorph.networks.transmorph.tvf import TimeStepDecoder
from transmorph.ops.kernels import plain_forms


def compute_gradients(network, pair):
    torch.manual_seed(1)
    prediction = network.train()(*pair)
    loss = (prediction.displacement * pair[0]).square().mean() + sum(prediction.penalties.values())
    return prediction, torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize("name", VARIANT_OPTIONS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((13, 10, 9), {}),
        ((13, 10, 1), {"passes": [2]}),
        ((19, 26), {"passes": [1], "cues": False, "half_resolution": False}),
    ],
)
def test_variant_trains_every_weight_and_rebuilds_from_arguments(name, shape, options):
    network, pair = create_perturbed_network(len(shape), name, **options), create_random_tensor(2, 2, 1, *shape)
    rebuilt = tm.create_network(network.architecture, **json.loads(json.dumps(network.arguments))).eval()
    rebuilt.load_state_dict(network.state_dict())
    torch.testing.assert_close(rebuilt(*pair[:, 1:]).displacement, network(*pair).displacement[1:], atol=1e-4, rtol=0)
    prediction, weight_gradients = compute_gradients(network, pair)
    assert prediction.displacement.shape == (2, len(shape), *shape)
    assert [bool(component.abs().max() > 1e-6) for component in prediction.displacement.unbind(1)] == [
        length > 1 for length in shape
    ]
    assert all(gradient.isfinite().all() and gradient.any() for gradient in weight_gradients)


@pytest.mark.parametrize("name", VARIANT_OPTIONS)
def test_untrained_variant_returns_float32_identity_under_autocast(name):
    network = tm.create_network(name, **VARIANT_OPTIONS[name]).eval()
    with plain_forms(), torch.autocast("cpu", torch.bfloat16):
        displacement = network(*create_random_tensor(2, 1, 1, 9, 12, 10)).displacement
    assert displacement.dtype == torch.float32
    assert displacement.abs().max() < 0.01


@pytest.mark.parametrize("name", VARIANT_OPTIONS)
def test_checkpointing_saves_memory_with_equal_gradients(name):
    def run_training_step(checkpointing):
        saved_sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes.append(x.nbytes) or x, lambda x: x):
            actual = compute_gradients(
                create_perturbed_network(3, name, checkpointing=checkpointing), create_random_tensor(2, 1, 1, 13, 10, 9)
            )[1]
        return sum(saved_sizes), actual

    (default_bytes, expected), (checkpointed_bytes, actual) = run_training_step(False), run_training_step(True)
    assert checkpointed_bytes < default_bytes
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "parameter_count"), [("diff", 46_557_414), ("bspline", 46_806_307), ("bayes", 46_771_251)]
)
def test_default_parameter_count_matches_paper(name, parameter_count):
    """The authors' Bayes network also has two unused heads."""
    with torch.device("meta"):
        assert sum(weight.numel() for weight in tm.create_network(name).parameters()) == parameter_count


@pytest.mark.parametrize("name", VARIANT_OPTIONS)
def test_config_takes_size_from_experiment_and_architecture_from_network(name):
    def compose_options(*overrides):
        return compose_train_config(f"network={name}", "data.subjects=unused", *overrides, base_overrides=[]).network

    small = tm.create_network(**compose_options("experiment=quick", "network.checkpointing=true"))
    assert (small.architecture, small.arguments["checkpointing"]) == (name, True)
    assert sum(weight.numel() for weight in small.parameters()) < 400_000
    for paper_options in (compose_options("experiment=ixi"), compose_options("experiment=quick", "size=paper")):
        assert set(paper_options) <= {"name", "checkpointing", "diffusion"}


@pytest.mark.parametrize("name", ["diff", "bspline"])
def test_displacement_is_velocity_flow_in_full_resolution_voxels(name, monkeypatch):
    network, shape = create_perturbed_network(2, name, passes=[1]), (24, 30)
    generator, center = np.array([[-0.1, 0.3], [-0.3, 0.05]]), (np.array(shape) - 1) / 2

    def predict_linear_field(features):
        # The voxel coordinates of the head's outputs, and the unit of their values.
        index = np.moveaxis(np.indices(features.shape[2:]), 0, -1)
        coordinates, voxels_per_unit = (2 * index + 0.5, 2) if name == "diff" else (3 * (index - 1), 1)
        return torch.tensor((coordinates - center) @ generator.T / voxels_per_unit).float().movedim(-1, 0)[None]

    monkeypatch.setattr(network.backbone.head, "predict_field", predict_linear_field)
    prediction, points = network(*create_random_tensor(2, 1, 1, *shape)), np.moveaxis(np.indices(shape), 0, -1) - center
    expected = {"displacement": linalg.expm(generator) - np.eye(2), "regularised": generator}
    for field, matrix in expected.items():
        actual = getattr(prediction, field)[0].movedim(0, -1)
        np.testing.assert_allclose(actual[1:-1, 1:-1], (points @ matrix.T)[1:-1, 1:-1], atol=0.01)


def test_bspline_samples_features_at_control_points(monkeypatch):
    network, shape = create_perturbed_network(2, "bspline"), (20, 31)
    features, layer_inputs = create_random_tensor(1, 8, 10, 16), []
    monkeypatch.setattr(network.backbone, "features", lambda *arguments: features)
    network.control[0].register_forward_pre_hook(lambda layer, inputs: layer_inputs.append(inputs[0]))
    network.predict_control_points(torch.zeros(1, 2, *shape))
    interpolator = interpolate.RegularGridInterpolator(
        [2 * np.arange(length) + 0.5 for length in (10, 16)], features[0, 3].numpy()
    )
    assert layer_inputs[0][0, 3, 4, 9] == pytest.approx(interpolator([3 * 3, 8 * 3])[0], abs=1e-5)


def test_diffusion_and_penalty_sum_to_kl_divergence():
    shape, precision, index = (30, 40), 10.0, np.arange(1200).reshape(30, 40)
    edges = [(index[:-1].ravel(), index[1:].ravel()), (index[:, :-1].ravel(), index[:, 1:].ravel())]
    adjacency = np.zeros((1200, 1200))
    for first, second in edges:
        adjacency[first, second] = adjacency[second, first] = 1
    prior = precision * (np.diag(adjacency.sum(1)) - adjacency)

    def compute_divergences(seed):
        mean = 0.5 * seed * create_random_tensor(1, 2, *shape, seed=seed)
        log_variance = -seed * create_random_tensor(1, 2, *shape, seed=seed + 5)
        components = zip(mean[0].flatten(1).numpy(), log_variance[0].flatten(1).numpy(), strict=True)
        # 2 KL = diag(prior) · exp(v) - sum(v) + mᵀ prior m + constant, for a mean m and a log-variance v.
        expected = sum(np.diag(prior) @ np.exp(v) - v.sum() + m @ prior @ m for m, v in components) / 2 / 1200
        variance_term = compute_kl_variance_term(log_variance, precision) / (precision * 2)
        return float(precision * 2 * (Diffusion()(mean) + variance_term)), expected

    # Subtracting two cases cancels the constant. The tolerance covers the grid having fewer edges than voxels.
    actual, expected = np.subtract(compute_divergences(1), compute_divergences(2))
    assert actual == pytest.approx(expected, rel=0.02)


def test_diff_samples_velocity_only_in_training():
    network = tm.create_network("diff", 2, **VARIANT_OPTIONS["diff"] | {"passes": [1], "half_resolution": False})
    torch.manual_seed(0)
    torch.nn.init.constant_(network.log_variance.bias, 2 * math.log(0.02))
    pair = create_random_tensor(2, 1, 1, 50, 60)
    sampled, mean = network(*pair), network.eval()(*pair)
    assert (sampled.displacement - mean.displacement).std().item() == pytest.approx(0.02, rel=0.06)
    assert torch.equal(sampled.regularised, mean.regularised)
    expected = compute_kl_variance_term(torch.full((1, 2, 50, 60), 2 * math.log(0.02)), 10) / 20
    assert sampled.penalties["kl"].item() == pytest.approx(expected.item(), rel=1e-3)


def test_tvf_composes_time_steps(monkeypatch):
    network, shape = create_perturbed_network(2, "tvf", passes=[1], time_steps=2), (21, 25)
    points = np.moveaxis(np.indices(shape), 0, -1) - (10, 12)
    first, second = np.array([[0.9, 0.1], [0, 0.8]]), np.array([[0.7, 0], [-0.2, 0.8]])
    steps = iter(torch.tensor(points @ matrix.T - points).float().movedim(-1, 0)[None] for matrix in (first, second))
    monkeypatch.setattr(TimeStepDecoder, "forward", lambda *_: next(steps))
    actual = network(*create_random_tensor(2, 1, 1, *shape)).displacement[0].movedim(0, -1)
    np.testing.assert_allclose(actual, points @ (first @ second).T - points, atol=1e-4)


def test_posterior_matches_sample_statistics_and_restores_state():
    network, displacements = create_perturbed_network(3, "bayes", drop_path=0.0), []
    fixed, moving = create_random_tensor(2, 1, 1, 9, 12, 10)
    deterministic, state = network(fixed, moving).displacement, torch.get_rng_state()
    hook = network.register_forward_hook(lambda module, inputs, output: displacements.append(output.displacement))
    posterior = network.posterior(fixed, moving, seed=3)
    hook.remove()
    warped = torch.stack([tm.warp(moving, displacement) for displacement in displacements])
    assert len(displacements) == network.sample_count
    assert posterior.displacement_variance.mean() > 1e-4
    torch.testing.assert_close(
        tuple(posterior), (torch.stack(displacements).mean(0), torch.stack(displacements).var(0), warped.var(0))
    )
    assert torch.equal(network.posterior(fixed, moving, seed=3).displacement, posterior.displacement)
    assert not torch.equal(network.posterior(fixed, moving, seed=4).displacement, posterior.displacement)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(network(fixed, moving).displacement, deterministic)


@pytest.mark.parametrize("layer_suffix", ["attention.dropout", "blocks.0.dropout", "decoder.blocks.0.dropout"])
def test_posterior_uses_every_dropout_layer(layer_suffix):
    network = create_perturbed_network(2, "bayes")
    for name, module in network.named_modules():
        if name.endswith("dropout") and not (
            name.endswith(layer_suffix) and ("decoder" in name) == ("decoder" in layer_suffix)
        ):
            module.p = 0.0
    assert network.posterior(*create_random_tensor(2, 1, 1, 19, 26)).displacement_variance.max() > 1e-8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bayes", {"samples": 1}),
        ("bayes", {"dropout": 1}),
        ("bspline", {"control_spacing": 0}),
        ("bspline", {"control_channels": []}),
        ("bspline", {"legacy_sampler": "no"}),
        ("diff", {"prior_precision": 0}),
        ("diff", {"integration_steps": 200}),
        ("diff", {"samples": 3}),
        ("tvf", {"time_steps": 1.5}),
        ("tvf", {"patch_size": 2, "half_resolution": True}),
        ("voxelmorph", {"decoder_channels": [8]}),
        ("voxelmorph", {"checkpointing": "yes"}),
    ],
)
def test_variant_rejects_invalid_option(name, options):
    with pytest.raises(tm.InputError, match=f"option {next(iter(options))}"):
        tm.create_network(name, **options)
