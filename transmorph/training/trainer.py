"""Instantiation of the config groups: the trainer, its loggers and callbacks, the optimizer and the scheduler."""

import inspect
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from transmorph.errors import InputError
from transmorph.runtime.device import is_gpu
from transmorph.runtime.precision import select_training_precision
from transmorph.training.checkpoints import AtomicCheckpointIO
from transmorph.training.config import TrainConfig
from transmorph.training.distributed import ProcessRank
from transmorph.training.instantiation import instantiate_target

# The recipes set these, whichever optimizer and scheduler is selected.
_RECIPE_OPTIONS = ("amsgrad", "warmup", "power")
# Lightning's ranks each read their own clock for a time interval, and would deadlock when they disagree.
_DISTRIBUTED_VALIDATION_INTERVAL = 250  # In batches.
# The package that a logger needs, and the variable that turns off the library's own usage reports.
_REMOTE_LOGGERS = {
    "WandbLogger": ("wandb", "WANDB_ERROR_REPORTING", "false"),
    "MLFlowLogger": ("mlflow", "MLFLOW_DISABLE_TELEMETRY", "true"),
}
# Lightning's advice against what is intended here.
_EXPECTED_WARNINGS = (
    r"The '\w+' does not have many workers",  # The images are cached, on a GPU if they fit.
    r"The number of training batches .* is smaller than the logging interval",  # The interval spans epochs.
    r"Checkpoint directory .* exists and is not empty",  # A run resumes in its directory.
    r"Experiment logs directory .* exists and is not empty",  # The loggers share a new directory.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # PyTorch's, about a line in Lightning 2.6.
    r"GPU available but not used",  # Only with device=cpu.
    r"The `srun` command is available on your system but is not used",  # `get_validated_rank` checks the launch.
)


def create_trainer(config: TrainConfig, device: torch.device, rank: ProcessRank, **defaults: Any) -> Trainer:
    """Create the trainer. All ranks must have been launched already.

    Args:
        config: The run's options, of which `trainer` takes precedence over all others.
        device: The first device of this node.
        rank: The rank of this process.
        **defaults: Further arguments of `Trainer`.

    Returns:
        The trainer.
    """
    if rank.world_size > 1:  # Otherwise Lightning divides the thread count by the world size again.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    if "callbacks" in config.trainer:
        raise InputError("trainer.callbacks would replace the run's own. Add one as +callbacks.NAME={_target_:CLASS}.")
    first_index = device.index or 0
    arguments: dict[str, Any] = defaults | {
        "accelerator": device.type,
        "devices": list(range(first_index, first_index + config.devices)) if is_gpu(device) else config.devices,
        "num_nodes": config.nodes,
        "benchmark": not config.trainer.get("deterministic"),
        # Depending on its options, a network may have unused layers.
        "strategy": "ddp_find_unused_parameters_true" if rank.world_size > 1 else "auto",
        "precision": select_training_precision(device) if config.precision == "auto" else config.precision,
    }
    options = instantiate_target("trainer", {"_target_": "builtins.dict", **config.trainer})
    arguments |= {name: value for name, value in options.items() if value is not None}
    environment = SLURMEnvironment(auto_requeue=False) if rank.is_slurm else LightningEnvironment()
    plugins = arguments.get("plugins", [])
    arguments["plugins"] = [environment, AtomicCheckpointIO(), *(plugins if isinstance(plugins, list) else [plugins])]
    if not arguments.get("enable_checkpointing", True):
        arguments["callbacks"] = [item for item in arguments.get("callbacks", []) if not isinstance(item, Checkpoint)]
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError, ImportError) as error:
        raise InputError(
            f"trainer: {' '.join(str(error).split()).rstrip('.')}. Check the trainer's options."
        ) from error


def compute_limits(config: TrainConfig, batch_count: int, has_validation: bool) -> dict[str, Any]:
    """Convert the budget to arguments of `Trainer`.

    Args:
        config: The run's options.
        batch_count: The length of the budget's `epochs`, in batches per rank.
        has_validation: Whether there are validation batches.

    Returns:
        The step limit, and a validation interval that gives `validation.times` validations.
    """
    accumulated_count = config.trainer.get("accumulate_grad_batches") or 1
    limit = config.trainer.get("overfit_batches") or config.trainer.get("limit_train_batches") or 1.0
    # As in Lightning, an integer is a number of batches per epoch, and a float is a fraction.
    batch_count = math.ceil(min(batch_count, limit * ((config.epochs or 0) if isinstance(limit, int) else batch_count)))
    steps = config.steps or (None if config.minutes else math.ceil(batch_count / accumulated_count))
    interval: Any = _DISTRIBUTED_VALIDATION_INTERVAL
    if config.trainer.get("check_val_every_n_epoch"):
        interval = 1.0
    elif steps:
        interval = math.ceil(steps / config.validation.times) * accumulated_count
    elif config.minutes and config.devices * config.nodes == 1:
        interval = timedelta(minutes=config.minutes / config.validation.times)
    limits = {"max_steps": steps or -1, "max_epochs": -1, "limit_val_batches": None if has_validation else 0}
    return limits | {"val_check_interval": interval, "check_val_every_n_epoch": None}


def create_components(group: str, configs: dict[str, Any], **run_values: Any) -> list[Any]:
    """Instantiate the loggers or the callbacks.

    Args:
        group: `logger` or `callbacks`.
        configs: `_target_` and its arguments, by name. An entry that is null is skipped.
        **run_values: The values of the arguments with these names that a config sets to null.

    Returns:
        The objects.
    """
    components, base_class = [], Logger if group == "logger" else Callback
    for name, config in configs.items():
        if config is None:
            continue
        if not isinstance(config, dict):
            raise InputError(f"{group}.{name}={config} must be a config, as in +{group}.{name}={{_target_:my.Class}}.")
        if remote_logger := _REMOTE_LOGGERS.get(str(config.get("_target_")).rpartition(".")[2]):
            package, variable, value = remote_logger
            if find_spec(package) is None:
                raise InputError(f"{group}.{name} needs the package {package}. Install it: pip install {package}")
            os.environ.setdefault(variable, value)
        values = {key: value for key, value in run_values.items() if config.get(key, True) is None}
        components.append(instantiate_target(f"{group}.{name}", config | values))
        if not isinstance(components[-1], base_class):
            raise InputError(f"{group}.{name}: {config['_target_']} is not a Lightning {base_class.__name__}.")
    return components


def create_factories(config: TrainConfig, network: nn.Module) -> dict[str, Any]:
    """Bind the arguments of the optimizer and the scheduler, and validate them by a trial construction.

    Args:
        config: The run's options.
        network: The network to train.

    Returns:
        The arguments `optimizer` and `scheduler` of `RegistrationModule`.
    """
    factories: dict[str, Any] = {}
    argument: Any = network.parameters()
    for group, options in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        target = instantiate_target(group, options, _partial_=True).func
        unused_names = set(_RECIPE_OPTIONS) - set(inspect.signature(target).parameters)
        options = {name: value for name, value in options.items() if name not in unused_names}
        # A fused optimizer unscales float16 gradients within its step, which is after gradient clipping.
        if target in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in options:
            options = {"fused": config.precision != "16-mixed"} | options
        factories[group] = instantiate_target(group, options, _partial_=True)
        try:
            argument = factories[group](argument)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{group} cannot be instantiated: {str(error).rstrip('.')}. Check its options.") from error
    return factories


@contextmanager
def configure_lightning_messages() -> Iterator[None]:
    """Hide Lightning's informational messages and `_EXPECTED_WARNINGS`, and translate its exceptions."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(f"Lightning rejects the options: {' '.join(str(error).split())}") from error
        except SystemExit as system_exit:
            if isinstance(system_exit.__context__, KeyboardInterrupt):  # Lightning converts it to SystemExit.
                raise KeyboardInterrupt from None
            raise
