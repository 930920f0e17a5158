"""Normalization of command-line overrides, and suggestions for unknown keys."""

import difflib
import os
import re
from importlib import resources
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

_TRAINER_GROUPS = ("optimizer", "scheduler", "trainer", "logger", "callbacks")
# The keys below these are the arguments of a class, which validates them.
_UNCHECKED_PREFIXES = ("network", "loss.similarity", "loss.terms", "hydra", *(f"{name}." for name in _TRAINER_GROUPS))
_FORCE_ADD_PATTERN = r"^\+?(?=network\.)|^\+(?=(loss|optimizer|scheduler|trainer)\.)"
_SYNONYMS = {
    "train": {"learning_rate": "lr", "rate": "lr", "checkpoint": "init", "model": "init"},
    "infer": {"checkpoint": "model"},
}
_CONFIG_GROUPS = ("experiment", "size", "network", "similarity", *_TRAINER_GROUPS)
_PATH_KEYS = {"out", "init", "model", "fixed", "moving", "pairs", "initial", "stages", "outputs"}
_PATH_KEYS |= {f"data.{name}" for name in ("subjects", "pairs", "atlas", "atlas_labels")}
_ROLE_SUFFIXES = ("mask", "exclude", "labels", "points", "series")
_PATH_KEYS |= {f"{role}_{suffix}" for role in ("fixed", "moving") for suffix in _ROLE_SUFFIXES}


def normalize_overrides(arguments: list[str], script: str) -> list[str]:
    """Rewrite common spellings of overrides into those that Hydra requires.

    A network option needs no `+`, and other arguments of a class accept one although the config has them. A new
    `_target_` for the similarity removes the options of the previous one. Paths are quoted.

    Args:
        arguments: The command-line arguments.
        script: `train` or `infer`.

    Returns:
        The arguments for Hydra.
    """
    if script == "train":  # `metric` is register's name for the similarity.
        arguments = [re.sub(r"^metric=", "similarity=", argument) for argument in arguments]
        arguments = [re.sub(rf"^\+(?=({'|'.join(_CONFIG_GROUPS)})=)", "", argument) for argument in arguments]
    else:  # Hydra would look up this option of `register` in the config group of `train` with the same name.
        arguments = [re.sub(r"^\+*optimizer=", "++stage_optimizer=", argument) for argument in arguments]
    arguments = [re.sub(_FORCE_ADD_PATTERN, "++", argument) for argument in arguments]
    similarity_indices = [
        index for index, argument in enumerate(arguments) if re.match(r"\+*loss\.similarity[.=]", argument)
    ]
    has_class = any(re.match(r"\+*loss\.similarity(\._target_=|=\{.*_target_)", argument) for argument in arguments)
    if has_class and not any(argument.startswith(("similarity=", "~loss.similarity")) for argument in arguments):
        for index in similarity_indices:
            arguments[index] = f"++{arguments[index].lstrip('+')}"
        arguments.insert(similarity_indices[0], "~loss.similarity")
    return list(map(quote_path, arguments))


def quote_path(argument: str) -> str:
    """Quote the value of an override that is a path, since Hydra's grammar breaks on `= ( [ # ~ ,` and accents.

    Args:
        argument: Any command-line argument.

    Returns:
        The argument, unchanged unless it sets an unquoted path.
    """
    key, separator, value = argument.partition("=")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    is_list = key in ("stages", "outputs", "fixed", "moving") and value[:1] + value[-1:] == "[]"
    if not separator or key.lstrip("+") not in _PATH_KEYS or value == "null" or is_quoted or is_list:
        return argument
    return f"{key}={quote_text(os.path.expanduser(value))}"  # noqa: PTH111


def quote_text(text: str) -> str:
    """Return `text` as a string literal of Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def describe_unknown_option(key: str, script: str) -> str:
    """Describe an unknown key, and suggest the intended option.

    Args:
        key: The dotted key.
        script: `train` or `infer`.

    Returns:
        The message.
    """
    from transmorph.training.config import RENAMED_OPTIONS, flatten_config  # `infer` does not otherwise import it.

    if script == "train" and key in RENAMED_OPTIONS:
        return f"The option {key} was renamed to {RENAMED_OPTIONS[key]}"
    if key.startswith(_UNCHECKED_PREFIXES):
        return f"The config has no option {key}. To add it, write +{key}=VALUE"
    text = resources.files("transmorph.configs").joinpath(f"{script}.yaml").read_text("utf-8")
    defaults: Any = OmegaConf.to_container(OmegaConf.create(text))
    options = [name for name in flatten_config(defaults) if not name.startswith(("hydra", "defaults"))]
    options += (*_CONFIG_GROUPS, "optimizer.lr", "optimizer.weight_decay") if script == "train" else ()
    leaf_name = key.rpartition(".")[2].lower()
    leaf_name = _SYNONYMS[script].get(leaf_name, leaf_name)
    close_names = difflib.get_close_matches(
        leaf_name, [option.rpartition(".")[2] for option in options], n=1, cutoff=0.7
    )
    suggestions = [option for option in options if option.rpartition(".")[2] in close_names]
    return f"There is no option {key}" + (f"; perhaps {' or '.join(suggestions)} is meant" if suggestions else "")
