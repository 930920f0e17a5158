"""The jobs of `train.py`: one run on one or several devices, or a sweep."""

import sys
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from omegaconf import OmegaConf, open_dict

from transmorph.cli.hydra.compose import HydraApplication, wrap_config_errors
from transmorph.cli.startup import preload_libraries
from transmorph.cli.terminal import create_progress_bars, handle_errors
from transmorph.training.config import DataConfig, TrainConfig
from transmorph.training.distributed import get_environment_rank, get_validated_rank


def run_application(application: HydraApplication) -> None:
    """Run the training job or the sweep of `application`."""
    if application.is_sweep:
        from transmorph.cli.hydra.sweep import run_sweep

        return run_sweep(application)
    application.run_jobs(handle_errors()(lambda config: launch_training(to_train_config(config))))


def to_train_config(config: Any) -> TrainConfig:
    """Convert and validate a composed config.

    Args:
        config: Hydra's `DictConfig`. A scalar `data.patch` or `data.spacing` becomes a list.

    Returns:
        The typed options.
    """
    with wrap_config_errors("train"):
        for key in ("data.patch", "data.spacing"):
            if isinstance(value := OmegaConf.select(config, key, throw_on_resolution_failure=False), int | float):
                OmegaConf.update(config, key, [value])
        if OmegaConf.select(config, "data._target_"):  # Any unknown key is an argument of that class.
            for name in [name for name in config.data if name not in DataConfig.__annotations__]:
                OmegaConf.update(config, f"data.arguments.{name}", config.data[name], force_add=True)
                with open_dict(config.data):
                    del config.data[name]
        train_config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(TrainConfig), config))
    assert isinstance(train_config, TrainConfig)
    return train_config


def launch_training(config: TrainConfig) -> None:
    """Train with `config` in this process, unless the run needs several ranks and no launcher has started them."""
    if get_validated_rank(config) or config.devices == 1:
        return preload_libraries(train_in_process)(config=config)
    from transmorph.training.launcher import run_in_workers

    if error := run_in_workers(train_in_process, config, None):
        sys.exit(error)


def train_in_process(config: TrainConfig, progress: Any = None) -> None:
    """Run one rank of the run with `config`. `progress` is a `rich.progress.Progress`, by default with bars."""
    from transmorph.training.runner import train_network

    rank, progress = get_environment_rank(), progress or create_progress_bars()
    progress.console.quiet = is_secondary_rank = bool(rank and rank.global_rank)
    with handle_errors(), progress:
        if config.trainer.get("fast_dev_run"):  # It may neither resume nor replace the run in `out`.
            with TemporaryDirectory() as directory:
                train_network(replace(config, out=directory), progress)
            message = "trainer.fast_dev_run passed, and wrote nothing."
        else:
            message = f"Written to {train_network(config, progress)}"
    if not is_secondary_rank:
        print(message, flush=True)
