import numpy as np
import pytest
import torch

import transmorph as tm
from tests.helpers.models import create_perturbed_model
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_random_tensor,
    sample_foreground_points,
)
from transmorph.geometry.random import create_random_field
from transmorph.networks.base import Prediction
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.memory import memory_need
from transmorph.ops.derivatives import compute_jacobian_determinant
from transmorph.ops.filter import compute_box_mean
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.registration.learned import stage
from transmorph.registration.learned.stage import BYTES_PER_GB, NetworkStage
from transmorph.registration.learned.tiling import Tiling
from transmorph.stage import ImagePair

SHAPE = (150, 110)


@pytest.fixture(scope="module")
def case():
    moving, labels = create_head_phantom(create_axis_aligned_grid((*SHAPE, 1), 1.0))
    true_transform = create_random_field(moving.grid, np.random.default_rng(0), 2, 40)
    return tm.resample(moving, moving.grid, true_transform), moving, true_transform, sample_foreground_points(labels)


def create_model(name, **options):
    torch.manual_seed(0)
    network = tm.create_network(name, 2) if name == "pyramid" else create_perturbed_model(2, name, **options).network
    return TrainedModel(network, NetworkPreprocessor((1.0, 1.0), "RA"))


def compute_half_memory_gb(model):
    return memory_need(model.network, SHAPE) / BYTES_PER_GB / 2


@pytest.mark.parametrize("seed", range(5))
def test_tiling_fits_constraint_and_reproduces_local_filter(seed):
    rng = np.random.default_rng(seed)
    shape, max_voxel_count = (*rng.integers(1, 220, 2).tolist(), 70), rng.integers(64**3, 100**3)
    tiling = Tiling.from_constraint(shape, lambda tile_shape: np.prod(tile_shape) <= max_voxel_count)
    image = create_random_tensor(1, 1, *shape, seed=seed)
    assert np.prod(tiling.tile_shape) <= max_voxel_count
    assert (len(tiling) > 1) == (np.prod(shape) > max_voxel_count)
    torch.testing.assert_close(
        tiling.map_and_blend(lambda _, tile: compute_box_mean(tile, (4, 4, 4)), image),
        compute_box_mean(image, (4, 4, 4)),
    )


def test_tiling_blends_monotonically():
    tiling, image = Tiling((200, 3), (3, 1)), torch.zeros(1, 1, 200, 3)
    actual = tiling.map_and_blend(lambda tile_index, tile: tile + tile_index, image)[0, 0, :, 0]
    assert (actual[0], actual[-1]) == (0, 2)
    assert 0 <= actual.diff().min() <= actual.diff().max() <= 1 / 15


def test_model_memory_bounds_tiles_and_preserves_accuracy(case):
    fixed, moving, true_transform, points = case
    model, input_shapes = create_model("pyramid"), []
    untiled = tm.register(fixed, moving, stages="model", model=model)
    model.network.register_forward_pre_hook(lambda _, images: input_shapes.append(images[0].shape[2:]))
    tiled = tm.register(fixed, moving, stages="model", model=model, model_memory=compute_half_memory_gb(model))
    (untiled_record,), (tiled_record,) = untiled.metrics["stages"], tiled.metrics["stages"]
    assert untiled_record["memory_need_gb"] == tiled_record["memory_need_gb"] == 2 * compute_half_memory_gb(model)
    assert untiled_record["slabs"] == 1 < tiled_record["slabs"] == len(input_shapes)
    assert (
        max(memory_need(model.network, tile_shape) for tile_shape in input_shapes)
        <= compute_half_memory_gb(model) * BYTES_PER_GB
    )
    untiled_error = compute_mean_error(untiled.transform, true_transform, points)
    assert compute_mean_error(tiled.transform, true_transform, points) < 1.15 * untiled_error
    mean_displacement = compute_mean_error(tm.Affine(), untiled.transform, points)
    assert compute_mean_error(tiled.transform, untiled.transform, points) < 0.2 * mean_displacement


@pytest.mark.parametrize(("free_bytes", "tile_count"), [(BYTES_PER_GB, 1), (0, 12)])
def test_tile_count_defaults_to_available_memory(case, monkeypatch, free_bytes, tile_count):
    monkeypatch.setattr(stage, "get_available_memory", lambda device: free_bytes)
    result = NetworkStage(create_model("voxelmorph"))(ImagePair(*case[:2]), tm.Affine())
    assert result.diagnostics["slabs"] == tile_count


def test_opposing_tiles_do_not_fold(case, monkeypatch):
    model, translations = create_model("transmorph"), iter([10.0, -10.0] * 6)
    monkeypatch.setattr(
        model.network, "forward", lambda tile, *_: Prediction(torch.full((1, 2, *tile.shape[2:]), next(translations)))
    )
    actual = NetworkStage(model, memory=compute_half_memory_gb(model))(ImagePair(*case[:2]), tm.Affine()).transform
    assert compute_jacobian_determinant(actual.shift_on(case[0].grid)).min() > 0


def test_tiling_blends_uncertainty_maps(case):
    model, pair = create_model("bayes", samples=12, passes=[1]), ImagePair(*case[:2])
    untiled, tiled = (
        NetworkStage(model, memory=memory)(pair, tm.Affine()) for memory in (None, compute_half_memory_gb(model))
    )
    assert tiled.diagnostics["slabs"] > 1
    for name, image in untiled.maps.items():
        assert tiled.maps[name].grid.matches(image.grid)
        assert tiled.maps[name].data.mean().item() == pytest.approx(image.data.mean().item(), rel=0.3)


def test_affine_network_downsamples_to_fit_memory(case, monkeypatch):
    model, pair = create_model("affine", passes=[1]), ImagePair(*case[:2], initial_transform=tm.Affine())
    parameters = torch.tensor([[[0.05, 0.0, 3.0], [0.1, -0.02, -2.0]]], dtype=torch.float64)
    monkeypatch.setattr(model.network, "_estimate_parameters", lambda *_: parameters)
    full_resolution, coarse = (
        NetworkStage(model, memory=memory)(pair, pair.initial_transform)
        for memory in (None, compute_half_memory_gb(model))
    )
    assert memory_need(model.network, coarse.diagnostics["grid"][1:]) <= compute_half_memory_gb(model) * BYTES_PER_GB
    np.testing.assert_allclose(coarse.transform.matrix, full_resolution.transform.matrix, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_memory": 1e-5}, "too low .* Allow 0.01 GB or more"),
        ({"model_memory": 0}, "number of GB"),
        ({"model_memory": "4G"}, "number of GB"),
        ({"model_memory": 4, "model": None}, "for a trained network"),
    ],
)
def test_register_rejects_invalid_model_memory(case, options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.register(*case[:2], **{"model": create_model("voxelmorph")} | options)
