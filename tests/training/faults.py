"""Loss terms of value 0, through which a test injects faults and probes into another process."""

import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.callbacks import Timer
from torch.optim.optimizer import register_optimizer_step_post_hook

from transmorph.training.callbacks import BatchSeeder
from transmorph.training.module import RegistrationModule


class KillInjector:
    """With KILL_AT=seed:step, kills the command in that step of that seed's job; with :job appended, only the job."""

    def __init__(self):
        if "KILL_AT" in os.environ and ("SUBMITIT_EXECUTOR" in os.environ or multiprocessing.parent_process()):
            RegistrationModule.on_after_backward = self.send_kill

    @staticmethod
    def send_kill(module):
        seed, step, *job_only = os.environ["KILL_AT"].split(":")
        seeder = next(callback for callback in module.trainer.callbacks if isinstance(callback, BatchSeeder))
        if (seeder.seed, module.global_step + 1) == (int(seed), int(step)):
            os.kill(os.getpid() if job_only else multiprocessing.parent_process().pid, signal.SIGKILL)
            signal.pause()  # The worker must end when its parent does.

    def __call__(self, field):
        return 0 * field.sum()


class GradientRecorder:
    """Saves the gradients of every optimizer step to GRADIENT_DIRECTORY."""

    def __init__(self):
        self.gradients, self.hook = [], None

    def __call__(self, field):
        if field.requires_grad and not self.hook:
            self.hook = register_optimizer_step_post_hook(self.save_gradients)
        return 0 * field.sum()

    def save_gradients(self, optimizer, *_):
        self.hook = self.hook.remove()
        weights = optimizer.param_groups[0]["params"]
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]))
        np.save(
            Path(os.environ["GRADIENT_DIRECTORY"], f"gradients-{os.environ.get('RANK', 0)}.npy"),
            torch.stack(self.gradients),
        )


class SkewedTimer(GradientRecorder):
    """A step takes 16 s according to the timer of rank 0, and 50 s according to that of rank 1."""

    def __call__(self, field):
        Timer.time_elapsed = lambda *_: len(self.gradients) * (16, 50)[int(os.environ.get("RANK", 0))]
        return super().__call__(field)
