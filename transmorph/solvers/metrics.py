"""The registry of similarity metrics, configured for intensities in [0, 1]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from transmorph import losses
from transmorph.losses import Similarity
from transmorph.solvers.choices import resolve_choice


class MetricSpec(NamedTuple):
    """A registered similarity.

    Attributes:
        summary: its one-line description in the help text.
        factory: creates it.
        aliases: its alternative names.
    """

    summary: str
    factory: Callable[..., Similarity]
    aliases: tuple[str, ...] = ()


def _bind_range(metric_class: type[Similarity]) -> Callable[..., Similarity]:
    return partial(metric_class, intensity_range=(0, 1))


METRICS: dict[str, MetricSpec] = {
    "mse": MetricSpec("mean squared difference, for equal intensities", losses.MSE, ("ssd",)),
    "sad": MetricSpec("mean absolute difference, for equal intensities with outliers", losses.SAD),
    "ncc": MetricSpec("global correlation, for monomodal images", losses.NCC, ("ecc",)),
    "robust-ncc": MetricSpec("global correlation, robust to outliers", _bind_range(losses.RobustNCC)),
    "lncc": MetricSpec("local correlation, for monomodal images with a bias field", _bind_range(losses.LocalNCC)),
    "mind": MetricSpec("self-similarity descriptors, for multimodal images", partial(losses.MIND, 0, 1, 0.03)),
    "ssim": MetricSpec("structural similarity, for equal intensities", _bind_range(losses.SSIM)),
    "cr": MetricSpec("correlation ratio of moving given fixed", _bind_range(losses.CorrelationRatio)),
    "conditional-cr": MetricSpec("cr in B-spline windows", _bind_range(losses.ConditionalCorrelationRatio)),
    "gradient": MetricSpec("normalized gradient fields, for multimodal images", losses.NormalisedGradientFields),
    "mi": MetricSpec("mutual information (MI), for multimodal images", _bind_range(losses.MutualInformation)),
    "nmi": MetricSpec("normalized mutual information", _bind_range(losses.NormalisedMutualInformation)),
    "entropy-correlation": MetricSpec("MI over the mean entropy", _bind_range(losses.EntropyCorrelation)),
    "ccre": MetricSpec("cross cumulative residual entropy", _bind_range(losses.CCRE)),
    "alpha-mi": MetricSpec("Rényi's mutual information, alpha 0.5", _bind_range(losses.AlphaMutualInformation)),
    "jensen-renyi": MetricSpec("Jensen-Rényi divergence, alpha 0.5", _bind_range(losses.JensenRenyi)),
    "jensen-tsallis": MetricSpec("Jensen-Tsallis divergence, alpha 1.5", _bind_range(losses.JensenTsallis)),
    "jensen-arimoto": MetricSpec("Jensen-Arimoto divergence, alpha 1.5", _bind_range(losses.JensenArimoto)),
    "local-mi": MetricSpec("MI in disjoint patches", _bind_range(losses.LocalMutualInformation)),
    "regional-mi": MetricSpec("MI in overlapping windows", _bind_range(losses.RegionalMutualInformation)),
    "conditional-mi": MetricSpec("MI in B-spline windows", _bind_range(losses.ConditionalMutualInformation)),
    "spatial-mi": MetricSpec("normalized MI in Gaussian windows", _bind_range(losses.SpatialMutualInformation)),
    "gradient-mi": MetricSpec("MI weighted by gradient alignment", _bind_range(losses.GradientMutualInformation)),
    "knn-graph": MetricSpec("multichannel MI from nearest-neighbour graphs", losses.NeighbourGraph),
}
"""Every metric but `auto`, which each stage resolves from the images."""

_ALIASES = {alias: name for name, metric in METRICS.items() for alias in metric.aliases}


def resolve_metric(metric: str | Similarity) -> str | Similarity:
    """Resolve a metric's spelling or alias.

    Args:
        metric: a name, or a similarity module.

    Returns:
        A key of `METRICS`, `auto`, or the module unchanged.
    """
    if isinstance(metric, Similarity):
        return metric
    name = resolve_choice("metric", metric, ("auto", *METRICS, *_ALIASES))
    return _ALIASES.get(name, name)


def get_metric_name(metric: str | Similarity) -> str:
    """Return `metric` if it is a name, and otherwise the name of its class."""
    return metric if isinstance(metric, str) else type(metric).__name__


def create_similarity(
    metric: str | Similarity, radii: Sequence[int] = (2, 2, 2), min_variance: float = 1e-5, unbiased: bool = True
) -> Similarity:
    """Create a similarity by name.

    Args:
        metric: a name, or a module, which is returned unchanged. `auto` is unsigned local correlation.
        radii: the window radii of local correlation, in voxels.
        min_variance: the variance floor of local correlation.
        unbiased: whether `lncc` uses the form whose optimum is exact for equal images.

    Returns:
        The similarity module.
    """
    name = resolve_metric(metric)
    if isinstance(name, Similarity):
        return name
    if name in ("lncc", "auto"):
        window, signed = [2 * radius + 1 for radius in radii], name == "lncc"
        return METRICS["lncc"].factory(window, signed=signed, floor=min_variance, unbiased=unbiased and signed)
    return METRICS[name].factory()
