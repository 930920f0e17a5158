"""Each registered stage, optimizer and density estimator matches its CPU result on a GPU."""

import numpy as np
import pytest

from tests.cuda.cases import STAGE_NAMES, create_image_pair, create_phantom_pair
from tests.cuda.compare import CPU
from tests.cuda.networks import create_perturbed_network
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.preprocessing.descriptors import compute_descriptor_pair, equalize_histogram
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.runner import run_stages
from transmorph.solvers.parametric.base import DENSITY_ESTIMATORS
from transmorph.solvers.parametric.optimizers import OPTIMIZERS

SPACING_MM, SLICE, VOLUME = 4.0, (32, 36, 1), (16, 18, 14)
pytestmark = pytest.mark.filterwarnings("ignore::transmorph.errors.InputWarning")


def assert_same_transform(gpu, shape, stages, **options):
    phantoms = create_phantom_pair(shape, SPACING_MM)
    points = phantoms[2][0]

    def compute_mapped_points(device):
        stage_objects = RegistrationConfig(stages, quality="fast", **options).build_stages()
        return run_stages(create_image_pair(device, *phantoms), stage_objects)[0].map_points(points)

    expected = compute_mapped_points(CPU)
    with gpu() as device:
        actual = compute_mapped_points(device)
    motion, error = (np.linalg.norm(expected - other, axis=1).mean() for other in (points, actual))
    assert error < min(0.1 * SPACING_MM, 0.25 * motion)  # The second bound rules out an identity result.


def create_model(name, ndim):
    return TrainedModel(create_perturbed_network(name, ndim), NetworkPreprocessor((SPACING_MM,) * ndim, "RAS"[:ndim]))


@pytest.mark.parametrize("name", STAGE_NAMES)
def test_stage_matches_cpu_in_2d(gpu, name):
    shape = (128, 140, 1) if name.startswith("features") else SLICE  # Keypoint detection needs a larger image.
    assert_same_transform(gpu, shape, name, **({"model": create_model("half", 2)} if name == "model" else {}))


@pytest.mark.parametrize("name", ["affine", "dense", "moments", "phase", "surface", "landmarks:tps"])
def test_stage_matches_cpu_in_3d(gpu, name):
    assert_same_transform(gpu, VOLUME, name)


@pytest.mark.parametrize("name", ["affine", "diff", "pyramid"])
def test_network_stage_matches_cpu(gpu, name):
    assert_same_transform(gpu, VOLUME, "model", model=create_model(name, 3))


@pytest.mark.parametrize(("stage", "metric"), [("dense", "mind"), ("dense", "mi"), ("rigid", "mi")])
def test_multimodal_metric_matches_cpu(gpu, stage, metric):
    assert_same_transform(gpu, SLICE, stage, metric=metric)


def test_descriptors_match_cpu_without_synchronization(gpu):
    def compute_descriptors(pair):
        pyramids = (equalize_histogram(pyramid, 0.0) for pyramid in (pair.fixed, pair.moving))
        return compute_descriptor_pair(*pyramids, pair.initial_transform, pair.fixed.grid.coarsened(8))[1].values

    expected = compute_descriptors(create_image_pair(CPU, *create_phantom_pair(VOLUME)))
    with gpu() as device:
        pair = create_image_pair(device, *create_phantom_pair(VOLUME))
        actual = compute_descriptors(pair).cpu()
        assert gpu.record_synchronizations(lambda: compute_descriptors(pair)) == []
    np.testing.assert_allclose(actual, expected, atol=1e-2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_cpu(gpu, name):
    if not gpu.is_real and name in ("annealing", "evolution"):
        pytest.skip("gradient-free like nelder-mead, but with thousands of evaluations")
    assert_same_transform(gpu, SLICE, "translation", optimizer=name, metric="mse")


@pytest.mark.parametrize("name", DENSITY_ESTIMATORS)
def test_density_estimator_matches_cpu(gpu, name):
    assert_same_transform(gpu, SLICE, "translation", density=name, metric="mi", samples=500)
