"""Replaying a CUDA graph gives the result of running its function eagerly."""

import numpy as np
import pytest
import torch

import transmorph as tm
from tests.cuda.cases import LOSSES, create_image_pair, create_inputs, create_phantom_pair
from tests.cuda.networks import ARCHITECTURE_NAMES, create_perturbed_network
from transmorph.ops.kernels import can_use_graphs, select_kernels
from transmorph.runtime.device import copy_to_device
from transmorph.runtime.graphs import GraphedFunction, is_capturable
from transmorph.solvers.auto.schedule import LevelConfig
from transmorph.solvers.dense.level import solve_level
from transmorph.solvers.dense.update_rules import UPDATE_RULES
from transmorph.solvers.linear.gauss_newton import LinearLevelSolver
from transmorph.solvers.metrics import METRICS, create_similarity

SHAPE = (11, 14, 9)
CAPTURABLE_METRICS = [name for name in METRICS if is_capturable(create_similarity(name))]


@pytest.fixture
def device():
    with select_kernels("triton"):
        assert can_use_graphs(torch.device("cuda", 0))
        yield torch.device("cuda", 0)


def assert_graphed_matches_eager(compute_result, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    actual = compute_result()
    monkeypatch.setattr(GraphedFunction, "_fits_in_memory", lambda function: False)
    expected = compute_result()
    assert replays
    assert (actual - expected).norm() <= 1e-3 * expected.norm()  # Atomic additions have no fixed order.


def test_is_capturable_rejects_unknown_classes_and_opt_outs():
    class CustomLoss(tm.losses.MSE):
        pass

    assert is_capturable(tm.losses.MIND())
    assert not is_capturable(tm.losses.NeighbourGraph())
    assert not is_capturable(torch.nn.Sequential(CustomLoss()))
    CustomLoss.capturable = True
    assert is_capturable(torch.nn.Sequential(CustomLoss()))


@pytest.mark.cuda
def test_graphed_function_runs_python_twice_and_reads_new_arguments(device):
    calls = []

    def scale_and_add(values, factor):
        calls.append(factor)
        return values * factor + copy_to_device([1, 2], device, torch.float32)

    graphed = GraphedFunction(scale_and_add, device)
    actual = [graphed(torch.full((2,), float(n), device=device), 10.0 * n).tolist() for n in range(4)]
    assert actual == [[10 * n**2 + 1, 10 * n**2 + 2] for n in range(4)]
    assert len(calls) == 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graphed_function_rejects_a_changing_constant(device):
    values = iter(range(2))
    graphed = GraphedFunction(lambda: copy_to_device([next(values)], device, torch.float32), device)
    graphed()
    with pytest.raises(RuntimeError, match=r"cannot capture values=\[1\]"):
        graphed()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("update_rule", "metric"),
    [*((name, "lncc") for name in UPDATE_RULES), *(("dense", name) for name in CAPTURABLE_METRICS if name != "lncc")],
)
def test_dense_level(device, monkeypatch, update_rule, metric):
    pair = create_image_pair(device, *create_phantom_pair(SHAPE))
    level = LevelConfig(1, 6, 1.0, 0.7, step_decay=0.5, metric=metric, update_rule=update_rule)
    start = torch.zeros(1, 3, *pair.fixed.grid.shape, device=device)
    arguments = pair.fixed, pair.moving, level, pair.resolution_mm, start, tm.Affine(), np.eye(3), lambda fraction: None
    assert_graphed_matches_eager(lambda: solve_level(*arguments), monkeypatch)


@pytest.mark.cuda
@pytest.mark.parametrize("metric", CAPTURABLE_METRICS)
def test_linear_level(device, monkeypatch, metric):
    pair = create_image_pair(device, *create_phantom_pair(SHAPE))
    solver = LinearLevelSolver(create_similarity(metric), pair.fixed, pair.moving)
    assert_graphed_matches_eager(
        lambda: torch.from_numpy(solver(np.eye(4)[None], "affine", 4, 0.3)[0] - np.eye(4)), monkeypatch
    )


def replay_gradient(compute_loss, parameters, inputs):
    """Return the gradient of the third call, whose inputs differ from those that were captured."""

    def compute_gradient(*arguments):
        gradients = torch.autograd.grad(compute_loss(*arguments), parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    graphed = GraphedFunction(compute_gradient, inputs[0].device)
    for seed in range(3):
        torch.manual_seed(seed)
        gradient = graphed(*(tensor.roll(seed, -1) for tensor in inputs))
    return gradient


@pytest.mark.cuda
@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_network_gradient(device, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network = create_perturbed_network(name).train().to(device)

    def compute_loss(fixed, moving):
        return network(fixed[:, :1], moving[:, :1], fixed[:, 1:]).displacement.square().mean()

    arguments = compute_loss, list(network.parameters()), create_inputs(SHAPE, device)[:2]
    assert_graphed_matches_eager(lambda: replay_gradient(*arguments), monkeypatch)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name, (module, _) in LOSSES.items() if is_capturable(module)])
def test_loss_gradient(device, monkeypatch, name):
    fixed, moving, displacement = create_inputs(SHAPE, device)

    def compute_loss(fixed, moving):
        return LOSSES[name][1](fixed, moving, displacement, fixed[:, :1] > 0.2)

    arguments = compute_loss, [displacement.requires_grad_()], (fixed, moving)
    assert_graphed_matches_eager(lambda: replay_gradient(*arguments), monkeypatch)
