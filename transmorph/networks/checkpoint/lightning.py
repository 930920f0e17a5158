"""The entries of a Lightning checkpoint that make it usable as a model. Reading one does not import Lightning."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transmorph.io.versions import check_version

CHECKPOINT_VERSION = 2
"""Version 1 is the `resume.ckpt` of earlier releases, which was not in Lightning's format."""
CHECKPOINT_SUFFIX = ".ckpt"
NETWORK_PREFIX = "network."


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, without executing any code that it names.

    Args:
        path: the `.ckpt` file.

    Returns:
        Its content. A corrupt file, or one with objects other than tensors and plain data, raises `ValueError`.
    """
    try:
        checkpoint = dict(torch.load(path, "cpu", weights_only=True))
    except (EOFError, pickle.UnpicklingError, OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
        raise ValueError("it is corrupt, or contains objects other than tensors and plain data") from error
    check_version(path, checkpoint, CHECKPOINT_VERSION)
    return checkpoint


def get_network_weights(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Extract the network's state dict.

    Args:
        checkpoint: a checkpoint of `RegistrationModule`.

    Returns:
        The tensors, by the names that they have in a model file.
    """
    tensors = dict(checkpoint["state_dict"]).items()
    return {name.removeprefix(NETWORK_PREFIX): tensor for name, tensor in tensors if name.startswith(NETWORK_PREFIX)}


def read_checkpoint_model(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Read the model in a checkpoint.

    Args:
        path: a `.ckpt` file of `RegistrationModule`.

    Returns:
        The metadata and the weights, as in a model file.
    """
    checkpoint = load_checkpoint(path)
    if "model_metadata" not in checkpoint:
        raise ValueError("it was not saved by a tm.RegistrationModule that had a spacing and an orientation")
    return checkpoint["model_metadata"], get_network_weights(checkpoint)
