"""The options of the data module, with the defaults and the checks of `transmorph train`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from transmorph.errors import InputError
from transmorph.training.config import AugmentConfig, DataConfig, flatten_config, validate_ranges


@dataclass
class DataOptions:
    """The part of a `TrainConfig` that determines the training samples; configs/train.yaml describes the attributes."""

    data: DataConfig
    augment: AugmentConfig
    seed: int


def create_data_options(data: Mapping[str, Any], augment: Mapping[str, Any] | None, seed: int) -> DataOptions:
    """Complete and validate the arguments of `RegistrationDataModule`.

    Args:
        data: Options under `data`.
        augment: Options under `augment`.
        seed: The seed of the samples.

    Returns:
        All options.
    """
    defaults = yaml.safe_load(resources.files("transmorph.configs").joinpath("train.yaml").read_text("utf-8"))
    sections = {}
    for section, options in (("data", data), ("augment", augment or {})):
        for name in options.keys() - defaults[section].keys():
            raise InputError(f"There is no option {section}.{name}. Use one of {', '.join(defaults[section])}.")
        sections[section] = defaults[section] | {name: _convert_value(name, value) for name, value in options.items()}
    validate_ranges(flatten_config(sections) | {"seed": seed})
    return DataOptions(DataConfig(**sections["data"]), AugmentConfig(**sections["augment"]), seed)


def _convert_value(name: str, value: Any) -> Any:
    """Convert a Python argument to the type that the config has."""
    if name in ("patch", "spacing") and isinstance(value, int | float):
        return [value]
    return list(value) if isinstance(value, tuple) else os.fspath(value) if isinstance(value, os.PathLike) else value
