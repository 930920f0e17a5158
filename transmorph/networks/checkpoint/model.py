"""A trained network with its preprocessing, and the safetensors file that stores both."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.io.atomic import write_file_atomically
from transmorph.io.errors import expand_path, wrap_read_errors
from transmorph.io.pickles import is_checkpoint
from transmorph.io.versions import NewerFormatError, check_version
from transmorph.networks.base import Network
from transmorph.networks.checkpoint.hub import HUB_PREFIX, download_model_file
from transmorph.networks.checkpoint.lightning import CHECKPOINT_SUFFIX, read_checkpoint_model
from transmorph.networks.custom import create_custom_network, get_size_multiple, unwrap_network, wrap_network
from transmorph.networks.registry import create_network, is_registered
from transmorph.preprocessing.network_input import NetworkPreprocessor

FORMAT_VERSION = 1
MODEL_FILE_NAME = "model.safetensors"
_METADATA_KEY = "transmorph"
# `load_model` stores the preprocessing, the channel count and the training statistics in this module attribute.
_METADATA_ATTRIBUTE = "_transmorph_metadata"


@dataclass(frozen=True)
class TrainedModel:
    """A trained network and everything that inference needs.

    Attributes:
        network: the network.
        preprocessing: the spacing, orientation and intensity range that it was trained on.
        training: statistics of the training data and the run; never a file name or a subject identifier.
        sha256: the digest of the model file, or None if the weights may differ from any file's.
    """

    network: Network
    preprocessing: NetworkPreprocessor
    training: dict[str, Any] = field(default_factory=dict)
    sha256: str | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """The file's metadata. A custom network's class name is stored only for error messages."""
        network = self.network
        if is_registered(network):
            description: dict[str, Any] = {"architecture": network.architecture, "arguments": network.arguments}
        else:
            module = unwrap_network(network)
            description = {"architecture": None, "class": type(module).__name__, "in_channels": network.in_channels}
            if hasattr(module, "size_multiple"):
                description["size_multiple"] = get_size_multiple(module, network.ndim)
        description |= {"preprocessing": asdict(self.preprocessing), "training": self.training}
        return {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **description})}

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights and the metadata atomically.

        Args:
            path: the safetensors file to write.
        """
        # The tensors are copied, because safetensors rejects shared storage and the channels-last layout.
        weights = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in unwrap_network(self.network).state_dict().items()
        }
        with write_file_atomically(Path(path)) as staging_path:
            staging_path.write_bytes(safetensors.torch.save(weights, self.metadata))

    @classmethod
    def load(cls, source: str | PathLike[str] | nn.Module, network: nn.Module | None = None) -> "TrainedModel":
        """Load a model, without executing any code that the file names.

        Args:
            source: a model file, a `.ckpt`, a run directory, a bundled model's name, or a module from `load_model`.
            network: the module that receives the weights. Required for a custom network.

        Returns:
            The model. A network that is loaded from a file is in evaluation mode.
        """
        if network is not None and not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, as in network=MyNet(), not {network!r}.")
        if isinstance(source, nn.Module) and has_model_metadata(source):
            preprocessing, in_channels, training = getattr(source, _METADATA_ATTRIBUTE)
            # The file's digest is omitted, because the weights may have changed since loading.
            return cls(wrap_network(source, preprocessing.ndim, in_channels), preprocessing, training)
        path = _resolve_model_path(source)
        remedy = "Pass the model.safetensors that training wrote."
        try:
            description, weights = _read_model_file(path)
            preprocessing, training = NetworkPreprocessor(**description["preprocessing"]), description["training"]
            if network is not None:
                if "size_multiple" in description and not hasattr(network, "size_multiple"):
                    network.size_multiple = description["size_multiple"]  # The weights were trained with this padding.
                target = wrap_network(network, preprocessing.ndim, description.get("in_channels", 2))
            elif description["architecture"] is None:
                remedy = (
                    "Name its class: --network my_module.MyNet for register and convert, "
                    "+network._target_=my_module.MyNet for train.py and infer.py, "
                    "or in Python tm.load_model(path, network=...) as the model."
                )
                raise ValueError(f"it contains the weights of {description['class']!r:.80}, but no code")
            elif "pretrained" in description["arguments"]:
                raise ValueError("its metadata requests a download of pretrained weights")
            else:
                target = create_network(description["architecture"], **description["arguments"])
            mismatches = sorted(_get_shapes(weights) ^ _get_shapes(unwrap_network(target).state_dict()))
            if mismatches and network is not None:
                remedy = "Build the network with the arguments that it was trained with."
                raise ValueError(f"its weights do not match this {type(network).__name__}, first at {mismatches[0][0]}")
            if mismatches or preprocessing.ndim != target.ndim:
                raise ValueError("its weights or its preprocessing do not match the architecture in its metadata")
            if not all(tensor.isfinite().all() for tensor in weights.values()):
                raise ValueError("its weights are not finite")
            unwrap_network(target).load_state_dict(weights)
            target.set_spacing(preprocessing.spacing)
            with path.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
        except NewerFormatError:
            raise
        except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0].rstrip(".:")
            if isinstance(error, safetensors.SafetensorError) and is_checkpoint(path):
                cause = "its suffix denotes a PyTorch checkpoint"
                remedy = "Import the authors' weights first, with: transmorph convert FILE model.safetensors"
            raise InputError(f"{source}: not a usable transmorph model ({cause}). {remedy}") from error
        return cls(target.eval(), preprocessing, training, digest)


def load_model(source: str | PathLike[str], network: nn.Module | str | None = None) -> nn.Module:
    """Load a trained network, in evaluation mode. No code that the file names is imported or run.

    Args:
        source: a model file, a `.ckpt`, a run directory, a bundled model such as `brain`, or `hf:OWNER/NAME`.
        network: for a custom network, the module that receives the weights, or its class as in `own.UNet(width=32)`.

    Returns:
        The module. It carries its preprocessing, so `register` accepts it as `model`.
    """
    if isinstance(network, str):
        network = create_custom_network(network, read_model_ndim(source))
    model = TrainedModel.load(source, network)
    module = unwrap_network(model.network)
    setattr(module, _METADATA_ATTRIBUTE, (model.preprocessing, model.network.in_channels, model.training))
    return module


def read_model_ndim(source: str | PathLike[str]) -> int:
    """Read a model's number of spatial axes, which a caller needs to construct a custom network before loading it.

    Args:
        source: a model file, a training run's directory, or a bundled model's name.

    Returns:
        2 or 3.
    """
    path = _resolve_model_path(source)
    try:
        return len(_read_model_file(path)[0]["preprocessing"]["spacing"])
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        return TrainedModel.load(source).preprocessing.ndim  # Raises an InputError that names the file's defect.


def has_model_metadata(module: object) -> bool:
    """Check whether `module` is a result of `load_model`, which carries its preprocessing."""
    return isinstance(module, nn.Module) and hasattr(module, _METADATA_ATTRIBUTE)


def _read_model_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the description and the weights in a model file or a training checkpoint."""
    if path.suffix.lower() == CHECKPOINT_SUFFIX:
        metadata, weights = read_checkpoint_model(path)
    else:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _METADATA_KEY not in metadata:
        raise ValueError(f"it contains weights, but no {_METADATA_KEY!r} metadata")
    description = json.loads(metadata[_METADATA_KEY])
    check_version(path, description, FORMAT_VERSION)
    return description, weights


def _get_shapes(weights: dict[str, Tensor]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(tensor.shape)) for name, tensor in weights.items()}


def _resolve_model_path(source: object) -> Path:
    """Resolve a file, a run directory, a bundled model's name or a Hub repository to an existing model file."""
    if not isinstance(source, str | PathLike):
        raise InputError(
            "A model must be specified by its file, by its name or as the result of tm.load_model, not as a "
            f"{type(source).__name__} alone, which lacks the spacing and orientation that it was trained on."
        )
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return download_model_file(source, MODEL_FILE_NAME)
    directory = Path(str(resources.files("transmorph.checkpoints")))
    bundled = {path.stem: path for path in sorted(directory.glob("*.safetensors"))}
    path = bundled[source] if isinstance(source, str) and source in bundled else expand_path(source)
    with wrap_read_errors(source, "a model"):
        path = path / MODEL_FILE_NAME if path.is_dir() else path
        exists = path.is_file()
        names = ("resume.ckpt", "checkpoints/last.ckpt", "sweep.csv")
        is_unfinished, has_checkpoint, is_sweep = ((path.parent / name).exists() for name in names)
    lacks_run_output = not exists and path.name == MODEL_FILE_NAME
    if path.name == "resume.ckpt" or (lacks_run_output and is_unfinished):
        raise InputError(f"{source}: this run has not finished, so it has no model yet. Rerun its command to resume.")
    if lacks_run_output and has_checkpoint:
        raise InputError(
            f"{source}: this run has not finished, so it has no model yet. Rerun its command to resume, or pass "
            "best.ckpt or last.ckpt in its directory checkpoints."
        )
    if lacks_run_output and is_sweep:
        raise InputError(f"{source}: a sweep has one model per job. Pass a job's directory; sweep.csv ranks them.")
    if not exists:
        raise InputError(f"{path}: no such model. Pass {' or '.join(['a model file', 'a run directory', *bundled])}.")
    return path
