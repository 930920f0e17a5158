"""MONAI's images as inputs, and its networks as baselines."""

import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor, list_data_collate

import transmorph as tm
from tests.helpers.library_images import OBLIQUE_GRID, assert_same_image, assert_workflows_accept
from tests.helpers.phantoms import create_random_tensor
from tests.helpers.training import SLICE_SHAPE, train_model, write_subjects
from transmorph.io.coordinates import PlanarGrid

PLANAR_GRID = PlanarGrid((9, 7, 1), np.array([[0, 2, 0, 5], [-1, 0, 0, 9], [0, 0, 1, 0], [0, 0, 0, 1.0]]))


def test_workflows_accept_meta_tensors(tmp_path):
    assert_workflows_accept(transforms.LoadImage(ensure_channel_first=True), tmp_path)


@pytest.mark.parametrize("is_channel_first", [False, True])
@pytest.mark.parametrize(("grid", "channel_count"), [(OBLIQUE_GRID, 1), (OBLIQUE_GRID, 3), (PLANAR_GRID, 1)])
def test_loaded_meta_tensor_equals_its_file(tmp_path, grid, channel_count, is_channel_first):
    image = tm.Image(create_random_tensor(channel_count, *grid.shape), grid)
    tm.write_image(image, tmp_path / "image.nii")
    tensor = transforms.LoadImage(ensure_channel_first=is_channel_first)(tmp_path / "image.nii")
    assert_same_image(tm.read_image(tensor), image)
    assert_same_image(tm.read_image(image.to_monai()), image)


@pytest.mark.parametrize("grid", [OBLIQUE_GRID, PLANAR_GRID])
def test_transformed_meta_tensor_stays_in_place(grid):
    image = tm.Image(create_random_tensor(2, *grid.shape), grid)
    transform = transforms.Compose([transforms.Rotate90(), transforms.Flip(0), transforms.BorderPad(2)])
    assert_same_image(tm.resample(tm.read_image(transform(image.to_monai())), grid), image)


def test_lps_meta_tensor_is_converted_to_ras():
    tensor = MetaTensor(torch.ones(1, 4, 5, 6), affine=torch.eye(4), meta={"space": "LPS"})
    np.testing.assert_array_equal(tm.read_image(tensor).grid.affine, np.diag([-1, -1, 1, 1]))


def test_batch_and_pending_transforms_are_rejected():
    tensor = MetaTensor(torch.ones(1, 4, 5))
    with pytest.raises(tm.InputError, match="decollate_batch"):
        tm.read_image(list_data_collate([tensor, tensor]))
    with pytest.raises(tm.InputError, match="ApplyPending"):
        tm.read_image(transforms.Flip(0, lazy=True)(tensor))


def test_voxelmorph_displacement_has_monai_convention():
    torch.manual_seed(0)
    network, (fixed, moving) = tm.create_network("monai-voxelmorph"), create_random_tensor(2, 1, 1, 16, 24, 8)
    network.net.backbone.net[1].final_conv_out.conv.bias.data = torch.tensor([1.5, -0.7, 0.3])
    actual, expected = tm.warp(moving, network(fixed, moving).displacement), network.net(moving, fixed)[0]
    torch.testing.assert_close(*(x[..., 3:-3, 3:-3, 2:-2] for x in (actual, expected)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["monai-voxelmorph", "monai-regunet"])
def test_baseline_trains_from_its_config_and_registers(tmp_path, name):
    overrides = [f"network={name}", "steps=3", "device=cpu", "data.align=false"]
    path = train_model(
        tmp_path / "run", f"data.subjects={write_subjects(tmp_path, SLICE_SHAPE)}", base_overrides=overrides
    )
    assert tm.load_model(path).architecture == name
    result = tm.register(tmp_path / "0_image.nii", tmp_path / "1_image.nii", stages="model", model=path)
    assert result.transform.shift_on(result.warped.grid).abs().max() > 0
    assert tm.create_network(name)(*create_random_tensor(2, 1, 1, 9, 17, 7)).displacement.shape == (1, 3, 9, 17, 7)
