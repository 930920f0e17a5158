"""When and how a run saves its checkpoints."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from transmorph.errors import TrainingError
from transmorph.io.errors import wrap_write_errors

_MIN_SAVE_INTERVAL_SECONDS = 5.0
_MAX_SAVE_TIME_FRACTION = 0.02


class BestCheckpoint(ModelCheckpoint):
    """A `ModelCheckpoint` for which the later of two equal scores wins. Dice ignores changes below half a voxel."""

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        is_better = super().check_monitor_top_k(trainer, current)
        return is_better or (current is not None and float(current) == float(self.kth_value))


class LastCheckpoint(Checkpoint):
    """Saves periodically, after every validation, and at the end.

    `ModelCheckpoint` also saves before a validation and amid accumulated gradients, which a resumed run would lose.

    Args:
        path: The checkpoint file.
        interval_seconds: The time between checkpoints; None derives it from the duration of a save.
        record: Entries to add to every checkpoint of the run.
    """

    def __init__(self, path: Path, interval_seconds: float | None, record: dict[str, Any]) -> None:
        self.path, self.interval_seconds, self.record = path, interval_seconds, record | {"is_finished": False}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.strategy.broadcast(trainer.global_step) != trainer.global_step:
            raise TrainingError("The nodes see different checkpoints. Put out= on a shared file system.")
        self.previous_step = trainer.global_step
        self._schedule_save(0.0)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.previous_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loop, interval = trainer.fit_loop, trainer.val_check_batch
        batch_index = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
        is_validation_next = trainer.enable_validation and interval and (batch_index + 1) % interval == 0
        is_due = trainer.strategy.broadcast(time.monotonic() >= self.next_save_time)
        if is_due and not (is_validation_next or trainer.should_stop) and trainer.global_step > self.previous_step:
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking and trainer.global_step > self.previous_step and not trainer.should_stop:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.record["is_finished"] = True
        self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint |= self.record

    def _save(self, trainer: Trainer) -> None:
        start_time = time.monotonic()
        trainer.save_checkpoint(self.path, weights_only=False)
        self._schedule_save(time.monotonic() - start_time)

    def _schedule_save(self, save_seconds: float) -> None:
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, save_seconds / _MAX_SAVE_TIME_FRACTION)
        self.next_save_time = time.monotonic() + (interval if self.interval_seconds is None else self.interval_seconds)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces checkpoints atomically. Lightning stages them in the temporary directory, from which a move may copy.

    Attributes:
        validated_checkpoint: What the trainer resumes from, so that the file is not read a second time.
    """

    validated_checkpoint: dict[str, Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # The staging file has a fixed name, so that repeated kills do not accumulate partial copies.
        staging_path = Path(path).with_name(".partial")
        with wrap_write_errors(path):
            staging_path.parent.mkdir(parents=True, exist_ok=True)
            with staging_path.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            staging_path.replace(path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint, self.validated_checkpoint = self.validated_checkpoint, None
        return checkpoint or super().load_checkpoint(path, weights_only=True)
