"""The Triton kernels equal the reference implementations: on a GPU if there is one, and else in the interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, create_random_tensor
from transmorph.geometry.grid import create_affine_matrix
from transmorph.losses.dice import LabelOverlap
from transmorph.ops import conv, cuda
from transmorph.ops.kernels import can_use_triton, plain_forms, select_kernels
from transmorph.ops.linear_step import LinearStepConfig, create_linear_stepper
from transmorph.ops.sample import SamplingGrid, sample_linear, sample_nearest
from transmorph.ops.verification import KERNEL_CASES, KERNEL_TOLERANCE, measure_kernel_error
from transmorph.solvers.auto.schedule import LevelConfig
from transmorph.solvers.dense.level import solve_level
from transmorph.solvers.linear.gauss_newton import LinearLevelSolver
from transmorph.solvers.metrics import create_similarity
from transmorph.stage import ImagePair

ROOT = Path(__file__).parents[2]


def speed_up_interpreter(monkeypatch):
    """Skip two steps that take half of the interpreter's time and have no effect on these kernels."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It computes overflow checks, but evaluates them only in debug mode.
    monkeypatch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))
    call_function = InterpretedFunction.__call__

    def call_device_function(function, *arguments, **options):
        """Each call would patch `triton.language` again, which the launch of the calling kernel has done."""
        if function.fn.__module__.startswith("transmorph."):
            return function.rewrite()(*arguments, **options)
        return call_function(function, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_device_function)


@pytest.fixture(
    params=[pytest.param("cuda:0", marks=pytest.mark.cuda), pytest.param("cpu", marks=pytest.mark.triton)],
    ids=["cuda", "interpreter"],
)
def device(request, monkeypatch):
    if request.param == "cpu":
        speed_up_interpreter(monkeypatch)
    with select_kernels("triton"):
        assert can_use_triton(torch.ones(1, device=request.param))
        yield torch.device(request.param)


def create_translated_pair(shape, device):
    fixed = create_head_phantom(create_axis_aligned_grid(shape, 6.0))[0]
    moving = tm.resample(fixed, fixed.grid, tm.Affine(create_affine_matrix(offset=(-3, 2, 0))))
    return ImagePair(fixed, moving, device=device)


def run_dense_level(pair, iterations, initial_transform):
    level = LevelConfig(1, iterations, gradient_sigma=0.7, field_sigma=0.62)
    start = torch.zeros(1, 3, *pair.fixed.grid.shape, device=pair.device)
    arguments = pair.resolution_mm, start, initial_transform, np.eye(3), lambda fraction: None
    return solve_level(pair.fixed, pair.moving, level, *arguments)


@pytest.mark.parametrize("shape", [(7, 10, 9), (1, 6, 5)], ids=["3d", "2d"])
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_kernel_matches_reference(device, name, shape):
    assert measure_kernel_error(name, device, shape) < KERNEL_TOLERANCE


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(37, 50, 43), (90, 70, 1)], ids=["3d", "2d"])
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_kernel_matches_reference_over_many_blocks(name, shape):
    # Among so many positions, float32 and float64 put a few in different cells, where gradient or label jumps.
    has_jumps = "sampling" in name.split() or name == "label overlap"
    assert measure_kernel_error(name, torch.device("cuda", 0), shape) < (0.01 if has_jumps else KERNEL_TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64, torch.float64])
def test_sample_nearest_preserves_dtype_and_fill_value(device, dtype):
    volume = torch.arange(24).view(1, 1, 2, 3, 4).to(device, dtype)
    actual = sample_nearest(volume, SamplingGrid((2, 3, 4), create_affine_matrix(offset=(0, 0, 0.6))), 200)
    assert actual.dtype == dtype
    assert actual.cpu().long().equal(functional.pad(torch.arange(24).view(1, 1, 2, 3, 4), (-1, 1), value=200))


def test_sample_linear_propagates_nan_without_reading_out_of_bounds(device):
    displacement = torch.zeros(1, 3, 2, 2, 2)
    displacement[0, 0, 0, 0, 0], displacement[0, 1, 1, 1, 1] = torch.nan, 1e30
    actual = tm.warp(torch.ones(1, 1, 2, 2, 2, device=device), displacement.to(device)).flatten().cpu()
    assert actual[0].isnan()
    assert actual[1:].eq(1).all()


def test_sample_linear_rejects_mismatched_displacement(device):
    volume = torch.ones(1, 3, 2, 2, 2, device=device)
    with pytest.raises(ValueError, match="Cannot sample"):
        sample_linear(volume, SamplingGrid((2, 2, 3), displacement=volume))


def test_kernels_reject_more_voxels_than_int32_indexes(device):
    with pytest.raises(ValueError, match="2147483648 voxels"):
        cuda.launch.count_blocks((2048, 1024, 1024))


@pytest.mark.cuda
def test_kernels_index_channels_beyond_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of free GPU memory")
    volume = torch.empty(1, 129, 256, 256, 256, device="cuda").uniform_()
    actual = cuda.filter.filter_axis(volume, torch.tensor([0.0, 1.0], device="cuda"), 0, False)[0, -1, 1:-1]
    assert actual.equal(volume[0, -1, :-2] + volume[0, -1, 2:])


@pytest.mark.parametrize("ndim", [2, 3])
def test_decoder_block_in_bfloat16_matches_pytorch(device, ndim):
    size = (5, 6, 3)[:ndim]
    shapes = (1, 3, *size), (1, 8, *(3, 3, 2)[:ndim]), (5, 11, *(3,) * ndim)
    skip, coarse, weight = (create_random_tensor(*shape, seed=seed) - 0.5 for seed, shape in enumerate(shapes))
    joined = torch.cat((conv.upsample_2x(coarse, size), skip), 1)
    convolved = (functional.conv2d, functional.conv3d)[ndim - 2](joined, weight, padding=1)
    expected = functional.leaky_relu(functional.instance_norm(convolved), conv.LEAKY_RELU_SLOPE)
    with torch.autocast(device.type, torch.bfloat16):
        output = conv.apply_convolution(skip.to(device), weight.to(device), coarse=coarse.to(device), size=size)
        actual = conv.apply_activation(output, normalize=True)
    assert actual.dtype == torch.bfloat16
    # Bfloat16 keeps 8 bits, and values of up to 3 are rounded four times.
    torch.testing.assert_close(actual.float().cpu(), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("moving_label", [0, 7])
def test_label_overlap_of_constant_2d_maps(device, moving_label):
    fixed, moving = (torch.full((1, 1, 4, 5), label, device=device) for label in (7, moving_label))
    actual = LabelOverlap(smoothing=0)(fixed, moving, torch.full((1, 2, 4, 5), 0.3, device=device))
    assert actual.item() == pytest.approx(float(moving_label != 7), abs=1e-6)


def test_linear_stepper_stops_changing_after_convergence(device):
    points = torch.tensor([[1.0, 2, 3, 1]], device=device)
    geometry = (1, 1, 1), np.eye(4), np.eye(4), np.zeros(3), np.eye(3), points
    config = LinearStepConfig(*geometry, np.eye(12), np.eye(12), "affine", max_step_size=1.0)
    stepper, gradient = create_linear_stepper(config, np.eye(4)[None], 0.02), torch.ones(1, 3, 1, 1, 1, device=device)
    stepper.step(gradient)
    expected = stepper.fetch_results(points[0, :1])[0]
    # The reversal shrinks the step size below the minimum. Without the stop, the next steps would increase it again.
    for _ in range(3):
        stepper.step(-gradient)
    assert np.linalg.norm(expected - np.eye(4)) == pytest.approx(0.02)
    np.testing.assert_array_equal(stepper.fetch_results(points[0, :1])[0], expected)


def test_torch_compile_traces_through_kernels(device):
    fixed, moving = create_random_tensor(2, 1, 1, 1, 4, 5).to(device)
    displacement = create_random_tensor(1, 3, 1, 4, 5, seed=1).to(device).requires_grad_()
    similarity = tm.losses.LocalNCC(3)

    def compute_loss(field):
        return similarity(fixed, conv.apply_activation(tm.warp(moving, field), normalize=True))

    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    actual, expected = (torch.autograd.grad(loss(displacement), displacement) for loss in (compiled, compute_loss))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_linear_and_dense_solvers_match_reference(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(cuda.launch, "BLOCK_SIZE", 2048)  # The interpreter's time is proportional to the blocks.

    def register_pair(pair):
        solver = LinearLevelSolver(create_similarity("lncc", (1, 1, 1)), pair.fixed, pair.moving)
        matrix = solver(np.eye(4)[None], "rigid", 3, 0.3)[0][0]
        return matrix, run_dense_level(pair, 4, tm.Affine(matrix)).cpu()

    with plain_forms():
        pairs = [create_translated_pair((11, 14, 9), target) for target in (torch.device("cpu"), device)]
        expected_matrix, expected_field = register_pair(pairs[0])
    matrix, field = register_pair(pairs[1])
    assert np.linalg.norm(matrix[:3, 3] - (3, -2, 0)) < 1.5
    assert expected_field.abs().max() > 0.1
    np.testing.assert_allclose(matrix, expected_matrix, atol=1e-3)
    torch.testing.assert_close(field, expected_field, atol=1e-3, rtol=0)


class TrafficCounter(TorchDispatchMode):
    """Counts a launch for each operator that computes a tensor, and the bytes of its arguments and results."""

    def __init__(self):
        super().__init__()
        self.totals = np.zeros(2)

    def count_launch(self, *values):
        leaves = [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]
        self.totals += 1, sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "transmorph":
            with self:  # Its kernels and PyTorch operators count, rather than the call itself.
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or "empty" in operator.__name__):
            self.count_launch(*args, result)
        return result


@pytest.mark.triton
def test_dense_iteration_takes_a_fifth_of_the_reference_launches_and_bytes(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    pair, counter = create_translated_pair((22, 28, 18), torch.device("cpu")), TrafficCounter()
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *arguments, **_: counter.count_launch(*arguments))

    def count_level(mode, iterations):
        counter.totals = np.zeros(2)
        with select_kernels(mode), counter:
            run_dense_level(pair, iterations, tm.Affine())
        return counter.totals

    count_level("reference", 1)  # Fills the pyramid's caches.
    reference, actual = (count_level(mode, 6) - count_level(mode, 5) for mode in ("reference", "triton"))
    print(
        "launches and bytes per voxel:", *(totals / (1, pair.fixed.grid.voxel_count) for totals in (reference, actual))
    )
    assert (actual > 0).all()
    assert (actual <= reference / 5).all()


@pytest.mark.triton
def test_every_kernel_compiles_for_sm_80_and_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # The machine code never runs, so it needs neither the assembler's optimizations nor line numbers.
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "tests.cuda.compile_kernels"]
    actual = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    kernels = [
        name
        for module in cuda.__all__
        for name in vars(getattr(cuda, module))
        if name.startswith("_") and name.endswith("_kernel")
    ]
    assert len(set(kernels)) == len(kernels) > 20
    assert set(actual) == {f"{kernel} sm_{capability}" for kernel in kernels for capability in (80, 90)}
