"""Migration of a stored run: from format 1, and from the directory that it was in."""

from typing import Any

import lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from transmorph.networks.checkpoint.lightning import NETWORK_PREFIX
from transmorph.training.module import RegistrationModule
from transmorph.training.run_directory import RunDirectory
from transmorph.training.validation import compute_selection_score


def prepare_resumption(
    checkpoint: dict[str, Any], module: RegistrationModule, trainer: Trainer, run_directory: RunDirectory
) -> int:
    """Migrate a checkpoint, and pass it to the trainer's `AtomicCheckpointIO`.

    Args:
        checkpoint: The result of `run_directory.load_snapshot`.
        module: The module that resumes.
        trainer: Its trainer.
        run_directory: The directory that the run is in now.

    Returns:
        The number of completed steps.
    """
    if "snapshot" in checkpoint:
        checkpoint = _upgrade_snapshot(checkpoint["snapshot"], module, trainer)
    else:
        checkpoint = _relocate_checkpoint(checkpoint, run_directory.checkpoint_directory)
    trainer.strategy.checkpoint_io.validated_checkpoint = checkpoint  # type: ignore[attr-defined]
    return int(checkpoint["global_step"])


def _relocate_checkpoint(checkpoint: dict[str, Any], directory: str) -> dict[str, Any]:
    """Update the callbacks' paths. Otherwise `ModelCheckpoint` forgets the best score of a moved run."""

    def relocate(value: Any) -> Any:
        if isinstance(value, dict):
            return {relocate(key): relocate(item) for key, item in value.items()}
        is_path = isinstance(value, str) and value.startswith(checkpoint["directory"])
        return directory + value.removeprefix(checkpoint["directory"]) if is_path else value

    return checkpoint | {"callbacks": relocate(checkpoint["callbacks"])}


def _upgrade_snapshot(snapshot: dict[str, Any], module: RegistrationModule, trainer: Trainer) -> dict[str, Any]:
    """Convert the content of a `resume.ckpt` to a Lightning checkpoint, and save its best weights as another."""
    steps, own_names = snapshot["steps"], module.network.state_dict().keys()

    def create_checkpoint(weights: dict[str, torch.Tensor], scores: dict[str, float]) -> dict[str, Any]:
        prefix = "" if weights.keys() == own_names else "module."  # That of a custom network's adapter.
        state_dict = {NETWORK_PREFIX + name.removeprefix(prefix): tensor for name, tensor in weights.items()}
        checkpoint = {"state_dict": module.state_dict() | state_dict, "scores": scores}
        return checkpoint | {"model_metadata": module.create_model(scores).metadata}

    def create_counters(count: int) -> dict[str, Any]:
        names = ("ready", "started", "processed", "completed")
        return {"total": dict.fromkeys(names, count), "current": dict.fromkeys(names, 0), "is_last_batch": False}

    callbacks: dict[str, Any] = {"Timer": {"time_elapsed": {"train": snapshot["seconds"]}}}
    callbacks["ProgressReporter"] = {"history": snapshot["history"]}
    best = trainer.checkpoint_callback
    if snapshot["best_weights"] and isinstance(best, ModelCheckpoint) and best.monitor == "val/score":
        path, score = best.format_checkpoint_name({}), torch.tensor(compute_selection_score(snapshot["best"]))
        trainer.strategy.save_checkpoint(create_checkpoint(snapshot["best_weights"], snapshot["best"]), path)
        state = {"best_model_path": path, "kth_best_model_path": path, "best_k_models": {path: score}}
        callbacks[best.state_key] = best.state_dict() | state | {"best_model_score": score, "kth_value": score}
    optimizer = module.create_optimizer(module.network.parameters())
    fit_loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        "epoch_loop.batch_progress": create_counters(steps),
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": create_counters(steps), "zero_grad": create_counters(steps)}
        },
    }
    return create_checkpoint(snapshot["weights"], {}) | {
        "pytorch-lightning_version": lightning.__version__,
        "global_step": steps,
        "loops": {"fit_loop": fit_loop},
        "callbacks": callbacks,
        "optimizer_states": [optimizer.state_dict() | {"state": snapshot["optimizer"]}],
        "lr_schedulers": [],
        **({"MixedPrecision": snapshot["scaler"]} if snapshot["scaler"] else {}),
    }
