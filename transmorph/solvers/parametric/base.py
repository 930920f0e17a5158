"""The options that all parametric stages share, and the validation of their combinations."""

import copy
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import NamedTuple

from transmorph.errors import InputError
from transmorph.losses import InformationMeasure, Similarity
from transmorph.solvers.auto.acceptance import SUBJECTS
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.metrics import METRICS, create_similarity, get_metric_name, resolve_metric
from transmorph.solvers.parametric.optimizers import OPTIMIZERS
from transmorph.stage import ImagePair

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 100, 2_000_000


class DensityEstimator(NamedTuple):
    """An estimator of the joint intensity distribution.

    Attributes:
        summary: its one-line description in the help text.
        supports_metric: tests whether a similarity can use it.
        differentiable: whether it has a gradient with respect to the transform.
    """

    summary: str
    supports_metric: Callable[[Similarity], bool]
    differentiable: bool = True


def _has_global_histogram(metric: Similarity) -> bool:
    return isinstance(metric, InformationMeasure) and metric.pointwise


DENSITY_ESTIMATORS = {
    "parzen": DensityEstimator("cubic B-spline Parzen windows", lambda metric: True),
    "gaussian": DensityEstimator("Gaussian Parzen windows", lambda metric: hasattr(metric, "parzen")),
    "partial-volume": DensityEstimator("partial volume interpolation", _has_global_histogram),
    "continuous": DensityEstimator("the fast continuous histogram", _has_global_histogram, differentiable=False),
}


@dataclass(frozen=True)
class ParametricStage:
    """The base of the stages that optimize a parameter vector. docs/guides/stages.md explains the options.

    Attributes:
        name: the stage's name in the results.
        metric: the similarity or its name.
        optimizer: a key of `OPTIMIZERS`, or `auto`.
        density: a key of `DENSITY_ESTIMATORS`.
        samples: the size of a Halton sample; None uses all voxels.
        subject: `same`, `different` or `auto`; it sets the evidence that the `auto` metric's result requires.
    """

    name: str
    metric: str | Similarity = "auto"
    _: KW_ONLY
    optimizer: str = "auto"
    density: str = "parzen"
    samples: int | None = None
    subject: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", resolve_metric(self.metric))
        object.__setattr__(self, "optimizer", resolve_choice("optimizer", self.optimizer, ("auto", *OPTIMIZERS)))
        object.__setattr__(self, "density", resolve_choice("density", self.density, DENSITY_ESTIMATORS))
        object.__setattr__(self, "subject", resolve_choice("subject", self.subject, SUBJECTS))
        if self.samples is not None:
            if not isinstance(self.samples, Integral) or not _MIN_SAMPLE_COUNT <= self.samples <= _MAX_SAMPLE_COUNT:
                raise InputError(
                    f"samples must be a whole number from {_MIN_SAMPLE_COUNT} to {_MAX_SAMPLE_COUNT}, "
                    f"not {self.samples!r}. Omit it to use all voxels."
                )
            object.__setattr__(self, "samples", int(self.samples))
            self._require_metric("A Halton sample needs a pointwise metric", lambda metric: metric.pointwise)
        estimator = DENSITY_ESTIMATORS[self.density]
        self._require_metric(f"The {self.density} density needs a joint histogram", estimator.supports_metric)
        if self.metric == "auto" and (self.samples or self.density != "parzen"):
            object.__setattr__(self, "metric", "mi")
        requirement = OPTIMIZERS[self.resolved_optimizer].requirement
        message = f"{self.optimizer} needs {requirement}"
        if requirement == "a gradient":
            if not estimator.differentiable:
                raise InputError(
                    f"{message}, which the {self.density} density lacks. Use powell or nelder-mead, or another density."
                )
            self._require_metric(message, lambda metric: metric.differentiable)
        if requirement == "residuals":
            self._require_metric(message, lambda metric: metric.least_squares, allow_auto=False)
        self._validate_parameter_count(ndim=2)

    def count_parameters(self, ndim: int) -> float:
        """Return the number of parameters for `ndim` dimensions, or infinity if it depends on the image size."""
        return math.inf

    def validate_pair(self, pair: ImagePair) -> None:
        """Raise `InputError` if the stage's options cannot be used on `pair`."""
        self._validate_parameter_count(pair.fixed.grid.ndim)

    @property
    def resolved_optimizer(self) -> str:
        """The optimizer's name, with `auto` resolved."""
        if self.optimizer != "auto":
            return self.optimizer
        has_gradient = create_similarity(self.metric).differentiable and DENSITY_ESTIMATORS[self.density].differentiable
        return "l-bfgs" if has_gradient else "powell"

    def apply_parzen_window(self, metric: Similarity) -> Similarity:
        """Return `metric`, or a copy of it, with the Parzen window of this stage's `density`."""
        if self.density == "gaussian":
            metric = copy.copy(metric)
            metric.parzen = "gaussian"  # type: ignore[assignment]
        return metric

    def _require_metric(self, message: str, predicate: Callable[[Similarity], bool], allow_auto: bool = True) -> None:
        if not (allow_auto if self.metric == "auto" else predicate(create_similarity(self.metric))):
            supported = ", ".join(name for name in METRICS if predicate(create_similarity(name)))
            name = get_metric_name(self.metric)
            raise InputError(f"{message}, and the metric {name} does not support that. Use one of {supported}.")

    def _validate_parameter_count(self, ndim: int) -> None:
        count, optimizer = self.count_parameters(ndim), OPTIMIZERS[self.resolved_optimizer]
        if count > optimizer.max_parameters:
            count_text = f"{count} in {ndim}-D" if math.isfinite(count) else "hundreds or more"
            supported = ", ".join(name for name, spec in OPTIMIZERS.items() if count <= spec.max_parameters)
            cause = "The metric has no gradient, and " if self.optimizer == "auto" else ""
            if not DENSITY_ESTIMATORS[self.density].differentiable:
                cause = f"The {self.density} density has no gradient, and "
            raise InputError(
                f"{cause}{self.resolved_optimizer} handles at most {optimizer.max_parameters} parameters, because it "
                f"uses only {optimizer.requirement}. The {self.name} stage has {count_text}. "
                f"Use one of {supported}, with a differentiable metric and density."
            )
