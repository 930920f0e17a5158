"""The dense stage: greedy diffeomorphic registration, from coarse to fine."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from transmorph.errors import InputError
from transmorph.geometry.transform import Transform
from transmorph.losses import Similarity
from transmorph.losses.regularization import validate_smoothness
from transmorph.solvers.auto.acceptance import SUBJECTS
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.deformation import fit_deformation
from transmorph.solvers.auto.dense import DensePolicy
from transmorph.solvers.auto.schedule import SCHEDULES
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.dense.multiresolution import MultiresolutionSolver
from transmorph.solvers.dense.update_rules import UPDATE_RULES
from transmorph.solvers.metrics import create_similarity, get_metric_name, resolve_metric
from transmorph.stage import ImagePair, StageResult

# The type and the minimum of each schedule option's values.
_SCHEDULE_OPTIONS = {
    "shrink_factors": (float, 1),
    "iterations": (int, 0),
    "gradient_sigma": (float, 0),
    "field_sigma": (float, 0),
}


@dataclass(frozen=True)
class Dense:
    """A diffeomorphic deformable stage, with an automatic or an explicit multi-resolution schedule.

    `iterations` and both sigmas take one number for all levels, or one per level. A schedule option that is None
    follows the automatic schedule. One that is set is used exactly, and turns off the acceptance test that can
    discard or smooth the deformation. docs/tutorials/register.md explains the options, and docs/concepts/solvers.md
    the update rules.

    Attributes:
        metric: a local, differentiable similarity or its name; `auto` selects one by the images' modalities.
        quality: the automatic schedule: `fast`, `default` or `best`.
        smoothness: the factor on the automatic sigmas, from 0.25 to 20.
        restrict: `i`, `j` or `k`, to allow displacement only along that voxel axis of the moving image.
        name: the stage's name in the results; by default its `kind`.
        kind: the update rule: `dense`, `demons`, `elastic`, `fluid` or `flow`.
        shrink_factors: each level's spacing over the finest spacing of both images, coarse to fine, as in (4, 2, 1).
        iterations: the number of updates on a level; 0 skips the level's optimization.
        gradient_sigma: the Gaussian sigma that smooths each update, in voxels of the level.
        field_sigma: the Gaussian sigma that smooths the displacement field, in voxels of the level; `fluid` has none.
        subject: `same`, `different` or `auto`; it sets how much evidence the acceptance test requires.
    """

    metric: str | Similarity = "auto"
    quality: str = "default"
    smoothness: float = 1.0
    restrict: str | None = None
    name: str = "dense"
    kind: str = "dense"
    _: KW_ONLY
    shrink_factors: float | Sequence[float] | None = None
    iterations: int | Sequence[int] | None = None
    gradient_sigma: float | Sequence[float] | None = None
    field_sigma: float | Sequence[float] | None = None
    subject: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", resolve_metric(self.metric))
        similarity = create_similarity(self.metric)
        if not (similarity.differentiable and similarity.local):
            requirement = "per-voxel gradient" if similarity.differentiable else "gradient"
            raise InputError(
                f"The metric {get_metric_name(self.metric)} has no {requirement}, so it cannot drive the {self.kind} "
                "stage. Use another metric, such as mi or mind, or a linear stage."
            )
        object.__setattr__(self, "kind", resolve_choice("kind of dense stage", self.kind, UPDATE_RULES))
        if self.kind == "fluid" and np.any(self.field_sigma):
            raise InputError(f"field_sigma={self.field_sigma!r} has no effect on kind='fluid'. Use gradient_sigma.")
        if self.name in UPDATE_RULES:
            object.__setattr__(self, "name", self.kind)
        object.__setattr__(self, "quality", resolve_choice("quality", self.quality, SCHEDULES))
        object.__setattr__(self, "subject", resolve_choice("subject", self.subject, SUBJECTS))
        object.__setattr__(self, "smoothness", validate_smoothness(self.smoothness))
        if isinstance(self.restrict, str):
            object.__setattr__(self, "restrict", self.restrict.lower())
        if self.restrict not in (None, "i", "j", "k"):
            raise InputError(f"restrict must be i, j or k, a voxel axis of the moving image, not {self.restrict!r}.")
        for name, value in _parse_schedule(self._get_explicit_schedule()).items():
            object.__setattr__(self, name, value)

    def validate_pair(self, pair: ImagePair) -> None:
        """Raise `InputError` if the moving image of `pair` has only one voxel along the `restrict` axis."""
        moving = pair.images[1]
        if self.restrict and moving.grid.shape["ijk".index(self.restrict)] == 1:
            raise InputError(f"{moving.name}: restrict={self.restrict} is an axis of length 1. Use an in-plane axis.")

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        analysis, schedule = PairAnalysis(pair, initial_transform), self._get_explicit_schedule()
        projection = self._compute_projection(pair, initial_transform)
        policy = DensePolicy(
            analysis, self.metric, self.quality, self.smoothness, schedule, self.kind, self.subject, bool(self.restrict)
        )
        create_solver = partial(MultiresolutionSolver, pair, initial_transform, policy, projection)
        return fit_deformation(pair, initial_transform, policy, create_solver)

    def _get_explicit_schedule(self) -> dict[str, Any]:
        return {name: value for name in _SCHEDULE_OPTIONS if (value := getattr(self, name)) is not None}

    def _compute_projection(self, pair: ImagePair, initial_transform: Transform) -> np.ndarray | None:
        """Return the projection (3, 3) onto the fixed-world direction of `restrict`, or None without one."""
        if self.restrict is None:
            return None
        direction = pair.images[1].grid.affine[:3, "ijk".index(self.restrict)]
        direction = np.linalg.solve(initial_transform.linear_part(), direction)
        return np.outer(direction, direction) / (direction @ direction)


def _parse_schedule(options: dict[str, Any]) -> dict[str, Any]:
    """Validate schedule options, and convert each to a Python number or a tuple. `shrink_factors` is always a tuple."""
    schedule: dict[str, Any] = {}
    for name, value in options.items():
        number_type, minimum = _SCHEDULE_OPTIONS[name]
        is_sequence = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
        entries: list[Any] = list(value) if is_sequence else [value]
        is_numeric = all(isinstance(entry, Integral if number_type is int else Real) for entry in entries)
        if not (entries and is_numeric and all(minimum <= entry < math.inf for entry in entries)):
            expected = "an integer" if number_type is int else "a finite number"
            raise InputError(f"{name} must be {expected} of at least {minimum}, or one per level, not {value!r}.")
        schedule[name] = (
            tuple(map(number_type, entries)) if is_sequence or name == "shrink_factors" else number_type(value)
        )
    if (factors := schedule.get("shrink_factors")) and list(factors) != sorted(factors, reverse=True):
        raise InputError(f"shrink_factors must run from coarse to fine, as in (4, 2, 1), not {factors}.")
    sequences = {name: value for name, value in schedule.items() if isinstance(value, tuple)}
    if len(set(map(len, sequences.values()))) > 1:
        received = " and ".join(f"{name}={value}" for name, value in sequences.items())
        raise InputError(f"{received} differ in length. Pass one value per level, or one number for all levels.")
    return schedule
