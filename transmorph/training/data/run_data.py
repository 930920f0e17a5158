"""The data of a run of `transmorph train`: listed images, or the data module that `data._target_` names."""

import inspect
from collections.abc import Sequence, Sized
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from transmorph.errors import InputError
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.training.batch import complete_batch
from transmorph.training.config import TrainConfig
from transmorph.training.data.datamodule import RegistrationDataModule
from transmorph.training.data.splits import DataSplits
from transmorph.training.data.training_data import ProgressTracker
from transmorph.training.instantiation import instantiate_target
from transmorph.training.loss_terms import create_loss_terms


class RunData(NamedTuple):
    """A data module that has been set up, and what a run needs to know about it.

    Attributes:
        datamodule: Provides the batches.
        preprocessing: Their spacing, orientation and intensity range.
        statistics: The summary of the training images that the model file stores.
        batch_count: The length of the budget's `epochs`, in batches per rank.
        has_validation: Whether there are validation batches.
        description: One line for the user.
    """

    datamodule: LightningDataModule
    preprocessing: NetworkPreprocessor
    statistics: dict[str, Any]
    batch_count: int
    has_validation: bool
    description: str


def load_listed_data(
    config: TrainConfig, splits: DataSplits, track_progress: ProgressTracker, pretrained: NetworkPreprocessor | None
) -> RunData:
    """Read and align the images of `data.subjects` or `data.pairs`.

    Args:
        config: The run's options.
        splits: Its files.
        track_progress: Wraps the slow loops.
        pretrained: The preprocessing of the model that is being fine-tuned.

    Returns:
        The data.
    """
    datamodule = RegistrationDataModule.from_config(config, splits, track_progress, pretrained)
    data, preprocessing = datamodule.data, datamodule.preprocessing
    for term in create_loss_terms(config.loss):  # One that is masked to absent labels would always be 0.
        label_maps = filter(None, (data.load_subject(subject).labels for subject in splits.train_subjects))
        if isinstance(term.mask, tuple) and not any(np.isin(labels.numpy(), term.mask).any() for labels in label_maps):
            raise InputError(
                f"The loss '{term.name}' is masked to the labels {list(term.mask)}, which no training label map "
                "contains. Check the IDs of its mask."
            )
    image_format = _describe_format(data.statistics["median_shape"], preprocessing)
    description = f"{data.statistics['scans']} images of about {image_format}; validation pairs: "
    description += str(len(data.validation_pairs))
    pair_count = (config.epochs or 0) * len(data) * (1 + config.data.both_directions)
    batch_count = ceil(pair_count / config.pairs_per_step)
    return RunData(
        datamodule, preprocessing, datamodule.statistics, batch_count, bool(data.validation_pairs), description
    )


def load_custom_data(config: TrainConfig) -> RunData:
    """Instantiate `data._target_`, and validate its first training batch.

    Args:
        config: The run's options. The constructor gets `data.arguments`, and any `data` option that it names.

    Returns:
        The data.
    """
    data, name = config.data, config.data._target_
    parameters = inspect.signature(instantiate_target("data", {"_target_": name}, _partial_=True).func).parameters
    arguments = {key: value for key, value in vars(data).items() if key in parameters and value is not None}
    datamodule = instantiate_target("data", {"_target_": name} | arguments | (data.arguments or {}))
    if not isinstance(datamodule, LightningDataModule) or not is_overridden("train_dataloader", datamodule):
        raise InputError(
            f"data._target_={name} is not a LightningDataModule with a train_dataloader. Name such a class."
        )
    datamodule.prepare_data()
    datamodule.setup("fit")
    loader = datamodule.train_dataloader()
    batch = complete_batch(next(iter(loader), None))
    _, channel_count, *shape = batch["fixed"].shape
    if channel_count != (data.channels or 1):
        raise InputError(f"The batches of {name} have {channel_count} channel(s). Set data.channels={channel_count}.")
    for term in create_loss_terms(config.loss):
        suffix = (
            "points" if term.input_type == "landmarks" else "labels" * (term.compares_labels or term.masks_by_labels)
        )
        if suffix and not {f"fixed_{suffix}", f"moving_{suffix}"} <= batch.keys():
            raise InputError(f"{term.config_key} needs fixed_{suffix} and moving_{suffix} in the batches of {name}.")
    data.validate_ndim(len(shape))
    if (preprocessing := getattr(datamodule, "preprocessing", None)) is None:
        if not (data.spacing and data.orientation):
            raise InputError(
                f"The model file must record the spacing and the orientation of the batches of {name}. "
                f"Set them, as in data.spacing=1 data.orientation={'RAS'[: len(shape)]}."
            )
        spacing = tuple(data.spacing) * (len(shape) // len(data.spacing))
        preprocessing = NetworkPreprocessor(spacing, data.orientation.upper(), data.intensity_range)  # type: ignore[arg-type]
    batch_count = 0
    if not (config.steps or config.minutes):
        if not isinstance(loader, Sized) or not isinstance(getattr(loader, "dataset", loader), Sized):
            raise InputError(f"The loader of {name} has no length, so epochs does not apply. Set steps or minutes.")
        batch_count = ceil((config.epochs or 0) * len(loader) / (config.devices * config.nodes))
    has_validation = is_overridden("val_dataloader", datamodule) and datamodule.val_dataloader() != []
    description = f"{name}: samples of {_describe_format(shape, preprocessing)}"
    return RunData(datamodule, preprocessing, {}, batch_count, has_validation, description)


def _describe_format(shape: Sequence[int], preprocessing: NetworkPreprocessor) -> str:
    lengths, spacing = ("x".join(f"{length:g}" for length in values) for values in (shape, preprocessing.spacing))
    bounds = preprocessing.intensity_range
    intensities = "{:g} to {:g}".format(*bounds) if bounds else "normalized per image"
    return f"{lengths} voxels of {spacing} mm, {preprocessing.orientation}, intensities {intensities}"
