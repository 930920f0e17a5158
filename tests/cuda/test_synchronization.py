"""Inner loops do not synchronize with the GPU: no device-to-host reads and no blocking host-to-device copies."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch

import transmorph as tm
from tests.cuda.cases import LOSSES, create_image_pair, create_inputs, create_phantom_pair
from tests.cuda.networks import ARCHITECTURE_NAMES, create_perturbed_network
from transmorph.geometry.transform import Affine
from transmorph.ops.linear_step import LinearStepper
from transmorph.registration.quality.texture_matching import match_texture
from transmorph.runtime.device import start_copy_to_host
from transmorph.solvers.auto.schedule import SCHEDULES
from transmorph.solvers.dense.level import solve_level
from transmorph.solvers.dense.update_rules import UPDATE_RULES
from transmorph.solvers.linear.gauss_newton import LinearLevelSolver
from transmorph.solvers.metrics import create_similarity

SHAPE = (11, 14, 9)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.sum() > 0),
        lambda x: float(x[0]),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 2]],
        lambda x: x.new_tensor([1.0, 2.0]),
        lambda x: torch.tensor([1.0, 2.0], device=x.device),
        lambda x: torch.ones(3).to(x),
    ],
)
def test_synchronization_is_detected(gpu, operation):
    with gpu() as device:
        x = torch.ones(3, device=device)
        assert gpu.record_synchronizations(lambda: operation(x))


def test_started_copies_share_one_synchronization(gpu):
    with gpu() as device:
        getters = [start_copy_to_host(torch.full((2,), value, device=device)) for value in (1, 2)]
        actual = []
        synchronizations = gpu.record_synchronizations(lambda: actual.extend(get()[0].tolist() for get in getters))
    assert (actual, len(synchronizations)) == ([[1, 1], [2, 2]], 1)


@pytest.mark.parametrize(
    ("update_rule", "metric"),
    [*((update_rule, "lncc") for update_rule in UPDATE_RULES), ("dense", "mind"), ("dense", "mi")],
)
def test_dense_solver_iterations_do_not_synchronize(gpu, update_rule, metric):
    with gpu() as device:
        pair = create_image_pair(device, *create_phantom_pair(SHAPE))
        displacement = torch.zeros(1, 3, *pair.fixed.grid.shape, device=device)

        def run_level(iterations):
            level = replace(SCHEDULES["fast"][-1], iterations=iterations, update_rule=update_rule, metric=metric)
            arguments = (
                pair.fixed,
                pair.moving,
                level,
                pair.resolution_mm,
                displacement,
                Affine(),
                np.eye(3),
                lambda fraction: None,
            )
            return gpu.record_synchronizations(lambda: solve_level(*arguments))

        long_run, short_run = run_level(5), run_level(2)
    assert long_run == short_run
    assert long_run == [] or update_rule in ("elastic", "fluid", "flow")  # Their setup synchronizes.


def test_linear_solver_iterations_synchronize_only_in_reference_implementation(gpu):
    with gpu() as device:
        pair = create_image_pair(device, *create_phantom_pair(SHAPE))
        solver = LinearLevelSolver(create_similarity("lncc"), pair.fixed, pair.moving)
        _, long_run, short_run = (  # The first call also completes the solver's setup.
            gpu.record_synchronizations(lambda count=iterations: solver(np.eye(4)[None], "affine", count, 0.5))
            for iterations in (1, 4, 2)
        )
    assert len(long_run) - len(short_run) == (0 if gpu.is_real else 2)


def test_default_registration_synchronizes_fewer_than_40_times(gpu):
    (fixed, _), (moving, _), _ = create_phantom_pair((46, 50, 44))
    with gpu() as device:
        synchronizations = gpu.record_synchronizations(lambda: tm.register(fixed, moving, device=device))
    if not gpu.is_real:  # The reference implementation reads the moments in each step, whereas the kernel does not.
        print(len(synchronizations), "synchronizations with the reference linear step")
        synchronizations = [location for location in synchronizations if not is_in_reference_linear_step(location)]
    print(len(synchronizations), "synchronizations")
    assert 0 < len(synchronizations) < 40, synchronizations


def test_texture_matching_does_not_synchronize(gpu):
    with gpu() as device:
        images = torch.rand(3, 1, 1, *SHAPE).to(device)
        assert not gpu.record_synchronizations(lambda: match_texture(*images, tm.Grid(SHAPE, np.eye(4))))


def is_in_reference_linear_step(location):
    lines, first_line = inspect.getsourcelines(LinearStepper.step)
    return any(location.endswith(f"linear_step:{first_line + offset}") for offset in range(len(lines)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_network_does_not_synchronize(gpu, name, training):
    with gpu() as device, torch.set_grad_enabled(training):
        network, (fixed, moving, _) = (
            create_perturbed_network(name).train(training).to(device),
            create_inputs(SHAPE, device),
        )
        synchronizations = gpu.record_synchronizations(lambda: network(fixed[:, :1], moving[:, :1], fixed[:, 1:]))
    assert synchronizations == []


@pytest.mark.parametrize("name", LOSSES)
def test_loss_does_not_synchronize(gpu, name):
    if name in ("NeighbourGraph", "knn-graph") or (name == "LabelOverlap" and not gpu.is_real):
        pytest.skip("reads the number of labels or of weighted voxels")
    with gpu() as device:
        fixed, moving, displacement = create_inputs(SHAPE, device)
        displacement.requires_grad_()
        assert (
            gpu.record_synchronizations(
                lambda: LOSSES[name][1](fixed, moving, displacement, fixed[:, :1] > 0.2).backward()
            )
            == []
        )
