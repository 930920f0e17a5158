"""Validation of a batch from any dataset, and the defaults of its optional entries."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.training.loss_terms import LossTerm

_IMAGE_KEYS = ("fixed", "moving")
_SUPERVISION_SUFFIXES = {"labels": "labels", "one-hot": "labels", "landmarks": "points"}
_INTENSITY_TOLERANCE = 0.5  # Augmentation may move intensities slightly beyond [0, 1].


def complete_batch(batch: Any) -> dict[str, Tensor]:
    """Keep the tensors of a batch, and add the masks that it lacks.

    Args:
        batch: A mapping with `fixed` and `moving`, each (B, C, *S).

    Returns:
        Plain tensors, also for MONAI's `MetaTensor`. Images are float32 and labels int64.
    """
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(key), Tensor) for key in _IMAGE_KEYS):
        actual = f"one with the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise InputError(
            f"A batch must be a dict with the tensors 'fixed' and 'moving', not {actual}. "
            "Pass the trainer a DataLoader of such dicts."
        )
    tensors = {key: value.as_subclass(Tensor) for key, value in batch.items() if isinstance(value, Tensor)}
    fixed, moving = (tensors[key].float() for key in _IMAGE_KEYS)
    if fixed.shape != moving.shape or fixed.ndim not in (4, 5):
        raise InputError(
            f"'fixed' and 'moving' must have one shape, (batch, channels, 2 or 3 spatial axes), but are "
            f"{tuple(fixed.shape)} and {tuple(moving.shape)}. Resample them to one grid, and use a DataLoader."
        )
    tensors |= {key: value.long() for key, value in tensors.items() if key in ("fixed_labels", "moving_labels")}
    if missing_keys := [key for key in ("loss_mask", "fixed_weight") if key not in tensors]:
        mask = tensors["overlap"] if "overlap" in tensors else torch.ones_like(fixed[:, :1])
        tensors |= dict.fromkeys(missing_keys, mask)
    return tensors | {"fixed": fixed, "moving": moving}


def check_first_batch(batch: dict[str, Tensor], terms: Iterable[LossTerm]) -> None:
    """Require what the loss compares, and warn unless the images are scaled as at inference. This synchronizes a GPU.

    Args:
        batch: The result of `complete_batch`.
        terms: The terms of the loss.
    """
    for term in terms:
        suffix = _SUPERVISION_SUFFIXES.get(term.input_type)
        if suffix and not {f"fixed_{suffix}", f"moving_{suffix}"} <= batch.keys():
            raise InputError(
                f"The loss '{term.name}' needs 'fixed_{suffix}' and 'moving_{suffix}', but the batch has only "
                f"{list(batch)}. Add them to the dataset, or omit that loss."
            )
    low, high = torch.stack(torch.cat([batch[key] for key in _IMAGE_KEYS]).aminmax()).tolist()
    if low < -_INTENSITY_TOLERANCE or high > 1 + _INTENSITY_TOLERANCE:
        warnings.warn(
            f"The images range from {low:g} to {high:g}, but the losses and tm.register assume [0, 1]. Scale them.",
            stacklevel=2,
        )
