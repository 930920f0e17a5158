"""The weighted sum of loss terms, their masks and their arguments."""

import pytest
import torch
from torch.nn import functional

from tests.helpers.models import create_perturbed_network
from tests.helpers.training import compose_train_config, read_logged_metric, train_model
from transmorph import losses
from transmorph.errors import InputError
from transmorph.losses.dice import LabelOverlap
from transmorph.networks.base import Prediction
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.warp import warp
from transmorph.training.loss import CompositeLoss
from transmorph.training.loss_terms import create_loss_terms
from transmorph.training.module import RegistrationModule


def create_loss(*options):
    return CompositeLoss.from_terms(create_loss_terms(compose_train_config("data.subjects=unused", *options).loss))


@pytest.fixture(params=[(10, 12), (6, 8, 10)])
def case(request):
    """A batch of two, and a displacement for it."""
    torch.manual_seed(0)
    shape = request.param
    batch = dict(zip(("fixed", "moving", "loss_mask", "fixed_weight"), torch.rand(4, 2, 1, *shape), strict=True))
    batch |= dict(zip(("fixed_labels", "moving_labels"), torch.randint(4, (2, 2, 1, *shape)), strict=True))
    batch |= dict(zip(("fixed_points", "moving_points"), 5 * torch.rand(2, 2, 3, len(shape)), strict=True))
    return batch, torch.randn(2, len(shape), *shape)


def test_loss_is_weighted_sum_of_terms_over_passes(case):
    batch, displacement = case
    velocity, inverse, coarse_displacement = (
        torch.randn_like(displacement),
        torch.randn_like(displacement),
        resize_antialiased(displacement, [4] * len(displacement[0])),
    )
    weights = {
        "diffusion": 2,
        "total_variation": 3,
        "bending": 4,
        "jacobian": 5,
        "inverse": 6,
        "landmarks": 7,
        "dice": 8,
    }
    loss = create_loss(
        *(f"loss.{name}={weight}" for name, weight in weights.items()),
        *("similarity=paper-mse", "+loss.similarity.weight=0.5", "+similarity@loss.terms.sad=sad"),
        "loss.terms.sad.weight=9",
    )
    actual = loss(
        batch, Prediction(displacement, (coarse_displacement,), velocity, {"kl": torch.tensor(11.0)}), inverse
    )

    def compute_pass_loss(displacement, field):
        fixed, moving, mask = (
            resize_antialiased(batch[name], displacement.shape[2:]) for name in ("fixed", "moving", "loss_mask")
        )
        images = fixed, warp(moving, displacement), mask
        regularization = (
            2 * losses.Diffusion()(field) + 3 * losses.TotalVariation()(field) + 4 * losses.Bending()(field)
        )
        return (
            0.5 * losses.MSE()(*images)
            + 9 * losses.SAD()(*images)
            + regularization
            + 5 * losses.JacobianPenalty()(displacement)
        )

    expected = (
        compute_pass_loss(displacement, velocity)
        + 0.5 * compute_pass_loss(coarse_displacement, coarse_displacement)
        + 11
    )
    expected += 6 * losses.InverseConsistency()(displacement, inverse)
    expected += 7 * losses.LandmarkDistance()(displacement, batch["fixed_points"], batch["moving_points"])
    expected += 8 * LabelOverlap()(batch["fixed_labels"], batch["moving_labels"], displacement)
    torch.testing.assert_close(actual["loss"], expected)
    torch.testing.assert_close((actual["diffusion"], actual["kl"]), (losses.Diffusion()(velocity), torch.tensor(11.0)))


def test_constructor_matches_default_config(case):
    default_loss = CompositeLoss(losses.LocalNCC(intensity_range=(0, 1)), 1.0, 2.0)
    torch.testing.assert_close(
        *(loss(case[0], Prediction(case[1])) for loss in (default_loss, create_loss("loss.dice=2")))
    )


@pytest.mark.parametrize("mask", ["none", "both", "fixed", "labels", "[1,3]"])
def test_mask_option_selects_voxel_weights(case, mask):
    batch, displacement = case
    labels, loss_mask = batch["fixed_labels"], batch["loss_mask"]
    weights = {"both": loss_mask, "fixed": batch["fixed_weight"], "labels": loss_mask * (labels > 0)}
    weight = (weights | {"[1,3]": loss_mask * (labels % 2)}).get(mask)
    bending_override = f"+loss.terms.masked_bending={{_target_:transmorph.losses.Bending,mask:{mask}}}"
    actual = create_loss("similarity=paper-mse", f"+loss.similarity.mask={mask}", bending_override)(
        batch, Prediction(displacement)
    )
    torch.testing.assert_close(actual["masked_bending"], losses.Bending()(displacement, weight))
    torch.testing.assert_close(
        actual["similarity"], losses.MSE()(batch["fixed"], warp(batch["moving"], displacement), weight)
    )


def test_one_hot_dice_matches_paper(case):
    batch, displacement = case
    fixed_one_hot, warped_one_hot = (
        functional.one_hot(batch[f"{role}_labels"][:, 0]).movedim(-1, 1).float() for role in ("fixed", "moving")
    )
    warped_one_hot, fixed_one_hot = warp(warped_one_hot, displacement).flatten(2), fixed_one_hot.flatten(2)
    expected = (
        1
        - (
            2
            * (warped_one_hot * fixed_one_hot).sum(2)
            / (warped_one_hot.square().sum(2) + fixed_one_hot.square().sum(2) + 1e-5)
        ).mean()
    )
    torch.testing.assert_close(create_loss("experiment=oasis")(batch, Prediction(displacement))["dice_loss"], expected)


def test_validation_loss_needs_no_labels_or_points(case):
    batch = {name: case[0][name] for name in ("fixed", "moving", "loss_mask")}
    loss = create_loss("loss.dice=1", "loss.landmarks=1", "+loss.similarity.mask=labels").eval()
    torch.testing.assert_close(loss(batch, Prediction(case[1])), create_loss()(batch, Prediction(case[1])))


def test_non_scalar_loss_is_rejected(case):
    loss = create_loss("+loss.terms.custom={_target_:torch.nn.MSELoss,reduction:none,takes:images,mask:none}")
    with pytest.raises(InputError, match="'custom' must return a scalar"):
        loss(case[0], Prediction(case[1]))


def test_inverse_consistency_loss_decreases_with_weight(tmp_path, slices):
    for weight in (1e-9, 3):
        train_model(tmp_path / str(weight), slices, "steps=25", "optimizer.lr=1e-2", f"loss.inverse={weight}")
    assert (
        read_logged_metric(tmp_path / "3", "val/inverse")[25]
        < 0.5 * read_logged_metric(tmp_path / "1e-09", "val/inverse")[25]
    )


def compute_power_loss(fixed, warped, mask, power=1):
    return ((fixed - warped).abs() ** power * mask).mean()


def compute_detached_loss(fixed, warped, mask):
    return compute_power_loss(fixed, warped, mask).detach()


def test_function_is_accepted_as_loss(case):
    batch, displacement = case
    actual = create_loss(f"+loss.terms.custom={{_target_:{__name__}.compute_power_loss,takes:images,power:3}}")(
        batch, Prediction(displacement)
    )
    torch.testing.assert_close(
        actual["custom"], compute_power_loss(batch["fixed"], warp(batch["moving"], displacement), batch["loss_mask"], 3)
    )


def test_loss_without_gradient_is_rejected(case):
    loss = create_loss(f"+loss.terms.custom={{_target_:{__name__}.compute_detached_loss,takes:images}}")
    with pytest.raises(InputError, match="'custom' has no gradient"):
        loss(case[0], Prediction(case[1].requires_grad_()))


def test_mask_with_absent_labels_is_rejected(tmp_path, slices):
    with pytest.raises(InputError, match=r"labels \[300, 400\], which no training label map"):
        train_model(tmp_path, slices, "+loss.similarity.mask=[300,400]")
    assert train_model(tmp_path, slices, "+loss.similarity.mask=[1,400]").exists()


def test_smoothness_of_prediction_scales_only_the_regularizers(case):
    batch, displacement = case
    prediction = Prediction(displacement, (displacement / 2,))
    conditioned = create_loss("loss.diffusion=2", "loss.bending=3", "loss.jacobian=4", "loss.dice=1")
    scaled = create_loss("loss.diffusion=10", "loss.bending=15", "loss.jacobian=4", "loss.dice=1")
    actual = conditioned(batch, prediction._replace(smoothness=torch.tensor(5.0)))["loss"]
    torch.testing.assert_close(actual, scaled(batch, prediction)["loss"])


def test_feature_loss_is_correlation_distance_and_cannot_shrink_the_features(case):
    batch, displacement = case
    reference = (3 * torch.randn(2, 4, 50, 50)).requires_grad_()
    features = (reference.detach() + 4 * torch.randn_like(reference) + 7).requires_grad_()
    prediction = Prediction(displacement, features=(features,))
    value = create_loss("loss.features=1")(batch, prediction, None, [reference])["features"]
    value.backward()
    assert value.item() == pytest.approx(1 - 3 / 5, abs=0.02)
    assert reference.grad is None
    assert (features.grad * features).sum().abs() < 1e-4 < (features.grad * reference).sum().abs()


def test_feature_loss_trains_a_pyramid_and_rejects_other_networks():
    objective, (fixed, moving) = create_loss("loss.features=1", "loss.inverse=1"), torch.rand(2, 1, 1, 16, 16)
    batch = {"fixed": fixed, "moving": moving, "loss_mask": torch.ones_like(fixed)}
    module = RegistrationModule(create_perturbed_network(2, "pyramid", conditioned=True), objective)
    assert module.compute_losses(batch)[1]["features"] < 1e-5
    assert module.compute_losses(batch | {"augmented_fixed": 1 - fixed})[1]["features"] > 0.2
    with pytest.raises(InputError, match="network=pyramid"):
        RegistrationModule(create_perturbed_network(2), objective).compute_losses(batch)
