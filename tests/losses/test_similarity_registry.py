import math
from importlib.resources import files

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from scipy.spatial.transform import Rotation

import transmorph as tm
from tests.helpers.phantoms import (
    compute_mean_error,
    create_axis_aligned_grid,
    create_head_phantom,
    create_random_tensor,
    remap_intensities,
    replace_data,
    sample_foreground_points,
    transform_header,
)
from tests.losses.oracles import create_oracle_case
from transmorph import losses
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.transform import Affine, DisplacementFieldTransform
from transmorph.solvers.metrics import METRICS, create_similarity, resolve_metric

CONFIGS = files("transmorph.configs") / "similarity"
MONOMODAL_METRICS = ("mse", "sad", "ncc", "robust-ncc", "lncc", "ssim")
ALPHA_MEASURES = (losses.AlphaMutualInformation, losses.JensenRenyi, losses.JensenTsallis, losses.JensenArimoto)
IMAGE, LABELS = create_head_phantom(create_axis_aligned_grid((48, 56, 1), 2.0))


def instantiate_config(name):
    config = OmegaConf.load(str(CONFIGS / f"{name}.yaml"))
    return instantiate(config, _convert_="all", _execution_whitelist_="transmorph.losses.*")


def create_correlated_pair(*shape, dtype=torch.float32):
    fixed = create_random_tensor(*shape, dtype=dtype)
    return fixed, 0.7 * fixed + 0.3 * create_random_tensor(*shape, seed=1, dtype=dtype)


def check_oracle_value(name):
    fixed, warped, expected, tolerance = create_oracle_case(name)
    value = create_similarity(name)(*(torch.tensor(image).float()[None, None] for image in (fixed, warped)))
    assert value.item() == pytest.approx(expected, rel=tolerance)


def check_gradient(name):
    images = [image.requires_grad_() for image in create_correlated_pair(2, 1, 10, 4, 3, dtype=torch.float64)]
    weight = create_random_tensor(2, 1, 10, 4, 3, seed=2, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda *pair: create_similarity(name)(*pair, weight), images, fast_mode=True, atol=1e-7
    )


def check_rigid_registration(name):
    true_transform = create_affine_matrix(Rotation.from_euler("z", 12, degrees=True).as_matrix(), (7, -5, 0))
    moving = transform_header(IMAGE if name in MONOMODAL_METRICS else remap_intensities(IMAGE), true_transform)
    result = tm.register(IMAGE, moving, stages="rigid", metric=name)
    error_mm = compute_mean_error(result.transform, Affine(true_transform), sample_foreground_points(LABELS))
    assert error_mm < 0.5  # A quarter of a pixel.


def check_training_step(name):
    fixed = IMAGE.data[None, ..., 0] / IMAGE.data.max()
    moving, loss = fixed.roll(1, 2), instantiate_config(name)
    torch.manual_seed(0)
    network = tm.create_network("transmorph", 2, embed_dim=6, depths=(1, 1), heads=(1, 1), drop_path=0.0)
    values = []
    for _ in range(2):
        torch.manual_seed(0)
        # Linear interpolation is not differentiable at the voxel centres.
        displacement = network(fixed, moving).displacement + 0.25
        values.append(loss(fixed, tm.warp(moving, displacement)))
        values[-1].backward()
        torch.optim.Adam(network.parameters(), 1e-4).step()
    assert values[1] < values[0]


@pytest.mark.parametrize("check", [check_oracle_value, check_gradient, check_rigid_registration, check_training_step])
@pytest.mark.parametrize("name", METRICS)
def test_registered_similarity_passes_check(name, check):
    check(name)


@pytest.mark.parametrize("name", [name for name in METRICS if create_similarity(name).local])
def test_local_similarity_drives_dense_stage(name):
    displacement = 2 * torch.sin(torch.tensor(np.indices(IMAGE.grid.shape), dtype=torch.float32)[[1, 0, 2]] / 9)[None]
    fixed = replace_data(IMAGE, tm.warp(IMAGE.data[None], displacement)[0])
    true_transform, points = (
        DisplacementFieldTransform.from_displacement(displacement, IMAGE.grid),
        sample_foreground_points(LABELS),
    )
    moving = IMAGE if name in MONOMODAL_METRICS else remap_intensities(IMAGE)
    if name in ("cr", "conditional-cr"):  # After smoothing, a non-monotonic intensity mapping is no longer a function.
        moving = replace_data(IMAGE, (1000 - IMAGE.data) ** 2)
    result = tm.register(fixed, moving, stages="dense", metric=name, quality="fast")
    assert compute_mean_error(result.transform, true_transform, points) < 0.5 * compute_mean_error(
        Affine(), true_transform, points
    )


@pytest.mark.parametrize("name", sorted(file.name.removesuffix(".yaml") for file in CONFIGS.iterdir()))
def test_config_instantiates_named_similarity(name):
    loss = instantiate_config(name)
    loss_class = type(create_similarity(name.replace("paper-ncc", "lncc").removeprefix("paper-")))
    assert type(getattr(loss, "loss", loss)) is loss_class


def test_weighted_forwards_options():
    pair = create_correlated_pair(1, 1, 12, 13)
    weighted = losses.Weighted(losses.MutualInformation, 3, bins=8)
    torch.testing.assert_close(weighted(*pair, pair[0] > 0.2), 3 * losses.MutualInformation(8)(*pair, pair[0] > 0.2))


@pytest.mark.parametrize("alpha", [0.9999, 1.0001])
@pytest.mark.parametrize("loss_class", ALPHA_MEASURES)
def test_alpha_measures_tend_to_mutual_information(loss_class, alpha):
    pair = create_correlated_pair(1, 1, 30, 40, dtype=torch.float64)
    assert loss_class(alpha)(*pair).item() == pytest.approx(losses.MutualInformation()(*pair).item(), rel=1e-3)


@pytest.mark.parametrize(
    "name", [name for name in METRICS if isinstance(create_similarity(name), losses.InformationMeasure)]
)
def test_information_measures_are_zero_for_independent_histograms(name):
    joint = create_random_tensor(2, 3, 8, 1) * create_random_tensor(2, 3, 1, 11, seed=1)
    tolerance = 0.01 if name == "robust-ncc" else 1e-5  # Reweighting correlates skewed marginals slightly.
    torch.testing.assert_close(
        create_similarity(name).measure_histogram(joint), torch.zeros(2, 3), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("name", [name for name in METRICS if hasattr(create_similarity(name), "parzen")])
def test_histogram_similarities_support_gaussian_window(name):
    pair, loss = create_correlated_pair(1, 1, 30, 40), METRICS[name].factory(parzen="gaussian")
    assert loss(*pair) != create_similarity(name)(*pair)
    assert loss(*pair) == pytest.approx(create_similarity(name)(*pair), rel=0.5)


@pytest.mark.parametrize("name", METRICS)
def test_only_pointwise_similarities_ignore_voxel_layout(name):
    loss, pair = create_similarity(name), create_correlated_pair(1, 1, 40, 50, dtype=torch.float64)
    scattered = (image.reshape(1, 1, 1, *((1, -1) if loss.pointwise else (50, 40))) for image in pair)
    assert math.isclose(loss(*scattered), loss(*pair), rel_tol=1e-9) == loss.pointwise


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("name", "to_sum_of_squares"), [("mse", lambda loss: loss), ("ncc", lambda loss: 2 + 2 * loss)]
)
def test_squared_residuals_sum_to_loss(name, to_sum_of_squares, masked):
    loss = create_similarity(name)
    arguments = *create_correlated_pair(2, 3, 5, 6, 7), create_random_tensor(2, 1, 5, 6, 7, seed=2) if masked else None
    assert loss.least_squares
    torch.testing.assert_close(
        loss.residuals(*arguments).square().sum((1, 2, 3, 4)), to_sum_of_squares(loss.measure(*arguments))
    )


def test_robust_ncc_is_less_sensitive_to_outliers():
    fixed, warped = create_correlated_pair(1, 1, 50, 60)
    corrupted = torch.where(create_random_tensor(1, 1, 50, 60, seed=2) < 0.05, 1 - fixed, warped)
    ncc_change, robust_change = (
        loss(fixed, corrupted) - loss(fixed, warped) for loss in (losses.NCC(), losses.RobustNCC())
    )
    assert 0 < robust_change < ncc_change / 3


def test_neighbour_graph_detects_cross_channel_dependence():
    fixed = create_random_tensor(1, 2, 50, 60)
    swapped = fixed.flip(1)
    assert losses.MutualInformation()(fixed, swapped) > -0.1
    assert losses.NeighbourGraph()(fixed, swapped) < -2


def test_reference_histogram_is_independent_of_block_size(monkeypatch):
    pair, similarities = (
        create_correlated_pair(1, 1, 40, 50),
        (losses.MutualInformation.paper(), losses.LocalMutualInformation.paper()),
    )
    expected = [loss(*pair) for loss in similarities]
    monkeypatch.setattr("transmorph.ops.histogram._REFERENCE_BLOCK_SIZE", 300)
    torch.testing.assert_close([loss(*pair) for loss in similarities], expected)


def test_resolve_metric_normalizes_spelling_and_aliases():
    spellings = ("SSD", "Ecc", " Jensen_Rényi", "AUTO", "LNCC")
    assert [resolve_metric(name) for name in spellings] == ["mse", "ncc", "jensen-renyi", "auto", "lncc"]
    with pytest.raises(tm.InputError, match=r"Unknown metric 'cc'.*auto, mse.*knn-graph"):
        resolve_metric("cc")


@pytest.mark.parametrize(
    ("loss_class", "options"),
    [
        (losses.JensenArimoto, {"alpha": 1}),
        (losses.MutualInformation, {"bins": 10**6}),
        (losses.RegionalMutualInformation, {"cell": 1}),
        (losses.LocalMutualInformation, {"bins": 256}),
        (losses.NeighbourGraph, {"samples": 5}),
        (losses.NormalisedGradientFields, {"floor": 0}),
        (losses.SSIM, {"sigma": np.nan}),
    ],
)
def test_similarity_rejects_invalid_options(loss_class, options):
    with pytest.raises(tm.InputError, match=next(iter(options))):
        loss_class(**options)
