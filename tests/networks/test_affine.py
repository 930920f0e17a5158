import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import transmorph as tm
from tests.helpers.models import VARIANT_OPTIONS, create_perturbed_network
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_random_tensor,
    sample_foreground_points,
)
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.networks import affine
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.preprocessing.network_input import NetworkPreprocessor


def test_affine_matrices_have_identity_jacobian_and_positive_determinant():
    zero = torch.zeros(1, 3, 4, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(
        lambda parameters: affine.build_affine_matrices(parameters)[:, :3], zero
    )
    torch.testing.assert_close(jacobian.view(12, 12), torch.eye(12, dtype=torch.float64))
    parameters = 20 * create_random_tensor(100, 3, 4, dtype=torch.float64) - 10
    assert (torch.linalg.det(affine.build_affine_matrices(parameters)) > 0).all()


def test_affine_network_rotation_is_rigid_on_anisotropic_grid(monkeypatch):
    network, shape, spacing = create_perturbed_network(3, "affine", passes=[2]), (9, 20, 12), np.array([3.0, 0.8, 1.5])
    rotation, translation = np.array([0.2, -0.4, 0.3]), np.array([4.0, -2.0, 1.0])
    parameters = torch.tensor(np.column_stack((np.cross(np.eye(3), rotation), translation)))[None]
    monkeypatch.setattr(network, "_estimate_parameters", lambda *_: parameters)
    network.set_spacing(tuple(spacing))
    prediction, indices = network(*create_random_tensor(2, 1, 1, *shape)), np.indices(shape).reshape(3, -1).T
    points = (indices - (np.array(shape) - 1) / 2) * spacing
    expected = (Rotation.from_rotvec(rotation).apply(points) + translation - points) / spacing
    np.testing.assert_allclose(prediction.displacement[0].flatten(1).T, expected, atol=1e-4)
    np.testing.assert_allclose(
        tm.Affine(prediction.matrix[0].numpy()).map_points(indices) - indices, expected, atol=1e-4
    )


def test_affine_network_learns_translation_and_rotation_without_labels():
    grid = create_axis_aligned_grid((32, 40, 1))
    fixed, labels = create_head_phantom(grid)
    rotations = [create_rotation_matrix(np.radians([0, 0, degrees])) for degrees in (8, -8)]
    true_transforms = [
        tm.Affine(create_affine_matrix(rotation, (offset_mm, -offset_mm / 2, 0)))
        for rotation, offset_mm in zip(rotations, (6, -6), strict=True)
    ]
    moving_images = [tm.resample(fixed, grid, true_transform.inverse()) for true_transform in true_transforms]
    preprocessing = NetworkPreprocessor((4.0, 4.0), "RA")
    fixed_batch, *moving_batch = (
        preprocessing.to_network_layout(
            preprocessing.build_pyramid(image).sample_at(preprocessing.compute_network_grid(grid).positions)[0]
        )
        for image in (fixed, *moving_images)
    )
    fixed_batch, moving_batch = torch.cat((fixed_batch, fixed_batch)), torch.cat(moving_batch)

    torch.manual_seed(0)
    network = tm.create_network("affine", 2, **VARIANT_OPTIONS["affine"] | {"passes": [2, 2]})
    network.set_spacing(preprocessing.spacing)
    optimizer = torch.optim.Adam(network.parameters())
    for lr in np.linspace(1e-2, 0, 80):
        optimizer.param_groups[0]["lr"] = float(lr)
        optimizer.zero_grad()
        (
            tm.warp(moving_batch, network(fixed_batch, moving_batch).displacement) - fixed_batch
        ).square().mean().backward()
        optimizer.step()

    points = sample_foreground_points(labels)
    for moving, true_transform in zip(moving_images, true_transforms, strict=True):
        actual = tm.register(
            fixed, moving, stages="model", model=TrainedModel(network, preprocessing), initial=tm.Affine()
        ).transform
        assert isinstance(actual, tm.Affine)
        assert compute_mean_error(actual, true_transform, points) == pytest.approx(
            0, abs=0.1 * compute_mean_error(tm.Affine(), true_transform, points)
        )
