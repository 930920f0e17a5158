"""Expected values of the named similarities, from ITK, scikit-learn, scikit-image, SciPy or a closed form.

Each oracle takes two 2-D images with four intensity levels, spaced so that their Parzen windows do not overlap.
"""

import itertools
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, stats
from scipy.interpolate import BSpline
from skimage.metrics import structural_similarity
from sklearn import metrics

CUBIC_BSPLINE = BSpline.basis_element(np.arange(-2, 3), extrapolate=False)


def evaluate_cubic_bspline(x):
    return np.nan_to_num(CUBIC_BSPLINE(x))


def create_image_pair():
    """Create two zero-padded images whose dependence decreases from left to right."""
    rng = np.random.default_rng(0)
    fixed = rng.integers(4, size=(20, 28))
    warped = np.where(rng.random(fixed.shape) < np.linspace(0.9, 0.3, 28), fixed, rng.integers(4, size=fixed.shape))
    return np.pad(fixed, 10) / 3, np.pad(warped, 10) / 3


def evaluate_itk_metric(name, fixed, warped):
    method = sitk.ImageRegistrationMethod()
    getattr(method, f"SetMetricAs{name}")()
    method.SetInitialTransform(sitk.TranslationTransform(2))
    return method.MetricEvaluate(sitk.GetImageFromArray(fixed), sitk.GetImageFromArray(warped))


def compute_joint_distribution(fixed, warped, bins=32, weight=1.0):
    fixed_bins, warped_bins = (
        evaluate_cubic_bspline(x.reshape(-1, 1) * (bins - 3) + 1 - np.arange(bins)) for x in (fixed, warped)
    )
    joint = (fixed_bins * np.reshape(weight, (-1, 1))).T @ warped_bins
    return joint / joint.sum()


def compute_entropies(joint):
    return stats.entropy(joint.sum(1)), stats.entropy(joint.sum(0)), stats.entropy(joint.ravel())


def compute_sklearn_mi(fixed, warped):
    return metrics.mutual_info_score(np.rint(3 * fixed).astype(int).ravel(), np.rint(3 * warped).astype(int).ravel())


def compute_mi(joint):
    fixed_entropy, warped_entropy, joint_entropy = compute_entropies(joint)
    return fixed_entropy + warped_entropy - joint_entropy


def compute_nmi(joint):
    fixed_entropy, warped_entropy, joint_entropy = compute_entropies(joint)
    return (fixed_entropy + warped_entropy) / joint_entropy


def compute_correlation_ratio(fixed, warped, bins=32, weight=None):
    """A cubic B-spline window adds a third of a squared bin to the variance."""
    fixed, warped, weight = fixed.ravel(), warped.ravel(), np.ones(fixed.size) if weight is None else weight.ravel()
    predicted = np.zeros_like(warped)
    for level in np.unique(fixed[weight > 0]):
        predicted[fixed == level] = np.average(warped[fixed == level], weights=weight[fixed == level])
    variance = np.cov(warped, aweights=weight, bias=True)
    return metrics.r2_score(warped, predicted, sample_weight=weight) * variance / (variance + 1 / 3 / (bins - 3) ** 2)


def compute_robust_ncc(fixed, warped):
    probabilities, points = compute_joint_distribution(fixed, warped).ravel(), np.indices((32, 32)).reshape(2, -1)
    weight = probabilities
    for _ in range(5):
        scatter = np.cov(points, aweights=weight, bias=True)
        # The density of a t distribution with 3 degrees of freedom is proportional to (3 + d²) ** -2.5.
        density = stats.multivariate_t(np.average(points, 1, weight), scatter, df=3).pdf(points.T)
        weight = probabilities * density**0.4
    return -scatter[0, 1] / np.sqrt(scatter[0, 0] * scatter[1, 1])


def compute_lncc(fixed, warped):
    total = 0
    for i, j in np.ndindex(fixed.shape):
        window = np.s_[max(i - 2, 0) : i + 3, max(j - 2, 0) : j + 3]
        covariance = np.cov(fixed[window].ravel(), warped[window].ravel(), bias=True) + 1e-5
        total += covariance[0, 1] * abs(covariance[0, 1]) / (covariance[0, 0] * covariance[1, 1])
    return -total / fixed.size


def compute_mind_descriptor(image):
    diagonals = itertools.product((-1, 1), repeat=2)
    translate = partial(ndimage.shift, image, order=0, mode="nearest")
    distance = np.array([(translate((row, 0)) - translate((0, column))) ** 2 for row, column in diagonals])
    distance -= distance.min(0)
    return np.exp(-distance / np.maximum(distance.mean(0), 0.03 * distance.mean()))


def compute_ssim_map(fixed, warped):
    return structural_similarity(
        fixed, warped, data_range=1, gaussian_weights=True, use_sample_covariance=False, full=True
    )[1]


def compute_gradient_terms(fixed, warped):
    fixed, warped = (
        gradient / np.sqrt((gradient**2).sum(0).mean())
        for gradient in (np.array(np.gradient(x)) for x in (fixed, warped))
    )
    return np.hypot(*fixed), np.hypot(*warped), (fixed * warped).sum(0)


def compute_ngf(fixed, warped):
    fixed_norm, warped_norm, dot_product = compute_gradient_terms(fixed, warped)
    return -np.mean((dot_product / np.hypot(fixed_norm, 0.5) / np.hypot(warped_norm, 0.5)) ** 2)


def compute_gradient_mi(fixed, warped):
    fixed_norm, warped_norm, dot_product = compute_gradient_terms(fixed, warped)
    fixed_norm, warped_norm = np.hypot(fixed_norm, 0.01), np.hypot(warped_norm, 0.01)
    return (
        -compute_sklearn_mi(fixed, warped)
        * np.sum(
            (np.cos(2 * np.arccos(dot_product / fixed_norm / warped_norm)) + 1)
            / 2
            * np.minimum(fixed_norm, warped_norm)
        )
        / fixed_norm.sum()
    )


def compute_ccre(fixed, warped):
    """The cumulative residual entropy of the fixed image, minus its conditional mean given the warped image."""

    def compute_residual_entropy(probabilities):
        survival = 1 - np.cumsum(probabilities / probabilities.sum())[:-1]
        return -np.mean(survival * np.log(np.maximum(survival, 1e-300)))

    joint = compute_joint_distribution(warped, fixed)
    return sum(row.sum() * compute_residual_entropy(row) for row in joint if row.any()) - compute_residual_entropy(
        joint.sum(0)
    )


def compute_alpha_mi(fixed, warped):
    """At alpha 0.5, twice the logarithm of the Bhattacharyya coefficient."""
    joint = compute_joint_distribution(fixed, warped)
    return 2 * np.log(np.sqrt(joint * np.outer(joint.sum(1), joint.sum(0))).sum())


def compute_jensen_divergence(entropy, fixed, warped):
    joint = compute_joint_distribution(fixed, warped)
    return sum(row.sum() * entropy(row / row.sum()) for row in joint if row.any()) - entropy(joint.sum(0))


def compute_regional_mean(window, measure, fixed, warped):
    """Compute the negative mean of `measure` over regions 16 pixels apart, with constant weights per 8-pixel cell."""
    axis_weights = []
    for length in fixed.shape:
        region_count = -(-length // 16) + 1
        centers = length / 2 + 16 * (np.arange(region_count) - (region_count - 1) / 2)
        cell_weights = window(np.abs(np.arange(length) // 8 * 8 + 4 - centers[:, None]) / 16)
        axis_weights.append(cell_weights / cell_weights.sum(0))
    weights = [np.outer(rows, columns) for rows, columns in itertools.product(*axis_weights)]
    return -sum(weight.mean() * measure(fixed, warped, 16, weight) for weight in weights if weight.any())


def compute_local_mi(fixed, warped):
    patches = [np.s_[i : i + 8, j : j + 8] for i in range(0, fixed.shape[0], 8) for j in range(0, fixed.shape[1], 8)]
    return -np.mean([compute_sklearn_mi(fixed[patch], warped[patch]) for patch in patches])


def evaluate_box_window(x):
    return np.select([x < 1, x == 1], [1, 0.5])


ORACLES = {
    "mse": partial(evaluate_itk_metric, "MeanSquares"),
    "sad": metrics.mean_absolute_error,
    "ncc": lambda fixed, warped: -np.sqrt(-evaluate_itk_metric("Correlation", fixed, warped)),
    "robust-ncc": compute_robust_ncc,
    "lncc": compute_lncc,
    "mind": lambda fixed, warped: np.mean((compute_mind_descriptor(fixed) - compute_mind_descriptor(warped)) ** 2),
    "ssim": lambda fixed, warped: 1 - compute_ssim_map(fixed, warped).mean(),
    "cr": lambda fixed, warped: -compute_correlation_ratio(fixed, warped),
    "conditional-cr": partial(compute_regional_mean, evaluate_cubic_bspline, compute_correlation_ratio),
    "gradient": compute_ngf,
    "mi": lambda fixed, warped: -compute_sklearn_mi(fixed, warped),
    "nmi": lambda fixed, warped: 1 - compute_nmi(compute_joint_distribution(fixed, warped)),
    "entropy-correlation": lambda fixed, warped: 2 / compute_nmi(compute_joint_distribution(fixed, warped)) - 2,
    "ccre": compute_ccre,
    "alpha-mi": compute_alpha_mi,
    "jensen-renyi": partial(compute_jensen_divergence, lambda p: 2 * np.log(np.sqrt(p).sum())),
    "jensen-tsallis": partial(compute_jensen_divergence, lambda p: 2 * (1 - (p**1.5).sum())),
    "jensen-arimoto": partial(compute_jensen_divergence, lambda p: 3 * (1 - np.linalg.norm(p, 1.5))),
    "local-mi": compute_local_mi,
    "regional-mi": partial(
        compute_regional_mean, evaluate_box_window, lambda *pair: compute_mi(compute_joint_distribution(*pair))
    ),
    "conditional-mi": partial(
        compute_regional_mean, evaluate_cubic_bspline, lambda *pair: compute_mi(compute_joint_distribution(*pair))
    ),
    "spatial-mi": partial(
        compute_regional_mean,
        lambda x: stats.norm(0, 0.5).pdf(x) * (x < 2),
        lambda *pair: compute_nmi(compute_joint_distribution(*pair)) - 1,
    ),
    "gradient-mi": compute_gradient_mi,
}


def create_oracle_case(name):
    """Return the fixed and the warped image, their expected loss and its relative tolerance."""
    if name == "knn-graph":  # It estimates the MI of two Gaussians, which is equal for every Rényi order.
        fixed, noise = np.random.default_rng(0).normal(size=(2, 50, 60))
        return fixed, 0.9 * fixed + np.sqrt(1 - 0.9**2) * noise, 0.5 * np.log(1 - 0.9**2), 0.05
    fixed, warped = create_image_pair()
    return fixed, warped, ORACLES[name](fixed, warped), 2e-4
