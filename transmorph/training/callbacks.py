"""The callbacks that every run of `transmorph train` has: its progress, its seeds, and SIGTERM."""

import signal
import threading
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from rich.progress import Progress

from transmorph.errors import InputError, TrainingError
from transmorph.training.module import FINITE_CHECK_INTERVAL

_DISPLAYED_SCORES = ("train/loss", "val/loss", "val/dice", "val/tre_mm")


class ProgressReporter(Callback):
    """Updates the progress bar, and prints and records the scores of every validation.

    Args:
        progress: Displays the progress bar and the scores.
        minutes: The time limit, or None.
        report_count: How often a run without validation records its loss.

    Attributes:
        timer: The callback that measures and limits the time.
        history: The step, the seconds and the scores of every report.
    """

    def __init__(self, progress: Progress, minutes: float | None, report_count: int) -> None:
        self.progress, self.report_count = progress, report_count
        self.timer = Timer(timedelta(minutes=minutes) if minutes else None)
        self.history: list[dict[str, float]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.fraction = pl_module.compute_progress()
        self.task_id = self.progress.add_task("Training", total=1.0, completed=self.fraction)
        if trainer.global_step:
            self.print(f"Resuming after step {trainer.global_step}, with {self.timer.time_elapsed():.0f} s spent")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        # Lightning validates at an early stop, but not at `max_steps`.
        trainer.should_stop |= trainer.global_step == trainer.max_steps
        previous_fraction, self.fraction = self.fraction, pl_module.compute_progress()
        self.progress.update(self.task_id, completed=self.fraction)
        is_due = int(self.fraction * self.report_count) > int(previous_fraction * self.report_count)
        if not trainer.enable_validation and (is_due or trainer.should_stop):
            self.on_validation_end(trainer, pl_module)
        if trainer.global_step % FINITE_CHECK_INTERVAL == 0:
            self.progress.update(self.task_id, description=self._format_status(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        for callback in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks):
            monitor, names = getattr(callback, "monitor", None), trainer.callback_metrics
            if monitor and monitor not in names and trainer.enable_validation and not trainer.sanity_checking:
                raise InputError(f"{type(callback).__name__} monitors {monitor!r}. Choose from {', '.join(names)}.")
        if not trainer.sanity_checking:
            seconds, loss = self.timer.time_elapsed(), float(trainer.callback_metrics["train/loss"])
            self.history.append(
                {"step": trainer.global_step, "seconds": seconds, "train/loss": loss} | pl_module.scores
            )
            self.print(f"{seconds:5.0f} s, {self._format_status(trainer)}")

    def print(self, message: str) -> None:
        """Print `message` above the progress bar."""
        self.progress.console.print(message, highlight=False)

    def _format_status(self, trainer: Trainer) -> str:
        scores = trainer.callback_metrics
        values = (f"{name} {scores[name]:.3f}" for name in _DISPLAYED_SCORES if name in scores)
        return ", ".join([f"step {trainer.global_step}", *values])


class BatchSeeder(Callback):
    """Seeds PyTorch per batch and rank, so that dropout is unaffected by an interruption and differs between ranks.

    Args:
        seed: The run's seed.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        entropy = np.random.SeedSequence((self.seed, 2, trainer.fit_loop.total_batch_idx, trainer.global_rank))
        torch.manual_seed(int(entropy.generate_state(1)[0]))


class SigtermCallback(Callback):
    """Replaces Lightning's SIGTERM handler, which exits with status 0 and can deadlock the ranks.

    A handler that was installed earlier takes precedence: submitit's keeps the job alive until it has been requeued.
    """

    def __init__(self) -> None:
        self.previous_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        def raise_termination(*_: Any) -> None:
            raise TrainingError(f"Training was terminated at step {trainer.global_step}. The same command resumes it.")

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.previous_handler or raise_termination)
