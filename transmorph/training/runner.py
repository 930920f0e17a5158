"""One training run, from its config to a model file. Inputs are validated before the slow steps."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from rich.progress import Progress

from transmorph import __version__
from transmorph.errors import InputError
from transmorph.io.errors import wrap_write_errors
from transmorph.networks.checkpoint.lightning import get_network_weights, load_checkpoint
from transmorph.runtime.device import select_device
from transmorph.runtime.precision import restrict_tf32
from transmorph.runtime.threads import limit_threads
from transmorph.training.callbacks import BatchSeeder, ProgressReporter, SigtermCallback
from transmorph.training.checkpoints import LastCheckpoint
from transmorph.training.config import TrainConfig
from transmorph.training.data.datamodule import RegistrationDataModule
from transmorph.training.data.run_data import load_custom_data, load_listed_data
from transmorph.training.data.splits import DataSplits
from transmorph.training.data.training_data import read_common_ndim
from transmorph.training.distributed import ProcessRank, get_validated_rank
from transmorph.training.loss import CompositeLoss
from transmorph.training.loss_terms import create_loss_terms
from transmorph.training.migration import prepare_resumption
from transmorph.training.module import RegistrationModule
from transmorph.training.network_factory import create_initial_network
from transmorph.training.run_directory import RunDirectory
from transmorph.training.trainer import (
    compute_limits,
    configure_lightning_messages,
    create_components,
    create_factories,
    create_trainer,
)
from transmorph.training.validation import describe_scores


@configure_lightning_messages()
def train_network(config: TrainConfig, progress: Progress) -> Path:
    """Train a network, or resume or extend its training. With several devices every rank calls this, and rank 0 writes.

    Args:
        config: The run's options. Every call logs to a new `out/logs/version_N`.
        progress: Displays the progress bars and messages.

    Returns:
        The path of the model file.
    """
    rank, device = get_validated_rank(config) or ProcessRank(), select_device(config.device, config.devices)
    if rank.world_size < config.devices:
        raise InputError(f"devices={config.devices} needs one process per device. Launch with train.py or torchrun.")
    objective, splits = CompositeLoss.from_terms(create_loss_terms(config.loss)), DataSplits.from_config(config)
    torch.manual_seed(config.seed)
    custom_data = load_custom_data(config) if config.data._target_ else None
    ndim = custom_data.preprocessing.ndim if custom_data else read_common_ndim(splits.all_subjects)
    config.validate_ndim(ndim)
    run_directory = RunDirectory(config, splits)
    network, pretrained = create_initial_network(config, ndim)
    module = RegistrationModule(network, objective, compile=config.compile, **create_factories(config, network))
    create_trainer(config, device, rank, logger=False)  # Validates the options under `trainer`.
    reporter = ProgressReporter(progress, config.minutes, config.validation.times)
    components = _create_run_components(config, run_directory, reporter)

    def track_progress(items: Sequence[Any], title: str) -> Iterable[Any]:
        return progress.track(items, description=title)

    with limit_threads(config.threads), nullcontext() if rank.global_rank else run_directory.acquire_lock():
        checkpoint = run_directory.load_snapshot()
        if pretrained:
            reporter.print(f"Fine-tuning {config.init}: the architecture is that file's ({network.architecture})")
        preprocessing = pretrained.preprocessing if pretrained else None
        data = custom_data or load_listed_data(config, splits, track_progress, preprocessing)
        module.statistics = data.statistics | ({"init_sha256": pretrained.sha256} if pretrained else {})
        module.preprocessing = data.preprocessing
        reporter.print(data.description)
        limits = compute_limits(config, data.batch_count, data.has_validation)
        trainer = create_trainer(config, device, rank, **limits, **components)
        with wrap_write_errors(run_directory.log_directory), restrict_tf32(config.precision):
            start_step = prepare_resumption(checkpoint, module, trainer, run_directory) if checkpoint else 0
            checkpoint_path = run_directory.checkpoint_path if checkpoint else None
            del checkpoint  # It has several times the network's size.
            if isinstance(data.datamodule, RegistrationDataModule):
                data.datamodule.start_index = start_step * trainer.accumulate_grad_batches * config.pairs_per_step
            if not rank.global_rank:
                run_directory.start_run(config, is_resumed=bool(checkpoint_path))
            for logger in trainer.loggers:
                logger.log_hyperparams(asdict(config) | {"transmorph_version": __version__})
            trainer.fit(module, datamodule=data.datamodule, ckpt_path=checkpoint_path, weights_only=True)
        if rank.world_size > 1:
            torch.distributed.destroy_process_group()
        if not rank.global_rank:
            scores, last_report = _restore_best_weights(module, trainer), (reporter.history or [{}])[-1]
            # The best scores of a `resume.ckpt` lack those without the network, which every validation repeats.
            scores |= {name: value for name, value in last_report.items() if name.startswith("val/initial_")}
            outcome = {"steps": trainer.global_step, "kept": scores, "seconds": reporter.timer.time_elapsed()}
            outcome |= {"resumed_after": start_step, "history": reporter.history}
            run_directory.save_results(module.create_model(scores), outcome)
            is_aligned = config.data.align and not custom_data
            reporter.print(describe_scores(scores, "the affine start" if is_aligned else "the unregistered pairs"))
    return run_directory.model_path


def _create_run_components(
    config: TrainConfig, run_directory: RunDirectory, reporter: ProgressReporter
) -> dict[str, Any]:
    """Create the arguments of `Trainer` that write to the run's directory."""
    directory, log_directory = run_directory.checkpoint_directory, run_directory.log_directory.absolute()
    record = {"identity": run_directory.fingerprint, "config": asdict(config), "directory": directory}
    callbacks = [reporter.timer, reporter, BatchSeeder(config.seed), SigtermCallback()]
    callbacks += create_components("callbacks", config.callbacks, dirpath=directory)
    callbacks.append(LastCheckpoint(run_directory.checkpoint_path, config.save_seconds, record))
    locations = {"save_dir": str(log_directory), "tracking_uri": f"sqlite:///{log_directory / 'mlflow.db'}"}
    loggers = create_components("logger", config.logger, **locations, version=run_directory.log_version)
    return {"callbacks": callbacks, "logger": loggers or False, "default_root_dir": log_directory}


def _restore_best_weights(module: RegistrationModule, trainer: Trainer) -> dict[str, float]:
    """Load the best weights of the first `ModelCheckpoint` that has any, and return the scores of the network."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.monitor and Path(callback.best_model_path).is_file():
            checkpoint = load_checkpoint(Path(callback.best_model_path))
            module.network.load_state_dict(get_network_weights(checkpoint))
            return dict(checkpoint["scores"])
    return module.scores
