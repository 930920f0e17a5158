import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

from tests.helpers.fusion_reference import estimate_wide_sigma
from transmorph.fusion.gaussian_mixture import has_larger_variance
from transmorph.ops.kernels import plain_forms


def create_heavy_tailed_pair(shape, seed):
    return (0.02 * np.random.default_rng(seed).standard_t(3, (2, *shape))).astype(np.float32)


@pytest.mark.parametrize("shape", [(2, 70, 37), (1, 2, 3), (3, 9, 1)])
def test_has_larger_variance_matches_exhaustive_fit(shape):
    pair = create_heavy_tailed_pair(shape, 0)
    pair[0, :, :8, :8] = pair[1, :, 20:30] = 0
    first, second = (np.array([estimate_wide_sigma(plane) for plane in planes]) for planes in pair)
    # Rounding may end a fit one iteration earlier, which changes sigma by up to the EM tolerance.
    is_unambiguous = np.abs(first - second) > 2e-4
    assert is_unambiguous.mean() > 0.95
    kernel_result = has_larger_variance(*torch.from_numpy(pair)).numpy()
    with plain_forms():
        reference_result = has_larger_variance(*torch.from_numpy(pair)).numpy()
    assert np.array_equal(kernel_result[is_unambiguous], (first > second)[is_unambiguous])
    assert np.array_equal(reference_result[is_unambiguous], (first > second)[is_unambiguous])


def test_has_larger_variance_compares_wide_component_not_energy():
    constant, spike = torch.full((1, 5, 5), 0.1), torch.full((1, 5, 5), 0.001)
    spike[0, 1, 3] = 0.3
    assert spike.square().sum() < constant.square().sum()
    assert has_larger_variance(spike, constant)[0, 2, 2] and not has_larger_variance(constant, spike)[0, 2, 2]


def test_has_larger_variance_is_true_on_tie():
    plane = torch.from_numpy(create_heavy_tailed_pair((1, 20, 20), 1)[0])
    plane[:, :9] = 0
    assert has_larger_variance(plane, plane).all()


def test_estimate_wide_sigma_matches_scikit_learn():
    window = create_heavy_tailed_pair((5, 5), 2)[0].astype(float)
    window[0] *= 6
    variance = np.mean(window**2)
    # Appending the negated samples keeps both means at zero.
    model = GaussianMixture(
        2,
        covariance_type="spherical",
        tol=1e-12,
        reg_covar=0,
        max_iter=2000,
        weights_init=(0.5, 0.5),
        means_init=np.zeros((2, 1)),
        precisions_init=1 / (variance * np.array([0.25, 1.75])),
        init_params="random",
        random_state=0,
    ).fit(np.append(window, -window)[:, None])
    assert estimate_wide_sigma(window, 1e-9, 2000)[2, 2] == pytest.approx(model.covariances_.max() ** 0.5, rel=1e-3)
