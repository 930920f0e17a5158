"""The registry of stage names and presets."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from transmorph.errors import InputError
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.registration.learned.stage import NetworkStage
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.dense.search import Search
from transmorph.solvers.dense.stage import Dense
from transmorph.solvers.features import Features
from transmorph.solvers.landmarks import Landmarks
from transmorph.solvers.linear.stage import Linear
from transmorph.solvers.metrics import METRICS
from transmorph.solvers.moments import Moments
from transmorph.solvers.parametric.base import DENSITY_ESTIMATORS
from transmorph.solvers.parametric.bspline import BSpline
from transmorph.solvers.parametric.optimizers import OPTIMIZERS
from transmorph.solvers.parametric.polynomial import Polynomial, Projective
from transmorph.solvers.phase import Phase
from transmorph.solvers.surface import Surface
from transmorph.stage import Stage

if TYPE_CHECKING:
    from transmorph.registration.config import RegistrationConfig


class StageSpec(NamedTuple):
    """An entry of the stage registry.

    Attributes:
        summary: the description that `--list` prints.
        factory: creates the stage from the config and the variant, which is the text after the colon.
        variant_syntax: the placeholder or the choices of the variant; empty if the stage has none.
    """

    summary: str
    factory: Callable[["RegistrationConfig", str], Stage]
    variant_syntax: str = ""


def _create_linear(transform_type: str, config: "RegistrationConfig", _: str) -> Stage:
    return Linear(transform_type, config.metric or "auto", subject=config.subject, **config.parametric_options)


def _create_projective(config: "RegistrationConfig", _: str) -> Stage:
    return Projective(config.metric or "auto", subject=config.subject, **config.parametric_options)


def _create_polynomial(config: "RegistrationConfig", degree: str) -> Stage:
    options: dict[str, Any] = {"degree": _parse_number(degree or "2", int), **config.parametric_options}
    return Polynomial(config.metric or "auto", subject=config.subject, **options)


def _create_bspline(config: "RegistrationConfig", spacing: str) -> Stage:
    spacing_mm = _parse_number(spacing.lower().removesuffix("mm"), float) if spacing else None
    options: dict[str, Any] = {"smoothness": config.smoothness, "quality": config.quality, **config.parametric_options}
    return BSpline(config.metric or "auto", spacing=spacing_mm, subject=config.subject, **options)


def _create_dense(update_rule: str, config: "RegistrationConfig", _: str) -> Stage:
    metric = config.metric or "auto"
    return Dense(metric, config.quality, config.smoothness, config.restrict, kind=update_rule, subject=config.subject)


def _create_network_stage(config: "RegistrationConfig", source: str) -> Stage:
    if not (model := source or config.model):
        raise InputError("The model stage needs a model. Write model:NAME_OR_FILE, or set the option model.")
    trained_model = model if isinstance(model, TrainedModel) else TrainedModel.load(model)
    options: dict[str, Any] = {name: getattr(config, name) for name in ("quality", "smoothness", "subject")}
    return NetworkStage(trained_model, memory=config.model_memory, **options)


def _parse_number(text: str, number_type: type) -> Any:
    """Return `text` unchanged if it is not a number, so that the stage rejects it with a specific message."""
    try:
        return number_type(text)
    except ValueError:
        return text


def _create_initializer_spec(summary: str, stage_class: Any) -> StageSpec:
    return StageSpec(
        f"initialization {summary}",
        lambda _, variant: stage_class(variant.lower()) if variant else stage_class(),
        "|".join(stage_class.VARIANTS),
    )


STAGES = {
    "translation": StageSpec("translation (3 DOF)", partial(_create_linear, "translation")),
    "rigid": StageSpec("translation and rotation (6 DOF)", partial(_create_linear, "rigid")),
    "similarity": StageSpec("rigid with isotropic scaling (7 DOF)", partial(_create_linear, "similarity")),
    "affine": StageSpec("rigid with anisotropic scaling and shear (12 DOF)", partial(_create_linear, "affine")),
    "projective": StageSpec("a homography", _create_projective),
    "polynomial": StageSpec("a polynomial of degree 2 to 5", _create_polynomial, "DEGREE"),
    "bspline": StageSpec("free-form deformation with bending energy, by control point spacing", _create_bspline, "MM"),
    "search": StageSpec("a discrete search for large local motion, to precede dense", lambda config, _: Search()),
    "dense": StageSpec("a diffeomorphic displacement field", partial(_create_dense, "dense")),
    "demons": StageSpec("the dense solver as diffeomorphic demons", partial(_create_dense, "demons")),
    "elastic": StageSpec("the dense solver as an elastic solid", partial(_create_dense, "elastic")),
    "fluid": StageSpec("the dense solver as a viscous fluid", partial(_create_dense, "fluid")),
    "flow": StageSpec("the dense solver as optical flow", partial(_create_dense, "flow")),
    "model": StageSpec("a trained network", _create_network_stage, "NAME_OR_FILE"),
    "moments": _create_initializer_spec("from centroids and principal axes", Moments),
    "phase": _create_initializer_spec("by phase correlation", Phase),
    "features": _create_initializer_spec("from matched keypoints", Features),
    "landmarks": _create_initializer_spec("from the fixed and moving points", Landmarks),
    "surface": _create_initializer_spec("from the surfaces, by iterative closest point", Surface),
}

PRESETS: dict[str, dict[str, Any]] = {
    "arimoto-bspline": {"stages": "rigid,bspline", "metric": "jensen-arimoto", "optimizer": "l-bfgs"},
    "arimoto-rigid": {
        "stages": "rigid",
        "metric": "jensen-arimoto",
        "optimizer": "nelder-mead",
        "density": "continuous",
        "samples": 10_000,
    },
}


def create_stage(specification: str, config: "RegistrationConfig") -> Stage:
    """Create a stage by name.

    Args:
        specification: `name` or `name:variant`.
        config: supplies the stage's options.

    Returns:
        The stage.
    """
    name, _, variant = specification.strip().partition(":")
    first_word, *other_words = re.split(r"[\s+;=\[(]+", name.strip().lower())
    if other_words and first_word in STAGES:
        raise InputError(
            f"Unknown stage {specification!r}. Join stages by commas and variants by colons: rigid,bspline:15."
        )
    name = resolve_choice("stage", name, STAGES)
    if variant and not STAGES[name].variant_syntax:
        raise InputError(f"Unknown stage {specification!r}: {name} has no variants. Join stages by commas.")
    return STAGES[name].factory(config, variant.strip())


def format_preset_options(name: str) -> str:
    """Return the command-line options that the preset `name` stands for."""
    return " ".join(f"--{option} {value}" for option, value in PRESETS[name].items())


def describe_choices() -> dict[str, dict[str, str]]:
    """Return a one-line description of every choice, keyed by option and then by choice."""
    metrics = {"auto": "each stage selects one from the images"}
    for name, spec in METRICS.items():
        metric = spec.factory()
        capabilities = {
            "residuals": metric.least_squares,
            "samples": metric.pointwise,
            "densities": DENSITY_ESTIMATORS["continuous"].supports_metric(metric),
            "global only": not metric.local,
            "no gradient": not metric.differentiable,
        }
        tags = ", ".join(tag for tag, applies in capabilities.items() if applies)
        metrics[", ".join((name, *spec.aliases))] = spec.summary + (f" [{tags}]" if tags else "")
    optimizers = {"auto": "the fastest that is compatible with the other options"}
    for name, optimizer in OPTIMIZERS.items():
        limit = "" if optimizer.requirement == "a gradient" else f", at most {optimizer.max_parameters} parameters"
        optimizers[name] = f"{optimizer.summary} [needs {optimizer.requirement}{limit}]"
    return {
        "stages": {
            name: spec.summary + (f" [{name}:{spec.variant_syntax}]" if spec.variant_syntax else "")
            for name, spec in STAGES.items()
        },
        "metric": metrics,
        "optimizer": optimizers,
        "density": {
            name: estimator.summary + ("" if estimator.differentiable else " [no gradient]")
            for name, estimator in DENSITY_ESTIMATORS.items()
        },
        "samples": {"all": "every voxel", "N": "a Halton sample of N off-grid points"},
        "preset": {name: format_preset_options(name) for name in PRESETS},
    }
