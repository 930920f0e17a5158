"""Complete workflows match their CPU results on a GPU."""

import numpy as np
import pytest
import torch

import transmorph as tm
from tests.cuda.cases import create_phantom_pair
from tests.cuda.networks import create_perturbed_network
from tests.helpers.phantoms import compute_mean_error, create_oblique_grid, remap_intensities, replace_data
from tests.helpers.timeseries import compute_motion_errors, create_head_series, create_trajectory
from tests.helpers.training import create_subject
from transmorph.geometry.random import create_random_field
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.preprocessing.network_input import NetworkPreprocessor

SPACING_MM = 4.0
# For the workflows that repeat a registration. The default stages have tests of their own.
SHORT_STAGES = [tm.Linear("rigid", "lncc", search=False), tm.Dense("lncc", shrink_factors=1, iterations=5)]


def run_on_gpu_and_cpu(gpu, workflow):
    expected = workflow("cpu")
    with gpu() as device:
        return workflow(device), expected


def test_register_with_mask_labels_and_outputs_matches_cpu(gpu, tmp_path):
    (fixed, fixed_labels), (moving, moving_labels), (points, _) = create_phantom_pair((18, 20, 16))
    options = {"fixed_mask": replace_data(fixed, fixed.data > 1), "quality": "fast", "overwrite": True}
    options |= {"fixed_labels": fixed_labels, "moving_labels": moving_labels, "outputs": "inverse,jacobian,warp"}

    def run_registration(device):
        metrics = tm.register(fixed, moving, device=device, out=tmp_path / "result", **options).metrics
        return tm.read_transform(tmp_path / "result"), metrics

    (actual, metrics), (expected, expected_metrics) = run_on_gpu_and_cpu(gpu, run_registration)
    assert compute_mean_error(actual, expected, points) < 0.1 * SPACING_MM
    assert metrics["after"]["dice"] == pytest.approx(expected_metrics["after"]["dice"], abs=0.02)
    assert metrics["verdict"] == expected_metrics["verdict"]


@pytest.mark.parametrize("options", [{"model": "brain", "refine": True, "quality": "fast"}, {"stages": []}])
def test_verdict_and_uncertainty_match_cpu(gpu, options):
    fixed, moving = (create_subject(seed, (14, 16, 12))[0] for seed in (0, 1))
    initial_transform = create_random_field(
        fixed.grid, np.random.default_rng(0), 1.0, 30
    )  # On the CPU, as if read from a file.
    actual, expected = run_on_gpu_and_cpu(
        gpu,
        lambda device: tm.register(
            fixed, moving, initial=initial_transform, uncertainty=True, device=device, **options
        ),
    )
    assert actual.verdict == expected.verdict
    assert actual.metrics["evidence"]["structure"] == pytest.approx(expected.metrics["evidence"]["structure"], abs=0.03)
    assert actual.uncertainty.data.median().item() == pytest.approx(expected.uncertainty.data.median().item(), rel=0.2)


def test_bayesian_uncertainty_matches_cpu(gpu):
    """A GPU has a different random stream, so only the magnitudes can agree."""
    (fixed, _), (moving, _), _ = create_phantom_pair((32, 36, 1))
    torch.manual_seed(0)
    network = create_perturbed_network("bayes", 2)
    network.sample_count = 20
    model = TrainedModel(network, NetworkPreprocessor((SPACING_MM,) * 2, "RA"))
    actual, expected = run_on_gpu_and_cpu(
        gpu, lambda device: tm.register(fixed, moving, stages="model", model=model, device=device)
    )
    assert list(actual.maps) == list(expected.maps) != []
    for name, image in expected.maps.items():
        assert actual.maps[name].data.mean().item() == pytest.approx(image.data.mean().item(), rel=0.5)


@pytest.fixture(scope="module")
def group():
    return tuple(zip(*(create_subject(seed, (24, 26, 1)) for seed in range(2)), strict=True))


def compute_label_agreement(actual, expected):
    return (actual.labels.data == expected.labels.data).float().mean()


def test_template_matches_cpu(gpu, group, tmp_path):
    options = {"labels": group[1], "rounds": 1, "stages": SHORT_STAGES, "overwrite": True}
    assert (
        compute_label_agreement(
            *run_on_gpu_and_cpu(gpu, lambda device: tm.template(group[0], tmp_path, device=device, **options))
        )
        > 0.98
    )


def test_label_matches_cpu(gpu, group):
    (target, *atlases), options = group[0], {"labels": group[1][1:], "stages": SHORT_STAGES}
    assert (
        compute_label_agreement(
            *run_on_gpu_and_cpu(gpu, lambda device: tm.label(target, atlases, device=device, **options))
        )
        > 0.98
    )


def test_measure_matches_cpu(gpu, group):
    images, labels = group
    actual, expected = run_on_gpu_and_cpu(
        gpu, lambda device: tm.measure(*images, labels=labels[0], stages=SHORT_STAGES, device=device)
    )
    assert actual.volumes[-1]["change_pct"] == pytest.approx(expected.volumes[-1]["change_pct"], abs=0.5)


def test_motion_matches_cpu(gpu):
    grid = create_oblique_grid((30, 32, 28), (4.0, 3.6, 4.6))
    series = create_head_series(ground_truth := create_trajectory(3, grid), grid)
    series.data[0] = remap_intensities(series).data[0]
    actual, expected = run_on_gpu_and_cpu(gpu, lambda device: tm.motion(series, device=device).transforms)
    assert compute_motion_errors(actual, ground_truth, grid).max() < 0.5
    assert compute_motion_errors(actual, np.array([transform.matrix for transform in expected]), grid).max() < 0.2
