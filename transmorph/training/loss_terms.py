"""The terms of the training loss, created from the config."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from transmorph import losses
from transmorph.errors import InputError
from transmorph.losses.dice import LabelOverlap
from transmorph.losses.features import FeatureConsistency
from transmorph.networks.custom import accepts_argument_count
from transmorph.training.config import LossConfig
from transmorph.training.instantiation import instantiate_target

# The input type of each loss class. A subclass must precede its base class.
_INPUT_TYPES = {
    losses.Dice: "one-hot",
    losses.Similarity: "images",
    losses.JacobianPenalty: "displacement",
    losses.Regulariser: "field",
    LabelOverlap: "labels",
    losses.InverseConsistency: "inverse",
    losses.LandmarkDistance: "landmarks",
    FeatureConsistency: "features",
}
_ARGUMENT_NAMES = {
    "images": ["fixed", "warped"],
    "one-hot": ["fixed", "warped"],
    "field": ["field"],
    "displacement": ["displacement"],
    "inverse": ["displacement", "inverse"],
    "labels": ["fixed_labels", "moving_labels", "displacement"],
    "landmarks": ["displacement", "fixed_points", "moving_points"],
    "features": ["features", "reference_features"],
}
_MASK_NAMES = ("none", "both", "fixed", "labels")
_RESERVED_LOG_NAMES = ("loss", "rate", "displacement", "dice", "tre_mm", "correlation", "folded_pct")
_NAMED_LOSSES = {
    "total_variation": losses.TotalVariation,
    "bending": losses.Bending,
    "jacobian": losses.JacobianPenalty,
    "inverse": losses.InverseConsistency,
    "landmarks": losses.LandmarkDistance,
    "features": FeatureConsistency,
}


@dataclass(frozen=True)
class LossTerm:
    """One term of the training loss.

    Attributes:
        name: Its name in the logs.
        loss: Returns a scalar tensor.
        weight: Its factor in the sum.
        input_type: Selects the arguments of `loss`; a key of `_ARGUMENT_NAMES`, and `takes` in a config.
        mask: `none`, `both` (the overlap of the images), `fixed`, `labels` (all non-zero labels), or label IDs.
        config_key: The option that disables the term when it is 0, for error messages.
    """

    name: str
    loss: Callable[..., Tensor]
    weight: float
    input_type: str
    mask: str | tuple[int, ...] = "none"
    config_key: str = ""

    @property
    def compares_labels(self) -> bool:
        """Whether the loss is computed on the label maps."""
        return self.input_type in ("labels", "one-hot")

    @property
    def masks_by_labels(self) -> bool:
        """Whether the mask is derived from the fixed label map."""
        return self.mask == "labels" or isinstance(self.mask, tuple)


def create_loss_terms(loss_config: LossConfig) -> list[LossTerm]:
    """Instantiate and validate the configured losses.

    Args:
        loss_config: The options under `loss`.

    Returns:
        Similarity and diffusion, which are always logged, and every other term with a non-zero weight.
    """
    dice = losses.Dice() if loss_config.dice_form == "one-hot" else LabelOverlap()
    optional_terms = [LossTerm("dice_loss", dice, loss_config.dice, _infer_input_type(dice), config_key="loss.dice")]
    for name, loss_class in _NAMED_LOSSES.items():
        loss, weight = loss_class(), getattr(loss_config, name)
        optional_terms.append(LossTerm(name, loss, weight, _infer_input_type(loss), config_key=f"loss.{name}"))
    required_terms = [
        _create_term("similarity", "loss.similarity", loss_config.similarity, input_type="images"),
        LossTerm("diffusion", losses.Diffusion(), loss_config.diffusion, "field"),
    ]
    reserved_names = {*_RESERVED_LOG_NAMES, *(term.name for term in required_terms + optional_terms)}
    for name, config in loss_config.terms.items():
        if name in reserved_names:
            raise InputError(f"loss.terms.{name}: that name is reserved in the logs. Choose another.")
        if config is not None:
            optional_terms.append(_create_term(name, f"loss.terms.{name}", config))
    return required_terms + [term for term in optional_terms if term.weight]


def _infer_input_type(loss: object, default: str = "") -> str:
    loss = loss.loss if isinstance(loss, losses.Weighted) else loss
    return next((name for loss_class, name in _INPUT_TYPES.items() if isinstance(loss, loss_class)), default)


def _create_term(name: str, key: str, config: Any, input_type: str = "") -> LossTerm:
    if not isinstance(config, dict):
        raise InputError(f"{key}={config} must be a loss config, as in {{_target_:transmorph.losses.MSE,weight:0.5}}.")
    weight = config.get("weight", 1.0)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise InputError(f"{key}.weight={weight} must be a number, 0 or more.")
    options = {key: value for key, value in config.items() if key not in ("weight", "takes", "mask")}
    loss = instantiate_target(key, options, _partial_=True)
    # A class or a function without required parameters is a factory. Any other function is the loss itself.
    if not inspect.isfunction(loss.func) or accepts_argument_count(loss, 0):
        loss = instantiate_target(key, options)
    if not callable(loss):
        raise InputError(f"{key}: {config['_target_']} returns no callable. Name a loss class.")
    input_type = config.get("takes") or _infer_input_type(loss, input_type)
    if input_type not in _INPUT_TYPES.values():
        raise InputError(f"Unknown loss inputs: set {key}.takes to one of {', '.join(_INPUT_TYPES.values())}.")
    mask = config.get("mask", "both" if input_type == "images" else None) or "none"
    if isinstance(mask, list) and all(isinstance(label, int) for label in mask):
        mask = tuple(mask)
    elif mask not in _MASK_NAMES:
        raise InputError(f"{key}.mask={mask} must be one of {', '.join(_MASK_NAMES)}, or label IDs such as [3,4].")
    if mask != "none" and input_type in ("labels", "landmarks", "features"):
        raise InputError(f"{key} takes {input_type}, so it accepts no mask. Omit {key}.mask.")
    argument_names = _ARGUMENT_NAMES[input_type] + ["mask"] * (mask != "none")
    if not accepts_argument_count(loss, len(argument_names)):
        lacks_mask_parameter = mask != "none" and accepts_argument_count(loss, len(argument_names) - 1)
        mask_remedy = f"Add a parameter for the mask, or add +{key}.mask=none."
        raise InputError(
            f"{key} is called as loss({', '.join(argument_names)}), which {config['_target_']} does not accept. "
            + (mask_remedy if lacks_mask_parameter else "Change its parameters.")
        )
    return LossTerm(name, loss, float(weight), input_type, mask, f"{key}.weight")
