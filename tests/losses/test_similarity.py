import json
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import transmorph as tm
from tests.helpers.golden import GOLDEN_DIRECTORY, create_generator
from tests.helpers.phantoms import create_random_tensor
from transmorph import losses
from transmorph.errors import InputError
from transmorph.losses import MIND, MSE, SSIM, Dice, LocalMutualInformation, LocalNCC, MutualInformation
from transmorph.ops.kernels import plain_forms

GOLDEN = json.loads((GOLDEN_DIRECTORY / "losses.json").read_text())
PAPER_SIMILARITIES = {
    "mse": MSE(),
    "ncc": LocalNCC.paper(),
    "ncc_window5": LocalNCC.paper(5),
    "mi": MutualInformation.paper(),
    "local_mi": LocalMutualInformation.paper(),
    "ssim": SSIM.paper(),
    "mind": MIND.paper(),
}
PAPER_REGULARIZERS = {
    "diffusion": losses.Diffusion(),
    "gradient_l1": losses.TotalVariation(),
    "bending": losses.Bending.paper(),
}
LOSS_RANGES = {
    "mse": (MSE(), 0, math.inf),
    "lncc": (LocalNCC(), -1, 1),
    "paper ncc": (LocalNCC.paper(), -1, 0),
    "mi": (MutualInformation(), -math.log(32), 0),
    "paper mi": (MutualInformation.paper(), -math.log(32), 0),
    "mind": (MIND(), 0, 1),
    "sad": (losses.SAD(), 0, math.inf),
    "ncc": (losses.NCC(), -1, 1),
    "robust-ncc": (losses.RobustNCC(), -1, 1),
    "ssim": (SSIM(), 0, 2),
    "cr": (losses.CorrelationRatio(), -1, 0),
    "conditional-cr": (losses.ConditionalCorrelationRatio(), -1, 0),
    "gradient": (losses.NormalisedGradientFields(), -1, 0),
    "nmi": (losses.NormalisedMutualInformation(), -1, 0),
    "entropy-correlation": (losses.EntropyCorrelation(), -1, 0),
    "ccre": (losses.CCRE(), -1 / math.e, 0),
    "alpha-mi": (losses.AlphaMutualInformation(), -math.log(32), 0),
    "jensen-renyi": (losses.JensenRenyi(), -math.log(32), 0),
    "jensen-tsallis": (losses.JensenTsallis(), -2, 0),
    "jensen-arimoto": (losses.JensenArimoto(), -3, 0),
    "local-mi": (LocalMutualInformation(), -math.log(16), 0),
    "regional-mi": (losses.RegionalMutualInformation(), -math.log(16), 0),
    "conditional-mi": (losses.ConditionalMutualInformation(), -math.log(16), 0),
    "spatial-mi": (losses.SpatialMutualInformation(), -1, 0),
    "gradient-mi": (losses.GradientMutualInformation(), -math.log(32), 0),
    "knn-graph": (losses.NeighbourGraph(samples=300), -math.log(300), 0.5),
}
SCALE_DEPENDENT_LOSSES = ("mse", "sad", "ssim", "paper ncc", "paper mi")
SHAPE = (11, 14, 9)


def generate_uniform(name, *shape):
    return create_generator(name).random(shape)


@pytest.mark.parametrize(
    ("space", "name"),
    [
        (space, name)
        for space in GOLDEN
        for name in GOLDEN[space]["values"]
        if name not in (*PAPER_REGULARIZERS, "dice")
    ],
)
def test_paper_similarities_match_golden_values(space, name):
    shape = GOLDEN[space]["size"]
    fixed = generate_uniform("loss.a", 2, 1, *shape)
    warped = 0.6 * fixed + 0.4 * generate_uniform("loss.b", 2, 1, *shape)
    if name.endswith("_background"):
        fixed[:, :, :8], warped[:, :, :7] = 0, 0
    value = PAPER_SIMILARITIES[name.removesuffix("_background")](
        torch.tensor(fixed).float(), torch.tensor(warped).float()
    )
    assert value.item() == pytest.approx(GOLDEN[space]["values"][name], rel=2e-4)


@pytest.mark.parametrize(
    ("space", "name"),
    [(space, name) for space in GOLDEN for name in PAPER_REGULARIZERS if name in GOLDEN[space]["values"]],
)
def test_paper_regularizers_match_golden_values(space, name):
    shape = GOLDEN[space]["size"]
    displacement = torch.tensor(create_generator("loss.field").standard_normal((2, len(shape), *shape))).float()
    assert PAPER_REGULARIZERS[name](displacement).item() == pytest.approx(GOLDEN[space]["values"][name], rel=2e-4)


def test_dice_matches_golden_value():
    shape = GOLDEN["3d"]["size"]
    target = np.floor(4 * generate_uniform("loss.labels", 2, 1, *shape)) == np.arange(5).reshape(5, 1, 1, 1)
    soft = generate_uniform("loss.prob", 2, 5, *shape) + 2 * target
    value = Dice()(torch.tensor(target), torch.tensor(soft / soft.sum(1, keepdims=True)).float())
    assert value.item() == pytest.approx(GOLDEN["3d"]["values"]["dice"], rel=2e-4)


def create_edge_case_pairs():
    noise, other_noise = create_random_tensor(2, 1, *SHAPE), create_random_tensor(2, 1, *SHAPE, seed=1)
    ct = torch.where(torch.arange(9) < 5, -1000.0, 1500 * noise)
    return {
        "ct": (ct, ct.roll(1, -1)),
        "ct as integers": (ct.short(), ct.roll(1, -1)),
        "zeros": (0 * noise, 0 * noise),
        "constant": (0 * noise + 1000, 0 * noise + 1000),
        "nearly constant": (100 + 1e-5 * noise, 100 + 1e-5 * other_noise),
        "constant against noise": (0 * noise - 1000, 2000 * other_noise),
        "huge": (1e6 * noise, 1e6 * other_noise),
    }


@pytest.mark.parametrize("kernel_context", [nullcontext, plain_forms])
@pytest.mark.parametrize("pair", create_edge_case_pairs())
@pytest.mark.parametrize("name", LOSS_RANGES)
def test_similarity_is_bounded_with_finite_gradient_under_autocast(name, pair, kernel_context):
    (loss, low, high), (fixed, warped) = LOSS_RANGES[name], create_edge_case_pairs()[pair]
    with kernel_context():
        expected = loss(fixed, warped)
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(fixed, warped.requires_grad_())
        value.backward()
    assert low - 1e-6 <= value <= high + 1e-6
    assert warped.grad.isfinite().all()
    torch.testing.assert_close(value, expected)


@pytest.mark.parametrize("name", [name for name in LOSS_RANGES if name not in (*SCALE_DEPENDENT_LOSSES, "knn-graph")])
def test_similarity_is_invariant_to_gain_and_offset_with_nonzero_gradient(name):
    loss, fixed = LOSS_RANGES[name][0], create_random_tensor(1, 1, *SHAPE)
    moving = fixed + 0.5 * create_random_tensor(1, 1, *SHAPE, seed=1)
    hounsfield = (2000 * moving - 1000).requires_grad_()
    value = loss(fixed, hounsfield)
    torch.testing.assert_close(value, loss(fixed, moving), atol=1e-4, rtol=0)
    assert (torch.autograd.grad(value, hounsfield)[0] != 0).float().mean() > 0.9


@pytest.mark.parametrize("name", LOSS_RANGES)
def test_similarity_treats_batch_samples_independently(name):
    loss = LOSS_RANGES[name][0]
    fixed, warped = create_random_tensor(2, 2, *SHAPE), create_random_tensor(2, 2, *SHAPE, seed=1)
    warped[1] = 0.01 * (warped[1] + fixed[1])
    torch.testing.assert_close(loss(fixed, warped), (loss(fixed[:1], warped[:1]) + loss(fixed[1:], warped[1:])) / 2)


@pytest.mark.parametrize(
    "name",
    ["lncc", "ssim", *(name for name, (loss, *_) in LOSS_RANGES.items() if loss.pointwise and name != "knn-graph")],
)
def test_mask_is_equivalent_to_crop(name):
    loss = LOSS_RANGES[name][0]
    fixed, warped = create_random_tensor(1, 1, *SHAPE), create_random_tensor(1, 1, *SHAPE, seed=1)
    mask = torch.zeros(1, 1, *SHAPE, dtype=torch.uint8)
    mask[:, :, :6] = 255
    warped[:, :, 6:] *= 50
    torch.testing.assert_close(loss(fixed, warped, mask), loss(fixed[:, :, :6], warped[:, :, :6]))


@pytest.mark.parametrize("name", LOSS_RANGES)
def test_empty_mask_gives_zero_loss_and_gradient(name):
    warped = create_random_tensor(1, 1, *SHAPE, seed=1).requires_grad_()
    value = LOSS_RANGES[name][0](create_random_tensor(1, 1, *SHAPE), warped, torch.zeros(1, 1, *SHAPE))
    assert value == 0
    assert not torch.autograd.grad(value, warped)[0].any()


@pytest.mark.parametrize("shape", [SHAPE, (2, 19, 1)])
@pytest.mark.parametrize("name", LOSS_RANGES)
def test_kernels_match_reference_with_broadcast_fixed_image_and_soft_weights(name, shape):
    fixed, weight = create_random_tensor(1, 2, *shape), create_random_tensor(2, 1, *shape, seed=2)
    warped = (0.7 * fixed + 0.3 * create_random_tensor(2, 2, *shape, seed=1)).requires_grad_()
    results = []
    for kernel_context in (nullcontext, plain_forms):
        with kernel_context():
            value = LOSS_RANGES[name][0](fixed, warped, weight)
            results.append((value, *torch.autograd.grad(value, warped)))
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * expected.abs().max().item())


@pytest.mark.parametrize("loss", [LocalNCC(3), LocalNCC.paper(3), MutualInformation(8), SSIM(), MIND(), Dice()])
def test_similarity_passes_gradcheck(loss):
    images = [create_random_tensor(1, 1, 4, 5, 3, seed=seed, dtype=torch.float64).requires_grad_() for seed in (0, 1)]
    assert torch.autograd.gradcheck(loss, images, fast_mode=True)


@pytest.mark.parametrize("name", LOSS_RANGES)
def test_single_slice_volume_matches_2d_image(name):
    loss = LOSS_RANGES[name][0]
    fixed, warped = create_random_tensor(1, 1, 13, 17), create_random_tensor(1, 1, 13, 17, seed=1)
    torch.testing.assert_close(loss(fixed[..., None], warped[..., None]), loss(fixed, warped))


def test_similarities_match_closed_forms():
    image = create_random_tensor(1, 1, *SHAPE)
    assert LocalNCC()(image, image).item() == pytest.approx(-1, abs=1e-3)
    assert LocalNCC()(image, -image).item() == pytest.approx(1, abs=1e-3)
    halves = (torch.arange(14) < 7).float().expand(1, 1, 6, 14)
    assert MutualInformation()(halves, 1 - halves).item() == pytest.approx(-math.log(2), abs=1e-5)
    with_absent_class = torch.cat((halves, 0 * halves), 1)
    assert Dice()(with_absent_class, with_absent_class).item() == pytest.approx(0, abs=1e-5)
    assert Dice(skip_absent=False)(with_absent_class, with_absent_class).item() == pytest.approx(0.5, abs=1e-5)


def test_only_unbiased_lncc_is_stationary_at_identical_low_contrast_images():
    image = (0.01 * create_random_tensor(1, 1, *SHAPE, dtype=torch.float64)).requires_grad_()
    values = (LocalNCC(intensity_range=(0, 1), unbiased=flag)(image.detach(), image) for flag in (True, False))
    unbiased, biased = (torch.autograd.grad(loss, image)[0].abs().max() for loss in values)
    assert unbiased < 1e-9 < 1e-3 < biased


def test_similarity_rejects_invalid_shapes_and_options():
    with pytest.raises(tm.InputError, match=r"\(1, 1, 4, 5\) and \(1, 1, 5, 4\)"):
        MSE()(torch.zeros(1, 1, 4, 5), torch.zeros(1, 1, 5, 4))
    with pytest.raises(tm.InputError, match="odd"):
        LocalNCC(4)


def test_lncc_rejects_2d_window_on_volume():
    fixed, warped = torch.rand(2, 1, 1, 6, 9, 8, generator=torch.Generator().manual_seed(0))
    slices = fixed[:, :, 0], warped[:, :, 0]
    torch.testing.assert_close(LocalNCC((5, 5))(*slices), LocalNCC(5)(*slices))
    with pytest.raises(InputError, match=r"window has 2 sizes, but the images are \(6, 9, 8\)"):
        LocalNCC((5, 5))(fixed, warped)
