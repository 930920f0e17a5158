"""Training steps on a GPU match those on the CPU, and do not synchronize with the host."""

import numpy as np
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

import transmorph as tm
from tests.cuda.simulated_gpu import DEVICE
from tests.helpers.training import SLICE_SHAPE, read_logged_metric, train_model, write_subjects
from transmorph.ops.kernels import plain_forms, select_kernels
from transmorph.runtime.device import generate_normal_noise
from transmorph.runtime.graphs import GraphedFunction
from transmorph.training import module, trainer
from transmorph.training.data import datamodule
from transmorph.training.data.dataset import PairDataset
from transmorph.training.module import FINITE_CHECK_INTERVAL

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")


@pytest.fixture
def gpu(gpu, monkeypatch):
    """Run Lightning's CPU accelerator on the simulated GPU."""
    if not gpu.is_real:
        original = trainer.Trainer
        cpu_options = {"accelerator": "cpu", "devices": 1}
        monkeypatch.setattr(CPUAccelerator, "setup_device", lambda self, device: None)
        monkeypatch.setattr(
            trainer,
            "Trainer",
            lambda **options: original(**options | cpu_options | {"strategy": SingleDeviceStrategy(DEVICE)}),
        )
    return gpu


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """The options of a run, and its directory on the CPU."""
    directory = tmp_path_factory.mktemp("reference_run")
    options = [f"data.subjects={write_subjects(directory)}", "steps=6", "loss.dice=0.5", "trainer.gradient_clip_val=1"]
    train_model(directory / "run", *options)
    return [*options, "data.workers=0"], directory / "run"


def assert_runs_match(actual, expected, tolerance):
    for column in ("train/loss", "val/loss"):
        assert read_logged_metric(actual, column) == pytest.approx(read_logged_metric(expected, column), abs=tolerance)
    assert read_logged_metric(actual, "train/diffusion")[6] > 0.2 * read_logged_metric(expected, "train/diffusion")[6]
    assert {weight.device.type for weight in tm.load_model(actual).parameters()} == {"cpu"}


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ("precision=32-true", 0.01),
        ("precision=auto", 0.05),
        ("precision=16-mixed", 0.05),
        ("precision=auto data.workers=2", 0.05),
        ("precision=auto compile=true", 0.05),
    ],
)
def test_training_matches_cpu(gpu, reference_run, tmp_path, overrides, tolerance):
    if not gpu.is_real and overrides not in ("precision=32-true", "precision=auto"):
        pytest.skip("needs a real GPU")
    options, expected = reference_run
    with gpu() as device:
        train_model(tmp_path, *options, f"device={device}", *overrides.split())
    assert_runs_match(tmp_path, expected, tolerance)


def test_compile_traces_training_step_once_and_skips_validation(tmp_path, monkeypatch):
    """The graphs run eagerly, since code generation would take a minute."""
    graphs, original = [], torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(torch.is_grad_enabled())
        return graph

    options = [f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE)}", "steps=6", "validation.times=2"]
    options += ["++network.passes=[1]", "++network.cues=false", "similarity=ncc"]
    monkeypatch.setattr(
        torch, "compile", lambda function, **overrides: original(function, backend=record_graph, **overrides)
    )
    with plain_forms():
        for name in ("false", "true"):
            train_model(tmp_path / name, *options, f"compile={name}")
    assert graphs == [True] * 3  # The network, the similarity and the diffusion.
    assert_runs_match(tmp_path / "true", tmp_path / "false", 1e-5)


def test_training_steps_do_not_synchronize_between_logs(gpu, tmp_path):
    options = [f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE)}", "data.workers=0", "save_seconds=1000"]
    options += ["precision=auto", "loss.inverse=1", "++loss.similarity.mask=[1,2]"]
    options += [
        "trainer.gradient_clip_val=1"
    ] * gpu.is_real  # Clipping reads the device in C++, bypassing the simulation.
    with gpu() as device:
        short_run, long_run = (
            gpu.record_synchronizations(
                lambda count=steps: train_model(tmp_path / str(count), *options, f"steps={count}", f"device={device}")
            )
            for steps in (2, FINITE_CHECK_INTERVAL - 1)
        )
    assert long_run == short_run != []


@pytest.mark.cuda
def test_training_steps_are_replayed_with_the_gradients_of_eager_steps(reference_run, tmp_path, monkeypatch):
    options, replays, replay = [*reference_run[0], "device=cuda", "precision=32-true"], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    with select_kernels("triton"):
        train_model(tmp_path / "graphed", *options)
        monkeypatch.setattr(GraphedFunction, "_fits_in_memory", lambda function: False)
        train_model(tmp_path / "eager", *options)
    assert len(replays) == 5
    assert_runs_match(tmp_path / "graphed", tmp_path / "eager", 1e-3)


def test_step_that_computes_its_own_gradients_matches_lightning_backward(reference_run, tmp_path, monkeypatch):
    """The control flow around a CUDA graph, with the graph's function run eagerly on the CPU."""
    options, expected = reference_run
    monkeypatch.setattr(module, "can_use_graphs", lambda *arguments: True)
    monkeypatch.setattr(module, "GraphedFunction", lambda function, device: function)
    train_model(tmp_path, *options)
    torch.testing.assert_close(*(tm.load_model(run).state_dict() for run in (tmp_path, expected)), rtol=0, atol=0)


def test_samples_created_on_the_gpu_match_cpu_samples(gpu, reference_run, tmp_path, monkeypatch):
    calls, create_sample = [], PairDataset.__getitem__

    def record_sample(dataset, index):
        sample = create_sample(dataset, index)
        assert all(tensor.is_cuda for tensor in sample.values())
        calls.append((dataset, index, {name: tensor.cpu() for name, tensor in sample.items()}))
        return sample

    # Noise and bias fields are left out, because a GPU draws them from its own generator.
    augmentations = "flip=0.5 degrees=3 translation=1 deform=1 strip=1 contrast=0.5 mixed=0.5 gamma=0.3 blur=0.8"
    options = [*reference_run[0], "steps=2", *(f"augment.{option}" for option in augmentations.split())]
    options += ["augment.noise=0", "augment.bias=0", "trainer.gradient_clip_val=null"]
    monkeypatch.setattr(PairDataset, "__getitem__", record_sample)
    monkeypatch.setattr(datamodule, "is_triton_enabled", lambda device: True)
    with gpu() as device:
        train_model(tmp_path, *options, f"device={device}")
    assert calls[0][0].data.move_cache_to(torch.device("cpu"))
    for dataset, index, actual in calls:
        expected = create_sample(dataset, index)
        assert actual.keys() == expected.keys()
        # A position within rounding of a voxel's edge can take the neighbor's label, and with it another mask.
        assert all(((actual[name] - expected[name]).abs() > 1e-3).float().mean() < 0.01 for name in expected)


@pytest.mark.cuda
def test_noise_and_bias_on_the_gpu_depend_only_on_the_seed():
    first, second, other = (
        generate_normal_noise(np.random.default_rng(seed), (100, 100), torch.device("cuda")) for seed in (0, 0, 1)
    )
    assert first.equal(second)
    assert not first.equal(other)
    assert first.std().item() == pytest.approx(1, abs=0.05)
