"""The options of a registration, their validation, and the stages that they select."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any, Self, TypedDict

from torch import nn

from transmorph.errors import InputError, InputWarning
from transmorph.losses import Similarity
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.registration.learned.refinement import RefinementStage
from transmorph.registration.learned.stage import NetworkStage
from transmorph.registration.registry import PRESETS, create_stage, format_preset_options
from transmorph.solvers.auto.acceptance import SUBJECTS
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.dense.search import Search
from transmorph.solvers.dense.stage import Dense
from transmorph.solvers.metrics import get_metric_name, resolve_metric
from transmorph.solvers.parametric.base import ParametricStage
from transmorph.solvers.parametric.bspline import BSpline
from transmorph.stage import Stage

ModelSource = str | PathLike[str] | TrainedModel | nn.Module
EXTRA_OUTPUTS = ("inverse", "jacobian", "warp")


class StageOptions(TypedDict, total=False):
    """The fields of `RegistrationConfig` that select and configure the stages, as typed keyword arguments."""

    stages: str | Stage | Sequence[str | Stage] | None
    model: ModelSource | None
    refine: bool
    preset: str | None
    metric: str | Similarity | None
    optimizer: str | None
    density: str | None
    samples: int | str | None
    quality: str
    smoothness: float
    restrict: str | None
    model_memory: float | None
    subject: str


@dataclass(frozen=True)
class RegistrationConfig:
    """Every option, other than the inputs, that determines the result of a registration.

    See docs/tutorials/register.md.

    Attributes:
        stages: stage names (`name` or `name:variant`) or objects, as a sequence or as comma-separated text.
        model: the trained network of the `model` stage.
        refine: whether to append a dense stage.
        preset: a key of `PRESETS`, which supplies the options that are None.
        metric: the similarity metric of the named stages.
        optimizer: the optimizer of the named parametric stages.
        density: their joint density estimator.
        samples: their sample count, or "all".
        quality: the multiresolution schedule: "fast", "default" or "best".
        smoothness: the factor on the regularization.
        restrict: the only voxel axis of the moving image along which the dense stage deforms: "i", "j" or "k".
        model_memory: the network's memory limit, in GB.
        uncertainty: whether to estimate the uncertainty map.
        outputs: the members of `EXTRA_OUTPUTS` to write.
        subject: whether the images show the "same" subject or "different" ones; "auto" leaves it to the evidence.
    """

    stages: str | Stage | Sequence[str | Stage] | None = None
    model: ModelSource | None = None
    refine: bool = False
    preset: str | None = None
    metric: str | Similarity | None = None
    optimizer: str | None = None
    density: str | None = None
    samples: int | str | None = None
    quality: str = "default"
    smoothness: float = 1.0
    restrict: str | None = None
    model_memory: float | None = None
    uncertainty: bool = False
    outputs: list[str] = field(default_factory=list)
    subject: str = "auto"

    def __post_init__(self) -> None:
        if self.preset is not None:
            object.__setattr__(self, "preset", resolve_choice("preset", self.preset, PRESETS))
            for name, value in PRESETS[self.preset].items():
                if getattr(self, name) is None:
                    object.__setattr__(self, name, value)
        object.__setattr__(self, "metric", resolve_metric("auto" if self.metric is None else self.metric))
        object.__setattr__(self, "subject", resolve_choice("subject", self.subject, SUBJECTS))

    @classmethod
    def from_options(cls, options: Mapping[str, Any], **fields: Any) -> Self:
        """Create a config from a user's keyword arguments.

        Args:
            options: keys of `StageOptions`; any other key is rejected. None selects an option's default.
            **fields: the other fields of the config.

        Returns:
            The config.
        """
        validate_option_names(options, StageOptions.__annotations__)
        return cls(**{name: value for name, value in options.items() if value is not None}, **fields)

    @cached_property
    def built_stages(self) -> list[Stage]:
        """The cached result of `build_stages`. It is pickled with the config, so workers do not reload the model."""
        return self.build_stages()

    @property
    def parametric_options(self) -> dict[str, Any]:
        """The options among `optimizer`, `density` and `samples` that are set."""
        samples = self.samples.strip().lower() if isinstance(self.samples, str) else self.samples
        if isinstance(samples, str):
            samples = None if samples == "all" else int(samples) if samples.isdecimal() else samples
        elif isinstance(samples, Integral):
            samples = int(samples)
        options = {"optimizer": self.optimizer, "density": self.density, "samples": samples}
        return {name: value for name, value in options.items() if value is not None}

    def build_stages(self) -> list[Stage]:
        """Validate the options, load any model and create the stages.

        Returns:
            A new list of the stages, in execution order.
        """
        try:
            return self._create_stages()
        except InputError as error:
            if not self.preset:
                raise
            # The message may name an option that the preset supplied.
            raise InputError(
                f"{error} The preset {self.preset} stands for {format_preset_options(self.preset)}."
            ) from error

    def get_settings(self) -> dict[str, Any]:
        """Return the normalized options for `metrics.json`, without paths, which often identify patients."""
        dense = Dense("auto", self.quality, self.smoothness, self.restrict)
        settings = {"metric": get_metric_name(self.metric or "auto")}
        settings |= {name: getattr(dense, name) for name in ("quality", "smoothness", "restrict")}
        settings |= {} if self.subject == "auto" else {"subject": self.subject}
        return settings | self.parametric_options | ({"preset": self.preset} if self.preset else {})

    def get_fingerprint_data(self) -> tuple[Any, ...]:
        """Return the values that identify this config, independent of spelling and of the model's path."""
        return self.built_stages, self.get_settings(), self.uncertainty, self.outputs

    def _create_stages(self) -> list[Stage]:
        entries = self._parse_stages()
        self.get_settings()  # Validates quality, smoothness and restrict, even if no stage uses them.
        stages = [create_stage(entry, self) if isinstance(entry, str) else entry for entry in entries]
        if self.stages is None and isinstance(stages[1], NetworkStage) and stages[1].model.network.linear:
            stages, entries = stages[1:], entries[1:]  # An affine network replaces the affine solver.
        named_stages = [stage for stage, entry in zip(stages, entries, strict=True) if isinstance(entry, str)]
        self._reject_unused_options(stages, named_stages)
        self._warn_if_smoothness_is_unused(named_stages)
        return [
            RefinementStage(stage, min(previous.model.preprocessing.spacing))
            if isinstance(stage, Dense) and isinstance(previous, NetworkStage)
            else stage
            for previous, stage in zip([None, *stages], stages, strict=False)
        ]

    def _parse_stages(self) -> list[str | Stage]:
        stages = self.stages.strip(", ").split(",") if isinstance(self.stages, str) else self.stages
        if stages is None:
            stages = ["affine", "dense" if self.model is None else "model"]
        entries: list[Any] = [*stages] if isinstance(stages, Sequence) else [stages]
        for entry in entries:
            is_stage = callable(entry) and hasattr(entry, "name") and not isinstance(entry, type)
            if not (is_stage or isinstance(entry, str)):
                raise InputError(f"{entry!r} is not a stage. Pass a name, or an object such as tm.Linear('rigid').")
        names = [entry.strip().lower() if isinstance(entry, str) else None for entry in entries]
        if self.model is not None and "model" not in names:
            raise InputError("model is set, but the stages do not run it. Add `model` to stages, or omit stages.")
        return [*entries, "dense"] if self.refine and names[-1:] != ["dense"] else entries

    def _warn_if_smoothness_is_unused(self, named_stages: list[Stage]) -> None:
        deformable = list(filter(is_deformable_stage, named_stages))
        is_unused = all(isinstance(stage, NetworkStage) and not stage.model.network.conditioned for stage in deformable)
        if self.smoothness != 1 and deformable and is_unused:
            message = f"smoothness={self.smoothness:g} has no effect on a model trained for one regularization weight."
            remedy = "Train it with +network.conditioned=true, or add --refine."
            warnings.warn(f"{message} {remedy}", InputWarning, stacklevel=2)

    def _reject_unused_options(self, stages: list[Stage], named_stages: list[Stage]) -> None:
        """Reject each option that no stage in `named_stages` reads, or that one in `stages` contradicts."""
        requirements: list[tuple[Mapping[str, Any], Any, str]] = [
            (self.parametric_options, ParametricStage, "the parametric stages, such as rigid or bspline"),
            (
                {} if self.metric == "auto" else {"metric": get_metric_name(self.metric or "auto")},
                ParametricStage | Dense,
                "the stages that optimize a metric, such as rigid or dense",
            ),
            (
                {} if self.subject == "auto" else {"subject": self.subject},
                ParametricStage | Dense,
                "the stages that select a transform model, such as affine or dense",
            ),
            ({"model_memory": self.model_memory}, NetworkStage, "a trained network"),
        ]
        for options, stage_type, description in requirements:
            for name, value in options.items():
                if value is not None and not any(isinstance(stage, stage_type) for stage in named_stages):
                    raise InputError(
                        f"{name} is for {description}, and stages names none. Add one, or omit {name}={value}; "
                        "a stage object uses only the options of its constructor."
                    )
        if not self.restrict:
            return
        prefix = f"restrict={self.restrict} constrains the dense stage"
        for stage in stages:
            if isinstance(stage, NetworkStage) or stage.name in ("bspline", "polynomial", "projective", "search"):
                raise InputError(f"{prefix}, but the stage {stage.name} is unconstrained. Omit one of them.")
        if not any(isinstance(stage, Dense) for stage in named_stages):
            raise InputError(f"{prefix}, which is not among the stages. Add it, as in rigid,dense.")


def validate_option_names(names: Iterable[str], valid_names: Iterable[str]) -> None:
    """Reject unknown keyword arguments.

    Args:
        names: the names that were passed.
        valid_names: the accepted names, in the order in which the error lists them.
    """
    if unknown := sorted(set(names).difference(valid_names)):
        raise InputError(f"Unknown option {unknown[0]!r}. Choose from {', '.join(valid_names)}.")


def parse_extra_outputs(outputs: str | Iterable[str]) -> list[str]:
    """Validate and normalize the names of the optional output files.

    Args:
        outputs: names, or comma-separated text.

    Returns:
        The selected members of `EXTRA_OUTPUTS`, in its order.
    """
    names = [name.strip().lower() for name in (outputs.split(",") if isinstance(outputs, str) else outputs)]
    if unknown := [name for name in names if name and name not in EXTRA_OUTPUTS]:
        raise InputError(f"Unknown output {unknown[0]!r}. Choose from {', '.join(EXTRA_OUTPUTS)}.")
    return [name for name in EXTRA_OUTPUTS if name in names]


def is_deformable_stage(stage: Stage) -> bool:
    """Return whether `stage` can represent any smooth deformation, unlike a matrix or a polynomial."""
    if isinstance(stage, NetworkStage):
        return not stage.model.network.linear
    return isinstance(stage, Dense | RefinementStage | BSpline | Search)
